//! The gateway's end of one driver's link.

use std::os::fd::{AsFd, BorrowedFd};

use rustc_hash::FxHashSet;
use rustix::io::Errno;

use super::GatewayCounters;
use super::tap::Tap;
use crate::headers::group_mac;
use crate::ud::control::{Control, Message, Status};
use crate::verbs::Queues;
use crate::verbs::datagram::{Address, Place};
use crate::{Checksums, DeviceError, Flow, TransmitError};

/// All that can be waiting, and a bound however fast more arrive.
const BURST: usize = 1024;

pub(super) struct Link {
    control: Control,
    /// Once the driver has joined.
    queues: Option<Queues>,
    mac: [u8; 6],
    flows: FxHashSet<Flow>,
    /// How many frames we may send in all.
    credit: u64,
    status: Status,
}

impl Link {
    pub(super) fn new(control: Control) -> Self {
        Self {
            control,
            queues: None,
            mac: [0; 6],
            flows: FxHashSet::default(),
            credit: 0,
            status: Status::default(),
        }
    }

    pub(super) fn descriptors(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        [self.control.as_fd()]
            .into_iter()
            .chain(self.queues.as_ref().map(Queues::descriptor))
    }

    /// Arms the link, then does all that the driver has asked. An error ends the link.
    pub(super) fn serve(
        &mut self,
        place: &Place,
        wire: &Tap,
        counters: &mut GatewayCounters,
    ) -> Result<(), Errno> {
        self.queues
            .as_mut()
            .map_or(Ok(()), Queues::arm)
            .map_err(errno)?;
        loop {
            // Frames first, since they were sent before the message, or before the driver died.
            let message = self.control.receive();
            self.forward(wire, counters).map_err(errno)?;
            let Some(message) = message? else {
                return Ok(());
            };
            if let Some(answer) = self.handle(message, place)? {
                self.control.send(&answer)?;
            }
        }
    }

    fn forward(&mut self, wire: &Tap, counters: &mut GatewayCounters) -> Result<(), DeviceError> {
        let Some(queues) = &mut self.queues else {
            return Ok(());
        };
        for _ in 0..BURST {
            let Some(frame) = queues.next_frame()? else {
                break;
            };
            counters.from_links += 1;
            let refused = u64::from(!wire.write(frame.bytes));
            counters.undeliverable += refused;
            self.status.undeliverable += refused;
        }
        queues.repost()
    }

    fn handle(&mut self, message: Message, place: &Place) -> Result<Option<Message>, Errno> {
        match (message, &self.queues) {
            (Message::Hello, _) => return Ok(Some(Message::Place(place.clone()))),
            (Message::Join(driver, mac), None) => return Ok(Some(self.join(place, driver, mac))),
            (Message::Credit(credit), Some(_)) => {
                self.credit = credit;
                return Ok(None);
            }
            (Message::Steer(flow), Some(_)) => _ = self.flows.insert(flow),
            (Message::Release(flow), Some(_)) => _ = self.flows.remove(&flow),
            (Message::Leave, Some(_)) => self.flows.clear(),
            (Message::Query, Some(_)) => {}
            _ => return Err(Errno::PROTO),
        }
        let credit = self.queues.as_ref().map_or(0, Queues::credit);
        Ok(Some(Message::Status(Status {
            credit,
            ..self.status
        })))
    }

    fn join(&mut self, place: &Place, driver: Address, mac: [u8; 6]) -> Message {
        let joined = Queues::open_datagram(place).and_then(|(mut queues, address)| {
            queues.connect(place, driver)?;
            queues.arm()?;
            (self.queues, self.mac) = (Some(queues), mac);
            Ok(address)
        });
        match joined {
            Ok(address) => Message::Joined(address),
            Err(error) => Message::Refused(error.into_device_error().errno.raw_os_error()),
        }
    }

    pub(super) fn steers(&self, flow: &Flow, frame: &[u8]) -> bool {
        self.flows.contains(flow)
            && frame.starts_with(&group_mac(flow.local_address).unwrap_or(self.mac))
    }

    /// Queues a frame for the driver, or counts why not.
    pub(super) fn deliver(&mut self, frame: &[u8], counters: &mut GatewayCounters) {
        let queues = self
            .queues
            .as_mut()
            .filter(|queues| queues.committed() < self.credit);
        let queued = queues.ok_or(TransmitError::Full).and_then(|queues| {
            queues.reserve(frame.len())?.copy_from_slice(frame);
            queues.commit(Checksums::Filled);
            Ok(())
        });
        match queued {
            Ok(()) => counters.to_links += 1,
            Err(TransmitError::TooLong) => {
                counters.too_long += 1;
                self.status.too_long += 1;
            }
            Err(TransmitError::Full | TransmitError::Device(_)) => {
                counters.overruns += 1;
                self.status.overruns += 1;
            }
        }
    }

    /// A failure shows at the next `serve`.
    pub(super) fn flush(&mut self) {
        let _ = self.queues.as_mut().map(Queues::flush);
    }
}

fn errno(error: DeviceError) -> Errno {
    error.errno
}
