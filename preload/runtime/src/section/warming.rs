//! Keeping the way from a frame to its answer warm while the program spins.
//!
//! A processor forgets code that it does not run: its caches lose the instructions, and its
//! predictors the branches. So now and then the thread *rehearses*: it reads a message and answers
//! it on a second shard, whose frames all come back to it. The two share no state, and the real
//! one's memory is only prefetched.

use std::ptr;
use std::time::Duration;

use libc::{MSG_DONTWAIT, MSG_ERRQUEUE, c_int, iovec, msghdr};
use rustix::io::Errno;
use sidewire_control::settings;
use sidewire_drivers::Protocol;
use sidewire_engine::clock::NEVER;
use sidewire_engine::{Engine, SocketKey};
use sidewire_stack::{Config, Stack};

use super::Section;
use crate::message::Message;
use crate::outcome::{Outcome, Stop};
use crate::shard::{self, REHEARSAL, Shard};
use crate::socket::{Exchange, Socket};

/// A frame that comes during a rehearsal waits for its end, so they must be rare as well as recent.
const INTERVAL: Duration = Duration::from_micros(50);
/// How many of the program's sockets are visited each time.
const SOCKETS_AT_ONCE: usize = 8;
const MESSAGE_LENGTH: usize = 64;

#[cold]
fn build_stage(real: &Engine) -> Option<(Box<Shard>, [[SocketKey; 2]; 2])> {
    let config = Config {
        early_probes: settings::current().early_probes(),
        ..Config::default()
    };
    let mut engine = Engine::new(
        Stack::new(config, real.now),
        real.links.mirror()?,
        shard::activity(REHEARSAL),
    );
    let sockets = Socket::in_mirror(&mut engine)?;
    let [a, b, c, d] = sockets.each_ref().map(|it| it.0);
    let mut shard = Box::new(Shard::new(REHEARSAL, engine));
    for (key, socket) in sockets {
        shard.sockets.insert(key, socket);
    }
    Some((shard, [[a, b], [c, d]]))
}

/// Prefetches the next few sockets, and picks one's kind to rehearse.
fn visit_some(
    Shard {
        warming,
        sockets,
        engine,
        ..
    }: &mut Shard,
) -> Option<Exchange> {
    if warming.to_visit.is_empty() {
        warming.to_visit.extend(sockets.keys());
    }
    warming.favours_tcp ^= true;
    let rest = warming.to_visit.len().saturating_sub(SOCKETS_AT_ONCE);
    let kinds =
        (warming.to_visit.drain(rest..)).filter_map(|key| sockets.get(key)?.prefetch(engine));
    let chosen = kinds.max_by_key(|it| (it.protocol == Protocol::Tcp) == warming.favours_tcp);
    warming.exchange = chosen.or(warming.exchange);
    warming.exchange
}

impl Section {
    /// For a call that has found nothing to do.
    #[inline]
    pub(super) fn keep_warm(&mut self) {
        if self.engine.now >= self.warming.due {
            self.warm_if_quiet();
        }
    }

    #[inline(never)]
    fn warm_if_quiet(&mut self) {
        self.warming.due = self.engine.last_traffic() + INTERVAL;
        if self.engine.now >= self.warming.due {
            self.warming.due = self.engine.now + INTERVAL;
            let exchange = visit_some(self);
            self.rehearse(exchange);
        }
    }

    /// For a send with the warm-up flag.
    pub(crate) fn warm_socket(&mut self, key: SocketKey) {
        self.drive();
        let exchange = self.sockets[key].prefetch(&self.engine);
        self.rehearse(exchange);
    }

    fn rehearse(&mut self, exchange: Option<Exchange>) {
        let Some(exchange) = exchange else { return };
        let stage = self.warming.stage.take();
        let Some((mut stage, mut pairs)) = stage.or_else(|| build_stage(&self.engine)) else {
            return;
        };
        let pair = &mut pairs[usize::from(exchange.protocol == Protocol::Udp)];
        // SAFETY: the stage is ours alone, and an exchange on it never gives the lock up.
        let real = unsafe { self.guard.replace(&raw mut *stage) };
        let outcome = self.answer(pair[0], exchange);
        // SAFETY: it is the shard of the lock that we hold.
        unsafe { self.guard.replace(real) };
        pair.reverse();
        self.engine.links.warm_devices();
        match outcome {
            Ok(has_read) => {
                self.warming.rehearsals += u64::from(has_read);
                self.warming.stage = Some((stage, pairs));
            }
            Err(stop) => {
                tracing::warn!("warming has stopped: its own exchange failed with {stop:?}");
                self.warming.due = NEVER;
            }
        }
    }

    /// Reads what has come to one of the stage's sockets, and sends a message from it. Says whether
    /// a whole message had come, as it has in every rehearsal but the first.
    fn answer(&mut self, key: SocketKey, exchange: Exchange) -> Outcome<bool> {
        let (socket, engine) = self.socket(key);
        socket.imitate(engine, exchange);
        let read = match self.transfer(key, Some(MSG_DONTWAIT)) {
            Err(Stop::Errno(Errno::AGAIN)) => 0,
            read => read?,
        };
        self.transfer(key, None)?;
        while self.sockets[key].has_notices() {
            self.transfer(key, Some(MSG_ERRQUEUE))?;
        }
        self.engine.stack.catch_up();
        self.dispatch();
        self.engine.links.take_news();
        self.take_unused();
        Ok(read == MESSAGE_LENGTH)
    }

    /// Receives with these flags, or else sends.
    fn transfer(&mut self, key: SocketKey, receive: Option<c_int>) -> Outcome<usize> {
        let (mut data, mut control) = ([0_u8; MESSAGE_LENGTH], [0_u8; 128]);
        let mut buffer = iovec {
            iov_base: data.as_mut_ptr().cast(),
            iov_len: data.len(),
        };
        let header = msghdr {
            msg_name: ptr::null_mut(),
            msg_namelen: 0,
            msg_iov: &mut buffer,
            msg_iovlen: 1,
            msg_control: control.as_mut_ptr().cast(),
            msg_controllen: receive.map_or(0, |_| control.len()),
            msg_flags: 0,
        };
        let (socket, engine) = self.socket(key);
        if let Some(length) =
            receive.and_then(|it| socket.receive_at_once(engine, &mut data, it, drop))
        {
            return Ok(length);
        }
        // SAFETY: the buffers outlive the message.
        let mut message = unsafe { Message::new(header) }?;
        match receive {
            Some(flags) => self.receive(key, &mut message, flags),
            None => self.send(key, &message, MSG_DONTWAIT),
        }
    }
}
