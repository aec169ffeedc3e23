//! Captures, as tcpdump and tshark read them.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::net::TcpStream;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::SystemTime;

use sidewire_tests::{
    Process, Program, TIME_LIMIT, accelerated, assert_bypassed, drivers, lab, wait_until,
};

use super::{assert_failed, looking};
use crate::conversation::{FRAMES, ROUNDS, converse, echo_datagrams, expect};
use crate::puppet::Puppet;
use crate::rig::{address, dial_datagrams};
use crate::scratch::Scratch;
use crate::subject::payload::Payload;
use crate::{Cases, cases, subject};

pub(crate) const CASES: Cases<fn()> = cases![
    tshark_reads_both_directions_with_nanosecond_times,
    every_byte_of_a_bulk_transfer_is_there,
    a_stuck_reader_loses_captures_and_no_traffic,
    the_capture_ends_with_the_process_and_has_its_last_frames,
    one_reader_at_a_time_and_a_killed_one_is_replaced,
    what_cannot_be_captured_gets_a_clear_error,
];

fn start(puppet: &Puppet, scratch: &Scratch, flags: &str) -> (Program, PathBuf) {
    let file = scratch.path().join("capture.pcapng");
    let dump = Program::start_here(looking("dump", puppet.pid(), flags).arg("-w").arg(&file));
    dump.wait_for_output("capturing");
    (dump, file)
}

/// The frames captured and dropped, by its last words.
#[track_caller]
fn totals(stderr: &str) -> [u64; 2] {
    let line = stderr.lines().find(|line| line.contains("captured"));
    let mut numbers = line
        .expect(stderr)
        .split(' ')
        .filter_map(|it| it.parse().ok());
    [(); 2].map(|()| numbers.next().unwrap())
}

#[track_caller]
fn interrupt(dump: Program) -> [u64; 2] {
    dump.process.signal(libc::SIGINT).unwrap();
    let finished = dump.finish();
    assert!(finished.status.success(), "{finished:?}");
    totals(&finished.stderr)
}

/// From standard input, since tcpdump gives up root before it opens a file.
fn tcpdump(file: &Path, filter: &str) -> String {
    let mut command = Command::new("tcpdump");
    let output = command
        .args(["-nr", "-", filter])
        .stdin(File::open(file).unwrap())
        .output();
    let output = output.expect("tcpdump is installed");
    assert!(output.status.success(), "{output:?}");
    String::from_utf8(output.stdout).unwrap()
}

fn now() -> u128 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap().as_nanos()
}

fn tshark_reads_both_directions_with_nanosecond_times() {
    const LENGTHS: [usize; 5] = [1, 178, 179, 700, 1400];
    let (lab, scratch) = (lab(), Scratch::new());
    let puppet = Puppet::start(&lab.near, "");
    let fd = puppet.order(format_args!("bind {}", address(&lab.near)));
    puppet.order(format_args!("echo-datagrams {fd}"));
    let peer = dial_datagrams(&lab.far, address(&lab.near));
    wait_until("replies leave by the device", || {
        echo_datagrams(&peer, [1]);
        puppet.stat()["counters"]["datagrams_sent"] != 0
    });
    let ((dump, file), earliest) = (start(&puppet, &scratch, "-c 10"), now());
    echo_datagrams(&peer, LENGTHS.into_iter().chain([9]));
    assert_eq!(totals(&dump.finish().stderr), [10, 0]);
    assert_eq!(fs::metadata(&file).unwrap().mode() & 0o077, 0);

    let mut tshark = Command::new("tshark");
    tshark
        .args("-n -d udp.port==7000,data -T fields -r".split(' '))
        .arg(&file);
    let fields =
        "frame.time_epoch frame.interface_name frame.packet_flags_direction ip.src udp.payload";
    tshark.args(fields.split(' ').flat_map(|field| ["-e", field]));
    let printed = Program::start_here(&mut tshark).succeed();
    let rows = printed.lines().map(|row| row.split_once('\t').unwrap());
    let (times, rows): (Vec<_>, Vec<_>) = rows.unzip();
    let expected = LENGTHS.iter().flat_map(|&length| {
        let bytes = Payload::bytes(length, length).into_iter();
        let payload: String = bytes.map(|byte| format!("{byte:02x}")).collect();
        [(1, lab.far.ipv4()), (2, lab.near.ipv4())].map(|(direction, source)| {
            format!(
                "{}\t{direction:#010x}\t{source}\t{payload}",
                lab.near.interface().name
            )
        })
    });
    assert_eq!(rows, expected.collect::<Vec<_>>());
    let times: Vec<u128> = times
        .iter()
        .map(|it| it.replace('.', "").parse().unwrap())
        .collect();
    assert!(
        times.is_sorted() && earliest <= times[0] && times[9] <= now(),
        "{times:?}"
    );
    assert!(times.iter().any(|time| time % 1000 != 0), "{times:?}");
    assert_bypassed(&lab.near, 12);
}

/// Echoes `blocks` of 50,000 bytes.
fn transfer(mut peer: &TcpStream, blocks: usize) {
    let block = Payload::bytes(0, 50_000);
    for _ in 0..blocks {
        peer.write_all(&block).unwrap();
        expect(peer, &block);
    }
}

fn every_byte_of_a_bulk_transfer_is_there() {
    for driver in drivers() {
        let (lab, scratch) = (lab(), Scratch::new());
        let puppet = Puppet::start_as(&lab.near, accelerated(&driver, subject::path()));
        let peer = puppet.echoing(&lab);
        let (dump, file) = start(&puppet, &scratch, "");
        transfer(&peer[0], 20);
        let [frames, dropped] = interrupt(dump);
        assert_eq!(
            (tcpdump(&file, "").lines().count() as u64, dropped),
            (frames, 0)
        );
        for host in [&lab.near, &lab.far] {
            let printed = tcpdump(&file, &format!("tcp and src {}", host.ipv4()));
            let lengths = printed
                .lines()
                .map(|line| line.rsplit_once("length ").expect(line).1);
            let bytes: usize = lengths.map(|length| length.parse::<usize>().unwrap()).sum();
            assert!(bytes >= 1_000_000, "{bytes} bytes in\n{printed}");
        }
        assert_bypassed(&lab.near, 40);
    }
}

fn a_stuck_reader_loses_captures_and_no_traffic() {
    let (lab, scratch) = (lab(), Scratch::new());
    let puppet = Puppet::start(&lab.near, "");
    let peer = puppet.echoing(&lab);
    let mut command = looking("dump", puppet.pid(), "-w -");
    let mut dump = Process::spawn(command.stdout(Stdio::piped()).stderr(Stdio::piped())).unwrap();
    let (mut stdout, mut stderr) = (dump.stdout.take().unwrap(), dump.stderr.take().unwrap());
    stderr.read_exact(&mut [0]).unwrap();
    // More than the queue and the pipe hold, while nobody reads the pipe.
    transfer(&peer[0], 120);
    assert_eq!(puppet.stat()["sockets"][0]["accelerated"], true);

    dump.signal(libc::SIGINT).unwrap();
    let file = scratch.path().join("capture.pcapng");
    io::copy(&mut stdout, &mut File::create(&file).unwrap()).unwrap();
    assert!(dump.wait(TIME_LIMIT).unwrap().unwrap().success());
    let [frames, dropped] = totals(&io::read_to_string(stderr).unwrap());
    assert!(frames > 0 && dropped > 0, "{frames} and {dropped}");
    assert_eq!(tcpdump(&file, "").lines().count() as u64, frames);
    assert_bypassed(&lab.near, FRAMES);
}

fn the_capture_ends_with_the_process_and_has_its_last_frames() {
    let (lab, scratch) = (lab(), Scratch::new());
    let puppet = Puppet::start(&lab.near, "");
    let (fd, _peer) = puppet.connect(&lab);
    let (dump, file) = start(&puppet, &scratch, "");
    puppet.order(format_args!("write {fd} 70"));
    puppet.program.succeed();
    let finished = dump.finish();
    assert!(finished.status.success(), "{finished:?}");
    assert!(finished.stderr.ends_with(" 0 dropped\n"), "{finished:?}");
    let sent = tcpdump(&file, &format!("src {}", lab.near.ipv4()));
    assert!(
        sent.contains("length 70") && sent.contains("Flags [F"),
        "{sent}"
    );
}

fn one_reader_at_a_time_and_a_killed_one_is_replaced() {
    let (lab, scratch) = (lab(), Scratch::new());
    let puppet = Puppet::start(&lab.near, "");
    let peer = puppet.echoing(&lab);
    let (first, _) = start(&puppet, &scratch, "");
    let second = Program::start_here(&mut looking("dump", puppet.pid(), "-w -"));
    assert_failed(&second.finish(), "another `sidewire dump`");
    drop(first);
    let (third, file) = start(&puppet, &scratch, "");
    converse(&peer, ROUNDS);
    wait_until("frames reach the file", || {
        fs::metadata(&file).unwrap().len() > 10_000
    });
    puppet.program.process.signal(libc::SIGKILL).unwrap();
    let finished = third.finish();
    assert!(finished.status.success(), "{finished:?}");
    assert!(finished.stderr.contains("may be missing"), "{finished:?}");
    assert_eq!(
        tcpdump(&file, "").lines().count() as u64,
        totals(&finished.stderr)[0]
    );
}

fn what_cannot_be_captured_gets_a_clear_error() {
    let (lab, scratch) = (lab(), Scratch::new());
    let puppet = Puppet::start(&lab.near, "");
    let dump =
        |file: &Path| Program::start_here(looking("dump", puppet.pid(), "-w").arg(file)).finish();
    puppet.order("listen 127.0.0.1:80");
    assert_failed(&dump(Path::new("-")), "tcpdump sees all its traffic");
    puppet.order("listen 0.0.0.0:81");
    assert_failed(&dump(&scratch.path().join("absent/file")), "cannot create");
    assert_failed(&dump(Path::new("/dev/full")), "No space left");
}
