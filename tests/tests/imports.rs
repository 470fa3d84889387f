//! Imports run one way: no circle between the files of a product crate, nor between sibling modules.
//!
//! Cargo already refuses circles between crates. Re-exports are followed to the defining file, and are no imports.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use proc_macro2::{TokenStream, TokenTree};
use syn::visit::{self, Visit};
use syn::{Attribute, Item, UseTree, Visibility};

const CRATES: [&str; 8] = [
    "macros",
    "worker/proto",
    "worker/transport",
    "worker",
    "orchestrator/core",
    "orchestrator/node",
    "orchestrator",
    "python",
];

type Segments = Vec<String>;

/// One file, with its inline modules.
#[derive(Default)]
struct Module {
    children: Vec<String>,
    defined: BTreeSet<String>,
    imported: BTreeMap<String, Segments>,
    mentioned: BTreeSet<Segments>,
}

fn is_for_tests(attributes: &[Attribute]) -> bool {
    let is_test =
        |attribute: &Attribute| attribute.parse_args::<syn::Ident>().is_ok_and(|word| word == "test");
    attributes.iter().any(|attribute| attribute.path().is_ident("cfg") && is_test(attribute))
}

impl Module {
    fn import(&mut self, tree: &UseTree, mut path: Segments, is_reexport: bool) {
        let (last, name) = match tree {
            UseTree::Path(step) => {
                path.push(step.ident.to_string());
                return self.import(&step.tree, path, is_reexport);
            }
            UseTree::Group(group) => {
                for tree in &group.items {
                    self.import(tree, path.clone(), is_reexport);
                }
                return;
            }
            UseTree::Glob(_) if path == ["pyo3", "prelude"] => return,
            UseTree::Glob(_) => panic!("`use {}::*` hides what is imported; name the items", path.join("::")),
            UseTree::Name(leaf) => (&leaf.ident, None),
            UseTree::Rename(leaf) => (&leaf.ident, Some(leaf.rename.to_string())),
        };
        if last != "self" {
            path.push(last.to_string());
        }
        if !is_reexport {
            self.mentioned.insert(path.clone());
        }
        self.imported.insert(name.unwrap_or_else(|| path[path.len() - 1].clone()), path);
    }

    /// syn leaves a macro's arguments as tokens.
    fn scan(&mut self, tokens: TokenStream) {
        let mut path = Segments::new();
        let mut colons = 0;
        for token in tokens {
            match token {
                TokenTree::Punct(mark) if mark.as_char() == ':' => {
                    colons += 1;
                    continue;
                }
                TokenTree::Ident(word) if colons == 2 => path.push(word.to_string()),
                TokenTree::Ident(word) => path = vec![word.to_string()],
                TokenTree::Group(group) => self.scan(group.stream()),
                _ => path.clear(),
            }
            colons = 0;
            if path.len() > 1 {
                self.mentioned.insert(path.clone());
            }
        }
    }
}

impl Visit<'_> for Module {
    fn visit_item(&mut self, item: &Item) {
        let (attributes, name) = match item {
            Item::Const(item) => (&item.attrs, Some(&item.ident)),
            Item::Enum(item) => (&item.attrs, Some(&item.ident)),
            Item::Fn(item) => (&item.attrs, Some(&item.sig.ident)),
            Item::Impl(item) => (&item.attrs, None),
            Item::Macro(item) => (&item.attrs, item.ident.as_ref()),
            Item::Mod(item) => (&item.attrs, item.content.as_ref().map(|_| &item.ident)),
            Item::Static(item) => (&item.attrs, Some(&item.ident)),
            Item::Struct(item) => (&item.attrs, Some(&item.ident)),
            Item::Trait(item) => (&item.attrs, Some(&item.ident)),
            Item::Type(item) => (&item.attrs, Some(&item.ident)),
            Item::Use(item) => (&item.attrs, None),
            _ => return visit::visit_item(self, item),
        };
        if is_for_tests(attributes) {
            return;
        }
        self.defined.extend(name.map(ToString::to_string));
        match item {
            Item::Mod(child) if child.content.is_none() => self.children.push(child.ident.to_string()),
            Item::Use(item) => {
                self.import(&item.tree, Vec::new(), !matches!(item.vis, Visibility::Inherited))
            }
            _ => visit::visit_item(self, item),
        }
    }

    fn visit_path(&mut self, path: &syn::Path) {
        self.mentioned.insert(path.segments.iter().map(|segment| segment.ident.to_string()).collect());
        visit::visit_path(self, path);
    }

    fn visit_macro(&mut self, call: &syn::Macro) {
        self.scan(call.tokens.clone());
    }
}

#[derive(Default)]
struct Crate(BTreeMap<Segments, Module>);

/// A child of some module, or with `None` that module's own file.
type Sibling = (Segments, Option<String>);

impl Crate {
    fn load(&mut self, at: Segments, source: &dyn Fn(&str) -> String) {
        let mut module = Module::default();
        module.visit_file(&syn::parse_file(&source(&at.join("/"))).unwrap());
        for child in &module.children {
            self.load([&at[..], std::slice::from_ref(child)].concat(), source);
        }
        self.0.insert(at, module);
    }

    /// The file that defines what `path` means in `at`, if that is an item of this crate.
    fn resolve(&self, at: &[String], path: &[String]) -> Option<Segments> {
        let (first, rest) = path.split_first()?;
        let module = &self.0[at];
        match first.as_str() {
            "crate" => self.resolve(&[], rest),
            "self" => self.resolve(at, rest),
            "super" => self.resolve(at.split_last()?.1, rest),
            _ if !rest.is_empty() && module.children.contains(first) => {
                self.resolve(&[at, std::slice::from_ref(first)].concat(), rest)
            }
            _ if module.defined.contains(first) => Some(at.to_vec()),
            _ => {
                let target =
                    module.imported.get(first).filter(|target| target[0] != *first || rest.is_empty())?;
                let is_other_crate = target[0] == *first && !module.children.contains(first);
                if is_other_crate { None } else { self.resolve(at, &[target, rest].concat()) }
            }
        }
    }

    /// Each import that lies on a circle. A circle of files is also one of siblings, below their common ancestor.
    fn circles(&self) -> Vec<String> {
        let mut edges = BTreeMap::<(Sibling, Sibling), String>::new();
        for (from, module) in &self.0 {
            for path in &module.mentioned {
                let Some(to) = self.resolve(from, path).filter(|to| to != from) else { continue };
                let depth = from.iter().zip(&to).take_while(|(a, b)| a == b).count();
                let sibling = |of: &Segments| (of[..depth].to_vec(), of.get(depth).cloned());
                let words = format!("/{} -> /{}: {}", from.join("/"), to.join("/"), path[path.len() - 1]);
                edges.entry((sibling(from), sibling(&to))).or_insert(words);
            }
        }
        let leads_to = |start: &Sibling, end: &Sibling| {
            let mut seen = BTreeSet::from([start]);
            let mut next = vec![start];
            while let Some(at) = next.pop() {
                next.extend(
                    edges.keys().filter(|(from, to)| from == at && seen.insert(to)).map(|(_, to)| to),
                );
            }
            seen.contains(end)
        };
        edges.iter().filter(|((from, to), _)| leads_to(to, from)).map(|(_, words)| words.clone()).collect()
    }
}

fn circles(source: &dyn Fn(&str) -> String) -> Vec<String> {
    let mut all = Crate::default();
    all.load(Vec::new(), source);
    all.circles()
}

#[test]
fn the_product_has_no_circle() {
    let mut found = Vec::new();
    for folder in CRATES {
        let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("..").join(folder).join("src");
        let source = |module: &str| {
            let file = if module.is_empty() { "lib" } else { module };
            let flat = std::fs::read_to_string(root.join(format!("{file}.rs")));
            flat.or_else(|_| std::fs::read_to_string(root.join(file).join("mod.rs"))).unwrap()
        };
        found.extend(circles(&source).iter().map(|import| format!("{folder}/src: {import}")));
    }
    assert!(found.is_empty(), "these imports lie on circles:\n{}", found.join("\n"));
}

#[test]
fn a_circle_is_found_through_a_reexport_a_macro_and_a_parent() {
    let with = |leaf: &'static str| {
        circles(&|module| {
            let text = match module {
                "" => "mod low; mod high; pub use high::High;",
                "high" => "use crate::low::Low; pub struct High(Low);",
                "low" => "mod inner; mod leaf; pub use self::inner::Low; struct Own(leaf::Leaf);",
                "low/inner" => "pub struct Low;",
                _ => return format!("pub struct Leaf; {leaf}"),
            };
            text.to_owned()
        })
    };
    assert_eq!(with("use super::Low; #[cfg(test)] mod tests { use crate::High; }"), [""; 0]);
    let siblings = ["/high -> /low/inner: Low", "/low/leaf -> /high: High"];
    assert_eq!(with("use crate::High;"), siblings);
    assert_eq!(with("fn f() { dbg!(crate::High); }"), siblings);
    assert_eq!(with("use super::Own;"), ["/low -> /low/leaf: Leaf", "/low/leaf -> /low: Own"]);
}
