//! Writing captured frames as pcapng.

use std::io::{self, Write};
use std::time::SystemTime;

use pcap_file::DataLink;
use pcap_file::pcapng::blocks::enhanced_packet::{EnhancedPacketBlock, EnhancedPacketOption};
use pcap_file::pcapng::blocks::interface_description::{
    InterfaceDescriptionBlock, InterfaceDescriptionOption, InterfaceTsResolution,
};
use pcap_file::pcapng::blocks::interface_statistics::{
    InterfaceStatisticsBlock, InterfaceStatisticsOption,
};
use pcap_file::pcapng::{PcapNgBlock, PcapNgWriter};
use sidewire_control::view::{Direction, Frame};

/// tcpdump's own, and more than any frame.
const SNAPSHOT_LENGTH: u32 = 262_144;
const INBOUND: u32 = 1;
const OUTBOUND: u32 = 2;

pub(super) struct Pcapng<W> {
    /// Blocks gather in memory, so that an error in writing them is seen as what it is.
    blocks: PcapNgWriter<Vec<u8>>,
    output: W,
    interfaces: Vec<String>,
    dropped: u64,
    frames: u64,
}

impl<W: Write> Pcapng<W> {
    pub(super) fn new(output: W) -> io::Result<Self> {
        Ok(Self {
            blocks: PcapNgWriter::new(Vec::new()).map_err(io::Error::other)?,
            output,
            interfaces: Vec::new(),
            dropped: 0,
            frames: 0,
        })
    }

    pub(super) fn frames(&self) -> u64 {
        self.frames
    }

    /// Its number in the file, where it is described at its first use.
    pub(super) fn interface(&mut self, name: &str) -> io::Result<u32> {
        if let Some(known) = self.interfaces.iter().position(|known| known == name) {
            return Ok(known as u32);
        }
        self.add(InterfaceDescriptionBlock {
            linktype: DataLink::ETHERNET,
            snaplen: SNAPSHOT_LENGTH,
            options: vec![
                InterfaceDescriptionOption::IfName(name.into()),
                InterfaceDescriptionOption::IfTsResol(InterfaceTsResolution::NANO),
            ],
        })?;
        self.interfaces.push(name.into());
        Ok(self.interfaces.len() as u32 - 1)
    }

    pub(super) fn frame(&mut self, frame: Frame<'_>) -> io::Result<()> {
        let mut options = vec![EnhancedPacketOption::Flags(match frame.direction {
            Direction::Received => INBOUND,
            Direction::Sent => OUTBOUND,
        })];
        if let gap @ 1.. = frame.dropped.saturating_sub(self.dropped) {
            options.push(EnhancedPacketOption::DropCount(gap));
        }
        (self.dropped, self.frames) = (frame.dropped, self.frames + 1);
        let interface_id = self.interface(frame.interface)?;
        self.add(EnhancedPacketBlock {
            interface_id,
            timestamp: frame.time,
            original_len: frame.bytes.len() as u32,
            data: frame.bytes.into(),
            options,
        })
    }

    /// Records how many captures were dropped in all, under the first interface.
    pub(super) fn finish(&mut self, dropped: u64) -> io::Result<()> {
        if !self.interfaces.is_empty() {
            self.add(InterfaceStatisticsBlock {
                interface_id: 0,
                timestamp: SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default(),
                options: vec![InterfaceStatisticsOption::IsbOsDrop(dropped)],
            })?;
        }
        self.flush()
    }

    pub(super) fn flush(&mut self) -> io::Result<()> {
        self.output.write_all(self.blocks.get_mut())?;
        self.blocks.get_mut().clear();
        self.output.flush()
    }

    fn add<'a>(&mut self, block: impl PcapNgBlock<'a>) -> io::Result<()> {
        let written = self.blocks.write_pcapng_block(block);
        written.map(drop).map_err(io::Error::other)
    }
}
