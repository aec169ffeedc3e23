//! A ruleset that the host saves while softnic runs loads again, and the copy does no harm.

use std::collections::BTreeSet;
use std::fs;
use std::net::{IpAddr, SocketAddr, UdpSocket};
use std::process::Command;

use rustix::thread::CapabilitySet;
use sidewire_drivers::{Flow, FragmentMarker, Opened, Protocol, QueueId};
use sidewire_lab::Lab;

use crate::bench::{PORT, give_up};
use crate::guest::{
    BPF, assert_kernel_gets, near_lab, next_port, open, open_without_bpf, send, steer,
};

const HOSTS_RULES: &str = "table inet host { chain input { \
    type filter hook input priority 0; tcp dport 23 drop; }; }";

#[track_caller]
fn run(program: &str, arguments: &[&str]) -> String {
    let output = Command::new(program).args(arguments).output().unwrap();
    let complaint = String::from_utf8_lossy(&output.stderr);
    assert!(
        output.status.success() && complaint.is_empty(),
        "{program} {arguments:?}: {complaint}"
    );
    String::from_utf8(output.stdout).unwrap()
}

/// Runs a command with a file that holds `text` as its last argument.
#[track_caller]
fn load(program: &str, arguments: &[&str], text: &str) {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, text).unwrap();
    run(
        program,
        &[arguments, &[file.path().to_str().unwrap()]].concat(),
    );
}

fn ruleset() -> String {
    run("nft", &["list", "ruleset"])
}

/// softnic with a flow of every shape, on a host with a firewall.
struct Busy {
    driver: Opened,
    marker: FragmentMarker,
}

impl Busy {
    fn new(lab: &Lab, has_bpf: bool) -> Self {
        load("nft", &["-f"], HOSTS_RULES);
        let mut driver = if has_bpf {
            open()
        } else {
            open_without_bpf(lab)
        };
        let families: [[IpAddr; 3]; 2] = [
            [
                lab.near.ipv4().into(),
                lab.far.ipv4().into(),
                "239.1.2.3".parse().unwrap(),
            ],
            [
                lab.near.ipv6().into(),
                lab.far.ipv6().into(),
                "ff05::123".parse().unwrap(),
            ],
        ];
        for [near, far, group] in families {
            for remote in [None, Some(SocketAddr::new(far, 99))] {
                let flow = |protocol, local_address| Flow {
                    protocol,
                    local_address,
                    local_port: PORT,
                    remote,
                };
                driver
                    .device
                    .steer(&flow(Protocol::Tcp, near), QueueId::FIRST)
                    .unwrap();
                driver
                    .device
                    .steer(&flow(Protocol::Udp, near), QueueId::FIRST)
                    .unwrap();
                driver
                    .device
                    .steer_exclusively(&flow(Protocol::Udp, group), QueueId::FIRST)
                    .unwrap();
            }
        }
        let marker = lab.near.run(|| {
            if !has_bpf {
                give_up(BPF);
            }
            FragmentMarker::new("eth0")
        });
        Self {
            driver,
            marker: marker.unwrap(),
        }
    }

    fn assert_undisturbed(&mut self, lab: &Lab) {
        let listener = UdpSocket::bind((lab.near.ipv4(), PORT)).unwrap();
        listener.set_nonblocking(true).unwrap();
        send(lab, PORT);
        assert_eq!(next_port(&mut self.driver), PORT);
        assert_kernel_gets(lab, PORT + 1);
        assert!(listener.recv(&mut [0]).is_err());
    }
}

#[test]
fn with_bpf_the_ruleset_shows_nothing_of_ours() {
    let lab = near_lab();
    let _busy = Busy::new(&lab, true);
    assert_eq!(run("nft", &["list", "tables"]), "table inet host\n");
    let json = run("nft", &["-j", "list", "ruleset"]);
    load("nft", &["-j", "-f"], &json);
}

#[test]
fn the_programs_load_without_cap_perfmon() {
    let lab = near_lab();
    let (mut driver, _marker) = lab.near.run(|| {
        give_up(CapabilitySet::PERFMON | CapabilitySet::SYS_ADMIN);
        (open(), FragmentMarker::new("eth0").unwrap())
    });
    steer(&mut driver, PORT);
    send(&lab, PORT);
    assert_eq!(next_port(&mut driver), PORT);
    assert_eq!(ruleset(), "");
}

#[test]
fn a_saved_ruleset_loads_after_the_interface_is_renamed() {
    let lab = near_lab();
    let mut busy = Busy::new(&lab, false);
    let saved = ruleset();
    run("ip", &["link", "set", "eth0", "name", "renamed0"]);
    busy.driver.device.follow_rename("renamed0").unwrap();
    busy.marker.follow_rename("renamed0").unwrap();
    assert_eq!(ruleset().matches(r#"device "renamed0""#).count(), 2);
    load("nft", &["-f"], &saved);
    busy.assert_undisturbed(&lab);
}

#[test]
fn a_saved_ruleset_loads_while_we_run_and_afterwards() {
    let lab = near_lab();
    let mut busy = Busy::new(&lab, false);
    let (saved, tables) = (ruleset(), run("nft", &["list", "tables"]));
    assert_eq!(tables.matches("table netdev sidewire_").count(), 2);
    let files = [saved.clone(), format!("flush ruleset\n{saved}")];
    let sorted = |text: &str| text.lines().map(str::to_owned).collect::<BTreeSet<_>>();
    for file in &files {
        load("nft", &["-f"], file);
        assert_eq!(sorted(&run("nft", &["list", "tables"])), sorted(&tables));
        busy.assert_undisturbed(&lab);
    }
    drop(busy);
    for file in &files {
        run("nft", &["flush", "ruleset"]);
        load("nft", &["-f"], file);
        assert_eq!(run("nft", &["list", "tables"]), "table inet host\n");
        assert_kernel_gets(&lab, PORT);
    }
}

/// JSON may leave out that the table has an owner, and a program that loads rules may live on.
#[test]
fn a_copy_that_stays_hides_nothing() {
    let lab = near_lab();
    let busy = Busy::new(&lab, false);
    let (text, json) = (ruleset(), run("nft", &["-j", "list", "ruleset"]));
    drop(busy);
    load("nft", &["-f"], &text.replace("flags owner", ""));
    assert!(ruleset().contains("sidewire_"));
    assert_kernel_gets(&lab, PORT);
    run("nft", &["flush", "ruleset"]);
    // nft 1.0.6 leaves the device out of any chain that has one, and then misses it.
    let json = match json.contains(r#""dev":"#) {
        true => json,
        false => json.replace(
            r#""hook": "ingress""#,
            r#""hook": "ingress", "dev": "eth0""#,
        ),
    };
    load("nft", &["-j", "-f"], &json);
    assert!(ruleset().contains("tcp dport 23 drop"));
    assert_kernel_gets(&lab, PORT);
}

#[test]
fn iptables_saves_and_restores_as_if_we_were_not_there() {
    let lab = near_lab();
    let mut busy = Busy::new(&lab, false);
    for tool in ["iptables-nft", "ip6tables-nft"] {
        run(
            tool,
            &["-A", "INPUT", "-p", "tcp", "--dport", "23", "-j", "DROP"],
        );
        let saved = run(&format!("{tool}-save"), &[]);
        assert!(saved.contains("--dport 23") && !saved.contains("sidewire"));
        load(&format!("{tool}-restore"), &[], &saved);
        busy.assert_undisturbed(&lab);
    }
}
