//! *Strays* are the frames that we still get of a flow that has gone to the kernel.

use std::mem;
use std::time::Duration;

use sidewire_engine::clock::{self, NEVER};
use sidewire_engine::{Engine, Holder, service};
use sidewire_stack::{Instant, Opening};

use super::Network;
use super::leases::Lease;

/// How long frames may still reach us after their flow rule has gone.
const STRAGGLERS: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(super) struct Strays {
    /// Until when frames for no socket of ours go to the kernel.
    until: Option<Instant>,
    /// Until then too, flows are going to the kernel that conntrack does not know. A window probe
    /// or a straggler of our making would give one an entry, and so a way past the rules.
    is_quiet: bool,
}

impl Strays {
    pub(super) fn is_quiet(&self) -> bool {
        self.is_quiet
    }
}

impl Network {
    /// Gives a flow to the kernel, and passes on the frames of it that we still get. A process that
    /// has lost the right to remove flow rules passes them on for as long as it lives.
    pub fn surrender(&mut self, engine: &mut dyn Holder, lease: Lease) {
        engine.stack.divert_strays(true);
        let until = if sidewire_host::capabilities().net_admin {
            if let Lease::Port(port) = &lease {
                self.leave_time_waits_on(engine, port.address().port());
            }
            self.retire_lease(engine, lease);
            clock::now() + STRAGGLERS
        } else {
            mem::forget(lease);
            NEVER
        };
        if self.strays.until.is_none() {
            service::nudge();
        }
        self.strays.until = self.strays.until.max(Some(until));
    }

    /// For a hand-back that must leave it to the rules whether a flow goes on.
    pub fn keep_quiet(&mut self, engine: &mut Engine) {
        if self.screens() {
            self.surrender(engine, Lease::None);
            self.strays.is_quiet = true;
        }
    }

    #[cold]
    pub fn pass_on_strays(&mut self, engine: &mut Engine) {
        while let Some(packet) = engine.stack.poll_stray() {
            self.make_way_for(engine, &packet);
            // Through loopback, a flow's start would escape the rules for its interface.
            let is_quiet = self.strays.is_quiet;
            let passes = match Opening::of(&packet).filter(|_| self.screens()) {
                Some(opening) if opening.is_tcp || is_quiet => self.admits_stray(opening),
                _ => !is_quiet,
            };
            if passes {
                self.inject(&packet);
            }
        }
    }

    /// Says when to come again. Until a turn after the deadline has emptied the queues, a straggler
    /// may still be waiting there, however late we are.
    pub fn end_strays_if_due(&mut self, engine: &mut Engine) -> Instant {
        if self
            .strays
            .until
            .take_if(|it| engine.was_emptied_after(*it))
            .is_some()
        {
            self.strays.is_quiet = false;
            engine.stack.divert_strays(false);
        }
        self.strays.until.unwrap_or(NEVER)
    }

    pub(super) fn inject(&self, packet: &[u8]) {
        if let Some((sender, _)) = &self.raw {
            sender.inject(packet);
        }
    }
}
