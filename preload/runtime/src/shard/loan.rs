//! The home shard as the process has it. During slow work, such as changing a flow rule, it is *lent*:
//! its lock is free, and other threads may read, write and wait there as on any other shard. Whoever
//! needs the process, or the socket that the work is for, waits until the loan ends.

use std::mem;
use std::ops::{Deref, DerefMut};

use sidewire_engine::{Engine, Holder, News, SocketKey};

use super::{Shard, locks};
use crate::socket::{Lender, Parts, Socket, State};
use crate::table::Key;
use crate::{faults, watch};

/// What is kept for the lender.
pub(super) struct Loan {
    terms: Terms,
    news: News,
    unused: Vec<Key>,
}

#[derive(Clone, Copy, Default)]
struct Terms {
    subject: Option<SocketKey>,
    /// The lender has decided nothing about them.
    includes_shared_sockets: bool,
}

impl From<Option<SocketKey>> for Terms {
    fn from(subject: Option<SocketKey>) -> Self {
        Self {
            subject,
            ..Self::default()
        }
    }
}

/// It stands for the home lock, which its user holds.
pub(crate) struct Home {
    shard: *mut Shard,
    may_lend: bool,
}

impl Home {
    /// # Safety
    /// There is only one, and it is used only under the home lock while there is no loan.
    pub(crate) unsafe fn install(shard: Shard) -> Self {
        let shard = Box::into_raw(Box::new(shard));
        // SAFETY: the caller holds the home lock, and the shard is never freed.
        unsafe { locks::install(crate::table::HOME, shard) };
        let may_lend = true;
        Self { shard, may_lend }
    }

    /// Gives the setting before.
    pub(crate) fn allow_loans(&mut self, is_allowed: bool) -> bool {
        mem::replace(&mut self.may_lend, is_allowed)
    }

    /// The engine, for slow work that keeps other threads off `subject`.
    pub(crate) fn lending(&mut self, subject: Option<SocketKey>) -> impl Holder {
        Lending {
            home: self,
            terms: subject.into(),
        }
    }

    /// For slow work that concerns no socket, so that calls on shared ones need not wait either.
    pub(crate) fn lend_with_shared_sockets(&mut self, work: impl FnOnce()) {
        let (mut work, includes_shared_sockets) = (Some(work), true);
        let terms = Terms {
            includes_shared_sockets,
            ..Terms::default()
        };
        Lending { home: self, terms }
            .lend_during(&mut || work.take().into_iter().for_each(|it| it()));
    }

    /// The parts of a [`crate::socket::Manager`].
    pub(crate) fn parts(&mut self, key: SocketKey) -> (Parts<'_>, Option<Lender>) {
        let lender = self.may_lend.then_some(lend_parts as Lender);
        (self.parts_of(key), lender)
    }
}

struct Lending<'a> {
    home: &'a mut Home,
    terms: Terms,
}

impl Holder for Lending<'_> {
    fn engine(&self) -> &Engine {
        &self.home.engine
    }

    fn engine_mut(&mut self) -> &mut Engine {
        &mut self.home.engine
    }

    fn lend_during(&mut self, work: &mut dyn FnMut()) {
        match self.home.may_lend {
            // SAFETY: `Home` stands for the lock, and is borrowed, so no reference to the shard lives.
            true => _ = unsafe { lend(self.terms, work) },
            false => work(),
        }
    }
}

/// # Safety
/// As for [`Lender`].
unsafe fn lend_parts<'a>(key: SocketKey, work: &mut dyn FnMut()) -> Parts<'a> {
    // SAFETY: a manager exists only under the home lock, and gives up its references for the new ones.
    unsafe { lend(Some(key).into(), work) }.parts_of(key)
}

/// # Safety
/// The thread holds the home lock and no other, and uses no reference to the shard from before.
unsafe fn lend<'a>(terms: Terms, work: &mut dyn FnMut()) -> &'a mut Shard {
    // SAFETY: the shard is touched only before and after the time without its lock.
    unsafe {
        let shard = &mut *locks::home();
        shard.loan = Some(Box::new(Loan {
            terms,
            news: shard.engine.links.take_news(),
            unused: shard.take_unused(),
        }));
        shard.note_loan();
        shard.engine.publish_deadline();
        locks::lend_home(|| (work(), faults::prolong_loan()).0);
        let shard = &mut *locks::home();
        if faults::loans_are_used() {
            shard.engine.drive();
            shard.dispatch();
        }
        if let Some(loan) = shard.loan.take() {
            shard.engine.links.news().add(loan.news);
            shard.unused.extend(loan.unused);
        }
        shard.note_loan();
        shard
    }
}

impl Shard {
    fn parts_of(&mut self, key: SocketKey) -> Parts<'_> {
        (&mut self.sockets[key], &mut self.engine, &mut self.sets)
    }

    fn note_loan(&mut self) {
        self.engine.set_lent(self.is_lent());
        watch::set(watch::LOAN, self.is_lent());
    }

    #[inline(always)]
    pub(crate) fn is_lent(&self) -> bool {
        self.loan.is_some()
    }

    /// Whether a call on the socket has to wait for the end of a loan.
    #[inline]
    pub(crate) fn withholds(&self, key: SocketKey) -> bool {
        (self.loan.as_ref()).is_some_and(|loan| {
            let is_lent = |it: &Socket| match it.state() {
                State::Connection(_) | State::Datagram(_) | State::Ring(_) => true,
                State::Shared => loan.terms.includes_shared_sockets,
                _ => false,
            };
            loan.terms.subject == Some(key) || !self.sockets.get(key).is_some_and(is_lent)
        })
    }

    /// Leaves the news to the lender. Says whether the caller may go on before that has seen to it.
    pub(crate) fn postpone_news(&mut self) -> bool {
        let (news, unused) = (self.engine.links.take_news(), self.take_unused());
        let can_wait = news.can_wait() && unused.is_empty();
        if let Some(loan) = &mut self.loan {
            loan.news.add(news);
            loan.unused.extend(unused);
        }
        can_wait
    }
}

impl Deref for Home {
    type Target = Shard;

    #[inline]
    fn deref(&self) -> &Shard {
        // SAFETY: we hold its lock, which a loan gives up only while this is borrowed.
        unsafe { &*self.shard }
    }
}

impl DerefMut for Home {
    #[inline]
    fn deref_mut(&mut self) -> &mut Shard {
        // SAFETY: we hold its lock, which a loan gives up only while this is borrowed.
        unsafe { &mut *self.shard }
    }
}
