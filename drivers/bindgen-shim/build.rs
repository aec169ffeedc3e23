//! Names what rdma-sys needs and this machine lacks. This runs just before that crate's own build
//! script, which would only panic.

/// What is needed, with its package on Debian and on Fedora.
type Need = [&'static str; 3];

const PKG_CONFIG: Need = ["pkg-config", "pkg-config", "pkgconf-pkg-config"];
const LIBCLANG: Need = ["libclang", "libclang-dev", "clang-devel"];
const LIBRARIES: [Need; 2] = [
    ["libibverbs", "libibverbs-dev", "rdma-core-devel"],
    ["librdmacm", "librdmacm-dev", "rdma-core-devel"],
];

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    let mut missing = Vec::new();
    for library in LIBRARIES {
        let mut query = pkg_config::Config::new();
        match query.cargo_metadata(false).probe(library[0]) {
            Ok(_) => {}
            Err(pkg_config::Error::Command { .. }) => missing.extend([PKG_CONFIG, library]),
            Err(_) => missing.push(library),
        }
    }
    missing.extend(clang_sys::load().err().map(|_| LIBCLANG));
    if !missing.is_empty() {
        let [names, debian, fedora] = [0, 1, 2].map(|column| {
            let mut words: Vec<_> = missing.iter().map(|need| need[column]).collect();
            words.sort_unstable();
            words.dedup();
            words.join(if column == 0 { ", " } else { " " })
        });
        println!("cargo::error=building sidewire needs the development files of: {names}");
        println!("cargo::error=on Debian or Ubuntu, run: sudo apt-get install {debian}");
        println!("cargo::error=on Fedora or RHEL, run: sudo dnf install {fedora}");
    }
}
