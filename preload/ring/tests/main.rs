//! The stream's calls one at a time, under loom, and against a hostile peer.

mod calls;
mod models;
mod stream;

#[cfg(feature = "fuzzing")]
#[test]
fn a_hostile_peer_is_withstood() {
    for seed in 0..5000 {
        let mut input = [0; 1000];
        fastrand::Rng::with_seed(seed).fill(&mut input);
        let outcome = std::panic::catch_unwind(|| sidewire_ring::fuzzing::withstand(&input));
        assert!(outcome.is_ok(), "seed {seed}");
    }
}
