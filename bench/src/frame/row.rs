//! One published figure, and its target.

use std::fmt;

use serde_json::{Value, json};

use super::Rounds;

/// What follows a number, in the table and in the JSON.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Unit(pub(crate) &'static str);

impl Unit {
    pub(crate) const RATIO: Self = Self("×");
    pub(crate) const MICROSECONDS: Self = Self("µs");

    /// With three significant digits, or all those before the point.
    pub(super) fn show(self, value: f64) -> String {
        let decimals = match value.abs() {
            size if size >= 100.0 || (size.fract() == 0.0 && self != Self::RATIO) => 0,
            10.0.. => 1,
            0.1.. => 2,
            _ => 3,
        };
        let space = if self == Self::RATIO { "" } else { " " };
        let text = format!("{value:.decimals$}{space}{}", self.0);
        text.trim_end().into()
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Row {
    pub(super) measure: String,
    pub(super) driver: String,
    pub(super) figure: f64,
    pub(super) unit: Unit,
    pub(super) target: Option<Target>,
    sides: Option<Sides>,
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Target {
    AtMost(f64),
    AtLeast(f64),
}

/// What a ratio compares: each side's median over the rounds.
#[derive(Clone, Copy, Debug)]
struct Sides {
    ours: f64,
    baseline: f64,
    unit: Unit,
}

impl Row {
    /// `driver` is `kernel` for a figure of Linux's, and `none` where no device takes part.
    pub(crate) fn new(measure: impl Into<String>, driver: &str, figure: f64, unit: Unit) -> Self {
        Self {
            measure: measure.into(),
            driver: driver.into(),
            figure,
            unit,
            target: None,
            sides: None,
        }
    }

    /// The median of the rounds' ratios. `figure` gives a turn's, in `unit`.
    pub(crate) fn ratio<T>(
        measure: impl Into<String>,
        driver: &str,
        [ours, baseline]: [&Rounds<T>; 2],
        unit: Unit,
        figure: impl Fn(&T) -> f64,
    ) -> Self {
        Self {
            sides: Some(Sides {
                ours: ours.median(&figure),
                baseline: baseline.median(&figure),
                unit,
            }),
            ..Self::new(measure, driver, ours.ratio(baseline, &figure), Unit::RATIO)
        }
    }

    pub(crate) fn at_most(mut self, limit: f64) -> Self {
        self.target = Some(Target::AtMost(limit));
        self
    }

    pub(crate) fn at_least(mut self, limit: f64) -> Self {
        self.target = Some(Target::AtLeast(limit));
        self
    }

    /// `None` if it has no target.
    pub(super) fn met(&self) -> Option<bool> {
        self.target.map(|target| match target {
            Target::AtMost(limit) => self.figure <= limit,
            Target::AtLeast(limit) => self.figure >= limit,
        })
    }

    pub(super) const HEADINGS: [&str; 6] = [
        "Measure", "Driver", "Figure", "Compares", "Target", "Result",
    ];

    pub(super) fn cells(&self) -> [String; 6] {
        let target = |target: Target| format!("{target} {}", self.unit.show(target.limit()));
        let result = |met| if met { "met" } else { "**missed**" };
        [
            self.measure.clone(),
            self.driver.clone(),
            self.unit.show(self.figure),
            self.sides.map(|it| it.to_string()).unwrap_or_default(),
            self.target.map(target).unwrap_or_default(),
            self.met().map(result).unwrap_or_default().into(),
        ]
    }

    pub(super) fn json(&self) -> Value {
        let target = self.target.map(|target| match target {
            Target::AtMost(limit) => json!({ "at_most": limit }),
            Target::AtLeast(limit) => json!({ "at_least": limit }),
        });
        let compares = self.sides.map(
            |sides| json!({ "ours": sides.ours, "baseline": sides.baseline, "unit": sides.unit.0 }),
        );
        json!({
            "measure": self.measure,
            "driver": self.driver,
            "figure": self.figure,
            "unit": self.unit.0,
            "compares": compares,
            "target": target,
            "met": self.met(),
        })
    }
}

impl Target {
    pub(super) fn limit(self) -> f64 {
        let (Self::AtMost(limit) | Self::AtLeast(limit)) = self;
        limit
    }
}

impl fmt::Display for Target {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(match self {
            Self::AtMost(_) => "≤",
            Self::AtLeast(_) => "≥",
        })
    }
}

impl fmt::Display for Sides {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (ours, baseline) = (Unit("").show(self.ours), self.unit.show(self.baseline));
        write!(formatter, "{ours} to {baseline}")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_target_includes_its_limit_and_no_target_is_met_by_a_failed_measurement() {
        let row = |figure| Row::new("", "", figure, Unit::RATIO);
        let met = |figure| [row(figure).at_most(1.0), row(figure).at_least(1.0)].map(|it| it.met());
        assert_eq!(met(0.9), [Some(true), Some(false)]);
        assert_eq!(met(1.0), [Some(true), Some(true)]);
        assert_eq!(met(1.1), [Some(false), Some(true)]);
        assert_eq!(met(f64::NAN), [Some(false), Some(false)]);
        assert_eq!(row(1.0).met(), None);
    }
}
