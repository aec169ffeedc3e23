//! The kernel's connection tracking, for flows whose packets go round it.

use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::time::Duration;

use libc::{NFNLGRP_CONNTRACK_DESTROY, NFNLGRP_CONNTRACK_UPDATE};
use netlink_packet_core::{NLM_F_CREATE, NLM_F_EXCL};
use rustix::io::Errno;
use rustix::net::netlink::NETFILTER;
use sidewire_sys::filter;

use crate::firewall::status::{ASSURED, CONFIRMED, EXPECTED, SEEN_REPLY, TRANSLATED};
use crate::firewall::{Flow, Tracking, Transport};
use crate::netlink::{Attributes, Message, Request, Socket, family};

/// The size of `struct nfgenmsg`.
const HEADER: usize = 4;
const NEW: u16 = (libc::NFNL_SUBSYS_CTNETLINK as u16) << 8;
const GET: u16 = NEW | 1;
const DELETE: u16 = NEW | 2;

// The attributes of `linux/netfilter/nfnetlink_conntrack.h`.
const CTA_TUPLE_ORIG: u16 = 1;
const CTA_TUPLE_REPLY: u16 = 2;
const CTA_STATUS: u16 = 3;
const CTA_PROTOINFO: u16 = 4;
const CTA_HELP: u16 = 5;
const CTA_TIMEOUT: u16 = 7;
const CTA_MARK: u16 = 8;
const CTA_LABELS: u16 = 22;
const CTA_TUPLE_IP: u16 = 1;
const CTA_TUPLE_PROTO: u16 = 2;
/// The source and the destination.
const CTA_IP_V4: [u16; 2] = [1, 2];
const CTA_IP_V6: [u16; 2] = [3, 4];
const CTA_PROTO_NUM: u16 = 1;
const CTA_PROTO_PORTS: [u16; 2] = [2, 3];
const CTA_PROTOINFO_TCP: u16 = 1;
const CTA_PROTOINFO_TCP_STATE: u16 = 1;
/// One for each direction.
const CTA_PROTOINFO_TCP_FLAGS: [u16; 2] = [4, 5];

const TCP_ESTABLISHED: u8 = 3;
const TCP_TIME_WAIT: u8 = 7;
/// Only with this does a SYN replace an entry in TIME-WAIT, and so count as `new`.
const CLOSE_INIT: u8 = 0x04;
/// Segments outside the window that conntrack last saw are not `invalid`.
const BE_LIBERAL: u8 = 0x08;
/// With either flag, conntrack checks later segments against sequence numbers that it will not
/// see advance.
const UNACKNOWLEDGED_OR_MAXACK: u8 = 0x30;

/// The table of the network namespace in which it was opened. Needs `CAP_NET_ADMIN`.
#[derive(Debug)]
pub struct Conntrack {
    queries: Socket,
    changes: Socket,
}

/// What conntrack has on one flow.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Entry {
    pub tracking: Tracking,
    /// The kernel changes its addresses, ports or sequence numbers.
    pub translated: bool,
    /// A helper reads its payload.
    pub helped: bool,
    status: u32,
    labels: Option<[u8; 16]>,
}

impl Entry {
    /// As it is for any connection that a peer has opened.
    pub const ESTABLISHED: Self = Self {
        tracking: Tracking {
            replied: true,
            ours: false,
            expected: false,
            mark: 0,
        },
        translated: false,
        helped: false,
        status: SEEN_REPLY | ASSURED,
        labels: None,
    };

    /// A full table evicts only the entries that are not.
    pub fn is_assured(&self) -> bool {
        self.status & ASSURED != 0
    }

    /// Takes effect at [`Conntrack::renew`], and only for a flow that has been answered.
    pub fn assure(&mut self) {
        self.status |= ASSURED * u32::from(self.tracking.replied);
    }
}

impl Conntrack {
    pub fn open() -> Result<Self, Errno> {
        let conntrack = Self {
            queries: Socket::open(Some(NETFILTER))?,
            changes: Socket::open(Some(NETFILTER))?,
        };
        conntrack.queries.subscribe(&[])?;
        hear_only_others_requests(&conntrack.changes, conntrack.queries.port()?)?;
        conntrack.follow_updates(false).map(|()| conntrack)
    }

    /// Whether [`Conntrack::changed`] reports updates as well as deletions. While anyone listens
    /// for them, the kernel writes a message at each change of each flow's state.
    pub fn follow_updates(&self, follows: bool) -> Result<(), Errno> {
        let groups = [NFNLGRP_CONNTRACK_DESTROY, NFNLGRP_CONNTRACK_UPDATE].map(|it| it as u32);
        self.changes.subscribe(&groups[..1 + usize::from(follows)])
    }

    /// Finds a translated flow too: one of its two directions is as the socket sees it.
    pub fn entry(&self, flow: &Flow) -> Result<Option<Entry>, Errno> {
        let request = with_flow(Request::question(GET, &header(flow)), flow);
        match (self.queries).request_one(&request, |reply| parse(reply, flow)) {
            Err(Errno::NOENT) => Ok(None),
            entry => entry.map(Some),
        }
    }

    /// Keeps the entry for `time` from now, whatever sequence numbers conntrack meets next.
    /// `ENOENT` if it has gone.
    pub fn renew(&self, flow: &Flow, entry: &Entry, time: Duration) -> Result<(), Errno> {
        let request = with_flow(Request::new(NEW, &header(flow)), flow);
        self.queries
            .execute(&with_status(request, flow, entry.status, time))
    }

    /// Makes an entry like one that has gone. It takes its sequence numbers from the next segments.
    pub fn create(&self, flow: &Flow, entry: &Entry, time: Duration) -> Result<(), Errno> {
        let ends = match entry.tracking.ours {
            true => [flow.local, flow.remote],
            false => [flow.remote, flow.local],
        };
        let mut request = Request::new(NEW, &header(flow)).flags(NLM_F_CREATE | NLM_F_EXCL);
        request = with_tuple(request, CTA_TUPLE_ORIG, flow.transport, ends);
        request = with_tuple(request, CTA_TUPLE_REPLY, flow.transport, [ends[1], ends[0]]);
        if entry.tracking.mark != 0 {
            request = request.attribute(CTA_MARK, &entry.tracking.mark.to_be_bytes());
        }
        if let Some(labels) = entry.labels {
            request = request.attribute(CTA_LABELS, &labels);
        }
        let status = entry.status & (SEEN_REPLY | ASSURED) | CONFIRMED;
        self.queries
            .execute(&with_status(request, flow, status, time))
    }

    pub fn delete(&self, flow: &Flow) -> Result<(), Errno> {
        self.queries
            .execute(&with_flow(Request::new(DELETE, &header(flow)), flow))
    }

    /// Leaves a connection's entry as its FINs would have: for `time` it admits their repeats,
    /// and no new connection.
    pub fn close(&self, flow: &Flow, time: Duration) -> Result<(), Errno> {
        let request = with_timeout(with_flow(Request::new(NEW, &header(flow)), flow), time);
        self.queries
            .execute(&with_tcp_state(request, TCP_TIME_WAIT, [CLOSE_INIT; 2]))
    }

    /// Readable when [`Conntrack::changed`] has something to report.
    pub fn changes_descriptor(&self) -> BorrowedFd<'_> {
        self.changes.as_fd()
    }

    /// The flows whose entries someone else has deleted or updated since the last call, each with
    /// its first sender as the local end. `None` if the kernel has lost count. Never blocks.
    pub fn changed(&self) -> Option<Vec<Flow>> {
        let mut flows = Vec::new();
        let has_lost = self.changes.read_notices(|message| {
            flows.extend(
                message
                    .split::<HEADER>()
                    .and_then(|it| first_direction(it.1)),
            );
        });
        (!has_lost).then_some(flows)
    }
}

/// An event names the socket that asked for it. Entries that merely expire or see a packet, of
/// which a busy host has thousands a second, name none.
fn hear_only_others_requests(socket: &Socket, own_port: u32) -> Result<(), Errno> {
    let sender = std::mem::offset_of!(libc::nlmsghdr, nlmsg_pid) as libc::c_int;
    let sender = filter::load(libc::BPF_W, sender);
    // The filter reads words in the network's order.
    let unheard =
        [0, own_port.to_be()].map(|it| filter::only_if(sender, it, vec![filter::DISCARD]));
    let mut program = unheard.concat();
    program.push(filter::KEEP);
    filter::attach(socket.as_fd().as_raw_fd(), &program)
}

fn header(flow: &Flow) -> [u8; HEADER] {
    [family(flow.local.ip()), 0, 0, 0]
}

/// The kernel looks a tuple up in both directions.
fn with_flow(request: Request, flow: &Flow) -> Request {
    let ends = [flow.local, flow.remote];
    with_tuple(request, CTA_TUPLE_ORIG, flow.transport, ends)
}

fn with_tuple(request: Request, kind: u16, transport: Transport, ends: [SocketAddr; 2]) -> Request {
    let addresses = if ends[0].is_ipv4() {
        CTA_IP_V4
    } else {
        CTA_IP_V6
    };
    request.nested(kind, |tuple| {
        let tuple = tuple.nested(CTA_TUPLE_IP, |ip| {
            (ip.address(addresses[0], ends[0].ip())).address(addresses[1], ends[1].ip())
        });
        tuple.nested(CTA_TUPLE_PROTO, |protocol| {
            protocol
                .attribute(CTA_PROTO_NUM, &[transport.number()])
                .attribute(CTA_PROTO_PORTS[0], &ends[0].port().to_be_bytes())
                .attribute(CTA_PROTO_PORTS[1], &ends[1].port().to_be_bytes())
        })
    })
}

fn with_timeout(request: Request, time: Duration) -> Request {
    request.attribute(CTA_TIMEOUT, &(time.as_secs() as u32).to_be_bytes())
}

fn with_status(request: Request, flow: &Flow, status: u32, time: Duration) -> Request {
    let request = with_timeout(request, time).attribute(CTA_STATUS, &status.to_be_bytes());
    let flags = [BE_LIBERAL, BE_LIBERAL | UNACKNOWLEDGED_OR_MAXACK];
    match flow.transport {
        Transport::Tcp => with_tcp_state(request, TCP_ESTABLISHED, flags),
        Transport::Udp => request,
    }
}

/// `flags` is a `struct nf_ct_tcp_flags`: the values, and the mask of those to set.
fn with_tcp_state(request: Request, state: u8, flags: [u8; 2]) -> Request {
    request.nested(CTA_PROTOINFO, |info| {
        info.nested(CTA_PROTOINFO_TCP, |tcp| {
            tcp.attribute(CTA_PROTOINFO_TCP_STATE, &[state])
                .attribute(CTA_PROTOINFO_TCP_FLAGS[0], &flags)
                .attribute(CTA_PROTOINFO_TCP_FLAGS[1], &flags)
        })
    })
}

fn parse(message: Message<'_>, flow: &Flow) -> Option<Entry> {
    let (_, attributes) = message.split::<HEADER>()?;
    let number = |kind| attributes.array(kind).map(u32::from_be_bytes);
    let (status, first) = (number(CTA_STATUS)?, first_direction(attributes)?.local);
    Some(Entry {
        tracking: Tracking {
            replied: status & SEEN_REPLY != 0,
            ours: (first.ip(), first.port()) == (flow.local.ip(), flow.local.port()),
            expected: status & EXPECTED != 0,
            mark: number(CTA_MARK).unwrap_or(0),
        },
        translated: status & TRANSLATED != 0,
        helped: attributes.bytes(CTA_HELP).is_some(),
        status,
        labels: attributes.array(CTA_LABELS),
    })
}

fn first_direction(attributes: Attributes<'_>) -> Option<Flow> {
    let tuple = attributes.nested(CTA_TUPLE_ORIG)?;
    let (ip, protocol) = (tuple.nested(CTA_TUPLE_IP)?, tuple.nested(CTA_TUPLE_PROTO)?);
    let end = |side: usize| {
        let address: IpAddr = ip
            .address(CTA_IP_V4[side])
            .or(ip.address(CTA_IP_V6[side]))?;
        let port = u16::from_be_bytes(protocol.array(CTA_PROTO_PORTS[side])?);
        Some(SocketAddr::new(address, port))
    };
    let [number] = protocol.array(CTA_PROTO_NUM)?;
    let mut transports = [Transport::Tcp, Transport::Udp].into_iter();
    Some(Flow {
        transport: transports.find(|&it| it.number() == number)?,
        local: end(0)?,
        remote: end(1)?,
    })
}
