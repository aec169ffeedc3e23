//! Writers that are killed at random moments, under loss. Each peer must read exactly the start of
//! the stream, with every `send` that had returned, and then its end.

use std::fs::File;
use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;
use std::{env, thread};

use sidewire_tests::{
    Firewall, Lab, Loss, Program, Random, TIME_LIMIT, accelerated, counts_in, lab, seccomp,
    setting, tape_from,
};

crate::cases![on_a_bare_host, behind_a_firewall, where_repair_is_refused];

/// The first argument with which this program is started again as a writer.
pub(crate) const MARK: &str = "--writer";
/// How many writers the tests of one driver kill between them.
const KILLS: &str = "TEST_KILLS";

pub(crate) fn writer(arguments: &[String]) -> ! {
    let [peer, count, seed, repair] = arguments else {
        panic!("{arguments:?}");
    };
    if repair == "false" {
        let refusal = libc::SECCOMP_RET_ERRNO | libc::EPERM as u32;
        seccomp::intercept(libc::SYS_setsockopt, libc::TCP_REPAIR, refusal);
    }
    let [count] = counts_in(&File::options().read(true).write(true).open(count).unwrap());
    let mut random = Random::new(seed.parse().unwrap());
    let mut socket = TcpStream::connect(peer).unwrap();
    socket.set_nodelay(random.below(2) == 0).unwrap();
    // From orders to bulk, and from a buffer that is always full to one that is mostly empty.
    let (size_bits, pause_bits) = (random.below(16), random.below(12));
    rustix::net::sockopt::set_socket_send_buffer_size(&socket, 4096 << random.below(6)).unwrap();
    loop {
        let rest = tape_from(count.load(SeqCst));
        let piece = &rest[..random.magnitude(size_bits).min(rest.len())];
        count.fetch_add(socket.write(piece).unwrap() as u64, SeqCst);
        if pause_bits > 5 {
            random.pause(pause_bits);
        }
    }
}

fn on_a_bare_host(driver: &str) {
    stress(&lab(), driver, true);
}

fn behind_a_firewall(driver: &str) {
    let lab = lab();
    Firewall::load(&lab.near);
    stress(&lab, driver, true);
}

fn where_repair_is_refused(driver: &str) {
    stress(&lab(), driver, false);
}

fn stress(lab: &Lab, driver: &str, may_repair: bool) {
    let kills = setting(KILLS, 90).div_ceil(CASES.len() as u64);
    let listener = (lab.far.run(|| TcpListener::bind((lab.far.ipv4(), 7000)))).unwrap();
    let loss = Loss::start(&lab.far, 2, 2);
    let mut random = Random::new(setting("TEST_SEED", 1));
    let unread = AtomicU64::new(0);
    thread::scope(|scope| {
        for _ in 0..kills {
            let (file, seed) = (
                tempfile::NamedTempFile::new().unwrap(),
                random.below(1 << 30),
            );
            file.as_file().set_len(8).unwrap();
            let [count] = counts_in(file.as_file());
            let mut command = accelerated(driver, env::current_exe().unwrap());
            command.args([MARK, &listener.local_addr().unwrap().to_string()]);
            (command.arg(file.path())).args([seed.to_string(), may_repair.to_string()]);
            let writer = Program::start(&lab.near, &mut command);
            let (peer, read) = (listener.accept().unwrap().0, &*Box::leak(Box::default()));
            scope.spawn(move || check(peer, read, count, seed));
            while count.load(SeqCst) == 0 {
                thread::sleep(Duration::from_micros(200));
            }
            assert_accelerated(&writer);
            random.pause(15);
            writer.process.signal(libc::SIGKILL).unwrap();
            let early = read.load(SeqCst);
            writer.process.wait(TIME_LIMIT).unwrap().unwrap();
            unread.fetch_add(count.load(SeqCst).saturating_sub(early), SeqCst);
        }
    });
    assert!(loss.has_struck() && unread.load(SeqCst) > 0);
    println!("{kills} kills, with {unread:?} written bytes that the peers had yet to read");
}

/// Other writers' connections are in the kernel by now, so its counters cannot tell. Its own socket
/// can: that has sent nothing.
fn assert_accelerated(writer: &Program) {
    let process = rustix::process::Pid::from_raw(writer.process.id() as i32).unwrap();
    let process = rustix::process::pidfd_open(process, rustix::process::PidfdFlags::empty());
    let flags = rustix::process::PidfdGetfdFlags::empty();
    let socket = rustix::process::pidfd_getfd(process.unwrap(), 3, flags).unwrap();
    let sent = rustix::net::send(&socket, &[], rustix::net::SendFlags::NOSIGNAL);
    let (frozen, unconnected) = (rustix::io::Errno::INVAL, rustix::io::Errno::PIPE);
    assert!(sent == Err(frozen) || sent == Err(unconnected), "{sent:?}");
}

fn check(mut peer: TcpStream, read: &AtomicU64, written: &AtomicU64, seed: usize) {
    peer.set_read_timeout(Some(TIME_LIMIT)).unwrap();
    let (mut room, mut random) = (vec![0; 1 << 16], Random::new(seed as u64));
    loop {
        let expected = tape_from(read.load(SeqCst));
        let room = &mut room[..expected.len().min(1 << 16)];
        match peer.read(room) {
            Ok(0) => break,
            Ok(length) => {
                assert!(
                    room[..length] == expected[..length],
                    "seed {seed}: a wrong byte"
                );
                read.fetch_add(length as u64, SeqCst);
            }
            Err(error) => panic!("seed {seed}: {error} after {read:?} of {written:?}"),
        }
        random.pause(seed % 11);
    }
    let (read, written) = (read.load(SeqCst), written.load(SeqCst));
    assert!(read >= written, "seed {seed}: {read} of {written} bytes");
}
