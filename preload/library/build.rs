//! Before glibc 2.34, `aio_read` and its kin are in librt. Our exports must find them there even if
//! only a plug-in has loaded it, so the library needs librt although it names nothing in it.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    println!("cargo::rustc-link-arg-cdylib=-Wl,--push-state,--no-as-needed,-lrt,--pop-state");
}
