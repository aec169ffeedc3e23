//! Why a call on a connection failed.

/// An error of a TCP call. Each stands for the errno that it names.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum TcpError {
    /// `EAGAIN`
    #[error("the call would block")]
    WouldBlock,
    /// `ECONNREFUSED`
    #[error("the peer refused the connection")]
    Refused,
    /// `ECONNRESET`
    #[error("the connection was reset")]
    Reset,
    /// `ECONNABORTED`
    #[error("an administrator ended the connection")]
    Killed,
    /// `EPIPE`
    #[error("the connection is closed for sending")]
    BrokenPipe,
    /// `ETIMEDOUT`
    #[error("the peer stopped answering")]
    TimedOut,
    /// `EHOSTUNREACH`
    #[error("the host is unreachable")]
    HostUnreachable,
    /// `ENETUNREACH`
    #[error("the network is unreachable")]
    NetworkUnreachable,
    /// `ENOTCONN`
    #[error("the socket is not connected")]
    NotConnected,
    /// `EADDRNOTAVAIL` from `connect`
    #[error("a connection between these endpoints exists")]
    AddressInUse,
    /// `EINVAL`
    #[error("the endpoints are not two unicast addresses of one family, with ports")]
    InvalidAddress,
    /// `EINVAL`
    #[error("there is no urgent byte to read")]
    NoUrgentData,
    /// `EHOSTDOWN`
    #[error("the host is unknown to its router")]
    HostDown,
    /// `ENOPROTOOPT`
    #[error("the host does not speak TCP")]
    ProtocolUnreachable,
    /// `EACCES`
    #[error("a router prohibits the connection")]
    Prohibited,
    /// `EPROTO`
    #[error("a router rejected a header")]
    Protocol,
}
