//! Reads nftables, which also holds the rules of iptables-nft.

mod builder;
mod expression;
mod notices;
mod scope;

use std::os::fd::{AsFd, AsRawFd};

use libc::{
    NFNL_SUBSYS_NFTABLES, NFT_MSG_GETCHAIN, NFT_MSG_GETGEN, NFT_MSG_GETRULE, NFT_MSG_GETSET,
    NFT_MSG_GETSETELEM, NFT_MSG_GETTABLE,
};
use rustix::io::Errno;
use rustix::net::netdevice::name_to_index;
use rustix::net::netlink::NETFILTER;

pub(super) use builder::Builder;
pub(super) use notices::is_relevant;

use super::LARGEST_RULESET;
use super::ruleset::{Family, Ruleset};
use crate::netlink::{Attributes, Message, Request, Socket};

/// The size of `struct nfgenmsg`, which starts with the family.
const HEADER: usize = 4;
/// The first attribute of every object names its table.
const TABLE_NAME: u16 = 1;
const TABLE_HAS_OWNER: u32 = 2;
/// How the tables with which softnic hides its flows are named.
const OUR_PREFIX: &[u8] = b"sidewire_";
const READ_ATTEMPTS: usize = 8;

#[derive(Debug)]
pub(super) struct Nftables {
    queries: Socket,
    notices: Socket,
}

impl Nftables {
    /// `None` if the kernel has no nftables.
    pub(super) fn open() -> Result<Option<Self>, Errno> {
        let queries = match Socket::open(Some(NETFILTER)) {
            Err(Errno::PROTONOSUPPORT) => return Ok(None),
            queries => queries?,
        };
        let nftables = Self {
            queries,
            notices: Socket::open(Some(NETFILTER))?,
        };
        match nftables.generation() {
            Err(Errno::INVAL | Errno::OPNOTSUPP) => return Ok(None),
            generation => generation?,
        };
        // Without the filter we are only woken more often.
        let _ =
            sidewire_sys::filter::attach(nftables.notices.as_fd().as_raw_fd(), &notices::filter());
        (nftables.notices).subscribe(&[libc::NFNLGRP_NFTABLES as u32])?;
        Ok(Some(nftables))
    }

    pub(super) fn notices(&self) -> &Socket {
        &self.notices
    }

    /// The rules, and whether a table that is not softnic's is named as if it were.
    pub(super) fn read(&self) -> Result<(Ruleset, bool), Errno> {
        let (mut ruleset, has_lookalike) = self.read_consistently()?.finish();
        for device in ruleset.bases.iter_mut().flat_map(|base| &mut base.devices) {
            device.index = name_to_index(&self.queries, &device.name).ok();
        }
        Ok((ruleset, has_lookalike))
    }

    /// A reading is consistent if the generation is the same before and after it. A busy softnic
    /// changes that faster than we can read, so two equal readings in a row are accepted too.
    fn read_consistently(&self) -> Result<Builder, Errno> {
        self.queries.discard_dump(LARGEST_RULESET)?;
        let mut previous = None;
        for _ in 0..READ_ATTEMPTS {
            let generation = self.generation()?;
            let reading = self.read_once();
            if matches!(reading, Err(Errno::TOOBIG)) || self.generation()? == generation {
                return reading;
            }
            match reading {
                Ok(builder) if previous.as_ref() == Some(&builder) => return Ok(builder),
                reading => previous = reading.ok(),
            }
        }
        Err(Errno::AGAIN)
    }

    fn read_once(&self) -> Result<Builder, Errno> {
        let mut builder = Builder::default();
        let mut room = LARGEST_RULESET;
        let mut read = |builder: &mut Builder, request: Request| {
            let mut is_sound = true;
            let mut add = |message: Message<'_>| is_sound &= builder.add(message).is_some();
            self.queries.dump_within(&request, &mut room, &mut add)?;
            is_sound.then_some(()).ok_or(Errno::BADMSG)
        };
        let dump = |command, family| Request::dump(kind(command), &[family, 0, 0, 0]);
        let text = |name: &str| [name.as_bytes(), &[0]].concat();
        read(&mut builder, dump(NFT_MSG_GETTABLE, 0))?;
        let tables = builder.tables();
        if !tables.is_empty() {
            read(&mut builder, dump(NFT_MSG_GETCHAIN, 0))?;
        }
        for table in &tables {
            let of_table = |command| dump(command, table.0).attribute(TABLE_NAME, &text(&table.1));
            read(&mut builder, of_table(NFT_MSG_GETSET))?;
            read(&mut builder, of_table(NFT_MSG_GETRULE))?;
            for set in builder.sets_to_read(table) {
                let elements = of_table(NFT_MSG_GETSETELEM).attribute(2, &text(&set));
                read(&mut builder, elements)?;
            }
        }
        Ok(builder)
    }

    fn generation(&self) -> Result<u32, Errno> {
        let request = Request::question(kind(NFT_MSG_GETGEN), &[0; HEADER]);
        (self.queries).request_one(&request, |message| message.split::<HEADER>()?.1.be32(1))
    }
}

fn kind(command: i32) -> u16 {
    (NFNL_SUBSYS_NFTABLES << 8 | command) as u16
}

fn command(message: Message<'_>) -> i32 {
    i32::from(message.kind & 0xff)
}

/// `None` for the families that the host's own IP packets do not cross.
fn family(number: u32) -> Option<Family> {
    match number as i32 {
        libc::NFPROTO_INET => Some(Family::Inet),
        libc::NFPROTO_IPV4 => Some(Family::Ip),
        libc::NFPROTO_IPV6 => Some(Family::Ip6),
        libc::NFPROTO_NETDEV => Some(Family::Netdev),
        _ => None,
    }
}

fn has_our_name(family: u8, table: &[u8]) -> bool {
    i32::from(family) == libc::NFPROTO_NETDEV && table.starts_with(OUR_PREFIX)
}

fn has_owner(table: Attributes<'_>) -> bool {
    table.be32(2).unwrap_or(0) & TABLE_HAS_OWNER != 0
}
