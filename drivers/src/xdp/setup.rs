//! Carrying out a plan: a socket on every queue, then the program.

use std::os::fd::{AsFd, AsRawFd};
use std::time::Duration;

use rustix::io::Errno;
use rustix::net::xdp::SocketAddrXdpFlags;
use sidewire_host::InterfaceKind;
use sidewire_sys::PrivateFd;

use super::flows::Flows;
use super::plan::{Modes, Plan, hook_taken, refused};
use super::program;
use super::retry::retry;
use super::socket::Socket;
use super::transmit::Transmitter;
use crate::bpf::{Hook, Kind, Map, Program};
use crate::{DeviceError, DriverKind, OpenError};

/// Linux frees a closed socket's queue and its locked memory in the background,
/// so a restarted process finds both still taken.
const RELEASE_TIMEOUT: Duration = Duration::from_secs(3);

/// A bound socket for each queue, in order. The first one also transmits.
pub(super) struct Sockets {
    pub(super) queues: Vec<Socket>,
    pub(super) transmitter: Transmitter,
    pub(super) zero_copy: bool,
}

/// The sockets, and the link that steers `flows` to them for as long as it is open.
pub(super) fn start(plan: &Plan, flows: &Flows) -> Result<(Sockets, PrivateFd), OpenError> {
    let start = |zero_copy| {
        let sockets = bind_all(plan, zero_copy)?;
        attach(plan, flows, &sockets).map(|link| (sockets, link))
    };
    match start(plan.try_zero_copy) {
        // A NIC that offers zero-copy may still refuse it, at this MTU for example.
        Err(OpenError::Device(error)) if plan.try_zero_copy => match plan.modes {
            Modes::Any => start(false),
            Modes::ZeroCopyOnly => Err(OpenError::ZeroCopyRefused {
                interface: plan.interface.name.clone(),
                error,
            }),
        },
        result => result,
    }
}

fn bind_all(plan: &Plan, zero_copy: bool) -> Result<Sockets, OpenError> {
    let mut first = new_queue(plan, plan.layout.transmit_chunks)?;
    let transmitter = Transmitter::new(&mut first, &plan.layout, zero_copy)
        .map_err(DeviceError::of("making the transmit rings"))?;
    bind(plan, &first, 0, zero_copy)?;
    let mut queues = vec![first];
    for number in 1..plan.layout.queues {
        let queue = new_queue(plan, 0)?;
        bind(plan, &queue, number, zero_copy)?;
        queues.push(queue);
    }
    Ok(Sockets {
        queues,
        transmitter,
        zero_copy,
    })
}

fn new_queue(plan: &Plan, transmit_chunks: u32) -> Result<Socket, OpenError> {
    let make = || Socket::new(&plan.layout, transmit_chunks);
    until_released(Errno::NOBUFS, make).map_err(|errno| match errno {
        Errno::NOBUFS => OpenError::LockedMemory {
            bytes: plan.layout.locked_bytes(),
        },
        errno => refused("making an AF_XDP socket")(errno),
    })
}

fn bind(plan: &Plan, queue: &Socket, number: u32, zero_copy: bool) -> Result<(), OpenError> {
    let mut flags = match zero_copy {
        true => SocketAddrXdpFlags::XDP_ZEROCOPY | SocketAddrXdpFlags::XDP_USE_NEED_WAKEUP,
        false => SocketAddrXdpFlags::XDP_COPY,
    };
    flags.set(SocketAddrXdpFlags::XDP_USE_SG, plan.layout.multi_buffer);
    let bind = || queue.bind(plan.interface.index, number, flags);
    until_released(Errno::BUSY, bind).map_err(|errno| match errno {
        Errno::BUSY => OpenError::XdpQueueTaken {
            interface: plan.interface.name.clone(),
            queue: number,
        },
        Errno::INVAL if plan.layout.multi_buffer && !zero_copy => mtu_too_large(plan),
        errno => DeviceError::of("binding an AF_XDP socket")(errno).into(),
    })
}

fn until_released<T>(taken: Errno, attempt: impl FnMut() -> Result<T, Errno>) -> Result<T, Errno> {
    retry(RELEASE_TIMEOUT, attempt, |result| {
        result.as_ref().err() == Some(&taken)
    })
}

/// The link keeps the program alive, and the program its maps.
fn attach(plan: &Plan, flows: &Flows, sockets: &Sockets) -> Result<PrivateFd, OpenError> {
    let program = load(plan, flows, &sockets.queues)?;
    let attach = |hook| program.attach(plan.interface.index, hook);
    // Only a veth's native hook makes its peer cut 64 KiB segments to the MTU.
    let may_be_generic = !sockets.zero_copy && plan.interface.kind != InterfaceKind::Veth;
    let link = match attach(Hook::Native) {
        Err(errno) if may_be_generic && !is_taken(errno) => attach(Hook::Generic),
        result => result,
    };
    link.map_err(|errno| match errno {
        errno if is_taken(errno) => hook_taken(&plan.interface),
        Errno::RANGE => mtu_too_large(plan),
        errno => refused("attaching the XDP program")(errno),
    })
}

/// A program that is loaded but not attached does nothing.
pub(super) fn load(plan: &Plan, flows: &Flows, queues: &[Socket]) -> Result<Program, OpenError> {
    let map = map_sockets(plan, queues).map_err(refused("making a BPF map"))?;
    let load = |multi_buffer| {
        let max_frame = plan.layout.max_frame;
        let instructions = program::assemble(flows.map(), &map, max_frame, multi_buffer);
        Program::load(&instructions, Kind::Xdp { multi_buffer })
    };
    // Under a program that takes only whole frames, nobody can raise the MTU
    // beyond a page. Before Linux 5.18 there is no other kind.
    match load(true) {
        Err(Errno::INVAL) if !plan.layout.multi_buffer => load(false),
        result => result,
    }
    .map_err(not_loaded)
}

fn map_sockets(plan: &Plan, queues: &[Socket]) -> Result<Map<4>, Errno> {
    let map = Map::sockets(plan.layout.queues)?;
    for (number, queue) in (0u32..).zip(queues) {
        map.insert(&number.to_ne_bytes(), queue.as_fd().as_raw_fd() as u32)?;
    }
    Ok(map)
}

/// Older verifiers let only the privileged compare two pointers into a frame.
fn not_loaded(errno: Errno) -> OpenError {
    match errno {
        Errno::ACCESS => OpenError::MissingCapability {
            driver: DriverKind::Xdp,
            capabilities: "CAP_PERFMON as well on this kernel",
        },
        errno => refused("loading the XDP program")(errno),
    }
}

fn is_taken(errno: Errno) -> bool {
    matches!(errno, Errno::BUSY | Errno::EXIST)
}

fn mtu_too_large(plan: &Plan) -> OpenError {
    OpenError::XdpMtu {
        interface: plan.interface.name.clone(),
    }
}
