//! `cargo install` installs no library. So a release build of the command alone builds
//! `libsidewire.so` too, in a target folder of its own, for the command to carry.

use std::hash::{DefaultHasher, Hasher};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

const SOURCES: [&str; 4] = ["../preload", "../stack", "../drivers", "../Cargo.lock"];

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    let out = PathBuf::from(variable("OUT_DIR"));
    // `sidewire-control`'s build script says whether this run of cargo is building the library anyway.
    let is_alone = env::var_os("DEP_SIDEWIRE_LIBRARY").is_none();
    let library = match is_alone && variable("PROFILE") == "release" {
        true => build_library(&out.join("target")),
        false => Vec::new(),
    };
    let mut hasher = DefaultHasher::new();
    hasher.write(&library);
    println!("cargo::rustc-env=LIBRARY_HASH={:016x}", hasher.finish());
    fs::write(out.join("library"), library).expect("cargo's folder can be written");
}

fn build_library(folder: &Path) -> Vec<u8> {
    for source in SOURCES {
        println!("cargo::rerun-if-changed={source}");
    }
    let target = variable("TARGET");
    let status = Command::new(variable("CARGO"))
        .args(["build", "--locked", "--release"])
        .args(["--package", "sidewire-preload", "--target", &target])
        .env("CARGO_TARGET_DIR", folder)
        .env("CARGO_BUILD_BUILD_DIR", folder)
        .status()
        .expect("cargo starts");
    assert!(status.success(), "libsidewire.so does not build");
    fs::read(folder.join(target).join("release/libsidewire.so")).expect("cargo has built it")
}

fn variable(name: &str) -> String {
    env::var(name).expect("cargo sets it")
}
