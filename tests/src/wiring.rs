//! What the suites run over: a veth pair, an emulated ConnectX, or two cabled ports.

use std::env;

use sidewire_connectx::Model;
use sidewire_lab::Lab;

use crate::product;

/// Two ports of this machine, as `NEAR,FAR`.
const PORTS: &str = "TEST_PORTS";
/// The drivers to run on, separated by commas.
const DRIVERS: &str = "TEST_DRIVERS";

/// A fresh lab for the first of the drivers, once the product is built.
pub fn lab() -> Lab {
    lab_for(&drivers()[0], Model::default())
}

/// Whether that driver's device is the emulated ConnectX.
pub fn is_emulated(driver: &str) -> bool {
    driver == "verbs" && !uses_real_ports()
}

/// The same for any driver, and the adapter that it gets if it [`is_emulated`].
pub fn lab_for(driver: &str, model: Model) -> Lab {
    product();
    if is_emulated(driver) {
        return sidewire_connectx::lab(model).0;
    }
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

/// The drivers that the benchmarks cover. Tests that need only one take the first.
pub fn drivers() -> Vec<String> {
    drivers_or("softnic,xdp")
}

/// Those that the end-to-end tests cover. The emulated ConnectX is no use for timing.
pub fn tested_drivers() -> Vec<String> {
    drivers_or("softnic,xdp,verbs")
}

fn drivers_or(default: &str) -> Vec<String> {
    let names = env::var(DRIVERS).unwrap_or(default.into());
    names.split_terminator(',').map(str::to_owned).collect()
}
