//! The guardian's program: it sleeps until its process has gone, probes the peers of the
//! connections that were still open, and exits. It is static and has no C library, so that it
//! starts wherever the process is, a `chroot` included.

#![no_std]
#![no_main]

mod contract;
mod linux;
mod probe;

use core::mem::MaybeUninit;

use contract::{Entry, IPV4, IPV6, LIFELINE, NAME, TABLE};
use linux::call;

/// Milliseconds between rounds. A probe works only once the process's flow rules have gone, which
/// Linux sees to at some point while it closes the process's files. Packets get lost, too.
const PAUSES: [usize; 11] = [5, 10, 15, 15, 15, 15, 15, 35, 125, 250, 500];
/// Added to the sequence number each round. No receive window is large enough to hold two in a row,
/// so at least every other probe is outside it.
const STRIDE: u32 = 0x6000_0001;

const PR_SET_DUMPABLE: usize = 4;
const PR_SET_NAME: usize = 15;
const CAPABILITY_VERSION_3: u32 = 0x2008_0522;
const MSG_DONTWAIT: usize = 0x40;
const EINTR: isize = -4;

extern "C" fn main() -> ! {
    drop_privileges();
    wait_for_the_end();
    let mut sequence = STRIDE;
    if probe_all(sequence) > 0 {
        for pause in PAUSES {
            sleep(pause);
            sequence = sequence.wrapping_add(STRIDE);
            probe_all(sequence);
        }
    }
    linux::exit(0)
}

/// The raw sockets are open already, so no capability is needed. Tracing is forbidden too, since
/// a tracer could take the sockets.
fn drop_privileges() {
    let (header, none) = ([CAPABILITY_VERSION_3, 0], [0_u32; 6]);
    // SAFETY: the kernel reads a C string, a header, and two triples of sets.
    unsafe {
        call(linux::PRCTL, [PR_SET_DUMPABLE, 0]);
        call(linux::CAPSET, [header.as_ptr() as _, none.as_ptr() as _]);
        call(linux::PRCTL, [PR_SET_NAME, NAME.as_ptr() as _]);
    }
}

fn wait_for_the_end() {
    let mut byte = 0_u8;
    // SAFETY: the kernel writes at most one byte.
    while let 1 | EINTR = unsafe { call(linux::READ, [LIFELINE, &raw mut byte as _, 1]) } {}
}

fn sleep(milliseconds: usize) {
    let time = [0, milliseconds * 1_000_000];
    // SAFETY: the kernel reads a `timespec`.
    unsafe { call(linux::NANOSLEEP, [time.as_ptr() as _]) };
}

/// Says how many connections there are.
fn probe_all(sequence: u32) -> usize {
    let mut room = [MaybeUninit::uninit(); 256];
    let (mut offset, mut count) = (0, 0);
    while let entries @ [_, ..] = read_table(offset, &mut room) {
        offset += size_of_val(entries);
        for entry in entries.iter().filter(|entry| entry.version != 0) {
            send(entry, sequence);
            count += 1;
        }
    }
    count
}

fn read_table(offset: usize, room: &mut [MaybeUninit<Entry>]) -> &[Entry] {
    let arguments = [TABLE, room.as_mut_ptr() as _, size_of_val(room), offset];
    // SAFETY: the kernel writes to the slice only, and any bytes are an entry.
    unsafe {
        let length = call(linux::PREAD, arguments).max(0) as usize;
        core::slice::from_raw_parts(room.as_ptr().cast(), length / size_of::<Entry>())
    }
}

/// Binding makes the kernel route by the source too, and fails unless that is the host's own.
fn send(entry: &Entry, sequence: u32) {
    let socket = if entry.version == 4 { IPV4 } else { IPV6 };
    let parts = [
        entry.name(&entry.local),
        entry.name(&entry.remote),
        entry.probe(sequence),
    ];
    let [(from, from_length), (to, to_length), (packet, length)] = parts
        .each_ref()
        .map(|part| (part.as_slice().as_ptr() as usize, part.as_slice().len()));
    // SAFETY: the kernel reads the three slices.
    unsafe {
        if call(linux::BIND, [socket, from, from_length]) == 0 {
            let arguments = [socket, packet, length, MSG_DONTWAIT, to, to_length];
            call(linux::SENDTO, arguments);
        }
    }
}
