//! A process that gives up root, or its capabilities.
//!
//! Without them we can neither steer a flow nor hand one over, so by default the `Process` is told
//! first, and new sockets are the kernel's. With `--keep-caps` the process keeps the few that we
//! need.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicUsize};

use libc::{c_int, c_void, siginfo_t, uid_t};
use rustix::io::Errno;
use rustix::thread::{self, CapabilitiesSecureBits as SecureBits, CapabilitySet};
use sidewire_control::{log, settings};
use sidewire_sys::{kernel, syscall};

use crate::capabilities::{self, held, users};
use crate::process::Process;
use crate::section::Section;
use crate::{identity, memory, service};

const ROOT: uid_t = 0;
/// As an argument, leaves that user as it is.
const UNCHANGED: uid_t = uid_t::MAX;
/// The signal by which glibc has every thread repeat a change of user.
const SIGSETXID: c_int = 33;
/// The version of `capset` whose sets have one word, where later ones have two.
const CAPABILITY_VERSION_1: u32 = 0x1998_0330;
/// What steering and hand-over need with every driver.
const NETWORK: CapabilitySet = CapabilitySet::NET_ADMIN.union(CapabilitySet::NET_RAW);
/// With these, a connection can be restored on any port.
const MOVING: CapabilitySet = NETWORK.union(CapabilitySet::NET_BIND_SERVICE);

static ANNOUNCED: AtomicBool = AtomicBool::new(false);
/// The C library's handler of [`SIGSETXID`].
static THEIR_HANDLER: AtomicUsize = AtomicUsize::new(0);

type Handler = extern "C" fn(c_int, *mut siginfo_t, *mut c_void);

/// The kernel's `struct sigaction`. The C library's function refuses its own signals.
#[derive(Default)]
#[repr(C)]
struct Action {
    handler: usize,
    flags_restorer_and_mask: [usize; 3],
}

/// The header of `capset`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct CapabilityHeader {
    version: u32,
    thread: c_int,
}

/// 32 capabilities of each of `capset`'s sets.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct CapabilityWords {
    effective: u32,
    permitted: u32,
    inheritable: u32,
}

/// Makes `call`, which is `setuid` or one of its kin, and sets the effective user to `user`.
pub fn set_user<T>(user: uid_t, call: impl FnOnce() -> T) -> T {
    if !concerns_us() {
        call()
    } else if settings::current().keep_caps() && !has_secure_bit(SecureBits::KEEP_CAPS_LOCKED) {
        reach_other_threads();
        keep_across(call, announce)
    } else if rustix::process::geteuid().is_root() && !matches!(user, ROOT | UNCHANGED) {
        drop_across(MOVING, call).0
    } else {
        call()
    }
}

/// `capset`.
///
/// # Safety
/// As for the system call.
pub unsafe fn set_capabilities(
    header: *mut CapabilityHeader,
    data: *const CapabilityWords,
) -> Result<usize, Errno> {
    // SAFETY: `header` and `data` are the program's own arguments to `capset`.
    let result = unsafe { set_own_capabilities(header, data) }?;
    if identity::is_enabled()
        && identity::is_owner()
        && let Some(mut section) = Section::enter()
    {
        tell_service(section.process());
    }
    Ok(result)
}

unsafe fn set_own_capabilities(
    header: *mut CapabilityHeader,
    data: *const CapabilityWords,
) -> Result<usize, Errno> {
    // SAFETY: the kernel gets the program's header, and its sets or a copy of them.
    let call = |data: *const CapabilityWords| unsafe { syscall!(SYS_capset, header, data) };
    // SAFETY: `header` is the program's, and `data` has the words that its version calls for.
    let words = concerns_us().then(|| unsafe { read_sets(header, data) });
    let Some(Some(mut words)) = words else {
        return call(data);
    };
    let [low, high] = words.map(|words| u64::from(words.effective));
    let effective = CapabilitySet::from_bits_retain(high << 32 | low);
    let losing = (needed() & held().effective) - effective;
    if settings::current().keep_caps() && !losing.is_empty() {
        for (words, shift) in words.iter_mut().zip([0, 32]) {
            words.effective |= (losing.bits() >> shift) as u32;
            words.permitted |= (losing.bits() >> shift) as u32;
        }
        call(words.as_ptr()).inspect(|_| announce(losing))
    } else if losing.intersects(MOVING) {
        let (result, section) = drop_across(losing, || call(data));
        if let Some(mut section) = section {
            tell_service(section.process());
        }
        result
    } else {
        call(data)
    }
}

/// `None` for a call that the kernel is going to refuse.
unsafe fn read_sets(
    header: *const CapabilityHeader,
    data: *const CapabilityWords,
) -> Option<[CapabilityWords; 2]> {
    // SAFETY: `header` is the program's, and `data` has one entry at version 1 and two at later ones.
    unsafe {
        let header = memory::read(header).ok()?;
        let low = memory::read(data).ok()?;
        let high = match header.version {
            CAPABILITY_VERSION_1 => CapabilityWords::default(),
            _ => memory::read(data.add(1)).ok()?,
        };
        (header.thread == 0 || header.thread == kernel::thread_id()).then_some([low, high])
    }
}

/// The child of a `vfork` has credentials of its own, and is about to call `exec`.
fn concerns_us() -> bool {
    identity::is_enabled() && identity::is_owner() && held().effective.intersects(NETWORK)
}

fn needed() -> CapabilitySet {
    MOVING | settings::current().driver().extra_capabilities()
}

/// Holds the home lock until the call is over, so that no thread accelerates a socket in between.
fn drop_across<T>(losing: CapabilitySet, call: impl FnOnce() -> T) -> (T, Option<Section>) {
    let mut section = Section::enter();
    if let Some(section) = &mut section {
        section.with_room(|section| section.process().before_dropping_privileges());
        if losing.intersects(NETWORK) {
            section.process().network().0.demote_guardian();
        }
    }
    (call(), section)
}

/// Makes a change of user on this thread, and reports what it keeps that Linux would have taken.
/// Safe in a signal handler.
fn keep_across<T>(call: impl FnOnce() -> T, report: impl FnOnce(CapabilitySet)) -> T {
    let wanted = needed() & held().effective;
    let was_root = has_root();
    // A program that sets the flag itself sees to its own capabilities.
    let borrowed =
        thread::get_keep_capabilities() == Ok(false) && thread::set_keep_capabilities(true).is_ok();
    let result = call();
    let mut sets = held();
    if borrowed {
        let _ = thread::set_keep_capabilities(false);
        if was_root && !has_root() && !has_secure_bit(SecureBits::NO_SETUID_FIXUP) {
            (sets.permitted, sets.effective) = (wanted, CapabilitySet::empty());
        }
    }
    let kept = (wanted & sets.permitted) - sets.effective;
    sets.effective |= kept;
    if thread::set_capabilities(None, sets).is_err() && borrowed && was_root && !has_root() {
        // Going on would leave all of root's power with a program that believes it has none.
        log::say("cannot give up root's other capabilities; run without --keep-caps");
        std::process::abort();
    }
    report(kept);
    result
}

fn has_root() -> bool {
    users().contains(&ROOT)
}

fn has_secure_bit(bit: SecureBits) -> bool {
    thread::capabilities_secure_bits().is_ok_and(|bits| bits.contains(bit))
}

/// Capabilities belong to a thread, and any thread that uses a socket does our work. So we wrap
/// the handler in which each makes the change.
fn reach_other_threads() {
    let (mut action, ours) = (Action::default(), in_other_thread as Handler as usize);
    // SAFETY: the kernel reads or writes one action, whose new handler calls the old one.
    unsafe {
        let _ = syscall!(SYS_rt_sigaction, SIGSETXID, 0, &raw mut action, 8);
        if ![libc::SIG_DFL, libc::SIG_IGN, ours].contains(&action.handler) {
            THEIR_HANDLER.store(action.handler, Release);
            action.handler = ours;
            let _ = syscall!(SYS_rt_sigaction, SIGSETXID, &raw const action, 0, 8);
        }
    }
}

extern "C" fn in_other_thread(signal: c_int, info: *mut siginfo_t, context: *mut c_void) {
    // SAFETY: it was this signal's handler, and was stored before we took its place.
    let theirs = unsafe { std::mem::transmute::<usize, Handler>(THEIR_HANDLER.load(Acquire)) };
    keep_across(|| theirs(signal, info, context), drop);
}

fn announce(kept: CapabilitySet) {
    if kept.is_empty() || ANNOUNCED.swap(true, Relaxed) {
        return;
    }
    let names: Vec<_> = kept.iter_names().map(|(name, _)| name).collect();
    log::say(format_args!(
        "process {} keeps CAP_{} (--keep-caps)",
        kernel::process_id(),
        names.join(", CAP_")
    ));
}

fn tell_service(process: &mut Process) {
    if service::is_running() {
        process
            .sharing()
            .set_losing_privileges(!held().effective.contains(NETWORK));
        capabilities::wish_for(held());
        sidewire_engine::service::nudge();
    }
}
