//! Which cases run again on a host with a firewall, on one with two paths, on the emulated ConnectX,
//! and on rings.
//!
//! The tables take a case's name, or a module's with its `::`, and the reason.

use crate::case::{Case, Proof, Setting, Variant};
use crate::cases;
use sidewire_tests::conformance::selection::{self, Table, covers, lists};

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

/// These run on rings, with their peer on our host.
const ON_RINGS: Table = &[
    ("cancellation::", WAITING),
    ("clones::", CALLING),
    ("closing::", STREAM),
    ("epoll::", WAITING),
    ("inline::", CALLING),
    ("library::", CALLING),
    ("masks::", WAITING),
    ("option_effects::", OPTIONS),
    ("option_sweep::", OPTIONS),
    ("option_values::", OPTIONS),
    ("rings::", CALLING),
    ("signal_masks::", WAITING),
    ("signals::", WAITING),
    ("splicing::", STREAM),
    ("streams::", STREAM),
    ("transitions::", OPTIONS),
    ("urgent::", STREAM),
    ("waiting::", WAITING),
];
const STREAM: &str = "what a stream delivers, and how it ends";
const WAITING: &str = "readiness, and what ends a wait";
const CALLING: &str = "the ways to reach a socket";
const OPTIONS: &str = "options and changes of a connection";

/// Except these.
const NOT_ON_RINGS: Table = &[
    ("cancellation::in_connect", UNACCEPTED),
    ("closing::lost_fin_is_sent_again", TAPPED),
    ("closing::shutdown_twice_sends_one_fin", TAPPED),
    ("epoll::added_before_bind", DATAGRAMS),
    ("epoll::added_before_refusal", UNACCEPTED),
    ("epoll::edge_on_datagram_error", DATAGRAMS),
    ("epoll::edge_on_each_datagram", DATAGRAMS),
    ("epoll::edge_on_each_datagram_sent", DATAGRAMS),
    ("epoll::set_in_select", DATAGRAMS),
    ("inline::kernels_option_before_the_scan", KEPT_BY_THE_KERNEL),
    ("inline::waited_on_before_the_scan", KEPT_BY_THE_KERNEL),
    ("library::number_closed_by_stdio", DATAGRAMS),
    ("masks::datagram_error", DATAGRAMS),
    ("masks::datagram_shutdown", DATAGRAMS),
    ("masks::datagram_socket", DATAGRAMS),
    ("masks::refused", UNACCEPTED),
    ("masks::while_connecting", UNACCEPTED),
    ("option_effects::bound_to_a_device", SECOND_LINK),
    ("option_effects::control_buffer_too_small", DATAGRAMS),
    ("option_effects::cork", TAPPED),
    ("option_effects::datagram_header_fields", DATAGRAMS),
    ("option_effects::datagram_overflow", DATAGRAMS),
    ("option_effects::datagram_timeout", DATAGRAMS),
    ("option_effects::dont_fragment", DATAGRAMS),
    (
        "option_effects::header_fields_by_control_message",
        DATAGRAMS,
    ),
    ("option_effects::keep_alive_probes", TAPPED),
    ("option_effects::listener_bound_to_a_device", SECOND_LINK),
    ("option_effects::nagle", TAPPED),
    ("option_effects::no_delay", TAPPED),
    ("option_effects::original_destination", DATAGRAMS),
    ("option_effects::packet_info", DATAGRAMS),
    ("option_effects::quick_ack", TAPPED),
    ("option_effects::received_header_fields", DATAGRAMS),
    ("option_effects::source_by_packet_info", DATAGRAMS),
    ("option_effects::stream_header_fields", TAPPED),
    ("option_values::datagram_defaults", DATAGRAMS),
    ("option_values::peer_name_option", UNACCEPTED),
    ("option_values::set_on_a_datagram_socket", DATAGRAMS),
    ("rings::kernel_thread_before_the_scan", KEPT_BY_THE_KERNEL),
    ("rings::registered_before_the_scan", KEPT_BY_THE_KERNEL),
    ("signals::connect_is_interrupted", TAPPED),
    ("splicing::sendfile_as_a_datagram", DATAGRAMS),
    ("streams::lost_segments_are_sent_again", TAPPED),
    ("streams::more", TAPPED),
    ("transitions::datagram_socket_turns_to_loopback", DATAGRAMS),
    ("transitions::listener_options_change", TAPPED),
    ("transitions::name_after_a_failed_connect", UNACCEPTED),
    ("transitions::one_shot_spent_before_bind", DATAGRAMS),
    ("transitions::options_outlive_a_failed_connect", TAPPED),
    ("transitions::reader_waits_before_bind", DATAGRAMS),
    ("transitions::sockets_after_root_is_regained", DATAGRAMS),
    ("waiting::connecting_a_member_wakes_epoll", UNACCEPTED),
    ("waiting::one_message_wakes_one_reader", DATAGRAMS),
    ("waiting::shutdown_wakes_a_datagram_reader", DATAGRAMS),
    ("waiting::shutdown_wakes_connect", UNACCEPTED),
    (
        "waiting::threads_share_a_listener",
        "its connections are shut down before `accept`",
    ),
];
const DATAGRAMS: &str = "it has only UDP sockets";
const UNACCEPTED: &str = "no connection is accepted";
const TAPPED: &str = "it looks at segments on the link";
const KEPT_BY_THE_KERNEL: &str = "its connection is the kernel's from the start";

pub(crate) fn stale_entries() -> Vec<String> {
    let tables = [
        NOT_FIREWALLED,
        READ_LATE,
        NOT_ADOPTED,
        NOT_EMULATED,
        ON_RINGS,
        NOT_ON_RINGS,
    ];
    selection::stale_entries(&tables, &cases::all().collect::<Vec<_>>())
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
    if lists(ON_RINGS, case) && !lists(NOT_ON_RINGS, case) {
        // A sweep waits for hundreds of rings.
        let most = if covers("option_sweep::", case) { 1 } else { 2 };
        variants.extend(selection::on_rings(case).take(most));
    }
    if covers("host::", case) {
        variants.extend(on(Setting::TwoPaths));
    }
    variants
}
