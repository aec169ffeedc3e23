//! Asking the kernel about the BPF programs that are attached somewhere.

use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};

use rustix::io::Errno;

const BPF_PROG_GET_FD_BY_ID: usize = 13;
const BPF_OBJ_GET_INFO_BY_FD: usize = 15;
const BPF_PROG_QUERY: usize = 16;
const BPF_F_QUERY_EFFECTIVE: u32 = 1;
pub(super) const MOST_PROGRAMS: usize = 64;

/// The ids of the programs on one of an interface's hooks.
pub(super) fn programs(
    interface: u32,
    hook: u32,
    room: &mut [u32; MOST_PROGRAMS],
) -> Result<&[u32], Errno> {
    query(interface, hook, 0, room)
}

/// Whether a program runs on one of a cgroup's hooks, its own or an ancestor's.
pub(super) fn has_effective_programs(cgroup: RawFd, hook: u32) -> bool {
    let mut room = [0; MOST_PROGRAMS];
    matches!(
        query(cgroup as u32, hook, BPF_F_QUERY_EFFECTIVE, &mut room),
        Ok([_, ..]) | Err(Errno::NOSPC)
    )
}

/// Needs `CAP_SYS_ADMIN`.
pub(super) fn open_program(id: u32) -> Result<OwnedFd, Errno> {
    // SAFETY: the argument holds no pointer, and the result is a descriptor that nobody else has.
    unsafe {
        bpf(BPF_PROG_GET_FD_BY_ID, &mut [id, 0, 0]).map(|fd| OwnedFd::from_raw_fd(fd as RawFd))
    }
}

/// The program's id and name.
pub(super) fn describe(program: BorrowedFd<'_>) -> Result<(u32, [u8; 16]), Errno> {
    // The start of `struct bpf_prog_info`.
    let mut info = [0_u8; 80];
    #[repr(C)]
    struct Request(RawFd, u32, *mut u8);
    let mut request = Request(program.as_raw_fd(), info.len() as u32, info.as_mut_ptr());
    // SAFETY: Linux writes at most the given length to `info`, whose own pointers are null.
    unsafe { bpf(BPF_OBJ_GET_INFO_BY_FD, &mut request) }?;
    let id = u32::from_ne_bytes(info.as_chunks().0[1]);
    Ok((id, info.as_chunks().0[4]))
}

fn query(
    target: u32,
    hook: u32,
    flags: u32,
    room: &mut [u32; MOST_PROGRAMS],
) -> Result<&[u32], Errno> {
    #[repr(C)]
    struct Query {
        target: u32,
        hook: u32,
        flags: [u32; 2],
        ids: *mut u32,
        count: u32,
        rest: [u32; 9],
    }
    let mut query = Query {
        target,
        hook,
        flags: [flags, 0],
        ids: room.as_mut_ptr(),
        count: room.len() as u32,
        rest: [0; _],
    };
    // SAFETY: this is as long as the query in `union bpf_attr`. Linux writes to it, and at most
    // `count` ids; its other pointers are null.
    unsafe { bpf(BPF_PROG_QUERY, &mut query) }?;
    room.get(..query.count as usize).ok_or(Errno::NOSPC)
}

/// # Safety
/// `arguments` must suit `command`, and each pointer in it must be valid.
pub(super) unsafe fn bpf<T>(command: usize, arguments: &mut T) -> Result<usize, Errno> {
    let address = std::ptr::from_mut(arguments).expose_provenance();
    // SAFETY: `arguments` suits `command`, with valid pointers. None of ours blocks or maps memory.
    unsafe {
        sidewire_sys::valgrind::unobserved_call(
            libc::SYS_bpf,
            [command, address, size_of::<T>(), 0, 0, 0],
        )
    }
}
