//! Which heaps a job is about: the arguments `tables` and `exclude`.

use crate::inspect::heaps;
use crate::model::pattern::Pattern;
use crate::pg::call::Call;
use crate::pg::catalog::{Class, Target};
use crate::pg::error::{Code, Error};
use crate::pg::names::{self, Name};
use crate::pg::{Oid, check_for_interrupts, transaction};

/// One argument's patterns, each with its text.
struct Patterns {
    argument: &'static str,
    list: Vec<(String, Pattern)>,
}

pub struct Selection {
    tables: Patterns,
    exclude: Patterns,
}

impl Selection {
    pub fn parse(call: &Call) -> Self {
        let tables = Patterns::parse(call, "tables", "all tables");
        if tables.list.is_empty() {
            let hint = "Leave the argument out for all tables.";
            Error::new(Code::ERRCODE_WARNING, "tables is empty, so there is nothing to do", hint)
                .warn();
        }
        Self { tables, exclude: Patterns::parse(call, "exclude", "none") }
    }

    /// A heap goes by its table's name, and by those of the tables that it is a partition of.
    pub fn heaps(&self) -> Vec<Target> {
        let names = |target: &Target| {
            let parent = |table: &Oid| Class::find(*table)?.partition_of();
            let tables = std::iter::successors(Some(target.right_on), parent);
            transaction::in_scratch_memory(|| tables.filter_map(Name::of).collect())
        };
        let heaps = heaps::of_database();
        let names: Vec<Vec<Name>> = heaps.iter().map(names).collect();
        let verdicts = self.tables.find(&names).into_iter().zip(self.exclude.find(&names));
        let chosen =
            heaps.into_iter().zip(verdicts).filter(|(_, (named, excluded))| named & !excluded);
        chosen.map(|(heap, _)| heap).collect()
    }
}

impl Patterns {
    fn parse(call: &Call, argument: &'static str, default: &str) -> Self {
        let example = format!("Write {argument} => '{{orders, sales.*}}', say");
        let given =
            call.texts(argument).and_then(|list| list.into_iter().collect::<Option<Vec<_>>>());
        let Some(given) = given else {
            Error::new(
                Code::ERRCODE_NULL_VALUE_NOT_ALLOWED,
                format!("{argument} cannot be NULL, nor hold a NULL"),
                format!("{example}, or leave it out for {default}."),
            )
            .raise()
        };
        let parse = |text: String| match compile(&text) {
            Ok(pattern) => (text, pattern),
            Err(why) => {
                let hint = format!("{example}. Double quotes make any character an ordinary one.");
                Error::bad_argument(format!("\"{text}\" is not a pattern: {why}"), hint).raise()
            }
        };
        Self { argument, list: given.into_iter().map(parse).collect() }
    }

    /// For each heap, whether one of its names matches. It takes a pattern at a time, because the
    /// server keeps only a few compiled.
    fn find(&self, heaps: &[Vec<Name>]) -> Vec<bool> {
        let mut found = vec![false; heaps.len()];
        for (text, pattern) in &self.list {
            let mut is_used = false;
            for (names, found) in heaps.iter().zip(&mut found) {
                check_for_interrupts();
                if names.iter().any(|name| name.matches(pattern)) {
                    (*found, is_used) = (true, true);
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
        found
    }
}

fn compile(text: &str) -> Result<Pattern, String> {
    let pattern = Pattern::parse(text)?;
    for expression in pattern.schema.iter().chain([&pattern.table]) {
        match transaction::attempt(|| names::is_match(c"", expression)) {
            Err(error) if error.code == Code::ERRCODE_INVALID_REGULAR_EXPRESSION => {
                return Err(error.message);
            }
            Err(error) => error.raise(),
            Ok(_) => {}
        }
    }
    Ok(pattern)
}
