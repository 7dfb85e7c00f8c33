//! `auto` and `maintain` skip only what the application does not pay for, and not for ever.

use super::{MAINTAIN, start};
use crate::support::{BLOATED, Session, Twins};

const AUTO: &str = "CALL vacuum_ext.run('t')";

/// After each of ten rounds of `work`, in which `:n` counts up, `query` must cost what it costs
/// under core. It runs on a copy of the pages' state: its first run marks the entries that it meets.
#[track_caller]
fn assert_costs_as_with_core(setup: &str, work: &str, query: &str, runs_each_round: bool) {
    let twins = Twins::new(setup);
    let vacuums = [(&twins.core, "VACUUM (INDEX_CLEANUP on) t"), (&twins.ours, AUTO)];
    for round in 0..=10 {
        for (db, vacuum) in vacuums {
            if round > 0 {
                db.run(&work.replace(":n", &round.to_string()));
            }
            db.flush_statistics();
            db.run(vacuum);
        }
        if runs_each_round || round == 8 {
            let [core, ours] = twins.both().map(|db| db.cost(query).int("buffers"));
            assert!(ours <= core + 2, "{ours} buffers against {core} in round {round}: {setup}");
        }
    }
}

fn queue(index: &str, order: &str) -> String {
    format!(
        "CREATE TABLE t (id int, state text, pad char(20)) WITH (fillfactor = 70);
         INSERT INTO t SELECT i, 'ready', '' FROM generate_series(1, 40000) i ORDER BY {order};
         CREATE INDEX ON t (id) INCLUDE (pad); CREATE INDEX ON t {index}; ANALYZE t"
    )
}

#[test]
fn the_head_of_a_queue_stays_cheap() {
    // The update reads no index, so that nothing but the vacuum can learn of the dead entries.
    let work = "UPDATE t SET state = 'done' WHERE id + 0 BETWEEN :n * 3000 - 2999 AND :n * 3000";
    let first = "SELECT * FROM t WHERE state = 'ready' ORDER BY id LIMIT 1";
    for index in ["(id) WHERE state = 'ready'", "(state, id)"] {
        for order in ["i", "md5(i::text)"] {
            assert_costs_as_with_core(&queue(index, order), work, first, false);
        }
    }
}

/// Every third round is quiet. Its run finds stubs whose entries have left one index already.
#[test]
fn a_schedule_whose_index_never_grows_stays_cheap() {
    assert_costs_as_with_core(
        "CREATE TABLE t (id int, due int, pad char(20)) WITH (fillfactor = 70);
         INSERT INTO t SELECT i, i * 7919 % 40009, '' FROM generate_series(1, 40000) i;
         CREATE INDEX ON t (id) INCLUDE (pad); CREATE INDEX ON t (due) WITH (fillfactor = 50); ANALYZE t",
        "UPDATE t SET due = 20000 + id % 20000 WHERE due + 0 < :n * 1500 AND :n % 3 > 0",
        "SELECT * FROM t ORDER BY due LIMIT 1",
        false,
    );
}

#[test]
fn a_table_that_is_read_by_index_only_scans_keeps_its_map() {
    assert_costs_as_with_core(
        "CREATE TABLE t (id int PRIMARY KEY, k int, pad char(40)) WITH (fillfactor = 70);
         INSERT INTO t SELECT i, i, '' FROM generate_series(1, 20000) i; CREATE INDEX ON t (k); ANALYZE t",
        "UPDATE t SET k = k + 20000 WHERE id % 20 = :n",
        "SELECT count(id) FROM t WHERE id < 3000",
        true,
    );
}

#[test]
fn an_index_only_scan_that_comes_now_and_then_is_expected_again() {
    let twins = Twins::new(
        "CREATE TABLE t (id int PRIMARY KEY, k int, pad char(60)) WITH (fillfactor = 70);
         INSERT INTO t SELECT i, 0, '' FROM generate_series(1, 20000) i; CREATE INDEX ON t (k); ANALYZE t",
    );
    for round in 0..=12 {
        for (db, vacuum) in [(&twins.core, "VACUUM t"), (&twins.ours, AUTO)] {
            db.run(&format!(
                "UPDATE t SET k = abs(hashint4(id + {round})) WHERE hashint4(id * 16 + {round}) % 20 = 0"
            ));
            db.flush_statistics();
            db.run(vacuum);
        }
        if round % 3 == 0 {
            let query = "SELECT count(id) FROM t WHERE id < 3000";
            let [core, ours] = twins.both().map(|db| db.cost(query).int("buffers"));
            assert!(ours <= core + 2, "{ours} buffers against {core} in round {round}");
        }
    }
}

#[test]
fn a_small_purge_is_not_put_off_once_its_entries_are_known_to_lie_in_runs() {
    assert_costs_as_with_core(
        "CREATE TABLE t (id int PRIMARY KEY); INSERT INTO t SELECT generate_series(1, 300000);
         DELETE FROM t WHERE id < 20000; ANALYZE t",
        "DELETE FROM t WHERE id + 0 < 20000 + :n * 1000",
        "SELECT min(id) FROM t",
        true,
    );
}

#[test]
fn a_few_stubs_wait_for_a_week_however_many_runs_or_jobs_come() {
    for statement in [AUTO, MAINTAIN] {
        let (_cluster, db) = start(&format!(
            "{BLOATED}; VACUUM ANALYZE t; DELETE FROM t WHERE id BETWEEN 481 AND 519"
        ));
        let stubs = |db: &Session| {
            db.run(statement);
            db.stubs("t")
        };
        assert_eq!([&db; 12].map(stubs), [26; 12], "{statement}");
        db.inject("week_later=on");
        assert_eq!(stubs(&db), 0, "{statement}");
    }
}

#[test]
fn stubs_that_stay_by_request_do_not_keep_a_table_due() {
    let (_cluster, db) =
        start(&format!("{BLOATED}; VACUUM ANALYZE t; DELETE FROM t WHERE id BETWEEN 481 AND 519"));
    for night in 0..12 {
        if night == 6 {
            db.inject("week_later=on");
        }
        db.run("CALL vacuum_ext.maintain(tables => '{t}', strategy => 'selective')");
    }
    assert_eq!(db.int("SELECT count(*) FROM vacuum_ext.history WHERE relation = 'public.t'"), 2);
}

#[test]
fn the_few_rows_that_an_old_snapshot_does_not_hold_are_removed() {
    let (_cluster, db) =
        start(&format!("{BLOATED}; VACUUM ANALYZE t; DELETE FROM t WHERE id < 200"));
    let _snapshot = db.old_snapshot();
    db.run(&format!("DELETE FROM t WHERE id + 0 > 200; {MAINTAIN}"));
    assert_eq!(db.stored("t"), 6400 - 133);
}

#[test]
fn what_a_job_finds_behind_its_resumed_position_is_done_in_the_same_job() {
    let (_cluster, db) = start(BLOATED);
    db.inject("tiny_dead_set=on");
    db.run_late_at("scan_page@100", "CALL vacuum_ext.maintain('1 h', '{t}')");
    db.run(&format!("DELETE FROM t WHERE id + 0 < 1000; {MAINTAIN}"));
    assert_eq!((db.stored("t"), db.stubs("t")), (db.int("SELECT count(*) FROM t"), 0));
}
