//! The merge of the pending list, held up halfway.

use crate::support::{Cluster, Session};

/// Whoever compares the key in its `test.stops_at` waits for advisory lock 1.
const STOPPABLE: &str = "
    CREATE FUNCTION compare(a int, b int) RETURNS int IMMUTABLE LANGUAGE plpgsql AS $$ BEGIN
        IF current_setting('test.stops_at', true) IN (a::text, b::text) THEN
            PERFORM pg_advisory_xact_lock_shared(1);
        END IF;
        RETURN btint4cmp(a, b);
    END $$;
    CREATE OPERATOR CLASS stoppable FOR TYPE int[] USING gin AS
        OPERATOR 1 && (anyarray, anyarray), OPERATOR 2 @> (anyarray, anyarray),
        FUNCTION 1 compare(int, int), FUNCTION 2 ginarrayextract(anyarray, internal, internal),
        FUNCTION 3 ginqueryarrayextract, FUNCTION 4 ginarrayconsistent, STORAGE int;
    CREATE TABLE t AS SELECT 1 id, '{-1}'::int[] tags;
    CREATE INDEX g ON t USING gin (tags stoppable)";
const INSERT: &str = "INSERT INTO t SELECT i, ARRAY[0, 1 + i % 2] FROM generate_series(1, 3000) i";
const VACUUM: &str = "'t', workers => 0, strategy => 'complete', truncate => false";
const STANDS: &str = "SELECT true FROM pg_locks WHERE locktype = 'advisory' AND NOT granted";

/// The list has dead TIDs, and the tree has only the key -1. The second session holds the lock.
fn start() -> (Cluster, Session, Session) {
    let cluster = Cluster::start();
    let (db, holder) = (cluster.connect(), cluster.connect());
    db.run(&format!("{STOPPABLE}; {INSERT}; DELETE FROM t WHERE id % 3 = 0"));
    holder.run("SELECT pg_advisory_lock(1)");
    (cluster, db, holder)
}

#[test]
fn a_merge_that_is_under_way_is_waited_for() {
    let (cluster, db, holder) = start();
    let merger = cluster.connect();
    merger.run("SET test.stops_at = 0");
    let merge = merger.spawn("SELECT gin_clean_pending_list('g')");
    holder.wait_until(STANDS);
    let run = db.spawn_vacuum(VACUUM);
    holder.wait_until(&format!(
        "SELECT wait_event = 'page' OR state = 'idle' AND query ~ 'workers => 0'
         FROM pg_stat_activity WHERE pid = {}",
        db.pid
    ));
    holder.run("SELECT pg_advisory_unlock(1)");
    merge.rows();
    run.rows();
    assert_eq!(db.stubs("t"), 0);
    db.assert_exact();
}

#[test]
fn our_merge_does_not_chase_the_rows_that_come_meanwhile() {
    let (_cluster, db, holder) = start();
    db.run("SET test.stops_at = -1");
    let run = db.spawn_vacuum(VACUUM);
    holder.wait_until(STANDS);
    holder.run(&format!("{INSERT}; SELECT pg_advisory_unlock(1)"));
    run.rows();
    let pending = db.int("SELECT n_pending_tuples FROM gin_metapage_info(get_raw_page('g', 0))");
    assert!(pending > 2000, "it chased the inserts");
    db.assert_exact();
}
