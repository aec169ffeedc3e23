//! Our half of a socket's error queue, which holds the notices of transmit timestamps.

use std::collections::VecDeque;
use std::net::IpAddr;

use libc::{MSG_ERRQUEUE, MSG_TRUNC, SOL_IP, SOL_IPV6, c_int};
use rustix::io::Errno;
use sidewire_engine::Engine;
use sidewire_stack::Stamp;
use sidewire_sys::address::{Family, Name};
use sidewire_sys::ancillary::{self, Writer};

use super::Request;
use crate::message::Message;
use crate::outcome::{Outcome, Stop};
use crate::socket::{Manager, Socket};

/// What Linux charges against `SO_RCVBUF` for a notice, without its packet.
const CHARGE: usize = 832;
const USUAL_BUFFER: usize = 212_992;
/// More notices than a kernel socket's queue holds by default.
const MOST_KERNEL_NUMBERS: usize = 1024;
const ERROR_LENGTH: usize = size_of::<libc::sock_extended_err>();
/// Places in `struct sock_extended_err`.
const ORIGIN: usize = 4;
const STAGE: usize = 8;
const NUMBER: usize = 12;

/// `SCM_TSTAMP_*`
#[derive(Clone, Copy)]
enum Stage {
    Sent = 0,
    Scheduled = 1,
    Acknowledged = 2,
}

struct Notice {
    stage: Stage,
    number: u32,
    stamp: Stamp,
    packet: Vec<u8>,
    /// How many stamped datagrams the kernel's half had sent before it.
    kernel_sends: u64,
}

#[derive(Default)]
pub(super) struct ErrorQueue {
    notices: VecDeque<Notice>,
    charged: usize,
    kernel_sends: u64,
    /// What that count was when the kernel's queue was last found empty.
    kernel_drained: u64,
    /// The kernel numbers only the datagrams that it sends. These pair its numbers with ours.
    kernel_numbers: VecDeque<(u32, u32)>,
    next_kernel_number: u32,
    /// What to add to its later numbers, once it sends everything.
    shift: u32,
    has_given_numbers: bool,
}

impl ErrorQueue {
    /// `is_given` says that the program chose the number itself.
    pub(super) fn note_kernel_send(&mut self, number: u32, is_given: bool) {
        if self.kernel_numbers.len() == MOST_KERNEL_NUMBERS {
            self.kernel_numbers.pop_front();
        }
        let kernels = if is_given {
            number
        } else {
            self.next_kernel_number
        };
        self.kernel_numbers.push_back((kernels, number));
        self.next_kernel_number = self.next_kernel_number.wrapping_add((!is_given).into());
        self.kernel_sends += 1;
    }

    pub(super) fn note_given_number(&mut self) {
        self.has_given_numbers = true;
    }

    /// A number that the program has chosen could not be told from one of the kernel's.
    pub(super) fn shift_kernel_numbers(&mut self, next_number: u32) {
        if !self.has_given_numbers {
            self.shift = next_number.wrapping_sub(self.next_kernel_number);
        }
    }

    pub(super) fn restart_kernel_numbers(&mut self) {
        self.kernel_numbers.clear();
        (self.next_kernel_number, self.shift) = (0, 0);
    }

    fn kernel_goes_first(&self) -> bool {
        let next = self.notices.front();
        next.is_none_or(|notice| notice.kernel_sends > self.kernel_drained)
    }

    /// Puts our number into a notice of the kernel's.
    fn renumber(&self, message: &mut Message) {
        ancillary::edit(message.control_mut(), |level, kind, data| {
            if matches!(
                (level, kind),
                (SOL_IP, libc::IP_RECVERR) | (SOL_IPV6, libc::IPV6_RECVERR)
            ) && data.get(ORIGIN) == Some(&libc::SO_EE_ORIGIN_TIMESTAMPING)
                && let Some(place) = data.get_mut(NUMBER..).and_then(<[u8]>::first_chunk_mut)
            {
                let kernels = u32::from_ne_bytes(*place);
                let pair = self.kernel_numbers.iter().rfind(|it| it.0 == kernels);
                *place = pair
                    .map_or(kernels.wrapping_add(self.shift), |it| it.1)
                    .to_ne_bytes();
            }
        });
    }
}

impl Notice {
    /// The source of the frame, which Linux gives only to an IPv6 socket.
    fn offender(&self, family: Family) -> Option<Name> {
        let has_frame = !matches!(self.stage, Stage::Acknowledged) && family == Family::Ipv6;
        let packet = self
            .packet
            .get(libc::ETH_HLEN as usize..)
            .filter(|_| has_frame)?;
        let source = match packet.first()? >> 4 {
            4 => IpAddr::from(*packet.get(12..)?.first_chunk::<4>()?),
            _ => IpAddr::from(*packet.get(8..)?.first_chunk::<16>()?),
        };
        Some(Name::new(family, (source, 0).into()))
    }

    /// A `struct sock_extended_err`, and the address that follows it.
    fn describe(&self, family: Family, writer: &mut Writer) {
        let (level, kind, address) = match family {
            Family::Ipv4 => (SOL_IP, libc::IP_RECVERR, size_of::<libc::sockaddr_in>()),
            Family::Ipv6 => (
                SOL_IPV6,
                libc::IPV6_RECVERR,
                size_of::<libc::sockaddr_in6>(),
            ),
        };
        let mut data = [0; 64];
        data[..ORIGIN].copy_from_slice(&libc::ENOMSG.to_ne_bytes());
        data[ORIGIN] = libc::SO_EE_ORIGIN_TIMESTAMPING;
        data[STAGE..NUMBER].copy_from_slice(&(self.stage as u32).to_ne_bytes());
        data[NUMBER..NUMBER + 4].copy_from_slice(&self.number.to_ne_bytes());
        if let Some(name) = self.offender(family) {
            data[ERROR_LENGTH..][..address].copy_from_slice(name.as_bytes());
        }
        writer.put(level, kind, &data[..ERROR_LENGTH + address]);
    }
}

impl Socket {
    #[inline]
    pub(crate) fn has_notices(&self) -> bool {
        (self.departures.as_ref()).is_some_and(|it| !it.queue().notices.is_empty())
    }

    pub(crate) fn take_new_notice(&mut self) -> bool {
        std::mem::take(&mut self.has_new_notice)
    }

    /// Whether reading its error queue needs us, even if the kernel has all the rest of it.
    pub(crate) fn has_own_error_queue(&self) -> bool {
        self.has_notices() || (self.departures.as_ref()).is_some_and(|it| it.queue().shift != 0)
    }

    /// As on Linux, a hardware stamp replaces the software one unless both are asked for.
    pub(super) fn announce_departure(
        &mut self,
        wanted: Request,
        number: u32,
        Stamp {
            software, hardware, ..
        }: Stamp,
        frame: &[u8],
    ) {
        let both = self.options.timestamps().contains(Request::TX_SWHW);
        let by_hardware = wanted.contains(Request::TX_HARDWARE) && hardware != 0;
        let by_software = wanted.contains(Request::TX_SOFTWARE) && (both || !by_hardware);
        for (is_due, stage, software, hardware) in [
            (
                wanted.contains(Request::TX_SCHED),
                Stage::Scheduled,
                software,
                0,
            ),
            (by_software, Stage::Sent, software, 0),
            (by_hardware, Stage::Sent, 0, hardware),
        ] {
            if is_due {
                self.announce(
                    stage,
                    number,
                    Stamp {
                        software,
                        hardware,
                        earliest: 0,
                    },
                    frame,
                );
            }
        }
    }

    pub(super) fn announce_acknowledgment(&mut self, number: u32, stamp: Stamp, payload: &[u8]) {
        self.announce(Stage::Acknowledged, number, stamp, payload);
    }

    /// A notice for which there is no room is dropped.
    fn announce(&mut self, stage: Stage, number: u32, stamp: Stamp, packet: &[u8]) {
        let room = self.options.tcp().receive_buffer.unwrap_or(USUAL_BUFFER);
        let is_numbered = self.options.timestamps().contains(Request::ID);
        let queue = self.departures.get_or_insert_default().queue_mut();
        if queue.charged + CHARGE + packet.len() >= room {
            return;
        }
        queue.charged += CHARGE + packet.len();
        queue.notices.push_back(Notice {
            stage,
            number: if is_numbered { number } else { 0 },
            stamp,
            packet: packet.to_vec(),
            kernel_sends: queue.kernel_sends,
        });
        self.has_new_notice = true;
    }

    /// `MSG_ERRQUEUE`, which never waits.
    #[inline(never)]
    pub(crate) fn receive_notice(
        &mut self,
        engine: &mut Engine,
        message: &mut Message,
        flags: c_int,
    ) -> Outcome<usize> {
        let (family, request) = (self.family, self.options.timestamps());
        let has_kernel_half = !self.is_connection();
        let Some(queue) = self.departures.as_mut().map(|it| it.queue_mut()) else {
            return Err(if has_kernel_half {
                Stop::Kernel
            } else {
                Errno::AGAIN.into()
            });
        };
        if has_kernel_half && queue.kernel_goes_first() {
            match message.receive_from_kernel(self.file.fd(), flags) {
                Err(Errno::AGAIN) => queue.kernel_drained = queue.kernel_sends,
                length => {
                    let length = length?;
                    if request.contains(Request::ID) {
                        queue.renumber(message);
                    }
                    return Ok(length);
                }
            }
        }
        let notice = queue.notices.pop_front().ok_or(Errno::AGAIN)?;
        queue.charged -= CHARGE + notice.packet.len();
        if queue.notices.is_empty() && !self.is_ours() {
            // Its entries in epoll sets have to follow, and it may have no other use left.
            self.refer(engine);
        }
        let copied = message.fill(&notice.packet)?;
        let truncated = if copied < notice.packet.len() {
            MSG_TRUNC
        } else {
            0
        };
        message.clear_name();
        message.set_control(MSG_ERRQUEUE | truncated, |writer| {
            request.report(notice.stamp, writer);
            notice.describe(family, writer);
        });
        Ok(copied)
    }
}

impl Manager<'_> {
    pub(crate) fn abandon_error_queue(&mut self) {
        if self.socket.departures.take().is_some() {
            self.replace_memberships();
        }
    }
}
