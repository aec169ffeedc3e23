//! Reads iptables-legacy, which announces no change.

mod table;

use rustix::fs::{Mode, OFlags};
use rustix::io::{Errno, pread};
use rustix::net::{self, AddressFamily, SocketFlags, SocketType};

pub(super) use table::Table;

use super::xtables::Structure;
use super::{LARGEST_RULESET, system};
use crate::PrivateFd;
use table::{INFO, NAME};

const GET_INFO: i32 = 64;
const GET_ENTRIES: i32 = 65;
/// The size of `struct ipt_get_entries`: a name, a size, and padding.
const ENTRIES_HEADER: usize = 40;
const READ_ATTEMPTS: usize = 8;

#[derive(Debug)]
pub(super) struct Legacy {
    /// An IPv6 socket answers for both versions.
    socket: PrivateFd,
    /// The lists of tables, for IPv4 and IPv6. Each exists only once its module is loaded.
    names: [Option<PrivateFd>; 2],
}

impl Legacy {
    pub(super) fn open() -> Result<Self, Errno> {
        let socket =
            |family| net::socket_with(family, SocketType::DGRAM, SocketFlags::CLOEXEC, None);
        let socket = socket(AddressFamily::INET6).or_else(|_| socket(AddressFamily::INET))?;
        let socket = PrivateFd::new(socket)?;
        let names = |ipv6, path| match rustix::fs::open(
            path,
            OFlags::RDONLY | OFlags::CLOEXEC,
            Mode::empty(),
        ) {
            Ok(file) => PrivateFd::new(file).map(Some),
            Err(_) if !is_loaded(&socket, ipv6) => Ok(None),
            Err(errno) => Err(errno),
        };
        let names = [
            names(false, c"/proc/thread-self/net/ip_tables_names")?,
            names(true, c"/proc/thread-self/net/ip6_tables_names")?,
        ];
        Ok(Self { socket, names })
    }

    /// Every table, without its counters. With none, this makes two system calls.
    pub(super) fn read(&self) -> Result<Vec<Table>, Errno> {
        let mut tables = Vec::new();
        let mut room = LARGEST_RULESET;
        for (names, ipv6) in self.names.iter().zip([false, true]) {
            let mut list = [0; 256];
            let length = match names {
                Some(names) => pread(names, &mut list, 0)?,
                None if is_loaded(&self.socket, ipv6) => return Err(Errno::STALE),
                None => 0,
            };
            // Asking about a table that is not listed would create it.
            for line in list[..length].split_inclusive(|&byte| byte == b'\n') {
                let name = line.strip_suffix(b"\n").filter(|name| name.len() < NAME);
                let table = self.table(ipv6, name.ok_or(Errno::BADMSG)?, room)?;
                room -= table.entries.len();
                tables.push(table);
            }
        }
        Ok(tables)
    }

    fn table(&self, ipv6: bool, name: &[u8], room: usize) -> Result<Table, Errno> {
        let ask = |option, buffer: &mut [u8]| {
            buffer[..name.len()].copy_from_slice(name);
            system::get_option(&self.socket, level(ipv6), option, buffer)
        };
        let read_info = || {
            let mut info = [0; INFO];
            ask(GET_INFO, &mut info).map(|()| info)
        };
        for _ in 0..READ_ATTEMPTS {
            let info = read_info()?;
            let size = Structure(&info).u32(INFO - 4).ok_or(Errno::BADMSG)?;
            if size as usize > room {
                return Err(Errno::TOOBIG);
            }
            let mut entries = vec![0; ENTRIES_HEADER + size as usize];
            entries[NAME..NAME + 4].copy_from_slice(&size.to_ne_bytes());
            match ask(GET_ENTRIES, &mut entries) {
                Ok(()) if read_info()? == info => {}
                // It was replaced meanwhile.
                Ok(()) | Err(Errno::AGAIN) => continue,
                Err(errno) => return Err(errno),
            }
            entries.drain(..ENTRIES_HEADER);
            let mut table = Table {
                ipv6,
                info,
                entries,
            };
            table.clear_counters();
            return Ok(table);
        }
        Err(Errno::AGAIN)
    }
}

/// A question too short to name a table is refused in another way once the module is there.
fn is_loaded(socket: &PrivateFd, ipv6: bool) -> bool {
    let answer = system::get_option(socket, level(ipv6), GET_INFO, &mut []);
    !matches!(answer, Err(Errno::NOPROTOOPT | Errno::OPNOTSUPP))
}

fn level(ipv6: bool) -> i32 {
    if ipv6 { libc::SOL_IPV6 } else { libc::SOL_IP }
}
