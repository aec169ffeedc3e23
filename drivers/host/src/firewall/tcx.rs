//! The BPF programs on an interface's tcx hooks, among which softnic has its own.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU32, AtomicUsize};

use rustix::io::Errno;

/// The name of every program that sidewire loads.
pub const PROGRAM_NAME: [u8; 16] = *b"sidewire\0\0\0\0\0\0\0\0";

const BPF_PROG_GET_FD_BY_ID: usize = 13;
const BPF_OBJ_GET_INFO_BY_FD: usize = 15;
const BPF_PROG_QUERY: usize = 16;
const BPF_TCX_INGRESS: u32 = 46;
const BPF_TCX_EGRESS: u32 = 47;
const MOST_PROGRAMS: usize = 64;

/// The latest programs of this process, and of those that it was forked from.
static OWN: [AtomicU32; 32] = [const { AtomicU32::new(0) }; _];

/// Has a program of ours known as such, which otherwise takes `CAP_SYS_ADMIN`.
pub fn note_own_program(program: BorrowedFd<'_>) {
    static COUNT: AtomicUsize = AtomicUsize::new(0);
    if let Ok((id, _)) = describe(program) {
        OWN[COUNT.fetch_add(1, Relaxed) % OWN.len()].store(id, Relaxed);
    }
}

/// Whose the programs on a hook are, by the least welcome.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Owner {
    /// Or there is none.
    Sidewire,
    /// We may not ask its name, and it may well be another process's softnic.
    Unknown,
    Host,
}

/// One interface's hooks, as they were last seen.
#[derive(Debug)]
pub(super) struct Hooks {
    interface: u32,
    ingress: Vec<(u32, Owner)>,
    has_egress: bool,
}

impl Hooks {
    /// `None` before Linux 6.6, and in a user namespace.
    pub(super) fn read(interface: u32) -> Option<Self> {
        let mut hooks = Self {
            interface,
            ingress: Vec::new(),
            has_egress: false,
        };
        hooks.refresh().ok().map(|()| hooks)
    }

    /// Of the inbound programs and of the outbound ones.
    pub(super) fn owners(&self) -> [Owner; 2] {
        let ingress = self.ingress.iter().map(|&(_, owner)| owner).max();
        let egress = self.has_egress.then_some(Owner::Host);
        [ingress, egress].map(|owner| owner.unwrap_or(Owner::Sidewire))
    }

    /// Looks again, and says whether [`Hooks::owners`] has changed.
    pub(super) fn have_changed(&mut self) -> bool {
        let before = self.owners();
        self.refresh().is_ok() && self.owners() != before
    }

    fn refresh(&mut self) -> Result<(), Errno> {
        let mut room = [0; MOST_PROGRAMS];
        self.has_egress = !programs(self.interface, BPF_TCX_EGRESS, &mut room)?.is_empty();
        let present = programs(self.interface, BPF_TCX_INGRESS, &mut room)?;
        self.ingress.retain(|(id, _)| present.contains(id));
        for &id in present {
            if self.ingress.iter().all(|known| known.0 != id) {
                self.ingress.push((id, owner_of(id)));
            }
        }
        Ok(())
    }
}

fn owner_of(id: u32) -> Owner {
    if OWN.iter().any(|own| own.load(Relaxed) == id) {
        return Owner::Sidewire;
    }
    // SAFETY: the argument holds no pointer, and the result is a descriptor that nobody else has.
    let program = unsafe {
        bpf(BPF_PROG_GET_FD_BY_ID, &mut [id, 0, 0]).map(|fd| OwnedFd::from_raw_fd(fd as RawFd))
    };
    match program.and_then(|program| describe(program.as_fd())) {
        // One that has gone meanwhile filters nothing.
        Ok((_, PROGRAM_NAME)) | Err(Errno::NOENT) => Owner::Sidewire,
        Ok(_) => Owner::Host,
        Err(_) => Owner::Unknown,
    }
}

/// The program's id and name.
fn describe(program: BorrowedFd<'_>) -> Result<(u32, [u8; 16]), Errno> {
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

fn programs(interface: u32, hook: u32, room: &mut [u32; MOST_PROGRAMS]) -> Result<&[u32], Errno> {
    #[repr(C)]
    struct Query {
        interface: u32,
        hook: u32,
        flags: [u32; 2],
        ids: *mut u32,
        count: u32,
        rest: [u32; 9],
    }
    let mut query = Query {
        interface,
        hook,
        flags: [0; _],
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
unsafe fn bpf<T>(command: usize, arguments: &mut T) -> Result<usize, Errno> {
    let address = std::ptr::from_mut(arguments).expose_provenance();
    // SAFETY: the caller's promise.
    unsafe { crate::system_call(libc::SYS_bpf, [command, address, size_of::<T>(), 0, 0, 0]) }
}
