//! A job puts off the work whose gain does not pay for it, and not for ever.

use super::bloated;
use crate::support::Session;

const JOB: &str = "CALL vacuum_ext.maintain(tables => '{t}')";

/// The buffers of `t` and its indexes that `statement` touches, by the server's count.
fn buffers(db: &Session, statement: &str) -> i64 {
    let so_far = || {
        db.flush_statistics();
        db.int(
            "SELECT heap_blks_read + heap_blks_hit + idx_blks_read + idx_blks_hit
             FROM pg_statio_user_tables WHERE relname = 't'",
        )
    };
    let before = so_far();
    db.run(statement);
    so_far() - before
}

fn analyses(db: &Session) -> i64 {
    db.int("SELECT pg_stat_get_analyze_count('t'::regclass)")
}

#[test]
fn ten_jobs_on_a_quiet_table_cost_two_and_a_half_vacuums_at_most() {
    let (_cluster, db) = bloated(&["max_parallel_maintenance_workers = 0"], &[]);
    db.run(
        "CREATE TABLE t (id int, k int, pad char(84)); INSERT INTO t SELECT i, i, '' FROM generate_series(1, 700000) i;
         ALTER TABLE t ADD PRIMARY KEY (id); SELECT pg_stat_force_next_flush(); VACUUM ANALYZE t",
    );
    let (whole, mut spent) = (db.pages("t") + db.pages("t_pkey"), 0);
    for night in 0..10 {
        db.run(&format!("UPDATE t SET k = k + 1 WHERE id IN (SELECT i * 11666 + {night} * 997 FROM generate_series(0, 59) i)"));
        db.flush_statistics();
        let is_predicted =
            db.is("SELECT needs_analyze FROM vacuum_ext.advise() WHERE relation = 't'::regclass");
        let (before, cost) = (analyses(&db), buffers(&db, JOB));
        assert_eq!(analyses(&db) > before, is_predicted, "night {night}");
        let reported = super::newest(&db, "t");
        let reported = reported.int("buffer_hits") + reported.int("buffer_reads");
        assert!(!is_predicted || reported * 10 > cost * 9, "{reported} of {cost}");
        spent += cost;
    }
    println!("{:.2} vacuums", spent as f64 / whole as f64);
    assert!(spent * 2 <= whole * 5, "{spent} buffers, and a whole vacuum reads {whole}");

    let before = analyses(&db);
    db.inject("week_later=on");
    db.run(JOB);
    assert_eq!((db.stubs("t"), analyses(&db)), (0, before + 1));
}

#[test]
#[cfg_attr(not(has_vector), ignore = "this server has no pgvector")]
fn ten_jobs_under_an_hnsw_index_cost_four_vacuums_at_most() {
    let (_cluster, db) = bloated(&["max_parallel_maintenance_workers = 0"], &[]);
    db.run(
        "CREATE EXTENSION vector; CREATE TABLE t (id int PRIMARY KEY, v vector(32)); SELECT setseed(0.5);
         INSERT INTO t SELECT i, ARRAY(SELECT random() FROM generate_series(1, 32) WHERE i > 0) FROM generate_series(1, 10000) i;
         CREATE INDEX ON t USING hnsw (v vector_l2_ops); SELECT pg_stat_force_next_flush(); VACUUM ANALYZE t",
    );
    let nearest = "SELECT id FROM t ORDER BY v <-> (SELECT v FROM t WHERE id = 333) LIMIT 10";
    let day = |day: u32| db.run(&format!("DELETE FROM t WHERE id % 333 = {day}; {nearest}"));
    day(11);
    let whole = buffers(&db, "VACUUM (INDEX_CLEANUP on, DISABLE_PAGE_SKIPPING) t");
    let night = |night| {
        day(night);
        buffers(&db, JOB)
    };
    let spent: i64 = (1..=10).map(night).sum();
    println!("{:.2} vacuums", spent as f64 / whole as f64);
    assert!(spent <= whole * 4, "{spent} buffers, and a whole vacuum touches {whole}");
    assert_eq!(db.column(nearest).len(), 10);
    db.run("DELETE FROM t WHERE id % 14 = 0");
    db.run(JOB);
    assert_eq!(db.stubs("t"), 0);
}

#[test]
fn tenants_with_a_dead_row_or_two_wait_for_a_week_and_take_little_history() {
    let (_cluster, db) = bloated(&[], &[]);
    let for_each = |statement: &str| {
        db.run(&format!(
            "DO $$ BEGIN FOR i IN 1..300 LOOP EXECUTE format('{statement}', 't' || i, i % 2); COMMIT; END LOOP; END $$;
             SELECT pg_stat_force_next_flush()"
        ));
    };
    for_each(
        "CREATE TABLE %I (id int PRIMARY KEY, k int); INSERT INTO %1$I SELECT generate_series(1, 500)",
    );
    db.run("VACUUM ANALYZE");
    for_each("UPDATE %I SET k = 1 WHERE id IN (1, 1 + 300 * %s)");
    let job = "CALL vacuum_ext.maintain(tables => '{t*}', fail_on => 'incomplete')";
    let vacuums = "SELECT sum(vacuum_count) FROM pg_stat_user_tables WHERE schemaname = 'public'";
    db.run(&[job; 3].join(";"));
    assert_eq!(db.int(vacuums), 300);
    db.inject("week_later=on");
    db.run(job);
    assert_eq!((db.int(vacuums), db.stored("t7")), (600, 500));
    assert!(db.int("SELECT max(pg_column_size(h.*)) FROM vacuum_ext.history_rows h") < 600);
}
