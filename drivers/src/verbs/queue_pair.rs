//! Creating a queue pair and taking it through its states.

use rdma_sys::{
    ibv_cq, ibv_qp, ibv_qp_attr, ibv_qp_attr_mask as Mask, ibv_qp_cap, ibv_qp_init_attr_ex,
    ibv_qp_init_attr_mask as Extras, ibv_qp_state, ibv_qp_type,
};

use super::burst;
use super::context::Context;
use super::entry_points::{Owned, check, extended};
use super::rings::SEND_DEPTH;
use crate::DeviceError;

/// With its headers, this fills four 64-byte blocks of an mlx5's send queue.
pub(super) const LONGEST_INLINE: usize = 204;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Transport {
    RawPacket,
    /// Unreliable datagrams, from senders that know the key.
    Datagram {
        key: u32,
    },
}

impl Transport {
    /// What the device writes in front of each received frame.
    pub(super) fn headroom(self) -> usize {
        match self {
            Self::RawPacket => 0,
            Self::Datagram { .. } => size_of::<rdma_sys::ibv_grh>(),
        }
    }

    fn kind(self) -> ibv_qp_type::Type {
        match self {
            Self::RawPacket => ibv_qp_type::IBV_QPT_RAW_PACKET,
            Self::Datagram { .. } => ibv_qp_type::IBV_QPT_UD,
        }
    }

    /// The attributes that entering `state` takes, besides the state itself.
    fn attributes(self, state: ibv_qp_state::Type) -> Mask {
        match (self, state) {
            (Self::RawPacket, ibv_qp_state::IBV_QPS_INIT) => Mask::IBV_QP_PORT,
            (Self::Datagram { .. }, ibv_qp_state::IBV_QPS_INIT) => {
                Mask::IBV_QP_PORT | Mask::IBV_QP_PKEY_INDEX | Mask::IBV_QP_QKEY
            }
            (Self::Datagram { .. }, ibv_qp_state::IBV_QPS_RTS) => Mask::IBV_QP_SQ_PSN,
            _ => Mask(0),
        }
    }
}

pub(super) struct QueuePair {
    pair: Owned<ibv_qp>,
    transport: Transport,
    /// What the device granted, which may differ from what we asked.
    max_inline: usize,
}

impl QueuePair {
    /// # Safety
    /// Both completion queues are the device's, and outlive the queue pair.
    pub(super) unsafe fn new(
        device: &Context,
        transport: Transport,
        receive_depth: usize,
        cuts: bool,
        [send_cq, recv_cq]: [*mut ibv_cq; 2],
    ) -> Result<Self, DeviceError> {
        let create = |max_inline_data| {
            let mut attributes = ibv_qp_init_attr_ex {
                send_cq,
                recv_cq,
                cap: ibv_qp_cap {
                    max_send_wr: SEND_DEPTH as u32,
                    max_recv_wr: receive_depth as u32,
                    max_send_sge: 1,
                    max_recv_sge: 1,
                    max_inline_data,
                },
                qp_type: transport.kind(),
                comp_mask: (Extras::IBV_QP_INIT_ATTR_PD | Extras::IBV_QP_INIT_ATTR_MAX_TSO_HEADER)
                    .0,
                pd: device.domain(),
                max_tso_header: burst::LONGEST_HEADERS,
                // SAFETY: the rest is numbers and raw pointers.
                ..unsafe { std::mem::zeroed() }
            };
            // SAFETY: the domain and both completion queues are live. The extended attributes
            // start with the plain ones.
            let pair = unsafe {
                let context = device.as_ptr();
                let pair = match cuts {
                    true => extended!(context, create_qp_ex)?(context, &mut attributes),
                    false => {
                        (device.verbs().create_qp)(attributes.pd, (&raw mut attributes).cast())
                    }
                };
                Owned::new("ibv_create_qp", pair, device.verbs().destroy_qp)
            }?;
            Ok(Self {
                pair,
                transport,
                max_inline: attributes.cap.max_inline_data as usize,
            })
        };
        // Verbs cannot be asked for the limit, and some devices' is lower.
        create(LONGEST_INLINE as u32).or_else(|error: DeviceError| match error.errno {
            rustix::io::Errno::INVAL => create(0),
            _ => Err(error),
        })
    }

    pub(super) fn enter(
        &self,
        device: &Context,
        state: ibv_qp_state::Type,
    ) -> Result<(), DeviceError> {
        let mask = Mask::IBV_QP_STATE | self.transport.attributes(state);
        // SAFETY: the attributes are plain numbers, and the queue pair is live.
        let code = unsafe {
            let mut attributes = ibv_qp_attr {
                qp_state: state,
                port_num: device.port().number,
                qkey: match self.transport {
                    Transport::Datagram { key } => key,
                    Transport::RawPacket => 0,
                },
                ..std::mem::zeroed()
            };
            (device.verbs().modify_qp)(self.as_ptr(), &mut attributes, mask.0 as i32)
        };
        check("ibv_modify_qp", code)
    }

    /// Linux's mlx5 driver tells the firmware which state a queue is leaving, and learns that the
    /// adapter has stopped one only when it is asked (`query_raw_packet_qp_rq_state`).
    pub(super) fn reset(&self, device: &Context) -> Result<(), DeviceError> {
        let mask = Mask::IBV_QP_STATE.0 as i32;
        // SAFETY: the attributes are numbers and raw pointers, and the queue pair is live.
        check("ibv_query_qp", unsafe {
            let (mut attributes, mut initial) = std::mem::zeroed();
            (device.verbs().query_qp)(self.as_ptr(), &mut attributes, mask, &mut initial)
        })?;
        self.enter(device, ibv_qp_state::IBV_QPS_RESET)
    }

    #[inline]
    pub(super) fn max_inline(&self) -> usize {
        self.max_inline
    }

    pub(super) fn number(&self) -> u32 {
        // SAFETY: the queue pair is live.
        unsafe { (*self.as_ptr()).qp_num }
    }

    #[inline]
    pub(super) fn as_ptr(&self) -> *mut ibv_qp {
        self.pair.as_ptr()
    }
}
