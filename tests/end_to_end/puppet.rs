//! Giving orders to a subject one at a time, and seeing what `sidewire stat` makes of it.

use std::cell::Cell;
use std::fmt::Display;
use std::net::{TcpListener, TcpStream};
use std::process::Command;

use serde_json::Value;
use sidewire_tests::{Host, Lab, Program, drivers, sidewire, stat, wait_until};
pub(crate) use sidewire_tests::{assert_accelerated, assert_reason, socket};

use crate::rig::{accept, address};
use crate::subject;

pub(crate) struct Puppet {
    pub(crate) program: Program,
    orders: Cell<u32>,
}

impl Puppet {
    /// Under `sidewire run`, on the first of the drivers, with more `flags`.
    pub(crate) fn start(host: &Host, flags: &str) -> Self {
        Self::start_as(host, Self::launcher(flags))
    }

    pub(crate) fn launcher(flags: &str) -> Command {
        let mut command = sidewire();
        command.args(["run", "--strict", "--driver", &drivers()[0]]);
        command.args(flags.split_whitespace()).arg(subject::path());
        command
    }

    /// `command` runs the subject.
    pub(crate) fn start_as(host: &Host, command: Command) -> Self {
        Self {
            program: Program::start(host, &mut subject::instruct(command, "puppet")),
            orders: Cell::new(0),
        }
    }

    pub(crate) fn pid(&self) -> u32 {
        self.program.process.id()
    }

    /// Gives the result, which is often a descriptor.
    #[track_caller]
    pub(crate) fn order(&self, order: impl Display) -> i32 {
        let tag = format!("#{}", self.orders.replace(self.orders.get() + 1));
        self.program.tell(&format!("{tag} {order}"));
        self.program.wait_for_output(&format!("{tag}: "));
        let stdout = self.program.stdout();
        let (_, rest) = stdout.split_once(&format!("{tag}: ")).unwrap();
        rest.lines().next().unwrap().parse().unwrap()
    }

    /// Connects it to the far host, and gives its descriptor and the other end.
    pub(crate) fn connect(&self, lab: &Lab) -> (i32, TcpStream) {
        let listener = lab.far.run(|| TcpListener::bind(address(&lab.far)));
        let fd = self.order(format_args!("connect {}", address(&lab.far)));
        (fd, accept(&listener.unwrap()))
    }

    /// The same, with a thread that echoes.
    pub(crate) fn echoing(&self, lab: &Lab) -> [TcpStream; 1] {
        let (fd, peer) = self.connect(lab);
        self.order(format_args!("echo {fd}"));
        [peer]
    }

    pub(crate) fn stat(&self) -> Value {
        stat(self.pid())
    }

    /// The first report that satisfies `condition`.
    #[track_caller]
    pub(crate) fn stat_when(&self, what: &str, condition: impl Fn(&Value) -> bool) -> Value {
        let mut report = Value::Null;
        wait_until(what, || {
            report = self.stat();
            condition(&report)
        });
        report
    }
}
