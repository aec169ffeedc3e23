//! The one path by which every export reaches either the runtime or the C library.

use std::ffi::{CStr, c_int, c_long, c_void};
use std::ptr;
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::Relaxed;

use sidewire_runtime::calls::{self, numbered::Call};
use sidewire_runtime::{Errno, Outcome, Stop};

/// Declares `NEXT`, and has it resolved when the library is loaded.
macro_rules! next_symbol {
    ($name:ident) => {
        static NEXT: $crate::hook::Next = $crate::hook::Next::new(concat!(stringify!($name), "\0"));

        #[used]
        #[unsafe(link_section = ".init_array")]
        static RESOLVE: extern "C" fn() = {
            extern "C" fn resolve() {
                NEXT.resolve();
            }
            resolve
        };
    };
}

/// Defines exports. In each body, the named macro makes the same call in the next library.
///
/// Other libraries' constructors run before ours, and `dlsym` is not safe inside an allocator's
/// start-up. A function that an allocator may call names the system call to use until then.
///
/// A variadic function is declared with fixed, word-sized parameters. That is the same call on
/// x86-64 and AArch64 Linux.
macro_rules! wrap {
    ($(fn $name:ident($($argument:ident: $kind:ty),*) -> $result:ty $([$number:ident $(, $prefix:expr)?])? = |$next:ident| $body:expr;)*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name($($argument: $kind),*) -> $result {
            type Function = unsafe extern "C" fn($($kind),*) -> $result;
            next_symbol!($name);

            #[cold]
            #[inline(never)]
            #[allow(unreachable_code)]
            unsafe extern "C" fn early($($argument: $kind),*) -> $result {
                let _words: [usize; _] = [$($argument as usize),*];
                $(
                    let words = [$($prefix as usize,)?].into_iter().chain(_words);
                    // SAFETY: these are the program's arguments for this call.
                    return unsafe { $crate::hook::raw(libc::$number, words) } as $result;
                )?
                // SAFETY: the symbol is this function in the next library.
                match unsafe { std::mem::transmute::<*mut std::ffi::c_void, Option<Function>>(NEXT.resolve()) } {
                    // SAFETY: these are the program's arguments for this call.
                    Some(function) => unsafe { function($($argument),*) },
                    None => $crate::hook::fail(sidewire_runtime::Errno::NOSYS),
                }
            }

            /// # Safety
            /// As for the C function.
            #[inline(always)]
            unsafe fn next($($argument: $kind),*) -> $result {
                // SAFETY: the symbol is this function in the next library.
                unsafe {
                    let function = std::mem::transmute::<*mut std::ffi::c_void, Option<Function>>(NEXT.get());
                    function.unwrap_or(early)($($argument),*)
                }
            }

            // SAFETY: the body gets the program's arguments, whose pointers are valid for this C
            // function, and so for its handler in `calls` and for the next library.
            #[allow(unused_unsafe, unused_macros, unused_variables)]
            unsafe {
                macro_rules! $next {
                    () => { next($($argument),*) };
                }
                $body
            }
        }
    )*};
}

/// Defines exports that are a row of the runtime's table, with these words for arguments. If the
/// row's guard and any further condition do not hold, they jump to the next library, leaving no
/// frame behind.
macro_rules! hook {
    ($(fn $name:ident($($argument:ident: $kind:ty),*) -> $result:ty $([$number:ident])? = $row:ident($($word:expr),*) $(if $condition:expr)?;)*) => {$(
        wrap! {
            fn $name($($argument: $kind),*) -> $result $([$number])? = |real| {
                use sidewire_runtime::calls::numbered::{$row, Call, words};

                #[inline(never)]
                unsafe extern "C" fn ours($($argument: $kind),*) -> $result {
                    // SAFETY: the program's arguments are valid for the C function, and so for
                    // the row's handler and for the next library.
                    unsafe {
                        let real = move || $crate::hook::Returned::checked(next($($argument),*));
                        $crate::hook::finish::<$row, _>(
                            #[inline(always)]
                            move || $row::handle(words([$($word as usize),*]), real),
                            move || next($($argument),*),
                        )
                    }
                }
                if $($condition &&)? $row::is_ours(words([$($word as usize),*])) {
                    ours($($argument),*)
                } else {
                    real!()
                }
            };
        }
    )*};
}

/// A function in the libraries that were loaded after ours.
pub(crate) struct Next {
    name: &'static CStr,
    address: AtomicPtr<c_void>,
}

impl Next {
    pub(crate) const fn new(name: &'static str) -> Self {
        let Ok(name) = CStr::from_bytes_with_nul(name.as_bytes()) else {
            panic!("the name must end in a zero");
        };
        Self {
            name,
            address: AtomicPtr::new(ptr::null_mut()),
        }
    }

    /// Null until it is resolved.
    #[inline]
    pub(crate) fn get(&self) -> *mut c_void {
        self.address.load(Relaxed)
    }

    /// For a call that may come from an allocator as it starts, where `dlsym` is not safe.
    pub(crate) fn get_or_find(&self) -> *mut c_void {
        (Some(self.get()).filter(|it| !it.is_null()))
            .or_else(|| crate::objects::Object::next_symbol(self.name.to_bytes()))
            .unwrap_or_else(|| self.resolve())
    }

    pub(crate) fn resolve(&self) -> *mut c_void {
        // SAFETY: the name is a C string. `dlerror` keeps a failure from the program.
        let address = unsafe {
            let address = crate::look_up::next_function(self.name.as_ptr());
            if address.is_null() {
                libc::dlerror();
            }
            address
        };
        self.address.store(address, Relaxed);
        address
    }
}

/// What a C function returns.
pub(crate) trait Returned: Sized {
    const FAILURE: Self;

    fn from_word(word: usize) -> Self;

    fn word(self) -> usize;

    /// The result of a call in the next library.
    fn checked(self) -> Result<usize, Errno> {
        match self.word() {
            // SAFETY: every thread has an `errno`.
            usize::MAX => Err(Errno::from_raw_os_error(unsafe {
                *libc::__errno_location()
            })),
            word => Ok(word),
        }
    }
}

macro_rules! returned {
    ($($kind:ty = $failure:expr),*) => {$(
        impl Returned for $kind {
            const FAILURE: Self = $failure;

            #[inline(always)]
            fn from_word(word: usize) -> Self {
                word as Self
            }

            fn word(self) -> usize {
                self as usize
            }
        }
    )*};
}
returned!(c_int = -1, c_long = -1, isize = -1, usize = usize::MAX, *mut libc::FILE = ptr::null_mut());

impl Returned for () {
    const FAILURE: Self = ();

    fn from_word(_: usize) {}

    fn word(self) -> usize {
        0
    }
}

/// Sets `errno`. Call it last, since anything else may overwrite that.
#[cold]
pub(crate) fn fail<R: Returned>(errno: Errno) -> R {
    // SAFETY: every thread has an `errno`.
    unsafe { *libc::__errno_location() = errno.raw_os_error() };
    R::FAILURE
}

/// Makes a call, and gives its C result.
#[inline(always)]
pub(crate) fn finish<C: Call, R: Returned>(
    ours: impl Fn() -> Outcome<usize>,
    next: impl FnOnce() -> R,
) -> R {
    match attempt::<C>(&ours) {
        Ok(word) => R::from_word(word),
        Err(stop) => finish_stopped::<C, R>(stop, (ours, next)),
    }
}

#[inline(always)]
fn attempt<C: Call>(ours: &impl Fn() -> Outcome<usize>) -> Outcome<usize> {
    if C::IS_CANCELLATION_POINT {
        calls::cancellation_point();
    }
    ours()
}

/// The retry loop is kept out of [`finish`]. Around the first attempt, it would make the compiler
/// hoist the set-up of every branch onto the fast path.
#[inline(never)]
fn finish_stopped<C: Call, R: Returned>(
    mut stop: Stop,
    (ours, next): (impl Fn() -> Outcome<usize>, impl FnOnce() -> R),
) -> R {
    loop {
        match stop {
            Stop::Errno(errno) => return fail(errno),
            Stop::Kernel => return next(),
            Stop::KernelForNow(_) | Stop::KernelLocally(_) => {
                return (next(), calls::end_kernel_call(stop)).0;
            }
            Stop::Restart => match attempt::<C>(&ours) {
                Ok(word) => return R::from_word(word),
                Err(next_stop) => stop = next_stop,
            },
        }
    }
}

/// # Safety
/// The arguments must be valid for the system call.
pub(crate) unsafe fn raw(number: c_long, mut words: impl Iterator<Item = usize>) -> isize {
    let arguments = std::array::from_fn(|_| words.next().unwrap_or(0));
    // SAFETY: `words` are the program's arguments for call `number`, which ignores the zeros after.
    unsafe { sidewire_runtime::system_call(number, arguments) }
        .map_or_else(fail, |result| result as isize)
}
