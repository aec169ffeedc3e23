//! FIX sessions on Debian's QuickFIX: logging on, trading, heartbeats and logging out.

use crate::scene::{FIREWALLED, Scene, ready};
use sidewire_tests::Program;
use std::thread;

crate::tests![sessions];

/// QuickFIX's headers have exception specifications, which C++17 took away.
const COMPILE: &str = "g++ -std=c++14 -w -pthread -o fix_session fix_session.cpp -lquickfix";
const ORDERS: u64 = 200;

/// Each end is accelerated in turn, with both of QuickFIX's engines. A session mostly waits for
/// its heartbeats, so all four run at once.
fn sessions() {
    let workshop = Scene::new();
    workshop.write("fix_session.cpp", include_str!("fix_session.cpp"));
    workshop.far(COMPILE).succeed();
    let program = &workshop.path("fix_session").display().to_string();
    let firewalled = FIREWALLED.get();
    let scene = move || {
        FIREWALLED.set(firewalled);
        Scene::new()
    };
    thread::scope(|scope| {
        for engine in ["select", "threads"] {
            let line = move |role, host| format!("{program} {role} {engine} {host} 9878");
            scope.spawn(move || {
                let scene = scene();
                let exchange = ready(scene.far(&line("exchange", "FAR")));
                trades(&scene, &scene.near(&line("trader", "FAR")), &exchange);
            });
            scope.spawn(move || {
                let scene = scene();
                let exchange = ready(scene.near(&line("exchange", "NEAR")));
                trades(&scene, &scene.far(&line("trader", "NEAR")), &exchange);
            });
        }
    });
}

fn trades(scene: &Scene, trader: &Program, exchange: &Program) {
    trader.wait_for_output(&format!("filled {ORDERS} orders"));
    for end in [trader, exchange] {
        for step in ["logged on", "heard a heartbeat", "logged out"] {
            end.wait_for_output(step);
        }
        assert_eq!(end.stderr(), "");
    }
    scene.assert_accelerated(2 * ORDERS);
}
