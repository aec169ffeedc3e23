//! The first scan beside the dynamic loader: under its lock, and after it has unloaded a library.

use crate::kit::*;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

cases! {
    IPV4: [
        socket_under_the_loaders_lock, first_socket_under_the_loaders_lock,
        forked_under_the_loaders_lock, unloading_before_the_scan,
    ],
}

/// Runs `work` in a `dl_iterate_phdr` callback.
fn under_the_loaders_lock(mut work: &mut dyn FnMut()) {
    unsafe extern "C" fn visit(_: *mut dl_phdr_info, _: usize, work: *mut c_void) -> c_int {
        // SAFETY: it is the pointer below.
        unsafe { (*work.cast::<&mut dyn FnMut()>())() };
        1
    }
    call!(dl_iterate_phdr(Some(visit), (&raw mut work).cast())).unwrap();
}

/// The scan waits for the loader's lock, whose holder waits for ours.
fn socket_under_the_loaders_lock() {
    carried_by(Carrier::Kernel);
    expect_warning("holds the loader's lock");
    let (ours, other, listener) = (tcp(), udp(), peer_listener());
    let (scanner, is_held) = (Waiter::current(), AtomicBool::new(false));
    let connect = || {
        while !is_held.load(SeqCst) {
            std::hint::spin_loop();
        }
        ours.connect(peer_address())
    };
    let interfere = || {
        under_the_loaders_lock(&mut || {
            is_held.store(true, SeqCst);
            scanner.await_blocked();
            call!(fcntl(other.fd, F_SETFL, O_NONBLOCK)).unwrap();
            forked(|| (), || ());
        })
    };
    let connected = together(connect, interfere).0;
    let load = || {
        // SAFETY: the name is a C string.
        see!(unsafe { dlopen(c"libz.so.1".as_ptr(), RTLD_NOW) }.is_null());
    };
    see!((connected, forked(load, || ()), other.read(1)));
    exchange(&ours, &listener.accept().unwrap());
}

fn first_socket_under_the_loaders_lock() {
    let is_done = AtomicBool::new(false);
    let converse = || {
        under_the_loaders_lock(&mut || {
            let (ours, peer) = connection();
            see!((ours.write(b"order"), peer.read(9)));
        });
        is_done.store(true, SeqCst);
    };
    together(converse, || eventually(|| is_done.load(SeqCst)));
}

/// The child inherits a lock that nobody will give up.
fn forked_under_the_loaders_lock() {
    carried_by(Carrier::Kernel);
    expect_warning("held the loader's lock");
    let (listener, is_held, is_done) = (
        peer_listener(),
        AtomicBool::new(false),
        AtomicBool::new(false),
    );
    let hold = || {
        under_the_loaders_lock(&mut || {
            is_held.store(true, SeqCst);
            eventually(|| is_done.load(SeqCst));
        })
    };
    let fork = || {
        eventually(|| is_held.load(SeqCst));
        let child = || see!(tcp().connected(peer_address()).write(b"order"));
        forked(child, || is_done.store(true, SeqCst)).1
    };
    see!((together(fork, hold).0, listener.accept().unwrap().read(9)));
}

/// The library may have passed the older socket on by an inline call.
fn unloading_before_the_scan() {
    let older = tcp();
    // SAFETY: the name is a C string, and nothing of the library is used.
    see!(unsafe { dlclose(dlopen(c"libz.so.1".as_ptr(), RTLD_NOW)) });
    carried_by(Carrier::Kernel);
    let (older, peer) = join(older, peer_tcp());
    exchange(&Descriptor::hidden_copy(older.fd), &peer);
    carried_by(Carrier::Sidewire);
    let (newer, other_peer) = connection();
    exchange(&newer, &other_peer);
    carried_by(Carrier::Either);
}
