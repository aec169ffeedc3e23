//! The variables of Onload (`EF_*`) and VMA (`VMA_*`). A few have a meaning here.

use std::time::Duration;
use std::{env, fmt};

use super::{Profile, Settings};

/// Set by the launcher to the names that it has reported as ignored, so that the library does not
/// report them again in every process.
pub const REPORTED_VARIABLE: &str = "SIDEWIRE_REPORTED";

const PREFIXES: [&str; 2] = ["EF_", "VMA_"];

struct Mapping {
    name: &'static str,
    accepted: &'static str,
    apply: fn(&mut Settings, &str) -> Option<()>,
}

/// Where two set the same thing, the later wins.
const MAPPINGS: [Mapping; 4] = [
    Mapping {
        name: "VMA_SPEC",
        accepted: "latency",
        apply: |settings, value| (value == "latency").then(|| settings.profile = Profile::Latency),
    },
    Mapping {
        name: "VMA_RX_POLL",
        accepted: "a number of polls, or -1",
        apply: set_spin,
    },
    Mapping {
        name: "EF_POLL_USEC",
        accepted: "a number of microseconds, or -1",
        apply: set_spin,
    },
    Mapping {
        name: "EF_NO_FAIL",
        accepted: "1 or 0",
        apply: |settings, value| super::switch(value).map(|lenient| settings.strict = !lenient),
    },
];

fn set_spin(settings: &mut Settings, value: &str) -> Option<()> {
    settings.spin = Some(match value {
        "-1" => Duration::MAX,
        number => Duration::from_micros(number.parse().ok()?),
    });
    Some(())
}

/// A variable of another stack's that has no effect.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Ignored {
    name: String,
    /// The values that would have had one.
    accepted: Option<&'static str>,
}

impl Ignored {
    pub fn name(&self) -> &str {
        &self.name
    }
}

impl fmt::Display for Ignored {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{} is ignored", self.name.escape_debug())?;
        match self.accepted {
            Some(accepted) => write!(formatter, " unless it is {accepted}"),
            None => formatter.write_str(": sidewire has no such setting"),
        }
    }
}

impl Settings {
    /// The defaults as other stacks' variables change them, and those of the variables that are
    /// ignored and that no launcher has reported.
    pub fn from_other_stacks() -> (Self, Vec<Ignored>) {
        let variables = env::vars_os().filter_map(|(name, value)| {
            let name = name.into_string().ok()?;
            let theirs = PREFIXES.iter().any(|prefix| name.starts_with(prefix));
            (theirs && !value.is_empty()).then(|| (name, value.to_string_lossy().into_owned()))
        });
        let (settings, mut ignored) = translate(variables.collect());
        let reported = env::var(REPORTED_VARIABLE).unwrap_or_default();
        ignored.retain(|variable| !reported.split(' ').any(|name| name == variable.name));
        (settings, ignored)
    }
}

fn translate(mut variables: Vec<(String, String)>) -> (Settings, Vec<Ignored>) {
    let rank = |name: &str| MAPPINGS.iter().position(|mapping| mapping.name == name);
    variables.sort_by_key(|(name, _)| rank(name));
    let (mut settings, mut ignored) = (Settings::default(), Vec::new());
    for (name, value) in variables {
        let mapping = rank(&name).map(|rank| &MAPPINGS[rank]);
        if mapping.is_none_or(|mapping| (mapping.apply)(&mut settings, &value).is_none()) {
            let accepted = mapping.map(|mapping| mapping.accepted);
            ignored.push(Ignored { name, accepted });
        }
    }
    (settings, ignored)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn given(variables: &str) -> (Settings, Vec<String>) {
        let pairs = variables.split(' ').filter_map(|pair| pair.split_once('='));
        let (settings, ignored) = translate(pairs.map(|(n, v)| (n.into(), v.into())).collect());
        (settings, ignored.iter().map(Ignored::to_string).collect())
    }

    #[test]
    fn spinning_follows_either_stack_and_onload_wins() {
        for (variables, spin) in [
            ("EF_POLL_USEC=70", Duration::from_micros(70)),
            ("EF_POLL_USEC=-1", Duration::MAX),
            ("VMA_SPEC=latency", Duration::MAX),
            ("VMA_RX_POLL=-1", Duration::MAX),
            ("VMA_RX_POLL=0 VMA_SPEC=latency", Duration::ZERO),
            ("EF_POLL_USEC=5 VMA_RX_POLL=9", Duration::from_micros(5)),
        ] {
            let (settings, ignored) = given(variables);
            assert_eq!((settings.spin(), ignored), (spin, vec![]), "{variables}");
        }
    }

    #[test]
    fn being_allowed_to_fail_is_being_strict() {
        assert!(given("EF_NO_FAIL=0").0.strict());
        assert!(!given("EF_NO_FAIL=1").0.strict());
    }

    #[test]
    fn the_rest_change_nothing_and_get_a_line_each() {
        let (settings, lines) = given("EF_RXQ_SIZE=4096 VMA_SPEC=multi_ring_latency");
        assert_eq!(settings, Settings::default());
        let expected = [
            "EF_RXQ_SIZE is ignored: sidewire has no such setting",
            "VMA_SPEC is ignored unless it is latency",
        ];
        assert_eq!(lines, expected);
    }

    #[test]
    fn the_manual_has_a_row_for_each_mapping() {
        for page in [
            include_str!("../../../../docs/migrating.md"),
            include_str!("../../../../docs/settings.md"),
        ] {
            for Mapping { name, .. } in MAPPINGS {
                assert!(page.contains(&format!("`{name}")), "{name}");
            }
        }
    }
}
