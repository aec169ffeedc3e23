//! What the library says on standard error. Never called on the hot path.

use std::fmt::Display;
use std::io;

use sidewire_sys::kernel;
use tracing::level_filters::LevelFilter;

use crate::{start, table};

/// Prints one line that the user needs, unless `SIDEWIRE_LOG=off`.
pub(crate) fn say(message: impl Display) {
    if start::settings().log() != LevelFilter::OFF {
        insist(message);
    }
}

/// The same at any level.
pub(crate) fn insist(message: impl Display) {
    write(format!("sidewire: {message}\n").as_bytes());
}

/// Starts `tracing` if the user asked for more than [`say`] prints. It keeps thread-locals with
/// destructors, which other programs are spared.
pub(crate) fn trace_from(level: LevelFilter) {
    if level > LevelFilter::WARN {
        let subscriber = tracing_subscriber::fmt().with_max_level(level);
        let _ = tracing::subscriber::set_global_default(subscriber.with_writer(|| Stderr).finish());
    }
}

/// A daemon's socket may have taken the number of standard error.
fn write(line: &[u8]) {
    if !table::is_tracked(libc::STDERR_FILENO) {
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
