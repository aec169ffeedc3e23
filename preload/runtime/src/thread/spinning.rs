//! When a thread that talks through rings must not spin: its peer, or any other thread, needs its
//! processor.

use std::cell::Cell;
use std::mem::MaybeUninit;
use std::time::Duration;

use sidewire_control::settings;
use sidewire_engine::clock;
use sidewire_stack::Instant;
use sidewire_sys::syscall;

/// A peer on this processor still counts for this long beside others that are elsewhere.
const AMONG_OTHERS: Duration = Duration::from_micros(200);
/// And for this long in a thread that also has devices to watch.
const BESIDE_DEVICES: Duration = Duration::from_millis(10);
/// A thread that is preempted so often within that time has competitors.
const CROWDED: (u64, Duration) = (4, Duration::from_millis(10));
/// It then sleeps at once for this long.
const REST: Duration = Duration::from_millis(30);

/// A thread that has spun this long offers its processor to others, this often.
const OFFER: (Duration, Duration) = (Duration::from_micros(4), Duration::from_millis(1));
/// An offer that lasts longer has been taken.
const LONGEST_REFUSAL: Duration = Duration::from_micros(10);

pub(crate) struct Spinning {
    /// The last peer that it talked to has run on its processor.
    is_sharing: Cell<bool>,
    shared_at: Cell<Instant>,
    rests_until: Cell<Instant>,
    /// When its preemptions were last counted, and how many they were.
    counted: Cell<(Instant, u64)>,
    next_offer: Cell<Instant>,
    was_offer_taken: Cell<bool>,
}

fn preemptions() -> u64 {
    let mut usage = MaybeUninit::<libc::rusage>::zeroed();
    // SAFETY: the kernel writes one `rusage`, of which zeros are a valid value too.
    unsafe {
        let _ = syscall!(SYS_getrusage, libc::RUSAGE_THREAD, usage.as_mut_ptr());
        usage.assume_init().ru_nivcsw as u64
    }
}

impl Spinning {
    pub(super) const fn new() -> Self {
        let never = Instant::from_nanos(0);
        Self {
            is_sharing: Cell::new(false),
            shared_at: Cell::new(never),
            rests_until: Cell::new(never),
            counted: Cell::new((never, 0)),
            next_offer: Cell::new(never),
            was_offer_taken: Cell::new(false),
        }
    }

    /// For each read or write of a ring.
    #[inline]
    pub(crate) fn note_peer(&self, is_on_our_processor: bool, now: Instant) {
        self.is_sharing.set(is_on_our_processor);
        if is_on_our_processor {
            self.shared_at.set(now);
        }
        if now >= self.counted.get().0 + CROWDED.1 {
            self.count_preemptions(now);
        }
    }

    /// The `latency` profile says that the thread has its processor to itself.
    #[cold]
    fn count_preemptions(&self, now: Instant) {
        let is_heeded = !settings::current().shares_memory_at_once();
        let count = if is_heeded { preemptions() } else { 0 };
        let (then, before) = self.counted.replace((now, count));
        let periods = now.saturating_duration_since(then).as_nanos() / CROWDED.1.as_nanos();
        if u128::from(count.saturating_sub(before)) >= periods * u128::from(CROWDED.0) {
            self.rests_until.set(now + REST);
        }
    }

    /// The scheduler seldom preempts so short a spin, however many threads are waiting their turn.
    #[cold]
    pub(crate) fn offer_processor(&self) {
        if settings::current().shares_memory_at_once() {
            return self.next_offer.set(clock::NEVER);
        }
        let before = clock::now();
        // SAFETY: the call takes no pointer.
        let _ = unsafe { syscall!(SYS_sched_yield, 0) };
        let now = clock::now();
        let is_taken = now > before + LONGEST_REFUSAL;
        // Once may be chance, so the offer is repeated at once.
        if self.was_offer_taken.replace(is_taken) && is_taken {
            self.rests_until.set(now + REST);
        }
        self.next_offer
            .set(if is_taken { now } else { now + OFFER.1 });
    }

    /// For a spinning thread whose last traffic was at `since`.
    pub(crate) fn is_offer_due(&self, since: Instant, now: Instant) -> bool {
        now >= self.next_offer.get().max(since + OFFER.0)
    }

    #[inline(never)]
    pub(crate) fn is_harmful(&self, now: Instant, has_devices: bool) -> bool {
        let within = |time| now < self.shared_at.get() + time;
        now < self.rests_until.get()
            || within(AMONG_OTHERS)
            || self.is_sharing.get() && (!has_devices || within(BESIDE_DEVICES))
    }
}
