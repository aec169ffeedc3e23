//! One connection: smoltcp's socket, and around it what Linux has and smoltcp lacks.

mod acks;
mod burst;
mod calls;
mod closing;
mod express;
mod growth;
mod handshake;
mod input;
mod output;
mod path;
mod recording;
mod stamps;
mod status;
mod timers;
mod transfer;
mod urgent;

use super::Shared;
use super::error::TcpError;
use super::header::Envelope;
use super::info::TcpState;
use super::machine::{Capacity, Machine};
use super::options::TcpOptions;
use super::recovery::Recovery;
use super::replies::Throttle;
use super::send_queue::SendQueue;
use super::seq::Seq;
use super::snapshot::Urgent;
use super::timestamps::TimestampClock;
use super::window::ReceiveWindow;
use crate::event::{Readiness, Token};
use crate::flow::Flow;
use crate::time::Instant;
use acks::{Acks, SackReport};
use core::cell::Cell;
use path::SegmentSize;
use timers::Timers;

pub use calls::ReceiveMode;

/// Who answers for a connection.
#[derive(Clone, Copy, Debug)]
pub(super) enum Owner {
    /// It waits in an accept queue.
    Listener,
    Program(Token),
    /// It has been closed, under this token if it ever had one.
    Nobody(Option<Token>),
}

bitflags::bitflags! {
    /// What to do at the next transmission, besides sending data and ACKs.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    struct Actions: u8 {
        const SYN = 1;
        const RESET = 2;
        /// A window probe or a keep-alive.
        const PROBE = 4;
        /// Only ask the wire for the MTU.
        const READ_PATH = 8;
        /// Announce a window of zero, since there is no memory for what was promised.
        const CLOSE_WINDOW = 16;
    }
}

/// The window that the peer offers.
#[derive(Default)]
struct SendWindow {
    end: Seq,
    size: usize,
    largest: usize,
    /// `None` if windows are not scaled.
    shift: Option<u8>,
    /// SND.WL1
    updated_by: Seq,
    /// The end of the last flight that was sent again because the window had closed on it.
    resent_until: Option<Seq>,
}

/// What the program has written and the peer has not acknowledged.
struct Outbox {
    /// Starts at SND.UNA. Retransmissions come from here, since smoltcp's own are too crude.
    bytes: SendQueue,
    /// How many at the end have not been given to smoltcp.
    unsent: usize,
    /// A FIN follows them.
    fin_pending: bool,
    /// `SO_SNDBUF`
    limit: usize,
    /// The last write had `MSG_MORE`.
    more: bool,
    /// What is unsent must go, even in a short segment.
    push: bool,
    /// From here a segment may go that is cut short by the peer's window, which has stayed small.
    overdue: Option<Seq>,
    /// The end of the last short segment, while it is unacknowledged.
    short_segment: Option<Seq>,
    /// Someone has found no room, and is to be woken when there is.
    awaited: Cell<bool>,
}

impl Outbox {
    #[inline]
    fn in_flight(&self) -> usize {
        self.bytes.len() - self.unsent
    }

    #[inline]
    fn has_pending(&self) -> bool {
        self.unsent > 0 || self.fin_pending
    }
}

/// Totals for `TCP_INFO`.
#[derive(Default)]
struct Totals {
    bytes_sent: u64,
    bytes_retransmitted: u64,
    bytes_acknowledged: u64,
    bytes_received: u64,
    retransmissions: u32,
    segments_sent: u32,
    segments_received: u32,
}

pub(crate) struct Connection {
    owner: Owner,
    /// It is in the stack's queue of connections with output.
    is_queued: bool,
    /// The stack's table of flows leads to it.
    holds_flow: bool,
    machine: Machine,
    envelope: Envelope,
    /// The interface of a link-local peer.
    scope: u32,
    options: TcpOptions,
    outbox: Outbox,
    size: SegmentSize,
    send_window: SendWindow,
    receive_window: ReceiveWindow,
    recovery: Recovery,
    acks: Acks,
    sacks: SackReport,
    clock: Option<TimestampClock>,
    throttle: Throttle,
    timers: Timers,
    actions: Actions,
    /// Where the peer's stream ends, if its FIN has overtaken data.
    early_fin: Option<Seq>,
    fin_received: bool,
    /// Until the program has read past its mark.
    urgent: Option<Urgent>,
    receive_shut: bool,
    send_shut: bool,
    /// It has ended other than by an exchange of FINs.
    was_aborted: bool,
    /// It began in another stack, so `totals` do not go back to its start.
    is_imported: bool,
    /// `SO_ERROR`
    error: Option<TcpError>,
    /// What ICMP last said, to be reported if the connection times out.
    soft_error: Option<TcpError>,
    totals: Totals,
    arrivals: Option<Box<stamps::Arrivals>>,
}

impl Connection {
    fn new(
        now: Instant,
        machine: Machine,
        (envelope, scope): (Envelope, u32),
        receive_window: ReceiveWindow,
        options: &TcpOptions,
        shared: &Shared,
    ) -> Self {
        let mut connection = Self {
            owner: Owner::Listener,
            is_queued: false,
            holds_flow: true,
            envelope,
            scope,
            options: options.under(&shared.config),
            outbox: Outbox {
                bytes: SendQueue::new(shared.store),
                unsent: 0,
                fin_pending: false,
                limit: 0,
                more: false,
                push: false,
                overdue: None,
                short_segment: None,
                awaited: Cell::new(false),
            },
            size: SegmentSize::new(&shared.config),
            send_window: SendWindow::default(),
            receive_window,
            recovery: Recovery::new(now, machine.send_next(), &shared.config),
            acks: Acks::new(),
            sacks: SackReport::default(),
            clock: None,
            throttle: Throttle::default(),
            timers: Timers::new(now),
            actions: Actions::empty(),
            early_fin: None,
            fin_received: false,
            urgent: None,
            receive_shut: false,
            send_shut: false,
            was_aborted: false,
            is_imported: false,
            error: None,
            soft_error: None,
            totals: Totals::default(),
            arrivals: None,
            machine,
        };
        connection.size_send_buffer(&shared.config);
        connection
    }

    pub(super) fn flow(&self) -> Flow {
        self.envelope.flow()
    }

    pub(super) fn owner(&self) -> Owner {
        self.owner
    }

    pub(super) fn give_to(&mut self, token: Token) {
        self.owner = Owner::Program(token);
        self.record_settings();
    }

    /// Says whether it has output and was not queued yet. The caller must then queue it.
    #[inline(always)]
    pub(super) fn join_queue(&mut self) -> bool {
        let joins = !self.is_queued && self.has_output();
        if joins {
            self.is_queued = true;
        }
        joins
    }

    /// Says whether it was queued.
    #[inline]
    pub(super) fn leave_queue(&mut self) -> bool {
        core::mem::take(&mut self.is_queued)
    }

    /// Gives up its flow, unless it has already.
    pub(super) fn release_flow(&mut self) -> Option<Flow> {
        core::mem::take(&mut self.holds_flow).then(|| self.flow())
    }

    /// Whether packets that come in on `interface` are for this connection.
    #[inline]
    pub(super) fn hears(&self, interface: u32) -> bool {
        let bound = self.envelope.route.interface;
        bound.is_none_or(|bound| bound == interface)
    }

    pub(crate) fn orphan_token(&self) -> Option<Token> {
        match self.owner {
            Owner::Nobody(token) => token,
            _ => None,
        }
    }

    #[inline]
    pub(crate) fn is_opening(&self) -> bool {
        let state = self.machine.state();
        matches!(state, TcpState::SynSent | TcpState::SynReceived)
    }

    #[inline]
    pub(super) fn has_ended(&self) -> bool {
        matches!(self.machine.state(), TcpState::Closed | TcpState::TimeWait)
    }

    #[inline]
    fn wake(&self, edges: Readiness, shared: &mut Shared) {
        if let Owner::Program(token) = self.owner {
            shared.events.wake(token, edges);
        }
    }

    /// Linux wakes every waiter at a change of state, whatever it waits for.
    fn wake_all(&self, shared: &mut Shared) {
        self.wake(Readiness::all(), shared);
    }

    pub(crate) fn catch_up(&mut self, shared: &mut Shared) {
        self.machine.use_lull(&mut shared.engine);
    }

    fn resize(&mut self, capacity: Capacity, shared: &mut Shared) {
        let in_flight = self.outbox.in_flight();
        self.machine.resize(&mut shared.engine, capacity, in_flight);
    }
}

/// The size to which any buffer may grow, however short memory is.
const ASSURED: usize = 32 << 10;

/// A buffer size with room to spare for `needed` bytes, so that growing stays rare.
fn roomy(needed: usize) -> usize {
    (2 * needed)
        .next_power_of_two()
        .clamp(ASSURED, Capacity::LIMIT)
}
