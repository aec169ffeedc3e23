//! The host's rules for loopback hold for a ring too.

use sidewire_tests::{Firewall, counters, named_tests, wait_until};

use crate::end::{End, Pair};
use crate::process::{DEFAULT, LATENCY, Launch};
use crate::scene::{BUSY, PORT, Scene, Tests, UNREAD};
use crate::subject::MESSAGE;

pub(crate) const TESTS: Tests = named_tests![
    a_new_drop_rule_stalls_a_ring,
    a_new_drop_rule_stalls_a_privileged_ring,
    a_new_drop_rule_stalls_a_ring_under_latency,
    a_new_drop_rule_reaches_an_idle_ring,
    packets_dropped_on_their_way_out_cost_no_byte,
    a_limit_keeps_it_on_tcp,
    a_log_keeps_it_on_tcp,
    rules_that_accept_loopback_allow_a_ring,
    a_redirection_keeps_it_on_tcp,
    a_shaping_qdisc_keeps_it_on_tcp,
];

const PRIVILEGED: [Launch; 2] = [DEFAULT.privileged(), LATENCY.privileged()];

/// Applies `action` to both directions of the scene's first connection.
fn add_rule(scene: &Scene, action: &str) {
    scene.run(&format!(
        "nft table inet test {{ chain input {{ type filter hook input priority filter; \
         tcp dport {PORT} {action}; tcp sport {PORT} {action}; }}; }}"
    ));
}

/// The kernel has to send bytes again, and the reader still has only those that it had before.
fn assert_stalled(scene: &Scene, writer: &End, reader: &End) {
    let (unread, before) = (reader.ask("unread"), counters(scene.host()));
    writer.write(MESSAGE);
    wait_until("the kernel retransmits", || {
        (counters(scene.host()) - before).tcp_retransmitted > 0
    });
    assert_eq!(reader.ask("unread"), unread);
}

fn assert_stalls_and_resumes(scene: &Scene, pair: &Pair) {
    let Pair { client, server } = pair;
    assert_stalled(scene, client, server);
    assert_stalled(scene, server, client);
    scene.run("nft delete table inet test");
    server.read(client.sent.get() - server.received.get());
    client.read(server.sent.get() - client.received.get());
    scene.await_ring(pair);
    pair.hang_up();
}

/// The client goes on writing, and bytes are unread in both directions.
fn drop_under_traffic(launch: Launch) {
    let scene = Scene::new();
    let pair = scene.ring([launch; 2]);
    let Pair { client, server } = &pair;
    scene.leave_unread(client, server);
    scene.leave_unread(server, client);
    add_rule(&scene, "drop");
    wait_until("a write does not arrive", || {
        client.write(1);
        server.ask("unread") != (client.sent.get() - server.received.get()).to_string()
    });
    assert_stalls_and_resumes(&scene, &pair);
}

fn a_new_drop_rule_stalls_a_ring() {
    drop_under_traffic(DEFAULT);
}

fn a_new_drop_rule_stalls_a_privileged_ring() {
    drop_under_traffic(DEFAULT.privileged());
}

/// Such a pair meets again at once, whatever becomes of its packets.
fn a_new_drop_rule_stalls_a_ring_under_latency() {
    let scene = Scene::new();
    let pair = scene.ring([LATENCY; 2]);
    let Pair { client, server } = &pair;
    add_rule(&scene, "drop");
    wait_until("they have met again", || {
        client.subject.counter("ring_entries") > 1
    });
    assert_stalls_and_resumes(&scene, &pair);
    assert_eq!(server.subject.counter("ring_relays"), 0);
}

/// The kernel counts them as sent, and then counts them again.
fn packets_dropped_on_their_way_out_cost_no_byte() {
    for size in [1, MESSAGE] {
        let scene = Scene::new();
        let pair = scene.pair([DEFAULT; 2]);
        let Pair { client, server } = &pair;
        scene.run(&format!(
            "nft table inet test {{ chain output {{ type filter hook output priority filter; \
         tcp dport {PORT} drop; tcp sport {PORT} drop; }}; }}"
        ));
        pair.ends().into_iter().for_each(|end| end.write(size));
        scene.run("nft delete table inet test");
        server.read(size);
        client.read(size);
        scene.await_ring(&pair);
        pair.hang_up();
    }
}

fn a_new_drop_rule_reaches_an_idle_ring() {
    let scene = Scene::new();
    let pair = scene.ring([DEFAULT; 2]);
    add_rule(&scene, "drop");
    for end in pair.ends() {
        wait_until("it has left the ring", || {
            end.stat()["accelerated"] == false
        });
    }
    assert_stalls_and_resumes(&scene, &pair);
}

/// One end that can read the rules is enough.
fn assert_kept_by(prepare: impl Fn(&Scene), reason: &str) {
    for [client, server] in [PRIVILEGED, [PRIVILEGED[1], LATENCY]] {
        let scene = Scene::new();
        prepare(&scene);
        let pair = scene.pair([client, server]);
        scene.assert_stays_on_tcp(&pair);
        pair.client.assert_reason(reason);
        pair.hang_up();
    }
}

fn a_limit_keeps_it_on_tcp() {
    let limit = "limit rate over 1000000/second burst 100000 packets drop";
    assert_kept_by(|scene| add_rule(scene, limit), "limit");
}

fn a_log_keeps_it_on_tcp() {
    // Nothing listens to the group, so the machine's own log stays clean.
    assert_kept_by(|scene| add_rule(scene, "log group 7"), "log");
}

fn a_shaping_qdisc_keeps_it_on_tcp() {
    let shape = "tc qdisc add dev lo root tbf rate 1gbit burst 1m latency 1s";
    assert_kept_by(|scene| drop(scene.run(shape)), "tbf");
}

fn rules_that_accept_loopback_allow_a_ring() {
    for launch in [DEFAULT, PRIVILEGED[0], PRIVILEGED[1]] {
        let scene = Scene::new();
        Firewall::load(scene.host());
        let pair = scene.ring([launch; 2]);
        scene.assert_bypassed(|| pair.rally(BUSY));
        pair.hang_up();
    }
}

fn a_redirection_keeps_it_on_tcp() {
    const DIALLED: u16 = PORT - 1;
    for launch in [DEFAULT, LATENCY, PRIVILEGED[0]] {
        let scene = Scene::new();
        scene.run(&format!(
            "nft table ip test {{ chain output {{ type nat hook output priority -100; \
             tcp dport {DIALLED} redirect to :{PORT}; }}; }}"
        ));
        let [client, server] = [launch; 2].map(|launch| scene.start(launch));
        let listener = server.number(format_args!("listen 127.0.0.1:{PORT}"));
        let dialled = client.number(format_args!("connect 0.0.0.0:0 127.0.0.1:{DIALLED}"));
        let accepted = server.number(format_args!("accept {listener}"));
        let pair = Pair {
            client: End::new(&client, dialled, [0, UNREAD]),
            server: End::new(&server, accepted, [UNREAD, 0]),
        };
        scene.assert_stays_on_tcp(&pair);
        assert!(!client.has_a_ring() && !server.has_a_ring());
        pair.hang_up();
    }
}
