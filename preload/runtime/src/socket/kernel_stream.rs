//! One attempt to read or write a connection that the kernel has at the moment.

use std::io::IoSlice;

use libc::{MSG_DONTWAIT, MSG_MORE, MSG_NOSIGNAL, MSG_WAITALL, c_int};
use rustix::io::Errno;
use sidewire_sys::kernel;

use super::Socket;
use crate::message::Message;
use crate::outcome::Outcome;

impl Socket {
    #[cold]
    pub(super) fn send_by_kernel(
        &mut self,
        data: &[IoSlice<'_>],
        skip: usize,
        more: bool,
    ) -> Outcome<Option<usize>> {
        let mut list = data.to_vec();
        let mut rest = list.as_mut_slice();
        IoSlice::advance_slices(&mut rest, skip);
        let flags = MSG_DONTWAIT | MSG_NOSIGNAL | if more { MSG_MORE } else { 0 };
        self.judge(kernel::send(self.file.fd(), rest, &[], &[], flags), skip)
    }

    #[cold]
    pub(super) fn receive_stream_from_kernel(
        &mut self,
        message: &mut Message,
        skip: usize,
        flags: c_int,
    ) -> Outcome<Option<usize>> {
        let result = message.receive_rest_from_kernel(
            self.file.fd(),
            skip,
            flags & !MSG_WAITALL | MSG_DONTWAIT,
        );
        self.judge(result, skip)
    }

    /// The kernel has cleared its error, so one that this call will not report is kept for the next.
    fn judge(&mut self, result: Result<usize, Errno>, moved: usize) -> Outcome<Option<usize>> {
        match result {
            Err(Errno::AGAIN) => Ok(None),
            Err(errno) if moved > 0 && errno != Errno::PIPE => {
                Err((*self.error.insert(errno)).into())
            }
            result => Ok(Some(result?)),
        }
    }
}
