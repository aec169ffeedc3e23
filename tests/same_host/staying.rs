//! Connections that stay on TCP by a setting or for their peer, and what `stat` says of them.

use sidewire_tests::named_tests;

use crate::end::End;
use crate::process::{DEFAULT, LATENCY, Launch, PLAIN, with_flags};
use crate::scene::{PORT, Scene, Tests, UNREAD};

pub(crate) const TESTS: Tests = named_tests![
    with_same_host_off,
    with_except,
    outside_only,
    not_for_a_rule_that_does_not_fit,
    with_a_plain_peer,
    with_a_plain_peer_under_latency,
];

const UNANSWERED: &str = "has not answered";

/// Runs `check` on the ends of `ours` and `theirs`, with each as the client in turn.
fn assert_stays(ours: Launch, theirs: Launch, check: impl Fn(&End, &End)) {
    for (index, launches) in [[ours, theirs], [theirs, ours]].into_iter().enumerate() {
        let scene = Scene::new();
        let pair = scene.pair(launches);
        scene.assert_stays_on_tcp(&pair);
        let ends = pair.ends();
        for end in ends {
            assert!(!end.subject.has_a_ring());
            end.write(UNREAD);
        }
        ends.iter().for_each(|end| end.read(UNREAD));
        check(ends[index], ends[1 - index]);
        pair.hang_up();
    }
}

fn assert_kept_by(flags: &str, reason: &str) {
    assert_stays(with_flags(flags), DEFAULT, |ours, theirs| {
        ours.assert_reason(reason);
        theirs.assert_reason(UNANSWERED);
    });
}

fn with_same_host_off() {
    assert_kept_by("--same-host off", "--same-host is off");
}

fn with_except() {
    let flags = format!("--except tcp:{PORT}");
    assert_kept_by(&flags, &flags);
}

fn outside_only() {
    assert_kept_by("--only udp", "--only");
}

fn not_for_a_rule_that_does_not_fit() {
    let scene = Scene::new();
    let flags = [
        format!("--except tcp:{}", PORT + 1),
        format!("--only tcp:127.0.0.1:{PORT}"),
    ];
    let pair = scene.ring(flags.each_ref().map(|it| with_flags(it)));
    scene.assert_bypassed(|| pair.rally(1));
}

fn with_a_plain_peer() {
    assert_stays(DEFAULT, PLAIN, |ours, _| {
        ours.assert_reason(UNANSWERED);
        assert_eq!(ours.subject.threads(), 1);
    });
}

fn with_a_plain_peer_under_latency() {
    assert_stays(LATENCY, PLAIN, |ours, _| ours.assert_reason(UNANSWERED));
}
