//! Living under ThreadSanitizer and valgrind, which see some of what we do and not the rest.

use std::ffi::c_void;
use std::sync::OnceLock;

use libc::{c_int, pthread_attr_t, pthread_t};
use sidewire_host::valgrind;

type Annotation = unsafe extern "C" fn(*const c_void);

struct Checkers {
    /// ThreadSanitizer's `acquire` and `release`. It sees our copies, but not the lock around them.
    sanitizer: Option<[Annotation; 2]>,
    /// Its hook for a `close` that it does not intercept, which takes the number as a word.
    closing: Option<Annotation>,
    /// Memcheck takes whatever the kernel writes by a call that it does not know for uninitialised.
    valgrind: bool,
}

/// Set only if there are any.
static CHECKERS: OnceLock<Checkers> = OnceLock::new();

pub(crate) fn find() {
    // Later it would take the loader's lock under ours.
    thread_creator();
    // SAFETY: the names are C strings, and functions of that type if they are found.
    let annotation = |name: &std::ffi::CStr| unsafe {
        let address = libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr());
        libc::dlerror();
        std::mem::transmute::<*mut c_void, Option<Annotation>>(address)
    };
    let sanitizer =
        annotation(c"__tsan_acquire").and_then(|it| Some([it, annotation(c"__tsan_release")?]));
    // The tools that only count, such as callgrind, preload nothing of their own.
    let preloaded = || std::env::var("LD_PRELOAD").unwrap_or_default();
    let valgrind = valgrind::is_running() && preloaded().matches("vgpreload_").count() > 1;
    if sanitizer.is_some() || valgrind {
        super::stacks::ask_for_care();
        CHECKERS.get_or_init(|| Checkers {
            sanitizer,
            closing: sanitizer.and(annotation(c"__sanitizer_syscall_pre_impl_close")),
            valgrind,
        });
    }
}

pub fn has_thread_sanitizer() -> bool {
    CHECKERS.get().is_some_and(|it| it.sanitizer.is_some())
}

/// ThreadSanitizer puts a handler off until the end of the next C function that it intercepts.
pub(super) fn run_pending_handlers() {
    if has_thread_sanitizer() {
        // SAFETY: it is a C string.
        std::hint::black_box(unsafe { libc::strlen(std::hint::black_box(c"".as_ptr())) });
    }
}

pub(super) type Start = extern "C" fn(*mut c_void) -> *mut c_void;
type Create =
    unsafe extern "C" fn(*mut pthread_t, *const pthread_attr_t, Start, *mut c_void) -> c_int;

/// LeakSanitizer warns in the child of a `fork` of each thread that it knew in the parent, so it
/// must not hear of ours.
pub(crate) fn thread_creator() -> Create {
    static CREATE: OnceLock<Create> = OnceLock::new();
    *CREATE.get_or_init(find_thread_creator)
}

fn find_thread_creator() -> Create {
    // SAFETY: the names are C strings, and the function has that type.
    unsafe {
        let has_leak_check =
            !libc::dlsym(libc::RTLD_DEFAULT, c"__lsan_do_leak_check".as_ptr()).is_null();
        let own = has_leak_check.then(|| {
            let library = libc::dlopen(c"libc.so.6".as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD);
            libc::dlsym(library, c"pthread_create".as_ptr())
        });
        libc::dlerror();
        std::mem::transmute::<*mut c_void, Option<Create>>(own.unwrap_or_default())
            .unwrap_or(libc::pthread_create)
    }
}

/// For just after the lock is taken, and just before it is given up.
#[inline]
pub(crate) fn note_lock(is_taken: bool) {
    if let Some(checkers) = CHECKERS.get() {
        checkers.tell(is_taken);
    }
}

/// ThreadSanitizer would take the next descriptor of that number for a race with this one.
pub(crate) fn note_closing(fd: c_int) {
    if let Some(closing) = CHECKERS.get().and_then(|it| it.closing) {
        // SAFETY: it only notes the number.
        unsafe { closing(std::ptr::without_provenance(fd as usize)) };
    }
}

impl Checkers {
    #[cold]
    fn tell(&self, is_taken: bool) {
        if let Some([acquire, release]) = self.sanitizer {
            // SAFETY: the address is only a name.
            unsafe { (if is_taken { acquire } else { release })((&raw const CHECKERS).cast()) };
        }
        if self.valgrind {
            valgrind::hold_reports(is_taken);
        }
    }
}

/// The C library points into the middle of a thread's table of thread-locals, so that memcheck
/// calls it "possibly lost" if the thread is still there at the end.
pub(crate) fn keep_this_thread_reachable() {
    static TABLE: OnceLock<usize> = OnceLock::new();
    if valgrind::is_running() {
        let table: usize;
        // SAFETY: it reads a word of the thread's control block.
        unsafe {
            #[cfg(target_arch = "x86_64")]
            std::arch::asm!("mov {}, fs:[8]", out(reg) table);
            #[cfg(target_arch = "aarch64")]
            std::arch::asm!("mrs {0}, tpidr_el0", "ldr {0}, [{0}]", out(reg) table);
        }
        std::hint::black_box(TABLE.get_or_init(|| table - 2 * size_of::<usize>()));
    }
}
