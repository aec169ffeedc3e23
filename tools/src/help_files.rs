//! Man pages and shell completions for a package, made from the command's own help.

use std::io;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use clap::CommandFactory;
use clap_complete::Shell;

use crate::Command;
use crate::messages::fail;

/// Where each shell looks, under `/usr/share`.
const COMPLETIONS: [(Shell, &str); 3] = [
    (Shell::Bash, "bash-completion/completions/sidewire"),
    (Shell::Fish, "fish/vendor_completions.d/sidewire.fish"),
    (Shell::Zsh, "zsh/vendor-completions/_sidewire"),
];

#[derive(clap::Args)]
pub(crate) struct Arguments {
    /// The folder that will be installed as /usr/share
    share: PathBuf,
}

pub(crate) fn main(Arguments { share }: Arguments) -> ExitCode {
    match write_all(&share) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => fail(format!("cannot write under {}: {error}", share.display())),
    }
}

fn write_all(share: &Path) -> io::Result<()> {
    let pages = share.join("man/man1");
    std::fs::create_dir_all(&pages)?;
    clap_mangen::generate_to(Command::command(), pages)?;
    for (shell, path) in COMPLETIONS {
        let (path, mut script) = (share.join(path), Vec::new());
        clap_complete::generate(shell, &mut offered(), "sidewire", &mut script);
        std::fs::create_dir_all(path.parent().unwrap_or(share))?;
        std::fs::write(path, script)?;
    }
    Ok(())
}

/// The generator would complete hidden subcommands too.
fn offered() -> clap::Command {
    let whole = Command::command();
    let shown = whole.get_subcommands().filter(|it| !it.is_hide_set());
    clap::Command::new("sidewire")
        .version(env!("CARGO_PKG_VERSION"))
        .subcommands(shown.cloned())
}
