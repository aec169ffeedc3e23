//! What ends the demo early.

use std::io;

#[derive(Debug, thiserror::Error)]
pub(super) enum Error {
    #[error(transparent)]
    Lab(#[from] sidewire_lab::Error),
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error("a program on loopback failed ({0}); SIDEWIRE_LOG=debug shows why")]
    Local(io::Error),
    #[error("the kernel carried sidewire's traffic; SIDEWIRE_LOG=debug shows why")]
    NotBypassed,
    #[error("neither part can run here")]
    NothingToShow,
}
