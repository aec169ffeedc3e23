//! The rows of a run, as Markdown tables and as files.

use std::fs;
use std::path::{Path, PathBuf};

use serde_json::{Value, json};
use sidewire_lab::echo::Latencies;

use super::{Benchmark, Row, plot};
use crate::Result;

/// What one benchmark found.
#[derive(Default)]
pub(crate) struct Report {
    rows: Vec<Row>,
    /// The end of each one's name, and its text.
    files: Vec<(String, String)>,
}

impl Report {
    pub(crate) fn add(&mut self, row: Row) {
        self.rows.push(row);
    }

    /// Draws each series from its median to its tail, in the file `BENCHMARK-NAME.svg`.
    pub(crate) fn plot_percentiles(
        &mut self,
        name: &str,
        title: &str,
        series: &[(String, Latencies)],
    ) {
        let plot = plot::percentiles(title, series);
        self.attach(&format!("{name}.svg"), plot.to_string());
    }

    /// Has the file `BENCHMARK-NAME` written beside the plots.
    pub(crate) fn attach(&mut self, name: &str, text: String) {
        self.files.push((name.into(), text));
    }

    fn table(&self) -> String {
        let mut lines = vec![Row::HEADINGS.map(String::from)];
        lines.extend(self.rows.iter().map(Row::cells));
        let width = |column: usize| lines.iter().map(|line| line[column].chars().count()).max();
        let widths = std::array::from_fn(|column| width(column).unwrap_or(0));
        lines.insert(1, widths.map(|width| "-".repeat(width)));
        let show = |line: &[String; 6]| {
            let cells = line.iter().zip(widths);
            let cells = cells.map(|(cell, width)| format!("| {cell:width$} "));
            cells.collect::<String>() + "|\n"
        };
        lines.iter().map(show).collect()
    }
}

/// A run's folder. It is complete after each benchmark, so a run cut short loses only the last.
pub(crate) struct Results {
    folder: PathBuf,
    conditions: Value,
    rows: Vec<Value>,
    met: usize,
    missed: usize,
}

impl Results {
    pub(crate) fn new(folder: &Path, conditions: Value) -> Result<Self> {
        fs::create_dir_all(folder).map_err(|error| {
            let folder = folder.display();
            format!("cannot make {folder}: {error}; name another folder with --out")
        })?;
        Ok(Self {
            folder: folder.into(),
            conditions,
            rows: Vec::new(),
            met: 0,
            missed: 0,
        })
    }

    /// Prints the benchmark's table, and writes its plots and all rows so far.
    pub(crate) fn publish(&mut self, benchmark: &Benchmark, report: Report) -> Result<()> {
        let Benchmark { name, title, .. } = benchmark;
        print!("\n## {title} (`{name}`)\n\n{}", report.table());
        for row in &report.rows {
            let mut value = row.json();
            value["benchmark"] = json!(name);
            self.rows.push(value);
            self.met += usize::from(row.met() == Some(true));
            self.missed += usize::from(row.met() == Some(false));
        }
        if let Some(plot) = plot::targets(title, &report.rows) {
            self.write(&format!("{name}.svg"), plot.to_string())?;
        }
        for (part, text) in report.files {
            self.write(&format!("{name}-{part}"), text)?;
        }
        let all = json!({ "conditions": self.conditions, "rows": self.rows });
        self.write("results.json", format!("{all:#}"))
    }

    /// How many targets were met, and how many missed.
    pub(crate) fn tally(&self) -> (usize, usize) {
        (self.met, self.missed)
    }

    fn write(&self, name: &str, text: String) -> Result<()> {
        let path = self.folder.join(name);
        let written = fs::write(&path, text + "\n");
        Ok(written.map_err(|error| format!("cannot write {}: {error}", path.display()))?)
    }
}
