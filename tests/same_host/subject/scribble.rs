//! A mock of a broken peer, which overwrites its own shared memory, and calls for the other end.

use std::fs;
use std::sync::OnceLock;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use sidewire_tests::Random;
use sidewire_tests::conformance::kit::*;

use super::stream::{DONE, piece};

static MAPPINGS: OnceLock<Vec<&[AtomicU64]>> = OnceLock::new();

/// The second mappings stay even if this process's library gives the ring up.
pub(super) fn map_ring_again() -> String {
    let map_again = |line: &str| {
        let range = line.split(' ').next().unwrap().split_once('-').unwrap();
        let [start, end] = [range.0, range.1].map(|it| usize::from_str_radix(it, 16).unwrap());
        // SAFETY: with an old size of 0, Linux maps the same pages at a new address and changes
        // nothing else. That mapping is never removed, and any bits are a number.
        unsafe {
            let copy = mremap(start as *mut c_void, 0, end - start, MREMAP_MAYMOVE);
            assert_ne!(copy, MAP_FAILED);
            std::slice::from_raw_parts(copy.cast::<AtomicU64>(), (end - start) / 8)
        }
    };
    let maps = fs::read_to_string("/proc/self/maps").unwrap();
    let is_ring = |line: &&str| line.contains("sidewire-ring") && line.contains(" rw-s ");
    let mappings = MAPPINGS.get_or_init(|| maps.lines().filter(is_ring).map(map_again).collect());
    mappings.len().to_string()
}

/// Noise everywhere is the easiest nonsense to see through, so most seeds change only a few of the
/// first words, where the counters are, and only by a little.
pub(super) fn scribble(seed: u64) -> String {
    let mut random = Random::new(seed);
    for words in MAPPINGS.get().unwrap() {
        if seed.is_multiple_of(4) {
            (words.iter()).for_each(|word| word.store(random.below(usize::MAX) as u64, Relaxed));
            continue;
        }
        let first = &words[..128];
        let used: Vec<_> = first.iter().filter(|it| it.load(Relaxed) != 0).collect();
        for _ in 0..random.magnitude(3) {
            let word = match random.below(2 * used.len() + 1) {
                index if index < used.len() => used[index],
                _ => &first[random.below(first.len())],
            };
            match random.below(4) {
                0 => word.fetch_add(random.magnitude(22) as u64, Relaxed),
                1 => word.fetch_sub(random.magnitude(22) as u64, Relaxed),
                2 => word.fetch_xor(1 << random.below(64), Relaxed),
                _ => word.fetch_xor(1 << 63, Relaxed),
            };
        }
    }
    DONE.into()
}

/// Calls that must not wait. They may fail, but never claim more bytes than they were given.
pub(super) fn try_everything(socket: &Descriptor, rounds: u64) -> String {
    let mut random = Random::new(rounds);
    for _ in 0..rounds {
        let length = random.magnitude(17);
        let sent = socket.send(piece(0, length as u64), MSG_DONTWAIT | MSG_NOSIGNAL);
        assert!(sent.unwrap_or(0) <= length as i64);
        for flags in [MSG_PEEK, 0] {
            let received = socket.recv(length, MSG_DONTWAIT | flags);
            assert!(received.map_or(0, |Bytes(bytes)| bytes.len()) <= length);
        }
        assert!(socket.unread().unwrap() >= 0);
        socket.readiness();
    }
    DONE.into()
}
