//! What the `sidewire` command and the library both know: the settings, whether a host can be
//! accelerated, why a socket is not, and the protocol by which the one inspects the other.

pub mod log;
mod preflight;
mod reason;
mod sanitizer_symbols;
pub mod settings;
pub mod view;

pub use preflight::{check_interfaces, preflight};
pub use reason::{Reason, Unavailable};
pub use sanitizer_symbols::{REPLACED, SanitizerSymbols};
