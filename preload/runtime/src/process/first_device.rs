//! A child that serves a connection which its parent has accepted. Opening a device takes as long as a
//! thousand round trips, so the child does without for a while, and its service thread then opens one
//! while the kernel goes on carrying the connection.

use std::mem;
use std::time::Duration;

use sidewire_control::{Reason, settings};
use sidewire_engine::{SocketKey, connection_query, service};
use sidewire_sys::{address, kernel};

use super::Process;
use crate::inline;

/// Most such children have gone by then.
const ADOPTION_DELAY: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(super) enum FirstDevice {
    /// It is opened by the call that needs it.
    #[default]
    OnDemand,
    /// In a child. If its parent has an XDP hook, this has the parent's id.
    Deferred(Option<i32>),
    WantedFor(SocketKey),
}

impl Process {
    /// In the child of a `fork`, which still has its parent's network.
    pub(super) fn defer_first_device(&mut self, parent: i32) {
        let parent = self.network.holds_xdp_hook().then_some(parent);
        self.first_device = match settings::current().strict() {
            true => FirstDevice::OnDemand,
            false => FirstDevice::Deferred(parent),
        };
    }

    fn defers_device_for(&self, key: SocketKey) -> bool {
        !matches!(self.first_device, FirstDevice::OnDemand)
            && self.engine.links.is_empty()
            && self.sockets[key].is_accepted()
    }

    /// For a socket that has just been inherited.
    pub(super) fn put_off_adoption(&mut self, key: SocketKey) {
        if self.defers_device_for(key) {
            self.sharing.rest(key, ADOPTION_DELAY);
        }
    }

    fn may_want_device_for(&self, key: SocketKey) -> bool {
        let peer = || kernel::peer_address(self.sockets[key].fd());
        self.defers_device_for(key)
            && inline::has_scanned()
            && peer().is_some_and(|it| address::is_routable(it.ip()))
    }

    /// For a review of these sockets that a call is about to make. Says whether it must not.
    pub(super) fn leaves_review_to_service(&mut self, keys: &[SocketKey]) -> bool {
        let mut keys = keys.iter().filter(|_| service::bell().is_none());
        let Some(&key) = keys.find(|&&key| self.may_want_device_for(key)) else {
            return false;
        };
        let parent = rustix::process::getppid().map(|it| it.as_raw_pid());
        match self.first_device {
            FirstDevice::Deferred(it @ Some(_)) if it == parent => {
                self.leave_to_kernel(key, Reason::ParentsHook)
            }
            _ => self.network.start_service().is_ok(),
        }
    }

    /// For a shared socket that could be adopted now. Says whether it must not be yet.
    pub(super) fn awaits_first_device(&mut self, key: SocketKey) -> bool {
        let must_wait = service::bell().is_some() && self.may_want_device_for(key);
        if must_wait {
            self.first_device = FirstDevice::WantedFor(key);
            service::nudge();
        }
        must_wait
    }

    /// For the service thread. A failure is left for the adoption to meet again.
    pub(crate) fn open_first_device(&mut self) {
        let FirstDevice::WantedFor(key) = self.first_device else {
            return;
        };
        self.first_device = FirstDevice::OnDemand;
        let Some(socket) = self.sockets.get(key).filter(|_| self.network.is_unused()) else {
            return;
        };
        let fd = socket.fd();
        let Some((local, remote)) = kernel::local_address(fd).ok().zip(kernel::peer_address(fd))
        else {
            return;
        };
        let query = connection_query(local, remote, socket.options().tcp());
        // No socket uses the home engine yet, so another can stand in for it without the lock.
        let mut engine = super::idle_engine();
        let trade = |other: &mut sidewire_engine::Engine, home: &mut crate::shard::Home| {
            mem::swap(&mut other.links, &mut home.engine.links);
            mem::swap(&mut other.stack, &mut home.engine.stack);
        };
        trade(&mut engine, &mut self.home);
        self.home.lend_with_shared_sockets(|| {
            let joined = self.network.join_for_tcp(&mut engine, fd);
            let _ = joined.and_then(|()| self.network.route(&mut engine, query));
        });
        let news = self.engine.links.take_news();
        trade(&mut engine, &mut self.home);
        self.engine.links.news().add(news);
        self.attend();
        self.review_now();
    }
}
