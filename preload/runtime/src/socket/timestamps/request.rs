//! Which timestamps a socket has asked for, and the ancillary data that reports them.

use std::os::fd::RawFd;

use libc::{SO_TIMESTAMP, SO_TIMESTAMPING, SO_TIMESTAMPNS, SOL_SOCKET, c_int};
use sidewire_control::Reason;
use sidewire_engine::clock;
use sidewire_stack::Stamp;
use sidewire_sys::ancillary::Writer;
use sidewire_sys::kernel;

/// The names for a 64-bit `time_t`. Here they differ only in the type of the message.
const SO_TIMESTAMP_NEW: c_int = 63;
const SO_TIMESTAMPNS_NEW: c_int = 64;
const SO_TIMESTAMPING_NEW: c_int = 65;
const NANOSECONDS: u64 = 1_000_000_000;

bitflags::bitflags! {
    /// The `SOF_TIMESTAMPING_*` flags that we serve, and in the top bits the other options.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub(crate) struct Request: u32 {
        const TX_HARDWARE = 1;
        const TX_SOFTWARE = 1 << 1;
        const RX_HARDWARE = 1 << 2;
        const RX_SOFTWARE = 1 << 3;
        const SOFTWARE = 1 << 4;
        /// Linux takes this and ignores it.
        const SYS_HARDWARE = 1 << 5;
        const RAW_HARDWARE = 1 << 6;
        const ID = 1 << 7;
        const TX_SCHED = 1 << 8;
        const TX_ACK = 1 << 9;
        const TSONLY = 1 << 11;
        const TX_SWHW = 1 << 14;
        const ID_TCP = 1 << 16;
        const RX_FILTER = 1 << 17;

        const TIMEVAL = 1 << 29;
        const TIMESPEC = 1 << 30;
        const NEW_NAMES = 1 << 31;
    }
}

pub(crate) fn is_timestamping(name: c_int) -> bool {
    matches!(name, SO_TIMESTAMPING | SO_TIMESTAMPING_NEW)
}

pub(crate) fn is_option(level: c_int, name: c_int) -> bool {
    let plain = [
        SO_TIMESTAMP,
        SO_TIMESTAMPNS,
        SO_TIMESTAMP_NEW,
        SO_TIMESTAMPNS_NEW,
    ];
    level == SOL_SOCKET && (plain.contains(&name) || is_timestamping(name))
}

/// A `timespec`, or a `timeval` if the `unit` is a microsecond.
fn encode(time: u64, unit: u64) -> [[u8; 8]; 2] {
    [time / NANOSECONDS, time % NANOSECONDS / unit].map(u64::to_ne_bytes)
}

impl Request {
    const OTHER_OPTIONS: Self = Self::TIMEVAL.union(Self::TIMESPEC).union(Self::NEW_NAMES);
    /// What a single send can ask for.
    pub(super) const TRANSMIT: Self = (Self::TX_HARDWARE.union(Self::TX_SOFTWARE))
        .union(Self::TX_SCHED)
        .union(Self::TX_ACK);

    #[inline]
    pub(crate) fn is_on(self) -> bool {
        !self.is_empty()
    }

    pub(super) fn can_serve(flags: u32) -> bool {
        (Self::all() - Self::OTHER_OPTIONS).contains(Self::from_bits_retain(flags))
    }

    pub(super) fn of_kernel(fd: RawFd) -> Self {
        let read = |name| kernel::int_option(fd, SOL_SOCKET, name);
        let mut request = Self::from_bits_retain(read(SO_TIMESTAMPING) as u32);
        let (timeval, timespec) = (read(SO_TIMESTAMP_NEW), read(SO_TIMESTAMPNS_NEW));
        request.set(Self::TIMEVAL, read(SO_TIMESTAMP) | timeval != 0);
        request.set(Self::TIMESPEC, read(SO_TIMESTAMPNS) | timespec != 0);
        request.set(
            Self::NEW_NAMES,
            read(SO_TIMESTAMPING_NEW) | timeval | timespec != 0,
        );
        request
    }

    /// For a socket that someone else may have configured.
    pub(crate) fn adopt(fd: RawFd) -> Result<Self, Reason> {
        let request = Self::of_kernel(fd);
        match Self::all().contains(request) {
            true => Ok(request),
            false => Err(Reason::Feature("SO_TIMESTAMPING")),
        }
    }

    /// The notices that the kernel owes, and its numbering, cannot be taken over.
    pub(crate) fn check_portable(self) -> Result<(), Reason> {
        match self.intersects(Self::TRANSMIT | Self::ID) {
            true => Err(Reason::Feature("transmit timestamps across a hand-over")),
            false => Ok(()),
        }
    }

    /// Sets these flags on the kernel socket, and gives what that then has.
    pub(super) fn give_to_kernel(self, fd: RawFd) -> Self {
        let (name, flags) = self.as_option();
        let _ = kernel::set_int_option(fd, SOL_SOCKET, name, flags);
        Self::of_kernel(fd)
    }

    /// The name and value of `SO_TIMESTAMPING`.
    pub(super) fn as_option(self) -> (c_int, c_int) {
        let flags = (self - Self::OTHER_OPTIONS).bits().cast_signed();
        (self.name(SO_TIMESTAMPING, SO_TIMESTAMPING_NEW), flags)
    }

    pub(super) fn numbering(self) -> Self {
        match self.contains(Self::ID) {
            true => self & (Self::ID | Self::ID_TCP),
            false => Self::empty(),
        }
    }

    /// A connection's `struct so_timestamping`, with the flags that its kernel socket lacks.
    pub(crate) fn read_back(self, fd: RawFd, name: c_int) -> Vec<u8> {
        let mut value = kernel::option_bytes::<8>(fd, SOL_SOCKET, name);
        let flags = kernel::int_option(fd, SOL_SOCKET, name) as u32;
        if name == SO_TIMESTAMPING || flags != 0 {
            value[..4].copy_from_slice(&(flags | self.numbering().bits()).to_ne_bytes());
        }
        value.to_vec()
    }

    fn name(self, old: c_int, new: c_int) -> c_int {
        if self.contains(Self::NEW_NAMES) {
            new
        } else {
            old
        }
    }

    #[inline(never)]
    pub(crate) fn report_arrival(self, stamp: Stamp, writer: &mut Writer) {
        let mut request = self;
        if self.contains(Self::RX_FILTER) && !self.contains(Self::RX_SOFTWARE) {
            request -= Self::SOFTWARE;
        }
        if self.contains(Self::RX_FILTER) && !self.contains(Self::RX_HARDWARE) {
            request -= Self::RAW_HARDWARE;
        }
        request.report(stamp, writer);
    }

    pub(super) fn report(self, stamp: Stamp, writer: &mut Writer) {
        if self.intersects(Self::TIMEVAL | Self::TIMESPEC) {
            let (name, unit) = match self.contains(Self::TIMESPEC) {
                true => (self.name(SO_TIMESTAMPNS, SO_TIMESTAMPNS_NEW), 1),
                false => (self.name(SO_TIMESTAMP, SO_TIMESTAMP_NEW), 1000),
            };
            // As on Linux, what came before the option was set gets the time of reading.
            let time = Some(stamp.software).filter(|&time| time != 0);
            let time = encode(time.unwrap_or_else(clock::wall), unit);
            writer.put(SOL_SOCKET, name, time.as_flattened());
        }
        let shown = |flag, time| if self.contains(flag) { time } else { 0 };
        let times = [
            shown(Self::SOFTWARE, stamp.software),
            0,
            shown(Self::RAW_HARDWARE, stamp.hardware),
        ];
        if times != [0; 3] {
            let name = self.name(SO_TIMESTAMPING, SO_TIMESTAMPING_NEW);
            let times = times.map(|time| encode(time, 1));
            writer.put(SOL_SOCKET, name, times.as_flattened().as_flattened());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use sidewire_sys::ancillary;

    /// The seconds of the three times in `struct scm_timestamping`.
    fn reported(request: Request, [software, hardware]: [u64; 2]) -> Option<Vec<u64>> {
        let mut room = [0; 64];
        let stamp = Stamp {
            software: software * NANOSECONDS,
            hardware: hardware * NANOSECONDS,
            earliest: 0,
        };
        request.report_arrival(stamp, &mut Writer::new(&mut room));
        let (_, _, data) = ancillary::read(&room).next()??;
        let words = data.as_chunks().0.iter().step_by(2);
        Some(words.map(|&word| u64::from_ne_bytes(word)).collect())
    }

    #[test]
    fn each_clock_has_its_own_place_and_neither_stands_in_for_the_other() {
        let (software, hardware) = (Request::SOFTWARE, Request::RAW_HARDWARE);
        assert_eq!(reported(software | hardware, [1, 2]), Some(vec![1, 0, 2]));
        assert_eq!(reported(software | hardware, [1, 0]), Some(vec![1, 0, 0]));
        assert_eq!(reported(hardware, [1, 2]), Some(vec![0, 0, 2]));
        assert_eq!(reported(hardware, [1, 0]), None);
        assert_eq!(reported(software, [0, 2]), None);
        assert_eq!(reported(hardware | Request::RX_FILTER, [1, 2]), None);
    }
}
