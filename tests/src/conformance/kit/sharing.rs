//! The ways in which a socket comes to be used out of the preload's sight.

use super::*;
use std::ffi::CStr;

/// Runs `child` in a forked process and `parent` here; returns the child's wait status too.
pub fn forked<T>(child: impl FnOnce(), parent: impl FnOnce() -> T) -> (T, c_int) {
    all_may_leave_rings();
    let pid = call!(fork()).unwrap() as pid_t;
    if pid == 0 {
        child();
        // SAFETY: ending the process is always sound.
        unsafe { _exit(0) };
    }
    let (result, mut status) = (parent(), -1);
    call!(waitpid(pid, &mut status, 0)).unwrap();
    (result, status)
}

/// The least that counts as a child's use of what it has inherited.
pub fn use_all(descriptors: impl IntoIterator<Item = c_int>) {
    let entries: Vec<_> = descriptors.into_iter().map(|fd| (fd, 0)).collect();
    poll_all(&entries, 0).unwrap();
}

/// Has a child's parent hand back every socket of ours.
pub fn use_inherited() {
    use_all(3..HIDDEN.start);
}

pub fn socket_pair() -> (Descriptor, Descriptor) {
    let mut ends = [0; 2];
    call!(socketpair(AF_UNIX, SOCK_DGRAM, 0, ends.as_mut_ptr())).unwrap();
    ends.map(|fd| Descriptor::own(fd.into())).into()
}

pub fn rights(passed: &Descriptor) -> Control {
    control(SOL_SOCKET, SCM_RIGHTS, &passed.fd.to_ne_bytes())
}

impl Descriptor {
    pub fn send_descriptor(&self, passed: &Self) -> Outcome<i64> {
        self.send_message(Message::of(&[b"x"]).with(rights(passed)), 0)
    }

    pub fn recv_descriptor(&self) -> Self {
        let (_, _, Bytes(number)) = self.recv_control().unwrap().remove(0);
        Self::own(c_int::from_ne_bytes(number.try_into().unwrap()).into())
    }
}

/// A copy of the descriptor that has travelled in `SCM_RIGHTS`.
pub fn passed_to_ourselves(socket: &Descriptor) -> Outcome<Descriptor> {
    let (sender, receiver) = socket_pair();
    sender.send_descriptor(socket)?;
    Ok(receiver.recv_descriptor())
}

/// Writes through a `FILE` on a duplicate of the socket; returns what `fclose` gave.
pub fn print_through_stdio(socket: &Descriptor, text: &CStr) -> Outcome<i64> {
    let copy = socket.duplicate();
    // SAFETY: the mode is a C string.
    let stream = unsafe { fdopen(copy.fd, c"w".as_ptr()) };
    if stream.is_null() {
        return Err(Errno::last());
    }
    copy.release();
    call!(fputs(text.as_ptr(), stream))?;
    call!(fclose(stream))
}
