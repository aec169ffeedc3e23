//! What a program can ask of a socket that its kernel half cannot answer.

use libc::{SOL_IP, SOL_IPV6, SOL_SOCKET, SOL_TCP, c_int};
use rustix::io::Errno;
use sidewire_engine::Engine;
use sidewire_stack::{TcpInfo, TcpState};
use sidewire_sys::address::Name;
use sidewire_sys::kernel;

use super::options::{CONGESTION_CONTROL, foreign};
use super::timestamps::is_timestamping;
use super::{Refusal, Socket, State};
use crate::outcome::{Outcome, Stop};

/// On any but a raw socket, Linux answers this with the local port.
const IP_PROTOCOL: c_int = 52;
const TCP_CA_NAME_MAX: usize = 16;
/// More than any kernel's `struct tcp_info`.
const LONGEST_VALUE: usize = 512;

pub const SIOCATMARK: libc::Ioctl = 0x8905;
const SIOCOUTQNSD: libc::Ioctl = 0x894b;

/// Writes into a `struct tcp_info`, at the offsets of `<linux/tcp.h>`.
fn encode(info: &TcpInfo, value: &mut [u8]) {
    let scaled = info.window_scale.is_some();
    let (theirs, ours) = info.window_scale.unwrap_or_default();
    value[..7].copy_from_slice(&[
        info.state as u8,
        info.congestion_state as u8,
        info.retransmits,
        info.probes,
        info.backoff,
        u8::from(info.timestamps) | u8::from(info.sack) << 1 | u8::from(scaled) << 2,
        theirs | ours << 4,
    ]);
    let words = [
        (8, info.retransmission_timeout.as_micros() as u32),
        (12, info.ack_timeout.as_micros() as u32),
        (16, info.send_mss),
        (20, info.receive_mss),
        (24, info.unacknowledged_segments),
        (28, info.sacked_segments),
        (32, info.lost_segments),
        (36, info.retransmitted_segments),
        (44, info.since_data_sent.as_millis() as u32),
        (52, info.since_data_received.as_millis() as u32),
        (56, info.since_ack_received.as_millis() as u32),
        (60, info.path_mtu),
        (64, info.receive_window),
        (68, info.rtt.as_micros() as u32),
        (72, info.rtt_variance.as_micros() as u32),
        (76, info.slow_start_threshold),
        (80, info.congestion_window),
        (84, info.advertised_mss),
        (96, info.receive_window),
        (100, info.total_retransmissions),
        (136, info.segments_sent),
        (140, info.segments_received),
        (144, info.unsent_bytes as u32),
        (148, info.min_rtt.as_micros() as u32),
        (228, info.send_window),
        (232, info.receive_window),
    ];
    for (offset, word) in words {
        value[offset..offset + 4].copy_from_slice(&word.to_ne_bytes());
    }
    let totals = [
        (120, info.bytes_acknowledged),
        (128, info.bytes_received),
        (200, info.bytes_sent),
        (208, info.bytes_retransmitted),
    ];
    for (offset, total) in totals {
        value[offset..offset + 8].copy_from_slice(&total.to_ne_bytes());
    }
}

/// A kernel socket's `struct tcp_info`, with the bytes that a ring has `received` and `sent` added.
pub(super) fn with_totals(fd: std::os::fd::RawFd, [received, sent]: [u64; 2]) -> Option<Vec<u8>> {
    let mut value = vec![0; LONGEST_VALUE];
    let length = kernel::option(fd, SOL_TCP, libc::TCP_INFO, &mut value).ok()?;
    for (offset, more) in [(120, sent), (128, received), (200, sent)] {
        let total = &mut value.as_chunks_mut().0[offset / 8];
        *total = u64::from_ne_bytes(*total).wrapping_add(more).to_ne_bytes();
    }
    value.truncate(length);
    Some(value)
}

impl Socket {
    /// The value of an option.
    pub(crate) fn option(
        &mut self,
        engine: &mut Engine,
        level: c_int,
        name: c_int,
    ) -> Result<Vec<u8>, Refusal> {
        let int = |value: c_int| Ok(value.to_ne_bytes().to_vec());
        let (fd, family) = (self.file.fd(), self.family);
        if let Some(value) = self.ring_option(engine, level, name) {
            return Ok(value);
        }
        if (level, name) == (SOL_SOCKET, libc::SO_ERROR)
            && (self.is_connection() || self.error.is_some())
        {
            engine.drive();
            return int(self
                .take_connection_error(engine)
                .map_or(0, Errno::raw_os_error));
        }
        if (level, name) == (SOL_SOCKET, libc::SO_ERROR) && matches!(self.state, State::Datagram(_))
        {
            let error = kernel::int_option(fd, level, name);
            if error != 0 {
                self.learn_from(engine, Errno::from_raw_os_error(error).into());
            }
            return int(error);
        }
        if (level, name) == (SOL_SOCKET, libc::SO_GET_FILTER)
            && (self.has_our_filter()
                || self.is_frozen()
                || matches!(self.state, State::Listener(_)))
        {
            return Ok(Vec::new());
        }
        let id = self.connection().ok_or(Stop::Kernel)?;
        engine.drive();
        let info = engine.stack.info(engine.now, id);
        let connected = !matches!(info.state, TcpState::Closed);
        match (level, name) {
            (SOL_SOCKET, libc::SO_SNDBUF) => int(info.send_buffer as c_int),
            (SOL_SOCKET, libc::SO_RCVBUF) => int(info.receive_buffer as c_int),
            (SOL_SOCKET, libc::SO_PEERNAME) if connected => {
                Ok(Name::new(family, engine.stack.endpoints(id).1)
                    .as_bytes()
                    .to_vec())
            }
            (SOL_SOCKET, _) if is_timestamping(name) => {
                Ok(self.options.timestamps().read_back(fd, name))
            }
            (SOL_SOCKET, libc::SO_KEEPALIVE) => int(self.options.tcp().keep_alive.into()),
            (SOL_TCP, libc::TCP_REPAIR) => int(0),
            (SOL_TCP, libc::TCP_REPAIR_QUEUE | libc::TCP_QUEUE_SEQ) => Err(Errno::INVAL.into()),
            (SOL_TCP, libc::TCP_WINDOW_CLAMP) => int(info.window_clamp as c_int),
            (SOL_TCP, libc::TCP_ZEROCOPY_RECEIVE) | (SOL_IP, libc::IP_PKTOPTIONS) => {
                Err(Refusal::Leave(
                    foreign::reason(level, name),
                    Err(Stop::Kernel),
                    Errno::NOPROTOOPT,
                ))
            }
            (SOL_IPV6, libc::IPV6_2292PKTOPTIONS | libc::IPV6_PATHMTU | libc::IPV6_ADDRFORM)
                if family.raw() == libc::AF_INET6 =>
            {
                Err(Refusal::Leave(
                    foreign::reason(level, name),
                    Err(Stop::Kernel),
                    Errno::NOPROTOOPT,
                ))
            }
            (SOL_TCP, libc::TCP_MAXSEG) => int(info.send_mss as c_int),
            (SOL_TCP, libc::TCP_QUICKACK) => int(engine.stack.is_quick_ack(id).into()),
            (SOL_TCP, libc::TCP_CONGESTION) => Ok([CONGESTION_CONTROL, &[0; TCP_CA_NAME_MAX]]
                .concat()[..TCP_CA_NAME_MAX]
                .to_vec()),
            (SOL_IP, IP_PROTOCOL) => int(engine.stack.endpoints(id).0.port().into()),
            (SOL_IP, libc::IP_MTU) if connected => int(info.path_mtu as c_int),
            (SOL_IPV6, libc::IPV6_MTU) if connected && family.raw() == libc::AF_INET6 => {
                int(info.path_mtu as c_int)
            }
            (SOL_TCP, libc::TCP_INFO) => {
                // The placeholder gives the length, and the fields that we do not keep.
                let mut value = vec![0; LONGEST_VALUE];
                let length = kernel::option(fd, level, name, &mut value)?;
                encode(&info, &mut value);
                value.truncate(length);
                Ok(value)
            }
            _ => Err(Stop::Kernel.into()),
        }
    }

    /// The answer to an `ioctl` that asks about its queues.
    pub(crate) fn queue_length(
        &mut self,
        engine: &mut Engine,
        request: libc::Ioctl,
    ) -> Outcome<usize> {
        let length = |ring: &mut crate::local::Ring, fd| match request {
            libc::FIONREAD => Some(ring.unread(fd)),
            libc::TIOCOUTQ | SIOCOUTQNSD => {
                Some(ring.unsent(fd) + kernel::queue_length(fd, request) as usize)
            }
            _ => (ring.advance(fd), None).1,
        };
        if let Some(Some(length)) = self.with_ring(engine, length) {
            return Ok(length);
        }
        let Some(id) = self.connection() else {
            return if request == libc::FIONREAD {
                self.next_datagram_length(engine)
            } else {
                Err(Stop::Kernel)
            };
        };
        engine.drive();
        match request {
            libc::FIONREAD => Ok(engine.stack.readable_before_mark(id)),
            SIOCATMARK => Ok(engine.stack.is_at_mark(id).into()),
            libc::TIOCOUTQ => Ok(engine.stack.unacknowledged(id)),
            SIOCOUTQNSD => Ok(engine.stack.unsent(id)),
            _ => Err(Stop::Kernel),
        }
    }
}
