//! What `/proc` says of processes.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use sidewire_lab::Host;

/// The `/proc` folders of the host's living processes with that name.
pub fn processes_named(host: &Host, name: &str) -> Vec<PathBuf> {
    let namespace = |path: &Path| fs::metadata(path).map(|file| file.ino()).ok();
    let wanted = namespace(&host.namespace_path());
    let fits = |process: &PathBuf| {
        fs::read_to_string(process.join("comm")).is_ok_and(|comm| comm.trim_end() == name)
            && namespace(&process.join("ns/net")) == wanted
    };
    let processes = fs::read_dir("/proc").unwrap().flatten();
    processes.map(|entry| entry.path()).filter(fits).collect()
}

/// A line of the `status` file in a process's or thread's folder.
pub fn status(folder: &Path, name: &str) -> String {
    let status = fs::read_to_string(folder.join("status")).unwrap();
    let mut lines = status.lines();
    let value = lines.find_map(|line| line.strip_prefix(name)?.strip_prefix(':'));
    value.unwrap().trim().into()
}
