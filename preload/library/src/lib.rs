//! `libsidewire.so`: the C functions that take the C library's place. All that they do beyond
//! passing a call on is in `sidewire_runtime::calls`.

#[macro_use]
mod hook;
#[macro_use]
mod variadic;

mod allocator;
mod asynchronous;
mod descriptors;
#[cfg(feature = "inject-faults")]
mod faults;
mod generators;
mod loader;
mod look_up;
mod objects;
mod printing;
mod privileges;
mod process;
mod programs;
mod sanitizers;
mod scope;
mod sockets;
mod transfers;
mod waiting;

#[used]
#[unsafe(link_section = ".init_array")]
static CONSTRUCTOR: extern "C" fn() = loader::construct;
