//! `sidewire gateway`: joins the links of `--driver ud` to Ethernet.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, FromRawFd};
use std::process::ExitCode;

use sidewire_drivers::{Gateway, GatewayCounters, GatewayError, GatewayOptions};

use crate::messages::fail;

#[derive(clap::Args)]
#[command(after_help = "\
The gateway makes two interfaces, like the ends of a cable. Give the first an
address, and put the second in a bridge or in another network namespace:

  sidewire gateway &
  ip address add 192.0.2.1/24 dev sw0 && ip link set sw0 up
  ip link set sw0-wire master br0 up
  sidewire run --driver ud -- PROGRAM

Both vanish when it ends. It prints its counters then, and on SIGUSR1.")]
pub(crate) struct Arguments {
    /// The RDMA device [default: the first]
    #[arg(long)]
    device: Option<String>,
    /// The interface to make for programs on this host
    #[arg(long, value_name = "NAME", default_value = "sw0")]
    interface: String,
    /// The TAP device to make for the Ethernet side
    #[arg(long, value_name = "NAME", default_value = "sw0-wire")]
    wire: String,
    /// The MTU of both [default: 1500, or what a datagram holds if less]
    #[arg(long, value_name = "BYTES")]
    mtu: Option<usize>,
}

#[derive(Debug, thiserror::Error)]
enum Error {
    #[error(transparent)]
    Gateway(#[from] GatewayError),
    #[error("cannot receive signals: {0}")]
    Signals(#[from] io::Error),
}

pub(crate) fn main(arguments: Arguments) -> ExitCode {
    let options = GatewayOptions {
        device: arguments.device,
        interface: arguments.interface,
        wire: arguments.wire,
        mtu: arguments.mtu,
    };
    run(&options).map_or_else(fail, |()| ExitCode::SUCCESS)
}

fn run(options: &GatewayOptions) -> Result<(), Error> {
    let signals = Signals::block(&[libc::SIGINT, libc::SIGTERM, libc::SIGUSR1])?;
    let mut gateway = Gateway::open(options)?;
    gateway.listen()?;
    let (interface, wire) = (&options.interface, &options.wire);
    let (device, mtu) = (gateway.device(), gateway.mtu());
    // A closed standard output is no reason to stop carrying frames.
    let _ = writeln!(
        io::stdout(),
        "joining {interface} to {wire} over {device}, with MTU {mtu}"
    );
    loop {
        let served = gateway.serve(signals.0.as_fd());
        let _ = print_counters(gateway.counters());
        served?;
        if signals.next()? != libc::SIGUSR1 {
            return Ok(());
        }
    }
}

fn print_counters(counters: GatewayCounters) -> io::Result<()> {
    let GatewayCounters {
        from_links,
        to_links,
        from_kernel,
        to_kernel,
        overruns,
        too_long,
        undeliverable,
    } = counters;
    writeln!(
        io::stdout(),
        "programs: {from_links} frames sent, {to_links} received\n\
         kernel: {from_kernel} frames sent, {to_kernel} received\n\
         dropped: {overruns} for a full queue, {too_long} too long, {undeliverable} for a link that was down"
    )
}

/// Signals that arrive on a descriptor.
struct Signals(File);

impl Signals {
    fn block(signals: &[i32]) -> io::Result<Self> {
        // SAFETY: the set is initialised before use, and the new descriptor is ours.
        unsafe {
            let mut set = std::mem::zeroed();
            libc::sigemptyset(&mut set);
            signals
                .iter()
                .for_each(|&signal| _ = libc::sigaddset(&mut set, signal));
            libc::sigprocmask(libc::SIG_BLOCK, &set, std::ptr::null_mut());
            match libc::signalfd(-1, &set, libc::SFD_CLOEXEC) {
                -1 => Err(io::Error::last_os_error()),
                fd => Ok(Self(File::from_raw_fd(fd))),
            }
        }
    }

    fn next(&self) -> io::Result<i32> {
        let mut record = [0; size_of::<libc::signalfd_siginfo>()];
        (&self.0).read_exact(&mut record)?;
        let [a, b, c, d, ..] = record;
        Ok(i32::from_ne_bytes([a, b, c, d]))
    }
}
