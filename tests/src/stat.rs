//! What `sidewire stat` says of a process.

use serde_json::Value;

use crate::{Program, sidewire};

/// The process's entry in `sidewire stat PID --json`.
#[track_caller]
pub fn stat(pid: u32) -> Value {
    let json = Program::start_here(sidewire().args(["stat", &pid.to_string(), "--json"])).succeed();
    let mut document: Value = serde_json::from_str(&json).expect("stat prints JSON");
    document["processes"][0].take()
}
