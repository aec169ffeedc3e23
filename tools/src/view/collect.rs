//! Reaching a process, and putting together all that is known of it.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io::{self, BufReader, ErrorKind};
use std::os::fd::AsFd;
use std::path::Path;

use rustix::process::geteuid;
use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};
use serde::Serialize;
use sidewire_control::view::{
    Client, ClientError, REASONS_FILE, Socket, Summary, read_reasons, socket_name_prefix,
};

use super::process::{self, Process};
use super::{Error, explanation, kernel_tables};

#[derive(Serialize)]
pub(super) struct Report {
    pub(super) pid: i32,
    pub(super) command: String,
    pub(super) sockets: Vec<Socket>,
    #[serde(flatten)]
    pub(super) summary: Summary,
}

/// Process `pid`, or else every process of ours that runs under sidewire and has something to
/// show. Of those, one that cannot be asked is given as its error.
pub(super) fn reports(pid: Option<i32>) -> Result<(Vec<Report>, Vec<Error>), Error> {
    if let Some(pid) = pid {
        return Ok((vec![report(&Process::open(pid)?)?], Vec::new()));
    }
    let user = geteuid();
    let ours = Process::all().filter(|it| user.is_root() || it.user() == Some(user.as_raw()));
    let (mut reports, mut errors) = (Vec::new(), Vec::new());
    for process in ours.filter(runs_under_sidewire) {
        match report(&process) {
            Ok(report) if report.sockets.is_empty() && report.summary.counters.is_empty() => {}
            Ok(report) => reports.push(report),
            Err(error) if error.is_the_end() => {}
            Err(error) => errors.push(error),
        }
    }
    Ok((reports, errors))
}

fn runs_under_sidewire(process: &Process) -> bool {
    process.has_service_thread && !names(process, &process.path("net/unix")).is_empty()
        || process.has_library()
}

/// A process that is on its way out fails in many ways, all of which mean the same.
fn report(process: &Process) -> Result<Report, Error> {
    compile(process).map_err(|error| match process.is_ending() {
        true => Error::NoProcess(process.pid),
        false => error,
    })
}

fn compile(process: &Process) -> Result<Report, Error> {
    let pid = process.pid;
    let (mut sockets, summary, has_library) = match connect(process)? {
        Some((mut client, summary)) => (ask_for_sockets(&mut client, process)?, summary, true),
        None => (observe(process)?, Summary::default(), process.has_library()),
    };
    explanation::complete(process, has_library, &mut sockets);
    Ok(Report {
        pid,
        command: process.command(),
        sockets,
        summary,
    })
}

pub(super) fn ask_for_sockets(
    client: &mut Client,
    process: &Process,
) -> Result<Vec<Socket>, Error> {
    let sockets = client.sockets(process.descriptor_limit());
    let mut sockets = sockets.map_err(|error| Error::Asking(process.pid, error))?;
    // One entry for each socket, at its lowest descriptor.
    let mut seen = HashSet::new();
    sockets.retain(|socket| socket.inode.is_none_or(|inode| seen.insert(inode)));
    Ok(sockets)
}

/// `None` if the process has needed neither a device nor shared memory, and so has no thread to
/// answer.
pub(super) fn connect(process: &Process) -> Result<Option<(Client, Summary)>, Error> {
    let (pid, theirs) = (process.pid, names(process, &process.path("net/unix")));
    if theirs.is_empty() {
        let should_answer = process.has_service_thread && process.has_library();
        return if should_answer {
            Err(Error::NoChannel(pid))
        } else {
            Ok(None)
        };
    } else if process.is_stopped() {
        return Err(Error::Stopped(pid));
    }
    let connect = || Client::connect(pid, &theirs, user_for(process));
    let ours = names(process, Path::new("/proc/thread-self/net/unix"));
    let outcome = match theirs.iter().all(|name| ours.contains(name)) {
        true => connect(),
        false => in_namespace_of(process, connect).map_err(|error| match error.kind() {
            ErrorKind::NotFound => Error::NoProcess(pid),
            _ => Error::Namespace(pid, error),
        })?,
    };
    match outcome {
        // The name was that of a process with the same number in another PID namespace.
        Err(ClientError::Gone) if !process.has_service_thread => Ok(None),
        outcome => outcome.map(Some).map_err(|error| Error::Asking(pid, error)),
    }
}

/// The sockets in a `/proc/net/unix` that are named like the process's.
fn names(process: &Process, table: &Path) -> Vec<String> {
    let (table, prefix) = (
        process::read(table),
        socket_name_prefix(process.inner_pid()),
    );
    let names = table
        .lines()
        .filter_map(|line| Some(line.split_once(" @")?.1));
    let names = names.filter(|name| name.starts_with(&prefix));
    names.map(str::to_owned).collect()
}

/// A process in another user namespace cannot tell that we are root, so root asks as its owner.
fn user_for(process: &Process) -> u32 {
    let namespace = |path: &Path| fs::read_link(path).ok();
    let is_foreign = || {
        let ours = namespace(Path::new("/proc/self/ns/user"));
        namespace(&process.path("ns/user")).is_some_and(|theirs| Some(theirs) != ours)
    };
    let owner = process
        .user()
        .filter(|_| geteuid().is_root() && is_foreign());
    owner.unwrap_or(geteuid().as_raw())
}

/// A socket stays in the network namespace in which it was made.
fn in_namespace_of<T: Send>(process: &Process, work: impl FnOnce() -> T + Send) -> io::Result<T> {
    let namespace = File::open(process.path("ns/net"))?;
    let enter = || move_into_link_name_space(namespace.as_fd(), Some(LinkNameSpaceType::Network));
    let outcome = std::thread::scope(|scope| scope.spawn(|| enter().map(|()| work())).join());
    Ok(outcome.unwrap_or_else(|panic| std::panic::resume_unwind(panic))?)
}

/// The sockets of a process that cannot be asked, with the reasons that it has left for us.
fn observe(process: &Process) -> Result<Vec<Socket>, Error> {
    let held = process.sockets().map_err(|error| match error.kind() {
        ErrorKind::PermissionDenied => Error::Hidden(process.pid),
        _ => Error::NoProcess(process.pid),
    })?;
    if held.is_empty() {
        return Ok(Vec::new());
    }
    let mut known = kernel_tables::read(process);
    let file = process.memory_file(REASONS_FILE.to_bytes());
    let mut reasons = file
        .map(BufReader::new)
        .map(read_reasons)
        .unwrap_or_default();
    // A socket's reason makes way for that of the next with its number.
    let still_held: HashSet<_> = process.sockets().unwrap_or_default().into_iter().collect();
    let held = held.into_iter().filter(|it| still_held.contains(it));
    let sockets = held.filter_map(|(fd, inode)| {
        Some(Socket {
            fd: Some(fd),
            reason: reasons.remove(&inode),
            ..known.remove(&inode)?
        })
    });
    Ok(sockets.collect())
}
