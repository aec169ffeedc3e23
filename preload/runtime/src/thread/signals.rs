//! Signal handlers. The kernel runs one only between system calls, so a handler may use sockets or
//! leave by `siglongjmp`. To allow the same, each is wrapped, and put off while its thread is
//! inside the runtime.

use std::mem::{self, MaybeUninit};
use std::ptr;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU64, AtomicUsize};

use libc::{
    SA_RESETHAND, SA_RESTART, SA_SIGINFO, SIG_BLOCK, SIG_DFL, SIG_IGN, SIG_SETMASK, SIG_UNBLOCK,
    c_int, c_void, sighandler_t, siginfo_t,
};
use sidewire_engine::Bell;
use sidewire_sys::{kernel, syscall, valgrind};

use super::Thread;

/// Usually raised by the instruction that is running, or by `abort`.
const SYNCHRONOUS: [c_int; 7] = [
    libc::SIGSEGV,
    libc::SIGBUS,
    libc::SIGFPE,
    libc::SIGILL,
    libc::SIGTRAP,
    libc::SIGSYS,
    libc::SIGABRT,
];

static HANDLERS: [AtomicUsize; 64] = [const { AtomicUsize::new(0) }; 64];
const INFO_WORDS: usize = size_of::<siginfo_t>() / 8;
static KEPT: [[AtomicU64; INFO_WORDS]; 64] =
    [const { [const { AtomicU64::new(0) }; INFO_WORDS] }; 64];

unsafe extern "C" {
    /// The C library's `sigaction`, by a name that we do not export.
    fn __sigaction(signal: c_int, new: *const libc::sigaction, old: *mut libc::sigaction) -> c_int;
}

/// The program's handler, with the two flags that the wrapper changes in its unused top bits.
#[derive(Clone, Copy)]
struct Handler(usize);

impl Handler {
    const WANTS_INFO: usize = 1 << 63;
    const ONCE: usize = 1 << 62;

    fn of(action: &libc::sigaction) -> Self {
        let bit = |flag, bit| if action.sa_flags & flag != 0 { bit } else { 0 };
        Self(
            action.sa_sigaction | bit(SA_SIGINFO, Self::WANTS_INFO) | bit(SA_RESETHAND, Self::ONCE),
        )
    }

    fn address(self) -> sighandler_t {
        self.0 & !(Self::WANTS_INFO | Self::ONCE)
    }

    /// Makes the wrapper's action look as the program set it.
    fn unwrap(self, action: &mut libc::sigaction) {
        let flag = |bit, flag| if self.0 & bit != 0 { flag } else { 0 };
        action.sa_sigaction = self.address();
        action.sa_flags &= !SA_SIGINFO;
        action.sa_flags |= flag(Self::WANTS_INFO, SA_SIGINFO) | flag(Self::ONCE, SA_RESETHAND);
    }
}

fn slot(signal: c_int) -> Option<&'static AtomicUsize> {
    HANDLERS.get((signal as usize).wrapping_sub(1))
}

/// Whether the signal can be put off. A fault cannot, but the same signal from another process can.
fn can_wait(signal: c_int, info: &siginfo_t) -> bool {
    // SAFETY: every signal that a process sends names that process.
    !SYNCHRONOUS.contains(&signal)
        || info.si_code <= 0 && unsafe { info.si_pid() } != kernel::process_id()
}

fn wrapper_address() -> sighandler_t {
    wrapper as *const () as sighandler_t
}

fn needs_wrapping(handler: sighandler_t) -> bool {
    ![SIG_DFL, SIG_IGN, wrapper_address()].contains(&handler)
}

fn installed(signal: c_int) -> libc::sigaction {
    let mut action = MaybeUninit::zeroed();
    // SAFETY: it writes one action, and zeros are a valid one if it fails.
    unsafe {
        __sigaction(signal, ptr::null(), action.as_mut_ptr());
        action.assume_init()
    }
}

/// `sigaction`. Only a real handler is written to the table, which a `vfork` child shares.
///
/// # Safety
/// As for the C function.
pub unsafe fn sigaction(
    signal: c_int,
    new: *const libc::sigaction,
    old: *mut libc::sigaction,
) -> c_int {
    let Some(slot) = slot(signal) else {
        // SAFETY: `new` and `old` are the program's, each null or pointing to an action.
        return unsafe { __sigaction(signal, new, old) };
    };
    let mut previous = slot.load(Acquire);
    // SAFETY: `new` is null or the program's action, which is copied at once.
    let mut new = unsafe { new.as_ref() }.copied();
    if let Some(new) = new.as_mut().filter(|new| needs_wrapping(new.sa_sigaction)) {
        previous = slot.swap(Handler::of(new).0, AcqRel);
        new.sa_sigaction = wrapper_address();
        new.sa_flags = new.sa_flags & !SA_RESETHAND | SA_SIGINFO;
    }
    // SAFETY: `new` is our copy, and `old` is null or the program's room for an action.
    let (result, old) = unsafe {
        let new = new.as_ref().map_or(ptr::null(), ptr::from_ref);
        (__sigaction(signal, new, old), old.as_mut())
    };
    match old {
        _ if result != 0 => slot.store(previous, Release),
        Some(old) if old.sa_sigaction == wrapper_address() => Handler(previous).unwrap(old),
        _ => {}
    }
    result
}

/// Wraps the handler that `real`, one of `signal` and its relatives, installs with its own flags.
pub fn signal(signal: c_int, real: impl FnOnce() -> sighandler_t) -> sighandler_t {
    let Some(slot) = slot(signal) else {
        return real();
    };
    let previous = Handler(slot.load(Acquire));
    let old = real();
    if old != libc::SIG_ERR {
        let action = installed(signal);
        if needs_wrapping(action.sa_sigaction) {
            // SAFETY: the action is the one that is installed.
            unsafe { sigaction(signal, &action, ptr::null_mut()) };
        }
    }
    if old == wrapper_address() {
        previous.address()
    } else {
        old
    }
}

unsafe extern "C" fn wrapper(signal: c_int, info: *mut siginfo_t, context: *mut c_void) {
    let thread = Thread::current();
    // SAFETY: it is null or the kernel's.
    let deferrable = || unsafe { info.as_ref() }.is_some_and(|info| can_wait(signal, info));
    // A handler that chains to us may pass no context.
    if thread.is_inside() && !context.is_null() && deferrable() {
        // SAFETY: the kernel passed both.
        return unsafe { defer(thread, signal, info, context.cast()) };
    }
    let handler = Handler(slot(signal).map_or(0, |slot| slot.load(Acquire)));
    if handler.0 & Handler::ONCE != 0 {
        reset(signal, handler);
    }
    // The thread may be just leaving. What it has deferred is not for the handler's calls to
    // unblock, since the handler's return would block it again.
    let leaving = thread.deferred.swap(0, Relaxed);
    type Function = Option<unsafe extern "C" fn(c_int, *mut siginfo_t, *mut c_void)>;
    // SAFETY: the program gave this address as a handler. One that takes a single argument
    // ignores the registers of the others.
    unsafe {
        if let Some(function) = mem::transmute::<sighandler_t, Function>(handler.address()) {
            function(signal, info, context);
        }
    }
    thread.deferred.fetch_or(leaving, Relaxed);
}

/// `SA_RESETHAND`, which the kernel would apply to a delivery that is then put off.
fn reset(signal: c_int, handler: Handler) {
    let mut action = installed(signal);
    handler.unwrap(&mut action);
    action.sa_sigaction = SIG_DFL;
    // SAFETY: it reads one action.
    unsafe { __sigaction(signal, &action, ptr::null_mut()) };
}

/// Makes the signal pending again, blocked from now until the thread leaves the runtime.
unsafe fn defer(
    thread: &Thread,
    signal: c_int,
    info: *mut siginfo_t,
    context: *mut libc::ucontext_t,
) {
    let bit = 1 << (signal - 1);
    if valgrind::is_running() {
        // SAFETY: the info has that size.
        let words = unsafe { info.cast::<[u64; INFO_WORDS]>().read() };
        let kept = KEPT[signal as usize - 1].iter().zip(words);
        kept.for_each(|(place, word)| place.store(word, Relaxed));
    } else {
        kernel::signal_mask(SIG_BLOCK, bit);
        // SAFETY: the kernel restores the mask from the first word of this field.
        unsafe { *(&raw mut (*context).uc_sigmask).cast::<u64>() |= bit };
        queue(signal, info);
    }
    thread.deferred.fetch_or(bit, Relaxed);
    Bell::ring_number(thread.bell.load(Relaxed));
}

fn queue(signal: c_int, info: *const siginfo_t) {
    let (process, this) = (kernel::process_id(), kernel::thread_id());
    // SAFETY: the kernel only reads the info.
    let _ = unsafe { syscall!(SYS_rt_tgsigqueueinfo, process, this, signal, info) };
}

/// Valgrind ignores a change to the mask that a handler returns to, so a signal that was queued
/// again would come at once, for ever. There it waits in [`KEPT`] until this is called.
fn queue_kept(deferred: u64) -> u64 {
    if valgrind::is_running() {
        for (index, kept) in KEPT
            .iter()
            .enumerate()
            .filter(|(index, _)| deferred >> index & 1 != 0)
        {
            queue(index as c_int + 1, kept.as_ptr().cast());
        }
    }
    deferred
}

/// The thread's own mask, while it waits under that of `ppoll` or a relative.
#[derive(Clone, Copy)]
pub(super) struct BorrowedMask {
    own: u64,
    interrupted: bool,
}

impl Thread {
    /// `Some` once a signal has come for a handler, with whether that has `SA_RESTART`.
    #[inline]
    pub(crate) fn interruption(&self) -> Option<bool> {
        let deferred = self.deferred.load(Relaxed);
        (deferred != 0).then(|| self.be_interrupted(deferred.trailing_zeros() as c_int + 1))
    }

    #[cold]
    fn be_interrupted(&self, signal: c_int) -> bool {
        let interrupted = |mask| BorrowedMask {
            interrupted: true,
            ..mask
        };
        self.borrowed_mask
            .set(self.borrowed_mask.get().map(interrupted));
        installed(signal).sa_flags & SA_RESTART != 0
    }

    /// Sets the signal mask until the thread leaves.
    pub(crate) fn borrow_mask(&self, mask: u64) {
        let own = kernel::signal_mask(SIG_SETMASK, u64::MAX)
            & !queue_kept(self.deferred.swap(0, Relaxed));
        self.borrowed_mask.set(Some(BorrowedMask {
            own,
            interrupted: false,
        }));
        kernel::signal_mask(SIG_SETMASK, mask);
    }
}

/// Runs the handlers that were put off. As on Linux, a borrowed mask lets a signal through only
/// if the call ends with `EINTR`.
#[cold]
pub(super) fn deliver(thread: &Thread, borrowed: Option<BorrowedMask>) {
    let deferred = queue_kept(thread.deferred.swap(0, Relaxed));
    if borrowed.is_none_or(|mask| mask.interrupted) {
        kernel::signal_mask(SIG_UNBLOCK, deferred);
        super::checkers::run_pending_handlers();
    }
    if let Some(mask) = borrowed {
        kernel::signal_mask(SIG_SETMASK, mask.own);
    }
}
