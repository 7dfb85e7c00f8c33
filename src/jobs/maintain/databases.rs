//! Which databases a job is about: the argument `databases`.

use super::selection::{Given, Patterns};
use crate::pg::Oid;
use crate::pg::catalog::{self, names};
use crate::pg::runtime::error::{Code, Error};
use crate::pg::runtime::text;
use crate::pg::sql::views;
use crate::pg::stats::aging;
use model::pattern::{Part, Pattern};
use model::policy::aging::OwnAges;
use serde::Deserialize;

#[derive(Clone, Deserialize)]
pub struct Database {
    pub oid: Oid,
    pub name: String,
    pub encoding: i32,
}

impl Database {
    /// As it is now.
    pub fn is_past_forced_age(&self) -> bool {
        let clock = aging::clock(None, OwnAges::default());
        catalog::database_horizon(self.oid).is_some_and(|frozen| clock.age(frozen).share >= 1.0)
    }
}

pub struct Databases {
    /// Oldest first.
    pub list: Vec<Database>,
    /// The patterns that match none.
    pub unmatched: Vec<String>,
}

/// Those that the role could connect to, or with `only` just that one. Needs a snapshot.
pub fn open_to_role(only: Option<Oid>) -> Vec<Database> {
    // A limit of -2 marks a database whose drop was interrupted.
    const QUERY: &str = "
        SELECT oid::int8, datname AS name, encoding
        FROM pg_database
        WHERE (datname = current_database()
               OR datallowconn AND datconnlimit <> -2 AND has_database_privilege(oid, 'CONNECT'))
          AND oid = coalesce(($1 ->> 0)::oid, oid)
        ORDER BY age(datfrozenxid) DESC, datname";
    views::select(QUERY, &[only])
}

impl Databases {
    pub fn this() -> Self {
        let (oid, name, encoding) = catalog::this_database();
        let this = Database { oid, name, encoding };
        Self { list: vec![this], unmatched: Vec::new() }
    }

    /// Needs a snapshot.
    pub fn matching(given: Given) -> Self {
        check_right();
        let Patterns(patterns) = Patterns::new(given, "databases", "'{shop, app_*}'", "this one");
        let all = open_to_role(None);
        let (mut is_chosen, mut unmatched) = (vec![false; all.len()], Vec::new());
        for pattern in patterns {
            let (part, mut is_used) = (name_part(&pattern), false);
            for (database, is_chosen) in all.iter().zip(&mut is_chosen) {
                if names::is_match(&database.name, &part) {
                    (*is_chosen, is_used) = (true, true);
                }
            }
            unmatched.extend((!is_used).then_some(pattern));
        }
        let chosen = all.into_iter().zip(is_chosen).filter(|(_, is_chosen)| *is_chosen);
        Self { list: chosen.map(|(database, _)| database).collect(), unmatched }
    }
}

fn name_part(given: &str) -> Part {
    match Pattern::parse(given) {
        Ok(Pattern { schema: None, table }) => table,
        Ok(Pattern { schema: Some(Part::Any), table: Part::Any }) => Part::Any,
        _ => {
            let message = format!("\"{}\" in databases has a dot", text::shorten(given));
            let hint = "Put a name with a dot in double quotes. Tables go in the argument tables.";
            Error::bad_argument(message, hint).raise()
        }
    }
}

fn check_right() {
    #[derive(Deserialize)]
    struct Right {
        is_granted: bool,
    }
    const QUERY: &str =
        "SELECT has_function_privilege('vacuum_ext.databases(text[])', 'EXECUTE') AS is_granted";
    if !views::select::<Right>(QUERY, &()).iter().any(|right| right.is_granted) {
        Error::new(
            Code::ERRCODE_INSUFFICIENT_PRIVILEGE,
            "permission denied for the argument databases",
            "A superuser can GRANT EXECUTE ON FUNCTION vacuum_ext.databases to this role.",
        )
        .detail("A job's workers connect without asking pg_hba.conf.")
        .raise();
    }
}
