//! The runtime without the preload, where a fuzzer or a sanitizer can watch it.

pub mod messages;
pub mod settings;
mod socket;
#[cfg(test)]
mod threads;

/// The tests share one runtime, so they take turns: a `fork` in one would hand back the other's
/// connections.
#[cfg(test)]
fn take_turn() -> std::sync::MutexGuard<'static, ()> {
    static TURN: std::sync::Mutex<()> = std::sync::Mutex::new(());
    TURN.lock().unwrap_or_else(|it| it.into_inner())
}

#[cfg(test)]
fn random_inputs(count: u64) -> impl Iterator<Item = Vec<u8>> {
    (0..count).map(|seed| {
        let mut input = vec![0; 1000];
        fastrand::Rng::with_seed(seed).fill(&mut input);
        input
    })
}
