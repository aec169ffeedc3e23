//! softnic through bare verbs calls, so that a test can break any rule.
//! Objects are left for the end of the process unless a test destroys them.

// Every call here is on objects that the bench made and still holds.
#![allow(clippy::undocumented_unsafe_blocks)]

use std::ffi::CStr;
use std::mem::{offset_of, zeroed};
use std::net::UdpSocket;
use std::ptr::null_mut;
use std::time::{Duration, Instant};

use etherparse::PacketBuilder;
use rdma_sys::ibv_qp_state::{IBV_QPS_INIT, IBV_QPS_RTR, IBV_QPS_RTS};
use rdma_sys::*;
use rustix::io::Errno;
use rustix::thread::{self, CapabilitySet};
use sidewire_drivers::softnic::{ENTRY_POINTS as VERBS, device_name};
use sidewire_drivers::{AsyncEvent, PortDrops};
use sidewire_lab::Lab;

pub(crate) const TIMEOUT: Duration = Duration::from_secs(30);
pub(crate) const PORT: u16 = 7000;
pub(crate) const DEPTH: u32 = 8;
pub(crate) const SLOT: usize = 2048;

pub(crate) const PLAIN: ibv_send_flags = ibv_send_flags(0);
pub(crate) const SIGNALLED: ibv_send_flags = ibv_send_flags::IBV_SEND_SIGNALED;
pub(crate) const INLINE: ibv_send_flags = ibv_send_flags::IBV_SEND_INLINE;

pub(crate) struct Bench {
    pub(crate) lab: Lab,
    pub(crate) context: *mut ibv_context,
    pub(crate) domain: *mut ibv_pd,
    pub(crate) region: *mut ibv_mr,
    pub(crate) channel: *mut ibv_comp_channel,
    pub(crate) sends: *mut ibv_cq,
    pub(crate) receives: *mut ibv_cq,
    pub(crate) pair: *mut ibv_qp,
    pub(crate) granted: ibv_qp_cap,
    /// On the far host, and connected to `PORT`.
    pub(crate) peer: UdpSocket,
}

/// A rule for one UDP port.
#[repr(C)]
pub(crate) struct Rule {
    pub(crate) attribute: ibv_flow_attr,
    pub(crate) ethernet: ibv_flow_spec_eth,
    pub(crate) ipv4: ibv_flow_spec_ipv4,
    pub(crate) udp: ibv_flow_spec_tcp_udp,
}

impl Bench {
    /// With its queue pair in RESET. The calling thread moves into the near host.
    pub(crate) fn new(completion_entries: u32) -> Self {
        let lab = Lab::new().unwrap();
        lab.near.enter().unwrap();
        let peer = lab
            .far
            .run(|| UdpSocket::bind((lab.far.ipv4(), PORT)))
            .unwrap();
        peer.connect((lab.near.ipv4(), PORT)).unwrap();
        peer.set_read_timeout(Some(TIMEOUT)).unwrap();
        let context = open(&lab.near.interface().name);
        let domain = made(unsafe { (VERBS.alloc_pd)(context) }).unwrap();
        let channel = made(unsafe { (VERBS.create_comp_channel)(context) }).unwrap();
        unsafe { libc::fcntl((*channel).fd, libc::F_SETFL, libc::O_NONBLOCK) };
        let mut bench = Self {
            lab,
            context,
            domain,
            channel,
            peer,
            region: register(domain, true),
            sends: null_mut(),
            receives: null_mut(),
            pair: null_mut(),
            granted: unsafe { zeroed() },
        };
        bench.sends = bench.create_queue(completion_entries, 0).unwrap().cast();
        bench.receives = bench.create_queue(completion_entries, 0).unwrap().cast();
        (bench.pair, bench.granted) = bench.create_pair(|_| ()).unwrap();
        bench.sync();
        bench
    }

    /// In RTS, with `PORT` steered and no receive posted.
    pub(crate) fn ready() -> Self {
        Self::ready_with(2 * DEPTH)
    }

    pub(crate) fn ready_with(completion_entries: u32) -> Self {
        let bench = Self::new(completion_entries);
        bench.enter(&[IBV_QPS_INIT, IBV_QPS_RTR, IBV_QPS_RTS]);
        bench.create_flow(|_| ()).unwrap();
        bench
    }

    pub(crate) fn extended(&self) -> &verbs_context {
        unsafe {
            &*self
                .context
                .byte_sub(offset_of!(verbs_context, context))
                .cast()
        }
    }

    pub(crate) fn create_queue(&self, cqe: u32, wc_flags: u64) -> Result<*mut ibv_cq_ex, Errno> {
        let mut attributes = ibv_cq_init_attr_ex {
            cqe,
            wc_flags,
            channel: self.channel,
            ..unsafe { zeroed() }
        };
        made(unsafe { self.extended().create_cq_ex.unwrap()(self.context, &mut attributes) })
    }

    pub(crate) fn create_pair(
        &self,
        change: impl FnOnce(&mut ibv_qp_init_attr),
    ) -> Result<(*mut ibv_qp, ibv_qp_cap), Errno> {
        let mut attributes = ibv_qp_init_attr {
            send_cq: self.sends,
            recv_cq: self.receives,
            cap: ibv_qp_cap {
                max_send_wr: DEPTH,
                max_recv_wr: DEPTH,
                max_send_sge: 1,
                max_recv_sge: 1,
                max_inline_data: 100,
            },
            qp_type: ibv_qp_type::IBV_QPT_RAW_PACKET,
            ..unsafe { zeroed() }
        };
        change(&mut attributes);
        made(unsafe { (VERBS.create_qp)(self.domain, &mut attributes) })
            .map(|pair| (pair, attributes.cap))
    }

    pub(crate) fn modify(&self, qp_state: u32, extra: u32, port_num: u8) -> Result<(), Errno> {
        let mut attributes = ibv_qp_attr {
            qp_state,
            port_num,
            ..unsafe { zeroed() }
        };
        let mask = ibv_qp_attr_mask::IBV_QP_STATE.0 | extra;
        outcome(unsafe { (VERBS.modify_qp)(self.pair, &mut attributes, mask as i32) })
    }

    pub(crate) fn enter(&self, states: &[u32]) {
        for &state in states {
            let extra = u32::from(state == IBV_QPS_INIT) * ibv_qp_attr_mask::IBV_QP_PORT.0;
            self.modify(state, extra, 1).unwrap();
        }
    }

    pub(crate) fn create_flow(
        &self,
        change: impl FnOnce(&mut Rule),
    ) -> Result<*mut ibv_flow, Errno> {
        let mut rule: Rule = unsafe { zeroed() };
        (
            rule.attribute.size,
            rule.attribute.num_of_specs,
            rule.attribute.port,
        ) = (100, 3, 1);
        (rule.ethernet.type_, rule.ethernet.size) = (0x20, 40);
        (rule.ethernet.val.dst_mac, rule.ethernet.mask.dst_mac) =
            (self.lab.near.interface().mac, [0xff; 6]);
        (rule.ipv4.type_, rule.ipv4.size) = (0x30, 24);
        (rule.ipv4.val.dst_ip, rule.ipv4.mask.dst_ip) =
            (self.lab.near.ipv4().to_bits().to_be(), !0);
        (rule.udp.type_, rule.udp.size) = (0x41, 16);
        (rule.udp.val.dst_port, rule.udp.mask.dst_port) = (PORT.to_be(), !0);
        change(&mut rule);
        made(unsafe { self.extended().ibv_create_flow.unwrap()(self.pair, (&raw mut rule).cast()) })
    }

    pub(crate) fn slot(&self, index: usize) -> ibv_sge {
        slot_of(self.region, index)
    }

    /// Writes a datagram for `peer` into a slot.
    pub(crate) fn datagram(&self, index: usize, payload: &[u8]) -> ibv_sge {
        let (near, far) = (self.lab.near.interface(), self.lab.far.interface());
        let mut frame = Vec::new();
        let headers = PacketBuilder::ethernet2(near.mac, far.mac).ipv4(
            near.ipv4.octets(),
            far.ipv4.octets(),
            64,
        );
        headers.udp(PORT, PORT).write(&mut frame, payload).unwrap();
        let slot = self.slot(index);
        unsafe { (slot.addr as *mut u8).copy_from(frame.as_ptr(), frame.len()) };
        ibv_sge {
            length: frame.len() as u32,
            ..slot
        }
    }

    pub(crate) fn send(&self, mut buffer: ibv_sge, flags: ibv_send_flags) -> Result<(), Errno> {
        let mut request = send_request(&mut buffer, flags);
        outcome(unsafe { ibv_post_send(self.pair, &mut request, &mut null_mut()) })
    }

    /// The request's id is the buffer's address.
    pub(crate) fn post_receive(&self, mut buffer: ibv_sge) -> Result<(), Errno> {
        let mut request = ibv_recv_wr {
            wr_id: buffer.addr,
            next: null_mut(),
            sg_list: &mut buffer,
            num_sge: 1,
        };
        outcome(unsafe { ibv_post_recv(self.pair, &mut request, &mut null_mut()) })
    }

    /// Returns once the far host's datagram has reached the near one.
    pub(crate) fn arrive(&self, payload: &[u8]) {
        self.peer.send(payload).unwrap();
        self.sync();
    }

    /// A datagram for the kernel follows whatever was sent before it.
    pub(crate) fn sync(&self) {
        let listener = UdpSocket::bind((self.lab.near.ipv4(), 0)).unwrap();
        listener.set_read_timeout(Some(TIMEOUT)).unwrap();
        self.peer
            .send_to(&[], listener.local_addr().unwrap())
            .unwrap();
        listener.recv(&mut []).unwrap();
    }

    pub(crate) fn peer_reads(&self) -> Vec<u8> {
        let mut buffer = [0; SLOT];
        let length = self.peer.recv(&mut buffer).unwrap();
        buffer[..length].to_vec()
    }

    pub(crate) fn drops(&self) -> PortDrops {
        unsafe { (VERBS.port_drops)(self.context, 1) }
    }

    pub(crate) fn cq_event(&self) -> Result<*mut ibv_cq, Errno> {
        let mut queue = null_mut();
        unsafe { (VERBS.get_cq_event)(self.channel, &mut queue, &mut null_mut()) };
        made(queue)
    }

    pub(crate) fn async_event(&self) -> u32 {
        let mut event = AsyncEvent::default();
        unsafe { libc::fcntl((*self.context).async_fd, libc::F_SETFL, libc::O_NONBLOCK) };
        assert_eq!(
            unsafe { (VERBS.get_async_event)(self.context, &mut event) },
            0
        );
        event.kind
    }
}

fn open(interface: &str) -> *mut ibv_context {
    let mut count = 0;
    let list = made(unsafe { (VERBS.get_device_list)(&mut count) }).unwrap();
    let devices = unsafe { std::slice::from_raw_parts(list, count as usize) };
    let name = |device: *mut ibv_device| {
        unsafe { CStr::from_ptr((*device).name.as_ptr()) }
            .to_str()
            .unwrap()
    };
    let device = devices
        .iter()
        .find(|&&device| name(device) == device_name(interface))
        .unwrap();
    let context = made(unsafe { (VERBS.open_device)(*device) }).unwrap();
    unsafe { (VERBS.free_device_list)(list) };
    context
}

pub(crate) fn register(domain: *mut ibv_pd, writable: bool) -> *mut ibv_mr {
    let memory = vec![0_u8; 16 * SLOT].leak();
    made(unsafe {
        (VERBS.reg_mr)(
            domain,
            memory.as_mut_ptr().cast(),
            memory.len(),
            writable.into(),
        )
    })
    .unwrap()
}

pub(crate) fn slot_of(region: *mut ibv_mr, index: usize) -> ibv_sge {
    let ibv_mr { addr, lkey, .. } = unsafe { *region };
    ibv_sge {
        addr: addr as u64 + (index * SLOT) as u64,
        length: SLOT as u32,
        lkey,
    }
}

pub(crate) fn send_request(buffer: &mut ibv_sge, flags: ibv_send_flags) -> ibv_send_wr {
    ibv_send_wr {
        sg_list: buffer,
        num_sge: 1,
        opcode: ibv_wr_opcode::IBV_WR_SEND,
        send_flags: flags.0,
        ..unsafe { zeroed() }
    }
}

pub(crate) fn poll(queue: *mut ibv_cq) -> Result<Option<ibv_wc>, Errno> {
    let mut entry = unsafe { zeroed() };
    match unsafe { ibv_poll_cq(queue, 1, &mut entry) } {
        0 => Ok(None),
        1 => Ok(Some(entry)),
        code => Err(Errno::from_raw_os_error(-code)),
    }
}

/// The status of each completion that waits.
pub(crate) fn statuses(queue: *mut ibv_cq) -> Vec<u32> {
    std::iter::from_fn(|| poll(queue).unwrap())
        .map(|entry| entry.status)
        .collect()
}

pub(crate) fn next_completion(queue: *mut ibv_cq) -> ibv_wc {
    let start = Instant::now();
    loop {
        if let Some(entry) = poll(queue).unwrap() {
            return entry;
        }
        assert!(start.elapsed() < TIMEOUT);
        std::thread::yield_now();
    }
}

/// The frame that a receive holds.
pub(crate) fn frame_of(entry: &ibv_wc) -> &'static [u8] {
    unsafe { std::slice::from_raw_parts(entry.wr_id as *const u8, entry.byte_len as usize) }
}

pub(crate) fn made<T>(object: *mut T) -> Result<*mut T, Errno> {
    match object.is_null() {
        true => Err(Errno::from_io_error(&std::io::Error::last_os_error()).unwrap()),
        false => Ok(object),
    }
}

pub(crate) fn outcome(code: i32) -> Result<(), Errno> {
    if code == 0 {
        Ok(())
    } else {
        Err(Errno::from_raw_os_error(code))
    }
}

/// Capabilities belong to a thread, so other tests keep theirs.
pub(crate) fn give_up(capability: CapabilitySet) {
    let mut sets = thread::capabilities(None).unwrap();
    sets.effective.remove(capability);
    thread::set_capabilities(None, sets).unwrap();
}
