//! Living under the sanitizers and valgrind, which see some of what we do and not the rest.

use std::ffi::{CStr, OsStr, c_char, c_void};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::OnceLock;

use libc::{c_int, pthread_attr_t, pthread_t};
use sidewire_control::{REPLACED, SanitizerSymbols, Unavailable};
use sidewire_sys::valgrind;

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

/// Finds a sanitizer's functions, be it a library or a part of the program.
struct Finder(SanitizerSymbols);

impl Finder {
    fn new() -> Self {
        let is_replaced =
            look_up(libc::RTLD_NEXT, c"pthread_create") != libc::pthread_create as *mut c_void;
        let read = || SanitizerSymbols::read(program());
        Self(is_replaced.then(read).flatten().unwrap_or_default())
    }

    /// Null if there is none.
    fn function(&self, name: &CStr) -> *mut c_void {
        match (self.0.address(&name.to_string_lossy())).zip(self.0.address(REPLACED)) {
            Some((wanted, known)) => (libc::pthread_create as *mut c_void)
                .wrapping_byte_add(wanted.wrapping_sub(known) as usize),
            // It would not use a library's function of that name, such as our default options.
            None if self.0.is_linked_in() => std::ptr::null_mut(),
            None => look_up(libc::RTLD_DEFAULT, name),
        }
    }

    /// ThreadSanitizer ends the child of a threaded `fork` if it starts a thread, and our thread
    /// makes every `fork` a threaded one.
    fn dies_after_fork(&self) -> bool {
        let function = self.function(c"__tsan_default_options");
        // SAFETY: the function has that type, and gives a C string or null.
        let defaults = unsafe {
            std::mem::transmute::<*mut c_void, Option<extern "C" fn() -> *const c_char>>(function)
                .map(|function| function())
                .filter(|text| !text.is_null())
                .map(|text| CStr::from_ptr(text).to_string_lossy())
        };
        let chosen = std::env::var("TSAN_OPTIONS").unwrap_or_default();
        let last = ([&*defaults.unwrap_or_default(), &chosen].iter())
            .flat_map(|options| options.split([' ', ',', ':', '\t', '\r', '\n']))
            .filter_map(|option| option.strip_prefix("die_after_fork="))
            .map(|value| !matches!(value, "0" | "no" | "false"))
            .next_back();
        last.unwrap_or(true)
    }
}

/// `/proc` names the loader, if that was given the program as its argument.
fn program() -> &'static Path {
    // SAFETY: the loader has then made this entry the program's path, which lasts.
    unsafe {
        let name = libc::getauxval(libc::AT_EXECFN) as *const c_char;
        match libc::getauxval(libc::AT_BASE) == 0 && !name.is_null() {
            true => OsStr::from_bytes(CStr::from_ptr(name).to_bytes()).as_ref(),
            false => "/proc/self/exe".as_ref(),
        }
    }
}

fn look_up(library: *mut c_void, name: &CStr) -> *mut c_void {
    // SAFETY: the name is a C string, and the handle is an `RTLD_*` one or from `dlopen`.
    unsafe {
        let address = libc::dlsym(library, name.as_ptr());
        libc::dlerror();
        address
    }
}

/// ThreadSanitizer serves every library's thread-locals, but nothing has started it yet if it is only
/// preloaded. Starting it twice does no harm.
pub fn start_thread_sanitizer() {
    let start = look_up(libc::RTLD_DEFAULT, c"__tsan_init");
    // SAFETY: the function has that type.
    let start = unsafe { std::mem::transmute::<*mut c_void, Option<extern "C" fn()>>(start) };
    start.into_iter().for_each(|start| start());
}

/// Fails if a sanitizer would object to us. For the start, since it takes the loader's lock.
pub(crate) fn find() -> Result<(), Unavailable> {
    // Compiled with the sanitizer, we are checked like the program. Hints would hide our own races.
    if option_env!("TEST_INSTRUMENTED").is_some() {
        return Ok(());
    }
    let finder = Finder::new();
    if !finder.function(c"__lsan_do_leak_check").is_null() {
        UNWATCHED_CREATE.get_or_init(plain_thread_creator);
    }
    // SAFETY: the names are of functions of that type.
    let annotation = |name| unsafe {
        std::mem::transmute::<*mut c_void, Option<Annotation>>(finder.function(name))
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
    if finder.0.is_stripped() {
        return Err(Unavailable::StrippedSanitizer);
    } else if sanitizer.is_some() && finder.dies_after_fork() {
        return Err(Unavailable::ThreadSanitizer);
    }
    Ok(())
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
static UNWATCHED_CREATE: OnceLock<Create> = OnceLock::new();

pub(super) fn thread_creator() -> Create {
    (UNWATCHED_CREATE.get().copied()).unwrap_or(libc::pthread_create)
}

fn plain_thread_creator() -> Create {
    // SAFETY: the name is a C string, and the function has that type.
    unsafe {
        // Before glibc 2.34 the function is libpthread's. A look-up there goes on to the C library.
        let open = |name: &CStr| libc::dlopen(name.as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD);
        let threads = Some(open(c"libpthread.so.0")).filter(|it| !it.is_null());
        let library = threads.unwrap_or_else(|| open(c"libc.so.6"));
        std::mem::transmute::<*mut c_void, Option<Create>>(look_up(library, c"pthread_create"))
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

/// The same for the heap's lock, by which a block passes from one thread to the next.
#[inline]
pub(crate) fn note_heap_lock(is_taken: bool) {
    static NAME: u8 = 0;
    if let Some(checkers) = CHECKERS.get() {
        checkers.tell_sanitizer((&raw const NAME).cast(), is_taken);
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
    fn tell_sanitizer(&self, lock: *const c_void, is_taken: bool) {
        if let Some([acquire, release]) = self.sanitizer {
            // SAFETY: the address is only a name.
            unsafe { (if is_taken { acquire } else { release })(lock) };
        }
    }

    #[cold]
    fn tell(&self, is_taken: bool) {
        self.tell_sanitizer((&raw const CHECKERS).cast(), is_taken);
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
