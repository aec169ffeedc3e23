//! Copies to and from the program's lists of buffers.

use std::io::{IoSlice, IoSliceMut};

/// Hands `take` at most `limit` bytes of `data`, after the first `skip`, and says how many.
#[inline(always)]
pub(crate) fn gather(
    data: &[IoSlice<'_>],
    mut skip: usize,
    limit: usize,
    mut take: impl FnMut(&[u8]),
) -> usize {
    if let ([only], 0) = (data, skip)
        && only.len() <= limit
    {
        take(only);
        return only.len();
    }
    let mut taken = 0;
    for slice in data {
        let Some(rest) = slice.get(skip..) else {
            skip -= slice.len();
            continue;
        };
        let piece = &rest[..rest.len().min(limit - taken)];
        take(piece);
        taken += piece.len();
        skip = 0;
    }
    taken
}

/// Copies what fits of `bytes` into `buffers`, after their first `skip` bytes, and says how much.
#[inline]
pub(crate) fn scatter(buffers: &mut [IoSliceMut<'_>], skip: usize, bytes: &[u8]) -> usize {
    if let ([first, ..], 0) = (&mut *buffers, skip)
        && let Some(room) = first.get_mut(..bytes.len())
    {
        room.copy_from_slice(bytes);
        return bytes.len();
    }
    scatter_in_pieces(buffers, skip, bytes)
}

#[inline(never)]
fn scatter_in_pieces(buffers: &mut [IoSliceMut<'_>], mut skip: usize, bytes: &[u8]) -> usize {
    let mut rest = bytes;
    for buffer in buffers {
        if rest.is_empty() {
            break;
        }
        let Some(room) = buffer.get_mut(skip..) else {
            skip -= buffer.len();
            continue;
        };
        let (piece, later) = rest.split_at(rest.len().min(room.len()));
        room[..piece.len()].copy_from_slice(piece);
        rest = later;
        skip = 0;
    }
    bytes.len() - rest.len()
}

#[inline]
pub(crate) fn total_length(data: &[IoSlice<'_>]) -> usize {
    data.iter()
        .fold(0, |sum, slice| sum.saturating_add(slice.len()))
}
