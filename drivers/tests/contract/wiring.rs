//! The link that each driver needs between the two hosts.

use std::env;
use std::io::{PipeWriter, pipe};
use std::os::fd::AsFd;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::mpsc;
use std::thread::{self, JoinHandle};

use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};
use sidewire_drivers::{DriverKind, Gateway, GatewayOptions};
use sidewire_lab::Lab;

pub(crate) fn connect(kind: DriverKind) -> (Lab, Option<RunningGateway>) {
    if kind == DriverKind::Ud {
        return through_gateway();
    }
    let ports = env::var("TEST_PORTS").unwrap_or_default();
    let lab = ports
        .split_once(',')
        .map_or_else(Lab::new, |(near, far)| Lab::on_ports(near, far));
    (lab.unwrap(), None)
}

/// It stops when this is dropped.
pub(crate) struct RunningGateway(Option<(PipeWriter, JoinHandle<()>)>);

/// The gateway's two TAP devices stand in for the ends of a cable.
fn through_gateway() -> (Lab, Option<RunningGateway>) {
    static GATEWAYS: AtomicU32 = AtomicU32::new(0);
    let name = format!(
        "{:x}-{}",
        std::process::id(),
        GATEWAYS.fetch_add(1, Ordering::Relaxed)
    );
    let options = GatewayOptions {
        device: env::var("TEST_RDMA_DEVICE").ok(),
        interface: format!("n{name}"),
        wire: format!("f{name}"),
        mtu: None,
    };
    let mut gateway = Gateway::open(&options).unwrap();
    let lab = Lab::on_ports(&options.interface, &options.wire).unwrap();
    let near = lab.near.namespace().try_clone_to_owned().unwrap();
    let ((stop, stopper), (ready, listening)) = (pipe().unwrap(), mpsc::channel());
    let thread = thread::spawn(move || {
        move_into_link_name_space(near.as_fd(), Some(LinkNameSpaceType::Network)).unwrap();
        ready.send(gateway.listen()).unwrap();
        if let Err(error) = gateway.serve(stop.as_fd()) {
            eprintln!("the gateway ended: {error}");
        }
    });
    listening.recv().unwrap().unwrap();
    (lab, Some(RunningGateway(Some((stopper, thread)))))
}

impl Drop for RunningGateway {
    fn drop(&mut self) {
        if let Some((stopper, thread)) = self.0.take() {
            drop(stopper);
            thread.join().unwrap();
        }
    }
}
