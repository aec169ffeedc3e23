//! The `bpf` system call: maps, programs, and the link that attaches one.
//! Each argument is the leading part of a member of `union bpf_attr`.

pub(crate) mod assembler;

use std::ffi::CStr;
use std::marker::PhantomData;
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd, RawFd};

use rustix::io::Errno;
use sidewire_host::firewall::{PROGRAM_NAME, note_own_program};
use sidewire_sys::PrivateFd;
use sidewire_sys::valgrind::unobserved_call;

use self::assembler::Instruction;

const BPF_MAP_CREATE: u32 = 0;
const BPF_MAP_UPDATE_ELEM: u32 = 2;
const BPF_MAP_DELETE_ELEM: u32 = 3;
const BPF_PROG_LOAD: u32 = 5;
const BPF_LINK_CREATE: u32 = 28;
const BPF_LINK_DETACH: u32 = 34;

const BPF_MAP_TYPE_HASH: u32 = 1;
const BPF_MAP_TYPE_PERCPU_ARRAY: u32 = 6;
const BPF_MAP_TYPE_XSKMAP: u32 = 17;
const BPF_F_NO_PREALLOC: u32 = 1;
const BPF_PROG_TYPE_SOCKET_FILTER: u32 = 1;
const BPF_PROG_TYPE_SCHED_CLS: u32 = 3;
const BPF_PROG_TYPE_XDP: u32 = 6;
const BPF_F_XDP_HAS_FRAGS: u32 = 1 << 5;
const BPF_XDP: u32 = 37;
const BPF_TCX_INGRESS: u32 = 46;
/// With no other program named, it means before all of them.
const BPF_F_BEFORE: u32 = 1 << 3;

const LICENSE: &CStr = c"MIT OR Apache-2.0";
/// The verifier gives up with `EAGAIN` whenever a signal is pending.
const LOAD_ATTEMPTS: usize = 64;

/// A map from `N` bytes to a `u32`.
pub(crate) struct Map<const N: usize>(PrivateFd, PhantomData<[u8; N]>);

#[repr(C)]
struct Element {
    map: u64,
    key: u64,
    value: u64,
}

impl<const N: usize> Map<N> {
    /// A hash table, which takes memory for an entry only while it is in use.
    pub(crate) fn hash(capacity: u32) -> Result<Self, Errno> {
        Self::create(BPF_MAP_TYPE_HASH, 4, capacity, BPF_F_NO_PREALLOC)
    }

    fn create(kind: u32, value_size: u32, capacity: u32, flags: u32) -> Result<Self, Errno> {
        let arguments = [kind, N as u32, value_size, capacity, flags];
        // SAFETY: the arguments hold no pointer, and the result is a descriptor.
        unsafe { create(BPF_MAP_CREATE, &arguments) }.map(|fd| Self(fd, PhantomData))
    }

    pub(crate) fn insert(&self, key: &[u8; N], value: u32) -> Result<(), Errno> {
        self.change(BPF_MAP_UPDATE_ELEM, key, Some(&value))
    }

    pub(crate) fn remove(&self, key: &[u8; N]) -> Result<(), Errno> {
        self.change(BPF_MAP_DELETE_ELEM, key, None)
    }

    fn change(&self, command: u32, key: &[u8; N], value: Option<&u32>) -> Result<(), Errno> {
        let element = Element {
            map: self.as_raw_fd() as u64,
            key: key.as_ptr() as u64,
            value: value.map_or(0, |value| std::ptr::from_ref(value) as u64),
        };
        // SAFETY: the key and the value have the sizes that the map was made with.
        unsafe { bpf(command, &element) }.map(drop)
    }
}

/// Eight bytes for each processor, under the key 0, which only programs can read and write.
pub(crate) struct PerProcessor(Map<4>);

impl PerProcessor {
    pub(crate) fn new() -> Result<Self, Errno> {
        Map::create(BPF_MAP_TYPE_PERCPU_ARRAY, 8, 1, 0).map(Self)
    }
}

impl AsRawFd for PerProcessor {
    fn as_raw_fd(&self) -> RawFd {
        self.0.as_raw_fd()
    }
}

impl Map<4> {
    /// An AF_XDP socket for each receive queue.
    pub(crate) fn sockets(queues: u32) -> Result<Self, Errno> {
        Self::create(BPF_MAP_TYPE_XSKMAP, 4, queues, 0)
    }
}

impl<const N: usize> AsRawFd for Map<N> {
    fn as_raw_fd(&self) -> RawFd {
        self.0.as_raw_fd()
    }
}

/// Where an XDP program runs, as `XDP_FLAGS_*`.
#[derive(Clone, Copy)]
pub(crate) enum Hook {
    /// In the kernel's receive path, for a NIC driver without XDP.
    Generic = 1 << 1,
    /// In the NIC's driver.
    Native = 1 << 2,
}

#[derive(Clone, Copy)]
pub(crate) enum Kind {
    Xdp {
        multi_buffer: bool,
    },
    SocketFilter,
    /// For an [`IngressLink`].
    Ingress,
}

/// A program that the verifier has accepted.
pub(crate) struct Program(PrivateFd);

#[repr(C)]
#[derive(Default)]
struct Load {
    kind: u32,
    length: u32,
    instructions: u64,
    license: u64,
    log: [u64; 2],
    kernel_version: u32,
    flags: u32,
    name: [u8; 16],
    offload_interface: u32,
    attach_type: u32,
}

impl Program {
    pub(crate) fn load(instructions: &[Instruction], kind: Kind) -> Result<Self, Errno> {
        let (kind, attach_type, flags) = match kind {
            Kind::Xdp { multi_buffer: true } => (BPF_PROG_TYPE_XDP, BPF_XDP, BPF_F_XDP_HAS_FRAGS),
            Kind::Xdp { .. } => (BPF_PROG_TYPE_XDP, BPF_XDP, 0),
            Kind::SocketFilter => (BPF_PROG_TYPE_SOCKET_FILTER, 0, 0),
            Kind::Ingress => (BPF_PROG_TYPE_SCHED_CLS, 0, 0),
        };
        let arguments = Load {
            kind,
            length: instructions.len() as u32,
            instructions: instructions.as_ptr() as u64,
            license: LICENSE.as_ptr() as u64,
            flags,
            name: PROGRAM_NAME,
            attach_type,
            ..Load::default()
        };
        (0..LOAD_ATTEMPTS)
            // SAFETY: both pointers outlive the call, and the result is a descriptor.
            .map(|_| unsafe { create(BPF_PROG_LOAD, &arguments) })
            .find(|result| !matches!(result, Err(Errno::AGAIN)))
            .unwrap_or(Err(Errno::AGAIN))
            .map(Self)
    }

    /// Attaches an XDP program for as long as the returned link stays open. A link
    /// never replaces another program: it fails with `EBUSY` or `EEXIST`.
    pub(crate) fn attach(&self, interface: u32, hook: Hook) -> Result<PrivateFd, Errno> {
        let arguments = [self.0.as_raw_fd() as u32, interface, BPF_XDP, hook as u32];
        // SAFETY: the arguments hold no pointer, and the result is a descriptor.
        unsafe { create(BPF_LINK_CREATE, &arguments) }
    }
}

impl AsRawFd for Program {
    fn as_raw_fd(&self) -> RawFd {
        self.0.as_raw_fd()
    }
}

/// A program on an interface's tcx hook (Linux 6.6), which comes after packet sockets and before
/// tc's filters and netfilter. The hook is the device's, whatever its name, and holds 63 programs.
pub(crate) struct IngressLink(PrivateFd);

impl AsRawFd for IngressLink {
    fn as_raw_fd(&self) -> RawFd {
        self.0.as_raw_fd()
    }
}

impl IngressLink {
    /// The program's verdicts: to leave the frame to whatever comes next, or to drop it.
    pub(crate) const NEXT: i32 = -1;
    pub(crate) const DROP: i32 = 2;

    /// The program goes first, since one that accepts a frame keeps it from those after it.
    pub(crate) fn new(instructions: &[Instruction], interface: u32) -> Result<Self, Errno> {
        let program = Program::load(instructions, Kind::Ingress)?;
        note_own_program(program.0.as_fd());
        let descriptor = program.as_raw_fd() as u32;
        let arguments = [descriptor, interface, BPF_TCX_INGRESS, BPF_F_BEFORE];
        // SAFETY: the arguments hold no pointer, and the result is a descriptor.
        unsafe { create(BPF_LINK_CREATE, &arguments) }.map(Self)
    }
}

/// Closing the link would do, but a child that is being spawned may hold it open a little longer.
impl Drop for IngressLink {
    fn drop(&mut self) {
        // SAFETY: the argument is no pointer.
        let _ = unsafe { bpf(BPF_LINK_DETACH, &self.0.as_raw_fd()) };
    }
}

/// # Safety
/// As for [`bpf`], and `command` must return a new descriptor.
unsafe fn create<T>(command: u32, arguments: &T) -> Result<PrivateFd, Errno> {
    // SAFETY: the arguments suit the command, whose new descriptor nothing else owns.
    PrivateFd::new(unsafe { OwnedFd::from_raw_fd(bpf(command, arguments)?) })
}

/// # Safety
/// `arguments` must suit `command`, and each pointer in it must be valid.
unsafe fn bpf<T>(command: u32, arguments: &T) -> Result<RawFd, Errno> {
    let address = std::ptr::from_ref(arguments).expose_provenance();
    let arguments = [command as usize, address, size_of::<T>(), 0, 0, 0];
    // SAFETY: the kernel reads just these arguments, and the caller keeps their pointers valid.
    unsafe { unobserved_call(libc::SYS_bpf, arguments) }.map(|result| result as RawFd)
}
