//! Reports in Prometheus's text format. No series is for a single socket, which would leave the
//! database a new one for each connection.

use std::collections::BTreeMap;
use std::fmt::{self, Display, Formatter};

use sidewire_control::view::{Device, Protocol, Socket, Totals};

use super::collect::Report;
use super::{rings, text};

/// By name, since the samples of a metric must stand together.
#[derive(Default)]
pub(super) struct Metrics(BTreeMap<String, Metric>);

struct Metric {
    help: String,
    samples: Vec<(String, u64)>,
}

fn with(labels: &str, name: &str, value: &str) -> String {
    let value = value.replace('\\', r"\\").replace('"', "\\\"");
    format!("{labels},{name}=\"{}\"", value.replace('\n', r"\n"))
}

impl Metrics {
    pub(super) fn of(reports: &[Report]) -> Self {
        let mut metrics = Self::default();
        reports
            .iter()
            .for_each(|report| metrics.add_process(report));
        metrics
    }

    fn add(&mut self, name: &str, help: &str, labels: &str, value: u64) {
        let name = name.replace(|letter: char| !letter.is_ascii_alphanumeric(), "_");
        let metric = self.0.entry(name).or_insert_with(|| Metric {
            help: text_of(help),
            samples: Vec::new(),
        });
        metric.samples.push((labels.into(), value));
    }

    fn add_each(&mut self, name: &str, help: &str, labels: &str, label: &str, totals: &Totals) {
        for (key, &count) in totals {
            self.add(name, help, &with(labels, label, key), count);
        }
    }

    fn add_process(&mut self, report: &Report) {
        let labels = with(
            &format!("pid=\"{}\"", report.pid),
            "command",
            &report.command,
        );
        let summary = &report.summary;
        for (name, &count) in &summary.counters {
            let help = format!("Of accelerated sockets: {name}");
            self.add(&format!("{name}_total"), &help, &labels, count);
        }
        self.add(
            "stacks",
            "Stacks that the process has",
            &labels,
            summary.stacks.into(),
        );
        let help = "Connections that are in shared memory";
        let count = rings::count(&report.sockets);
        self.add("ring_connections", help, &labels, count);
        let help = "Packets that the stack dropped";
        self.add_each("drops_total", help, &labels, "reason", &summary.drops);
        let help = "How often a limit was reached";
        self.add_each(
            "limits_reached_total",
            help,
            &labels,
            "limit",
            &summary.limits,
        );
        for device in &summary.devices {
            self.add_device(&labels, device);
        }
        for protocol in [Protocol::Tcp, Protocol::Udp] {
            for accelerated in [true, false] {
                let fits = |it: &&Socket| (it.protocol, it.accelerated) == (protocol, accelerated);
                let count = report.sockets.iter().filter(fits).count() as u64;
                let labels = with(&labels, "protocol", text::protocol(protocol));
                let labels = with(&labels, "accelerated", &accelerated.to_string());
                self.add("sockets", "Sockets that the process has", &labels, count);
            }
        }
    }

    fn add_device(&mut self, labels: &str, device: &Device) {
        let labels = with(labels, "interface", &device.interface);
        let labels = with(&labels, "driver", &device.driver);
        let help = "Whether the link is up and has a carrier";
        self.add("device_up", help, &labels, device.up.into());
        for (way, count) in [
            ("received", device.frames_received),
            ("sent", device.frames_sent),
        ] {
            let help = format!("Frames that the device has {way}");
            self.add(&format!("device_frames_{way}_total"), &help, &labels, count);
        }
        let help = "Frames that the device dropped";
        self.add_each("device_drops_total", help, &labels, "reason", &device.drops);
    }
}

/// The names of counters come from the process.
fn text_of(help: &str) -> String {
    help.replace(
        |letter: char| !letter.is_ascii_alphanumeric() && letter != ':',
        " ",
    )
}

impl Display for Metrics {
    fn fmt(&self, out: &mut Formatter<'_>) -> fmt::Result {
        for (name, Metric { help, samples }) in &self.0 {
            let kind = if name.ends_with("_total") {
                "counter"
            } else {
                "gauge"
            };
            writeln!(out, "# HELP sidewire_{name} {help}.")?;
            writeln!(out, "# TYPE sidewire_{name} {kind}")?;
            for (labels, value) in samples {
                writeln!(out, "sidewire_{name}{{{labels}}} {value}")?;
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use sidewire_control::view::Summary;

    use super::*;

    #[test]
    fn a_metric_is_declared_once_and_its_labels_are_escaped() {
        let reports = [(1, "a\"b\\\n"), (2, "c")].map(|(pid, command)| Report {
            pid,
            command: command.into(),
            sockets: Vec::new(),
            summary: Summary {
                counters: [("tail_probes".into(), 7)].into(),
                ..Summary::default()
            },
        });
        let expected = r#"# TYPE sidewire_tail_probes_total counter
sidewire_tail_probes_total{pid="1",command="a\"b\\\n"} 7
sidewire_tail_probes_total{pid="2",command="c"} 7
"#;
        let text = Metrics::of(&reports).to_string();
        assert!(text.ends_with(expected), "{text}");
    }
}
