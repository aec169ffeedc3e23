//! `sidewire stat`, `top` and `dump`.

pub(crate) mod access;
pub(crate) mod dump;
pub(crate) mod same_host;
pub(crate) mod stat;

use std::process::Command;

use sidewire_tests::{Finished, Host, Program, sidewire};

use crate::launcher::assert_one_line;

fn looking(subcommand: &str, pid: u32, flags: &str) -> Command {
    let mut command = sidewire();
    command.args([subcommand, &pid.to_string()]);
    command.args(flags.split_whitespace());
    command
}

/// With one space between words.
fn lines(text: &str) -> Vec<String> {
    let words = text
        .lines()
        .map(|line| line.split_whitespace().collect::<Vec<_>>());
    words.map(|words| words.join(" ")).collect()
}

fn ip(host: &Host, arguments: &str) {
    Program::start(host, Command::new("ip").args(arguments.split(' '))).succeed();
}

#[track_caller]
fn assert_failed(finished: &Finished, words: &str) {
    assert_eq!((finished.status.code(), &*finished.stdout), (Some(1), ""));
    assert_one_line(finished, &[words]);
}
