//! The driver for an interface that a gateway has made.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::net::{Shutdown, shutdown};
use sidewire_host::Interface;

use super::control::{Control, Message, Status};
use crate::driver::Parts;
use crate::steered::Steered;
use crate::verbs::{Queues, library};
use crate::{
    Checksums, Counters, Device, DeviceError, Flow, FlowId, Frame, Offloads, OpenError,
    PortOverruns, Queue, QueueId, TransmitError,
};

/// A gateway that takes this long to answer is given up.
const TIMEOUT: Duration = Duration::from_secs(10);

/// The connection to the gateway, which the device and the queue share.
struct Session {
    control: Control,
    /// Held from a request until its answer. The gateway serves one request at a time anyway.
    asking: Mutex<()>,
}

impl Session {
    /// A failure ends the session, since a late answer would be taken for the next request's.
    fn request(&self, message: &Message) -> Result<Status, DeviceError> {
        let _asking = self.asking.lock();
        let status = ask(&self.control, message).and_then(|answer| match answer {
            Message::Status(status) => Ok(status),
            _ => Err(failure(Errno::PROTO)),
        });
        status.inspect_err(|_| _ = shutdown(&self.control, Shutdown::Both))
    }
}

struct DatagramDevice {
    gateway: Arc<Session>,
    flows: Steered<Flow>,
    mac: [u8; 6],
    mtu: u32,
}

impl Device for DatagramDevice {
    fn steer(&mut self, flow: &Flow, queue: QueueId) -> Result<FlowId, DeviceError> {
        queue.index(1)?;
        let install = || self.gateway.request(&Message::Steer(*flow)).map(|_| *flow);
        self.flows.add(flow, queue, install)
    }

    fn release(&mut self, flow: FlowId) {
        if let Some(flow) = self.flows.remove(flow) {
            let _ = self.gateway.request(&Message::Release(flow));
        }
    }

    fn anchors(&self) -> Vec<RawFd> {
        vec![self.gateway.control.as_fd().as_raw_fd()]
    }

    fn is_outgrown_by(&self, interface: &Interface) -> bool {
        interface.mtu > self.mtu || interface.mac != self.mac
    }

    /// The interface is the gateway's, which needs the same RDMA device.
    fn kernel_needs_it(&self) -> bool {
        true
    }
}

/// Waits until the kernel has our flows back.
impl Drop for DatagramDevice {
    fn drop(&mut self) {
        let _ = self.gateway.request(&Message::Leave);
    }
}

struct DatagramQueue {
    queues: Queues,
    gateway: Arc<Session>,
    max_frame: usize,
    /// The gateway's latest answer.
    status: Status,
    /// The credit that the gateway knows of.
    granted: u64,
}

pub(crate) fn probe(interface: &Interface) -> Result<(), OpenError> {
    connect(interface)?;
    library::load().map(drop)
}

pub(crate) fn open(interface: &Interface) -> Result<Parts, OpenError> {
    let gateway = connect(interface)?;
    let Message::Place(place) = ask(&gateway, &Message::Hello)? else {
        return Err(failure(Errno::PROTO).into());
    };
    let (mut queues, address) = Queues::open_datagram(&place)?;
    let Message::Joined(peer) = ask(&gateway, &Message::Join(address, interface.mac))? else {
        return Err(failure(Errno::PROTO).into());
    };
    queues.connect(&place, peer)?;
    queues.watch_gateway(gateway.as_fd())?;
    let gateway = Arc::new(Session {
        control: gateway,
        asking: Mutex::new(()),
    });
    let mut queue = DatagramQueue {
        queues,
        gateway: Arc::clone(&gateway),
        max_frame: place.max_frame,
        status: Status::default(),
        granted: 0,
    };
    queue.grant_credit();
    queue.query()?;
    let device = DatagramDevice {
        gateway,
        flows: Steered::new(),
        mac: interface.mac,
        mtu: interface.mtu,
    };
    Ok((Box::new(device), Box::new(queue)))
}

fn connect(interface: &Interface) -> Result<Control, OpenError> {
    Control::connect(interface.index).map_err(|errno| match errno {
        Errno::CONNREFUSED | Errno::ACCESS => OpenError::NoGateway {
            interface: interface.name.clone(),
        },
        _ => failure(errno).into(),
    })
}

impl DatagramQueue {
    fn query(&mut self) -> Result<(), DeviceError> {
        self.status = self
            .queues
            .guarded(|_| self.gateway.request(&Message::Query))?;
        Ok(())
    }

    /// Tells the gateway how many frames it may send. If the socket is full, the next call
    /// tries again.
    fn grant_credit(&mut self) {
        let credit = self.queues.credit();
        if credit != self.granted && self.gateway.control.send(&Message::Credit(credit)).is_ok() {
            self.granted = credit;
        }
    }
}

impl Queue for DatagramQueue {
    fn offloads(&self) -> Offloads {
        Offloads {
            transmit_checksums: false,
            max_frame: self.max_frame,
        }
    }

    fn next_frame(&mut self) -> Result<Option<Frame<'_>>, DeviceError> {
        self.grant_credit();
        // Whatever the device has checked, it was not the frame inside the datagram.
        Ok(self.queues.next_frame()?.map(|frame| Frame {
            checksums_verified: false,
            ..frame
        }))
    }

    fn reserve(&mut self, length: usize) -> Result<&mut [u8], TransmitError> {
        if self.queues.committed() >= self.status.credit {
            self.queues.flush()?;
            self.query()?;
        }
        match self.queues.committed() < self.status.credit {
            true => self.queues.reserve(length),
            false => Err(TransmitError::Full),
        }
    }

    fn commit(&mut self, _: Checksums) {
        self.queues.commit(Checksums::Filled);
    }

    fn flush(&mut self) -> Result<(), DeviceError> {
        self.queues.flush()
    }

    fn arm(&mut self) -> Result<(), DeviceError> {
        self.queues.repost()?;
        self.grant_credit();
        self.queues.arm()
    }

    fn descriptor(&self) -> BorrowedFd<'_> {
        self.queues.descriptor()
    }

    fn counters_at_once(&mut self) -> (Counters, Option<PortOverruns>) {
        self.queues.counters_at_once()
    }

    fn counters(&mut self) -> Counters {
        let _ = self.query();
        let ours = self.queues.counters();
        Counters {
            received: ours.received,
            transmitted: ours.transmitted.saturating_sub(self.status.undeliverable),
            receive_overruns: ours.receive_overruns + self.status.overruns,
            receive_errors: ours.receive_errors + self.status.too_long,
            transmit_errors: ours.transmit_errors + self.status.undeliverable,
        }
    }
}

fn ask(gateway: &Control, message: &Message) -> Result<Message, DeviceError> {
    let deadline = Instant::now() + TIMEOUT;
    while let Err(errno) = gateway.send(message) {
        if errno != Errno::AGAIN {
            return Err(failure(errno));
        }
        wait(gateway, PollFlags::OUT, deadline)?;
    }
    loop {
        match gateway.receive().map_err(failure)? {
            Some(Message::Refused(errno)) => return Err(failure(Errno::from_raw_os_error(errno))),
            Some(answer) => return Ok(answer),
            None => wait(gateway, PollFlags::IN, deadline)?,
        }
    }
}

fn wait(gateway: &Control, events: PollFlags, deadline: Instant) -> Result<(), DeviceError> {
    let left =
        Timespec::try_from(deadline.saturating_duration_since(Instant::now())).unwrap_or_default();
    match poll(&mut [PollFd::new(gateway, events)], Some(&left)) {
        Ok(0) => Err(failure(Errno::TIMEDOUT)),
        Ok(_) | Err(Errno::INTR) => Ok(()),
        Err(errno) => Err(failure(errno)),
    }
}

fn failure(errno: Errno) -> DeviceError {
    DeviceError::of("the gateway")(errno)
}
