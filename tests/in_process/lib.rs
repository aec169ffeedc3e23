//! The runtime without the preload, where a fuzzer or a sanitizer can watch it.

pub mod messages;
pub mod settings;
mod socket;
#[cfg(test)]
mod threads;

#[cfg(test)]
fn random_inputs(count: u64) -> impl Iterator<Item = Vec<u8>> {
    (0..count).map(|seed| {
        let mut input = vec![0; 1000];
        fastrand::Rng::with_seed(seed).fill(&mut input);
        input
    })
}
