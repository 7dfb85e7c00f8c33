//! Vacuums and shrinks with random options, under writers, cancels, crashes and power losses, with a stock standby.
//!
//! | Variable | Meaning |
//! |---|---|
//! | `VACUUM_EXT_TORTURE_SECONDS` | No round starts after this time, once every path has been taken. |
//! | `VACUUM_EXT_TORTURE_SEED` | Fixes what each actor tries. |

mod choices;
mod round;

use std::env;
use std::fmt;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::time::{Duration, Instant};

use crate::support::Dice;
use crate::support::{Cluster, Session};
use choices::Table;
use round::Round;

const SETTINGS: &[&str] = &[
    "wal_consistency_checking = 'all'",
    // Small, so that changed pages reach the disk between checkpoints.
    "shared_buffers = 4MB",
    "bgwriter_lru_maxpages = 100",
    "max_wal_size = 128MB",
    "wal_keep_size = 512MB",
    "deadlock_timeout = 100ms",
    "log_min_error_statement = panic",
];
/// Replay waits for the snapshots that it conflicts with. One that it overlooks loses rows.
const STANDBY_SETTINGS: &[&str] = &[
    "max_standby_streaming_delay = -1",
    "max_standby_archive_delay = -1",
    "log_recovery_conflict_waits = on",
    "log_lock_waits = on",
    "wal_keep_size = 0",
    "fsync = off",
];

const WRITERS: usize = 3;
const TABLES: &[Table] =
    &[("trees", 1200), ("trees", 1200), ("bare", 900), ("methods", 400), ("toasted", 100)];
/// The tables of one round in `LARGE_EVERY`.
const LARGE: &[Table] = &[("large", 200), ("trees", 1200)];
const LARGE_EVERY: u64 = 25;
const REPORT_EVERY: Duration = Duration::from_secs(60);

#[derive(Default)]
struct Totals {
    rounds: AtomicU64,
    crashes: AtomicU64,
    /// Among the crashes.
    power_losses: AtomicU64,
    lost_sectors: AtomicU64,
    standby_crashes: AtomicU64,
    /// Calls that returned without an error.
    vacuums: AtomicU64,
    jobs: AtomicU64,
    /// Those that moved rows.
    shrinks: AtomicU64,
    interrupted: AtomicU64,
    // These six come from reports, which only `vacuum` returns.
    stopped: AtomicU64,
    several_passes: AtomicU64,
    truncated: AtomicU64,
    searched: AtomicU64,
    fell_short: AtomicU64,
    postponed: AtomicU64,
    /// What each writer has been told is committed.
    commits: [AtomicU64; WRITERS],
}

impl fmt::Display for Totals {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Totals { rounds, crashes, standby_crashes, vacuums, jobs, interrupted, .. } = self;
        let Totals { stopped, several_passes, truncated, commits, shrinks, .. } = self;
        let Totals { searched, fell_short, postponed, power_losses, lost_sectors, .. } = self;
        let commits: u64 = commits.iter().map(|count| count.load(SeqCst)).sum();
        write!(
            f,
            "{rounds:?} rounds, {crashes:?} crashes ({power_losses:?} of them power losses, which \
             undid {lost_sectors:?} sectors), {vacuums:?} vacuums \
             (at least {stopped:?} stopped early, {several_passes:?} with several index passes, \
             {truncated:?} truncating, {searched:?} with a search that succeeded, \
             {fell_short:?} with one that fell short, {postponed:?} pruning in Reap), \
             {jobs:?} maintain jobs, {shrinks:?} shrinks that moved rows, \
             {interrupted:?} more cancelled or ended, \
             {standby_crashes:?} standby crashes, {commits} commits"
        )
    }
}

fn number(variable: &str, default: u64) -> u64 {
    let parse = |text: String| text.parse().unwrap_or_else(|_| panic!("{variable} is no number"));
    env::var(variable).map_or(default, parse)
}

#[test]
fn writers_vacuums_and_crashes_lose_no_row() {
    let duration = Duration::from_secs(number("VACUUM_EXT_TORTURE_SECONDS", 8));
    let seed = number("VACUUM_EXT_TORTURE_SEED", 1);

    let mut primary = Cluster::with_power_switch(SETTINGS);
    let db = primary.connect();
    db.try_run(include_str!("schema.sql")).unwrap();
    db.run("SET wal_consistency_checking = ''");
    for (table, size) in &TABLES[1..] {
        db.run(&format!(
            "CALL book('{table}', 0,
                 'INSERT INTO {table} SELECT FROM generate_series(1, {size}) RETURNING 1, amount')"
        ));
    }
    let mut standby = primary.stock_standby(STANDBY_SETTINGS);

    let (totals, mut dice) = (&Totals::default(), Dice::new(seed));
    let (start, mut reported) = (Instant::now(), Instant::now());
    for round in 1.. {
        let tables = if round % LARGE_EVERY == 5 { LARGE } else { TABLES };
        if tables == LARGE {
            primary.connect().run("CALL fill_large()");
        }
        Round { seed: (seed, round), tables, totals, state: Default::default() }
            .play(&mut primary, &standby);
        if dice.one_in(8) {
            standby.crash();
            totals.standby_crashes.fetch_add(1, SeqCst);
        }
        let db = primary.connect();
        check_commits(&db, totals);
        standby.catch_up(&primary);
        let replica = standby.connect();
        // The standby goes first: the primary's checks prune pages, and it would replay that.
        let [theirs, ours] = [&replica, &db].map(|db| check(db, tables, round));
        assert_eq!(ours, theirs, "round {round}: the standby has other rows");
        if tables == LARGE {
            db.run("TRUNCATE large; UPDATE ledger SET rows = 0, amount = 0 WHERE name = 'large'");
        }
        // The standby keeps its WAL until a restartpoint.
        replica.run("CHECKPOINT");

        totals.rounds.store(round, SeqCst);
        let paths = [
            &totals.searched,
            &totals.fell_short,
            &totals.postponed,
            &totals.lost_sectors,
            &totals.shrinks,
        ];
        let has_covered = paths.iter().all(|count| count.load(SeqCst) > 0);
        assert!(has_covered || round < 40, "a path has not been taken: {totals}");
        if start.elapsed() >= duration && has_covered {
            break;
        }
        if reported.elapsed() >= REPORT_EVERY {
            reported = Instant::now();
            println!("after {} s: {totals}", start.elapsed().as_secs());
        }
    }
    fail_over(&mut primary, &standby, totals);
    // Dropping a cluster searches its log for failed assertions and inconsistent pages.
    drop((primary, standby));
    assert!(totals.vacuums.load(SeqCst) > totals.interrupted.load(SeqCst), "{totals}");
    println!("torture, seed {seed}, {} s, no damage: {totals}", start.elapsed().as_secs());
}

/// A server that never had the library takes over: core's `VACUUM` and new rows meet what we left.
fn fail_over(primary: &mut Cluster, standby: &Cluster, totals: &Totals) {
    standby.catch_up(primary);
    primary.stop();
    let db = standby.connect();
    assert!(db.is("SELECT pg_promote()"));
    check_commits(&db, totals);
    for (table, size) in TABLES {
        db.run(&format!("CALL write('{table}', 0, 'insert', {size}); VACUUM FREEZE {table}"));
        db.assert_sound(table);
    }
    check(&db, TABLES, totals.rounds.load(SeqCst));
}

/// A commit that was acknowledged has lasted. One more may have been under way.
fn check_commits(db: &Session, totals: &Totals) {
    for (writer, told) in totals.commits.iter().enumerate() {
        let kept = db.int(&format!("SELECT sum(commits) FROM ledger WHERE writer = {writer}"));
        let told = told.swap(kept as u64, SeqCst) as i64;
        assert!(kept == told || kept == told + 1, "{kept} of {told} commits have lasted");
    }
}

/// Returns a digest of each table's rows and their places.
fn check(db: &Session, tables: &[Table], round: u64) -> Vec<String> {
    let mut names: Vec<_> = tables.iter().map(|(name, _)| *name).chain(["ledger"]).collect();
    names.dedup();
    let server = if db.is("SELECT pg_is_in_recovery()") { "standby" } else { "primary" };
    let digest = |table: &str| {
        let mut findings = db.damage(table);
        if table != "ledger" {
            findings.extend(db.column(&format!("SELECT imbalance('{table}')")));
        }
        // `damage` has read every entry of the B-trees.
        if table == "methods" {
            findings.extend(db.column("SELECT oracle.wrong_answers('methods')"));
        }
        findings.truncate(12);
        assert!(findings.is_empty(), "round {round}, on the {server}: {findings:#?}");
        db.text(&format!("SELECT sum(hashtext((ctid, t)::text)) FROM {table} t"))
    };
    names.into_iter().map(digest).collect()
}
