//! The bodies of the `netlink` and `rulesets` targets in `tests/fuzz`.

pub use crate::firewall::fuzzing::judge_by_ruleset;
use crate::netlink::Message;
use crate::{changes, interface, neighbour, route, sockets};

/// Reads `datagram` as each kind of reply and notice, and says how many readings made sense.
pub fn read_as_everything(datagram: &[u8]) -> usize {
    let readings = Message::all(datagram).flat_map(|message| {
        [
            interface::parse_link(message).map(|link| drop(link.eligibility())),
            interface::parse_address(message).map(drop),
            route::parse(message).map(drop),
            neighbour::parse(message).map(drop),
            changes::parse(message).map(drop),
            sockets::parse(message).map(drop),
        ]
    });
    readings.flatten().count()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::netlink::{Request, Socket};

    /// The kernel's description of each link, address and route, as a datagram of its own.
    fn real_replies() -> Vec<Vec<u8>> {
        let lab = sidewire_lab::Lab::new().unwrap();
        let socket = lab.near.run(|| Socket::open(None)).unwrap();
        let framed = |message: Message<'_>| {
            let (length, kind) = (16 + message.payload.len() as u32, message.kind);
            let header = [&length.to_ne_bytes()[..], &kind.to_ne_bytes(), &[0; 10]];
            Some([&header.concat(), message.payload].concat())
        };
        let dump = |kind| socket.request(&Request::dump(kind, &[0; 16]), framed);
        [libc::RTM_GETLINK, libc::RTM_GETADDR, libc::RTM_GETROUTE]
            .map(|kind| dump(kind).unwrap())
            .concat()
    }

    #[test]
    fn replies_with_any_bytes_changed() {
        let mut rng = fastrand::Rng::with_seed(0);
        for reply in real_replies() {
            assert!(read_as_everything(&reply) > 1);
            for _ in 0..500 {
                let mut damaged = reply.clone();
                for _ in 0..4 {
                    damaged[rng.usize(..reply.len())] = rng.u8(..);
                }
                read_as_everything(&damaged);
            }
        }
    }
}
