//! System calls that no preloaded library can see.

use elf::ElfBytes;
use elf::endian::NativeEndian;
use std::ffi::{CStr, c_long, c_void};
use std::sync::LazyLock;

type Function = unsafe extern "C" fn(c_long, ...) -> c_long;

/// The C library's own `syscall`. `dlsym` would give the preloaded one, and an instruction of this
/// program's would be found and redirected.
static REAL: LazyLock<Function> = LazyLock::new(|| {
    // SAFETY: all zeros is a description, which the loader fills with a C string and an address.
    let (path, base) = unsafe {
        let mut library: libc::Dl_info = std::mem::zeroed();
        let inside = libc::gnu_get_libc_version().cast();
        assert_ne!(libc::dladdr(inside, &mut library), 0);
        (CStr::from_ptr(library.dli_fname), library.dli_fbase)
    };
    let file = std::fs::read(path.to_str().unwrap()).unwrap();
    let file = ElfBytes::<NativeEndian>::minimal_parse(&file).unwrap();
    let (symbols, names) = file.dynamic_symbol_table().unwrap().unwrap();
    let is_it = |it: &elf::symbol::Symbol| names.get(it.st_name as usize).unwrap() == "syscall";
    let offset = symbols.iter().find(is_it).unwrap().st_value as usize;
    // SAFETY: that is the function's address and type.
    unsafe { std::mem::transmute::<*mut c_void, Function>(base.wrapping_byte_add(offset)) }
});

/// Gives the kernel's result, which for an error is its negated number. `errno` stays as it is.
///
/// # Safety
/// The arguments must suit the system call.
pub unsafe fn unseen_call(number: c_long, given: &[usize]) -> i64 {
    let [a, b, c, d, e, f] = std::array::from_fn(|index| given.get(index).copied().unwrap_or(0));
    // SAFETY: it only makes call `number`, with the arguments given. Every thread has an `errno`.
    unsafe {
        let (errno, before) = (libc::__errno_location(), *libc::__errno_location());
        let result = REAL(number, a, b, c, d, e, f);
        match (result, errno.replace(before)) {
            (-1, error) => -i64::from(error),
            _ => result,
        }
    }
}
