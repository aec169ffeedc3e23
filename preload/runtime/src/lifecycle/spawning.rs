//! Starting another program. Only the sockets that it will inherit go to the kernel.

use std::os::fd::RawFd;
use std::time::Duration;

use libc::c_int;
use sidewire_engine::{clock, service};
use sidewire_sys::kernel;

use crate::section::{self, Section};
use crate::{identity, table};

/// How long the child of a `vfork` waits for its parent's service thread.
const LONGEST_REQUEST: Duration = Duration::from_secs(10);

/// Wraps `posix_spawn`, `system` or `popen`, none of which runs the fork handlers.
pub fn spawn<T>(real: impl FnOnce() -> T) -> T {
    let counted = identity::is_owner()
        && section::with_process(|process| {
            process.sharing().begin_spawning();
            identity::note_birth();
            let offered: Vec<RawFd> = process
                .sharing()
                .offered()
                .iter()
                .map(|&(_, fd)| fd)
                .collect();
            process.share_with_program(|fd| offered.contains(&fd) || kernel::survives_exec(fd));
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
    section::visit(|process| {
        process.sharing().end_spawning();
        identity::note_birth();
    });
}

/// Notes that the file actions at `actions` will duplicate `fd` for a spawned program.
pub fn offer_to_spawn(actions: usize, fd: c_int) {
    if table::is_socket(fd) {
        section::visit(|process| process.sharing().offered().push((actions, fd)));
    }
}

pub fn withdraw_from_spawn(actions: usize) {
    section::visit(|process| {
        process
            .sharing()
            .offered()
            .retain(|&(other, _)| other != actions);
    });
}

/// In the child of a `vfork`. Its descriptors are its own, and only the parent can move the sockets
/// behind them, so it asks the parent's service thread.
pub(super) fn exec_in_vfork_child() {
    let mut is_asking = section::run_unless_orphaned(|section| {
        identity::note_birth();
        let process = section.process();
        let open = kernel::open_descriptors().unwrap_or_else(|| process.descriptors());
        let inherited = open.into_iter().filter(|&fd| kernel::survives_exec(fd));
        let inodes: Vec<u64> = inherited.filter_map(kernel::socket_inode).collect();
        if !inodes.is_empty() && process.engine.links.is_empty() {
            // With no link there is no service thread, and nothing to move. A socket that the
            // child has closed may live on under another number.
            process.share_with_program(|fd| {
                kernel::socket_inode(fd).is_none_or(|it| inodes.contains(&it))
            });
            return Ok(false);
        }
        process.sharing().wanted_by_child().extend(inodes);
        Ok(is_unanswered(section))
    });
    let give_up = clock::now() + LONGEST_REQUEST;
    while is_asking == Ok(true) && clock::now() < give_up {
        let _ = kernel::poll(&mut [], Some(Duration::from_micros(200)));
        is_asking = section::run_unless_orphaned(|section| Ok(is_unanswered(section)));
    }
}

fn is_unanswered(section: &mut Section) -> bool {
    let is_wanted = !section.process().sharing().wanted_by_child().is_empty();
    if is_wanted {
        service::nudge();
    }
    is_wanted
}
