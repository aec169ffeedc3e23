//! What `/proc` says of other processes and their descriptors.

use std::collections::BTreeSet;
use std::ffi::CStr;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd, RawFd};
use std::str::{self, FromStr};

use rustix::fs::{self, CWD, Mode, OFlags, RawDir};
use rustix::io::Errno;
use sidewire_sys::{PrivateFd, kernel, syscall};

/// A process's number as `/proc` has it, which may be another namespace's.
pub(crate) type Pid = u32;
pub(super) type Inode = u64;

/// Stands for every epoll set, since they have no inodes of their own.
pub(super) const SET: Inode = 0;
const KCMP_FILE: usize = 0;
/// `PF_KTHREAD`.
const KERNEL_THREAD: u64 = 0x0020_0000;

#[derive(Clone, Copy, Debug)]
pub(super) struct Process {
    pub(super) pid: Pid,
    pub(super) parent: Pid,
    /// In clock ticks since boot.
    pub(super) start: u64,
    /// A kernel thread, a zombie, a guardian or a relay, none of which holds a program's socket.
    pub(super) inert: bool,
    /// The first thread has exited and others go on, so `/proc/PID/fd` is empty.
    pub(super) headless: bool,
}

impl Process {
    pub(super) fn current() -> Result<Self, Errno> {
        Self::parse(&read("/proc/self/stat")?).ok_or(Errno::INVAL)
    }

    pub(super) fn read(pid: Pid) -> Result<Self, Errno> {
        Self::parse(&read(&format!("/proc/{pid}/stat"))?).ok_or(Errno::SRCH)
    }

    /// The name is in brackets, and may hold anything.
    fn parse(stat: &[u8]) -> Option<Self> {
        let open = stat.iter().position(|&byte| byte == b'(')?;
        let close = stat.iter().rposition(|&byte| byte == b')')?;
        let rest = str::from_utf8(stat.get(close + 1..)?).ok()?;
        let fields: Vec<&str> = rest.split_ascii_whitespace().collect();
        // Numbered as in proc_pid_stat(5).
        let field = |number: usize| fields.get(number - 3)?.parse::<u64>().ok();
        let (exited, threads) = (matches!(*fields.first()?, "Z" | "X"), field(20)?);
        let ours =
            [sidewire_guardian::NAME, sidewire_guardian::relay::NAME].map(|it| it.to_bytes());
        let is_ours = ours.contains(&stat.get(open + 1..close)?);
        Some(Self {
            pid: number(stat.get(..open)?.trim_ascii())?,
            parent: field(4)? as Pid,
            start: field(22)?,
            inert: is_ours || field(9)? & KERNEL_THREAD != 0 || (exited && threads <= 1),
            headless: exited && threads > 1,
        })
    }

    /// Reports each socket and set that the process holds: through which thread, and at which number.
    pub(super) fn sockets(&self, mut report: impl FnMut(Pid, RawFd, Inode)) -> Result<(), Errno> {
        let pid = self.pid;
        let mut threads = vec![pid];
        if self.headless {
            threads.clear();
            each_number(&format!("/proc/{pid}/task"), |_, _, thread, _| {
                threads.extend((thread != pid).then_some(thread));
                Ok(())
            })?;
        }
        threads.into_iter().try_for_each(|thread| {
            each_number(&format!("/proc/{thread}/fd"), |folder, name, fd, _| {
                match socket_behind(folder, name) {
                    Ok(Some(inode)) => report(thread, fd as RawFd, inode),
                    Ok(None) | Err(Errno::NOENT | Errno::NAMETOOLONG) => {}
                    Err(errno) => return Err(errno),
                }
                Ok(())
            })
        })
    }

    /// The real user, which `/proc` shows even for a process that we may not inspect.
    pub(super) fn user(&self) -> Option<u32> {
        let status = read(&format!("/proc/{}/status", self.pid)).ok()?;
        let mut lines = status.split(|&byte| byte == b'\n');
        let users = lines.find_map(|line| line.strip_prefix(b"Uid:\t"))?;
        number(users.split(|&byte| byte == b'\t').next()?)
    }

    /// Differs between network namespaces, and unlike `ns/net` is open to everyone.
    pub(super) fn network(&self) -> Option<Inode> {
        let table = fs::stat(format!("/proc/{}/net/dev", self.pid));
        table.ok().map(|table| table.st_ino)
    }
}

/// In the unit of [`Process::start`].
pub(super) fn now() -> u64 {
    let time = rustix::time::clock_gettime(rustix::time::ClockId::Boottime);
    let ticks = rustix::param::clock_ticks_per_second();
    time.tv_sec as u64 * ticks + time.tv_nsec as u64 * ticks / 1_000_000_000
}

/// Every process, with an inode number that changes when its own number is used again.
pub(super) fn list() -> Result<Vec<(Pid, Inode)>, Errno> {
    let mut all = Vec::new();
    each_number("/proc", |_, _, pid, inode| {
        all.push((pid, inode));
        Ok(())
    })?;
    Ok(all)
}

pub(super) fn socket_at(pid: Pid, fd: RawFd) -> Option<Inode> {
    socket_behind(CWD, format!("/proc/{pid}/fd/{fd}")).ok()?
}

/// The inode of one of this process's descriptors.
pub(super) fn inode(fd: RawFd) -> Option<Inode> {
    // SAFETY: the number is not -1, and `fstat` does no harm to whatever has it.
    let fd = (fd >= 0).then(|| unsafe { BorrowedFd::borrow_raw(fd) })?;
    let status = fs::fstat(fd).ok()?;
    let is_anonymous = status.st_mode & libc::S_IFMT == 0;
    Some(if is_anonymous { SET } else { status.st_ino })
}

/// For our descriptor and one of `pid`'s that have this inode.
pub(super) fn may_be_same(inode: Inode, ours: RawFd, (pid, theirs): (Pid, RawFd)) -> bool {
    if inode != SET {
        return true;
    }
    // `/proc` may have another namespace's numbers, and a container may refuse the call.
    let is_ours = Process::current().is_ok_and(|it| it.pid == kernel::process_id() as Pid);
    // SAFETY: the call takes no pointer.
    let compare =
        || unsafe { syscall!(SYS_kcmp, kernel::thread_id(), pid, KCMP_FILE, ours, theirs) };
    match is_ours.then(compare) {
        Some(Ok(order)) => order == 0,
        _ => !lacks_a_member(ours, (pid, theirs)).unwrap_or(false),
    }
}

/// Whether their set lacks one that ours has both before and afterwards.
fn lacks_a_member(ours: RawFd, (pid, theirs): (Pid, RawFd)) -> Option<bool> {
    let members = |path: &str| {
        let listing = std::fs::read_to_string(path).ok()?;
        let member = |line: &str| Some(line.split_once(" ino:")?.1.to_owned());
        Some(listing.lines().filter_map(member).collect::<BTreeSet<_>>())
    };
    let own = format!("/proc/thread-self/fdinfo/{ours}");
    let (before, other) = (
        members(&own)?,
        members(&format!("/proc/{pid}/fdinfo/{theirs}"))?,
    );
    Some((before.intersection(&members(&own)?)).any(|it| !other.contains(it)))
}

/// Reads the link rather than following it, which could wait for a dead file server.
fn socket_behind(
    folder: BorrowedFd<'_>,
    link: impl rustix::path::Arg,
) -> Result<Option<Inode>, Errno> {
    let mut target = [0; 32];
    let length = fs::readlinkat_raw(folder, link, &mut target)?;
    if target[..length] == *b"anon_inode:[eventpoll]" {
        return Ok(Some(SET));
    }
    let digits = target[..length].strip_prefix(b"socket:[");
    Ok(digits.and_then(|digits| number(digits.strip_suffix(b"]")?)))
}

/// Visits the entries of a folder whose names are numbers. That takes a while, during which the
/// program's other threads must find the low descriptors as they left them.
fn each_number(
    path: &str,
    mut visit: impl FnMut(BorrowedFd<'_>, &CStr, u32, Inode) -> Result<(), Errno>,
) -> Result<(), Errno> {
    let folder = PrivateFd::new(open(path)?)?;
    let mut buffer = vec![MaybeUninit::uninit(); 16 << 10];
    let mut entries = RawDir::new(&folder, &mut buffer);
    while let Some(entry) = entries.next() {
        let entry = entry?;
        if let Some(number) = number(entry.file_name().to_bytes()) {
            visit(folder.as_fd(), entry.file_name(), number, entry.ino())?;
        }
    }
    Ok(())
}

fn open(path: &str) -> Result<OwnedFd, Errno> {
    fs::open(path, OFlags::RDONLY | OFlags::CLOEXEC, Mode::empty())
}

/// The start of a file, which has all the fields that we want.
fn read(path: &str) -> Result<Vec<u8>, Errno> {
    let mut text = vec![0; 1024];
    let length = rustix::io::read(open(path)?, &mut text[..])?;
    text.truncate(length);
    Ok(text)
}

fn number<T: FromStr>(digits: &[u8]) -> Option<T> {
    str::from_utf8(digits).ok()?.parse().ok()
}
