//! The filter on a kernel socket that discards its copies of the datagrams which our half gets
//! from the device. It must discard no others: not one that was looped back, reassembled or sent
//! with IPv6 extension headers, since no flow rule matches those.

use std::net::IpAddr;
use std::os::fd::RawFd;

use libc::{
    BPF_ABS, BPF_B, BPF_H, BPF_JA, BPF_JEQ, BPF_JGE, BPF_JGT, BPF_JMP, BPF_LD, BPF_RET, BPF_W,
    SKF_AD_IFINDEX, SKF_AD_OFF, SKF_AD_PKTTYPE, SKF_AD_PROTOCOL, SKF_NET_OFF, SOL_SOCKET, c_int,
    sock_filter,
};
use rustix::io::Errno;
use sidewire_stack::Channel;

use super::drops::memory_info;
use crate::address::as_ipv6;
use crate::kernel;

const IPV6_HEADER: u32 = 40;
/// `net.core.optmem_max`, on the kernels that do not show it in every namespace.
const USUAL_OPTION_MEMORY: usize = 20 << 10;
/// More than a membership and its sources take, beyond those in the request.
const MEMBERSHIP_MEMORY: usize = 2 << 10;
const KEEP: sock_filter = instruction(BPF_RET, u32::MAX, [0, 0]);
const DISCARD: sock_filter = instruction(BPF_RET, 0, [0, 0]);

/// Whether a `SOL_SOCKET` option acts on the socket's one filter.
pub(super) fn is_option(name: c_int) -> bool {
    use libc::{SO_ATTACH_BPF, SO_ATTACH_FILTER, SO_DETACH_FILTER, SO_LOCK_FILTER};
    [
        SO_ATTACH_FILTER,
        SO_ATTACH_BPF,
        SO_DETACH_FILTER,
        SO_LOCK_FILTER,
    ]
    .contains(&name)
}

/// Whether a request of this length may have failed for the memory that a filter shares with the
/// memberships. Too many of those give the same error.
pub(super) fn may_crowd_out(fd: RawFd, length: usize) -> bool {
    let limit = std::fs::read_to_string("/proc/sys/net/core/optmem_max").ok();
    let limit = limit.and_then(|text| text.trim().parse().ok());
    let used = memory_info(fd, libc::SK_MEMINFO_OPTMEM) as usize;
    used + 2 * length + MEMBERSHIP_MEMORY > limit.unwrap_or(USUAL_OPTION_MEMORY)
}

/// Replaces the filter in one step. `channels` are in order, and `mtu` is asked of interfaces.
pub(super) fn attach(
    fd: RawFd,
    channels: &[Channel],
    mtu: impl Fn(u32) -> usize,
) -> Result<(), Errno> {
    let program = program(channels, mtu);
    let length = u16::try_from(program.len()).map_err(|_| Errno::NOMEM)?;
    // A `struct sock_fprog`.
    let described = [length.into(), program.as_ptr().expose_provenance()].map(usize::to_ne_bytes);
    kernel::set_option(
        fd,
        SOL_SOCKET,
        libc::SO_ATTACH_FILTER,
        described.as_flattened(),
    )
}

pub(super) fn detach(fd: RawFd) {
    let _ = kernel::set_option(fd, SOL_SOCKET, libc::SO_DETACH_FILTER, &[0; 4]);
}

fn program(channels: &[Channel], mtu: impl Fn(u32) -> usize) -> Vec<sock_filter> {
    let multicast = libc::PACKET_MULTICAST.into();
    let same_kind = |a: &Channel, b: &Channel| {
        (a.interface, a.group.is_ipv4()) == (b.interface, b.group.is_ipv4())
    };
    let kinds = channels.chunk_by(same_kind);
    let body = kinds.flat_map(|kind| interface_and_family(kind, mtu(kind[0].interface) as u32));
    let mut program = only_if(ancillary(SKF_AD_PKTTYPE), multicast, body.collect());
    program.push(KEEP);
    program
}

/// For channels that have one interface and one family.
fn interface_and_family(channels: &[Channel], mtu: u32) -> Vec<sock_filter> {
    let keep_if_above = |load, most| vec![load, jump(BPF_JGT, most, [0, 1]), KEEP];
    let groups: Vec<[u32; 4]> = channels.iter().map(|it| words(it.group)).collect();
    let (ether_type, body) = if channels[0].group.is_ipv4() {
        let mut body = keep_if_above(header(BPF_H, 2), mtu);
        body.extend(discard_listed(header(BPF_W, 16), &groups));
        (libc::ETH_P_IP, body)
    } else {
        let mut body = keep_if_above(header(BPF_H, 4), mtu.saturating_sub(IPV6_HEADER));
        body.extend(by_word(0, &groups));
        let udp = libc::IPPROTO_UDP as u32;
        (libc::ETH_P_IPV6, only_if(header(BPF_B, 6), udp, body))
    };
    let body = only_if(ancillary(SKF_AD_PROTOCOL), ether_type as u32, body);
    only_if(ancillary(SKF_AD_IFINDEX), channels[0].interface, body)
}

/// Tells IPv6 groups apart by this word of the destination, and then by the later ones.
fn by_word(word: usize, groups: &[[u32; 4]]) -> Vec<sock_filter> {
    let load = header(BPF_W, 24 + 4 * word as c_int);
    if word == 3 {
        return discard_listed(load, groups);
    }
    let alike = groups.chunk_by(|a, b| a[word] == b[word]);
    alike
        .flat_map(|alike| only_if(load, alike[0][word], by_word(word + 1, alike)))
        .collect()
}

/// Compares with the groups' last words. A run of neighbours costs no more than one group.
fn discard_listed(load: sock_filter, groups: &[[u32; 4]]) -> Vec<sock_filter> {
    let mut steps = vec![load];
    for run in groups.chunk_by(|a, b| a[3].checked_add(1) == Some(b[3])) {
        match *run {
            [first, .., last] => steps.extend([
                jump(BPF_JGT, last[3], [2, 0]),
                jump(BPF_JGE, first[3], [0, 1]),
            ]),
            _ => steps.push(jump(BPF_JEQ, run[0][3], [0, 1])),
        }
        steps.push(DISCARD);
    }
    steps
}

/// Skips `body` unless `load` gives `value`.
fn only_if(load: sock_filter, value: u32, body: Vec<sock_filter>) -> Vec<sock_filter> {
    let skip = jump(BPF_JA, body.len() as u32, [0, 0]);
    [&[load, jump(BPF_JEQ, value, [1, 0]), skip], &body[..]].concat()
}

/// An IPv4 address is the last.
fn words(group: IpAddr) -> [u32; 4] {
    let bits = as_ipv6(group).to_bits();
    [96, 64, 32, 0].map(|shift| (bits >> shift) as u32)
}

fn header(size: u32, offset: c_int) -> sock_filter {
    let place = (SKF_NET_OFF + offset) as u32;
    instruction(BPF_LD | size | BPF_ABS, place, [0, 0])
}

fn ancillary(item: c_int) -> sock_filter {
    instruction(BPF_LD | BPF_W | BPF_ABS, (SKF_AD_OFF + item) as u32, [0, 0])
}

/// `skips` are for when the test holds, and for when it does not.
fn jump(test: u32, value: u32, skips: [u8; 2]) -> sock_filter {
    instruction(BPF_JMP | test, value, skips)
}

const fn instruction(code: u32, k: u32, [jt, jf]: [u8; 2]) -> sock_filter {
    let code = code as u16;
    sock_filter { code, jt, jf, k }
}
