//! The way to the current thread's record.
//!
//! On x86-64, a library's `thread_local!` is reached through `__tls_get_addr`, and stable Rust has no
//! way to ask for anything else. A preloaded library may use the initial-exec model, so one word of
//! that kind holds the record's address. Other architectures use descriptors, which are as quick.

#[cfg(target_arch = "x86_64")]
std::arch::global_asm!(
    ".pushsection .tbss,\"awT\",@nobits",
    ".balign 8",
    ".globl sidewire_thread",
    ".hidden sidewire_thread",
    ".type sidewire_thread,@object",
    "sidewire_thread: .zero 8",
    ".popsection",
);

/// `locate` gives the record's address, which stays the same throughout the thread's life.
#[cfg(target_arch = "x86_64")]
#[inline(always)]
pub(super) fn current<T>(locate: fn() -> *const T) -> *const T {
    #[cold]
    #[inline(never)]
    fn remember<T>(locate: fn() -> *const T) -> *const T {
        let thread = locate();
        // SAFETY: the word is this thread's. A signal handler that comes between stores the same.
        unsafe {
            std::arch::asm!(
                "mov {offset}, qword ptr [rip + sidewire_thread@GOTTPOFF]",
                "mov qword ptr fs:[{offset}], {thread}",
                offset = out(reg) _,
                thread = in(reg) thread,
                options(nostack, preserves_flags),
            );
        }
        thread
    }
    let thread: *const T;
    // SAFETY: it reads this thread's word.
    unsafe {
        std::arch::asm!(
            "mov {thread}, qword ptr [rip + sidewire_thread@GOTTPOFF]",
            "mov {thread}, qword ptr fs:[{thread}]",
            thread = out(reg) thread,
            options(nostack, preserves_flags, readonly),
        );
    }
    match thread.is_null() {
        true => remember(locate),
        false => thread,
    }
}

#[cfg(not(target_arch = "x86_64"))]
#[inline(always)]
pub(super) fn current<T>(locate: fn() -> *const T) -> *const T {
    locate()
}
