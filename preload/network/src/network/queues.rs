//! Further engines: their queues, and the flow rules that bring them their sockets' frames.

use sidewire_control::Reason;
use sidewire_drivers::{Flow, Protocol};
use sidewire_engine::{Holder, Links, key_of};
use sidewire_host::{Host, Interface};
use sidewire_stack::Token;

use super::Network;
use super::claims::{Claim, OldRules};
use super::devices::check_descriptors;
use super::endpoints::Opened;
use super::leases::Lease;

impl Network {
    /// Links with no queue yet, which ask the kernel for routes as the first engine's do.
    pub fn further_links(&self) -> Result<Links, Reason> {
        self.routing.check_namespace()?;
        let ours = self.host.as_ref().ok_or(Reason::NoDevice)?;
        let host = Host::without_changes().map_err(|it| Reason::System("netlink", it))?;
        match self.routes_by_user && host.user() != ours.user() {
            true => Err(Reason::OtherUser(ours.user())),
            false => Ok(Links::new(host)),
        }
    }

    /// Opens a queue for that engine on each device that has none for it, and gives it to `add`.
    pub fn open_queues(
        &mut self,
        engine: &mut dyn Holder,
        engine_number: usize,
        mut add: impl FnMut(&Interface, Box<dyn sidewire_drivers::Queue>),
    ) -> Result<(), Reason> {
        for position in 0..self.links.len() {
            let link = &mut self.links[position];
            if link.has_queue(engine_number) {
                continue;
            }
            self.routing.check_namespace()?;
            let host = self.host.as_ref().ok_or(Reason::NoDevice)?;
            check_descriptors(std::os::fd::AsRawFd::as_raw_fd(&host.changes_descriptor()))?;
            let queue = engine.lend(|| link.open_queue(engine_number))?;
            add(link.interface(), queue);
            self.renew_anchors();
        }
        Ok(())
    }

    /// For an engine that has dropped its queues.
    pub fn forget_queues(&mut self, engine_number: usize) {
        self.links
            .iter_mut()
            .for_each(|it| it.forget_queue(engine_number));
    }

    /// Whether the queue that the engine has on this interface is of the device that is open now.
    pub fn has_queue(&self, engine_number: usize, interface: u32) -> bool {
        let link = self.position_of(interface).map(|it| &self.links[it]);
        link.is_some_and(|it| it.has_queue(engine_number))
    }

    /// Has the frames of an endpoint, and of the claims in `others`, come to that engine. The
    /// engine that had them may get them too, until the caller releases the `old` rules.
    pub fn redirect_endpoint(
        &mut self,
        engine: &mut dyn Holder,
        token: Token,
        others: &[usize],
        engine_number: usize,
        old: &mut OldRules,
    ) -> Result<(), Reason> {
        let endpoint = &mut self.endpoints[key_of(token)];
        let own = match endpoint.lease {
            Lease::Accepted { local, remote, .. } if engine_number != 0 => {
                let id =
                    self.add_claim(engine, Claim::tcp(local, Some(remote)), None, engine_number)?;
                self.endpoints[key_of(token)].diversion = Some(id);
                return Ok(());
            }
            Lease::Port(ref port) => Some(port.claim_id()),
            ref lease => lease.claim_id(),
        };
        if let Some((id, Opened { ends, .. })) = endpoint.diversion.take().zip(endpoint.connection)
        {
            // Its listener's rule brings the frames home before the connection is back.
            engine.park(Flow {
                protocol: Protocol::Tcp,
                local_address: ends.0.ip(),
                local_port: ends.0.port(),
                remote: Some(ends.1),
            });
            self.release(engine, id);
        }
        let claims = own.into_iter().chain(others.iter().copied());
        let outcomes = claims.map(|id| self.redirect(engine, id, engine_number, old));
        outcomes.fold(Ok(()), Result::and)
    }
}
