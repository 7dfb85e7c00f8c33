//! `time_budget` and `yield_to_locks`: a run stops in time, in every step, and harms nothing.

mod deadline;

use crate::api::intercept::INTERCEPT;
use crate::support::{BLOATED, Cluster, EMPTY_TAIL, Pending, Row, Session, wait_for};
use std::time::{Duration, Instant};

const ALTER: &str = "ALTER TABLE t ALTER id SET STATISTICS 10";
/// The two promises about time.
const LONGEST_WAIT: Duration = Duration::from_secs(2);
const BUDGET: &str = "time_budget => '2 s'";
const LONGEST_RUN: Duration = Duration::from_millis(2700);
/// Each page takes at least 40 ms.
const CRAWL: &str = "cost_delay_ms => 40, cost_limit => 1";

const POINTS: [&str; 9] = [
    "planned",
    "scan_page@100",
    "scan_done",
    "index@1",
    "btree_page@5",
    "btree_finish",
    "indexes_done",
    "reap_page@100",
    "index_cleanup@0",
];

/// There a stop interrupts a paused run. Elsewhere the run first comes to the end of its page.
fn is_in_index(point: &str) -> bool {
    ["index@", "btree_", "index_cleanup"].iter().any(|start| point.starts_with(start))
}

/// A busy machine can make a run late, but never early. So one timely attempt in three is enough.
#[track_caller]
fn assert_within(limit: Duration, mut attempt: impl FnMut() -> Duration) {
    let times: Vec<_> = (0..3).map(|_| attempt()).take_while(|&time| time >= limit).collect();
    assert!(times.len() < 3, "{times:?} is over {limit:?}");
}

fn timed<R>(body: impl FnOnce() -> R) -> (R, Duration) {
    let started = Instant::now();
    (body(), started.elapsed())
}

fn bloated(settings: &[&str]) -> (Cluster, Session) {
    let cluster = Cluster::with(settings);
    let db = cluster.connect();
    db.run(&format!("{BLOATED}; SET min_parallel_index_scan_size = 0"));
    (cluster, db)
}

impl Session {
    /// Queues `sql` for its lock, and returns when a run has had to notice.
    fn queue(&self, sql: &str) -> Pending {
        let waiting = self.spawn(sql);
        self.another().wait_until(&has_waited(&format!("pid = {}", self.pid)));
        waiting
    }

    fn wait_until_asleep_in(&self, phase: &str) {
        self.another().wait_until(&format!(
            "SELECT true FROM vacuum_ext.progress run, pg_stat_activity process
             WHERE run.pid = {} AND phase = '{phase}' AND run.pid IN (process.pid, leader_pid)
               AND wait_event IN ('VacuumDelay', 'PgSleep')",
            self.pid
        ));
    }

    /// Checks what a stopped run has left, and that another run from `next_block` ends the job.
    #[track_caller]
    fn assert_resumable(&self, report: &Row) {
        self.run("RESET vacuum_ext.inject");
        self.assert_nothing_left();
        assert_eq!(self.stubs("t"), report.int("lp_dead_left"), "{report:?}");
        self.assert_intact("t");
        if let Some(block) = report.get("next_block") {
            let rest = self.vacuum(&format!("'t', strategy => 'complete', first_block => {block}"));
            assert_eq!(rest.text("outcome"), "done");
        }
        assert_eq!((self.stubs("t"), self.stored("t")), (0, self.int("SELECT count(*) FROM t")));
        self.assert_sound("t");
    }
}

/// The watch looks five times a second.
fn has_waited(who: &str) -> String {
    format!(
        "SELECT true FROM pg_locks JOIN pg_stat_activity USING (pid)
         WHERE {who} AND now() - waitstart > '500 ms'"
    )
}

#[test]
fn a_waiter_stops_every_step() {
    for (point, workers) in POINTS.into_iter().flat_map(|point| [(point, 0), (point, 2)]) {
        eprintln!("At {point}, with {workers} workers:");
        let (_cluster, db) = bloated(&[]);
        let (pause, ddl) = (db.pause_at(point), db.another());
        let run = db.spawn_vacuum(&format!("'t', yield_to_locks => true, workers => {workers}"));
        pause.reached();
        if is_in_index(point) {
            ddl.run(ALTER);
        } else {
            let altered = ddl.queue(ALTER);
            pause.release();
            altered.rows();
        }
        let report = run.row();
        assert_eq!(report.text("outcome"), "yielded");
        assert!(report.text("reason").contains(&format!("process {} waited", ddl.pid)));
        db.assert_resumable(&report);
    }
}

#[test]
fn a_stopped_call_names_a_block_only_where_first_block_would_work() {
    let (_cluster, db) = bloated(&[]);
    db.run(
        "CREATE TABLE parent (LIKE t) PARTITION BY LIST (id);
         ALTER TABLE parent ATTACH PARTITION t DEFAULT",
    );
    for (table, hint) in [("parent", "Run it again"), ("t", "Go on with first_block => 101.")] {
        let pause = db.pause_at("scan_page@100");
        let run = db.spawn(&format!(
            "CALL vacuum_ext.run('{table}', strategy => 'heap_only', yield_to_locks => true,
                 disable_page_skipping => true, workers => 0)"
        ));
        pause.reached();
        let altered = db.another().queue(ALTER);
        pause.release();
        run.rows();
        altered.rows();
        let notices = db.notices();
        assert!(notices[0].hint.starts_with(hint), "{notices:?}");
    }
}

/// One page of the heap needs work, and the index is so large that a crawl through it takes long.
fn stops_inside(index: &str, setting: &str, workers: u32) {
    let cluster = Cluster::start();
    let db = cluster.connect();
    db.run(&format!(
        "CREATE EXTENSION bloom;
         CREATE TABLE t (id int, k int, tags int[], span int4range);
         INSERT INTO t SELECT i, k, ARRAY[k, -k], int4range(k, k + 1)
         FROM generate_series(1, 12000) i, LATERAL (SELECT i * 7919 % 12007) scattered (k);
         CREATE INDEX slow ON t USING {index};
         CREATE INDEX ON t USING brin (id);
         VACUUM FREEZE t;
         DELETE FROM t WHERE id BETWEEN 2 AND 41;
         SET min_parallel_index_scan_size = 0; {setting}"
    ));
    assert!(db.pages("slow") >= 60, "{} pages", db.pages("slow"));
    let arguments = format!("'t', strategy => 'complete', workers => {workers}, {CRAWL}");
    let check = |report: &Row| {
        assert_eq!((report.int("next_block"), report.int("index_rounds")), (0, 0));
        assert_eq!(db.stubs("t"), 40);
    };
    let mut last = None;
    assert_within(LONGEST_RUN, || {
        let (report, time) = timed(|| db.vacuum(&format!("{arguments}, {BUDGET}")));
        assert_eq!(report.text("outcome"), "out_of_time");
        assert!(report.text("reason").contains("does not fit in the time budget"), "{report:?}");
        check(&report);
        last = Some(report);
        time
    });
    assert_within(LONGEST_WAIT, || {
        let run = db.spawn(&format!("CALL vacuum_ext.run({arguments}, yield_to_locks => true)"));
        db.wait_until_asleep_in("indexes");
        let (_, time) = timed(|| db.another().run(ALTER));
        run.rows();
        assert!(db.notices().pop().unwrap().detail.contains("waited for a lock"));
        time
    });
    // New rows take any line pointer that was freed, and a stale entry then finds them.
    db.run(
        "INSERT INTO t SELECT 0, -i, '{0}', 'empty' FROM generate_series(1, 200) i;
         SET enable_seqscan = off",
    );
    let deleted = "(SELECT i * 7919 % 12007 FROM generate_series(2, 41) i) deleted (v)";
    let probe = match index {
        _ if index.contains("tags") => "tags @> ARRAY[v]",
        _ if index.contains("span") => "span @> v",
        _ => "k = v",
    };
    let assert_none_found = || {
        assert_eq!(db.int(&format!("SELECT count(*) FROM {deleted}, t WHERE {probe}")), 0);
    };
    assert_none_found();
    db.assert_resumable(&last.unwrap());
    assert_none_found();
}

const BTREE: &str = "btree (k) WITH (fillfactor = 10)";

#[test]
fn it_stops_inside_a_split_btree() {
    [0, 2].into_iter().for_each(|workers| stops_inside(BTREE, "", workers));
}

#[test]
fn it_stops_inside_a_whole_btree() {
    stops_inside(BTREE, "SET vacuum_ext.split_btrees = off", 1);
}

#[test]
fn it_stops_inside_a_hash_index() {
    stops_inside("hash (k) WITH (fillfactor = 10)", "", 0);
}

#[test]
fn it_stops_inside_a_gin_index() {
    stops_inside("gin (tags)", "", 1);
    stops_inside("gin (tags)", "SET vacuum_ext.split_gins = off", 1);
}

#[test]
fn it_stops_inside_a_gist_index() {
    stops_inside("gist (span) WITH (fillfactor = 10, buffering = on)", "", 0);
}

#[test]
fn it_stops_inside_an_spgist_index() {
    stops_inside("spgist (span) WITH (fillfactor = 10)", "", 1);
}

#[test]
fn it_stops_inside_an_extensions_index() {
    stops_inside("bloom (k) WITH (length = 1024)", "", 0);
}

/// Takes ten minutes once `test.slow` is on.
const SLOW_FUNCTION: &str = "
    CREATE FUNCTION slow(a int) RETURNS int IMMUTABLE LANGUAGE plpgsql AS $$ BEGIN
        PERFORM pg_sleep(600) WHERE current_setting('test.slow', true) = 'on'; RETURN a; END $$";

#[test]
fn it_stops_inside_a_brin_summary() {
    let (_cluster, db) = bloated(&[]);
    db.run(&format!(
        "{SLOW_FUNCTION};
         CREATE INDEX b ON t USING brin (slow(id));
         SELECT brin_desummarize_range('b', 0);
         SET test.slow = on"
    ));
    let run = db.spawn_vacuum("'t', yield_to_locks => true");
    db.wait_until_asleep_in("cleanup");
    db.another().run(ALTER);
    let report = run.row();
    assert_eq!((report.text("outcome"), report.get("next_block")), ("yielded", None));
    db.run("RESET test.slow; SET enable_seqscan = off");
    assert_eq!(db.int("SELECT count(*) FROM t WHERE slow(id) <= 30"), 20);
    db.assert_resumable(&report);
}

#[test]
fn it_stops_inside_analyze() {
    let (_cluster, db) = bloated(&[]);
    db.run(&format!(
        "{SLOW_FUNCTION}; CREATE STATISTICS s ON (slow(id)) FROM t; SET test.slow = on"
    ));
    for call in ["SELECT vacuum_ext.vacuum", "CALL vacuum_ext.run"] {
        let run = db.spawn(&format!("{call}('t', and_analyze => true, yield_to_locks => true)"));
        db.another().wait_until("SELECT true FROM pg_stat_activity WHERE wait_event = 'PgSleep'");
        db.another().run(ALTER);
        run.rows();
        db.run(&format!("{call}('t', and_analyze => true, time_budget => '1 s')"));
        let notices = db.notices();
        let stopped = notices.iter().filter(|n| n.message.contains("did not finish analyzing"));
        assert_eq!(stopped.count(), 2, "{notices:?}");
    }
    assert_eq!(db.int("SELECT count(*) FROM pg_stats WHERE tablename = 't'"), 0);
    db.assert_nothing_left();
}

#[test]
fn truncation_gives_up_for_a_waiter_and_at_the_deadline() {
    let (_cluster, db) = bloated(&[]);
    db.run(EMPTY_TAIL);
    let reader = db.another();
    reader.run("BEGIN; LOCK t IN ACCESS SHARE MODE");
    assert_within(LONGEST_RUN, || timed(|| db.vacuum(&format!("'t', {BUDGET}"))).1);
    assert_within(LONGEST_WAIT, || {
        let (run, ddl) =
            (db.spawn("CALL vacuum_ext.run('t', yield_to_locks => true)"), db.another());
        ddl.wait_until("SELECT true FROM pg_stat_activity WHERE wait_event = 'VacuumTruncate'");
        let (_, time) = timed(|| ddl.run(ALTER));
        run.rows();
        time
    });
    assert_eq!(db.pages("t"), 240);
    reader.run("COMMIT");
    assert_eq!(db.vacuum(&format!("'t', {BUDGET}")).int("pages_truncated"), 140);
    db.assert_sound("t");
}

#[test]
fn a_budget_leaves_room_to_finish_what_was_scanned() {
    for workers in [0, 2] {
        let (_cluster, db) = bloated(&[]);
        let (mut next, mut windows) = (Some(0), 0);
        while let Some(first) = next {
            db.run("CHECKPOINT");
            let report = db.vacuum(&format!(
                "'t', {BUDGET}, cost_delay_ms => 5, cost_limit => 20, workers => {workers},
                 first_block => {first}"
            ));
            next = report.get("next_block").map(|_| report.int("next_block"));
            windows += 1;
            assert!(windows < 20, "stuck at block {first}: {report:?}");
        }
        eprintln!("{windows} windows with {workers} workers");
        assert_eq!((db.stored("t"), db.stubs("t"), db.entries("t_k")), (6400, 0, 6400));
        db.assert_sound("t");
    }
}

#[test]
fn the_longest_sleeps_of_the_throttle_do_not_make_it_late() {
    let (_cluster, db) = bloated(&[]);
    db.run("CHECKPOINT");
    let arguments =
        "'t', cost_delay_ms => 100, cost_limit => 1, workers => 7, cost_mode => 'divided'";
    assert_within(LONGEST_RUN, || timed(|| db.vacuum(&format!("{arguments}, {BUDGET}"))).1);
    assert_within(LONGEST_WAIT, || {
        let run =
            db.spawn_vacuum(&format!("{arguments}, yield_to_locks => true, first_block => 99"));
        db.wait_until_asleep_in("scan");
        let (_, time) = timed(|| db.another().run(ALTER));
        assert_eq!(run.row().text("outcome"), "yielded");
        time
    });
}

#[test]
fn readers_behind_queued_ddl_go_on_and_the_work_is_kept() {
    assert_within(LONGEST_WAIT, || {
        let (_cluster, db) = bloated(&[]);
        let (ddl, reader) = (db.another(), db.another());
        let run = db.spawn_vacuum(&format!("'t', yield_to_locks => true, {CRAWL}"));
        reader.wait_until("SELECT heap_blks_scanned >= 2 FROM pg_stat_progress_vacuum");
        let (_, time) = timed(|| {
            let altered = ddl.spawn("ALTER TABLE t ADD extra int");
            reader.wait_until("SELECT to_jsonb(t) ? 'extra' FROM t LIMIT 1");
            altered.rows()
        });
        let report = run.row();
        assert_eq!(report.text("outcome"), "yielded");
        assert!(report.int("pages_scanned") >= 2 && report.int("tuples_removed") > 0);
        db.assert_resumable(&report);
        time
    });
}

#[test]
fn ddl_on_a_partitioned_table_waits_once() {
    let cluster = Cluster::start();
    let db = cluster.connect();
    db.run("CREATE TABLE t (id int PRIMARY KEY) PARTITION BY HASH (id)");
    for n in 0..20 {
        db.run(&format!(
            "CREATE TABLE t{n} PARTITION OF t FOR VALUES WITH (MODULUS 20, REMAINDER {n})"
        ));
    }
    db.run("INSERT INTO t SELECT generate_series(1, 2000); DELETE FROM t");
    let (pause, ddl) = (db.pause_at("index"), db.another());
    let run = db.spawn_vacuum("'t', yield_to_locks => true");
    pause.reached();
    // It has the parent, and has yet to come for the partitions.
    ddl.run("BEGIN; LOCK ONLY t; LOCK t0");
    let queued = "SELECT true FROM pg_locks WHERE relation = 't'::regclass AND NOT granted";
    ddl.wait_until(queued);
    ddl.run("ALTER TABLE t ADD extra int; COMMIT");
    pause.release();
    let outcomes: Vec<_> = run.rows().iter().map(|row| row.text("outcome").to_owned()).collect();
    assert_eq!(outcomes, [&["yielded"][..], &["done"; 19]].concat());
}

#[test]
fn it_yields_only_when_asked_and_only_to_its_own_waiters() {
    let (_cluster, db) = bloated(&[]);
    let (holder, other) = (db.another(), db.another());
    holder.run("CREATE TABLE u (a int); BEGIN; LOCK u");
    let cases = [("time_budget => '1 h'", ALTER), ("yield_to_locks => true", "TABLE u")];
    let waiters = cases.map(|(argument, sql)| {
        let pause = db.pause_at("planned");
        let run = db.spawn_vacuum(&format!("'t', {argument}"));
        pause.reached();
        let waiting = other.queue(sql);
        pause.release();
        assert_eq!(run.row().text("outcome"), "done");
        waiting
    });
    holder.run("COMMIT");
    waiters.into_iter().for_each(|waiting| drop(waiting.rows()));
}

#[test]
fn it_yields_to_a_waiter_for_an_index() {
    let (_cluster, db) = bloated(&[]);
    let pause = db.pause_at("index");
    let run = db.spawn_vacuum("'t', yield_to_locks => true");
    pause.reached();
    db.another().run("ALTER INDEX t_k SET TABLESPACE pg_default");
    assert_eq!(run.row().text("outcome"), "yielded");
}

#[test]
fn a_wait_for_a_locked_table_or_index_ends_in_time() {
    let (_cluster, db) = bloated(&[]);
    let holder = db.another();
    holder.run("BEGIN; LOCK t IN SHARE MODE");
    assert_eq!(db.vacuum("'t', time_budget => '0.5 s'").text("outcome"), "locked");
    holder.run("ROLLBACK; BEGIN; ALTER INDEX t_k SET TABLESPACE pg_default");
    assert_eq!(db.vacuum("'t', time_budget => '0.5 s'").text("outcome"), "out_of_time");
    let run = db.spawn_vacuum("'t', yield_to_locks => true");
    holder.wait_until_blocked(&db);
    holder.another().run(ALTER);
    assert_eq!(run.row().text("outcome"), "yielded");
}

#[test]
fn a_lock_that_was_waited_for_under_a_budget_is_released_and_lock_timeout_still_holds() {
    let (_cluster, db) = bloated(&[]);
    let holder = db.another();
    holder.run("BEGIN; LOCK t IN SHARE MODE");
    db.run("SET lock_timeout = 100");
    assert_eq!(db.vacuum("'t', time_budget => '1 h'").text("outcome"), "locked");
    db.run("RESET lock_timeout");
    db.notices();
    let run = db.spawn(
        "SELECT outcome, (SELECT count(*) FROM pg_locks l WHERE l.relation = v.relation) AS locks
         FROM vacuum_ext.vacuum('t', time_budget => '1 h') v",
    );
    holder.wait_until_blocked(&db);
    holder.run("ROLLBACK");
    let row = run.row();
    assert_eq!((row.text("outcome"), row.int("locks"), db.notices().len()), ("done", 0, 0));
}

#[test]
fn it_never_yields_to_autovacuum_nor_under_the_failsafe() {
    let (_cluster, db) = bloated(&[
        "autovacuum = on",
        "autovacuum_naptime = 1",
        "autovacuum_vacuum_threshold = 1000000",
        "autovacuum_vacuum_insert_threshold = -1",
        "autovacuum_analyze_threshold = 1000000",
        "autovacuum_freeze_max_age = 100000",
    ]);
    let (failsafe, ddl) = (db.another(), db.another());
    failsafe.run("CREATE TABLE u AS TABLE t; SET vacuum_failsafe_age = 0");
    let runs = [(&db, "t"), (&failsafe, "u")].map(|(db, table)| {
        let pause = db.pause_at("planned");
        let run = db.spawn(&format!("CALL vacuum_ext.run('{table}', yield_to_locks => true)"));
        pause.reached();
        (pause, run)
    });
    ddl.burn_xids(106_000);
    // Only an autovacuum against wraparound waits for a lock.
    ddl.wait_until(&has_waited("backend_type = 'autovacuum worker' AND relation = 't'::regclass"));
    let altered = ddl.queue("ALTER TABLE u ADD extra int");
    for (pause, run) in runs {
        pause.release();
        run.rows();
    }
    altered.rows();
    let said = |db: &Session| db.notices().into_iter().map(|n| n.message).collect::<Vec<_>>();
    assert_eq!(said(&db), [""; 0]);
    assert!(said(&failsafe).iter().all(|message| message.contains("the failsafe is on")));
    assert_eq!(db.int("SELECT min(vacuum_count) FROM pg_stat_user_tables"), 1);
}

#[test]
fn a_shorter_statement_timeout_cuts_the_budget() {
    let (_cluster, db) = bloated(&[]);
    for call in ["SELECT vacuum_ext.vacuum", "CALL vacuum_ext.run"] {
        db.run(&format!(
            "SET statement_timeout = '4 s'; {call}('t', time_budget => '1 h', {CRAWL})"
        ));
        assert!(db.notices()[0].message.starts_with("statement_timeout cuts time_budget to"));
    }
    let _pause = db.pause_at("index");
    db.run("SET statement_timeout = '1 s'");
    let error = db.error("CALL vacuum_ext.run('t', yield_to_locks => true)");
    assert!(error.message.contains("statement timeout"), "{error:?}");
}

#[test]
fn a_cancel_is_an_error_even_at_the_moment_of_a_stop() {
    let (cluster, db) = bloated(&[]);
    let signal = |name: &str| {
        let mut shell = cluster.tool("/bin/sh");
        crate::api::intercept::output(shell.args(["-c", &format!("kill -{name} {}", db.pid)]));
    };
    let (pause, other) = (db.pause_at("index"), db.another());
    for is_due in [false, true] {
        let run = db.spawn_vacuum("'t', yield_to_locks => true");
        pause.reached();
        // While the backend is stopped, the timer's signal and the cancel pile up.
        signal("STOP");
        let altered = is_due.then(|| other.queue(ALTER));
        db.another().cancel(&db);
        signal("CONT");
        assert_eq!(run.error().code, "57014");
        altered.map(Pending::rows);
    }
    pause.release();
    assert_eq!(db.vacuum("'t', yield_to_locks => true").text("outcome"), "done");
    db.assert_sound("t");
}

#[test]
fn a_pinned_page_is_named_and_keeps_the_run_from_nothing_else() {
    let (_cluster, db) = bloated(&[]);
    let frozen_xid = db.class("t", "relfrozenxid");
    // A sequential scan would pin the pages that it reads ahead too.
    let cursor = db.open_cursor("SELECT * FROM t WHERE ctid = '(0,1)'");
    let arguments = "'t', \"freeze\" => true, workers => 1";
    assert_within(LONGEST_RUN, || {
        let (report, time) = timed(|| db.vacuum(&format!("{arguments}, {BUDGET}")));
        assert_eq!((report.text("outcome"), report.int("next_block")), ("out_of_time", 0));
        assert!(report.text("reason").contains("block 0 is pinned"), "{report:?}");
        time
    });
    assert_eq!((db.map_bits("t"), db.class("t", "relfrozenxid")), ((239, 239), frozen_xid.clone()));

    let stuck = || {
        let run = db.spawn_vacuum(&format!("{arguments}, yield_to_locks => true"));
        let waits = "SELECT true FROM pg_stat_activity WHERE wait_event_type = 'BufferPin'";
        db.another().wait_until(waits);
        run
    };
    let run = stuck();
    db.another().run(ALTER);
    assert_eq!(run.row().text("outcome"), "yielded");
    let run = stuck();
    db.another().cancel(&db);
    assert_eq!(run.error().code, "57014");
    assert_eq!(db.class("t", "relfrozenxid"), frozen_xid);
    db.notices();
    let run = stuck();
    let notice = wait_for("a word about the pin", || db.notices().pop());
    assert!(notice.message.starts_with("waiting to freeze block 0 of public.t"));
    cursor.run("COMMIT");
    assert!(run.row().is("relfrozenxid_advanced"));
    db.assert_sound("t");
}

#[test]
fn a_pinned_btree_leaf_does_not_outlast_the_budget() {
    for (workers, split) in [(0, true), (2, true), (1, false)] {
        let (_cluster, db) = bloated(&[]);
        db.run(&format!("SET vacuum_ext.split_btrees = {split}"));
        let cursor = db.open_cursor("SELECT id FROM t ORDER BY id");
        let report = db.vacuum(&format!("'t', {BUDGET}, workers => {workers}"));
        assert_eq!((report.text("outcome"), report.int("index_rounds")), ("out_of_time", 0));
        cursor.run("COMMIT");
        db.assert_resumable(&report);
    }
}

#[test]
fn only_a_run_in_the_callers_transaction_holds_back_other_tables() {
    let (_cluster, db) = bloated(&[]);
    let other = db.another();
    db.run(&format!("{INTERCEPT}; SET min_parallel_table_scan_size = 0"));
    let arguments = "('t', workers => 1, disable_page_skipping => true";
    for (statement, rows_left) in [
        (format!("CALL vacuum_ext.run{arguments})"), 0),
        (format!("CALL vacuum_ext.run{arguments}, time_budget => '1 h')"), 0),
        ("VACUUM (DISABLE_PAGE_SKIPPING) t".into(), 0),
        (format!("SELECT vacuum_ext.vacuum{arguments})"), 100),
    ] {
        other.run("DROP TABLE IF EXISTS u; CREATE TABLE u AS SELECT generate_series(1, 100)");
        let pause = db.pause_at("scan_page");
        let run = db.spawn(&statement);
        pause.reached_by(2);
        other.run("DELETE FROM u; VACUUM u");
        assert_eq!(other.stored("u"), rows_left, "{statement}");
        pause.release();
        run.rows();
    }
}
