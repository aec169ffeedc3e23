//! No packet and no order of calls makes the stack panic or hand over a wrong byte.
//!
//! A test and the `frames` target in `tests/fuzz` both drive [`withstand`].

use crate::script::{CONNECTION, OFFER, Script, options};
use crate::{binding, packet};
use arbitrary::{Result, Unstructured};
use sidewire_stack::{Arrival, DatagramId, ReceiveMode, TcpOptions, TcpState, Token};
use std::io::IoSliceMut;
use std::net::Shutdown;

const STATES: [TcpState; 11] = {
    use TcpState::*;
    [
        Established,
        SynSent,
        SynReceived,
        FinWait1,
        FinWait2,
        TimeWait,
        Closed,
        CloseWait,
        LastAck,
        Listen,
        Closing,
    ]
};
const MOST_STEPS: usize = 100;

/// Plays the peer and the program as `input` dictates, and then lets everything end.
pub fn withstand(input: &[u8]) {
    let choices = &mut Unstructured::new(input);
    let mut trial = Trial::new(choices).expect("no list of choices is empty");
    for _ in 0..MOST_STEPS {
        if choices.is_empty() || trial.step(choices).is_err() {
            break;
        }
        trial.check_output();
    }
    trial.finish();
}

struct Trial {
    script: Script,
    datagrams: DatagramId,
    /// Packets may have any bytes, so the streams' contents cannot be known.
    is_raw: bool,
}

impl Trial {
    fn new(choices: &mut Unstructured) -> Result<Self> {
        let script = match choices.arbitrary()? {
            false => Script::new(),
            true => Script::between("[fd00::1]:80", "[fd00::2]:5000"),
        };
        let buffer = *choices.choose(&[None, None, Some(5000)])?;
        let options = options(|it| it.receive_buffer = buffer);
        let offer = choices.choose(&[OFFER, "mss 300 ts 9:0", "mss 1000 sackok ts 9:0"])?;
        let mut script = bring_to(*choices.choose(&STATES)?, script, &options, offer);
        Ok(Self {
            datagrams: script.stack.bind_datagram(binding("[::]:80"), Token(9)),
            is_raw: choices.arbitrary()?,
            script,
        })
    }

    fn step(&mut self, choices: &mut Unstructured) -> Result<()> {
        let script = &mut self.script;
        match choices.int_in_range(0..=63)? {
            0 => script.wire.path.mtu = choices.int_in_range(150..=70_000)?,
            1 => script.wire.room = *choices.choose(&[0, 2, usize::MAX, usize::MAX])?,
            2..8 => script.wait(1 << choices.int_in_range(0..=12)?),
            8..24 if script.id.is_some() => self.call(choices)?,
            8..24 => drop(script.accept()),
            24..44 if self.is_raw => self.deliver_anything(choices)?,
            _ => script.inject(&plausible_segment(script, choices)?),
        }
        Ok(())
    }

    fn call(&mut self, choices: &mut Unstructured) -> Result<()> {
        let script = &mut self.script;
        let (size, flags): (usize, [bool; 2]) = (size(choices)?, choices.arbitrary()?);
        match choices.int_in_range(0..=31)? {
            0 => drop(script.shutdown([Shutdown::Read, Shutdown::Write][size % 2])),
            1 if flags[0] => script.close(),
            2 => script.set(|it| it.receive_buffer = Some(size << 4)),
            3 => script.set(|it| [it.cork, it.keep_alive] = flags),
            4 => script.set(|it| (it.send_buffer, it.no_delay) = (Some(size), flags[0])),
            5 => export_and_import(script),
            6..20 => drop(script.try_write(size / 8, flags[0])),
            _ if self.is_raw => {
                let (id, mut bytes) = (script.id(), vec![0; size]);
                let buffers = &mut [IoSliceMut::new(&mut bytes)];
                let mode = [ReceiveMode::Consume, ReceiveMode::Peek][usize::from(flags[0])];
                let _ = script.stack.receive(script.now, id, buffers, 0, mode);
                (script.stack).receive_datagram(self.datagrams, buffers, flags[1]);
            }
            _ => drop(script.read(size)),
        }
        Ok(())
    }

    /// A sound packet or ICMP error with some bytes replaced, or any bytes at all.
    fn deliver_anything(&mut self, choices: &mut Unstructured) -> Result<()> {
        let script = &mut self.script;
        let (peer, local) = (script.peer.address, script.local.address);
        let error = |kind: [u8; 2]| [&kind[..], &[0, 0, 0, 0, 5, 0], &script.last].concat();
        let mut packet = match choices.int_in_range(0..=7)? {
            0 => choices.arbitrary::<&[u8]>()?.to_vec(),
            1 => packet::udp(&peer.to_string(), &local.to_string(), b"data"),
            2 => error(choices.arbitrary()?),
            3 => {
                let mut error = error([3, choices.int_in_range(0..=15)?]);
                let sum = packet::checksum(&error);
                error[2..4].copy_from_slice(&sum);
                packet::ip(peer.ip(), local.ip(), packet::ICMP, &error)
            }
            _ => script.packet(&plausible_segment(script, choices)?),
        };
        for _ in 0..choices.int_in_range(0..=4)? {
            if let Some(byte) = packet.get_mut(choices.int_in_range(0..=99)?) {
                *byte = choices.arbitrary()?;
            }
        }
        if choices.ratio(1, 8)? {
            packet.truncate(choices.int_in_range(0..=99)?);
        }
        let arrival = Arrival {
            interface: 1,
            checksums_verified: choices.ratio(7, 8)?,
        };
        script.stack.handle_packet(script.now, &packet, arrival);
        script.stack.handle_icmp(script.now, &packet);
        script.stack.handle_icmpv6(script.now, &packet);
        Ok(())
    }

    fn check_output(&mut self) {
        let script = &mut self.script;
        if self.is_raw {
            script.stack.transmit(script.now, &mut script.wire);
            for packet in script.wire.packets.drain(..) {
                packet::payload(&packet);
                script.last = packet;
            }
        } else {
            script.sent();
        }
    }

    fn finish(self) {
        let mut script = self.script;
        script.wire.room = usize::MAX;
        if script.id.is_some() {
            script.close();
        }
        if let Some(listener) = script.listener {
            script.stack.close_listener(script.now, listener);
        }
        script.wait(3_600_000);
        assert_eq!(script.stack.next_deadline(), None);
        assert!(script.stack.is_flushed());
    }
}

fn bring_to(state: TcpState, script: Script, options: &TcpOptions, offer: &str) -> Script {
    use TcpState::*;
    let mut script = match state {
        Listen => return script.listening(1, options),
        SynSent | SynReceived => script.connecting(options),
        _ => script.connecting(options).answered(offer),
    };
    let simultaneous = format!("S 0 {offer}");
    let steps: &[&str] = match state {
        SynReceived => &[&simultaneous],
        FinWait1 => &["shutdown"],
        FinWait2 => &["shutdown", ". 1 ack 2"],
        Closing => &["shutdown", "F. 1 ack 1"],
        TimeWait => &["shutdown", "F. 1 ack 2"],
        CloseWait => &["F. 1 ack 1"],
        LastAck => &["F. 1 ack 1", "shutdown"],
        Closed => &["R 1"],
        _ => &[],
    };
    for &step in steps {
        match step {
            "shutdown" => script.shutdown(Shutdown::Write).unwrap(),
            segment => script.inject(segment),
        }
        script.sent();
    }
    assert_eq!(
        script.state(),
        if state == TimeWait { Closed } else { state }
    );
    script
}

fn export_and_import(script: &mut Script) {
    let id = script.id();
    let is_live = script.state() != TcpState::Closed;
    if let Some(snapshot) = script.stack.snapshot(script.now, id).filter(|_| is_live) {
        let options = script.stack.options(id).clone();
        script.stack.forget(id);
        let imported = (script.stack).import(script.now, &snapshot, &options, CONNECTION);
        script.id = Some(imported.unwrap());
    }
}

/// Up to 65,535, and mostly far less.
fn size(choices: &mut Unstructured) -> Result<usize> {
    Ok(usize::from(choices.arbitrary::<u16>()?) >> choices.int_in_range(0..=8)?)
}

/// A number near `base`, or at a far edge.
fn near(base: u64, choices: &mut Unstructured) -> Result<i64> {
    let offset = match choices.int_in_range(0..=15)? {
        15 => choices.arbitrary::<u32>()?.into(),
        14 => (1 << 31) + choices.int_in_range(-2..=2)?,
        13 => choices.int_in_range(-70_000..=70_000)?,
        9..13 => choices.int_in_range(-3..=70)? * 100,
        8 => choices.int_in_range(-2..=2)?,
        _ => 0,
    };
    Ok(((base as i64 + offset) as i32).into())
}

/// A well-formed segment whose numbers bear some relation to the connection's.
fn plausible_segment(script: &Script, choices: &mut Unstructured) -> Result<String> {
    let info = script.id.map(|_| script.info()).unwrap_or_default();
    let rare = ["S", "S.", "R", "F.", "F.", "FS.", "P"];
    let flags = *rare.get(choices.int_in_range(0..=47)?).unwrap_or(&".");
    // The data that the test expects is numbered from the SYN.
    let may_open = script.listener.is_some() && flags.contains('S');
    let seq = match may_open || info.state == TcpState::SynSent {
        true => 0,
        false => near(info.bytes_received + 1, choices)?,
    };
    let end = match choices.arbitrary()? {
        255_u8 => seq + 60_000,
        index => seq + [0, 0, 0, 1, 100, 100, 1000, 4096][usize::from(index % 8)],
    };
    let acknowledged = info.bytes_acknowledged.max(1);
    let ack = near(acknowledged, choices)?;
    let window = choices.choose(&[65_535, 1000, 20, 1, 0])?;
    let mut text = format!("{flags} {seq}:{end} ack {ack} win {window}");
    match choices.int_in_range(0..=3)? {
        2 => {
            text += " sack";
            for _ in 0..choices.int_in_range(1..=4)? {
                let start = near(acknowledged, choices)?;
                text += &format!(" {start}:{}", near((start + 1000) as u64, choices)?);
            }
        }
        3 => {
            let ([mss, shift, stamp], echo): ([u8; 3], u32) = choices.arbitrary()?;
            text += &format!(" mss {mss} shift {shift} sackok ts {stamp}:{echo}");
        }
        _ => {}
    }
    Ok(text)
}
