//! Where acceleration is unavailable, one line says why and the kernel carries on.

use std::os::unix::process::CommandExt;
use std::process::Command;
use std::slice;

use sidewire_tests::{
    Finished, Lab, Program, clear_settings, counters, lab, product, seccomp, sidewire,
};

use crate::conversation::{ROUNDS, converse, hang_up};
use crate::launcher::{assert_one_line, assert_refused};
use crate::puppet::Puppet;
use crate::rig::{address, dial, ready};
use crate::scratch::{Scratch, as_nobody};
use crate::{Cases, cases, subject};

pub(crate) const CASES: Cases<fn()> = cases![
    without_the_capability,
    without_the_capability_or_the_launcher,
    without_the_capability_or_shared_memory,
    a_host_that_lacks_shared_memory_is_promised_none,
    without_the_interface,
    without_an_rdma_device,
    strict_refuses_to_start,
    strict_holds_without_the_launcher,
    strict_refuses_a_group_without_a_device,
    a_bad_variable_is_named_without_the_launcher,
];

const STILL: &str = "TCP between programs on this host is still accelerated";

fn task(lab: &Lab) -> String {
    format!("listen {} 1 echo", address(&lab.near))
}

/// `command` runs the subject.
fn serve_on_the_kernel(lab: &Lab, command: Command) -> Finished {
    let subject = ready(Program::start(
        &lab.near,
        &mut subject::instruct(command, &task(lab)),
    ));
    let peer = dial(&lab.far, address(&lab.near));
    converse(slice::from_ref(&peer), ROUNDS);
    hang_up(slice::from_ref(&peer));
    assert!(counters(&lab.near).tcp_in >= ROUNDS as u64);
    let finished = subject.finish();
    assert!(finished.status.success(), "{finished:?}");
    finished
}

fn launched(flags: &str) -> Command {
    let mut command = sidewire();
    command
        .arg("run")
        .args(flags.split(' '))
        .arg(subject::path());
    command
}

fn preloaded_as_nobody(scratch: &Scratch) -> Command {
    let mut command = Command::new(scratch.copy(subject::path()));
    as_nobody(clear_settings(&mut command)).env("LD_PRELOAD", scratch.copy(&product().library));
    command
}

fn without_the_capability() {
    let scratch = Scratch::new();
    let mut command = scratch.install();
    as_nobody(&mut command)
        .arg("run")
        .arg(scratch.copy(subject::path()));
    let finished = serve_on_the_kernel(&lab(), command);
    assert_one_line(
        &finished,
        &[STILL, "other hosts", "CAP_NET_RAW", "run as root"],
    );
}

fn without_the_capability_or_the_launcher() {
    let scratch = Scratch::new();
    let finished = serve_on_the_kernel(&lab(), preloaded_as_nobody(&scratch));
    assert_one_line(
        &finished,
        &[STILL, "other hosts", "CAP_NET_RAW", "run as root"],
    );
}

fn without_the_capability_or_shared_memory() {
    let scratch = Scratch::new();
    let (preloaded, mut launched) = (preloaded_as_nobody(&scratch), scratch.install());
    as_nobody(&mut launched)
        .arg("run")
        .arg(preloaded.get_program());
    for mut command in [preloaded, launched] {
        command.env("SIDEWIRE_SAME_HOST", "off");
        let finished = serve_on_the_kernel(&lab(), command);
        assert_one_line(
            &finished,
            &["sidewire: running on the kernel", "CAP_NET_RAW"],
        );
    }
}

fn a_host_that_lacks_shared_memory_is_promised_none() {
    let (lab, scratch) = (lab(), Scratch::new());
    let finish = |arguments: &[&str]| {
        let mut command = scratch.install();
        let forbid = || {
            rustix::thread::set_no_new_privs(true)?;
            seccomp::refuse(libc::SYS_memfd_create, libc::EPERM);
            Ok(())
        };
        // SAFETY: the closure makes system calls and allocates, which glibc allows after `fork`.
        unsafe { as_nobody(&mut command).pre_exec(forbid) };
        Program::start(&lab.near, command.args(arguments)).finish()
    };
    let warning = ["sidewire: running on the kernel", "CAP_NET_RAW"];
    assert_one_line(&finish(&["run", "true"]), &warning);
    let report = finish(&["doctor"]).stdout;
    for words in ["a memfd cannot be made", "Nothing can be accelerated"] {
        assert!(report.contains(words), "{report}");
    }
}

fn without_the_interface() {
    let lab = lab();
    let finished = serve_on_the_kernel(&lab, launched("--interface absent0"));
    assert_one_line(&finished, &[STILL, "absent0", &lab.near.interface().name]);
}

fn without_an_rdma_device() {
    let veths = Lab::new().unwrap();
    let finished = serve_on_the_kernel(&veths, launched("--driver verbs"));
    assert_one_line(&finished, &[STILL, "no RDMA device", "--driver softnic"]);
}

fn strict_refuses_to_start() {
    let (lab, scratch) = (lab(), Scratch::new());
    let mut command = scratch.install();
    as_nobody(&mut command).args(["run", "--strict", "echo", "ran"]);
    let finished = Program::start(&lab.near, &mut command).finish();
    assert_refused(&finished, &["--strict", "CAP_NET_RAW", "run as root"]);
}

fn strict_holds_without_the_launcher() {
    let (lab, scratch) = (lab(), Scratch::new());
    let mut command = subject::instruct(preloaded_as_nobody(&scratch), &task(&lab));
    let finished = Program::start(&lab.near, command.env("SIDEWIRE_STRICT", "1")).finish();
    assert!(
        !finished.status.success() && finished.stdout.is_empty(),
        "{finished:?}"
    );
    assert_one_line(&finished, &["CAP_NET_RAW", "run as root"]);
}

/// An interface has one XDP hook, which another process takes meanwhile.
fn strict_refuses_a_group_without_a_device() {
    let lab = Lab::new().unwrap();
    let start = || Puppet::start_as(&lab.near, launched("--strict --driver xdp"));
    let (subscriber, other) = (start(), start());
    let fd = subscriber.order("bind 239.1.0.1:5000");
    other.order("bind 0.0.0.0:5001");
    let join = format!("join {fd} 239.1.0.1 {}", lab.near.ipv4());
    assert_eq!(subscriber.order(join), libc::ENODEV);
}

fn a_bad_variable_is_named_without_the_launcher() {
    let lab = lab();
    let mut command = subject::plain(&format!("refused {}", address(&lab.far)));
    clear_settings(&mut command)
        .env("LD_PRELOAD", &product().library)
        .env("SIDEWIRE_PROFILE", "fast");
    let finished = Program::start(&lab.near, &mut command).finish();
    assert_one_line(
        &finished,
        &["SIDEWIRE_PROFILE", "fast", "default or latency"],
    );
}
