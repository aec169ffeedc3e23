//! Seeded streams in both directions, which are thrown off the ring at random moments and find
//! their way back, until one end is killed.

use std::fs::Permissions;
use std::os::unix::fs::PermissionsExt;
use std::sync::atomic::Ordering::SeqCst;
use std::thread;

use sidewire_tests::{Random, named_tests, setting, wait_until};
use tempfile::NamedTempFile;

use crate::end::End;
use crate::process::{DEFAULT, LATENCY, Launch, Pending};
use crate::scene::{Scene, Tests};
use crate::subject::{DONE, Flow};

pub(crate) const TESTS: Tests = named_tests![
    by_default,
    under_latency,
    between_different_users_and_profiles,
    on_linux,
];

/// How many times each test here has the stream on a ring and disturbs it.
const MOVES: &str = "TEST_MOVES";
/// Chooses the sizes, the pauses and the moments.
const SEED: &str = "TEST_SEED";

/// A connection has this many moves at most before its kill.
const MOVES_IN_A_LIFE: u64 = 5;

fn by_default() {
    stress(Scene::new, [DEFAULT; 2], 0);
}

fn under_latency() {
    stress(Scene::new, [LATENCY; 2], 1);
}

fn between_different_users_and_profiles() {
    stress(Scene::new, [DEFAULT.privileged(), LATENCY], 2);
}

/// Shows that the others ask for no more than Linux does.
fn on_linux() {
    stress(Scene::on_linux, [DEFAULT; 2], 3);
}

/// A thread of a subject's that writes or reads without end.
struct Worker<'a> {
    flow: Flow,
    ending: Pending<'a>,
    _file: NamedTempFile,
}

impl<'a> Worker<'a> {
    fn start(end: &'a End, event: i16, position: u64, random: &mut Random) -> Self {
        let file = NamedTempFile::new().unwrap();
        file.as_file().set_len(4096).unwrap();
        let open_to_all = Permissions::from_mode(0o666);
        file.as_file().set_permissions(open_to_all).unwrap();
        let flow = Flow::in_file(file.as_file());
        flow.position.store(position, SeqCst);
        let (fd, path, seed) = (end.fd, file.path().display(), random.below(1 << 30));
        let ending = (end.subject).begin(format_args!("aside flow {event} {fd} {path} {seed}"));
        Self {
            flow,
            ending,
            _file: file,
        }
    }

    fn position(&self) -> u64 {
        self.flow.position.load(SeqCst)
    }

    #[track_caller]
    fn await_state(&self, what: &str, condition: impl Fn() -> bool) {
        wait_until(what, || condition() || self.ending.is_answered());
        assert!(!self.ending.is_answered(), "{}", self.ending.answer());
    }
}

struct Side<'a> {
    name: &'static str,
    end: &'a End,
    writer: Worker<'a>,
    reader: Worker<'a>,
}

/// Prints how a connection came to fail.
struct History<'a> {
    scene: &'a Scene,
    sides: &'a [Side<'a>; 2],
    events: Vec<String>,
}

impl Drop for History<'_> {
    fn drop(&mut self) {
        if !thread::panicking() {
            return;
        }
        eprintln!("{}", self.events.join("\n"));
        for Side {
            name,
            writer,
            reader,
            ..
        } in self.sides
        {
            let (written, read) = (writer.position(), reader.position());
            eprintln!("the {name} writes at {written} and reads at {read}");
        }
        eprintln!("{}", self.scene.run("ss -Htnoimp"));
    }
}

#[derive(Debug, Default)]
struct Totals {
    moves: u64,
    /// As `sidewire stat` counts them, at one end.
    entries: u64,
    exits: u64,
    relays: usize,
    kills: u64,
    bytes: u64,
}

fn stress(scene: fn() -> Scene, launches: [Launch; 2], variant: u64) {
    let (seed, moves) = (setting(SEED, 1), setting(MOVES, 60));
    let (mut random, mut totals) = (Random::new(seed << 8 | variant), Totals::default());
    let has_sidewire = scene().has_sidewire;
    while totals.moves < moves {
        live(&scene(), launches, &mut random, &mut totals);
    }
    println!("seed {seed}: {totals:?}");
    // Each kill ends a connection that had entered once without a disturbance to thank for it.
    let has_moved = totals.entries > totals.kills && totals.exits >= moves / 4;
    assert!(has_moved || !has_sidewire, "{totals:?}");
}

/// One connection, from its start to a kill.
fn live(scene: &Scene, launches: [Launch; 2], random: &mut Random, totals: &mut Totals) {
    let pair = scene.pair(launches);
    let sides = [("client", &pair.client), ("server", &pair.server)].map(|(name, end)| Side {
        name,
        end,
        writer: Worker::start(end, libc::POLLOUT, end.sent.get(), random),
        reader: Worker::start(end, libc::POLLIN, end.received.get(), random),
    });
    let mut history = History {
        scene,
        sides: &sides,
        events: vec![],
    };
    for _ in 0..MOVES_IN_A_LIFE {
        scene.repeat_until_bypassed(|| await_progress(&sides));
        totals.moves += 1;
        history.events.push("on the ring".into());
        for _ in 0..random.magnitude(2) {
            random.pause(14);
            disturb(shuffled(&sides, random), random, &mut history.events);
        }
        await_progress(&sides);
        // A stream that a relay feeds stays off the ring.
        if scene.relays() > 0 {
            break;
        }
    }
    totals.relays += scene.relays();
    if scene.has_sidewire {
        totals.entries += pair.client.subject.counter("ring_entries");
        totals.exits += pair.client.subject.counter("ring_exits");
    }
    if scene.relays() == 0 && random.below(3) > 0 {
        scene.repeat_until_bypassed(|| await_progress(&sides));
    }
    kill(shuffled(&sides, random), random);
    scene.await_no_relay();
    totals.kills += 1;
    let received = |side: &Side| side.reader.position() - side.end.received.get();
    totals.bytes += sides.iter().map(received).sum::<u64>();
}

fn shuffled<'a, 'b>(sides: &'a [Side<'b>; 2], random: &mut Random) -> [&'a Side<'b>; 2] {
    let first = random.below(2);
    [&sides[first], &sides[1 - first]]
}

/// In each direction, bytes that are written from now on arrive.
fn await_progress([client, server]: &[Side; 2]) {
    for (from, to) in [(client, server), (server, client)] {
        let goal = from.writer.position() + (1 << 17);
        (to.reader).await_state("the stream goes on", || to.reader.position() > goal);
    }
}

fn disturb([ours, theirs]: [&Side; 2], random: &mut Random, events: &mut Vec<String>) {
    let subject = &ours.end.subject;
    let mut note = |event: &str| events.push(format!("the {} {event}", ours.name));
    match random.below(12) {
        0..3 => {
            note("forks");
            assert_eq!(subject.ask(format!("fork {}", random.magnitude(14))), DONE);
        }
        3..7 => {
            let (verb, worker) = [("write", &ours.writer), ("read", &ours.reader)][random.below(2)];
            note(&format!("has a child {verb}"));
            let calls = worker.flow.child_calls;
            calls.store(random.magnitude(6) as u64, SeqCst);
            worker.await_state("the child has gone", || calls.load(SeqCst) == 0);
        }
        7..9 => {
            let option = [libc::SO_SNDBUF, libc::SO_RCVBUF][random.below(2)];
            let size = (64 << 10) + random.below(128 << 10);
            note(&format!("sets option {option} to {size}"));
            subject.number(format_args!("option {} {option} {size}", ours.end.fd));
        }
        choice => {
            note("stops for a while");
            subject.stop();
            random.pause(18);
            if choice > 9 {
                note("has its peer fork meanwhile");
                assert_eq!(theirs.end.subject.ask("fork 0"), DONE);
            }
            subject.resume();
        }
    }
}

/// Linux resets a connection whose dead end has bytes unread, and drops what that had yet to send.
/// Half of the time the survivor falls silent first, so that it must get everything.
fn kill([victim, survivor]: [&Side; 2], random: &mut Random) {
    let is_silent = random.below(2) == 0;
    if is_silent {
        survivor.writer.flow.stop.store(1, SeqCst);
        assert_eq!(survivor.writer.ending.answer(), DONE);
        let has_read = || victim.reader.position() == survivor.writer.position();
        victim.reader.await_state("all is read", has_read);
    }
    if random.below(3) == 0 {
        victim.writer.flow.child_calls.store(100, SeqCst);
    }
    random.pause(15);
    victim.end.subject.kill();
    let endings = [&survivor.reader, &survivor.writer].map(|it| it.ending.answer());
    let (read, written) = (survivor.reader.position(), victim.writer.position());
    match endings.each_ref().map(String::as_str) {
        ["EOF", DONE | "EPIPE"] => assert!(read >= written, "{read} of {written}, {endings:?}"),
        ["ECONNRESET", "EPIPE"] | ["EOF", "ECONNRESET"] if !is_silent => {}
        _ => panic!("{endings:?} after {read} of {written} bytes"),
    }
    survivor.end.close();
}
