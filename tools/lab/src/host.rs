//! One host: a network namespace, and ways to run code and programs in it.

use std::io;
use std::mem;
use std::net::{Ipv4Addr, Ipv6Addr};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::panic::resume_unwind;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;
use std::sync::mpsc::{self, Sender};
use std::{fs, thread};

use crate::error::{During, Error};
use crate::netlink::Netlink;
use crate::{Card, Counters, Interface, Process, namespace, offloads};

const LOOPBACK_INDEX: u32 = 1;

type Job = Box<dyn FnOnce() + Send>;

/// A network namespace. A socket belongs to the host in which it was made, and
/// can then be used from any thread.
pub struct Host {
    interface: Interface,
    netlink: Netlink,
    namespace: OwnedFd,
    /// Work for a thread that stays in the namespace until the host is dropped.
    /// Linux ties a child's life to the thread that started it, so that is the
    /// thread which starts them.
    worker: Sender<Job>,
    worker_folder: PathBuf,
    card: Option<Arc<dyn Card>>,
}

impl Host {
    /// A host with only loopback, which is going to have `interface`.
    pub(crate) fn new(interface: Interface) -> Result<Self, Error> {
        let (worker, jobs) = mpsc::channel::<Job>();
        thread::Builder::new()
            .name("lab host".into())
            .spawn(|| jobs.into_iter().for_each(|job| job()))
            .during("start a thread")?;
        call(&worker.clone(), || Self::set_up(interface, worker))
    }

    fn set_up(interface: Interface, worker: Sender<Job>) -> Result<Self, Error> {
        let namespace = namespace::create()?;
        silence_ipv6_autoconfiguration();
        accept_any_path();
        let netlink = Netlink::open().during("open a netlink socket")?;
        netlink.set_up(LOOPBACK_INDEX).during("bring up loopback")?;
        let thread = fs::read_link("/proc/thread-self").during("find this thread in /proc")?;
        Ok(Self {
            interface,
            netlink,
            namespace,
            worker,
            worker_folder: Path::new("/proc").join(thread),
            card: None,
        })
    }

    pub fn has_card(&self) -> bool {
        self.card.is_some()
    }

    pub(crate) fn install(&mut self, card: Arc<dyn Card>) -> Result<(), Error> {
        self.card = Some(Arc::clone(&card));
        call(&self.worker, move || card.mount()).during("mount a card's files")
    }

    /// The host's end of the first link.
    pub fn interface(&self) -> &Interface {
        &self.interface
    }

    pub(crate) fn set_interface(&mut self, interface: Interface) {
        self.interface = interface;
    }

    pub(crate) fn netlink(&self) -> &Netlink {
        &self.netlink
    }

    /// Makes a veth pair, with the first end here and the second in `peer`.
    pub(crate) fn add_veth(&self, ends: [&Interface; 2], peer: &Self) -> Result<(), Error> {
        let ends = ends.map(|end| (end.name.as_str(), end.mac));
        let made = self.netlink.add_veth(ends, peer.namespace());
        made.during("make a veth pair")
    }

    pub fn ipv4(&self) -> Ipv4Addr {
        self.interface.ipv4
    }

    pub fn ipv6(&self) -> Ipv6Addr {
        self.interface.ipv6
    }

    /// The network namespace, for `setns`.
    pub fn namespace(&self) -> BorrowedFd<'_> {
        self.namespace.as_fd()
    }

    /// The network namespace, for another process or for `nsenter --net=`.
    pub fn namespace_path(&self) -> PathBuf {
        self.worker_folder.join("ns/net")
    }

    /// Moves the calling thread into the host for good, and with it every
    /// thread and process that it starts from now on.
    pub fn enter(&self) -> Result<(), Error> {
        namespace::enter(self.namespace()).during("enter a network namespace")?;
        (self.card.iter().try_for_each(|it| it.mount())).during("mount a card's files")
    }

    /// Runs `work` on a new thread inside the host, and waits for it. A panic
    /// passes to the caller.
    pub fn run<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        let inside = || {
            self.enter().expect("whoever made a namespace may enter it");
            work()
        };
        thread::scope(|scope| scope.spawn(inside).join())
            .unwrap_or_else(|panic| resume_unwind(panic))
    }

    /// Starts a program inside the host. It is killed when the `Process` or
    /// the host is dropped, or when this process dies.
    pub fn spawn(&self, command: &mut Command) -> io::Result<Process> {
        if let Some(card) = &self.card {
            preload_last(command, &card.library());
        }
        let mut lent = mem::replace(command, Command::new(""));
        let process;
        (process, *command) = call(&self.worker, || (Process::spawn(&mut lent), lent));
        process
    }

    /// What the host's kernel has carried so far.
    pub fn counters(&self) -> Result<Counters, Error> {
        let read = Counters::read(&self.worker_folder.join("net"));
        let mut counters = read.during("read the kernel's counters")?;
        let [frames_in, frames_out] = self.card.as_ref().map_or([0; 2], |it| it.bypassed());
        counters.frames_in += frames_in;
        counters.frames_out += frames_out;
        Ok(counters)
    }

    /// Switches checksum and segmentation offload on one of the host's
    /// interfaces. A veth starts with them on.
    pub(crate) fn set_offloads(&self, interface: &Interface, on: bool) -> Result<(), Error> {
        let name = interface.name.clone();
        call(&self.worker, move || offloads::set(&name, on))
            .during(&format!("switch the offloads of {}", interface.name))
    }
}

fn preload_last(command: &mut Command, library: &Path) {
    let earlier = command.get_envs().find(|(name, _)| *name == "LD_PRELOAD");
    let earlier = earlier.and_then(|(_, value)| value).into_iter();
    let list: Vec<_> = earlier.chain([library.as_os_str()]).collect();
    command.env("LD_PRELOAD", list.join(":".as_ref()));
}

fn call<T: Send + 'static>(worker: &Sender<Job>, work: impl FnOnce() -> T + Send + 'static) -> T {
    let (reply, result) = mpsc::channel();
    let _ = worker.send(Box::new(move || drop(reply.send(work()))));
    result
        .recv()
        .expect("a host's thread lives as long as the host")
}

/// A new namespace inherits `rp_filter` from the machine, which must not decide what a test shows.
fn accept_any_path() {
    for interface in ["all", "default", "lo"] {
        let _ = fs::write(
            format!("/proc/sys/net/ipv4/conf/{interface}/rp_filter"),
            "0",
        );
    }
}

/// Spares link-local addresses their second of duplicate detection, and the
/// link its router solicitations. A lab also works where this is read-only.
fn silence_ipv6_autoconfiguration() {
    for setting in ["accept_dad", "router_solicitations"] {
        let _ = fs::write(format!("/proc/sys/net/ipv6/conf/default/{setting}"), "0");
    }
}
