//! Learning which one-shot members have fired while the kernel had them.

use std::collections::{BTreeSet, HashMap};

use super::ONE_SHOT;
use crate::events;
use crate::runtime::Runtime;
use crate::table::{SetKey, SocketKey};

impl Runtime {
    /// For sockets that are about to be accelerated, which must not be armed again by it.
    pub(crate) fn learn_fired_one_shots(&mut self, keys: &[SocketKey]) {
        let memberships = keys
            .iter()
            .flat_map(|&key| &self.sockets[key].file.memberships);
        let one_shots =
            memberships.filter(|at| self.sets[at.set].members[at.index].events & ONE_SHOT != 0);
        for set in one_shots.map(|at| at.set).collect::<BTreeSet<SetKey>>() {
            let set = &mut self.sets[set];
            let entries = super::listing::entries(set.file.fd()).into_iter();
            let entries: HashMap<_, _> = entries.map(|entry| (entry.fd, entry.events)).collect();
            for (_, member) in set
                .members
                .iter_mut()
                .filter(|(_, member)| member.place == super::Place::Kernel)
            {
                // The kernel adds these to every entry, and clears them when a one-shot fires.
                member.armed = entries
                    .get(&member.fd)
                    .is_none_or(|wanted| wanted & events::UNASKED != 0);
            }
        }
    }
}
