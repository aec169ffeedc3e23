//! The host's firewall as we last read it, and whether flows are *screened*: started by the kernel,
//! and taken from it one by one once the rules are sure to pass the rest of their packets.

use std::os::fd::{AsRawFd, RawFd};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use libc::{POLLIN, pollfd};
use rustix::io::Errno;
use sidewire_control::{Reason, Unavailable, settings};
use sidewire_engine::clock;
use sidewire_host::Interface;
use sidewire_host::conntrack::Conntrack;
use sidewire_host::firewall::{Objection, Rules, Watcher};
use sidewire_stack::Instant;
use sidewire_sys::kernel;

use super::{Network, too_few_descriptors};

/// How often we look for the changes that the kernel does not announce.
pub const FIREWALL_POLL_INTERVAL: Duration = Duration::from_millis(500);
/// A firewall that is being reloaded has no rules for a moment. Screening is right even then, so
/// it ends only when there have been none for this long.
const CALM: Duration = Duration::from_secs(1);

/// Shared, so that the service thread can read a large ruleset without the home lock.
#[derive(Clone)]
pub struct SharedWatcher(Arc<Mutex<Watcher>>);

impl SharedWatcher {
    pub fn get(&self) -> MutexGuard<'_, Watcher> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

pub(super) struct Firewall {
    watcher: Option<SharedWatcher>,
    rules: Result<Rules, Errno>,
    /// Opened for the first rule that has flows tracked.
    conntrack: Result<Conntrack, Errno>,
    screening: Screening,
    /// What a packet's priority changes, on the first interface that we may serve where it matters.
    effect_of_priority: Option<Objection>,
    next_poll: Instant,
}

impl Firewall {
    pub(super) fn rules(&self) -> &Result<Rules, Errno> {
        &self.rules
    }

    pub(super) fn conntrack(&self) -> &Result<Conntrack, Errno> {
        &self.conntrack
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Screening {
    Off,
    On,
    /// The rules have gone.
    Until(Instant),
}

impl Default for Firewall {
    fn default() -> Self {
        Self {
            watcher: None,
            rules: Ok(Rules::default()),
            conntrack: Err(Errno::NOTCONN),
            screening: Screening::Off,
            effect_of_priority: None,
            next_poll: Instant::default(),
        }
    }
}

fn has_net_admin() -> bool {
    rustix::thread::capabilities(None).is_ok_and(|it| {
        it.effective
            .contains(rustix::thread::CapabilitySet::NET_ADMIN)
    })
}

impl Network {
    #[inline]
    pub fn screens(&self) -> bool {
        self.firewall.screening != Screening::Off
    }

    /// Brings the rules up to date for a new socket, and fails if they cannot be obeyed.
    pub(super) fn check_firewall(&mut self) -> Result<(), Reason> {
        match self.firewall.watcher.clone() {
            // A process that skips the rules needs them only to adopt, and may never be able to.
            None if self.firewall.rules.is_err()
                && !settings::current().obeys_firewall()
                && !has_net_admin() => {}
            None => self.open_watcher()?,
            // The kernel judges a screened flow's start by its own rules, however old ours are.
            Some(_) if self.screens() && self.raw.is_some() => {}
            Some(watcher) => self.reread_if_changed(&watcher, self.raw.is_none()),
        }
        match self.firewall.rules {
            Err(errno)
                if settings::current().obeys_firewall() && self.firewall.watcher.is_none() =>
            {
                // A missing device is the first thing to put right.
                Err((self.unavailability()).unwrap_or(Unavailable::Firewall(errno).into()))
            }
            _ => Ok(()),
        }
    }

    /// Says whether the host has got its first rules while the process was stopped.
    #[cold]
    pub fn has_missed_first_rules(&mut self) -> bool {
        let Some(watcher) = self.firewall.watcher.clone().filter(|_| !self.screens()) else {
            return false;
        };
        self.reread_if_changed(&watcher, true);
        self.screens()
    }

    fn reread_if_changed(&mut self, watcher: &SharedWatcher, polls: bool) {
        let mut watcher = watcher.get();
        if watcher.take_notices() || polls && watcher.has_unannounced_changes() {
            self.set_rules(watcher.read());
        }
    }

    fn open_watcher(&mut self) -> Result<(), Reason> {
        self.routing.check_namespace()?;
        let rules = match Watcher::open() {
            Err(errno @ (Errno::MFILE | Errno::NFILE)) => {
                return Err(too_few_descriptors(errno).into());
            }
            Err(errno) => Err(errno),
            Ok(mut watcher) => {
                let rules = watcher.read();
                self.firewall.watcher = Some(SharedWatcher(Arc::new(watcher.into())));
                rules
            }
        };
        self.set_rules(rules);
        Ok(())
    }

    fn set_rules(&mut self, rules: Result<Rules, Errno>) {
        let was_screening = self.screens();
        self.firewall.rules = rules;
        if self.tracks(false) || self.tracks(true) {
            self.open_conntrack();
        }
        if let (Ok(conntrack), Ok(rules)) = (&self.firewall.conntrack, &self.firewall.rules)
            && let Err(errno) = conntrack.follow_updates(rules.reads_marks())
        {
            tracing::warn!("conntrack will not announce changed marks: {errno}");
        }
        self.review_screening();
        if was_screening || self.screens() {
            self.doubt_everything();
        }
    }

    pub(super) fn tracks(&self, ipv6: bool) -> bool {
        (self.firewall.rules.as_ref()).is_ok_and(|rules| rules.tracks(ipv6))
    }

    pub(super) fn open_conntrack(&mut self) {
        if self.firewall.conntrack.is_err() && self.routing.check_namespace().is_ok() {
            self.firewall.conntrack = Conntrack::open();
        }
    }

    /// For when the rules or the interfaces have changed.
    pub(super) fn review_screening(&mut self) {
        let settings = settings::current();
        let may_serve = |interface: &&Interface| {
            let is_chosen = settings.interface().is_none_or(|it| it == interface.name);
            is_chosen && interface.eligibility().is_ok()
                || self.position_of(interface.index).is_some()
        };
        let mut served = self.routing.interfaces.iter().filter(may_serve);
        let obeyed = (self.firewall.rules.as_ref().ok()).filter(|_| settings.obeys_firewall());
        let effect =
            (served.clone().filter(|it| it.up)).find_map(|it| obeyed?.effect_of_priority(it));
        let applies = settings.obeys_firewall()
            && match &self.firewall.rules {
                Ok(rules) => served.any(|interface| rules.apply_to(interface)),
                Err(_) => true,
            };
        let now = clock::now();
        let screening = match self.firewall.screening {
            _ if applies => Screening::On,
            Screening::On => Screening::Until(now + CALM),
            Screening::Until(end) if now < end => Screening::Until(end),
            Screening::Until(_) | Screening::Off => Screening::Off,
        };
        if self.screens() != (screening != Screening::Off) {
            tracing::info!(screens = applies, "the host's firewall has changed");
            self.doubt_everything();
        }
        self.firewall.screening = screening;
        if effect.is_some() && !self.heeds_priority() {
            self.doubt_everything();
        }
        self.firewall.effect_of_priority = effect;
    }

    pub fn heeds_priority(&self) -> bool {
        self.firewall.effect_of_priority.is_some()
    }

    /// Fails if the socket has a priority that matters: our frames all leave as if it were 0.
    pub fn check_priority(&self, fd: RawFd) -> Result<(), Reason> {
        match &self.firewall.effect_of_priority {
            Some(effect) if kernel::int_option(fd, libc::SOL_SOCKET, libc::SO_PRIORITY) != 0 => {
                Err(Reason::Priority(effect.clone()))
            }
            _ => Ok(()),
        }
    }

    /// Lists what becomes readable when the rules change, or someone changes a conntrack entry.
    pub fn watch_firewall(&self, list: &mut Vec<pollfd>) {
        let entry = |fd: std::os::fd::BorrowedFd<'_>| kernel::poll_entry(fd.as_raw_fd(), POLLIN);
        if let Some(watcher) = &self.firewall.watcher {
            list.extend(watcher.get().descriptors().map(entry));
        }
        let conntrack = self.firewall.conntrack.iter();
        list.extend(conntrack.map(|it| entry(it.changes_descriptor())));
    }

    pub fn watcher(&self) -> Option<SharedWatcher> {
        self.firewall.watcher.clone()
    }

    pub fn next_firewall_poll(&self) -> Instant {
        self.firewall.next_poll
    }

    /// Plans the next poll, and says whether the last reading failed in a way that may pass.
    pub fn begin_firewall_poll(&mut self, now: Instant) -> bool {
        self.firewall.next_poll = now + FIREWALL_POLL_INTERVAL;
        let error = self.firewall.rules.as_ref().err();
        error.is_some_and(|&it| !matches!(it, Errno::TOOBIG | Errno::BADMSG))
    }

    pub fn end_screening_if_calm(&mut self) {
        if matches!(self.firewall.screening, Screening::Until(_)) {
            self.review_screening();
        }
    }

    /// Ignores the rules if their watcher was replaced while they were read.
    pub fn take_rules(&mut self, watcher: &SharedWatcher, rules: Result<Rules, Errno>) {
        let current = self.firewall.watcher.as_ref();
        if current.is_some_and(|current| Arc::ptr_eq(&current.0, &watcher.0)) {
            self.set_rules(rules);
        }
    }

    pub fn follow_conntrack(&mut self, ready: impl Fn(i32) -> bool) {
        if let Ok(conntrack) = &self.firewall.conntrack
            && ready(conntrack.changes_descriptor().as_raw_fd())
        {
            match conntrack.changed() {
                Some(flows) => self.doubts.add_flows(flows),
                None => self.doubt_everything(),
            }
        }
    }
}
