//! `--strict` with `--only`: a socket that the rules name must be accelerated. One that is not is
//! reported, carries no more traffic, and makes the process end in failure.

use std::fmt::Display;
use std::net::SocketAddr;
use std::os::fd::RawFd;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use rustix::io::Errno;
use sidewire_control::Reason;
use sidewire_control::settings::Candidate;
use sidewire_drivers::Protocol;
use sidewire_repair::Info;
use sidewire_stack::{Instant, TcpState};
use sidewire_sys::kernel;

use crate::runtime::Runtime;
use crate::socket::{Role, Socket};
use crate::table::{self, Key, SocketKey};
use crate::{clock, log, start};

/// How long a socket may wait for adoption, as it does after each `fork`.
const GRACE: Duration = Duration::from_secs(1);

static HAS_FAILED: AtomicBool = AtomicBool::new(false);

/// What is kept of each socket for this.
#[derive(Default)]
pub(crate) struct Standing {
    /// Where the call in progress is about to connect or send.
    destination: Option<SocketAddr>,
    /// When it last changed hands.
    pub(crate) since: Instant,
    /// For a UDP socket that is ours: since when the kernel may be carrying all its traffic.
    doubted: Option<Instant>,
    /// If it listens, we shall not see its connections.
    pub(crate) is_out_of_sight: bool,
    is_refused: bool,
    /// It is known to be none that the rules name.
    is_exempt: bool,
}

impl Standing {
    /// For a socket that is another process's to answer for.
    pub(crate) fn exempt(&mut self) {
        self.is_exempt = true;
    }

    /// Whether the socket's calls must be seen although the kernel has it for good.
    pub(crate) fn is_followed(&self) -> bool {
        applies() && !self.is_exempt
    }
}

fn applies() -> bool {
    start::settings().insists_on_sockets()
}

/// The status with which the process ends, if the program gives `status`.
pub(crate) fn exit_status(status: i32) -> i32 {
    match status as u8 {
        0 if HAS_FAILED.load(Relaxed) => start::REFUSED,
        _ => status,
    }
}

/// In the child of a `fork`.
pub(crate) fn forget_parent() {
    HAS_FAILED.store(false, Relaxed);
}

impl Runtime {
    /// For each reason that is recorded.
    pub(crate) fn judge_reason(&mut self, fd: RawFd, reason: &Reason) {
        let Some(key) = table::socket(fd).filter(|_| applies()) else {
            return;
        };
        let socket = &mut self.sockets[key];
        socket.standing.is_exempt |= matches!(reason, Reason::NotSelected | Reason::Excepted(_));
        if socket.is_ours() {
            socket.standing.doubted.get_or_insert_with(clock::now);
        } else if !reason.is_excused() && !reason.ends_unannounced() {
            self.refuse_if_named(key, reason);
        }
    }

    /// Before and after a call that starts or carries traffic.
    #[inline(never)]
    pub(crate) fn check_strictly(
        &mut self,
        fd: RawFd,
        destination: impl Fn() -> Option<SocketAddr>,
    ) -> Result<(), Errno> {
        let is_in_order = |it: &Socket| {
            let is_due = |since: Instant| self.now > since + GRACE;
            it.is_ours() && !it.standing.is_refused && !it.standing.doubted.is_some_and(is_due)
        };
        match table::socket(fd) {
            Some(key) if !is_in_order(&self.sockets[key]) => {
                self.check_kernels(fd, key, destination())
            }
            _ => Ok(()),
        }
    }

    #[cold]
    fn check_kernels(
        &mut self,
        fd: RawFd,
        key: SocketKey,
        destination: Option<SocketAddr>,
    ) -> Result<(), Errno> {
        let recorded = kernel::socket_inode(fd)
            .and_then(|inode| self.reasons.get(inode))
            .cloned();
        let socket = &mut self.sockets[key];
        socket.standing.destination = destination;
        let is_overdue = clock::now() > socket.standing.since + GRACE;
        let reason = match socket.role {
            // The C library may have closed it unseen.
            Role::Kernel if recorded.is_none() => {
                self.detach(fd);
                return Ok(());
            }
            Role::Kernel => recorded,
            Role::Pending(_) if is_overdue => recorded,
            Role::Shared if is_overdue => Some(socket.reason_while_shared()),
            Role::Datagram(_) => {
                socket.standing.doubted = Some(clock::now());
                if let Some(cause) = self.why_not_accelerated(key, recorded.as_ref()) {
                    self.refuse_if_named(key, &cause);
                }
                None
            }
            _ => None,
        };
        if let Some(reason) = reason.filter(|reason| !reason.is_excused()) {
            self.refuse_if_named(key, &reason);
        }
        let is_refused = self.sockets[key].standing.is_refused;
        self.end_if_unused(Key::Socket(key));
        if is_refused {
            Err(Errno::NODEV)
        } else {
            Ok(())
        }
    }

    fn refuse_if_named(&mut self, key: SocketKey, reason: &dyn Display) {
        let socket = &mut self.sockets[key];
        let (fd, standing) = (socket.file.fd(), &mut socket.standing);
        let Some(local) = kernel::local_address(fd)
            .ok()
            .filter(|_| !standing.is_refused && !standing.is_exempt)
        else {
            return;
        };
        let peer = kernel::peer_address(fd);
        let candidate = match (socket.protocol, peer.or(standing.destination)) {
            (Protocol::Udp, None) if local.port() == 0 => return,
            (Protocol::Udp, remote) => Candidate::Datagram { local, remote },
            (Protocol::Tcp, None)
                if standing.is_out_of_sight && Info::get(fd).is(TcpState::Listen) =>
            {
                Candidate::Listener(local)
            }
            // A listener's connections are judged one by one.
            (Protocol::Tcp, None) => return,
            (Protocol::Tcp, Some(client)) if socket.accepted => Candidate::Connection {
                client: client.ip(),
                server: local,
            },
            (Protocol::Tcp, Some(server)) => Candidate::Connection {
                client: local.ip(),
                server,
            },
        };
        if start::settings().selection().check(candidate).is_err() {
            standing.is_exempt |= peer.is_some();
            return;
        }
        standing.is_refused = true;
        HAS_FAILED.store(true, Relaxed);
        let to = peer
            .or(standing.destination)
            .map(|peer| format!(" to {peer}"));
        log::insist(format_args!(
            "error: --only names descriptor {fd} ({local}{}), which is not accelerated: {reason}; \
             --strict fails its calls with ENODEV",
            to.unwrap_or_default()
        ));
    }
}
