//! nginx with a master and two workers that drop root, under wrk.

use super::tcp_statistic;
use crate::kit::pattern;
use sidewire_tests::{Lab, Program, Protocol, counters, drivers, sidewire, wait_until};
use std::fs;
use std::process::Command;
use tempfile::TempDir;

/// The frames in each stretch by which the load is judged.
const STRETCH: u64 = 2000;

struct Site {
    nginx: Program,
    lab: Lab,
    _folder: TempDir,
}

impl Site {
    fn start(flags: &[&str]) -> Self {
        let (lab, folder) = super::lab_and_folder();
        fs::write(folder.path().join("nginx.conf"), include_str!("nginx.conf")).unwrap();
        fs::write(folder.path().join("page"), pattern(600)).unwrap();
        let mut command = sidewire();
        command
            .args(["run", "--driver", &drivers()[0]])
            .args(flags)
            .args("-- /usr/sbin/nginx -e stderr -p . -c nginx.conf".split(' '))
            .current_dir(&folder);
        let nginx = Program::start(&lab.near, &mut command);
        nginx.wait_for_port(Protocol::Tcp, 80);
        let site = Self {
            nginx,
            lab,
            _folder: folder,
        };
        site.await_workers_other_than(&[]);
        site
    }

    /// Waits until the master's children are two new processes, neither of them root's.
    fn await_workers_other_than(&self, old: &[String]) -> Vec<String> {
        let mut workers = Vec::new();
        let is_nobodys = |pid: &String| {
            let status = fs::read_to_string(format!("/proc/{pid}/status"));
            status.is_ok_and(|status| status.contains("Uid:\t65534\t65534\t65534"))
        };
        wait_until("nginx has two new workers", || {
            let children = format!("task/{}/children", self.nginx.process.id());
            let children = self.nginx.proc_file(&children);
            workers = children.split_whitespace().map(String::from).collect();
            workers.len() == 2
                && workers
                    .iter()
                    .all(|pid| !old.contains(pid) && is_nobodys(pid))
        });
        workers
    }

    fn reload(&self) {
        let old = self.await_workers_other_than(&[]);
        self.nginx.process.signal(libc::SIGHUP).unwrap();
        self.await_workers_other_than(&old);
    }

    /// One wrk on the shared IPv4 listener, and one on the workers' own IPv6 listeners.
    fn load(&self, options: &[&str]) -> [Program; 2] {
        let near = &self.lab.near;
        [near.ipv4().to_string(), format!("[{}]", near.ipv6())].map(|host| {
            let mut wrk = Command::new("wrk");
            wrk.args("--threads 1 --connections 10 --duration 10m --timeout 1m".split(' '));
            Program::start(
                &self.lab.far,
                wrk.args(options).arg(format!("http://{host}/page")),
            )
        })
    }

    /// What part of the next [`STRETCH`] frames the server's kernel handles.
    fn kernel_share(&self) -> f64 {
        let start = counters(&self.lab.near);
        let since = || counters(&self.lab.near) - start;
        wait_until("the load goes on", || since().frames() >= STRETCH);
        let seen = since();
        seen.kernel_packets() as f64 / seen.frames() as f64
    }

    /// Handshakes are the kernel's, so this holds once every connection has been accepted.
    fn await_accelerated(&self, wrk: &Program) {
        wait_until("every connection is open", || {
            [wrk, &self.nginx].map(|program| tcp_statistic(program, "CurrEstab")) == [20, 20]
        });
        wait_until("the kernel carries none of the load", || {
            self.kernel_share() == 0.0
        });
    }

    fn stop(self) {
        self.nginx.process.signal(libc::SIGQUIT).unwrap();
        let ended = self.nginx.finish();
        let complaints = ["[error]", "[crit]", "[alert]", "[emerg]"];
        let complained = complaints.iter().any(|level| ended.stderr.contains(level));
        assert!(ended.status.success() && !complained, "{ended:?}");
    }
}

/// Stops the load, in which no request may have failed.
fn assert_no_failure(load: [Program; 2]) {
    for wrk in load {
        wrk.process.signal(libc::SIGINT).unwrap();
        let report = wrk.succeed();
        let failed = report.contains("Socket errors") || report.contains("Non-2xx");
        let served = report.contains(" requests in") && !report.contains(" 0 requests in");
        assert!(served && !failed, "{report}");
    }
}

/// A worker that retires closes its idle kept-alive connections. On Linux too, wrk counts that as
/// an error if it has just sent a request. So the load that a reload must not fail has none.
fn reload_under_load(site: &Site, expected: fn(f64) -> bool) {
    let load = site.load(&["--header", "Connection: close"]);
    let check = || wait_until("the kernel has its share", || expected(site.kernel_share()));
    check();
    site.reload();
    check();
    assert_no_failure(load);
}

pub(super) fn accelerated_through_a_reload() {
    let site = Site::start(&["--strict", "--keep-caps"]);
    let kept_alive = || {
        let load = site.load(&[]);
        site.await_accelerated(&load[0]);
        assert_no_failure(load);
    };
    kept_alive();
    // With one request to a connection, the handshake is a large part of the traffic.
    reload_under_load(&site, |share| share < 0.75);
    kept_alive();
    site.stop();
}

pub(super) fn on_the_kernel_without_keep_caps() {
    let site = Site::start(&[]);
    let load = site.load(&[]);
    wait_until("the kernel has the connections", || {
        tcp_statistic(&site.nginx, "CurrEstab") == 20
    });
    site.kernel_share();
    assert_no_failure(load);
    reload_under_load(&site, |share| share > 0.95);
    site.stop();
}
