//! A smoke run of every benchmark. Its times mean nothing; its counts do.

use std::fs;
use std::process::Command;
use std::time::Duration;

use serde_json::Value;
use sidewire_tests::{Finished, Program, counting_library, drivers, product};

/// Only there to end a hang.
const LIMIT: Duration = Duration::from_secs(600);

fn bench(arguments: &[&str]) -> Finished {
    let mut bench = Command::new(env!("CARGO_BIN_EXE_sidewire-bench"));
    bench
        .args(arguments)
        .env("TEST_PRODUCT_DIR", product().command.parent().unwrap())
        .env("TEST_COUNTING_LIBRARY", counting_library());
    Program::start_here(&mut bench).finish_within(LIMIT)
}

#[test]
fn every_benchmark_yields_rows_and_the_echo_path_never_allocates() {
    let folder = tempfile::tempdir().unwrap();
    let run = bench(&["--smoke", "--out", folder.path().to_str().unwrap()]);
    assert!(run.status.success(), "{}", run.stderr);
    let read = |name| fs::read_to_string(folder.path().join(name)).unwrap();
    let results: Value = serde_json::from_str(&read("results.json")).unwrap();
    let rows = results["rows"].as_array().unwrap();

    for name in bench(&["--list"]).stdout.lines() {
        assert!(rows.iter().any(|row| row["benchmark"] == name), "{name}");
    }
    for row in rows {
        assert!(row["figure"].is_number(), "{row}");
        assert!(run.stdout.contains(row["measure"].as_str().unwrap()));
    }
    let allocations = rows.iter().filter(|row| row["unit"] == "allocations");
    let counts: Vec<_> = allocations.map(|row| row["figure"].as_f64()).collect();
    assert_eq!(counts, [Some(0.0); 2].repeat(drivers().len()));
    let is_ring_memory = |row: &&Value| row["driver"] == "ring" && row["unit"] == "KiB";
    let idle_ring = rows.iter().find(is_ring_memory).unwrap();
    assert!(idle_ring["figure"].as_f64() > Some(0.0), "{idle_ring}");
    assert!(read("round-trip-tcp.svg").contains("<polyline"));
    assert!(read("round-trip.svg").contains("TCP p50"));
}

#[test]
fn an_unknown_name_is_refused_with_the_known_ones() {
    let run = bench(&["roundtrip"]);
    assert!(!run.status.success());
    assert!(run.stderr.contains("round-trip"), "{}", run.stderr);
}
