//! When a connection moves to a ring, and what it costs there.

use std::net::{Ipv4Addr, Ipv6Addr};
use std::rc::Rc;

use libc::{EPOLLET, EPOLLOUT};
use serde_json::json;
use sidewire_tests::conformance::kit::pause_ms;
use sidewire_tests::scratch::NOBODY;
use sidewire_tests::{assert_accelerated, counters, named_tests, socket, wait_until};

use crate::end::{End, Pair};
use crate::process::{DEFAULT, LATENCY, Launch, Subject, with_flags};
use crate::scene::{BUSY, LOCALHOST, Route, Scene, Tests, UNREAD, like_linux};
use crate::subject::{DONE, MESSAGE};

pub(crate) const TESTS: Tests = named_tests![
    when_busy,
    not_when_idle,
    at_once_under_latency,
    over_ipv6,
    over_mapped_addresses,
    over_an_own_address,
    between_two_own_addresses,
    between_different_users,
    between_different_profiles,
    within_one_process,
    while_a_reader_is_blocked,
    while_a_writer_waits_for_room,
    in_the_children_of_a_forking_server,
    in_the_children_of_a_forking_server_under_latency,
    many_in_one_epoll_loop,
    many_in_one_epoll_loop_under_latency,
    up_to_an_eighth_of_the_descriptors,
    closing_releases_descriptors_and_mappings,
    stat_shows_the_ring,
    on_one_core_neither_end_spins,
];

/// Small messages and bulk, both ways, and then the end of the stream.
#[track_caller]
fn assert_moves(scene: &Scene, pair: &Pair) {
    let names = || pair.ends().map(|end| end.ask("names"));
    let before = names();
    scene.await_ring(pair);
    scene.assert_bypassed(|| {
        pair.rally(BUSY);
        // In pieces, since a ring that stays full is left.
        for _ in 0..8 {
            pair.ends().iter().for_each(|end| end.write(3 * UNREAD));
            pair.ends().iter().for_each(|end| end.read(3 * UNREAD));
        }
    });
    assert_eq!(names(), before);
    pair.hang_up();
}

#[track_caller]
fn assert_moves_by(scene: &Scene, routes: &[Route]) {
    let subjects = [DEFAULT; 2].map(|launch| scene.start(launch));
    for &route in routes {
        assert_moves(scene, &scene.connect_by(subjects.each_ref(), route));
    }
}

fn when_busy() {
    let scene = Scene::new();
    let pair = scene.pair([DEFAULT; 2]);
    assert!(scene.data_segments(|| pair.rally(10)) >= 20);
    assert_moves(&scene, &pair);
    for end in pair.ends() {
        assert_eq!(end.subject.status("CapPrm"), "0".repeat(16));
    }
}

/// There are more calls than would move it, but never that many in a second.
fn not_when_idle() {
    let scene = Scene::new();
    let pair = scene.pair([DEFAULT; 2]);
    for _ in 0..30 {
        assert!(scene.data_segments(|| pair.rally(4)) >= 8);
        pause_ms(100);
    }
    for End { subject, .. } in pair.ends() {
        assert_eq!((subject.has_a_ring(), subject.threads()), (false, 1));
    }
}

fn at_once_under_latency() {
    let scene = Scene::new();
    let pair = scene.pair([LATENCY; 2]);
    for end in pair.ends() {
        wait_until("it is on a ring", || end.stat()["accelerated"] == true);
    }
    pair.rally(BUSY);
    assert_eq!(counters(scene.host()).tcp_data_out, 0);
    pair.hang_up();
}

fn over_ipv6() {
    assert_moves_by(&Scene::new(), &[Route::to(Ipv6Addr::LOCALHOST)]);
}

/// Both ends see mapped addresses, then only the server, and then only the client.
fn over_mapped_addresses() {
    let mapped = Route::to(Ipv4Addr::LOCALHOST.to_ipv6_mapped());
    let to_a_dual_stack = Route {
        listener: Ipv6Addr::UNSPECIFIED.into(),
        ..Route::to(LOCALHOST)
    };
    let to_ipv4 = Route {
        listener: LOCALHOST,
        ..mapped
    };
    assert_moves_by(&Scene::new(), &[mapped, to_a_dual_stack, to_ipv4]);
}

fn over_an_own_address() {
    let scene = Scene::new();
    let host = scene.host();
    let to_a_wildcard = Route {
        listener: Ipv4Addr::UNSPECIFIED.into(),
        ..Route::to(host.ipv4())
    };
    let routes = [
        Route::to(host.ipv4()),
        Route::to(host.ipv6()),
        to_a_wildcard,
    ];
    assert_moves_by(&scene, &routes);
}

fn between_two_own_addresses() {
    let scene = Scene::new();
    let (host, link) = (scene.host(), &scene.host().interface().name);
    scene.run(&format!("ip address add 203.0.113.1/24 dev {link}"));
    scene.run(&format!(
        "ip address add 2001:db8:99::1/64 dev {link} nodad"
    ));
    let between = |from: &str, route| Route {
        from: from.parse().unwrap(),
        ..route
    };
    let routes = [
        between("203.0.113.1", Route::to(host.ipv4())),
        between("2001:db8:99::1", Route::to(host.ipv6())),
        between("127.0.0.2", Route::to(LOCALHOST)),
    ];
    assert_moves_by(&scene, &routes);
}

fn between_different_users() {
    for users in [[NOBODY, NOBODY - 1], [NOBODY, 0], [0, NOBODY]] {
        let scene = Scene::new();
        let launches = users.map(|user| Launch { user, ..DEFAULT });
        assert_moves(&scene, &scene.pair(launches));
    }
}

fn between_different_profiles() {
    for launches in [[LATENCY, DEFAULT], [DEFAULT, LATENCY]] {
        let scene = Scene::new();
        assert_moves(&scene, &scene.pair(launches));
    }
}

fn within_one_process() {
    let scene = Scene::new();
    assert_moves(&scene, &scene.connect([&scene.start(DEFAULT); 2]));
}

/// The first reader sleeps in the kernel, which then has to carry its direction until it returns.
/// The second sleeps on the ring.
fn while_a_reader_is_blocked() {
    for launch in [DEFAULT, LATENCY] {
        let scene = Scene::new();
        let pair = scene.pair([launch; 2]);
        let Pair { client, server } = &pair;
        let write_past_a_reader = || {
            let reading = client.begin_aside("read", MESSAGE);
            client.subject.await_blocked();
            scene.repeat_until_bypassed(|| {
                let receiving = server.begin("read-each", BUSY);
                client.begin("write-each", BUSY).succeed();
                receiving.succeed();
            });
            assert!(!reading.pending.is_answered());
            server.write(MESSAGE);
            reading.succeed();
        };
        write_past_a_reader();
        scene.await_ring(&pair);
        scene.assert_bypassed(write_past_a_reader);
    }
}

/// The kernel's buffers were full before the move, and empty bit by bit after it.
fn while_a_writer_waits_for_room() {
    let waits = [
        ("poll", EPOLLOUT),
        ("epoll", EPOLLOUT),
        ("epoll", EPOLLOUT | EPOLLET),
    ];
    for (call, events) in waits {
        like_linux(|scene| {
            let pair = scene.pair([DEFAULT; 2]);
            let Pair { client, server } = &pair;
            let filled = client.fill();
            let waiting = (client.subject).begin(format!("aside {call} {} {events}", client.fd));
            client.subject.await_blocked();
            let one_way = || {
                let receiving = client.begin("read-each", BUSY);
                server.begin("write-each", BUSY).succeed();
                receiving.succeed();
            };
            scene.repeat_until_bypassed(one_way);
            for _ in 0..16 {
                server.read(filled / 16);
                one_way();
            }
            server.read(filled % 16);
            let events = waiting.answer();
            scene.await_ring(&pair);
            pair.hang_up();
            events
        });
    }
}

/// Round trips with an echo server on each of these connections.
#[track_caller]
fn sweep(client: &Subject, fds: &[i32], rounds: u64) {
    let fds: Vec<_> = fds.iter().map(i32::to_string).collect();
    let order = format!("sweep {rounds} {}", fds.join(" "));
    assert_eq!(client.ask(order), DONE);
}

/// Makes `count` connections to an echo server, and has them all on rings at once.
fn assert_served(launch: Launch, style: &str, count: usize) {
    let scene = Scene::new();
    let [client, server] = [launch; 2].map(|launch| scene.start(launch));
    let (listener, connect) = scene.listen(&server, Route::to(LOCALHOST));
    let serving = server.begin(format_args!("serve-by-{style} {listener} {count}"));
    let connecting: Vec<_> = (0..count).map(|_| client.begin(&connect)).collect();
    let fds: Vec<_> = connecting.iter().map(|order| order.number()).collect();
    for few in fds.chunks(10) {
        scene.repeat_until_bypassed(|| sweep(&client, few, BUSY / 2));
    }
    scene.assert_bypassed(|| sweep(&client, &fds, 20));
    for fd in fds {
        client.begin(format_args!("close {fd}"));
    }
    assert_eq!(serving.answer(), DONE);
}

fn in_the_children_of_a_forking_server() {
    assert_served(DEFAULT, "fork", 3);
}

/// There are enough forks for some to come in the middle of the service thread's meeting.
fn in_the_children_of_a_forking_server_under_latency() {
    assert_served(LATENCY, "fork", 20);
}

fn many_in_one_epoll_loop() {
    assert_served(DEFAULT, "epoll", 200);
}

fn many_in_one_epoll_loop_under_latency() {
    assert_served(LATENCY, "epoll", 200);
}

fn rings(scene: &Scene, subjects: &[Rc<Subject>; 2], count: usize) -> Vec<Pair> {
    let pairs = (0..count).map(|_| scene.connect(subjects.each_ref()));
    pairs.inspect(|pair| scene.await_ring(pair)).collect()
}

fn up_to_an_eighth_of_the_descriptors() {
    let scene = Scene::new();
    let limited = Launch {
        descriptors: 96,
        ..DEFAULT
    };
    let subjects = [DEFAULT, limited].map(|launch| scene.start(launch));
    let pairs = rings(&scene, &subjects, 12);
    let extra = scene.connect(subjects.each_ref());
    scene.assert_stays_on_tcp(&extra);
    extra.server.assert_reason("an eighth");
    scene.assert_bypassed(|| pairs.iter().for_each(|pair| pair.rally(1)));
    extra.hang_up();
    pairs[0].hang_up();
    assert_moves(&scene, &scene.connect(subjects.each_ref()));
}

fn closing_releases_descriptors_and_mappings() {
    let scene = Scene::new();
    let subjects = [DEFAULT; 2].map(|launch| scene.start(launch));
    let await_unmapped = |subject: &Subject| {
        wait_until("no ring is mapped", || !subject.has_a_ring());
    };
    // The first ring brings the service thread and its descriptors, which stay.
    rings(&scene, &subjects, 1)[0].hang_up();
    let before = subjects.each_ref().map(|subject| {
        await_unmapped(subject);
        subject.descriptors()
    });
    let pairs = rings(&scene, &subjects, 8);
    assert!(subjects.iter().all(|subject| subject.has_a_ring()));
    for (index, subject) in subjects.iter().enumerate() {
        pairs.iter().for_each(|pair| pair.ends()[index].close());
        await_unmapped(subject);
        let (before, now) = (&before[index], subject.descriptors());
        let what = format!("{now:?} are back to {before:?}");
        // A thread gets an eventfd when it first sleeps, which may be only now.
        wait_until(&what, || subject.descriptors().len() <= before.len() + 1);
    }
}

fn stat_shows_the_ring() {
    let scene = Scene::new();
    let pair = scene.pair([DEFAULT; 2]);
    let Pair { client, server } = &pair;
    let starts = [client.sent.get(), client.received.get()];
    scene.await_ring(&pair);
    scene.leave_unread(client, server);
    assert_eq!(server.stat()["receive_queue"], UNREAD);
    server.read(UNREAD);
    let idle = scene.connect([&client.subject, &server.subject]);
    idle.rally(1);

    let report = client.subject.stat();
    assert_accelerated(&report, client.fd);
    let entry = socket(&report, client.fd);
    let expected = json!({
        "via": [{"interface": "lo", "driver": "ring"}],
        "state": "established",
        "receive_queue": 0,
        "send_queue": 0,
    });
    for (field, value) in expected.as_object().unwrap() {
        assert_eq!(&entry[field], value, "{field} in {entry:#}");
    }
    // Linux counts what it sends again too.
    let resent = counters(scene.host()).tcp_retransmitted * MESSAGE;
    let totals = [
        ("bytes_sent", &client.sent),
        ("bytes_received", &client.received),
    ];
    for ((field, position), start) in totals.into_iter().zip(starts) {
        let (total, shown) = (position.get() - start, entry["tcp"][field].as_u64());
        let range = total..=total + resent;
        assert!(range.contains(&shown.unwrap()), "{total} in {entry:#}");
    }
    idle.client.assert_reason("once it is busy");

    let counts =
        || ["ring_entries", "ring_exits", "ring_relays"].map(|it| client.subject.counter(it));
    assert_eq!(counts(), [1, 0, 0]);
    pair.hang_up();
    assert_eq!(counts(), [1, 1, 0]);
}

/// An end that spins is switched out by force, at the end of its time slice. One that sleeps gives
/// the core up itself, and at least one of them must do so in each round trip.
fn on_one_core_neither_end_spins() {
    const ROUNDS: u64 = 20_000;
    let scene = Scene::new();
    let flags = format!("--profile latency --cpu {}", rustix::thread::sched_getcpu());
    let pair = scene.ring([with_flags(&flags); 2]);
    let sleeps = || -> u64 {
        let count = |end: &End| end.subject.status("voluntary_ctxt_switches").parse::<u64>();
        pair.ends().map(|end| count(end).unwrap()).iter().sum()
    };
    let before = sleeps();
    scene.assert_bypassed(|| pair.rally(ROUNDS));
    let slept = sleeps() - before;
    assert!(slept >= ROUNDS / 2, "{slept} voluntary switches");
}
