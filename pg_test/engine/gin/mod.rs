//! Our pass over a GIN index, against core's on a twin.

mod deletion;
mod merging;
mod races;

use std::fs::File;
use std::os::unix::fs::FileExt;

use crate::support::{Cluster, Comparison, MAJOR, Session, Twins};

/// Table `t` with index `g`, which takes each row at once. A tag from 0 to 9 is for posting trees.
const TAGGED: &str = "
    CREATE TABLE t (id int, tags int[]);
    CREATE INDEX g ON t USING gin (tags) WITH (fastupdate = off);
    CREATE VIEW pages AS
        SELECT block, rightlink, maxoff, gin.flags, lower, upper, page
        FROM oracle.raw_pages('g'), gin_page_opaque_info(page) gin, page_header(page);
    CREATE VIEW leaves AS
        SELECT block, rightlink, min(tid) AS first, max(tid) AS last
        FROM (SELECT * FROM pages WHERE flags = '{data,leaf,compressed}' OFFSET 0) p
        LEFT JOIN LATERAL (SELECT unnest(tids) FROM gin_leafpage_items(page)) tids (tid) ON true
        GROUP BY 1, 2;
    SET min_parallel_index_scan_size = 0";

/// Everything about the index but its LSNs and the order of bytes on entry pages.
const SHAPE: &str = "
    SELECT concat_ws(' ', block, rightlink, maxoff, flags, lower, upper,
                     CASE WHEN 'data' = ANY (flags) THEN md5(substr(page, 33, lower - 32)) END)
    FROM pages WHERE block > 0 UNION ALL
    SELECT gin_metapage_info(get_raw_page('g', 0))::text";

fn fill(tags: &str, rows: u32) -> String {
    format!(
        "ALTER INDEX g SET (fastupdate = on);
         INSERT INTO t SELECT i, {tags} FROM generate_series(1, {rows}) i;
         ALTER INDEX g SET (fastupdate = off); SELECT gin_clean_pending_list('g')"
    )
}

fn start(script: &str) -> (Cluster, Session) {
    let cluster = Cluster::without_checksums(&[]);
    let db = cluster.connect();
    db.run(&format!("{TAGGED}; {script}"));
    (cluster, db)
}

/// Overwrites a part of the index, with the server stopped.
fn forge(cluster: &mut Cluster, pieces: &[(i64, Vec<u8>)]) -> Session {
    let path = cluster.data().join(cluster.connect().file("g"));
    cluster.stop();
    let file = File::options().write(true).open(path).unwrap();
    pieces.iter().for_each(|(at, bytes)| file.write_all_at(bytes, *at as u64).unwrap());
    cluster.launch_with(&[]);
    cluster.connect()
}

impl Session {
    fn vacuum_gin(&self, workers: u32) {
        self.vacuum(&format!(
            "'t', workers => {workers}, strategy => 'complete', truncate => false"
        ));
    }

    /// The TIDs that the index has for a condition, whether or not they lead to a row.
    fn tids_for(&self, condition: &str) -> i64 {
        self.run("SET enable_seqscan = off; SET work_mem = '64MB'");
        let plan =
            self.column(&format!("EXPLAIN (ANALYZE, TIMING off) SELECT FROM t WHERE {condition}"));
        self.run("RESET enable_seqscan");
        let scan = plan.iter().find(|line| line.contains("Bitmap Index Scan on g")).unwrap();
        let rows = scan.split("actual rows=").nth(1).unwrap();
        rows[..rows.find([' ', '.']).unwrap()].parse().unwrap()
    }

    /// With no dead row left, the index has a TID for each row with a tag, and no other.
    #[track_caller]
    fn assert_exact(&self) {
        let conditions = ["@> '{}'", "@> '{0}'", "@> '{1}'", "@> '{2}'", "&& '{100,117,1099}'"];
        for condition in conditions.map(|condition| format!("tags {condition}")) {
            let rows = self.int(&format!("SELECT count(*) FILTER (WHERE {condition}) FROM t"));
            let tids = self.tids_for(&condition);
            assert!(tids <= rows, "{} TIDs dangle for {condition}", tids - rows);
            assert!(tids >= rows, "{} TIDs are lost for {condition}", rows - tids);
        }
    }

    fn deleted_gin_pages(&self) -> i64 {
        self.int("SELECT count(*) FROM pages WHERE flags @> '{data,deleted}'")
    }
}

const MIXED: &str =
    "CASE WHEN i % 500 > 1 THEN ARRAY[0, 1 + i % 2, 100 + i % 1000, nullif(-i / 9, -7)]
                          WHEN i % 500 = 1 THEN '{}' END";
const SCATTER_AND_PURGE: &str =
    "DELETE FROM t WHERE id % 7 = 0 OR id < 9000 OR id BETWEEN 20000 AND 45000 OR id > 52000";

#[test]
fn every_page_ends_as_with_core_also_on_a_standby_and_after_a_crash() {
    let (mut original, db) = start(&format!("{}; {SCATTER_AND_PURGE}", fill(MIXED, 60000)));
    drop(db);
    original.stop();
    let core = original.twin();
    core.connect().core_vacuum("(TRUNCATE off) t");
    let expected = core.connect().column(SHAPE);
    for workers in [0, 2] {
        let mut primary = original.twin();
        let (db, standby) = (primary.connect(), primary.stock_standby(&[]));
        // Without an image in each record, replay has only what the record says.
        let checks = if workers == 0 { "gin" } else { "" };
        db.run(&format!(
            "SET min_parallel_index_scan_size = 0; SET wal_consistency_checking = '{checks}'"
        ));
        let arguments =
            format!("'t', workers => {workers}, truncate => false, \"verbose\" => true");
        let report = match workers {
            0 => db.vacuum(&arguments),
            _ => {
                let pauses =
                    ["leader", "worker"].map(|who| db.pause_at(&format!("{who}/gin_posting_page")));
                let run = db.spawn_vacuum(&arguments);
                pauses.iter().for_each(|pause| _ = pause.reached());
                pauses.into_iter().for_each(|pause| pause.release());
                run.row()
            }
        };
        assert!(report.text("details").contains(r#""gin_passes": 1"#), "{report:?}");
        assert!(db.deleted_gin_pages() >= 3);
        assert_eq!(
            db.class("g", "(relpages, reltuples)"),
            core.connect().class("g", "(relpages, reltuples)")
        );
        standby.catch_up(&primary);
        primary.crash();
        for db in [standby.connect(), primary.connect()] {
            assert_eq!(db.column(SHAPE), expected);
            db.assert_exact();
        }
        if MAJOR >= 18 {
            primary.connect().run("SELECT gin_index_check('g')");
        }
        primary.connect().assert_sound("t");
    }
}

#[test]
fn an_entry_leaf_that_has_had_its_image_since_the_checkpoint_is_replayed() {
    let (mut cluster, db) = start("CHECKPOINT");
    db.run(&format!("{}; DELETE FROM t WHERE id % 3 = 0", fill(MIXED, 3000)));
    db.vacuum_gin(0);
    db.flush_wal();
    cluster.crash();
    cluster.connect().assert_exact();
}

#[test]
fn long_keys_in_several_columns_end_as_with_core_in_any_kind_of_table() {
    let setup = "
        CREATE UNLOGGED TABLE t (id int, tags int[], words text[]);
        INSERT INTO t SELECT i, ARRAY[0, i % 300], ARRAY[
            (SELECT string_agg(md5((i / 3 * n)::text), '') FROM generate_series(1, 30) n),
            nullif(repeat('compressed', i % 200), '')]
        FROM generate_series(1, 4000) i;
        CREATE INDEX g ON t USING gin (tags, words);
        DELETE FROM t WHERE id % 4 = 0 OR id < 900";
    let check = |db: &Session| {
        let rows = db.int("SELECT count(*) FROM t");
        assert_eq!([db.tids_for("words @> '{}'"), db.tids_for("tags @> '{0}'")], [rows; 2]);
    };
    let comparison =
        Comparison { prelude: "SET min_parallel_index_scan_size = 0", ..Comparison::SMALL };
    comparison.after(&[setup], |db, _| check(db));
    let cluster = Cluster::start();
    let db = cluster.connect();
    db.run(&setup.replace("UNLOGGED", "TEMP"));
    db.vacuum_gin(0);
    check(&db);
}

#[test]
fn a_purge_of_three_percent_reads_a_tenth_of_the_leaves_at_most() {
    let (mut cluster, db) = start(&fill("'{0,1}'", 500_000));
    let leaves = db.int("SELECT count(*) FROM pages WHERE flags @> '{data,leaf}'");
    db.run("VACUUM t; DELETE FROM t WHERE id BETWEEN 200000 AND 215000");
    drop(db);
    cluster.restart();
    let db = cluster.connect();
    db.run("SELECT pg_stat_reset(); SELECT vacuum_ext.vacuum('t')");
    db.flush_statistics();
    let read = db.int("SELECT idx_blks_read FROM pg_statio_user_indexes");
    // The rest are the metapage, the roots, and the pages of the pending list that was.
    let others = db.int("SELECT count(*) FROM pages WHERE NOT flags @> '{data,leaf}'");
    assert!(read - others <= leaves / 10, "{read} pages with {others}, of {leaves} leaves");
    db.assert_exact();
}

#[test]
fn a_rolling_purge_keeps_the_size_and_the_statistics_that_core_gives() {
    let twins = Twins::new(&format!(
        "{TAGGED}; ALTER INDEX g SET (fastupdate = on, gin_pending_list_limit = 64)"
    ));
    for round in 0..30 {
        for db in twins.both() {
            db.run(&format!(
                "INSERT INTO t SELECT {round}, ARRAY[0, 1 + i % 2] FROM generate_series(1, 12000) i;
                 DELETE FROM t WHERE id = {round} - 4"
            ));
        }
        twins.core.run("VACUUM t");
        twins.ours.run("CALL vacuum_ext.run('t')");
    }
    let data_pages = "SELECT n_data_pages FROM gin_metapage_info(get_raw_page('g', 0))";
    for [core, ours] in
        [twins.both().map(|db| db.pages("g")), twins.both().map(|db| db.int(data_pages))]
    {
        assert!(ours * 100 <= core * 105, "{ours} pages against {core}");
    }
    twins.ours.assert_exact();
}

#[test]
fn it_pauses_for_the_limit_on_wal_inside_the_index() {
    let (_cluster, db) =
        start(&format!("{}; DELETE FROM t WHERE id < 500", fill("ARRAY[hashint4(i)]", 40000)));
    let (pause, watcher) = (db.pause_at("gin_listed"), db.another());
    let run = db.spawn_vacuum("'t', workers => 0, strategy => 'complete', max_wal_rate => '256kB'");
    pause.reached();
    let before = watcher.text("SELECT pg_current_wal_insert_lsn()");
    pause.release();
    watcher.wait_until(
        "SELECT phase = 'indexes' AND waiting_for IS NOT NULL FROM vacuum_ext.progress",
    );
    assert!(watcher.int(&format!("SELECT pg_current_wal_insert_lsn() - '{before}'")) < 700_000);
    run.rows();
    assert!(watcher.int(&format!("SELECT pg_current_wal_insert_lsn() - '{before}'")) > 900_000);
    db.assert_exact();
}

#[test]
fn a_pass_that_is_cut_short_anywhere_frees_no_line_pointer() {
    let (_cluster, db) = start(&format!("{}; {SCATTER_AND_PURGE}", fill(MIXED, 60000)));
    let dead = 60000 - db.int("SELECT count(*) FROM t");
    for point in ["gin_listed", "gin_entry_leaf", "gin_posting_page", "gin_delete", "gin_census"] {
        db.run(&format!("SET vacuum_ext.inject = '{point}=error'"));
        db.spawn_vacuum("'t', workers => 1").error();
        assert_eq!(db.stubs("t"), dead, "{point}");
    }
    db.run("RESET vacuum_ext.inject");
    db.vacuum_gin(1);
    db.assert_exact();
}

#[test]
fn the_off_switch_and_an_old_format_leave_the_index_to_the_server() {
    let (mut cluster, db) =
        start(&format!("{}; DELETE FROM t WHERE id % 3 = 0", fill(MIXED, 5000)));
    db.run("SET vacuum_ext.inject = 'gin_census=error'; SET vacuum_ext.split_gins = off");
    db.vacuum_gin(1);
    db.assert_exact();
    drop(db);
    let db = forge(&mut cluster, &[(24 + 48, 1u32.to_ne_bytes().into())]);
    assert_eq!(db.int("SELECT version FROM gin_metapage_info(get_raw_page('g', 0))"), 1);
    db.run("DELETE FROM t WHERE id % 3 = 1; SET vacuum_ext.inject = 'gin_census=error'");
    db.vacuum_gin(1);
    db.assert_exact();
}

#[test]
fn a_link_that_leads_astray_is_an_error_that_names_the_index() {
    for target in ["0", "block"] {
        let (mut cluster, db) = start(&format!("{}; DELETE FROM t", fill("ARRAY[i]", 3000)));
        let leaf = db.row(&format!(
            "SELECT block, {target} AS target FROM pages
             WHERE flags = '{{leaf}}' AND block NOT IN (SELECT rightlink FROM pages)"
        ));
        drop(db);
        let link = (leaf.int("target") as u32).to_ne_bytes();
        let db = forge(&mut cluster, &[(leaf.int("block") * 8192 + 8184, link.into())]);
        let error = db.refuses("SELECT vacuum_ext.vacuum('t')", "XX001");
        assert!(error.message.contains("g is corrupt"), "{error:?}");
        assert_eq!(db.stubs("t"), 3000);
    }
}
