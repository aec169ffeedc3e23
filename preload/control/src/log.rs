//! What the library says on standard error. Never called on the hot path.

use std::fmt::Display;
use std::io;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use sidewire_sys::kernel;
use tracing::level_filters::LevelFilter;

use crate::settings;

static WARNED: AtomicBool = AtomicBool::new(false);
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

/// Says, once in a process, that something the user can put right prevents acceleration.
pub fn warn_unavailable(cause: impl Display, refusing: bool) {
    if WARNED.swap(true, Relaxed) {
        return;
    }
    if refusing {
        say(format_args!(
            "refusing to run a socket on the kernel: {cause}"
        ));
    } else {
        say(format_args!("running on the kernel: {cause}"));
    }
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
