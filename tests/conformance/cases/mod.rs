//! The cases, by area.

mod batches;
mod cancellation;
mod clones;
mod closing;
mod connecting;
mod datagrams;
mod dual_stack;
mod epoll;
mod fallback;
mod firewall;
mod flows;
mod fragments;
mod generated;
mod host;
mod inline;
mod known;
mod library;
mod listening;
mod loader;
mod masks;
mod merging;
mod metrics;
mod multicast;
mod option_effects;
mod option_sweep;
mod option_values;
mod peers;
mod priority;
mod repeats;
mod rings;
mod routing;
mod same_host;
mod shared_ports;
mod signal_masks;
mod signals;
mod splicing;
mod stacks;
mod streams;
mod sysctls;
mod time_wait;
mod timestamps;
mod transitions;
mod urgent;
mod waiting;
mod warming;

use crate::case::Case;
pub(crate) use timestamps::keep_linux_stamping;

pub(crate) fn all() -> impl Iterator<Item = &'static Case> {
    [
        batches::CASES,
        cancellation::CASES,
        clones::CASES,
        closing::CASES,
        connecting::CASES,
        datagrams::CASES,
        dual_stack::CASES,
        epoll::CASES,
        fallback::CASES,
        firewall::filtering::CASES,
        firewall::later_packets::CASES,
        firewall::replaying::CASES,
        firewall::starting::CASES,
        firewall::tracking::CASES,
        firewall::translating::CASES,
        fragments::CASES,
        generated::CASES,
        host::CASES,
        inline::CASES,
        known::CASES,
        library::CASES,
        listening::CASES,
        loader::CASES,
        masks::CASES,
        merging::CASES,
        metrics::CASES,
        multicast::changes::CASES,
        multicast::firewall::CASES,
        multicast::moving::CASES,
        multicast::receiving::CASES,
        multicast::sending::CASES,
        option_effects::CASES,
        option_sweep::CASES,
        option_values::CASES,
        peers::CASES,
        priority::CASES,
        repeats::CASES,
        rings::CASES,
        routing::CASES,
        same_host::CASES,
        shared_ports::CASES,
        signal_masks::CASES,
        signals::CASES,
        splicing::CASES,
        stacks::CASES,
        streams::CASES,
        sysctls::CASES,
        time_wait::CASES,
        timestamps::CASES,
        transitions::CASES,
        urgent::CASES,
        waiting::CASES,
        warming::CASES,
    ]
    .into_iter()
    .flatten()
}
