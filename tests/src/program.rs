//! A program under test: its output is kept, and every wait on it is bounded.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::fd::AsRawFd;
use std::process::{Command, ExitStatus, Stdio};
use std::time::Duration;

use rustix::fs::{MemfdFlags, OFlags, fcntl_setfl, memfd_create};
use sidewire_lab::echo::Protocol;
use sidewire_lab::{Host, Process};

use crate::{TIME_LIMIT, holds_within, wait_until};

/// A running program. Dropping it kills it and its children, and a failing
/// test prints what it wrote.
pub struct Program {
    pub process: Process,
    description: String,
    stdout: Transcript,
    stderr: Transcript,
}

#[derive(Debug)]
pub struct Finished {
    pub status: ExitStatus,
    pub stdout: String,
    pub stderr: String,
}

/// Runs a command in `host` to its successful end. Its words are separated by single spaces.
#[track_caller]
pub fn run(host: &Host, line: &str) -> String {
    let mut words = line.split(' ');
    Program::start(host, Command::new(words.next().unwrap()).args(words)).succeed()
}

impl Program {
    /// Starts `command` in `host`, with a pipe for its standard input.
    #[track_caller]
    pub fn start(host: &Host, command: &mut Command) -> Self {
        Self::start_with(command, |command| host.spawn(command))
    }

    /// Starts `command` in the calling thread's namespaces. It dies with that thread.
    #[track_caller]
    pub fn start_here(command: &mut Command) -> Self {
        Self::start_with(command, Process::spawn)
    }

    #[track_caller]
    fn start_with(
        command: &mut Command,
        spawn: impl FnOnce(&mut Command) -> io::Result<Process>,
    ) -> Self {
        let description = format!("{command:?}");
        let (stdout, stderr) = (Transcript::new(), Transcript::new());
        command
            .stdin(Stdio::piped())
            .stdout(stdout.writer())
            .stderr(stderr.writer());
        match spawn(command) {
            Ok(process) => Self {
                process,
                description,
                stdout,
                stderr,
            },
            Err(error) => panic!(
                "cannot start {description}: {error} (`make setup` installs what the tests need)"
            ),
        }
    }

    /// What it has written to standard output so far.
    pub fn stdout(&self) -> String {
        self.stdout.read()
    }

    pub fn stderr(&self) -> String {
        self.stderr.read()
    }

    /// Writes a line to its standard input.
    pub fn tell(&self, line: &str) {
        let mut stdin = self.process.stdin.as_ref().expect("standard input is open");
        writeln!(stdin, "{line}").expect("the program reads its standard input");
    }

    /// Waits until `text` appears on its standard output or error.
    #[track_caller]
    pub fn wait_for_output(&self, text: &str) {
        let printed = || self.stdout().contains(text) || self.stderr().contains(text);
        self.wait_for(&format!("it prints {text:?}"), printed);
    }

    /// Waits until its host has a TCP listener, or a bound UDP socket, on
    /// `port`. Sends nothing, so the counters stay clean.
    #[track_caller]
    pub fn wait_for_port(&self, protocol: Protocol, port: u16) {
        self.wait_for(&format!("port {port} is open"), || {
            self.has_port(protocol, port)
        });
        // The kernel shows the port a moment before sidewire has steered it.
        // A server that sleeps is past that; one that spins has had its time.
        holds_within(Duration::from_secs(2), || self.is_asleep());
    }

    /// Closes its standard input and waits for it to end.
    #[track_caller]
    pub fn finish(self) -> Finished {
        self.finish_within(TIME_LIMIT)
    }

    #[track_caller]
    pub fn finish_within(mut self, limit: Duration) -> Finished {
        self.process.stdin = None;
        let status = self.process.wait(limit).expect("a child can be waited for");
        Finished {
            status: status.expect("the program did not end in time"),
            stdout: self.stdout(),
            stderr: self.stderr(),
        }
    }

    /// Waits for it to end with status 0, and returns its standard output.
    #[track_caller]
    pub fn succeed(self) -> String {
        let description = self.description.clone();
        let Finished {
            status,
            stdout,
            stderr,
        } = self.finish();
        assert!(
            status.success(),
            "{description}: {status}\n{stdout}{stderr}"
        );
        stdout
    }

    #[track_caller]
    fn wait_for(&self, what: &str, condition: impl Fn() -> bool) {
        let ended = || self.process.wait(Duration::ZERO).ok().flatten();
        let mut met = false;
        wait_until(what, || {
            let over = ended().is_some();
            met = condition();
            met || over
        });
        assert!(
            met,
            "while waiting until {what}, the program ended: {:?}",
            ended()
        );
    }

    fn has_port(&self, protocol: Protocol, port: u16) -> bool {
        const LISTEN: &str = "0A";
        let (tables, state) = match protocol {
            Protocol::Tcp => (["net/tcp", "net/tcp6"], LISTEN),
            Protocol::Udp => (["net/udp", "net/udp6"], ""),
        };
        let port = format!(":{port:04X}");
        let matches = |line: &str| {
            let fields: Vec<_> = line.split_whitespace().collect();
            matches!(fields[..], [_, local, _, found, ..] if local.ends_with(&port) && found.starts_with(state))
        };
        tables
            .iter()
            .any(|table| self.proc_file(table).lines().any(matches))
    }

    pub fn is_asleep(&self) -> bool {
        self.proc_file("status").contains("State:\tS")
    }

    /// A size in its `/proc` status, such as `RssAnon`, in KiB.
    pub fn memory(&self, field: &str) -> Option<usize> {
        let status = self.proc_file("status");
        let rest = status.lines().find_map(|line| line.strip_prefix(field))?;
        rest.split_whitespace().nth(1)?.parse().ok()
    }

    /// A file in its `/proc` folder, or nothing once it has ended.
    pub fn proc_file(&self, name: &str) -> String {
        fs::read_to_string(format!("/proc/{}/{name}", self.process.id())).unwrap_or_default()
    }
}

impl Drop for Program {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let status = self.process.wait(Duration::ZERO).ok().flatten();
            let status = status.map_or("still running".into(), |status| status.to_string());
            eprintln!(
                "---- {} ({status})\n{}{}",
                self.description,
                self.stdout(),
                self.stderr()
            );
        }
    }
}

/// A file in memory: unlike a pipe, it never blocks its writer.
struct Transcript(File);

impl Transcript {
    fn new() -> Self {
        let file = memfd_create("transcript", MemfdFlags::CLOEXEC).expect("a spare descriptor");
        fcntl_setfl(&file, OFlags::APPEND).expect("a file can be appended to");
        Self(file.into())
    }

    fn writer(&self) -> File {
        self.0.try_clone().expect("a spare descriptor")
    }

    fn read(&self) -> String {
        let bytes = fs::read(format!("/proc/self/fd/{}", self.0.as_raw_fd()));
        String::from_utf8_lossy(&bytes.unwrap_or_default()).into_owned()
    }
}
