//! Vacuums and shrinks with random options, under writers, cancels, crashes and power losses, with a stock standby.
//! Beside each round run the scenes of `staged`, the shrinks of `replication`, and the launcher.
//!
//! | Variable | Meaning |
//! |---|---|
//! | `VACUUM_EXT_TORTURE_SECONDS` | No round starts after this time, once every path has been taken. |
//! | `VACUUM_EXT_TORTURE_SEED` | Fixes what each actor tries. |

mod choices;
mod keys;
mod lockers;
mod replication;
mod round;
mod staged;
mod totals;

use std::env;
use std::sync::atomic::Ordering::SeqCst;
use std::thread;
use std::time::{Duration, Instant};

use crate::support::Dice;
use crate::support::{Cluster, Session};
use choices::Table;
use replication::Replication;
use round::Round;
use totals::Totals;

const SETTINGS: &[&str] = &[
    "wal_consistency_checking = 'all'",
    // Small, so that changed pages reach the disk between checkpoints.
    "shared_buffers = 4MB",
    "bgwriter_lru_maxpages = 100",
    "max_wal_size = 128MB",
    "wal_keep_size = 512MB",
    "deadlock_timeout = 100ms",
    "log_min_error_statement = panic",
    // The launcher comes for any dead row, and freezes new rows although the standby gives no feedback.
    "autovacuum_naptime = 1",
    "autovacuum_vacuum_threshold = 0",
    "autovacuum_vacuum_scale_factor = 0",
    "vacuum_ext.inject = 'fresh_always=on'",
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

const LAUNCH: &str = "SET ROLE janitor;
    SELECT vacuum_ext.start('{postgres}', '{trees, bare, methods, toasted, large, ledger}')";

const WRITERS: usize = 3;
const TABLES: &[Table] =
    &[("trees", 1200), ("trees", 1200), ("bare", 900), ("methods", 400), ("toasted", 100)];
/// The tables of one round in `LARGE_EVERY`.
const LARGE: &[Table] = &[("large", 200), ("trees", 1200)];
const LARGE_EVERY: u64 = 25;
const REPORT_EVERY: Duration = Duration::from_secs(60);

fn number(variable: &str, default: u64) -> u64 {
    let parse = |text: String| text.parse().unwrap_or_else(|_| panic!("{variable} is no number"));
    env::var(variable).map_or(default, parse)
}

#[test]
fn writers_vacuums_and_crashes_lose_no_row() {
    let duration = Duration::from_secs(number("VACUUM_EXT_TORTURE_SECONDS", 8));
    let seed = number("VACUUM_EXT_TORTURE_SEED", 1);

    let mut primary = Cluster::with_power_switch(SETTINGS);
    primary.connect().try_run(include_str!("multixacts.sql")).unwrap();
    let copy = format!("CREATE DATABASE {} TEMPLATE postgres STRATEGY file_copy", staged::DATABASE);
    primary.connect_to("template1", "postgres").run(&copy);
    staged::connect(&primary).try_run(include_str!("staged.sql")).unwrap();
    let db = primary.connect();
    db.try_run(include_str!("schema.sql")).unwrap();
    db.run("SET wal_consistency_checking = ''; CREATE ROLE janitor SUPERUSER");
    for (table, size) in &TABLES[1..] {
        db.run(&format!(
            "CALL book('{table}', 0,
                 'INSERT INTO {table} SELECT FROM generate_series(1, {size}) RETURNING 1, amount')"
        ));
    }
    let mut standby = primary.stock_standby(STANDBY_SETTINGS);
    let replication = Replication::start();

    let (totals, mut dice) = (&Totals::default(), Dice::new(seed));
    let (start, mut reported) = (Instant::now(), Instant::now());
    for round in 1.. {
        let tables = if round % LARGE_EVERY == 5 { LARGE } else { TABLES };
        if tables == LARGE {
            primary.connect().run("CALL fill_large()");
        }
        primary.connect().run(LAUNCH);
        let actors = Round { seed: (seed, round), tables, totals, state: Default::default() };
        thread::scope(|scope| {
            scope.spawn(|| replication.play(actors.seed, totals, || !actors.is_over()));
            actors.play(&mut primary, &standby);
        });
        if dice.one_in(8) {
            standby.crash();
            totals.standby_crashes.fetch_add(1, SeqCst);
        }
        let db = primary.connect();
        stop_launcher(&db, totals);
        check_commits(&db, totals);
        standby.catch_up(&primary);
        let replica = standby.connect();
        // The standby goes first: the primary's checks prune pages, and it would replay that.
        let [theirs, ours] = [&replica, &db].map(|db| check(db, tables, round));
        assert_eq!(ours, theirs, "round {round}: the standby has other rows");
        let [theirs, ours] =
            [&standby, &primary].map(|it| check_staged(&staged::connect(it), round));
        assert_eq!(ours, theirs, "round {round}: the standby has other rows in the staged tables");
        if tables == LARGE {
            // A TID that GIN has kept by mistake shows only once a new row has it.
            db.run("CALL add_to_large(12000)");
            standby.catch_up(&primary);
            for db in [&replica, &db] {
                let findings = db.column("SELECT imbalance('large')");
                assert!(findings.is_empty(), "{}, after a refill: {findings:#?}", when(db, round));
            }
            db.run("TRUNCATE large; UPDATE ledger SET rows = 0, amount = 0 WHERE name = 'large'");
        }
        // The standby keeps its WAL until a restartpoint.
        replica.run("CHECKPOINT");

        totals.rounds.store(round, SeqCst);
        let has_covered = totals.has_taken_every_path();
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
    replication.finish();
    // Dropping a cluster searches its log for failed assertions and inconsistent pages.
    drop((primary, standby));
    assert!(totals.vacuums.load(SeqCst) > totals.interrupted.load(SeqCst), "{totals}");
    println!("torture, seed {seed}, {} s, no damage: {totals}", start.elapsed().as_secs());
}

/// It may have come back after the crash, and the checks need pages that stand still.
fn stop_launcher(db: &Session, totals: &Totals) {
    db.run("SELECT vacuum_ext.stop()");
    db.wait_until("SELECT count(*) = 0 FROM pg_stat_activity WHERE backend_type ~ 'vacuum_ext'");
    let runs = db.int(&format!(
        "SELECT count(*) FROM vacuum_ext.history_rows WHERE role_oid = 'janitor'::regrole
         AND outcome = 'done' AND run_id > {}",
        totals.last_run_id.swap(db.int("SELECT last_value FROM vacuum_ext.run_id") as u64, SeqCst)
    ));
    totals.launched.fetch_add(runs as u64, SeqCst);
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
    let db = staged::connect(standby);
    db.run(&format!("VACUUM FREEZE {}", staged::TABLES.join(", ")));
    check_staged(&db, totals.rounds.load(SeqCst));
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
    let when = when(db, round);
    let check = |table: &str| {
        let mut findings = db.damage(table);
        findings.extend(db.column(&lockers::old_updaters(table)));
        if table != "ledger" {
            findings.extend(db.column(&format!("SELECT imbalance('{table}')")));
        }
        // `damage` has read every entry of the B-trees.
        if table == "methods" {
            findings.extend(db.column("SELECT oracle.wrong_answers('methods')"));
        }
        findings.truncate(12);
        assert!(findings.is_empty(), "{when}: {findings:#?}");
        digest(db, table)
    };
    names.into_iter().map(check).collect()
}

/// The same, for the tables of the staged scenes.
fn check_staged(db: &Session, round: u64) -> [String; 4] {
    let when = when(db, round);
    for table in [lockers::IN_RUN, lockers::BETWEEN_WINDOWS] {
        lockers::assert_no_old_updaters(table, &db.rows(&lockers::old_updaters(table)), &when);
    }
    let mut findings = db.column("SELECT wrong_rows()");
    findings.extend(staged::TABLES.iter().flat_map(|table| db.damage(table)).take(12));
    assert!(findings.is_empty(), "{when}: {findings:#?}");
    staged::TABLES.map(|table| digest(db, table))
}

fn when(db: &Session, round: u64) -> String {
    let server = if db.is("SELECT pg_is_in_recovery()") { "standby" } else { "primary" };
    format!("round {round}, on the {server}")
}

fn digest(db: &Session, table: &str) -> String {
    db.text(&format!("SELECT sum(hashtext((ctid, t)::text)) FROM {table} t"))
}
