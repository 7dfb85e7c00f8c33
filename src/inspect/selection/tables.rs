//! Which tables a job is about: the arguments `tables` and `exclude`.

use crate::inspect::heaps;
use crate::pg::catalog::names::{self, Name};
use crate::pg::catalog::{self, Class, Kind, Target, security};
use crate::pg::runtime::error::{Code, Error};
use crate::pg::runtime::memory::in_scratch_memory;
use crate::pg::runtime::text;
use crate::pg::runtime::transaction::attempt;
use crate::pg::stats::aging;
use crate::pg::{Oid, check_for_interrupts};
use model::pattern::{NameIndex, Part, Pattern};
use serde::{Deserialize, Serialize};
use std::collections::{HashMap, HashSet};

/// A `text[]`, which may be NULL or hold NULLs.
pub type Given = Option<Vec<Option<String>>>;

/// One argument's patterns, which have been checked.
#[derive(Clone, Deserialize, Serialize)]
pub struct Patterns(pub Vec<String>);

#[derive(Clone, Deserialize, Serialize)]
pub struct Selection {
    pub tables: Patterns,
    pub exclude: Patterns,
    /// The places, in the order of `Selected::matched`, of the patterns for other databases.
    elsewhere: HashSet<usize>,
}

#[derive(Default, Deserialize, Serialize)]
pub struct Selected {
    /// In the order of the survey: first `old` that are old enough for an aggressive run.
    pub heaps: Vec<Target>,
    pub old: usize,
    /// The tables that have partitions or inheritance children.
    pub parents: Vec<Oid>,
    /// Among both, the temporary ones of this connection, which no other can read.
    pub temporary: HashSet<Oid>,
    /// For each pattern of `tables`, and then of `exclude`, whether it matched.
    pub matched: Vec<bool>,
    /// The role may vacuum no table of the database, whatever the patterns.
    pub has_no_right: bool,
}

impl Selection {
    pub fn new(tables: Given, exclude: Given) -> Self {
        let example = "'{orders, sales.*}'";
        let tables = Patterns::new(tables, "tables", example, "all tables");
        let exclude = Patterns::new(exclude, "exclude", example, "none");
        Self { tables, exclude, elsewhere: HashSet::new() }
    }

    /// The leader decides this. A worker gets the patterns in its own encoding, and a database's
    /// name has the same bytes in all.
    pub fn in_database(&self, name: &str) -> Self {
        let is_elsewhere = |(_, text): &(usize, &String)| {
            check_for_interrupts();
            let database = Pattern::parse(text).ok().and_then(|pattern| pattern.database);
            database.is_some_and(|part| !names::is_match(name, &part))
        };
        let all = self.tables.0.iter().chain(&self.exclude.0).enumerate();
        Self { elsewhere: all.filter(is_elsewhere).map(|(at, _)| at).collect(), ..self.clone() }
    }

    /// A heap goes by its table's name, and by those of the tables that it descends from.
    /// The survey is to begin at `next_heap`. `None` if the time ran out first.
    pub fn select(&self, next_heap: u32, is_late: &dyn Fn() -> bool) -> Option<Selected> {
        let (mut classes, tree) = (heaps::tables(security::may_vacuum), Tree::read());
        let has_no_right = classes.is_empty();
        let tables = closure(classes.iter().map(|class| class.oid), &tree.parents);
        let named = |&oid: &Oid| Some((oid, in_scratch_memory(|| Name::of(oid))?));
        let names: Vec<(Oid, Name)> = tables.iter().filter_map(named).collect();
        let index = NameIndex::new(names.iter().map(|(_, name)| (&*name.schema, &*name.table)));
        let mut matched = Vec::new();
        let mut find = |patterns: &Patterns| {
            let found = patterns.find(&names, &index, &self.elsewhere, is_late, &mut matched)?;
            Some(closure(found, &tree.children))
        };
        let chosen = &find(&self.tables)? - &find(&self.exclude)?;
        classes.retain(|class| chosen.contains(&class.oid));

        let find = |oid: Oid| in_scratch_memory(|| Class::find(oid));
        let parents = chosen.iter().filter(|&table| tree.children.contains_key(table));
        let is_ours = |class: &Class| {
            !matches!(class.kind, Kind::Other(_))
                && !class.is_others_temp
                && security::may_vacuum(class)
        };
        let mut parents = Vec::from_iter(parents.filter_map(|&oid| find(oid)).filter(is_ours));
        parents.sort_unstable_by_key(|class| class.oid.to_u32());
        let own =
            classes.iter().chain(&parents).filter(|class| class.is_temp && !class.is_others_temp);
        let temporary = own.flat_map(|class| [Some(class.oid), class.toast]).flatten().collect();

        let clock = aging::clock(None, Default::default());
        let is_young =
            |heap: &Target| find(heap.oid).is_none_or(|class| !clock.age(class.frozen).is_old);
        let heaps = classes.into_iter().flat_map(|class| heaps::with_toast(class, true));
        let mut heaps = Vec::from_iter(heaps.map(|heap| (is_young(&heap), heap)));
        heaps.sort_unstable_by_key(|(is_young, heap)| {
            (*is_young, heap.oid.to_u32().wrapping_sub(next_heap))
        });
        let old = heaps.partition_point(|(is_young, _)| !is_young);
        let heaps = heaps.into_iter().map(|(_, heap)| heap).collect();
        let parents = parents.into_iter().map(|class| class.oid).collect();
        Some(Selected { heaps, old, parents, temporary, matched, has_no_right })
    }

    /// Whether it leaves no table out.
    pub fn is_everything(&self) -> bool {
        self.exclude.0.is_empty() && self.tables.0.iter().any(|pattern| pattern.trim() == "*")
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
    /// `example` and `default` are for the hint.
    pub fn new(given: Given, argument: &str, example: &str, default: &str) -> Self {
        let example = format!("Write {argument} => {example}, say");
        let verb = if given.is_some() { "hold a" } else { "be" };
        let given = given.and_then(|list| list.into_iter().collect::<Option<Vec<_>>>());
        let Some(mut given) = given else {
            Error::new(
                Code::ERRCODE_NULL_VALUE_NOT_ALLOWED,
                format!("{argument} cannot {verb} NULL"),
                format!("{example}, or leave it out for {default}."),
            )
            .raise()
        };
        given.sort_unstable();
        given.dedup();
        for given in &given {
            if let Err(why) = compile(given) {
                let hint = format!("{example}. Double quotes make any character an ordinary one.");
                let message = format!("\"{}\" is not a pattern: {why}", text::shorten(given));
                Error::bad_argument(message, hint).raise()
            }
        }
        Self(given)
    }

    /// It takes a pattern at a time, because the server keeps only a few compiled.
    fn find(
        &self,
        names: &[(Oid, Name)],
        index: &NameIndex,
        elsewhere: &HashSet<usize>,
        is_late: &dyn Fn() -> bool,
        matched: &mut Vec<bool>,
    ) -> Option<HashSet<Oid>> {
        let mut found = HashSet::new();
        for text in &self.0 {
            let mut is_used = false;
            // In another encoding it may have grown too long, and then it matches nothing.
            let pattern = Pattern::parse(text).ok().filter(|_| !elsewhere.contains(&matched.len()));
            for (pattern, at) in
                pattern.iter().flat_map(|p| index.candidates(p).map(move |at| (p, at)))
            {
                let (oid, name) = &names[at];
                check_for_interrupts();
                if is_late() {
                    return None;
                }
                if !(is_used && found.contains(oid)) && name.matches(pattern) {
                    found.insert(*oid);
                    is_used = true;
                }
            }
            matched.push(is_used);
        }
        Some(found)
    }
}

fn compile(text: &str) -> Result<(), String> {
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
    Ok(())
}
