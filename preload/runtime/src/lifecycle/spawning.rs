//! Starting another program. One that will load the library borrows what it inherits. For any other,
//! those sockets go to the kernel first.

use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::time::Duration;

use libc::{c_int, c_void};
use sidewire_engine::{clock, service};
use sidewire_sys::{PinnedFd, kernel};

use crate::borrowing::channel;
use crate::borrowing::program::Program;
use crate::process::Process;
use crate::section::{self, Section};
use crate::{identity, table};

/// How long the child of a `vfork` waits for its parent's service thread.
const LONGEST_REQUEST: Duration = Duration::from_secs(10);
/// Offered by file actions that may close a channel.
const NO_CHANNEL: RawFd = -1;

/// What a call that starts a program has to undo when it is over.
#[derive(Default)]
pub(crate) struct Launch {
    /// The copies of channels that the program inherits.
    channels: Vec<(PinnedFd, OwnedFd)>,
    /// It holds adoption back, since the program may not be there to be found yet.
    is_counted: bool,
}

impl Launch {
    pub(crate) fn new(channels: Vec<OwnedFd>, is_counted: bool) -> Self {
        let pin = |it: OwnedFd| (PinnedFd::new(it.as_raw_fd()), it);
        Self {
            channels: channels.into_iter().map(pin).collect(),
            is_counted,
        }
    }

    pub(crate) fn finish(&mut self) {
        section::visit(|process| {
            self.channels = Vec::new();
            process.count_launch(false);
            if self.is_counted {
                process.end_spawning();
            }
            identity::note_birth();
        });
    }
}

/// Wraps `posix_spawn`, `system` or `popen`, none of which runs the fork handlers. `actions` is the
/// address of its file actions, or 0.
///
/// # Safety
/// `program` has the arguments of that call.
pub unsafe fn spawn<T>(program: Program, actions: usize, real: impl FnOnce() -> T) -> T {
    let mut launch = None;
    if identity::is_owner() {
        section::visit(|process| {
            // SAFETY: the caller vouches for the arguments.
            let can_borrow = || unsafe { program.will_load_us(actions != 0) };
            launch = Some(prepare(process, actions, can_borrow));
        });
    }
    match launch {
        Some(launch) => then_finish(launch, real),
        None => real(),
    }
}

fn prepare(process: &mut Process, actions: usize, can_borrow: impl FnOnce() -> bool) -> Launch {
    let offers = process
        .sharing()
        .offered()
        .iter()
        .filter(|it| it.0 == actions);
    let offered: Vec<RawFd> = offers.map(|it| it.1).collect();
    process.count_launch(true);
    let is_inherited = |fd| offered.contains(&fd) || kernel::survives_exec(fd);
    process.leave_rings_where(is_inherited, "the program started another");
    let is_worthwhile = process.has_any_to_borrow();
    let channels = (is_worthwhile && !offered.contains(&NO_CHANNEL) && can_borrow())
        .then(|| process.channels_for_program())
        .flatten();
    identity::note_birth();
    let is_counted = channels.is_none() || !offered.is_empty() || !process.has_accelerated_socket();
    if is_counted {
        process.sharing().begin_spawning();
        let all = channels.is_none();
        process.share_with_program(|fd| offered.contains(&fd) || all && kernel::survives_exec(fd));
    }
    Launch::new(channels.unwrap_or_default(), is_counted)
}

/// A thread can be cancelled inside `system`, or jump out of it. The C library runs its own kind
/// of clean-up handler in both cases, where a destructor would not be run.
fn then_finish<T>(launch: Launch, real: impl FnOnce() -> T) -> T {
    type Record = [usize; 4];
    type Handler = extern "C" fn(*mut c_void);
    unsafe extern "C" {
        fn _pthread_cleanup_push(record: *mut Record, run: Handler, argument: *mut c_void);
        fn _pthread_cleanup_pop(record: *mut Record, run: c_int);
    }
    extern "C" fn handler(launch: *mut c_void) {
        // SAFETY: it is the argument below, which nothing else uses.
        unsafe { (*launch.cast::<Launch>()).finish() };
    }
    let (mut record, mut launch) = (Record::default(), std::mem::ManuallyDrop::new(launch));
    // SAFETY: the record has the size of the C library's, and both stay here until it is popped.
    unsafe {
        _pthread_cleanup_push(&raw mut record, handler, (&raw mut launch).cast());
        let result = real();
        _pthread_cleanup_pop(&raw mut record, 1);
        result
    }
}

/// Notes that the file actions at `actions` will duplicate `fd` for a spawned program.
pub fn offer_to_spawn(actions: usize, fd: c_int) {
    if table::is_tracked(fd) {
        section::visit(|process| process.sharing().offered().push((actions, fd)));
    }
}

/// Notes that they will close or replace `fd`, or with `None` a range.
pub fn close_in_spawn(actions: usize, fd: Option<c_int>) {
    if fd.is_none_or(channel::is_place) {
        section::visit(|process| process.sharing().offered().push((actions, NO_CHANNEL)));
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

/// In the child of a `vfork`, whose descriptors are its own. What it opens here ends with it.
///
/// # Safety
/// `program` has the arguments of its `exec`.
pub(super) unsafe fn exec_in_vfork_child(program: Program) {
    share_in_vfork_child(|process| {
        let is_worthwhile = process.has_any_to_borrow();
        // SAFETY: the caller vouches for the arguments.
        let has_channels = is_worthwhile
            && unsafe { program.will_load_us(false) }
            && process.give_channels_to_vfork_child();
        identity::note_birth();
        let mut inherited = match has_channels {
            true => process.hidden_from_child(true),
            false => kernel::open_descriptors().unwrap_or_else(|| process.descriptors()),
        };
        inherited.extend(process.ring_descriptors());
        inherited.retain(|&fd| kernel::survives_exec(fd));
        inherited
    });
}

/// A duplicate could not be asked for by its number.
pub(crate) fn before_duplicating_in_vfork_child(fd: RawFd) {
    if table::is_tracked(fd) {
        share_in_vfork_child(|_| (identity::note_birth(), vec![fd]).1);
    }
}

/// Only the parent can move the sockets behind the child's descriptors, so this asks the parent's
/// service thread.
fn share_in_vfork_child(choose: impl FnOnce(&mut Process) -> Vec<RawFd>) {
    let mut is_asking = section::run_unless_orphaned(|section| {
        let process = section.process();
        let chosen = choose(process);
        process.claim_all(chosen.iter().copied());
        process.share_sets_soon(|fd| chosen.contains(&fd));
        let inodes: Vec<u64> = chosen
            .into_iter()
            .filter_map(kernel::socket_inode)
            .collect();
        if !inodes.is_empty() && process.engine.links.is_empty() && !process.has_rings() {
            // With no link there may be no service thread, and nothing is to move. A socket that the
            // child has closed may live on under another number.
            process.share_sockets_with_program(|fd| {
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
    let _ = section::run_unless_orphaned(|section| {
        section.process().fetch_relayed_sockets();
        Ok(())
    });
}

fn is_unanswered(section: &mut Section) -> bool {
    let is_wanted = !section.process().sharing().wanted_by_child().is_empty();
    if is_wanted {
        service::nudge();
    }
    is_wanted
}
