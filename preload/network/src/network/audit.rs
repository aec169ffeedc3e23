//! Checking an open connection again, after the host's rules or routes may have changed.

use sidewire_control::Reason;
use sidewire_engine::{Holder, key_of};
use sidewire_host::RouteQuery;
use sidewire_host::firewall::{Flow, Transport};
use sidewire_stack::Token;

use super::Network;
use super::doubts::Doubts;

impl Network {
    /// Fails if the kernel has to carry from now on the open connection that is routed by `query`.
    pub fn audit_connection(
        &mut self,
        engine: &mut dyn Holder,
        token: Token,
        query: RouteQuery,
        doubts: &Doubts,
    ) -> Result<(), Reason> {
        let endpoint = &self.endpoints[key_of(token)];
        let Some((local, remote)) = endpoint.connection.map(|it| it.ends) else {
            return Ok(());
        };
        let renewal = endpoint.pass.as_ref().map(|pass| pass.next_renewal());
        let flow = Flow::new(Transport::Tcp, (local, remote));
        if !doubts.cover(&flow) && renewal.is_none_or(|due| engine.now < due) {
            renewal.into_iter().for_each(|due| self.plan_audit(due));
            return Ok(());
        }
        self.serve_detours(engine, local.ip(), remote.ip())?;
        engine.links.check_metrics(query)?;
        match self.endpoints[key_of(token)].pass.take() {
            Some(mut pass) => {
                let entrances = self.judge_connection(engine, &mut pass, query);
                self.plan_audit(pass.next_renewal());
                self.endpoints[key_of(token)].pass = Some(pass);
                let (entrances, claim) = (entrances?, self.lease(token).claim_id());
                claim.map_or(Ok(()), |id| self.confine_claim(engine, id, entrances))
            }
            // A raw socket can carry what leaves by no link of ours, but not by its ports' route.
            None if self.routing.by_port => match self.route(engine, query) {
                Err(Reason::NoRoute(_)) => Ok(()),
                route => route.map(drop),
            },
            None => Ok(()),
        }
    }
}
