//! The paths that one file names.

use syn::visit::{self, Visit};
use syn::{Attribute, ItemMod, ItemUse, Macro, Path, UseTree, Visibility};

/// A module's or an item's path from the root of its crate.
pub type Name = Vec<String>;

/// `module` is the file's own name. Paths into other crates come back as if they were its children.
pub fn of_file(source: &str, module: &Name) -> syn::Result<Vec<Name>> {
    let mut imports = Imports { module: module.clone(), found: Vec::new() };
    imports.visit_file(&syn::parse_file(source)?);
    Ok(imports.found)
}

struct Imports {
    module: Name,
    found: Vec<Name>,
}

impl Imports {
    fn add(&mut self, path: &[String]) {
        let mut name = self.module.clone();
        for part in path {
            match part.as_str() {
                "crate" => name.clear(),
                "super" => _ = name.pop(),
                "self" => {}
                _ => name.push(part.clone()),
            }
        }
        self.found.push(name);
    }

    fn add_tree(&mut self, prefix: &[String], tree: &UseTree) {
        let with = |last: &syn::Ident| [prefix, &[last.to_string()]].concat();
        match tree {
            UseTree::Path(path) => self.add_tree(&with(&path.ident), &path.tree),
            UseTree::Name(name) => self.add(&with(&name.ident)),
            UseTree::Rename(name) => self.add(&with(&name.ident)),
            UseTree::Glob(_) => self.add(prefix),
            UseTree::Group(group) => {
                group.items.iter().for_each(|item| self.add_tree(prefix, item))
            }
        }
    }
}

impl Visit<'_> for Imports {
    fn visit_item_use(&mut self, item: &ItemUse) {
        self.add_tree(&[], &item.tree);
    }

    fn visit_item_mod(&mut self, item: &ItemMod) {
        self.module.push(item.ident.to_string());
        visit::visit_item_mod(self, item);
        self.module.pop();
    }

    fn visit_path(&mut self, path: &Path) {
        // A single word is a variable, or has been imported.
        if path.segments.len() > 1 {
            self.add(&Vec::from_iter(path.segments.iter().map(|part| part.ident.to_string())));
        }
        visit::visit_path(self, path);
    }

    /// The arguments of `format!` and its like are expressions too.
    fn visit_macro(&mut self, call: &Macro) {
        let list = syn::punctuated::Punctuated::<syn::Expr, syn::Token![,]>::parse_terminated;
        call.parse_body_with(list).iter().flatten().for_each(|argument| self.visit_expr(argument));
        visit::visit_macro(self, call);
    }

    fn visit_visibility(&mut self, _: &Visibility) {}

    fn visit_attribute(&mut self, _: &Attribute) {}
}
