//! The kernel's lists of sockets in `/proc/PID/net`. `sock_diag` would not do: it answers for the
//! caller's network namespace, and entering another takes `CAP_SYS_ADMIN`.

use std::collections::HashMap;
use std::net::{IpAddr, SocketAddr};

use sidewire_control::view::{Protocol, Socket, State};

use super::process::{self, Process};

const TABLES: [(&str, Protocol); 4] = [
    ("net/tcp", Protocol::Tcp),
    ("net/tcp6", Protocol::Tcp),
    ("net/udp", Protocol::Udp),
    ("net/udp6", Protocol::Udp),
];

/// The sockets of the process's network namespace, by inode.
pub(super) fn read(process: &Process) -> HashMap<u64, Socket> {
    let mut sockets = HashMap::new();
    for (name, protocol) in TABLES {
        let table = process::read(process.path(name));
        let rows = table.lines().filter_map(|row| parse(row, protocol));
        sockets.extend(rows.filter_map(|socket| Some((socket.inode?, socket))));
    }
    sockets
}

fn parse(row: &str, protocol: Protocol) -> Option<Socket> {
    let fields: Vec<_> = row.split_whitespace().collect();
    let [_, local, peer, state, queues, _, _, _, _, inode, .., last] = fields[..] else {
        return None;
    };
    let (sending, receiving) = queues.split_once(':')?;
    Some(Socket {
        inode: Some(inode.parse().ok()?),
        protocol,
        state: State::numbered(u8::from_str_radix(state, 16).ok()?),
        local: address(local),
        peer: address(peer),
        receive_queue: u64::from_str_radix(receiving, 16).ok()?,
        send_queue: u64::from_str_radix(sending, 16).ok()?,
        drops: last.parse().ok().filter(|_| protocol == Protocol::Udp),
        ..Socket::default()
    })
}

/// The address is printed as the words that hold it.
fn address(text: &str) -> Option<SocketAddr> {
    let (words, port) = text.split_once(':')?;
    let mut bytes = Vec::new();
    for start in (0..words.len()).step_by(8) {
        let word = u32::from_str_radix(words.get(start..start + 8)?, 16).ok()?;
        bytes.extend(word.to_ne_bytes());
    }
    let ip = match <[u8; 4]>::try_from(bytes) {
        Ok(ipv4) => IpAddr::from(ipv4),
        Err(bytes) => IpAddr::from(<[u8; 16]>::try_from(bytes).ok()?).to_canonical(),
    };
    let port = u16::from_str_radix(port, 16).ok()?;
    (port != 0).then_some((ip, port).into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_row_of_udp6_gives_its_addresses_queues_and_drops() {
        let row = " 52: 000000FD000000000000000001000000:1F90 00000000000000000000000000000000:0000 \
                   07 00000000:00000340 00:00000000 00000000 0 0 4711 2 0000000000000000 9";
        let socket = parse(row, Protocol::Udp).unwrap();
        assert_eq!(socket.local, "[fd00::1]:8080".parse().ok());
        assert_eq!((socket.peer, socket.state), (None, State::Unconnected));
        assert_eq!((socket.inode, socket.drops), (Some(4711), Some(9)));
        assert_eq!((socket.receive_queue, socket.send_queue), (832, 0));
    }
}
