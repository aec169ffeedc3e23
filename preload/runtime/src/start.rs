//! What happens once in a process: reading the settings, and asking to hear of forks and the exit.

use std::fmt::Display;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use sidewire_control::settings::{self, Settings, Stacks, WARNED_VARIABLE};
use sidewire_control::{Unavailable, log, preflight};
use sidewire_drivers::OpenError;

use crate::borrowing::channel::Channel;
use crate::borrowing::program;
use crate::thread::{self, Inside, checkers};
use crate::{identity, lifecycle, placement, watch};

static STARTED: AtomicBool = AtomicBool::new(false);
static IS_DISABLED: AtomicBool = AtomicBool::new(false);

/// Prepares the runtime. Only the first call does anything. It opens no device and starts no thread.
pub(crate) fn start() {
    // Before the C library has started there are no settings to read.
    if STARTED.load(Relaxed) || !program::has_environment() {
        return;
    }
    let Some(_inside) = Inside::enter() else {
        return;
    };
    if STARTED.swap(true, Relaxed) {
        return;
    }
    let (settings, ignored) = Settings::from_other_stacks();
    let (settings, error) = settings.with_env();
    let settings = settings::install(settings);
    if std::env::var_os(WARNED_VARIABLE).is_some() {
        log::note_warned();
    }
    log::trace_from(settings.log());
    ignored.into_iter().for_each(log::say);
    match error {
        Some(error) => return stay_disabled(error),
        // A channel shows that an accelerated process has started us.
        None if settings.strict() && !Channel::is_any_inherited() => match preflight(settings) {
            // It may be our parent that has it, and we may need no socket.
            Ok(()) | Err(Unavailable::Driver(OpenError::XdpHookTaken { .. })) => {}
            Err(error) => refuse(error),
        },
        None => {}
    }
    match placement::place_program() {
        Err(error) if settings.strict() => refuse(error),
        placed => placed.unwrap_or_else(log::say),
    }
    if let Err(error) = checkers::find() {
        return stay_disabled(error);
    }
    crate::section::serve_by(crate::service::start);
    lifecycle::follow();
    watch::set(watch::STRICT, settings.insists_on_sockets());
    if settings.stacks() == Stacks::Thread {
        thread::allow_shards();
    }
    identity::enable();
}

pub(crate) fn has_stayed_disabled() -> bool {
    IS_DISABLED.load(Relaxed)
}

fn stay_disabled(cause: impl Display) {
    IS_DISABLED.store(true, Relaxed);
    match settings::current().strict() {
        true => refuse(cause),
        false => log::say(format_args!("running on the kernel: {cause}")),
    }
}

pub(crate) fn refuse(cause: impl Display) -> ! {
    log::say(cause);
    loop {
        // SAFETY: the call takes no pointer.
        let _ = unsafe { sidewire_sys::syscall!(SYS_exit_group, crate::socket::strict::REFUSED) };
    }
}
