//! `sidewire dump`: a process's accelerated frames, which tcpdump cannot see.

use std::fs::File;
use std::io::{self, IsTerminal};
use std::os::fd::AsFd;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use sidewire_control::view::{ClientError, Recording};

use super::pcapng::Pcapng;
use super::process::Process;
use super::units::counted;
use super::{Error, collect, conclude, pid_parser, rings, say, text};

static INTERRUPTED: AtomicBool = AtomicBool::new(false);

#[derive(clap::Args)]
#[command(after_help = "\
It ends with the process, or at Ctrl-C. To watch live:

  sidewire dump PID -w - | tcpdump -n -r -")]
pub(crate) struct Arguments {
    /// The process
    #[arg(value_parser = pid_parser())]
    pid: i32,
    /// Where to write pcapng: a file, or - for standard output
    #[arg(short, long, value_name = "FILE")]
    write: PathBuf,
    /// End after this many frames
    #[arg(short, long, value_name = "N")]
    count: Option<u64>,
}

pub(crate) fn main(arguments: Arguments) -> ExitCode {
    conclude(dump(&arguments))
}

fn dump(arguments: &Arguments) -> Result<(), Error> {
    let process = Process::open(arguments.pid)?;
    let pid = process.pid;
    let (mut client, summary) = collect::connect(&process)?.ok_or(Error::NothingToCapture(pid))?;
    let sockets = collect::ask_for_sockets(&mut client, &process)?;
    let unseen = unseen(rings::count(&sockets));
    if !text::has_had_a_device(&summary) {
        return Err(unseen.map_or(Error::NothingToCapture(pid), |it| Error::OnlyRings(pid, it)));
    }
    // First, so that a refusal leaves an earlier file as it is.
    let mut recording = client.capture().map_err(|it| Error::Asking(pid, it))?;
    let mut file = Pcapng::new(create(&arguments.write)?)?;
    for device in &summary.devices {
        file.interface(&device.interface)?;
    }
    file.flush()?;
    catch_interruptions();
    unseen.into_iter().for_each(say);
    say(format_args!("capturing the frames of process {pid}"));
    let limit = arguments.count.unwrap_or(u64::MAX);
    let ending = copy(&mut recording, &mut file, limit)?;
    file.finish(recording.dropped())?;
    let (frames, dropped) = (counted(file.frames(), "frame"), recording.dropped());
    say(format_args!("{frames} captured, {dropped} dropped"));
    match ending {
        Some(ClientError::Gone) => say("the process has gone, and its last frames may be missing"),
        Some(error) => return Err(Error::Asking(pid, error)),
        None => {}
    }
    Ok(())
}

/// What to say of the connections that no capture can show, if there are any.
fn unseen(count: u64) -> Option<String> {
    let verb = match count {
        0 => return None,
        1 => "has",
        _ => "have",
    };
    Some(format!(
        "{} in shared memory {verb} no packets; to see that traffic, run the program with \
         --same-host off and use `tcpdump -i lo`",
        counted(count, "connection")
    ))
}

/// Traffic is private, so only its owner may read a new file.
fn create(path: &Path) -> Result<File, Error> {
    let file = match path == "-" {
        true => io::stdout().as_fd().try_clone_to_owned().map(File::from),
        false => (File::options().write(true).create(true).truncate(true))
            .mode(0o600)
            .open(path),
    };
    let file = file.map_err(|error| Error::Create(path.display().to_string(), error))?;
    (!file.is_terminal()).then_some(file).ok_or(Error::Terminal)
}

/// Gives the error, if one ended the capture.
fn copy(
    recording: &mut Recording,
    file: &mut Pcapng<File>,
    limit: u64,
) -> io::Result<Option<ClientError>> {
    let mut is_stopped = false;
    loop {
        recording.drain(|frame| match file.frames() < limit {
            true => file.frame(frame),
            false => Ok(()),
        })?;
        file.flush()?;
        let fetched = if recording.is_complete() || is_stopped && file.frames() == limit {
            return Ok(None);
        } else if !is_stopped && (INTERRUPTED.load(Relaxed) || file.frames() == limit) {
            is_stopped = true;
            recording.stop()
        } else {
            recording.fetch_more()
        };
        if let Err(error) = fetched {
            return Ok(Some(error));
        }
    }
}

/// The first signal ends the capture in order, and a second ends us at once.
fn catch_interruptions() {
    extern "C" fn note(_: libc::c_int) {
        INTERRUPTED.store(true, Relaxed);
    }
    for signal in [libc::SIGINT, libc::SIGTERM] {
        // SAFETY: all zeros is a valid action, and the handler only stores to an atomic.
        unsafe {
            let mut action: libc::sigaction = std::mem::zeroed();
            action.sa_sigaction = note as extern "C" fn(libc::c_int) as usize;
            action.sa_flags = libc::SA_RESETHAND;
            libc::sigaction(signal, &action, std::ptr::null_mut());
        }
    }
}
