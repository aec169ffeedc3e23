//! Which cases run again on rings, with their peer on our host.

use crate::{cases, comparison};
use libtest_mimic::Trial;
use sidewire_tests::conformance::selection::{self, Table, lists};

const ON_RINGS: Table = &[
    ("borrowing::", "a child that inherits a connection"),
    ("dying::", "a killed process"),
    ("ending::", "a process that exits"),
    (
        "executing::",
        "a connection that is inherited across `exec`",
    ),
    (
        "returning::",
        "a connection that one process holds alone again",
    ),
    ("sets::", "an epoll set that two processes use"),
    ("sharing::", "another user of the socket"),
    ("spawning::", "starting a helper"),
    ("states::", "leaving in any state, for any cause"),
    ("unsupported::", "what only the kernel serves"),
];

/// Except these.
const NOT_ON_RINGS: Table = &[
    ("borrowing::error_goes_with_a_datagram_socket", DATAGRAMS),
    ("borrowing::only_the_used_one_moves", INHERITED),
    ("borrowing::vfork_child_outlives_an_exit", UNACCEPTED),
    ("dying::killed_halfway_through_a_hand_back", REPAIR),
    ("dying::killed_where_repair_is_refused", REPAIR),
    (
        "dying::killed_with_bytes_lost_where_repair_is_refused",
        REPAIR,
    ),
    (
        "dying::killed_with_bytes_unread_where_repair_is_refused",
        REPAIR,
    ),
    ("ending::client_comes_during_the_exit", UNACCEPTED),
    ("ending::exit_when_only_some_can_move", REPAIR),
    ("ending::exit_with_connections_queued", UNACCEPTED),
    ("executing::datagram_socket_with_its_queue", DATAGRAMS),
    ("executing::listener_with_its_queue", UNACCEPTED),
    ("returning::datagram_socket_after_fork_and_exec", DATAGRAMS),
    ("returning::datagram_socket_of_a_daemon", DATAGRAMS),
    ("returning::datagram_socket_with_its_queue", DATAGRAMS),
    ("returning::idle_listener", STEERING),
    ("returning::listener_once_its_queue_is_empty", STEERING),
    ("returning::listener_with_a_local_client", STEERING),
    (
        "returning::not_past_the_memory_limit",
        "it limits the memory of the TCP stack",
    ),
    ("returning::while_blocked_in_accept", STEERING),
    ("returning::while_blocked_on_a_datagram", DATAGRAMS),
    (
        "returning::with_unacknowledged_bytes",
        "its peer has a filter, which keeps a socket off rings",
    ),
    ("sets::child_adds_a_new_connection", SHARED_SET),
    ("sets::new_program_adds", SHARED_SET),
    ("sets::new_program_waits", SHARED_SET),
    ("sharing::accepted_as_standard_output", UNACCEPTED),
    ("sharing::child_accepts_what_was_queued", UNACCEPTED),
    ("sharing::child_finishes_connecting", UNACCEPTED),
    ("sharing::child_reads_queued_datagrams", DATAGRAMS),
    ("sharing::datagram_socket_passed_with_its_queue", DATAGRAMS),
    ("sharing::listener_passed_with_its_queue", UNACCEPTED),
    ("sharing::made_as_standard_output", UNACCEPTED),
    (
        "spawning::unmoved_by_a_vfork_child_that_closes_them",
        INHERITED,
    ),
    ("spawning::unmoved_by_clone", INHERITED),
    ("spawning::unmoved_by_fork", INHERITED),
    ("spawning::unmoved_by_fork_and_exec", INHERITED),
    ("spawning::unmoved_by_popen", INHERITED),
    ("spawning::unmoved_by_posix_spawn", INHERITED),
    ("spawning::unmoved_by_system", INHERITED),
    ("spawning::unmoved_by_vfork", INHERITED),
    ("states::blocked_in_accept::", UNACCEPTED),
    ("states::blocked_in_connect::", UNACCEPTED),
    ("states::blocked_on_a_datagram::", DATAGRAMS),
    ("states::queued_connections::", UNACCEPTED),
    ("states::queued_datagrams::", DATAGRAMS),
    ("states::refused::", UNACCEPTED),
    ("states::still_connecting::", UNACCEPTED),
];
const UNACCEPTED: &str = "the socket is the kernel's before a connection is accepted";
const SHARED_SET: &str = "its connection joins a set that is shared already";
const REPAIR: &str = "it interrupts a hand-back by repair mode, which rings do not use";
const STEERING: &str = "it awaits the steering of a listener's port";
const INHERITED: &str = "it expects an inherited socket to stay, and that one leaves its ring";
const DATAGRAMS: &str = "it has only UDP sockets";

pub(crate) fn trials(show_transcript: bool) -> impl Iterator<Item = Trial> {
    let chosen = cases::all().filter(|it| lists(ON_RINGS, it) && !lists(NOT_ON_RINGS, it));
    let trials = chosen.flat_map(move |case| {
        selection::on_rings(case).map(move |it| comparison::trial(case, it, show_transcript))
    });
    trials.chain([Trial::test("tables_of_rings_name_cases", || {
        let cases: Vec<_> = cases::all().collect();
        comparison::passes(selection::stale_entries(&[ON_RINGS, NOT_ON_RINGS], &cases))
    })])
}
