//! Which cases run again on a host with a firewall, on one with two paths, and on the emulated ConnectX.
//!
//! The tables take a case's name, or a module's with its `::`, and the reason.

use crate::case::{Case, Proof, Setting, Variant};
use crate::cases;

type Table = &'static [(&'static str, &'static str)];

/// These do not run behind the firewall, unless their own variants say so.
const NOT_FIREWALLED: Table = &[
    ("firewall::", "each case chooses its own rules"),
    ("multicast::firewall::", "each case chooses its own rules"),
    ("known::", "the differences are stated for a bare host"),
    (
        "multicast::moving::unicast_backlog_keeps_its_order",
        "it awaits acceleration without reading",
    ),
    (
        "multicast::moving::overflow_through_a_fork",
        "the kernel overflows before the first read",
    ),
];

/// Behind the firewall the kernel receives for a flow until the program has accepted it, or read
/// its first datagram. In these cases more arrives before that, so only sending is proved.
const READ_LATE: Table = &[
    ("listening::backlog", "connections wait in the queue"),
    ("listening::close_resets_the_queue", "nothing is accepted"),
    ("listening::data_before_accept", "as its name says"),
    ("listening::deferred_accept", "data comes before `accept`"),
    (
        "listening::listen_again_after_shutdown",
        "the queue is reset",
    ),
    ("listening::order", "data comes before `accept`"),
    ("listening::reset_before_accept", "as its name says"),
    ("masks::while_connecting", "the peer closes before any call"),
    (
        "multicast::changes::segmented_by_the_sender",
        "the first datagram is several",
    ),
    (
        "multicast::receiving::beside_other_subscribers",
        "the kernel gives each a first datagram",
    ),
    (
        "multicast::receiving::groups_on_one_port",
        "the kernel gives each a first datagram",
    ),
    (
        "multicast::receiving::overhearing",
        "the kernel gives each a first datagram",
    ),
    (
        "multicast::receiving::reusing_the_port",
        "the kernel gives each a first datagram",
    ),
    (
        "option_effects::user_timeout_on_a_closed_window",
        "the last probe's answer comes after the end",
    ),
    ("peers::fast_open_client", "data comes before `accept`"),
    (
        "peers::simultaneous_open",
        "the handshake has a segment more",
    ),
    (
        "timestamps::set_before_connecting",
        "data comes before `accept`",
    ),
    (
        "transitions::datagram_socket_turns_to_loopback",
        "the flow starts twice",
    ),
    (
        "waiting::connecting_a_member_wakes_epoll",
        "data comes before any call",
    ),
];

/// Behind the firewall, the connections of these cases cannot be adopted.
const NOT_ADOPTED: Table = &[
    (
        "listening::accept_errors",
        "the peer has closed before `accept`",
    ),
    (
        "listening::fin_before_accept",
        "the peer has closed before `accept`",
    ),
    ("peers::congestion_notification", "the kernel agrees to ECN"),
    (
        "waiting::threads_share_a_listener",
        "peers have closed before `accept`",
    ),
];

/// These do not run on the emulated ConnectX.
const NOT_EMULATED: Table = &[
    ("fragments::datagrams_with_extension_headers", TWO_QUEUES),
    (
        "fragments::datagrams_with_several_extension_headers",
        TWO_QUEUES,
    ),
    ("fragments::in_order_with_timestamps", TWO_QUEUES),
    ("fragments::large_then_small", TWO_QUEUES),
    ("fragments::mixed_with_small_ones", TWO_QUEUES),
    ("host::asymmetric_routes", SECOND_LINK),
    ("host::link_is_deleted", SECOND_LINK),
    ("host::policy_by_port", SECOND_LINK),
    ("host::policy_by_source", SECOND_LINK),
    ("host::route_moves_to_another_link", SECOND_LINK),
    ("host::two_interfaces", SECOND_LINK),
    ("merging::in_order_while_descheduled", TWO_QUEUES),
    ("multicast::moving::feed_runs_through_forks", ONE_PROCESSOR),
    ("multicast::moving::joining_a_running_feed", ONE_PROCESSOR),
    (
        "multicast::moving::joining_beside_a_subscriber",
        ONE_PROCESSOR,
    ),
    (
        "multicast::moving::unicast_runs_through_forks",
        ONE_PROCESSOR,
    ),
    (
        "multicast::moving::unicast_runs_through_forks_without_bpf",
        ONE_PROCESSOR,
    ),
    (
        "multicast::receiving::interface_becomes_ineligible",
        SECOND_LINK,
    ),
    ("multicast::receiving::two_interfaces", SECOND_LINK),
    ("multicast::sending::choice_of_interface", SECOND_LINK),
    (
        "multicast::sending::interface_beside_packet_info",
        SECOND_LINK,
    ),
    ("multicast::sending::interface_by_address", SECOND_LINK),
    ("option_effects::bound_to_a_device", SECOND_LINK),
    ("option_effects::listener_bound_to_a_device", SECOND_LINK),
    ("routing::answers_come_by_a_second_link", SECOND_LINK),
    ("routing::answers_move_to_a_second_link", SECOND_LINK),
    ("routing::multipath", SECOND_LINK),
    ("routing::rule_appears_under_live_flows", SECOND_LINK),
    ("routing::rule_on_the_protocol", SECOND_LINK),
    ("routing::rule_on_the_source_port", SECOND_LINK),
    ("routing::rule_on_the_type_of_service", SECOND_LINK),
    ("routing::rule_on_the_user", SECOND_LINK),
    (
        "timestamps::combinations",
        "the adapter has a clock, and the kernel's TAP has none",
    ),
];
const SECOND_LINK: &str = "it needs a device on a second link";
const TWO_QUEUES: &str = "a NIC keeps no order between its queues, and Linux's TAP has one";
const ONE_PROCESSOR: &str = "it keeps the kernel from lagging by staying on one processor";

fn covers(entry: &str, case: &Case) -> bool {
    case.name() == entry || (entry.ends_with("::") && case.name().starts_with(entry))
}

fn lists(table: Table, case: &Case) -> bool {
    table.iter().any(|(entry, _)| covers(entry, case))
}

/// A fault for each entry that names no case.
pub(crate) fn stale_entries() -> Vec<String> {
    let entries = NOT_FIREWALLED
        .iter()
        .chain(READ_LATE)
        .chain(NOT_ADOPTED)
        .chain(NOT_EMULATED);
    entries
        .filter(|(entry, _)| !cases::all().any(|case| covers(entry, case)))
        .map(|(entry, reason)| format!("no case is {entry} ({reason})"))
        .collect()
}

/// What a case runs in beside its own variants. To save time that is only the first and the last
/// of them, which differ most.
pub(crate) fn further_variants(case: &Case) -> Vec<Variant> {
    let ends = [case.variants.first(), case.variants[1..].last()];
    let on = |setting| ends.into_iter().flatten().map(move |it| it.on(setting));
    let mut variants = Vec::new();
    if !lists(NOT_FIREWALLED, case) && case.variants[0].setting == Setting::Bare {
        let proof = match (lists(NOT_ADOPTED, case), lists(READ_LATE, case)) {
            (true, _) => Proof::Nothing,
            (false, true) => Proof::Sending,
            (false, false) => Proof::Whole,
        };
        variants.extend(on(Setting::Firewalled).map(|it| Variant { proof, ..it }));
    }
    if !lists(NOT_EMULATED, case) && case.variants[0].setting == Setting::Bare {
        variants.extend(on(Setting::Connectx));
    }
    if covers("host::", case) {
        variants.extend(on(Setting::TwoPaths));
    }
    variants
}
