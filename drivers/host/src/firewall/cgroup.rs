//! The BPF programs of the process's cgroup, by which systemd's `IPAddressDeny=` works, and some
//! load balancers.

use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};

use rustix::fs::{Mode, OFlags};
use sidewire_sys::PrivateFd;

use super::Objection;
use super::bpf::has_effective_programs;

/// `BPF_CGROUP_INET_INGRESS` and `_EGRESS`.
const PACKET_HOOKS: [u32; 2] = [0, 1];
/// Those of `connect` and of `sendmsg`, for both versions of IP.
const ADDRESS_HOOKS: [u32; 4] = [10, 11, 14, 15];

/// What the programs may do.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Programs {
    pub(super) filter: bool,
    pub(super) translate: bool,
}

impl Programs {
    pub(super) fn translation(self) -> Option<Objection> {
        let cause = "a BPF program of the process's cgroup may change a socket's addresses";
        self.translate.then(|| Objection::Rule(cause.into()))
    }

    /// We cannot read a program, so any one keeps every flow with the kernel.
    pub(super) fn objection(self) -> Option<Objection> {
        let cause = "a BPF program of the process's cgroup filters its packets";
        (self.translation()).or_else(|| self.filter.then(|| Objection::Rule(cause.into())))
    }
}

#[derive(Debug)]
pub(super) struct Cgroup(PrivateFd);

impl Cgroup {
    /// `None` where the unified hierarchy is not mounted in a usual place.
    pub(super) fn open() -> Option<Self> {
        Self::at(&own_folder()?)
    }

    fn at(folder: &Path) -> Option<Self> {
        let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC;
        let folder = rustix::fs::open(folder, flags, Mode::empty());
        folder.and_then(PrivateFd::new).ok().map(Self)
    }

    /// Finds none in a user namespace, where Linux refuses the question.
    pub(super) fn programs(&self) -> Programs {
        let has = |hook: &u32| has_effective_programs(self.0.as_raw_fd(), *hook);
        Programs {
            filter: PACKET_HOOKS.iter().any(has),
            translate: ADDRESS_HOOKS.iter().any(has),
        }
    }
}

fn own_folder() -> Option<PathBuf> {
    let is_unified = |mount: &&str| {
        rustix::fs::statfs(*mount).is_ok_and(|it| it.f_type == libc::CGROUP2_SUPER_MAGIC)
    };
    let mount = ["/sys/fs/cgroup", "/sys/fs/cgroup/unified"]
        .into_iter()
        .find(is_unified)?;
    Some(format!("{mount}{}", own_path("")?).into())
}

/// The process's place in the hierarchy that has this controller. The unified one names none.
pub(super) fn own_path(controller: &str) -> Option<String> {
    let mut text = [0; 4096];
    let flags = OFlags::RDONLY | OFlags::CLOEXEC;
    let file = rustix::fs::open(c"/proc/self/cgroup", flags, Mode::empty()).ok()?;
    let length = rustix::io::read(file, &mut text).ok()?;
    String::from_utf8_lossy(&text[..length])
        .lines()
        .filter_map(|line| line.split_once(':')?.1.split_once(':'))
        .find(|(controllers, _)| controllers.split(',').any(|it| it == controller))
        .map(|(_, path)| path.to_owned())
}

#[cfg(test)]
mod tests {
    use std::os::fd::{FromRawFd, OwnedFd};

    use super::super::bpf::bpf;
    use super::*;

    /// A program that allows everything, on `hook` for as long as this lives.
    fn attach(cgroup: &Cgroup, kind: u64, hook: u64) -> OwnedFd {
        const PROG_LOAD: usize = 5;
        const LINK_CREATE: usize = 28;
        // `r0 = 1`, then `exit`.
        let code: [u64; 2] = [0x1_0000_00b7, 0x95];
        let mut load = [0; 9];
        load[..3].copy_from_slice(&[kind | 2 << 32, code.as_ptr() as u64, c"MIT".as_ptr() as u64]);
        load[8] = hook << 32;
        // SAFETY: the pointers outlive the calls, and each call gives a new descriptor.
        unsafe {
            let program = OwnedFd::from_raw_fd(bpf(PROG_LOAD, &mut load).unwrap() as i32);
            let target = program.as_raw_fd() as u64 | (cgroup.0.as_raw_fd() as u64) << 32;
            OwnedFd::from_raw_fd(bpf(LINK_CREATE, &mut [target, hook]).unwrap() as i32)
        }
    }

    #[test]
    fn a_parents_programs_count_for_its_child() {
        const CGROUP_SKB: u64 = 8;
        const CGROUP_SOCK_ADDR: u64 = 18;
        // No process is ever in these two.
        let outer = own_folder()
            .unwrap()
            .join(format!("sidewire-test-{}", std::process::id()));
        let inner = outer.join("inner");
        std::fs::create_dir_all(&inner).unwrap();
        let [parent, child] = [&outer, &inner].map(|folder| Cgroup::at(folder).unwrap());
        let filter = attach(&parent, CGROUP_SKB, 1);
        let with_filter = child.programs();
        drop(filter);
        let balancer = attach(&parent, CGROUP_SOCK_ADDR, 10);
        let with_balancer = child.programs();
        drop(balancer);
        [inner, outer]
            .map(std::fs::remove_dir)
            .into_iter()
            .for_each(Result::unwrap);
        assert!(with_filter.filter && with_balancer.translate);
        assert_ne!(with_filter, with_balancer);
        let cause = |programs: Programs| programs.objection().unwrap().to_string();
        assert!(cause(with_filter).contains("filters its packets"));
        assert!(cause(with_balancer).contains("may change a socket's addresses"));
        assert_eq!(Programs::default().objection(), None);
    }
}
