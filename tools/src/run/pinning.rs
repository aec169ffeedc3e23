//! `--cpu` and `--service-cpu`. The launcher pins itself, so that a mistake is refused before the
//! program starts, and a program that does not load the library is pinned too.

use std::process::Command;

use sidewire_control::settings::{CpuError, Cpus, Setting, Settings};

pub(super) fn apply(settings: &Settings, command: &mut Command) -> Result<(), CpuError> {
    let original = Cpus::current();
    if let Some(cpus) = settings.service_cpu() {
        // Only pinning shows for sure that these processors may be used.
        cpus.pin(Setting::ServiceCpu)?;
    } else if let (Some(original), Some(programs)) = (&original, settings.cpu())
        && let Some(others) = original.without(programs)
    {
        // A program that starts pinned cannot tell where else the process could have run.
        command.env(Setting::ServiceCpu.variable(), others.to_string());
    }
    let moved_from = settings.service_cpu().and(original.as_ref());
    let cpus = settings.cpu().or(moved_from);
    cpus.map_or(Ok(()), |cpus| cpus.pin(Setting::Cpu))
}
