//! One end of a connection, which moves between a kernel socket and a stack on softnic.

use std::io::{self, ErrorKind, IoSlice, IoSliceMut, Read, Write};
use std::net::{IpAddr, Shutdown, SocketAddr, TcpListener, TcpStream};
use std::os::fd::{AsRawFd, OwnedFd};
use std::time::{Duration, Instant};

use rustix::net::{self, AddressFamily, SendFlags, SocketType, ipproto};
use sidewire_drivers::{Checksums, DriverKind, Flow, FlowId, Opened, Protocol, QueueId};
use sidewire_lab::Lab;
use sidewire_stack::{
    Arrival, Busy, Config, ConnectionId, Path, ReceiveMode, Route, Stack, TcpError, TcpOptions,
    Token, Wire,
};
use sidewire_sys::address::Family;

use crate::freeze::{Frozen, freeze};
use crate::{Info, clock, restore};

const ETHERNET_HEADER: usize = 14;
pub(super) const TIMEOUT: Duration = Duration::from_secs(60);

pub(super) struct Link {
    driver: Opened,
    addresses: [[u8; 6]; 2],
    /// The chance in a hundred of losing a frame, each way.
    pub(super) loss: u8,
    rng: fastrand::Rng,
}

impl Wire for Link {
    fn path(&mut self, _: &mut Route) -> Path {
        Path {
            mtu: 1500,
            checksum_offload: false,
        }
    }

    fn send(
        &mut self,
        route: &mut Route,
        length: usize,
        write: impl FnOnce(&mut [u8]),
    ) -> Result<(), Busy> {
        if self.rng.u8(..100) >= self.loss {
            let frame = self
                .driver
                .queue
                .reserve(ETHERNET_HEADER + length)
                .map_err(|_| Busy)?;
            let kind: u16 = if route.source.is_ipv4() {
                0x0800
            } else {
                0x86dd
            };
            frame[..12].copy_from_slice(self.addresses.as_flattened());
            frame[12..ETHERNET_HEADER].copy_from_slice(&kind.to_be_bytes());
            write(&mut frame[ETHERNET_HEADER..]);
            self.driver.queue.commit(Checksums::Filled);
        }
        Ok(())
    }
}

pub(super) struct Endpoint {
    pub(super) socket: TcpStream,
    pub(super) stack: Stack,
    pub(super) link: Link,
    /// While the connection is in the stack.
    visit: Option<(ConnectionId, FlowId)>,
    pub(super) family: Family,
    endpoints: (SocketAddr, SocketAddr),
    raw: OwnedFd,
    /// It goes on holding the port.
    _listener: TcpListener,
    _lab: Lab,
}

impl Endpoint {
    /// Moves this thread into a lab, where a listener on `wildcard` accepts a peer.
    pub(super) fn accept(wildcard: &str, over_ipv6: bool) -> (Self, TcpStream) {
        let lab = Lab::new().unwrap();
        lab.near.enter().unwrap();
        let listener = TcpListener::bind((wildcard, 7000)).unwrap();
        let (address, domain): (IpAddr, _) = match over_ipv6 {
            true => (lab.near.ipv6().into(), AddressFamily::INET6),
            false => (lab.near.ipv4().into(), AddressFamily::INET),
        };
        let peer = lab.far.run(|| TcpStream::connect((address, 7000))).unwrap();
        peer.set_read_timeout(Some(TIMEOUT)).unwrap();
        peer.set_write_timeout(Some(TIMEOUT)).unwrap();
        let socket = listener.accept().unwrap().0;
        socket.set_nonblocking(true).unwrap();
        let interfaces = sidewire_host::Host::open().unwrap().interfaces().unwrap();
        let interface = interfaces
            .iter()
            .find(|it| it.name == lab.near.interface().name);
        let opened = sidewire_drivers::open(DriverKind::Softnic, interface.unwrap());
        let endpoint = Self {
            family: Family::of(socket.local_addr().unwrap().ip()),
            socket,
            stack: Stack::new(Config::default(), clock::now()),
            link: Link {
                driver: opened.unwrap(),
                addresses: [lab.far.interface().mac, lab.near.interface().mac],
                loss: 0,
                rng: fastrand::Rng::with_seed(1),
            },
            visit: None,
            endpoints: (peer.peer_addr().unwrap(), peer.local_addr().unwrap()),
            raw: net::socket(domain, SocketType::RAW, Some(ipproto::RAW)).unwrap(),
            _listener: listener,
            _lab: lab,
        };
        (endpoint, peer)
    }

    pub(super) fn id(&self) -> Option<ConnectionId> {
        self.visit.as_ref().map(|visit| visit.0)
    }

    pub(super) fn freeze(&self) -> Result<(Frozen, sidewire_stack::Snapshot), rustix::io::Errno> {
        let fd = self.socket.as_raw_fd();
        freeze(fd, self.endpoints, &Info::get(fd), |_| true)
    }

    pub(super) fn adopt(&mut self) {
        let (local, remote) = self.endpoints;
        let flow = Flow {
            protocol: Protocol::Tcp,
            local_address: local.ip(),
            local_port: local.port(),
            remote: Some(remote),
        };
        let rule = self
            .link
            .driver
            .device
            .steer(&flow, QueueId::FIRST)
            .unwrap();
        let (frozen, snapshot) = self.freeze().unwrap();
        let id = self
            .stack
            .import(clock::now(), &snapshot, &TcpOptions::default(), Token(0));
        frozen.keep();
        self.visit = Some((id.unwrap(), rule));
    }

    pub(super) fn hand_back(&mut self) {
        let (id, rule) = self.visit.take().unwrap();
        let snapshot = self.stack.snapshot(clock::now(), id).unwrap();
        let inject = &mut |packet: &[u8]| self.inject(packet);
        restore(
            self.socket.as_raw_fd(),
            self.family,
            &snapshot,
            &Default::default(),
            false,
            inject,
        )
        .unwrap();
        self.stack.forget(id);
        self.stack.divert_strays(true);
        self.link.driver.device.release(rule);
        self.poll();
    }

    fn inject(&self, packet: &[u8]) {
        let destination = SocketAddr::new(self.endpoints.0.ip(), 0);
        net::sendto(&self.raw, packet, SendFlags::empty(), &destination).unwrap();
    }

    pub(super) fn poll(&mut self) {
        let (now, link) = (clock::now(), &mut self.link);
        let received = link.driver.queue.receive(256, &mut |frame| {
            let arrival = Arrival {
                interface: 0,
                checksums_verified: frame.checksums_verified,
            };
            if link.rng.u8(..100) >= link.loss {
                self.stack
                    .handle_packet(now, &frame.bytes[ETHERNET_HEADER..], arrival);
            }
        });
        received.unwrap();
        self.stack.handle_timeouts(now);
        self.stack.transmit(now, link);
        link.driver.queue.flush().unwrap();
        while self.stack.poll_event().is_some() {}
        while let Some(packet) = self.stack.poll_stray() {
            self.inject(&packet);
        }
    }

    #[track_caller]
    pub(super) fn poll_until(&mut self, mut condition: impl FnMut(&mut Self) -> bool) {
        let start = Instant::now();
        while !condition(self) {
            assert!(start.elapsed() < TIMEOUT, "gave up waiting");
            std::thread::sleep(Duration::from_micros(200));
            self.poll();
        }
    }

    pub(super) fn shut_down(&mut self, how: Shutdown) {
        self.stack
            .shutdown(clock::now(), self.id().unwrap(), how)
            .unwrap();
    }

    /// Returns 0 if there is no room.
    pub(super) fn write(&mut self, bytes: &[u8]) -> usize {
        let outcome = match self.id() {
            None => self.socket.write(bytes),
            Some(id) => {
                let data = [IoSlice::new(bytes)];
                (self
                    .stack
                    .send(clock::now(), id, &data, 0, false, &mut self.link))
                .map_err(convert)
            }
        };
        count(outcome)
    }

    /// Returns 0 if there is nothing.
    pub(super) fn read(&mut self, room: &mut [u8]) -> usize {
        let outcome = match self.id() {
            None => self.socket.read(room),
            Some(id) => {
                let buffers = &mut [IoSliceMut::new(room)];
                (self
                    .stack
                    .receive(clock::now(), id, buffers, 0, ReceiveMode::Consume))
                .map_err(convert)
            }
        };
        count(outcome)
    }

    /// The kernel's socket, made to block.
    pub(super) fn settled(&self) -> &TcpStream {
        self.socket.set_nonblocking(false).unwrap();
        self.socket.set_read_timeout(Some(TIMEOUT)).unwrap();
        &self.socket
    }
}

fn convert(error: TcpError) -> io::Error {
    match error {
        TcpError::WouldBlock => ErrorKind::WouldBlock.into(),
        other => io::Error::other(other),
    }
}

fn count(outcome: io::Result<usize>) -> usize {
    match outcome {
        Err(error) if error.kind() == ErrorKind::WouldBlock => 0,
        other => other.unwrap(),
    }
}
