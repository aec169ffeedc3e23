//! Keeps `docs/settings.md` equal to the code.

use std::collections::{BTreeMap, BTreeSet};

use clap::{Arg, CommandFactory};
use sidewire_control::settings::{REPORTED_VARIABLE, Setting, WARNED_VARIABLE};

use crate::Command;

const PAGE: &str = include_str!("../../docs/settings.md");

/// The pieces of `text` that stand in backquotes.
fn quoted(text: &str) -> impl Iterator<Item = &str> {
    text.split('`').skip(1).step_by(2)
}

/// The rows of the tables under each heading that names a subcommand.
fn rows() -> BTreeMap<String, Vec<Vec<&'static str>>> {
    let sections = PAGE.split("\n## ").filter_map(|section| {
        let (name, text) = section.strip_prefix("`sidewire ")?.split_once('`')?;
        let rows = text.lines().filter_map(|line| line.strip_prefix('|'));
        let rows = rows.map(|row| row.split('|').map(str::trim).collect());
        Some((name.to_owned(), rows.collect()))
    });
    sections.collect()
}

fn spellings(argument: &Arg) -> impl Iterator<Item = String> {
    let short = argument.get_short().map(|letter| format!("-{letter}"));
    let long = argument.get_long().map(|name| format!("--{name}"));
    short.into_iter().chain(long)
}

fn flags_in_the_code() -> BTreeMap<String, BTreeSet<String>> {
    let command = Command::command();
    let shown = command.get_subcommands().filter(|it| !it.is_hide_set());
    let flags = shown.map(|subcommand| {
        let shown = subcommand.get_arguments().filter(|it| !it.is_hide_set());
        let name = subcommand.get_name().to_owned();
        (name, shown.flat_map(spellings).collect())
    });
    flags.collect()
}

#[test]
fn each_subcommand_has_a_section_with_a_row_for_each_flag() {
    let listed = rows().into_iter().map(|(name, rows)| {
        let words = rows.iter().flat_map(|row| quoted(row[0]));
        let flags = words.filter_map(|text| text.split(' ').next());
        let flags = flags.filter(|word| word.starts_with('-'));
        (name, flags.map(str::to_owned).collect())
    });
    assert_eq!(listed.collect::<BTreeMap<_, _>>(), flags_in_the_code());
}

#[test]
fn each_variable_stands_beside_its_flag() {
    let (rows, flags) = (&rows()["run"], &flags_in_the_code()["run"]);
    let listed: BTreeSet<_> = (rows.iter())
        .filter_map(|row| Some((quoted(row[1]).next()?, quoted(row[0]).next())))
        .collect();
    let settings = Setting::ALL.iter().map(|setting| {
        let flag = flags.get(&setting.flag()).map(String::as_str);
        (setting.variable(), flag)
    });
    assert_eq!(listed, settings.collect());
}

#[test]
fn no_variable_is_invented_or_left_out() {
    let words = PAGE.split(|letter: char| !letter.is_ascii_uppercase() && letter != '_');
    let named: BTreeSet<_> = words.filter(|word| word.starts_with("SIDEWIRE_")).collect();
    let settings = Setting::ALL.iter().map(|setting| setting.variable());
    let known = settings.chain([WARNED_VARIABLE, REPORTED_VARIABLE]);
    assert_eq!(named, known.collect());
}
