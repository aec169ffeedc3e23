//! Numbers as a person reads them.

/// Three digits at most, and a prefix.
pub(super) fn scaled(number: f64) -> String {
    let (mut number, mut prefixes) = (number, ["", "k", "M", "G", "T"].as_slice());
    while number >= 999.5 && prefixes.len() > 1 {
        (number, prefixes) = (number / 1000.0, &prefixes[1..]);
    }
    let decimals = usize::from(number > 0.0 && number < 9.95);
    format!("{number:.decimals$}{}", prefixes[0])
}

pub(super) fn microseconds(time: u64) -> String {
    match time {
        0 => "-".into(),
        1..1000 => format!("{time} µs"),
        _ => format!("{:.1} ms", time as f64 / 1e3),
    }
}

pub(super) fn age(seconds: u64) -> String {
    match seconds {
        ..120 => format!("{seconds} s ago"),
        120..7200 => format!("{} min ago", seconds / 60),
        _ => format!("{} h ago", seconds / 3600),
    }
}

/// `count` with its noun, which takes an s.
pub(super) fn counted(count: u64, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

pub(super) fn or_dash(value: Option<impl ToString>) -> String {
    value.map_or("-".into(), |value| value.to_string())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rate_keeps_to_three_digits() {
        let rates = [0.0, 0.5, 9.96, 999.4, 999.6, 12_345.0, 2.5e9].map(scaled);
        assert_eq!(rates, ["0", "0.5", "10", "999", "1.0k", "12k", "2.5G"]);
    }
}
