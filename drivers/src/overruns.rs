//! A NIC's count of the frames that found no buffer. Reading it is a command to the NIC's firmware,
//! which can take milliseconds, so it is named here and can be read by another process.

use crate::sysfs;

/// The kernel counts for the whole port, so other programs' drops are included.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PortOverruns {
    pub device: String,
    pub port: u8,
    /// What it read when the driver was opened.
    pub before: u64,
}

impl PortOverruns {
    /// `None` if the device publishes no such count.
    pub(crate) fn start(device: &str, port: u8) -> Option<Self> {
        let before = total(sysfs::DEVICES, device, port)?;
        let device = device.to_owned();
        Some(Self {
            device,
            port,
            before,
        })
    }

    /// Since the driver was opened.
    pub fn read(&self) -> u64 {
        self.read_under(sysfs::DEVICES)
    }

    fn read_under(&self, devices: &str) -> u64 {
        let now = total(devices, &self.device, self.port);
        now.map_or(0, |now| now.saturating_sub(self.before))
    }
}

/// The device's name may come from another user's process.
pub(crate) fn total(devices: &str, device: &str, port: u8) -> Option<u64> {
    let path = format!("{devices}/{device}/ports/{port}/hw_counters/out_of_buffer");
    (!device.contains('/')).then(|| sysfs::number(&path))?
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn the_count_starts_at_the_opening_and_only_a_devices_file_is_read() {
        let root = tempfile::tempdir().unwrap();
        let folder = root.path().join("mlx5_0/ports/1/hw_counters");
        fs::create_dir_all(&folder).unwrap();
        fs::write(folder.join("out_of_buffer"), "47\n").unwrap();
        let read = |device: &str, port| {
            let (device, before) = (device.into(), 40);
            PortOverruns {
                device,
                port,
                before,
            }
            .read_under(root.path().to_str().unwrap())
        };
        assert_eq!([read("mlx5_0", 1), read("mlx5_0", 2)], [7, 0]);
        assert_eq!(read("mlx5_0/../mlx5_0", 1), 0);
    }
}
