//! Runs a program under callgrind, and reads what each stretch of it cost.

use std::collections::BTreeMap;
use std::fs;
use std::process::Command;

use sidewire_tests::{Finished, Program, TIME_LIMIT, accelerated};
use tempfile::TempDir;

use crate::Result;
use crate::server::executable;

/// valgrind hides the vDSO, so that reading the clock becomes a system call.
const CLOCK: &str = "clock_gettime";

pub(super) struct Callgrind(TempDir);

/// One stretch of one thread: the instructions and system calls of each function.
#[derive(Default)]
pub(super) struct Stretch(BTreeMap<String, [u64; 2]>);

impl Callgrind {
    pub(super) fn new() -> Result<Self> {
        Ok(Self(tempfile::tempdir()?))
    }

    /// Like [`crate::server::command`]. A stretch runs from the last entry of a function whose name
    /// contains `from` to the entry of one whose name contains `to`.
    pub(super) fn command(&self, driver: Option<&str>, [from, to]: [&str; 2]) -> Command {
        let mut command = match driver {
            Some(driver) => accelerated(driver, "valgrind"),
            None => Command::new("valgrind"),
        };
        let path = |name| self.0.path().join(name).display().to_string();
        command
            .args(["--tool=callgrind", "--vgdb=no", "--fair-sched=yes"])
            .args(["--separate-threads=yes", "--collect-systime=yes"])
            .args(["--compress-strings=no", "--dump-line=no"])
            .arg(format!("--log-file={}", path("log")))
            .arg(format!("--callgrind-out-file={}", path("%p")))
            .args((from != to).then(|| format!("--zero-before=*{from}*")))
            .arg(format!("--dump-before=*{to}*"))
            .arg(executable())
            .arg("serve");
        command
    }

    /// Waits for the program to succeed, and gives its stretches.
    pub(super) fn run(&self, program: Program) -> Result<Vec<Stretch>> {
        let process = program.process.id();
        let Finished { status, stderr, .. } = program.finish_within(5 * TIME_LIMIT);
        match status.success() {
            true => self.stretches(process),
            false => Err(format!("a program under callgrind ended with {status}: {stderr}").into()),
        }
    }

    /// Those that the main thread of `process` has finished, oldest first.
    pub(super) fn stretches(&self, process: u32) -> Result<Vec<Stretch>> {
        let mut stretches = BTreeMap::new();
        for entry in fs::read_dir(self.0.path())? {
            let path = entry?.path();
            let name = path.file_name().unwrap_or_default().to_string_lossy();
            let part = name.strip_prefix(&format!("{process}."));
            if let Some(Ok(part)) =
                part.and_then(|it| it.strip_suffix("-01").map(str::parse::<u32>))
            {
                stretches.insert(part, Stretch::parse(&fs::read_to_string(&path)?));
            }
        }
        Ok(stretches.into_values().collect())
    }
}

impl Stretch {
    fn parse(dump: &str) -> Self {
        let (mut stretch, mut function) = (Self::default(), "");
        let (mut lines, mut object) = (dump.lines(), "");
        while let Some(line) = lines.next() {
            if let Some(name) = line.strip_prefix("fn=") {
                function = name;
            } else if let Some(path) = line.strip_prefix("ob=") {
                object = path.rsplit('/').next().unwrap_or(path);
            } else if line.starts_with("calls=") {
                // What the callee cost, which it also reports itself.
                lines.next();
            } else if line
                .starts_with(|first: char| first.is_ascii_digit() || "+-*".contains(first))
            {
                let totals = stretch
                    .0
                    .entry(format!("{object}: {function}"))
                    .or_default();
                for (total, cost) in totals.iter_mut().zip(line.split(' ').skip(1)) {
                    *total += cost.parse().unwrap_or(0);
                }
            }
        }
        stretch.without(CLOCK)
    }

    /// Leaves out the functions that have `part` in their name, or in their file's.
    pub(super) fn without(mut self, part: &str) -> Self {
        self.0.retain(|name, _| !name.contains(part));
        self
    }

    pub(super) fn instructions(&self) -> u64 {
        self.0.values().map(|costs| costs[0]).sum()
    }

    pub(super) fn system_calls(&self) -> u64 {
        self.0.values().map(|costs| costs[1]).sum()
    }

    /// A line for each function, the dearest first.
    pub(super) fn profile(&self) -> String {
        let mut functions: Vec<_> = self.0.iter().filter(|(_, costs)| costs[0] > 0).collect();
        functions.sort_by_key(|(_, costs)| std::cmp::Reverse(costs[0]));
        let line = |(name, costs): (&String, &[u64; 2])| format!("{:6} {name}\n", costs[0]);
        functions.into_iter().map(line).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_callee_counts_once_and_the_clock_not_at_all() {
        let dump = "summary: 99\nob=/x/y\nfn=a\n0 10\ncfn=b\ncalls=1 0\n0 7 1\n0 2\n\nfn=b\n0 7 1\nfn=clock_gettime\n0 5 1\n";
        let stretch = Stretch::parse(dump);
        assert_eq!((stretch.instructions(), stretch.system_calls()), (19, 1));
        assert_eq!(stretch.profile(), "    12 y: a\n     7 y: b\n");
    }
}
