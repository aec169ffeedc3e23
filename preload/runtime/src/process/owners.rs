//! The borrower's part in [borrowing](crate::borrowing). Its files stay in the table as they were in
//! the parent, marked as borrowed, so that a child pays nothing for those that it never uses.

use std::mem::ManuallyDrop;
use std::os::fd::{AsFd, OwnedFd, RawFd};
use std::time::Duration;

use libc::{POLLNVAL, STDERR_FILENO};
use sidewire_control::Reason;
use sidewire_engine::{Holder, Keyed, SocketKey};
use sidewire_repair as repair;
use sidewire_sys::{kernel, private};

use super::Process;
use crate::borrowing::borrowers::peek_descriptor;
use crate::borrowing::channel::{Channel, Wanted};
use crate::borrowing::ledger;
use crate::file::epoll::{Sets, Users};
use crate::identity;
use crate::shard::Shard;
use crate::shared_count::SharedCount;
use crate::socket::{Socket, State};
use crate::table::{self, Borrowed, HOME, Key, SetKey};

/// A new program finds out which of its descriptors are sockets in lists of this length.
const CHUNK: usize = 256;

#[derive(Default)]
pub(super) struct Owners {
    channels: Vec<Channel>,
    /// The home shard of each ancestor, as it was at the `fork`. They are never dropped, since what
    /// they have open is not ours.
    ancestors: Vec<ManuallyDrop<Ancestor>>,
}

struct Ancestor {
    sockets: Keyed<SocketKey, Socket>,
    sets: Sets,
}

impl Owners {
    pub(super) fn descriptors(&self) -> Vec<RawFd> {
        self.channels.iter().map(Channel::fd).collect()
    }

    fn ancestor(&mut self, Borrowed { depth, .. }: Borrowed) -> Option<&mut Ancestor> {
        self.ancestors.get_mut(depth).map(|it| &mut **it)
    }

    /// As it was at the `fork`, if it was at home.
    fn socket(&self, Borrowed { depth, key }: Borrowed) -> Option<&Socket> {
        match key? {
            Key::Socket(key) => self.ancestors.get(depth)?.sockets.get(key),
            Key::Set(_) => None,
        }
    }

    /// Whether its owner may have any of it.
    fn must_ask_for(&self, borrowed: Borrowed) -> bool {
        (self.socket(borrowed))
            .is_none_or(|it| !matches!(it.state(), State::Shared | State::Local(_) | State::Kernel))
    }

    /// The latest entry of any owner's ledger for the socket at `fd`.
    fn published(&self, fd: RawFd) -> Option<(SharedCount, Vec<u8>)> {
        let inode = kernel::socket_inode(fd)?;
        let in_ledger = |it: &Channel| ledger::find(peek_descriptor(it.fd())?.as_fd(), inode);
        self.channels.iter().find_map(in_ledger)
    }

    /// Says whether every owner is still there.
    fn ask(&self, wanted: &[Wanted]) -> bool {
        let answers = self.channels.iter().map(|it| it.ask(wanted));
        answers.filter(|is_there| !is_there).count() == 0
    }
}

/// `None` for a file that nobody could have to give.
fn describe(fd: RawFd) -> Option<Wanted> {
    let inode = kernel::socket_inode(fd).or_else(|| kernel::may_be_epoll_set(fd).then_some(0));
    inode.map(|inode| [fd as u64, inode])
}

impl Process {
    /// In the child of a `fork`: all that the parent had becomes borrowed.
    pub(super) fn borrow_everything(&mut self, channel: Option<Channel>) {
        let fresh = Shard::new(HOME, super::idle_engine());
        let mut old = ManuallyDrop::new(std::mem::replace(&mut *self.home, fresh));
        self.shared_sets.forget_parent();
        table::borrow_all(self.owners.ancestors.len());
        self.owners.ancestors.push(ManuallyDrop::new(Ancestor {
            sockets: std::mem::take(&mut old.sockets),
            sets: std::mem::take(&mut old.sets),
        }));
        self.owners.channels.extend(channel);
        std::mem::forget(std::mem::take(&mut self.socket_keys));
        std::mem::forget(std::mem::take(&mut self.set_keys));
    }

    /// In a new program. Says whether it has inherited any socket or set. Beyond the first few, descriptors
    /// are marked unseen, and looked at when they are used.
    pub(crate) fn borrow_from(&mut self, channels: Vec<Channel>) -> bool {
        let highest = channels.iter().map(Channel::highest).max().unwrap_or(0);
        let (mut has_any, mut others) = (false, Vec::new());
        for first in (STDERR_FILENO + 1..=highest).step_by(CHUNK) {
            let numbers = (first..=highest).take(CHUNK);
            if has_any {
                numbers.for_each(table::borrow_unknown);
                continue;
            }
            let mut list: Vec<_> = numbers.map(|fd| kernel::poll_entry(fd, 0)).collect();
            let _ = kernel::poll(&mut list, Some(Duration::ZERO));
            for fd in list
                .iter()
                .filter(|it| it.revents != POLLNVAL)
                .map(|it| it.fd)
            {
                if !private::contains(fd) && (has_any || describe(fd).is_some()) {
                    has_any = true;
                    others.push(fd);
                }
            }
        }
        if has_any {
            others.into_iter().for_each(table::borrow_unknown);
            self.owners.channels = channels;
        }
        has_any
    }

    /// For a descriptor that is about to be used.
    #[inline]
    pub(crate) fn claim(&mut self, fd: RawFd) {
        self.expand_note(fd);
        if table::borrowed(fd).is_some() {
            self.claim_all([fd]);
        }
    }

    /// Has the owners hand back those of these files that are borrowed, and follows them from now on.
    #[cold]
    pub(crate) fn claim_all(&mut self, descriptors: impl IntoIterator<Item = RawFd>) {
        let all = descriptors.into_iter();
        let all: Vec<_> = all
            .filter_map(|fd| Some((fd, table::borrowed(fd)?)))
            .collect();
        let asked = all.iter().filter(|it| self.owners.must_ask_for(it.1));
        let wanted: Vec<Wanted> = asked.filter_map(|it| describe(it.0)).collect();
        // The child of a `vfork` may have other files at these numbers than the table says.
        let is_owner = identity::is_owner();
        let are_there = match is_owner && !wanted.is_empty() {
            true => <dyn Holder>::lend(&mut self.home.lending(None), || self.owners.ask(&wanted)),
            false => self.owners.ask(&wanted),
        };
        if !are_there {
            (wanted.iter()).for_each(|&[fd, _]| repair::release_abandoned(fd as RawFd));
        }
        for (fd, borrowed) in all {
            if is_owner && table::borrowed(fd) == Some(borrowed) {
                self.take_over(fd, borrowed, are_there);
            }
        }
        self.drop_needless_channels();
    }

    fn take_over(&mut self, fd: RawFd, borrowed: Borrowed, are_owners_there: bool) {
        let known = self
            .owners
            .socket(borrowed)
            .map(|it| it.file().descriptors());
        let descriptors = table::unborrow_with_duplicates(fd, known);
        let key = match borrowed.key {
            Some(Key::Set(old)) => {
                Key::Set(self.take_over_set(fd, (borrowed, old), are_owners_there))
            }
            Some(Key::Socket(old)) => match self.take_over_socket(fd, borrowed, old) {
                Some(key) => Key::Socket(key),
                None => return,
            },
            None => return self.follow_for_leftovers(fd),
        };
        for other in descriptors.into_iter().filter(|&other| other != fd) {
            self.attach(other, key);
        }
    }

    fn take_over_socket(
        &mut self,
        fd: RawFd,
        borrowed: Borrowed,
        old: SocketKey,
    ) -> Option<SocketKey> {
        // One that was on another thread's shard may have been in the middle of a change.
        let ancestor = self.owners.ancestor(borrowed);
        let inherited = ancestor
            .and_then(|it| it.sockets.remove(old))
            .map(Socket::inherited);
        let mut socket = inherited.or_else(|| Socket::of_kernel(fd))?;
        self.fetch_leftovers(fd, &mut socket);
        let needs_review = !matches!(socket.state(), State::Local(_) | State::Kernel);
        let key = self.add_socket(fd, socket);
        if needs_review {
            self.manage(key).share_inherited();
            self.put_off_adoption(key);
        }
        Some(key)
    }

    fn take_over_set(
        &mut self,
        fd: RawFd,
        (borrowed, old): (Borrowed, SetKey),
        are_owners_there: bool,
    ) -> SetKey {
        if let Some(ancestor) = self.owners.ancestor(borrowed).filter(|_| !are_owners_there) {
            ancestor.sets.restore_abandoned(old, fd);
        }
        let set = self.add_set(fd);
        self.sets.share(set, Users::Relatives);
        self.claim_all(Sets::numbers_in(fd));
        // Those that we have adopted meanwhile have entries that we do not know of.
        let members = Sets::listed(fd).filter_map(|it| table::socket(it.0));
        for key in members.collect::<Vec<_>>() {
            self.bring_home(key);
            self.share_with_child(&[key]);
        }
        let ancestor = self.owners.ancestor(borrowed);
        let wishes = ancestor.map(|it| it.sets.wishes(old)).unwrap_or_default();
        for (member, key, listed) in Sets::listed(fd) {
            if self.has(key) {
                let wish = wishes.get(&member).copied();
                self.as_member(key, |sets, subject| {
                    sets.import_borrowed(set, (subject, member), listed, wish)
                });
            }
            if let Key::Socket(key) = key
                && self.sockets.contains_key(key)
            {
                self.manage(key).announce_leftovers();
            }
        }
        set
    }

    /// A new program leaves what it inherits to the kernel, but some datagrams may be only ours to give.
    fn follow_for_leftovers(&mut self, fd: RawFd) {
        if let Some(mut socket) = Socket::of_kernel(fd)
            && self.fetch_leftovers(fd, &mut socket)
        {
            let key = self.add_socket(fd, socket);
            self.manage(key).share_unknown();
            let _ = self.manage(key).read_options();
            self.leave_to_kernel(key, Reason::OutOfSight);
        }
    }

    /// Says whether there were any.
    fn fetch_leftovers(&self, fd: RawFd, socket: &mut Socket) -> bool {
        let is_udp = socket.protocol() == sidewire_drivers::Protocol::Udp;
        let entry = is_udp.then(|| self.owners.published(fd)).flatten();
        entry.is_some_and(|(taken, contents)| socket.receive_leftovers(fd, taken, &contents))
    }

    /// For a borrowed descriptor that has been closed, or is about to be.
    pub(super) fn forget_borrowed(&mut self, fd: RawFd) {
        table::clear(fd);
        self.drop_needless_channels();
    }

    /// The owners can then close their sockets without handing them back.
    fn drop_needless_channels(&mut self) {
        if !table::has_borrowed() && identity::is_owner() {
            self.owners.channels.clear();
        }
    }

    /// For a program that is about to start and will load the library. `None` if it cannot be given
    /// every channel.
    pub(crate) fn expose_channels(&self) -> Option<Vec<OwnedFd>> {
        self.owners.channels.iter().map(Channel::expose).collect()
    }
}
