//! libibverbs, loaded when first needed so that sidewire runs on hosts without it.

use std::ffi::{CStr, c_void};
use std::ptr::NonNull;
use std::sync::OnceLock;

use rdma_sys::ibv_context;

use super::context::device_name;
use super::mlx5dv::Mlx5;
use super::{EntryPoints, PortDrops};
use crate::{OpenError, overruns, sysfs};

/// The library is never unloaded: its providers register destructors.
pub(crate) fn load() -> Result<EntryPoints, OpenError> {
    static LOADED: OnceLock<Result<EntryPoints, OpenError>> = OnceLock::new();
    if let Some(loaded) = LOADED.get() {
        return loaded.clone();
    }
    // No thread waits for another here, since that may be waiting for the loader's lock.
    let loaded = match open() {
        Ok(verbs) if !loads_providers(&verbs) => return Ok(verbs),
        opened => opened.map(with_mlx5),
    };
    LOADED.get_or_init(|| loaded).clone()
}

/// The library loads them when it first lists a device, whose node may yet have to be made.
fn loads_providers(verbs: &EntryPoints) -> bool {
    let mut count = 0;
    // SAFETY: the count has somewhere to go, and a list is freed once.
    unsafe {
        if let Some(list) = NonNull::new((verbs.get_device_list)(&mut count)) {
            (verbs.free_device_list)(list.as_ptr());
        }
    }
    count > 0
}

fn with_mlx5(verbs: EntryPoints) -> EntryPoints {
    // SAFETY: the handle names no new library, and `find` looks in libmlx5.
    let mlx5 = unsafe {
        let loaded = libc::dlopen(c"libmlx5.so.1".as_ptr(), libc::RTLD_NOW | libc::RTLD_NOLOAD);
        NonNull::new(loaded).and_then(|it| Mlx5::resolve(|name| find(it, name)))
    };
    EntryPoints { mlx5, ..verbs }
}

fn find(library: NonNull<c_void>, name: &CStr) -> Option<NonNull<c_void>> {
    // SAFETY: no library is ever closed, and the name is a C string.
    NonNull::new(unsafe { libc::dlsym(library.as_ptr(), name.as_ptr()) })
}

fn open() -> Result<EntryPoints, OpenError> {
    // SAFETY: libibverbs' constructors only read the environment.
    let library = unsafe { libc::dlopen(c"libibverbs.so.1".as_ptr(), libc::RTLD_NOW) };
    let Some(library) = NonNull::new(library) else {
        let reason = loader_error();
        return Err(OpenError::NoLibibverbs { reason });
    };
    let find = |name: &CStr| find(library, name);
    // SAFETY: `find` looks in libibverbs.
    unsafe { EntryPoints::resolve(find, port_drops) }.map_err(|name| OpenError::NoLibibverbs {
        reason: format!("it lacks {name}"),
    })
}

fn loader_error() -> String {
    // SAFETY: `dlerror` gives null, or a string that lasts until this thread's next `dl` call.
    unsafe {
        let text = NonNull::new(libc::dlerror());
        text.map(|text| CStr::from_ptr(text.as_ptr()).to_string_lossy().into_owned())
            .unwrap_or_default()
    }
}

unsafe fn port_drops(context: *mut ibv_context, port: u8) -> PortDrops {
    // SAFETY: the caller's context is open, and keeps its device.
    let device = unsafe { device_name((*context).device) };
    PortDrops {
        out_of_buffer: overruns::total(sysfs::DEVICES, &device, port).unwrap_or(0),
        ..PortDrops::default()
    }
}
