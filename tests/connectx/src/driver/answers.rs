//! What the driver says of the device. The offsets are those of `<rdma/mlx5-abi.h>`.

use super::command::Command;
use crate::bytes::Fields;
use crate::model::{Chip, Clocks, Model};
use crate::nic::{clock, pages};

const MOST_REQUESTS: u32 = 1 << 15;
const RAW_IP_CHECKSUM: u32 = 1 << 26;
const MANAGED_FLOW_STEERING: u32 = 1 << 29;
pub(super) const RAW_PACKET: u8 = 8;

/// `struct mlx5_ib_alloc_ucontext_resp`
pub(super) fn context(command: &mut Command, model: Model) {
    let answer = &mut command.driver_answer[..];
    if model.chip != Chip::ConnectX5 {
        // `struct bnxt_re_uctx_resp` has the size of a page here.
        return answer.put32(8, 4096);
    }
    // With too short a send descriptor, the provider finds no room for a burst's headers.
    let longest = if model.refuses_segmentation { 128 } else { 512 };
    let fields = [
        (0, 1 << 18), // queue pairs
        (4, pages::REGISTER as u32),
        (8, pages::REGISTERS),
        (12, 64),                  // the cache line
        (16, 512 << 16 | longest), // the longest descriptors
        (20, MOST_REQUESTS),
        (24, MOST_REQUESTS),
        (32, 1), // ports
        (36, u32::from(model.clocks != Clocks::Cycles) << 4),
        (40, answer.len() as u32),
    ];
    fill(answer, &fields);
    // The completions' version, the commands with a driver's part, the inline mode, the clock page.
    answer.put(44, [1, 1, 1 + u8::from(model.needs_inline_headers), 1]);
}

/// `struct ib_uverbs_ex_query_device_resp` and `struct mlx5_ib_query_device_resp`
pub(super) fn device(command: &mut Command, model: Model) {
    let ([vendor, part], answer) = (model.chip.identity(), &mut command.core_answer[..]);
    let capabilities = match model.chip {
        Chip::Broadcom => 0,
        _ => RAW_IP_CHECKSUM | MANAGED_FLOW_STEERING,
    };
    let fields = [
        (40, vendor),
        (44, part),
        (52, 1 << 18), // queue pairs
        (56, MOST_REQUESTS),
        (60, capabilities),
        (64, 30),      // buffers in a request
        (72, 1 << 24), // completion queues
        (76, (1 << 22) - 1),
        (80, 1 << 24), // regions
        (84, 1 << 24), // domains
        (180, answer.len() as u32),
        (224, capabilities),
    ];
    fill(answer, &fields);
    answer.put(24, u64::MAX.to_ne_bytes());
    answer.put(171, [1]);
    answer.put(208, (u64::MAX >> 1).to_ne_bytes());
    answer.put(216, clock::KILOHERTZ.to_ne_bytes());
    let answer = &mut command.driver_answer[..];
    let segmentation = [
        (4, answer.len() as u32),
        (8, 1 << 18),
        (12, 1 << RAW_PACKET),
    ];
    fill(answer, &segmentation);
}

/// `struct ib_uverbs_query_port_resp`: an active Ethernet port of 25 Gbit/s.
pub(super) fn port(command: &mut Command) {
    let answer = &mut command.core_answer[..];
    fill(answer, &[(4, 1 << 30), (16, 1), (20, 1)]);
    answer.put(26, [4, 5, 3]);
    answer.put(34, [1, 32, 5, 2]);
}

fn fill(answer: &mut [u8], fields: &[(usize, u32)]) {
    fields.iter().for_each(|&(at, it)| answer.put32(at, it));
}
