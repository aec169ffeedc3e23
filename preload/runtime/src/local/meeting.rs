//! How the two ends of a local connection find each other, with no privilege and no byte in the stream.
//!
//! An end listens on a name made from its socket's cookie, and calls the peer's, which `sock_diag`
//! tells it. Anyone can take such a name. So each end proves that it owns its TCP socket: it *tags*
//! that with the inode of its end of the channel, in an option that `sock_diag` shows to the other.
//! An impostor can keep the two apart, and cannot come between them.

use std::net::SocketAddr;
use std::os::fd::{AsFd, RawFd};
use std::time::Duration;

use libc::{SO_COOKIE, SO_MAX_PACING_RATE, SOL_SOCKET};
use rustix::io::Errno;
use sidewire_engine::clock;
use sidewire_host::sockets;
use sidewire_stack::Instant;
use sidewire_sys::kernel;

use super::channel::{Channel, Heard, Listener};
use super::mapping::Mapping;

/// So high a rate paces nothing.
const TAG: u64 = 0x7369_6465 << 32;
const UNTAGGED: u64 = u64::MAX;
/// How long a caller may take to greet us.
const GREETING_TIME: Duration = Duration::from_secs(2);

/// What the kernel says of both ends of a connection.
#[derive(Clone, Copy)]
pub(crate) struct Ends {
    pub(crate) local: SocketAddr,
    pub(crate) remote: SocketAddr,
    pub(crate) cookie: u64,
    pub(crate) peers_cookie: u64,
    pub(crate) peers_user: u32,
}

impl Ends {
    /// `ENOTCONN` while either end is not established, and `ENOENT` if the peer is not on this host
    /// with these addresses.
    pub(crate) fn of(fd: RawFd) -> Result<Self, Errno> {
        let remote = kernel::peer_address(fd).ok_or(Errno::NOTCONN)?;
        let local = kernel::local_address(fd)?;
        let cookie = u64::from_ne_bytes(kernel::option_bytes(fd, SOL_SOCKET, SO_COOKIE));
        // The socket may belong to another namespace than the thread.
        let (ours, theirs) = (
            sockets::tcp_end(local, remote)?,
            sockets::tcp_end(remote, local),
        );
        if ours.cookie != cookie || local == remote {
            return Err(Errno::NOENT);
        } else if !ours.is_established || !theirs?.is_established {
            return Err(Errno::NOTCONN);
        }
        theirs.map(|theirs| Self {
            local,
            remote,
            cookie,
            peers_cookie: theirs.cookie,
            peers_user: theirs.user,
        })
    }

    pub(super) fn received_by_peer(&self) -> Option<u64> {
        let theirs = sockets::tcp_end(self.remote, self.local).ok()?;
        (theirs.is_established && theirs.cookie == self.peers_cookie)
            .then_some(theirs.bytes_received)
    }

    fn is_peer_behind(&self, channel: &Channel) -> Result<bool, Errno> {
        // Inodes have 32 bits, so a patient stranger could come by the same one.
        if ![0, self.peers_user].contains(&channel.peers_user()?) {
            return Err(Errno::PERM);
        }
        let theirs = sockets::tcp_end(self.remote, self.local)?;
        let inode = sockets::unix_peer(inode_of(channel)?)?;
        let is_tagged = inode != 0 && theirs.most_pacing_rate == TAG | u64::from(inode);
        Ok(is_tagged && theirs.cookie == self.peers_cookie)
    }
}

fn inode_of(channel: &Channel) -> Result<u32, Errno> {
    let inode = kernel::socket_inode(channel.fd());
    inode.and_then(|it| it.try_into().ok()).ok_or(Errno::BADF)
}

fn rate_of(fd: RawFd) -> u64 {
    u64::from_ne_bytes(kernel::option_bytes(fd, SOL_SOCKET, SO_MAX_PACING_RATE))
}

fn tag(fd: RawFd, channel: &Channel) -> Result<(), Errno> {
    let tag = TAG | u64::from(inode_of(channel)?);
    match rate_of(fd) {
        UNTAGGED => kernel::set_option(fd, SOL_SOCKET, SO_MAX_PACING_RATE, &tag.to_ne_bytes()),
        _ => Err(Errno::OPNOTSUPP),
    }
}

pub(super) fn untag(fd: RawFd) {
    if rate_of(fd) >> 32 == TAG >> 32 {
        let _ = kernel::set_option(fd, SOL_SOCKET, SO_MAX_PACING_RATE, &UNTAGGED.to_ne_bytes());
    }
}

pub(crate) struct Meeting {
    ends: Ends,
    stage: Stage,
}

enum Stage {
    Listening(Listener),
    /// Someone has called, and has until then to greet us.
    Called(Channel, Instant),
    /// The peer has greeted us.
    Greeted(Channel),
    /// Someone listens under the peer's name.
    Calling(Channel),
    /// We have greeted that one, and our socket is tagged.
    Waiting(Channel),
    /// The peer has offered its memory.
    Offered(Channel, Mapping),
}

/// What a meeting needs next.
pub(crate) enum Turn {
    /// Its descriptor becomes readable when it can go on.
    Wait(Meeting),
    /// The peer seems to be there. If the socket may move, call [`Meeting::greet`].
    Greet(Meeting),
    /// The peer is there. If the socket may move, make a [`super::Ring`] of it.
    Finish(Meeting),
}

impl Meeting {
    /// `None` if the peer is not waiting, unless we `would_wait` for it. Whichever end comes second
    /// finds the first, since each listens before it calls.
    pub(crate) fn begin(ends: Ends, would_wait: bool) -> Result<Option<Self>, Errno> {
        let listener = would_wait
            .then(|| Listener::open(ends.cookie))
            .transpose()?;
        let stage = match Channel::connect(ends.peers_cookie) {
            Ok(channel) => Some(Stage::Calling(channel)),
            Err(Errno::CONNREFUSED) => listener.map(Stage::Listening),
            Err(errno) => return Err(errno),
        };
        Ok(stage.map(|stage| Self { ends, stage }))
    }

    pub(crate) fn ends(&self) -> &Ends {
        &self.ends
    }

    pub(crate) fn makes_offer(&self) -> bool {
        matches!(self.stage, Stage::Greeted(_))
    }

    pub(crate) fn is_listening(&self) -> bool {
        matches!(self.stage, Stage::Listening(_))
    }

    pub(crate) fn fd(&self) -> RawFd {
        match &self.stage {
            Stage::Listening(listener) => listener.fd(),
            Stage::Called(channel, _)
            | Stage::Greeted(channel)
            | Stage::Calling(channel)
            | Stage::Waiting(channel)
            | Stage::Offered(channel, _) => channel.fd(),
        }
    }

    /// Goes as far as it can without waiting. `fd` is the TCP socket. `EPROTO` means that the other
    /// end has given up, or is not the peer.
    pub(crate) fn step(self, fd: RawFd) -> Result<Turn, Errno> {
        let Self { ends, stage } = self;
        let at = |stage| Self { ends, stage };
        let check = |it: &Channel| ends.is_peer_behind(it)?.then_some(()).ok_or(Errno::PROTO);
        match stage {
            Stage::Listening(listener) => match listener.accept() {
                Err(Errno::AGAIN) => Ok(Turn::Wait(at(Stage::Listening(listener)))),
                channel => at(Stage::Called(channel?, clock::now() + GREETING_TIME)).step(fd),
            },
            Stage::Called(channel, until) => match channel.hear(false) {
                Heard::Nothing if clock::now() < until => {
                    Ok(Turn::Wait(at(Stage::Called(channel, until))))
                }
                Heard::Greeting => {
                    check(&channel).map(|()| Turn::Finish(at(Stage::Greeted(channel))))
                }
                _ => Err(Errno::PROTO),
            },
            Stage::Calling(_) => Ok(Turn::Greet(at(stage))),
            Stage::Waiting(channel) => {
                let heard = channel.hear(true);
                if let Heard::Nothing = heard {
                    return Ok(Turn::Wait(at(Stage::Waiting(channel))));
                }
                untag(fd);
                let Heard::Offer(file) = heard else {
                    return Err(Errno::PROTO);
                };
                let mapping = check(&channel).and_then(|()| Mapping::open(file.as_fd()))?;
                Ok(Turn::Finish(at(Stage::Offered(channel, mapping))))
            }
            Stage::Greeted(_) | Stage::Offered(..) => Ok(Turn::Finish(at(stage))),
        }
    }

    /// After [`Turn::Greet`].
    pub(crate) fn greet(self, fd: RawFd) -> Result<Self, Errno> {
        let Stage::Calling(channel) = self.stage else {
            return Err(Errno::INVAL);
        };
        tag(fd, &channel)?;
        channel.greet(None).inspect_err(|_| untag(fd))?;
        let stage = Stage::Waiting(channel);
        Ok(Self { stage, ..self })
    }

    /// After [`Turn::Finish`]. Also says whether the socket is tagged, as it must be until the peer
    /// has invited us.
    pub(super) fn finish(self, fd: RawFd) -> Result<(Channel, Mapping, bool), Errno> {
        match self.stage {
            Stage::Offered(channel, mapping) => Ok((channel, mapping, false)),
            Stage::Greeted(channel) => {
                let (mapping, file) = Mapping::create()?;
                tag(fd, &channel)?;
                channel.greet(Some(&file)).inspect_err(|_| untag(fd))?;
                Ok((channel, mapping, true))
            }
            _ => Err(Errno::INVAL),
        }
    }

    pub(crate) fn abandon(self, fd: RawFd) {
        if let Stage::Waiting(_) = self.stage {
            untag(fd);
        }
    }
}
