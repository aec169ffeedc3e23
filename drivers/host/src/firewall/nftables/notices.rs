//! Tells the notices of the host's rules from those of softnic's own tables.
//!
//! Every flow that any process steers adds an element to such a table, and so raises a notice
//! and a new generation. A socket filter drops those, so that they wake nobody.

use libc::{
    BPF_ADD, BPF_ALU, BPF_B, BPF_H, BPF_IND, BPF_JEQ, BPF_JGT, BPF_K, BPF_LD, BPF_LDX, BPF_LEN,
    BPF_LSH, BPF_MEM, BPF_MISC, BPF_ST, BPF_TAX, BPF_W, BPF_X, NFT_MSG_DELSETELEM, NFT_MSG_NEWGEN,
    NFT_MSG_NEWSETELEM, NFT_MSG_NEWTABLE, sock_filter,
};
use sidewire_sys::filter::{DISCARD, KEEP, instruction, jump};

use super::{HEADER, OUR_PREFIX, TABLE_NAME, command, family, has_our_name, has_owner, kind};
use crate::netlink::Message;

/// A datagram can hold the notices of a whole transaction, and a filter has no loops. Longer
/// ones are sorted out by [`is_relevant`].
const MESSAGES_FILTERED: usize = 8;

/// Whether the notice may concern the host's rules. A lookalike is a table of the host's that is
/// named like softnic's. Only a table's own notice tells the two apart, by its owner. So while
/// there is a lookalike, every notice about a table with such a name counts.
pub(in crate::firewall) fn is_relevant(message: Message<'_>, has_lookalike: &mut bool) -> bool {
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
    let plain = |code, k| instruction(code, k, [0, 0]);
    let load = |size, offset| plain(BPF_LD | size | BPF_IND, offset);
    // A filter loads in network order, and netlink's headers are in the host's.
    let is = |value: u16, jt, jf| jump(BPF_JEQ, value.to_be().into(), [jt, jf]);
    let byte_of_length = |rank| {
        if cfg!(target_endian = "little") {
            rank
        } else {
            3 - rank
        }
    };

    // The table's name is the first attribute.
    let mut is_ours = vec![load(BPF_H, 22), is(TABLE_NAME, 1, 0), KEEP];
    let name = (24..).zip(OUR_PREFIX.iter().copied());
    for (offset, byte) in name.chain([(16, libc::NFPROTO_NETDEV as u8)]) {
        let matches = jump(BPF_JEQ, byte.into(), [1, 0]);
        is_ours.extend([load(BPF_B, offset), matches, KEEP]);
    }
    // X holds the offset of the message. Linux sends none of 64 KiB.
    let mut message = vec![
        load(BPF_H, 4),
        is(kind(NFT_MSG_NEWGEN), 3 + is_ours.len() as u8, 0),
        is(kind(NFT_MSG_NEWSETELEM), 2, 0),
        is(kind(NFT_MSG_DELSETELEM), 1, 0),
        KEEP,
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
        jump(BPF_JGT | BPF_X, 0, [1, 0]),
        DISCARD,
    ]);
    let mut program = message.repeat(MESSAGES_FILTERED);
    program.push(KEEP);
    program
}
