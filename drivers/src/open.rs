//! Choosing a driver for an interface.

use sidewire_host::{Ineligible, Interface};

use crate::driver::Parts;
use crate::{Device, DriverKind, OpenError, Queue, Tuning, softnic, ud, verbs, xdp};

/// What `auto` tries before its last resort, best first.
const PREFERRED: [DriverKind; 2] = [DriverKind::Verbs, DriverKind::Xdp];
const LAST_RESORT: DriverKind = DriverKind::Softnic;

/// A driver that is ready for frames.
pub struct Opened {
    pub device: Box<dyn Device>,
    /// The one that [`QueueId::FIRST`](crate::QueueId::FIRST) names.
    pub queue: Box<dyn Queue>,
    /// Never `DriverKind::Auto`.
    pub kind: DriverKind,
    /// The better drivers that `auto` could not have, best first.
    pub passed_over: Vec<(DriverKind, OpenError)>,
}

/// [`open_tuned`], with the defaults.
pub fn open(kind: DriverKind, interface: &Interface) -> Result<Opened, OpenError> {
    open_tuned(kind, interface, Tuning::default())
}

/// Opens a driver on `interface`. Where `auto` finds none, the error is that of its last resort.
pub fn open_tuned(
    kind: DriverKind,
    interface: &Interface,
    tuning: Tuning,
) -> Result<Opened, OpenError> {
    let mut passed_over = Vec::new();
    let (kind, (device, queue)) = choose(kind, &mut passed_over, |kind, modes| {
        open_one(kind, modes, interface, tuning)
    })?;
    Ok(Opened {
        device,
        queue,
        kind,
        passed_over,
    })
}

/// Loads whatever a driver of this kind may need here, so that no later call takes the dynamic
/// loader's lock. An error is kept for that call.
pub fn load_libraries(kind: DriverKind) {
    let may_use_verbs = matches!(kind, DriverKind::Auto | DriverKind::Verbs | DriverKind::Ud);
    if may_use_verbs && !verbs::discovery::devices().is_empty() {
        let _ = verbs::library::load();
    }
}

/// The driver that `open` is expected to take. Quick: it opens no queue.
pub fn probe(kind: DriverKind, interface: &Interface) -> Result<DriverKind, OpenError> {
    choose(kind, &mut Vec::new(), |kind, modes| {
        probe_one(kind, modes, interface)
    })
    .map(|(kind, ())| kind)
}

/// What `probe` makes of each of `auto`'s candidates, best first.
pub fn survey(interface: &Interface) -> Vec<(DriverKind, Result<(), OpenError>)> {
    let candidates = PREFERRED.into_iter().chain([LAST_RESORT]);
    candidates
        .map(|kind| (kind, probe_one(kind, xdp::Modes::ZeroCopyOnly, interface)))
        .collect()
}

fn choose<T>(
    kind: DriverKind,
    passed_over: &mut Vec<(DriverKind, OpenError)>,
    attempt: impl Fn(DriverKind, xdp::Modes) -> Result<T, OpenError>,
) -> Result<(DriverKind, T), OpenError> {
    if kind != DriverKind::Auto {
        return Ok((kind, attempt(kind, xdp::Modes::Any)?));
    }
    for kind in PREFERRED {
        match attempt(kind, xdp::Modes::ZeroCopyOnly) {
            Ok(found) => return Ok((kind, found)),
            Err(error) => passed_over.push((kind, error)),
        }
    }
    choose(LAST_RESORT, passed_over, attempt)
}

fn open_one(
    kind: DriverKind,
    modes: xdp::Modes,
    interface: &Interface,
    tuning: Tuning,
) -> Result<Parts, OpenError> {
    require_eligible(interface)?;
    match kind {
        DriverKind::Verbs => verbs::open(interface, tuning),
        DriverKind::Xdp => xdp::open(interface, modes),
        DriverKind::Ud => ud::open(interface),
        DriverKind::Softnic | DriverKind::Auto => softnic::open(interface, tuning),
    }
}

fn probe_one(kind: DriverKind, modes: xdp::Modes, interface: &Interface) -> Result<(), OpenError> {
    require_eligible(interface)?;
    match kind {
        DriverKind::Verbs => verbs::probe(interface).map(drop),
        DriverKind::Xdp => xdp::probe(interface, modes),
        DriverKind::Ud => ud::probe(interface),
        DriverKind::Softnic | DriverKind::Auto => softnic::probe(),
    }
}

fn require_eligible(interface: &Interface) -> Result<(), OpenError> {
    interface.eligibility().map_err(|reason| {
        let interface = interface.name.clone();
        match reason {
            Ineligible::Loopback | Ineligible::NotEthernet => OpenError::NotEthernet { interface },
            reason => OpenError::Ineligible { interface, reason },
        }
    })
}
