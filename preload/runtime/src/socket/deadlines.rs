//! The kernel starts a restored connection's timers afresh. While its peer stays silent, we shorten
//! the socket's options by the time that has passed, so that it probes and gives up when we would have.

use std::os::fd::RawFd;
use std::time::Duration;

use libc::{SOL_TCP, TCP_KEEPCNT, TCP_KEEPIDLE, TCP_KEEPINTVL, TCP_USER_TIMEOUT, c_int};
use sidewire_control::Reason;
use sidewire_engine::clock::{self, NEVER};
use sidewire_network::{Answer, Network};
use sidewire_repair::Info;
use sidewire_stack::{Deadlines, Instant, TcpState};
use sidewire_sys::kernel;

use super::Socket;

/// Well within the 200 ms after which a new stall could count against a shortened timeout.
pub(crate) const TICK: Duration = Duration::from_millis(50);
/// More than the kernel's longest wait between retransmissions, which a new timeout does not cut short.
const NOTICE: Duration = Duration::from_secs(150);
const SECOND: Duration = Duration::from_secs(1);
/// Without a user timeout, a stall may start again that has lasted so few retransmissions.
const SHORT_STALL: u8 = 3;

pub(super) struct Carried {
    deadlines: Deadlines,
    moved_at: Instant,
    inode: Option<u64>,
    /// Any higher one shows that the peer has answered.
    sign_of_life: u64,
    /// Since when the kernel counts the connection as stalled.
    stalled_at: Option<Instant>,
    due: Instant,
    shortened: Vec<Shortened>,
}

/// The peer has yet to acknowledge the byte by which the kernel times the path.
pub(super) struct Untimed {
    answer: Answer,
    due: Instant,
    inode: Option<u64>,
}

struct Shortened {
    option: c_int,
    programs: c_int,
    ours: c_int,
}

fn is_untimed(info: &Info) -> bool {
    !info.is(TcpState::Closed) && info.sign_of_life(true) == 0
}

impl Carried {
    fn is_answered(&self, info: &Info) -> bool {
        info.is(TcpState::Closed)
            || info.sign_of_life(self.deadlines.needs_progress) > self.sign_of_life
    }

    fn set(&mut self, fd: RawFd, option: c_int, value: u128) {
        let ours = value.clamp(1, c_int::MAX as u128) as c_int;
        let earlier = self.shortened.iter().position(|it| it.option == option);
        let earlier = earlier.map(|it| self.shortened.swap_remove(it));
        let present = kernel::int_option(fd, SOL_TCP, option);
        let programs = (earlier.filter(|it| it.ours == present)).map_or(present, |it| it.programs);
        if present != ours {
            let _ = kernel::set_int_option(fd, SOL_TCP, option, ours);
        }
        self.shortened.push(Shortened {
            option,
            programs,
            ours,
        });
    }

    /// Gives the time for the next look.
    fn shorten(&mut self, fd: RawFd, info: &Info, now: Instant) -> Instant {
        let Some(give_up) = self.deadlines.give_up else {
            return now + SECOND;
        };
        let (event, notice) =
            (self.deadlines.keep_alive).map_or((give_up, NOTICE), |it| (it.0, SECOND));
        let wait = event.saturating_duration_since(now + notice);
        match self.deadlines.keep_alive {
            _ if !wait.is_zero() => return now + wait,
            Some(probes) => self.shorten_keep_alive(fd, probes, give_up),
            None => {
                let stalled_at = self.stalled_at.unwrap_or(now.min(self.moved_at + SECOND));
                self.stalled_at = (info.backoff() > 0).then_some(stalled_at);
                let left = give_up.saturating_duration_since(stalled_at);
                self.set(fd, TCP_USER_TIMEOUT, left.as_millis());
            }
        }
        now + TICK
    }

    /// The kernel counts whole seconds from the move, and sends at least one probe.
    fn shorten_keep_alive(&mut self, fd: RawFd, (next, left): (Instant, u32), give_up: Instant) {
        let seconds = |time: Instant| {
            u128::from(
                (time + SECOND / 2)
                    .saturating_duration_since(self.moved_at)
                    .as_secs(),
            )
        };
        let (next, end) = (seconds(next), seconds(give_up));
        if left == 0 {
            self.set(fd, TCP_KEEPINTVL, end.saturating_sub(1));
        }
        self.set(fd, TCP_KEEPCNT, left.into());
        if kernel::int_option(fd, SOL_TCP, TCP_USER_TIMEOUT) != 0 {
            self.set(fd, TCP_USER_TIMEOUT, (end * 1000).saturating_sub(500));
        }
        self.set(fd, TCP_KEEPIDLE, if left == 0 { 1 } else { next });
    }
}

impl Socket {
    /// For a connection that has just been restored.
    pub(super) fn carry(&mut self, deadlines: Option<Deadlines>, answer: Option<Answer>) {
        let (fd, now) = (self.fd(), clock::now());
        self.untimed = answer.map(|answer| {
            let (due, inode) = (now + answer.expected_within(), kernel::socket_inode(fd));
            Box::new(Untimed { answer, due, inode })
        });
        self.carried = deadlines.map(|deadlines| {
            Box::new(Carried {
                deadlines,
                moved_at: now,
                inode: kernel::socket_inode(fd),
                // The byte that times the path is no progress.
                sign_of_life: match deadlines.needs_progress && self.untimed.is_some() {
                    true => 1,
                    false => Info::get(fd).sign_of_life(deadlines.needs_progress),
                },
                stalled_at: None,
                due: now,
                shortened: Vec::new(),
            })
        });
    }

    pub(crate) fn has_carried_deadlines(&self) -> bool {
        self.carried.is_some() || self.untimed.is_some()
    }

    /// Acknowledges the byte that times the path, if the peer has not by `now`.
    pub(crate) fn answer_for_silent_peer(&mut self, network: &mut Network, now: Instant) {
        let fd = self.fd();
        if let Some(untimed) = self.untimed.take_if(|it| it.due <= now)
            && untimed.inode == kernel::socket_inode(fd)
            && is_untimed(&Info::get(fd))
        {
            network.answer_for_peer(&untimed.answer);
            let carried = self.carried.iter_mut();
            for carried in carried.filter(|it| !it.deadlines.needs_progress) {
                carried.sign_of_life = Info::get(fd).sign_of_life(false);
            }
        }
    }

    /// Says when to come again, which is never once the peer has answered.
    pub(crate) fn keep_deadlines(&mut self, now: Instant) -> Instant {
        if let Some(untimed) = &self.untimed {
            return untimed.due;
        }
        let fd = self.fd();
        if let Some(carried) = self.carried.as_mut().filter(|it| it.due <= now) {
            let info = Info::get(fd);
            match kernel::socket_inode(fd) == carried.inode && !carried.is_answered(&info) {
                true => carried.due = carried.shorten(fd, &info, now),
                false => self.give_up_deadlines(),
            }
        }
        self.carried.as_ref().map_or(NEVER, |it| it.due)
    }

    /// Puts the program's values back, except where it has set new ones.
    pub(crate) fn give_up_deadlines(&mut self) {
        let fd = self.fd();
        let carried = self.carried.take().filter(|it| !it.shortened.is_empty());
        let carried = carried.filter(|it| kernel::socket_inode(fd) == it.inode);
        for it in carried.into_iter().flat_map(|it| it.shortened) {
            if kernel::int_option(fd, SOL_TCP, it.option) == it.ours {
                let _ = kernel::set_int_option(fd, SOL_TCP, it.option, it.programs);
            }
        }
    }

    /// Whether the peer has yet to end a wait that an adoption would start afresh.
    pub(super) fn is_awaiting_answer(&mut self) -> bool {
        if self.untimed.is_some() && is_untimed(&Info::get(self.fd())) {
            return true;
        }
        self.untimed = None;
        let Some(carried) = &self.carried else {
            return false;
        };
        if carried.is_answered(&Info::get(self.fd())) {
            self.give_up_deadlines();
            return false;
        }
        let has_probed =
            carried.deadlines.last_heard + self.options.tcp().keep_idle <= clock::now();
        carried.deadlines.keep_alive.is_none() || has_probed || !carried.shortened.is_empty()
    }

    /// The kernel does not say for how long it has been trying.
    pub(super) fn check_answered(&mut self, info: &Info) -> Result<(), Reason> {
        let most = (self.options.tcp().user_timeout).map_or(SHORT_STALL, |_| 0);
        match self.is_awaiting_answer() || info.backoff() > most || info.has_unanswered_keep_alive()
        {
            true => Err(Reason::Unanswered),
            false => Ok(()),
        }
    }

    /// For a peer that has not spoken since the move, which the kernel takes for the last news of it.
    pub(super) fn last_heard(&self) -> Option<Instant> {
        Some(self.carried.as_ref()?.deadlines.last_heard)
    }
}
