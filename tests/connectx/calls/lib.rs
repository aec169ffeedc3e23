//! Preloaded, or linked into a test, this stands where the kernel's character device would. It
//! knows nothing of the commands: it only passes them to the device.
//!
//! `ioctl` and `mmap` need no stand-in. A context is a regular file, so every `ioctl` gives
//! `ENOTTY`, at which libibverbs uses `write`, and its pages lie where the provider maps them.

// Each function has the contract of its namesake in the C library.
#![allow(clippy::missing_safety_doc)]

use std::ffi::{CStr, CString, c_char, c_int, c_uint, c_void};
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::sync::atomic::{AtomicI32, AtomicPtr, AtomicU32};
use std::time::{Duration, Instant};

use sidewire_connectx::protocol::{
    self, CONTEXTS, Call, FILE_MODE, LOG, NODE, PENDING, SHARED_RINGS,
};

const LONGEST_WAIT: Duration = Duration::from_secs(60);
const LONGEST_RING: usize = 4 << 20;

/// The next definition of a function that this library also has.
macro_rules! next {
    ($name:literal, $kind:ty) => {{
        static FOUND: AtomicPtr<c_void> = AtomicPtr::new(std::ptr::null_mut());
        if FOUND.load(Relaxed).is_null() {
            FOUND.store(libc::dlsym(libc::RTLD_NEXT, $name.as_ptr()), Relaxed);
        }
        std::mem::transmute::<*mut c_void, $kind>(FOUND.load(Relaxed))
    }};
}

fn fail(errno: c_int) -> c_int {
    // SAFETY: each thread has an `errno`.
    unsafe { *libc::__errno_location() = errno };
    -1
}

/// A test that links this library may also run on a real device, which has the same node.
fn is_emulated() -> bool {
    std::path::Path::new(CONTEXTS).exists()
}

unsafe fn is_node(path: *const c_char) -> bool {
    // SAFETY: a path is a C string.
    !path.is_null() && unsafe { CStr::from_ptr(path) } == NODE && is_emulated()
}

fn is_context(status: &libc::stat64) -> bool {
    status.st_mode == libc::S_IFREG | FILE_MODE && status.st_size as u64 >= LOG
}

fn contexts(name: &str) -> CString {
    CString::new(format!("{CONTEXTS}/{name}")).expect("no zero byte")
}

/// Each opening of the node makes a file. Only a call with `O_CREAT` has a mode to pass on.
#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn open(path: *const c_char, flags: c_int, mode: c_uint) -> c_int {
    static OPENED: AtomicU32 = AtomicU32::new(0);
    // SAFETY: the arguments are the caller's, or a path and a descriptor of ours.
    unsafe {
        let open = next!(
            c"open",
            unsafe extern "C-unwind" fn(*const c_char, c_int, ...) -> c_int
        );
        if !is_node(path) {
            return open(path, flags, mode);
        }
        loop {
            let name = format!("{}-{}", libc::getpid(), OPENED.fetch_add(1, Relaxed));
            let flags = flags | libc::O_CREAT | libc::O_EXCL | libc::O_APPEND;
            let fd = open(contexts(&name).as_ptr(), flags, FILE_MODE);
            if fd >= 0 {
                libc::ftruncate(fd, LOG as i64);
            }
            // The program before an `exec` may have used the name.
            if fd >= 0 || *libc::__errno_location() != libc::EEXIST {
                return fd;
            }
        }
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn stat(path: *const c_char, status: *mut libc::stat64) -> c_int {
    // SAFETY: the arguments are the caller's.
    unsafe {
        match is_node(path) {
            true => libc::stat64(contexts("").as_ptr(), status),
            false => libc::stat64(path, status),
        }
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn fstat(fd: c_int, status: *mut libc::stat64) -> c_int {
    // SAFETY: the arguments are the caller's, and a call that succeeds has filled the status.
    unsafe {
        let result = libc::fstat64(fd, status);
        if result == 0 && is_context(&*status) {
            (*status).st_mode = libc::S_IFCHR | 0o666;
            (*status).st_rdev = libc::makedev(protocol::MAJOR, protocol::MINOR);
        }
        result
    }
}

/// Where the kernel lists RDMA devices by netlink, libibverbs would not look in sysfs.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn socket(family: c_int, kind: c_int, protocol: c_int) -> c_int {
    if (family, protocol) == (libc::AF_NETLINK, libc::NETLINK_RDMA) && is_emulated() {
        return fail(libc::EPROTONOSUPPORT);
    }
    // SAFETY: the arguments are plain numbers.
    unsafe {
        next!(
            c"socket",
            unsafe extern "C" fn(c_int, c_int, c_int) -> c_int
        )(family, kind, protocol)
    }
}

/// The provider takes whole pages for a ring.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn posix_memalign(
    start: *mut *mut c_void,
    align: usize,
    size: usize,
) -> c_int {
    // SAFETY: the arguments are the caller's. The pages that are replaced are new, and hold nothing.
    unsafe {
        let allocate = next!(
            c"posix_memalign",
            unsafe extern "C" fn(*mut *mut c_void, usize, usize) -> c_int
        );
        let code = allocate(start, align, size);
        let is_ring = align == 4096 && size.is_multiple_of(align) && size <= LONGEST_RING;
        if code == 0 && is_ring && std::env::var_os(SHARED_RINGS).is_some() {
            let flags = libc::MAP_FIXED | libc::MAP_SHARED | libc::MAP_ANONYMOUS;
            libc::mmap(
                *start,
                size,
                libc::PROT_READ | libc::PROT_WRITE,
                flags,
                -1,
                0,
            );
        }
        code
    }
}

type Write = unsafe extern "C-unwind" fn(c_int, *const c_void, usize) -> isize;

#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn write(fd: c_int, bytes: *const c_void, length: usize) -> isize {
    // SAFETY: the arguments are the caller's, and only libibverbs writes to a context.
    unsafe {
        let write = next!(c"write", Write);
        let (errno, mut status) = (*libc::__errno_location(), std::mem::zeroed());
        if libc::fstat64(fd, &mut status) != 0 || !is_context(&status) {
            *libc::__errno_location() = errno;
            return write(fd, bytes, length);
        }
        match command(write, fd, bytes, length) {
            0 => length as isize,
            errno => fail(errno) as isize,
        }
    }
}

/// Appends the call to the context's file, waits for the device, and gives an errno or 0.
unsafe fn command(write: Write, fd: c_int, bytes: *const c_void, length: usize) -> c_int {
    let (result, mut pipe) = (AtomicI32::new(PENDING), [-1; 2]);
    // SAFETY: a command starts with its number, and the descriptors that are closed are ours.
    unsafe {
        if protocol::gives_a_descriptor(bytes.cast::<u32>().read_unaligned()) {
            if libc::pipe2(pipe.as_mut_ptr(), libc::O_CLOEXEC) != 0 {
                return *libc::__errno_location();
            }
            libc::close(pipe[1]);
        }
        let call = Call {
            thread: libc::gettid(),
            pipe: pipe[0],
            command: bytes.expose_provenance() as u64,
            length: length as u32,
            result: result.as_ptr().expose_provenance() as u64,
        };
        write(fd, call.encode().as_ptr().cast(), Call::LENGTH);
    }
    let start = Instant::now();
    while result.load(Acquire) < 0 {
        assert!(start.elapsed() < LONGEST_WAIT, "the device does not answer");
        std::thread::sleep(Duration::from_micros(20).max(start.elapsed() / 8));
    }
    if result.load(Acquire) != 0 && pipe[0] >= 0 {
        // SAFETY: the pipe is ours, since no answer names it.
        unsafe { libc::close(pipe[0]) };
    }
    result.load(Acquire)
}
