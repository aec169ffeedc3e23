//! A lab with a driver chosen, and a subject connected to a kernel peer.

use std::ffi::OsStr;
use std::fmt;
use std::io::ErrorKind;
use std::net::{SocketAddr, TcpListener, TcpStream, UdpSocket};
use std::process::Command;

use sidewire_connectx::Model;
use sidewire_tests::{
    Host, Lab, Program, TIME_LIMIT, accelerated, is_emulated, lab_for, lingering, wait_until,
};

use crate::subject;

pub(crate) const PORT: u16 = 7000;

#[derive(Clone)]
pub(crate) struct Setup {
    driver: String,
    /// The emulated ConnectX has none to switch. Without, it is an older one on the portable path.
    pub(crate) offloads: bool,
    lingers: bool,
}

/// Which end of a connection the subject is.
#[derive(Clone, Copy)]
pub(crate) enum Side {
    Client,
    Server,
}

impl Setup {
    pub(crate) fn each(driver: &str) -> [Self; 2] {
        [true, false].map(|offloads| Self {
            driver: driver.to_owned(),
            offloads,
            lingers: false,
        })
    }

    pub(crate) fn is_emulated(&self) -> bool {
        is_emulated(&self.driver)
    }

    pub(crate) fn lab(&self) -> Lab {
        let model = Model {
            needs_inline_headers: !self.offloads,
            ..Model::default()
        };
        let lab = lab_for(&self.driver, model);
        if !self.is_emulated() {
            lab.set_offloads(self.offloads).unwrap();
        }
        lab
    }

    pub(crate) fn accelerated(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = accelerated(&self.driver, program);
        if self.is_emulated() && !self.offloads {
            command.env("SIDEWIRE_VERBS_PATH", "portable");
        }
        if self.lingers {
            lingering(command)
        } else {
            command
        }
    }

    /// For a test that reads the counters after the program has ended.
    pub(crate) fn lingering(&self) -> Self {
        Self {
            lingers: true,
            ..self.clone()
        }
    }

    /// Starts the subject under sidewire. Only the near host has the emulated ConnectX.
    pub(crate) fn start(&self, host: &Host, task: &str) -> Program {
        let mut setup = self.clone();
        if self.is_emulated() && !host.has_card() {
            setup.driver = "softnic".into();
        }
        Program::start(host, &mut setup.subject(task))
    }

    /// Starts an echo server on the near host that outlives its errors.
    pub(crate) fn survivor(&self, lab: &Lab) -> Program {
        ready(self.start(&lab.near, &format!("survive {}", address(&lab.near))))
    }

    pub(crate) fn subject(&self, task: &str) -> Command {
        subject::instruct(self.accelerated(subject::path()), task)
    }

    /// Has an accelerated subject on the near host run `script` over `count`
    /// connections, and returns their other ends, which are the far kernel's.
    pub(crate) fn connect(
        &self,
        lab: &Lab,
        side: Side,
        count: usize,
        script: &str,
    ) -> (Program, Vec<TcpStream>) {
        match side {
            Side::Client => {
                let listener = lab
                    .far
                    .run(|| TcpListener::bind(address(&lab.far)))
                    .unwrap();
                let task = format!("connect {} {count} {script}", address(&lab.far));
                let subject = self.start(&lab.near, &task);
                (subject, (0..count).map(|_| accept(&listener)).collect())
            }
            Side::Server => {
                let task = format!("listen {} {count} {script}", address(&lab.near));
                let subject = ready(self.start(&lab.near, &task));
                (
                    subject,
                    (0..count)
                        .map(|_| dial(&lab.far, address(&lab.near)))
                        .collect(),
                )
            }
        }
    }

    pub(crate) fn connect_one(&self, lab: &Lab, side: Side, script: &str) -> (Program, TcpStream) {
        let (subject, mut peers) = self.connect(lab, side, 1, script);
        (subject, peers.remove(0))
    }
}

impl fmt::Display for Setup {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let variant = match (self.is_emulated(), self.offloads) {
            (true, true) => "direct",
            (true, false) => "portable",
            (false, true) => "offloads_on",
            (false, false) => "offloads_off",
        };
        write!(formatter, "{}::{variant}", self.driver)
    }
}

pub(crate) fn address(host: &Host) -> SocketAddr {
    (host.ipv4(), PORT).into()
}

/// Waits until a subject has its port.
#[track_caller]
pub(crate) fn ready(subject: Program) -> Program {
    subject.wait_for_output("ready\n");
    subject
}

/// A kernel socket in `host`, connected to `server`.
pub(crate) fn dial(host: &Host, server: SocketAddr) -> TcpStream {
    bounded(
        host.run(|| TcpStream::connect_timeout(&server, TIME_LIMIT))
            .unwrap(),
    )
}

pub(crate) fn accept(listener: &TcpListener) -> TcpStream {
    listener.set_nonblocking(true).unwrap();
    let mut stream = None;
    wait_until("the subject connects", || match listener.accept() {
        Err(error) if error.kind() == ErrorKind::WouldBlock => false,
        accepted => stream.replace(accepted.unwrap().0).is_none(),
    });
    bounded(stream.unwrap())
}

fn bounded(stream: TcpStream) -> TcpStream {
    stream.set_read_timeout(Some(TIME_LIMIT)).unwrap();
    stream.set_write_timeout(Some(TIME_LIMIT)).unwrap();
    stream
}

/// A kernel UDP socket in `host`, which talks to `server` alone.
pub(crate) fn dial_datagrams(host: &Host, server: SocketAddr) -> UdpSocket {
    let socket = host.run(|| UdpSocket::bind("0.0.0.0:0")).unwrap();
    socket.set_read_timeout(Some(TIME_LIMIT)).unwrap();
    socket.connect(server).unwrap();
    socket
}
