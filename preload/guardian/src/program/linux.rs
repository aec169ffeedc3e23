//! What a program without a C library needs: an entry point, system calls and memory.

use core::arch::{asm, naked_asm};
use core::mem::MaybeUninit;

pub(crate) const fn number(x86_64: usize, aarch64: usize) -> usize {
    if cfg!(target_arch = "x86_64") {
        x86_64
    } else {
        aarch64
    }
}

pub(crate) const READ: usize = number(0, 63);
pub(crate) const CLOSE: usize = number(3, 57);
const LSEEK: usize = number(8, 62);
const MMAP: usize = number(9, 222);
pub(crate) const IOCTL: usize = number(16, 29);
pub(crate) const GETPID: usize = number(39, 172);
pub(crate) const SOCKET: usize = number(41, 198);
pub(crate) const CONNECT: usize = number(42, 203);
pub(crate) const SENDTO: usize = number(44, 206);
pub(crate) const RECVMSG: usize = number(47, 212);
pub(crate) const SHUTDOWN: usize = number(48, 210);
pub(crate) const BIND: usize = number(49, 200);
pub(crate) const LISTEN: usize = number(50, 201);
pub(crate) const GETSOCKNAME: usize = number(51, 204);
pub(crate) const GETPEERNAME: usize = number(52, 205);
pub(crate) const SETSOCKOPT: usize = number(54, 208);
pub(crate) const GETSOCKOPT: usize = number(55, 209);
pub(crate) const CLONE: usize = number(56, 220);
pub(crate) const WAIT4: usize = number(61, 260);
pub(crate) const CAPGET: usize = number(125, 90);
pub(crate) const CAPSET: usize = number(126, 91);
pub(crate) const PRCTL: usize = number(157, 167);
const CLOCK_GETTIME: usize = number(228, 113);
const EXIT_GROUP: usize = number(231, 94);
const PPOLL: usize = number(271, 73);
pub(crate) const PRLIMIT: usize = number(302, 261);
pub(crate) const PIDFD_OPEN: usize = 434;

pub(crate) type Errno = isize;
pub(crate) const EINTR: Errno = 4;
pub(crate) const EMFILE: Errno = 24;
pub(crate) const EADDRINUSE: Errno = 98;
pub(crate) const EADDRNOTAVAIL: Errno = 99;
pub(crate) const EINPROGRESS: Errno = 115;

/// # Safety
/// The arguments must be valid for the call.
pub(crate) unsafe fn call<const N: usize>(
    number: usize,
    given: [usize; N],
) -> Result<usize, Errno> {
    let word = |index: usize| given.get(index).copied().unwrap_or(0);
    let result: isize;
    // SAFETY: these are the registers of Linux's calling convention.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        asm!("syscall", inlateout("rax") number => result, in("rdi") word(0), in("rsi") word(1),
            in("rdx") word(2), in("r10") word(3), in("r8") word(4), in("r9") word(5),
            lateout("rcx") _, lateout("r11") _, options(nostack));
        #[cfg(target_arch = "aarch64")]
        asm!("svc 0", in("x8") number, inlateout("x0") word(0) => result, in("x1") word(1),
            in("x2") word(2), in("x3") word(3), in("x4") word(4), in("x5") word(5),
            options(nostack));
    }
    usize::try_from(result).map_err(|_| -result)
}

pub(crate) fn exit(status: usize) -> ! {
    loop {
        // SAFETY: the call takes no pointer.
        let _ = unsafe { call(EXIT_GROUP, [status]) };
    }
}

/// The monotonic clock, in milliseconds.
pub(crate) fn now() -> u64 {
    let mut time = [0_u64; 2];
    // SAFETY: the kernel writes a `timespec`.
    let _ = unsafe { call(CLOCK_GETTIME, [1, time.as_mut_ptr() as _]) };
    time[0] * 1000 + time[1] / 1_000_000
}

/// `struct pollfd`
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct Awaited(i32, i16, i16);

impl Awaited {
    pub(crate) fn input(fd: Option<usize>) -> Self {
        Self(fd.map_or(-1, |fd| fd as i32), 1, 0)
    }
}

/// Sleeps until one of them has input, and says whether it has.
pub(crate) fn sleep(list: &mut [Awaited], milliseconds: u64) -> bool {
    let mut time = [milliseconds / 1000, milliseconds % 1000 * 1_000_000];
    let arguments = [list.as_mut_ptr() as _, list.len(), time.as_mut_ptr() as _];
    // SAFETY: the kernel writes to the list and to a `timespec`.
    matches!(unsafe { call(PPOLL, arguments) }, Ok(1..))
}

/// All of a file that nobody changes any more.
pub(crate) fn map(fd: usize) -> &'static [u8] {
    const SEEK_END: usize = 2;
    // Readable and shared.
    // SAFETY: the kernel chooses the address, and the mapping is never removed.
    unsafe {
        let length = call(LSEEK, [fd, 0, SEEK_END]).unwrap_or(0);
        call(MMAP, [0, length, 1, 1, fd, 0])
            .map_or(&[], |start| core::slice::from_raw_parts(start as _, length))
    }
}

/// `count` values, in memory of their own.
pub(crate) fn allocate<T>(count: usize, mut make: impl FnMut() -> T) -> &'static mut [T] {
    // Writable, private and anonymous.
    // SAFETY: the kernel chooses the address, and every value is written before it is given out.
    unsafe {
        let Ok(start) = call(MMAP, [0, count * size_of::<T>(), 3, 0x22, usize::MAX, 0]) else {
            return &mut [];
        };
        let room = core::slice::from_raw_parts_mut(start as *mut MaybeUninit<T>, count);
        room.iter_mut().for_each(|it| _ = it.write(make()));
        core::slice::from_raw_parts_mut(start as _, count)
    }
}

#[unsafe(no_mangle)]
#[unsafe(naked)]
extern "C" fn _start() -> ! {
    #[cfg(target_arch = "x86_64")]
    naked_asm!("call {}", sym crate::main);
    #[cfg(target_arch = "aarch64")]
    naked_asm!("bl {}", sym crate::main);
}

#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    exit(1)
}

// The compiler calls these. Volatile accesses keep it from turning their loops into such calls.

#[unsafe(no_mangle)]
unsafe extern "C" fn memset(to: *mut u8, byte: i32, length: usize) -> *mut u8 {
    // SAFETY: the caller gives `length` writable bytes.
    (0..length).for_each(|index| unsafe { to.add(index).write_volatile(byte as u8) });
    to
}

#[unsafe(no_mangle)]
unsafe extern "C" fn memcpy(to: *mut u8, from: *const u8, length: usize) -> *mut u8 {
    // SAFETY: the caller gives `length` bytes to read, and as many to write.
    (0..length).for_each(|index| unsafe { to.add(index).write_volatile(*from.add(index)) });
    to
}

#[unsafe(no_mangle)]
unsafe extern "C" fn bcmp(left: *const u8, right: *const u8, length: usize) -> i32 {
    // SAFETY: the caller gives `length` bytes to read at each.
    let differs = |index| unsafe { left.add(index).read_volatile() != *right.add(index) };
    (0..length).any(differs).into()
}
