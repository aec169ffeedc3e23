//! The short ways of the commonest calls. A datagram like the last goes straight from its frame to
//! the waiting call, and straight from a call to a frame whose headers are ready. A small read or write
//! of a connection skips all that a wait needs. Whenever anything is out of the ordinary, these decline
//! and the general way decides.

use std::net::{SocketAddr, SocketAddrV4};

use libc::{MSG_DONTWAIT, MSG_NOSIGNAL, MSG_WAITALL, c_int};
use sidewire_engine::{Catcher, Engine, Pace, SocketKey, clock};
use sidewire_stack::{
    Arrival, ConnectionId, DatagramHeader, DatagramId, DatagramTemplate, Route, Stack,
};
use sidewire_sys::address::{self, Family, Name};

use super::{Socket, State};
use crate::message::Message;
use crate::socket::Datagram;
use crate::{events, memory};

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
    /// The payload, if it is for the connected peer.
    #[inline(always)]
    pub(crate) fn for_peer(self) -> Option<&'a [u8]> {
        self.addressee.is_none().then_some(self.payload)
    }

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

    /// Our half, if a call with these flags has nothing to report, or to do, but its bytes.
    #[inline(always)]
    pub(crate) fn plain_connection(&self, flags: c_int) -> Option<ConnectionId> {
        let State::Connection(connection) = self.state else {
            return None;
        };
        let is_plain = flags & !(MSG_DONTWAIT | MSG_NOSIGNAL) == 0
            && self.error.is_none()
            && !self.options.timestamps().is_on()
            && !self.options.reports_queue();
        is_plain.then_some(connection.id)
    }

    /// Reads what has been received already, if that is all that the call has to do. `name` is told a
    /// datagram's source. The buffer is not empty.
    #[inline(always)]
    pub(crate) fn receive_at_once(
        &mut self,
        engine: &mut Engine,
        buffer: &mut [u8],
        flags: c_int,
        name: impl FnOnce(SocketAddrV4),
    ) -> Option<usize> {
        match self.state {
            State::Datagram(_) => self.take_queued_datagram(engine, buffer, flags, name),
            _ => self.read_at_once(engine, buffer, flags),
        }
    }

    #[inline(never)]
    fn read_at_once(&self, engine: &mut Engine, buffer: &mut [u8], flags: c_int) -> Option<usize> {
        let id = self.plain_connection(flags)?;
        if engine.stack.unread(id) < self.options.tcp().receive_low_water.max(1) {
            return None;
        }
        // More may have come since the last look.
        engine.now = clock::now();
        engine.is_fresh().then_some(())?;
        receive_held(engine, id, buffer)
    }

    #[inline(always)]
    fn take_queued_datagram(
        &mut self,
        engine: &mut Engine,
        buffer: &mut [u8],
        flags: c_int,
        name: impl FnOnce(SocketAddrV4),
    ) -> Option<usize> {
        if self.family != Family::Ipv4 || engine.is_doorbell_ringing() {
            return None;
        }
        let half = self.plain_datagram(engine, flags)?;
        let (port, flows) = (|| half.claim.binding.address.port(), &mut half.flows);
        let taken = engine.stack.take_datagram(
            half.id,
            buffer,
            #[inline(always)]
            |datagram| {
                flows.note_heard(datagram, port);
                if let SocketAddr::V4(source) = datagram.source {
                    name(source);
                }
                datagram.length
            },
        )?;
        engine.note_traffic(true);
        Some(taken)
    }

    /// Drives for a read that waits, and gives its result if the next frame brought its bytes.
    #[inline(always)]
    pub(crate) fn drive_and_read(
        &mut self,
        engine: &mut Engine,
        message: &mut Message,
        flags: c_int,
    ) -> Option<usize> {
        let is_alone = !self.file.is_in_a_set() && !self.file.has_sleepers();
        let (Some(id), [buffer], true) =
            (self.plain_connection(flags), message.buffers(), is_alone)
        else {
            engine.drive_eagerly(Pace::Spinning, &mut ());
            return None;
        };
        (engine.drive_eagerly(Pace::Spinning, &mut Awaiting(self.key))).then_some(())?;
        receive_held(engine, id, buffer)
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
        let (header, family) = (message.header(), self.family);
        let is_plain = !self.file.is_in_a_set()
            && !message.is_faulty()
            && header.msg_iovlen == 1
            && (header.msg_name.is_null()
                || memory::is_plausible(header.msg_name.cast::<Name>(), 1));
        let datagram = self.plain_datagram(engine, flags)?;
        is_plain.then_some((datagram.id, family))
    }

    /// Our half, if its next datagram goes first, and a call with these flags gets nothing beside it.
    #[inline(always)]
    fn plain_datagram(&mut self, engine: &Engine, flags: c_int) -> Option<&mut Datagram> {
        let is_plain = flags & !HARMLESS == 0
            && self.options.reports().is_empty()
            && !self.options.timestamps().is_on()
            && !engine.is_mixed(self.key);
        let datagram = self.untroubled(engine.links.icmp_errors())?;
        (is_plain && datagram.peeked_at_kernel.is_none()).then_some(datagram)
    }

    /// Its poll events of `interest`, just after a predicted packet has made it readable.
    #[inline(always)]
    pub(crate) fn events_on_arrival(&mut self, stack: &Stack, interest: u32) -> u32 {
        let is_settled = interest & (events::WRITABLE | events::BAND_WRITABLE) == 0
            && self.error.is_none()
            && self.departures.is_none()
            && !self.file.may_be_ready_in_kernel();
        match is_settled {
            true => events::READABLE & interest,
            false => self.readiness(stack) & interest,
        }
    }
}

#[inline(always)]
fn receive_held(engine: &mut Engine, id: ConnectionId, buffer: &mut [u8]) -> Option<usize> {
    let count = engine.stack.receive_held(engine.now, id, buffer)?;
    engine.note_traffic(true);
    engine.transmit();
    Some(count)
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
}

/// A read that waits for one connection.
struct Awaiting(SocketKey);

impl Catcher for Awaiting {
    const ANNOUNCES: bool = true;

    #[inline(always)]
    fn announce(&mut self, _: &Stack, socket: SocketKey) -> bool {
        socket == self.0
    }
}
