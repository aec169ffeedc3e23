//! Routes with metrics that only the kernel can honour.
//!
//! A flow's own route is looked at when it starts. A listener answers a SYN before that could
//! happen, so it goes by whether the host has any such route.

use std::collections::HashSet;

use sidewire_control::Reason;
use sidewire_host::TunedRoute;
use sidewire_host::firewall::Transport;

use super::Network;

#[derive(Default)]
pub(super) struct TunedRoutes {
    /// Read for the first listener, and added to by notices. Some may have gone since.
    on_host: Option<HashSet<TunedRoute>>,
}

impl Network {
    /// Why the kernel has to answer every SYN, if it has.
    pub fn obstacle_to_listeners(&self) -> Option<Reason> {
        self.obstacle_to_handshakes()
            .or_else(|| self.way_round_a_device())
            .or_else(|| self.metric_on_host().map(Reason::MetricOnHost))
    }

    fn metric_on_host(&self) -> Option<&'static str> {
        let may_be_ours = |route: &&TunedRoute| {
            let interface = route.interface.and_then(|index| self.interface(index));
            interface.is_none_or(|it| it.eligibility().is_ok())
        };
        let routes = self.tuned.on_host.iter().flatten().filter(may_be_ours);
        (routes.filter_map(|it| self.routing.foreign_metric(&it.metrics, Transport::Tcp))).min()
    }

    /// Brings [`Network::obstacle_to_listeners`] up to date for a new listener.
    pub fn look_for_metrics(&mut self) -> Result<(), Reason> {
        let is_clear = self.tuned.on_host.is_some() && self.metric_on_host().is_none();
        match is_clear || self.obstacle_to_handshakes().is_some() {
            true => Ok(()),
            false => self.read_tuned_routes(),
        }
    }

    fn read_tuned_routes(&mut self) -> Result<(), Reason> {
        if let Some(host) = &self.host {
            let routes = host.tuned_routes();
            let routes = routes.map_err(|errno| Reason::System("listing the routes", errno))?;
            self.tuned.on_host = Some(routes);
        }
        Ok(())
    }

    /// Takes the routes that were announced. `is_partial` says that other notices were lost.
    pub(super) fn add_tuned_routes(&mut self, routes: Vec<TunedRoute>, is_partial: bool) {
        let before = self.metric_on_host();
        let Some(known) = &mut self.tuned.on_host else {
            return;
        };
        known.extend(routes);
        if is_partial && let Err(reason) = self.read_tuned_routes() {
            tracing::warn!("listeners may miss a route's metrics: {reason}");
        }
        if before.is_none() && self.metric_on_host().is_some() {
            self.doubt_everything();
        }
    }

    /// These decide whether a route's `hoplimit` is one that only the kernel can honour.
    pub(super) fn set_hop_limits(&mut self, ttl: u8, hop_limit: u8) {
        let before = self.metric_on_host();
        (self.routing.default_ttl, self.routing.default_hop_limit) = (ttl, hop_limit);
        if before != self.metric_on_host() {
            self.doubt_everything();
        }
    }
}
