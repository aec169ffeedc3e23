//! A raw-packet queue pair: its states, and the rules for its two work queues.

use std::collections::VecDeque;

use rdma_sys::ibv_qp_state::{IBV_QPS_ERR, IBV_QPS_INIT, IBV_QPS_RESET, IBV_QPS_RTR, IBV_QPS_RTS};
use rdma_sys::ibv_wc_opcode::{IBV_WC_RECV, IBV_WC_SEND};
use rdma_sys::ibv_wc_status::{
    IBV_WC_LOC_LEN_ERR, IBV_WC_LOC_PROT_ERR, IBV_WC_SUCCESS, IBV_WC_WR_FLUSH_ERR,
};
use rdma_sys::{
    ibv_qp_attr_mask as Mask, ibv_qp_cap, ibv_qp_state, ibv_send_flags, ibv_sge, ibv_wc_flags,
    ibv_wc_status,
};
use rustix::io::Errno;
use rustix::time::{ClockId, clock_gettime};
use slab::Slab;

use super::completion::{Completion, CompletionQueue};
use super::regions::Regions;
use super::wire::Wire;

pub(super) const MAX_WORK_REQUESTS: u32 = 1 << 15;
/// An mlx5's send descriptor is whole 64-byte blocks, of which headers take 52 bytes.
const DESCRIPTOR_BLOCK: u32 = 64;
const DESCRIPTOR_HEADERS: u32 = 52;
const LONGEST_DESCRIPTOR: u32 = 1024;
/// The provider copies this much of each frame into the descriptor.
const INLINE_HEADER: u32 = 18;

/// The most payload that one send may have cut into frames.
pub(super) const LONGEST_BURST: u32 = 256 << 10;

/// What a queue pair shares with the rest of the device.
pub(super) struct Shared {
    pub(super) regions: Regions,
    pub(super) queues: Slab<CompletionQueue>,
}

pub(super) struct Send {
    pub(super) id: u64,
    pub(super) flags: ibv_send_flags,
    pub(super) buffer: ibv_sge,
}

impl Send {
    #[inline]
    fn has(&self, flag: ibv_send_flags) -> bool {
        self.flags & flag == flag
    }
}

/// A send whose buffer an mlx5 might not have read yet.
struct InFlight {
    sequence: u64,
    buffer: ibv_sge,
    fingerprint: u64,
}

/// The objects that a queue pair was made from, by handle.
#[derive(Clone, Copy)]
pub(super) struct Parents {
    pub(super) domain: u32,
    pub(super) send_queue: usize,
    pub(super) receive_queue: usize,
}

/// What a queue pair was made for.
#[derive(Clone, Copy)]
pub(super) struct Options {
    pub(super) limits: ibv_qp_cap,
    pub(super) signal_all: bool,
    pub(super) longest_burst_headers: u16,
}

#[repr(align(128))]
pub(super) struct QueuePair {
    handle: usize,
    parents: Parents,
    options: Options,
    state: ibv_qp_state::Type,
    wire: Wire,
    receives: VecDeque<(u64, ibv_sge)>,
    /// Slots are free again only once a completion has been polled.
    receive_slots_used: u32,
    sends_posted: u64,
    sends_polled: u64,
    in_flight: VecDeque<InFlight>,
}

/// The `qp_num` of a handle. Lower numbers are those of the management queue pairs.
pub(super) fn number_of(handle: usize) -> u32 {
    0x100 + handle as u32
}

/// Rounds what was asked for up to what an mlx5 grants.
pub(super) fn grant(asked: &ibv_qp_cap) -> Result<ibv_qp_cap, Errno> {
    let fits = asked.max_send_wr.max(asked.max_recv_wr) <= MAX_WORK_REQUESTS
        && asked.max_send_sge.max(asked.max_recv_sge) <= 1
        && asked.max_inline_data <= LONGEST_DESCRIPTOR - DESCRIPTOR_HEADERS;
    fits.then(|| ibv_qp_cap {
        max_send_wr: asked.max_send_wr.next_power_of_two(),
        max_recv_wr: asked.max_recv_wr.next_power_of_two(),
        max_send_sge: 1,
        max_recv_sge: 1,
        max_inline_data: (asked.max_inline_data + DESCRIPTOR_HEADERS)
            .next_multiple_of(DESCRIPTOR_BLOCK)
            - DESCRIPTOR_HEADERS,
    })
    .ok_or(Errno::INVAL)
}

impl QueuePair {
    pub(super) fn new(handle: usize, parents: Parents, options: Options, wire: Wire) -> Self {
        Self {
            handle,
            parents,
            options,
            state: IBV_QPS_RESET,
            wire,
            receives: VecDeque::with_capacity(options.limits.max_recv_wr as usize),
            receive_slots_used: 0,
            sends_posted: 0,
            sends_polled: 0,
            in_flight: VecDeque::with_capacity(options.limits.max_send_wr as usize),
        }
    }

    #[inline]
    pub(super) fn parents(&self) -> Parents {
        self.parents
    }

    #[inline]
    pub(super) fn wire(&self) -> &Wire {
        &self.wire
    }

    pub(super) fn state(&self) -> ibv_qp_state::Type {
        self.state
    }

    pub(super) fn modify(
        &mut self,
        shared: &mut Shared,
        state: ibv_qp_state::Type,
        mask: Mask,
        port: u8,
    ) -> Result<(), Errno> {
        let required = match (self.state, state) {
            (IBV_QPS_RESET, IBV_QPS_INIT) if port == super::PORT => {
                Mask::IBV_QP_STATE | Mask::IBV_QP_PORT
            }
            (IBV_QPS_INIT, IBV_QPS_INIT | IBV_QPS_RTR)
            | (IBV_QPS_RTR | IBV_QPS_RTS, IBV_QPS_RTS)
            | (IBV_QPS_INIT.., IBV_QPS_ERR)
            | (_, IBV_QPS_RESET) => Mask::IBV_QP_STATE,
            _ => return Err(Errno::INVAL),
        };
        if mask != required {
            return Err(Errno::INVAL);
        }
        match state {
            IBV_QPS_RESET => self.reset(shared),
            IBV_QPS_RTR => self.wire.drop_waiting(),
            IBV_QPS_ERR => self.fail(shared),
            _ => {}
        }
        self.state = state;
        Ok(())
    }

    pub(super) fn reset(&mut self, shared: &mut Shared) {
        self.receives.clear();
        self.in_flight.clear();
        (self.receive_slots_used, self.sends_polled) = (0, self.sends_posted);
        shared
            .queues
            .iter_mut()
            .for_each(|(_, queue)| queue.forget(self.handle));
    }

    #[inline]
    pub(super) fn post_receive(
        &mut self,
        shared: &mut Shared,
        id: u64,
        buffer: ibv_sge,
    ) -> Result<(), Errno> {
        if self.receive_slots_used == self.options.limits.max_recv_wr {
            return Err(Errno::NOMEM);
        }
        if self.receives.is_empty() {
            self.wire.drop_waiting();
        }
        self.receive_slots_used += 1;
        self.receives.push_back((id, buffer));
        if self.state == IBV_QPS_ERR {
            self.fail(shared);
        }
        Ok(())
    }

    /// # Safety
    /// An inline send's buffer is readable.
    #[inline]
    pub(super) unsafe fn post_send(
        &mut self,
        shared: &mut Shared,
        send: &Send,
    ) -> Result<(), Errno> {
        let inline = send.has(ibv_send_flags::IBV_SEND_INLINE);
        self.admit(send.buffer.length, inline)?;
        let frame = match inline {
            // SAFETY: the caller keeps an inline buffer readable, and it needs no registration.
            true => Some(unsafe {
                let start = std::ptr::with_exposed_provenance(send.buffer.addr as usize);
                std::slice::from_raw_parts(start, send.buffer.length as usize)
            }),
            false => shared.regions.readable(self.parents.domain, &send.buffer),
        };
        let status = self.carry_out(send, frame, |wire, frame| {
            wire.transmit(frame, send.has(ibv_send_flags::IBV_SEND_IP_CSUM));
        });
        self.finish_send(shared, send, status);
        Ok(())
    }

    /// A send whose buffer is the payload of many frames, each of which starts with `headers`.
    pub(super) fn post_burst(
        &mut self,
        shared: &mut Shared,
        send: &Send,
        headers: &[u8],
        segment: u16,
    ) -> Result<(), Errno> {
        let flags = ibv_send_flags::IBV_SEND_INLINE | ibv_send_flags::IBV_SEND_IP_CSUM;
        if headers.len() > self.options.longest_burst_headers.into()
            || send.buffer.length > LONGEST_BURST
            || send.flags & flags != ibv_send_flags::IBV_SEND_IP_CSUM
        {
            return Err(Errno::INVAL);
        }
        self.admit(headers.len() as u32, false)?;
        let payload = shared.regions.readable(self.parents.domain, &send.buffer);
        let status = self.carry_out(send, payload, |wire, payload| {
            wire.transmit_burst(headers, payload, segment);
        });
        self.finish_send(shared, send, status);
        Ok(())
    }

    /// `bytes` is the send's buffer, unless the device may not read that.
    #[inline]
    fn carry_out(
        &mut self,
        send: &Send,
        bytes: Option<&[u8]>,
        transmit: impl FnOnce(&mut Wire, &[u8]),
    ) -> ibv_wc_status::Type {
        match bytes {
            _ if self.state == IBV_QPS_ERR => IBV_WC_WR_FLUSH_ERR,
            None => IBV_WC_LOC_PROT_ERR,
            Some(bytes) => {
                transmit(&mut self.wire, bytes);
                if !send.has(ibv_send_flags::IBV_SEND_INLINE) {
                    self.note_in_flight(send.buffer, bytes);
                }
                IBV_WC_SUCCESS
            }
        }
    }

    #[inline]
    fn finish_send(&mut self, shared: &mut Shared, send: &Send, status: ibv_wc_status::Type) {
        let is_signalled = self.options.signal_all || send.has(ibv_send_flags::IBV_SEND_SIGNALED);
        if status != IBV_WC_SUCCESS || is_signalled {
            self.complete_send(shared, send.id, status);
        }
    }

    #[inline]
    fn admit(&mut self, length: u32, inline: bool) -> Result<(), Errno> {
        if !matches!(self.state, IBV_QPS_RTS | IBV_QPS_ERR) || length < INLINE_HEADER {
            return Err(Errno::INVAL);
        }
        let full =
            self.sends_posted - self.sends_polled == u64::from(self.options.limits.max_send_wr);
        if full || (inline && length > self.options.limits.max_inline_data) {
            return Err(Errno::NOMEM);
        }
        self.sends_posted += 1;
        Ok(())
    }

    fn note_in_flight(&mut self, buffer: ibv_sge, frame: &[u8]) {
        self.in_flight.push_back(InFlight {
            sequence: self.sends_posted,
            buffer,
            fingerprint: fingerprint(frame),
        });
    }

    fn complete_send(&mut self, shared: &mut Shared, id: u64, status: ibv_wc_status::Type) {
        let now = clock_gettime(ClockId::Realtime);
        shared.queues[self.parents.send_queue].push(Completion {
            id,
            status,
            opcode: IBV_WC_SEND,
            pair: self.handle,
            sequence: self.sends_posted,
            time: [now.tv_sec as u32, now.tv_nsec as u32],
            ..Completion::default()
        });
        if status != IBV_WC_SUCCESS {
            self.fail(shared);
        }
    }

    /// Completes one receive, if a frame is waiting. Where the completion queue
    /// could overrun, it completes all that hardware would have by now.
    #[inline]
    pub(super) fn receive(&mut self, shared: &mut Shared) {
        if !self.wire.has_waiting() {
            return;
        }
        if !matches!(self.state, IBV_QPS_RTR | IBV_QPS_RTS) || self.receives.is_empty() {
            return self.wire.drop_waiting();
        }
        let could_overrun = self.receives.len() > shared.queues[self.parents.receive_queue].room();
        while self.receive_one(shared) && could_overrun {}
    }

    #[inline]
    fn receive_one(&mut self, shared: &mut Shared) -> bool {
        let Some(&(id, buffer)) = self.receives.front() else {
            return false;
        };
        // SAFETY: the receive is posted.
        let room = unsafe { shared.regions.writable(self.parents.domain, &buffer) };
        let protected = room.is_none();
        let Some((arrival, time)) = self.wire.receive(room.unwrap_or_default()) else {
            return false;
        };
        self.receives.pop_front();
        let status = match () {
            () if protected => IBV_WC_LOC_PROT_ERR,
            () if arrival.length > buffer.length as usize => IBV_WC_LOC_LEN_ERR,
            () => IBV_WC_SUCCESS,
        };
        shared.queues[self.parents.receive_queue].push(Completion {
            length: arrival.length as u32,
            flags: u32::from(arrival.good_ipv4) * ibv_wc_flags::IBV_WC_IP_CSUM_OK.0,
            time,
            ..self.receive_completion(id, status)
        });
        if status != IBV_WC_SUCCESS {
            self.fail(shared);
        }
        true
    }

    fn receive_completion(&self, id: u64, status: ibv_wc_status::Type) -> Completion {
        Completion {
            id,
            status,
            opcode: IBV_WC_RECV,
            pair: self.handle,
            ..Completion::default()
        }
    }

    /// Enters the error state, in which every work request is flushed.
    #[cold]
    fn fail(&mut self, shared: &mut Shared) {
        self.state = IBV_QPS_ERR;
        while let Some((id, _)) = self.receives.pop_front() {
            shared.queues[self.parents.receive_queue]
                .push(self.receive_completion(id, IBV_WC_WR_FLUSH_ERR));
        }
    }

    /// Frees the slots that a polled completion stands for.
    #[inline]
    pub(super) fn retire(&mut self, regions: &Regions, completion: &Completion) {
        if completion.opcode == IBV_WC_RECV {
            self.receive_slots_used -= 1;
            return;
        }
        self.sends_polled = completion.sequence;
        while let Some(send) = self
            .in_flight
            .pop_front_if(|send| send.sequence <= completion.sequence)
        {
            // Hardware would have sent whatever the buffer held when it got to it.
            if regions
                .readable(self.parents.domain, &send.buffer)
                .map(fingerprint)
                != Some(send.fingerprint)
            {
                self.wire.count_overwritten();
            }
        }
    }
}

/// Enough of a frame to tell it from the next: lengths, ports and sequence numbers.
fn fingerprint(frame: &[u8]) -> u64 {
    let (words, _) = frame.as_chunks::<8>();
    words.iter().take(8).fold(0, |print, word| {
        print.rotate_left(7) ^ u64::from_ne_bytes(*word)
    })
}
