//! A gateway on the near host, whose wire ends on the far one.

use std::io::Write;
use std::net::{Ipv4Addr, SocketAddr};
use std::process::Command;
use std::{env, fs};

use sidewire_tests::{
    Counters, Host, Lab, Program, Protocol, accelerated, counters, lab, lingering, sidewire,
};

pub(crate) const PORT: u16 = 7000;
pub(crate) const NEAR: Ipv4Addr = Ipv4Addr::new(198, 18, 9, 1);
pub(crate) const FAR: Ipv4Addr = Ipv4Addr::new(198, 18, 9, 2);

pub(crate) struct Rig {
    pub(crate) gateway: Program,
    pub(crate) lab: Lab,
    delivered_before: u64,
}

pub(crate) fn device() -> String {
    env::var("TEST_RDMA_DEVICE").expect("these tests are started by tests/rxe/run")
}

impl Rig {
    pub(crate) fn new(options: &[&str]) -> Self {
        let lab = lab();
        let gateway = Program::start(
            &lab.near,
            sidewire()
                .args(["gateway", "--device", &device()])
                .args(options),
        );
        gateway.wait_for_output("joining sw0 to sw0-wire");
        let far = lab.far.namespace_path();
        let near_commands = format!(
            "link delete eth0\nlink set sw0-wire netns {}\naddress add {NEAR}/24 dev sw0\nlink set sw0 up\n",
            far.display()
        );
        configure(&lab.near, &near_commands);
        configure(
            &lab.far,
            &format!("address add {FAR}/24 dev sw0-wire\nlink set sw0-wire up\n"),
        );
        Self {
            gateway,
            lab,
            delivered_before: delivered_by_rxe(),
        }
    }

    /// socat under sidewire on the near host, sending back whatever it gets.
    pub(crate) fn echo_server(&self, protocol: Protocol) -> Program {
        let listen = match protocol {
            Protocol::Tcp => format!("TCP4-LISTEN:{PORT}"),
            Protocol::Udp => format!("UDP4-LISTEN:{PORT}"),
        };
        self.server(
            protocol,
            socat().args(["-b", "4096", "-t", "60", &listen, "PIPE"]),
        )
    }

    pub(crate) fn server(&self, protocol: Protocol, command: &mut Command) -> Program {
        let server = Program::start(&self.lab.near, command);
        server.wait_for_port(protocol, PORT);
        server
    }

    /// That at least `frames` crossed rxe, and that the near kernel carried
    /// nothing but the odd packet for a program that had already ended.
    #[track_caller]
    pub(crate) fn assert_crossed_rxe(&self, frames: u64) {
        const STRAYS: u64 = 8;
        // The kernel renews its counters at most every 10 ms.
        sidewire_tests::wait_until("rxe has counted the frames", || {
            delivered_by_rxe() - self.delivered_before >= frames
        });
        let seen: Counters = counters(&self.lab.near);
        assert!(
            seen.kernel_packets() <= STRAYS.min(frames / 4),
            "the kernel carried traffic: {seen:?}"
        );
    }

    /// Ends the gateway, and checks that it dropped nothing on the way to a program.
    pub(crate) fn finish(self) {
        self.gateway.process.signal(libc::SIGTERM).unwrap();
        let report = self.gateway.succeed();
        assert!(
            report.contains("dropped: 0 for a full queue, 0 too long"),
            "{report}"
        );
    }
}

pub(crate) fn socat() -> Command {
    lingering(accelerated("ud", "socat"))
}

pub(crate) fn on(address: Ipv4Addr) -> SocketAddr {
    (address, PORT).into()
}

/// Messages that rxe itself says that it has delivered.
fn delivered_by_rxe() -> u64 {
    let path = format!(
        "/sys/class/infiniband/{}/ports/1/hw_counters/rcvd_pkts",
        device()
    );
    fs::read_to_string(path).unwrap().trim().parse().unwrap()
}

/// One run of `ip`, since starting a program is slow under emulation.
fn configure(host: &Host, commands: &str) {
    let ip = Program::start(host, Command::new("ip").args(["-batch", "-"]));
    ip.process
        .stdin
        .as_ref()
        .unwrap()
        .write_all(commands.as_bytes())
        .unwrap();
    ip.succeed();
}
