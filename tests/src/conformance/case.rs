//! A case, and the variants in which it runs.

use std::fmt::{self, Display, Formatter};
use std::sync::OnceLock;

pub struct Case {
    pub path: &'static str,
    pub body: fn(),
    pub variants: &'static [Variant],
}

impl Case {
    /// The path without the crate and the `cases` module: `streams::peek`.
    pub fn name(&self) -> &'static str {
        self.path.split_once("cases::").unwrap().1
    }

    pub fn is_known_difference(&self) -> bool {
        self.name().starts_with("known::")
    }
}

/// Lists a module's cases under their variants. One that is left out is dead code.
#[macro_export]
macro_rules! cases {
    ($($variants:ident: [$($case:ident),* $(,)?]),* $(,)?) => {
        pub const CASES: &[Case] = &[$($(Case {
            path: concat!(module_path!(), "::", stringify!($case)),
            body: $case,
            variants: $variants,
        },)*)*];
    };
}
pub use cases;

#[derive(Clone, Copy, PartialEq)]
pub enum Family {
    Ipv4,
    Ipv6,
    /// IPv4 on the wire, through an `AF_INET6` socket.
    Mapped,
}

/// How much of a case's traffic must be accelerated behind the firewall, beyond each flow's start.
#[derive(Clone, Copy, PartialEq)]
pub enum Proof {
    Whole,
    /// The kernel may receive any amount.
    Sending,
    /// Only its results are compared.
    Nothing,
}

/// How our host is set up before the case starts.
#[derive(Clone, Copy, PartialEq)]
pub enum Setting {
    Bare,
    /// It has the rules of [`crate::Firewall`].
    Firewalled,
    /// Its second link is up already.
    TwoPaths,
    /// It is bare, and sidewire is told to skip any firewall.
    Skipping,
    /// sidewire has `--trust-generated-code`.
    Trusting,
    /// It is bare, and the driver is `xdp`, whose frames have no times.
    Xdp,
    /// It is bare, and the driver is `verbs`, on the emulated ConnectX.
    Connectx,
    /// The peer is on our host and uses the C library too, so connections move to rings. They go
    /// over loopback.
    Rings,
    /// The same over the address of our link.
    OwnAddressRings,
}

#[derive(Clone, Copy)]
pub struct Variant {
    pub family: Family,
    /// The socket under test comes from `accept`, not from `connect`.
    pub accepts: bool,
    /// Blocked calls spin for ever, rather than go to sleep.
    pub spins: bool,
    /// Multicast groups are kept from the kernel.
    pub exclusive: bool,
    /// Threads have their own stacks, even if they do not spin.
    pub has_stacks: bool,
    pub setting: Setting,
    pub proof: Proof,
}

impl Variant {
    const fn of(family: Family) -> Self {
        Self {
            family,
            accepts: false,
            spins: false,
            exclusive: false,
            has_stacks: false,
            setting: Setting::Bare,
            proof: Proof::Whole,
        }
    }

    pub const fn on(self, setting: Setting) -> Self {
        Self { setting, ..self }
    }

    pub fn is_on_rings(self) -> bool {
        matches!(self.setting, Setting::Rings | Setting::OwnAddressRings)
    }

    const fn firewalled(self) -> Self {
        self.on(Setting::Firewalled)
    }

    const fn accepting(self) -> Self {
        Self {
            accepts: true,
            ..self
        }
    }

    const fn exclusive(self) -> Self {
        Self {
            exclusive: true,
            ..self
        }
    }

    const fn with_stacks(self) -> Self {
        Self {
            has_stacks: true,
            ..self
        }
    }

    const fn spinning(self) -> Self {
        Self {
            spins: true,
            ..self
        }
    }
}

impl Display for Variant {
    fn fmt(&self, formatter: &mut Formatter) -> fmt::Result {
        let family = match self.family {
            Family::Ipv4 => "ipv4",
            Family::Ipv6 => "ipv6",
            Family::Mapped => "mapped",
        };
        let accepts = if self.accepts { "_accepting" } else { "" };
        let spins = if self.spins { "_spinning" } else { "" };
        let exclusive = if self.exclusive { "_exclusive" } else { "" };
        let setting = match self.setting {
            Setting::Bare => "",
            Setting::Firewalled => "_firewalled",
            Setting::TwoPaths => "_two_paths",
            Setting::Skipping => "_skipping",
            Setting::Trusting => "_trusting",
            Setting::Xdp => "_xdp",
            Setting::Connectx => "_connectx",
            Setting::Rings => "_rings",
            Setting::OwnAddressRings => "_own_address_rings",
        };
        write!(formatter, "{family}{accepts}{spins}{exclusive}{setting}")
    }
}

const V4: Variant = Variant::of(Family::Ipv4);
const V6: Variant = Variant::of(Family::Ipv6);
const MAPPED: Variant = Variant::of(Family::Mapped);

pub const IPV4: &[Variant] = &[V4];
pub const IPV6: &[Variant] = &[V6];
pub const FAMILIES: &[Variant] = &[V4, V6, MAPPED];
/// For cases on a connection: every family, and both ways to come by one.
pub const CONNECTIONS: &[Variant] = &[V4, V4.accepting(), V6, MAPPED.accepting()];
/// For cases on a blocked call: asleep and spinning.
pub const WAITS: &[Variant] = &[V4, V6.accepting().spinning(), MAPPED];
/// For cases on sockets that follow threads.
pub const STACKS: &[Variant] = &[
    V4.with_stacks(),
    V6.accepting().spinning(),
    MAPPED.accepting().with_stacks(),
];
pub const STACKS_WITH_GROUPS: &[Variant] = &[
    V4.with_stacks(),
    V6.with_stacks(),
    V4.exclusive().with_stacks(),
];
pub const VERSIONS: &[Variant] = &[V4, V6];
/// For cases on multicast: with the groups shared, and kept from the kernel.
pub const GROUPS: &[Variant] = &[V4, V6, MAPPED, V4.exclusive(), V6.exclusive()];
pub const GROUPS_BY_VERSION: &[Variant] = &[V4, V6, V4.exclusive()];
pub const IPV4_GROUPS: &[Variant] = &[V4, V4.exclusive()];
/// For cases on a process that can no longer read the firewall.
pub const SKIPPING: &[Variant] = &[V4.on(Setting::Skipping)];
pub const TRUSTING: &[Variant] = &[V4.on(Setting::Trusting)];
/// For cases on the order of arrival.
pub const CLOCKS: &[Variant] = &[V4, V4.on(Setting::Xdp), V6.on(Setting::Xdp)];
/// For cases that need the firewall.
pub const FIREWALLED: &[Variant] = &[V4.firewalled(), V6.firewalled()];
pub const FIREWALLED_CONNECTIONS: &[Variant] = &[
    V4.firewalled(),
    V4.accepting().firewalled(),
    V6.firewalled(),
    V6.accepting().firewalled(),
];
pub const FIREWALLED_GROUPS: &[Variant] = &[
    V4.firewalled(),
    V6.firewalled(),
    V4.exclusive().firewalled(),
    V6.exclusive().firewalled(),
];
/// For cases on what is particular to rings.
pub const RINGS: &[Variant] = &[
    V4.on(Setting::Rings),
    V6.accepting().spinning().on(Setting::Rings),
    MAPPED.on(Setting::OwnAddressRings),
];

static RUNNING: OnceLock<Variant> = OnceLock::new();

/// False in a process that runs no case.
pub(crate) fn is_case_on_rings() -> bool {
    RUNNING.get().is_some_and(|it| it.is_on_rings())
}

/// The variant that this process runs.
pub fn variant() -> Variant {
    *RUNNING.get().expect("a case is running")
}

impl Variant {
    pub fn select(self) {
        RUNNING.get_or_init(|| self);
    }
}
