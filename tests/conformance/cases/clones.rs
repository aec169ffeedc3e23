//! Processes and threads that `clone` or `unshare` make out of the ordinary.

use crate::kit::*;

cases! {
    IPV4: [
        child_of_clone, child_that_shares_memory, unsharing_alone, unsharing_beside_a_thread,
    ],
}

/// Has a child of `clone` write to the connection, and gives its wait status.
fn write_in_a_clone(ours: &Descriptor, flags: c_int) -> c_int {
    extern "C" fn child(fd: *mut c_void) -> c_int {
        // SAFETY: the text is that long.
        unsafe { write(fd as c_int, c"child".as_ptr().cast(), 5) as c_int }
    }
    let (mut stack, mut status) = (vec![0_u128; 1 << 14], -1);
    let top = stack.as_mut_ptr_range().end.cast();
    let pid = call!(clone(
        child,
        top,
        flags | SIGCHLD,
        ours.fd as usize as *mut c_void
    ))
    .unwrap();
    call!(waitpid(pid as pid_t, &mut status, 0)).unwrap();
    status
}

fn child_of_clone() {
    let (ours, peer) = connection();
    exchange(&ours, &peer);
    carried_by(Carrier::Either);
    see!((write_in_a_clone(&ours, 0), peer.read(9)));
    exchange(&ours, &peer);
}

fn child_that_shares_memory() {
    expect_warning("clone");
    let (ours, peer) = connection();
    exchange(&ours, &peer);
    carried_by(Carrier::Kernel);
    see!((write_in_a_clone(&ours, CLONE_VM), peer.read(9)));
    exchange(&ours, &peer);
}

fn close_unshared(socket: &Descriptor) -> Outcome<i64> {
    let number = socket.fd as c_uint;
    call!(close_range(number, number, CLOSE_RANGE_UNSHARE as c_int))
}

fn unsharing_alone() {
    let ((kept, kept_peer), (closed, closed_peer)) = (connection(), connection());
    see!((
        close_unshared(&closed),
        closed.release(),
        closed_peer.read(1)
    ));
    see!(call!(unshare(CLONE_FILES)));
    exchange(&kept, &kept_peer);
}

fn unsharing_beside_a_thread() {
    expect_warning("its own table of descriptors");
    let (ours, peer) = connection();
    exchange(&ours, &peer);
    carried_by(Carrier::Kernel);
    see!(together(
        || (),
        || (close_unshared(&ours), ours.write(b"x"))
    ));
    exchange(&ours, &peer);
}
