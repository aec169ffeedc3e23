//! How a call ends, and the one place where typed errors become errno.

use rustix::io::Errno;
use sidewire_stack::TcpError;

pub type Outcome<T> = Result<T, Stop>;

/// Why a call has no result of ours.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stop {
    /// It fails.
    Errno(Errno),
    /// It is the kernel's to make, with the program's own arguments.
    Kernel,
    /// The same, and the socket stays with the kernel until `calls::end_kernel_call` is given this.
    KernelForNow(sidewire_engine::SocketKey),
    /// The same for a connection within the host.
    KernelLocally(crate::local_calls::LocalCall),
    /// It starts again, now that a signal handler has run or the socket has changed hands.
    Restart,
}

impl From<Errno> for Stop {
    fn from(errno: Errno) -> Self {
        Self::Errno(errno)
    }
}

impl From<TcpError> for Stop {
    fn from(error: TcpError) -> Self {
        Self::Errno(errno_of(error))
    }
}

pub(crate) fn errno_of(error: TcpError) -> Errno {
    match error {
        TcpError::WouldBlock => Errno::AGAIN,
        TcpError::Refused => Errno::CONNREFUSED,
        TcpError::Killed => Errno::CONNABORTED,
        TcpError::Reset => Errno::CONNRESET,
        TcpError::BrokenPipe => Errno::PIPE,
        TcpError::TimedOut => Errno::TIMEDOUT,
        TcpError::HostUnreachable => Errno::HOSTUNREACH,
        TcpError::NetworkUnreachable => Errno::NETUNREACH,
        TcpError::NotConnected => Errno::NOTCONN,
        TcpError::AddressInUse => Errno::ADDRNOTAVAIL,
        TcpError::InvalidAddress | TcpError::NoUrgentData => Errno::INVAL,
        TcpError::HostDown => Errno::HOSTDOWN,
        TcpError::ProtocolUnreachable => Errno::NOPROTOOPT,
        TcpError::Prohibited => Errno::ACCESS,
        TcpError::Protocol => Errno::PROTO,
    }
}

/// Linux reports what a transfer did move, however it then ended.
pub(crate) fn progress_or(moved: usize, ending: Outcome<Option<()>>) -> Outcome<usize> {
    match ending {
        _ if moved > 0 => Ok(moved),
        Ok(Some(())) => Ok(0),
        Ok(None) => Err(Errno::AGAIN.into()),
        Err(stop) => Err(stop),
    }
}
