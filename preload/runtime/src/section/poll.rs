//! `poll` and `select` over any mix of our descriptors and the kernel's.

use std::time::Duration;

use libc::pollfd;
use rustix::io::Errno;
use sidewire_sys::kernel;

use super::Section;
use super::wait::{Wait, Watch};
use crate::file::epoll::ShardSet;
use crate::outcome::Outcome;
use crate::shard::Shard;
use crate::socket::Blocking;
use crate::table::{self, HOME, Key};
use crate::thread::stacks;
use crate::{events, watch};

/// Which events end the wait.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Rules {
    Poll,
    /// Only those asked for: a hang-up does not make a descriptor writable.
    Select,
}

struct Poll<'a> {
    entries: &'a mut [pollfd],
    rules: Rules,
    /// The entries as the kernel gets them.
    kernels: Vec<pollfd>,
    shards: ShardSet,
    may_skip: bool,
    /// Some entry is a ring, which nothing but a look finds ready.
    has_rings: bool,
    has_slept: bool,
}

/// The shard that answers for a descriptor, if any has to. A set that is polled stays at home.
#[inline]
fn shard_of(fd: i32) -> Option<usize> {
    table::get(fd).map(|key| match key {
        Key::Socket(_) => table::shard(fd),
        Key::Set(_) => HOME,
    })
}

#[inline]
pub(crate) fn shards_of(entries: impl Iterator<Item = pollfd>) -> ShardSet {
    let all = watch::has(watch::FOLLOW).then(|| entries.filter_map(|it| shard_of(it.fd)));
    let shards = all.map(|all| all.fold(ShardSet::default(), |shards, it| shards.with(it, true)));
    shards
        .filter(|it| !it.is_empty())
        .unwrap_or(ShardSet::of(HOME))
}

impl Section {
    /// Fills in the entries, and counts those that are ready.
    pub(crate) fn poll(
        &mut self,
        entries: &mut [pollfd],
        rules: Rules,
        blocking: Blocking,
    ) -> Outcome<usize> {
        if table::has_borrowed() && entries.iter().any(|it| table::borrowed(it.fd).is_some()) {
            self.process().claim_all(entries.iter().map(|it| it.fd));
        }
        if stacks::has_local_calls() && entries.iter().any(|it| table::note(it.fd).is_some()) {
            entries.iter().for_each(|it| self.process().claim(it.fd));
        }
        self.review_if_due();
        let (lender, kernels) = (self.number(), self.take_list());
        let mut poll = Poll {
            entries,
            rules,
            kernels,
            shards: ShardSet::default(),
            may_skip: false,
            has_rings: false,
            has_slept: false,
        };
        poll.rejoin(self);
        self.drive();
        let outcome = self.wait(blocking, &mut poll);
        self.switch(lender);
        self.return_list(poll.kernels);
        Ok(outcome?.unwrap_or(0))
    }
}

/// An entry as this shard shows it to the kernel, and its file if that is here. `None` if it is
/// another shard's to answer for. A connection's kernel socket is only a placeholder.
#[inline]
fn view(shard: &Shard, entry: &pollfd, is_first: bool) -> Option<(pollfd, Option<Key>)> {
    let key = table::get(entry.fd);
    let fd = match key {
        None => is_first.then_some(entry.fd)?,
        Some(Key::Set(_)) => (shard.number() == HOME).then_some(entry.fd)?,
        Some(Key::Socket(key)) if shard.sockets.get(key)?.is_connection() => -1,
        Some(Key::Socket(it)) if shard.sockets[it].is_on_ring() => {
            return Some((kernel::poll_entry(entry.fd, libc::POLLRDHUP), key));
        }
        Some(Key::Socket(_)) => entry.fd,
    };
    Some((kernel::poll_entry(fd, entry.events), key))
}

impl Poll<'_> {
    fn ask_kernel(&mut self, shard: &Shard, is_first: bool) -> Result<(), Errno> {
        let views = self
            .entries
            .iter()
            .map(|entry| view(shard, entry, is_first));
        (self.kernels).extend(views.map(|it| it.map_or(kernel::poll_entry(-1, 0), |it| it.0)));
        if self.kernels.iter().all(|entry| entry.fd < 0) {
            return Ok(());
        }
        match kernel::poll(&mut self.kernels, Some(Duration::ZERO)) {
            Ok(_) | Err(Errno::INTR) => Ok(()),
            Err(errno) => Err(errno),
        }
    }

    /// Fills in the entries that this shard answers for, and counts all that are ready.
    fn look(&mut self, section: &mut Section, ask_kernel: bool, is_first: bool) -> Outcome<usize> {
        self.kernels.clear();
        if ask_kernel {
            self.ask_kernel(section, is_first)?;
        }
        let mut ready = 0;
        for (index, entry) in self.entries.iter_mut().enumerate() {
            if let Some((_, key)) = view(section, entry, is_first) {
                entry.revents = self.kernels.get(index).map_or(0, |entry| entry.revents);
                if let (Some(Key::Set(set)), true) = (key, section.has_rings()) {
                    section.look_at_rings(set, ask_kernel);
                    self.has_rings = true;
                }
                let own = key.map_or(0, |key| own_events(section, key, entry));
                if let Some(Key::Socket(key)) = key
                    && section.sockets[key].is_on_ring()
                {
                    let (socket, engine) = section.socket(key);
                    socket.refer_ring(engine);
                    (entry.revents, self.has_rings) = (0, true);
                }
                entry.revents |= own;
            }
            let counted = match self.rules {
                Rules::Poll => !0,
                Rules::Select => entry.events | libc::POLLNVAL,
            };
            ready += usize::from(entry.revents & counted != 0);
        }
        Ok(ready)
    }

    /// Looks on all the shards. If any entry is ready, every entry has been filled in.
    #[inline(never)]
    fn look_across(&mut self, section: &mut Section, ask_kernel: bool) -> Outcome<usize> {
        let mut may_skip = self.may_skip;
        loop {
            let mut ready = 0;
            self.entries.iter_mut().for_each(|it| it.revents = 0);
            let is_whole = section.look_across(self.shards, may_skip, |section, is_first| {
                self.look(section, ask_kernel, is_first)
                    .map(|count| ready = count)
            })?;
            let before =
                std::mem::replace(&mut self.shards, shards_of(self.entries.iter().copied()));
            if is_whole && before == self.shards || may_skip && ready == 0 {
                return Ok(ready);
            }
            may_skip = false;
        }
    }
}

#[inline]
fn own_events(section: &mut Section, key: Key, entry: &pollfd) -> i16 {
    if let Key::Set(set) = key
        && !section.sets.is_confined(set)
    {
        // That may wait for a loan, during which the set can be closed.
        if !section.process().has(key) {
            return 0;
        }
        section.process().confine(set);
    }
    section.note_kernel_readiness(key, entry.revents as u32);
    let own = section.own_readiness(key) as i16 & (entry.events | events::UNASKED as i16);
    section.engine.note_traffic(own != 0);
    own
}

impl Wait for Poll<'_> {
    type Output = usize;

    fn attempt(&mut self, section: &mut Section, ask_kernel: bool) -> Outcome<Option<usize>> {
        let ready = match self.shards == ShardSet::of(section.number()) {
            true => self.look(section, ask_kernel, true)?,
            false => self.look_across(section, ask_kernel)?,
        };
        Ok((ready > 0).then_some(ready))
    }

    fn drive(&mut self, section: &mut Section) -> Option<usize> {
        section
            .engine
            .drive_eagerly(sidewire_engine::Pace::Spinning, &mut ());
        if self.has_rings {
            section.engine.sleepers.wake(0);
        }
        None
    }

    fn watch(&mut self, shard: &mut Shard, watch: &mut Watch<'_>) {
        let slept = std::mem::replace(&mut self.has_slept, true);
        for entry in self.entries.iter() {
            if let Some((kernels, key)) = view(shard, entry, watch.is_first) {
                key.into_iter().for_each(|key| watch.own(shard, key));
                match key {
                    // An event that did not count would end every sleep at once.
                    _ if entry.revents != 0 => {}
                    Some(Key::Socket(key)) if shard.sockets[key].is_on_ring() => {
                        let reads = entry.events as u32 & events::READABLE != 0;
                        watch.ring(
                            shard,
                            key,
                            entry.events | if reads { libc::POLLIN } else { 0 },
                            slept,
                        );
                    }
                    _ => watch.kernel(kernels),
                }
            }
        }
    }

    #[inline]
    fn rejoin(&mut self, section: &mut Section) -> ShardSet {
        loop {
            self.shards = shards_of(self.entries.iter().copied());
            if self.shards.contains(section.number()) {
                return self.shards;
            }
            section.switch(self.shards.preferred());
        }
    }

    fn allow_skipping(&mut self, is_allowed: bool) {
        self.may_skip = is_allowed;
    }
}
