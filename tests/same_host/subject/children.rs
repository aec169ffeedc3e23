//! The ways in which a subject lets other code use its socket.

use std::ffi::CString;
use std::os::fd::IntoRawFd;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::time::Duration;
use std::{env, thread};

use sidewire_tests::children::{Arguments, Child};
use sidewire_tests::conformance::kit::*;

use super::stream::{DONE, Stream, piece};

/// It reads no more than it copies.
const HEAD: &str = "/usr/bin/head";

/// Reads or writes `count` bytes, which must not span the end of the tape, in another way than by
/// this process's own calls.
pub(super) fn perform_by(way: &str, mut stream: Stream, verb: &str, count: u64) -> String {
    if way == "fork" {
        return in_child(|| stream.perform(verb, count));
    }
    if verb == "write" {
        let file = file_holding(piece(stream.sent, count));
        copy(way, &file, &stream.socket, count);
        stream.sent += count;
        return stream.answer(Ok(()));
    }
    let file = file_holding(&[]);
    copy(way, &stream.socket, &file, count);
    call!(lseek(file.fd, 0, SEEK_SET)).unwrap();
    let progress = stream.check(&file.read_to_end().unwrap().0);
    stream.answer(progress)
}

fn copy(way: &str, from: &Descriptor, to: &Descriptor, count: u64) {
    let head = Arguments::of(&[HEAD, "-c", &count.to_string()]);
    let streams = [(from.fd, STDIN_FILENO), (to.fd, STDOUT_FILENO)];
    if way != "preloaded_system" {
        forget_the_library();
    }
    let status = match way {
        "spawn" => Child::spawn(&head, &streams).wait(),
        "vfork" => {
            let start = || {
                for (fd, standard) in streams {
                    call!(dup2(fd, standard)).unwrap();
                }
                head.exec();
            };
            Child::vfork(&start).wait()
        }
        "system" | "preloaded_system" => {
            let [from, to] = [from, to].map(inheritable);
            let line = CString::new(format!("{HEAD} -c {count} <&{from} >&{to}")).unwrap();
            // SAFETY: the command is a C string.
            unsafe { system(line.as_ptr()) }
        }
        "fdopen" => copy_by_stdio(from, to, count as usize),
        _ => panic!("unknown way {way:?}"),
    };
    assert_eq!(status, 0, "the copy by {way}");
}

fn copy_by_stdio(from: &Descriptor, to: &Descriptor, count: usize) -> c_int {
    let mut buffer = vec![0u8; count];
    let bytes = buffer.as_mut_ptr().cast();
    // SAFETY: each stream owns a new descriptor and is checked before its use. The buffer has
    // `count` bytes.
    unsafe {
        let input = fdopen(from.duplicate().release(), c"r".as_ptr());
        let output = fdopen(to.duplicate().release(), c"w".as_ptr());
        assert!(!input.is_null() && !output.is_null());
        // With a buffer, it would read ahead.
        setvbuf(input, null_mut(), _IONBF, 0);
        fwrite(bytes, 1, fread(bytes, 1, count, input), output);
        fclose(input) | fclose(output)
    }
}

/// The new program goes on taking orders. Returns only if that fails.
pub(super) fn exec_without_the_library(socket: &Descriptor) -> Errno {
    inheritable(socket);
    forget_the_library();
    let words: Vec<_> = env::args().collect();
    Arguments::of(&[&words[0], &words[1]]).exec()
}

fn inheritable(descriptor: &Descriptor) -> c_int {
    descriptor.fcntl(F_SETFD, 0).unwrap();
    descriptor.fd
}

fn forget_the_library() {
    // SAFETY: the tests that ask for this have started no thread that reads the environment.
    unsafe { env::remove_var("LD_PRELOAD") };
}

/// The child only holds what it has inherited, for a while.
pub(super) fn fork_idly(microseconds: u64) -> String {
    in_child(|| {
        thread::sleep(Duration::from_micros(microseconds));
        DONE.into()
    })
}

/// As Python starts a program: the child closes every other descriptor first.
pub(super) fn vfork_and_close_all() -> String {
    let program = Arguments::of(&["/bin/true"]);
    let start = || {
        (3..64).for_each(|fd| _ = call!(close(fd)));
        program.exec();
    };
    Child::vfork(&start).wait().to_string()
}

/// Gives the answer of `work` in a child of `fork`, which does not outlive this process.
pub(super) fn in_child(work: impl FnOnce() -> String) -> String {
    let ((answer, answering), parent) = (new_pipe(), call!(getpid()));
    let child = Child::fork(|| {
        call!(prctl(PR_SET_PDEATHSIG, SIGKILL)).unwrap();
        if call!(getppid()) == parent {
            answering.write(work().as_bytes()).unwrap();
        }
    });
    assert_eq!(child.wait(), 0, "the child's status");
    String::from_utf8(answer.read(PIPE_BUF).unwrap().0).unwrap()
}

/// A socket to which another subject can [`post`] a descriptor.
pub(super) fn open_mailbox(name: &str) -> Descriptor {
    let name = SocketAddr::from_abstract_name(name).unwrap();
    Descriptor::own(UnixDatagram::bind_addr(&name).unwrap().into_raw_fd().into())
}

pub(super) fn post(socket: &Descriptor, name: &str) -> Outcome<i64> {
    let name = SocketAddr::from_abstract_name(name).unwrap();
    let sender = UnixDatagram::unbound().unwrap();
    sender.connect_addr(&name).unwrap();
    Descriptor::own(sender.into_raw_fd().into()).send_descriptor(socket)
}
