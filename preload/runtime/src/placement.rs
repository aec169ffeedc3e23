//! Which processors the program and the service thread run on.

use std::sync::OnceLock;
use std::time::Duration;

use sidewire_control::log;
use sidewire_control::settings::{self, CpuError, Cpus, Setting};
use sidewire_engine::clock::NEVER;
use sidewire_stack::Instant;
use sidewire_sys::kernel;

use crate::thread;

/// Where the process could run before it was pinned, by us or by itself.
static ORIGINAL: OnceLock<Option<Cpus>> = OnceLock::new();

/// Applies `--cpu`, unless the process is already confined to some of those processors.
pub(crate) fn place_program() -> Result<(), CpuError> {
    let original = ORIGINAL.get_or_init(Cpus::current).as_ref();
    match settings::current().cpu() {
        Some(cpus) if original.is_none_or(|now| now.without(cpus).is_some()) => {
            cpus.pin(Setting::Cpu)
        }
        _ => Ok(()),
    }
}

/// How many the process may use.
pub(crate) fn processors() -> usize {
    let original = ORIGINAL.get().and_then(Option::as_ref);
    settings::current()
        .cpu()
        .or(original)
        .map_or(1, Cpus::count)
}

/// Where the service thread runs. It makes and uses this itself.
pub(crate) struct ServicePlace {
    current: Option<Cpus>,
    next_look: Instant,
}

impl ServicePlace {
    /// Applies `--service-cpu`.
    pub(crate) fn take() -> Self {
        let chosen = settings::current().service_cpu();
        chosen
            .into_iter()
            .for_each(|it| it.pin(Setting::ServiceCpu).unwrap_or_else(log::say));
        Self {
            current: Cpus::current(),
            next_look: chosen.map_or(Instant::default(), |_| NEVER),
        }
    }

    /// Without that setting, keeps off the processors to which the program has confined its
    /// threads, if there are others. It may do that at any time, and so may `taskset`.
    pub(crate) fn review(&mut self, now: Instant) {
        let (true, Some(Some(original))) = (now >= self.next_look, ORIGINAL.get()) else {
            return;
        };
        self.next_look = now + Duration::from_millis(100);
        let threads = thread::latest()
            .map(|it| it as i32)
            .filter(|&it| kernel::has_thread(it));
        let mut confined = threads
            .filter_map(Cpus::of_thread)
            .filter(|it| original.without(it).is_some());
        let free = confined.try_fold(original.clone(), |free, taken| free.without(&taken));
        if let Some(free) = free.filter(|it| self.current.as_ref() != Some(it)) {
            let _ = free.pin(Setting::ServiceCpu);
            self.current = Some(free);
        }
    }
}
