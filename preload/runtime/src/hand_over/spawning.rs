//! Starting another program. Only the sockets that it will inherit go to the kernel.

use std::os::fd::RawFd;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use libc::c_int;
use sidewire_sys::kernel;

use super::Impossible;
use crate::runtime::Runtime;
use crate::section::{self, Section};
use crate::socket::Role;
use crate::table::{self, SocketKey};
use crate::{clock, log, process};

/// How long the child of a `vfork` waits for its parent's service thread.
const LONGEST_REQUEST: Duration = Duration::from_secs(10);

/// Changes when the process starts or finishes making another.
static BIRTHS: AtomicU64 = AtomicU64::new(0);

pub(crate) fn births() -> u64 {
    BIRTHS.load(Relaxed)
}

pub(crate) fn note_birth() {
    BIRTHS.fetch_add(1, Relaxed);
}

/// Wraps `posix_spawn`, `system` or `popen`, none of which runs the fork handlers.
pub fn spawn<T>(real: impl FnOnce() -> T) -> T {
    let counted = process::is_owner()
        && section::run(|runtime| {
            runtime.sharing.spawning += 1;
            note_birth();
            let offered: Vec<RawFd> = runtime.sharing.offered.iter().map(|&(_, fd)| fd).collect();
            runtime.share_with_program(|fd| offered.contains(&fd) || kernel::survives_exec(fd));
            Ok(())
        })
        .is_ok();
    if counted { then_finish(real) } else { real() }
}

/// A thread can be cancelled inside `system`, or jump out of it. The C library runs its own kind
/// of clean-up handler in both cases, where a destructor would not be run.
fn then_finish<T>(real: impl FnOnce() -> T) -> T {
    type Record = [usize; 4];
    unsafe extern "C" {
        fn _pthread_cleanup_push(record: *mut Record, run: extern "C" fn(usize), argument: usize);
        fn _pthread_cleanup_pop(record: *mut Record, run: c_int);
    }
    extern "C" fn handler(_: usize) {
        finish();
    }
    let mut record = Record::default();
    // SAFETY: the record has the size of the C library's, and stays here until it is popped.
    unsafe {
        _pthread_cleanup_push(&raw mut record, handler, 0);
        let result = real();
        _pthread_cleanup_pop(&raw mut record, 1);
        result
    }
}

/// Ends a call that held adoption back.
pub(crate) fn finish() {
    section::visit(|runtime| {
        runtime.sharing.spawning = runtime.sharing.spawning.saturating_sub(1);
        note_birth();
    });
}

/// Notes that the file actions at `actions` will duplicate `fd` for a spawned program.
pub fn offer_to_spawn(actions: usize, fd: c_int) {
    if table::is_socket(fd) {
        section::visit(|runtime| runtime.sharing.offered.push((actions, fd)));
    }
}

pub fn withdraw_from_spawn(actions: usize) {
    section::visit(|runtime| {
        runtime
            .sharing
            .offered
            .retain(|&(other, _)| other != actions);
    });
}

impl Runtime {
    /// Hands back each socket that has a descriptor which is `inherited`.
    pub(crate) fn share_with_program(&mut self, inherited: impl Fn(RawFd) -> bool) {
        let sockets = self.sockets.iter();
        let mut keys: Vec<SocketKey> = sockets
            .filter(|(_, socket)| socket.file.descriptors.iter().any(|&fd| inherited(fd)))
            .map(|(key, _)| key)
            .collect();
        let is_any_inherited = !keys.is_empty();
        keys.retain(|&key| {
            !matches!(
                self.sockets[key].role,
                Role::Shared | Role::Kernel | Role::Stranded
            )
        });
        if !keys.is_empty()
            && let Err(errno) = self.hand_back(&keys)
        {
            log::say(format_args!(
                "a new program cannot use the accelerated connections that it inherits: {}",
                Impossible(errno)
            ));
        }
        if is_any_inherited {
            self.sharing.note_change();
        }
    }
}

impl Section {
    /// In the child of a `vfork`. Its descriptors are its own, and only the parent can move the
    /// sockets behind them, so it asks the parent's service thread.
    pub(crate) fn exec_in_vfork_child(&mut self) {
        note_birth();
        let open = kernel::open_descriptors().unwrap_or_else(|| self.descriptors());
        let inherited = open.into_iter().filter(|&fd| kernel::survives_exec(fd));
        let inodes: Vec<u64> = inherited.filter_map(kernel::socket_inode).collect();
        if !inodes.is_empty() && !self.network.has_links() {
            // There is no such thread, but neither is there anything to move. A socket that the
            // child has closed may live on under another number.
            return self.share_with_program(|fd| {
                kernel::socket_inode(fd).is_none_or(|inode| inodes.contains(&inode))
            });
        }
        self.sharing.wanted_by_child.extend(inodes);
        let give_up = clock::now() + LONGEST_REQUEST;
        while !self.sharing.wanted_by_child.is_empty() && clock::now() < give_up {
            self.service.nudge();
            let _ = self.unlocked(|| kernel::poll(&mut [], Some(Duration::from_micros(200))));
        }
    }
}
