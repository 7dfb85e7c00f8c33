//! Fails if files or folders import each other in a circle, or a folder is crowded.
//!
//! Usage: `vacuum_ext_lint SOURCE_FOLDER...`

mod imports;

use imports::Name;
use std::collections::{BTreeMap, BTreeSet};
use std::error::Error;
use std::fs;
use std::path::Path;
use std::process::ExitCode;

/// Side by side, apart from `mod.rs`.
const MOST_FILES: usize = 12;

/// The text of each module.
type Sources = BTreeMap<Name, String>;
type Graph = BTreeMap<Name, BTreeSet<Name>>;

fn read(
    folder: &Path,
    module: &Name,
    sources: &mut Sources,
    faults: &mut Vec<String>,
) -> Result<(), Box<dyn Error>> {
    let mut files = 0;
    for entry in fs::read_dir(folder)? {
        let path = entry?.path();
        let stem = path.file_stem().unwrap_or_default().to_string_lossy().into_owned();
        let is_root = ["mod", "lib", "main"].contains(&stem.as_str());
        let name = if is_root { module.clone() } else { [&module[..], &[stem]].concat() };
        if path.is_dir() {
            read(&path, &name, sources, faults)?;
        } else if path.extension().is_some_and(|extension| extension == "rs") {
            files += usize::from(!is_root);
            sources.insert(name, fs::read_to_string(&path)?);
        }
    }
    if files > MOST_FILES {
        faults.push(format!("{} has {files} files side by side", folder.display()));
    }
    Ok(())
}

/// An import joins two files, and also the two neighbouring folders that hold them.
fn circles(sources: &Sources) -> syn::Result<Vec<String>> {
    let (mut files, mut folders) = (Graph::new(), Graph::new());
    for (from, source) in sources {
        for mut to in imports::of_file(source, from)? {
            while !sources.contains_key(&to) && to.pop().is_some() {}
            if to != *from {
                files.entry(from.clone()).or_default().insert(to.clone());
            }
            if let Some(fork) = from.iter().zip(&to).position(|(a, b)| a != b) {
                folders.entry(from[..=fork].to_vec()).or_default().insert(to[..=fork].to_vec());
            }
        }
    }
    let spell = |circle: Vec<&Name>| Vec::from_iter(circle.iter().map(|name| name.join("::")));
    let found = [&files, &folders].into_iter().filter_map(|graph| {
        let mut seen = BTreeSet::new();
        graph.keys().find_map(|start| circle_from(graph, start, &mut Vec::new(), &mut seen))
    });
    Ok(found.map(|circle| format!("a circle of imports: {}", spell(circle).join(" -> "))).collect())
}

fn circle_from<'g>(
    graph: &'g Graph,
    module: &'g Name,
    way: &mut Vec<&'g Name>,
    seen: &mut BTreeSet<&'g Name>,
) -> Option<Vec<&'g Name>> {
    if let Some(start) = way.iter().position(|&earlier| earlier == module) {
        return Some([&way[start..], &[module]].concat());
    }
    let imports = graph.get(module).filter(|_| seen.insert(module))?;
    way.push(module);
    let circle = imports.iter().find_map(|next| circle_from(graph, next, way, seen));
    way.pop();
    circle
}

fn main() -> Result<ExitCode, Box<dyn Error>> {
    let mut faults = Vec::new();
    for folder in std::env::args().skip(1) {
        let mut sources = Sources::new();
        read(Path::new(&folder), &Name::new(), &mut sources, &mut faults)?;
        faults.extend(circles(&sources)?.iter().map(|circle| format!("{folder} has {circle}")));
    }
    faults.iter().for_each(|fault| eprintln!("{fault}"));
    Ok(if faults.is_empty() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

#[cfg(test)]
mod tests {
    fn circles(files: &[(&str, &str)]) -> Vec<String> {
        let name = |path: &str| path.split('/').map(String::from).collect();
        let sources = files.iter().map(|(path, text)| (name(path), text.to_string())).collect();
        let found = super::circles(&sources).unwrap();
        found.iter().map(|circle| circle.split_once(": ").unwrap().1.into()).collect()
    }

    #[test]
    fn a_circle_of_files_is_found_however_it_is_spelt() {
        for back in [
            "use super::a::A;",
            "use crate::{a::{self}, c};",
            "fn f() { crate::a::f() }",
            "fn f() { assert!(super::a::f()) }",
            "mod inner { use super::super::a::*; }",
        ] {
            assert_eq!(circles(&[("a", "use crate::b::B;"), ("b", back)])[0], "a -> b -> a");
        }
    }

    #[test]
    fn so_is_one_of_folders_and_one_through_a_parent() {
        let folders = [("a/x", "use crate::b::x;"), ("a/y", ""), ("b/x", "use crate::a::y;")];
        assert_eq!(circles(&folders), ["a -> b -> a"]);
        assert_eq!(circles(&[("a", "use x::X;"), ("a/x", "use super::A;")]), ["a -> a::x -> a"]);
    }

    #[test]
    fn declaring_a_child_is_no_import() {
        assert_eq!(circles(&[("a", "mod x; use std::fs;"), ("a/x", "use super::A;")]), [""; 0]);
    }
}
