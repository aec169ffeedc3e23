//! A driver on the near host of a lab, and ways to exchange frames with the far one.

use std::net::{IpAddr, SocketAddr, UdpSocket};
use std::process::Command;
use std::sync::Arc;
use std::time::{Duration, Instant};

use etherparse::{NetSlice, PacketBuilder, PacketBuilderStep, SlicedPacket, TransportSlice};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::thread::{CapabilitySet, capabilities, set_capabilities};
use sidewire_connectx::{Connectx, Model};
use sidewire_drivers::{
    Checksums, DriverKind, Flow, FlowId, Frame, Opened, Protocol, QueueId, TransmitError, Tuning,
};
use sidewire_lab::{Host, Lab};

use crate::wiring::{self, RunningGateway};

pub(crate) const TIMEOUT: Duration = Duration::from_secs(30);
pub(crate) const PORT: u16 = 7000;

pub(crate) struct Rig {
    pub(crate) driver: Opened,
    pub(crate) kind: DriverKind,
    has_bpf: bool,
    tuning: Tuning,
    _gateway: Option<RunningGateway>,
    card: Option<Arc<Connectx>>,
    pub(crate) lab: Lab,
}

/// The two hosts' addresses in one family.
#[derive(Clone, Copy)]
pub(crate) struct Addresses {
    pub(crate) near: IpAddr,
    pub(crate) far: IpAddr,
}

impl Addresses {
    pub(crate) fn flow(self, protocol: Protocol, local_port: u16) -> Flow {
        Flow {
            protocol,
            local_address: self.near,
            local_port,
            remote: None,
        }
    }
}

#[derive(Debug)]
pub(crate) struct Received {
    pub(crate) bytes: Vec<u8>,
    pub(crate) checksums_verified: bool,
}

impl Rig {
    /// The calling thread moves into the near host.
    pub(crate) fn new(kind: DriverKind) -> Self {
        Self::with(kind, true)
    }

    /// softnic as it is in a container, where it uses nftables.
    pub(crate) fn without_bpf() -> Self {
        Self::with(DriverKind::Softnic, false)
    }

    /// verbs, on the real libmlx5 and an emulated ConnectX.
    pub(crate) fn emulated(model: Model, tuning: Tuning) -> Self {
        let (lab, card) = sidewire_connectx::lab(model);
        let rig = Self::on(lab, DriverKind::Verbs, true, tuning);
        let card = Some(card);
        Self { card, ..rig }
    }

    pub(crate) fn card(&self) -> &Connectx {
        self.card.as_ref().unwrap()
    }

    pub(crate) fn is_emulated(&self) -> bool {
        self.card.is_some()
    }

    fn with(kind: DriverKind, has_bpf: bool) -> Self {
        let (lab, _gateway) = wiring::connect(kind);
        let rig = Self::on(lab, kind, has_bpf, Tuning::default());
        Self { _gateway, ..rig }
    }

    fn on(lab: Lab, kind: DriverKind, has_bpf: bool, tuning: Tuning) -> Self {
        lab.near.enter().unwrap();
        let rig = Self {
            driver: open(kind, has_bpf, tuning, &lab),
            kind,
            has_bpf,
            tuning,
            _gateway: None,
            card: None,
            lab,
        };
        // The far host resolves its neighbour now, so that no case waits behind that.
        for addresses in rig.families() {
            rig.assert_kernel_gets(addresses, PORT - 1);
        }
        rig
    }

    /// Starts again with a new driver: a veth's offloads are fixed while XDP is attached.
    pub(crate) fn without_offloads(self) -> Self {
        drop(self.driver);
        // TAP devices never have any.
        if self.kind != DriverKind::Ud && self.card.is_none() {
            self.lab.set_offloads(false).unwrap();
        }
        Self {
            driver: open(self.kind, self.has_bpf, self.tuning, &self.lab),
            ..self
        }
    }

    pub(crate) fn ipv4(&self) -> Addresses {
        Addresses {
            near: self.lab.near.ipv4().into(),
            far: self.lab.far.ipv4().into(),
        }
    }

    pub(crate) fn families(&self) -> [Addresses; 2] {
        [
            self.ipv4(),
            Addresses {
                near: self.lab.near.ipv6().into(),
                far: self.lab.far.ipv6().into(),
            },
        ]
    }

    pub(crate) fn steer_udp(&mut self, addresses: Addresses, port: u16) -> FlowId {
        self.driver
            .device
            .steer(&addresses.flow(Protocol::Udp, port), QueueId::FIRST)
            .unwrap()
    }

    /// A socket on the far host, connected to `port` on the near one.
    pub(crate) fn peer(&self, addresses: Addresses, port: u16) -> UdpSocket {
        let socket = bind(&self.lab.far, addresses.far, 0);
        socket.connect((addresses.near, port)).unwrap();
        socket
    }

    pub(crate) fn assert_kernel_gets(&self, addresses: Addresses, port: u16) {
        let listener = bind(&self.lab.near, addresses.near, port);
        self.peer(addresses, port).send(b"for the kernel").unwrap();
        assert_eq!(read(&listener), b"for the kernel");
    }

    pub(crate) fn receive(&mut self, limit: usize) -> Vec<Received> {
        let mut frames = Vec::new();
        let count = self.driver.queue.receive(limit, &mut |frame| {
            frames.push(frame.into());
        });
        assert_eq!(count, Ok(frames.len()));
        assert!(frames.len() <= limit);
        frames
    }

    /// Waits as the runtime does: arm, look once more, sleep.
    pub(crate) fn next_frame(&mut self) -> Received {
        loop {
            if let Some(frame) = self.receive(1).pop() {
                return frame;
            }
            self.driver.queue.arm().unwrap();
            if let Some(frame) = self.receive(1).pop() {
                return frame;
            }
            assert!(self.is_woken(TIMEOUT), "no frame came");
        }
    }

    pub(crate) fn next_payload(&mut self) -> Vec<u8> {
        self.next_frame().payload()
    }

    pub(crate) fn is_woken(&self, within: Duration) -> bool {
        let descriptor = self.driver.queue.descriptor();
        let timeout = Timespec::try_from(within).unwrap();
        poll(
            &mut [PollFd::new(&descriptor, PollFlags::IN)],
            Some(&timeout),
        )
        .unwrap()
            == 1
    }

    /// The Ethernet and IP headers of a frame to the far host.
    pub(crate) fn outgoing(
        &self,
        addresses: Addresses,
    ) -> PacketBuilderStep<etherparse::IpHeaders> {
        let macs = [self.lab.near.interface().mac, self.lab.far.interface().mac];
        headers(macs, addresses.near, addresses.far)
    }

    /// A datagram for `socket` on the far host.
    pub(crate) fn datagram(
        &self,
        addresses: Addresses,
        socket: &UdpSocket,
        payload: &[u8],
    ) -> Vec<u8> {
        let mut frame = Vec::new();
        let port = socket.local_addr().unwrap().port();
        self.outgoing(addresses)
            .udp(PORT, port)
            .write(&mut frame, payload)
            .unwrap();
        frame
    }

    /// Queues a frame without flushing it, waiting for room if need be.
    pub(crate) fn queue(&mut self, frame: &[u8], checksums: Checksums) {
        eventually("room to send", || {
            match self.driver.queue.reserve(frame.len()) {
                Ok(room) => {
                    room.copy_from_slice(frame);
                    true
                }
                Err(TransmitError::Full) => self.driver.queue.flush().map(|()| false).unwrap(),
                Err(error) => panic!("{error}"),
            }
        });
        self.driver.queue.commit(checksums);
    }

    pub(crate) fn send(&mut self, frame: &[u8], checksums: Checksums) {
        self.queue(frame, checksums);
        self.driver.queue.flush().unwrap();
    }

    /// Runs `ip link VERB INTERFACE ARGUMENTS` on the near host.
    pub(crate) fn link(&self, verb: &str, arguments: &[&str]) {
        let name = &self.lab.near.interface().name;
        let status = Command::new("ip")
            .args(["link", verb, name])
            .args(arguments)
            .status();
        assert!(status.unwrap().success());
    }
}

/// The near host's, for a thread that is in that host.
pub(crate) fn interface(lab: &Lab) -> sidewire_host::Interface {
    let interfaces = sidewire_host::Host::open().unwrap().interfaces().unwrap();
    let is_ours = |it: &sidewire_host::Interface| it.name == lab.near.interface().name;
    interfaces.into_iter().find(is_ours).unwrap()
}

fn open(kind: DriverKind, has_bpf: bool, tuning: Tuning, lab: &Lab) -> Opened {
    let interface = &interface(lab);
    assert_eq!(sidewire_drivers::probe(kind, interface), Ok(kind));
    if has_bpf {
        // An RDMA device refuses a thread that has set its capabilities since opening it.
        return sidewire_drivers::open_tuned(kind, interface, tuning).unwrap();
    }
    let held = capabilities(None).unwrap();
    let mut fewer = held;
    fewer.effective -= CapabilitySet::BPF | CapabilitySet::SYS_ADMIN;
    set_capabilities(None, fewer).unwrap();
    let opened = sidewire_drivers::open(kind, interface);
    set_capabilities(None, held).unwrap();
    opened.unwrap()
}

impl From<Frame<'_>> for Received {
    fn from(frame: Frame<'_>) -> Self {
        Self {
            bytes: frame.bytes.to_vec(),
            checksums_verified: frame.checksums_verified,
        }
    }
}

impl Received {
    /// The TCP or UDP payload, after checking whatever the device did not vouch for.
    pub(crate) fn payload(&self) -> Vec<u8> {
        assert!(
            self.checksums_verified || self.has_right_checksums(),
            "{self:?}"
        );
        match SlicedPacket::from_ethernet(&self.bytes)
            .unwrap()
            .transport
            .unwrap()
        {
            TransportSlice::Udp(udp) => udp.payload().to_vec(),
            TransportSlice::Tcp(tcp) => tcp.payload().to_vec(),
            other => panic!("{other:?}"),
        }
    }

    pub(crate) fn has_right_checksums(&self) -> bool {
        let packet = SlicedPacket::from_ethernet(&self.bytes).unwrap();
        let sums = |udp: &etherparse::UdpSlice<'_>| (udp.to_header(), udp.checksum());
        match (packet.net.unwrap(), packet.transport.unwrap()) {
            (NetSlice::Ipv4(ip), _)
                if ip.header().to_header().calc_header_checksum()
                    != ip.header().header_checksum() =>
            {
                false
            }
            (NetSlice::Ipv4(ip), TransportSlice::Udp(udp)) => {
                let (header, found) = sums(&udp);
                header.calc_checksum_ipv4(&ip.header().to_header(), udp.payload()) == Ok(found)
            }
            (NetSlice::Ipv6(ip), TransportSlice::Udp(udp)) => {
                let (header, found) = sums(&udp);
                header.calc_checksum_ipv6(&ip.header().to_header(), udp.payload()) == Ok(found)
            }
            (NetSlice::Ipv4(ip), TransportSlice::Tcp(tcp)) => {
                tcp.calc_checksum_ipv4(ip.header().source(), ip.header().destination())
                    == Ok(tcp.checksum())
            }
            (NetSlice::Ipv6(ip), TransportSlice::Tcp(tcp)) => {
                tcp.calc_checksum_ipv6(ip.header().source(), ip.header().destination())
                    == Ok(tcp.checksum())
            }
            other => panic!("{other:?}"),
        }
    }

    pub(crate) fn tcp(&self) -> etherparse::TcpHeader {
        match SlicedPacket::from_ethernet(&self.bytes).unwrap().transport {
            Some(TransportSlice::Tcp(tcp)) => tcp.to_header(),
            other => panic!("{other:?}"),
        }
    }
}

pub(crate) fn headers(
    [from, to]: [[u8; 6]; 2],
    source: IpAddr,
    destination: IpAddr,
) -> PacketBuilderStep<etherparse::IpHeaders> {
    let ethernet = PacketBuilder::ethernet2(from, to);
    match (source, destination) {
        (IpAddr::V4(source), IpAddr::V4(destination)) => {
            ethernet.ipv4(source.octets(), destination.octets(), 64)
        }
        (IpAddr::V6(source), IpAddr::V6(destination)) => {
            ethernet.ipv6(source.octets(), destination.octets(), 64)
        }
        _ => panic!("two families"),
    }
}

pub(crate) fn bind(host: &Host, address: IpAddr, port: u16) -> UdpSocket {
    let socket = host
        .run(|| UdpSocket::bind(SocketAddr::new(address, port)))
        .unwrap();
    socket.set_read_timeout(Some(TIMEOUT)).unwrap();
    socket
}

pub(crate) fn read(socket: &UdpSocket) -> Vec<u8> {
    let mut buffer = vec![0; 1 << 16];
    let length = socket.recv(&mut buffer).expect("a datagram");
    buffer.truncate(length);
    buffer
}

/// Bytes that differ with their place and with `seed`.
pub(crate) fn pattern(seed: usize, length: usize) -> Vec<u8> {
    (0..length)
        .map(|index| ((index + seed * 7) % 251) as u8)
        .collect()
}

pub(crate) fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let start = Instant::now();
    while !holds() {
        assert!(start.elapsed() < TIMEOUT, "gave up waiting for {what}");
        std::thread::sleep(Duration::from_millis(1));
    }
}
