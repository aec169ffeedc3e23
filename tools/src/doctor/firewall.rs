//! The host's firewall, which accelerated traffic never meets.

use std::collections::BTreeSet;
use std::fs;

use libc::{NF_DROP, NFNL_SUBSYS_NFTABLES, NFT_MSG_GETCHAIN, NFT_MSG_GETRULE};
use rustix::io::Errno;
use sidewire_host::netlink::{Attributes, Message, Request, Socket};

use super::checks::unreadable;
use super::report::Finding;

/// The size of `struct nfgenmsg`. Zeros ask for every family.
const HEADER: usize = 4;
/// `NFTA_RULE_TABLE` and `NFTA_CHAIN_TABLE`.
const TABLE: u16 = 1;
const NFTA_CHAIN_POLICY: u16 = 5;
/// How the tables with which softnic hides its flows are named.
const OUR_TABLES: &str = "sidewire_";

pub(super) fn check() -> Finding {
    let (nftables, legacy) = (nftables_in_use(), legacy_tables());
    let tables = nftables.iter().flatten().chain(&legacy);
    let tables = tables.map(String::as_str).collect::<Vec<_>>().join(", ");
    match nftables {
        _ if !tables.is_empty() => Finding::warning(
            format!("accelerated traffic skips the host's firewall and NAT ({tables})"),
            "filter on the switch, or accelerate only a trusted network with --interface",
        ),
        Ok(_) | Err(Errno::PROTONOSUPPORT | Errno::INVAL) => Finding::ok("no rules"),
        Err(errno) => unreadable("accelerated traffic skips any rules, but they", errno),
    }
}

/// The tables that have a rule, or a chain that drops by default.
fn nftables_in_use() -> Result<BTreeSet<String>, Errno> {
    let socket = Socket::open(Some(rustix::net::netlink::NETFILTER))?;
    let drops =
        |chain: Attributes<'_>| chain.array(NFTA_CHAIN_POLICY) == Some(NF_DROP.to_be_bytes());
    let mut tables = tables_of(&socket, NFT_MSG_GETRULE, |_| true)?;
    tables.extend(tables_of(&socket, NFT_MSG_GETCHAIN, drops)?);
    let foreign = tables.iter().filter(|name| !name.starts_with(OUR_TABLES));
    Ok(foreign
        .map(|name| format!("nftables table {name}"))
        .collect())
}

fn tables_of(
    socket: &Socket,
    command: i32,
    counts: fn(Attributes<'_>) -> bool,
) -> Result<Vec<String>, Errno> {
    let request = Request::dump((NFNL_SUBSYS_NFTABLES << 8 | command) as u16, &[0; HEADER]);
    socket.request(&request, |message: Message<'_>| {
        let (_, attributes) = message.split::<HEADER>()?;
        attributes.string(TABLE).filter(|_| counts(attributes))
    })
}

/// Linux makes such a table when it is first used.
fn legacy_tables() -> Vec<String> {
    let mut tables = Vec::new();
    for family in ["ip", "ip6"] {
        let names = fs::read_to_string(format!("/proc/net/{family}_tables_names"));
        for name in names.unwrap_or_default().lines() {
            tables.push(format!("{family}tables-legacy table {name}"));
        }
    }
    tables
}
