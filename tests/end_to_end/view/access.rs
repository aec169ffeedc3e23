//! Who may look, from where, and what a client that misbehaves can do.

use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::Command;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::{fs, thread};

use serde_json::Value;
use sidewire_tests::{
    Finished, Host, Program, assert_bypassed, clear_settings, lab, product, stat, wait_until,
};

use super::assert_failed;
use crate::conversation::{FRAMES, ROUNDS, converse};
use crate::puppet::{Puppet, assert_accelerated, assert_reason};
use crate::scratch::Scratch;
use crate::{Cases, cases, subject};

pub(crate) const CASES: Cases<fn()> = cases![
    after_dropping_root_the_new_owner_may_look_and_others_may_not,
    an_owner_needs_none_of_the_programs_capabilities,
    a_process_without_a_device_is_its_owners_too,
    root_sees_into_a_container_and_finds_its_processes_from_inside,
    nothing_is_left_after_a_kill,
    clients_that_flood_and_never_read_hold_nothing_up,
];

const OWNER: u32 = 61_001;
const STRANGER: u32 = 61_002;

/// A copy of the command that any user can run.
fn as_user(scratch: &Scratch, user: u32, arguments: &str) -> Command {
    let mut command = Command::new(scratch.path().join("sidewire"));
    clear_settings(&mut command).args(arguments.split(' '));
    command.uid(user).gid(user);
    command
}

fn installed() -> Scratch {
    let scratch = Scratch::new();
    scratch.install();
    scratch
}

fn only_process(finished: &Finished) -> Value {
    let document: Value = serde_json::from_str(&finished.stdout).expect(&finished.stderr);
    assert_eq!(document["processes"].as_array().unwrap().len(), 1);
    document["processes"][0].clone()
}

fn after_dropping_root_the_new_owner_may_look_and_others_may_not() {
    let (lab, scratch) = (lab(), installed());
    let puppet = Puppet::start(&lab.near, "");
    let (early, _peer) = puppet.connect(&lab);
    let stat = format!("stat {} --json", puppet.pid());
    let look = |host: &Host, user, what: &str| {
        Program::start(host, &mut as_user(&scratch, user, what)).finish()
    };
    assert_failed(&look(&lab.near, OWNER, &stat), "only to its owner and root");

    assert_eq!(puppet.order(format_args!("become {OWNER}")), 0);
    let late = puppet.order("bind 0.0.0.0:5000");
    for report in [puppet.stat(), only_process(&look(&lab.near, OWNER, &stat))] {
        assert_eq!(crate::puppet::socket(&report, early)["accelerated"], false);
        assert_reason(&report, late, "--keep-caps");
    }
    for what in [&stat, &format!("dump {} -w -", puppet.pid())] {
        assert_failed(
            &look(&lab.near, STRANGER, what),
            "only to its owner and root",
        );
    }
    assert_failed(&look(&lab.far, OWNER, &stat), "another network namespace");
}

fn launched_by(wrapper: &str, scratch: &Scratch, script: &str) -> Command {
    let mut words = wrapper.split(' ');
    let mut command = Command::new(words.next().unwrap());
    let script = format!("{script}exec \"$0\" run --driver softnic \"$@\"");
    clear_settings(&mut command)
        .args(words)
        .args(["sh", "-c", &script]);
    command
        .arg(scratch.path().join("sidewire"))
        .current_dir("/");
    command.arg(scratch.copy(subject::path()));
    command
}

/// Linux would not let this owner read the program's `/proc/PID/fd`.
fn an_owner_needs_none_of_the_programs_capabilities() {
    let (lab, scratch) = (lab(), installed());
    let granted = "+net_raw,+net_admin";
    let service = format!("setpriv --reuid {OWNER} --inh-caps {granted} --ambient-caps {granted}");
    let puppet = Puppet::start_as(&lab.near, launched_by(&service, &scratch, ""));
    let (fd, _peer) = puppet.connect(&lab);
    let local = puppet.order("listen 127.0.0.1:8080");
    let mut look = as_user(&scratch, OWNER, &format!("stat {} --json", puppet.pid()));
    let report = only_process(&Program::start(&lab.near, &mut look).finish());
    assert_accelerated(&report, fd);
    assert_reason(&report, local, "loopback");
}

fn a_process_without_a_device_is_its_owners_too() {
    let (lab, scratch) = (lab(), installed());
    let mut command = as_user(&scratch, OWNER, "run");
    command.arg(scratch.copy(subject::path()));
    let puppet = Puppet::start_as(&lab.near, command);
    let fd = puppet.order("listen 0.0.0.0:8080");
    let stat = format!("stat {} --json", puppet.pid());
    let look = |user| Program::start(&lab.far, &mut as_user(&scratch, user, &stat)).finish();
    assert_reason(&only_process(&look(OWNER)), fd, "CAP_NET_RAW");
    assert_failed(&look(STRANGER), "hides its sockets");
}

/// The container has users, processes and a network of its own.
fn root_sees_into_a_container_and_finds_its_processes_from_inside() {
    let (lab, scratch) = (lab(), installed());
    let network = "PATH=$PATH:/sbin; ip link add in type veth peer out && \
                   ip address add 192.0.2.1/24 dev in && ip link set in up && ip link set out up && ";
    let container = "unshare -rnpf --mount-proc --kill-child";
    let mut command = launched_by(container, &scratch, network);
    command.uid(OWNER).gid(OWNER);
    let puppet = Puppet::start_as(&lab.near, command);
    let fd = puppet.order("listen 192.0.2.1:80");
    assert_eq!(puppet.order("pid"), 1);
    let pid = puppet
        .program
        .proc_file(&format!("task/{}/children", puppet.pid()));
    assert_accelerated(&stat(pid.trim().parse().unwrap()), fd);

    let mut inside = Command::new("nsenter");
    inside.args(["--target", pid.trim(), "--pid", "--mount"]);
    inside.arg(&product().command).args(["stat", "--json"]);
    let report = only_process(&Program::start_here(&mut inside).finish());
    assert_eq!(report["pid"], 1);
    assert_accelerated(&report, fd);
}

/// The names of the UNIX sockets in the host's network namespace.
fn socket_names(host: &Host) -> Vec<String> {
    let table = host.run(|| fs::read_to_string("/proc/thread-self/net/unix").unwrap());
    let rows = table.lines().skip(1);
    rows.filter_map(|row| Some(row.split_whitespace().nth(7)?.to_owned()))
        .collect()
}

fn open_files(pid: u32) -> Vec<PathBuf> {
    let entries = fs::read_dir(format!("/proc/{pid}/fd")).unwrap().flatten();
    let targets = entries.flat_map(|entry| fs::read_link(entry.path()));
    targets
        .filter(|it| it.is_file() && !it.starts_with("/proc"))
        .collect()
}

fn nothing_is_left_after_a_kill() {
    let lab = lab();
    let puppet = Puppet::start(&lab.near, "--except udp");
    puppet.order("bind 0.0.0.0:5000");
    puppet.order("listen 0.0.0.0:80");
    puppet.stat();
    let names = socket_names(&lab.near);
    let is_abstract = |name: &String| name.starts_with('@');
    assert!(
        !names.is_empty() && names.iter().all(is_abstract),
        "{names:?}"
    );
    let inherited = open_files(std::process::id());
    let mut files = open_files(puppet.pid());
    files.retain(|file| !inherited.contains(file));
    assert!(files.is_empty(), "it has {files:?} open");
    puppet.program.process.signal(libc::SIGKILL).unwrap();
    wait_until("its socket has gone", || socket_names(&lab.near).is_empty());
}

fn clients_that_flood_and_never_read_hold_nothing_up() {
    let lab = lab();
    let puppet = Puppet::start(&lab.near, "");
    let peer = puppet.echoing(&lab);
    let names = socket_names(&lab.near);
    let name = names
        .iter()
        .find(|name| name.starts_with("@sidewire/view/"));
    let server = SocketAddr::from_abstract_name(&name.unwrap()[1..]).unwrap();
    let client = |name| {
        let address = SocketAddr::from_abstract_name(name).unwrap();
        lab.near.run(|| UnixDatagram::bind_addr(&address)).unwrap()
    };
    let nameless = lab.near.run(UnixDatagram::unbound).unwrap();
    let clients = [client("one"), client("two"), nameless];
    let questions: [&[u8]; 8] = [
        b"u\0\0\0\0",
        b"s\0\0\0\0",
        b"s\xff\xff\xff\xff",
        b"o\xff\xff\xff\xff",
        b"c\0\0\0\0",
        b"f\0\0\0\0",
        b"",
        &[b's'; 50_000],
    ];
    let has_flooded = AtomicBool::new(false);
    thread::scope(|scope| {
        scope.spawn(|| {
            for question in questions.iter().cycle().take(100) {
                for client in &clients {
                    client
                        .set_write_timeout(Some(sidewire_tests::TIME_LIMIT))
                        .unwrap();
                    client.send_to_addr(question, &server).unwrap();
                }
            }
            has_flooded.store(true, Relaxed);
        });
        wait_until("the flood is over", || {
            converse(&peer, ROUNDS);
            has_flooded.load(Relaxed)
        });
    });
    converse(&peer, ROUNDS);
    assert_eq!(puppet.stat()["sockets"][0]["accelerated"], true);
    assert_bypassed(&lab.near, FRAMES);
}
