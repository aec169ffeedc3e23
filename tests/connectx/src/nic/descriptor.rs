//! A send descriptor (a WQE): a control segment, an Ethernet segment, and the data.

use super::completions::Syndrome;
use super::frame::{cut, fill_checksums};
use super::memory::Memory;
use crate::bytes::Fields;

pub(crate) const BLOCK: usize = 64;
const UNIT: usize = 16;
const NOP: u8 = 0x00;
const SEND: u8 = 0x0a;
const TSO: u8 = 0x0e;
const SIGNALLED: u8 = 2 << 2;
const NETWORK_CHECKSUM: u8 = 1 << 6;
const TRANSPORT_CHECKSUM: u8 = 1 << 7;
const INLINE: u32 = 1 << 31;
const HEADERS: usize = 30;
const ETHERNET_HEADERS: usize = 18;

/// The control segment's first eight bytes, which are also the doorbell.
#[derive(Clone, Copy)]
pub(crate) struct Control {
    pub(crate) index: u16,
    pub(crate) opcode: u8,
    pub(crate) queue_pair: u32,
    pub(crate) length: usize,
}

impl Control {
    pub(crate) fn of(bytes: &[u8]) -> Self {
        Self {
            index: bytes.be16(1),
            opcode: bytes.u8(3),
            queue_pair: bytes.be32(4) >> 8,
            length: usize::from(bytes.u8(7) & 0x3f) * UNIT,
        }
    }

    pub(crate) fn blocks(self) -> u16 {
        self.length.div_ceil(BLOCK).max(1) as u16
    }
}

pub(crate) struct Send {
    pub(crate) frames: Vec<Vec<u8>>,
    pub(crate) is_signalled: bool,
    /// The descriptor without what differs between queue pairs: their number, the padding, and
    /// the keys. Each address has become an offset in its region.
    pub(crate) essence: Vec<u8>,
}

pub(crate) type Refusal = (Syndrome, &'static str);

fn require(holds: bool, otherwise: &'static str) -> Result<(), Refusal> {
    holds.then_some(()).ok_or((Syndrome::Operation, otherwise))
}

pub(crate) fn execute(bytes: &[u8], memory: &Memory, needs_headers: bool) -> Result<Send, Refusal> {
    let mut send = Send {
        frames: Vec::new(),
        is_signalled: bytes.u8(11) & SIGNALLED != 0,
        essence: bytes.to_vec(),
    };
    send.essence.put(4, [0; 3]);
    let opcode = Control::of(bytes).opcode;
    if opcode == NOP {
        return Ok(send);
    }
    require(matches!(opcode, SEND | TSO), "an unknown opcode")?;
    let reserved = [0, 8, 9, 10, 12, 13, 14, 15, 16, 17, 18, 19, 24, 25, 26, 27];
    let is_clear = reserved.iter().all(|&offset| bytes.u8(offset) == 0);
    require(is_clear, "a reserved byte that is not zero")?;
    let (flags, segment) = (bytes.u8(20), usize::from(bytes.be16(22)));
    let headers = bytes.get(HEADERS..HEADERS + usize::from(bytes.be16(28)));
    let headers = headers.ok_or((Syndrome::Operation, "headers past the descriptor's end"))?;
    require(
        !needs_headers || headers.len() >= ETHERNET_HEADERS,
        "too few inline headers",
    )?;
    let payload = gather(&mut send.essence, HEADERS + headers.len(), memory)?;
    send.frames = match opcode {
        TSO => {
            let both = NETWORK_CHECKSUM | TRANSPORT_CHECKSUM;
            require(flags == both, "a burst without checksum offload")?;
            cut(headers, &payload, segment)
                .ok_or((Syndrome::Operation, "a burst that is not TCP"))?
        }
        _ => {
            require(segment == 0, "a segment size without a burst")?;
            vec![[headers, &payload].concat()]
        }
    };
    let asks = |bit| flags & bit != 0;
    for frame in &mut send.frames {
        fill_checksums(frame, asks(NETWORK_CHECKSUM), asks(TRANSPORT_CHECKSUM));
    }
    Ok(send)
}

/// Reads the data segments that follow `used` bytes, and leaves the descriptor's essence.
fn gather(bytes: &mut [u8], mut used: usize, memory: &Memory) -> Result<Vec<u8>, Refusal> {
    let mut payload = Vec::new();
    loop {
        let start = used.next_multiple_of(UNIT);
        bytes[used..start].fill(0);
        if start == bytes.len() {
            return Ok(payload);
        }
        let (count, key, address) = (
            bytes.be32(start),
            bytes.be32(start + 4),
            bytes.be64(start + 8),
        );
        if count & INLINE != 0 {
            used = start + 4 + (count & !INLINE) as usize;
            let data = bytes.get(start + 4..used);
            payload.extend(data.ok_or((Syndrome::Length, "data past the descriptor's end"))?);
            continue;
        }
        // The hardware takes a count of zero for two gigabytes.
        let offset = memory
            .offset(key, address, count, false)
            .filter(|_| count > 0);
        let offset = offset.ok_or((Syndrome::Protection, "a buffer outside its region"))?;
        payload.extend(memory.read(address, count as usize).unwrap_or_default());
        bytes.put(start + 4, [0; 4]);
        bytes.put(start + 8, offset.to_be_bytes());
        used = start + UNIT;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_flaw_is_refused_by_name() {
        let payload = [7_u8; 42];
        let address = payload.as_ptr().expose_provenance() as u64;
        let mut memory = Memory::of(std::process::id() as i32).unwrap();
        memory.register(0x100, address..address + 42, false);
        let mut sound = vec![0; BLOCK];
        sound.put(3, [SEND, 0, 0, 1, 4]);
        sound.put(28, 18_u16.to_be_bytes());
        sound.put(48, [0, 0, 0, 42, 0, 0, 1, 0]);
        sound.put(56, address.to_be_bytes());
        let frames = execute(&sound, &memory, true).ok().map(|it| it.frames);
        assert_eq!(frames, Some(vec![[&[0; 18], &payload[..]].concat()]));
        for (offset, byte, complaint) in [
            (3, 0x0b, "an unknown opcode"),
            (3, TSO, "a burst without checksum offload"),
            (25, 1, "a reserved byte that is not zero"),
            (23, 1, "a segment size without a burst"),
            (29, 17, "too few inline headers"),
            (29, 35, "headers past the descriptor's end"),
            (48, 0x80, "data past the descriptor's end"),
            (51, 0, "a buffer outside its region"),
            (51, 43, "a buffer outside its region"),
            (54, 2, "a buffer outside its region"),
        ] {
            let mut flawed = sound.clone();
            flawed[offset] = byte;
            let refusal = execute(&flawed, &memory, true).err();
            assert_eq!(refusal.map(|it| it.1), Some(complaint));
        }
    }
}
