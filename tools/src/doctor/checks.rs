//! What the host and this process have, whatever the interface.

use std::fs;
use std::path::Path;

use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SocketType};
use rustix::process::{Resource, getrlimit};
use sidewire_host::sysctl::ForeignSysctl;
use sidewire_host::{Capabilities, Host, Interface, capabilities};

use super::report::{Check, Finding, Problem, SHARED_MEMORY};
use super::{busy_polling, firewall};
use crate::shared_memory;

/// The usual limit, within which each driver's frames fit on a small NIC.
const ENOUGH_LOCKED_BYTES: u64 = 8 << 20;
/// The drivers leave larger pages to whoever reserved them.
const LARGEST_HUGE_PAGE_KIB: u64 = 32 << 10;

/// `polled` are the interfaces that would get the xdp driver.
pub(super) fn all(host: &Host, interfaces: &[Interface], polled: &[&Interface]) -> Vec<Check> {
    let held = capabilities();
    let memory = fs::read_to_string("/proc/meminfo").unwrap_or_default();
    let memlock = getrlimit(Resource::Memlock).current;
    let findings = [
        ("capabilities", privileges(held)),
        ("hand_over", hand_over(held)),
        (
            "locked_memory",
            locked_memory(memlock.filter(|_| !held.ipc_lock)),
        ),
        ("huge_pages", huge_pages(&memory)),
        (
            "rdma_devices",
            rdma_devices(Path::new("/sys/class/infiniband")),
        ),
        ("af_xdp", af_xdp()),
        (
            "busy_polling",
            busy_polling::check(Path::new("/sys/class/net"), polled),
        ),
        ("firewall", firewall::check(interfaces)),
        ("ipsec", ipsec(host)),
        ("routing_rules", routing_rules(host)),
        ("sysctls", sysctls(&ForeignSysctl::all())),
        (SHARED_MEMORY, same_host()),
    ];
    findings
        .map(|(name, finding)| Check { name, finding })
        .into()
}

fn privileges(held: Capabilities) -> Finding {
    let all = [
        (held.net_raw, "CAP_NET_RAW"),
        (held.net_admin, "CAP_NET_ADMIN"),
        (held.bpf, "CAP_BPF"),
    ];
    let missing: Vec<_> = all
        .iter()
        .filter(|(held, _)| !held)
        .map(|(_, name)| *name)
        .collect();
    match missing[..] {
        [] => Finding::ok("CAP_NET_RAW, CAP_NET_ADMIN and CAP_BPF"),
        ["CAP_BPF"] => Finding::note(
            "no CAP_BPF, which only the xdp driver needs",
            "grant it outside any user namespace",
        ),
        _ => Finding::warning(
            format!("no {}", missing.join(", ")),
            format!(
                "run as root, or give the service AmbientCapabilities={}",
                missing.join(" ")
            ),
        ),
    }
}

fn hand_over(held: Capabilities) -> Finding {
    match held.net_admin {
        true => Finding::ok("connections can pass to children, and to the kernel after a kill"),
        false => Finding::warning(
            "without CAP_NET_ADMIN no other process can use an accelerated connection, and the \
             last bytes of a killed one are lost if this host's firewall drops them or the peer \
             takes nothing for two minutes",
            "grant it",
        ),
    }
}

fn locked_memory(limit: Option<u64>) -> Finding {
    match limit {
        None => Finding::ok("no limit"),
        Some(bytes @ ENOUGH_LOCKED_BYTES..) => Finding::ok(format!("{} MiB", bytes >> 20)),
        Some(bytes) => Finding::warning(
            format!(
                "{} KiB, too little for the frames of verbs or xdp",
                bytes >> 10
            ),
            "`ulimit -l unlimited`, or give the service LimitMEMLOCK=infinity",
        ),
    }
}

fn huge_pages(meminfo: &str) -> Finding {
    let figure = |name| {
        let rest = meminfo.lines().find_map(|line| line.strip_prefix(name));
        rest.and_then(|rest| rest.split_whitespace().next()?.parse::<u64>().ok())
    };
    let consequence = "so the verbs driver keeps its frames on ordinary pages";
    match (figure("Hugepagesize:"), figure("HugePages_Free:")) {
        (Some(size), _) if size > LARGEST_HUGE_PAGE_KIB => Finding::note(
            format!("the default size is {} MiB, {consequence}", size >> 10),
            "boot with default_hugepagesz=2M",
        ),
        (Some(size), Some(free @ 1..)) => Finding::ok(format!("{free} free, of {size} KiB each")),
        (Some(_), _) => Finding::note(
            format!("none is free, {consequence}"),
            format!(
                "sysctl vm.nr_hugepages={}",
                figure("HugePages_Total:").unwrap_or(0) + 16
            ),
        ),
        (None, _) => Finding::note(
            format!("the kernel has none, {consequence}"),
            "use a kernel with CONFIG_HUGETLBFS",
        ),
    }
}

fn rdma_devices(class: &Path) -> Finding {
    let describe = |device: String| {
        let ports = class.join(&device).join("ports");
        let owner = |port| fs::read_to_string(ports.join(port).join("gid_attrs/ndevs/0")).ok();
        let owners: String = names_in(&ports).into_iter().filter_map(owner).collect();
        match owners.lines().collect::<Vec<_>>().join(" and ") {
            owners if owners.is_empty() => device,
            owners => format!("{device} on {owners}"),
        }
    };
    let devices: Vec<_> = names_in(class).into_iter().map(describe).collect();
    match devices.is_empty() {
        true => Finding::note(
            "none, so the verbs driver cannot run",
            "with a ConnectX NIC, `modprobe mlx5_ib` and install rdma-core",
        ),
        false => Finding::ok(devices.join(", ")),
    }
}

fn names_in(folder: &Path) -> Vec<String> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let mut names: Vec<_> = entries
        .map(|entry| entry.file_name().display().to_string())
        .collect();
    names.sort();
    names
}

/// Linux finds the family before it checks the caller's capability.
fn af_xdp() -> Finding {
    match net::socket(AddressFamily::XDP, SocketType::RAW, None) {
        Ok(_) | Err(Errno::PERM) => Finding::ok("the kernel has it"),
        Err(errno) => Finding::note(
            format!("unavailable ({errno}), so the xdp driver cannot run"),
            "use a kernel with CONFIG_XDP_SOCKETS, and allow the service AF_XDP",
        ),
    }
}

fn ipsec(host: &Host) -> Finding {
    match host.has_ipsec_policies() {
        Ok(false) => Finding::ok("no policies"),
        Ok(true) => Finding::warning(
            "there are policies, so sockets stay with the kernel, which alone can apply them",
            "run the program in a network namespace without any; `ip xfrm policy` lists them",
        ),
        Err(errno) => unreadable("the policies", errno),
    }
}

fn routing_rules(host: &Host) -> Finding {
    match host.routing_selectors().map(|it| it.ports) {
        Ok(false) => Finding::ok("none looks at ports or protocols"),
        Ok(true) => Finding::ok("some look at ports or protocols, and each flow follows them"),
        Err(errno) => unreadable("the rules", errno),
    }
}

fn sysctls(foreign: &[ForeignSysctl]) -> Finding {
    if foreign.is_empty() {
        return Finding::ok("none keeps TCP with the kernel");
    }
    let list = |value: fn(&ForeignSysctl) -> &str, separator| {
        let settings = foreign
            .iter()
            .map(|it| format!("net.ipv4.{}={}", it.name, value(it)));
        settings.collect::<Vec<_>>().join(separator)
    };
    let sockets = match foreign.iter().all(|it| it.is_for_listeners_only) {
        true => "TCP listeners stay",
        false => "TCP stays",
    };
    Finding::warning(
        format!(
            "{sockets} with the kernel, which alone can honour {}",
            list(|it| &it.value, ", ")
        ),
        format!("sysctl {}", list(|it| &it.remedy, " ")),
    )
}

fn same_host() -> Finding {
    let Err(missing) = shared_memory::probe() else {
        return Finding::ok("TCP between programs on this host can use it, with no capability");
    };
    let Problem { cause, fix } = Problem::of(&missing);
    let detail = format!("TCP within this host stays with the kernel, since {cause}");
    Finding::warning(detail, fix.unwrap_or_default())
}

fn unreadable(what: &str, errno: Errno) -> Finding {
    let detail = format!("{what} cannot be read: {errno}");
    Finding::note(detail, "run `sidewire doctor` as root")
}

#[cfg(test)]
mod tests {
    use super::super::report::Status;
    use super::*;

    #[test]
    fn huge_pages_count_only_if_free_and_small() {
        let finding = |free, size| {
            huge_pages(&format!(
                "HugePages_Total: 4\nHugePages_Free: {free}\nHugepagesize: {size} kB\n"
            ))
        };
        assert_eq!(finding(3, 2048).detail, "3 free, of 2048 KiB each");
        assert_eq!(finding(0, 2048).fix.unwrap(), "sysctl vm.nr_hugepages=20");
        assert_eq!(finding(3, 1 << 20).status, Status::Note);
        assert_eq!(huge_pages("").status, Status::Note);
    }

    #[test]
    fn less_locked_memory_than_usual_is_a_warning() {
        let statuses = [None, Some(8 << 20), Some(64 << 10)].map(|n| locked_memory(n).status);
        assert_eq!(statuses, [Status::Ok, Status::Ok, Status::Warning]);
    }

    #[test]
    fn rdma_devices_are_listed_with_their_interfaces() {
        let class = tempfile::tempdir().unwrap();
        assert_eq!(rdma_devices(class.path()).status, Status::Note);
        fs::create_dir(class.path().join("mlx5_0")).unwrap();
        for port in [1, 2] {
            let folder = class
                .path()
                .join(format!("mlx4_0/ports/{port}/gid_attrs/ndevs"));
            fs::create_dir_all(&folder).unwrap();
            fs::write(folder.join("0"), format!("eth{port}\n")).unwrap();
        }
        let detail = rdma_devices(class.path()).detail;
        assert_eq!(detail, "mlx4_0 on eth1 and eth2, mlx5_0");
    }
}
