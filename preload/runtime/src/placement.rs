//! Which processors the program and the service thread run on.

use std::sync::OnceLock;

use sidewire_control::settings::{CpuError, Cpus, Setting};

use crate::{log, start};

/// Where the process could run before it was pinned, by us or by itself.
static ORIGINAL: OnceLock<Option<Cpus>> = OnceLock::new();

/// Applies `--cpu`, unless the process is already confined to some of those processors.
pub(crate) fn place_program() -> Result<(), CpuError> {
    let original = ORIGINAL.get_or_init(Cpus::current).as_ref();
    match start::settings().cpu() {
        Some(cpus) if original.is_none_or(|now| now.without(cpus).is_some()) => {
            cpus.pin(Setting::Cpu)
        }
        _ => Ok(()),
    }
}

/// Applies `--service-cpu` to the calling thread. Without it, the thread keeps off the processors
/// that it has inherited from the program, if there are others.
pub(crate) fn place_service_thread() {
    if let Some(cpus) = start::settings().service_cpu() {
        cpus.pin(Setting::ServiceCpu).unwrap_or_else(log::say);
    } else if let (Some(Some(original)), Some(programs)) = (ORIGINAL.get(), Cpus::current())
        && let Some(others) = original.without(&programs)
    {
        let _ = others.pin(Setting::ServiceCpu);
    }
}
