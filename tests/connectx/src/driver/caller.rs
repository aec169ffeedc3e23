//! What the kernel knows of the thread that makes a call.

use std::fs;

use rustix::thread::CapabilitySet;

pub(crate) struct Caller {
    thread: i32,
    status: String,
}

impl Caller {
    pub(crate) fn new(thread: i32) -> Self {
        let status = fs::read_to_string(format!("/proc/{thread}/status")).unwrap_or_default();
        Self { thread, status }
    }

    pub(crate) fn process(&self) -> u32 {
        field(&self.status, "Tgid:").parse().unwrap_or(0)
    }

    pub(crate) fn has(&self, capability: CapabilitySet) -> bool {
        let held = u64::from_str_radix(field(&self.status, "CapEff:"), 16).unwrap_or(0);
        CapabilitySet::from_bits_retain(held).contains(capability)
    }

    /// How many bytes it may pin.
    pub(crate) fn locking_limit(&self) -> u64 {
        let limits = fs::read_to_string(format!("/proc/{}/limits", self.thread));
        let limit = limits.map(|it| field(&it, "Max locked memory").parse().ok());
        let limit = limit.ok().flatten();
        (limit.filter(|_| !self.has(CapabilitySet::IPC_LOCK))).unwrap_or(u64::MAX)
    }
}

fn field<'a>(text: &'a str, name: &str) -> &'a str {
    let rest = text.lines().find_map(|line| line.strip_prefix(name));
    rest.and_then(|it| it.split_whitespace().next())
        .unwrap_or_default()
}
