//! The floor: a UDP echo with no sockets and no stack, which turns each frame around in the driver.
//!
//! It is a program of its own because the drivers make inline system calls, which would keep the
//! first socket of every other measured program with the kernel.

use std::net::{IpAddr, UdpSocket};

use sidewire_drivers::{Checksums, DriverKind, Flow, Protocol, QueueId};
use sidewire_lab::echo::{MESSAGE_LENGTH, announce};

const FRAME: usize = 42 + MESSAGE_LENGTH;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let address: IpAddr = std::env::args().nth(1).ok_or("name an address")?.parse()?;
    let interfaces = sidewire_host::Host::open()?.interfaces()?;
    let interface = interfaces.iter().find(|it| it.addresses.contains(&address));
    let interface = interface.ok_or("no interface has that address")?;
    let mut driver = sidewire_drivers::open(DriverKind::Verbs, interface)?;
    let socket = UdpSocket::bind((address, 0))?;
    let flow = Flow {
        protocol: Protocol::Udp,
        local_address: address,
        local_port: socket.local_addr()?.port(),
        remote: None,
    };
    driver.device.steer(&flow, QueueId::FIRST)?;
    announce(socket.local_addr()?)?;
    let mut request = [0; FRAME];
    loop {
        let mut keep = |frame: sidewire_drivers::Frame<'_>| request.copy_from_slice(frame.bytes);
        if driver.queue.receive(1, &mut keep)? == 1 {
            let answer = driver.queue.reserve(FRAME)?;
            answer.copy_from_slice(&request);
            // The MAC addresses, the IP addresses and the ports.
            for (first, length) in [(0, 6), (26, 4), (34, 2)] {
                answer[first..][..length].copy_from_slice(&request[first + length..][..length]);
                answer[first + length..][..length].copy_from_slice(&request[first..][..length]);
            }
            driver.queue.commit_and_flush(Checksums::Device)?;
        }
    }
}
