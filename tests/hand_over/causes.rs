//! What sends a socket back to the kernel. Each cause lasts as long as the value that it returns.

use crate::children::{Arguments, Child, STATIC_PROGRAM};
use crate::kit::*;

pub(crate) type Cause = fn(&Descriptor) -> Lasting;

pub(crate) enum Lasting {
    While(Option<Child>),
    ForGood,
}

impl Drop for Lasting {
    fn drop(&mut self) {
        if let Self::While(child) = self {
            child.take().unwrap().kill();
        }
    }
}

/// A child that has used our sockets, and does not hold the peer's.
pub(crate) fn fork(_: &Descriptor) -> Lasting {
    let (closed, closing) = new_pipe();
    let child = Child::fork(|| {
        call!(close_range(HIDDEN.start as c_uint, HIDDEN.end as c_uint, 0)).unwrap();
        use_inherited();
        closing.write(b".").unwrap();
        call!(pause()).unwrap();
    });
    closed.read(1).unwrap();
    Lasting::While(Some(child))
}

/// A static program that inherits every descriptor that is not close-on-exec.
pub(crate) fn spawn(_: &Descriptor) -> Lasting {
    let sleep = Arguments::of(&[STATIC_PROGRAM, "sleep", "600"]);
    Lasting::While(Some(Child::spawn(&sleep, &[])))
}

pub(crate) fn passing(socket: &Descriptor) -> Lasting {
    passed_to_ourselves(socket).unwrap().release();
    Lasting::ForGood
}

pub(crate) fn stream(socket: &Descriptor) -> Lasting {
    // SAFETY: the mode is a C string. The stream is never used or closed.
    assert!(!unsafe { fdopen(socket.fd, c"r+".as_ptr()) }.is_null());
    Lasting::ForGood
}

pub(crate) fn standard_output(socket: &Descriptor) -> Lasting {
    call!(dup2(socket.fd, STDOUT_FILENO)).unwrap();
    Lasting::ForGood
}

pub(crate) fn option(socket: &Descriptor) -> Lasting {
    socket.set(SOL_SOCKET, SO_MARK, 7).unwrap();
    Lasting::ForGood
}

/// Lists each of a module's functions once for every cause. `fork` gets the variants named here,
/// and the other causes share the families between them.
macro_rules! for_every_cause {
    ($($variants:ident: [$($case:ident),* $(,)?]),* $(,)?) => {
        pub(super) const CASES: &[Case] = &[$($(
            for_every_cause!(@ $case, fork, $variants),
            for_every_cause!(@ $case, spawn, &[$variants[1]]),
            for_every_cause!(@ $case, passing, &[$variants[2]]),
            for_every_cause!(@ $case, stream, &[$variants[0]]),
            for_every_cause!(@ $case, standard_output, &[$variants[2]]),
            for_every_cause!(@ $case, option, &[$variants[1]]),
        )*)*];
    };
    (@ $case:ident, $cause:ident, $variants:expr) => {
        Case {
            path: concat!(module_path!(), "::", stringify!($case), "::", stringify!($cause)),
            body: || $case($crate::causes::$cause),
            variants: $variants,
        }
    };
}
pub(crate) use for_every_cause;
