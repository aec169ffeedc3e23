//! A stream in which each byte tells its position, and calls that write and check it.

use std::io::{IoSlice, IoSliceMut};
use std::ops::Range;

use sidewire_ring::{End, Memory, Moved};

/// No byte is 0, as new and freed memory is.
pub(crate) fn stream(positions: Range<u64>) -> Vec<u8> {
    positions.map(|it| (it % 251) as u8 + 1).collect()
}

/// Writes up to `most` further bytes.
pub(crate) fn send<M: Memory>(end: &mut End<M>, most: u64) -> Moved {
    let bytes = stream(end.written()..end.written() + most);
    end.write(&[IoSlice::new(&bytes)], 0, usize::MAX).unwrap()
}

/// Reads, checks and consumes up to `most` further bytes.
pub(crate) fn receive<M: Memory>(end: &mut End<M>, most: usize) -> Moved {
    let mut room = vec![0; most.min(end.unread().unwrap())];
    if room.is_empty() {
        return Moved::default();
    }
    let (from, count) = (
        end.consumed(),
        end.peek(&mut [IoSliceMut::new(&mut room)], 0),
    );
    assert_eq!(room, stream(from..from + count as u64));
    end.consume(count)
}

/// Leaves, and gives the bytes that TCP must carry again.
pub(crate) fn leave<M: Memory>(end: &mut End<M>) -> Vec<u8> {
    let (position, mut bytes) = (end.leave().unwrap(), vec![0; M::CAPACITY]);
    let count = end.copy_written(position, &mut bytes);
    bytes.truncate(count);
    bytes
}
