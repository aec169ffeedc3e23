//! One end of a link: its names, and bringing it up.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::path::Path;
use std::thread::sleep;
use std::time::{Duration, Instant};

use crate::error::{During, Error};
use crate::netlink::Netlink;

/// A real port can take this long to find its carrier.
const TIMEOUT: Duration = Duration::from_secs(30);

/// One end of a link. On link `N`, the near host (`H` = 1) and the far host
/// (`H` = 2) have 198.18.`N`.`H`/24 and 2001:db8:`N`::`H`/64. A veth is called
/// eth`N` at both ends, and has the MAC address 02:00:00:00:`N`:`H`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Interface {
    pub name: String,
    pub index: u32,
    pub mac: [u8; 6],
    pub ipv4: Ipv4Addr,
    pub ipv6: Ipv6Addr,
}

impl Interface {
    /// A veth end that does not exist yet, and so has no index.
    pub(crate) fn planned(link: u8, host: u8) -> Self {
        Self {
            name: format!("eth{link}"),
            index: 0,
            mac: [2, 0, 0, 0, link, host],
            ipv4: Ipv4Addr::new(198, 18, link, host),
            ipv6: Ipv6Addr::new(0x2001, 0xdb8, link.into(), 0, 0, 0, 0, host.into()),
        }
    }

    pub(crate) fn bring_up(&mut self, netlink: &Netlink) -> Result<(), Error> {
        let step = format!("bring up {}", self.name);
        self.index = netlink.index(&self.name).during(&step)?;
        netlink.set_up(self.index).during(&step)
    }

    /// Waits for the carrier, adds the addresses, and waits until they answer.
    /// The kernel finishes the first and the last in the background.
    pub(crate) fn configure(&self, netlink: &Netlink) -> Result<(), Error> {
        let running = |(flags, _)| flags & libc::IFF_RUNNING != 0;
        wait_until(|| netlink.describe(self.index).is_ok_and(running))
            .during(&format!("find a carrier on {}", self.name))?;
        self.add_address(netlink, self.ipv4.into(), 24)?;
        if Path::new("/proc/sys/net/ipv6").exists() {
            self.add_address(netlink, self.ipv6.into(), 64)?;
        }
        Ok(())
    }

    fn add_address(&self, netlink: &Netlink, address: IpAddr, prefix: u8) -> Result<(), Error> {
        let step = format!("add {address} to {}", self.name);
        netlink
            .add_address(self.index, address, prefix)
            .during(&step)?;
        wait_until(|| netlink.is_local(address)).during(&step)
    }
}

fn wait_until(ready: impl Fn() -> bool) -> io::Result<()> {
    let start = Instant::now();
    while !ready() {
        if start.elapsed() > TIMEOUT {
            return Err(io::ErrorKind::TimedOut.into());
        }
        sleep(start.elapsed().min(Duration::from_millis(20)));
    }
    Ok(())
}
