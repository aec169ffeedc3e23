//! What can go wrong while building a lab.

use std::io;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot make a {kind} namespace ({cause}); run this with sudo")]
    Forbidden {
        kind: &'static str,
        cause: io::Error,
    },
    #[error("cannot {step}: {cause}")]
    Step { step: String, cause: io::Error },
}

/// Says which step a system call's error belongs to.
pub(crate) trait During<T> {
    fn during(self, step: &str) -> Result<T, Error>;
}

impl<T, E: Into<io::Error>> During<T> for Result<T, E> {
    fn during(self, step: &str) -> Result<T, Error> {
        self.map_err(|cause| Error::Step {
            step: step.to_owned(),
            cause: cause.into(),
        })
    }
}
