//! Our own cost in nanoseconds. The verbs driver loads a stand-in for libibverbs, which has softnic
//! behind it and a stopwatch around that.

use std::ffi::CString;
use std::fs;
use std::os::unix::fs::symlink;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use rustix::mount::{MountPropagationFlags, mount_bind, mount_change};
use rustix::thread::{UnshareFlags, unshare_unsafe};
use sidewire_lab::Interface;
use sidewire_lab::echo::{Protocol, Session};

use crate::contender::{Contender, echo_arguments};
use crate::frame::{Report, Row, Unit};
use crate::{Bench, Benchmark, PROTOCOLS, Result, server};

pub(crate) const BENCHMARK: Benchmark = Benchmark {
    name: "own-time",
    title: "Our own cost, in nanoseconds",
    run,
};

const DRIVER: &str = "verbs";
const LIBRARY: &str = "libibverbs.so.1";

fn run(bench: &Bench, report: &mut Report) -> Result<()> {
    let folder = tempfile::tempdir()?;
    let stand_in = server::executable().with_file_name("deps/libsoftnic_verbs.so");
    symlink(stand_in, folder.path().join(LIBRARY))?;
    describe_device(folder.path(), bench.lab.near.interface())?;
    let results = bench.in_turn(&PROTOCOLS, |&it| take_turn(bench, it, folder.path()))?;
    for (protocol, rounds) in PROTOCOLS.iter().zip(results) {
        let (measure, time) = (format!("{protocol} echo, p50"), rounds.median(|&time| time));
        report.add(Row::new(measure, "softnic", time, Unit("ns")));
    }
    Ok(())
}

fn take_turn(bench: &Bench, protocol: Protocol, folder: &Path) -> Result<f64> {
    let mut command = server::command(Some(DRIVER));
    command
        .args(echo_arguments(&bench.lab, protocol))
        .args(["--tell", "stopwatch_median"])
        // Unlike libibverbs, the stand-in can call `sendmsg` inline.
        .env("SIDEWIRE_REWRITE", "start")
        .env("LD_PRELOAD", folder.join(LIBRARY))
        .env("LD_LIBRARY_PATH", folder);
    show_as_device_classes(&mut command, folder)?;
    let mut session = Session::start(&bench.lab, bench.cores, protocol, command)?;
    session.ask_server()?;
    Contender::Sidewire(DRIVER).take_turn(bench, &mut session)?;
    Ok(session.ask_server()? as f64)
}

/// Writes the few files of `/sys/class` by which the driver finds an interface's RDMA device.
fn describe_device(folder: &Path, interface: &Interface) -> Result<()> {
    let (name, device) = (&interface.name, format!("softnic_{}", interface.name));
    let mac = interface.mac.map(|byte| format!("{byte:02x}")).join(":");
    for (path, text) in [
        (format!("net/{name}/address"), mac.as_str()),
        (format!("net/{name}/dev_port"), "0"),
        (format!("net/{name}/device/infiniband/{device}"), ""),
        (format!("infiniband/{device}/device/modalias"), "softnic"),
    ] {
        let path = folder.join(path);
        fs::create_dir_all(path.parent().unwrap_or(folder))?;
        fs::write(path, text)?;
    }
    Ok(())
}

/// In a mount namespace of the command's own.
fn show_as_device_classes(command: &mut Command, folder: &Path) -> Result<()> {
    let folder = CString::new(folder.as_os_str().as_encoded_bytes())?;
    let private = MountPropagationFlags::PRIVATE | MountPropagationFlags::REC;
    // SAFETY: the closure makes three system calls, none of which touches a descriptor.
    unsafe {
        command.pre_exec(move || {
            unshare_unsafe(UnshareFlags::NEWNS)?;
            mount_change(c"/", private)?;
            Ok(mount_bind(&folder, c"/sys/class")?)
        })
    };
    Ok(())
}
