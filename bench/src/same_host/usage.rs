//! The memory that two processes on one host use together, their own and the kernel's for them.

use std::collections::HashMap;
use std::os::unix::fs::MetadataExt;
use std::{fmt, fs, io};

use sidewire_tests::Program;

use crate::Result;

/// The kernel's caches from which each kind of object takes one entry.
const UNIX_SOCKET: &[&str] = &["UNIX", "sock_inode_cache", "dentry", "filp"];
const MEMFD: &[&str] = &["shmem_inode_cache", "dentry", "filp"];
const MAPPING: &[&str] = &["vm_area_struct"];

const PARTS: [&str; 4] = [
    "shared pages",
    "heap and other private pages",
    "page tables",
    "kernel objects: Unix sockets, memfds and mappings",
];

/// KiB for each of `PARTS`. The last is NaN where the kernel does not give its objects' sizes.
pub(super) struct Usage([f64; 4]);

impl Usage {
    pub(super) fn of(programs: [&Program; 2]) -> Result<Self> {
        let sum = |file, field| -> Result<f64> {
            let sizes = programs.iter().map(|it| kibibytes(it, file, field));
            let total: Option<f64> = sizes.sum();
            Ok(total.ok_or_else(|| format!("a program's {file} has no {field}"))?)
        };
        let (memfds, mappings) = mapped(programs)?;
        // The table is the network namespace's, and has a line of headings.
        let unix_sockets = programs[0].proc_file("net/unix").lines().skip(1).count();
        let objects = [
            (unix_sockets, UNIX_SOCKET),
            (memfds.len(), MEMFD),
            (mappings, MAPPING),
        ];
        let objects = objects.map(|(count, caches)| count as f64 * object_bytes(caches));
        Ok(Self([
            memfds.iter().sum::<u64>() as f64 / 1024.0,
            // The sizes in `status` are estimates, except that of the page tables.
            sum("smaps_rollup", "Anonymous:")?,
            sum("status", "VmPTE:")?,
            objects.iter().sum::<f64>() / 1024.0,
        ]))
    }

    pub(super) fn beyond(&self, other: &Self) -> Self {
        Self(std::array::from_fn(|part| self.0[part] - other.0[part]))
    }

    pub(super) fn shared_among(&self, count: u64) -> Self {
        Self(self.0.map(|size| size / count as f64))
    }

    pub(super) fn has_kernel_objects(&self) -> bool {
        !self.0.iter().any(|size| size.is_nan())
    }

    pub(super) fn kibibytes(&self) -> f64 {
        self.0.iter().filter(|size| !size.is_nan()).sum()
    }
}

impl fmt::Display for Usage {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (size, part) in self.0.iter().zip(PARTS) {
            writeln!(formatter, "{size:8.2} KiB  {part}")?;
        }
        write!(formatter, "{:8.2} KiB  in all", self.kibibytes())
    }
}

fn kibibytes(program: &Program, file: &str, field: &str) -> Option<f64> {
    crate::memory::kibibytes_in(&program.proc_file(file), field)
}

/// The bytes allocated to each memfd that the programs map, and how many mappings they have in
/// all. The file is asked, since it keeps pages that neither program has resident.
fn mapped(programs: [&Program; 2]) -> io::Result<(Vec<u64>, usize)> {
    let (mut memfds, mut mappings) = (HashMap::new(), 0);
    for program in programs {
        mappings += program.proc_file("maps").lines().count();
        for link in fs::read_dir(format!("/proc/{}/map_files", program.process.id()))? {
            let link = link?.path();
            if fs::read_link(&link)?
                .to_string_lossy()
                .starts_with("/memfd:")
            {
                let file = fs::metadata(&link)?;
                memfds.insert((file.dev(), file.ino()), file.blocks() * 512);
            }
        }
    }
    Ok((memfds.into_values().collect(), mappings))
}

/// Objects are counted and multiplied, since the caches' own totals are the whole machine's.
fn object_bytes(caches: &[&str]) -> f64 {
    let size = |cache| {
        let text = fs::read_to_string(format!("/sys/kernel/slab/{cache}/slab_size")).ok()?;
        text.trim().parse().ok()
    };
    caches.iter().map(|it| size(it).unwrap_or(f64::NAN)).sum()
}
