//! The stack on a virtual clock.

mod bursts;
mod closing;
mod datagrams;
mod express;
mod garbage;
mod groups;
mod hand_over;
mod icmp;
mod listening;
mod memory;
mod migration;
mod opening;
mod options;
mod orders;
mod receiving;
mod recovery;
mod sending;
mod settings;
mod simulation;
mod smoltcp_defects;
mod stamps;
mod unwelcome;
mod urgent;
