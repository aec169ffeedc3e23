//! Why a socket, or a whole process, is not accelerated.

use std::net::IpAddr;

use rustix::io::Errno;
use sidewire_drivers::{DeviceError, OpenError};
use sidewire_host::Ineligible;
use sidewire_host::firewall::Objection;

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
    /// The library that has made memory executable, if it is known.
    #[error(
        "the program generates code{}, whose system calls cannot be followed; use --trust-generated-code if it makes none",
        .0.as_ref().map(|it| format!(" through {it}")).unwrap_or_default()
    )]
    Generator(Option<String>),
    #[error("the program uses {0}, and sidewire cannot follow that")]
    Unfollowed(&'static str),
    #[error(transparent)]
    Driver(#[from] OpenError),
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Reason {
    /// The only kind that the user is told of unasked.
    #[error(transparent)]
    Unavailable(#[from] Unavailable),
    #[error("{0} is a loopback, link-local, multicast or broadcast address")]
    Address(IpAddr),
    #[error("{0} is not a usable address of this host")]
    NotLocal(IpAddr),
    #[error("the route to {0} does not lead to one other host")]
    Route(IpAddr),
    #[error("its route has {0}, which only the kernel can honour")]
    Metric(&'static str),
    #[error(
        "a route of the host has {0}, so each connection is judged by its own route once the kernel has opened it"
    )]
    MetricOnHost(&'static str),
    #[error("there is no route: {0}")]
    NoRoute(Errno),
    #[error("its two addresses are of different families")]
    MixedFamilies,
    #[error("it uses {name}, and {reason}")]
    Interface { name: String, reason: Ineligible },
    #[error("it uses {0}, which is not the chosen interface")]
    NotChosen(String),
    #[error("it fits no rule of --only")]
    NotSelected,
    #[error("it fits --except {0}")]
    Excepted(String),
    #[error("the rule {0} names an address, so each connection is judged when it is accepted")]
    ChosenByPeer(String),
    #[error("no interface that can be accelerated is up with an address of its family")]
    NoAddress,
    #[error("the host has IPsec policies")]
    Ipsec,
    #[error("the host has routing rules that look at users, and it is not user {0}'s")]
    OtherUser(u32),
    #[error(
        "the host's routing rules look at ports, so each connection is accelerated once the kernel has opened it"
    )]
    PortRules,
    #[error(
        "the kernel has to judge the start of each flow, and those that the firewall allows are then accelerated"
    )]
    Screened,
    #[error(
        "it shares its port by SO_REUSEPORT, so each connection is accelerated once the kernel has opened it"
    )]
    ReusePort,
    #[error(
        "the program forks for each connection, so each is accelerated in the process that goes on using it"
    )]
    Forking,
    #[error(
        "the kernel is connecting it, and it is accelerated at the program's next call after that"
    )]
    Handshake,
    #[error(transparent)]
    Firewall(#[from] Objection),
    #[error("it has a priority, from SO_PRIORITY or IP_TOS, and {0}")]
    Priority(Objection),
    #[error("the host translates its addresses or ports (NAT)")]
    Translated,
    #[error("a conntrack helper of the host's reads its data")]
    Helped,
    #[error("the kernel has the receive timestamps of bytes that the program has yet to read")]
    UnreadStamps,
    #[error("it has more to send than a kernel without SO_BUF_LOCK could take back")]
    LongSendQueue,
    #[error("its peer's packets come by {0}: {1}")]
    Detour(String, Box<Reason>),
    #[error("they go round its RDMA device, which belongs to an interface below it")]
    RoundTheDevice,
    #[error("TCP segments have lately come in IP fragments or with IPv6 extension headers")]
    UnsteerableSegments,
    #[error("datagrams have lately come in IP fragments or with IPv6 extension headers")]
    UnsteerableDatagrams,
    #[error(
        "it also hears {0}, which it has not joined; bind it to its group, or turn IP_MULTICAST_ALL off"
    )]
    Overhears(IpAddr),
    #[error(
        "it has SO_REUSEADDR, so any process may take its port over; use --exclusive-ports if none will"
    )]
    ReuseAddress,
    #[error("the socket has {0} accelerated flows already, the most that it may behind a firewall")]
    TooManyFlows(usize),
    #[error("it is in another network namespace than the process's accelerated sockets")]
    Namespace,
    #[error("the kernel or another process has other traffic on its port")]
    PortInUse,
    #[error("its traffic cannot be steered: {0}")]
    Steering(DeviceError),
    #[error("{0} failed: {1}")]
    System(&'static str, Errno),
    #[error("it uses the socket option {name} of level {level}")]
    Option { level: i32, name: i32 },
    #[error("it uses {0}")]
    Feature(&'static str),
    #[error("only the kernel can honour the host's value of net.ipv4.{0}")]
    Sysctl(&'static str),
    #[error("it may have a TCP option that only the kernel can honour")]
    Unreadable,
    #[error("it belongs to the parent process")]
    Stranded,
    #[error("it has been passed to another process, or to io_uring")]
    OutOfSight,
    #[error(
        "an inline call may have passed it between processes before the scan; use --rewrite start"
    )]
    Untraceable,
    #[error("it has not listened or talked to another host yet")]
    Unused,
    #[error(
        "another process may hold it too, or an epoll set that it is in; it is adopted once this one alone does"
    )]
    Shared,
    #[error("it was handed back, and can return only once what it had queued then is read")]
    Leftovers,
    #[error("its peer has yet to answer the kernel, whose timeouts a move would restart")]
    Unanswered,
    #[error("the parent process holds the interface's only XDP hook; use --driver softnic")]
    ParentsHook,
    #[error("no open device serves its address")]
    NoDevice,
    #[error("the {0} driver has no further queue to give")]
    OneQueue(&'static str),
    #[error("a further queue cannot be locked in memory; raise `ulimit -l`, or grant CAP_IPC_LOCK")]
    NoLockedMemory,
    #[error("its device was lost")]
    DeviceLost,
    #[error("it stays on this host, and moves to shared memory once it is busy")]
    NotBusy,
    #[error(
        "its peer on this host has not answered; `stat` gives its reason, if it runs under this version of sidewire"
    )]
    PlainPeer,
    #[error("it has left shared memory for now, since {0}")]
    LeftRing(&'static str),
    #[error(
        "an eighth of the process's descriptors serve shared memory already; raise `ulimit -n`"
    )]
    TooManyRings,
    #[error(
        "a relay feeds it, since its peer was stopped or dead when it had to leave shared memory"
    )]
    Relayed,
    #[error("it is closing")]
    Closing,
    #[error("the process lacks CAP_NET_ADMIN or CAP_NET_RAW; use --keep-caps if it drops root")]
    NotPermitted,
    #[error(
        "its port is privileged, and moving a connection binds it again; grant CAP_NET_BIND_SERVICE"
    )]
    PrivilegedPort,
}

impl Reason {
    /// Whether it is the user's choice, or a step on the way to acceleration.
    pub fn is_excused(&self) -> bool {
        matches!(
            self,
            Self::NotSelected
                | Self::Excepted(_)
                | Self::ChosenByPeer(_)
                | Self::Screened
                | Self::PortRules
                | Self::MetricOnHost(_)
                | Self::ReusePort
                | Self::Forking
                | Self::Handshake
                | Self::Unused
        )
    }

    /// Whether it can cease to hold, so that a TCP socket should be looked at again later.
    pub fn may_end(&self) -> bool {
        matches!(
            self,
            Self::Firewall(_)
                | Self::Screened
                | Self::PortRules
                | Self::MetricOnHost(_)
                | Self::ReusePort
                | Self::Detour(..)
                | Self::UnsteerableSegments
                | Self::UnreadStamps
                | Self::LongSendQueue
                | Self::Unanswered
                | Self::Unavailable(Unavailable::Firewall(_))
        )
    }

    /// Whether it may cease to hold with no notice from the kernel.
    pub fn ends_unannounced(&self) -> bool {
        matches!(
            self,
            Self::Firewall(Objection::Untracked)
                | Self::Detour(..)
                | Self::UnsteerableSegments
                | Self::UnreadStamps
                | Self::LongSendQueue
                | Self::Unanswered
        )
    }
}
