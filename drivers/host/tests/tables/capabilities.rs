use rustix::io::Errno;
use rustix::thread::{self, CapabilitySet};
use sidewire_host::capabilities;

use crate::{address, near_host};

#[test]
fn a_dropped_capability_is_missed_and_the_tables_stay_readable() {
    let (lab, host) = near_host();
    assert!(capabilities().net_admin && capabilities().net_raw);
    let mut sets = thread::capabilities(None).unwrap();
    sets.effective = CapabilitySet::NET_RAW;
    thread::set_capabilities(None, sets).unwrap();

    let held = capabilities();
    assert!(held.net_raw && !held.net_admin && !held.bpf && !held.ipc_lock);
    let (interface, far) = (lab.near.interface().index, address("198.18.0.2"));
    assert_eq!(host.neighbour(interface, far), Ok(None));
    assert_eq!(host.use_neighbour(interface, far), Err(Errno::PERM));
}
