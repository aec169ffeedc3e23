//! Receiving a datagram from either half of a UDP socket.

use libc::{MSG_DONTWAIT, MSG_PEEK, MSG_TRUNC, SOL_IP, SOL_IPV6, c_int};
use rustix::io::Errno;
use sidewire_engine::{Engine, Routing};
use sidewire_stack::Datagram;
use sidewire_sys::address::{self, Family, Name};
use sidewire_sys::ancillary::{PacketInfo, Writer};
use sidewire_sys::kernel;

use super::options::Reports;
use super::{Socket, State};
use crate::message::Message;
use crate::outcome::{Outcome, Stop};

impl Socket {
    pub(super) fn note_empty_kernel_queue(&mut self) {
        if let State::Datagram(datagram) = &mut self.state {
            datagram.order.note_empty_kernel_queue();
            datagram.peeked_at_kernel = None;
        }
    }

    #[inline]
    fn note_peek(&mut self, at_kernel: Option<bool>) {
        if let State::Datagram(datagram) = &mut self.state {
            datagram.peeked_at_kernel = at_kernel;
        }
    }

    /// Fills in all of the message but its data, and gives the call's result.
    #[inline]
    pub(super) fn fill_in(
        &self,
        datagram: &Datagram,
        routing: &Routing,
        message: &mut Message,
        flags: c_int,
    ) -> Result<usize, Errno> {
        if message.is_faulty() && datagram.length > 0 {
            return Err(Errno::FAULT);
        }
        message.set_name(|| Name::new(self.family, datagram.source))?;
        let truncated = if datagram.length > message.length() {
            MSG_TRUNC
        } else {
            0
        };
        message.set_control(truncated, |writer| {
            if self.options.timestamps().is_on() {
                self.options
                    .timestamps()
                    .report_arrival(datagram.arrived, writer);
            }
            if !self.options.reports().is_empty() {
                self.report(datagram, routing, writer);
            }
            if matches!(self.state, State::Shared) {
                self.report_destination(datagram, writer);
            }
        });
        Ok(if flags & MSG_TRUNC != 0 {
            datagram.length
        } else {
            datagram.length.min(message.length())
        })
    }

    /// `IP_RECVORIGDSTADDR` sends a socket to the kernel, and yet applies to its leftovers.
    #[cold]
    fn report_destination(&self, datagram: &Datagram, writer: &mut Writer) {
        let (fd, family) = (self.file.fd(), Family::of(datagram.destination));
        let (level, name) = match family {
            Family::Ipv4 => (SOL_IP, libc::IP_RECVORIGDSTADDR),
            Family::Ipv6 => (SOL_IPV6, libc::IPV6_RECVORIGDSTADDR),
        };
        if kernel::int_option(fd, level, name) != 0
            && let Ok(local) = kernel::local_address(fd)
        {
            let destination = Name::new(family, (datagram.destination, local.port()).into());
            writer.put(level, name, destination.as_bytes());
        }
    }

    /// Writes the ancillary data that the options ask for, in Linux's order.
    fn report(&self, datagram: &Datagram, routing: &Routing, writer: &mut Writer) {
        let wants = |report| self.options.reports().contains(report);
        let info = |address| PacketInfo {
            address,
            interface: datagram.interface,
        };
        let (ttl, tos) = (
            c_int::from(datagram.ttl).to_ne_bytes(),
            c_int::from(datagram.tos).to_ne_bytes(),
        );
        if wants(Reports::DROPS) && datagram.dropped > 0 {
            writer.put(
                libc::SOL_SOCKET,
                libc::SO_RXQ_OVFL,
                &datagram.dropped.to_ne_bytes(),
            );
        }
        if wants(Reports::IPV6_PACKET_INFO) {
            writer.packet_info(info(address::as_ipv6(datagram.destination).into()));
        }
        let ipv4 = Family::of(datagram.destination) == Family::Ipv4;
        if ipv4 && wants(Reports::PACKET_INFO) {
            let local = routing.answering_address(datagram.destination, datagram.interface);
            writer.packet_info_from(info(datagram.destination), local);
        }
        let fields = match ipv4 {
            true => [
                (Reports::TTL, SOL_IP, libc::IP_TTL, &ttl[..]),
                (Reports::TOS, SOL_IP, libc::IP_TOS, &[datagram.tos]),
            ],
            false => [
                (Reports::HOP_LIMIT, SOL_IPV6, libc::IPV6_HOPLIMIT, &ttl[..]),
                (Reports::TRAFFIC_CLASS, SOL_IPV6, libc::IPV6_TCLASS, &tos),
            ],
        };
        for (_, level, kind, data) in fields.into_iter().filter(|field| wants(field.0)) {
            writer.put(level, kind, data);
        }
    }

    #[inline]
    pub(crate) fn try_receive(
        &mut self,
        engine: &mut Engine,
        message: &mut Message,
        flags: c_int,
        ask_kernel: bool,
    ) -> Outcome<Option<usize>> {
        self.take_datagram(engine, message, flags, ask_kernel)
            .inspect_err(|&error| self.learn_from(engine, error))
    }

    #[inline]
    fn take_datagram(
        &mut self,
        engine: &mut Engine,
        message: &mut Message,
        flags: c_int,
        ask_kernel: bool,
    ) -> Outcome<Option<usize>> {
        self.check_datagram_errors(engine)?;
        let (kernel_first, ours) = match &mut self.state {
            State::Datagram(datagram) => {
                let id = datagram.id;
                let has_ours = engine.stack.next_datagram_length(id).is_some();
                let is_ringing = engine.is_doorbell_ringing();
                let kernel_first = match datagram.peeked_at_kernel {
                    _ if !has_ours && !ask_kernel => return Ok(None),
                    None if has_ours && !engine.is_mixed(self.key) && !is_ringing => false,
                    Some(at_kernel) if has_ours || at_kernel => at_kernel,
                    _ => self.kernel_goes_first(engine)?,
                };
                (kernel_first, Some(id))
            }
            State::Fresh => (ask_kernel, None),
            State::Shared => match self.take_leftover(engine, message, flags)? {
                None => (ask_kernel, None),
                length => return Ok(length),
            },
            _ => return Err(Stop::Restart),
        };
        let peek = flags & MSG_PEEK != 0;
        let from_kernel = match kernel_first {
            false => None,
            true if engine.links.routing().screens => {
                self.receive_and_learn(engine, message, flags)?
            }
            true => self.receive_from_kernel(engine, message, flags)?,
        };
        if let Some(length) = from_kernel {
            self.note_peek(peek.then_some(true));
            return Ok(Some(length));
        }
        let Some(datagram) =
            ours.and_then(|id| engine.stack.receive_datagram(id, message.buffers(), peek))
        else {
            return Ok(None);
        };
        engine.note_traffic(true);
        if let State::Datagram(half) = &mut self.state {
            half.peeked_at_kernel = peek.then_some(false);
            (half.flows).note_heard(&datagram, || half.claim.binding.address.port());
        }
        Ok(Some(self.fill_in(
            &datagram,
            engine.links.routing(),
            message,
            flags,
        )?))
    }

    /// A program that is told of a smaller path MTU must find it in force at its next send, even
    /// if the service thread has not yet seen the ICMP message.
    #[cold]
    pub(super) fn learn_from(&mut self, engine: &mut Engine, error: Stop) {
        if error == Errno::MSGSIZE.into() {
            self.has_met_smaller_mtu = true;
            self.refer(engine);
        }
    }

    /// `FIONREAD`: the length of the datagram that the next call will get.
    pub(crate) fn next_datagram_length(&mut self, engine: &mut Engine) -> Outcome<usize> {
        engine.drive();
        let fd = self.file.fd();
        let State::Datagram(datagram) = &mut self.state else {
            return self.next_leftover_length().ok_or(Stop::Kernel);
        };
        let id = datagram.id;
        let kernel_first = datagram.peeked_at_kernel.unwrap_or_else(|| {
            (self.kernel_goes_first(engine)).unwrap_or_else(|errno| self.keep_error(errno))
        });
        let ours = engine.stack.next_datagram_length(id);
        let kernel_has_one = || kernel::readiness(fd, libc::POLLIN) & libc::POLLIN != 0;
        if (kernel_first || ours.is_none()) && kernel_has_one() {
            self.note_peek(Some(true));
            return Err(Stop::Kernel);
        }
        self.note_peek(ours.map(|_| false));
        Ok(ours.unwrap_or(0))
    }

    pub(super) fn receive_from_kernel(
        &mut self,
        engine: &mut Engine,
        message: &mut Message,
        flags: c_int,
    ) -> Result<Option<usize>, Errno> {
        let room = message.control_room();
        match message.receive_from_kernel(self.file.fd(), flags | MSG_DONTWAIT) {
            // Another thread has closed it.
            Err(Errno::AGAIN | Errno::BADF) => {
                self.note_empty_kernel_queue();
                Ok(None)
            }
            length => length
                .inspect(|_| self.correct_drops(engine, message, room))
                .map(Some),
        }
    }
}
