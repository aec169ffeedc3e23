//! The command and the library need no flag, no set-up and no particular place.

use std::os::unix::fs::symlink;
use std::process::Command;
use std::slice;

use sidewire_tests::{Program, assert_bypassed, clear_settings, lab, product, sidewire};

use crate::conversation::{FRAMES, ROUNDS, converse, hang_up};
use crate::launcher::assert_refused;
use crate::rig::{address, dial, ready};
use crate::scratch::Scratch;
use crate::{Cases, cases, subject};

pub(crate) const CASES: Cases<fn()> = cases![
    ld_preload_alone_accelerates,
    a_program_started_by_a_script_is_accelerated,
    the_latency_profile_accelerates,
    never_spinning_accelerates,
    the_pair_runs_from_a_folder_with_a_space,
    the_command_runs_through_a_symbolic_link,
    the_pair_runs_without_libibverbs,
    a_missing_library_is_named,
    the_debian_package_is_whole_and_accelerates,
];

/// `command` runs the subject.
fn assert_accelerates(command: Command) {
    let lab = lab();
    let task = format!("listen {} 1 echo", address(&lab.near));
    let subject = ready(Program::start(
        &lab.near,
        &mut subject::instruct(command, &task),
    ));
    let peer = dial(&lab.far, address(&lab.near));
    converse(slice::from_ref(&peer), ROUNDS);
    hang_up(slice::from_ref(&peer));
    assert_bypassed(&lab.near, FRAMES);
    let finished = subject.finish();
    assert!(
        finished.status.success() && !finished.stderr.contains("sidewire: "),
        "{finished:?}"
    );
}

fn assert_launches(mut sidewire: Command, before_the_program: &[&str]) {
    sidewire
        .arg("run")
        .args(before_the_program)
        .arg(subject::path());
    assert_accelerates(sidewire);
}

fn ld_preload_alone_accelerates() {
    let mut command = Command::new(subject::path());
    clear_settings(&mut command).env("LD_PRELOAD", &product().library);
    assert_accelerates(command);
}

fn a_program_started_by_a_script_is_accelerated() {
    assert_launches(sidewire(), &["sh", "-c", r#"cd / && "$0" "$@"; exit $?"#]);
}

fn the_latency_profile_accelerates() {
    assert_launches(sidewire(), &["--profile", "latency"]);
}

fn never_spinning_accelerates() {
    assert_launches(sidewire(), &["--spin-us", "0"]);
}

fn the_pair_runs_from_a_folder_with_a_space() {
    let scratch = Scratch::named("side wire");
    assert_launches(scratch.install(), &[]);
}

fn the_command_runs_through_a_symbolic_link() {
    let scratch = Scratch::new();
    let link = scratch.path().join("sw");
    symlink(&product().command, &link).unwrap();
    let mut command = Command::new(link);
    clear_settings(&mut command);
    assert_launches(command, &[]);
}

/// The loader finds an empty file in its place, and so can neither link nor open it.
fn the_pair_runs_without_libibverbs() {
    let scratch = Scratch::new();
    for name in ["libibverbs.so.1", "libibverbs.so", "librdmacm.so.1"] {
        std::fs::write(scratch.path().join(name), "").unwrap();
    }
    let mut command = scratch.install();
    command.env("LD_LIBRARY_PATH", scratch.path());
    assert_launches(command, &[]);
}

fn a_missing_library_is_named() {
    let scratch = Scratch::new();
    let mut command = Command::new(scratch.copy(&product().command));
    let finished =
        Program::start_here(clear_settings(&mut command).args(["run", "echo", "ran"])).finish();
    assert_refused(&finished, &["libsidewire.so", "same folder"]);
}

fn the_debian_package_is_whole_and_accelerates() {
    let scratch = Scratch::new();
    let run = |command: &mut Command| Program::start_here(command).succeed();
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/../tools/debian/build");
    let built = product().command.parent().unwrap();
    run(Command::new(script).arg(built).arg(scratch.path()));
    let mut made = std::fs::read_dir(scratch.path()).unwrap();
    let package = made.next().unwrap().unwrap().path();
    let open = |how| {
        let mut command = Command::new("dpkg-deb");
        command.arg(how).arg(&package);
        command
    };

    let needs = run(open("--field").arg("Depends"));
    assert!(
        needs.contains("libc6") && !needs.contains("verbs"),
        "{needs}"
    );
    run(open("--extract").arg(scratch.path()));
    let share = scratch.path().join("usr/share");
    for (file, text) in [
        ("man/man1/sidewire.1.gz", "doctor"),
        ("man/man1/sidewire-run.1.gz", "strict"),
        ("man/man1/sidewire-run.1.gz", r"same\-host"),
        ("bash-completion/completions/sidewire", "--strict"),
        ("bash-completion/completions/sidewire", "--same-host"),
        ("zsh/vendor-completions/_sidewire", "--strict"),
        ("fish/vendor_completions.d/sidewire.fish", "-l strict"),
        ("doc/sidewire/examples/sidewire-example.service", "Ambient"),
    ] {
        let contents = run(Command::new("zcat").arg("--force").arg(share.join(file)));
        assert!(contents.contains(text), "{file} lacks {text}");
    }
    let mut command = Command::new(scratch.path().join("usr/bin/sidewire"));
    clear_settings(&mut command);
    assert_launches(command, &[]);
}
