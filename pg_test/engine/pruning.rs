//! Pages of every kind end as core's `VACUUM` leaves them.

use crate::support::{BLOATED, Comparison, HOT_CHAINS, Likeness, MANY_ROUNDS};

/// Finished multixacts: of lockers, with a committed updater, and with an aborted one.
const MULTIXACTS: &str = "
    BEGIN; SELECT count(*) FROM (SELECT FROM t WHERE id % 5 < 3 FOR KEY SHARE) locked;
    SAVEPOINT a; SELECT count(*) FROM (SELECT FROM t WHERE id % 5 = 0 FOR SHARE) locked;
    SAVEPOINT b; UPDATE t SET k = k WHERE id % 5 = 1;
    SAVEPOINT c; UPDATE t SET k = k WHERE id % 5 = 2; ROLLBACK TO c;
    COMMIT";

const SPARSE_DELETES: &str = "DELETE FROM t WHERE id IN (1, 401, 5002, 9599)";

#[test]
fn deleted_rows_go_and_are_counted() {
    Comparison::COMPLETE.after(&[BLOATED], |db, report| {
        assert_eq!((db.stored("t"), db.stubs("t"), db.map_bits("t").0), (6400, 0, 240));
        let row = &report[0];
        let counts = ["pages_scanned", "tuples_removed", "tuples_live", "lp_dead_left"];
        assert_eq!(counts.map(|count| row.int(count)), [240, 3200, 6400, 0]);
        assert_eq!(row.int("index_rounds"), 1);
        assert_eq!(row.text("indexes_vacuumed"), "{t_pkey,t_k}");
    });
}

#[test]
fn hot_chains_collapse() {
    for comparison in [Comparison::COMPLETE, Comparison::FREEZE] {
        comparison.after(&[HOT_CHAINS], |db, _| {
            assert!(db.int("SELECT count(*) FROM oracle.items('t') WHERE lp_flags = 2") > 1000);
        });
    }
}

#[test]
fn aborted_work_is_undone() {
    let aborts = "
        BEGIN; INSERT INTO t SELECT -i, i FROM generate_series(1, 2000) i; ROLLBACK;
        BEGIN; DELETE FROM t WHERE id % 7 = 0; ROLLBACK;
        BEGIN; UPDATE t SET n = 4 WHERE id % 9 = 0; UPDATE t SET n = 5 WHERE id % 18 = 0; ROLLBACK;
        BEGIN; UPDATE t SET n = 6 WHERE id % 11 = 0;
        SAVEPOINT s; UPDATE t SET k = 0 WHERE id % 22 = 0; ROLLBACK TO s; COMMIT";
    Comparison::COMPLETE.after(&[HOT_CHAINS, aborts], |db, _| assert_eq!(db.stored("t"), 5500));
}

#[test]
fn open_transactions_keep_what_they_may_need() {
    let open = "
        BEGIN; INSERT INTO t SELECT -i, i FROM generate_series(1, 500) i; PREPARE TRANSACTION 'a';
        BEGIN; DELETE FROM t WHERE id BETWEEN 1001 AND 1300; PREPARE TRANSACTION 'b';
        DELETE FROM t WHERE id BETWEEN 3001 AND 3300;
        INSERT INTO t SELECT -i, i FROM generate_series(501, 1500) i";
    for comparison in [Comparison::COMPLETE, Comparison::FREEZE] {
        comparison.after(&[BLOATED, open], |db, report| {
            assert_eq!(db.stored("t"), 7900);
            assert_eq!(report[0].int("tuples_recently_dead"), 200);
        });
    }
}

#[test]
fn freezing_leaves_no_xid() {
    Comparison::FREEZE.after(&[BLOATED], |db, report| {
        assert_eq!(db.map_bits("t"), (240, 240));
        assert_eq!(report[0].int("tuples_frozen"), 6400);
        assert!(report[0].is("relfrozenxid_advanced"));
    });
}

#[test]
fn finished_multixacts_are_pruned_and_frozen() {
    Comparison::COMPLETE.after(&[BLOATED, MULTIXACTS], |db, _| assert_eq!(db.stored("t"), 6400));
    Comparison::FREEZE.after(&[BLOATED, MULTIXACTS], |db, _| {
        assert_eq!(db.class("t", "mxid_age(relminmxid)"), "0");
    });
}

#[test]
fn pages_of_291_rows_lose_their_first_last_and_all_rows() {
    let setup = "
        CREATE TABLE t (k int);
        INSERT INTO t SELECT NULL FROM generate_series(1, 291 * 130);
        CREATE INDEX ON t (k);
        DELETE FROM t WHERE (SELECT CASE p[0]::int % 4 WHEN 0 THEN p[1] IN (1, 291) WHEN 1 THEN p[1] > 1
                                    WHEN 2 THEN true ELSE p[1]::int % 32 = 0 END
                             FROM CAST(ctid::text AS point) p)";
    Comparison::COMPLETE.after(&[setup], |db, _| assert_eq!(db.pages("t"), 130));
}

#[test]
fn an_empty_table_is_done() {
    Comparison::SMALL.after(&["CREATE TABLE t (id int PRIMARY KEY)"], |db, _| {
        assert_eq!(db.class("t", "reltuples"), "0");
    });
}

#[test]
fn a_table_without_indexes_needs_no_second_pass() {
    let no_index = "DROP INDEX t_k; ALTER TABLE t DROP CONSTRAINT t_pkey; VACUUM t;
                    DELETE FROM t WHERE id % 3 = 1 OR id > 9000";
    Comparison::COMPLETE.after(&[BLOATED, no_index], |db, report| {
        assert_eq!((db.stored("t"), db.stubs("t")), (3000, 0));
        assert_eq!(report[0].int("index_rounds"), 0);
    });
}

#[test]
fn a_full_dead_set_causes_more_rounds() {
    let comparison = Comparison {
        arguments: "strategy => 'complete', maintenance_work_mem => '64kB'",
        ..Comparison::COMPLETE
    };
    comparison.after(&[MANY_ROUNDS], |_, report| assert!(report[0].int("index_rounds") > 1));
}

#[test]
fn frozen_pages_are_skipped_and_relfrozenxid_advances() {
    let comparison = Comparison { likeness: Likeness::SkippedPages, ..Comparison::SMALL };
    comparison.after(&[BLOATED, "VACUUM FREEZE t", SPARSE_DELETES], |_, report| {
        assert_eq!(report[0].int("pages_scanned"), 4);
        assert_eq!(report[0].int("pages_skipped_frozen"), 236);
        assert!(report[0].is("relfrozenxid_advanced"));
    });
}

#[test]
fn disable_page_skipping_reads_every_page() {
    let comparison = Comparison {
        options: "INDEX_CLEANUP on, DISABLE_PAGE_SKIPPING",
        arguments: "strategy => 'complete', disable_page_skipping => true",
        ..Comparison::COMPLETE
    };
    comparison.after(&[BLOATED, "VACUUM FREEZE t", SPARSE_DELETES], |_, report| {
        assert_eq!(report[0].int("pages_scanned"), 240);
    });
}

#[test]
fn stubs_of_an_earlier_run_are_reaped() {
    let earlier = "VACUUM (INDEX_CLEANUP off) t; DELETE FROM t WHERE id % 100 = 1";
    Comparison::COMPLETE.after(&[BLOATED, earlier], |db, _| assert_eq!(db.stubs("t"), 0));
}
