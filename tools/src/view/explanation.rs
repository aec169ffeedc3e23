//! Reasons that a process does not record, and that can be told from outside.

use std::cell::LazyCell;
use std::collections::HashMap;
use std::net::SocketAddr;

use sidewire_control::Reason;
use sidewire_control::settings::{Candidate, Setting, SettingError, Settings};
use sidewire_control::view::{Protocol, Socket, State};

use super::process::Process;

const NO_LIBRARY: &str = "the program has not loaded sidewire; start it with `sidewire run`";
const UNSEEN: &str = "it came by fork, exec or descriptor passing and has not been adopted, \
                      or it was opened or connected without the C library, which --rewrite start \
                      would have seen";
const SAME_HOST_OFF: &str = "its peer is on this host, and --same-host is off";
const LOCAL_LISTENER: &str =
    "it listens on loopback; the connections that it accepts can move to shared memory";

/// Gives a reason to each socket that is not accelerated and has none.
pub(super) fn complete(process: &Process, has_library: bool, sockets: &mut [Socket]) {
    let settings = LazyCell::new(|| match has_library {
        true => settings_of(process).map_err(|error| error.to_string()),
        false => Err(NO_LIBRARY.into()),
    });
    let holders = LazyCell::new(|| other_holders(process));
    for socket in sockets.iter_mut().filter(|socket| !socket.accelerated) {
        let shared = || {
            let holder = holders.get(&socket.inode?)?;
            Some(format!("process {holder} holds it too"))
        };
        let recorded = socket.reason.clone();
        let reason = match (&*settings, local_connection(socket)) {
            (Err(general), _) => recorded.or_else(|| Some(general.clone())),
            // Whatever the process met first, no capability or device would have helped.
            (Ok(settings), Some(_)) if !settings.same_host() => Some(SAME_HOST_OFF.into()),
            (Ok(settings), Some(ends)) => recorded
                .or_else(|| left_out(settings, ends).map(|it| it.to_string()))
                .or_else(|| standard_stream(socket).map(str::to_owned))
                .or_else(shared)
                .or_else(|| Some(Reason::NotBusy.to_string())),
            (Ok(settings), None) => recorded
                .or_else(|| evident(socket, settings).map(str::to_owned))
                .or_else(shared),
        };
        socket.reason = Some(reason.unwrap_or(UNSEEN.into()));
    }
}

/// The two ends of a TCP connection that stays on the host.
fn local_connection(socket: &Socket) -> Option<[SocketAddr; 2]> {
    let ends = [socket.local?, socket.peer?];
    let is_local = ends[0].ip() == ends[1].ip() || ends.iter().any(|end| end.ip().is_loopback());
    let is_open = socket.protocol == Protocol::Tcp && socket.state == State::Established;
    (is_local && is_open).then_some(ends)
}

/// By `--only` or `--except`. Either end may be the server, and a rule seldom names a client's port.
fn left_out(settings: &Settings, [one, other]: [SocketAddr; 2]) -> Option<Reason> {
    let check = |client: SocketAddr, server| {
        let client = client.ip();
        (settings.selection()).check(Candidate::Connection { client, server })
    };
    match (check(one, other), check(other, one)) {
        (Err(reason @ Reason::Excepted(_)), _)
        | (_, Err(reason @ Reason::Excepted(_)))
        | (Err(reason), Err(_)) => Some(reason),
        _ => None,
    }
}

fn standard_stream(socket: &Socket) -> Option<&'static str> {
    (socket.fd? <= libc::STDERR_FILENO).then_some("it is a standard stream")
}

fn evident(socket: &Socket, settings: &Settings) -> Option<&'static str> {
    let mut ends = socket.local.iter().chain(&socket.peer);
    if ends.any(|end| end.ip().is_loopback()) {
        let is_chosen = |local| settings.selection().check_server(local).is_ok();
        let is_listener = socket.state == State::Listen && socket.local.is_some_and(is_chosen);
        Some(match is_listener && settings.same_host() {
            true => LOCAL_LISTENER,
            false => "it uses the loopback interface",
        })
    } else if let Some(reason) = standard_stream(socket) {
        Some(reason)
    } else if socket.local.is_none() {
        Some("it has no address")
    } else if socket.local.map(|it| it.ip()) == socket.peer.map(|it| it.ip()) {
        Some("its peer is on this host")
    } else {
        None
    }
}

fn settings_of(process: &Process) -> Result<Settings, SettingError> {
    let mut settings = Settings::default();
    for &setting in Setting::ALL {
        if let Some(value) = process.variable(setting.variable()) {
            settings.set(setting, &value)?;
        }
    }
    Ok(settings)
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
