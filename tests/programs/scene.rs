//! Two hosts and a scratch folder: sidewire runs on the near host, plain Linux on the far one.

use sidewire_tests::{
    Firewall, Lab, Program, Protocol, accelerated, assert_bypassed, counters, drivers, lingering,
    product, sidewire, target_folder,
};
use std::cell::Cell;
use std::fs;
use std::path::PathBuf;
use std::process::Command;
use tempfile::TempDir;

/// Debian's interpreter, whatever else is on the path.
pub(crate) const PYTHON: &str = "/usr/bin/python3";

thread_local! {
    /// Whether the test on this thread has the firewall in its near host.
    pub(crate) static FIREWALLED: Cell<bool> = const { Cell::new(false) };
}

pub(crate) struct Scene {
    firewalled: bool,
    pub(crate) lab: Lab,
    folder: TempDir,
}

impl Scene {
    pub(crate) fn new() -> Self {
        product();
        let (lab, firewalled) = (Lab::new().unwrap(), FIREWALLED.get());
        if firewalled {
            Firewall::load(&lab.near);
        }
        Self {
            firewalled,
            lab,
            folder: TempDir::new().unwrap(),
        }
    }

    /// With plain Linux echoing TCP and UDP on port 7000 of the far host.
    pub(crate) fn with_echo_server() -> (Self, Program) {
        let scene = Self::new();
        let server = ready(scene.far(&format!(
            "SELF {} server [::]:7000",
            crate::tokio_echo::MARK
        )));
        (scene, server)
    }

    pub(crate) fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub(crate) fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        fs::write(self.path(name), contents).unwrap();
    }

    /// A command for the near host, under sidewire. `line` is split at its spaces.
    pub(crate) fn accelerated(&self, line: &str) -> Command {
        self.command(line, |program| {
            lingering(accelerated(&drivers()[0], program))
        })
    }

    /// The same without `--strict`.
    pub(crate) fn lenient(&self, line: &str) -> Command {
        self.command(line, |program| {
            let mut command = sidewire();
            command.args(["run", "--driver", &drivers()[0], "--", program]);
            command
        })
    }

    pub(crate) fn plain(&self, line: &str) -> Command {
        self.command(line, |program| Command::new(program))
    }

    fn command(&self, line: &str, new: impl FnOnce(&str) -> Command) -> Command {
        let mut words = line.split(' ').map(|word| self.expand(word));
        let mut command = new(&words.next().unwrap());
        command.args(words).current_dir(&self.folder);
        for proxy in ["http_proxy", "all_proxy", "ALL_PROXY"] {
            command.env_remove(proxy);
        }
        command
    }

    /// `NEAR`, `FAR`, `NEAR6` and `FAR6` stand for the hosts' addresses, `SELF` for this program,
    /// and `RUNTIMES` for the folder in which `tools/setup` installs current ones.
    fn expand(&self, word: &str) -> String {
        let Lab { near, far, .. } = &self.lab;
        word.replace("NEAR6", &near.ipv6().to_string())
            .replace("FAR6", &far.ipv6().to_string())
            .replace("NEAR", &near.ipv4().to_string())
            .replace("FAR", &far.ipv4().to_string())
            .replace(
                "RUNTIMES",
                target_folder().join("runtimes").to_str().unwrap(),
            )
            .replace("SELF", std::env::current_exe().unwrap().to_str().unwrap())
    }

    #[track_caller]
    pub(crate) fn near(&self, line: &str) -> Program {
        Program::start(&self.lab.near, &mut self.accelerated(line))
    }

    #[track_caller]
    pub(crate) fn far(&self, line: &str) -> Program {
        Program::start(&self.lab.far, &mut self.plain(line))
    }

    /// The near host's kernel has carried nothing but what a firewall must see, and its link at
    /// least this many frames.
    #[track_caller]
    pub(crate) fn assert_accelerated(&self, frames: u64) {
        match self.firewalled {
            true => Firewall::of(&self.lab.near).assert_bypassed(frames),
            false => assert_bypassed(&self.lab.near, frames),
        }
    }

    #[track_caller]
    pub(crate) fn assert_on_the_kernel(&self) {
        let seen = counters(&self.lab.near);
        assert!(seen.tcp_data_out >= 100, "{seen:?}");
    }
}

#[track_caller]
pub(crate) fn listening(server: Program, port: u16) -> Program {
    server.wait_for_port(Protocol::Tcp, port);
    server
}

#[track_caller]
pub(crate) fn ready(server: Program) -> Program {
    server.wait_for_output("ready");
    server
}

/// Data in which a lost, repeated or moved piece shows.
pub(crate) fn pattern(length: usize) -> Vec<u8> {
    (0..length as u32)
        .map(|index| (index.wrapping_mul(2_654_435_761) >> 24) as u8)
        .collect()
}
