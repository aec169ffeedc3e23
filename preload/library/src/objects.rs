//! The loader's list of objects, and their dynamic symbols.
//!
//! Whoever replaces `malloc`, `strlen` or `memcmp` calls `dlsym` before its replacement works. So
//! finding a symbol allocates nothing and uses no string function, which rules out the `elf` crate's
//! hash tables.

use std::ffi::{c_char, c_int, c_void};
use std::iter::successors;
use std::mem::MaybeUninit;
use std::ptr::{self, NonNull};
use std::slice;
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use elf::abi;
use elf::dynamic::Elf64_Dyn;
use elf::hash::{gnu_hash, sysv_hash};
use elf::symbol::Elf64_Sym;

const RTLD_DL_LINKMAP: c_int = 2;

/// The public part of `struct link_map`.
#[repr(C)]
struct LinkMap {
    base: usize,
    path: *const c_char,
    dynamic: *const Elf64_Dyn,
    next: Option<Object>,
    previous: Option<Object>,
}

/// Valid while it is loaded. Those up to the C library always are. The list beyond may be walked
/// only under the loader's lock.
#[derive(Clone, Copy, PartialEq)]
#[repr(transparent)]
pub(crate) struct Object(NonNull<LinkMap>);

impl Object {
    pub(crate) fn at(address: *const c_void) -> Option<Self> {
        let (mut info, mut map) = (MaybeUninit::uninit(), ptr::null_mut());
        // SAFETY: it writes one description and one pointer.
        unsafe { libc::dladdr1(address, info.as_mut_ptr(), &mut map, RTLD_DL_LINKMAP) };
        NonNull::new(map.cast()).map(Self)
    }

    /// The same for code that is running. From glibc 2.35 it takes no lock and searches no symbols.
    pub(crate) fn running_at(address: *const c_void) -> Option<Self> {
        /// A `struct dl_find_object` has at most so many words, and the link map is the fourth.
        type Found = [*mut LinkMap; 16];
        type Find = unsafe extern "C" fn(*const c_void, *mut Found) -> c_int;
        let Some(find) = Self::next_symbol(b"_dl_find_object") else {
            return Self::at(address);
        };
        let mut found: Found = [ptr::null_mut(); _];
        // SAFETY: that is the function's type, and it only fills in `found`.
        let result = unsafe { std::mem::transmute::<*mut c_void, Find>(find)(address, &mut found) };
        NonNull::new(found[3]).filter(|_| result == 0).map(Self)
    }

    pub(crate) fn ours() -> Self {
        static OURS: AtomicPtr<LinkMap> = AtomicPtr::new(ptr::null_mut());
        NonNull::new(OURS.load(Relaxed))
            .map(Self)
            .unwrap_or_else(|| {
                let ours = Self::at((&raw const OURS).cast()).expect("this library is loaded");
                OURS.store(ours.0.as_ptr(), Relaxed);
                ours
            })
    }

    /// In the order of loading.
    pub(crate) fn all() -> impl Iterator<Item = Self> {
        let first = successors(Some(Self::ours()), |it| it.map().previous).last();
        successors(first, |it| it.map().next)
    }

    /// The loader searches these first, in this order.
    pub(crate) fn up_to_c_library() -> impl Iterator<Item = Self> {
        let next = |it: &Self| (!it.is_named(b"libc.so.6")).then(|| it.map().next)?;
        successors(Self::all().next(), next)
    }

    fn behind_us() -> impl Iterator<Item = Self> {
        (Self::up_to_c_library().skip_while(|&it| it != Self::ours())).skip(1)
    }

    /// Whether a call that we pass on may come here: it is the C library, or lies in between.
    pub(crate) fn is_behind_us(self) -> bool {
        (Self::behind_us().chain(Self::c_library())).any(|it| it == self)
    }

    /// Whether a `DT_NEEDED` entry with this name means this object.
    pub(crate) fn is_named(self, name: &[u8]) -> bool {
        // SAFETY: the path is a C string.
        let path = unsafe { bytes_at(self.map().path) };
        let mut names = self.strings(abi::DT_SONAME).chain([path]);
        names.any(|it| is_same(file_name(it), file_name(name)))
    }

    /// Empty for the program's own file.
    pub(crate) fn path(self) -> String {
        // SAFETY: the path is a C string.
        String::from_utf8_lossy(unsafe { bytes_at(self.map().path) }).into()
    }

    /// The first definition behind us.
    pub(crate) fn next_symbol(name: &[u8]) -> Option<*mut c_void> {
        Self::behind_us().find_map(|it| it.symbol(name))
    }

    pub(crate) fn needs(self) -> impl Iterator<Item = &'static [u8]> {
        self.strings(abi::DT_NEEDED)
    }

    /// Its own definition: the current version, or else any.
    pub(crate) fn symbol(self, name: &[u8]) -> Option<*mut c_void> {
        (self.definition(name, |_, is_old| !is_old)).or_else(|| self.definition(name, |_, _| true))
    }

    /// Whether one of its versions of the symbol is at this address.
    pub(crate) fn has_version_at(self, name: &[u8], address: *mut c_void) -> bool {
        self.definition(name, |it, _| it == address).is_some()
    }

    /// `accepts` is given the address of each, and whether it is kept only for old programs.
    fn definition(
        self,
        name: &[u8],
        accepts: impl Fn(*mut c_void, bool) -> bool,
    ) -> Option<*mut c_void> {
        let versions = self.table::<u16>(abi::DT_VERSYM);
        let symbols = self.table::<Elf64_Sym>(abi::DT_SYMTAB)?;
        let names = self.table::<c_char>(abi::DT_STRTAB)?;
        // SAFETY: the loader reads the same tables in the same way.
        unsafe {
            let definition = |index: u32| {
                let symbol = &*symbols.add(index as usize);
                let is_wanted = symbol.st_shndx != abi::SHN_UNDEF
                    && is_same(bytes_at(names.add(symbol.st_name as usize)), name);
                let address = self.map().base.wrapping_add(symbol.st_value as usize) as _;
                let is_old = |it: *const u16| *it.add(index as usize) & abi::VER_NDX_HIDDEN != 0;
                (is_wanted && accepts(address, versions.is_some_and(is_old))).then_some(address)
            };
            match self.table(abi::DT_GNU_HASH) {
                Some(table) => gnu_chain(table, name).find_map(definition),
                None => sysv_chain(self.table(abi::DT_HASH)?, name).find_map(definition),
            }
        }
    }

    /// The parts of the C library. Before glibc 2.34 threads, `dlopen` and asynchronous I/O had a
    /// library each. Ours needs them, so they stay loaded, though perhaps after `libc.so.6`.
    pub(crate) fn c_library() -> impl Iterator<Item = Self> {
        const NAMES: [&[u8]; 4] = [
            b"libc.so.6",
            b"libpthread.so.0",
            b"libdl.so.2",
            b"librt.so.1",
        ];
        static PARTS: [AtomicPtr<LinkMap>; 4] = [const { AtomicPtr::new(ptr::null_mut()) }; _];
        // The first is stored last, and so tells that the others are known.
        if PARTS[0].load(Acquire).is_null() {
            for (name, part) in NAMES.iter().zip(&PARTS).rev() {
                let is_needed = Self::ours().needs().any(|it| is_same(it, name));
                let found = is_needed.then(|| Self::all().find(|it| it.is_named(name)));
                part.store(
                    found.flatten().map_or(ptr::null_mut(), |it| it.0.as_ptr()),
                    Release,
                );
            }
        }
        (PARTS.iter()).filter_map(|it| NonNull::new(it.load(Relaxed)).map(Self))
    }

    fn map(self) -> &'static LinkMap {
        // SAFETY: the object is loaded.
        unsafe { self.0.as_ref() }
    }

    fn values(self, tag: i64) -> impl Iterator<Item = usize> {
        let first = Some(self.map().dynamic).filter(|it| !it.is_null());
        // SAFETY: the dynamic section goes on as far as `DT_NULL`.
        let entries = successors(first, |it| Some(it.wrapping_add(1))).map(|it| unsafe { &*it });
        (entries.take_while(|it| it.d_tag != abi::DT_NULL))
            .filter(move |it| it.d_tag == tag)
            .map(|it| it.d_un as usize)
    }

    /// The loader has added the base already, unless the dynamic section is read-only.
    fn table<T>(self, tag: i64) -> Option<*const T> {
        let (base, value) = (self.map().base, self.values(tag).next()?);
        Some(if value < base { base + value } else { value } as _)
    }

    fn strings(self, tag: i64) -> impl Iterator<Item = &'static [u8]> {
        let table = self.table::<c_char>(abi::DT_STRTAB);
        // SAFETY: such an entry is the offset of a C string.
        (self.values(tag)).filter_map(move |offset| Some(unsafe { bytes_at(table?.add(offset)) }))
    }
}

/// The symbols that may have this name, by a `DT_GNU_HASH` table.
unsafe fn gnu_chain(table: *const u32, name: &[u8]) -> impl Iterator<Item = u32> {
    // SAFETY: the table's header gives the length of each part.
    let word = move |index: u32| unsafe { *table.add(index as usize) };
    let (count, first, buckets) = (word(0), word(1), 4 + 2 * word(2));
    let start = (gnu_hash(name).checked_rem(count)).map(|bucket| word(buckets + bucket));
    successors(start.filter(|&index| index != 0), move |index| {
        (word(buckets + count + index - first) & 1 == 0).then_some(index + 1)
    })
}

/// The same by a `DT_HASH` table.
unsafe fn sysv_chain(table: *const u32, name: &[u8]) -> impl Iterator<Item = u32> {
    // SAFETY: the table's header gives the length of each part.
    let word = move |index: u32| unsafe { *table.add(index as usize) };
    let start = (sysv_hash(name).checked_rem(word(0))).map(|bucket| word(2 + bucket));
    successors(start, move |index| Some(word(2 + word(0) + index))).take_while(|&index| index != 0)
}

/// The bytes of a C string. The reads are volatile, or the compiler would call `strlen` after all.
pub(crate) unsafe fn bytes_at<'a>(text: *const c_char) -> &'a [u8] {
    // SAFETY: the caller passes a C string.
    unsafe {
        let length = (0..).take_while(|&index| text.add(index).read_volatile() != 0);
        slice::from_raw_parts(text.cast(), length.count())
    }
}

pub(crate) fn is_same(one: &[u8], other: &[u8]) -> bool {
    one.len() == other.len() && (one.iter().zip(other)).all(|(a, b)| std::hint::black_box(a) == b)
}

fn file_name(path: &[u8]) -> &[u8] {
    path.rsplit(|&byte| byte == b'/').next().unwrap_or(path)
}
