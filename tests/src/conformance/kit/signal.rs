//! Signal handlers and masks.

use super::*;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

static HANDLED: AtomicUsize = AtomicUsize::new(0);

pub extern "C" fn count_signal(_: c_int) {
    HANDLED.fetch_add(1, SeqCst);
}

/// How often [`count_signal`] has run.
pub fn signals_handled() -> usize {
    HANDLED.load(SeqCst)
}

pub fn handle(signal: c_int, handler: extern "C" fn(c_int), flags: c_int) {
    set_action(signal, handler as sighandler_t, flags);
}

pub fn set_action(signal: c_int, handler: sighandler_t, flags: c_int) {
    let mut action = sigaction::zeroed();
    (action.sa_sigaction, action.sa_flags) = (handler, flags);
    call!(sigaction(signal, &action, null_mut())).unwrap();
}

pub fn action_of(signal: c_int) -> sigaction {
    let mut action = sigaction::zeroed();
    call!(sigaction(signal, null(), &mut action)).unwrap();
    action
}

pub fn signal_set(signals: &[c_int]) -> sigset_t {
    let mut set = sigset_t::zeroed();
    for &signal in signals {
        call!(sigaddset(&mut set, signal)).unwrap();
    }
    set
}

pub fn mask(how: c_int, signal: c_int) {
    call!(sigprocmask(how, &signal_set(&[signal]), null_mut())).unwrap();
}

pub fn is_masked(signal: c_int) -> bool {
    let mut set = sigset_t::zeroed();
    call!(sigprocmask(SIG_BLOCK, null(), &mut set)).unwrap();
    call!(sigismember(&set, signal)) == Ok(1)
}

/// Makes a call, and sends its thread `SIGUSR1` once it has blocked.
pub fn interrupted<T>(call: impl FnOnce() -> T) -> T {
    blocked_until(call, |waiter| waiter.signal(SIGUSR1))
}

/// Like [`interrupted`], for a call that carries on after the handler until `finish` ends it.
pub fn interrupted_then<T, Ignored>(
    call: impl FnOnce() -> T,
    finish: impl FnOnce() -> Ignored + Send,
) -> T {
    let before = signals_handled();
    blocked_until(call, |waiter| {
        waiter.signal(SIGUSR1);
        eventually(|| signals_handled() > before);
        waiter.await_blocked();
        finish()
    })
}
