//! What lies at an address of another process.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;
use std::{fs, io};

use elf::ElfBytes;
use elf::endian::AnyEndian;

pub(super) struct Mappings(Vec<(Range<u64>, String)>);

impl Mappings {
    pub(super) fn of(process: u32) -> io::Result<Self> {
        let parse = |line: &str| {
            let mut fields = line.split_whitespace();
            let (start, end) = fields.next()?.split_once('-')?;
            let [start, end] = [start, end].map(|it| u64::from_str_radix(it, 16).ok());
            Some((start?..end?, fields.nth(4)?.to_owned()))
        };
        let maps = fs::read_to_string(format!("/proc/{process}/maps"))?;
        Ok(Self(maps.lines().filter_map(parse).collect()))
    }

    /// Those whose path starts so.
    pub(super) fn ranges(&self, start: &str) -> impl Iterator<Item = Range<u64>> {
        let matching = self.0.iter().filter(move |it| it.1.starts_with(start));
        matching.map(|it| it.0.clone())
    }

    /// The file that is mapped there, and the address as that file knows it.
    fn locate(&self, address: u64) -> (&str, u64) {
        let found = self.0.iter().find(|it| it.0.contains(&address));
        let path = found.map_or("?", |it| &it.1);
        (
            path,
            address - self.ranges(path).next().map_or(0, |it| it.start),
        )
    }

    /// A line for each instruction, as `addr2line` takes it.
    pub(super) fn list(&self, addresses: &[u64]) -> String {
        let line = |(path, address)| format!("{path} {address:#x}\n");
        addresses.iter().map(|&it| line(self.locate(it))).collect()
    }

    /// A line for each function, the dearest first.
    pub(super) fn profile(&self, addresses: &[u64]) -> String {
        let (mut files, mut counts) = (HashMap::new(), HashMap::<_, usize>::new());
        for (path, address) in addresses.iter().map(|&it| self.locate(it)) {
            let functions =
                (files.entry(path)).or_insert_with(|| functions(path).unwrap_or_default());
            let function = functions.range(..=address).next_back();
            let name = function
                .filter(|(_, it)| address < it.0)
                .map_or("?", |(_, it)| &it.1);
            let file = path.rsplit('/').next().unwrap_or(path);
            *counts.entry(format!("{file}: {name}")).or_default() += 1;
        }
        let mut counts: Vec<_> = counts
            .into_iter()
            .map(|(name, count)| (count, name))
            .collect();
        counts.sort_by(|a, b| b.cmp(a));
        (counts
            .iter()
            .map(|(count, name)| format!("{count:6} {name}\n")))
        .collect()
    }
}

/// By where each starts: where it ends, and its name.
fn functions(path: &str) -> Option<BTreeMap<u64, (u64, String)>> {
    let bytes = fs::read(path).ok()?;
    let file = ElfBytes::<AnyEndian>::minimal_parse(&bytes).ok()?;
    let (symbols, names) = (file.symbol_table().ok()?).or(file.dynamic_symbol_table().ok()?)?;
    let functions = symbols
        .iter()
        .filter(|it| it.st_symtype() == elf::abi::STT_FUNC);
    let entry = |it: elf::symbol::Symbol| {
        let name = rustc_demangle::demangle(names.get(it.st_name as usize).ok()?);
        Some((it.st_value, (it.st_value + it.st_size, format!("{name:#}"))))
    };
    Some(functions.filter_map(entry).collect())
}
