//! Dependencies point one way. Cargo sees to that between crates, and these tests between modules.
//! A module includes the ones that are nested in it.

mod modules;

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use modules::{Crate, Segments};
use petgraph::algo::tarjan_scc;
use petgraph::graphmap::DiGraphMap;
use serde_json::Value;

/// The root of each library and program in the workspace.
fn roots() -> Vec<PathBuf> {
    let mut cargo = Command::new(env!("CARGO"));
    cargo.args(["metadata", "--no-deps", "--offline", "--format-version=1"]);
    let metadata: Value = serde_json::from_slice(&cargo.output().unwrap().stdout).unwrap();
    let list = |value: &Value| value.as_array().unwrap().clone();
    let is_product = |it: &Value| matches!(it["kind"][0].as_str(), Some("lib" | "cdylib" | "bin"));
    let packages = list(&metadata["packages"]);
    let targets = packages.iter().flat_map(|it| list(&it["targets"]));
    (targets.filter(is_product))
        .map(|it| it["src_path"].as_str().unwrap().into())
        .collect()
}

/// Each import that is part of a circle between modules of one parent.
fn circles(all: &Crate) -> Vec<String> {
    let mut imports = BTreeMap::<(Segments, Segments), String>::new();
    for (from, module) in &all.0 {
        for path in &module.mentions {
            let to = all.resolve(from, path);
            if let Some(fork) = from.iter().zip(&to).position(|(from, to)| from != to) {
                let example = format!("{} uses {}", from.join("::"), path.join("::"));
                imports.insert((from[..=fork].to_vec(), to[..=fork].to_vec()), example);
            }
        }
    }
    let graph: DiGraphMap<_, ()> = imports.keys().map(|(from, to)| (from, to)).collect();
    let knots = tarjan_scc(&graph);
    let is_tied = |from, to| (knots.iter()).any(|it| it.contains(&from) && it.contains(&to));
    let tied = imports.iter().filter(|((from, to), _)| is_tied(from, to));
    tied.map(|(_, example)| example.clone()).collect()
}

/// Methods that are added from outside their type's module. A call of one needs no import, so it
/// could close a circle unseen.
fn stray_methods(all: &Crate) -> Vec<String> {
    let mut strays = Vec::new();
    for (from, module) in &all.0 {
        for path in &module.extends {
            let home = all.resolve(from, path);
            if !from.starts_with(&home) {
                strays.push(format!("{} extends {}", from.join("::"), path.join("::")));
            }
        }
    }
    strays
}

fn assert_none(faults: fn(&Crate) -> Vec<String>) {
    let in_crate = |root: PathBuf| {
        let found = faults(&Crate::read(&root)).into_iter();
        found.map(move |fault| format!("{}: {fault}\n", root.display()))
    };
    let found: String = roots().into_iter().flat_map(in_crate).collect();
    assert!(found.is_empty(), "\n{found}");
}

#[test]
fn no_imports_run_in_a_circle() {
    assert_none(circles);
}

#[test]
fn methods_stay_in_their_types_module() {
    assert_none(stray_methods);
}

/// A type that has anything to guard keeps all its fields private. These two only bundle parts that
/// guard themselves, which callers borrow several at once.
#[test]
fn the_librarys_types_are_closed_or_plain_records() {
    let is_library = |root: &PathBuf| root.iter().any(|it| it == "preload");
    let crates = roots().into_iter().filter(is_library);
    let modules = crates.flat_map(|root| Crate::read(&root).0.into_values());
    let mut found: Vec<String> = modules.flat_map(|it| it.half_open).collect();
    found.sort();
    assert_eq!(found, ["Engine", "Shard"]);
}

#[test]
fn both_faults_are_found_behind_a_re_export() {
    let folder = tempfile::tempdir().unwrap();
    let root = Path::join(folder.path(), "lib.rs");
    let source = "
        pub use low::inner::Thing;
        mod low { pub mod inner { pub struct Thing; fn f() { m!(crate::high::g()); } } }
        mod high { use crate::Thing; impl Thing {} pub fn g() {} }
        mod apart { use crate::high::g; }
    ";
    fs::write(&root, source).unwrap();
    let all = Crate::read(&root);
    let circle = ["high uses crate::Thing", "low::inner uses crate::high::g"];
    assert_eq!(circles(&all), circle);
    assert_eq!(stray_methods(&all), ["high extends Thing"]);
}
