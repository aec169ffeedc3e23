//! What the library says on standard error. Never called on the hot path.

use std::fmt::Display;
use std::io;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use sidewire_sys::kernel;
use tracing::level_filters::LevelFilter;

use crate::reason::Unavailable;
use crate::settings;

static WARNED: AtomicBool = AtomicBool::new(false);
static WARNED_OF_PROGRAM: AtomicBool = AtomicBool::new(false);
static STDERR_IS_TAKEN: AtomicBool = AtomicBool::new(false);

/// Prints one line that the user needs, unless `SIDEWIRE_LOG=off`.
pub fn say(message: impl Display) {
    if settings::current().log() != LevelFilter::OFF {
        insist(message);
    }
}

/// The same at any level.
pub fn insist(message: impl Display) {
    write(format!("sidewire: {message}\n").as_bytes());
}

/// Starts `tracing` if the user asked for more than [`say`] prints. It keeps thread-locals with
/// destructors, which other programs are spared.
pub fn trace_from(level: LevelFilter) {
    if level > LevelFilter::WARN {
        let subscriber = tracing_subscriber::fmt().with_max_level(level);
        let _ = tracing::subscriber::set_global_default(subscriber.with_writer(|| Stderr).finish());
    }
}

/// Says, once in a process, that something the user can put right prevents acceleration. A second
/// line takes back what the first promised of shared memory, if the program rules that out too.
pub fn warn_unavailable(cause: &Unavailable, refusing: bool) {
    let settings = settings::current();
    let is_the_hosts = spares_shared_memory(cause) || matches!(cause, Unavailable::Tables(_));
    let takes_back = !is_the_hosts && settings.same_host() && !settings.strict();
    let is_news = takes_back && !WARNED_OF_PROGRAM.swap(true, Relaxed);
    if WARNED.swap(true, Relaxed) && !is_news {
        return;
    }
    if refusing {
        say(format_args!(
            "refusing to run a socket on the kernel: {cause}"
        ));
    } else {
        say(fallback(cause, settings.same_host()));
    }
}

/// The line that says what `cause` leaves to the kernel.
pub fn fallback(cause: &Unavailable, has_shared_memory: bool) -> String {
    match has_shared_memory && spares_shared_memory(cause) {
        true => format!(
            "TCP between programs on this host is still accelerated, \
             but traffic to other hosts stays on the kernel: {cause}"
        ),
        false => format!("running on the kernel: {cause}"),
    }
}

/// Whether only a device needs what is missing.
fn spares_shared_memory(cause: &Unavailable) -> bool {
    matches!(
        cause,
        Unavailable::UnknownInterface { .. }
            | Unavailable::IneligibleInterface { .. }
            | Unavailable::NoInterface
            | Unavailable::Firewall(_)
            | Unavailable::RawSocket(_)
            | Unavailable::Driver(_)
    )
}

/// For a process whose launcher has given that warning.
pub fn note_warned() {
    WARNED.store(true, Relaxed);
}

/// A daemon's socket may take the number of standard error, and nothing is printed meanwhile.
pub fn note_stderr_taken(is_taken: bool) {
    STDERR_IS_TAKEN.store(is_taken, Relaxed);
}

fn write(line: &[u8]) {
    if !STDERR_IS_TAKEN.load(Relaxed) {
        let _ = kernel::write(libc::STDERR_FILENO, line);
    }
}

struct Stderr;

impl io::Write for Stderr {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        write(line);
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn shared_memory_is_promised_only_where_it_is_on_and_the_cause_is_a_devices() {
        for (cause, is_on, start) in [
            (Unavailable::NoInterface, true, "TCP between programs"),
            (Unavailable::NoInterface, false, "running on the kernel"),
            (Unavailable::Generator(None), true, "running on the kernel"),
        ] {
            let line = fallback(&cause, is_on);
            assert!(line.starts_with(start), "{line}");
            assert!(line.ends_with(&cause.to_string()), "{line}");
        }
    }
}
