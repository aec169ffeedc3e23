//! The two hosts and the links between them.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use crate::error::{During, Error};
use crate::ports::BorrowedPort;
use crate::relay::Relay;
use crate::{Card, Host, Interface, Tap};

const NEAR: u8 = 1;
const FAR: u8 = 2;
const MIDDLE: u8 = 3;
/// Real ports keep their names, so the veths beside them start at eth100.
const FIRST_LINK_BESIDE_PORTS: u8 = 100;

/// Two hosts that can reach each other over IPv4 and IPv6, and nothing else.
/// They are alike; by convention sidewire runs on the near one.
pub struct Lab {
    ports: Vec<BorrowedPort>,
    pub near: Host,
    pub far: Host,
    links: u8,
    /// What lies between the hosts of a long link.
    _middle: Option<(Relay, Host)>,
}

/// The two ends of a veth pair.
#[derive(Clone, Debug)]
pub struct Link {
    pub near: Interface,
    pub far: Interface,
}

impl Lab {
    /// Needs root, or an earlier [`become_privileged`](crate::become_privileged).
    pub fn new() -> Result<Self, Error> {
        let mut lab = Self::unconnected()?;
        let link = lab.add_link()?;
        Ok(lab.with_first_link(link))
    }

    /// A lab whose first link is the cable between two of this machine's ports.
    /// They must be down, and are given back down, with their offloads on.
    pub fn on_ports(near: &str, far: &str) -> Result<Self, Error> {
        let mut lab = Self::unconnected()?;
        let mut link = lab.next_link();
        lab.ports
            .push(BorrowedPort::take(near, &lab.near, &mut link.near)?);
        lab.ports
            .push(BorrowedPort::take(far, &lab.far, &mut link.far)?);
        let link = lab.bring_up(link)?;
        lab.links = FIRST_LINK_BESIDE_PORTS;
        Ok(lab.with_first_link(link))
    }

    /// A lab whose first link has this round-trip time. Each host has a veth to a third, in which
    /// two threads of this process pass the frames on.
    pub fn with_round_trip(time: Duration) -> Result<Self, Error> {
        let mut lab = Self::unconnected()?;
        let (link, middle) = (lab.next_link(), Host::new(Interface::planned(0, MIDDLE))?);
        let join = |number, host: &Host, end| {
            let mut inner = Interface::planned(number, MIDDLE);
            middle.add_veth([&inner, end], host)?;
            inner.bring_up(middle.netlink())?;
            middle
                .run(|| Tap::open(inner.index))
                .during("open a packet socket")
        };
        let taps = [
            join(0, &lab.near, &link.near)?,
            join(1, &lab.far, &link.far)?,
        ];
        let relay = Relay::start(taps, time / 2).during("start a thread")?;
        let link = lab.bring_up(link)?;
        lab._middle = Some((relay, middle));
        Ok(lab.with_first_link(link))
    }

    /// A lab whose near host has an emulated card. `plug` makes it, and both ends of its link.
    pub fn with_card<C: Card + 'static>(
        plug: impl FnOnce([&Host; 2], &Link) -> io::Result<C>,
    ) -> Result<(Self, Arc<C>), Error> {
        let mut lab = Self::unconnected()?;
        let link = lab.next_link();
        let card = Arc::new(plug([&lab.near, &lab.far], &link).during("plug a card in")?);
        lab.near.install(Arc::clone(&card) as _)?;
        let link = lab.bring_up(link)?;
        Ok((lab.with_first_link(link), card))
    }

    fn with_first_link(mut self, link: Link) -> Self {
        self.near.set_interface(link.near);
        self.far.set_interface(link.far);
        self
    }

    fn unconnected() -> Result<Self, Error> {
        Ok(Self {
            ports: Vec::new(),
            near: Host::new(Interface::planned(0, NEAR))?,
            far: Host::new(Interface::planned(0, FAR))?,
            links: 0,
            _middle: None,
        })
    }

    /// Joins the hosts by one more veth pair, on a subnet of its own.
    pub fn add_link(&mut self) -> Result<Link, Error> {
        let link = self.next_link();
        self.near.add_veth([&link.near, &link.far], &self.far)?;
        self.bring_up(link)
    }

    /// Switches checksum and segmentation offload at both ends of the first
    /// link. With them off, every frame fits the MTU and has finished checksums.
    pub fn set_offloads(&self, on: bool) -> Result<(), Error> {
        self.near.set_offloads(self.near.interface(), on)?;
        self.far.set_offloads(self.far.interface(), on)
    }

    fn next_link(&mut self) -> Link {
        let number = self.links;
        self.links = number.wrapping_add(1);
        Link {
            near: Interface::planned(number, NEAR),
            far: Interface::planned(number, FAR),
        }
    }

    /// Neither end has a carrier until both are up.
    fn bring_up(&self, mut link: Link) -> Result<Link, Error> {
        link.near.bring_up(self.near.netlink())?;
        link.far.bring_up(self.far.netlink())?;
        link.near.configure(self.near.netlink())?;
        link.far.configure(self.far.netlink())?;
        Ok(link)
    }
}
