//! Echoes 64-byte messages between two stacks in memory, with no device and no descriptors.

use sidewire_stack::{
    Arrival, Binding, Busy, Config, ConnectionId, Event, Instant, Path, ReceiveMode, Route, Stack,
    TcpOptions, Token, Wire,
};
use std::hint::black_box;
use std::io::{IoSlice, IoSliceMut};
use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use sidewire_tests::Program;

use super::callgrind::Callgrind;
use crate::c_library::{MARK, mark};

const ECHOES: usize = 200;
/// So many connections take turns, so that no look-up repeats the last.
const BUSY: usize = 100;
const MESSAGE: [u8; 64] = [7; 64];
const SERVER: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::new(10, 0, 0, 1)), 7);

/// Holds the few packets of one exchange.
struct Frames {
    frames: [(usize, [u8; 256]); 4],
    count: usize,
}

impl Wire for Frames {
    fn path(&mut self, _: &mut Route) -> Path {
        Path {
            mtu: 1500,
            checksum_offload: true,
        }
    }

    fn send(
        &mut self,
        _: &mut Route,
        length: usize,
        write: impl FnOnce(&mut [u8]),
    ) -> Result<(), Busy> {
        let frame = self.frames.get_mut(self.count).ok_or(Busy)?;
        frame.0 = length;
        write(&mut frame.1[..length]);
        self.count += 1;
        Ok(())
    }
}

struct Host {
    stack: Stack,
    wire: Frames,
}

impl Host {
    fn new() -> Self {
        Self {
            stack: Stack::new(Config::default(), Instant::default()),
            wire: Frames {
                frames: [(0, [0; 256]); 4],
                count: 0,
            },
        }
    }

    fn take(&mut self, now: Instant, wire: &mut Frames) {
        let arrival = Arrival {
            interface: 1,
            checksums_verified: true,
        };
        for (length, frame) in &wire.frames[..std::mem::take(&mut wire.count)] {
            self.stack.handle_packet(now, &frame[..*length], arrival);
        }
        while let Some(event) = self.stack.poll_event() {
            black_box::<Event>(event);
        }
        self.stack.transmit(now, &mut self.wire);
    }

    fn receive(&mut self, now: Instant, id: ConnectionId) {
        let mut message = [0; MESSAGE.len()];
        let buffers = &mut [IoSliceMut::new(&mut message)];
        let length = self
            .stack
            .receive(now, id, buffers, 0, ReceiveMode::Consume);
        assert_eq!(length, Ok(MESSAGE.len()));
    }

    fn send(&mut self, now: Instant, id: ConnectionId) {
        let data = &[IoSlice::new(black_box(&MESSAGE))];
        let length = self.stack.send(now, id, data, 0, false, &mut self.wire);
        assert_eq!(length, Ok(MESSAGE.len()));
    }
}

fn connect(client: &mut Host, server: &mut Host, count: u32) -> Option<Vec<[ConnectionId; 2]>> {
    let (now, options) = (Instant::default(), TcpOptions::default());
    let binding = Binding {
        address: SERVER,
        v6_only: false,
        interface: None,
    };
    let listener = server.stack.listen(binding, 1, &options, Token(0));
    let pair = |index: u32| {
        let token = Token(index.into());
        let local = SocketAddr::from((Ipv4Addr::from_bits(0x0a01_0000 + index), 40_000));
        let near = client.stack.connect(now, local, SERVER, &options, token);
        for _ in 0..2 {
            client.take(now, &mut server.wire);
            server.take(now, &mut client.wire);
        }
        Some([near.ok()?, server.stack.accept(listener, token)?])
    };
    (1..=count).map(pair).collect()
}

/// Counts the work of both ends, which is the same.
pub(crate) fn echo_in_memory(connections: u32) -> crate::Result<()> {
    let (mut client, mut server) = (Host::new(), Host::new());
    let pairs = connect(&mut client, &mut server, connections).ok_or("a handshake failed")?;
    let busy = pairs.iter().step_by(pairs.len().div_ceil(BUSY).max(1));
    for (round, &[near, far]) in busy.cycle().take(3 * ECHOES).enumerate() {
        if round == 2 * ECHOES {
            mark();
        }
        let now = Instant::from_nanos(20_000 * (round as u64 + 1));
        client.send(now, near);
        client.stack.catch_up();
        server.take(now, &mut client.wire);
        server.receive(now, far);
        server.send(now, far);
        server.stack.catch_up();
        client.take(now, &mut server.wire);
        client.receive(now, near);
    }
    mark();
    // Freeing so many connections under callgrind would take seconds.
    std::mem::forget((client, server));
    Ok(())
}

/// The instructions for one end to take a message, read it, answer, and catch up.
pub(super) fn count(connections: u32) -> crate::Result<f64> {
    let callgrind = Callgrind::new()?;
    let mut command = callgrind.command(None, [MARK; 2]);
    command.args(["stack-echo", &connections.to_string()]);
    let stretches = callgrind.run(Program::start_here(&mut command))?;
    let echoes = stretches.get(1).ok_or("callgrind missed the echoes")?;
    Ok(echoes.instructions() as f64 / (2 * ECHOES) as f64)
}
