//! Giving a program's sanitizer the option that it needs beside the library.
//!
//! The library offers the same as defaults. A program's own defaults hide those, and so does a
//! sanitizer that is linked into it.

use std::ffi::{OsStr, OsString};
use std::process::Command;

use sidewire_control::SanitizerSymbols;

use super::obstacle::resolve;

const NEEDS: [(&str, &str, &str); 2] = [
    ("__asan_init", "ASAN_OPTIONS", "verify_asan_link_order=0:"),
    ("__tsan_init", "TSAN_OPTIONS", "die_after_fork=0:"),
];

pub(super) fn prepare(program: &OsStr, command: &mut Command) {
    let symbols = resolve(program).and_then(|path| SanitizerSymbols::read(&path));
    for (symbol, variable, option) in NEEDS {
        if symbols.as_ref().is_some_and(|it| it.contains(symbol)) {
            let mut options = OsString::from(option);
            options.extend(std::env::var_os(variable));
            command.env(variable, options);
        }
    }
}
