//! Tells the command's build script whether this run of cargo builds the library.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    if std::env::var_os("CARGO_FEATURE_LIBRARY").is_some() {
        println!("cargo::metadata=library=true");
    }
}
