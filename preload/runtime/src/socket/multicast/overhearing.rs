//! A socket that is bound to the wildcard also hears the groups that others have joined, through
//! the kernel. Its own groups would overtake those, so they go through the kernel too.

use std::net::IpAddr;

use rustix::io::Errno;
use sidewire_engine::Engine;

use crate::socket::{Manager, Socket};

/// A look takes four system calls. A prime, so that no regular pattern hides a group for ever.
const PAUSE: u8 = 61;

#[derive(Default)]
pub(super) struct Overheard {
    group: Option<IpAddr>,
    /// Datagrams of the kernel's to let by before the next look.
    to_skip: u8,
    /// The socket's feeds have yet to follow.
    is_new: bool,
}

impl Overheard {
    pub(super) fn group(&self) -> Option<IpAddr> {
        self.group
    }
}

impl Socket {
    /// For when the kernel's half has a datagram.
    pub(in crate::socket) fn notice_overhearing(
        &mut self,
        engine: &mut Engine,
    ) -> Result<(), Errno> {
        let Some(datagram) = self.datagram() else {
            return Ok(());
        };
        if !datagram.channels.has_feeds() || !datagram.claim.binding.address.ip().is_unspecified() {
            return Ok(());
        }
        let to_skip = &mut datagram.channels.overheard.to_skip;
        let is_due = *to_skip == 0;
        *to_skip = if is_due { PAUSE } else { *to_skip } - 1;
        let found = match is_due.then(|| self.peek_at_destination()) {
            None | Some(Err(Errno::AGAIN)) => None,
            Some(found) => found?.filter(IpAddr::is_multicast),
        };
        let (Some(group), Some(datagram)) = (found, self.datagram()) else {
            return Ok(());
        };
        let interfaces = engine.links.routing().interfaces.clone();
        // With no subscriber, it is left from a membership that has ended.
        if datagram.channels.joined.keys().all(|it| it.group != group)
            && interfaces
                .iter()
                .any(|it| engine.links.has_subscriber(it.index, group))
        {
            (
                datagram.channels.overheard.group,
                datagram.channels.overheard.is_new,
            ) = (Some(group), true);
            self.refer(engine);
        }
        Ok(())
    }
}

impl Manager<'_> {
    pub(in crate::socket) fn follow_overheard_group(&mut self) {
        let datagram = self.socket.datagram();
        if datagram.is_some_and(|it| std::mem::take(&mut it.channels.overheard.is_new)) {
            self.follow_groups(None);
        }
    }

    /// For when the program has set a multicast option, which may have put an end to it.
    pub(super) fn reconsider_overhearing(&mut self) {
        if let Some(datagram) = self.socket.datagram()
            && std::mem::take(&mut datagram.channels.overheard)
                .group
                .is_some()
        {
            self.follow_groups(None);
        }
    }
}
