//! Telling the connections that are in shared memory, which have no device and no packets.

use sidewire_control::view::Socket;

const DRIVER: &str = "ring";

pub(super) fn carry(socket: &Socket) -> bool {
    socket.via.iter().any(|via| via.driver == DRIVER)
}

pub(super) fn count(sockets: &[Socket]) -> u64 {
    sockets.iter().filter(|socket| carry(socket)).count() as u64
}
