//! A peer that goes away or stops while the stream is on a ring, with Linux as the oracle.

use libc::{POLLIN, POLLOUT, POLLRDHUP};
use sidewire_tests::{named_tests, wait_until};

use crate::end::{ENDLESS, End, Pair};
use crate::process::{DEFAULT, Launch, with_flags};
use crate::scene::{Scene, Test, Tests, UNREAD, like_linux};
use crate::subject::{DONE, MESSAGE};

pub(crate) const TESTS: Tests = named_tests![
    a_reset_is_reported_once,
    a_stopped_peer_gives_back_pressure,
    a_stopped_peer_gets_what_a_killed_one_wrote,
];

type Departure = fn(&End);
type Scenario = fn(&Scene, Departure) -> Vec<String>;
/// Blocks the end in a call, makes the peer go, and gives the call's result.
type Call = fn(&End, &dyn Fn()) -> String;

const DEPARTURES: [(&str, Departure); 3] = [
    ("killed", |peer| peer.subject.kill()),
    ("closes", End::close),
    ("exits", |peer| peer.subject.exit()),
];

const SCENARIOS: &[(&str, Scenario)] = named_tests![
    its_bytes_come_before_the_end,
    our_unread_bytes_mean_a_reset,
    a_later_write_is_reset,
    a_writer_that_never_looks_is_told,
];

const CALLS: [(&str, Call); 6] = [
    ("recv", |end, go| transfer(end, "read", go)),
    ("send", |end, go| transfer(end, "write", go)),
    ("poll", |end, go| wait(end, "poll", Some(POLLIN), go)),
    ("epoll", |end, go| wait(end, "epoll", Some(POLLIN), go)),
    ("select", |end, go| wait(end, "select", None, go)),
    ("poll_when_full", |end, go| {
        end.fill();
        wait(end, "poll", Some(POLLRDHUP), go)
    }),
];

const WAITS: [(&str, Launch); 2] = [
    ("asleep", DEFAULT),
    ("spinning", with_flags("--profile latency")),
];

pub(crate) fn combinations() -> impl Iterator<Item = (String, Test)> {
    let departures = SCENARIOS.iter().flat_map(|&(path, scenario)| {
        DEPARTURES.map(|(name, departure)| {
            let test = move || like_linux(|scene| scenario(scene, departure));
            (format!("{path}::peer_{name}"), Box::new(test) as Test)
        })
    });
    let wakings = CALLS.into_iter().flat_map(|(name, call)| {
        WAITS.map(|(state, launch)| {
            let test = move || {
                like_linux(|scene| {
                    let Pair { client, server } = &scene.ring([launch; 2]);
                    call(client, &|| server.subject.kill())
                });
            };
            let path = format!("deaths::a_kill_ends::{name}::{state}");
            (path, Box::new(test) as Test)
        })
    });
    departures.chain(wakings)
}

/// All that an end can learn of a connection whose peer has gone.
fn aftermath(end: &End) -> Vec<String> {
    end.poll(POLLRDHUP);
    vec![
        end.ask("events"),
        end.ask("unread"),
        format!("{:?}", end.drain()),
        format!("{:?}", end.drain()),
        end.ask("events"),
        format!("{:?}", end.begin("write", MESSAGE).finish()),
    ]
}

fn its_bytes_come_before_the_end(scene: &Scene, depart: Departure) -> Vec<String> {
    let Pair { client, server } = &scene.ring([DEFAULT; 2]);
    scene.leave_unread(server, client);
    depart(server);
    let seen = aftermath(client);
    assert_eq!(seen[2], format!("{:?}", (UNREAD, "EOF")));
    seen
}

fn our_unread_bytes_mean_a_reset(scene: &Scene, depart: Departure) -> Vec<String> {
    let Pair { client, server } = &scene.ring([DEFAULT; 2]);
    scene.leave_unread(server, client);
    scene.leave_unread(client, server);
    depart(server);
    let seen = aftermath(client);
    assert_eq!(seen[2], format!("{:?}", (UNREAD, "ECONNRESET")));
    seen
}

fn a_later_write_is_reset(scene: &Scene, depart: Departure) -> Vec<String> {
    let Pair { client, server } = &scene.ring([DEFAULT; 2]);
    depart(server);
    client.poll(POLLRDHUP);
    client.write(MESSAGE);
    client.poll(0);
    let refusal = format!("{:?}", client.begin("write", MESSAGE).finish());
    [vec![refusal], aftermath(client)].concat()
}

/// It makes no call but small writes, far too few to fill a ring.
fn a_writer_that_never_looks_is_told(scene: &Scene, depart: Departure) -> Vec<String> {
    let Pair { client, server } = &scene.ring([DEFAULT; 2]);
    depart(server);
    let mut ending = String::new();
    wait_until("a write fails", || {
        ending = client.begin("write", 1).finish().1;
        ending != DONE
    });
    vec![ending]
}

fn transfer(end: &End, verb: &str, go: &dyn Fn()) -> String {
    let transfer = end.begin_aside(verb, ENDLESS);
    end.subject.await_blocked();
    assert!(!transfer.pending.is_answered());
    go();
    transfer.finish().1
}

fn wait(end: &End, verb: &str, events: Option<i16>, go: &dyn Fn()) -> String {
    let events = events.map(|it| format!(" {it}")).unwrap_or_default();
    let waiting = (end.subject).begin(format_args!("aside {verb} {}{events}", end.fd));
    end.subject.await_blocked();
    assert!(!waiting.is_answered());
    go();
    waiting.answer()
}

/// The blocked reader may hear of the death before the peer's socket has closed.
fn a_reset_is_reported_once() {
    like_linux(|scene| {
        let client = scene.start(DEFAULT);
        for _ in 0..10 {
            let pair = scene.connect([&client, &scene.start(DEFAULT)]);
            let Pair { client, server } = &pair;
            scene.await_ring(&pair);
            scene.leave_unread(client, server);
            assert_eq!(
                transfer(client, "read", &|| server.subject.kill()),
                "ECONNRESET"
            );
            assert_eq!(client.begin("write", 1).finish(), (0, "EPIPE".into()));
            assert_eq!(client.drain(), (0, "EOF".into()));
            client.close();
        }
    });
}

fn a_stopped_peer_gives_back_pressure() {
    const MORE: u64 = 16 << 20;
    like_linux(|scene| {
        let pair = scene.ring([DEFAULT; 2]);
        let Pair { client, server } = &pair;
        server.subject.stop();
        scene.assert_bypassed(|| client.write(UNREAD));
        let filled = client.fill();
        let writing = client.begin_aside("write", MORE);
        client.subject.await_blocked();
        if scene.has_sidewire {
            let has_left = || client.subject.counter("ring_exits") == 1;
            wait_until("it has left the full ring", has_left);
        }
        assert!(!writing.pending.is_answered());
        server.subject.resume();
        server.read(UNREAD + filled + MORE);
        writing.succeed();
        let events = client.poll(POLLOUT);
        scene.await_ring(&pair);
        pair.hang_up();
        events
    });
}

fn a_stopped_peer_gets_what_a_killed_one_wrote() {
    like_linux(|scene| {
        let Pair { client, server } = &scene.ring([DEFAULT; 2]);
        server.subject.stop();
        scene.assert_bypassed(|| client.write(UNREAD));
        let filled = client.fill();
        client.subject.kill();
        server.subject.resume();
        assert_eq!(server.drain(), (UNREAD + filled, "EOF".into()));
    });
}
