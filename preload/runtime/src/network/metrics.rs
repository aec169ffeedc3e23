//! Routes with metrics that only the kernel can honour.
//!
//! A flow's own route is looked at when it starts. A listener answers a SYN before that could
//! happen, so it goes by whether the host has any such route.

use std::collections::HashSet;
use std::net::IpAddr;

use sidewire_control::Reason;
use sidewire_host::firewall::Transport;
use sidewire_host::{Metrics, Route, RouteQuery, TunedRoute, sysctl};

use super::Network;

#[derive(Default)]
pub(super) struct TunedRoutes {
    /// Read for the first listener, and added to by notices. Some may have gone since.
    on_host: Option<HashSet<TunedRoute>>,
    /// Whether the path cache has ever had one.
    has_been_used: bool,
}

impl Network {
    fn foreign_metric(&self, metrics: &Metrics, of: Transport) -> Option<&'static str> {
        metrics.foreign(of, [self.default_ttl, self.default_hop_limit])
    }

    /// The same for one destination, to which IPv6 also applies a setting of the route's interface.
    pub(super) fn foreign_metric_to(
        &self,
        destination: IpAddr,
        route: &Route,
        of: Transport,
    ) -> Option<&'static str> {
        self.foreign_metric(&route.metrics, of).or_else(|| {
            let applies = destination.is_ipv6() && !destination.is_multicast();
            let name = &self.interface(route.interface).filter(|_| applies)?.name;
            let limit = sysctl::number(&format!("ipv6/conf/{name}/hop_limit"))?;
            (limit != u64::from(self.default_hop_limit))
                .then_some("an interface with a hop_limit of its own")
        })
    }

    /// For a new path. A connection that has come to take it is found by the next audit.
    pub(super) fn note_tuned_path(&mut self, source: Option<IpAddr>, destination: IpAddr) {
        self.tuned.has_been_used = true;
        (self.doubts.hosts).extend(source.map(|source| (source, destination)));
        self.news().needs_service = true;
    }

    /// Fails if a connection that is routed by `query` has to be the kernel's for its metrics.
    pub(crate) fn check_metrics(&mut self, query: RouteQuery) -> Result<(), Reason> {
        if !self.tuned.has_been_used {
            return Ok(());
        }
        let position = self.find_path(query);
        let name = self.paths.entries[position].tcp_metric;
        name.map_or(Ok(()), |name| Err(Reason::Metric(name)))
    }

    /// Why the kernel has to answer every SYN, if it has.
    pub(crate) fn obstacle_to_listeners(&self) -> Option<Reason> {
        self.obstacle_to_handshakes()
            .or_else(|| self.metric_on_host().map(Reason::MetricOnHost))
    }

    fn metric_on_host(&self) -> Option<&'static str> {
        let may_be_ours = |route: &&TunedRoute| {
            let interface = route.interface.and_then(|index| self.interface(index));
            interface.is_none_or(|it| it.eligibility().is_ok())
        };
        let routes = self.tuned.on_host.iter().flatten().filter(may_be_ours);
        (routes.filter_map(|it| self.foreign_metric(&it.metrics, Transport::Tcp))).min()
    }

    /// Brings [`Network::obstacle_to_listeners`] up to date for a new listener.
    pub(crate) fn look_for_metrics(&mut self) -> Result<(), Reason> {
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

    /// Which `hoplimit` is foreign depends on these.
    pub(super) fn set_hop_limits(&mut self, ttl: u8, hop_limit: u8) {
        let before = self.metric_on_host();
        if (self.default_ttl, self.default_hop_limit) != (ttl, hop_limit) {
            (self.default_ttl, self.default_hop_limit) = (ttl, hop_limit);
            self.paths.clear();
        }
        if before != self.metric_on_host() {
            self.doubt_everything();
        }
    }
}
