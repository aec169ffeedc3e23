//! What `/proc` says of a process.

use std::ffi::OsStr;
use std::fs;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use super::Error;

const SERVICE_THREAD: &str = "sidewire\n";

pub(super) struct Process {
    pub(super) pid: i32,
    /// Its service thread's folder, or else its own. That thread is in the namespace of the
    /// accelerated sockets, and outlives a main thread that ends early.
    folder: PathBuf,
    pub(super) has_service_thread: bool,
    status: String,
}

/// Names that a program chose need not be UTF-8.
pub(super) fn read(path: impl AsRef<Path>) -> String {
    String::from_utf8_lossy(&fs::read(path).unwrap_or_default()).into_owned()
}

fn numbered_entries(folder: impl AsRef<Path>) -> io::Result<Vec<i32>> {
    let entries = fs::read_dir(folder)?.flatten();
    let numbers = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    let mut numbers: Vec<_> = numbers.collect();
    numbers.sort_unstable();
    Ok(numbers)
}

impl Process {
    /// A thread's number names its process.
    pub(super) fn open(id: i32) -> Result<Self, Error> {
        let mut process = Self::in_folder(id, format!("/proc/{id}").into());
        let pid = process.number("Tgid", 0).ok_or(Error::NoProcess(id))?;
        let threads = numbered_entries(format!("/proc/{pid}/task")).unwrap_or_default();
        let others = threads.into_iter().filter(|&thread| thread != pid);
        let mut folders = others.map(|thread| PathBuf::from(format!("/proc/{pid}/task/{thread}")));
        if let Some(folder) = folders.find(|folder| read(folder.join("comm")) == SERVICE_THREAD) {
            process = Self::in_folder(pid, folder);
            process.has_service_thread = true;
        }
        process.pid = pid;
        let has_ended = matches!(process.field("State").next(), Some("Z" | "X") | None);
        (!has_ended).then_some(process).ok_or(Error::NoProcess(id))
    }

    fn in_folder(pid: i32, folder: PathBuf) -> Self {
        Self {
            pid,
            status: read(folder.join("status")),
            folder,
            has_service_thread: false,
        }
    }

    /// Every process but this one.
    pub(super) fn all() -> impl Iterator<Item = Self> {
        let pids = numbered_entries("/proc").unwrap_or_default().into_iter();
        let others = pids.filter(|&pid| pid as u32 != std::process::id());
        others.filter_map(|pid| Self::open(pid).ok())
    }

    /// Its parent, its parent's other children, and its own.
    pub(super) fn relatives(&self) -> impl Iterator<Item = Self> {
        let parent = self.number("PPid", 0).filter(|&parent| parent != 0);
        let mut pids: Vec<i32> = parent.into_iter().collect();
        for pid in parent.into_iter().chain([self.pid]) {
            for thread in numbered_entries(format!("/proc/{pid}/task")).unwrap_or_default() {
                let children = read(format!("/proc/{pid}/task/{thread}/children"));
                pids.extend(
                    children
                        .split(' ')
                        .filter_map(|pid| pid.parse::<i32>().ok()),
                );
            }
        }
        pids.retain(|&pid| pid != self.pid);
        pids.into_iter().filter_map(|pid| Self::open(pid).ok())
    }

    pub(super) fn path(&self, name: &str) -> PathBuf {
        self.folder.join(name)
    }

    pub(super) fn command(&self) -> String {
        read(format!("/proc/{}/comm", self.pid)).trim_end().into()
    }

    fn field(&self, name: &str) -> impl Iterator<Item = &str> {
        let mut lines = self.status.lines();
        let value = lines.find_map(|line| line.strip_prefix(name)?.strip_prefix(':'));
        value.unwrap_or_default().split_whitespace()
    }

    fn number<T: std::str::FromStr>(&self, name: &str, column: usize) -> Option<T> {
        self.field(name).nth(column)?.parse().ok()
    }

    /// The number that it knows itself by, in its own PID namespace.
    pub(super) fn inner_pid(&self) -> i32 {
        let innermost = self.field("NStgid").last();
        innermost
            .and_then(|pid| pid.parse().ok())
            .unwrap_or(self.pid)
    }

    pub(super) fn user(&self) -> Option<u32> {
        self.number("Uid", 1)
    }

    pub(super) fn is_stopped(&self) -> bool {
        self.field("State").next() == Some("T")
    }

    /// Reads its status again. An exiting process loses its memory first, and `VmSize` with it.
    pub(super) fn is_ending(&self) -> bool {
        !read(self.path("status")).contains("\nVmSize:")
    }

    /// More than its highest descriptor.
    pub(super) fn descriptor_limit(&self) -> u32 {
        self.number("FDSize", 0).unwrap_or(0)
    }

    pub(super) fn has_library(&self) -> bool {
        read(self.path("maps")).contains("libsidewire")
    }

    pub(super) fn variable(&self, name: &str) -> Option<String> {
        let environment = read(self.path("environ"));
        let mut entries = environment.split('\0');
        let value = entries.find_map(|entry| entry.strip_prefix(name)?.strip_prefix('='));
        value.filter(|value| !value.is_empty()).map(str::to_owned)
    }

    /// Each descriptor, with what Linux calls its file.
    fn descriptors(&self) -> io::Result<Vec<(i32, PathBuf)>> {
        let mut descriptors = Vec::new();
        for fd in numbered_entries(self.path("fd"))? {
            match fs::read_link(self.path(&format!("fd/{fd}"))) {
                Ok(target) => descriptors.push((fd, target)),
                Err(error) if error.kind() == io::ErrorKind::NotFound => {}
                Err(error) => return Err(error),
            }
        }
        Ok(descriptors)
    }

    /// The descriptor and the inode of each socket.
    pub(super) fn sockets(&self) -> io::Result<Vec<(i32, u64)>> {
        let sockets = self.descriptors()?.into_iter().filter_map(|(fd, target)| {
            let inode = target
                .to_str()?
                .strip_prefix("socket:[")?
                .strip_suffix(']')?;
            Some((fd, inode.parse().ok()?))
        });
        Ok(sockets.collect())
    }

    /// Opens one of its files in memory.
    pub(super) fn memory_file(&self, name: &[u8]) -> Option<fs::File> {
        let target = [b"/memfd:", name, b" (deleted)"].concat();
        let mut descriptors = self.descriptors().ok()?.into_iter();
        let (fd, _) = descriptors.find(|(_, it)| it == OsStr::from_bytes(&target))?;
        fs::File::open(self.path(&format!("fd/{fd}"))).ok()
    }
}
