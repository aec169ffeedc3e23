//! Whether the kernel or another process is serving connections on a port that we could bind, as
//! when an old server's workers are still finishing. Steering the port would cut them off.

use std::collections::{HashMap, HashSet};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::RawFd;

use sidewire_stack::TcpState;
use sidewire_sys::kernel;

use crate::network::Claim;
use crate::runtime::Runtime;

impl Runtime {
    /// A connection that is changing hands shows in both places for a moment, so looking at the
    /// markers before and after the kernel's table cannot miss it.
    pub(super) fn are_in_use<'a>(
        &mut self,
        claims: impl IntoIterator<Item = &'a Claim>,
        kernel_may_have_some: bool,
    ) -> Vec<bool> {
        let port = |claim: &Claim| claim.binding.address.port();
        let markers = &self.network.markers;
        let marked = |claim| markers.is_marked_elsewhere(port(claim));
        let claims: Vec<_> = claims.into_iter().map(|it| (it, marked(it))).collect();
        if !kernel_may_have_some || claims.iter().all(|it| it.1) {
            return claims.iter().map(|it| it.1).collect();
        }
        let (theirs, closed) = self.ends_of_others();
        if claims.iter().any(|it| closed.contains(&port(it.0))) {
            self.stack.divert_for_predecessors();
        }
        let in_use = claims.into_iter().map(|(claim, was_marked)| {
            let mut addresses = theirs.get(&port(claim)).into_iter().flatten();
            was_marked || addresses.any(|&it| claim.covers(it)) || marked(claim)
        });
        in_use.collect()
    }

    /// By port, the local addresses of the kernel's connections that are not ours, and then the ports
    /// on which it has only closed ones.
    fn ends_of_others(&self) -> (HashMap<u16, HashSet<IpAddr>>, HashSet<u16>) {
        let ours = self.sockets.iter().filter_map(|(_, it)| it.connection());
        let ours = ours.chain(self.stack.orphans().into_iter().map(|(id, _)| id));
        // The table lists their frozen sockets.
        let ours: HashSet<_> = ours.map(|id| self.stack.endpoints(id)).collect();
        let (mut ends, mut closed) = (HashMap::<_, HashSet<_>>::new(), HashSet::new());
        any_row(["tcp", "tcp6"], |row| {
            // A connection to the same address goes through loopback, which no flow rule touches.
            if row.remote.ip() == row.local.ip() || row.state == TcpState::Listen as u8 {
                return false;
            }
            if !row.can_lose_data() {
                closed.insert(row.local.port());
            } else if !ours.contains(&(row.local, row.remote)) {
                ends.entry(row.local.port())
                    .or_default()
                    .insert(row.local.ip());
            }
            false
        });
        (ends, closed)
    }
}

/// Whether a UDP socket other than `ours` has the port, on every address or on one that `concerns`
/// us.
pub(super) fn has_others(port: u16, ours: RawFd, concerns: impl Fn(IpAddr) -> bool) -> bool {
    let ours = kernel::socket_inode(ours);
    any_row(["udp", "udp6"], |row| {
        let overlaps = row.local.ip().is_unspecified() || concerns(row.local.ip());
        row.local.port() == port && overlaps && ours != Some(row.inode)
    })
}

fn any_row(tables: [&str; 2], mut test: impl FnMut(&Row) -> bool) -> bool {
    tables.iter().any(|table| {
        let text = std::fs::read_to_string(format!("/proc/thread-self/net/{table}"));
        text.is_ok_and(|text| text.lines().filter_map(Row::parse).any(|row| test(&row)))
    })
}

/// A socket in one of the kernel's tables.
struct Row {
    local: SocketAddr,
    remote: SocketAddr,
    state: u8,
    /// 0 once it has been closed.
    inode: u64,
}

impl Row {
    fn parse(line: &str) -> Option<Self> {
        let mut fields = line.split_whitespace();
        Some(Self {
            local: parse_end(fields.nth(1)?)?,
            remote: parse_end(fields.next()?)?,
            state: u8::from_str_radix(fields.next()?, 16).ok()?,
            inode: fields.nth(5)?.parse().ok()?,
        })
    }

    fn can_lose_data(&self) -> bool {
        let is = |state: TcpState| self.state == state as u8;
        !(is(TcpState::TimeWait)
            || is(TcpState::Listen)
            || is(TcpState::FinWait2) && self.inode == 0)
    }
}

fn parse_end(field: &str) -> Option<SocketAddr> {
    let (address, port) = field.split_once(':')?;
    Some((parse_address(address)?, u16::from_str_radix(port, 16).ok()?).into())
}

/// The kernel prints each 32-bit word as the processor reads it.
fn parse_address(hex: &str) -> Option<IpAddr> {
    let word = |index: usize| {
        Some(
            u32::from_str_radix(hex.get(index * 8..index * 8 + 8)?, 16)
                .ok()?
                .to_ne_bytes(),
        )
    };
    if hex.len() == 8 {
        return Some(Ipv4Addr::from(word(0)?).into());
    }
    let words = [word(0)?, word(1)?, word(2)?, word(3)?];
    Some(Ipv6Addr::from(*words.as_flattened().first_chunk::<16>()?).to_canonical())
}

#[cfg(test)]
mod tests {
    use std::net::{TcpListener, TcpStream};

    use super::*;

    #[test]
    fn the_kernels_table_shows_a_connection_and_not_its_listener() {
        for bound in ["127.0.0.1:0", "[::ffff:127.0.0.1]:0"] {
            let listener = TcpListener::bind(bound).unwrap();
            let local =
                SocketAddr::from((Ipv4Addr::LOCALHOST, listener.local_addr().unwrap().port()));
            let is_listed = || {
                any_row(["tcp", "tcp6"], |row| {
                    row.can_lose_data() && row.local == local
                })
            };
            assert!(!is_listed());
            let _ends = (
                TcpStream::connect(local).unwrap(),
                listener.accept().unwrap(),
            );
            assert!(is_listed());
        }
    }
}
