//! An `UPDATE` copies a running multixact to the row's new page, with the XID of an updater that has
//! aborted. No run may move `relfrozenxid` past that XID.

use crate::support::{BLOATED, Cluster, Session};

const WINDOW: &str = "CALL vacuum_ext.maintain('1 h', '{t}', workers => 0)";

/// Row 8000 is in block 199.
struct Scene {
    db: Session,
    locker: Session,
    aborted: i64,
    _cluster: Cluster,
}

impl Scene {
    /// The only room for the row is in `block`, or else in a new one. `before` runs on the table.
    fn new(block: Option<u32>, before: &str) -> Scene {
        let cluster = Cluster::without_page_images();
        let db = cluster.connect();
        db.run(BLOATED.rsplit_once(';').unwrap().0);
        db.run("ALTER TABLE t ALTER pad SET STORAGE plain");
        if let Some(block) = block {
            db.run(&format!("DELETE FROM t WHERE (ctid::text::point)[0] = {block}"));
        }
        db.run(&format!("VACUUM (FREEZE, INDEX_CLEANUP on) t; {before}"));
        let (updater, locker) = (db.another(), db.another());
        updater.run("BEGIN; UPDATE t SET pad = '' WHERE id = 8000");
        let aborted = updater.int("SELECT xid(pg_current_xact_id())");
        db.burn_xids(5);
        locker.run("BEGIN; SELECT FROM t WHERE id = 8000 FOR KEY SHARE");
        updater.run("ROLLBACK");
        Scene { db, locker, aborted, _cluster: cluster }
    }

    fn move_row(&self) {
        let moved = "UPDATE t SET pad = repeat('x', 7000) WHERE id = 8000 RETURNING ctid";
        assert!(!self.locker.another().text(moved).starts_with("(199,"));
        assert_eq!(self.carriers(), 1, "the multixact was not copied");
    }

    fn frozenxid(&self) -> i64 {
        self.db.class("t", "relfrozenxid").parse().unwrap()
    }

    /// The tuples that have the aborted updater in their multixact.
    fn carriers(&self) -> i64 {
        self.locker.another().int(&format!(
            "SELECT count(*) FROM generate_series(0, oracle.pages('t') - 1) block,
                 heap_page_items(get_raw_page('t', block))
             WHERE CASE WHEN t_infomask & 4096 > 0 THEN EXISTS (
                 SELECT FROM pg_get_multixact_members(t_xmax) WHERE xid = '{}' AND mode ~ 'upd') END",
            self.aborted
        ))
    }

    /// A later run may have frozen the copy, once the locker has ended.
    #[track_caller]
    fn assert_held(&self, when: &str) {
        let is_held = self.frozenxid() <= self.aborted || self.carriers() == 0;
        assert!(is_held, "{when}: relfrozenxid has passed the updater");
    }

    fn finish(self) {
        self.locker.run("COMMIT");
        self.db.run("RESET vacuum_ext.inject; VACUUM FREEZE t");
        self.db.assert_sound("t");
    }
}

#[test]
fn a_move_in_any_step_of_a_run_keeps_relfrozenxid_back() {
    let points = ["cutoffs", "planned", "scan_page@150", "scan_done", "index", "reap_page@150"];
    for point in points {
        // Onto a page that was skipped as frozen, one that was read, and one that is added.
        for (block, from) in [(Some(10), 4000), (Some(10), 0), (None, 4000)] {
            let deletes = format!(
                "DELETE FROM t WHERE id > {from} AND id % 3 = 0; INSERT INTO t (id) SELECT 0 WHERE {from} = 0"
            );
            let scene = Scene::new(block, &deletes);
            let (db, before) = (&scene.db, scene.frozenxid());
            db.inject("postpone_all=on");
            let pause = db.pause_at(point);
            let run = db.spawn("CALL vacuum_ext.run('t', workers => 0)");
            pause.reached();
            scene.move_row();
            pause.release();
            run.rows();
            scene.assert_held(&format!("{point}, {block:?}, {from}"));
            assert!(scene.frozenxid() >= before);
            scene.finish();
        }
    }
}

#[test]
fn a_move_that_leaves_no_trace_on_its_page_keeps_relfrozenxid_back() {
    // Onto a later page that a worker has read, and onto an earlier one in a window that then ends.
    for (block, is_window) in [(230, false), (10, true)] {
        let scene = Scene::new(
            Some(block),
            "DELETE FROM t WHERE id % 3 = 0; INSERT INTO t (id) VALUES (0)",
        );
        let (db, other) = (&scene.db, scene.db.another());
        db.run("SET min_parallel_table_scan_size = 0; SET vacuum_freeze_min_age = 0");
        let [before, after] = ["scan_page@192", "reap_page@200"].map(|point| db.pause_at(point));
        let run =
            db.spawn(if is_window { WINDOW } else { "CALL vacuum_ext.run('t', workers => 1)" });
        before.reached();
        if !is_window {
            other.wait_until_idle(db);
        }
        scene.move_row();
        scene.locker.run("COMMIT");
        other.burn_xids(1);
        other.run("SELECT FROM t WHERE ctid >= '(199,0)' AND ctid < '(200,0)'");
        before.release();
        after.reached();
        if is_window {
            db.pass_deadline();
        }
        after.release();
        run.rows();
        scene.assert_held(&format!("block {block}"));
        db.run(&format!("RESET vacuum_ext.inject; {}", WINDOW.replace("'1 h'", "NULL")));
        scene.finish();
    }
}

#[test]
fn a_finished_locker_that_an_updater_copies_from_its_own_version_keeps_relfrozenxid_back() {
    let cluster = Cluster::without_page_images();
    let db = cluster.connect();
    db.run(BLOATED.rsplit_once(';').unwrap().0);
    db.run("ALTER TABLE t ALTER pad SET STORAGE plain; DELETE FROM t WHERE id BETWEEN 401 AND 420");
    db.run("VACUUM (FREEZE, INDEX_CLEANUP on) t; DELETE FROM t WHERE id % 3 = 0");
    let (locker, updater) = (db.another(), db.another());
    locker.run("BEGIN; SELECT FROM t WHERE id = 8000 FOR KEY SHARE");
    let moved =
        "BEGIN; UPDATE t SET pad = repeat('x', 3000) WHERE id = 8000 RETURNING ctid < '(11,0)'";
    assert!(updater.is(moved));
    locker.run("COMMIT");
    db.run("SET vacuum_freeze_min_age = 0");
    db.inject("postpone_all=on");
    let pause = db.pause_at("index_cleanup");
    let scanned = db.pause_at("scan_done");
    let run = db.spawn("CALL vacuum_ext.run('t', workers => 0)");
    scanned.reached();
    updater.run("UPDATE t SET pad = repeat('x', 7000) WHERE id = 8000");
    scanned.release();
    pause.reached();
    updater.run("COMMIT");
    pause.release();
    run.rows();
    let too_old = "SELECT count(*) FROM pg_class c, generate_series(0, oracle.pages('t') - 1) block,
        heap_page_items(get_raw_page('t', block))
        WHERE relname = 't' AND t_xmax <> 0 AND t_infomask & 4096 = 0 AND age(t_xmax) > age(relfrozenxid)";
    assert_eq!(db.int(too_old), 0, "relfrozenxid has passed the locker");
    db.run("VACUUM FREEZE t");
}

#[test]
fn a_move_while_the_run_waits_for_the_pinned_page_keeps_relfrozenxid_back() {
    let scene = Scene::new(None, "DELETE FROM t WHERE id % 3 = 0");
    let db = &scene.db;
    let cursor = db.open_cursor("SELECT id FROM t WHERE ctid = '(199,1)'");
    db.run("SET vacuum_freeze_table_age = 0; SET vacuum_freeze_min_age = 0");
    let run = db.spawn("CALL vacuum_ext.run('t', workers => 0)");
    cursor.another().wait_until(&format!(
        "SELECT wait_event_type = 'BufferPin' FROM pg_stat_activity WHERE pid = {}",
        db.pid
    ));
    scene.move_row();
    cursor.run("COMMIT");
    run.rows();
    scene.assert_held("pinned");
    scene.finish();
}

#[test]
fn a_move_between_two_windows_keeps_relfrozenxid_back() {
    for locker_ends_first in [false, true] {
        let scene = Scene::new(Some(10), "DELETE FROM t WHERE id % 3 = 0");
        let db = &scene.db;
        db.inject("tiny_dead_set=on");
        db.run_late_at("scan_page@100", WINDOW);
        let moved =
            "UPDATE t SET pad = repeat('x', 7000) WHERE id = 8000 RETURNING ctid < '(64,0)'";
        assert!(db.another().is(moved) && scene.carriers() == 1);
        if locker_ends_first {
            scene.locker.run("COMMIT");
        }
        db.run(&WINDOW.replace("'1 h'", "NULL"));
        assert!(db.is("SELECT bool_or(reason ~ 'went on from block') FROM vacuum_ext.history"));
        scene.assert_held("between windows");
        scene.finish();
    }
}

#[test]
fn windows_advance_relfrozenxid_though_a_multixact_is_always_open() {
    let cluster = Cluster::without_page_images();
    let db = cluster.connect();
    db.run(&format!("{BLOATED}; CREATE TABLE parent AS SELECT 1; SET vacuum_freeze_min_age = 0"));
    let before = db.class("t", "relfrozenxid");
    let lockers = [db.another(), db.another()];
    lockers.iter().for_each(|locker| locker.run("BEGIN; SELECT FROM parent FOR SHARE"));
    let mut windows = 0;
    while db.class("t", "relfrozenxid") == before {
        assert!(windows < 8, "relfrozenxid never advances");
        lockers[windows % 2].run("COMMIT; BEGIN; SELECT FROM parent FOR SHARE");
        // Every pass takes two windows.
        if windows % 2 == 0 {
            db.run(&format!("DELETE FROM t WHERE id % 40 = {windows} + 1"));
            lockers.iter().for_each(|l| l.run("COMMIT; BEGIN; SELECT FROM parent FOR SHARE"));
            db.inject("tiny_dead_set=on");
            db.run_late_at("scan_page@100", WINDOW);
        } else {
            db.run(&WINDOW.replace("'1 h'", "NULL"));
        }
        windows += 1;
    }
    db.assert_intact("t");
}

#[test]
fn the_evidence_of_earlier_releases_is_void_and_their_position_stays() {
    let cluster = Cluster::without_page_images();
    let db = cluster.connect();
    db.run(&format!("{BLOATED}; SET vacuum_freeze_min_age = 0"));
    let before = db.class("t", "relfrozenxid");
    db.inject("tiny_dead_set=on");
    db.run_late_at("scan_page@100", WINDOW);
    db.tamper(
        "UPDATE vacuum_ext.state_rows SET state = replace(state::text, 'settled_ev', 'ev')::jsonb",
    );
    db.run(WINDOW);
    let resumed =
        "SELECT relfrozenxid_advanced FROM vacuum_ext.history WHERE reason ~ 'went on from'";
    assert_eq!(db.column(resumed), ["f"]);
    assert_eq!((db.stored("t"), db.class("t", "relfrozenxid")), (6400, before));
}

#[test]
fn the_manual_finds_and_mends_a_relfrozenxid_that_has_gone_too_far() {
    let page = include_str!("../../docs/aftercare.md").replace("orders", "t");
    let mut scripts = page.split("```sql\n").skip(1).map(|rest| rest.split("```").next().unwrap());
    let (find, mend) = (scripts.next().unwrap(), scripts.next().unwrap());
    let scene = Scene::new(None, "SELECT");
    scene.move_row();
    scene.db.run("VACUUM t");
    scene.locker.run("COMMIT");
    let (db, passed) = (&scene.db, scene.aborted + 1);
    db.run(&format!("UPDATE pg_class SET relfrozenxid = '{passed}' WHERE relname = 't'"));
    let found = db.rows(find);
    assert!(found.len() == 1 && found[0].text("msg").starts_with("update xid"), "{found:?}");
    let rows = db.text("SELECT sum(hashtext(t::text)) FROM t");
    db.run(mend);
    assert_eq!((db.rows(find).len(), db.text("SELECT sum(hashtext(t::text)) FROM t")), (0, rows));
    db.assert_sound("t");
}
