//! Reading from a program's file which sanitizer it was built with.

use std::collections::HashMap;
use std::fs::File;
use std::path::Path;

use elf::ElfStream;
use elf::endian::AnyEndian;
use elf::string_table::StringTable;
use elf::symbol::SymbolTable;

/// Every sanitizer replaces it, so a program that has one linked in exports it.
pub const REPLACED: &str = "pthread_create";
const PREFIXES: [&str; 5] = ["__asan_", "__lsan_", "__tsan_", "__sanitizer_", REPLACED];

/// The sanitizers' functions that a program defines, with their addresses in the file, and those
/// that it imports, with none.
#[derive(Default)]
pub struct SanitizerSymbols(HashMap<String, Option<u64>>);

impl SanitizerSymbols {
    /// `None` for what is no dynamically linked program, or cannot be read.
    pub fn read(program: &Path) -> Option<Self> {
        let mut elf = ElfStream::<AnyEndian, _>::open_stream(File::open(program).ok()?).ok()?;
        let mut found = Self::default();
        found.add(elf.dynamic_symbol_table().ok()??);
        // gcc's `-static-libasan` and its like export only what replaces the C library.
        if found.address(REPLACED).is_some()
            && let Ok(Some(all)) = elf.symbol_table()
        {
            found.add(all);
        }
        Some(found)
    }

    fn add(&mut self, (symbols, names): (SymbolTable<'_, AnyEndian>, StringTable<'_>)) {
        for symbol in symbols {
            let name = names.get(symbol.st_name as usize).unwrap_or_default();
            if PREFIXES.iter().any(|prefix| name.starts_with(prefix)) {
                let address = (!symbol.is_undefined()).then_some(symbol.st_value);
                self.0.insert(name.into(), address);
            }
        }
    }

    pub fn contains(&self, name: &str) -> bool {
        self.0.contains_key(name)
    }

    /// A garbage collector may replace `pthread_create` too, but only a sanitizer has a symbolizer.
    pub fn is_linked_in(&self) -> bool {
        self.address(REPLACED).is_some() && self.contains("__sanitizer_symbolize_code")
    }

    /// Whether one is linked in, and its own functions cannot be found.
    pub fn is_stripped(&self) -> bool {
        self.is_linked_in() && self.address("__sanitizer_print_stack_trace").is_none()
    }

    pub fn address(&self, name: &str) -> Option<u64> {
        *self.0.get(name)?
    }
}
