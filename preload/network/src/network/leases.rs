//! What brings a socket of the stack its frames.

use std::net::SocketAddr;

use libc::sock_filter;
use sidewire_control::Reason;
use sidewire_engine::Holder;
use sidewire_stack::Token;

use super::Network;
use super::claims::Claim;
use super::ports::Port;

/// What brings an endpoint its frames.
pub enum Lease {
    /// Nothing: they all go to the kernel.
    None,
    Claim(usize),
    Port(Port),
    /// The claim of the listener that accepted it.
    Accepted {
        listener: Token,
        local: SocketAddr,
        remote: SocketAddr,
    },
}

impl Lease {
    pub fn claim_id(&self) -> Option<usize> {
        match *self {
            Self::Claim(id) => Some(id),
            _ => None,
        }
    }
}

impl Network {
    /// Claims one connection. If it was `accepted`, a listener may come to want its port.
    pub fn claim_connection(
        &mut self,
        engine: &mut dyn Holder,
        local: SocketAddr,
        remote: SocketAddr,
        accepted: bool,
    ) -> Result<Lease, Reason> {
        let id = self.claim(engine, Claim::tcp(local, Some(remote)))?;
        if accepted {
            self.mark_port(id);
        }
        Ok(Lease::Claim(id))
    }

    pub(super) fn port_of(&self, lease: &Lease) -> Option<u16> {
        lease.claim_id().map(|id| self.claims[id].port())
    }

    /// For a socket on the lease's port: discards what has got past the flow rules.
    pub fn filter_like(&self, lease: &Lease) -> Vec<sock_filter> {
        let rules = lease
            .claim_id()
            .map(|id| self.claims[id].discarding_filter());
        [rules.unwrap_or_default(), vec![sidewire_sys::filter::KEEP]].concat()
    }

    /// Changes the interfaces on which a flow is steered.
    pub fn confine(
        &mut self,
        engine: &mut dyn Holder,
        lease: &Lease,
        entrances: Vec<u32>,
    ) -> Result<(), Reason> {
        lease
            .claim_id()
            .map_or(Ok(()), |id| self.confine_claim(engine, id, entrances))
    }

    /// False once its interface has lost its device.
    pub fn is_steered(&self, lease: &Lease) -> bool {
        lease
            .claim_id()
            .is_some_and(|id| self.claims[id].has_rules())
    }

    pub fn end_lease(&mut self, engine: &mut dyn Holder, lease: Lease) {
        match lease {
            Lease::Claim(id) => self.release(engine, id),
            Lease::Port(port) => self.return_port(port),
            Lease::None | Lease::Accepted { .. } => {}
        }
    }

    /// Ends a lease whose traffic goes on in the kernel, so that its port cannot be used again.
    pub(super) fn retire_lease(&mut self, engine: &mut dyn Holder, lease: Lease) {
        match lease {
            Lease::Port(port) => self.retire_port(engine, port),
            lease => self.end_lease(engine, lease),
        }
    }
}
