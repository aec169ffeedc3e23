//! Finding `libsidewire.so`, and naming it to the dynamic loader.

use std::env;
use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use super::embedded::{self, NAME};

/// Where a package puts the library, from the folder above the command's.
const PACKAGED: &str = "lib/sidewire";

#[derive(Debug, thiserror::Error)]
pub(super) enum Error {
    #[error("cannot find its own executable ({0}); mount /proc")]
    NoExecutable(io::Error),
    #[error("cannot read {path} ({cause}); keep {NAME} in the same folder as sidewire")]
    Missing { path: PathBuf, cause: io::Error },
    #[error("cannot unpack {NAME} ({0}); set XDG_CACHE_HOME to a folder of your own")]
    NoCache(String),
    #[error("the dynamic loader cannot load from {0}; move sidewire to a path without ':' or ';'")]
    Unnameable(PathBuf),
}

/// Beside the executable, or else inside it, or else where a package has it.
fn find() -> Result<PathBuf, Error> {
    let executable = env::current_exe().map_err(Error::NoExecutable)?;
    let beside = executable.with_file_name(NAME);
    if beside.exists() {
        return Ok(beside);
    } else if !embedded::LIBRARY.is_empty() {
        return embedded::unpack().map_err(Error::NoCache);
    }
    let prefix = executable.ancestors().nth(2);
    let packaged = prefix.map(|prefix| prefix.join(PACKAGED).join(NAME));
    Ok(packaged.filter(|path| path.exists()).unwrap_or(beside))
}

/// Makes `command` load the library.
pub(super) fn preload(command: &mut Command) -> Result<(), Error> {
    let path = find()?;
    // The loader itself would only warn, and run the program without it.
    if let Err(cause) = File::open(&path) {
        return Err(Error::Missing { path, cause });
    }
    let contains_any = |separators: &[u8]| {
        let bytes = path.as_os_str().as_bytes();
        separators.iter().any(|separator| bytes.contains(separator))
    };
    if !contains_any(b" :") {
        append(command, "LD_PRELOAD", path.as_os_str());
    } else if !contains_any(b":;") {
        // A space separates the entries of LD_PRELOAD, but not those of the search path.
        let folder = path.parent().map_or(OsStr::new("/"), Path::as_os_str);
        append(command, "LD_LIBRARY_PATH", folder);
        append(command, "LD_PRELOAD", NAME.as_ref());
    } else {
        return Err(Error::Unnameable(path));
    }
    Ok(())
}

/// Ours goes last: other preloaded libraries pass socket calls on, but we answer them ourselves, so a
/// library behind us would never see them.
fn append(command: &mut Command, variable: &str, entry: &OsStr) {
    command.env(
        variable,
        with_entry(env::var_os(variable).unwrap_or_default(), entry),
    );
}

/// But it goes ahead of a final tcmalloc, which passes `mmap` on as a system call. From that we could
/// not tell a known JIT.
fn with_entry(list: OsString, entry: &OsStr) -> OsString {
    let mut entries: Vec<&[u8]> = list.as_bytes().split(|&byte| byte == b':').collect();
    if list.is_empty() {
        return entry.into();
    } else if !entries.contains(&entry.as_bytes()) {
        let is_tcmalloc = |it: &[u8]| {
            let name = it.rsplit(|&byte| byte == b'/').next().unwrap_or(it);
            name.starts_with(b"libtcmalloc") && !it.contains(&b' ')
        };
        let last_other = entries.iter().rposition(|it| !is_tcmalloc(it));
        entries.insert(last_other.map_or(0, |it| it + 1), entry.as_bytes());
    }
    OsStr::from_bytes(&entries.join(&b':')).into()
}
