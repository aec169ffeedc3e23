//! The runtime without the preload, where a fuzzer or a sanitizer can watch it.

mod messages;
mod settings;
mod socket;
mod threads;

fn random_inputs(count: u64) -> impl Iterator<Item = Vec<u8>> {
    (0..count).map(|seed| {
        let mut input = vec![0; 1000];
        fastrand::Rng::with_seed(seed).fill(&mut input);
        input
    })
}
