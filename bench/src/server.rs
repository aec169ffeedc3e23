//! Starts this executable again, as one of the programs that are measured.

use std::env;
use std::path::PathBuf;
use std::process::Command;

use sidewire_tests::accelerated;

pub(crate) fn executable() -> PathBuf {
    env::current_exe().expect("/proc is mounted")
}

/// This executable, under `driver` or else on the kernel. The next argument names its role.
pub(crate) fn command(driver: Option<&str>) -> Command {
    let mut command = match driver {
        Some(driver) => accelerated(driver, executable()),
        None => Command::new(executable()),
    };
    command.arg("serve");
    command
}
