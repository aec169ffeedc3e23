//! Starting a helper leaves accelerated the sockets that it does not use, and gives it the others.

use crate::children::*;
use crate::kit::*;
use crate::proof::*;
use std::ffi::CString;

cases! {
    FAMILIES: [unmoved_by_system, unmoved_by_popen, unmoved_by_posix_spawn, unmoved_by_vfork,
        unmoved_by_fork, unmoved_by_fork_and_exec, unmoved_by_clone, unmoved_by_a_static_program,
        inherited_through_system, inherited_through_popen, inherited_through_vfork,
        given_by_a_file_action, given_by_dup2_after_vfork],
    IPV4: [unmoved_by_a_failed_spawn, unmoved_by_a_vfork_child_that_closes_them, unmoved_by_python, vfork_child_reuses_the_number,
        vfork_child_outlives_its_parent],
}

fn unmoved_by(start: impl FnOnce(&str) -> c_int) {
    unmoved_if(std::convert::identity, start);
}

/// Has sockets of every kind work before, during and after `start`, all in the accelerated stretch
/// with which a case begins. `start` gets a shell command that waits for us.
fn unmoved_if(prepare: fn(Descriptor) -> Descriptor, start: impl FnOnce(&str) -> c_int) {
    let ((stream, stream_peer), (datagrams, datagram_peer)) =
        (connection(), connected_datagram_pair());
    let [stream, datagrams, listener] = [stream, datagrams, listener()].map(prepare);
    let traffic = || {
        exchange(&stream, &stream_peer);
        exchange(&datagrams, &datagram_peer);
        let (peer, (ours, _)) = (peer_client(), listener.accept_with(SOCK_CLOEXEC).unwrap());
        exchange(&ours, &peer);
        (ours, peer)
    };
    let ((started, starting), (released, releasing)) = (new_pipe(), new_pipe());
    let command = format!(
        "echo >/proc/self/fd/{}; read line </proc/self/fd/{}; exit 3",
        starting.fd, released.fd
    );
    let _before = traffic();
    let (status, _during) = together(
        || start(&command),
        || (started.read(1), traffic(), releasing.write(b"\n")),
    );
    see!((status, traffic()));
}

fn shell(command: &str) -> Arguments {
    Arguments::of(&["/bin/sh", "-c", command])
}

fn by_system(command: &str) -> c_int {
    let command = CString::new(command).unwrap();
    // SAFETY: the command is a C string.
    unsafe { system(command.as_ptr()) }
}

fn by_popen(command: &str) -> c_int {
    let command = CString::new(command).unwrap();
    // SAFETY: both are C strings, and the stream is closed once.
    unsafe {
        let output = popen(command.as_ptr(), c"r".as_ptr());
        assert!(!output.is_null());
        pclose(output)
    }
}

fn by_vfork(command: &str) -> c_int {
    let program = shell(command);
    Child::vfork(&|| _ = program.exec()).wait()
}

fn unmoved_by_system() {
    unmoved_by(by_system);
}

fn unmoved_by_popen() {
    unmoved_by(by_popen);
}

fn unmoved_by_posix_spawn() {
    let (_output, writing) = new_pipe();
    unmoved_by(|command| Child::spawn(&shell(command), &[(writing.fd, STDOUT_FILENO)]).wait());
}

fn unmoved_by_vfork() {
    unmoved_by(by_vfork);
}

fn unmoved_by_fork() {
    unmoved_by(|command| Child::fork(|| _ = by_system(command)).wait());
}

fn unmoved_by_fork_and_exec() {
    unmoved_by(|command| Child::fork(|| _ = shell(command).exec()).wait());
}

fn unmoved_by_clone() {
    unmoved_by(|command| {
        match call!(syscall(SYS_clone, SIGCHLD, 0usize, 0usize, 0usize, 0usize)).unwrap() {
            0 => panic!("{:?}", shell(command).exec()),
            child => Child(child as pid_t).wait(),
        }
    });
}

fn unmoved_by_a_static_program() {
    unmoved_if(close_on_exec, |command| {
        Child::spawn(&Arguments::of(&[STATIC_PROGRAM, "sh", "-c", command]), &[]).wait()
    });
}

fn unmoved_by_a_failed_spawn() {
    unmoved_if(close_on_exec, |command| {
        see!(std::process::Command::new("/no/such/program").status());
        by_system(command)
    });
}

fn unmoved_by_a_vfork_child_that_closes_them() {
    unmoved_by(|command| {
        let close_all = || {
            call!(close(3)).unwrap();
            call!(close_range(3, c_uint::MAX, 0)).unwrap();
        };
        see!(Child::vfork(&close_all).wait());
        by_system(command)
    });
}

/// The parent's exit keeps the lock that the child's `close_range` and `exec` want.
fn vfork_child_outlives_its_parent() {
    let (_traffic, (said, saying)) = (connection(), new_pipe());
    carried_by(Carrier::Either);
    let _listener = peer_listener();
    let parent = || {
        let _ours = tcp().connected(peer_address());
        let (id, (started, starting)) = (call!(getpid()), new_pipe());
        let child = || {
            call!(alarm(20)).unwrap();
            call!(dup2(saying.fd, STDOUT_FILENO)).unwrap();
            starting.write(b"x").unwrap();
            while call!(getppid()) == id {
                pause_ms(1);
            }
            call!(close_range(3, c_uint::MAX, 0)).unwrap();
            let _ = shell("printf done").exec();
        };
        std::thread::scope(|scope| {
            scope.spawn(|| Child::vfork(&child).wait());
            started.read(1).unwrap();
            std::process::exit(0);
        });
    };
    see!(forked(parent, || ()));
    see!(said.read(4));
}

/// Rust cannot call `vfork` itself, and CPython's `subprocess` does.
fn unmoved_by_python() {
    const SCRIPT: &str = "import socket, subprocess, sys
ours = socket.create_connection((sys.argv[1], int(sys.argv[2])))
while ours.recv(16):
    ours.sendall(subprocess.check_output(['/bin/echo', '-n', 'echo']))";
    let listener = peer_listener();
    let (host, port) = (PEER.ip().to_string(), PEER_PORT.to_string());
    let python = Arguments::of(&["/usr/bin/python3", "-I", "-c", SCRIPT, &host, &port]);
    let child = Child::spawn(&python, &[]);
    let peer = listener.accept().unwrap();
    if variant().is_on_rings() {
        // Its first read may have gone to the kernel before the ring came.
        becomes_accelerated(|| ask_for_echo(&peer));
        carried_by(Carrier::Sidewire);
    }
    (0..3).for_each(|_| ask_for_echo(&peer));
    carried_by(Carrier::Either);
    see!((peer.shutdown(SHUT_WR), child.wait()));
}

/// `start` runs a helper that echoes five bytes of `ours`. The bystander is not inherited.
fn given_by(prepare: fn(Descriptor) -> Descriptor, start: impl FnOnce(c_int) -> c_int) {
    let ((ours, peer), (bystander, its_peer)) = (connection(), connection());
    let (ours, bystander) = (prepare(ours), close_on_exec(bystander));
    peer.deliver(b"firstrest", &ours);
    carried_by(Carrier::Kernel);
    see!(start(ours.fd));
    see!((peer.read_exactly(5), ours.read(9)));
    assert!(!under_sidewire() || !kernel_has_connection(bystander.fd));
    becomes_accelerated(|| {
        exchange(&ours, &peer);
        exchange(&bystander, &its_peer);
    });
}

fn echo_five() -> Arguments {
    Arguments::of(&[STATIC_PROGRAM, "dd", "bs=5", "count=1", "status=none"])
}

fn inherited_through(start: fn(&str) -> c_int) {
    given_by(std::convert::identity, |fd| {
        start(&format!("dd bs=5 count=1 status=none <&{fd} >&{fd}"))
    });
}

fn inherited_through_system() {
    inherited_through(by_system);
}

fn inherited_through_popen() {
    inherited_through(by_popen);
}

fn inherited_through_vfork() {
    inherited_through(by_vfork);
}

fn given_by_a_file_action() {
    given_by(close_on_exec, |fd| {
        Child::spawn(&echo_five(), &[(fd, STDIN_FILENO), (fd, STDOUT_FILENO)]).wait()
    });
}

fn given_by_dup2_after_vfork() {
    let program = echo_five();
    given_by(close_on_exec, |fd| {
        let redirect_and_exec = || {
            call!(dup2(fd, STDIN_FILENO)).unwrap();
            call!(dup2(fd, STDOUT_FILENO)).unwrap();
            program.exec();
        };
        Child::vfork(&redirect_and_exec).wait()
    });
}

/// A launcher puts its error pipe at a fixed number, which in the parent is a connection.
fn vfork_child_reuses_the_number() {
    let ((ours, peer), (errors, reporting)) = (connection(), new_pipe());
    let (ours, missing) = (close_on_exec(ours), Arguments::of(&["/no/such/program"]));
    let fail_and_report = || {
        call!(dup2(reporting.fd, ours.fd)).unwrap();
        missing.exec();
        ours.fcntl(F_SETFL, O_NONBLOCK).unwrap();
        ours.write(b"error").unwrap();
    };
    see!(Child::vfork(&fail_and_report).wait());
    drop(reporting);
    see!((errors.read(9), ours.write(b"data"), peer.read(9)));
    see!(blocked_until(
        || ours.read(9),
        |_| peer.write(b"still blocking")
    ));
}
