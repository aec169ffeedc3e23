//! `epoll_ctl`, and moving members between the kernel's set and ours as their sockets change hands.

use std::mem;
use std::os::fd::RawFd;

use libc::{EPOLL_CTL_ADD, EPOLL_CTL_DEL, EPOLL_CTL_MOD, c_int};
use rustix::io::Errno;
use sidewire_sys::kernel;

use super::{EDGE, EXCLUSIVE, Member, Membership, ONE_SHOT, Place, TAG};
use crate::events;
use crate::outcome::{Outcome, Stop};
use crate::runtime::Runtime;
use crate::socket::Role;
use crate::table::{self, Key, SetKey};

const WITH_EXCLUSIVE: u32 = (libc::EPOLLIN | libc::EPOLLOUT | libc::EPOLLWAKEUP) as u32
    | events::UNASKED
    | EDGE
    | EXCLUSIVE;

impl Runtime {
    pub(crate) fn epoll_control(
        &mut self,
        set_fd: RawFd,
        operation: c_int,
        fd: RawFd,
        (events, data): (u32, u64),
    ) -> Outcome<()> {
        let key = table::get(fd).ok_or(Stop::Kernel)?;
        let set = self.set_at(set_fd, fd)?;
        let exclusive = events & EXCLUSIVE != 0;
        let never_exclusive = operation == EPOLL_CTL_MOD || matches!(key, Key::Set(_));
        if key == Key::Set(set) || exclusive && (never_exclusive || events & !WITH_EXCLUSIVE != 0) {
            return Err(Errno::INVAL.into());
        }
        match (operation, self.membership(set, key, fd)) {
            (EPOLL_CTL_ADD, None) => self.add_member(set, key, fd, events, data),
            // The kernel knows best: the program may have closed or deleted it by an inline call.
            (EPOLL_CTL_ADD, Some(old)) if self.member(old).place == Place::Kernel => {
                self.add_member(set, key, fd, events, data)?;
                self.remove_member(old);
                Ok(())
            }
            (EPOLL_CTL_ADD, Some(_)) => Err(Errno::EXIST.into()),
            (EPOLL_CTL_MOD, Some(membership)) => self.modify_member(membership, events, data),
            (EPOLL_CTL_DEL, Some(membership)) => {
                let _ = self.tell_kernel(membership, EPOLL_CTL_DEL);
                self.remove_member(membership);
                Ok(())
            }
            // The kernel refuses it, or has a member from before a `fork`.
            _ => Err(Stop::Kernel),
        }
    }

    /// Starts tracking a set that the process inherited.
    fn set_at(&mut self, set_fd: RawFd, member: RawFd) -> Outcome<SetKey> {
        match table::get(set_fd) {
            Some(Key::Set(set)) => Ok(set),
            Some(Key::Socket(_)) => Err(Errno::INVAL.into()),
            None => match kernel::epoll_control(set_fd, EPOLL_CTL_DEL, member, 0, 0) {
                Ok(()) | Err(Errno::NOENT) if table::has_room_for(set_fd) => {
                    Ok(self.add_set(set_fd))
                }
                Ok(()) | Err(Errno::NOENT) => Err(Errno::NOSPC.into()),
                Err(errno) => Err(errno.into()),
            },
        }
    }

    /// For a set none of whose members is accelerated.
    pub(crate) fn forget_members(&mut self, set_fd: RawFd) {
        let Some(Key::Set(set)) = table::get(set_fd) else {
            return;
        };
        let indices: Vec<usize> = self.sets[set]
            .members
            .iter()
            .map(|(index, _)| index)
            .collect();
        for index in indices {
            self.remove_member(Membership { set, index });
        }
    }

    /// Adds the members that only the kernel knows of, if we track their files.
    pub(crate) fn import_members(&mut self, set_fd: RawFd) {
        let Some(Key::Set(set)) = table::get(set_fd) else {
            return;
        };
        for entry in super::listing::entries(set_fd) {
            let is_same = kernel::socket_inode(entry.fd).is_none_or(|inode| inode == entry.inode);
            if let Some(key) = table::get(entry.fd).filter(|_| is_same)
                && self.place_of(key) == Place::Kernel
                && self.membership(set, key, entry.fd).is_none()
            {
                let index = self.sets[set].members.insert(Member {
                    key,
                    fd: entry.fd,
                    events: entry.events,
                    data: entry.data,
                    place: Place::Kernel,
                    armed: true,
                    queued: false,
                });
                self.file(key).memberships.push(Membership { set, index });
            }
        }
    }

    fn membership(&mut self, set: SetKey, key: Key, fd: RawFd) -> Option<Membership> {
        (0..self.file(key).memberships.len()).find_map(|position| {
            let membership = self.file(key).memberships[position];
            (membership.set == set && self.member(membership).fd == fd).then_some(membership)
        })
    }

    fn member(&mut self, Membership { set, index }: Membership) -> &mut Member {
        &mut self.sets[set].members[index]
    }

    fn place_of(&self, key: Key) -> Place {
        match key {
            Key::Set(set) if self.sets[set].accelerated == 0 => Place::Kernel,
            Key::Set(_) => Place::Both,
            Key::Socket(socket) => match self.sockets[socket].role {
                Role::Connection(_) => Place::Ours,
                Role::Listener(_) | Role::Datagram(_) => Place::Both,
                Role::Shared if self.sockets[socket].has_leftovers() => Place::Both,
                _ if self.sockets[socket].has_notices() => Place::Both,
                Role::Fresh | Role::Shared | Role::Pending(_) | Role::Kernel | Role::Stranded => {
                    Place::Kernel
                }
            },
        }
    }

    fn add_member(
        &mut self,
        set: SetKey,
        key: Key,
        fd: RawFd,
        events: u32,
        data: u64,
    ) -> Outcome<()> {
        let place = self.place_of(key);
        let index = self.sets[set].members.insert(Member {
            key,
            fd,
            events,
            data,
            place,
            armed: true,
            queued: false,
        });
        let membership = Membership { set, index };
        if let Err(errno) = self.tell_kernel(membership, EPOLL_CTL_ADD) {
            self.sets[set].members.remove(index);
            return Err(errno.into());
        }
        self.file(key).memberships.push(membership);
        self.count(set, Place::Kernel, place);
        self.report_if_ready(membership);
        Ok(())
    }

    fn modify_member(&mut self, membership: Membership, events: u32, data: u64) -> Outcome<()> {
        let member = self.member(membership);
        if member.events & EXCLUSIVE != 0 {
            return Err(Errno::INVAL.into());
        }
        (member.events, member.data, member.armed) = (events, data, true);
        self.tell_kernel(membership, EPOLL_CTL_MOD)?;
        self.report_if_ready(membership);
        Ok(())
    }

    fn remove_member(&mut self, membership: Membership) {
        let set = &mut self.sets[membership.set];
        let member = set.members.remove(membership.index);
        if member.queued {
            set.ready.retain(|&index| index != membership.index);
        }
        self.file(member.key)
            .memberships
            .retain(|&other| other != membership);
        self.count(membership.set, member.place, Place::Kernel);
    }

    fn report_if_ready(&mut self, membership: Membership) {
        let ready = self.member_events(membership.set, membership.index);
        self.notify(membership, ready);
    }

    /// Makes the same change to the kernel's set, as far as the member is in it.
    fn tell_kernel(&mut self, membership: Membership, operation: c_int) -> Result<(), Errno> {
        let set = self.sets[membership.set].file.fd();
        let member = self.member(membership);
        let (events, data) = match member.place {
            Place::Kernel if member.armed => (member.events, member.data),
            Place::Kernel => (member.events & (EDGE | ONE_SHOT), member.data),
            Place::Both => (
                member.events & (events::INCOMING | events::WRITABLE) | EDGE,
                TAG | membership.index as u64,
            ),
            Place::Ours => return Ok(()),
        };
        // The number may have been closed, with the file alive under another.
        if table::get(member.fd) != Some(member.key) {
            return Err(Errno::BADF);
        }
        kernel::epoll_control(set, operation, member.fd, events, data)
    }

    /// Keeps count of the accelerated members. The first changes how the set is waited on.
    fn count(&mut self, key: SetKey, from: Place, to: Place) {
        let set = &mut self.sets[key];
        let before = set.accelerated;
        set.accelerated =
            before + usize::from(to != Place::Kernel) - usize::from(from != Place::Kernel);
        if before == 0 && set.accelerated > 0 {
            set.direct.recall(set.file.fd());
        }
        if (before == 0) != (set.accelerated == 0) {
            self.replace_memberships(Key::Set(key));
        }
    }

    /// Moves the file's entries to where its role now puts them.
    pub(crate) fn replace_memberships(&mut self, key: Key) {
        let place = self.place_of(key);
        for membership in self.file(key).memberships.clone() {
            if self.member(membership).place != place {
                // Another process that has the set may have deleted the entry.
                if self.tell_kernel(membership, EPOLL_CTL_DEL) == Err(Errno::NOENT) {
                    self.remove_member(membership);
                    continue;
                }
                let old = mem::replace(&mut self.member(membership).place, place);
                // An entry outlives its number while a duplicate is open.
                if old == Place::Ours && table::get(self.member(membership).fd) != Some(key) {
                    self.member(membership).fd = self.file(key).fd();
                }
                let _ = self.tell_kernel(membership, EPOLL_CTL_ADD);
                self.count(membership.set, old, place);
                self.report_if_ready(membership);
            }
        }
    }

    /// Forgets the file's entries. The kernel drops its own when the file closes.
    pub(crate) fn drop_memberships(&mut self, key: Key) {
        while let Some(&membership) = self.file(key).memberships.last() {
            self.remove_member(membership);
        }
    }
}
