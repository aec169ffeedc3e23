//! A device's flow rules, which all of its wires share. Receiving and sending never come here.
//!
//! A flow is captured by a wire's packet socket, and hidden from the kernel just after. The
//! `Classifier` does both where it can be had. Otherwise a `PortFilter` and a `Matcher` capture
//! it, and the nftables `Table` hides it.

use std::os::fd::RawFd;
use std::sync::Arc;
use std::time::Duration;

use rustix::io::Errno;
use rustix::thread::{MembarrierCommand, membarrier};
use sidewire_host::Interface;

use super::classifier::Classifier;
use super::filter::PortFilter;
use super::matcher::{Change, Changes, Matcher};
use super::programs::MOST_WIRES;
use super::socket::PacketSocket;
use super::table::{self, Table};
use crate::Gaps;
use crate::headers::UDP;
use crate::softnic::flow_table::{Action, FlowTable, Rule};
use crate::softnic::pattern::{Field, Pattern};

pub(in crate::softnic) struct Steering {
    /// The interface's name, as last heard.
    name: String,
    index: u32,
    classifier: Option<Classifier>,
    /// `None` until a flow needs it, and again once it hides only flows that were released.
    table: Option<Table>,
    rules: FlowTable,
    /// In the order of their numbers.
    wires: Vec<Member>,
}

/// What is needed of a wire to steer flows to it.
struct Member {
    number: u8,
    socket: Arc<PacketSocket>,
    /// The socket's filter is the classifier's, and not `filter`.
    is_exact: bool,
    filter: PortFilter,
    changes: Arc<Changes>,
    rules: usize,
}

impl Steering {
    pub(in crate::softnic) fn new(interface: &Interface) -> Self {
        Self {
            name: interface.name.clone(),
            index: interface.index,
            classifier: None,
            table: None,
            rules: FlowTable::default(),
            wires: Vec::new(),
        }
    }

    /// Gives a socket that is not yet bound its filter, and its wire a number.
    pub(super) fn join(&mut self, socket: &Arc<PacketSocket>) -> Result<(u8, Matcher), Errno> {
        let number = self.wires.last().map_or(0, |last| last.number + 1);
        if number == MOST_WIRES {
            return Err(Errno::NOSPC);
        }
        if number > 0 {
            socket.share_timestamps()?;
        }
        match &self.classifier {
            Some(classifier) => classifier.filter(socket, number)?,
            None if number > 0 => {}
            None => {
                self.classifier = Classifier::open(socket, self.index)?;
                if self.classifier.is_none() {
                    self.table = Some(Table::new(&self.name)?);
                }
            }
        }
        let member = Member {
            number,
            socket: Arc::clone(socket),
            is_exact: self.classifier.is_some(),
            filter: PortFilter::default(),
            changes: Arc::default(),
            rules: 0,
        };
        if !member.is_exact {
            socket.set_filter(&member.filter.program())?;
            member.changes.post(0, Change::Start(self.rules.clone()));
        }
        let matcher = Matcher::new(number, Arc::clone(&member.changes));
        self.wires.push(member);
        Ok((number, matcher))
    }

    pub(super) fn leave(&mut self, wire: u8) {
        self.wires.retain(|member| member.number != wire);
        if self.wires.is_empty() {
            (self.classifier, self.table) = (None, None);
        }
    }

    pub(in crate::softnic) fn has_rules_for(&self, wire: u8) -> bool {
        let mut wires = self.wires.iter();
        wires.any(|member| member.number == wire && member.rules > 0)
    }

    /// Without the classifier, capturing and hiding are two steps. A frame for a TCP port that
    /// arrives between them is lost, since the kernel would answer it with a reset. Any other
    /// goes to both us and the kernel, since its sender may never send it again.
    pub(in crate::softnic) fn attach(&mut self, rule: &Rule) -> Result<(), Errno> {
        if let Some(classifier) = self.classifier_for(rule) {
            return classifier.insert(rule).map(|()| self.publish(rule));
        }
        self.admit(rule)?;
        let attached = if is_for_a_running_flow(&rule.pattern) {
            self.publish(rule);
            self.hide(rule).inspect_err(|_| self.withdraw(rule))
        } else {
            self.hide(rule).map(|()| self.publish(rule))
        };
        attached.inspect_err(|_| self.stop_admitting(rule))
    }

    /// Undoes the steps of `attach`, last first.
    pub(in crate::softnic) fn detach(&mut self, rule: &Rule) {
        if let Some(classifier) = self.classifier_for(rule) {
            classifier.remove(rule);
            return self.withdraw(rule);
        }
        if is_for_a_running_flow(&rule.pattern) {
            self.reveal(rule);
            self.withdraw(rule);
        } else {
            self.withdraw(rule);
            self.reveal(rule);
        }
        self.stop_admitting(rule);
    }

    pub(in crate::softnic) fn anchors(&self) -> Vec<RawFd> {
        let link = self.classifier.as_ref().map(Classifier::anchor);
        (link
            .into_iter()
            .chain(self.table.as_ref().map(Table::anchor)))
        .collect()
    }

    pub(in crate::softnic) fn gaps(&self) -> Gaps {
        let has_table = self.wires.iter().any(|member| !member.is_exact);
        Gaps {
            while_steering: has_table,
            after_rename: has_table && table::follows_names(),
            ..Gaps::default()
        }
    }

    pub(in crate::softnic) fn follow_rename(&mut self, name: &str) -> Result<(), Errno> {
        name.clone_into(&mut self.name);
        let table = self.table.as_mut();
        table.map_or(Ok(()), |table| table.follow_rename(name))
    }

    fn classifier_for(&mut self, rule: &Rule) -> Option<&mut Classifier> {
        self.classifier.as_mut().filter(|_| Classifier::takes(rule))
    }

    /// Tells the matchers of a new rule: the wire that gains frames before those that lose them.
    fn publish(&mut self, rule: &Rule) {
        self.rules.insert(rule);
        let owner = owner_of(&mut self.wires, rule);
        owner.rules += 1;
        owner.post(Change::Insert(*rule));
        if rule.action.trap
            && self
                .rivals_of(rule)
                .any(|it| it.rank() > rule.action.rank())
        {
            self.wait_for_frames_in_flight();
        }
        self.post_to_others(rule, Change::Insert);
    }

    /// The reverse of `publish`, so again no wire loses frames before another gains them.
    fn withdraw(&mut self, rule: &Rule) {
        self.rules.remove(rule);
        self.post_to_others(rule, Change::Remove);
        if self.rivals_of(rule).next().is_some() {
            self.wait_for_frames_in_flight();
        }
        let owner = owner_of(&mut self.wires, rule);
        owner.rules -= 1;
        owner.post(Change::Remove(*rule));
    }

    /// Other wires' rules for the same frames, or for those and more.
    fn rivals_of(&self, rule: &Rule) -> impl Iterator<Item = Action> {
        let matching = self.rules.actions(&rule.pattern.value);
        matching.filter(|it| it.wire != rule.action.wire)
    }

    fn post_to_others(&self, rule: &Rule, change: fn(Rule) -> Change) {
        let others = self.wires.iter().filter(|it| it.number != rule.action.wire);
        others.for_each(|member| member.post(change(*rule)));
    }

    /// The kernel hands a frame to one socket after another. Without this wait, a frame could pass
    /// the gaining wire before the change and the losing one after it, and neither would take it.
    /// The global barrier is an RCU grace period, which takes milliseconds.
    fn wait_for_frames_in_flight(&self) {
        let has_matchers = self.wires.iter().any(|member| !member.is_exact);
        // A kernel with `nohz_full` processors refuses it.
        if has_matchers && membarrier(MembarrierCommand::Global).is_err() {
            let pause = Duration::from_millis(10).try_into().unwrap_or_default();
            let _ = rustix::thread::nanosleep(&pause);
        }
    }

    fn hide(&mut self, rule: &Rule) -> Result<(), Errno> {
        if !rule.action.trap {
            return Ok(());
        }
        let table = match &mut self.table {
            Some(table) => table,
            None => self.table.insert(Table::new(&self.name)?),
        };
        table.hide(&rule.pattern)
    }

    fn reveal(&mut self, rule: &Rule) {
        if let Some(table) = self.table.as_mut().filter(|_| rule.action.trap) {
            table.reveal(&rule.pattern);
            self.table.take_if(|table| table.hides_only_leftovers());
        }
    }

    /// Widens the socket's filter to let the rule's frames in.
    fn admit(&mut self, rule: &Rule) -> Result<(), Errno> {
        let owner = owner_of(&mut self.wires, rule);
        // A socket has one filter, and only one that admits everything covers the classifier's too.
        if self.classifier.is_some() && !owner.filter.admits_everything() {
            owner.is_exact = false;
            owner.post(Change::Start(self.rules.clone()));
            owner.filter.insert(None);
            let widened = owner.update_filter(true);
            widened.inspect_err(|_| _ = owner.filter.remove(None))?;
        }
        let changed = match connection_port(&rule.pattern) {
            Some(port) => owner.filter.insert_connection(port),
            None => owner.filter.insert(rule.pattern.destination_port()),
        };
        let updated = owner.update_filter(changed);
        updated.inspect_err(|_| self.stop_admitting(rule))
    }

    /// A filter that stays too wide only costs time.
    fn stop_admitting(&mut self, rule: &Rule) {
        let owner = owner_of(&mut self.wires, rule);
        if let Some(port) = connection_port(&rule.pattern) {
            return owner.filter.remove_connection(port);
        }
        let changed = owner.filter.remove(rule.pattern.destination_port());
        let _ = owner.update_filter(changed);
    }
}

impl Member {
    /// The change applies to the frames that arrive from now on.
    fn post(&self, change: Change) {
        if !self.is_exact {
            self.changes.post(self.socket.statistics().slots, change);
        }
    }

    fn update_filter(&mut self, changed: bool) -> Result<(), Errno> {
        if !changed {
            return Ok(());
        }
        let result = self.socket.set_filter(&self.filter.program());
        result.inspect_err(|_| self.filter.invalidate())
    }
}

/// A queue pair cannot be destroyed while it has rules, so the rule's wire is there.
fn owner_of<'a>(wires: &'a mut [Member], rule: &Rule) -> &'a mut Member {
    &mut wires[wires.partition_point(|member| member.number < rule.action.wire)]
}

/// Its frames may be flowing already, as those of a TCP port that nobody listens on are not.
fn is_for_a_running_flow(pattern: &Pattern) -> bool {
    let is_udp = pattern.value.get(Field::Protocol) == [UDP];
    is_udp || pattern.is_for_a_group() || pattern.names_a_remote_end()
}

/// The local port, if the pattern is for one remote end.
fn connection_port(pattern: &Pattern) -> Option<u16> {
    let port = pattern.destination_port();
    port.filter(|_| pattern.names_a_remote_end())
}
