//! Whether anything on this host could be accelerated.

use rustix::io::Errno;
use sidewire_drivers::OpenError;
use sidewire_host::firewall::Watcher;
use sidewire_host::{Host, Ineligible, Interface};

use crate::settings::Settings;

/// Why no socket can be accelerated. Each message is one line: the cause, then the fix.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Unavailable {
    #[error("the host's network tables cannot be read ({0}); allow this process netlink sockets")]
    Tables(Errno),
    #[error("there is no interface {name}; choose one of: {}", others.join(", "))]
    UnknownInterface { name: String, others: Vec<String> },
    #[error("{name} cannot be accelerated, since {reason}; choose another with --interface")]
    IneligibleInterface { name: String, reason: Ineligible },
    #[error("no interface here can be accelerated; `sidewire doctor` says why for each")]
    NoInterface,
    #[error(
        "the host's firewall cannot be read ({0}); grant CAP_NET_ADMIN, or bypass it with --firewall skip"
    )]
    Firewall(Errno),
    #[error("raw IP sockets cannot be opened ({0}); grant CAP_NET_RAW")]
    RawSocket(Errno),
    #[error("the service thread cannot start ({0}); raise the limit on threads (`ulimit -u`)")]
    Thread(Errno),
    #[error(
        "ThreadSanitizer would end a forked child for sidewire's thread; add die_after_fork=0 to TSAN_OPTIONS"
    )]
    ThreadSanitizer,
    #[error(
        "the program's sanitizer cannot be told of sidewire's lock and thread; keep the program's symbols"
    )]
    StrippedSanitizer,
    #[error("the process has run out of memory; raise `ulimit -v` or `ulimit -d`")]
    Memory,
    /// Why some inline system call cannot be redirected.
    #[error("{0}")]
    Sites(String),
    #[error(
        "the program makes system calls without the C library; mount /proc to have them followed"
    )]
    NoProc,
    #[error("the program uses {0}, and sidewire cannot follow that")]
    Unfollowed(&'static str),
    #[error(transparent)]
    Driver(#[from] OpenError),
}

/// Succeeds if a driver is expected to open on some interface. Opens none.
pub fn preflight(settings: &Settings) -> Result<(), Unavailable> {
    let interfaces = Host::without_changes().and_then(|host| host.interfaces());
    check_interfaces(settings, &interfaces.map_err(Unavailable::Tables)?)?;
    match settings.obeys_firewall() {
        true => Watcher::open().map(drop).map_err(Unavailable::Firewall),
        false => Ok(()),
    }
}

pub fn check_interfaces(settings: &Settings, interfaces: &[Interface]) -> Result<(), Unavailable> {
    let mut first = None;
    for interface in candidates(settings, interfaces)? {
        match sidewire_drivers::probe(settings.driver(), interface) {
            Ok(_) => return Ok(()),
            Err(error) => first = first.or(Some(error)),
        }
    }
    Err(first.map_or(Unavailable::NoInterface, Unavailable::Driver))
}

fn candidates<'a>(
    settings: &Settings,
    interfaces: &'a [Interface],
) -> Result<Vec<&'a Interface>, Unavailable> {
    let eligible = interfaces.iter().filter(|i| i.eligibility().is_ok());
    let Some(name) = settings.interface().map(str::to_owned) else {
        return Ok(eligible.collect());
    };
    let Some(chosen) = interfaces.iter().find(|interface| interface.name == name) else {
        let others: Vec<_> = eligible.map(|interface| interface.name.clone()).collect();
        let others = if others.is_empty() {
            vec!["(none here)".into()]
        } else {
            others
        };
        return Err(Unavailable::UnknownInterface { name, others });
    };
    match chosen.eligibility() {
        Ok(()) => Ok(vec![chosen]),
        Err(reason) => Err(Unavailable::IneligibleInterface { name, reason }),
    }
}
