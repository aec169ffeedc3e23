//! Reasons that a process does not record, and that can be told from outside.

use std::cell::LazyCell;
use std::collections::HashMap;

use sidewire_control::settings::{Setting, Settings};
use sidewire_control::view::Socket;

use super::process::Process;

const NO_LIBRARY: &str = "the program has not loaded sidewire; start it with `sidewire run`";
const UNSEEN: &str = "it came by fork, exec or descriptor passing and has not been adopted, \
                      or it was opened or connected without the C library, which --rewrite start \
                      would have seen";

/// Gives a reason to each socket that is not accelerated and has none.
pub(super) fn complete(process: &Process, has_library: bool, sockets: &mut [Socket]) {
    let general = LazyCell::new(|| match has_library {
        true => bad_setting(process),
        false => Some(NO_LIBRARY.into()),
    });
    let holders = LazyCell::new(|| other_holders(process));
    for socket in sockets.iter_mut().filter(|socket| !socket.accelerated) {
        let shared = || {
            let holder = holders.get(&socket.inode?)?;
            Some(format!("process {holder} holds it too"))
        };
        let reason = (socket.reason.clone())
            .or_else(|| general.clone())
            .or_else(|| evident(socket).map(str::to_owned))
            .or_else(shared);
        socket.reason = Some(reason.unwrap_or(UNSEEN.into()));
    }
}

fn evident(socket: &Socket) -> Option<&'static str> {
    let mut ends = socket.local.iter().chain(&socket.peer);
    if ends.any(|end| end.ip().is_loopback()) {
        Some("it uses the loopback interface")
    } else if socket.fd.is_some_and(|fd| fd <= libc::STDERR_FILENO) {
        Some("it is a standard stream")
    } else if socket.local.is_none() {
        Some("it has no address")
    } else if socket.local.map(|it| it.ip()) == socket.peer.map(|it| it.ip()) {
        Some("its peer is on this host")
    } else {
        None
    }
}

fn bad_setting(process: &Process) -> Option<String> {
    Setting::ALL.iter().find_map(|&setting| {
        let value = process.variable(setting.variable())?;
        Some(Settings::default().set(setting, &value).err()?.to_string())
    })
}

/// By inode.
fn other_holders(process: &Process) -> HashMap<u64, i32> {
    let mut holders = HashMap::new();
    for relative in process.relatives() {
        for (_, inode) in relative.sockets().unwrap_or_default() {
            holders.entry(inode).or_insert(relative.pid);
        }
    }
    holders
}
