//! What we log: replay after a crash and on a stock standby, and conflicts.

use std::fs::{self, File};
use std::io::Write;

use crate::support::{BLOATED, Cluster, Dice, HOT_CHAINS, Session};

/// Everything about the pages that WAL must carry.
fn layout(db: &Session) -> Vec<String> {
    db.column(
        "SELECT concat_ws(' ', aspect, place, value) FROM oracle.state('t')
         WHERE place LIKE '% block %' AND aspect <> 'free' OR aspect IN ('page types', 'size')
         ORDER BY 1",
    )
}

/// Runs `work`, and asserts that a standby and crash recovery both arrive at the primary's pages.
fn assert_replays(mut primary: Cluster, work: impl FnOnce(&mut Cluster)) {
    let standby = primary.stock_standby(&[]);
    work(&mut primary);
    let expected = layout(&primary.connect());
    standby.catch_up(&primary);
    primary.crash();
    for db in [standby.connect(), primary.connect()] {
        assert!(layout(&db) == expected, "replay gave other pages");
        db.assert_intact("t");
    }
    primary.connect().assert_sound("t");
}

fn every_kind_of_record(cluster: &mut Cluster) {
    let db = cluster.connect();
    db.run(BLOATED);
    db.run(
        "UPDATE t SET pad = '' WHERE id % 10 = 1;
         DELETE FROM t WHERE id > 8000 OR id BETWEEN 2000 AND 4000; CHECKPOINT;
         SET min_parallel_index_scan_size = 0; SET wal_consistency_checking = 'all'",
    );
    let first = "'t', workers => 2, strategy => 'complete', last_block => 150";
    db.hold_both_at("scan_page", first).release().rows();
    db.vacuum("'t', workers => 2, strategy => 'complete', \"freeze\" => true");
    let pages = db.pages("t");
    assert_eq!(db.map_bits("t"), (pages, pages));
}

#[test]
fn replay_gives_the_same_pages_with_checksums() {
    assert_replays(Cluster::start(), every_kind_of_record);
}

#[test]
fn replay_gives_the_same_pages_without_checksums() {
    assert_replays(Cluster::without_checksums(&[]), every_kind_of_record);
}

#[test]
fn replay_needs_no_page_images() {
    assert_replays(Cluster::without_page_images(), |cluster| {
        let db = cluster.connect();
        db.run(&format!("{BLOATED}; DELETE FROM t WHERE id > 8000; CHECKPOINT"));
        db.vacuum("'t', workers => 1, \"freeze\" => true");
    });
}

#[test]
fn an_empty_page_that_was_never_logged_is_logged_before_its_map_bit() {
    assert_replays(Cluster::without_checksums(&[]), |cluster| {
        let db = cluster.connect();
        db.run("CREATE TABLE t AS SELECT 1 id");
        let path = cluster.data().join(db.file("t"));
        cluster.stop();
        // As a crash leaves an extension: a zero page, and one with nothing but a header.
        let mut pages = [0; 2 * 8192];
        let header = [24u16, 8192, 8192, 8192 + 4].map(u16::to_ne_bytes).concat();
        pages[8192 + 12..][..8].copy_from_slice(&header);
        File::options().append(true).open(path).unwrap().write_all(&pages).unwrap();
        cluster.launch_with(&[]);
        let db = cluster.connect();
        db.vacuum("'t', truncate => false");
        let pages = db.column(
            "SELECT (all_visible, pg_freespace('t', blkno) > 8000) FROM pg_visibility('t')",
        );
        assert_eq!(pages, ["(t,t)", "(f,t)", "(t,t)"]);
    });
}

#[test]
fn a_page_marked_all_visible_is_written_out() {
    let mut cluster = Cluster::without_checksums(&[]);
    let db = cluster.connect();
    // With the hints already on disk, the page's flag is the only change.
    db.run("CREATE TABLE t AS SELECT generate_series(1, 1000); SELECT count(*) FROM t; CHECKPOINT");
    db.vacuum("'t'");
    cluster.restart();
    let db = cluster.connect();
    assert_eq!(db.map_bits("t").0, 5);
    db.assert_intact("t");
}

#[test]
fn a_crash_in_any_step_leaves_a_sound_table() {
    let mut cluster = Cluster::with(&["min_parallel_index_scan_size = 0"]);
    cluster.connect().run(&format!("{BLOATED}; DELETE FROM t WHERE id > 8000; CHECKPOINT"));
    for point in ["scan_page@100", "btree_page@9", "indexes_done", "reap_page@100", "relstats"] {
        let db = cluster.connect();
        let pause = db.pause_at(point);
        let run = db.spawn_vacuum("'t', workers => 2, strategy => 'complete'");
        pause.reached();
        cluster.connect().flush_wal();
        cluster.crash();
        run.error();
        cluster.connect().assert_intact("t");
    }
    let db = cluster.connect();
    assert_eq!((db.stored("t"), db.stubs("t")), (5334, 0));
    db.assert_sound("t");
}

/// Puts back one half of each page, or both. Returns how many are then neither old nor new.
fn tear(new: &mut [u8], old: &[u8]) -> usize {
    let mut torn = 0;
    for (block, page) in new.chunks_mut(8192).enumerate() {
        let old = old.chunks(8192).nth(block).unwrap_or(&[0; 8192]);
        let (whole, lost) = (page.to_vec(), [0..4096, 4096..8192, 0..8192][block % 3].clone());
        page[lost.clone()].copy_from_slice(&old[lost]);
        torn += usize::from(*page != *old && *page != whole);
    }
    torn
}

/// As if the power had failed in the middle of writing every page that the vacuum changed.
fn assert_survives_torn_pages(mut cluster: Cluster, arguments: &str) {
    let db = cluster.connect();
    // Pages to prune, with chains and without, pages that need only their map bit, and pages that
    // can only get hints.
    let more = |sign| format!("INSERT INTO t SELECT {sign}generate_series(10001, 14000)");
    db.run(&format!("{HOT_CHAINS}; {}", more('+')));
    db.run("DELETE FROM t WHERE id BETWEEN 11001 AND 13000 AND id % 2 = 0");
    let snapshot = db.old_snapshot();
    db.run(&format!("{}; CHECKPOINT; SET min_parallel_index_scan_size = 0", more('-')));
    let path = |file: &str| cluster.data().join(file);
    let files = [db.file("t"), db.file("t") + "_vm", db.file("t_pkey"), db.file("t_k")];
    let files = files.map(|file| (path(&file), fs::read(path(&file)).unwrap_or_default()));
    let control = path("global/pg_control");
    let at_checkpoint = fs::read(&control).unwrap();

    db.vacuum(&format!("'t', workers => 1, strategy => 'complete', {arguments}"));
    let expected = layout(&db);
    drop(snapshot);
    cluster.stop();
    let mut torn = 0;
    for (path, old) in files {
        let mut bytes = fs::read(&path).unwrap();
        torn += tear(&mut bytes, &old);
        fs::write(path, bytes).unwrap();
    }
    assert!(torn > 150, "only {torn} pages are torn");
    fs::write(control, at_checkpoint).unwrap();
    cluster.launch_with(&[]);

    let db = cluster.connect();
    assert!(layout(&db) == expected, "recovery gave other pages");
    assert_eq!(db.int("SELECT count(*) FROM t"), 5500 + 7000);
    db.assert_sound("t");
}

#[test]
fn torn_pages_are_mended_by_recovery() {
    for arguments in ["hint_bits => 'always'", "\"freeze\" => true"] {
        assert_survives_torn_pages(Cluster::start(), arguments);
        assert_survives_torn_pages(Cluster::without_checksums(&[]), arguments);
    }
}

/// What a standby's snapshot from before `change` counts after our vacuum, unless it is cancelled.
fn old_standby_count(primary: Cluster, change: &str, arguments: &str) -> Option<i64> {
    let db = primary.connect();
    db.run("CREATE TABLE t AS SELECT generate_series(1, 2000) id; CREATE INDEX ON t (id)");
    db.run("VACUUM FREEZE t");
    let standby = primary.stock_standby(&["max_standby_streaming_delay = 0"]);
    standby.catch_up(&primary);
    let reader = standby.connect().old_snapshot();
    db.run(&format!("{change}; CHECKPOINT"));
    // Or the snapshots that poll the standby could be old enough to be cancelled too.
    standby.catch_up(&primary);
    db.vacuum(arguments);
    standby.catch_up(&primary);
    let count = reader.try_run("SELECT count(*) FROM t").ok().map(|rows| rows[0].int("count"));
    assert_eq!(count.is_none(), standby.log().contains("row versions that must be removed"));
    count
}

const DELETE_HALF: &str = "DELETE FROM t WHERE id % 2 = 0";
const INSERT_MORE: &str = "INSERT INTO t SELECT generate_series(1, 1000)";

#[test]
fn an_old_standby_snapshot_conflicts_with_pruning() {
    assert_eq!(old_standby_count(Cluster::start(), DELETE_HALF, "'t'"), None);
}

#[test]
fn an_old_standby_snapshot_conflicts_with_map_bits() {
    // Nothing is frozen, so the map's record alone must conflict.
    let primary = Cluster::without_page_images;
    assert_eq!(old_standby_count(primary(), INSERT_MORE, "'t'"), None);
    let after_reap = "INSERT INTO t VALUES (0); BEGIN; INSERT INTO t VALUES (0); ROLLBACK";
    assert_eq!(old_standby_count(primary(), after_reap, "'t', strategy => 'complete'"), None);
}

#[test]
fn an_old_standby_snapshot_conflicts_with_freezing() {
    // The open transaction keeps the page from becoming all-visible.
    let change =
        "INSERT INTO t VALUES (0); BEGIN; INSERT INTO t VALUES (0); PREPARE TRANSACTION 'p'";
    // With an xmax to clear, the server's own routine plans the freezing.
    let locked = change.replace("BEGIN", "SELECT FROM t WHERE id = 0 FOR UPDATE; BEGIN");
    for change in [change, &locked] {
        assert_eq!(old_standby_count(Cluster::start(), change, "'t', \"freeze\" => true"), None);
    }
    assert_eq!(old_standby_count(Cluster::start(), INSERT_MORE, "'t'"), None);
}

#[test]
fn a_power_loss_in_any_step_damages_nothing() {
    let mut cluster = Cluster::with_power_switch(&["shared_buffers = 1MB"]);
    let (mut dice, mut lost) = (Dice::new(1), 0);
    let points = ["scan_page@150", "search_done", "btree_finish", "reap_page@150", "relstats"];
    for point in points.repeat(2) {
        let db = cluster.connect();
        db.run(&format!("DROP TABLE IF EXISTS t; {BLOATED}; CHECKPOINT"));
        db.inject(["postpone_all=on", "search_all=on"][usize::from(point == "search_done")]);
        db.run("SET min_parallel_index_scan_size = 0");
        let pause = db.pause_at(point);
        let run = db.spawn_vacuum("'t', workers => 0, strategy => 'complete'");
        pause.reached();
        lost += cluster.lose_power(&mut dice);
        run.error();
        let db = cluster.connect();
        assert_eq!(db.int("SELECT count(*) FROM t"), 6400, "after {point}");
        db.assert_sound("t");
    }
    assert!(lost > 1000, "only {lost} sectors were lost");
}

#[test]
fn a_power_loss_tears_pages_that_have_no_image_in_the_wal() {
    let settings =
        ["shared_buffers = 1MB", "full_page_writes = off", "ignore_checksum_failure = on"];
    let mut cluster = Cluster::with_power_switch(&settings);
    let mut dice = Dice::new(1);
    cluster.connect().run("CREATE TABLE t AS SELECT generate_series(1, 90000) i; CHECKPOINT");
    let is_torn = (0..40).any(|_| {
        cluster.connect().run("CHECKPOINT; SELECT count(*) FROM (SELECT FROM t FOR UPDATE) t");
        cluster.lose_power(&mut dice);
        cluster.log().contains("page verification failed")
    });
    assert!(is_torn);
}

#[test]
fn freezing_a_page_does_not_end_a_standby_cursor_on_it() {
    let primary = Cluster::start();
    let db = primary.connect();
    db.run("CREATE TABLE t (i int); INSERT INTO t SELECT generate_series(1, 5000)");
    let standby =
        primary.stock_standby(&["hot_standby_feedback = on", "max_standby_streaming_delay = 0"]);
    db.burn_xids(1);
    standby.catch_up(&primary);
    let cursor = standby.connect().open_cursor("SELECT i FROM t");
    db.run("CALL vacuum_ext.run('t', \"freeze\" => true)");
    assert_eq!(db.map_bits("t").1, db.pages("t"));
    standby.catch_up(&primary);
    assert_eq!(cursor.rows("FETCH ALL c").len(), 4999);
}
