//! The floor: an echo with no sockets and no stack, which turns each frame
//! around in a packet ring. What remains is the peer's kernel and one transmit call.

mod reflect;
mod ring;

use std::io;
use std::net::Ipv4Addr;
use std::process::Command;

use sidewire_lab::{Lab, echo};

use crate::server;
use ring::Ring;

/// Any would do: the floor answers on all.
const PORT: u16 = 7;

#[derive(clap::Args)]
pub(crate) struct Floor {
    interface_index: i32,
    address: Ipv4Addr,
}

/// The floor takes an address that its host lacks, so that the kernel stays silent.
pub(crate) fn command(lab: &Lab) -> Command {
    let [a, b, c, _] = lab.near.ipv4().octets();
    let address = Ipv4Addr::new(a, b, c, 3);
    let mut command = server::command(None);
    command.args([
        "floor",
        &lab.near.interface().index.to_string(),
        &address.to_string(),
    ]);
    command
}

impl Floor {
    pub(crate) fn serve(self) -> io::Result<()> {
        let mut ring = Ring::open(self.interface_index)?;
        let mac = ring.mac()?;
        echo::announce((self.address, PORT).into())?;
        let mut over = false;
        while !over {
            ring.answer_next(|frame| {
                let reply = reflect::reflect(frame, mac, self.address);
                over = reply.is_none() && reflect::is_reset(frame, self.address);
                reply
            })?;
        }
        Ok(())
    }
}
