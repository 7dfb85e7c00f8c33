//! A connection that lives for months.

use std::fs;

use crate::support::{Cluster, Session};

const POINTS: [&str; 9] = [
    "planned",
    "scan_page",
    "scan_done",
    "index",
    "btree_page",
    "indexes_done",
    "reap_page",
    "index_cleanup",
    "relstats",
];

/// One run that fails and one that succeeds, each of a kind that depends on `turn`.
fn fail_and_succeed(db: &Session, turn: usize) {
    let call = ["SELECT vacuum_ext.vacuum", "CALL vacuum_ext.run"][turn % 2];
    let workers = usize::from(turn.is_multiple_of(13));
    let budget = if turn.is_multiple_of(5) { "'1 hour'" } else { "NULL" };
    let run = format!(
        "{call}('t', workers => {workers}, strategy => 'complete', time_budget => {budget})"
    );
    let point = POINTS[turn % POINTS.len()];
    db.rows(&format!("UPDATE t SET id = -id; SET vacuum_ext.inject = '{point}=error'"));
    assert_eq!(db.error(&run).message, format!("injected error at {point}"));
    db.run(&format!("RESET vacuum_ext.inject; {run}"));
}

/// In kilobytes: what the server's allocator holds, and what the process does, Rust's heap included.
fn memory(db: &Session) -> [i64; 2] {
    let contexts = db.int("SELECT sum(used_bytes)::bigint / 1024 FROM pg_backend_memory_contexts");
    let status = fs::read_to_string(format!("/proc/{}/status", db.pid)).unwrap();
    let private = status.split_whitespace().skip_while(|word| *word != "RssAnon:").nth(1);
    [contexts, private.unwrap().parse().unwrap()]
}

#[test]
fn a_thousand_runs_and_a_thousand_errors_leave_nothing_behind() {
    // With `mmap`, each segment is a file of this cluster.
    let cluster =
        Cluster::with(&["dynamic_shared_memory_type = mmap", "min_parallel_index_scan_size = 0"]);
    let segments = || fs::read_dir(cluster.data().join("pg_dynshmem")).unwrap().count();
    let [db, watcher] = [(); 2].map(|()| cluster.connect());
    db.run(
        "CREATE EXTENSION pg_buffercache;
         CREATE TABLE t AS SELECT generate_series(1, 20) id; CREATE INDEX ON t (id)",
    );
    // Until every cache is warm.
    (0..130).for_each(|turn| fail_and_succeed(&db, turn));
    memory(&db);
    let (memory_before, segments_before) = (memory(&db), segments());
    (0..1000).for_each(|turn| fail_and_succeed(&db, turn));

    let memory_after = memory(&db);
    println!("kB in contexts and in the process: {memory_before:?}, then {memory_after:?}");
    // A leak of 32 bytes a turn in a context, or of 256 elsewhere, is over these.
    assert!(memory_after[0] - memory_before[0] < 30, "{memory_before:?} {memory_after:?}");
    assert!(memory_after[1] - memory_before[1] < 250, "{memory_before:?} {memory_after:?}");
    watcher.assert_nothing_left();
    assert_eq!(segments(), segments_before);
    assert_eq!(watcher.int(&format!("SELECT count(*) FROM pg_locks WHERE pid = {}", db.pid)), 0);
    // The background writer pins a page now and then.
    watcher.wait_until("SELECT sum(pinning_backends) = 0 FROM pg_buffercache");
    assert_eq!((db.stored("t"), db.stubs("t")), (20, 0));
    db.assert_sound("t");
}
