//! Pages that another backend has pinned, and that therefore cannot be pruned.

use super::FREEZE;
use crate::support::{BLOATED, Cluster, Likeness, Session, Twins, wait_for};

const WAITS_FOR_A_PIN: &str = "SELECT true FROM pg_stat_activity WHERE wait_event = 'BufferPin'";

#[test]
fn a_pinned_page_is_not_pruned_but_its_stubs_and_xids_count() {
    let stubs = "VACUUM (INDEX_CLEANUP off) t; DELETE FROM t WHERE id % 3 = 1";
    let cluster = Cluster::without_page_images();
    cluster.connect().run(&format!("{BLOATED}; {stubs}"));
    let twins = Twins::of(cluster);
    let xmin = twins.ours.text("SELECT xmin FROM t WHERE ctid = '(0,2)'");
    let cursors = twins.both().map(|db| {
        db.run("SET vacuum_freeze_min_age = 0");
        db.open_cursor("SELECT * FROM t WHERE ctid = '(0,2)'")
    });
    twins.core.run("VACUUM (INDEX_CLEANUP on) t");
    twins.ours.vacuum("'t', workers => 1, strategy => 'complete'");
    twins.assert_alike("t", Likeness::Exact);
    assert_eq!((twins.ours.stored("t"), twins.ours.stubs("t")), (3200 + 14, 0));
    assert_eq!(twins.ours.class("t", "relfrozenxid"), xmin);
    cursors[1].run("COMMIT");
    twins.ours.assert_sound("t");
}

/// A page in each of four ranges.
const PINNED: [u32; 4] = [0, 70, 140, 239];

fn pin_old_pages(db: &Session) -> [Session; 4] {
    db.run(BLOATED);
    PINNED.map(|block| {
        db.open_cursor(&format!("SELECT * FROM t WHERE ctid IN ('({block},1)', '({block},2)')"))
    })
}

const PAGES_TO_FREEZE: &str =
    "SELECT count(DISTINCT block) FROM oracle.items('t') WHERE NOT frozen";

#[test]
fn an_aggressive_run_does_the_other_pages_and_waits_for_the_pinned_ones() {
    for workers in [0, 3] {
        let cluster = Cluster::start();
        let (db, other) = (cluster.connect(), cluster.connect());
        let cursors = pin_old_pages(&db);
        let run = db.spawn_vacuum(&format!("{FREEZE}, workers => {workers}"));
        other.wait_until(WAITS_FOR_A_PIN);
        assert_eq!(other.int(PAGES_TO_FREEZE), 4);
        // The last first: a page that stays pinned must not hold up those behind it.
        for (left, cursor) in cursors.iter().enumerate().rev() {
            cursor.run("COMMIT");
            other.wait_until(&format!("SELECT ({PAGES_TO_FREEZE}) = {left}"));
        }
        assert!(run.row().is("relfrozenxid_advanced"));
        assert_eq!(db.map_bits("t"), (240, 240));
        db.assert_sound("t");
    }
}

#[test]
fn the_next_pinned_page_is_named_when_one_is_let_go() {
    let cluster = Cluster::start();
    let db = cluster.connect();
    let cursors = pin_old_pages(&db);
    let run = db.spawn_vacuum(FREEZE);
    for (block, cursor) in PINNED.iter().zip(&cursors) {
        let notice = wait_for("a word about the pin", || db.notices().pop()).message;
        assert!(notice.starts_with(&format!("waiting to freeze block {block} of")), "{notice}");
        cursor.run("COMMIT");
    }
    assert!(run.row().is("relfrozenxid_advanced"));
    db.assert_sound("t");
}

#[test]
fn a_run_that_stops_early_still_does_a_page_whose_pin_has_gone() {
    let cluster = Cluster::start();
    let db = cluster.connect();
    let cursors = pin_old_pages(&db);
    let pause = db.pause_at("scan_page@100");
    let run = db.spawn_vacuum(&format!("{FREEZE}, workers => 0, time_budget => '1 h'"));
    pause.reached();
    cursors[0].run("COMMIT");
    db.pass_deadline();
    pause.release();
    let report = run.row();
    assert!(report.text("reason").contains("block 70 is pinned"), "{report:?}");
    assert_eq!(db.int("SELECT min(block) FROM oracle.items('t') WHERE NOT frozen"), 70);
    db.assert_intact("t");
}

#[test]
fn a_wait_for_a_pin_can_be_cancelled() {
    let cluster = Cluster::start();
    let (db, other) = (cluster.connect(), cluster.connect());
    let _cursors = pin_old_pages(&db);
    let before = db.class("t", "relfrozenxid");
    let run = db.spawn_vacuum(&format!("{FREEZE}, workers => 3"));
    other.wait_until(WAITS_FOR_A_PIN);
    assert_eq!(other.int(PAGES_TO_FREEZE), 4);
    other.cancel(&db);
    assert_eq!(run.error().code, "57014");
    db.assert_nothing_left();
    assert_eq!(db.class("t", "relfrozenxid"), before);
    db.assert_intact("t");
}

#[test]
fn a_dead_row_on_a_pinned_page_is_waited_for_or_holds_relfrozenxid_back() {
    let cluster = Cluster::start();
    let (db, other) = (cluster.connect(), cluster.connect());
    db.run("CREATE TABLE t AS SELECT 1 id; VACUUM FREEZE t");
    db.burn_xids(10);
    let xmin = db.text("INSERT INTO t VALUES (2) RETURNING xmin");
    db.run("DELETE FROM t WHERE id = 2");
    db.burn_xids(10);
    let cursor = db.open_cursor("SELECT * FROM t WHERE ctid = '(0,1)'");
    db.vacuum("'t'");
    assert_eq!((db.stored("t"), db.class("t", "relfrozenxid")), (2, xmin));

    let run = db.spawn_vacuum(FREEZE);
    other.wait_until(WAITS_FOR_A_PIN);
    cursor.run("COMMIT");
    run.rows();
    assert_eq!((db.stored("t"), db.map_bits("t")), (1, (1, 1)));
    db.assert_sound("t");
}

#[test]
fn more_pinned_pages_than_can_be_put_off_are_waited_for_in_place() {
    let cluster = Cluster::start();
    let [db, reader, other] = [(); 3].map(|()| cluster.connect());
    db.run(BLOATED);
    reader.run("SET enable_seqscan = off; BEGIN");
    for block in 0..40 {
        reader.run(&format!(
            "DECLARE c{block} CURSOR FOR SELECT * FROM t WHERE ctid IN ('({block},1)', '({block},2)');
             FETCH c{block}"
        ));
    }
    let run = db.spawn_vacuum(&format!("{FREEZE}, workers => 0"));
    other.wait_until(WAITS_FOR_A_PIN);
    assert_eq!(other.int(PAGES_TO_FREEZE), 240);
    reader.run("COMMIT");
    run.rows();
    assert_eq!((db.map_bits("t"), db.entries("t_k")), ((240, 240), 6400));
    db.assert_sound("t");
}

#[test]
fn a_page_that_is_pinned_for_a_moment_is_pruned_at_the_end() {
    let cluster = Cluster::start();
    let db = cluster.connect();
    // A query does not prune a page that has room.
    db.run(&BLOATED.replace("pad text)", "pad text) WITH (fillfactor = 50)"));
    let cursor = cluster.connect().open_cursor("SELECT id FROM t WHERE ctid = '(100,1)'");
    let pause = db.pause_at("scan_page@200");
    let run = db.spawn_vacuum("'t', workers => 0, strategy => 'complete'");
    pause.reached();
    cursor.run("COMMIT");
    pause.release();
    assert_eq!(run.row().int("tuples_removed"), 3200);
    assert_eq!((db.stored("t"), db.stubs("t")), (6400, 0));
    db.assert_sound("t");
}
