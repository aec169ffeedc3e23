//! The service thread. It runs timers and answers peers while the program is busy elsewhere, and
//! follows the host's tables.
//!
//! While the program drives the stack, the thread only ticks, ever more slowly, and takes no lock.
//! Once the program stops, it *parks*: it sleeps on the devices until the stack's next deadline.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::Duration;
use std::{mem, ptr};

use libc::{c_void, pollfd};
use rustix::io::Errno;
use rustix::thread::CapabilitySets;
use sidewire_stack::Instant;
use sidewire_sys::kernel;

use crate::audit::Auditor;
use crate::clock::{self, NEVER};
use crate::section::Section;
use crate::thread::{checkers, own};
use crate::view::Window;
use crate::wait::{Bell, doze};

const FIRST_TICK: Duration = Duration::from_millis(1);
/// Well within a delayed acknowledgment's 40 ms, so that arming one need not wake the thread.
const LONGEST_TICK: Duration = Duration::from_millis(16);
/// While something cannot wait for a longer one: see [`needs_attention`].
const ATTENTIVE_TICK: Duration = Duration::from_millis(2);
/// How late a timer may run rather than cost the program a system call.
const SLACK: Duration = Duration::from_millis(2);
/// A program that drove this recently is taken to be still at it.
const JUST_NOW: Duration = Duration::from_micros(250);
/// How long after traffic the devices are left to the program's sleepers alone.
const LULL: Duration = Duration::from_millis(50);
/// A parked thread is woken by every frame, so this many drives send it back to ticking.
const DRIVES_TO_UNPARK: u64 = 32;

static MAIN_HAS_ENDED: AtomicBool = AtomicBool::new(false);
static RUNNING: AtomicBool = AtomicBool::new(false);
/// When the thread will next look up by itself, or 0 if it is about to.
static WAKES_AT: AtomicU64 = AtomicU64::new(0);
static LAST_DRIVE: AtomicU64 = AtomicU64::new(0);
static DEADLINE: AtomicU64 = AtomicU64::new(u64::MAX);

fn load(instant: &AtomicU64) -> Instant {
    Instant::from_nanos(instant.load(Relaxed))
}

fn store(place: &AtomicU64, instant: Instant) {
    place.store(instant.as_nanos(), Relaxed);
}

/// The program's side of the thread.
#[derive(Default)]
pub(crate) struct Service {
    bell: Option<Bell>,
    /// Set while the thread is parked.
    unpark_at_drive: Option<u64>,
    /// What the program has set its own to, until the thread has followed.
    capabilities: Option<CapabilitySets>,
}

impl Service {
    #[inline]
    pub(crate) fn note_drive(&mut self, now: Instant, drives: u64) {
        store(&LAST_DRIVE, now);
        if self.unpark_at_drive.is_some_and(|limit| drives >= limit) {
            self.nudge();
        }
    }

    /// Sees to it that the stack gets a turn by `deadline`.
    #[inline]
    pub(crate) fn cover(&mut self, deadline: Instant) {
        store(&DEADLINE, deadline);
        if deadline + SLACK < load(&WAKES_AT) {
            self.nudge();
        }
    }

    /// Sees to it that frames are taken for a sleeper that does not watch the devices.
    pub(crate) fn stand_in(&mut self, now: Instant) {
        if self.unpark_at_drive.is_none() && now + ATTENTIVE_TICK < load(&WAKES_AT) {
            self.nudge();
        }
    }

    #[cold]
    pub(crate) fn nudge(&mut self) {
        self.unpark_at_drive = None;
        WAKES_AT.store(0, Relaxed);
        if let Some(bell) = &self.bell {
            bell.ring();
        }
    }

    pub(crate) fn ask_to_hold(&mut self, capabilities: CapabilitySets) {
        if RUNNING.load(Relaxed) {
            self.capabilities = Some(capabilities);
            self.nudge();
        }
    }

    /// Whether the thread has yet to follow the program in giving up what acceleration takes.
    pub(crate) fn is_losing_privileges(&self) -> bool {
        (self.capabilities).is_some_and(|it| !it.effective.contains(crate::privileges::NETWORK))
    }

    /// In the child of a `fork`, which has no such thread.
    pub(crate) fn forget(&mut self) {
        *self = Self::default();
        RUNNING.store(false, Relaxed);
        MAIN_HAS_ENDED.store(false, Relaxed);
        WAKES_AT.store(0, Relaxed);
    }
}

pub(crate) fn is_running() -> bool {
    RUNNING.load(Relaxed)
}

/// Starts the thread, unless it is running.
pub(crate) fn start() -> Result<(), Errno> {
    if RUNNING.load(Relaxed) {
        return Ok(());
    }
    // Opened here, since a new descriptor briefly takes a number that this thread may count on.
    let opened = Box::into_raw(Box::new((Window::open(), Bell::new())));
    let result = own::spawn(main, opened.cast());
    RUNNING.store(result.is_ok(), Relaxed);
    // SAFETY: no thread has taken the box.
    result.inspect_err(|_| drop(unsafe { Box::from_raw(opened) }))
}

extern "C" fn main(opened: *mut c_void) -> *mut c_void {
    // SAFETY: `start` has given the box up to this thread. It stays open until the process ends.
    let (window, bell) = unsafe { &mut *opened.cast::<(Window, Option<Bell>)>() };
    let _ = rustix::thread::set_name(c"sidewire");
    crate::placement::place_service_thread();
    checkers::keep_this_thread_reachable();
    if let Some(mut section) = Section::enter() {
        section.service.bell = bell.take();
        serve(section, window);
    }
    ptr::null_mut()
}

/// Returns if the program's threads have all ended, so that the C library ends the process.
fn serve(mut runtime: Section, window: &mut Window) {
    let mut list = Vec::new();
    let mut tick = FIRST_TICK;
    let mut auditor = Auditor::default();
    let mut host_due = Instant::default();
    while !(MAIN_HAS_ENDED.load(Relaxed) && is_last_thread()) {
        window.answer(&mut runtime);
        runtime.now = clock::now();
        WAKES_AT.store(0, Relaxed);
        runtime.service.unpark_at_drive = None;
        follow_capabilities(&mut runtime);
        if runtime.now >= host_due {
            host_due = runtime.follow_host();
        }
        runtime.leave_if_out_of_memory();
        runtime.settle_lost_devices();
        let audit_due = auditor.attend(&mut runtime, &list);
        runtime.serve_child();
        // The audit lets the program run, which may have given up the right to adopt.
        follow_capabilities(&mut runtime);
        runtime.review_if_due();
        list.clear();
        let attended = is_attended(&runtime);
        if !attended {
            runtime.network.arm(&mut list);
            runtime.network.arm_lookout(&mut list);
        }
        let devices = list.len();
        runtime.turn();
        runtime.settle();
        runtime.network.watch_host(&mut list);
        runtime.network.watch_firewall(&mut list);
        runtime.frozen.watch(&mut list);
        runtime.network.watch_unsteerable(&mut list, runtime.now);
        runtime.network.watch_detours(&mut list, runtime.now);
        let limit = add_bell(&mut runtime, &mut list)
            .min(host_due)
            .min(audit_due)
            .min(runtime.sharing.next_review)
            .min(if MAIN_HAS_ENDED.load(Relaxed) {
                runtime.now + LULL
            } else {
                NEVER
            });
        if attended {
            tick = keep_ticking(&mut runtime, window, &mut list, tick, limit);
        } else {
            tick = FIRST_TICK;
            park(&mut runtime, window, &mut list, limit);
        }
        if list[devices..].iter().any(|entry| entry.revents != 0) || runtime.service.bell.is_none()
        {
            host_due = Instant::default();
            runtime.service.bell.iter().for_each(Bell::silence);
        }
    }
}

fn follow_capabilities(runtime: &mut Section) {
    if let Some(capabilities) = runtime.service.capabilities.take() {
        crate::privileges::hold_at_most(capabilities);
    }
}

/// For `pthread_exit`. Once the main thread has gone, ours alone must not keep the process alive.
pub fn before_thread_exit() {
    if kernel::thread_id() == kernel::process_id() {
        MAIN_HAS_ENDED.store(true, Relaxed);
        if let Some(mut runtime) = Section::enter() {
            runtime.service.nudge();
        }
    }
}

/// The main thread is listed until the process ends.
fn is_last_thread() -> bool {
    matches!(kernel::threads().len(), 1 | 2)
}

fn is_being_driven(now: Instant) -> bool {
    load(&LAST_DRIVE) + JUST_NOW > now
}

fn is_attended(runtime: &Section) -> bool {
    let watched = runtime.sleepers.watchers > 0 && runtime.last_traffic + LULL > runtime.now;
    watched || is_being_driven(runtime.now)
}

/// Some sleeper does not watch the devices itself, or frames are stamped only once they are found,
/// or any send may arm an early probe, for which it should not have to wake the thread.
fn needs_attention(runtime: &Section) -> bool {
    runtime.sleepers.dependants > 0
        || runtime.network.stamps_by_polling()
        || crate::start::settings().early_probes() && runtime.stack.has_connections()
}

/// Says how long the thread may sleep at most: not long, if nobody can ring.
fn add_bell(runtime: &mut Section, list: &mut Vec<pollfd>) -> Instant {
    let bell = &mut runtime.service.bell;
    *bell = mem::take(bell).or_else(Bell::new);
    list.extend(bell.as_ref().map(Bell::entry));
    if bell.is_some() {
        NEVER
    } else {
        runtime.now + FIRST_TICK
    }
}

fn park(runtime: &mut Section, window: &mut Window, list: &mut Vec<pollfd>, limit: Instant) {
    // A watcher runs the timers on time itself.
    let slack = if runtime.sleepers.watchers > 0 {
        SLACK
    } else {
        Duration::ZERO
    };
    let until = (runtime.deadline() + slack).min(limit);
    runtime.service.unpark_at_drive = Some(runtime.drives + DRIVES_TO_UNPARK);
    store(&WAKES_AT, until);
    doze(runtime, || window.sleep(list, until));
}

/// Ticks for as long as the program is found driving. Gives the length of the next tick.
fn keep_ticking(
    runtime: &mut Section,
    window: &mut Window,
    list: &mut Vec<pollfd>,
    mut tick: Duration,
    limit: Instant,
) -> Duration {
    let longest = if needs_attention(runtime) {
        ATTENTIVE_TICK
    } else {
        LONGEST_TICK
    };
    let mut plan = |now: Instant| {
        let until = (now + tick.min(longest))
            .min(load(&DEADLINE).max(now) + SLACK)
            .min(limit);
        tick = (tick * 2).min(longest);
        store(&WAKES_AT, until);
        until
    };
    let mut until = plan(runtime.now);
    doze(runtime, || {
        while !window.sleep(list, until) {
            let now = clock::now();
            if !is_being_driven(now) || now >= limit {
                break;
            }
            until = plan(now);
        }
    });
    tick
}
