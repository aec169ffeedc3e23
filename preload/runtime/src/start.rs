//! What happens once in a process: reading the settings, and asking to hear of forks and the exit.

use std::fmt::Display;
use std::sync::OnceLock;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use sidewire_control::settings::{Settings, WARNED_VARIABLE};
use sidewire_control::{Unavailable, preflight};
use sidewire_drivers::OpenError;

use crate::thread::{Inside, checkers};
use crate::{log, placement, process};

/// The launcher's status when it refuses to start a program.
pub(crate) const REFUSED: i32 = 125;

static SETTINGS: OnceLock<Settings> = OnceLock::new();
static STARTED: AtomicBool = AtomicBool::new(false);
static ENABLED: AtomicBool = AtomicBool::new(false);
static WARNED: AtomicBool = AtomicBool::new(false);

/// Prepares the runtime. Only the first call does anything. It opens no device and starts no thread.
pub(crate) fn start() {
    if STARTED.load(Relaxed) {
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
    let settings = SETTINGS.get_or_init(|| settings);
    WARNED.store(std::env::var_os(WARNED_VARIABLE).is_some(), Relaxed);
    log::trace_from(settings.log());
    ignored.into_iter().for_each(log::say);
    match error {
        Some(error) => return stay_disabled(error),
        None if settings.strict() => match preflight(settings) {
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
    process::follow();
    ENABLED.store(true, Release);
}

fn stay_disabled(cause: impl Display) {
    match settings().strict() {
        true => refuse(cause),
        false => log::say(format_args!("running on the kernel: {cause}")),
    }
}

pub(crate) fn is_enabled() -> bool {
    ENABLED.load(Acquire)
}

pub(crate) fn settings() -> &'static Settings {
    SETTINGS.get_or_init(Settings::default)
}

/// Says, once in a process, that something the user can put right prevents acceleration.
pub(crate) fn warn_unavailable(cause: impl Display, refusing: bool) {
    if WARNED.swap(true, Relaxed) {
        return;
    }
    if refusing {
        log::say(format_args!(
            "refusing to run a socket on the kernel: {cause}"
        ));
    } else {
        log::say(format_args!("running on the kernel: {cause}"));
    }
}

pub(crate) fn refuse(cause: impl Display) -> ! {
    log::say(cause);
    loop {
        // SAFETY: the call takes no pointer.
        let _ = unsafe { sidewire_sys::syscall!(SYS_exit_group, REFUSED) };
    }
}
