//! The XDP program. It builds a flow's key from each untagged, unfragmented TCP
//! or UDP frame, gives those that are ours to their queue's socket, and passes
//! everything else to the kernel untouched.
//!
//! A UDP flow's entry is marked by its first datagram that has to go to the kernel, and then all
//! that follow go there too. Nothing else could tell which of ours came before that datagram.

use std::os::fd::AsRawFd;

use super::key;
use crate::bpf::assembler::Condition::{Above, Below, Equal, NotEqual, SharesBits};
use crate::bpf::assembler::Operation::{Add, And, Move, Or, ShiftLeft};
use crate::bpf::assembler::Size::{U8, U16, U32, U64};
use crate::bpf::assembler::{Assembler, Instruction, Register, Size};
use crate::headers::{
    ETHER_TYPE_IPV4, ETHER_TYPE_IPV6, FRAGMENT_BITS, IPV4_OFFSET, IPV6_EXTENSIONS, IPV6_FRAGMENT,
    IPV6_OFFSET, UDP,
};

const RESULT: Register = Register(0);
const ARGUMENT: [Register; 3] = [Register(1), Register(2), Register(3)];
const SCRATCH: Register = Register(4);
// Calls preserve the registers from 6 up.
const CONTEXT: Register = Register(6);
/// The header that is being read.
const HEADER: Register = Register(7);
const END: Register = Register(8);
const PROTOCOL: Register = Register(9);
const STACK: Register = Register(10);

// The fields of `struct xdp_md`.
const DATA: i16 = 0;
const DATA_END: i16 = 4;
const RX_QUEUE_INDEX: i16 = 16;

/// Joins the protocol of a packet that the kernel has to have.
const UNSTEERABLE: i32 = 0x100;

/// Each that RFC 8200, section 4.1, allows outside IPsec.
const MOST_EXTENSIONS: usize = 5;

const XDP_DROP: i32 = 1;
const XDP_PASS: i32 = 2;
const BPF_MAP_LOOKUP_ELEM: i32 = 1;
const BPF_REDIRECT_MAP: i32 = 51;
const BPF_XDP_GET_BUFF_LEN: i32 = 188;

#[derive(PartialEq)]
enum Label {
    Ipv6,
    Ipv4Addresses,
    Extension,
    NextHeader,
    Transport,
    Ours,
    Datagram,
    Redirect,
    Pass,
}

type Code = Assembler<Label>;

/// `flows` has an entry for each steered key, and `sockets` one for each queue.
pub(super) fn assemble(
    flows: &impl AsRawFd,
    sockets: &impl AsRawFd,
    max_frame: usize,
    multi_buffer: bool,
) -> Vec<Instruction> {
    let mut code = Code::new();
    start(&mut code);
    read_ethernet(&mut code);
    read_ipv4(&mut code);
    read_ipv6(&mut code);
    read_transport(&mut code);
    match_flow(&mut code, flows);
    set_fallback(&mut code, max_frame, multi_buffer);
    redirect(&mut code, sockets);
    code.place(Label::Pass);
    code.compute(Move, RESULT, XDP_PASS);
    code.exit();
    code.finish()
}

fn start(code: &mut Code) {
    code.compute(Move, CONTEXT, ARGUMENT[0]);
    code.load(U32, HEADER, (CONTEXT, DATA));
    code.load(U32, END, (CONTEXT, DATA_END));
    clear_key_from(code, 0);
}

fn read_ethernet(code: &mut Code) {
    require_bytes(code, 14);
    code.load(U16, SCRATCH, (HEADER, 12));
    code.compute(Add, HEADER, 14);
    code.jump_if(SCRATCH, Equal, big_endian(ETHER_TYPE_IPV6), Label::Ipv6);
    code.jump_if(SCRATCH, NotEqual, big_endian(ETHER_TYPE_IPV4), Label::Pass);
}

fn read_ipv4(code: &mut Code) {
    require_bytes(code, 20);
    code.load(U16, SCRATCH, (HEADER, 6));
    code.load(U8, PROTOCOL, (HEADER, 9));
    code.compute(And, SCRATCH, big_endian(FRAGMENT_BITS));
    code.jump_if(SCRATCH, Equal, 0, Label::Ipv4Addresses);
    code.jump_if(SCRATCH, SharesBits, big_endian(IPV4_OFFSET), Label::Pass);
    code.compute(Or, PROTOCOL, UNSTEERABLE);
    code.place(Label::Ipv4Addresses);
    code.store(U8, key_field(key::IP_VERSION), 4);
    copy_to_key(code, U32, 12, key::REMOTE_ADDRESS);
    copy_to_key(code, U32, 16, key::LOCAL_ADDRESS);
    // The first byte is the version, then the header's length in words.
    code.load(U8, SCRATCH, (HEADER, 0));
    code.jump_if(SCRATCH, Below, 0x45, Label::Pass);
    code.jump_if(SCRATCH, Above, 0x4f, Label::Pass);
    code.compute(And, SCRATCH, 0x0f);
    code.compute(ShiftLeft, SCRATCH, 2);
    code.compute(Add, HEADER, SCRATCH);
    code.jump(Label::Transport);
}

fn read_ipv6(code: &mut Code) {
    code.place(Label::Ipv6);
    require_bytes(code, 40);
    code.load(U8, PROTOCOL, (HEADER, 6));
    code.store(U8, key_field(key::IP_VERSION), 6);
    for word in [0, 4, 8, 12] {
        copy_to_key(code, U32, 8 + word, key::REMOTE_ADDRESS + word);
        copy_to_key(code, U32, 24 + word, key::LOCAL_ADDRESS + word);
    }
    code.compute(Add, HEADER, 40);
    skip_extension(code, 0);
    (1..MOST_EXTENSIONS).for_each(|_| skip_extension(code, UNSTEERABLE));
}

/// `flags` are those that the protocol is known to have.
fn skip_extension(code: &mut Code, flags: i32) {
    require_bytes(code, 8);
    for extension in IPV6_EXTENSIONS {
        code.jump_if(
            PROTOCOL,
            Equal,
            flags | i32::from(extension),
            Label::Extension,
        );
    }
    code.jump_if(
        PROTOCOL,
        NotEqual,
        flags | i32::from(IPV6_FRAGMENT),
        Label::Transport,
    );
    code.load(U16, SCRATCH, (HEADER, 2));
    code.jump_if(SCRATCH, SharesBits, big_endian(IPV6_OFFSET), Label::Pass);
    code.compute(Move, SCRATCH, 0);
    code.jump(Label::NextHeader);
    code.place(Label::Extension);
    code.load(U8, SCRATCH, (HEADER, 1));
    code.compute(ShiftLeft, SCRATCH, 3);
    code.place(Label::NextHeader);
    code.load(U8, PROTOCOL, (HEADER, 0));
    code.compute(Or, PROTOCOL, UNSTEERABLE);
    code.compute(Add, HEADER, 8);
    code.compute(Add, HEADER, SCRATCH);
}

/// Another protocol's key is in no map.
fn read_transport(code: &mut Code) {
    code.place(Label::Transport);
    require_bytes(code, 8);
    code.store(U8, key_field(key::PROTOCOL), PROTOCOL);
    copy_to_key(code, U16, 0, key::REMOTE_PORT);
    copy_to_key(code, U16, 2, key::LOCAL_PORT);
}

/// A connection's rule, then a port's.
fn match_flow(code: &mut Code, flows: &impl AsRawFd) {
    look_up_key(code, flows);
    code.jump_if(RESULT, NotEqual, 0, Label::Ours);
    code.store(U16, key_field(key::REMOTE_PORT), 0);
    clear_key_from(code, key::REMOTE_ADDRESS);
    look_up_key(code, flows);
    code.jump_if(RESULT, Equal, 0, Label::Pass);
}

/// The redirect's third argument is the verdict on a queue without a socket,
/// which only one added later can be. There the kernel can deliver a datagram,
/// but it would answer a segment with a reset.
fn set_fallback(code: &mut Code, max_frame: usize, multi_buffer: bool) {
    code.place(Label::Ours);
    code.compute(Move, ARGUMENT[2], XDP_DROP);
    code.jump_if(PROTOCOL, Equal, i32::from(UDP), Label::Datagram);
    code.jump_if(PROTOCOL, Below, UNSTEERABLE, Label::Redirect);
    code.jump_if(
        PROTOCOL,
        NotEqual,
        UNSTEERABLE | i32::from(UDP),
        Label::Pass,
    );
    code.store(U32, (RESULT, 0), 1);
    code.place(Label::Datagram);
    code.load(U32, SCRATCH, (RESULT, 0));
    code.jump_if(SCRATCH, NotEqual, 0, Label::Pass);
    pass_if_too_long(code, max_frame as i32, multi_buffer);
    code.compute(Move, ARGUMENT[2], XDP_PASS);
}

fn redirect(code: &mut Code, sockets: &impl AsRawFd) {
    code.place(Label::Redirect);
    code.load_map(ARGUMENT[0], sockets);
    code.load(U32, ARGUMENT[1], (CONTEXT, RX_QUEUE_INDEX));
    code.call(BPF_REDIRECT_MAP);
    code.exit();
}

/// Once the MTU has been raised, the kernel delivers the datagrams that are too
/// long for us. Opening the driver anew would expose our connections to it.
fn pass_if_too_long(code: &mut Code, longest: i32, multi_buffer: bool) {
    if multi_buffer {
        code.compute(Move, ARGUMENT[0], CONTEXT);
        code.call(BPF_XDP_GET_BUFF_LEN);
        code.jump_if(RESULT, Above, longest, Label::Pass);
    } else {
        code.load(U32, SCRATCH, (CONTEXT, DATA));
        code.compute(Add, SCRATCH, longest);
        code.jump_if(SCRATCH, Below, END, Label::Pass);
    }
}

/// Passes a frame that ends within `count` bytes of the header's start.
fn require_bytes(code: &mut Code, count: i32) {
    code.compute(Move, SCRATCH, HEADER);
    code.compute(Add, SCRATCH, count);
    code.jump_if(SCRATCH, Above, END, Label::Pass);
}

fn look_up_key(code: &mut Code, flows: &impl AsRawFd) {
    code.load_map(ARGUMENT[0], flows);
    code.compute(Move, ARGUMENT[1], STACK);
    code.compute(Add, ARGUMENT[1], -(key::LENGTH as i32));
    code.call(BPF_MAP_LOOKUP_ELEM);
}

fn copy_to_key(code: &mut Code, size: Size, offset: usize, field: usize) {
    code.load(size, SCRATCH, (HEADER, offset as i16));
    code.store(size, key_field(field), SCRATCH);
}

fn clear_key_from(code: &mut Code, start: usize) {
    for field in (start..key::LENGTH).step_by(8) {
        code.store(U64, key_field(field), 0);
    }
}

/// The key lies at the top of the stack.
fn key_field(field: usize) -> (Register, i16) {
    (STACK, field as i16 - key::LENGTH as i16)
}

/// What a 16-bit load gives for this value in a header.
fn big_endian(value: u16) -> i32 {
    value.to_be().into()
}
