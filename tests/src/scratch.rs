//! A folder that any user can reach, and running programs as such a user.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use tempfile::TempDir;

use crate::{Program, clear_settings, product};

pub const NOBODY: u32 = 65534;

pub struct Scratch(TempDir);

impl Scratch {
    #[expect(clippy::new_without_default, reason = "it makes a folder")]
    pub fn new() -> Self {
        Self::named("sidewire")
    }

    pub fn named(prefix: &str) -> Self {
        Self::open_to_all(TempDir::with_prefix(prefix).unwrap())
    }

    pub fn inside(parent: &Path) -> Self {
        Self::open_to_all(TempDir::new_in(parent).unwrap())
    }

    fn open_to_all(folder: TempDir) -> Self {
        fs::set_permissions(&folder, Permissions::from_mode(0o755)).unwrap();
        Self(folder)
    }

    pub fn path(&self) -> &Path {
        self.0.path()
    }

    /// Another process does the writing. A file that this one wrote could still
    /// be open in a child that some other test has forked, and so be "busy".
    pub fn copy(&self, file: impl AsRef<Path>) -> PathBuf {
        let copy = self.path().join(file.as_ref().file_name().unwrap());
        Program::start_here(Command::new("install").arg(file.as_ref()).arg(&copy)).succeed();
        copy
    }

    /// Copies the product here, and returns a command that runs the copy.
    pub fn install(&self) -> Command {
        self.copy(&product().library);
        let mut command = Command::new(self.copy(&product().command));
        clear_settings(&mut command).current_dir("/");
        command
    }
}

/// With no capabilities and no groups.
pub fn as_nobody(command: &mut Command) -> &mut Command {
    command.uid(NOBODY).gid(NOBODY)
}
