//! The short way for a UDP socket's commonest calls: a datagram like the last goes straight from its
//! frame to the waiting call, and straight from a call to a frame whose headers are ready. Whenever
//! anything is out of the ordinary, these decline and the general way decides.

use libc::{MSG_DONTWAIT, MSG_NOSIGNAL, MSG_WAITALL, c_int};
use sidewire_engine::{Catcher, Engine, Pace};
use sidewire_stack::{Arrival, DatagramHeader, DatagramId, DatagramTemplate, Route, Stack};
use sidewire_sys::address::{self, Family, Name};

use super::{Socket, State};
use crate::memory;
use crate::message::Message;
use crate::socket::Datagram;

/// Flags that change nothing about a datagram.
const HARMLESS: c_int = MSG_DONTWAIT | MSG_NOSIGNAL | MSG_WAITALL;

/// How the last datagram was sent.
pub(super) struct Repeat {
    addressee: Addressee,
    template: DatagramTemplate,
}

/// The family, port and address of a `sockaddr_in`, or `None` for the connected peer.
type Addressee = Option<[u8; 8]>;

/// All that a send says, if it has one buffer, no ancillary data, and at most an IPv4 name.
pub(crate) struct Plain<'a> {
    payload: &'a [u8],
    addressee: Addressee,
}

impl<'a> Plain<'a> {
    #[inline(always)]
    pub(crate) fn new(payload: &'a [u8], name: Option<&[u8]>) -> Option<Self> {
        let addressee = match name {
            None => None,
            Some(name) if name.len() == size_of::<libc::sockaddr_in>() => {
                name.first_chunk().copied()
            }
            Some(_) => return None,
        };
        Some(Self { payload, addressee })
    }

    #[inline(always)]
    pub(crate) fn of(message: &'a Message) -> Option<Self> {
        let ([payload], 0) = (message.data().ok()?, message.header().msg_controllen) else {
            return None;
        };
        let is_named = !message.header().msg_name.is_null();
        Self::new(payload, is_named.then_some(message.name().ok()?))
    }
}

impl Socket {
    /// Our half, if the next call has no error to report.
    #[inline(always)]
    fn untroubled(&mut self, icmp_errors: u64) -> Option<&mut Datagram> {
        let State::Datagram(datagram) = &mut self.state else {
            return None;
        };
        (self.error.is_none() && !self.error_suspected && datagram.icmp_errors == icmp_errors)
            .then_some(datagram)
    }

    /// Sends a datagram that differs from the last only in its payload. `call` is not read for a
    /// socket that has sent none.
    #[inline(always)]
    pub(crate) fn send_like_last<'a>(
        &mut self,
        engine: &mut Engine,
        flags: c_int,
        call: impl FnOnce() -> Option<Plain<'a>>,
    ) -> Option<usize> {
        let last = Option::as_ref(&self.untroubled(engine.links.icmp_errors())?.repeat)?;
        let Plain { payload, addressee } = call()?;
        let is_sent = flags & !HARMLESS == 0
            && addressee == last.addressee
            && engine
                .stack
                .send_by_template(&last.template, payload, &mut engine.links);
        is_sent.then(|| {
            self.note_datagram_sent(engine);
            payload.len()
        })
    }

    /// For a datagram that has just left by the general way.
    pub(super) fn keep_template(
        &mut self,
        engine: &mut Engine,
        message: &Message,
        route: Route,
        header: DatagramHeader,
    ) {
        if let State::Datagram(datagram) = &mut self.state
            && let Some(Plain { addressee, .. }) = Plain::of(message)
            && !self.options.timestamps().is_on()
            && address::is_routable(route.destination)
        {
            let template = DatagramTemplate::new(route, header, &mut engine.links);
            *datagram.repeat = template.map(|template| Repeat {
                addressee,
                template,
            });
        }
    }

    /// Any option may change what is sent.
    pub(crate) fn forget_template(&mut self) {
        if let State::Datagram(datagram) = &mut self.state {
            *datagram.repeat = None;
        }
    }

    /// Drives, and gives the call's result if the next frame was its datagram.
    #[inline(always)]
    pub(crate) fn drive_and_catch(
        &mut self,
        engine: &mut Engine,
        pace: Pace,
        message: &mut Message,
        flags: c_int,
    ) -> Option<usize> {
        let Some((id, family)) = self.may_catch(engine, message, flags) else {
            engine.drive();
            return None;
        };
        let mut call = Receiving {
            id,
            family,
            message,
            result: 0,
        };
        engine.drive_eagerly(pace, &mut call).then(|| {
            engine.note_traffic(true);
            call.result
        })
    }

    #[inline(always)]
    fn may_catch(
        &mut self,
        engine: &mut Engine,
        message: &Message,
        flags: c_int,
    ) -> Option<(DatagramId, Family)> {
        let (socket, header) = (&mut *self, message.header());
        let is_plain = flags & !HARMLESS == 0
            && socket.options.reports().is_empty()
            && !socket.options.timestamps().is_on()
            && !socket.file.is_in_a_set()
            && !message.is_faulty()
            && header.msg_iovlen == 1
            && (header.msg_name.is_null()
                || memory::is_plausible(header.msg_name.cast::<Name>(), 1));
        let (family, is_mixed) = (socket.family, engine.is_mixed(socket.key));
        let datagram = socket.untroubled(engine.links.icmp_errors())?;
        let is_first = !is_mixed && datagram.peeked_at_kernel.is_none();
        (is_plain && is_first).then_some((datagram.id, family))
    }
}

struct Receiving<'a> {
    id: DatagramId,
    family: Family,
    message: &'a mut Message,
    result: usize,
}

impl Catcher for Receiving<'_> {
    #[inline(always)]
    fn catch(&mut self, stack: &mut Stack, packet: &[u8], arrival: Arrival) -> bool {
        let message = &mut *self.message;
        let Some((source, payload)) =
            stack.catch_datagram(self.id, packet, arrival, message.length())
        else {
            return false;
        };
        // `may_catch` has seen that the name is memory.
        let _ = match self.family {
            Family::Ipv4 => message.set_name(|| Name::new(Family::Ipv4, source.into())),
            Family::Ipv6 => message.set_name(|| Name::new(Family::Ipv6, source.into())),
        };
        message.clear_control();
        self.result = payload.len();
        message.buffers()[0][..payload.len()].copy_from_slice(payload);
        true
    }

    #[inline(always)]
    fn missed(&mut self, stack: &mut Stack, packet: &[u8], arrival: Arrival) {
        stack.expect_datagrams(self.id, packet, arrival);
    }
}
