//! The flags of `sidewire run`. Each reaches the library in its variable.

use std::process::Command;

use sidewire_control::settings::{Setting, SettingError, Settings};

#[derive(Debug, thiserror::Error)]
pub(super) enum Error {
    #[error("{} cannot be {:?}; use {}", .0.setting.flag(), .0.value, .0.setting.accepted())]
    Flag(SettingError),
    #[error(transparent)]
    Variable(SettingError),
}

#[derive(clap::Args)]
pub(super) struct Flags {
    /// What carries the frames: auto (the default), verbs, xdp, softnic or ud
    #[arg(long)]
    driver: Option<String>,
    /// Accelerate only this interface
    #[arg(long, value_name = "IF")]
    interface: Option<String>,
    /// How many frames each queue of verbs or softnic can hold: a power of two, from 256 to 32768
    #[arg(long, value_name = "N", allow_negative_numbers = true)]
    receive_buffers: Option<String>,
    /// How a ConnectX is driven: auto (the default) writes to its rings, and portable calls verbs
    #[arg(long, value_name = "auto|portable")]
    verbs_path: Option<String>,
    /// How a blocked call waits: default (spin, then sleep) or latency (spin for ever)
    #[arg(long)]
    profile: Option<String>,
    /// Spin for this many microseconds after the last traffic before sleeping
    #[arg(long, value_name = "N", allow_negative_numbers = true)]
    spin_us: Option<String>,
    /// Keep the send path warm while spinning: on (the default with --profile latency) or off
    #[arg(long, value_name = "on|off")]
    warm: Option<String>,
    /// One stack for the process (the default), or one for each thread (the default with --profile latency)
    #[arg(long, value_name = "process|thread")]
    stacks: Option<String>,
    /// Pin the program to these CPUs, as in 3 or 2,4-6
    #[arg(long, value_name = "CPUS", allow_negative_numbers = true)]
    cpu: Option<String>,
    /// Pin sidewire's service thread to these CPUs
    #[arg(long, value_name = "CPUS", allow_negative_numbers = true)]
    service_cpu: Option<String>,
    /// Accelerate only the sockets that fit one of these rules, as in udp,tcp:10.1.0.0/16:9000-9010
    #[arg(long, value_name = "RULES")]
    only: Vec<String>,
    /// Leave the sockets that fit one of these rules to the kernel
    #[arg(long, value_name = "RULES")]
    except: Vec<String>,
    /// Move TCP between two programs on this host to shared memory: on (the default) or off
    #[arg(long, value_name = "on|off")]
    same_host: Option<String>,
    /// The host's firewall and traffic control: obey (the default), or skip, which bypasses them
    #[arg(long, value_name = "obey|skip")]
    firewall: Option<String>,
    /// When to redirect system calls that skip the C library: auto (the default), start or off
    #[arg(long, value_name = "auto|start|off")]
    rewrite: Option<String>,
    /// Accelerate a program with an unknown JIT: the code that it generates makes no system call
    #[arg(long)]
    trust_generated_code: bool,
    /// Keep the multicast groups that the program joins from the kernel and its other subscribers
    #[arg(long)]
    exclusive_multicast: bool,
    /// Accelerate UDP unicast in spite of SO_REUSEADDR: no other process will bind the same port
    #[arg(long)]
    exclusive_ports: bool,
    /// At exit, wait up to this many milliseconds for connections to finish closing
    #[arg(long, value_name = "N", allow_negative_numbers = true)]
    linger_ms: Option<String>,
    /// Stop the buffers of connections growing once together they take this many MiB
    #[arg(long, value_name = "N", allow_negative_numbers = true)]
    memory_mb: Option<String>,
    /// Fail rather than run on the kernel when acceleration is unavailable, or when a socket that --only names is not accelerated
    #[arg(long)]
    strict: bool,
    /// Let a process that drops root keep the capabilities that acceleration needs
    #[arg(long)]
    keep_caps: bool,
}

impl Flags {
    /// Passes the flags on to `command`, and adds them and its variables to `settings`.
    pub(super) fn apply(
        &self,
        settings: &mut Settings,
        command: &mut Command,
    ) -> Result<(), Error> {
        for &setting in Setting::ALL {
            if let Some(value) = self.value(setting) {
                settings.set(setting, &value).map_err(Error::Flag)?;
                command.env(setting.variable(), value);
            } else if let Some(value) = setting.inherited() {
                settings.set(setting, &value).map_err(Error::Variable)?;
            }
        }
        Ok(())
    }

    fn value(&self, setting: Setting) -> Option<String> {
        let switch = |on: bool| on.then(|| "1".into());
        let list = |rules: &[String]| (!rules.is_empty()).then(|| rules.join(","));
        match setting {
            Setting::Driver => self.driver.clone(),
            Setting::Interface => self.interface.clone(),
            Setting::ReceiveBuffers => self.receive_buffers.clone(),
            Setting::VerbsPath => self.verbs_path.clone(),
            Setting::Profile => self.profile.clone(),
            Setting::SpinUs => self.spin_us.clone(),
            Setting::Warm => self.warm.clone(),
            Setting::Stacks => self.stacks.clone(),
            Setting::Cpu => self.cpu.clone(),
            Setting::ServiceCpu => self.service_cpu.clone(),
            Setting::Only => list(&self.only),
            Setting::Except => list(&self.except),
            Setting::SameHost => self.same_host.clone(),
            Setting::Firewall => self.firewall.clone(),
            Setting::Rewrite => self.rewrite.clone(),
            Setting::TrustGeneratedCode => switch(self.trust_generated_code),
            Setting::ExclusiveMulticast => switch(self.exclusive_multicast),
            Setting::ExclusivePorts => switch(self.exclusive_ports),
            Setting::LingerMs => self.linger_ms.clone(),
            Setting::MemoryMb => self.memory_mb.clone(),
            Setting::Strict => switch(self.strict),
            Setting::KeepCaps => switch(self.keep_caps),
            _ => None,
        }
    }
}
