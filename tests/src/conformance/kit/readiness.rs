//! `poll`, `select` and `epoll`.

use super::raw::system_call;
use super::*;

/// poll and epoll give their events the same bits.
const EVENTS: &[(c_int, &str)] = &[
    (EPOLLIN, "IN"),
    (EPOLLPRI, "PRI"),
    (EPOLLOUT, "OUT"),
    (EPOLLERR, "ERR"),
    (EPOLLHUP, "HUP"),
    (POLLNVAL as c_int, "NVAL"),
    (EPOLLRDNORM, "RDNORM"),
    (EPOLLRDBAND, "RDBAND"),
    (EPOLLWRNORM, "WRNORM"),
    (EPOLLWRBAND, "WRBAND"),
    (EPOLLRDHUP, "RDHUP"),
];
const EVERY_EVENT: c_short =
    POLLIN | POLLPRI | POLLOUT | POLLRDNORM | POLLRDBAND | POLLWRNORM | POLLWRBAND | POLLRDHUP;

pub fn events(bits: impl Into<c_int>) -> Flags {
    Flags {
        bits: bits.into(),
        names: EVENTS,
    }
}

pub fn poll_entry(fd: c_int, events: c_short) -> pollfd {
    pollfd {
        fd,
        events,
        revents: -1,
    }
}

/// The count that `poll` returns, and each entry's events.
pub fn poll_all(entries: &[(c_int, c_short)], timeout: c_int) -> Outcome<(i64, Vec<Flags>)> {
    let mut entries: Vec<_> = entries
        .iter()
        .map(|&(fd, asked)| poll_entry(fd, asked))
        .collect();
    let count = call!(poll(entries.as_mut_ptr(), entries.len() as nfds_t, timeout))?;
    Ok((
        count,
        entries.iter().map(|entry| events(entry.revents)).collect(),
    ))
}

pub fn descriptor_set(members: &[c_int]) -> fd_set {
    let mut set = fd_set::zeroed();
    for &fd in members {
        // SAFETY: the set is initialised, and libc checks the index.
        unsafe { FD_SET(fd, &mut set) };
    }
    set
}

/// The count that `select` returns, and for each descriptor the sets in which it stayed.
pub fn select_all(
    [read, write, except]: [&[c_int]; 3],
    timeout: Option<&mut timeval>,
) -> Outcome<(i64, [Vec<bool>; 3])> {
    let asked = [read, write, except];
    let limit = asked
        .concat()
        .into_iter()
        .max()
        .map_or(0, |highest| highest + 1);
    let mut sets = asked.map(descriptor_set);
    let [read, write, except] = sets.each_mut().map(std::ptr::from_mut);
    let timeout = timeout.map_or(null_mut(), std::ptr::from_mut);
    let count = call!(select(limit, read, write, except, timeout))?;
    // SAFETY: the sets are initialised, and libc checks the index.
    let holds = |index: usize, fd| unsafe { FD_ISSET(fd, &sets[index]) };
    let stayed = |index: usize| asked[index].iter().map(|&fd| holds(index, fd)).collect();
    Ok((count, [0, 1, 2].map(stayed)))
}

impl Descriptor {
    pub fn poll(&self, asked: c_short, timeout: c_int) -> Outcome<Flags> {
        if !self.hidden {
            return Ok(poll_all(&[(self.fd, asked)], timeout)?.1[0]);
        }
        let (mut entry, timeout) = (poll_entry(self.fd, asked), time_spec(timeout.into()));
        system_call!(SYS_ppoll, &raw mut entry, 1, &raw const timeout)?;
        Ok(events(entry.revents))
    }

    pub fn events(&self) -> Flags {
        self.poll(EVERY_EVENT, 0).unwrap()
    }

    /// What poll, epoll and select each say of the descriptor now.
    pub fn readiness(&self) -> (Flags, Vec<Flags>, [bool; 3]) {
        let epoll = Epoll::watching(self, EVERY_EVENT.into());
        let by_epoll = epoll.now().into_iter().map(|(_, events)| events).collect();
        let (_, by_select) = select_all([&[self.fd]; 3], Some(&mut time_value(0))).unwrap();
        (self.events(), by_epoll, by_select.map(|set| set[0]))
    }

    #[track_caller]
    pub fn await_event(&self, event: c_short) {
        eventually(|| self.poll(event, 100).unwrap().bits & c_int::from(event) != 0);
    }

    #[track_caller]
    pub fn await_unread(&self, count: c_int) {
        eventually(|| self.unread() == Ok(count));
    }

    /// Sends on the peer's stream, and waits until the socket under test has it all.
    #[track_caller]
    pub fn deliver(&self, data: &[u8], to: &Descriptor) {
        let before = to.unread().unwrap();
        assert_eq!(self.write(data), Ok(data.len() as i64));
        to.await_unread(before + data.len() as c_int);
    }
}

/// An epoll instance. Its events are reported with the token that they were registered with.
pub struct Epoll(pub Descriptor);

impl Epoll {
    pub fn new() -> Self {
        Self(Descriptor::own(call!(epoll_create1(0)).unwrap()))
    }

    /// A set of one member, whose token is 0.
    pub fn watching(member: &Descriptor, events: c_int) -> Self {
        let epoll = Self::new();
        epoll.add(member, events, 0).unwrap();
        epoll
    }

    pub fn control(&self, operation: c_int, fd: c_int, events: c_int, token: u64) -> Outcome<i64> {
        let mut event = epoll_event {
            events: events as u32,
            u64: token,
        };
        call!(epoll_ctl(self.0.fd, operation, fd, &mut event))
    }

    pub fn add(&self, member: &Descriptor, events: c_int, token: u64) -> Outcome<i64> {
        self.control(EPOLL_CTL_ADD, member.fd, events, token)
    }

    pub fn modify(&self, member: &Descriptor, events: c_int, token: u64) -> Outcome<i64> {
        self.control(EPOLL_CTL_MOD, member.fd, events, token)
    }

    pub fn remove(&self, member: &Descriptor) -> Outcome<i64> {
        call!(epoll_ctl(self.0.fd, EPOLL_CTL_DEL, member.fd, null_mut()))
    }

    pub fn wait_for(&self, room: c_int, timeout: c_int) -> Outcome<Vec<(u64, Flags)>> {
        collect_events(|buffer| call!(epoll_wait(self.0.fd, buffer, room, timeout)))
    }

    pub fn wait(&self) -> Outcome<Vec<(u64, Flags)>> {
        self.wait_for(EVENT_ROOM, -1)
    }

    pub fn now(&self) -> Vec<(u64, Flags)> {
        self.wait_for(EVENT_ROOM, 0).unwrap()
    }
}

pub const EVENT_ROOM: c_int = 256;

/// Gives a call room for [`EVENT_ROOM`] events, and returns them in the order of their tokens.
pub fn collect_events(
    wait: impl FnOnce(*mut epoll_event) -> Outcome<i64>,
) -> Outcome<Vec<(u64, Flags)>> {
    let mut buffer = [epoll_event { events: 0, u64: 0 }; EVENT_ROOM as usize];
    let count = wait(buffer.as_mut_ptr())? as usize;
    let mut ready: Vec<_> = buffer[..count]
        .iter()
        .map(|event| (event.u64, events(event.events as c_int)))
        .collect();
    ready.sort_by_key(|(token, _)| *token);
    Ok(ready)
}
