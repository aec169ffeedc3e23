//! What a rule, or an element of a verdict map, decides about a packet.

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Verdict {
    Accept,
    /// Goes on with the rule's next step.
    Continue,
    Return,
    Jump(usize),
    Goto(usize),
    /// Anything that a packet which bypassed the kernel would escape.
    Objection(Effect),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Effect {
    Drop,
    Reject,
    Queue,
    Log,
    Limit,
    Quota,
    Change,
    Mark,
    Track,
    Zone,
    Rewrite,
    Translate,
    Divert,
    Record,
    Unknown,
    TooComplex,
}

impl Effect {
    pub(super) fn words(self) -> &'static str {
        match self {
            Self::Drop => "may drop its packets",
            Self::Reject => "may reject its packets",
            Self::Queue => "may queue its packets for another program",
            Self::Log => "may log its packets",
            Self::Limit => "limits the rate of its packets",
            Self::Quota => "counts its packets against a quota",
            Self::Change => "may change its packets",
            Self::Mark => "may mark its packets",
            Self::Track => "may change how conntrack follows it",
            Self::Zone => "may put it in another conntrack zone",
            Self::Rewrite => "may rewrite its addresses or ports",
            Self::Translate => "may translate it",
            Self::Divert => "may copy or divert its packets",
            Self::Record => "may record its packets in a set or a list",
            Self::Unknown => "has a statement that sidewire does not know",
            Self::TooComplex => "leads through more rules than sidewire follows",
        }
    }
}
