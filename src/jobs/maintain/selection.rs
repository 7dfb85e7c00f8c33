//! Which tables a job is about: the arguments `tables` and `exclude`.

use crate::inspect::heaps;
use crate::pg::catalog::names::{self, Name};
use crate::pg::catalog::{self, Class, Kind, Target, security};
use crate::pg::runtime::error::{Code, Error};
use crate::pg::runtime::memory::in_scratch_memory;
use crate::pg::runtime::text;
use crate::pg::runtime::transaction::attempt;
use crate::pg::{Oid, check_for_interrupts};
use model::pattern::{NameIndex, Part, Pattern};
use std::collections::{BTreeSet, HashMap, HashSet};

/// A `text[]`, which may be NULL or hold NULLs.
type Given = Option<Vec<Option<String>>>;

/// One argument's patterns, each with its text.
struct Patterns {
    argument: &'static str,
    list: Vec<(String, Pattern)>,
}

pub struct Selection {
    tables: Patterns,
    exclude: Patterns,
}

#[derive(Default)]
pub struct Selected {
    pub heaps: Vec<Target>,
    /// The tables that have partitions or inheritance children.
    pub parents: Vec<Oid>,
}

impl Selection {
    pub fn new(tables: Given, exclude: Given) -> Self {
        let tables = Patterns::parse(tables, "tables", "all tables");
        if tables.list.is_empty() {
            let hint = "Leave the argument out for all tables.";
            Error::new(Code::ERRCODE_WARNING, "tables is empty, so there is nothing to do", hint)
                .warn();
        }
        Self { tables, exclude: Patterns::parse(exclude, "exclude", "none") }
    }

    /// A heap goes by its table's name, and by those of the tables that it descends from.
    /// `None` if the time ran out first.
    pub fn select(&self, is_late: &dyn Fn() -> bool) -> Option<Selected> {
        let (mut heaps, tree) = (heaps::of_database(), Tree::read());
        let tables = closure(heaps.iter().map(|heap| heap.right_on), &tree.parents);
        let named = |&oid: &Oid| Some((oid, in_scratch_memory(|| Name::of(oid))?));
        let names: Vec<(Oid, Name)> = tables.iter().filter_map(named).collect();
        let index = NameIndex::new(names.iter().map(|(_, name)| (&*name.schema, &*name.table)));
        let find = |patterns: &Patterns| {
            Some(closure(patterns.find(&names, &index, is_late)?, &tree.children))
        };
        let chosen = &find(&self.tables)? - &find(&self.exclude)?;
        heaps.retain(|heap| chosen.contains(&heap.right_on));

        let is_ours = |class: Class| {
            let is_table = !matches!(class.kind, Kind::Other(_)) && !class.is_others_temp;
            is_table && security::may_vacuum(&class)
        };
        let parents = chosen.iter().filter(|&table| tree.children.contains_key(table));
        let parents =
            parents.filter(|&&oid| in_scratch_memory(|| Class::find(oid).is_some_and(is_ours)));
        let parents: BTreeSet<u32> = parents.map(|oid| oid.to_u32()).collect();
        Some(Selected { heaps, parents: parents.into_iter().map(Oid::from).collect() })
    }
}

type Links = HashMap<Oid, Vec<Oid>>;

/// `pg_inherits`, both ways.
#[derive(Default)]
struct Tree {
    parents: Links,
    children: Links,
}

impl Tree {
    fn read() -> Self {
        let mut tree = Self::default();
        for (child, parent) in catalog::inheritance() {
            tree.parents.entry(child).or_default().push(parent);
            tree.children.entry(parent).or_default().push(child);
        }
        tree
    }
}

/// The tables, and all that their links lead to.
fn closure(tables: impl IntoIterator<Item = Oid>, links: &Links) -> HashSet<Oid> {
    let (mut found, mut next) = (HashSet::new(), Vec::from_iter(tables));
    while let Some(table) = next.pop() {
        if found.insert(table) {
            next.extend(links.get(&table).into_iter().flatten());
        }
    }
    found
}

impl Patterns {
    fn parse(given: Given, argument: &'static str, default: &str) -> Self {
        let example = format!("Write {argument} => '{{orders, sales.*}}', say");
        let given = given.and_then(|list| list.into_iter().collect::<Option<Vec<_>>>());
        let Some(mut given) = given else {
            Error::new(
                Code::ERRCODE_NULL_VALUE_NOT_ALLOWED,
                format!("{argument} cannot be NULL, nor hold a NULL"),
                format!("{example}, or leave it out for {default}."),
            )
            .raise()
        };
        given.sort_unstable();
        given.dedup();
        let parse = |given: String| match compile(&given) {
            Ok(pattern) => (text::shorten(&given), pattern),
            Err(why) => {
                let hint = format!("{example}. Double quotes make any character an ordinary one.");
                let message = format!("\"{}\" is not a pattern: {why}", text::shorten(&given));
                Error::bad_argument(message, hint).raise()
            }
        };
        Self { argument, list: given.into_iter().map(parse).collect() }
    }

    /// It takes a pattern at a time, because the server keeps only a few compiled.
    fn find(
        &self,
        names: &[(Oid, Name)],
        index: &NameIndex,
        is_late: &dyn Fn() -> bool,
    ) -> Option<HashSet<Oid>> {
        let mut found = HashSet::new();
        for (text, pattern) in &self.list {
            let mut is_used = false;
            for (oid, name) in index.candidates(pattern).map(|at| &names[at]) {
                check_for_interrupts();
                if is_late() {
                    return None;
                }
                if !(is_used && found.contains(oid)) && name.matches(pattern) {
                    found.insert(*oid);
                    is_used = true;
                }
            }
            if !is_used {
                Error::new(
                    Code::ERRCODE_UNDEFINED_TABLE,
                    format!("\"{text}\" in {} matches no table that you may vacuum", self.argument),
                    "A name without a schema is looked for on the search path.",
                )
                .warn();
            }
        }
        Some(found)
    }
}

fn compile(text: &str) -> Result<Pattern, String> {
    check_for_interrupts();
    let pattern = Pattern::parse(text)?;
    for part in pattern.parts().filter(|part| matches!(part, Part::Like { .. })) {
        match attempt(|| names::is_match("", part)) {
            Err(error) if error.code == Code::ERRCODE_INVALID_REGULAR_EXPRESSION => {
                return Err(error.message);
            }
            Err(error) => error.raise(),
            Ok(_) => {}
        }
    }
    Ok(pattern)
}
