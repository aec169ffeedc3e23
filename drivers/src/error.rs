//! Why a driver cannot serve an interface.

use rustix::io::Errno;

use crate::{DeviceError, DriverKind};

/// Each message is one line: the cause, then the fix.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum OpenError {
    #[error("the {driver} driver needs {capabilities}; run as root, or grant that to the service")]
    MissingCapability {
        driver: DriverKind,
        capabilities: &'static str,
    },
    #[error("{interface} is not an Ethernet interface; choose one that is with --interface")]
    NotEthernet { interface: String },
    #[error("{interface} cannot be accelerated, since {reason}; choose another with --interface")]
    Ineligible {
        interface: String,
        reason: sidewire_host::Ineligible,
    },
    #[error("{interface} has no RDMA device; use --driver xdp or --driver softnic")]
    NoRdmaDevice { interface: String },
    #[error("libibverbs cannot be loaded ({reason}); install rdma-core's libibverbs")]
    NoLibibverbs { reason: String },
    #[error(
        "libibverbs cannot open {device}; install its provider (ibverbs-providers), \
         load ib_uverbs and allow access to /dev/infiniband"
    )]
    DeviceUnreachable { device: String },
    #[error(
        "{device} has no raw-packet queue pairs; use --driver softnic, \
         or --driver ud with `sidewire gateway`"
    )]
    NoRawPacket { device: String },
    #[error("{device} has no {lack}; use --driver xdp or --driver softnic")]
    UnsuitableDevice { device: String, lack: &'static str },
    #[error(
        "{} KiB of frames cannot be locked in memory; raise `ulimit -l`, grant CAP_IPC_LOCK, \
         or lower --receive-buffers if it is set",
        bytes / 1024
    )]
    LockedMemory { bytes: usize },
    #[error(
        "nftables cannot hide flows from the kernel: {errno}; \
         use Linux 5.12 or later with CONFIG_NF_TABLES_NETDEV"
    )]
    NoNftables { errno: Errno },
    #[error(
        "no gateway serves {interface}; as the same user and in the same network namespace, \
         run `sidewire gateway` and use the interface that it makes"
    )]
    NoGateway { interface: String },
    #[error(
        "AF_XDP is missing or forbidden ({call}: {errno}); use Linux 5.9 or later with \
         CONFIG_XDP_SOCKETS and allow the bpf system call, or use --driver softnic"
    )]
    NoXdp { call: &'static str, errno: Errno },
    #[error("AF_XDP cannot serve {interface}, a {kind} device; use --driver softnic")]
    XdpUnsuitable { interface: String, kind: String },
    #[error(
        "{interface} has no zero-copy AF_XDP; use a NIC that has, or --driver xdp for copy mode"
    )]
    NoZeroCopy { interface: String },
    #[error(
        "{interface} refused zero-copy AF_XDP ({error}); \
         lower its MTU or its number of queues, or use --driver xdp for copy mode"
    )]
    ZeroCopyRefused {
        interface: String,
        error: DeviceError,
    },
    #[error(
        "the XDP hook of {interface} is taken, and only one process can have it; use --driver \
         softnic, or stop the program that `ip link show {interface}` names if it is a stranger"
    )]
    XdpHookTaken { interface: String },
    #[error(
        "queue {queue} of {interface} is taken by another AF_XDP socket; \
         stop its program, or use --driver softnic"
    )]
    XdpQueueTaken { interface: String, queue: u32 },
    #[error(
        "the MTU of {interface} or of its peer is too large for AF_XDP; \
         set it to 3000 or less, or use Linux 6.6 or later"
    )]
    XdpMtu { interface: String },
    #[error("{0}; `sidewire doctor` checks this host")]
    Device(#[from] DeviceError),
}

impl OpenError {
    /// For opening a further queue, when the device is known to be suitable.
    pub(crate) fn into_device_error(self) -> DeviceError {
        match self {
            Self::Device(error) => error,
            Self::LockedMemory { .. } => DeviceError::of("ibv_reg_mr")(Errno::NOMEM),
            _ => DeviceError::of("opening a queue")(Errno::NODEV),
        }
    }
}
