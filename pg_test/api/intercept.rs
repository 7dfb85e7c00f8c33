//! `VACUUM` with `vacuum_ext.intercept_vacuum` on, judged by the same statement with it off.

use crate::support::{BLOATED, Cluster, EMPTY_TAIL, Likeness, MAJOR, Message, Session, Twins};
use std::process::Command;

pub const INTERCEPT: &str = "LOAD 'vacuum_ext'; SET vacuum_ext.intercept_vacuum = on";
pub const PRELOADED: [&str; 2] =
    ["shared_preload_libraries = vacuum_ext", "vacuum_ext.intercept_vacuum = on"];

/// A relation of every kind.
const ZOO: &str = "
    CREATE TABLE plain (a int PRIMARY KEY, b text);
    INSERT INTO plain SELECT i, i FROM generate_series(1, 100) i;
    CREATE TABLE child () INHERITS (plain);
    CREATE TABLE parted (a int, b text) PARTITION BY LIST (a);
    CREATE TABLE part1 PARTITION OF parted FOR VALUES IN (1);
    CREATE TABLE middle PARTITION OF parted FOR VALUES IN (2) PARTITION BY LIST (a);
    CREATE TABLE part2 PARTITION OF middle DEFAULT;
    CREATE EXTENSION file_fdw;
    CREATE SERVER far FOREIGN DATA WRAPPER file_fdw;
    CREATE FOREIGN TABLE remote PARTITION OF parted FOR VALUES IN (3) SERVER far
        OPTIONS (filename '/dev/null');
    INSERT INTO parted VALUES (1, 'x'), (2, 'y');
    CREATE MATERIALIZED VIEW summary AS TABLE plain;
    CREATE VIEW window_on AS TABLE plain;
    CREATE SEQUENCE counter;
    CREATE ACCESS METHOD alien TYPE TABLE HANDLER heap_tableam_handler;
    CREATE TABLE strange (a int, b text) USING alien;
    CREATE ROLE tenant;
    ALTER TABLE part2 OWNER TO tenant;
    ALTER TABLE summary OWNER TO tenant";

/// Each with the first version on which it reaches the engine.
const OURS: &[(&str, u32)] = &[
    ("VACUUM", 15),
    ("VACUUM ANALYZE", 15),
    ("VACUUM plain", 15),
    ("VACUUM FREEZE ANALYZE plain (b), summary, plain", 15),
    ("VACUUM (ANALYZE) parted (a)", 15),
    ("VACUUM (ANALYZE) plain (nonesuch)", 15),
    ("VACUUM (ANALYZE) window_on, strange, counter, plain_pkey, remote, middle", 15),
    ("VACUUM (FULL, FULL false, ANALYZE 0, FREEZE 'ON', TRUNCATE off) plain", 15),
    ("VACUUM (PROCESS_TOAST false, SKIP_LOCKED, DISABLE_PAGE_SKIPPING) plain", 15),
    ("VACUUM (INDEX_CLEANUP, INDEX_CLEANUP auto, PARALLEL 1024) plain", 15),
    ("VACUUM (PARALLEL 0, ANALYZE) scratch", 15),
    ("VACUUM pg_toast.pg_toast_2619, pg_class, pg_database", 15),
    ("VACUUM (PROCESS_MAIN false, ANALYZE) plain", 16),
    ("VACUUM (SKIP_DATABASE_STATS, ONLY_DATABASE_STATS false) plain", 16),
    ("VACUUM (BUFFER_USAGE_LIMIT '1MB', ANALYZE) plain", 16),
    ("VACUUM (BUFFER_USAGE_LIMIT 0) plain", 16),
    ("VACUUM (ANALYZE) ONLY plain, ONLY parted", 18),
];

const NEVER_OURS: &[&str] = &[
    "ANALYZE plain",
    "VACUUM FULL plain",
    "VACUUM (ANALYZE) strange",
    "VACUUM (PARALLEL 1, ANALYZE) scratch",
    "VACUUM (ONLY_DATABASE_STATS)",
    "VACUUM (ONLY_DATABASE_STATS) plain",
    "VACUUM (PROCESS_MAIN false, PROCESS_TOAST false) plain",
    "VACUUM plain, nonesuch",
    "VACUUM nowhere.plain",
    "VACUUM plain (a)",
    "VACUUM (NONESUCH) plain",
    "VACUUM (FREEZE yes) plain",
    "VACUUM (FREEZE 2, FREEZE) plain",
    "VACUUM (INDEX_CLEANUP maybe) plain",
    "VACUUM (PARALLEL) plain",
    "VACUUM (PARALLEL -1) plain",
    "VACUUM (PARALLEL 1025) plain",
    "VACUUM (PARALLEL 1.5) plain",
    "VACUUM (BUFFER_USAGE_LIMIT '1kB') plain",
    "VACUUM (BUFFER_USAGE_LIMIT) plain",
    "SELECT 1; VACUUM plain",
    "DO $$ BEGIN EXECUTE 'VACUUM plain'; END $$",
];

fn zoo() -> Twins {
    let twins = Twins::new(ZOO);
    twins.ours.run(INTERCEPT);
    twins
        .both()
        .iter()
        .for_each(|db| db.run("CREATE TEMP TABLE scratch (a int PRIMARY KEY, b text)"));
    twins
}

/// All that a client can tell: the error, the warnings, and what was vacuumed and analyzed.
fn effects(db: &Session, statement: &str) -> Vec<String> {
    let error = db.try_run(statement).err().map(|error| *error);
    let spell = |said: Message| format!("{:?}", Message { source: Default::default(), ..said });
    let mut effects: Vec<_> = db.notices().into_iter().chain(error).map(spell).collect();
    // The order of `pg_class` is not fixed.
    effects.sort();
    effects.extend(db.column(
        "SELECT (relname, vacuum_count, analyze_count, (SELECT array_agg(DISTINCT staattnum)
                 FROM pg_statistic WHERE starelid = relid AND schemaname = 'public'))::text
         FROM pg_stat_all_tables WHERE vacuum_count + analyze_count > 0 ORDER BY 1",
    ));
    effects
}

#[track_caller]
fn assert_same_effects(twins: &Twins, statement: &str) {
    let [core, ours] = twins.both().map(|db| effects(db, statement));
    let lacking = |a: &[String], b: &[String]| {
        a.iter().filter(|line| !b.contains(line)).take(8).cloned().collect::<Vec<_>>()
    };
    let (only_core, only_ours) = (lacking(&core, &ours), lacking(&ours, &core));
    assert!(ours == core, "{statement}\ncore: {only_core:#?}\nours: {only_ours:#?}");
}

fn reaches_engine(db: &Session, statement: &str) -> bool {
    db.inject("planned=error");
    let error = db.try_run(statement).err();
    db.run("RESET vacuum_ext.inject");
    error.is_some_and(|error| error.message.contains("injected"))
}

/// What a program prints, on both of its streams.
#[track_caller]
pub fn output(command: &mut Command) -> String {
    let output = command.output().unwrap();
    let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    assert!(output.status.success(), "{command:?} failed:\n{text}");
    text
}

#[test]
fn every_statement_does_and_says_what_core_does() {
    let twins = zoo();
    let others = twins.both().map(|db| db.another());
    others.iter().for_each(|db| db.run("CREATE TEMP TABLE private (a int)"));
    for statement in OURS.iter().map(|(statement, _)| statement).chain(NEVER_OURS) {
        assert_same_effects(&twins, statement);
    }
    twins.ours.assert_nothing_left();
}

#[test]
fn only_heaps_with_options_that_we_know_reach_the_engine() {
    let cluster = Cluster::start();
    let db = cluster.connect();
    db.run(&format!("{ZOO}; CREATE TEMP TABLE scratch (a int); LOAD 'vacuum_ext'"));
    assert!(!reaches_engine(&db, "VACUUM plain"), "off by default");
    db.run(INTERCEPT);
    for &(statement, since) in OURS {
        assert_eq!(reaches_engine(&db, statement), MAJOR >= since, "{statement}");
    }
    for statement in NEVER_OURS {
        assert!(!reaches_engine(&db, statement), "{statement}");
    }
    db.assert_nothing_left();
}

#[test]
fn tables_of_others_are_skipped_with_cores_warnings() {
    let twins = zoo();
    let grant = "GRANT SELECT ON pg_statistic TO tenant; SET ROLE tenant";
    twins.both().iter().for_each(|db| db.run(grant));
    for statement in
        ["VACUUM plain, summary", "VACUUM ANALYZE parted", "VACUUM pg_authid", "VACUUM"]
    {
        assert_same_effects(&twins, statement);
    }
    assert!(reaches_engine(&twins.ours, "VACUUM parted"));
    assert!(!reaches_engine(&twins.ours, "VACUUM plain"));
}

#[test]
fn locked_tables_are_skipped_or_waited_for_as_in_core() {
    let twins = zoo();
    let holders = twins.both().map(|db| db.another());
    for mode in ["SHARE", "ACCESS EXCLUSIVE"] {
        let lock = format!("BEGIN; LOCK ONLY plain, part1 IN {mode} MODE");
        holders.iter().for_each(|holder| holder.run(&lock));
        assert_same_effects(&twins, "VACUUM (SKIP_LOCKED, ANALYZE) plain, summary");
        assert_same_effects(&twins, "VACUUM (SKIP_LOCKED) parted");
        twins.both().iter().for_each(|db| db.run("SET lock_timeout = 10"));
        assert_same_effects(&twins, "VACUUM plain");
        twins.both().iter().for_each(|db| db.run("RESET lock_timeout"));
        holders.iter().for_each(|holder| holder.run("COMMIT"));
    }
}

#[test]
fn a_transaction_block_and_a_standby_refuse_it_as_in_core() {
    let cluster = Cluster::with(&PRELOADED);
    let db = cluster.connect();
    db.run("CREATE TABLE t (a int); BEGIN");
    assert_eq!(db.error("VACUUM t").message, "VACUUM cannot run inside a transaction block");
    db.run("ROLLBACK; SET default_transaction_read_only = on; VACUUM ANALYZE t");
    let standby = cluster.standby(&[]);
    let error = standby.connect().error("VACUUM t");
    assert_eq!(error.message, "cannot execute VACUUM during recovery");
}

#[test]
fn each_option_leaves_the_table_as_cores_does() {
    // Otherwise an attempt to truncate takes an XID, and core makes one that we know to be vain.
    let mut original = Cluster::with(&["wal_level = minimal", "max_wal_senders = 0"]);
    original.connect().run(&format!("{BLOATED}; {EMPTY_TAIL}"));
    original.stop();
    for options in ["PARALLEL 2", "FREEZE, ANALYZE", "INDEX_CLEANUP off", "TRUNCATE off"] {
        eprintln!("With {options}:");
        let clusters = [original.twin(), original.twin()];
        let [core, ours] = clusters.each_ref().map(Cluster::connect);
        ours.run(INTERCEPT);
        [&core, &ours].iter().for_each(|db| db.run(&format!("VACUUM (VERBOSE, {options}) t")));
        assert_eq!(ours.notices()[0].message, "vacuum_ext: vacuuming public.t");
        ours.assert_like(&core, "t", Likeness::Exact);
        ours.assert_sound("t");
    }
}

#[test]
fn history_has_a_run_for_each_statement() {
    let cluster = Cluster::with(&PRELOADED);
    let db = cluster.connect();
    db.run(&format!("{BLOATED}; CREATE TABLE u (a int); VACUUM ANALYZE t, u; VACUUM u"));
    let runs = db.column(
        "SELECT string_agg(relation || ' ' || tuples_removed, ', ' ORDER BY relation)
         FROM vacuum_ext.history WHERE parent IS NULL GROUP BY run_id ORDER BY run_id",
    );
    assert_eq!(runs, ["public.t 3200, public.u 0", "public.u 0"]);
}

#[test]
fn parallel_is_an_upper_limit_on_the_workers() {
    let cluster = Cluster::with(&PRELOADED);
    let db = cluster.connect();
    db.run(BLOATED);
    let workers_with = |parallel: u32| {
        db.run(&format!("VACUUM (VERBOSE, DISABLE_PAGE_SKIPPING, PARALLEL {parallel}) t"));
        !db.notices()[1].message.contains("workers: 0")
    };
    assert!(!workers_with(2), "the table is too small");
    db.run("SET min_parallel_table_scan_size = 0");
    assert!(workers_with(2));
    assert!(!workers_with(0));
    db.run("SET max_parallel_maintenance_workers = 0");
    assert!(!workers_with(2));
}

#[test]
fn it_advances_the_databases_horizon_unless_told_not_to() {
    let cluster = Cluster::with(&PRELOADED);
    let db = cluster.connect();
    let age = || db.int("SELECT age(datfrozenxid) FROM pg_database WHERE datname = 'postgres'");
    db.burn_xids(1000);
    if MAJOR >= 16 {
        db.run("VACUUM (FREEZE, SKIP_DATABASE_STATS)");
        assert!(age() >= 1000);
    }
    db.run("VACUUM FREEZE");
    assert!(age() < 1000);
}

#[test]
fn index_expressions_see_the_search_path_and_role_that_core_gives_them() {
    let twins = Twins::new(
        "CREATE FUNCTION spy(a int) RETURNS int IMMUTABLE LANGUAGE plpgsql AS $$ BEGIN
             RAISE NOTICE '% %', current_user, current_setting('search_path'); RETURN a; END $$;
         CREATE TABLE t (a int, pad text) WITH (fillfactor = 10);
         CREATE INDEX ON t USING brin (spy(a)) WITH (pages_per_range = 1);
         INSERT INTO t SELECT i, repeat('x', 1000) FROM generate_series(1, 3) i;
         CREATE ROLE tenant;
         ALTER TABLE t OWNER TO tenant",
    );
    twins.ours.run(INTERCEPT);
    let [core, ours] = twins.both().map(|db| {
        db.run("SET search_path = public, oracle; VACUUM t");
        db.notices().into_iter().map(|notice| notice.message).collect::<Vec<_>>()
    });
    assert!(core[0].starts_with("tenant "));
    assert_eq!(ours, core);
}

#[test]
fn errors_of_other_statements_and_of_analyze_keep_every_field() {
    let cluster = Cluster::start();
    let db = cluster.connect();
    db.run(
        "CREATE TABLE t AS SELECT 1 AS a FROM generate_series(1, 2);
         CREATE FUNCTION fail(int) RETURNS int IMMUTABLE LANGUAGE plpgsql AS $$ BEGIN
             RAISE 'no' USING ERRCODE = 'ZZ123', COLUMN = 'a', HINT = 'none'; END $$;
         CREATE STATISTICS s ON (fail(a)) FROM t",
    );
    let errors = |prelude: &str| {
        let statements = [
            prelude,
            "ALTER TABLE t ADD CONSTRAINT one UNIQUE (a)",
            "CREATE TABLE u (a nonesuch)",
            "DO $$ BEGIN PERFORM fail(1); END $$",
            "VACUUM (NONESUCH) t",
            "VACUUM ANALYZE t",
            "VACUUM t",
        ];
        let mut psql = cluster.tool("psql");
        psql.args(["--no-psqlrc", "--quiet", "--set=VERBOSITY=verbose"]);
        output(psql.args(statements.map(|statement| format!("--command={statement}"))))
    };
    let core = errors("RESET ALL");
    for field in ["CONSTRAINT NAME", "LINE 1", "CONTEXT", "ZZ123", "COLUMN NAME"] {
        assert!(core.contains(field), "{field} is not in:\n{core}");
    }
    assert_eq!(errors(INTERCEPT), core);
}

#[test]
fn vacuumdb_uses_it_in_databases_without_the_extension() {
    let cluster = Cluster::with(&PRELOADED);
    cluster.connect().run("CREATE DATABASE shop");
    let shop = cluster.connect_to("shop", "postgres");
    shop.run(BLOATED);
    let said = output(cluster.tool("vacuumdb").args(["--all", "-j2", "--analyze", "--verbose"]));
    assert!(said.contains("vacuum_ext: vacuuming public.t\n"), "{said}");
    assert!(!said.contains("WARNING"), "{said}");
    assert_eq!(shop.int("SELECT count(*) FROM pg_stats WHERE tablename = 't'"), 3);
    shop.try_run(include_str!("../support/oracle.sql")).unwrap();
    assert_eq!((shop.stored("t"), shop.stubs("t")), (6400, 0));
    shop.assert_sound("t");
}

#[test]
fn it_passes_through_the_extended_protocol() {
    let cluster = Cluster::with(&PRELOADED);
    let db = cluster.connect();
    db.run(BLOATED);
    let script = cluster.data().join("script.sql");
    std::fs::write(&script, "VACUUM (VERBOSE, ANALYZE) t (k)").unwrap();
    let mut pgbench = cluster.tool("pgbench");
    let said = output(pgbench.args(["-n", "-Mprepared", "-t3", "-f"]).arg(script));
    assert_eq!(said.matches("vacuum_ext: vacuuming public.t\n").count(), 3, "{said}");
    assert_eq!(db.int("SELECT analyze_count FROM pg_stat_user_tables WHERE relname = 't'"), 3);
}
