//! A socket that is bound to the wildcard also hears the groups that others have joined, through
//! the kernel. Its own groups would overtake those, so they go through the kernel too.

use std::net::IpAddr;

use rustix::io::Errno;
use sidewire_stack::Channel;

use crate::runtime::Runtime;
use crate::socket::Socket;
use crate::table::SocketKey;

/// A look takes four system calls. A prime, so that no regular pattern hides a group for ever.
const PAUSE: u8 = 61;

#[derive(Default)]
pub(super) struct Overheard {
    pub(super) group: Option<IpAddr>,
    /// Datagrams of the kernel's to let by before the next look.
    to_skip: u8,
}

impl Runtime {
    /// For when the kernel's half has a datagram.
    pub(in crate::socket) fn notice_overhearing(&mut self, key: SocketKey) -> Result<(), Errno> {
        let socket = &mut self.sockets[key];
        let Some(datagram) = socket.datagram() else {
            return Ok(());
        };
        if !datagram.channels.has_feeds() || !datagram.claim.binding.address.ip().is_unspecified() {
            return Ok(());
        }
        let to_skip = &mut datagram.channels.overheard.to_skip;
        let is_due = *to_skip == 0;
        *to_skip = if is_due { PAUSE } else { *to_skip } - 1;
        let found = match is_due.then(|| socket.peek_at_destination()) {
            None | Some(Err(Errno::AGAIN)) => None,
            Some(found) => found?.filter(IpAddr::is_multicast),
        };
        let (Some(group), Some(datagram)) = (found, socket.datagram()) else {
            return Ok(());
        };
        let interfaces: Vec<u32> = self.network.interface_indices().collect();
        let mut channels = interfaces
            .into_iter()
            .map(|interface| Channel { interface, group });
        // With no subscriber, it is left from a membership that has ended.
        if datagram.channels.joined.keys().all(|it| it.group != group)
            && channels.any(|it| self.network.has_subscriber(it))
        {
            datagram.channels.overheard.group = Some(group);
            self.follow_groups(key, None);
        }
        Ok(())
    }

    /// For when the program has set a multicast option, which may have put an end to it.
    pub(super) fn reconsider_overhearing(&mut self, key: SocketKey) {
        if let Some(datagram) = self.sockets.get_mut(key).and_then(Socket::datagram)
            && std::mem::take(&mut datagram.channels.overheard)
                .group
                .is_some()
        {
            self.follow_groups(key, None);
        }
    }
}
