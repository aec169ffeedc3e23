//! Listeners: from a SYN, through a request or a cookie, to the accept queue.

use super::connection::Connection;
use super::options::TcpOptions;
use super::recovery::rtt::INITIAL_TIMEOUT;
use super::request::{Handshake, Request, Syn, Verdict};
use super::secrets::COOKIE_LIFETIME;
use super::segment::{Flags, Segment};
use super::seq::Seq;
use super::{Entry, Tcp};
use crate::arena::Key;
use crate::binding::{self, Binding};
use crate::counters::DropReason;
use crate::event::{Readiness, Token};
use crate::flow::Flow;
use crate::ip::Packet;
use crate::time::Instant;
use std::collections::VecDeque;

pub(crate) struct Listener {
    binding: Binding,
    token: Token,
    backlog: usize,
    options: TcpOptions,
    requests: usize,
    /// It takes no new SYNs, and holds up no handshake.
    is_paused: bool,
    /// Connections that wait for `accept`.
    queue: VecDeque<Key>,
    /// Until then an ACK may carry a cookie.
    cookies_until: Instant,
}

impl Listener {
    pub(crate) fn can_accept(&self) -> bool {
        !self.queue.is_empty()
    }

    pub(crate) fn queued(&self) -> usize {
        self.queue.len()
    }

    pub(crate) fn half_open(&self) -> usize {
        self.requests
    }

    pub(crate) fn set_backlog(&mut self, backlog: usize) {
        self.backlog = backlog;
    }

    pub(crate) fn set_options(&mut self, options: &TcpOptions) {
        self.options = options.clone();
    }

    /// Linux queues one more than the backlog.
    fn is_full(&self) -> bool {
        self.queue.len() > self.backlog && !self.is_paused
    }
}

impl Tcp {
    pub(crate) fn listen(
        &mut self,
        binding: Binding,
        backlog: usize,
        options: &TcpOptions,
        token: Token,
    ) -> Key {
        let key = self.listeners.insert(Listener {
            binding,
            token,
            backlog,
            // Linux forgets this one as it starts to listen.
            options: TcpOptions {
                delays_acks: false,
                ..options.clone()
            },
            requests: 0,
            is_paused: false,
            queue: VecDeque::new(),
            cookies_until: Instant::default(),
        });
        self.ports.insert(binding.address.port(), key);
        key
    }

    pub(crate) fn listener(&self, key: Key) -> Option<&Listener> {
        self.listeners.get(key)
    }

    pub(crate) fn listener_mut(&mut self, key: Key) -> Option<&mut Listener> {
        self.listeners.get_mut(key)
    }

    pub(crate) fn accept(&mut self, listener: Key, token: Token) -> Option<Key> {
        let key = self.listeners.get_mut(listener)?.queue.pop_front()?;
        self.connections[key].give_to(token);
        Some(key)
    }

    /// Requests find their listener gone at their next segment or timeout.
    pub(crate) fn close_listener(&mut self, now: Instant, key: Key) {
        let Some(listener) = self.listeners.remove(key) else {
            return;
        };
        self.ports.remove(listener.binding.address.port(), key);
        self.shared.events.forget(listener.token);
        for key in listener.queue {
            self.update(now, key, |connection, shared| {
                connection.abort(shared);
                connection.close(now, shared);
            });
        }
    }

    pub(crate) fn pause_listener(&mut self, key: Key) {
        let Some(listener) = self.listeners.get_mut(key) else {
            return;
        };
        listener.is_paused = true;
        let own = self
            .requests
            .iter()
            .filter(|(_, it)| it.handshake().listener == key);
        for key in own.map(|(key, _)| key).collect::<Vec<_>>() {
            if self.requests[key].stop_deferring() {
                self.request_timers.schedule(key, Instant::default());
            }
        }
    }

    /// `None` if the packet is for no listener's port.
    pub(crate) fn is_listener_paused(&self, packet: &Packet<'_>, interface: u32) -> Option<bool> {
        let flow = Segment::parse(packet, true).map(|segment| segment.flow);
        let key = flow
            .ok()
            .and_then(|flow| self.find_listener(&flow, interface));
        key.map(|key| self.listeners[key].is_paused)
    }

    pub(super) fn find_listener(&self, flow: &Flow, interface: u32) -> Option<Key> {
        binding::choose(self.ports.get(flow.local_port), |key| {
            self.listeners[key]
                .binding
                .fit(&flow.local, interface, false)
        })
    }

    /// Takes a segment of a flow that we know nothing about.
    pub(super) fn handle_unknown_flow(
        &mut self,
        now: Instant,
        segment: &Segment<'_>,
        interface: u32,
    ) -> Result<(), DropReason> {
        match self.find_listener(&segment.flow, interface) {
            Some(key) if segment.is_opening() => {
                self.handle_syn(now, key, segment, interface, None)
            }
            Some(_) if !segment.has(Flags::ACK | Flags::RST) => Err(DropReason::Unacceptable),
            Some(key) => match self.redeem_cookie(now, key, segment, interface) {
                Some(request) => self.establish(now, request.handshake(), segment),
                None => Err(DropReason::NoSocket),
            },
            None => Err(DropReason::NoSocket),
        }
    }

    pub(super) fn handle_syn(
        &mut self,
        now: Instant,
        key: Key,
        segment: &Segment<'_>,
        interface: u32,
        initial: Option<Seq>,
    ) -> Result<(), DropReason> {
        let (listener, shared) = (&mut self.listeners[key], &mut self.shared);
        if listener.is_paused {
            return Err(DropReason::NoSocket);
        }
        if listener.is_full() {
            return Err(DropReason::BacklogFull);
        }
        let (flow, seq, offer) = (
            &segment.flow,
            segment.seq,
            segment.offer().within(&shared.config),
        );
        let is_flooded = listener.requests > listener.backlog;
        if is_flooded && !shared.config.syn_cookies {
            return Err(DropReason::BacklogFull);
        }
        let initial = match is_flooded {
            true => shared.secrets.cookie(now, flow, seq, &offer),
            false => initial.unwrap_or_else(|| shared.secrets.initial_sequence(now, flow)),
        };
        let syn = Syn {
            seq,
            offer,
            interface,
        };
        let request = Request::new(now, (key, &listener.options), segment, syn, initial, shared);
        shared.reply(request.syn_ack(now));
        if is_flooded {
            listener.cookies_until = now.after(COOKIE_LIFETIME);
            shared.counters.syn_cookies_sent += 1;
        } else {
            listener.requests += 1;
            let key = self.requests.insert(request);
            self.flows.insert(*flow, Entry::Request(key));
            self.request_timers
                .schedule(key, now.after(INITIAL_TIMEOUT));
        }
        Ok(())
    }

    fn redeem_cookie(
        &self,
        now: Instant,
        key: Key,
        segment: &Segment<'_>,
        interface: u32,
    ) -> Option<Request> {
        let (listener, shared) = (&self.listeners[key], &self.shared);
        if now >= listener.cookies_until || segment.has(Flags::SYN | Flags::RST) {
            return None;
        }
        let (seq, cookie) = (segment.seq - 1, segment.ack - 1);
        let mut offer = shared.secrets.redeem(now, &segment.flow, seq, cookie)?;
        offer.timestamp = segment.timestamps.map(|timestamps| timestamps.value);
        let syn = Syn {
            seq,
            offer: offer.within(&shared.config),
            interface,
        };
        let listener = (key, &listener.options);
        let mut request = Request::new(now, listener, segment, syn, cookie, shared);
        request.measure(now, segment);
        Some(request)
    }

    pub(super) fn handle_request(
        &mut self,
        now: Instant,
        key: Key,
        segment: &Segment<'_>,
        interface: u32,
    ) -> Result<(), DropReason> {
        let request = &mut self.requests[key];
        let Some(listener) = self.listeners.get(request.handshake().listener) else {
            self.remove_request(key);
            return self.handle_unknown_flow(now, segment, interface);
        };
        match request.handle_segment(now, segment, &mut self.shared) {
            Verdict::Wait => Ok(()),
            Verdict::Unacceptable => Err(DropReason::Unacceptable),
            Verdict::Stray => self.shared.refuse(segment, interface),
            Verdict::Withdrawn => {
                self.remove_request(key);
                Ok(())
            }
            Verdict::Confirmed if listener.is_full() => {
                if self.shared.config.abort_on_overflow {
                    self.remove_request(key);
                    let _ = self.shared.refuse(segment, interface);
                }
                Err(DropReason::BacklogFull)
            }
            Verdict::Confirmed => match self.remove_request(key) {
                Some(request) => self.establish(now, request.handshake(), segment),
                None => Ok(()),
            },
        }
    }

    fn establish(
        &mut self,
        now: Instant,
        handshake: &Handshake,
        segment: &Segment<'_>,
    ) -> Result<(), DropReason> {
        let listener = &self.listeners[handshake.listener];
        if listener.is_full() {
            return Err(DropReason::BacklogFull);
        }
        let connection = Connection::accept(now, handshake, &listener.options, &mut self.shared);
        let key = self.insert(connection);
        let listener = &mut self.listeners[handshake.listener];
        listener.queue.push_back(key);
        self.shared.events.wake(listener.token, Readiness::IN);
        self.shared.counters.passive_opens += 1;
        self.handle_connection(now, key, segment)
    }

    pub(super) fn expire_requests(&mut self, now: Instant) {
        while let Some(key) = self.request_timers.pop(now) {
            let request = &mut self.requests[key];
            let listener = self.listeners.get(request.handshake().listener);
            match listener.and_then(|_| request.handle_timeout(now, &mut self.shared)) {
                Some(deadline) => self.request_timers.schedule(key, deadline),
                None => drop(self.remove_request(key)),
            }
        }
    }

    pub(super) fn remove_request(&mut self, key: Key) -> Option<Request> {
        let request = self.requests.remove(key)?;
        self.request_timers.cancel(key);
        self.flows.remove(&request.handshake().envelope.flow());
        if let Some(listener) = self.listeners.get_mut(request.handshake().listener) {
            listener.requests -= 1;
        }
        Some(request)
    }
}
