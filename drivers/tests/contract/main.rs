//! What the `Device` and `Queue` traits promise, checked for each driver against a Linux peer.
//!
//! softnic, xdp, and verbs on the emulated ConnectX run wherever there is root. The others need a
//! device, and are asked for by name: `--ignored ud::` in the rxe tests, `--ignored verbs::` on hardware.

mod connectx;
mod descriptors;
mod failure;
mod queues;
mod receiving;
mod rig;
mod sleeping;
mod steering;
mod timestamps;
mod transmitting;
mod wiring;

// Linked in, it takes libibverbs' system calls to the emulated ConnectX.
use connectx_calls as _;
use rig::Rig;
use sidewire_connectx::Model;
use sidewire_drivers::DriverKind;

macro_rules! contract {
    ($(#[$attribute:meta])* $driver:ident = $rig:expr) => {
        mod $driver {
            use super::*;

            contract!(@cases ($rig) [$(#[$attribute])*]
                receiving::a_steered_datagram_comes_to_us_and_not_to_the_kernel
                receiving::a_syn_to_a_steered_port_gets_no_reset
                receiving::a_burst_arrives_in_order_and_within_the_limit
                receiving::buffers_are_reused_for_many_laps
                receiving::a_segmented_send_arrives_as_frames
                receiving::a_bad_checksum_is_never_vouched_for
                receiving::an_overrun_is_counted_and_passes
                steering::other_traffic_stays_with_the_kernel
                steering::a_connections_rule_takes_only_its_peer
                steering::a_shared_groups_rule_takes_only_its_sender
                steering::an_exclusive_groups_rule_takes_only_its_sender
                steering::a_running_flow_loses_nothing_when_it_is_steered
                steering::a_frame_for_another_mac_address_is_not_ours
                steering::flows_stay_ours_on_a_renamed_interface
                steering::a_flow_steered_twice_is_released_twice
                steering::a_frame_that_came_before_the_release_is_delivered
                steering::a_frame_that_the_kernel_got_is_not_delivered
                steering::fragments_stay_with_the_kernel
                steering::many_flows_are_told_apart
                steering::closing_gives_every_flow_back
                queues::a_flow_comes_only_to_its_queue
                queues::a_connections_rule_wins_over_another_queues_port
                queues::a_flow_steered_to_two_queues_reaches_both
                queues::both_copies_of_a_datagram_have_one_software_timestamp
                queues::a_group_reaches_each_of_its_queues_once
                queues::a_moving_flow_loses_nothing_and_stays_hidden
                queues::threads_use_their_queues_while_another_changes_rules
                queues::the_rules_end_with_the_device_though_its_queues_live_on
                queues::rules_can_change_after_their_queues_are_dropped
                queues::each_queue_reports_a_removed_device
                queues::queues_keep_their_flows_when_the_link_goes_down_and_up
                transmitting::frames_of_every_size_arrive_intact
                transmitting::the_device_fills_in_checksums_if_it_offers_to
                transmitting::frames_leave_in_order_for_many_laps
                transmitting::bursts_arrive_in_order_if_the_device_offers_to_cut_them
                transmitting::an_oversized_frame_is_refused_and_counted
                transmitting::an_abandoned_reservation_sends_nothing
                sleeping::each_arm_wakes_for_the_next_frame
                sleeping::a_frame_before_the_arm_is_found_by_the_next_receive
                timestamps::a_frame_has_the_time_of_its_arrival_once_that_is_asked_for
                timestamps::a_timed_flush_says_when_the_last_frame_left
                failure::a_link_that_goes_down_and_up_is_no_error
                failure::a_removed_device_wakes_the_sleeper_with_an_error
                failure::a_removed_device_is_noticed_while_spinning
            );
        }
    };
    (@cases $rig:tt $attributes:tt $($module:ident::$case:ident)*) => {
        $(contract!(@case $rig $attributes $module $case);)*
    };
    (@case ($rig:expr) [$(#[$attribute:meta])*] $module:ident $case:ident) => {
        #[test]
        $(#[$attribute])*
        fn $case() {
            crate::$module::$case($rig);
        }
    };
}

contract!(softnic = Rig::new(DriverKind::Softnic));
contract!(softnic_without_bpf = Rig::without_bpf());
contract!(mlx5_direct = Rig::emulated(Model::default(), connectx::DIRECT));
contract!(mlx5_portable = Rig::emulated(connectx::older(), connectx::PORTABLE));
contract!(xdp = Rig::new(DriverKind::Xdp));
contract!(
    #[ignore = "needs an RDMA device: tests/rxe/run"]
    ud = Rig::new(DriverKind::Ud)
);
contract!(
    #[ignore = "needs two cabled ConnectX ports: make test-hardware"]
    verbs = Rig::new(DriverKind::Verbs)
);
