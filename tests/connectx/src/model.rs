//! The ways in which one adapter, or its host, differs from another.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Model {
    pub chip: Chip,
    /// A ConnectX-4 wants the first 18 bytes of each frame in its descriptor. Later ones do not.
    pub needs_inline_headers: bool,
    pub clocks: Clocks,
    /// It advertises segmentation offload, and then refuses a queue pair that asks for it.
    pub refuses_segmentation: bool,
    /// As on Azure, the RDMA device is that of an interface below the one with the addresses.
    pub is_below_the_interface: bool,
}

/// What completions can be stamped with.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Clocks {
    Cycles,
    /// Seconds and nanoseconds.
    RealTime,
    /// PTP has set the real-time clock through another port, so the page for cycles is a second off.
    Both,
}

/// Which provider takes the device. Only `libmlx5` gets as far as a queue pair.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Chip {
    ConnectX5,
    ConnectX3,
    Broadcom,
}

impl Default for Model {
    fn default() -> Self {
        Self {
            chip: Chip::ConnectX5,
            needs_inline_headers: false,
            clocks: Clocks::Cycles,
            refuses_segmentation: false,
            is_below_the_interface: false,
        }
    }
}

impl Chip {
    /// The PCI vendor and device.
    pub(crate) fn identity(self) -> [u32; 2] {
        match self {
            Self::ConnectX5 => [0x15b3, 0x1017],
            Self::ConnectX3 => [0x15b3, 0x1003],
            Self::Broadcom => [0x14e4, 0x16d7],
        }
    }

    pub(crate) fn kernel_module(self) -> &'static str {
        match self {
            Self::ConnectX5 => "mlx5_core",
            Self::ConnectX3 => "mlx4_core",
            Self::Broadcom => "bnxt_en",
        }
    }
}
