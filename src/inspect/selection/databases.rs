//! Which databases a job is about: the argument `databases`.

use super::tables::{Given, Patterns};
use crate::pg::Oid;
use crate::pg::catalog::{self, names};
use crate::pg::runtime::error::{Code, Error};
use crate::pg::runtime::text;
use crate::pg::sql::views;
use crate::pg::stats::aging;
use model::pattern::{Part, Pattern};
use model::policy::aging::{Age, OwnAges};
use serde::Deserialize;

#[derive(Clone, Deserialize)]
pub struct Database {
    pub oid: Oid,
    pub name: String,
    pub encoding: i32,
    /// The job was called in it.
    pub is_here: bool,
    /// Of the job's rows in its own history.
    #[serde(skip)]
    pub run_id: Option<i64>,
}

impl Database {
    /// As it is now.
    pub fn age(&self) -> Age {
        let clock = aging::clock(None, OwnAges::default());
        catalog::database_horizon(self.oid).map(|frozen| clock.age(frozen)).unwrap_or_default()
    }

    /// Says in a message which database it is about, unless that is the caller's.
    pub fn attribute(&self, error: Error) -> Error {
        let place =
            if self.is_here { String::new() } else { format!("in database {}: ", self.name) };
        Error { message: place + &error.message, ..error }
    }
}

pub struct Databases {
    /// Oldest first.
    pub list: Vec<Database>,
    /// What was asked for and is not in the list.
    pub complaints: Vec<Error>,
}

#[derive(Deserialize)]
struct Candidate {
    #[serde(flatten)]
    database: Database,
    /// Why the role could not connect to it, as a clause.
    barrier: Option<String>,
    /// That keeps the role out of every database.
    is_locked_out: bool,
}

/// The server applies no connection limit to a worker. A limit of 0 is a ban, so we apply that, to
/// the role that has logged in and to the one that it acts as. Any other only rations clients' slots.
fn candidates(only: Option<Oid>) -> Vec<Candidate> {
    // A limit of -2 marks a database whose drop was interrupted.
    const QUERY: &str = "
        WITH limited AS (
            SELECT count(*) > 0 AS has_limits, min(rolname::text) FILTER (WHERE rolconnlimit = 0) AS banned
            FROM pg_roles WHERE rolname IN (session_user, current_user) AND NOT rolsuper)
        SELECT oid::int8, datname AS name, encoding, datname = current_database() AS is_here,
               coalesce(own, its) AS barrier, own IS NULL AND its IS NOT NULL AS is_locked_out
        FROM pg_database, limited, LATERAL (SELECT
            CASE WHEN datname = current_database() THEN NULL
                 WHEN NOT datallowconn THEN format('%s allows no connections', datname)
                 WHEN NOT has_database_privilege(oid, 'CONNECT') THEN format('you lack CONNECT on %s', datname)
                 WHEN datconnlimit = 0 AND has_limits THEN format('%s has CONNECTION LIMIT 0', datname) END,
            CASE WHEN datname <> current_database() THEN 'role ' || banned || ' has CONNECTION LIMIT 0' END
        ) AS barriers (own, its)
        WHERE datconnlimit <> -2 AND oid = coalesce(($1 ->> 0)::oid, oid)
        ORDER BY age(datfrozenxid) DESC, datname";
    views::select(QUERY, &[only])
}

/// Those that the role could connect to, or with `only` just that one. Needs a snapshot.
pub fn open_to_role(only: Option<Oid>) -> Vec<Database> {
    let open = candidates(only).into_iter().filter(|candidate| candidate.barrier.is_none());
    open.map(|candidate| candidate.database).collect()
}

impl Databases {
    pub fn this() -> Self {
        let (oid, name, encoding) = catalog::this_database();
        let this = Database { oid, name, encoding, is_here: true, run_id: None };
        Self { list: vec![this], complaints: Vec::new() }
    }

    /// Needs a snapshot.
    pub fn matching(given: Given) -> Self {
        check_right();
        let Patterns(patterns) = Patterns::new(given, "databases", "'{shop, app_*}'", "this one");
        let all = candidates(None);
        let (mut is_chosen, mut complaints) = (vec![false; all.len()], Vec::new());
        if patterns.is_empty() {
            let message = "databases is empty, so there is nothing to do";
            let hint = "Leave the argument out for this database, or write '{*}' for all.";
            complaints.push(Error::new(Code::ERRCODE_WARNING, message, hint));
        }
        for pattern in patterns {
            let part = name_part(&pattern);
            let matches =
                (0..all.len()).filter(|&at| names::is_match(&all[at].database.name, &part));
            let (open, barred): (Vec<_>, Vec<_>) =
                matches.partition(|&at| all[at].barrier.is_none());
            open.iter().for_each(|&at| is_chosen[at] = true);
            let barred = Vec::from_iter(barred.into_iter().map(|at| &all[at]));
            complaints.extend(complaint(&pattern, !open.is_empty(), &barred));
        }
        let chosen = all.into_iter().zip(is_chosen).filter(|(_, is_chosen)| *is_chosen);
        Self { list: chosen.map(|(candidate, _)| candidate.database).collect(), complaints }
    }
}

/// A wildcard passes a closed database by. It must not shrink to this database without a word.
fn complaint(pattern: &str, is_used: bool, barred: &[&Candidate]) -> Option<Error> {
    let locked_out = barred.iter().find(|candidate| candidate.is_locked_out);
    let (matches, cause) = match is_used {
        true => ("no other", Some(locked_out?)),
        false => ("none", locked_out.or(barred.first())),
    };
    let why = cause.and_then(|candidate| candidate.barrier.as_ref());
    let why = why.map(|why| format!(": {why}")).unwrap_or_default();
    let pattern = text::shorten(pattern);
    Some(Error::new(
        Code::ERRCODE_INVALID_CATALOG_NAME,
        format!("\"{pattern}\" in databases matches {matches} that you may connect to{why}"),
        "SELECT vacuum_ext.databases() lists them.",
    ))
}

fn name_part(given: &str) -> Part {
    match Pattern::parse(given) {
        Ok(Pattern { schema: None, table, .. }) => table,
        Ok(Pattern { database: None, schema: Some(Part::Any), table: Part::Any }) => Part::Any,
        _ => {
            let message = format!("\"{}\" in databases has a dot", text::shorten(given));
            let hint = "Put a name with a dot in double quotes. Tables go in the argument tables.";
            Error::bad_argument(message, hint).raise()
        }
    }
}

pub fn has_right() -> bool {
    #[derive(Deserialize)]
    struct Right {
        is_granted: bool,
    }
    const QUERY: &str =
        "SELECT has_function_privilege('vacuum_ext.databases(text[])', 'EXECUTE') AS is_granted";
    views::select::<Right>(QUERY, &()).iter().any(|right| right.is_granted)
}

pub fn check_right() {
    if !has_right() {
        Error::new(
            Code::ERRCODE_INSUFFICIENT_PRIVILEGE,
            "permission denied for the argument databases",
            "A superuser can GRANT EXECUTE ON FUNCTION vacuum_ext.databases to this role.",
        )
        .detail("A job's workers connect without asking pg_hba.conf.")
        .raise();
    }
}
