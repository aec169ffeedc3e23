//! A socket that is given to other code while bytes wait in its ring, with Linux as the oracle.

use sidewire_tests::{named_tests, wait_until};

use crate::end::{End, Pair};
use crate::process::{DEFAULT, LATENCY, Launch, PLAIN};
use crate::scene::{Scene, Test, Tests, UNREAD, like_linux};

pub(crate) const TESTS: Tests = named_tests![
    stat_shows_a_relay,
    a_relay_feeds_each_end_in_turn,
    under_latency_it_returns_with_no_traffic,
    a_vfork_child_that_closes_it_leaves_the_ring_alone,
];

#[derive(Clone, Copy)]
enum Way {
    /// A child or stdio reads and writes, and the subject then goes on.
    Lent,
    Exec,
    /// By `SCM_RIGHTS`, to a process that is started so. The sender then exits.
    Passed(Launch<'static>),
}

/// The subject knows each of the first kind by its name. Only the child of `fork` and those of
/// `preloaded_system` have the library.
const WAYS: [(&str, Way); 9] = [
    ("fork", Way::Lent),
    ("spawn", Way::Lent),
    ("vfork", Way::Lent),
    ("system", Way::Lent),
    ("preloaded_system", Way::Lent),
    ("fdopen", Way::Lent),
    ("exec", Way::Exec),
    ("passed", Way::Passed(DEFAULT)),
    ("passed_to_a_plain_process", Way::Passed(PLAIN)),
];

#[derive(Clone, Copy, PartialEq)]
enum Peer {
    Running,
    Stopped,
    /// With our bytes unread.
    Killed,
    KilledHavingRead,
}

const PEERS: [(&str, Peer); 4] = [
    ("peer_running", Peer::Running),
    ("peer_stopped", Peer::Stopped),
    ("peer_killed", Peer::Killed),
    ("peer_killed_having_read", Peer::KilledHavingRead),
];

pub(crate) fn combinations() -> impl Iterator<Item = (String, Test)> {
    WAYS.into_iter().flat_map(|(name, way)| {
        PEERS.map(|(state, peer)| {
            let test = move || like_linux(|scene| share(scene, name, way, peer));
            (format!("sharing::{name}::{state}"), Box::new(test) as Test)
        })
    })
}

/// Gives how the stream ends, if the peer is killed.
fn share(scene: &Scene, name: &str, way: Way, peer: Peer) -> Option<(u64, String)> {
    let Pair { client, server } = scene.ring([DEFAULT; 2]);
    scene.leave_unread(&client, &server);
    scene.leave_unread(&server, &client);
    let names = client.ask("names");
    match peer {
        Peer::Running => {}
        Peer::Stopped => server.subject.stop(),
        Peer::Killed => server.subject.kill(),
        Peer::KilledHavingRead => {
            server.read(UNREAD);
            server.subject.kill();
        }
    }
    let (client, by) = match way {
        Way::Lent => (client, format!(" {name}")),
        Way::Exec => (exec(client), String::new()),
        Way::Passed(launch) => (pass(scene, &client, launch), String::new()),
    };
    let first = client.begin(&format!("read{by}"), UNREAD / 2).finish();
    assert_eq!(first, (UNREAD / 2, "done".into()));
    client.read(UNREAD / 2);
    if matches!(peer, Peer::Killed | Peer::KilledHavingRead) {
        let ending = client.drain();
        client.close();
        scene.await_no_relay();
        return Some(ending);
    }
    client.begin(&format!("write{by}"), 1000).succeed();
    assert_eq!(client.ask("names"), names);
    server.subject.resume();
    server.read(UNREAD + 1000);
    let pair = Pair { client, server };
    pair.rally(10);
    if peer == Peer::Running && matches!(way, Way::Lent) && name != "fdopen" {
        scene.await_ring(&pair);
    }
    pair.hang_up();
    scene.await_no_relay();
    None
}

fn exec(end: End) -> End {
    let subject = &end.subject;
    subject.begin(format_args!("exec-without-the-library {}", end.fd));
    // An order that came sooner could be lost in the old program's buffer.
    wait_until("the old program has read its last order", || {
        !subject.has_input()
    });
    end.ask("unread");
    assert!(!subject.has_mapped("libsidewire"));
    end
}

fn pass(scene: &Scene, end: &End, launch: Launch) -> End {
    let receiver = scene.start(launch);
    let mailbox = receiver.number("open-mailbox mailbox");
    end.subject.number(format_args!("post {} mailbox", end.fd));
    end.subject.exit();
    let fd = receiver.number(format_args!("collect {mailbox}"));
    End::new(&receiver, fd, [end.sent.get(), end.received.get()])
}

/// A child reads some of what the stopped writer left in the ring, and then the parent the rest.
fn read_by_a_child(writer: &End, reader: &End) {
    writer.subject.stop();
    reader.begin("read fork", UNREAD / 2).succeed();
    reader.read(UNREAD / 2);
    writer.subject.resume();
}

fn stat_shows_a_relay() {
    let scene = Scene::new();
    let pair = scene.ring([DEFAULT; 2]);
    let Pair { client, server } = &pair;
    scene.leave_unread(server, client);
    read_by_a_child(server, client);
    assert_eq!(scene.relays(), 1);
    assert_eq!(client.subject.counter("ring_relays"), 1);
    client.assert_reason("a relay feeds it");
    pair.rally(10);
    client.subject.kill();
    assert_eq!(server.drain(), (0, "EOF".into()));
    server.close();
    scene.await_no_relay();
}

/// The second end has to give its socket away when the first has done so already.
fn a_relay_feeds_each_end_in_turn() {
    like_linux(|scene| {
        let pair = scene.ring([DEFAULT; 2]);
        let Pair { client, server } = &pair;
        scene.leave_unread(client, server);
        scene.leave_unread(server, client);
        read_by_a_child(server, client);
        read_by_a_child(client, server);
        pair.rally(10);
        pair.hang_up();
        scene.await_no_relay();
    });
}

fn under_latency_it_returns_with_no_traffic() {
    let scene = Scene::new();
    let pair = scene.ring([LATENCY; 2]);
    let Pair { client, server } = &pair;
    scene.leave_unread(server, client);
    let resent = scene.data_segments(|| client.begin("read fork", UNREAD).succeed());
    assert!(resent > 0);
    for end in pair.ends() {
        wait_until("it is back", || end.subject.counter("ring_entries") == 2);
    }
    scene.assert_bypassed(|| pair.rally(10));
}

fn a_vfork_child_that_closes_it_leaves_the_ring_alone() {
    for launch in [DEFAULT, DEFAULT.privileged(), LATENCY] {
        let scene = Scene::new();
        let pair = scene.ring([launch; 2]);
        let Pair { client, server } = &pair;
        scene.leave_unread(client, server);
        scene.leave_unread(server, client);
        assert_eq!(client.subject.ask("vfork-and-close-all"), "0");
        client.read(UNREAD);
        server.read(UNREAD);
        scene.assert_bypassed(|| pair.rally(10));
        assert_eq!(client.subject.counter("ring_exits"), 0);
        pair.hang_up();
    }
}
