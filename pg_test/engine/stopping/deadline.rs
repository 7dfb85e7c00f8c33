//! The deadline, made to pass at an exact place.

use super::{POINTS, bloated, is_in_index};
use crate::engine::finish::oldest_xid_last;
use crate::engine::indexes::with_every_method;
use crate::support::{BLOATED, Cluster, Pause, Row, Session};

impl Session {
    /// Runs `sql`, which has a long `time_budget`, and lets that run out at `point`.
    pub fn run_late_at(&self, point: &str, sql: &str) -> Vec<Row> {
        let pause = self.pause_at(point);
        let run = self.spawn(sql);
        pause.reached();
        self.pass_deadline();
        // A stop interrupts a pause in an index, unless a page is locked.
        if !is_in_index(point) {
            pause.release();
        }
        let rows = run.rows();
        self.run("RESET vacuum_ext.inject");
        rows
    }

    fn vacuum_late_at(&self, point: &str, arguments: &str) -> Row {
        let sql = format!(
            "SELECT * FROM vacuum_ext.vacuum('t', time_budget => '1 h', process_toast => false, {arguments})"
        );
        let report = self.run_late_at(point, &sql).remove(0);
        assert_eq!(report.text("outcome"), "out_of_time", "at {point} with {arguments}");
        report
    }
}

#[test]
fn it_stops_every_step() {
    for (point, workers) in POINTS.into_iter().flat_map(|point| [(point, 0), (point, 2)]) {
        eprintln!("At {point}, with {workers} workers:");
        let (_cluster, db) = bloated(&[]);
        db.assert_resumable(&db.vacuum_late_at(point, &format!("workers => {workers}")));
    }
}

#[test]
fn an_index_that_is_left_halfway_is_not_taken_for_finished() {
    for method in ["t_k", "hash", "gist", "spgist", "gin", "bloom"] {
        let cluster = Cluster::start();
        let db = cluster.connect();
        db.run(&with_every_method(BLOATED));
        let others = db.text(&format!(
            "SELECT string_agg(indexrelid::regclass::text, ', ') FROM pg_index
             WHERE indrelid = 't'::regclass AND NOT indisprimary AND indexrelid <> '{method}'::regclass"
        ));
        db.run(&format!(
            "DROP INDEX {others}; ALTER TABLE t DROP CONSTRAINT t_pkey;
             SET vacuum_ext.split_btrees = off; SET vacuum_ext.split_gins = off"
        ));
        let report = db.vacuum_late_at("index_entry@4096", "workers => 0");
        assert_eq!((report.int("next_block"), db.stubs("t")), (0, 3200), "{method}");
        db.assert_resumable(&report);
    }
}

#[test]
fn relfrozenxid_does_not_pass_the_blocks_that_were_not_reached() {
    for workers in [0, 2] {
        let cluster = Cluster::start();
        let db = cluster.connect();
        oldest_xid_last(&db);
        let before = db.class("t", "relfrozenxid");
        // Only the leader is sure to notice at once, so the workers must leave it a range.
        let pauses = ["leader/scan_page", "worker/scan_page"].map(|point| db.pause_at(point));
        let run = db.spawn_vacuum(&format!(
            "'t', time_budget => '1 h', process_toast => false, \"freeze\" => true, workers => {workers}"
        ));
        pauses[0].reached();
        db.pass_deadline();
        pauses.into_iter().for_each(Pause::release);
        assert_eq!(run.row().text("outcome"), "out_of_time");
        assert_eq!(db.class("t", "relfrozenxid"), before);
        db.assert_sound("t");
    }
}

#[test]
fn line_pointers_that_are_reused_after_a_stop_keep_their_new_entries() {
    let (_cluster, db) = bloated(&[]);
    let next = db.vacuum_late_at("index@1", "workers => 0").int("next_block");
    db.run("VACUUM t; INSERT INTO t SELECT -i, i, '' FROM generate_series(1, 3200) i");
    // Something for the resumed run to delete, or it would leave the indexes alone.
    db.run("DELETE FROM t WHERE id = 1");
    assert_eq!(db.pages("t"), 240);
    db.vacuum(&format!("'t', strategy => 'complete', first_block => {next}"));
    assert_eq!([db.entries("t_pkey"), db.entries("t_k")], [9599; 2]);
    db.assert_sound("t");
}
