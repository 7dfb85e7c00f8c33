//! The remedies of `bloat` where `shrink` is not the answer, and the WAL that they write.

use super::{SHRINK, SPARSE, remedy, sizes, start, unfinished, warnings};
use crate::support::Session;

/// Pastes the relation's remedy, which must halve it, and returns that statement.
#[track_caller]
fn paste(db: &Session, relation: &str) -> String {
    let (statement, before) = (remedy(db, relation), db.pages(relation));
    db.rows(&statement);
    assert!(db.pages(relation) * 2 <= before, "{statement}");
    statement
}

#[test]
fn waste_that_shrink_cannot_give_back_has_a_remedy_that_names_its_lock() {
    let (_cluster, db) = start(
        &[],
        &[
            SPARSE,
            "CREATE TABLE narrow AS SELECT i, rpad('', 300) AS gone FROM generate_series(1, 5000) i;
             ALTER TABLE narrow DROP gone;
             CREATE MATERIALIZED VIEW m AS SELECT i, rpad('', 200) FROM generate_series(1, 5000) i
                 WHERE i % coalesce(current_setting('test.every', true), '1')::int = 0;
             CREATE UNIQUE INDEX ON m (i); SET test.every = 5; REFRESH MATERIALIZED VIEW CONCURRENTLY m;
             SELECT lo_from_bytea(i, noise(i, 40)::bytea) FROM generate_series(100001, 103000) i;
             SELECT lo_unlink(i) FROM generate_series(100001, 102999) i WHERE i % 10 > 0;
             CREATE TABLE slots (during int4range, EXCLUDE USING gist (during WITH &&));
             INSERT INTO slots SELECT int4range(i, i + 1) FROM generate_series(1, 20000) i;
             DELETE FROM slots WHERE lower(during) % 20 > 0"],
    );
    db.run("CALL vacuum_ext.shrink('narrow')");
    assert!(unfinished(&db).contains("dropped columns"));
    let catalog_index = "pg_largeobject_loid_pn_index";
    for relation in ["narrow", "m", catalog_index, "pg_largeobject", "slots_during_excl"] {
        assert!(paste(&db, relation).contains("/* locks "), "{relation}");
    }
}

#[test]
fn a_table_whose_order_matters_is_refused_and_rewritten_in_order() {
    for (order, command) in [
        ("ALTER TABLE t CLUSTER ON t_pkey", "CLUSTER"),
        ("CREATE INDEX ON t USING brin (id)", "VACUUM FULL"),
    ] {
        let (_cluster, db) = start(&[], &[SPARSE, order]);
        let untouched = db.fingerprint("t");
        assert!(db.refuses(SHRINK, "55000").hint.contains("keep_order => false"));
        assert_eq!(db.fingerprint("t"), untouched);
        assert!(paste(&db, "t").starts_with(command));
        let in_order = "SELECT array_agg(id ORDER BY ctid) = array_agg(id ORDER BY id) FROM t";
        // An empty end needs no move.
        db.run(&format!("DELETE FROM t WHERE id > 8000; {SHRINK}"));
        assert!(db.is(in_order) && db.pages("t") == 50);
        db.run("DELETE FROM t WHERE id < 4000; CALL vacuum_ext.shrink('t', keep_order => false)");
        assert!(!db.is(in_order) && db.pages("t") < 30);
    }
}

#[test]
fn a_remedy_says_so_if_it_overrides_vacuum_truncate() {
    for (rows, call) in [("id % 4 <> 0", "shrink("), ("id > 100", "run(")] {
        let (_cluster, db) = start(&[], &[&SPARSE.replace("id % 4 <> 0", rows)]);
        assert!(!remedy(&db, "t").contains("/*"));
        db.run("ALTER TABLE t SET (vacuum_truncate = false)");
        let statement = paste(&db, "t");
        assert!(statement.contains(call) && statement.contains("vacuum_truncate"), "{statement}");
    }
}

#[test]
fn chunks_without_an_owner_are_named_and_the_remedy_removes_them() {
    let (_cluster, db) = start(
        &[],
        &["CREATE TABLE t (id int PRIMARY KEY, body text);
           INSERT INTO t SELECT i, noise(i, 150) FROM generate_series(1, 800) i"],
    );
    let old = db.old_snapshot();
    db.run("DELETE FROM t WHERE id > 790; VACUUM FULL t");
    old.run("COMMIT");
    db.run(&format!("DELETE FROM t WHERE id % 4 <> 0; {SHRINK}"));
    let why = unfinished(&db);
    assert!(why.contains("belongs to no row") && why.contains("VACUUM FULL"), "{why}");
    let (toast, before) = (db.class("t", "reltoastrelid::regclass"), sizes(&db, "t")["t toast"]);
    db.rows(&remedy(&db, &toast));
    assert!(sizes(&db, "t")["t toast"] * 3 < before);
}

#[test]
fn a_damaged_page_costs_only_its_own_relation_the_figures() {
    let (mut cluster, db) = start(&[], &[SPARSE, "CREATE INDEX t_n ON t (n)"]);
    let file = cluster.data().join(db.file("t_pkey"));
    drop(db);
    cluster.stop();
    let file = std::fs::File::options().write(true).open(file).unwrap();
    std::os::unix::fs::FileExt::write_all_at(&file, &[0x55; 100], 8192 * 5 + 4000).unwrap();
    cluster.launch_with(&[]);
    let db = cluster.connect();
    let unknown = "SELECT relation FROM vacuum_ext.bloat() WHERE bytes IS NULL";
    assert_eq!(db.column(unknown), ["t_pkey"]);
    assert!(warnings(&db).iter().any(|warning| warning.message.contains("public.t_pkey")));
    assert!(remedy(&db, "t").contains("shrink"));
}

#[test]
fn the_wal_of_a_remedy_is_foreseen_and_a_far_cheaper_rewrite_is_advised() {
    let table = |rows: u32, indexes: usize, deleted: &str| {
        let columns = ["a", "b", "c", "d"].into_iter().take(indexes);
        let indexes =
            String::from_iter(columns.map(|column| format!("CREATE INDEX ON t ({column});")));
        format!(
            "CREATE TABLE t (id int PRIMARY KEY, a int, b int, c int, d int, pad char(60));
             INSERT INTO t SELECT i, hashint4(i), hashint4(-i), hashint8(i + 7), hashint4(i + 99), ''
             FROM generate_series(1, {rows}) i; {indexes} DELETE FROM t WHERE {deleted}"
        )
    };
    for (script, relation, command) in [
        (table(60_000, 0, "id % 10 < 7"), "t", "CALL vacuum_ext.shrink"),
        (table(60_000, 2, "id <= 12000"), "t", "CALL vacuum_ext.shrink"),
        (table(60_000, 4, "id <= 30000"), "t", "CALL vacuum_ext.shrink"),
        (table(60_000, 1, "id > 20000"), "t", "CALL vacuum_ext.run"),
        (table(60_000, 1, "id % 2 = 0"), "t_a_idx", "REINDEX"),
        (table(300_000, 4, "id <= 150000"), "t", "VACUUM FULL"),
    ] {
        let (_cluster, db) = start(&[], &[&script, "CHECKPOINT"]);
        let row = db.row(&format!(
            "SELECT * FROM vacuum_ext.bloat('t') WHERE relation = '{relation}'::regclass"
        ));
        let before = db.text("SELECT pg_current_wal_insert_lsn()");
        db.rows(row.text("remedy"));
        let (written, foreseen) = (
            db.int(&format!("SELECT pg_current_wal_insert_lsn() - '{before}'")),
            row.int("wal_bytes"),
        );
        assert!(row.text("remedy").starts_with(command), "{row:?}");
        assert!(written < foreseen * 2 && foreseen < written * 2, "{written} bytes for {row:?}");
    }
}

#[test]
fn values_of_a_column_that_has_become_plain_get_remedies_that_work_in_turn() {
    let (_cluster, db) = start(
        &[],
        &["CREATE TABLE t (id int, \"Body\" text);
           INSERT INTO t SELECT i, noise(i, 600) FROM generate_series(1, 200) i;
           DELETE FROM t WHERE id % 4 <> 0; ALTER TABLE t ALTER \"Body\" SET STORAGE plain"],
    );
    let toast = || db.class("t", "reltoastrelid::regclass");
    let before = db.pages(&toast());
    (0..3).for_each(|_| _ = db.rows(&remedy(&db, &toast())));
    assert!(db.pages(&toast()) * 3 < before);
}

#[test]
fn a_key_that_upserts_may_use_is_not_left_to_reindex_concurrently() {
    let (_cluster, db) = start(&[], &[SPARSE, "CALL vacuum_ext.shrink('t', reindex => false)"]);
    db.run("SELECT pg_stat_reset()");
    assert!(paste(&db, "t_pkey").contains("shrink"));
}

#[test]
fn where_shrink_would_refuse_such_a_key_is_rebuilt_with_a_word_on_upserts() {
    let (_cluster, db) = start(&[], &[SPARSE, "CREATE INDEX ON t USING brin (id); VACUUM t"]);
    let statement = paste(&db, "t_pkey");
    assert!(statement.contains("CONCURRENTLY") && statement.contains("ON CONFLICT"), "{statement}");
}
