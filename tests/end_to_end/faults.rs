//! Things going wrong under a running program. Each passes, or gives the error that Linux gives,
//! and `sidewire stat` shows it.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::time::{Duration, SystemTime};
use std::{fs, slice, thread};

use rustix::process::{Pid, Resource, Rlimit, getrlimit, prlimit};
use sidewire_tests::{
    Lab, Program, assert_bypassed, assert_bypassed_since, counters, drivers, run, stat, wait_until,
};

use crate::conversation::{FRAMES, ROUNDS, converse, echo_datagrams, expect, hang_up};
use crate::puppet::Puppet;
use crate::report::{count, wait_for_count};
use crate::rig::{Setup, Side, accept, address, dial, dial_datagrams, ready};
use crate::subject::{self, payload::Payload, survivor::HOARDED_DESCRIPTORS};
use crate::{Cases, cases};

pub(crate) const ON_EACH_DRIVER: Cases<fn(&Setup)> = cases![
    the_link_goes_down_and_up,
    descriptors_run_out,
    a_device_opens_once_there_are_descriptors_for_it,
    the_pool_of_ports_runs_out,
    time_wait_uses_up_the_pool_of_ports,
    the_hosts_ports_run_out,
    memory_runs_out,
];
pub(crate) const ONCE: Cases<fn()> = cases![
    the_interface_is_deleted_and_its_address_returns,
    a_program_is_stopped_for_10_seconds_and_its_receive_queue_runs_empty,
    the_send_queue_is_full,
    datagrams_go_through_the_kernel_while_the_send_queue_is_full,
    a_completion_queue_fails_after_each_step_of_the_wall_clock,
    a_device_that_keeps_failing_leaves_its_sockets_to_the_kernel,
];

/// An echo server, and a connection to it that has carried traffic.
struct Scene {
    subject: Program,
    stream: TcpStream,
    lab: Lab,
}

impl Scene {
    fn new(setup: &Setup) -> Self {
        let lab = setup.lab();
        Self::around(setup.survivor(&lab), lab)
    }

    /// Without a setup, the server runs on Linux.
    fn either(setup: Option<&Setup>, lab: Lab) -> Self {
        let mut plain = subject::plain(&format!("survive {}", address(&lab.near)));
        let subject = match setup {
            Some(setup) => setup.survivor(&lab),
            None => ready(Program::start(&lab.near, &mut plain)),
        };
        Self::around(subject, lab)
    }

    /// Only softnic can be made to fail.
    fn with_injection() -> Self {
        let lab = sidewire_tests::lab();
        let task = format!("survive {}", address(&lab.near));
        // The faults are counted out for one queue.
        let mut command = subject::instruct(subject::injectable("process"), &task);
        Self::around(ready(Program::start(&lab.near, &mut command)), lab)
    }

    fn around(subject: Program, lab: Lab) -> Self {
        let stream = dial(&lab.far, address(&lab.near));
        converse(slice::from_ref(&stream), 1);
        Self {
            subject,
            stream,
            lab,
        }
    }

    /// Has the subject act, and checks its `errno`.
    #[track_caller]
    fn order(&self, command: &str, errno: i32) {
        let answer = format!("{command}: errno ");
        let earlier = self.subject.stdout().matches(&answer).count();
        self.subject.tell(command);
        let mut outcome = None;
        wait_until(&answer, || {
            let output = self.subject.stdout();
            let rest = output.split(&answer).nth(earlier + 1);
            outcome = rest.and_then(|rest| rest.split_once('.')?.0.parse().ok());
            outcome.is_some()
        });
        assert_eq!(outcome, Some(errno), "{command}");
    }

    fn dial(&self) -> TcpStream {
        dial(&self.lab.far, address(&self.lab.near))
    }

    /// The old connection, a new one, and UDP.
    #[track_caller]
    fn assert_all_work(&self) {
        converse(&[self.stream.try_clone().unwrap(), self.dial()], ROUNDS);
        echo_datagrams(
            &dial_datagrams(&self.lab.far, address(&self.lab.near)),
            [64],
        );
    }

    #[track_caller]
    fn assert_recovered(&self) {
        self.assert_all_work();
        assert_bypassed(&self.lab.near, FRAMES);
    }

    fn stat(&self) -> serde_json::Value {
        stat(self.subject.process.id())
    }
}

fn the_link_goes_down_and_up(setup: &Setup) {
    let scene = Scene::new(setup);
    let (near, peer) = (&scene.lab.near, address(&scene.lab.far));
    let set = |state: &str| {
        run(
            near,
            &format!("ip link set {} {state}", near.interface().name),
        );
        let is_shown = || scene.stat()["devices"][0]["up"] == (state == "up");
        wait_until("stat shows the link's state", is_shown);
    };
    set("down");
    scene.order(&format!("call {peer}"), libc::ENETUNREACH);
    scene.order(&format!("send-to {peer}"), libc::ENETUNREACH);
    scene.order("write meanwhile", 0);
    set("up");
    expect(&scene.stream, b"meanwhile");
    scene.assert_recovered();
}

/// The same happens on Linux and under sidewire. A real port cannot be deleted, so this takes a veth.
fn the_interface_is_deleted_and_its_address_returns() {
    let on_veth = |driver: String| Setup::each(&driver.replace("verbs", "softnic"))[0].clone();
    for setup in [None]
        .into_iter()
        .chain(drivers().into_iter().map(on_veth).map(Some))
    {
        let (lab, is_accelerated) = (Lab::new().unwrap(), setup.is_some());
        let hurry = || fs::write("/proc/sys/net/ipv4/tcp_retries2", "1");
        lab.near.run(hurry).unwrap();
        let mut scene = Scene::either(setup.as_ref(), lab);
        let doomed = [scene.dial()];
        converse(&doomed, 1);
        run(
            &scene.lab.near,
            &format!("ip link delete {}", scene.lab.near.interface().name),
        );
        if is_accelerated {
            wait_until("stat shows it", || scene.stat()["faults"][0].is_object());
        }
        scene.order(
            &format!("send-to {}", address(&scene.lab.far)),
            libc::ENETUNREACH,
        );
        scene.order("write in-vain", 0);
        (scene.subject).wait_for_output(&format!("echo: errno {}.", libc::ETIMEDOUT));

        let name = scene.lab.add_link().unwrap().near.name;
        for host in [&scene.lab.near, &scene.lab.far] {
            run(
                host,
                &format!("ip address add {}/24 dev {name}", host.ipv4()),
            );
        }
        if is_accelerated {
            wait_until("it has a device", || scene.stat()["devices"][0].is_object());
            scene.assert_recovered();
        } else {
            scene.assert_all_work();
        }
    }
}

fn descriptors_run_out(setup: &Setup) {
    let scene = Scene::new(setup);
    scene.order(&format!("limit-descriptors {HOARDED_DESCRIPTORS}"), 0);
    scene.order(&format!("call {}", address(&scene.lab.far)), libc::EMFILE);
    let waiting = [scene.dial(), scene.dial()];
    (scene.subject).wait_for_output(&format!("accept: errno {}.", libc::EMFILE));
    converse(slice::from_ref(&scene.stream), 3);
    scene.order("limit-descriptors 1000", 0);
    converse(&waiting, 3);
    assert!(count(&scene.subject, "limits", "descriptors") > 0);
    scene.assert_recovered();
}

/// Each connection finds one more descriptor free than the last.
fn a_device_opens_once_there_are_descriptors_for_it(setup: &Setup) {
    let lab = setup.lab();
    let strict = setup.accelerated(subject::path());
    let mut lenient = sidewire_tests::sidewire();
    lenient.args(strict.get_args().filter(|&word| word != "--strict"));
    let puppet = Puppet::start_as(&lab.near, lenient);
    let pid = Pid::from_raw(puppet.order("pid"));
    let is_open = |fd: &u64| fs::read_link(format!("/proc/{}/fd/{fd}", puppet.pid())).is_ok();
    let free: Vec<u64> = (0..).filter(|fd| !is_open(fd)).take(300).collect();
    let server = address(&lab.far);
    let listener = lab.far.run(|| TcpListener::bind(server)).unwrap();
    let connect_with = |spare: usize| {
        let current = Some(free[2 * spare] + 1);
        prlimit(
            pid,
            Resource::Nofile,
            Rlimit {
                current,
                ..getrlimit(Resource::Nofile)
            },
        )
        .unwrap();
        let fd = puppet.order(format_args!("connect {server}"));
        puppet.order(format_args!("echo {fd}"));
        let peer = [accept(&listener)];
        converse(&peer, 1);
        peer
    };
    let _earlier: Vec<_> = (0..45).map(connect_with).collect();
    let peer = connect_with(100);
    let report = puppet.stat();
    assert!(
        report["limits"]["descriptors"].as_u64() > Some(30),
        "{report}"
    );
    let warning = puppet.program.stderr();
    assert!(warning.contains("descriptors for a device") && warning.lines().count() == 1);
    let before = counters(&lab.near);
    converse(&peer, ROUNDS);
    assert_bypassed_since(&lab.near, before, FRAMES);
}

/// The same happens on Linux and under sidewire.
fn the_hosts_ports_run_out(setup: &Setup) {
    for is_accelerated in [false, true] {
        let lab = setup.lab();
        let narrow = || fs::write("/proc/sys/net/ipv4/ip_local_port_range", "40000 40009");
        lab.near.run(narrow).unwrap();
        let _listener = lab
            .far
            .run(|| TcpListener::bind(address(&lab.far)))
            .unwrap();
        let hold = format!("hold {}", address(&lab.far));
        let scene = Scene::either(is_accelerated.then_some(setup), lab);
        (0..10).for_each(|_| scene.order(&hold, 0));
        scene.order(&hold, libc::EADDRNOTAVAIL);
        if is_accelerated {
            assert!(count(&scene.subject, "limits", "port_pool") > 0);
            scene.assert_recovered();
        }
    }
}

fn the_pool_of_ports_runs_out(setup: &Setup) {
    let lab = setup.lab();
    let (subject, peers) = setup.connect(&lab, Side::Client, 70, "echo-with-epoll");
    converse(&peers, 1);
    assert_eq!(count(&subject, "limits", "port_pool"), 70 - 64);
    assert_bypassed(&lab.near, FRAMES);
}

fn time_wait_uses_up_the_pool_of_ports(setup: &Setup) {
    let scene = Scene::new(setup);
    let far = &scene.lab.far;
    let no_timestamps = || fs::write("/proc/sys/net/ipv4/tcp_timestamps", "0");
    far.run(no_timestamps).unwrap();
    let listener = far.run(|| TcpListener::bind(address(far))).unwrap();
    for _ in 0..30 {
        scene.order(&format!("call {}", address(far)), 0);
        assert_eq!(listener.accept().unwrap().0.read(&mut [0]).unwrap(), 0);
    }
    assert!(count(&scene.subject, "limits", "port_pool") > 0);
    scene.assert_recovered();
}

fn memory_runs_out(setup: &Setup) {
    let lab = setup.lab();
    let mut command = setup.subject(&format!("listen {} 1 sleep-then-echo", address(&lab.near)));
    let subject = ready(Program::start(
        &lab.near,
        command.env("SIDEWIRE_MEMORY_MB", "0"),
    ));
    let (peer, message) = (
        dial(&lab.far, address(&lab.near)),
        Payload::bytes(1, 200_000),
    );
    thread::scope(|scope| {
        scope.spawn(|| (&peer).write_all(&message).unwrap());
        wait_for_count(&subject, "drops", "memory_limit", 1);
        subject.tell("wake up");
        expect(&peer, &message);
    });
    hang_up(slice::from_ref(&peer));
    assert_bypassed(&lab.near, 10);
}

/// The drivers wait side by side.
fn a_program_is_stopped_for_10_seconds_and_its_receive_queue_runs_empty() {
    let setups = drivers().into_iter().map(|it| Setup::each(&it)[0].clone());
    let go_on = |(scene, message): (Scene, Vec<u8>)| {
        scene.subject.process.signal(libc::SIGCONT).unwrap();
        expect(&scene.stream, &message);
        let drops = &scene.stat()["devices"][0]["drops"];
        assert!(drops["receive_overrun"].as_u64() > Some(0), "{drops}");
        wait_until("the backlog has been read", || {
            let sockets = scene.stat()["sockets"].take();
            (sockets.as_array().unwrap().iter()).all(|socket| socket["receive_queue"] == 0)
        });
        scene.assert_recovered();
    };
    if sidewire_tests::uses_real_ports() {
        return setups.for_each(|setup| stop_all([setup]).into_iter().for_each(go_on));
    }
    stop_all(setups).into_iter().for_each(go_on);
}

fn stop_all(setups: impl IntoIterator<Item = Setup>) -> Vec<(Scene, Vec<u8>)> {
    let stopped = setups.into_iter().map(|setup| {
        let (scene, message) = (Scene::new(&setup), Payload::bytes(1, 10_000));
        scene.subject.process.signal(libc::SIGSTOP).unwrap();
        wait_until("every thread has stopped", || is_stopped(&scene.subject));
        (&scene.stream).write_all(&message).unwrap();
        let socket = dial_datagrams(&scene.lab.far, address(&scene.lab.near));
        (0..20_000).for_each(|_| drop(socket.send(b"x")));
        (scene, message)
    });
    let stopped = stopped.collect();
    thread::sleep(Duration::from_secs(10));
    stopped
}

fn is_stopped(subject: &Program) -> bool {
    let mut threads = fs::read_dir(format!("/proc/{}/task", subject.process.id())).unwrap();
    threads.all(|thread| {
        let status = fs::read_to_string(thread.unwrap().path().join("status"));
        status.is_ok_and(|status| status.contains("State:\tT"))
    })
}

/// The device stops completing sends, as one does that its switch has paused.
fn the_send_queue_is_full() {
    let scene = Scene::with_injection();
    let message = Payload::bytes(1, 2 << 20);
    scene.order("inject stalled-sends 1", 0);
    thread::scope(|scope| {
        scope.spawn(|| (&scene.stream).write_all(&message).unwrap());
        scope.spawn(|| expect(&scene.stream, &message));
        wait_for_count(&scene.subject, "limits", "send_queue", 1);
        scene.order("inject stalled-sends 0", 0);
    });
    scene.assert_recovered();
}

fn datagrams_go_through_the_kernel_while_the_send_queue_is_full() {
    let scene = Scene::with_injection();
    let (near, server) = (&scene.lab.near, address(&scene.lab.near));
    let socket = dial_datagrams(&scene.lab.far, server);
    scene.order("inject stalled-sends 1", 0);
    // The queue holds 512.
    echo_datagrams(&socket, 1..=550);
    assert!(count(&scene.subject, "limits", "send_queue") > 0);
    scene.order("inject stalled-sends 0", 0);
    let before = counters(near);
    assert!(before.udp_out > 30, "{before:?}");
    scene.assert_all_work();
    assert_bypassed_since(near, before, FRAMES);
}

/// Each failure loses frames, which timers have to repair.
fn a_completion_queue_fails_after_each_step_of_the_wall_clock() {
    const YEAR: i64 = 365 * 86_400;
    let scene = Scene::with_injection();
    for (number, step) in [YEAR, -YEAR].into_iter().enumerate() {
        scene.order(&format!("inject clock-offset {step}"), 0);
        scene.order("inject ruined-queues 1", 0);
        converse(slice::from_ref(&scene.stream), 3);
        let shown = scene.stat()["faults"][number]["time"].as_f64().unwrap() as i64;
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs() as i64;
        assert!((shown - now - step).abs() < 3600, "{shown} at {now}");
    }
    scene.assert_recovered();
}

fn a_device_that_keeps_failing_leaves_its_sockets_to_the_kernel() {
    let scene = Scene::with_injection();
    scene.order("write before", 0);
    assert_bypassed(&scene.lab.near, 3);
    scene.order("inject ruined-queues 1000", 0);
    expect(&scene.stream, b"before");
    converse(slice::from_ref(&scene.stream), 1);
    scene.subject.wait_for_output("lost the device");
    scene.assert_all_work();
    assert!(counters(&scene.lab.near).tcp_out > ROUNDS as u64);
    let stat = scene.stat();
    let mut sockets = stat["sockets"].as_array().unwrap().iter();
    assert!(
        sockets.all(|socket| socket["accelerated"] == false),
        "{stat}"
    );
    assert!(stat["faults"][0].is_object());
}
