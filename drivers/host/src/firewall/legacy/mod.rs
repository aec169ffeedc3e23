//! Reads iptables-legacy, which announces no change.

mod table;

use std::os::fd::AsRawFd;

use rustix::fs::{Mode, OFlags};
use rustix::io::{Errno, pread};
use rustix::net::{self, AddressFamily, SocketFlags, SocketType};
use sidewire_sys::{PrivateFd, kernel};
use table::{INFO, NAME};

use super::LARGEST_RULESET;
use super::xtables::Structure;

pub(super) use table::Table;

const GET_INFO: i32 = 64;
const GET_ENTRIES: i32 = 65;
/// The size of `struct ipt_get_entries`: a name, a size, and padding.
const ENTRIES_HEADER: usize = 40;
const READ_ATTEMPTS: usize = 8;
/// Every table that Linux has.
const TABLES: [&str; 5] = ["raw", "mangle", "nat", "filter", "security"];

#[derive(Debug)]
pub(super) struct Legacy {
    /// An IPv6 socket answers for both versions.
    socket: PrivateFd,
    /// For IPv4 and IPv6.
    lists: [List; 2],
}

/// How we learn which tables there are.
#[derive(Debug)]
enum List {
    /// The kernel's module is not loaded, or was not when we last looked.
    Absent,
    File(PrivateFd),
    /// Only root may read the file. We ask for each table instead, which loads no module, but has
    /// Linux make an empty table for each module that is loaded.
    Refused,
}

impl List {
    fn open(socket: &PrivateFd, ipv6: bool) -> Result<Self, Errno> {
        if !is_loaded(socket, ipv6) {
            return Ok(Self::Absent);
        }
        let path = match ipv6 {
            false => c"/proc/thread-self/net/ip_tables_names",
            true => c"/proc/thread-self/net/ip6_tables_names",
        };
        match rustix::fs::open(path, OFlags::RDONLY | OFlags::CLOEXEC, Mode::empty()) {
            Ok(file) => PrivateFd::new(file).map(Self::File),
            Err(Errno::ACCESS | Errno::NOENT) => Ok(Self::Refused),
            Err(errno) => Err(errno),
        }
    }
}

impl Legacy {
    pub(super) fn open() -> Result<Self, Errno> {
        let socket =
            |family| net::socket_with(family, SocketType::DGRAM, SocketFlags::CLOEXEC, None);
        let socket = socket(AddressFamily::INET6).or_else(|_| socket(AddressFamily::INET))?;
        let socket = PrivateFd::new(socket)?;
        let lists = [List::open(&socket, false)?, List::open(&socket, true)?];
        Ok(Self { socket, lists })
    }

    /// Every table, without its counters. With none, this makes two system calls.
    pub(super) fn read(&mut self) -> Result<Vec<Table>, Errno> {
        let mut tables = Vec::new();
        let mut room = LARGEST_RULESET;
        for ipv6 in [false, true] {
            for name in self.names(ipv6)? {
                let table = self.table(ipv6, name.as_bytes(), room)?;
                room -= table.entries.len();
                tables.push(table);
            }
        }
        Ok(tables)
    }

    fn names(&mut self, ipv6: bool) -> Result<Vec<&'static str>, Errno> {
        let list = &mut self.lists[usize::from(ipv6)];
        if matches!(list, List::Absent) {
            *list = List::open(&self.socket, ipv6)?;
        }
        let mut names = Vec::new();
        match list {
            List::Absent => {}
            List::File(file) => {
                let mut text = [0; 256];
                let length = pread(file, &mut text, 0)?;
                for line in text[..length].split_inclusive(|&byte| byte == b'\n') {
                    let is_it = |name: &&str| line.strip_suffix(b"\n") == Some(name.as_bytes());
                    names.push(TABLES.into_iter().find(is_it).ok_or(Errno::BADMSG)?);
                }
            }
            List::Refused => {
                for name in TABLES {
                    // With room for no entry, a table that is there answers that it has changed.
                    let mut question = [0; ENTRIES_HEADER];
                    question[..name.len()].copy_from_slice(name.as_bytes());
                    match ask(&self.socket, ipv6, GET_ENTRIES, &mut question) {
                        Err(Errno::NOENT) => {}
                        Ok(()) | Err(Errno::AGAIN) => names.push(name),
                        Err(errno) => return Err(errno),
                    }
                }
            }
        }
        Ok(names)
    }

    fn table(&self, ipv6: bool, name: &[u8], room: usize) -> Result<Table, Errno> {
        let ask_table = |option, buffer: &mut [u8]| {
            buffer[..name.len()].copy_from_slice(name);
            ask(&self.socket, ipv6, option, buffer)
        };
        let read_info = || {
            let mut info = [0; INFO];
            ask_table(GET_INFO, &mut info).map(|()| info)
        };
        for _ in 0..READ_ATTEMPTS {
            let info = read_info()?;
            let size = Structure(&info).u32(INFO - 4).ok_or(Errno::BADMSG)?;
            if size as usize > room {
                return Err(Errno::TOOBIG);
            }
            let mut entries = vec![0; ENTRIES_HEADER + size as usize];
            entries[NAME..NAME + 4].copy_from_slice(&size.to_ne_bytes());
            match ask_table(GET_ENTRIES, &mut entries) {
                Ok(()) if read_info()? == info => {}
                // It was replaced meanwhile.
                Ok(()) | Err(Errno::AGAIN) => continue,
                Err(errno) => return Err(errno),
            }
            entries.drain(..ENTRIES_HEADER);
            return Ok(Table::new(ipv6, info, entries));
        }
        Err(Errno::AGAIN)
    }
}

/// Asks a malformed question, which loads no module. Only a loaded one can refuse it as malformed.
fn is_loaded(socket: &PrivateFd, ipv6: bool) -> bool {
    let answer = ask(socket, ipv6, GET_INFO, &mut []);
    !matches!(answer, Err(Errno::NOPROTOOPT | Errno::OPNOTSUPP))
}

/// The buffer holds first the question and then the answer.
fn ask(socket: &PrivateFd, ipv6: bool, option: i32, buffer: &mut [u8]) -> Result<(), Errno> {
    let level = if ipv6 { libc::SOL_IPV6 } else { libc::SOL_IP };
    kernel::option(socket.as_raw_fd(), level, option, buffer).map(drop)
}
