//! The map functions, against `pg_visibility`.

use super::{call, extend};
use crate::support::{BLOATED, Cluster, Session};
use std::fs::{self, File};
use std::os::unix::fs::FileExt;

const MAP_PAGE_BLOCKS: u64 = 32_672;

fn assert_equals_pg_visibility(db: &Session, range: (u64, u64)) {
    let (pages, (visible, frozen)) = (db.pages("t"), db.map_bits("t"));
    assert_eq!(
        db.text("SELECT vacuum_ext.vm_summary('t')"),
        format!("({pages},{visible},{frozen},{},{})", pages - visible, pages - frozen)
    );
    let (first, last) = range;
    let expected = db.column(&format!(
        "SELECT (min(blkno), max(blkno), state)::text FROM (
             SELECT *, blkno - row_number() OVER (PARTITION BY state ORDER BY blkno) AS run
             FROM pg_visibility_map('t'), LATERAL (SELECT CASE WHEN all_frozen THEN 'frozen'
                 WHEN all_visible THEN 'visible' ELSE 'modified' END) s (state)
             WHERE blkno BETWEEN {first} AND {last}) blocks
         GROUP BY state, run ORDER BY min(blkno)"
    ));
    let ours =
        format!("SELECT vacuum_ext.vm_ranges('t', first_block => {first}, last_block => {last})");
    assert_eq!(db.column(&ours), expected, "{range:?}");
}

#[test]
fn summary_and_ranges_equal_pg_visibility_over_several_map_pages() {
    let mut cluster = Cluster::without_checksums(&[]);
    let db = cluster.connect();
    db.run("CREATE TABLE t AS SELECT 1 id; VACUUM t");
    let heap = cluster.data().join(db.file("t"));
    cluster.stop();
    // A sparse heap, whose last blocks lie beyond the three pages of its map.
    let pages = MAP_PAGE_BLOCKS * 3 + 1001;
    extend(&heap, pages * 8192);
    let map = format!("{}_vm", heap.display());
    let header = fs::read(&map).unwrap()[..24].to_vec();
    let lengths = [1, 2, 31, 32, 33, 5, 9000, 64, 1, 700, 3].into_iter().cycle();
    let runs = lengths.zip([3u8, 0, 1].into_iter().cycle());
    let bits: Vec<u8> = runs.flat_map(|(n, bits)| vec![bits; n]).take(3 * 32_672).collect();
    let pack = |four: &[u8]| four.iter().rev().fold(0, |byte, bits| byte << 2 | bits);
    let page = |bits: &[u8]| [header.clone(), bits.chunks(4).map(pack).collect()].concat();
    fs::write(&map, bits.chunks(MAP_PAGE_BLOCKS as usize).flat_map(page).collect::<Vec<_>>())
        .unwrap();
    cluster.launch_with(&[]);

    let db = cluster.connect();
    for range in [(0, 4_294_967_294), (32_671, 32_672), (37, 70_001), (pages, pages + 5)] {
        assert_equals_pg_visibility(&db, range);
    }
}

#[test]
fn the_picture_shows_a_hot_tail_and_scattered_pages_in_any_encoding() {
    let cluster = Cluster::start();
    cluster.connect().run("CREATE DATABASE old ENCODING 'EUC_JP' TEMPLATE template0");
    let db = cluster.connect_to("old", "postgres");
    db.run(
        "CREATE EXTENSION vacuum_ext; CREATE TABLE t (id int, pad text);
         INSERT INTO t SELECT i, rpad('', 168) FROM generate_series(0, 9599) i; VACUUM FREEZE t;
         DELETE FROM t WHERE id IN (0, 1600, 1640, 1680) OR id >= 8000",
    );
    let picture = db.column(&call("vm_map", "'t', width => 4, height => 3"));
    assert_eq!(
        picture[..4],
        [
            "240 pages, 20 to a character: 196 frozen, 0 visible, 44 modified",
            "  0 |+.o.|",
            " 80 |....|",
            "160 |..##|",
        ]
    );
    assert!(picture[4].contains(". frozen") && picture.len() == 5);
    assert_eq!(db.column("SELECT vacuum_ext.vm_map('t', width => 4, height => 3)"), picture);
    assert_eq!(db.rows(&call("vm_map", "'t', width => 1000, height => 1000")).len(), 3);
}

#[test]
fn the_summary_adds_up_partitions() {
    let cluster = Cluster::start();
    let db = cluster.connect();
    db.run(
        "CREATE TABLE p (id int) PARTITION BY RANGE (id);
         CREATE TABLE a PARTITION OF p FOR VALUES FROM (0) TO (1000);
         CREATE TABLE q PARTITION OF p DEFAULT PARTITION BY RANGE (id);
         CREATE TABLE b PARTITION OF q DEFAULT;
         INSERT INTO p SELECT generate_series(0, 2999); VACUUM FREEZE a",
    );
    let (a, b) = (db.pages("a"), db.pages("b"));
    assert_eq!(
        db.text("SELECT vacuum_ext.vm_summary('p')"),
        format!("({},{a},{a},{b},{b})", a + b)
    );
    assert_eq!(db.column("SELECT relation FROM vacuum_ext.pressure('p')"), ["a", "b"]);
}

#[test]
fn the_check_finds_a_map_that_is_older_than_its_table() {
    let mut cluster = Cluster::start();
    let db = cluster.connect();
    db.run(BLOATED);
    db.run("VACUUM FREEZE t; CHECKPOINT");
    let map = cluster.data().join(db.file("t") + "_vm");
    let all_frozen = fs::read(&map).unwrap();
    db.run(
        "DELETE FROM t WHERE id = 41 OR id > 9520;
         SELECT FROM t WHERE id = 121 FOR UPDATE;
         VACUUM (INDEX_CLEANUP on) t;
         DELETE FROM t WHERE id = 202; VACUUM (INDEX_CLEANUP off) t;
         DELETE FROM t WHERE id = 281;
         SELECT FROM t WHERE id = 361 FOR UPDATE",
    );
    assert!(db.rows(&call("vm_check", "'t'")).is_empty());
    cluster.stop();
    fs::write(&map, all_frozen).unwrap();
    cluster.launch_with(&[]);

    let db = cluster.connect();
    let found = |problem: &str| {
        db.column(&format!(
            "SELECT block FROM vacuum_ext.vm_check('t') WHERE problem ~ '{problem}'"
        ))
    };
    let mut ours = found("holds");
    ours.sort();
    let theirs = "SELECT DISTINCT (t_ctid::text::point)[0] FROM pg_check_frozen('t') ORDER BY 1";
    assert_eq!(ours, db.column(theirs));
    assert_eq!(found("not frozen"), ["3", "9"]);
    assert_eq!(found("own flag"), ["5", "7"]);
    assert_eq!(found("stub"), ["5"]);
    assert_eq!(found("deleted"), ["7"]);
    assert_eq!(found("past the end"), ["238", "239"]);
    db.vacuum("'t', disable_page_skipping => true");
    assert_eq!(found(""), ["238", "239"]);
}

#[test]
fn the_check_reports_pages_that_cannot_be_judged_and_goes_on() {
    let mut cluster = Cluster::without_checksums(&[]);
    let db = cluster.connect();
    db.run("CREATE TABLE t AS SELECT generate_series(1, 900) id; VACUUM FREEZE t");
    let heap = cluster.data().join(db.file("t"));
    cluster.stop();
    let plant = |fork: &str, at: u64, bytes: &[u8]| {
        let file = File::options().write(true).open(format!("{}{fork}", heap.display())).unwrap();
        file.write_all_at(bytes, at).unwrap();
    };
    // An unhinted row from a part of the commit log that is long gone.
    plant("", 8160, &3_000_000_000u32.to_ne_bytes());
    plant("", 8160 + 20, &0x0800u16.to_ne_bytes());
    // A line pointer to the page's last four bytes, and a frozen bit without its visible one.
    plant("", 8192 + 24, &(8188u32 | 1 << 15).to_ne_bytes());
    plant("_vm", 24, &[0b11_10_11_11]);
    cluster.launch_with(&[]);
    assert_eq!(
        cluster.connect().column("SELECT block || ' ' || problem FROM vacuum_ext.vm_check('t')"),
        [
            "0 marked all-frozen, but holds a row that is not frozen",
            "1 marked all-visible, but a line pointer leads outside the page",
            "2 marked all-frozen, but not all-visible",
        ]
    );
}

#[test]
fn the_check_raises_no_false_alarm_under_writers_and_old_snapshots() {
    let cluster = Cluster::start();
    let (db, writer) = (cluster.connect(), cluster.connect());
    db.run("CREATE DATABASE elsewhere");
    let elsewhere = cluster.connect_to("elsewhere", "postgres");
    elsewhere.run("BEGIN; SELECT pg_current_xact_id()");
    // The writer elsewhere holds back our snapshot, but not core's vacuum of this database.
    db.run(BLOATED);
    db.run("VACUUM t");
    assert_equals_pg_visibility(&db, (0, 1000));
    elsewhere.run("COMMIT");
    db.run("VACUUM t");
    assert_eq!(db.map_bits("t").0, 240);

    let pause = db.pause_at("inspect_page@3");
    let check = db.spawn(&call("vm_check", "'t'"));
    pause.reached();
    writer.run("DELETE FROM t WHERE id % 100 = 1; BEGIN; UPDATE t SET k = 0 WHERE id % 100 = 2");
    pause.release();
    assert!(check.rows().is_empty());
}
