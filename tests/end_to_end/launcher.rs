//! `sidewire run` becomes the program, or says why not.

use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, chown};
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use sidewire_tests::{Finished, Program, clear_settings, lab, product, sidewire};

use crate::scratch::{NOBODY, Scratch};
use crate::{Cases, cases};

pub(crate) const CASES: Cases<fn()> = cases![
    the_process_and_its_status_are_the_programs,
    a_signal_ends_the_program_itself,
    descriptors_and_signal_dispositions_are_inherited,
    arguments_reach_the_program_untouched,
    flags_become_variables_and_override_them,
    other_preloaded_libraries_are_kept,
    a_bad_flag_is_named_with_the_accepted_values,
    a_bad_variable_is_named_with_the_accepted_values,
    a_program_that_cannot_run_gets_a_shells_status,
    a_static_program_gets_a_warning,
    a_go_program_gets_a_warning,
    a_setuid_program_gets_a_warning,
    a_script_is_judged_by_its_interpreter,
];

const REFUSED: Option<i32> = Some(125);

/// On a host where acceleration is available, so that sidewire has no other complaint.
fn finish(command: &mut Command) -> Finished {
    Program::start(&lab().near, command).finish()
}

fn shell(script: &str) -> Command {
    let mut command = sidewire();
    command.args(["run", "--", "sh", "-c", script]);
    command
}

fn the_process_and_its_status_are_the_programs() {
    let lab = lab();
    let program = Program::start(&lab.near, &mut shell("echo $$; exit 42"));
    let id = program.process.id();
    let finished = program.finish();
    assert_eq!(finished.stdout, format!("{id}\n"));
    assert_eq!(finished.stderr, "");
    assert_eq!(finished.status.code(), Some(42));
}

fn a_signal_ends_the_program_itself() {
    let lab = lab();
    let program = Program::start(&lab.near, &mut shell("echo started; read line"));
    program.wait_for_output("started");
    program.process.signal(libc::SIGTERM).unwrap();
    assert_eq!(program.finish().status.signal(), Some(libc::SIGTERM));
}

fn descriptors_and_signal_dispositions_are_inherited() {
    let observe = |prelude: &str, launcher: &str| {
        let script = format!(
            "{prelude}; {launcher} ls /proc/self/fd; {launcher} grep -E 'Sig(Ign|Blk)' /proc/self/status"
        );
        let mut command = Command::new("sh");
        command.args(["-c", &script]).arg(&product().command);
        finish(clear_settings(&mut command)).stdout
    };
    for prelude in ["true", "trap '' PIPE HUP; exec 7</dev/null 0<&- 2>&-"] {
        assert_eq!(observe(prelude, "\"$0\" run --"), observe(prelude, ""));
    }
}

fn arguments_reach_the_program_untouched() {
    let arguments = [
        "run", "printf", "[%s]", "--strict", "--", "", "a b", "--help",
    ];
    let finished = finish(sidewire().args(arguments));
    assert_eq!(finished.stdout, "[--strict][--][][a b][--help]");
}

fn flags_become_variables_and_override_them() {
    let lab = lab();
    let interface = &lab.near.interface().name;
    let mut command = sidewire();
    command
        .args("run --driver softnic --profile latency --spin-us 7 --strict".split(' '))
        .args(["--interface", interface, "printenv"])
        .args(
            ["DRIVER", "PROFILE", "SPIN_US", "STRICT", "INTERFACE"]
                .map(|name| format!("SIDEWIRE_{name}")),
        )
        .env("SIDEWIRE_DRIVER", "overridden, and so never read");
    let printed = Program::start(&lab.near, &mut command).succeed();
    assert_eq!(printed, format!("softnic\nlatency\n7\n1\n{interface}\n"));
}

fn other_preloaded_libraries_are_kept() {
    let mut command = sidewire();
    command.arg("run").arg(&product().command);
    command.args(["run", "printenv", "LD_PRELOAD"]);
    let finished = finish(command.env("LD_PRELOAD", "libm.so.6"));
    assert_eq!(
        finished.stdout,
        format!("libm.so.6:{}\n", product().library.display())
    );
    let finished = finish(command.env("LD_PRELOAD", "libm.so.6:/absent/libtcmalloc.so.4"));
    let library = product().library.display();
    assert_eq!(
        finished.stdout,
        format!("libm.so.6:{library}:/absent/libtcmalloc.so.4\n")
    );
}

fn a_bad_flag_is_named_with_the_accepted_values() {
    for (flag, value, accepted) in [
        ("--driver", "dpdk", "auto, verbs, softnic, ud, xdp"),
        ("--profile", "fast", "default or latency"),
        ("--spin-us", "-1", "microseconds"),
        ("--interface", "eth0/1", "`ip link`"),
    ] {
        let finished = finish(sidewire().args(["run", flag, value, "echo", "ran"]));
        assert_refused(&finished, &[flag, value, accepted]);
    }
}

fn a_bad_variable_is_named_with_the_accepted_values() {
    for (variable, value, accepted) in [
        ("SIDEWIRE_DRIVER", "dpdk", "auto, verbs, softnic, ud, xdp"),
        ("SIDEWIRE_STRICT", "maybe", "1 or 0"),
        ("SIDEWIRE_LOG", "loud", "debug"),
    ] {
        let finished = finish(shell("echo ran").env(variable, value));
        assert_refused(&finished, &[variable, value, accepted]);
    }
}

fn a_program_that_cannot_run_gets_a_shells_status() {
    for (program, status) in [("no-such-program", 127), ("/etc/passwd", 126)] {
        let finished = finish(sidewire().args(["run", program]));
        assert_eq!(finished.status.code(), Some(status));
        assert_one_line(&finished, &[program]);
    }
}

fn a_static_program_gets_a_warning() {
    let scratch = Scratch::new();
    for linkage in ["-static", "-static-pie"] {
        assert_warned(&compile(&scratch, "", linkage), "statically linked");
    }
}

/// The section by which `go version` knows a Go program stands in for a real one.
fn a_go_program_gets_a_warning() {
    let scratch = Scratch::new();
    let marker =
        r#"__attribute__((section(".go.buildinfo"))) char info[32] = "\xff Go buildinf:";"#;
    assert_warned(&compile(&scratch, marker, "-pie"), "is a Go program");
}

fn a_setuid_program_gets_a_warning() {
    // A temporary folder is often mounted nosuid, and then there is nothing to warn of.
    let scratch = Scratch::inside(Path::new(env!("CARGO_TARGET_TMPDIR")));
    let program = compile(&scratch, "", "-pie");
    chown(&program, Some(NOBODY), None).unwrap();
    fs::set_permissions(&program, Permissions::from_mode(0o4755)).unwrap();
    assert_warned(&program, "is setuid");
}

fn a_script_is_judged_by_its_interpreter() {
    let (scratch, drafts) = (Scratch::new(), Scratch::new());
    let interpreter = compile(&scratch, "", "-static");
    let draft = drafts.path().join("script");
    for prefix in ["#!", "#!/usr/bin/env "] {
        fs::write(&draft, format!("{prefix}{}\n", interpreter.display())).unwrap();
        assert_warned(&scratch.copy(&draft), "program is statically linked");
    }
}

/// A C program that prints "ran".
fn compile(scratch: &Scratch, declarations: &str, linkage: &str) -> PathBuf {
    let program = scratch.path().join("program");
    let mut cc = Command::new("cc");
    let cc = Program::start_here(cc.args(["-xc", "-", "-fPIE", linkage, "-o"]).arg(&program));
    cc.tell(declarations);
    cc.tell(r#"int puts(const char *); int main(void) { puts("ran"); }"#);
    cc.succeed();
    program
}

#[track_caller]
fn assert_warned(program: &Path, reason: &str) {
    let lenient = finish(sidewire().arg("run").arg(program));
    assert_eq!(lenient.stdout, "ran\n");
    assert_one_line(&lenient, &["running on the kernel", reason]);
    // Nothing is promised of shared memory where no device can be had either.
    let deviceless = finish(
        sidewire()
            .args(["run", "--interface", "absent0"])
            .arg(program),
    );
    assert_eq!(deviceless.stderr, lenient.stderr);
    let strict = finish(sidewire().args(["run", "--strict"]).arg(program));
    assert_refused(&strict, &["--strict", reason]);
}

#[track_caller]
pub(crate) fn assert_refused(finished: &Finished, words: &[&str]) {
    assert_eq!(finished.status.code(), REFUSED, "{finished:?}");
    assert_eq!(finished.stdout, "");
    assert_one_line(finished, words);
}

#[track_caller]
pub(crate) fn assert_one_line(finished: &Finished, words: &[&str]) {
    let line = &finished.stderr;
    assert!(
        line.starts_with("sidewire: ") && line.lines().count() == 1,
        "{finished:?}"
    );
    for word in words {
        assert!(line.contains(word), "no {word:?} in {line:?}");
    }
}
