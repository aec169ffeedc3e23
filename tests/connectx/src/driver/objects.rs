//! The commands that make and destroy a context's objects, with the kernel's checks.

use std::collections::HashMap;
use std::sync::Arc;

use rustix::io::Errno;
use rustix::thread::CapabilitySet;

use super::answers::RAW_PACKET;
use super::caller::Caller;
use super::command::{Command, Verb};
use crate::bytes::Fields;
use crate::model::{Clocks, Model};
use crate::nic::Context;
use crate::nic::clock::Format;
use crate::nic::completions::{self, CompletionQueue, ENTRY};
use crate::nic::descriptor::BLOCK;
use crate::nic::events::Events;
use crate::nic::pages::Pages;
use crate::nic::queue_pair::{self, QueuePair, Ring, State};
use crate::nic::steering::{Rule, Steering};
use crate::protocol::Call;

const LOCAL_WRITE: u32 = 1;
const WITH_REAL_TIME: u16 = 1 << 2;
const STATE: u32 = 1;
const PORT: u32 = 1 << 5;

/// What the kernel keeps for a context, beside what the adapter has.
#[derive(Default)]
pub(super) struct Accounts {
    /// Its files of events, which stay open when the device is removed.
    channels: Vec<Arc<Events>>,
    /// By the handle of each object that holds memory.
    pinned: HashMap<u32, u64>,
}

impl Accounts {
    pub(super) fn keep(&mut self, events: Arc<Events>) {
        self.channels.push(events);
    }

    pub(super) fn pinned(&self) -> u64 {
        self.pinned.values().sum()
    }
}

/// One command on its way.
pub(super) struct Request<'a> {
    pub(super) call: Call,
    pub(super) caller: &'a Caller,
    pub(super) command: &'a mut Command,
    pub(super) context: &'a mut Context,
    pub(super) accounts: &'a mut Accounts,
    pub(super) steering: &'a mut Steering,
    pub(super) model: Model,
    /// For the object that it may make. No other object of the device has had it.
    pub(super) handle: u32,
    /// How many more bytes the process may pin.
    pub(super) room: u64,
}

fn require(holds: bool, otherwise: Errno) -> Result<(), Errno> {
    holds.then_some(()).ok_or(otherwise)
}

impl Request<'_> {
    pub(super) fn execute(mut self) -> Result<(), Errno> {
        // Every answer that names a new object starts with its handle, except a flow's.
        let named = self.command.core.u32(0);
        self.command.core_answer.put32(0, self.handle);
        match self.command.verb {
            Verb::AllocPd | Verb::DeallocPd => Ok(()),
            Verb::RegMr => self.register(),
            Verb::DeregMr => {
                self.accounts.pinned.remove(&named);
                require(self.context.memory.deregister(named << 8), Errno::INVAL)
            }
            Verb::CreateCompChannel => self.create_channel(),
            Verb::CreateCq => self.create_completion_queue(),
            Verb::DestroyCq => self.destroy_completion_queue(named),
            Verb::CreateQp => self.create_queue_pair(),
            Verb::QueryQp => self.query_queue_pair(named),
            Verb::ModifyQp => self.modify_queue_pair(),
            Verb::DestroyQp => self.destroy_queue_pair(named),
            Verb::CreateFlow => self.create_flow(),
            Verb::DestroyFlow => {
                self.steering.remove(self.command.core.u32(4));
                Ok(())
            }
            Verb::GetContext | Verb::QueryDevice | Verb::QueryPort => Err(Errno::INVAL),
        }
    }

    fn pin(&mut self, bytes: u64) -> Result<(), Errno> {
        require(bytes <= self.room, Errno::NOMEM)?;
        self.accounts.pinned.insert(self.handle, bytes);
        Ok(())
    }

    fn register(&mut self) -> Result<(), Errno> {
        let core = &self.command.core;
        let (start, length, access) = (core.u64(0), core.u64(8), core.u32(28));
        require(length > 0 && core.u64(16) == start, Errno::INVAL)?;
        self.pin(length)?;
        let key = self.handle << 8;
        (self.context.memory).register(key, start..start + length, access & LOCAL_WRITE != 0);
        self.command.core_answer.put32(4, key);
        self.command.core_answer.put32(8, key);
        Ok(())
    }

    fn create_channel(&mut self) -> Result<(), Errno> {
        let channel = Events::open(self.call.thread, self.call.pipe).or(Err(Errno::BADF))?;
        self.accounts.keep(Arc::new(channel));
        self.command.core_answer.put32(0, self.call.pipe as u32);
        Ok(())
    }

    fn create_completion_queue(&mut self) -> Result<(), Errno> {
        let Command { core, driver, .. } = &*self.command;
        let (entries, fd) = (core.u32(8) + 1, core.u32(16) as i32);
        let is_plain = driver.u32(16) == ENTRY as u32 && driver.u8(20) == 0;
        require(entries.is_power_of_two() && is_plain, Errno::INVAL)?;
        let mut channels = self.accounts.channels.iter();
        let channel = channels.find(|it| it.is(self.call.thread, fd)).cloned();
        require(fd < 0 || channel.is_some(), Errno::BADF)?;
        let description = completions::Description {
            handle: core.u64(0),
            ring: driver.u64(0),
            entries,
            record: driver.u64(8),
            channel,
            failures: Arc::clone(&self.context.failures),
            wants_cycles: self.wants_cycles(),
            wants_real_time: driver.u16(22) & WITH_REAL_TIME != 0,
        };
        let queue = CompletionQueue::new(description, &self.context.memory);
        self.pin(u64::from(entries) * ENTRY as u64)?;
        self.context.completion_queues.insert(self.handle, queue);
        self.command.core_answer.put32(4, entries - 1);
        self.command.core_answer.put32(12, 16);
        self.command.driver_answer.put32(0, self.handle);
        Ok(())
    }

    /// Only the `ioctl` form of the command says so. The handle is the provider's queue, which does too.
    fn wants_cycles(&self) -> bool {
        let slot = std::mem::offset_of!(rdma_sys::ibv_cq_ex, read_completion_ts) as u64;
        let reader = self.context.memory.read(self.command.core.u64(0) + slot, 8);
        reader.is_some_and(|it| it.u64(0) != 0)
    }

    fn destroy_completion_queue(&mut self, handle: u32) -> Result<(), Errno> {
        let mut pairs = self
            .context
            .queue_pairs
            .values()
            .map(QueuePair::description);
        let is_used =
            pairs.any(|it| [it.sends.completions, it.receives.completions].contains(&handle));
        require(!is_used, Errno::BUSY)?;
        let queue = self.context.completion_queues.remove(&handle);
        let [completions, failures] = queue.ok_or(Errno::INVAL)?.destroy();
        self.accounts.pinned.remove(&handle);
        self.command.core_answer.put32(0, completions);
        self.command.core_answer.put32(4, failures);
        Ok(())
    }

    /// As `get_ts_format` in Linux's `drivers/infiniband/hw/mlx5/qp.c` chooses it.
    fn timestamps(&self, completions: u32) -> Result<Format, Errno> {
        let queue = self.context.completion_queues.get(&completions);
        let queue = queue.ok_or(Errno::INVAL)?.description();
        match (self.model.clocks, queue.wants_real_time) {
            (Clocks::Cycles, true) => Err(Errno::OPNOTSUPP),
            (Clocks::RealTime, false) if queue.wants_cycles => Err(Errno::OPNOTSUPP),
            (Clocks::Cycles | Clocks::Both, false) => Ok(Format::Cycles),
            (Clocks::RealTime | Clocks::Both, _) => Ok(Format::RealTime),
        }
    }

    fn create_queue_pair(&mut self) -> Result<(), Errno> {
        let Command { core, driver, .. } = &*self.command;
        require(core.u8(45) == RAW_PACKET, Errno::OPNOTSUPP)?;
        require(self.caller.has(CapabilitySet::NET_RAW), Errno::PERM)?;
        let ring = |start, entries: u32, stride, completions| {
            require(entries.is_power_of_two(), Errno::INVAL)?;
            Ok::<_, Errno>(Ring {
                start,
                entries,
                stride,
                completions,
                timestamps: self.timestamps(completions)?,
            })
        };
        let stride = 1 << driver.u32(24).min(9);
        let pair = queue_pair::Description {
            number: self.handle,
            user_index: driver.u32(32),
            sends: ring(driver.u64(40), driver.u32(16), BLOCK, core.u32(12))?,
            receives: ring(driver.u64(0), driver.u32(20), stride, core.u32(16))?,
            record: driver.u64(8),
            register: Pages::register_for(self.context.queue_pairs.len() as u32),
        };
        let (limits, size) = (core.array::<20>(24), |it: Ring| {
            it.entries as usize * it.stride
        });
        self.pin((size(pair.sends) + size(pair.receives)) as u64)?;
        let pairs = &mut self.context.queue_pairs;
        pairs.insert(self.handle, QueuePair::new(pair));
        self.command.core_answer.put32(4, self.handle);
        self.command.core_answer.put(8, limits);
        self.command.core_answer.put32(36, 40);
        self.command.driver_answer.put32(0, pair.register);
        Ok(())
    }

    fn query_queue_pair(&mut self, handle: u32) -> Result<(), Errno> {
        let pair = self.context.queue_pairs.get_mut(&handle);
        let pair = pair.ok_or(Errno::INVAL)?;
        // The provider fills in the limits for sending.
        let receives = pair.description().receives;
        self.command.core_answer.put32(68, receives.entries);
        self.command
            .core_answer
            .put32(76, receives.stride as u32 / 16);
        self.command
            .core_answer
            .put(108, [pair.query_state() as u8; 2]);
        Ok(())
    }

    fn modify_queue_pair(&mut self) -> Result<(), Errno> {
        let core = &self.command.core;
        let pair = self.context.queue_pairs.get_mut(&core.u32(64));
        let pair = pair.ok_or(Errno::INVAL)?;
        // The command to the firmware names the state that is left.
        require(pair.is_state_known(), Errno::INVAL)?;
        let (state, attributes) = match (pair.state(), core.u8(96)) {
            (_, 0) => (State::Reset, STATE),
            (State::Reset, 1) if core.u8(104) == 1 => (State::Init, STATE | PORT),
            (State::Init, 2) => (State::ReadyToReceive, STATE),
            (State::ReadyToReceive, 3) => (State::ReadyToSend, STATE),
            (_, 6) => (State::Error, STATE),
            _ => return Err(Errno::INVAL),
        };
        require(core.u32(68) == attributes, Errno::INVAL)?;
        pair.enter(state);
        Ok(())
    }

    fn destroy_queue_pair(&mut self, handle: u32) -> Result<(), Errno> {
        require(
            self.steering.leading_to(handle).next().is_none(),
            Errno::BUSY,
        )?;
        self.accounts.pinned.remove(&handle);
        self.command.core_answer.put32(0, 0);
        let pair = self.context.queue_pairs.remove(&handle);
        pair.map(drop).ok_or(Errno::INVAL)
    }

    fn create_flow(&mut self) -> Result<(), Errno> {
        let (core, pair) = (&self.command.core, self.command.core.u32(4));
        require(self.caller.has(CapabilitySet::NET_RAW), Errno::PERM)?;
        require(self.context.queue_pairs.contains_key(&pair), Errno::INVAL)?;
        let rule = Rule::parse(core.get(8..).unwrap_or_default(), pair)?;
        self.steering.insert(self.handle, rule);
        self.command.core_answer.put32(0, 0);
        self.command.core_answer.put32(4, self.handle);
        Ok(())
    }
}
