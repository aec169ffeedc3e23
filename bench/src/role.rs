//! This executable as one of the programs that are measured.

use std::ffi::{CStr, CString, c_void};
use std::io;
use std::net::IpAddr;
use std::{mem, thread};

use sidewire_lab::echo::{self, Protocol, Waiting};

use crate::{Result, event_loop, floor, hand_over, instructions};

#[derive(clap::Subcommand)]
pub(crate) enum Role {
    Echo {
        protocol: Protocol,
        address: IpAddr,
        #[arg(long)]
        spin: bool,
        /// Answer each line of standard input with what this function of a library returns
        #[arg(long)]
        tell: Option<CString>,
    },
    EventLoop {
        protocol: Protocol,
        address: IpAddr,
    },
    ForeignCalls {
        address: IpAddr,
    },
    InlineCalls {
        address: IpAddr,
    },
    StackEcho {
        connections: u32,
    },
    Floor(floor::Floor),
    Forker(hand_over::Forker),
    ForkingServer {
        connections: usize,
    },
    HandOver(hand_over::Subject),
    Memory(crate::memory::Subject),
    #[command(subcommand)]
    SameHost(crate::same_host::Subject),
    SetUp(crate::set_up::Subject),
    Stream(crate::bad_link::Stream),
    Subscriber(crate::market_data::Subscriber),
    Threads(crate::threads::Subject),
    Trader(crate::orders::Trader),
}

impl Role {
    pub(crate) fn run(self) -> Result<()> {
        match self {
            Self::Echo {
                protocol,
                address,
                spin,
                tell,
            } => {
                if let Some(name) = tell {
                    let count = counter(&name)?;
                    thread::spawn(move || {
                        io::stdin().lines().for_each(|_| println!("{}", count()))
                    });
                }
                let waiting = if spin { Waiting::Spin } else { Waiting::Block };
                Ok(echo::serve(protocol, address, waiting)?)
            }
            Self::EventLoop { protocol, address } => Ok(event_loop::serve(protocol, address)?),
            Self::ForeignCalls { address } => instructions::make_calls(address),
            Self::InlineCalls { address } => crate::inline_calls::make_calls(address),
            Self::StackEcho { connections } => instructions::echo_in_memory(connections),
            Self::Floor(floor) => Ok(floor.serve()?),
            Self::Forker(forker) => forker.run(),
            Self::ForkingServer { connections } => hand_over::serve_by_forking(connections),
            Self::HandOver(subject) => subject.run(),
            Self::Memory(subject) => subject.run(),
            Self::SameHost(subject) => subject.run(),
            Self::SetUp(subject) => subject.run(),
            Self::Stream(stream) => Ok(stream.serve()?),
            Self::Subscriber(subscriber) => subscriber.run(),
            Self::Threads(subject) => subject.run(),
            Self::Trader(trader) => trader.run(),
        }
    }
}

fn counter(name: &CStr) -> Result<extern "C" fn() -> u64> {
    // SAFETY: the name is terminated.
    let symbol = unsafe { libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr()) };
    if symbol.is_null() {
        return Err(format!("no preloaded library has {name:?}").into());
    }
    // SAFETY: the library defines the symbol as a function of this type.
    Ok(unsafe { mem::transmute::<*mut c_void, extern "C" fn() -> u64>(symbol) })
}
