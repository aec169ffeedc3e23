//! When the service thread audits, and what else it learns from the host.

use std::os::fd::AsRawFd;
use std::time::Duration;

use libc::pollfd;
use sidewire_engine::clock::{self, NEVER};
use sidewire_network::{Doubts, FIREWALL_POLL_INTERVAL, Network};
use sidewire_stack::Instant;

use crate::process::{GENTLE, Rejected};
use crate::section::Section;

/// After an audit, so that a script of many rules costs a few audits and not one for each.
const REST: Duration = Duration::from_millis(50);

#[derive(Default)]
pub(super) struct Auditor {
    rests_until: Instant,
}

impl Auditor {
    /// Does what is due, after a sleep on `list`. Says when to come again at the latest.
    pub(super) fn attend(&mut self, section: &mut Section, list: &[pollfd]) -> Instant {
        let ready = |fd| list.iter().any(|it| it.fd == fd && it.revents != 0);
        let (mut next, udp_ports) = section.process().network().0.find_unsteerable(ready);
        if !udp_ports.is_empty() {
            section.process().follow_unsteerable_datagrams(&udp_ports);
        }
        next = next.min(follow_firewall(section, ready));
        next = next.min(section.process().slowly(None, Network::end_last_acks));
        next = next.min(section.process().network().0.find_detours(ready));
        next = next.min(section.process().tend_frozen_sockets(ready));
        next = next.min(section.process().keep_deadlines());
        if self.due(section) <= clock::now() {
            let doubts = section.process().network().0.take_doubts();
            audit(section, &doubts);
            self.rests_until = clock::now() + REST;
        }
        section.engine.now = clock::now();
        next.min(self.due(section))
    }

    fn due(&self, section: &mut Section) -> Instant {
        section
            .process()
            .network()
            .0
            .audit_due()
            .max(self.rests_until)
    }
}

/// Reads the rules again if they have changed. Says when to come again.
fn follow_firewall(section: &mut Section, ready: impl Fn(i32) -> bool) -> Instant {
    let (process, now) = (section.process(), clock::now());
    let Some(watcher) = process.network().0.watcher() else {
        return NEVER;
    };
    process.engine.now = now;
    if process.engine.activity().is_service_overdue(now) {
        process.recover_from_stop();
    }
    process.expect_service_by(now + 2 * FIREWALL_POLL_INTERVAL);
    let network = process.network().0;
    let is_announced = (watcher.get().descriptors()).any(|fd| ready(fd.as_raw_fd()));
    let mut has_changed = is_announced && watcher.get().take_notices();
    if !has_changed && now >= network.next_firewall_poll() {
        has_changed = network.begin_firewall_poll(now)
            || section.polling(|| watcher.get().has_unannounced_changes());
        section.process().network().0.end_screening_if_calm();
    }
    if has_changed {
        // Unless flows are screened, a new one must not start before the rules are known.
        let rules = match section.process().network().0.screens() {
            true => section.polling(|| watcher.get().read()),
            false => watcher.get().read(),
        };
        section.process().network().0.take_rules(&watcher, rules);
    }
    let network = section.process().network().0;
    network.follow_conntrack(ready);
    network.next_firewall_poll()
}

/// The program's threads get their turn between any two sockets.
fn audit(section: &mut Section, doubts: &Doubts) {
    let gentle_until = clock::now() + GENTLE;
    let mut rejected: Vec<Rejected> = Vec::new();
    for key in section.process().begin_audit(doubts) {
        rejected.extend(section.process().audit_socket(key, doubts));
        section.yield_lock();
    }
    let mut rejected = rejected.into_iter();
    while clock::now() < gentle_until
        && let Some(next) = rejected.next()
    {
        section.process().suspend_rejected(vec![next]);
        section.yield_lock();
    }
    // Only now, since the program may have closed any of the connections above.
    for orphan in section.engine.stack.orphans() {
        section.process().audit_orphan(orphan, doubts);
        if clock::now() < gentle_until {
            section.yield_lock();
        }
    }
    if rejected.len() > 0 {
        // What the devices keep for them meanwhile comes too late to be passed on.
        let (network, engine) = section.process().network();
        network.keep_quiet(engine);
        section.process().suspend_rejected(rejected.collect());
    }
}
