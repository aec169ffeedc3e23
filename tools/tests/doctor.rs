//! `sidewire doctor` on hosts set up in a lab, against what the drivers then do.

use std::process::{Command, Output};

use serde_json::{Value, json};
use sidewire_drivers::{DriverKind, Flow, Opened, Protocol, QueueId, open};
use sidewire_host::Host;
use sidewire_lab::Lab;

const SIDEWIRE: &str = env!("CARGO_BIN_EXE_sidewire");

/// A lab whose near host the calling thread has entered.
fn lab() -> Lab {
    let lab = Lab::new().unwrap();
    lab.near.enter().unwrap();
    lab
}

fn run(line: &str) -> Output {
    let mut words = line
        .split(' ')
        .map(|word| if word == "sidewire" { SIDEWIRE } else { word });
    Command::new(words.next().unwrap())
        .args(words)
        .output()
        .expect(line)
}

fn set_up(line: &str) {
    let output = run(line);
    assert!(output.status.success(), "{line}: {output:?}");
}

/// The report of a doctor started through `launcher`. Its exit status must agree with it.
fn report_under(launcher: &str) -> Value {
    let output = run(&format!("{launcher} sidewire doctor --json"));
    let report: Value = serde_json::from_slice(&output.stdout).expect("JSON");
    assert_eq!(report["can_accelerate"], output.status.success());
    report
}

fn report() -> Value {
    report_under("env")
}

#[track_caller]
fn named<'a>(list: &'a Value, name: &str) -> &'a Value {
    let mut entries = list.as_array().unwrap().iter();
    entries.find(|entry| entry["name"] == name).expect(name)
}

fn check(name: &str) -> Value {
    named(&report()["checks"], name).clone()
}

#[track_caller]
fn assert_mentions(text: &Value, words: &str) {
    assert!(
        text.as_str().is_some_and(|text| text.contains(words)),
        "{text} lacks {words:?}"
    );
}

fn open_eth0(kind: DriverKind) -> Opened {
    let interfaces = Host::open().unwrap().interfaces().unwrap();
    open(kind, interfaces.iter().find(|i| i.name == "eth0").unwrap()).unwrap()
}

/// Opens `auto`, and expects the choice and the reasons that the report gave.
fn assert_auto_agrees(eth0: &Value) {
    let opened = open_eth0(DriverKind::Auto);
    assert_eq!(eth0["driver"], opened.kind.name());
    assert_eq!(opened.passed_over.len(), 2);
    for (kind, error) in opened.passed_over {
        let problem = &named(&eth0["drivers"], kind.name())["problem"];
        let [cause, fix] = ["cause", "fix"].map(|part| problem[part].as_str().unwrap());
        assert_eq!(format!("{cause}; {fix}"), error.to_string());
    }
}

#[test]
fn a_veth_gets_softnic_and_the_reasons_against_better_drivers() {
    let _lab = lab();
    let report = report();
    let eth0 = named(&report["interfaces"], "eth0");
    assert_eq!(
        (&eth0["driver"], &eth0["problem"]),
        (&json!("softnic"), &Value::Null)
    );
    let [verbs, xdp] = ["verbs", "xdp"].map(|name| named(&eth0["drivers"], name));
    assert_eq!(
        (&verbs["available"], &xdp["available"]),
        (&json!(false), &json!(true))
    );
    assert_mentions(&verbs["problem"]["cause"], "no RDMA device");
    assert_mentions(&xdp["problem"]["cause"], "no zero-copy");
    assert_auto_agrees(eth0);
}

#[test]
fn a_taken_hook_is_named_and_auto_moves_on() {
    let _lab = lab();
    let _other = open_eth0(DriverKind::Xdp);
    let report = report();
    let eth0 = named(&report["interfaces"], "eth0");
    let xdp = named(&eth0["drivers"], "xdp");
    assert_eq!(xdp["available"], false);
    assert_mentions(&xdp["problem"]["cause"], "XDP hook of eth0 is taken");
    assert_auto_agrees(eth0);
}

#[test]
fn stacked_and_idle_interfaces_have_their_reasons() {
    let _lab = lab();
    set_up("ip link add br0 type bridge");
    set_up("ip link add a0 type veth peer name b0");
    set_up("ip link set a0 master br0");
    let report = report();
    for (name, driver, cause) in [
        ("lo", Value::Null, "loopback"),
        ("br0", Value::Null, "it is a bridge"),
        ("a0", Value::Null, "belongs to a bridge"),
        ("b0", json!("softnic"), "down"),
    ] {
        let interface = named(&report["interfaces"], name);
        assert_eq!(interface["driver"], driver);
        assert_mentions(&interface["problem"]["cause"], cause);
    }
}

#[test]
fn without_an_ethernet_interface_it_fails() {
    let _lab = lab();
    set_up("ip link delete eth0");
    assert_mentions(&report()["problem"]["cause"], "no interface");
}

#[test]
fn missing_capabilities_are_named_with_the_fix() {
    let _lab = lab();
    let report = report_under("setpriv --bounding-set=-all --inh-caps=-all");
    assert_eq!(report["can_accelerate"], false);
    assert_mentions(&report["problem"]["cause"], "CAP_NET_RAW");
    assert_eq!(named(&report["interfaces"], "eth0")["driver"], Value::Null);
    let capabilities = named(&report["checks"], "capabilities");
    assert_mentions(
        &capabilities["fix"],
        "AmbientCapabilities=CAP_NET_RAW CAP_NET_ADMIN",
    );
    assert_mentions(&named(&report["checks"], "hand_over")["detail"], "killed");
    let firewall = named(&report["checks"], "firewall");
    assert_mentions(&firewall["detail"], "cannot be read");
    assert_mentions(&firewall["fix"], "--firewall skip");
}

#[test]
fn shared_memory_needs_no_capability_and_the_verdict_says_so() {
    let _lab = lab();
    let launcher = "setpriv --bounding-set=-all --inh-caps=-all";
    let report = report_under(launcher);
    assert_eq!(named(&report["checks"], "shared_memory")["status"], "ok");
    let output = run(&format!("{launcher} sidewire doctor"));
    assert_eq!(output.status.code(), Some(1));
    assert_mentions(
        &String::from_utf8(output.stdout).unwrap().into(),
        "\nOnly TCP between programs on this host can be accelerated: ",
    );
}

#[test]
fn root_of_a_user_namespace_has_no_power_over_the_hosts_network() {
    let _lab = lab();
    let report = report_under("unshare --map-root-user");
    assert_eq!(report["can_accelerate"], false);
    assert_eq!(
        named(&report["checks"], "capabilities")["status"],
        "warning"
    );
}

#[test]
fn a_small_limit_on_locked_memory_is_a_warning() {
    let _lab = lab();
    let report = report_under("prlimit --memlock=65536 setpriv --bounding-set=-ipc_lock");
    assert_mentions(
        &named(&report["checks"], "locked_memory")["detail"],
        "64 KiB",
    );
    let xdp = named(&named(&report["interfaces"], "eth0")["drivers"], "xdp");
    assert_eq!(xdp["available"], false);
}

#[test]
fn our_own_tables_and_empty_chains_are_no_rules() {
    let lab = lab();
    let mut softnic = open_eth0(DriverKind::Softnic);
    let flow = Flow {
        protocol: Protocol::Udp,
        local_address: lab.near.ipv4().into(),
        local_port: 7000,
        remote: None,
    };
    softnic.device.steer(&flow, QueueId::FIRST).unwrap();
    // A new network namespace inherits the machine's setting.
    set_up("sysctl net.ipv4.conf.all.rp_filter=0 net.ipv4.conf.eth0.rp_filter=0");
    set_up("nft add table inet guard");
    set_up("nft add chain inet guard input { type filter hook input priority 0 ; }");
    assert_mentions(&check("firewall")["detail"], "no rules");
}

#[test]
fn the_firewall_check_names_what_keeps_flows_with_the_kernel() {
    let _lab = lab();
    set_up("nft add table inet guard");
    set_up("nft add chain inet guard input { type filter hook input priority 0 ; }");
    for (change, status, detail, fix) in [
        (
            "nft add rule inet guard input tcp dport 23 drop",
            "ok",
            "the kernel judges each flow's start",
            None,
        ),
        (
            "nft add rule inet guard input limit rate over 10/second drop",
            "warning",
            "on eth0, TCP stays with the kernel because the rule with handle 3 of chain input in nftables table \
             inet guard limits the rate",
            Some("ct state established,related accept"),
        ),
        (
            "nft insert rule inet guard input ct state established,related accept",
            "note",
            "a multicast feed that no earlier rule accepts is not accelerated because the rule with handle 3",
            Some("accept the feed"),
        ),
        (
            "nft insert rule inet guard input meta pkttype multicast accept",
            "ok",
            "a flow is then accelerated",
            None,
        ),
        (
            "tc qdisc add dev eth0 root tbf rate 1mbit burst 10k limit 10k",
            "warning",
            "eth0 has a tbf qdisc",
            Some("tc qdisc"),
        ),
    ] {
        set_up(change);
        let firewall = check("firewall");
        assert_eq!(firewall["status"], status, "{firewall}");
        assert_mentions(&firewall["detail"], detail);
        match fix {
            Some(fix) => assert_mentions(&firewall["fix"], fix),
            None => assert_eq!(firewall["fix"], Value::Null),
        }
    }
}

#[test]
fn ipsec_is_a_warning() {
    let _lab = lab();
    assert_eq!(check("ipsec")["status"], "ok");
    set_up("ip xfrm policy add dst 198.18.0.2 dir out action block");
    assert_eq!(check("ipsec")["status"], "warning");
}

#[test]
fn routing_rules_on_ports_are_no_obstacle() {
    let _lab = lab();
    set_up("ip rule add dport 443 table 9");
    let rules = check("routing_rules");
    assert_eq!(rules["status"], "ok");
    assert_mentions(&rules["detail"], "each flow follows them");
}

#[test]
fn the_text_has_every_cause_and_fix_of_the_json() {
    fn strings<'a>(value: &'a Value, key: &str) -> Vec<&'a str> {
        match value {
            Value::Array(items) => items.iter().flat_map(|item| strings(item, key)).collect(),
            Value::Object(fields) => fields
                .iter()
                .flat_map(|(key, item)| strings(item, key))
                .collect(),
            Value::String(text) if ["cause", "fix"].contains(&key) => vec![text],
            _ => Vec::new(),
        }
    }
    let _lab = lab();
    let (text, report) = (run("sidewire doctor").stdout, report());
    let text = Value::from(String::from_utf8(text).unwrap());
    assert_mentions(&text, "\neth0 (veth, MTU 1500, 198.18.0.1): softnic\n");
    assert_mentions(&text, "\nsidewire can accelerate eth0 (softnic).\n");
    let expected = strings(&report, "");
    assert!(expected.len() >= 5);
    expected
        .iter()
        .for_each(|words| assert_mentions(&text, words));
}

#[test]
fn sysctls_that_keep_tcp_with_the_kernel_are_named_and_the_fix_works() {
    let _lab = lab();
    let set = |setting: &str| {
        let (name, value) = setting.split_once('=').unwrap();
        std::fs::write(format!("/proc/sys/{}", name.replace('.', "/")), value).unwrap();
    };
    assert_eq!(check("sysctls")["status"], "ok");
    for (setting, sockets) in [
        ("net.ipv4.tcp_fastopen=1027", "TCP listeners stay"),
        ("net.ipv4.tcp_ecn=1", "TCP stays"),
        ("net.ipv4.tcp_stdurg=1", "TCP stays"),
    ] {
        set(setting);
        let finding = check("sysctls");
        assert_eq!(finding["status"], "warning");
        assert_mentions(&finding["detail"], setting);
        assert_mentions(&finding["detail"], sockets);
    }
    let fix = "sysctl net.ipv4.tcp_ecn=2 net.ipv4.tcp_stdurg=0 net.ipv4.tcp_fastopen=3";
    assert_eq!(check("sysctls")["fix"], fix);
    fix.split(' ').skip(1).for_each(set);
    assert_eq!(check("sysctls")["status"], "ok");
}

#[test]
fn a_veth_needs_no_settings_for_busy_polling() {
    let _lab = lab();
    let finding = check("busy_polling");
    assert_eq!(finding["status"], "ok");
    assert_mentions(&finding["detail"], "no interface");
}
