//! The report for a person.

use std::fmt::{self, Display, Formatter};

use super::report::{Check, DriverReport, InterfaceReport, Report, Status};

/// The columns of a row: a verdict, a subject, and then its detail.
const VERDICT: usize = 9;
const SUBJECT: usize = 15;

impl Display for Report {
    fn fmt(&self, out: &mut Formatter<'_>) -> fmt::Result {
        writeln!(out, "This host")?;
        self.checks
            .iter()
            .try_for_each(|check| write_check(out, check))?;
        for interface in &self.interfaces {
            write_interface(out, interface)?;
        }
        let Some(problem) = &self.problem else {
            let served = self.interfaces.iter().filter_map(|interface| {
                Some(format!("{} ({})", interface.name, interface.driver?))
            });
            let served = served.collect::<Vec<_>>().join(", ");
            return writeln!(out, "\nsidewire can accelerate {served}.");
        };
        let subject = match self.has_shared_memory() {
            true => "Only TCP between programs on this host",
            false => "Nothing",
        };
        writeln!(out, "\n{subject} can be accelerated: {}.", problem.cause)?;
        problem
            .fix
            .iter()
            .try_for_each(|fix| writeln!(out, "Fix: {fix}."))
    }
}

fn write_check(out: &mut Formatter<'_>, Check { name, finding }: &Check) -> fmt::Result {
    let verdict = match finding.status {
        Status::Ok => "ok",
        Status::Note => "note",
        Status::Warning => "WARNING",
    };
    let subject = match *name {
        "af_xdp" => "AF_XDP".into(),
        "ipsec" => "IPsec".into(),
        name => name.replace('_', " ").replace("rdma", "RDMA"),
    };
    write_row(out, verdict, &subject, &finding.detail, &finding.fix)
}

fn write_interface(out: &mut Formatter<'_>, interface: &InterfaceReport) -> fmt::Result {
    let InterfaceReport {
        name, kind, mtu, ..
    } = interface;
    let address = interface.addresses.first();
    let address = address
        .map(|address| format!(", {address}"))
        .unwrap_or_default();
    let carrier = interface.driver.unwrap_or("left to the kernel");
    writeln!(out, "\n{name} ({kind}, MTU {mtu}{address}): {carrier}")?;
    if let Some(problem) = &interface.problem {
        write_row(out, "note", name, &problem.cause, &problem.fix)?;
    }
    for driver in &interface.drivers {
        write_driver(out, driver, interface.driver == Some(driver.name))?;
    }
    Ok(())
}

fn write_driver(out: &mut Formatter<'_>, driver: &DriverReport, chosen: bool) -> fmt::Result {
    let name = driver.name;
    match &driver.problem {
        Some(problem) => {
            let verdict = if driver.available { "possible" } else { "no" };
            write_row(out, verdict, name, &problem.cause, &problem.fix)
        }
        None if chosen => write_row(out, "chosen", name, "the best one available", &None),
        None => write_row(
            out,
            "possible",
            name,
            &format!("with --driver {name}"),
            &None,
        ),
    }
}

fn write_row(
    out: &mut Formatter<'_>,
    verdict: &str,
    subject: &str,
    detail: &str,
    fix: &Option<String>,
) -> fmt::Result {
    writeln!(out, "  {verdict:VERDICT$}{subject:SUBJECT$} {detail}")?;
    fix.iter()
        .try_for_each(|fix| writeln!(out, "  {:VERDICT$}{:SUBJECT$} fix: {fix}", "", ""))
}
