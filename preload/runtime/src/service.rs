//! The service thread. It runs timers and answers peers while the program is busy elsewhere, and
//! follows the host's tables.
//!
//! While the program drives an engine, the thread only ticks, ever more slowly, and takes no lock.
//! Once the program stops, it *parks*: it sleeps on that engine's queues until its next deadline.

mod access;
mod audit;
mod kernel_sockets;
mod survey;
mod window;

use std::ptr;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use libc::{c_void, pollfd};
use rustix::io::Errno;
use sidewire_control::settings;
use sidewire_engine::Bell;
use sidewire_engine::clock::{self, NEVER};
use sidewire_engine::service::{self, ATTENTIVE_TICK, SLACK};
use sidewire_network::Network;
use sidewire_stack::Instant;
use sidewire_sys::kernel;

use crate::file::epoll::ShardSet;
use crate::placement::ServicePlace;
use crate::section::Section;
use crate::table::HOME;
use crate::thread::{Thread, checkers, own};
use crate::{capabilities, shard};
use audit::Auditor;
use window::Window;

const FIRST_TICK: Duration = Duration::from_millis(1);
/// Well within a delayed acknowledgment's 40 ms, so that arming one need not wake the thread.
const LONGEST_TICK: Duration = Duration::from_millis(16);
/// How long after traffic the devices are left to the program's sleepers alone.
const LULL: Duration = Duration::from_millis(50);
/// How long a thread's own engine is left alone while that thread keeps driving it.
const LONGEST_ABSENCE: Duration = Duration::from_millis(100);

static MAIN_HAS_ENDED: AtomicBool = AtomicBool::new(false);

pub(crate) fn is_running() -> bool {
    service::bell().is_some()
}

/// Starts the thread, unless it is running.
pub(crate) fn start() -> Result<(), Errno> {
    if is_running() {
        return Ok(());
    }
    // Opened here, since a new descriptor briefly takes a number that this thread may count on.
    let (bell, window) = (
        Bell::new().ok_or(Errno::MFILE)?,
        Box::into_raw(Box::new(Window::open())),
    );
    let result = own::spawn(main, window.cast());
    service::set_bell(result.ok().map(|()| bell));
    // SAFETY: no thread has taken the box.
    result.inspect_err(|_| drop(unsafe { Box::from_raw(window) }))
}

/// In the child of a `fork`, which has no such thread.
pub(crate) fn forget() {
    service::set_bell(None);
    service::plan_to_wake(Instant::default());
    capabilities::take_wish();
    MAIN_HAS_ENDED.store(false, Relaxed);
}

/// For `pthread_exit`. Once the main thread has gone, ours alone must not keep the process alive.
pub fn before_thread_exit() {
    if kernel::thread_id() == kernel::process_id() {
        MAIN_HAS_ENDED.store(true, Relaxed);
        crate::section::visit(|_| service::nudge());
    }
}

extern "C" fn main(window: *mut c_void) -> *mut c_void {
    // SAFETY: `start` has given the box up to this thread. It stays open until the process ends.
    let window = unsafe { &mut *window.cast::<Window>() };
    let _ = rustix::thread::set_name(c"sidewire");
    checkers::keep_this_thread_reachable();
    Thread::current().learn_id();
    let mut service = Service {
        window,
        place: ServicePlace::take(),
        auditor: Auditor::default(),
        list: Vec::new(),
        tick: FIRST_TICK,
        host_due: Instant::default(),
        next_full_round: Instant::default(),
    };
    service.place.review(clock::now());
    if let Some(mut section) = Section::enter() {
        // It returns if the program's threads have all ended, so that the C library ends the process.
        while !(MAIN_HAS_ENDED.load(Relaxed) && is_last_thread()) {
            service.round(&mut section);
        }
    }
    ptr::null_mut()
}

/// The main thread is listed until the process ends.
fn is_last_thread() -> bool {
    matches!(kernel::threads().len(), 1 | 2)
}

struct Service {
    window: &'static mut Window,
    place: ServicePlace,
    auditor: Auditor,
    /// What it last slept on.
    list: Vec<pollfd>,
    tick: Duration,
    host_due: Instant,
    /// When it next visits even the engines that are being driven.
    next_full_round: Instant,
}

/// How the thread is to sleep.
struct Plan {
    /// The engines that the program is attending to. The thread is parked on the others.
    attended: ShardSet,
    /// Of those others, the ones whose timers a sleeper runs on time itself.
    watched: ShardSet,
    count: usize,
    longest_tick: Duration,
    limit: Instant,
}

impl Service {
    fn round(&mut self, section: &mut Section) {
        // It takes no part in a loan, since its work concerns every socket.
        section.process();
        self.window.answer(section);
        service::plan_to_wake(Instant::default());
        let limit = self.serve_process(section);
        let (recalls, count) = (service::recalls(), section.process().shard_count());
        let (attended, watched) = Default::default();
        let mut plan = Plan {
            attended,
            watched,
            count,
            longest_tick: LONGEST_TICK,
            limit,
        };
        self.list.clear();
        let is_full = section.engine.now >= self.next_full_round;
        if is_full {
            self.next_full_round = section.engine.now + LONGEST_ABSENCE;
        }
        let mut neighbours = Vec::new();
        for number in (0..count).rev() {
            if number != HOME && !is_full && shard::activity(number).is_being_driven(clock::now()) {
                plan.attended = plan.attended.with(number, true);
                plan.longest_tick = ATTENTIVE_TICK;
                plan.limit = plan.limit.min(self.next_full_round);
            } else {
                match number {
                    HOME => _ = section.process(),
                    _ => section.switch(number),
                }
                self.serve_engine(section, &mut plan);
                neighbours.append(&mut section.engine.links.take_used_neighbours());
            }
        }
        let queues = self.list.len();
        let process = section.process();
        process.attend();
        process.watch_frozen_sockets(&mut self.list);
        process.watch_locals(&mut self.list);
        self.list.extend(process.borrowers().entry());
        let (network, engine) = process.network();
        network.confirm_neighbours(neighbours);
        network.watch_host(&mut self.list);
        network.watch_firewall(&mut self.list);
        network.watch_unsteerable(&mut self.list, engine.now);
        network.watch_detours(&mut self.list, engine.now);
        plan.limit = plan.limit.min(network.end_strays_if_due(engine));
        section.tidy();
        self.list.extend(service::bell().map(Bell::entry));
        self.sleep(section, &plan, recalls);
        if self.list[queues..].iter().any(|entry| entry.revents != 0) {
            (self.host_due, self.next_full_round) = Default::default();
            service::bell().into_iter().for_each(Bell::silence);
        }
    }

    /// Does what is due at home. Says when to come again at the latest.
    fn serve_process(&mut self, section: &mut Section) -> Instant {
        let (process, now) = (section.process(), clock::now());
        process.engine.now = now;
        follow_capabilities(process);
        if now >= self.host_due {
            self.host_due = process.slowly(None, Network::follow_host);
        }
        process.attend();
        process.leave_if_out_of_memory();
        process.follow_lost_devices();
        let audit_due = self.auditor.attend(section, &self.list);
        let locals_due = serve_locals(section);
        let process = section.process();
        process.serve_child();
        process.serve_borrowers();
        process.follow_shared_sets();
        // The audit lets the program run, which may have given up the right to adopt.
        follow_capabilities(process);
        if !process.engine.links.is_empty() && process.network().0.check_privileges().is_err() {
            process.close_devices_if_unused();
        }
        process.open_first_device();
        process.review_if_due();
        let end = if MAIN_HAS_ENDED.load(Relaxed) {
            now + LULL
        } else {
            NEVER
        };
        self.host_due
            .min(audit_due)
            .min(locals_due)
            .min(process.sharing().next_review())
            .min(end)
    }

    /// Makes a turn, and adds the section's engine to the plan.
    fn serve_engine(&mut self, section: &mut Section, plan: &mut Plan) {
        let (number, engine) = (section.number(), &mut section.engine);
        engine.now = clock::now();
        let has_watchers = engine.sleepers.has_watchers();
        let has_devices = !engine.links.is_empty();
        let is_attended = has_devices
            && (has_watchers && engine.last_traffic() + LULL > engine.now
                || engine.activity().is_being_driven(engine.now));
        if !is_attended {
            engine.links.arm(&mut self.list);
            engine.arm_lookout(&mut self.list);
        }
        engine.set_parked(has_devices && !is_attended);
        engine.turn();
        // Some sleeper does not watch the queues itself, or frames are stamped only once they are
        // found, or any send may arm an early probe, for which it should not have to wake us.
        let needs_attention = engine.sleepers.has_dependants()
            || engine.links.stamps_by_polling()
            || settings::current().early_probes() && engine.stack.has_connections();
        if is_attended && needs_attention {
            plan.longest_tick = ATTENTIVE_TICK;
        }
        // A turn that was not made leaves frames for which the queues will not wake us.
        let is_void = engine.links.is_overdue();
        plan.limit = plan.limit.min(if is_void {
            engine.now
        } else {
            section.review_mixed_sockets()
        });
        plan.attended = plan.attended.with(number, is_attended);
        plan.watched = plan.watched.with(number, has_watchers);
    }

    /// Sleeps until there is work, and ticks meanwhile for as long as the program is found driving.
    fn sleep(&mut self, section: &mut Section, plan: &Plan, recalls: u64) {
        let activities = || (0..plan.count).map(shard::activity);
        if plan.attended.is_empty() {
            self.tick = FIRST_TICK;
        }
        activities().for_each(|it| it.begin_poll());
        let is_valid = service::recalls() == recalls;
        let mut until = self.plan_sleep(plan, section.engine.now);
        section.unlocked_as_it_is(|| {
            while is_valid && !self.window.sleep(&mut self.list, until) {
                let now = clock::now();
                let is_content = |number| match plan.attended.contains(number) {
                    true => shard::activity(number).is_being_driven(now),
                    false => now < shard::activity(number).deadline(),
                };
                if now >= plan.limit || !(0..plan.count).all(is_content) {
                    break;
                }
                self.place.review(now);
                until = self.plan_sleep(plan, now);
            }
            activities().for_each(|it| it.end_poll());
            self.place.review(clock::now());
        });
    }

    fn plan_sleep(&mut self, plan: &Plan, now: Instant) -> Instant {
        let tick = self.tick.min(plan.longest_tick);
        let due = |number| {
            let deadline = shard::activity(number).deadline();
            match (
                plan.attended.contains(number),
                plan.watched.contains(number),
            ) {
                (true, _) => (now + tick).min(deadline.max(now) + SLACK),
                (false, true) => deadline + SLACK,
                (false, false) => deadline,
            }
        };
        let earliest = || (0..plan.count).map(due).fold(plan.limit, Instant::min);
        // From here an engine rings for an earlier deadline. One may have come just before.
        service::plan_to_wake(earliest());
        let until = earliest();
        if !plan.attended.is_empty() {
            self.tick = (tick * 2).min(plan.longest_tick);
        }
        until
    }
}

/// Says when to come again.
fn serve_locals(section: &mut Section) -> Instant {
    if let Some((mut firewall, is_thorough)) = section.process().lend_firewall() {
        let has_changed = section.polling(|| firewall.update(is_thorough));
        section.process().return_firewall(firewall, has_changed);
    }
    section.process().serve_locals()
}

fn follow_capabilities(process: &mut crate::process::Process) {
    if let Some(sets) = capabilities::take_wish() {
        capabilities::hold_at_most(sets);
        process.sharing().set_losing_privileges(false);
    }
}
