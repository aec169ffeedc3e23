//! `--strict` with `--only`: a socket that the rules name must be accelerated. One that is not is
//! reported, carries no more traffic, and makes the process end in failure.

use std::fmt::Display;
use std::net::SocketAddr;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use rustix::io::Errno;
use sidewire_control::settings::{self, Candidate};
use sidewire_control::{Reason, log};
use sidewire_drivers::Protocol;
use sidewire_engine::clock;
use sidewire_repair::Info;
use sidewire_stack::{Instant, TcpState};
use sidewire_sys::kernel;

use super::Manager;
use crate::socket::{Socket, State};

/// How long a socket may wait for adoption, as it does after each `fork`.
const GRACE: Duration = Duration::from_secs(1);

/// The launcher's status when it refuses to start a program.
pub(crate) const REFUSED: i32 = 125;

static HAS_FAILED: AtomicBool = AtomicBool::new(false);

/// What is kept of each socket for this.
#[derive(Default)]
pub(super) struct Standing {
    /// Where the call in progress is about to connect or send.
    destination: Option<SocketAddr>,
    /// When it last changed hands.
    since: Instant,
    /// For a UDP socket that is ours: since when the kernel may be carrying all its traffic.
    doubted: Option<Instant>,
    /// If it listens, we shall not see its connections.
    is_out_of_sight: bool,
    is_refused: bool,
    /// It is known to be none that the rules name.
    is_exempt: bool,
}

impl Standing {
    pub(super) fn note_new_state(&mut self) {
        if applies() {
            self.since = clock::now();
        }
    }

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
    crate::watch::has(crate::watch::STRICT)
}

/// The status with which the process ends, if the program gives `status`.
pub(crate) fn exit_status(status: i32) -> i32 {
    match status as u8 {
        0 if HAS_FAILED.load(Relaxed) => REFUSED,
        _ => status,
    }
}

/// In the child of a `fork`.
pub(crate) fn forget_parent() {
    HAS_FAILED.store(false, Relaxed);
}

impl Socket {
    /// Whether `--strict` has nothing to look into before or after a call.
    #[inline]
    pub(crate) fn is_in_order(&self, now: Instant) -> bool {
        let is_due = |since: Instant| now > since + GRACE;
        self.is_ours() && !self.standing.is_refused && !self.standing.doubted.is_some_and(is_due)
    }

    /// For a socket that is another's to answer for.
    pub(crate) fn exempt(&mut self) {
        self.standing.exempt();
    }

    pub(crate) fn note_out_of_sight(&mut self) {
        self.standing.is_out_of_sight = true;
    }
}

impl Manager<'_> {
    /// For each reason that is recorded.
    pub(super) fn judge_reason(&mut self, reason: &Reason) {
        if !applies() {
            return;
        }
        self.socket.standing.is_exempt |=
            matches!(reason, Reason::NotSelected | Reason::Excepted(_));
        if self.socket.is_ours() {
            self.socket.standing.doubted.get_or_insert_with(clock::now);
        } else if !reason.is_excused() && !reason.ends_unannounced() {
            self.refuse_if_named(reason);
        }
    }

    /// For one that is not in order, with the reason that was `recorded` for it.
    #[cold]
    pub(crate) fn check_strictly(
        &mut self,
        recorded: Option<Reason>,
        destination: Option<SocketAddr>,
    ) -> Result<(), Errno> {
        self.socket.standing.destination = destination;
        let is_overdue = clock::now() > self.socket.standing.since + GRACE;
        let reason = match self.socket.state {
            State::Kernel => recorded,
            State::Pending(_) if is_overdue => recorded,
            State::Shared if is_overdue => Some(self.socket.reason_while_shared()),
            State::Datagram(_) => {
                self.socket.standing.doubted = Some(clock::now());
                if let Some(cause) =
                    self.socket
                        .why_not_accelerated(self.engine, self.network, recorded.as_ref())
                {
                    self.refuse_if_named(&cause);
                }
                None
            }
            _ => None,
        };
        if let Some(reason) = reason.filter(|reason| !reason.is_excused()) {
            self.refuse_if_named(&reason);
        }
        let is_refused = self.socket.standing.is_refused;
        if is_refused {
            Err(Errno::NODEV)
        } else {
            Ok(())
        }
    }

    fn refuse_if_named(&mut self, reason: &dyn Display) {
        let (fd, standing) = (self.socket.file.fd(), &mut self.socket.standing);
        let Some(local) = kernel::local_address(fd)
            .ok()
            .filter(|_| !standing.is_refused && !standing.is_exempt)
        else {
            return;
        };
        let peer = kernel::peer_address(fd);
        let candidate = match (self.socket.protocol, peer.or(standing.destination)) {
            (Protocol::Udp, None) if local.port() == 0 => return,
            (Protocol::Udp, remote) => Candidate::Datagram { local, remote },
            (Protocol::Tcp, None)
                if standing.is_out_of_sight && Info::get(fd).is(TcpState::Listen) =>
            {
                Candidate::Listener(local)
            }
            // A listener's connections are judged one by one.
            (Protocol::Tcp, None) => return,
            (Protocol::Tcp, Some(client)) if self.socket.accepted => Candidate::Connection {
                client: client.ip(),
                server: local,
            },
            (Protocol::Tcp, Some(server)) => Candidate::Connection {
                client: local.ip(),
                server,
            },
        };
        if settings::current().selection().check(candidate).is_err() {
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
