//! Real servers that fork.

mod nginx;
mod sshd;

use crate::Test;
use sidewire_tests::{Lab, Program, product};
use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use tempfile::TempDir;

pub(crate) const TESTS: &[Test] = &[
    (
        "nginx::accelerated_through_a_reload",
        nginx::accelerated_through_a_reload,
    ),
    (
        "nginx::on_the_kernel_without_keep_caps",
        nginx::on_the_kernel_without_keep_caps,
    ),
    ("sshd::serves_sessions", sshd::serves_sessions),
];

/// A lab, and a folder that a server can still read once it has dropped root.
fn lab_and_folder() -> (Lab, TempDir) {
    product();
    let folder = TempDir::new().unwrap();
    fs::set_permissions(&folder, Permissions::from_mode(0o755)).unwrap();
    (Lab::new().unwrap(), folder)
}

/// One of the figures that the kernel of a program's host keeps about its own TCP.
fn tcp_statistic(program: &Program, name: &str) -> u64 {
    let snmp = program.proc_file("net/snmp");
    let mut lines = snmp.lines().filter(|line| line.starts_with("Tcp:"));
    let mut words = || lines.next().unwrap().split(' ');
    let column = words().zip(words()).find(|(heading, _)| *heading == name);
    column.unwrap().1.parse().unwrap()
}
