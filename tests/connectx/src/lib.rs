//! An emulated ConnectX, on which the real libibverbs and libmlx5 run unchanged. For tests only.
//!
//! ```text
//! program ─ libmlx5 ─ rings, doorbells ─┐
//!                                    adapter ── TAP ── far host
//! near host's kernel ─ TAP ─────────────┘
//! ```
//!
//! A thread of the test plays the kernel's driver and the adapter. It reaches a program's memory
//! through `/proc`, and a small library in the program (`calls/`) brings it the commands. It shares
//! no code with sidewire's drivers. Whatever no correct program does fails the test, as its lab ends.

mod adapter;
mod bytes;
mod driver;
mod model;
mod nic;
mod port;
pub mod protocol;
mod sysfs;

use std::io::{self, PipeWriter};
use std::ops::Range;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, poll};
use sidewire_lab::{Card, Lab};

use adapter::Adapter;
pub use adapter::Holds;
pub use model::{Chip, Clocks, Model};
pub use nic::completions::Syndrome;
pub use nic::{Faults, Step};
use port::Port;
pub use sysfs::DEVICE_NAME;
use sysfs::Sysfs;

/// The near host's adapter. It works for as long as this, or its lab, exists.
pub struct Connectx {
    adapter: Arc<Mutex<Adapter>>,
    sysfs: Arc<Sysfs>,
    /// Closing the pipe ends the thread.
    running: Option<(PipeWriter, JoinHandle<()>)>,
}

/// A lab whose first link is the adapter's.
pub fn lab(model: Model) -> (Lab, Arc<Connectx>) {
    let plugged = Lab::with_card(|[near, far], link| {
        let kernel = near.run(|| Port::create(&link.near))?;
        let ports = [kernel, far.run(|| Port::create(&link.far))?];
        let sysfs = Arc::new(Sysfs::new(model, &link.near)?);
        let adapter = Adapter::new(model, Arc::clone(&sysfs), ports)?;
        Connectx::start(adapter, sysfs)
    });
    plugged.unwrap_or_else(|error| panic!("{error}"))
}

fn lock(adapter: &Mutex<Adapter>) -> MutexGuard<'_, Adapter> {
    adapter.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Connectx {
    fn start(adapter: Adapter, sysfs: Arc<Sysfs>) -> io::Result<Self> {
        let (adapter, (stop, stopper)) = (Arc::new(Mutex::new(adapter)), io::pipe()?);
        let shared = Arc::clone(&adapter);
        let thread = thread::Builder::new().name("connectx".into());
        let thread = thread.spawn(move || run(&shared, &stop))?;
        Ok(Self {
            adapter,
            sysfs,
            running: Some((stopper, thread)),
        })
    }

    fn adapter(&self) -> MutexGuard<'_, Adapter> {
        lock(&self.adapter)
    }

    pub fn hold(&self, holds: Holds) {
        self.adapter().hold(holds);
    }

    pub fn inject(&self, faults: Faults) {
        self.adapter().nic().faults = faults;
    }

    /// As unloading `mlx5_ib` does. The interface stays.
    pub fn remove(&self) {
        self.adapter().remove_device();
    }

    /// Does `work` as at boot, when libibverbs cannot yet see the device.
    pub fn without_node<T>(&self, work: impl FnOnce() -> T) -> T {
        self.sysfs.show_node(false).unwrap();
        let result = work();
        self.sysfs.show_node(true).unwrap();
        result
    }

    /// Executes whatever has been rung, and gives the steps. Hold the sends, and make none meanwhile.
    pub fn send_now(&self) -> Vec<Step> {
        let mut adapter = self.adapter();
        adapter.nic().steps = Some(Vec::new());
        adapter.send_now();
        adapter.nic().steps.take().unwrap_or_default()
    }

    /// Drops held frames until the oldest `is_wanted`, and says whether one is left.
    pub fn drop_until(&self, is_wanted: impl Fn(&[u8]) -> bool) -> bool {
        let mut adapter = self.adapter();
        while adapter.held().pop_front_if(|it| !is_wanted(it)).is_some() {}
        !adapter.held().is_empty()
    }

    /// Delivers the oldest held frame.
    pub fn admit(&self) {
        self.adapter().admit();
    }

    /// `admit`, and then the time from the write that completes the frame to the next doorbell.
    /// The program must have [`protocol::SHARED_RINGS`].
    pub fn time_answer(&self) -> Option<Duration> {
        const LONGEST: Duration = Duration::from_millis(10);
        let mut adapter = self.adapter();
        adapter.admit();
        let contexts = &adapter.nic().contexts;
        let queues = contexts.values().flat_map(|context| {
            (context.completion_queues.values()).map(move |it| (it.last_written(), context))
        });
        let (start, context) = queues.max_by_key(|it| it.0)?;
        let start = start.expect("the program has shared rings");
        let register = context.queue_pairs.values().next()?.description().register;
        while !context.pages.has_doorbell(register) && start.elapsed() < LONGEST {}
        Some(start.elapsed()).filter(|&it| it < LONGEST)
    }

    /// The longest that a frame has really waited for [`Holds::interrupts`], since this was last asked.
    pub fn take_longest_moderation(&self) -> Duration {
        self.adapter().take_longest_moderation()
    }

    pub fn rules(&self) -> usize {
        self.adapter().nic().steering.count()
    }

    pub fn contexts(&self) -> usize {
        self.adapter().nic().contexts.len()
    }

    /// How many have been written to the queues that exist.
    pub fn completions(&self) -> u32 {
        let mut adapter = self.adapter();
        let contexts = adapter.nic().contexts.values();
        (contexts
            .flat_map(|it| it.completion_queues.values())
            .map(|it| it.produced()))
        .sum()
    }

    /// How many rule changes are being held.
    pub fn held_rules(&self) -> usize {
        self.adapter().waiting_calls()
    }

    /// For each queue pair: how many receives it holds, and where their completions are written.
    pub fn receive_queues(&self) -> Vec<(u32, Range<u64>)> {
        let mut adapter = self.adapter();
        let queues = adapter.nic().contexts.values().flat_map(|context| {
            let rings = context
                .queue_pairs
                .values()
                .map(|it| it.description().receives);
            rings.map(|it| {
                (
                    it.entries,
                    context.completion_queues[&it.completions].addresses(),
                )
            })
        });
        queues.collect()
    }

    /// What programs have done wrong so far, which then no longer fails the test.
    pub fn take_violations(&self) -> Vec<String> {
        std::mem::take(&mut self.adapter().nic().violations)
    }
}

impl Card for Connectx {
    fn mount(&self) -> io::Result<()> {
        self.sysfs.mount()
    }

    /// Cargo leaves it with the dependencies of any package that names `sidewire-connectx-calls`.
    fn library(&self) -> PathBuf {
        let program = std::env::current_exe().unwrap_or_default();
        let places = ["libconnectx_calls.so", "deps/libconnectx_calls.so"];
        let mut places = places.into_iter().map(|it| program.with_file_name(it));
        (places.find(|it| it.exists())).expect("sidewire-connectx-calls is built")
    }

    fn bypassed(&self) -> [u64; 2] {
        self.adapter().bypassed()
    }
}

impl Drop for Connectx {
    fn drop(&mut self) {
        let ended = self.running.take().map(|(stopper, thread)| {
            // A child that is being spawned may hold the pipe open, so say it too.
            let _ = rustix::io::write(stopper, &[0]);
            thread.join()
        });
        let violations = self.take_violations();
        if !thread::panicking() {
            assert!(matches!(ended, Some(Ok(()))), "the adapter has crashed");
            assert!(violations.is_empty(), "the adapter met {violations:?}");
        }
    }
}

fn run(adapter: &Mutex<Adapter>, stop: &impl AsRawFd) {
    // Hardware does not wait for a processor. Without the right to say so, it is only slower.
    // SAFETY: the parameter outlives the call.
    unsafe {
        libc::sched_setscheduler(
            0,
            libc::SCHED_FIFO,
            &libc::sched_param { sched_priority: 1 },
        )
    };
    lock(adapter).follow_links();
    loop {
        let (sources, pause) = lock(adapter).sources();
        let open = sources.into_iter().filter(|&fd| fd >= 0);
        // SAFETY: the adapter and the caller keep these descriptors open.
        let entry =
            |fd| PollFd::from_borrowed_fd(unsafe { BorrowedFd::borrow_raw(fd) }, PollFlags::IN);
        let mut entries: Vec<_> = open.chain([stop.as_raw_fd()]).map(entry).collect();
        let _ = poll(&mut entries, pause.try_into().ok().as_ref());
        let mut answers = entries.iter().map(|it| !it.revents().is_empty());
        let ready = sources.map(|fd| fd >= 0 && answers.next() == Some(true));
        if answers.next() == Some(true) {
            return;
        }
        lock(adapter).serve(ready);
    }
}
