//! Tells the notices of the host's rules from those of softnic's own tables.
//!
//! Every flow that any process steers adds an element to such a table, and so raises a notice
//! and a new generation. A socket filter drops those, so that they wake nobody.

use libc::{
    BPF_ADD, BPF_ALU, BPF_B, BPF_H, BPF_IND, BPF_JEQ, BPF_JGT, BPF_JMP, BPF_K, BPF_LD, BPF_LDX,
    BPF_LEN, BPF_LSH, BPF_MEM, BPF_MISC, BPF_RET, BPF_ST, BPF_TAX, BPF_W, BPF_X,
    NFT_MSG_DELSETELEM, NFT_MSG_NEWGEN, NFT_MSG_NEWSETELEM, NFT_MSG_NEWTABLE, sock_filter,
};

use super::{HEADER, OUR_PREFIX, TABLE_NAME, command, family, has_our_name, has_owner, kind};
use crate::netlink::Message;

/// A datagram can hold the notices of a whole transaction, and a filter has no loops. Longer
/// ones are sorted out by [`is_news`].
const MESSAGES_FILTERED: usize = 8;

/// Only a table's own notice shows its owner. So once there is a lookalike, all that bear our
/// name count, until the rules are read again and it has gone.
pub(in crate::firewall) fn is_news(message: Message<'_>, has_lookalike: &mut bool) -> bool {
    let Some((&[number, ..], attributes)) = message.split::<HEADER>() else {
        return true;
    };
    if command(message) == NFT_MSG_NEWGEN || family(number.into()).is_none() {
        return false;
    }
    if !has_our_name(number, attributes.bytes(TABLE_NAME).unwrap_or_default()) {
        return true;
    }
    *has_lookalike |= command(message) == NFT_MSG_NEWTABLE && !has_owner(attributes);
    *has_lookalike
}

/// Drops a datagram only if each of its messages is a new generation, or an element of a table
/// with our name. The reader trusts no element of a lookalike, so that is safe for those too.
pub(super) fn filter() -> Vec<sock_filter> {
    let step = |code: u32, k: u32, jt: u8, jf: u8| {
        let code = code as u16;
        sock_filter { code, jt, jf, k }
    };
    let plain = |code, k| step(code, k, 0, 0);
    let load = |size, offset| plain(BPF_LD | size | BPF_IND, offset);
    let (keep, drop) = (plain(BPF_RET, u32::MAX), plain(BPF_RET, 0));
    // A filter loads in network order, and netlink's headers are in the host's.
    let is = |value: u16, jt, jf| step(BPF_JMP | BPF_JEQ | BPF_K, value.to_be().into(), jt, jf);
    let byte_of_length = |rank| {
        if cfg!(target_endian = "little") {
            rank
        } else {
            3 - rank
        }
    };

    // The table's name is the first attribute.
    let mut is_ours = vec![load(BPF_H, 22), is(TABLE_NAME, 1, 0), keep];
    let name = (24..).zip(OUR_PREFIX.iter().copied());
    for (offset, byte) in name.chain([(16, libc::NFPROTO_NETDEV as u8)]) {
        let matches = step(BPF_JMP | BPF_JEQ | BPF_K, byte.into(), 1, 0);
        is_ours.extend([load(BPF_B, offset), matches, keep]);
    }
    // X holds the offset of the message. Linux sends none of 64 KiB.
    let mut message = vec![
        load(BPF_H, 4),
        is(kind(NFT_MSG_NEWGEN), 3 + is_ours.len() as u8, 0),
        is(kind(NFT_MSG_NEWSETELEM), 2, 0),
        is(kind(NFT_MSG_DELSETELEM), 1, 0),
        keep,
    ];
    message.extend(is_ours);
    message.extend([
        load(BPF_B, byte_of_length(1)),
        plain(BPF_ALU | BPF_LSH | BPF_K, 8),
        plain(BPF_ALU | BPF_ADD | BPF_X, 0),
        plain(BPF_ST, 0),
        load(BPF_B, byte_of_length(0)),
        plain(BPF_LDX | BPF_MEM, 0),
        plain(BPF_ALU | BPF_ADD | BPF_X, 0),
        plain(BPF_MISC | BPF_TAX, 0),
        plain(BPF_LD | BPF_W | BPF_LEN, 0),
        step(BPF_JMP | BPF_JGT | BPF_X, 0, 1, 0),
        drop,
    ]);
    let mut program = message.repeat(MESSAGES_FILTERED);
    program.push(keep);
    program
}
