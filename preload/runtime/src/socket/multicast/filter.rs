//! The filter on a kernel socket that discards its copies of the datagrams which our half gets
//! from the device. It must discard no others: not one that was looped back, reassembled or sent
//! with IPv6 extension headers, since no flow rule matches those.

use std::net::IpAddr;
use std::os::fd::RawFd;

use libc::{
    BPF_B, BPF_H, BPF_JEQ, BPF_JGE, BPF_JGT, BPF_W, SKF_AD_IFINDEX, SKF_AD_PKTTYPE,
    SKF_AD_PROTOCOL, c_int, sock_filter,
};
use rustix::io::Errno;
use sidewire_sys::address::as_ipv6;
use sidewire_sys::filter::{DISCARD, KEEP, ancillary, header, jump, load, only_from, only_if};

use super::Feed;
use crate::socket::kernel_half::memory_info;

pub(super) use sidewire_sys::filter::detach;

const IPV6_HEADER: u32 = 40;
/// `net.core.optmem_max`, on the kernels that do not show it in every namespace.
const USUAL_OPTION_MEMORY: usize = 20 << 10;
/// More than a membership and its sources take, beyond those in the request.
const MEMBERSHIP_MEMORY: usize = 2 << 10;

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

/// Replaces the filter in one step. `mtu` is asked of interfaces.
pub(super) fn attach(
    fd: RawFd,
    mut feeds: Vec<Feed>,
    mtu: impl Fn(u32) -> usize,
) -> Result<(), Errno> {
    let kind = |it: &Feed| (it.channel.interface, it.channel.group.is_ipv4());
    feeds.sort_by_key(|it| (kind(it), it.sender, it.channel.group));
    let kinds = feeds.chunk_by(|a, b| kind(a) == kind(b));
    let body =
        kinds.flat_map(|kind| interface_and_family(kind, mtu(kind[0].channel.interface) as u32));
    let multicast = libc::PACKET_MULTICAST.into();
    let mut program = only_if(ancillary(SKF_AD_PKTTYPE), multicast, body.collect());
    program.push(KEEP);
    sidewire_sys::filter::attach(fd, &program)
}

/// For feeds that have one interface and one family.
fn interface_and_family(feeds: &[Feed], mtu: u32) -> Vec<sock_filter> {
    let keep_if_above = |load, most| vec![load, jump(BPF_JGT, most, [0, 1]), KEEP];
    let senders = feeds
        .chunk_by(|a, b| a.sender == b.sender)
        .flat_map(one_sender);
    let (ether_type, body) = if feeds[0].channel.group.is_ipv4() {
        let mut body = keep_if_above(header(BPF_H, 2), mtu);
        body.extend(senders);
        (libc::ETH_P_IP, body)
    } else {
        let mut body = keep_if_above(header(BPF_H, 4), mtu.saturating_sub(IPV6_HEADER));
        body.extend(senders);
        let udp = libc::IPPROTO_UDP as u32;
        (libc::ETH_P_IPV6, only_if(header(BPF_B, 6), udp, body))
    };
    let body = only_if(ancillary(SKF_AD_PROTOCOL), ether_type as u32, body);
    only_if(ancillary(SKF_AD_IFINDEX), feeds[0].channel.interface, body)
}

/// For feeds that differ only in their groups.
fn one_sender(feeds: &[Feed]) -> Vec<sock_filter> {
    let groups: Vec<[u32; 4]> = feeds.iter().map(|it| words(it.channel.group)).collect();
    let body = match feeds[0].channel.group {
        IpAddr::V4(_) => discard_listed(header(BPF_W, 16), &groups),
        IpAddr::V6(_) => by_word(0, &groups),
    };
    match feeds[0].sender {
        Some(sender) => only_if(
            load(BPF_H, 0),
            sender.port().into(),
            only_from(sender.ip(), body),
        ),
        None => body,
    }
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

/// An IPv4 address is the last.
fn words(group: IpAddr) -> [u32; 4] {
    let bits = as_ipv6(group).to_bits();
    [96, 64, 32, 0].map(|shift| (bits >> shift) as u32)
}
