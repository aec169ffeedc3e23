//! A subject on the near host, and kernel peers on the far one.

use std::env;
use std::io::{ErrorKind, Read, Write};
use std::net::{IpAddr, SocketAddr, TcpListener, TcpStream};
use std::path::PathBuf;
use std::process::Command;

use sidewire_tests::{Lab, Program, TIME_LIMIT, accelerated, lab, processes_named, wait_until};

use crate::subject;

pub(crate) struct Scene {
    pub(crate) subject: Program,
    pub(crate) lab: Lab,
    /// Where the subject listens.
    pub(crate) port: u16,
}

pub(crate) fn subject(driver: &str) -> Command {
    let mut command = accelerated(driver, env::current_exe().unwrap());
    command.arg(subject::MARK);
    command
}

impl Scene {
    pub(crate) fn new(driver: &str) -> Self {
        Self::with(&mut subject(driver))
    }

    pub(crate) fn with(command: &mut Command) -> Self {
        let lab = lab();
        let subject = Program::start(&lab.near, command);
        Self {
            subject,
            lab,
            port: 7000,
        }
    }

    #[track_caller]
    pub(crate) fn ask(&self, order: &str) -> String {
        let before = self.subject.stdout().len();
        self.subject.tell(order);
        let answer = || self.subject.stdout().split_off(before);
        wait_until(&format!("{order:?} is answered"), || {
            answer().ends_with('\n')
        });
        answer().trim_end().into()
    }

    #[track_caller]
    pub(crate) fn order(&self, order: &str) {
        assert_eq!(self.ask(order), "ok", "{order}");
    }

    pub(crate) fn near(&self) -> SocketAddr {
        (self.lab.near.ipv4(), self.port).into()
    }

    /// Has the subject connect to the far host, and gives that end.
    pub(crate) fn outgoing(&self) -> TcpStream {
        self.outgoing_to(self.lab.far.ipv4().into())
    }

    pub(crate) fn outgoing_to(&self, far: IpAddr) -> TcpStream {
        let listener = self.lab.far.run(|| TcpListener::bind((far, 0))).unwrap();
        self.order(&format!("connect {}", listener.local_addr().unwrap()));
        bounded(listener.accept().unwrap().0)
    }

    pub(crate) fn listen(&self) {
        self.order(&format!("listen {}", self.near()));
    }

    /// Connects to the subject's listener, which does not accept yet.
    pub(crate) fn queued(&self) -> TcpStream {
        let near = self.near();
        let stream = self.lab.far.run(|| TcpStream::connect(near));
        bounded(stream.unwrap())
    }

    pub(crate) fn incoming(&self) -> TcpStream {
        let stream = self.queued();
        self.order("accept");
        stream
    }

    /// Sends a byte around each of the subject's connections, all of which must be in `peers`.
    #[track_caller]
    pub(crate) fn echo(&self, peers: &[TcpStream]) {
        for mut peer in peers {
            peer.write_all(b"x").unwrap();
        }
        self.order("echo");
        for mut peer in peers {
            let mut byte = [0];
            peer.read_exact(&mut byte).unwrap();
            assert_eq!(&byte, b"x");
        }
    }

    pub(crate) fn kill(&self) {
        self.subject.process.signal(libc::SIGKILL).unwrap();
        self.subject.process.wait(TIME_LIMIT).unwrap().unwrap();
    }

    /// The `/proc` folders of the guardians on the near host.
    pub(crate) fn guardians(&self) -> Vec<PathBuf> {
        processes_named(&self.lab.near, "sidewire-guard")
    }

    #[track_caller]
    pub(crate) fn guardian(&self) -> PathBuf {
        wait_until("there is one guardian", || self.guardians().len() == 1);
        self.guardians().remove(0)
    }

    #[track_caller]
    pub(crate) fn wait_for_no_guardian(&self) {
        wait_until("the guardian has gone", || self.guardians().is_empty());
    }
}

fn bounded(stream: TcpStream) -> TcpStream {
    stream.set_read_timeout(Some(TIME_LIMIT)).unwrap();
    stream
}

#[track_caller]
pub(crate) fn assert_closed(mut peer: &TcpStream) {
    assert_eq!(peer.read(&mut [0]).map_err(|error| error.kind()), Ok(0));
}

#[track_caller]
pub(crate) fn assert_reset(mut peer: &TcpStream) {
    let outcome = peer.read(&mut [0]).map_err(|error| error.kind());
    assert_eq!(outcome, Err(ErrorKind::ConnectionReset));
}
