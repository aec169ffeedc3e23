//! The `sidewire` command and its library, built from the sources as they are.

use std::env;
use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::OnceLock;

const WORKSPACE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/..");
const LIBRARY: &str = "libsidewire.so";

/// A folder that already holds `sidewire` and `libsidewire.so`.
const READY_FOLDER: &str = "TEST_PRODUCT_DIR";
/// The cargo profile to build them with, in place of `release`.
const PROFILE: &str = "TEST_PRODUCT_PROFILE";
/// The value of `--stacks` for every test that does not choose one.
const STACKS: &str = "TEST_STACKS";
/// A library that already has the feature `count-allocations`.
const READY_COUNTING_LIBRARY: &str = "TEST_COUNTING_LIBRARY";

#[derive(Debug)]
pub struct Product {
    pub command: PathBuf,
    pub library: PathBuf,
}

/// Builds the product on the first call: `cargo test` alone would leave a
/// stale library, or none.
pub fn product() -> &'static Product {
    static PRODUCT: OnceLock<Result<Product, String>> = OnceLock::new();
    let product = PRODUCT.get_or_init(|| match env::var_os(READY_FOLDER) {
        Some(folder) => find_in(Path::new(&folder)),
        None => find_in(&build(&env::var(PROFILE).unwrap_or("release".into()), &[])?),
    });
    product.as_ref().unwrap_or_else(|error| panic!("{error}"))
}

/// A library that exports `sidewire_allocations` and `sidewire_inject`. It is built as `dev`, so
/// that it does not replace the product, and no optimiser hides an allocation.
pub fn counting_library() -> PathBuf {
    if let Some(library) = env::var_os(READY_COUNTING_LIBRARY) {
        return library.into();
    }
    let features = "sidewire-preload/count-allocations,sidewire-preload/inject-faults";
    let folder = build("dev", &["--features", features]);
    folder
        .unwrap_or_else(|error| panic!("{error}"))
        .join(LIBRARY)
}

/// The `sidewire` command, with no setting inherited.
pub fn sidewire() -> Command {
    let mut command = Command::new(&product().command);
    clear_settings(&mut command);
    command
}

/// `sidewire run --strict --driver DRIVER -- PROGRAM`. Arguments added to it go
/// to the program; further settings go in `SIDEWIRE_*` variables.
pub fn accelerated(driver: &str, program: impl AsRef<OsStr>) -> Command {
    let mut command = sidewire();
    command
        .args(["run", "--strict", "--driver", driver, "--"])
        .arg(program);
    command
}

/// Has a program see its connections closed before it ends. On a busy machine it would otherwise
/// leave the last of their traffic to the kernel, whose counters are then no proof.
pub fn lingering(mut command: Command) -> Command {
    command.env("SIDEWIRE_LINGER_MS", "20000");
    command
}

/// Keeps the developer's own `SIDEWIRE_*` variables from a command, except
/// `SIDEWIRE_LOG`.
pub fn clear_settings(command: &mut Command) -> &mut Command {
    for (name, _) in env::vars_os() {
        if name.as_encoded_bytes().starts_with(b"SIDEWIRE_") && name != "SIDEWIRE_LOG" {
            command.env_remove(name);
        }
    }
    command.envs(env::var_os(STACKS).map(|value| ("SIDEWIRE_STACKS", value)))
}

pub fn target_folder() -> PathBuf {
    Path::new(WORKSPACE).join(env::var_os("CARGO_TARGET_DIR").unwrap_or("target".into()))
}

fn find_in(folder: &Path) -> Result<Product, String> {
    let find = |name| {
        let path = folder.join(name);
        path.canonicalize()
            .map_err(|error| format!("{}: {error}", path.display()))
    };
    Ok(Product {
        command: find("sidewire")?,
        library: find(LIBRARY)?,
    })
}

fn build(profile: &str, options: &[&str]) -> Result<PathBuf, String> {
    let output = Command::new(env!("CARGO"))
        .args(["build", "--quiet", "--profile", profile])
        .args(options)
        .current_dir(WORKSPACE)
        .output()
        .map_err(|error| format!("cannot run cargo: {error}; set {READY_FOLDER}"))?;
    if !output.status.success() {
        let messages = String::from_utf8_lossy(&output.stderr);
        return Err(format!("the product does not build:\n{messages}"));
    }
    Ok(target_folder().join(if profile == "dev" { "debug" } else { profile }))
}
