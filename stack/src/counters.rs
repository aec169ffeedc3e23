//! Totals since the stack was made.

/// What the stack has done.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Counters {
    pub segments_received: u64,
    pub segments_sent: u64,
    pub datagrams_received: u64,
    pub datagrams_sent: u64,
    pub active_opens: u64,
    pub passive_opens: u64,
    pub resets_sent: u64,
    pub retransmissions: u64,
    pub retransmission_timeouts: u64,
    pub tail_probes: u64,
    pub syn_cookies_sent: u64,
    drops: [u64; DropReason::ALL.len()],
}

impl Counters {
    /// How many packets were dropped for `reason`.
    pub fn dropped(&self, reason: DropReason) -> u64 {
        self.drops[reason as usize]
    }

    #[cold]
    pub(crate) fn count_drop(&mut self, reason: DropReason) {
        self.drops[reason as usize] += 1;
    }
}

macro_rules! drop_reasons {
    ($($(#[$doc:meta])* $variant:ident = $name:literal,)*) => {
        /// Why a packet was dropped.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        pub enum DropReason {
            $($(#[$doc])* $variant,)*
        }

        impl DropReason {
            /// Every reason.
            pub const ALL: &[Self] = &[$(Self::$variant),*];

            /// A name for reports.
            pub const fn name(self) -> &'static str {
                match self {
                    $(Self::$variant => $name,)*
                }
            }
        }
    };
}

drop_reasons! {
    /// A header is cut short or contradicts itself.
    Malformed = "malformed",
    /// The IPv4, TCP, UDP or ICMP checksum is wrong.
    Checksum = "checksum",
    /// No host can have the source address, or TCP was sent to a group.
    ImpossibleAddress = "impossible_address",
    /// An IP fragment, or neither TCP nor UDP.
    Unsupported = "unsupported",
    /// Nothing is bound to the destination.
    NoSocket = "no_socket",
    /// The UDP socket's receive buffer is full.
    ReceiveBufferFull = "receive_buffer_full",
    /// The listener's accept queue is full.
    BacklogFull = "backlog_full",
    /// The segment lies outside the receive window, as a duplicate does.
    OutOfWindow = "out_of_window",
    /// The segment's timestamp is older than one already seen (RFC 7323, section 5).
    OldTimestamp = "old_timestamp",
    /// A reset, SYN, ACK or ICMP error that does not fit the connection (RFC 5961, RFC 5927).
    Unacceptable = "unacceptable",
    /// The segment would open one gap too many in the received data.
    TooManyGaps = "too_many_gaps",
    /// A reply was not sent because too many are waiting for the wire.
    ReplyQueueFull = "reply_queue_full",
    /// The connection's buffer is full, and the limit on memory keeps it from growing.
    MemoryLimit = "memory_limit",
}
