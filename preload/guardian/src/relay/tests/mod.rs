//! The relay between two kernel sockets. These tests need root, for their namespaces.

mod scene;

use std::io::{ErrorKind, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::os::fd::AsRawFd;
use std::path::Path;
use std::process::Command;
use std::time::Duration;
use std::{env, fs, thread};

use libc::{IPPROTO_TCP, POLLHUP, POLLPRI, POLLRDHUP, SOL_SOCKET};
use rustix::io::{Errno, FdFlags};
use rustix::net::{RecvFlags, SendFlags, sockopt};
use rustix::process::{Resource, Rlimit, setrlimit};
use scene::*;
use sidewire_sys::{kernel, syscall};

use super::pair::accept_from;
use super::{Backlog, COPIED_OPTIONS, start, start_with_limit};
use crate::descriptor::Descriptor;

#[test]
fn the_backlog_is_spliced_into_both_streams() {
    let (socket, peer) = connection();
    write(&peer, b"ab");
    let backlog = Backlog {
        after: 3,
        unread: b"def",
        duplicates: 2,
        unsent: b"12",
        is_reset: false,
    };
    let program = relayed(socket, backlog);
    write(&program, b"34");
    expect(&peer, b"1234");
    expect(&program, b"ab");
    write(&peer, b"c");
    expect(&program, b"cdef");
    write(&peer, b"e");
    write(&peer, b"fgh");
    peer.shutdown(Shutdown::Write).unwrap();
    expect(&program, b"gh");
    expect_end(&program);
    write(&program, b"5");
    program.shutdown(Shutdown::Write).unwrap();
    expect(&peer, b"5");
    expect_end(&peer);
    expect_exit();
}

#[test]
fn a_full_ring_is_readable_at_once() {
    let ((socket, _peer), bytes) = (connection(), pattern(1 << 20));
    socket.set_nonblocking(true).unwrap();
    expect(&relayed(socket, unread(&bytes)), &bytes);
}

#[test]
fn a_socket_in_close_wait_ends_though_its_duplicates_never_come() {
    let (socket, peer) = connection();
    drop(peer);
    wait_for_event(&socket, POLLRDHUP);
    let backlog = Backlog {
        duplicates: 4,
        ..unread(b"last")
    };
    let mut program = relayed(socket, backlog);
    expect(&program, b"last");
    expect_end(&program);
    wait_until(|| program.write(b"x").is_err());
    expect_exit();
}

#[test]
fn a_stream_with_a_gap_is_reset() {
    let (socket, peer) = connection();
    write(&peer, b"a");
    drop(peer);
    let backlog = Backlog {
        after: 2,
        ..unread(b"c")
    };
    let program = relayed(socket, backlog);
    expect(&program, b"a");
    expect_reset(&program);
}

#[test]
fn a_reset_socket_keeps_its_names_and_gives_every_byte_first() {
    let ((socket, peer), bytes) = (connection(), pattern(HUGE));
    let names = (socket.local_addr().unwrap(), socket.peer_addr().unwrap());
    write(&peer, b"tail");
    reset(peer);
    wait_for_event(&socket, POLLHUP);
    let program = relayed(socket, unread(&bytes));
    let seen = (program.local_addr().unwrap(), program.peer_addr().unwrap());
    assert_eq!(seen, names);
    // The relay's own write takes the error, and must not turn it into an end of stream.
    write(&program, &bytes);
    expect(&program, &bytes);
    expect(&program, b"tail");
    expect_reset(&program);
    expect_exit();
}

#[test]
fn is_reset_shows_no_end_of_stream() {
    for (after, length) in [(0, 0), (0, 1 << 20), (1, 5), (0, HUGE)] {
        for is_peer_gone in [false, true] {
            let ((socket, peer), bytes) = (connection(), pattern(length));
            write(&peer, &b"a"[..after]);
            let _peer = (!is_peer_gone).then_some(peer);
            let backlog = Backlog {
                after: after as u64,
                is_reset: true,
                ..unread(&bytes)
            };
            let program = relayed(socket, backlog);
            expect(&program, &[&b"a"[..after], &bytes].concat());
            expect_reset(&program);
            expect_exit();
        }
    }
}

#[test]
fn is_reset_fails_the_first_write() {
    for (length, kind) in [
        (5, ErrorKind::ConnectionReset),
        (HUGE, ErrorKind::BrokenPipe),
    ] {
        let ((socket, _peer), bytes) = (connection(), pattern(length));
        let backlog = Backlog {
            is_reset: true,
            ..unread(&bytes)
        };
        let mut program = relayed(socket, backlog);
        assert_eq!(program.write(b"x").unwrap_err().kind(), kind);
        expect(&program, &bytes);
    }
}

#[test]
fn a_close_with_unread_bytes_resets_the_peer_after_the_unsent_ones() {
    let ((socket, peer), bytes) = (connection(), pattern(HUGE));
    let backlog = Backlog {
        unread: b"x",
        ..unsent(&bytes)
    };
    drop(relayed(socket, backlog));
    expect(&peer, &bytes);
    expect_reset(&peer);
    expect_exit();
}

#[test]
fn duplicates_that_follow_a_close_cost_no_unsent_byte() {
    let ((socket, peer), bytes) = (connection(), pattern(HUGE));
    let backlog = Backlog {
        duplicates: HUGE as u64,
        ..unsent(&bytes)
    };
    let program = relayed(socket, backlog);
    write(&program, b"tail");
    drop(program);
    write(&peer, &bytes);
    expect(&peer, &bytes);
    expect(&peer, b"tail");
    expect_end(&peer);
    expect_exit();
}

#[test]
fn a_blocked_direction_leaves_the_other_free() {
    let bytes = pattern(HUGE);
    for is_inbound_blocked in [false, true] {
        let (socket, peer) = connection();
        let (program, blocked, free);
        if is_inbound_blocked {
            program = relayed(socket, unread(&bytes));
            (blocked, free) = (&program, &peer);
        } else {
            program = relayed(socket, unsent(&bytes));
            (blocked, free) = (&peer, &program);
        }
        thread::scope(|scope| {
            scope.spawn(|| write(blocked, &bytes));
            expect(free, &bytes);
        });
        expect(blocked, &bytes);
    }
}

#[test]
fn it_outlasts_a_shutdown_but_not_a_close() {
    let (socket, peer) = connection();
    let limit = Duration::ZERO;
    let new = start_with_limit(socket.as_raw_fd(), Backlog::default(), limit);
    let program = TcpStream::from(new.unwrap());
    program.shutdown(Shutdown::Write).unwrap();
    expect_end(&peer);
    write(&peer, b"answer");
    expect(&program, b"answer");
    drop(program);
    expect_exit();
    assert!(!kernel::is_nonblocking(socket.as_raw_fd()));
}

#[test]
fn an_earlier_shutdown_still_holds() {
    let (socket, peer) = connection();
    socket.shutdown(Shutdown::Write).unwrap();
    let mut program = relayed(socket, unread(b"a"));
    assert_eq!(
        program.write(b"x").unwrap_err().kind(),
        ErrorKind::BrokenPipe
    );
    write(&peer, b"b");
    drop(peer);
    expect(&program, b"ab");
    expect_end(&program);
    expect_exit();
}

#[test]
fn a_peer_that_takes_nothing_is_given_up() {
    let ((socket, mut peer), bytes) = (connection(), pattern(HUGE));
    let limit = Duration::from_millis(100);
    drop(start_with_limit(socket.as_raw_fd(), unsent(&bytes), limit).unwrap());
    expect_exit();
    let error = peer.read_to_end(&mut Vec::new()).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::ConnectionReset);
}

#[test]
fn a_program_that_never_reads_learns_of_a_reset() {
    let ((socket, peer), bytes) = (connection(), pattern(HUGE));
    let limit = Duration::from_millis(100);
    let new = start_with_limit(socket.as_raw_fd(), unread(&bytes), limit);
    let mut program = TcpStream::from(new.unwrap());
    reset(peer);
    wait_until(|| program.write(b"x").is_err());
    expect_exit();
}

#[test]
fn urgent_bytes_stay_urgent() {
    let (socket, peer) = connection();
    let program = relayed(socket, Backlog::default());
    for (from, to) in [(&program, &peer), (&peer, &program)] {
        rustix::net::send(from, b"ab!", SendFlags::OOB).unwrap();
        write(from, b"cd");
        wait_for_event(to, POLLPRI);
        let mut urgent = [0];
        rustix::net::recv(to, &mut urgent, RecvFlags::OOB).unwrap();
        assert_eq!(&urgent, b"!");
        expect(to, b"abcd");
    }
}

#[test]
fn options_move_to_the_new_socket() {
    let (socket, peer) = connection();
    let fd = socket.as_raw_fd();
    for (level, name) in COPIED_OPTIONS {
        // Those that take a structure refuse this, and are set otherwise.
        let _ = kernel::set_int_option(fd, level, name, 100);
    }
    kernel::set_int_option(fd, IPPROTO_TCP, libc::TCP_USER_TIMEOUT, 60_000).unwrap();
    sockopt::set_socket_linger(&socket, Some(Duration::from_secs(7))).unwrap();
    socket.set_nonblocking(true).unwrap();
    let all = |fd| COPIED_OPTIONS.map(|(level, name)| kernel::option_bytes::<16>(fd, level, name));
    let before = all(fd);
    assert!(!before.contains(&[0; 16]));
    let program = TcpStream::from(start(fd, unsent(b"a")).unwrap());
    let new = program.as_raw_fd();
    assert_eq!(all(new), before);
    assert_eq!(rustix::io::fcntl_getfd(&program), Ok(FdFlags::CLOEXEC));
    expect(&peer, b"a");
    write(&peer, b"b");
    wait_until(|| kernel::queue_length(new, libc::FIONREAD) == 1);
    assert!(kernel::is_nonblocking(new) && kernel::is_nonblocking(fd));
    assert_eq!(kernel::int_option(fd, IPPROTO_TCP, libc::TCP_CORK), 0);
    assert_eq!(kernel::int_option(fd, SOL_SOCKET, libc::SO_RCVLOWAT), 1);
}

fn callers() -> [Caller; 4] {
    [(true, true), (true, false), (false, true), (false, false)].map(|(is_root, has_namespaces)| {
        Caller {
            is_root,
            has_namespaces,
        }
    })
}

#[test]
fn the_new_socket_has_the_old_names() {
    for caller in callers() {
        isolate();
        ip("address add 192.0.2.1/32 dev lo");
        ip("address add 2001:db8::1/128 dev lo nodad");
        wait_until(|| {
            let refused = TcpStream::connect("[2001:db8::1]:9").unwrap_err();
            refused.kind() == ErrorKind::ConnectionRefused
        });
        for (bound, target) in [
            ("127.0.0.2:80", "127.0.0.2:80"),
            ("192.0.2.1:81", "192.0.2.1:81"),
            ("[::1]:82", "[::1]:82"),
            ("[2001:db8::1]:83", "[2001:db8::1]:83"),
            ("[::]:84", "127.0.0.1:84"),
            ("[::]:85", "192.0.2.1:85"),
        ] {
            let (socket, peer) = connect(bound, target);
            let names = |it: &TcpStream| [it.local_addr().unwrap(), it.peer_addr().unwrap()];
            let old = names(&socket);
            let program = caller.relayed(socket, unread(b"a"));
            let new = names(&program);
            assert_eq!(new.map(|it| it.ip()), old.map(|it| it.ip()), "{caller:?}");
            assert_eq!(new == old, caller.has_namespaces, "{caller:?} {target}");
            write(&peer, b"b");
            expect(&program, b"ab");
            write(&program, b"c");
            drop(program);
            expect(&peer, b"c");
            expect_end(&peer);
            expect_exit();
        }
    }
}

#[test]
fn only_our_own_connection_is_accepted() {
    isolate();
    let listener = TcpListener::bind("127.0.0.1:80").unwrap();
    listener.set_nonblocking(true).unwrap();
    let listener = Descriptor::new(listener.into());
    let [other, ours] = [(); 2].map(|()| TcpStream::connect("127.0.0.1:80").unwrap());
    let name = ours.local_addr().unwrap();
    let accepted = accept_from(&listener, name).unwrap();
    assert_eq!(kernel::peer_address(accepted.as_raw_fd()), Some(name));
    expect_end(&other);
    assert_eq!(accept_from(&listener, name).err(), Some(Errno::TIMEDOUT));
}

#[test]
fn an_address_that_has_gone_gives_way_to_loopback() {
    isolate();
    ip("address add 192.0.2.1/32 dev lo");
    let (socket, peer) = connect("192.0.2.1:80", "192.0.2.1:80");
    reset(peer);
    wait_for_event(&socket, POLLHUP);
    ip("address delete 192.0.2.1/32 dev lo");
    let caller = Caller {
        is_root: false,
        has_namespaces: false,
    };
    let program = caller.relayed(socket, unread(b"a"));
    assert!(program.local_addr().unwrap().ip().is_loopback());
    expect(&program, b"a");
    expect_reset(&program);
}

#[test]
fn the_process_holds_nothing_of_the_programs() {
    for caller in callers() {
        let (socket, peer) = connection();
        rustix::io::fcntl_setfd(&peer, FdFlags::empty()).unwrap();
        let _program = caller.relayed(socket, unsent(b"a"));
        rustix::io::fcntl_setfd(&peer, FdFlags::CLOEXEC).unwrap();
        expect(&peer, b"a");
        let folder = relay_process();
        let status = fs::read_to_string(folder.join("status")).unwrap();
        let field = |name: &str| {
            let line = status.lines().find_map(|line| line.strip_prefix(name));
            line.unwrap().split_whitespace().next().unwrap()
        };
        assert_eq!(field("Name:"), "sidewire-relay");
        for set in ["CapInh:", "CapPrm:", "CapEff:", "CapAmb:"] {
            assert_eq!(field(set), "0000000000000000");
        }
        assert_eq!(field("SigBlk:"), "fffffffffffbfeff");
        assert_eq!(field("NSsid:"), field("Pid:"));
        assert_ne!(field("PPid:"), std::process::id().to_string());
        assert_eq!(fs::read_dir(folder.join("fd")).unwrap().count(), 4);
        let root = if caller.has_namespaces { "/" } else { "/usr" };
        assert_eq!(fs::read_link(folder.join("cwd")).unwrap(), Path::new(root));
    }
}

/// Limits and signals are a whole process's, so the test runs itself again in one of its own.
#[test]
fn the_caller_gets_no_signal_and_no_child() {
    const IS_ALONE: &str = "RELAY_TEST_IS_ALONE";
    if env::var_os(IS_ALONE).is_none() {
        let mut again = Command::new(env::current_exe().unwrap());
        again.args(["--exact", thread::current().name().unwrap()]);
        let output = again.env(IS_ALONE, "1").output().unwrap();
        let said = String::from_utf8_lossy(&output.stdout);
        return assert!(said.contains(" 1 passed"), "{output:?}");
    }
    extern "C" fn fail(_: libc::c_int) {
        std::process::abort();
    }
    let ((socket, peer), bytes) = (connection(), pattern(1 << 20));
    // SAFETY: the handler only aborts.
    unsafe { libc::signal(libc::SIGCHLD, fail as *const () as usize) };
    let open = kernel::open_descriptors();
    for size in [0, 1 << 19] {
        let limit = Rlimit {
            current: Some(size),
            maximum: Some(1 << 30),
        };
        setrlimit(Resource::Fsize, limit).unwrap();
        let refused = start(socket.as_raw_fd(), unsent(&bytes));
        assert_eq!(refused.unwrap_err(), Errno::FBIG);
    }
    drop(start(socket.as_raw_fd(), unsent(b"only")).unwrap());
    expect(&peer, b"only");
    expect_end(&peer);
    expect_exit();
    assert_eq!(kernel::open_descriptors(), open);
    // SAFETY: both pointers are null.
    let child = unsafe { syscall!(SYS_wait4, -1_i32, 0, libc::__WALL | libc::WNOHANG, 0) };
    assert_eq!(child, Err(Errno::CHILD));
}
