//! The host's TCP and UDP settings. Our stack follows some as the kernel's would, and others leave
//! TCP to the kernel.

use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::str::FromStr;
use std::time::Duration;

use rustix::io::Errno;
use rustix::rand::{GetRandomFlags, getrandom};
use rustix::thread::{CapabilitySet, CapabilitySets};
use sidewire_control::{Reason, settings};
use sidewire_engine::{Engine, Holder, clock};
use sidewire_host::sysctl::{FAST_OPEN_SERVER, FAST_OPEN_UNASKED, ForeignSysctl, number, word};
use sidewire_stack::{BlackHoles, Config, Instant, Stack};
use sidewire_sys::kernel;

use super::{Hooks, Network};

/// The kernel announces no change, so a new TCP socket reads them again once they are this old.
const LIFETIME: Duration = Duration::from_secs(1);

/// What is kept of the settings outside the stack.
#[derive(Default)]
pub(super) struct Sysctls {
    expire: Instant,
    /// The first that rules out our TCP.
    foreign: Option<&'static str>,
    fast_open: u64,
    first_unprivileged_port: u64,
}

impl Sysctls {
    fn read() -> Self {
        Self {
            expire: clock::now() + LIFETIME,
            foreign: ForeignSysctl::for_all_sockets().next().map(|it| it.name),
            fast_open: number("ipv4/tcp_fastopen").unwrap_or(0),
            first_unprivileged_port: number("ipv4/ip_unprivileged_port_start").unwrap_or(1024),
        }
    }
}

impl Network {
    /// Starts a stack under the settings of this thread's network namespace.
    pub(super) fn start_stack(&mut self, engine: &mut Engine) {
        let mut config = stack_config(self.hooks);
        while getrandom(&mut config.secret, GetRandomFlags::empty()) == Err(Errno::INTR) {}
        self.tuned = Default::default();
        self.keep_sysctls(Sysctls::read(), &config);
        engine.stack = Stack::new(config, engine.now);
    }

    fn keep_sysctls(&mut self, sysctls: Sysctls, config: &Config) {
        self.sysctls = sysctls;
        self.set_hop_limits(config.ttl, config.hop_limit);
        self.routing.allows_fragments = number("ipv4/ip_no_pmtu_disc").is_some_and(|it| it != 0);
    }

    /// [`Network::join`] for a TCP socket, which a setting may rule out.
    pub fn join_for_tcp(&mut self, engine: &mut dyn Holder, fd: RawFd) -> Result<(), Reason> {
        self.join(engine, fd)?;
        if !std::mem::replace(&mut self.has_tcp, true) {
            self.renew_anchors();
        }
        if clock::now() >= self.sysctls.expire {
            self.read_sysctls_again(engine);
        }
        self.sysctls
            .foreign
            .map_or(Ok(()), |name| Err(Reason::Sysctl(name)))
    }

    /// Fails if Linux would give this listener's clients Fast Open.
    pub fn check_fast_open(&self, fd: RawFd) -> Result<(), Reason> {
        let is_asked = || kernel::int_option(fd, libc::SOL_TCP, libc::TCP_FASTOPEN) > 0;
        let is_unasked = self.sysctls.fast_open & FAST_OPEN_UNASKED != 0;
        match self.sysctls.fast_open & FAST_OPEN_SERVER != 0 && (is_unasked || is_asked()) {
            true => Err(Reason::Feature("Fast Open")),
            false => Ok(()),
        }
    }

    /// Fails for a TCP port that the process has been given, and could not bind itself. Neither a
    /// hand-back nor the guardian could restore its connections.
    pub(super) fn check_bindable(&self, port: u16) -> Result<(), Reason> {
        let may_bind = |it: CapabilitySets| it.effective.contains(CapabilitySet::NET_BIND_SERVICE);
        let is_open = u64::from(port) >= self.sysctls.first_unprivileged_port;
        match is_open || rustix::thread::capabilities(None).is_ok_and(may_bind) {
            true => Ok(()),
            false => Err(Reason::PrivilegedPort),
        }
    }

    /// The last reading stands if the thread has left the namespace, or has lost `/proc` or its
    /// last free descriptor.
    #[cold]
    fn read_sysctls_again(&mut self, engine: &mut Engine) {
        self.sysctls.expire = clock::now() + LIFETIME;
        let can_read =
            || self.routing.check_namespace().is_ok() && number("ipv4/tcp_retries2").is_some();
        let reading = can_read().then(|| (Sysctls::read(), stack_config(self.hooks)));
        if let Some((sysctls, config)) = reading.filter(|_| can_read()) {
            self.keep_sysctls(sysctls, &config);
            engine.stack.reconfigure(config);
            self.publish_routing(engine);
        }
    }
}

fn read<T: FromStr>(value: &mut T, name: &str, position: usize) {
    if let Some(read) = word(name, position) {
        *value = read;
    }
}

fn stack_config(hooks: Option<Hooks>) -> Config {
    let mut config = Config {
        may_grow: hooks.map_or(|_| true, |it| it.has_room),
        set_apart: hooks.map_or(|_| (), |it| it.set_apart),
        early_probes: settings::current().early_probes(),
        ..Config::default()
    };
    read(&mut config.ttl, "ipv4/ip_default_ttl", 0);
    read(&mut config.hop_limit, "ipv6/conf/default/hop_limit", 0);
    read(&mut config.max_backlog, "core/somaxconn", 0);
    read(&mut config.max_time_wait, "ipv4/tcp_max_tw_buckets", 0);
    read(&mut config.min_mss, "ipv4/tcp_min_snd_mss", 0);
    read_buffers(&mut config);
    read_timeouts(&mut config);
    read_switches(&mut config);
    config
}

fn read_buffers(config: &mut Config) {
    read(&mut config.datagram_buffer, "core/rmem_default", 0);
    read(&mut config.receive_buffer, "ipv4/tcp_rmem", 1);
    read(&mut config.max_receive_buffer, "ipv4/tcp_rmem", 2);
    read(&mut config.send_buffer, "ipv4/tcp_wmem", 1);
    read(&mut config.max_send_buffer, "ipv4/tcp_wmem", 2);
    // What we hold for a peer must fit a kernel socket's buffer at a hand-back.
    if !may_force_buffers() {
        let limit = word("core/wmem_max", 0).unwrap_or(usize::MAX);
        config.max_send_buffer = config.max_send_buffer.min(limit);
    }
    if !sidewire_repair::can_unfix_buffers() {
        config.max_send_buffer = sidewire_repair::longest_tuned_queue(config.max_send_buffer);
    }
    config.unsent_low_water =
        word("ipv4/tcp_notsent_lowat", 0).filter(|&it| it < u32::MAX as usize);
}

fn read_timeouts(config: &mut Config) {
    read(&mut config.syn_retries, "ipv4/tcp_syn_retries", 0);
    read(
        &mut config.syn_linear_timeouts,
        "ipv4/tcp_syn_linear_timeouts",
        0,
    );
    read(&mut config.syn_ack_retries, "ipv4/tcp_synack_retries", 0);
    read(&mut config.retries, "ipv4/tcp_retries2", 0);
    if let Some(retries @ 1..) = number("ipv4/tcp_orphan_retries") {
        config.orphan_retries = retries.try_into().unwrap_or(u8::MAX);
    }
    if let Some(seconds) = number("ipv4/tcp_fin_timeout") {
        config.fin_timeout = Duration::from_secs(seconds);
    }
    if let Some(microseconds) = number("ipv4/tcp_rto_min_us") {
        config.min_retransmission_timeout = Duration::from_micros(microseconds);
    }
    if number("ipv4/tcp_mtu_probing") == Some(1) {
        let rules = config.black_holes.insert(BlackHoles::default());
        read(&mut rules.retries, "ipv4/tcp_retries1", 0);
        read(&mut rules.base_mss, "ipv4/tcp_base_mss", 0);
        read(&mut rules.min_mss, "ipv4/tcp_mtu_probe_floor", 0);
    }
    config.tail_probes = matches!(number("ipv4/tcp_early_retrans"), None | Some(3 | 4));
}

fn read_switches(config: &mut Config) {
    for (switch, name) in [
        (&mut config.abort_on_overflow, "ipv4/tcp_abort_on_overflow"),
        (&mut config.duplicate_sack, "ipv4/tcp_dsack"),
        (&mut config.grows_receive_buffer, "ipv4/tcp_moderate_rcvbuf"),
        (&mut config.time_wait_ignores_resets, "ipv4/tcp_rfc1337"),
        (&mut config.sack, "ipv4/tcp_sack"),
        (
            &mut config.slow_start_after_idle,
            "ipv4/tcp_slow_start_after_idle",
        ),
        (&mut config.syn_cookies, "ipv4/tcp_syncookies"),
        (&mut config.timestamps, "ipv4/tcp_timestamps"),
        (&mut config.window_scaling, "ipv4/tcp_window_scaling"),
    ] {
        *switch = number(name).map_or(*switch, |value| value != 0);
    }
}

/// Whether `SO_SNDBUFFORCE` is allowed, which it is not in a user namespace.
fn may_force_buffers() -> bool {
    let force = |it: OwnedFd| {
        kernel::set_int_option(it.as_raw_fd(), libc::SOL_SOCKET, libc::SO_SNDBUFFORCE, 0)
    };
    kernel::own_socket(libc::AF_UNIX, libc::SOCK_DGRAM, 0)
        .and_then(force)
        .is_ok()
}
