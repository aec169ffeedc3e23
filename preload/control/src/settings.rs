//! The user's choices, which reach the library as `SIDEWIRE_*` variables.

mod cpus;
mod other_stacks;
mod selection;

use std::ops::RangeInclusive;
use std::str::FromStr;
use std::time::Duration;

use sidewire_drivers::{DriverKind, Tuning};
use tracing::level_filters::LevelFilter;

pub use cpus::{CpuError, Cpus};
pub use other_stacks::{Ignored, REPORTED_VARIABLE};
pub use selection::Candidate;
use selection::Selection;

/// Set by the launcher once it has said that nothing can be accelerated, so that the library does
/// not say it again in every process.
pub const WARNED_VARIABLE: &str = "SIDEWIRE_WARNED";

const DEFAULT_SPIN: Duration = Duration::from_micros(1000);
/// `IFNAMSIZ` less the terminator.
const LONGEST_INTERFACE_NAME: usize = 15;
const PROFILES: &[(&str, Profile)] =
    &[("default", Profile::Default), ("latency", Profile::Latency)];
const STACKS: &[(&str, Stacks)] = &[("process", Stacks::Process), ("thread", Stacks::Thread)];
const FIREWALLS: &[(&str, bool)] = &[("obey", true), ("skip", false)];
const VERBS_PATHS: &[(&str, bool)] = &[("auto", false), ("portable", true)];
const REWRITES: &[(&str, Rewrite)] = &[
    ("auto", Rewrite::Auto),
    ("start", Rewrite::Start),
    ("off", Rewrite::Off),
];

macro_rules! settings {
    ($($setting:ident = $variable:literal,)*) => {
        /// One thing that the user can choose.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        #[non_exhaustive]
        pub enum Setting {
            $($setting,)*
        }

        impl Setting {
            pub const ALL: &[Self] = &[$(Self::$setting,)*];

            pub const fn variable(self) -> &'static str {
                match self {
                    $(Self::$setting => $variable,)*
                }
            }
        }
    };
}

settings! {
    Driver = "SIDEWIRE_DRIVER",
    Interface = "SIDEWIRE_INTERFACE",
    ReceiveBuffers = "SIDEWIRE_RECEIVE_BUFFERS",
    VerbsPath = "SIDEWIRE_VERBS_PATH",
    Profile = "SIDEWIRE_PROFILE",
    SpinUs = "SIDEWIRE_SPIN_US",
    Warm = "SIDEWIRE_WARM",
    Stacks = "SIDEWIRE_STACKS",
    Cpu = "SIDEWIRE_CPU",
    ServiceCpu = "SIDEWIRE_SERVICE_CPU",
    Only = "SIDEWIRE_ONLY",
    Except = "SIDEWIRE_EXCEPT",
    SameHost = "SIDEWIRE_SAME_HOST",
    Firewall = "SIDEWIRE_FIREWALL",
    Rewrite = "SIDEWIRE_REWRITE",
    TrustGeneratedCode = "SIDEWIRE_TRUST_GENERATED_CODE",
    ExclusiveMulticast = "SIDEWIRE_EXCLUSIVE_MULTICAST",
    ExclusivePorts = "SIDEWIRE_EXCLUSIVE_PORTS",
    LingerMs = "SIDEWIRE_LINGER_MS",
    MemoryMb = "SIDEWIRE_MEMORY_MB",
    Strict = "SIDEWIRE_STRICT",
    KeepCaps = "SIDEWIRE_KEEP_CAPS",
    Log = "SIDEWIRE_LOG",
}

impl Setting {
    /// The value of its variable. An empty one counts as unset.
    pub fn inherited(self) -> Option<String> {
        let value = std::env::var_os(self.variable()).filter(|value| !value.is_empty())?;
        Some(value.to_string_lossy().into_owned())
    }

    /// Its flag in `sidewire run`, if it has one.
    pub fn flag(self) -> String {
        let name = self.variable().replace("SIDEWIRE_", "--");
        name.replace('_', "-").to_lowercase()
    }

    /// The values that it takes, in words.
    pub fn accepted(self) -> String {
        match self {
            Self::Driver => format!(
                "one of {}",
                DriverKind::ALL.map(DriverKind::name).join(", ")
            ),
            Self::Interface => "an interface's name, as `ip link` shows it".into(),
            Self::ReceiveBuffers => {
                let (least, most) = Tuning::RECEIVE_BUFFERS.into_inner();
                format!("a power of two, from {least} to {most}")
            }
            Self::VerbsPath => "auto or portable".into(),
            Self::Profile => "default or latency".into(),
            Self::SpinUs => "a whole number of microseconds, 0 or more".into(),
            Self::Warm | Self::SameHost => "on or off".into(),
            Self::Stacks => "process or thread".into(),
            Self::Cpu | Self::ServiceCpu => "CPU numbers, as in 3 or 2,4-6".into(),
            Self::Only | Self::Except => "rules of protocol, address and port, as in \
                udp,tcp:9000-9010,10.1.0.0/16,tcp:[fd00::1]:443"
                .into(),
            Self::Firewall => "obey or skip".into(),
            Self::Rewrite => "auto, start or off".into(),
            Self::LingerMs => "a whole number of milliseconds, from 0 to 4294967295".into(),
            Self::MemoryMb => "a whole number of MiB, from 0 to 4294967295".into(),
            Self::TrustGeneratedCode
            | Self::ExclusiveMulticast
            | Self::ExclusivePorts
            | Self::Strict
            | Self::KeepCaps => "1 or 0".into(),
            Self::Log => "one of off, error, warn, info, debug, trace".into(),
        }
    }
}

/// A value that its setting does not take.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{} cannot be {value:?}; use {}", setting.variable(), setting.accepted())]
#[non_exhaustive]
pub struct SettingError {
    pub setting: Setting,
    pub value: String,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum Profile {
    #[default]
    Default,
    Latency,
}

/// What has a network stack of its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stacks {
    Process,
    Thread,
}

/// When system calls that skip the C library are redirected.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rewrite {
    /// At the first socket that could be accelerated.
    Auto,
    /// Before `main`.
    Start,
    Off,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Settings {
    driver: DriverKind,
    interface: Option<String>,
    tuning: Tuning,
    profile: Profile,
    spin: Option<Duration>,
    warm: Option<bool>,
    cpu: Option<Cpus>,
    service_cpu: Option<Cpus>,
    selection: Selection,
    same_host: bool,
    obeys_firewall: bool,
    rewrite: Rewrite,
    trusts_generated_code: bool,
    stacks: Option<Stacks>,
    exclusive_multicast: bool,
    exclusive_ports: bool,
    linger: Option<Duration>,
    memory: Option<usize>,
    strict: bool,
    keep_caps: bool,
    log: LevelFilter,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            driver: DriverKind::Auto,
            interface: None,
            tuning: Tuning::default(),
            profile: Profile::Default,
            spin: None,
            warm: None,
            cpu: None,
            service_cpu: None,
            selection: Selection::default(),
            same_host: true,
            obeys_firewall: true,
            rewrite: Rewrite::Auto,
            trusts_generated_code: false,
            stacks: None,
            exclusive_multicast: false,
            exclusive_ports: false,
            linger: None,
            memory: None,
            strict: false,
            keep_caps: false,
            log: LevelFilter::WARN,
        }
    }
}

impl Settings {
    /// Applies the variables that are valid, and gives the first that was not.
    pub fn with_env(mut self) -> (Self, Option<SettingError>) {
        let mut first = None;
        for &setting in Setting::ALL {
            let error = setting
                .inherited()
                .and_then(|it| self.set(setting, &it).err());
            first = first.or(error);
        }
        (self, first)
    }

    pub fn set(&mut self, setting: Setting, value: &str) -> Result<(), SettingError> {
        self.parse(setting, value).ok_or_else(|| SettingError {
            setting,
            value: value.to_owned(),
        })
    }

    fn parse(&mut self, setting: Setting, value: &str) -> Option<()> {
        match setting {
            Setting::Driver => self.driver = value.parse().ok()?,
            Setting::Interface => self.interface = Some(interface_name(value)?),
            Setting::ReceiveBuffers => self.tuning.receive_buffers = Some(buffers(value)?),
            Setting::VerbsPath => self.tuning.is_portable = one_of(value, VERBS_PATHS)?,
            Setting::Profile => self.profile = one_of(value, PROFILES)?,
            Setting::SpinUs => self.spin = Some(Duration::from_micros(value.parse().ok()?)),
            Setting::Warm => self.warm = Some(switch(value)?),
            Setting::Cpu => self.cpu = Some(Cpus::parse(value)?),
            Setting::ServiceCpu => self.service_cpu = Some(Cpus::parse(value)?),
            Setting::Only => self.selection.set_only(value)?,
            Setting::Except => self.selection.set_except(value)?,
            Setting::SameHost => self.same_host = switch(value)?,
            Setting::Firewall => self.obeys_firewall = one_of(value, FIREWALLS)?,
            Setting::Stacks => self.stacks = Some(one_of(value, STACKS)?),
            Setting::Rewrite => self.rewrite = one_of(value, REWRITES)?,
            Setting::TrustGeneratedCode => self.trusts_generated_code = switch(value)?,
            Setting::ExclusiveMulticast => self.exclusive_multicast = switch(value)?,
            Setting::ExclusivePorts => self.exclusive_ports = switch(value)?,
            Setting::LingerMs => self.linger = Some(milliseconds(value)?),
            Setting::MemoryMb => self.memory = Some((value.parse::<u32>().ok()? as usize) << 20),
            Setting::Strict => self.strict = switch(value)?,
            Setting::KeepCaps => self.keep_caps = switch(value)?,
            Setting::Log => self.log = value.parse().ok()?,
        }
        Some(())
    }

    pub fn driver(&self) -> DriverKind {
        self.driver
    }

    pub fn tuning(&self) -> Tuning {
        self.tuning
    }

    /// The only interface to accelerate.
    pub fn interface(&self) -> Option<&str> {
        self.interface.as_deref()
    }

    /// Whether having no acceleration is an error.
    pub fn strict(&self) -> bool {
        self.strict
    }

    /// Whether it is also one for a socket that `--only` names, whatever the cause.
    pub fn insists_on_sockets(&self) -> bool {
        self.strict && self.selection.names_any()
    }

    /// Whether a process that drops root keeps the capabilities that acceleration needs.
    pub fn keep_caps(&self) -> bool {
        self.keep_caps
    }

    /// How long a blocked call spins after its thread's last accelerated traffic.
    pub fn spin(&self) -> Duration {
        self.spin.unwrap_or(match self.profile {
            Profile::Default => DEFAULT_SPIN,
            Profile::Latency => Duration::MAX,
        })
    }

    /// Whether a spinning thread keeps the path of the next send in the processor's caches.
    pub fn warm(&self) -> bool {
        self.warm.unwrap_or(self.profile == Profile::Latency)
    }

    pub fn stacks(&self) -> Stacks {
        self.stacks.unwrap_or(match self.profile {
            Profile::Default => Stacks::Process,
            Profile::Latency => Stacks::Thread,
        })
    }

    /// Whether a lone segment is sent again without waiting for the peer's delayed ACK.
    pub fn early_probes(&self) -> bool {
        self.profile == Profile::Latency
    }

    /// Where the program runs.
    pub fn cpu(&self) -> Option<&Cpus> {
        self.cpu.as_ref()
    }

    /// Where the service thread runs.
    pub fn service_cpu(&self) -> Option<&Cpus> {
        self.service_cpu.as_ref()
    }

    /// Which sockets may be accelerated.
    pub fn selection(&self) -> &Selection {
        &self.selection
    }

    /// Whether a connection within the host may move to shared memory.
    pub fn same_host(&self) -> bool {
        self.same_host
    }

    /// Whether it does so before it has shown that it is busy.
    pub fn shares_memory_at_once(&self) -> bool {
        self.profile == Profile::Latency
    }

    /// Whether the host's packet filters, `rp_filter` and traffic control apply.
    pub fn obeys_firewall(&self) -> bool {
        self.obeys_firewall
    }

    pub fn rewrite(&self) -> Rewrite {
        self.rewrite
    }

    /// Whether the user vouches that code which is generated at run time makes no system call.
    pub fn trusts_generated_code(&self) -> bool {
        self.trusts_generated_code
    }

    /// Whether the groups that the program joins are kept from the kernel.
    pub fn exclusive_multicast(&self) -> bool {
        self.exclusive_multicast
    }

    /// Whether the user vouches that no other process will bind one of the program's UDP ports.
    pub fn exclusive_ports(&self) -> bool {
        self.exclusive_ports
    }

    /// How many bytes the buffers of all connections may grow to.
    pub fn memory(&self) -> Option<usize> {
        self.memory
    }

    /// How long the exit waits for connections to finish closing, before it leaves them to the
    /// kernel.
    pub fn linger(&self) -> Option<Duration> {
        self.linger
    }

    pub fn log(&self) -> LevelFilter {
        self.log
    }
}

fn interface_name(value: &str) -> Option<String> {
    let forbidden = |c: char| c == '/' || c == ':' || c.is_whitespace();
    let fits = (1..=LONGEST_INTERFACE_NAME).contains(&value.len());
    (fits && !value.contains(forbidden)).then(|| value.to_owned())
}

/// Few enough to be added to any instant.
fn buffers(value: &str) -> Option<usize> {
    let is_allowed = |it: &usize| it.is_power_of_two() && Tuning::RECEIVE_BUFFERS.contains(it);
    value.parse().ok().filter(is_allowed)
}

fn milliseconds(value: &str) -> Option<Duration> {
    Some(Duration::from_millis(value.parse::<u32>().ok()?.into()))
}

/// `N` or `FIRST-LAST`.
fn range<T: FromStr + PartialOrd>(value: &str) -> Option<RangeInclusive<T>> {
    let (first, last) = value.split_once('-').unwrap_or((value, value));
    Some(first.parse().ok()?..=last.parse().ok()?).filter(|range| !range.is_empty())
}

fn one_of<T: Copy>(value: &str, choices: &[(&str, T)]) -> Option<T> {
    Some(choices.iter().find(|choice| choice.0 == value)?.1)
}

fn switch(value: &str) -> Option<bool> {
    match value {
        "1" | "true" | "yes" | "on" => Some(true),
        "0" | "false" | "no" | "off" => Some(false),
        _ => None,
    }
}

static CURRENT: std::sync::OnceLock<Settings> = std::sync::OnceLock::new();

/// Makes them the library's for the life of the process, unless it has some already.
pub fn install(settings: Settings) -> &'static Settings {
    CURRENT.get_or_init(|| settings)
}

/// The library's settings.
pub fn current() -> &'static Settings {
    CURRENT.get_or_init(Settings::default)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_explicit_spin_overrides_the_profile() {
        let mut settings = Settings::default();
        assert_eq!(settings.spin(), DEFAULT_SPIN);
        settings.set(Setting::Profile, "latency").unwrap();
        assert_eq!(settings.spin(), Duration::MAX);
        settings.set(Setting::SpinUs, "0").unwrap();
        assert_eq!(settings.spin(), Duration::ZERO);
    }

    #[test]
    fn warming_follows_the_profile_unless_it_is_set() {
        let mut settings = Settings::default();
        assert!(!settings.warm());
        settings.set(Setting::Profile, "latency").unwrap();
        assert!(settings.warm());
        settings.set(Setting::Warm, "off").unwrap();
        assert!(!settings.warm());
    }

    #[test]
    fn a_bad_value_is_named_with_the_accepted_ones() {
        let error = Settings::default().set(Setting::Profile, "fast");
        assert_eq!(
            error.unwrap_err().to_string(),
            "SIDEWIRE_PROFILE cannot be \"fast\"; use default or latency"
        );
    }

    #[test]
    fn every_setting_refuses_nonsense_and_keeps_its_value() {
        for &setting in Setting::ALL {
            let mut settings = Settings::default();
            assert!(settings.set(setting, "-1 /").is_err(), "{setting:?}");
            assert_eq!(settings, Settings::default());
        }
    }
}
