//! Other processes and programs, and keeping in step with them.

use crate::kit::*;
use std::ffi::{CStr, CString};
use std::{env, mem};

/// Debian's `busybox-static`, which no preload can enter.
pub(crate) const STATIC_PROGRAM: &str = "/bin/busybox";

unsafe extern "C" {
    static environ: *const *mut c_char;
}

#[must_use]
pub(crate) struct Child(pub(crate) pid_t);

impl Child {
    pub(crate) fn fork(work: impl FnOnce()) -> Self {
        all_may_leave_rings();
        let pid = call!(fork()).unwrap() as pid_t;
        if pid == 0 {
            work();
            leave_at_once();
        }
        Self(pid)
    }

    /// Runs `work` as the child of a `vfork` runs: in our memory, and with no fork handler called.
    pub(crate) fn vfork(mut work: &dyn Fn()) -> Self {
        extern "C" fn enter(work: *mut c_void) -> c_int {
            // SAFETY: the parent is suspended, with the reference still on its stack.
            unsafe { (*work.cast::<&dyn Fn()>())() };
            leave_at_once()
        }
        all_may_leave_rings();
        let mut stack = vec![0u128; 1 << 16];
        let (top, work) = (stack.as_mut_ptr_range().end, &raw mut work);
        let flags = CLONE_VM | CLONE_VFORK | SIGCHLD;
        Self(call!(clone(enter, top.cast(), flags, work.cast())).unwrap() as pid_t)
    }

    /// `posix_spawn`, with a `dup2` action for each pair.
    pub(crate) fn spawn(program: &Arguments, duplications: &[(c_int, c_int)]) -> Self {
        all_may_leave_rings();
        let (mut pid, words) = (0, program.pointers.as_ptr());
        // SAFETY: the actions are initialised before use, and both lists end in a null pointer.
        let error = unsafe {
            let mut actions = mem::zeroed();
            posix_spawn_file_actions_init(&mut actions);
            for &(from, to) in duplications {
                posix_spawn_file_actions_adddup2(&mut actions, from, to);
            }
            let error = posix_spawn(&mut pid, *words, &actions, null(), words.cast(), environ);
            posix_spawn_file_actions_destroy(&mut actions);
            error
        };
        assert_eq!(Errno(error), Errno(0), "starting {:?}", program.words);
        Self(pid)
    }

    /// Its wait status.
    pub(crate) fn wait(self) -> c_int {
        let mut status = -1;
        call!(waitpid(self.0, &mut status, 0)).unwrap();
        status
    }

    pub(crate) fn kill(self) {
        call!(kill(self.0, SIGKILL)).unwrap();
        self.wait();
    }
}

pub(crate) fn leave_at_once() -> ! {
    // SAFETY: ending the process is always sound.
    unsafe { _exit(0) }
}

/// A program's path and arguments, as C takes them.
pub(crate) struct Arguments {
    words: Vec<CString>,
    pub(crate) pointers: Vec<*const c_char>,
}

impl Arguments {
    pub(crate) fn of(words: &[&str]) -> Self {
        let words = words.iter().map(|&word| CString::new(word).unwrap());
        let words: Vec<_> = words.collect();
        let pointers = words.iter().map(|word| word.as_ptr()).chain([null()]);
        Self {
            pointers: pointers.collect(),
            words,
        }
    }

    /// This program again, going on with the case of that name in `cases::sequels`.
    pub(crate) fn sequel(name: &str) -> Self {
        let mut words: Vec<_> = env::args().collect();
        words[2] = format!("sequels::{name}");
        Self::of(&words.iter().map(String::as_str).collect::<Vec<_>>())
    }

    pub(crate) fn path(&self) -> &CStr {
        &self.words[0]
    }

    /// Returns only if it fails.
    pub(crate) fn exec(&self) -> Errno {
        call!(execv(self.pointers[0], self.pointers.as_ptr())).unwrap_err()
    }
}

/// Lets one process wait for another. It outlasts `fork`, and not `exec`.
pub(crate) struct Cue(Descriptor);

impl Cue {
    pub(crate) fn new() -> Self {
        Self(Descriptor::own(
            call!(eventfd(0, EFD_CLOEXEC | EFD_SEMAPHORE)).unwrap(),
        ))
    }

    pub(crate) fn give(&self) {
        self.0.write(&1u64.to_ne_bytes()).unwrap();
    }

    pub(crate) fn take(&self) {
        self.0.read(8).unwrap();
    }
}

/// Starts a process that alone holds one end of a connection, and returns it with the other end.
/// `prepare` gets both sockets before they connect.
pub(crate) fn subject(
    prepare: fn(Descriptor) -> Descriptor,
    work: impl FnOnce(Descriptor),
) -> (Child, Descriptor) {
    let (ready, meeting) = (Cue::new(), variant().is_on_rings().then(Meeting::new));
    let child = Child::fork(|| {
        let ours = if variant().accepts {
            let listener = prepare(tcp()).listening(wildcard(OUR_PORT));
            ready.give();
            listener.accept().unwrap()
        } else {
            ready.take();
            prepare(tcp()).connected(peer_address())
        };
        meeting
            .iter()
            .for_each(|it| it.join(&ours, variant().accepts));
        work(ours);
    });
    let peer = prepare(peer_tcp()).with(IPPROTO_TCP, TCP_NODELAY, 1);
    let peer = if variant().accepts {
        ready.take();
        peer.connected(our_address())
    } else {
        let listener = peer.listening(peer_address());
        ready.give();
        listener.accept().unwrap()
    };
    meeting
        .iter()
        .for_each(|it| it.join(&peer, !variant().accepts));
    (child, peer)
}

/// Holds two processes back until both ends of their connection are on a ring.
struct Meeting {
    acceptor_has_ring: Cue,
    connector_has_ring: Cue,
}

impl Meeting {
    fn new() -> Self {
        let hidden = || Cue(Descriptor::hidden_copy(Cue::new().0.fd));
        Self {
            acceptor_has_ring: hidden(),
            connector_has_ring: hidden(),
        }
    }

    /// `accept` has waited for its own end already.
    fn join(&self, end: &Descriptor, was_accepted: bool) {
        if was_accepted {
            self.acceptor_has_ring.give();
            self.connector_has_ring.take();
        } else {
            self.acceptor_has_ring.take();
            end.claim_ring();
            self.connector_has_ring.give();
        }
    }
}

/// A connection moves to a ring only if no child holds the peer's end either.
pub(crate) fn close_in_child(peer: &Descriptor) {
    call!(close(peer.fd)).unwrap();
}

pub(crate) fn close_on_exec(socket: Descriptor) -> Descriptor {
    socket.fcntl(F_SETFD, FD_CLOEXEC).unwrap();
    socket
}

/// One message each way, with [`echo_once`] at the other end.
#[track_caller]
pub(crate) fn ask_for_echo(peer: &Descriptor) {
    assert_eq!(peer.write(b"echo"), Ok(4));
    assert_eq!(peer.read(16), Ok(Bytes(b"echo".into())));
}

/// False at the end of the stream.
pub(crate) fn echo_once(ours: &Descriptor) -> bool {
    let message = ours.read(1 << 16).unwrap().0;
    !message.is_empty() && ours.write(&message) == Ok(message.len() as i64)
}

pub(crate) fn echo_to_the_end(ours: &Descriptor) {
    while echo_once(ours) {}
}
