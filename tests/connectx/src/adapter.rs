//! The whole card: the adapter and its driver, between the host's kernel and the cable.

use std::collections::VecDeque;
use std::io;
use std::os::fd::{AsRawFd, RawFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::driver::Driver;
use crate::model::Model;
use crate::nic::Nic;
use crate::port::{Port, Status};
use crate::sysfs::Sysfs;

/// Beyond its MTU, a port admits Ethernet's header and a VLAN tag.
const FRAME_OVERHEAD: usize = 18;
const BURST: usize = 64;
const CLOCK_PERIOD: Duration = Duration::from_millis(250);
/// Nothing tells us of a doorbell, so we look for one: less often as the last frame recedes.
const LOOKS: [Duration; 2] = [Duration::from_micros(25), Duration::from_micros(500)];

/// What a test can keep waiting.
#[derive(Clone, Copy, Default)]
pub struct Holds {
    /// Doorbells, until [`crate::Connectx::send_now`].
    pub sends: bool,
    /// Frames for queue pairs, until [`crate::Connectx::admit`].
    pub arrivals: bool,
    /// Commands that make or destroy a flow rule, as slow firmware would.
    pub rules: bool,
    /// The rules themselves: every frame goes round them, as by Azure's synthetic path.
    pub steering: bool,
    /// The kernel's update of the clock page, which is left half done.
    pub clock: bool,
    /// The kernel's frames, each for this long, as a moderated interrupt does.
    pub interrupts: Duration,
}

struct Cable {
    kernel: Port,
    far: Port,
    status: Status,
    has_link: bool,
    /// The frames that the host's interface has not counted: in, and out.
    bypassed: [u64; 2],
    last_frame: Instant,
}

pub(crate) struct Adapter {
    nic: Nic,
    driver: Driver,
    cable: Cable,
    sysfs: Arc<Sysfs>,
    holds: Holds,
    held: VecDeque<Vec<u8>>,
    /// The kernel's frames that wait for their interrupt, and when each arrived.
    moderated: VecDeque<(Instant, Vec<u8>)>,
    longest_moderation: Duration,
    published_overruns: u64,
    clock_updated: Instant,
    buffer: Vec<u8>,
}

impl Cable {
    fn carries(&self, frame: &[u8]) -> bool {
        self.has_link && frame.len() <= self.status.mtu + FRAME_OVERHEAD
    }

    /// From a context, or with `None` from the kernel. Once a second context is open, the others
    /// also receive its multicast (`mlx5_ib_enable_lb` in Linux).
    fn transmit(&mut self, nic: &mut Nic, context: Option<u32>, frame: &[u8]) {
        if !self.carries(frame) {
            return;
        }
        self.bypassed[1] += u64::from(context.is_some());
        self.last_frame = Instant::now();
        let is_looped = frame[0] & 1 != 0 && nic.contexts.len() > 1;
        if is_looped && nic.receive(frame, context) && context.is_some() {
            self.kernel.give(frame);
        }
        self.far.give(frame);
    }
}

impl Adapter {
    pub(crate) fn new(
        model: Model,
        sysfs: Arc<Sysfs>,
        [kernel, far]: [Port; 2],
    ) -> io::Result<Self> {
        Ok(Self {
            nic: Nic::new(model),
            driver: Driver::new(model, sysfs.contexts())?,
            cable: Cable {
                kernel,
                far,
                status: Status::default(),
                has_link: false,
                bypassed: [0; 2],
                last_frame: Instant::now(),
            },
            sysfs,
            holds: Holds::default(),
            held: VecDeque::new(),
            moderated: VecDeque::new(),
            longest_moderation: Duration::ZERO,
            published_overruns: 0,
            clock_updated: Instant::now(),
            buffer: vec![0; 1 << 16],
        })
    }

    pub(crate) fn nic(&mut self) -> &mut Nic {
        &mut self.nic
    }

    pub(crate) fn bypassed(&self) -> [u64; 2] {
        self.cable.bypassed
    }

    pub(crate) fn waiting_calls(&self) -> usize {
        self.driver.waiting_calls()
    }

    pub(crate) fn hold(&mut self, holds: Holds) {
        self.holds = holds;
        self.driver.hold_rules(holds.rules);
        self.update_clock();
    }

    /// What `serve` is to be told the readiness of, and how long that may be waited for.
    pub(crate) fn sources(&self) -> ([RawFd; 5], Duration) {
        let Cable { kernel, far, .. } = &self.cable;
        let frames = |port: &Port| match port.is_deleted() {
            true => -1,
            false => port.frames().as_raw_fd(),
        };
        let sources = [
            kernel.notices().as_raw_fd(),
            far.notices().as_raw_fd(),
            self.driver.changes().as_raw_fd(),
            frames(kernel),
            frames(far),
        ];
        let pause = match self.nic.contexts.is_empty() {
            true => CLOCK_PERIOD,
            false => (self.cable.last_frame.elapsed() / 8).clamp(LOOKS[0], LOOKS[1]),
        };
        (sources, pause)
    }

    /// A doorbell comes before whatever its program did next, and a frame before a later rule.
    pub(crate) fn serve(&mut self, [near, far, calls, sent, arrived]: [bool; 5]) {
        if near || far {
            self.follow_links();
        }
        if calls {
            self.driver.read_calls(&mut self.nic);
            self.cable.last_frame = Instant::now();
        }
        self.nic.arm();
        if !self.holds.sends {
            self.send_now();
        }
        let mut buffer = std::mem::take(&mut self.buffer);
        let burst = |is_ready| 0..if is_ready || calls { BURST } else { 0 };
        burst(sent).all(|_| {
            let frame = self.cable.kernel.take(&mut buffer);
            (frame.map(|it| self.cable.transmit(&mut self.nic, None, it))).is_some()
        });
        burst(arrived)
            .all(|_| (self.cable.far.take(&mut buffer).map(|it| self.arrive(it))).is_some());
        self.buffer = buffer;
        while !self.holds.arrivals && self.admit() {}
        self.interrupt();
        self.driver.answer_calls(&mut self.nic);
        if self.clock_updated.elapsed() > CLOCK_PERIOD {
            self.update_clock();
        }
        if self.published_overruns != self.nic.out_of_buffer {
            self.published_overruns = self.nic.out_of_buffer;
            let _ = self.sysfs.count_overruns(self.published_overruns);
        }
    }

    pub(crate) fn send_now(&mut self) {
        let cable = &mut self.cable;
        (self.nic).send(|nic, context, frame| cable.transmit(nic, Some(context), frame));
    }

    fn arrive(&mut self, frame: &[u8]) {
        if !self.cable.carries(frame) {
            return;
        }
        self.cable.last_frame = Instant::now();
        match self.holds.arrivals && !self.nic.steering.judge(frame).0.is_empty() {
            true => self.held.push_back(frame.to_vec()),
            false => self.steer(frame),
        }
    }

    fn steer(&mut self, frame: &[u8]) {
        let arrived = Instant::now();
        match self.holds.steering || self.nic.receive(frame, None) {
            true if self.holds.interrupts.is_zero() => self.cable.kernel.give(frame),
            true => self.moderated.push_back((arrived, frame.to_vec())),
            false => self.cable.bypassed[0] += 1,
        }
    }

    fn interrupt(&mut self) {
        let is_due = |it: &mut (Instant, _)| it.0.elapsed() >= self.holds.interrupts;
        while let Some((arrived, frame)) = self.moderated.pop_front_if(is_due) {
            self.cable.kernel.give(&frame);
            self.longest_moderation = self.longest_moderation.max(arrived.elapsed());
        }
    }

    pub(crate) fn take_longest_moderation(&mut self) -> Duration {
        std::mem::take(&mut self.longest_moderation)
    }

    pub(crate) fn held(&mut self) -> &mut VecDeque<Vec<u8>> {
        &mut self.held
    }

    pub(crate) fn admit(&mut self) -> bool {
        self.held.pop_front().map(|it| self.steer(&it)).is_some()
    }

    fn update_clock(&mut self) {
        self.clock_updated = Instant::now();
        for context in self.nic.contexts.values() {
            context.pages.start_clock_update();
            if !self.holds.clock {
                context.pages.finish_clock_update(&self.nic.clock);
            }
        }
    }

    pub(crate) fn remove_device(&mut self) {
        if self.driver.remove_device(&mut self.nic) {
            let _ = self.sysfs.remove_device();
        }
    }

    /// Each end has a carrier while the other is up. The RDMA device goes with its interface.
    pub(crate) fn follow_links(&mut self) {
        let far_is_up = self.cable.far.status().is_ok_and(|it| it.is_up);
        let status = match self.cable.kernel.status() {
            Ok(status) => status,
            // It has been renamed between two questions, and that brings another notice.
            Err(_) if !self.cable.kernel.is_deleted() => return,
            Err(_) => {
                self.remove_device();
                Status::default()
            }
        };
        let Cable { kernel, far, .. } = &self.cable;
        kernel.set_carrier(far_is_up);
        far.set_carrier(status.is_up);
        if status != self.cable.status && !self.driver.is_removed() {
            let _ = (self.sysfs).name_interface(&status.name, status.index, status.mac);
        }
        (self.cable.has_link, self.cable.status) = (status.is_up && far_is_up, status);
    }
}
