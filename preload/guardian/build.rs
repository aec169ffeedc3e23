//! Builds the guardian's program and the relay's, which the library carries inside itself. Cargo
//! cannot yet make one crate depend on another's executable.

use std::env;
use std::path::Path;
use std::process::Command;

const SOURCES: &str = "src/program";
const RECORD: &str = "../../stack/src/tcp/record.rs";
const CODE_GENERATION: [&str; 9] = [
    "opt-level=s",
    "panic=abort",
    "lto",
    "strip=symbols",
    "relocation-model=static",
    "link-arg=-static",
    "link-arg=-nostdlib",
    "link-arg=-nostartfiles",
    "link-arg=-Wl,--build-id=none",
];

fn main() {
    println!("cargo::rerun-if-changed={SOURCES}");
    println!("cargo::rerun-if-changed={RECORD}");
    build("guardian", "mod.rs");
    build("relay", "relay/mod.rs");
}

fn build(name: &str, root: &str) {
    let variable = |name| env::var(name).ok().filter(|value| !value.is_empty());
    let required = |name| variable(name).expect("cargo sets it");
    // The wrapper is clippy, when that is what runs.
    let mut compiler = variable("RUSTC_WORKSPACE_WRAPPER")
        .into_iter()
        .chain([required("RUSTC")]);
    let status = Command::new(compiler.next().expect("there is a compiler"))
        .args(compiler)
        .args(["--edition=2024", "--crate-name", name, "--target"])
        .arg(required("TARGET"))
        .args(CODE_GENERATION.map(|option| format!("-C{option}")))
        .args(variable("RUSTC_LINKER").map(|linker| format!("-Clinker={linker}")))
        .arg(Path::new(SOURCES).join(root))
        .arg("-o")
        .arg(Path::new(&required("OUT_DIR")).join(name))
        .status()
        .expect("the compiler starts");
    assert!(status.success(), "the {name}'s program does not build");
}
