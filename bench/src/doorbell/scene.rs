//! An echo server on the emulated ConnectX, and a peer whose requests arrive when we say.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream, UdpSocket};
use std::os::fd::OwnedFd;
use std::process::Command;
use std::sync::Arc;
use std::time::Duration;

use sidewire_connectx::{Connectx, Holds, Model};
use sidewire_lab::echo::{Core, MESSAGE_LENGTH, Protocol};
use sidewire_tests::{Counters, Lab, Program, TIME_LIMIT, counters, run, wait_until};

use crate::Result;

/// Enough for a socket to move to its thread's stack, and for TCP to settle.
const WARM_UP: usize = 600;

pub(super) struct Scene {
    peer: std::fs::File,
    server: Program,
    card: Arc<Connectx>,
    lab: Lab,
    requests: u64,
    before: Counters,
}

impl Scene {
    /// `server` makes the command for the near host's address.
    pub(super) fn start(
        protocol: Protocol,
        core: Core,
        server: impl FnOnce(&Lab) -> Command,
    ) -> Result<Self> {
        let (lab, card) = sidewire_connectx::lab(Model::default());
        let mac = lab
            .far
            .interface()
            .mac
            .map(|it| format!("{it:02x}"))
            .join(":");
        run(
            &lab.near,
            &format!("ip neighbour add {} lladdr {mac} dev eth0", lab.far.ipv4()),
        );
        let mut command = server(&lab);
        core.pin(&mut command);
        let server = Program::start(&lab.near, &mut command);
        let announced = || {
            server
                .stdout()
                .lines()
                .find_map(|it| it.parse::<SocketAddr>().ok())
        };
        wait_until("the server is ready", || {
            announced().is_some() || !matches!(server.process.wait(Duration::ZERO), Ok(None))
        });
        let ended = || {
            format!(
                "the server has ended: {}{}",
                server.stdout(),
                server.stderr()
            )
        };
        let address = announced().ok_or_else(ended)?;
        let peer = lab.far.run(|| connect(protocol, address))?;
        let mut scene = Self {
            peer: peer.into(),
            before: Counters::default(),
            server,
            card,
            lab,
            requests: 0,
        };
        for _ in 0..2 {
            scene.before = counters(&scene.lab.near);
            for _ in 0..WARM_UP / 2 {
                scene.request()?;
                scene.read_answer()?;
            }
        }
        scene.check_bypass()?;
        scene.card.hold(Holds {
            arrivals: true,
            ..Holds::default()
        });
        Ok(scene)
    }

    pub(super) fn server(&self) -> &Program {
        &self.server
    }

    pub(super) fn card(&self) -> &Connectx {
        &self.card
    }

    fn message(&self) -> [u8; MESSAGE_LENGTH] {
        let number = self.requests.to_be_bytes();
        std::array::from_fn(|index| number[index % 8] ^ 0x5a)
    }

    fn request(&mut self) -> Result<()> {
        self.requests += 1;
        Ok(self.peer.write_all(&self.message())?)
    }

    /// Sends a request, and drops the peer's bare ACKs and repetitions until it waits in the adapter.
    pub(super) fn hold_request(&mut self) -> Result<()> {
        self.request()?;
        let message = self.message();
        let start = std::time::Instant::now();
        while !self.card.drop_until(|frame| frame.ends_with(&message)) {
            if start.elapsed() > TIME_LIMIT {
                return Err("a request did not reach the adapter".into());
            }
            std::thread::sleep(Duration::from_micros(20));
        }
        Ok(())
    }

    pub(super) fn read_answer(&mut self) -> Result<()> {
        let mut answer = [0; MESSAGE_LENGTH];
        self.peer.read_exact(&mut answer)?;
        match answer == self.message() {
            true => Ok(()),
            false => Err("the server gave a wrong answer".into()),
        }
    }

    /// Fails if the kernel has carried any of the echoes since the middle of the warm-up.
    pub(super) fn check_bypass(&self) -> Result<()> {
        match counters(&self.lab.near) - self.before {
            seen if seen.kernel_packets() == 0 => Ok(()),
            seen => Err(format!(
                "the kernel carried the echoes: {seen:?}\n{}",
                self.server.stderr()
            )
            .into()),
        }
    }
}

fn connect(protocol: Protocol, server: SocketAddr) -> std::io::Result<OwnedFd> {
    match protocol {
        Protocol::Tcp => {
            let stream = TcpStream::connect_timeout(&server, TIME_LIMIT)?;
            stream.set_nodelay(true)?;
            stream.set_read_timeout(Some(TIME_LIMIT))?;
            Ok(stream.into())
        }
        Protocol::Udp => {
            let socket = UdpSocket::bind("0.0.0.0:0")?;
            socket.connect(server)?;
            socket.set_read_timeout(Some(TIME_LIMIT))?;
            Ok(socket.into())
        }
    }
}
