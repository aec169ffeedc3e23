//! Multicast: who takes a datagram.

use crate::datagrams::takers;
use sidewire_stack::{Channel, DatagramId, DropReason, Overhearing, Sources, Token};
use sidewire_stack_harness::script::{INTERFACE, Script};
use sidewire_stack_harness::{binding, packet};
use std::io::IoSliceMut;

const PEER: &str = "10.0.0.2:5000";
const FEED: &str = "239.1.1.1:53";
const ANY_SOURCE: Sources = Sources::Except(Vec::new());

fn channel(group: &str, interface: u32) -> Channel {
    let group = group.parse().unwrap();
    Channel { interface, group }
}

fn sockets<const N: usize>(addresses: [&str; N]) -> (Script, [DatagramId; N]) {
    let mut script = Script::new();
    let bind = |index: usize| {
        let token = Token(index as u64);
        script.stack.bind_datagram(binding(addresses[index]), token)
    };
    let ids = std::array::from_fn(bind);
    (script, ids)
}

#[test]
fn a_datagram_goes_to_the_members_of_its_channel_that_admit_its_source() {
    let (mut script, ids) = sockets([FEED, "0.0.0.0:53", "[::]:53", FEED, "0.0.0.0:53"]);
    let (here, peer) = (channel("239.1.1.1", INTERFACE), vec![[10, 0, 0, 2].into()]);
    let elsewhere = channel("239.1.1.1", INTERFACE + 1);
    let stack = &mut script.stack;
    stack.subscribe(ids[0], here, ANY_SOURCE);
    stack.subscribe(ids[1], here, Sources::Only(peer.clone()));
    stack.subscribe(ids[2], here, Sources::Except(peer));
    stack.subscribe(ids[3], elsewhere, ANY_SOURCE);
    assert_eq!(takers(&mut script, PEER, FEED), [0, 1]);
    assert_eq!(takers(&mut script, "10.0.0.3:1", FEED), [0, 2]);
    assert_eq!(takers(&mut script, PEER, "239.1.1.2:53"), []);
    script.stack.subscribe(ids[2], here, ANY_SOURCE);
    script.stack.unsubscribe(ids[1], here);
    script.stack.close_datagram(ids[0]);
    assert_eq!(takers(&mut script, PEER, FEED), [2]);
    (script.stack).rebind_datagram(ids[2], binding("[::]:54"), None);
    assert_eq!(takers(&mut script, PEER, FEED), []);
    assert_eq!(script.dropped(DropReason::NoSocket), 2);
}

#[test]
fn non_members_overhear_only_what_some_member_admits() {
    let (mut script, ids) = sockets([FEED, FEED, "[::]:53", "239.1.1.2:53", "[::]:53"]);
    let only = Sources::Only(vec![[10, 0, 0, 2].into()]);
    (script.stack).subscribe(ids[0], channel("239.1.1.1", INTERFACE), only);
    for (index, id) in ids.into_iter().enumerate() {
        let (ipv4, ipv6) = (index != 4, true);
        script.stack.overhear(id, Overhearing { ipv4, ipv6 });
    }
    assert_eq!(takers(&mut script, PEER, FEED), [0, 2, 1]);
    assert_eq!(takers(&mut script, "10.0.0.3:1", FEED), []);
}

#[test]
fn sifting_keeps_the_order_and_frees_the_room() {
    let (mut script, [id]) = sockets(["10.0.0.1:53"]);
    script.stack.set_datagram_buffer(id, 4 * 832);
    let send = |script: &mut Script, texts: &[&str]| {
        for text in texts {
            script.deliver(&packet::udp(PEER, "10.0.0.1:53", text.as_bytes()));
        }
    };
    send(&mut script, &["x", "one", "x", "two", "lost"]);
    (script.stack).sift_datagrams(id, 1, |_, payload| payload != b"x");
    send(&mut script, &["three"]);
    let read = std::iter::from_fn(|| {
        let mut room = [0; 8];
        let datagram =
            (script.stack).receive_datagram(id, &mut [IoSliceMut::new(&mut room)], false)?;
        let text = String::from_utf8_lossy(&room[..datagram.length]);
        Some(format!("{text} {}", datagram.dropped))
    });
    assert_eq!(
        read.collect::<Vec<_>>(),
        ["x 0", "one 0", "two 0", "three 1"]
    );
}
