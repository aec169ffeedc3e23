//! Recognising programs that a preloaded library cannot reach.

use std::env;
use std::ffi::OsStr;
use std::fs::File;
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use elf::endian::AnyEndian;
use elf::{ElfStream, abi};
use rustix::fs::{Access, StatVfsMountFlags, access, getxattr, statvfs};
use rustix::process::{getgid, getuid};

/// Linux's limits on a `#!` line, and on scripts that interpret scripts.
const INTERPRETER_LINE_LIMIT: u64 = 256;
const INTERPRETER_DEPTH_LIMIT: usize = 5;

#[derive(Debug, thiserror::Error)]
#[error("{executable} {kind}")]
pub(super) struct Obstacle {
    executable: PathBuf,
    kind: Kind,
}

#[derive(Debug, thiserror::Error)]
enum Kind {
    #[error("is a Go program, and Go makes its socket calls without the C library")]
    Go,
    #[error("is statically linked, so nothing can be preloaded; link it dynamically")]
    Static,
    #[error("is setuid or setgid, so LD_PRELOAD is ignored; run it as its owner and group")]
    SetId,
    #[error("has file capabilities, so LD_PRELOAD is ignored; give it ambient ones instead")]
    FileCapabilities,
}

/// What keeps the library out of `program`. Whatever cannot be read is left
/// for exec to complain about.
pub(super) fn find(program: &OsStr) -> Option<Obstacle> {
    let mut executable = resolve(program)?;
    for _ in 0..INTERPRETER_DEPTH_LIMIT {
        match interpreter(&executable) {
            Some(interpreter) => executable = interpreter,
            None => break,
        }
    }
    let kind = linkage(&executable).or_else(|| privilege(&executable))?;
    Some(Obstacle { executable, kind })
}

/// The file that `execvp` would take.
pub(super) fn resolve(program: &OsStr) -> Option<PathBuf> {
    let runnable = |path: &PathBuf| path.is_file() && access(path, Access::EXEC_OK).is_ok();
    if program.as_bytes().contains(&b'/') {
        return Some(program.into()).filter(runnable);
    }
    let folders = env::var_os("PATH").unwrap_or("/bin:/usr/bin".into());
    env::split_paths(&folders)
        .map(|folder| folder.join(program))
        .find(runnable)
}

/// The program on a script's `#!` line, looking through `env`.
fn interpreter(script: &Path) -> Option<PathBuf> {
    let mut head = Vec::new();
    File::open(script)
        .ok()?
        .take(INTERPRETER_LINE_LIMIT)
        .read_to_end(&mut head)
        .ok()?;
    let line = head
        .strip_prefix(b"#!")?
        .split(|&byte| byte == b'\n')
        .next()?;
    let mut words = line
        .split(u8::is_ascii_whitespace)
        .filter(|word| !word.is_empty());
    let mut program = words.next()?;
    if program.ends_with(b"/env") {
        program = words.find(|word| !word.starts_with(b"-") && !word.contains(&b'='))?;
    }
    resolve(OsStr::from_bytes(program))
}

fn linkage(executable: &Path) -> Option<Kind> {
    let mut elf = ElfStream::<AnyEndian, _>::open_stream(File::open(executable).ok()?).ok()?;
    let mut has_section = |name| matches!(elf.section_header_by_name(name), Ok(Some(_)));
    if has_section(".go.buildinfo") || has_section(".note.go.buildid") {
        return Some(Kind::Go);
    }
    let has_loader = elf
        .segments()
        .iter()
        .any(|segment| segment.p_type == abi::PT_INTERP);
    // The loader can be run by hand. Unlike a static program, it has a name.
    let is_loader = elf
        .dynamic()
        .ok()?
        .into_iter()
        .flatten()
        .any(|entry| entry.d_tag == abi::DT_SONAME);
    (!has_loader && !is_loader).then_some(Kind::Static)
}

/// The loader distrusts the environment whenever exec changes privileges.
fn privilege(executable: &Path) -> Option<Kind> {
    if statvfs(executable)
        .ok()?
        .f_flag
        .contains(StatVfsMountFlags::NOSUID)
    {
        return None;
    }
    let file = executable.metadata().ok()?;
    let changes_user = file.mode() & libc::S_ISUID != 0 && file.uid() != getuid().as_raw();
    let changes_group = file.mode() & libc::S_ISGID != 0 && file.gid() != getgid().as_raw();
    if changes_user || changes_group {
        return Some(Kind::SetId);
    }
    let has_capabilities = getxattr(executable, "security.capability", &mut [0; 64]).is_ok();
    (has_capabilities && !getuid().is_root()).then_some(Kind::FileCapabilities)
}
