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

/// The entry of a descriptor, or null.
pub fn socket(report: &Value, fd: impl Into<Value>) -> &Value {
    let (fd, mut sockets) = (fd.into(), report["sockets"].as_array().unwrap().iter());
    sockets.find(|it| it["fd"] == fd).unwrap_or(&Value::Null)
}

#[track_caller]
pub fn assert_accelerated(report: &Value, fd: i32) {
    let socket = socket(report, fd);
    let verdict = (&socket["accelerated"], &socket["reason"]);
    assert_eq!(verdict, (&true.into(), &Value::Null), "{fd} in {report:#}");
}

#[track_caller]
pub fn assert_reason(report: &Value, fd: i32, words: &str) {
    let socket = socket(report, fd);
    let has_words = socket["reason"]
        .as_str()
        .is_some_and(|it| it.contains(words));
    assert!(
        socket["accelerated"] == false && has_words,
        "{fd} lacks {words:?} in {report:#}"
    );
}
