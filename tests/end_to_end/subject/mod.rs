//! The program that the tests run under sidewire: this executable again, using
//! nothing but the standard library's sockets.

pub(crate) mod churn;
pub(crate) mod payload;
pub(crate) mod puppet;
mod script;
pub(crate) mod survivor;

use std::env;
use std::io::{self, Read};
use std::net::{TcpListener, TcpStream, UdpSocket};
use std::path::PathBuf;
use std::process::{Command, ExitCode};
use std::time::Duration;

pub(crate) const MARK: &str = "--subject";

pub(crate) fn path() -> PathBuf {
    env::current_exe().unwrap()
}

/// Completes a command that runs this executable. `task` is one of:
///
/// - `listen ADDRESS COUNT SCRIPT`
/// - `connect ADDRESS COUNT SCRIPT`
/// - `refused ADDRESS`
/// - `puppet`
/// - `echo-datagrams ADDRESS`
/// - `survive ADDRESS`
/// - `churn OWN_ADDRESS PEER_ADDRESS PAUSE_MS`
pub(crate) fn instruct(mut command: Command, task: &str) -> Command {
    command.arg(MARK).args(task.split(' '));
    command
}

/// The subject on the kernel.
pub(crate) fn plain(task: &str) -> Command {
    instruct(Command::new(path()), task)
}

/// The subject, yet to be instructed, on softnic and under the library that can inject faults.
pub(crate) fn injectable(stacks: &str) -> Command {
    let mut command = Command::new(path());
    sidewire_tests::clear_settings(&mut command)
        .env("LD_PRELOAD", sidewire_tests::counting_library())
        .env("SIDEWIRE_STACKS", stacks)
        .env("SIDEWIRE_DRIVER", "softnic");
    command
}

pub(crate) fn main() -> ExitCode {
    let task: Vec<_> = env::args().skip(2).collect();
    perform(&task.iter().map(String::as_str).collect::<Vec<_>>()).unwrap();
    // Whatever arrives after the exit is the kernel's to count, so stay until dismissed.
    println!("done");
    io::stdin().read_to_end(&mut Vec::new()).unwrap();
    ExitCode::SUCCESS
}

fn perform(task: &[&str]) -> io::Result<()> {
    let times = |count: &str| 0..count.parse().unwrap();
    match *task {
        ["listen", address, count, script] => {
            let listener = TcpListener::bind(address)?;
            println!("ready");
            let streams = times(count).map(|_: usize| Ok(listener.accept()?.0));
            script::run(script, streams.collect::<io::Result<_>>()?)
        }
        ["connect", address, count, script] => {
            let streams = times(count).map(|_| TcpStream::connect(address));
            script::run(script, streams.collect::<io::Result<_>>()?)
        }
        ["puppet"] => puppet::obey(),
        ["refused", address] => {
            println!("{:?}", TcpStream::connect(address).unwrap_err().kind());
            Ok(())
        }
        ["echo-datagrams", address] => echo_datagrams(&UdpSocket::bind(address)?),
        ["survive", address] => survivor::run(address),
        ["churn", own, peer, pause] => {
            let pause = Duration::from_millis(pause.parse().unwrap());
            churn::run(own.parse().unwrap(), peer.parse().unwrap(), pause)
        }
        _ => panic!("unknown task {task:?}"),
    }
}

fn echo_datagrams(socket: &UdpSocket) -> io::Result<()> {
    println!("ready");
    let mut datagram = vec![0; 1 << 16];
    loop {
        let (length, peer) = socket.recv_from(&mut datagram)?;
        socket.send_to(&datagram[..length], peer)?;
    }
}
