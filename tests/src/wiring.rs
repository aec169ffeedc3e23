//! What the suites run over: a veth pair, or two cabled ports.

use std::env;

use sidewire_lab::Lab;

use crate::product;

/// Two ports of this machine, as `NEAR,FAR`.
const PORTS: &str = "TEST_PORTS";
/// The drivers to run on, separated by commas.
const DRIVERS: &str = "TEST_DRIVERS";

/// A fresh lab, once the product is built.
pub fn lab() -> Lab {
    product();
    let lab = match env::var(PORTS) {
        Ok(ports) => match ports.split_once(',') {
            Some((near, far)) => Lab::on_ports(near, far),
            None => panic!("{PORTS} cannot be {ports:?}; name two ports, as in ens1f0,ens1f1"),
        },
        Err(_) => Lab::new(),
    };
    lab.unwrap_or_else(|error| panic!("{error}"))
}

/// If so, there can be only one lab at a time.
pub fn uses_real_ports() -> bool {
    env::var(PORTS).is_ok()
}

/// The drivers that the end-to-end tests and the benchmarks cover.
pub fn drivers() -> Vec<String> {
    let names = env::var(DRIVERS).unwrap_or("softnic,xdp".into());
    names.split_terminator(',').map(str::to_owned).collect()
}
