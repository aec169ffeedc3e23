//! The library that a command from `cargo install` carries, and unpacking it for the loader.
//!
//! Whoever can replace that file runs code in the user's programs. So it goes only where nobody
//! else can write, and is compared with the original before each use.

use std::fs::{self, DirBuilder, File, Permissions};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::{env, process};

use rustix::fs::StatVfsMountFlags;

pub(super) const NAME: &str = "libsidewire.so";
/// Empty if the library was built beside the command.
pub(super) const LIBRARY: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/library"));
const HASH: &str = env!("LIBRARY_HASH");

/// Gives the library's path, or why each place was refused.
pub(super) fn unpack() -> Result<PathBuf, String> {
    let mut refusals = Vec::new();
    for cache in caches() {
        match unpack_under(&cache, LIBRARY) {
            Ok(path) => return Ok(path),
            Err(cause) => refusals.push(format!("{}: {cause}", cache.display())),
        }
    }
    Err(refusals.join("; "))
}

/// Only root owns the first. There, a program that has dropped root can still read the library.
fn caches() -> impl Iterator<Item = PathBuf> {
    let named = |variable| env::var_os(variable).map(PathBuf::from);
    let all = [
        Some("/var/cache".into()),
        named("XDG_CACHE_HOME"),
        named("HOME").map(|home| home.join(".cache")),
        named("XDG_RUNTIME_DIR"),
    ];
    all.into_iter().flatten().filter(|path| path.is_absolute())
}

fn unpack_under(cache: &Path, library: &[u8]) -> io::Result<PathBuf> {
    // Root must leave nothing in the home of the user who ran `sudo`.
    if let Some(home) = cache.parent().filter(|_| !cache.exists()) {
        check_private(home)?;
    }
    let folder = cache.join("sidewire").join(HASH);
    for level in [cache, &cache.join("sidewire"), &folder] {
        make_private(level, if level == cache { 0o700 } else { 0o755 })?;
    }
    let mount = rustix::fs::statvfs(&folder)?.f_flag;
    if mount.contains(StatVfsMountFlags::NOEXEC) {
        return Err(io::Error::other("it is mounted noexec"));
    }
    let path = folder.join(NAME);
    if !fs::read(&path).is_ok_and(|present| present == library) {
        replace(&path, library)?;
    }
    Ok(path)
}

fn make_private(folder: &Path, mode: u32) -> io::Result<()> {
    match DirBuilder::new().mode(mode).create(folder) {
        Ok(()) => fs::set_permissions(folder, Permissions::from_mode(mode)),
        Err(error) if error.kind() == ErrorKind::AlreadyExists => check_private(folder),
        Err(error) => Err(error),
    }
}

fn check_private(folder: &Path) -> io::Result<()> {
    let status = fs::metadata(folder)?;
    if status.uid() != rustix::process::geteuid().as_raw() {
        Err(io::Error::other("it belongs to another user"))
    } else if status.mode() & 0o022 != 0 {
        Err(io::Error::other("other users can write to it"))
    } else {
        Ok(())
    }
}

/// Programs that are running keep the old file, and one that is starting finds a whole one.
fn replace(path: &Path, library: &[u8]) -> io::Result<()> {
    let draft = path.with_extension(process::id().to_string());
    let written = File::create(&draft).and_then(|mut file| {
        file.set_permissions(Permissions::from_mode(0o644))?;
        file.write_all(library)?;
        fs::rename(&draft, path)
    });
    written.inspect_err(|_| _ = fs::remove_file(&draft))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn folder(mode: u32) -> tempfile::TempDir {
        let folder = tempfile::tempdir().unwrap();
        fs::set_permissions(&folder, Permissions::from_mode(mode)).unwrap();
        folder
    }

    #[test]
    fn a_whole_library_is_kept_and_a_damaged_one_replaced() {
        let home = folder(0o755);
        let unpack = || unpack_under(&home.path().join(".cache"), b"library").unwrap();
        let inode = |path: PathBuf| fs::metadata(path).unwrap().ino();
        assert_eq!(inode(unpack()), inode(unpack()));
        fs::write(unpack(), b"libr").unwrap();
        assert_eq!(fs::read(unpack()).unwrap(), b"library");
        assert_eq!(fs::read_dir(unpack().parent().unwrap()).unwrap().count(), 1);
    }

    #[test]
    fn a_shared_folder_is_refused_and_left_empty() {
        let shared = folder(0o1777);
        for cache in [shared.path(), &shared.path().join(".cache")] {
            let refusal = unpack_under(cache, b"library").unwrap_err();
            assert_eq!(refusal.to_string(), "other users can write to it");
        }
        assert_eq!(fs::read_dir(&shared).unwrap().count(), 0);
    }

    #[test]
    fn another_users_folder_is_refused() {
        let cache = folder(0o755);
        let path = unpack_under(cache.path(), b"library").unwrap();
        std::os::unix::fs::chown(path.parent().unwrap(), Some(65534), None).unwrap();
        let refusal = unpack_under(cache.path(), b"library").unwrap_err();
        assert_eq!(refusal.to_string(), "it belongs to another user");
    }
}
