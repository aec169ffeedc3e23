//! The body of the `frames` fuzz target, on random inputs.

use sidewire_stack_harness::garbage::withstand;

#[test]
fn a_peer_that_talks_nonsense_in_any_state() {
    for seed in crate::simulation::seeds() {
        let mut input = [0; 1500];
        fastrand::Rng::with_seed(seed).fill(&mut input);
        let outcome = std::panic::catch_unwind(|| withstand(&input));
        assert!(outcome.is_ok(), "seed {seed}");
    }
}
