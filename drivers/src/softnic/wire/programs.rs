//! softnic's BPF programs. They copy headers out of the packet, which need not be in one piece.
//!
//! Each wire's socket filter sees a frame in turn, and then the ingress program does, all on one
//! processor. The first looks the frame up, and leaves its verdict in a per-processor map for the
//! rest. Were each to look for itself, a rule that changed in between could hide a frame that no
//! wire had captured.

use std::os::fd::AsRawFd;

use libc::{PACKET_BROADCAST, PACKET_HOST, PACKET_LOOPBACK, PACKET_MULTICAST};

use crate::bpf::IngressLink;
use crate::bpf::assembler::Condition::{Above, Below, Equal, NotEqual, SharesBits};
use crate::bpf::assembler::Operation::{Add, And, Move, Or, ShiftLeft};
use crate::bpf::assembler::Size::{U8, U16, U32, U64};
use crate::bpf::assembler::{Assembler, Instruction, Operand, Register};
use crate::headers::{
    ETHER_TYPE_IPV4, ETHER_TYPE_IPV6, ETHERNET_HEADER, FRAGMENT_BITS, IPV6_FRAGMENT, UDP,
};
use crate::softnic::pattern::{Field, Key};

// The bits of a verdict. A flow's entry in the map is a verdict too.
pub(super) const HIDE: i32 = 1;
/// In the processor's verdict: it is for the frame at hand.
const FRESH: i32 = 2;
/// As many as have a bit in a positive `i32`.
pub(super) const MOST_WIRES: u8 = 29;

pub(super) const fn captured_by(wire: u8) -> i32 {
    4 << wire
}

const RESULT: Register = Register(0);
const ARGUMENT: [Register; 4] = [Register(1), Register(2), Register(3), Register(4)];
const SCRATCH: Register = Register(5);
// Calls preserve the registers from 6 up.
const CONTEXT: Register = Register(6);
/// Where the transport header starts in the frame.
const TRANSPORT: Register = Register(7);
const VERDICT: Register = Register(8);
/// Points to the processor's verdict.
const LEFT_VERDICT: Register = Register(9);
const STACK: Register = Register(10);

// The two halves of the processor's verdict: its bits, and those of the wires yet to read them.
const LEFT_BITS: (Register, i16) = (LEFT_VERDICT, 0);
const YET_TO_READ: (Register, i16) = (LEFT_VERDICT, 4);

// Places on the stack, each aligned to 8 bytes.
const KEY: i16 = -(Key::LENGTH as i16);
const IP_HEADER: i16 = KEY - 40;
const INDEX: i16 = IP_HEADER - 8;

// The fields of `struct __sk_buff`.
const PACKET_TYPE: (Register, i16) = (CONTEXT, 4);
const PROTOCOL: (Register, i16) = (CONTEXT, 16);

const BPF_MAP_LOOKUP_ELEM: i32 = 1;
const BPF_SKB_LOAD_BYTES: i32 = 26;
const BPF_SKB_CHANGE_TYPE: i32 = 32;

const NETWORK: i32 = ETHERNET_HEADER as i32;

#[derive(Clone, Copy, PartialEq)]
enum Label {
    Network,
    Ipv6,
    Transport,
    Connection,
    Port,
    PortFound,
    Judged,
    Reuse,
    Known,
    Match,
    NoMatch,
}

type Code = Assembler<Label>;

/// A wire's socket filter, whose result is how many bytes to keep.
///
/// Linux runs the newest socket's filter first, and that has the highest number. So a filter that
/// looks a frame up leaves the verdict for the wires below it, and each of those uses it once.
pub(super) fn capture(flows: &impl AsRawFd, verdict: &impl AsRawFd, wire: u8) -> Vec<Instruction> {
    let (mut code, ours) = (start(), captured_by(wire));
    find_left_verdict(&mut code, verdict);
    code.load(U32, SCRATCH, YET_TO_READ);
    code.jump_if(SCRATCH, SharesBits, ours, Label::Reuse);
    judge(&mut code, flows, wire > 0);
    code.compute(Or, VERDICT, FRESH);
    code.store(U32, LEFT_BITS, VERDICT);
    code.store(U32, YET_TO_READ, ours - captured_by(0));
    code.jump(Label::Known);
    code.place(Label::Reuse);
    code.compute(And, SCRATCH, !ours);
    code.store(U32, YET_TO_READ, SCRATCH);
    code.load(U32, VERDICT, LEFT_BITS);
    code.place(Label::Known);
    finish(code, ours, [-1, 0])
}

/// The ingress program. It judges for itself a frame that no socket's filter has seen, as
/// happens while the interface goes down or comes up.
pub(super) fn hide(flows: &impl AsRawFd, verdict: &impl AsRawFd) -> Vec<Instruction> {
    let mut code = start();
    // The host's own multicast comes back by a way that packet sockets ignore.
    code.load(U32, SCRATCH, PACKET_TYPE);
    code.jump_if(SCRATCH, Equal, i32::from(PACKET_LOOPBACK), Label::NoMatch);
    find_left_verdict(&mut code, verdict);
    code.load(U32, VERDICT, LEFT_BITS);
    code.store(U64, (LEFT_VERDICT, 0), 0);
    code.jump_if(VERDICT, SharesBits, FRESH, Label::Judged);
    judge(&mut code, flows, true);
    finish(code, HIDE, [IngressLink::DROP, IngressLink::NEXT])
}

/// The ingress program of a `FragmentMarker`.
pub(super) fn mark_fragments() -> Vec<Instruction> {
    let mut code = start();
    code.load(U32, SCRATCH, PACKET_TYPE);
    code.jump_if(
        SCRATCH,
        NotEqual,
        i32::from(PACKET_MULTICAST),
        Label::Judged,
    );
    clear_stack(&mut code);
    copy(&mut code, NETWORK, IP_HEADER, 20);
    code.load(U32, SCRATCH, PROTOCOL);
    branch_by_version(&mut code);
    code.load(U8, SCRATCH, ip(9));
    code.jump_if(SCRATCH, NotEqual, i32::from(UDP), Label::Judged);
    code.load(U16, SCRATCH, ip(6));
    code.jump_if(SCRATCH, SharesBits, big_endian(FRAGMENT_BITS), Label::Match);
    code.jump(Label::Judged);
    code.place(Label::Ipv6);
    code.load(U8, SCRATCH, ip(6));
    code.jump_if(SCRATCH, NotEqual, i32::from(IPV6_FRAGMENT), Label::Judged);
    code.place(Label::Match);
    code.compute(Move, ARGUMENT[0], CONTEXT);
    code.compute(Move, ARGUMENT[1], i32::from(PACKET_BROADCAST));
    code.call(BPF_SKB_CHANGE_TYPE);
    code.place(Label::Judged);
    exit_with(&mut code, IngressLink::NEXT);
    code.finish()
}

fn start() -> Code {
    let mut code = Code::new();
    code.compute(Move, CONTEXT, ARGUMENT[0]);
    code
}

/// The first result is for a verdict that has `bit`.
fn finish(mut code: Code, bit: i32, [matched, unmatched]: [i32; 2]) -> Vec<Instruction> {
    code.jump_if(VERDICT, SharesBits, bit, Label::Match);
    code.place(Label::NoMatch);
    exit_with(&mut code, unmatched);
    code.place(Label::Match);
    exit_with(&mut code, matched);
    code.finish()
}

fn exit_with(code: &mut Code, result: i32) {
    code.compute(Move, RESULT, result);
    code.exit();
}

fn find_left_verdict(code: &mut Code, verdict: &impl AsRawFd) {
    code.store(U32, (STACK, INDEX), 0);
    look_up(code, verdict, INDEX, Label::NoMatch);
    code.compute(Move, LEFT_VERDICT, RESULT);
}

/// Builds the key that `Key::of` would, and joins its connection's verdict with its port's.
///
/// With `several_wires` an entry may be replaced meanwhile. Linux reuses the old one at once, so a
/// look-up that is interrupted on it can miss both. A miss is then believed only the second time.
fn judge(code: &mut Code, flows: &impl AsRawFd, several_wires: bool) {
    let find = |code: &mut Code, found, if_absent| {
        if several_wires {
            call_look_up(code, flows, KEY);
            code.jump_if(RESULT, NotEqual, 0, found);
        }
        look_up(code, flows, KEY, if_absent);
        code.place(found);
    };
    code.compute(Move, VERDICT, 0);
    clear_stack(code);
    read_ethernet(code);
    read_ipv4(code);
    read_ipv6(code);
    code.place(Label::Transport);
    copy(code, TRANSPORT, key(Field::SourcePort, 0).1, 4);

    find(code, Label::Connection, Label::Port);
    code.load(U32, VERDICT, (RESULT, 0));
    code.jump_if(VERDICT, SharesBits, HIDE, Label::Judged);
    code.place(Label::Port);
    clear(code, Field::SourceAddress);
    clear(code, Field::SourcePort);
    find(code, Label::PortFound, Label::Judged);
    code.load(U32, SCRATCH, (RESULT, 0));
    code.compute(Or, VERDICT, SCRATCH);
    code.place(Label::Judged);
}

/// A key starts as an Ethernet header does. `OWN_MAC` is all zeros.
fn read_ethernet(code: &mut Code) {
    copy(code, 0, KEY, NETWORK);
    clear(code, Field::SourceMac);
    code.load(U8, SCRATCH, key(Field::DestinationMac, 0));
    code.jump_if(SCRATCH, SharesBits, 1, Label::Network);
    code.load(U32, SCRATCH, PACKET_TYPE);
    code.jump_if(SCRATCH, NotEqual, i32::from(PACKET_HOST), Label::Judged);
    clear(code, Field::DestinationMac);
    code.place(Label::Network);
    code.load(U16, SCRATCH, key(Field::EtherType, 0));
    branch_by_version(code);
}

/// Goes on only for IPv4, given the EtherType in the scratch register.
fn branch_by_version(code: &mut Code) {
    code.jump_if(SCRATCH, Equal, big_endian(ETHER_TYPE_IPV6), Label::Ipv6);
    code.jump_if(
        SCRATCH,
        NotEqual,
        big_endian(ETHER_TYPE_IPV4),
        Label::Judged,
    );
}

fn read_ipv4(code: &mut Code) {
    copy(code, NETWORK, IP_HEADER, 20);
    code.load(U16, SCRATCH, ip(6));
    code.jump_if(
        SCRATCH,
        SharesBits,
        big_endian(FRAGMENT_BITS),
        Label::Judged,
    );
    // The first byte is the version, then the header's length in words.
    code.load(U8, TRANSPORT, ip(0));
    code.jump_if(TRANSPORT, Below, 0x45, Label::Judged);
    code.jump_if(TRANSPORT, Above, 0x4f, Label::Judged);
    code.compute(And, TRANSPORT, 0x0f);
    code.compute(ShiftLeft, TRANSPORT, 2);
    code.compute(Add, TRANSPORT, NETWORK);
    fill_key(code, 9, 12, 4);
    code.jump(Label::Transport);
}

/// An extension header is neither TCP nor UDP, so its key is in no map.
fn read_ipv6(code: &mut Code) {
    code.place(Label::Ipv6);
    copy(code, NETWORK, IP_HEADER, 40);
    code.load(U8, SCRATCH, ip(0));
    code.compute(And, SCRATCH, 0xf0);
    code.jump_if(SCRATCH, NotEqual, 0x60, Label::Judged);
    code.compute(Move, TRANSPORT, NETWORK + 40);
    fill_key(code, 6, 8, 16);
}

/// From the IP header, in which the destination address follows the source's `length` bytes.
fn fill_key(code: &mut Code, protocol: i16, source: i16, length: i16) {
    code.load(U8, SCRATCH, ip(protocol));
    code.store(U8, key(Field::Protocol, 0), SCRATCH);
    for (field, start) in [
        (Field::SourceAddress, source),
        (Field::DestinationAddress, source + length),
    ] {
        for word in (0..length).step_by(4) {
            code.load(U32, SCRATCH, ip(start + word));
            code.store(U32, key(field, word), SCRATCH);
        }
    }
}

/// Copies bytes of the frame to the stack. A frame without them keeps the verdict that it has.
fn copy(code: &mut Code, offset: impl Into<Operand>, to: i16, length: i32) {
    code.compute(Move, ARGUMENT[0], CONTEXT);
    code.compute(Move, ARGUMENT[1], offset);
    point_at(code, ARGUMENT[2], to);
    code.compute(Move, ARGUMENT[3], length);
    code.call(BPF_SKB_LOAD_BYTES);
    code.jump_if(RESULT, NotEqual, 0, Label::Judged);
}

fn look_up(code: &mut Code, map: &impl AsRawFd, key: i16, if_absent: Label) {
    call_look_up(code, map, key);
    code.jump_if(RESULT, Equal, 0, if_absent);
}

fn call_look_up(code: &mut Code, map: &impl AsRawFd, key: i16) {
    code.load_map(ARGUMENT[0], map);
    point_at(code, ARGUMENT[1], key);
    code.call(BPF_MAP_LOOKUP_ELEM);
}

fn point_at(code: &mut Code, register: Register, place: i16) {
    code.compute(Move, register, STACK);
    code.compute(Add, register, i32::from(place));
}

/// Without `CAP_PERFMON`, the verifier lets no helper write to stack that has not been set.
fn clear_stack(code: &mut Code) {
    for offset in (IP_HEADER..0).step_by(8) {
        code.store(U64, (STACK, offset), 0);
    }
}

/// In steps of two bytes, to which every field but the protocol is aligned.
fn clear(code: &mut Code, field: Field) {
    for offset in (0..field.range().len() as i16).step_by(2) {
        code.store(U16, key(field, offset), 0);
    }
}

fn key(field: Field, offset: i16) -> (Register, i16) {
    (STACK, KEY + field.range().start as i16 + offset)
}

fn ip(offset: i16) -> (Register, i16) {
    (STACK, IP_HEADER + offset)
}

/// What a 16-bit load gives for this value in a header.
fn big_endian(value: u16) -> i32 {
    value.to_be().into()
}
