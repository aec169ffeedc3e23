//! Arming, sleeping and waking.

use std::time::Duration;

use crate::rig::{PORT, Rig, TIMEOUT, eventually};

/// Arms until the descriptor stays quiet. News of other links may wake it once or twice.
pub(crate) fn settle(rig: &mut Rig) {
    eventually("a quiet descriptor", || {
        rig.driver.queue.arm().unwrap();
        assert!(rig.receive(1).is_empty());
        !rig.is_woken(Duration::from_millis(20))
    });
}

pub(crate) fn each_arm_wakes_for_the_next_frame(mut rig: Rig) {
    rig.steer_udp(rig.ipv4(), PORT);
    let peer = rig.peer(rig.ipv4(), PORT);
    for number in 0..5 {
        settle(&mut rig);
        rig.assert_kernel_gets(rig.ipv4(), PORT + 1);
        assert!(
            !rig.is_woken(Duration::ZERO),
            "the kernel's traffic woke us"
        );
        peer.send(&[number]).unwrap();
        assert!(rig.is_woken(TIMEOUT));
        assert_eq!(rig.next_payload(), [number]);
    }
}

pub(crate) fn a_frame_before_the_arm_is_found_by_the_next_receive(mut rig: Rig) {
    rig.steer_udp(rig.ipv4(), PORT);
    let peer = rig.peer(rig.ipv4(), PORT);
    // Each frame races with the arm, and none may leave us asleep.
    std::thread::scope(|scope| {
        let (go, turns) = std::sync::mpsc::channel::<u16>();
        scope.spawn(move || {
            turns
                .iter()
                .for_each(|number| _ = peer.send(&number.to_be_bytes()).unwrap())
        });
        for number in 0..500 {
            go.send(number).unwrap();
            assert_eq!(rig.next_payload(), number.to_be_bytes());
        }
    });
}
