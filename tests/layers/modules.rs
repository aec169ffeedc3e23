//! A crate's modules, read from its source: what each names, and where that is defined.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use proc_macro2::{TokenStream, TokenTree};
use quote::ToTokens;
use syn::{Attribute, Field, Item, Type, UseTree, Visibility};

/// The segments of a path. A module's own leaves out `crate`.
pub(crate) type Segments = Vec<String>;

#[derive(Default)]
pub(crate) struct Module {
    /// By the name under which each is in scope.
    imports: BTreeMap<String, Segments>,
    /// Every path that it imports or spells out.
    pub(crate) mentions: Vec<Segments>,
    /// The types to which it adds methods.
    pub(crate) extends: Vec<Segments>,
    /// Its structures that have both private and open fields.
    pub(crate) half_open: Vec<String>,
}

/// Without the code that is only for tests.
#[derive(Default)]
pub(crate) struct Crate(pub(crate) BTreeMap<Segments, Module>);

impl Crate {
    pub(crate) fn read(root: &Path) -> Self {
        let mut all = Self::default();
        all.add(Vec::new(), &items_of(root), root.parent().unwrap());
        all
    }

    fn add(&mut self, name: Segments, items: &[Item], folder: &Path) {
        let mut module = Module::default();
        for item in items {
            match item {
                Item::Mod(child) if is_left_out(&child.attrs) => {}
                Item::Mod(child) => {
                    let folder = folder.join(child.ident.to_string());
                    let files = [folder.with_extension("rs"), folder.join("mod.rs")];
                    let items = match &child.content {
                        Some((_, items)) => items.clone(),
                        None => items_of(files.iter().find(|it| it.exists()).unwrap()),
                    };
                    self.add(joined(&name, &child.ident), &items, &folder);
                }
                Item::Use(import) if is_left_out(&import.attrs) => {}
                Item::Use(import) => module.import(&import.tree, Vec::new()),
                _ => module.mention(item.to_token_stream()),
            }
            if let Item::Struct(it) = item {
                let is_private = |field: &Field| matches!(field.vis, Visibility::Inherited);
                if it.fields.iter().any(is_private) && !it.fields.iter().all(is_private) {
                    module.half_open.push(it.ident.to_string());
                }
            }
            if let Item::Impl(methods) = item
                && let (None, Type::Path(of)) = (&methods.trait_, &*methods.self_ty)
            {
                let segments = of.path.segments.iter().map(|it| it.ident.to_string());
                module.extends.push(segments.collect());
            }
        }
        self.0.insert(name, module);
    }

    /// The module that defines what `path` names in the module `from`, through any re-exports. For
    /// another crate's item, that is the module which imports it.
    pub(crate) fn resolve(&self, from: &[String], path: &[String]) -> Segments {
        let Some((first, rest)) = path.split_first() else {
            return from.to_vec();
        };
        let child = joined(from, first);
        let next = match (first.as_str(), self.0[from].imports.get(first)) {
            ("crate", _) => Vec::new(),
            ("self", _) => from.to_vec(),
            ("super", _) => from[..from.len() - 1].to_vec(),
            _ if self.0.contains_key(&child) => child,
            (_, Some(import)) if import[0] != *first => {
                return self.resolve(from, &[import, rest].concat());
            }
            _ => return from.to_vec(),
        };
        self.resolve(&next, rest)
    }
}

impl Module {
    fn import(&mut self, tree: &UseTree, prefix: Segments) {
        let (ident, alias) = match tree {
            UseTree::Path(it) => return self.import(&it.tree, joined(&prefix, &it.ident)),
            UseTree::Group(it) => {
                return (it.items.iter()).for_each(|tree| self.import(tree, prefix.clone()));
            }
            UseTree::Glob(_) => return self.mentions.push(prefix),
            UseTree::Name(it) => (&it.ident, None),
            UseTree::Rename(it) => (&it.ident, Some(it.rename.to_string())),
        };
        let path = match ident == "self" {
            true => prefix,
            false => joined(&prefix, ident),
        };
        let name = alias.or_else(|| path.last().cloned());
        self.imports.extend(name.map(|name| (name, path.clone())));
        self.mentions.push(path);
    }

    /// Reads tokens and not syntax, so that it sees into macros.
    fn mention(&mut self, tokens: TokenStream) {
        let (mut path, mut colons) = (Vec::new(), 0);
        for token in tokens {
            match &token {
                TokenTree::Punct(it) if it.as_char() == ':' => {
                    colons += 1;
                    continue;
                }
                TokenTree::Ident(it) if colons == 2 => path.push(it.to_string()),
                TokenTree::Ident(it) => self.end_path(&mut path, Some(it.to_string())),
                TokenTree::Group(it) => self.mention(it.stream()),
                _ => self.end_path(&mut path, None),
            }
            colons = 0;
        }
        self.end_path(&mut path, None);
    }

    fn end_path(&mut self, path: &mut Segments, next: Option<String>) {
        let ended = std::mem::replace(path, Vec::from_iter(next));
        self.mentions.extend((ended.len() > 1).then_some(ended));
    }
}

fn joined(path: &[String], last: &impl ToString) -> Segments {
    [path, &[last.to_string()]].concat()
}

fn items_of(file: &Path) -> Vec<Item> {
    let text = fs::read_to_string(file).unwrap();
    syn::parse_file(&text).unwrap().items
}

fn is_left_out(attributes: &[Attribute]) -> bool {
    attributes.iter().any(|it| {
        let text = it.meta.to_token_stream().to_string();
        matches!(text.as_str(), "cfg (test)" | "cfg (false)") || it.path().is_ident("path")
    })
}
