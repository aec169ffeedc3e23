//! Starting a subject, giving it orders, and watching it from outside.

use std::cell::Cell;
use std::fmt::Display;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::Command;
use std::rc::Rc;
use std::sync::OnceLock;
use std::{env, fs};

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use serde_json::Value;
use sidewire_tests::scratch::{NOBODY, Scratch};
use sidewire_tests::{Host, Program, TIME_LIMIT, clear_settings, stat, status, wait_until};

use crate::subject;

/// The copies of the command and of this program, which any user can run.
static INSTALLED: OnceLock<[PathBuf; 2]> = OnceLock::new();

/// The copies last as long as the folder.
pub(crate) fn install() -> Scratch {
    let folder = Scratch::new();
    let command = folder.install().get_program().into();
    let subject = folder.copy(env::current_exe().unwrap());
    INSTALLED.set([command, subject]).unwrap();
    folder
}

/// How a subject is started.
#[derive(Clone, Copy)]
pub(crate) struct Launch<'a> {
    /// Those of `sidewire run`, or `None` for a plain process.
    pub(crate) flags: Option<&'a str>,
    pub(crate) user: u32,
    /// Its `RLIMIT_NOFILE`.
    pub(crate) descriptors: u64,
}

pub(crate) const DEFAULT: Launch = Launch {
    flags: Some(""),
    user: NOBODY,
    descriptors: 2048,
};
/// It spins only briefly, since other tests need the processors.
pub(crate) const LATENCY: Launch = with_flags("--profile latency --spin-us 50");
pub(crate) const PLAIN: Launch = Launch {
    flags: None,
    ..DEFAULT
};

pub(crate) const fn with_flags(flags: &str) -> Launch<'_> {
    Launch {
        flags: Some(flags),
        ..DEFAULT
    }
}

impl Launch<'_> {
    pub(crate) const fn privileged(self) -> Self {
        Self { user: 0, ..self }
    }

    fn command(self) -> Command {
        let [sidewire, subject] = INSTALLED.get().unwrap();
        let mut command = Command::new(self.flags.map_or(subject, |_| sidewire));
        if let Some(flags) = self.flags {
            let flags = flags.split_whitespace();
            command.arg("run").args(flags).arg("--").arg(subject);
        }
        clear_settings(&mut command).arg(subject::MARK);
        command.current_dir("/").uid(self.user).gid(self.user);
        let limit = Rlimit {
            current: Some(self.descriptors),
            ..getrlimit(Resource::Nofile)
        };
        // SAFETY: the closure makes one system call, and neither allocates nor locks.
        unsafe { command.pre_exec(move || Ok(setrlimit(Resource::Nofile, limit)?)) };
        command
    }
}

pub(crate) struct Subject {
    program: Program,
    orders: Cell<u32>,
}

/// An order that has been given.
pub(crate) struct Pending<'a> {
    program: &'a Program,
    tag: String,
    order: String,
}

impl Subject {
    pub(crate) fn start(host: &Host, launch: Launch) -> Rc<Self> {
        Rc::new(Self {
            program: Program::start(host, &mut launch.command()),
            orders: Cell::new(0),
        })
    }

    pub(crate) fn begin(&self, order: impl Display) -> Pending<'_> {
        let number = self.orders.replace(self.orders.get() + 1);
        self.program.tell(&format!("#{number} {order}"));
        Pending {
            program: &self.program,
            tag: format!("#{number}: "),
            order: order.to_string(),
        }
    }

    #[track_caller]
    pub(crate) fn ask(&self, order: impl Display) -> String {
        self.begin(order).answer()
    }

    /// For an order whose result is a number, such as a descriptor.
    #[track_caller]
    pub(crate) fn number(&self, order: impl Display) -> i32 {
        self.begin(order).number()
    }

    /// Waits until the order that was last given `aside` is blocked in its call.
    #[track_caller]
    pub(crate) fn await_blocked(&self) {
        self.ask("await-blocked");
    }

    /// Whether it has yet to read some order.
    pub(crate) fn has_input(&self) -> bool {
        let input = self.program.process.stdin.as_ref().unwrap();
        rustix::io::ioctl_fionread(input).unwrap() > 0
    }

    /// Returns once every thread has stopped.
    #[track_caller]
    pub(crate) fn stop(&self) {
        self.program.process.signal(libc::SIGSTOP).unwrap();
        let runs = |thread: &PathBuf| {
            fs::read_to_string(thread.join("stat")).is_ok_and(|it| !it.contains(") T "))
        };
        wait_until("it has stopped", || !self.entries("task").iter().any(runs));
    }

    pub(crate) fn resume(&self) {
        self.program.process.signal(libc::SIGCONT).unwrap();
    }

    #[track_caller]
    pub(crate) fn kill(&self) {
        self.program.process.signal(libc::SIGKILL).unwrap();
        let status = self.program.process.wait(TIME_LIMIT).unwrap();
        assert!(status.is_some(), "it outlives SIGKILL");
    }

    /// It closes nothing first.
    #[track_caller]
    pub(crate) fn exit(&self) {
        self.begin("exit");
        let status = self.program.process.wait(TIME_LIMIT).unwrap();
        assert!(status.is_some_and(|it| it.success()), "{status:?}");
    }

    pub(crate) fn stat(&self) -> Value {
        stat(self.program.process.id())
    }

    /// One of the `counters` in `sidewire stat`.
    #[track_caller]
    pub(crate) fn counter(&self, name: &str) -> u64 {
        let report = self.stat();
        let count = report["counters"][name].as_u64();
        count.unwrap_or_else(|| panic!("no {name} in {report:#}"))
    }

    pub(crate) fn has_mapped(&self, file: &str) -> bool {
        self.program.proc_file("maps").contains(file)
    }

    pub(crate) fn has_a_ring(&self) -> bool {
        self.has_mapped("sidewire-ring")
    }

    pub(crate) fn threads(&self) -> usize {
        self.entries("task").len()
    }

    /// What each of its descriptors is.
    pub(crate) fn descriptors(&self) -> Vec<PathBuf> {
        self.entries("fd").iter().flat_map(fs::read_link).collect()
    }

    /// A field of its main thread's `status`.
    pub(crate) fn status(&self, name: &str) -> String {
        status(&self.folder(), name)
    }

    fn entries(&self, folder: &str) -> Vec<PathBuf> {
        let entries = fs::read_dir(self.folder().join(folder)).unwrap();
        entries.flatten().map(|entry| entry.path()).collect()
    }

    fn folder(&self) -> PathBuf {
        format!("/proc/{}", self.program.process.id()).into()
    }
}

impl Pending<'_> {
    pub(crate) fn is_answered(&self) -> bool {
        self.so_far().is_some()
    }

    #[track_caller]
    pub(crate) fn answer(&self) -> String {
        let has_ended = || !matches!(self.program.process.wait(Default::default()), Ok(None));
        let what = format!("{}{:.60} is answered", self.tag, self.order);
        wait_until(&what, || self.is_answered() || has_ended());
        match self.so_far() {
            Some(answer) => answer,
            None => panic!("the subject ended before {what}"),
        }
    }

    #[track_caller]
    pub(crate) fn number(&self) -> i32 {
        let answer = self.answer();
        match answer.parse() {
            Ok(number) => number,
            Err(_) => panic!("{}: {answer}", self.order),
        }
    }

    fn so_far(&self) -> Option<String> {
        let stdout = self.program.stdout();
        Some(stdout.split_once(&self.tag)?.1.split_once('\n')?.0.into())
    }
}
