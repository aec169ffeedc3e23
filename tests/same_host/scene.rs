//! A host of a test's own, connections within it, and the proof of who carried them.
//!
//! A ring's kernel connection stays open and sends probes, so only segments with data count.

use std::cell::Cell;
use std::fmt::Debug;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::rc::Rc;

use sidewire_tests::{Host, Lab, counters, processes_named, run, wait_until};

use crate::end::{End, Pair};
use crate::process::{Launch, Subject};

pub(crate) type Test = Box<dyn FnOnce() + Send>;
/// A module's tests, each beside its path.
pub(crate) type Tests = &'static [(&'static str, fn())];

/// That of a scene's first listener. Each further one takes the next.
pub(crate) const PORT: u16 = 7000;
pub(crate) const LOCALHOST: IpAddr = IpAddr::V4(Ipv4Addr::LOCALHOST);
/// Enough round trips to count as busy.
pub(crate) const BUSY: u64 = 200;
/// Linux's default buffers take this much at once.
pub(crate) const UNREAD: u64 = 50_000;

pub(crate) struct Scene {
    lab: Lab,
    /// If not, every subject is a plain process, and Linux shows what the results should be.
    pub(crate) has_sidewire: bool,
    next_port: Cell<u16>,
}

/// The addresses of a connection. One that is unspecified is left to the kernel.
#[derive(Clone, Copy)]
pub(crate) struct Route {
    pub(crate) from: IpAddr,
    pub(crate) to: IpAddr,
    pub(crate) listener: IpAddr,
}

impl Route {
    pub(crate) fn to(address: impl Into<IpAddr>) -> Self {
        let to = address.into();
        let from = match to {
            IpAddr::V4(_) => Ipv4Addr::UNSPECIFIED.into(),
            IpAddr::V6(_) => Ipv6Addr::UNSPECIFIED.into(),
        };
        Self {
            from,
            to,
            listener: to,
        }
    }
}

/// Runs a scenario without sidewire and with it. What it returns must be the same.
#[track_caller]
pub(crate) fn like_linux<T: PartialEq + Debug>(scenario: impl Fn(&Scene) -> T) {
    let on_linux = scenario(&Scene::on_linux());
    let under_sidewire = scenario(&Scene::new());
    assert_eq!(under_sidewire, on_linux, "the right is Linux's");
}

impl Scene {
    pub(crate) fn new() -> Self {
        Self {
            lab: Lab::new().unwrap(),
            has_sidewire: true,
            next_port: PORT.into(),
        }
    }

    pub(crate) fn on_linux() -> Self {
        Self {
            has_sidewire: false,
            ..Self::new()
        }
    }

    pub(crate) fn host(&self) -> &Host {
        &self.lab.near
    }

    #[track_caller]
    pub(crate) fn run(&self, line: &str) -> String {
        run(self.host(), line)
    }

    pub(crate) fn start(&self, launch: Launch) -> Rc<Subject> {
        let flags = launch.flags.filter(|_| self.has_sidewire);
        Subject::start(self.host(), Launch { flags, ..launch })
    }

    /// Gives the listener's descriptor, and the order that connects to it.
    #[track_caller]
    pub(crate) fn listen(&self, server: &Subject, route: Route) -> (i32, String) {
        let port = self.next_port.replace(self.next_port.get() + 1);
        let [from, to, listener] =
            [(route.from, 0), (route.to, port), (route.listener, port)].map(SocketAddr::from);
        let listener = server.number(format_args!("listen {listener}"));
        (listener, format!("connect {from} {to}"))
    }

    #[track_caller]
    pub(crate) fn connect_by(&self, [client, server]: [&Rc<Subject>; 2], route: Route) -> Pair {
        let (listener, connect) = self.listen(server, route);
        let start = u64::from(self.next_port.get() - PORT) * 1009;
        let (there, back) = (start, start + 300_000);
        let client = End::new(client, client.number(connect), [there, back]);
        let fd = server.number(format_args!("accept {listener}"));
        server.number(format_args!("close {listener}"));
        let server = End::new(server, fd, [back, there]);
        Pair { client, server }
    }

    #[track_caller]
    pub(crate) fn connect(&self, subjects: [&Rc<Subject>; 2]) -> Pair {
        self.connect_by(subjects, Route::to(LOCALHOST))
    }

    /// A new client and server, connected over loopback.
    #[track_caller]
    pub(crate) fn pair(&self, launches: [Launch; 2]) -> Pair {
        self.connect(launches.map(|launch| self.start(launch)).each_ref())
    }

    /// The same, on a ring.
    #[track_caller]
    pub(crate) fn ring(&self, launches: [Launch; 2]) -> Pair {
        let pair = self.pair(launches);
        self.await_ring(&pair);
        pair
    }

    /// Keeps the connection busy until the kernel carries none of it.
    #[track_caller]
    pub(crate) fn await_ring(&self, pair: &Pair) {
        self.repeat_until_bypassed(|| pair.rally(BUSY));
    }

    #[track_caller]
    pub(crate) fn repeat_until_bypassed(&self, traffic: impl Fn()) {
        wait_until("the kernel carries no data", || {
            self.data_segments(&traffic) == 0 || !self.has_sidewire
        });
    }

    /// Without sidewire it asserts the opposite, which shows that the counter can tell.
    #[track_caller]
    pub(crate) fn assert_bypassed(&self, traffic: impl FnOnce()) {
        let segments = self.data_segments(traffic);
        assert!(
            (segments == 0) == self.has_sidewire,
            "the kernel sent {segments} segments with data"
        );
    }

    /// The kernel carries every message, however busy the connection is.
    #[track_caller]
    pub(crate) fn assert_stays_on_tcp(&self, pair: &Pair) {
        for _ in 0..10 {
            let segments = self.data_segments(|| pair.rally(BUSY));
            assert!(segments >= 2 * BUSY, "the kernel sent only {segments}");
        }
    }

    /// How many the kernel sends meanwhile.
    pub(crate) fn data_segments(&self, traffic: impl FnOnce()) -> u64 {
        let before = counters(self.host());
        traffic();
        (counters(self.host()) - before).tcp_data_out
    }

    /// Puts [`UNREAD`] bytes into the ring.
    #[track_caller]
    pub(crate) fn leave_unread(&self, writer: &End, reader: &End) {
        self.assert_bypassed(|| {
            writer.write(UNREAD);
            reader.await_unread(UNREAD);
        });
    }

    pub(crate) fn relays(&self) -> usize {
        processes_named(self.host(), "sidewire-relay").len()
    }

    #[track_caller]
    pub(crate) fn await_no_relay(&self) {
        wait_until("no relay is left", || self.relays() == 0);
    }
}
