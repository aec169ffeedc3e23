//! What hides our flows from the kernel does the host no harm, and outlasts its changes.

use std::net::{TcpStream, UdpSocket};
use std::process::Command;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};
use std::{fs, slice, thread};

use sidewire_tests::{
    Lab, Program, TIME_LIMIT, accelerated, assert_bypassed_since, clear_settings, counters, run,
    stat, wait_until,
};

use crate::conversation::{FRAMES, ROUNDS, converse, echo_datagrams};
use crate::rig::{address, dial, dial_datagrams, ready};
use crate::{Cases, cases, subject};

pub(crate) const CASES: Cases<fn()> = cases![
    a_saved_ruleset_loads_while_the_program_runs_and_afterwards,
    flows_live_through_a_rename_while_the_interface_is_up,
    flows_live_through_a_rename_while_the_interface_is_down,
    flows_live_through_a_new_mac_address,
    the_chosen_interface_is_served_under_its_new_name,
];

const NEW_NAME: &str = "renamed0";

/// How a program's flows are hidden.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Means {
    Xdp,
    SoftnicBpf,
    SoftnicNftables,
}

const ALL_MEANS: [Means; 3] = [Means::Xdp, Means::SoftnicBpf, Means::SoftnicNftables];

#[derive(Clone, Copy, PartialEq)]
enum Link {
    StaysUp,
    GoesDown,
    /// Until we have heard of its new name, the kernel gets our segments too, and must drop them.
    LosesItsChain,
}

/// An echo server, with a connection and a UDP peer that have carried traffic.
struct Scene {
    subject: Program,
    stream: TcpStream,
    socket: UdpSocket,
    lab: Lab,
}

impl Scene {
    fn new(means: Means, settings: &[(&str, &str)]) -> Self {
        println!("{means:?}");
        let lab = Lab::new().unwrap();
        let driver = if means == Means::Xdp {
            "xdp"
        } else {
            "softnic"
        };
        let mut command = accelerated(driver, subject::path());
        if means == Means::SoftnicNftables {
            let launcher = std::mem::replace(&mut command, Command::new("setpriv"));
            clear_settings(&mut command)
                .args(["--bounding-set", "-bpf,-sys_admin"])
                .arg(launcher.get_program())
                .args(launcher.get_args());
        }
        command.envs(settings.iter().copied());
        let server = address(&lab.near);
        let mut command = subject::instruct(command, &format!("survive {server}"));
        let scene = Self {
            subject: ready(Program::start(&lab.near, &mut command)),
            stream: dial(&lab.far, server),
            socket: dial_datagrams(&lab.far, server),
            lab,
        };
        scene.assert_accelerated();
        let has_table = scene.near("nft list tables").contains("sidewire_");
        assert_eq!(has_table, means == Means::SoftnicNftables);
        scene
    }

    fn near(&self, line: &str) -> String {
        run(&self.lab.near, line)
    }

    fn load_rules(&self, text: &str) {
        let nft = Program::start(
            &self.lab.near,
            Command::new("nft").args(["-f", "/dev/stdin"]),
        );
        nft.tell(text);
        nft.succeed();
    }

    fn wait_for_new_name(&self) {
        let device = || stat(self.subject.process.id())["devices"][0].take();
        wait_until("stat shows the new name", || {
            device()["interface"] == NEW_NAME
        });
    }

    /// Makes a change under traffic, of which the kernel must see no segment and take no datagram.
    #[track_caller]
    fn change_under_traffic(&self, link: Link, change: impl FnOnce()) {
        let earlier = counters(&self.lab.near);
        let (is_done, rounds) = (AtomicBool::new(false), AtomicUsize::new(0));
        let start = Instant::now();
        let goes_on = || !is_done.load(Relaxed) && start.elapsed() < TIME_LIMIT;
        let feed = dial_datagrams(&self.lab.far, address(&self.lab.near));
        thread::scope(|scope| {
            let talker = scope.spawn(|| {
                while goes_on() {
                    converse(slice::from_ref(&self.stream), 1);
                    rounds.fetch_add(1, Relaxed);
                }
            });
            scope.spawn(|| {
                // The server gives up if it cannot answer a datagram.
                while link == Link::StaysUp && goes_on() {
                    feed.send(b"tick").unwrap();
                    thread::sleep(Duration::from_micros(100));
                }
            });
            let wait_for_rounds = || {
                let enough = rounds.load(Relaxed) + ROUNDS;
                wait_until("the connection carries traffic", || {
                    rounds.load(Relaxed) >= enough || talker.is_finished()
                });
            };
            wait_for_rounds();
            change();
            wait_for_rounds();
            is_done.store(true, Relaxed);
        });
        let seen = counters(&self.lab.near) - earlier;
        let segments = if link == Link::LosesItsChain {
            seen.tcp_out
        } else {
            seen.tcp_in
        };
        let taken = (segments, seen.tcp_resets_out, seen.udp_in);
        assert_eq!(taken, (0, 0, 0), "{seen:?}");
    }

    /// The old connection, a new one, and UDP.
    #[track_caller]
    fn assert_accelerated(&self) {
        // The first answer may have to wait for the kernel to resolve the peer.
        converse(slice::from_ref(&self.stream), 1);
        echo_datagrams(&self.socket, [64]);
        let earlier = counters(&self.lab.near);
        let new = dial(&self.lab.far, address(&self.lab.near));
        converse(&[self.stream.try_clone().unwrap(), new], ROUNDS);
        echo_datagrams(&self.socket, [64; ROUNDS]);
        assert_bypassed_since(&self.lab.near, earlier, FRAMES);
    }
}

fn a_saved_ruleset_loads_while_the_program_runs_and_afterwards() {
    for means in ALL_MEANS {
        let scene = Scene::new(means, &[]);
        scene.load_rules("table inet host { chain unused { tcp dport 23 drop; }; }");
        let saved = scene.near("nft list ruleset");
        let files = [saved.clone(), format!("flush ruleset\n{saved}")];
        scene.change_under_traffic(Link::StaysUp, || {
            files.iter().for_each(|file| scene.load_rules(file))
        });
        scene.assert_accelerated();

        scene.near(&format!("kill -9 {}", scene.subject.process.id()));
        wait_until("its table ends", || {
            !scene.near("nft list tables").contains("sidewire_")
        });
        for file in &files {
            scene.load_rules(file);
            assert_eq!(scene.near("nft list tables"), "table inet host\n");
        }
    }
}

fn flows_live_through_a_rename_while_the_interface_is_up() {
    for means in ALL_MEANS {
        let scene = Scene::new(means, &[]);
        let link = match means {
            Means::SoftnicNftables => Link::LosesItsChain,
            _ => Link::StaysUp,
        };
        scene.change_under_traffic(link, || {
            scene.near(&format!("ip link set eth0 name {NEW_NAME}"));
            scene.wait_for_new_name();
        });
        scene.assert_accelerated();
    }
}

fn flows_live_through_a_rename_while_the_interface_is_down() {
    for means in ALL_MEANS {
        let scene = Scene::new(means, &[]);
        scene.change_under_traffic(Link::GoesDown, || {
            scene.near("ip link set eth0 down");
            scene.near(&format!("ip link set eth0 name {NEW_NAME}"));
            scene.wait_for_new_name();
            scene.near(&format!("ip link set {NEW_NAME} up"));
        });
        scene.assert_accelerated();
    }
}

fn flows_live_through_a_new_mac_address() {
    for means in ALL_MEANS {
        let scene = Scene::new(means, &[]);
        // Otherwise the peer goes on using the old address for a while, as it would with Linux.
        let announce = || fs::write("/proc/sys/net/ipv4/conf/eth0/arp_notify", "1");
        scene.lab.near.run(announce).unwrap();
        for mac in ["02:00:00:00:77:01", "02:00:00:00:77:02"] {
            scene.change_under_traffic(Link::StaysUp, || {
                scene.near(&format!("ip link set eth0 address {mac}"));
                let neighbours = || run(&scene.lab.far, "ip neighbour");
                wait_until("the peer learns it", || neighbours().contains(mac));
            });
            scene.assert_accelerated();
        }
    }
}

fn the_chosen_interface_is_served_under_its_new_name() {
    for means in ALL_MEANS {
        let scene = Scene::new(means, &[("SIDEWIRE_INTERFACE", "eth0")]);
        // Until the table follows, a segment would draw a reset.
        scene.near("ip link set eth0 down");
        scene.near(&format!("ip link set eth0 name {NEW_NAME}"));
        scene.wait_for_new_name();
        scene.near(&format!("ip link set {NEW_NAME} up"));
        scene.assert_accelerated();

        let peer = address(&scene.lab.far);
        let listener = scene.lab.far.run(|| std::net::TcpListener::bind(peer));
        let earlier = counters(&scene.lab.near);
        scene.subject.tell(&format!("hold {peer}"));
        (scene.subject).wait_for_output(&format!("hold {peer}: errno 0."));
        assert_bypassed_since(&scene.lab.near, earlier, 2);
        drop(listener);
    }
}
