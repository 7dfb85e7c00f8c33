//! `shrink` on either side of logical replication.

use super::{DIGEST, LARGE_VALUES, SHRINK, SPARSE, beside, remedy, start, unfinished, warnings};
use crate::support::{Cluster, MAJOR, Session, skip, wait_for};

const LOGICAL: &[&str] = &["wal_level = logical"];

fn subscribe(copy: &Session, publisher: &Cluster, options: &str) {
    let host = publisher.data().with_file_name("");
    copy.run(&format!(
        "CREATE SUBSCRIPTION s CONNECTION 'host={} user=postgres' PUBLICATION p WITH ({options})",
        host.display()
    ));
}

fn assert_arrives(db: &Session, copy: &Session) {
    let end = db.text("SELECT pg_current_wal_lsn()");
    db.wait_until(&format!("SELECT replay_lsn >= '{end}' FROM pg_stat_replication"));
    assert_eq!(copy.text(DIGEST), db.text(DIGEST), "the subscriber has other rows");
}

#[test]
fn a_subscriber_keeps_the_same_rows() {
    let (publisher, db) = start(LOGICAL, &[SPARSE, LARGE_VALUES]);
    db.run("ALTER TABLE t ADD added int DEFAULT 7; CREATE PUBLICATION p FOR TABLE t");
    let (_subscriber, copy) =
        start(&[], &["CREATE TABLE t (id int PRIMARY KEY, n int, pad text, added int)"]);
    subscribe(&copy, &publisher, "copy_data");
    copy.wait_until("SELECT srsubstate = 'r' FROM pg_subscription_rel");
    db.run(&format!("{SHRINK}; INSERT INTO t VALUES (0)"));
    assert!(db.pages("t") < 70);
    assert_arrives(&db, &copy);

    // Such an update would stop the subscriber for good.
    db.run("DELETE FROM t WHERE id < 5000; ALTER TABLE t REPLICA IDENTITY NOTHING");
    assert!(db.refuses(SHRINK, "55000").hint.contains("REPLICA IDENTITY"));
    db.run(&format!("ALTER TABLE t REPLICA IDENTITY FULL; {SHRINK}; INSERT INTO t VALUES (1)"));
    assert_arrives(&db, &copy);
}

/// An apply worker without an index compares each row of the table in turn. With this type it stands
/// still at the value 6000 while somebody holds advisory lock 9.
const GATED: &str = "
    CREATE TYPE gated;
    CREATE FUNCTION gated_in(cstring) RETURNS gated STRICT IMMUTABLE LANGUAGE internal AS 'int4in';
    CREATE FUNCTION gated_out(gated) RETURNS cstring STRICT IMMUTABLE LANGUAGE internal AS 'int4out';
    CREATE TYPE gated (INPUT = gated_in, OUTPUT = gated_out, LIKE = int4);
    CREATE CAST (gated AS int) WITHOUT FUNCTION; CREATE CAST (int AS gated) WITHOUT FUNCTION AS ASSIGNMENT;
    CREATE FUNCTION same(a gated, b gated) RETURNS bool LANGUAGE plpgsql AS $$ BEGIN
        PERFORM pg_advisory_xact_lock_shared(9) WHERE 6000 IN (a::int, b::int);
        RETURN a::int = b::int;
    END $$;
    CREATE OPERATOR = (LEFTARG = gated, RIGHTARG = gated, FUNCTION = same);
    CREATE OPERATOR CLASS gated_ops DEFAULT FOR TYPE gated USING hash AS OPERATOR 1 =";

#[test]
fn a_subscriber_without_an_index_loses_no_change_to_a_move() {
    let fill = "INSERT INTO t SELECT i, 0, rpad('', 164) FROM generate_series(1, 9600) i;
                DELETE FROM t WHERE id::int % 4 <> 0";
    let plain = "CREATE TABLE t (id gated, n int, pad text)";
    let partitioned =
        format!("{plain} PARTITION BY RANGE (n); CREATE TABLE part PARTITION OF t DEFAULT");
    for (table, heap, is_enabled) in
        [(plain, "t", true), (&partitioned, "part", true), (plain, "t", false)]
    {
        let (publisher, db) = start(LOGICAL, &[&plain.replace("gated", "int"), fill]);
        db.run("ALTER TABLE t REPLICA IDENTITY FULL; CREATE PUBLICATION p FOR TABLE t");
        let (_subscriber, copy) = start(&[], &[GATED, table, fill]);
        subscribe(&copy, &publisher, &format!("copy_data = false, enabled = {is_enabled}"));
        let [step, emptied] = ["shrink_step", "shrink_emptied"].map(|point| copy.pause_at(point));
        let (gate, run) =
            (copy.another(), copy.spawn(&format!("CALL vacuum_ext.shrink('{heap}')")));
        step.reached();
        gate.run("SELECT pg_advisory_lock(9); ALTER SUBSCRIPTION s ENABLE");
        db.run("UPDATE t SET n = 1 WHERE id = 9600");
        gate.wait_until("SELECT true FROM pg_locks WHERE objid = 9 AND NOT granted");
        step.release();
        // The shrink now waits for the worker, or has moved that row behind its scan.
        gate.wait_until(&format!(
            "SELECT wait_event IN ('relation', 'Extension') OR wait_event = 'advisory' AND NOT EXISTS (
                 SELECT FROM {heap} WHERE ctid >= '(239,0)') FROM pg_stat_activity WHERE pid = {}",
            copy.pid
        ));
        gate.run("SELECT pg_advisory_unlock(9)");
        emptied.release();
        run.rows();
        assert_arrives(&db, &copy);
        assert!(copy.pages(heap) < 70, "{:#?}", warnings(&copy));
    }
}

#[test]
fn no_row_moves_while_any_tool_may_be_applying_a_change() {
    let (_cluster, db) = start(&[], &[SPARSE, "SELECT pg_replication_origin_create('pgl_node')"]);
    let (worker, pause) = (db.another(), db.pause_at("shrink_step"));
    let places = "SELECT sum(hashtext((ctid, id)::text)) FROM t";
    let run = db.spawn(SHRINK);
    pause.reached();
    let before = worker.text(&format!("BEGIN; LOCK t IN ROW EXCLUSIVE MODE; {places}"));
    pause.release();
    db.another().wait_until(&format!(
        "SELECT wait_event IN ('relation', 'Extension') FROM pg_stat_activity WHERE pid = {}",
        db.pid
    ));
    assert_eq!(worker.text(places), before, "rows have moved under the worker");
    worker.run("COMMIT");
    run.rows();
    assert!(warnings(&db).is_empty() && db.pages("t") < 70);
}

/// From 16 on, an apply worker that hears of the swap halfway through a change does not find its row.
#[test]
fn a_subscriber_loses_no_change_to_a_rebuild() {
    let table = "CREATE TABLE t (id int PRIMARY KEY, n int, pad text);
                 INSERT INTO t SELECT i, 0 FROM generate_series(1, 6000) i";
    let (publisher, db) = start(LOGICAL, &[table, "CREATE PUBLICATION p FOR TABLE t"]);
    let (_subscriber, copy) = start(&[], &[table, "ALTER TABLE t SET (fillfactor = 10)"]);
    subscribe(&copy, &publisher, "copy_data = false");
    // A later update of the row would hide the loss of an earlier one.
    db.run("CREATE SEQUENCE next");
    let write = |db: &Session| {
        let first = db.int("SELECT nextval('next')") * 10;
        db.run(&format!("UPDATE t SET n = 1 WHERE id BETWEEN {first} AND {first} + 9"));
    };
    let mut statements = Vec::new();
    beside(&db, &[&write], || {
        for _ in 0..12 {
            copy.run("ALTER INDEX t_pkey SET (fillfactor = 10); REINDEX INDEX t_pkey");
            copy.run("ALTER INDEX t_pkey RESET (fillfactor)");
            let (file, statement) = (copy.file("t_pkey"), remedy(&copy, "t_pkey"));
            copy.rows(&statement);
            assert_ne!(copy.file("t_pkey"), file);
            statements.push(statement);
        }
    });
    assert_arrives(&db, &copy);
    assert!(statements.iter().all(|statement| statement.contains("shrink")), "{statements:?}");
}

#[test]
fn a_table_that_is_replicated_both_ways_is_refused() {
    let (peer, _db) = start(LOGICAL, &[SPARSE, "CREATE PUBLICATION p FOR TABLE t"]);
    let (_cluster, db) = start(LOGICAL, &[SPARSE, "CREATE PUBLICATION back FOR TABLE t"]);
    let origin = if MAJOR >= 16 { "origin = none" } else { "enabled" };
    subscribe(&db, &peer, &format!("copy_data = false, {origin}"));
    let untouched = db.fingerprint("t");
    assert!(db.refuses(SHRINK, "55000").message.contains("both to and from"));
    assert_eq!(db.fingerprint("t"), untouched);
    assert!(remedy(&db, "t").starts_with("VACUUM FULL"));
    db.run(&format!("DROP PUBLICATION back; {SHRINK}"));
    assert!(db.pages("t") < 70);
}

#[test]
fn another_tool_that_could_take_a_move_for_the_newer_change_is_refused() {
    let origin = "SELECT pg_replication_origin_create('pgl_node')";
    let (_cluster, db) = start(&["track_commit_timestamp = on"], &[SPARSE, origin]);
    assert!(db.refuses(SHRINK, "55000").message.contains("commit time"));
    let slot = "SELECT pg_create_logical_replication_slot('out', 'test_decoding')";
    let (_cluster, db) = start(LOGICAL, &[SPARSE, origin, slot]);
    assert!(db.refuses(SHRINK, "55000").message.contains("both to and from"));
}

#[test]
fn no_move_is_sent_that_a_subscriber_would_refuse() {
    let table = "CREATE DOMAIN amount AS int; CREATE TABLE t (id int PRIMARY KEY, n amount, pad text, list amount[])";
    let fill = "INSERT INTO t SELECT i, 0, rpad('', 164), '{0}' FROM generate_series(1, 9600) i;
                UPDATE t SET n = CASE id WHEN 8000 THEN -1 END, list = '{-2}' WHERE id IN (8000, 8004);
                DELETE FROM t WHERE id % 4 <> 0";
    let mut rules = vec![
        "ALTER TABLE t ADD CHECK (n >= 0) NOT VALID",
        "ALTER DOMAIN amount ADD CHECK (VALUE <> -1) NOT VALID",
        "ALTER DOMAIN amount ADD CHECK (VALUE <> -2) NOT VALID",
    ];
    rules.extend((MAJOR >= 18).then_some("ALTER TABLE t ADD NOT NULL n NOT VALID"));
    for rule in rules {
        let (publisher, db) =
            start(LOGICAL, &[table, fill, rule, "CREATE PUBLICATION p FOR TABLE t"]);
        let (_subscriber, copy) = start(&[], &[table, fill, rule]);
        subscribe(&copy, &publisher, "copy_data = false, disable_on_error");
        db.run(&format!("{SHRINK}; INSERT INTO t VALUES (0, 0)"));
        copy.wait_until(
            "SELECT NOT subenabled OR EXISTS (SELECT FROM t WHERE id = 0) FROM pg_subscription",
        );
        assert!(
            copy.is("SELECT subenabled FROM pg_subscription"),
            "replication has stopped: {rule}"
        );
        assert!(unfinished(&db).contains("breaks a constraint"), "{rule}");
        assert_arrives(&db, &copy);
        // Where nobody hears of a move, no check runs.
        copy.run(SHRINK);
        assert!(copy.pages("t") < 80);
        db.run(&format!("DELETE FROM t WHERE id IN (8000, 8004); {SHRINK}"));
        assert!(db.pages("t") < 80);
        assert_arrives(&db, &copy);
    }
}

#[test]
fn a_published_table_that_a_subscriber_must_read_for_each_move_is_refused() {
    let (_cluster, db) = start(LOGICAL, &[&SPARSE.replace(" PRIMARY KEY", "")]);
    db.run("ALTER TABLE t REPLICA IDENTITY FULL; CREATE PUBLICATION p FOR ALL TABLES");
    assert!(
        db.refuses(SHRINK, "55000")
            .message
            .contains("REPLICA IDENTITY FULL and has no primary key")
    );
    // By any other index it compares whole rows, and stops at a type without equality.
    db.run("CREATE UNIQUE INDEX ON t (id)");
    db.refuses(SHRINK, "55000");
    assert!(remedy(&db, "t").starts_with("VACUUM FULL"));
    db.run(&format!("ALTER PUBLICATION p SET (publish = 'insert'); {SHRINK}"));
    assert!(db.pages("t") < 70);
}

#[test]
fn a_batch_is_undone_if_its_table_is_subscribed_to_meanwhile() {
    let (_cluster, db) = start(&[], &[SPARSE]);
    db.inject("shrink_row=hold(1)");
    let (worker, places) = (db.another(), "SELECT sum(hashtext((ctid, id)::text)) FROM t");
    worker.run("SELECT pg_advisory_lock(1)");
    let run = db.spawn(SHRINK);
    worker.wait_until_blocked(&db);
    worker.run(
        "SELECT pg_replication_origin_create('pgl_node'); BEGIN; LOCK t IN ROW EXCLUSIVE MODE",
    );
    let before = worker.text(places);
    worker.run("SELECT pg_advisory_unlock(1)");
    // It queues for only 50 ms, which a busy machine can miss. Then it waits outside the queue.
    db.another().wait_until(&format!(
        "SELECT EXISTS (SELECT FROM pg_locks WHERE NOT granted AND relation > 0 AND mode = 'ShareLock')
             OR now() - query_start > '5 s' AND wait_event = 'Extension'
         FROM pg_stat_activity WHERE pid = {}",
        db.pid
    ));
    assert_eq!(worker.text(places), before, "rows have moved under the worker");
    worker.run("COMMIT");
    run.rows();
}

#[test]
fn a_publication_that_forbids_updates_is_refused_and_gets_another_remedy() {
    let (_cluster, db) =
        start(LOGICAL, &[SPARSE, "CREATE PUBLICATION p FOR TABLE t WHERE (n = 0)"]);
    db.refuses(SHRINK, "42P10");
    db.rows(&remedy(&db, "t"));
    assert_eq!(db.pages("t"), 60);
}

const APPLIED: &str = "CREATE TABLE t AS SELECT generate_series(1, 6000) id;
    CREATE INDEX ids ON t (id) WITH (fillfactor = 10); ALTER INDEX ids RESET (fillfactor);
    SELECT pg_replication_origin_create('pgl_node')";

/// From 16 on, a worker without a key takes the live index with the lowest OID, valid or not.
#[test]
fn no_index_is_replaced_while_an_apply_worker_may_be_using_it() {
    for point in ["shrink_swap", "shrink_retire"] {
        let (_cluster, db) = start(&[], &[APPLIED]);
        let (worker, watcher, pause) = (db.another(), db.another(), db.pause_at(point));
        let (file, run) = (db.file("ids"), db.spawn(SHRINK));
        pause.reached();
        let states = "SELECT (indexrelid, indisvalid, indislive) FROM pg_index
                      WHERE indrelid = 't'::regclass ORDER BY indexrelid";
        let before = watcher.column(states);
        worker.run("BEGIN; LOCK t IN ROW EXCLUSIVE MODE");
        pause.release();
        watcher.wait_until(&format!(
            "SELECT wait_event IN ('relation', 'virtualxid', 'Extension') FROM pg_stat_activity WHERE pid = {}",
            db.pid
        ));
        assert_eq!(watcher.column(states), before, "the index was replaced under the worker");
        worker.run("COMMIT");
        run.rows();
        assert_ne!(db.file("ids"), file);
    }
}

#[test]
fn an_apply_worker_gets_no_unfinished_index_after_the_oids_have_wrapped() {
    let mut cluster = Cluster::start();
    for (next_oid, script) in [("-o4000000000", APPLIED), ("-o100000", SHRINK)] {
        cluster.stop();
        assert!(
            cluster
                .tool("pg_resetwal")
                .arg(next_oid)
                .arg(cluster.data())
                .output()
                .unwrap()
                .status
                .success()
        );
        cluster.launch_with(&[]);
        cluster.connect().run(script);
    }
    let db = cluster.connect();
    let is_old = "SELECT 'ids'::regclass::oid::int8 >= 4000000000";
    assert!(db.is(is_old) && db.is("SELECT reason ~ 'primary key' FROM vacuum_ext.history"));
    db.run(&format!("ALTER TABLE t ADD PRIMARY KEY (id); {SHRINK}"));
    assert!(!db.is(is_old));
}

#[test]
fn a_rebuild_does_not_leave_an_apply_worker_with_an_invalid_index() {
    let (_cluster, db) = start(&[], &[APPLIED, "INSERT INTO t VALUES (1)"]);
    db.error("CREATE UNIQUE INDEX CONCURRENTLY failed ON t (id)");
    db.run("UPDATE pg_index SET indisunique = false WHERE indexrelid = 'failed'::regclass");
    let file = db.file("ids");
    db.run(SHRINK);
    assert_eq!(db.file("ids"), file);
    db.run(&format!("DROP INDEX failed; {SHRINK}"));
    assert_ne!(db.file("ids"), file);
}

#[test]
fn a_decoder_on_a_standby_counts_and_keeps_its_slot() {
    if MAJOR < 16 {
        return skip("a standby of this version has no logical slots");
    }
    let catalog = "CREATE TABLE c WITH (user_catalog_table) AS SELECT generate_series(1, 6000) id;
        CREATE INDEX ids ON c (id) WITH (fillfactor = 10); ALTER INDEX ids RESET (fillfactor); VACUUM FREEZE c;
        SELECT pg_create_physical_replication_slot('physical', true)";
    let (primary, db) = start(LOGICAL, &[SPARSE, catalog]);
    let standby = primary.stock_standby(&[
        "primary_slot_name = physical",
        "hot_standby_feedback = on",
        "wal_receiver_status_interval = 1",
    ]);
    standby.catch_up(&primary);
    let (creator, replica) = (standby.connect(), standby.connect());
    let slot = creator.spawn("SELECT pg_create_logical_replication_slot('s', 'test_decoding')");
    wait_for("the slot", || {
        db.run("SELECT pg_log_standby_snapshot(); SELECT pg_switch_wal()");
        replica.rows("SELECT FROM pg_replication_slots WHERE confirmed_flush_lsn IS NOT NULL").pop()
    });
    slot.rows();
    db.wait_until("SELECT catalog_xmin IS NOT NULL FROM pg_replication_slots");
    db.run("CALL vacuum_ext.shrink('c')");
    db.run("SELECT pg_replication_origin_create('pgl_node')");
    standby.catch_up(&primary);
    assert!(!replica.is("SELECT conflicting FROM pg_replication_slots"));
    assert!(db.refuses(SHRINK, "55000").message.contains("both to and from"));
}
