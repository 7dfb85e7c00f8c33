//! A job that meets a damaged index or table: what it still does, and what it advises.

use super::{bloated, last_job};
use crate::support::{BLOATED, Cluster, Message, Session};
use std::os::unix::fs::FileExt;

const CALL: &str = "CALL vacuum_ext.maintain(tables => '{t}', fail_on => 'danger'";

fn make_old(db: &Session) {
    db.run("ALTER TABLE t SET (autovacuum_freeze_max_age = 100000)");
    db.burn_xids(100_100);
}

/// A bloated `t`, with `bytes` written over the start of one block of `index`.
fn with_damaged(index: &str, block: u64, bytes: &[u8], is_old: bool) -> (Cluster, Session) {
    let (mut cluster, db) = bloated(&[], &[]);
    db.run(&format!("{BLOATED}; CREATE INDEX t_hash ON t USING hash (id)"));
    if is_old {
        make_old(&db);
    }
    let file = cluster.data().join(db.file(index));
    drop(db);
    cluster.stop();
    let file = std::fs::File::options().write(true).open(file).unwrap();
    file.write_all_at(bytes, block * 8192).unwrap();
    cluster.launch_with(&[]);
    let db = cluster.connect();
    (cluster, db)
}

#[track_caller]
fn assert_all_advise(db: &Session, error: Message, words: &[&str]) {
    let ours = db.notices().into_iter().filter(|said| said.message.contains("public.t"));
    for said in ours.chain([error]) {
        let is_right = words.iter().all(|word| said.hint.contains(word));
        assert!(is_right && !said.hint.contains("more time"), "{said:#?}");
    }
}

#[test]
fn an_old_table_is_frozen_without_its_damaged_index_and_the_job_fails() {
    for (index, block, bytes, code, arguments) in [
        ("t_pkey", 5, &[0x55; 100][..], "XX001", ""),
        ("t_pkey", 5, &[0x55; 100], "XX001", ", jobs => 2, workers => 1, time_budget => '1 h'"),
        ("t_hash", 2, &[0x55; 100], "XX001", ""),
        ("t_hash", 2, &[0; 8192], "XX002", ""),
        ("t_pkey", 0, &[0x55; 100], "XX001", ""),
    ] {
        let (_cluster, db) = with_damaged(index, block, bytes, true);
        let error = db.refuses(&format!("{CALL}{arguments})"), code);
        let age = db.int("SELECT age(relfrozenxid) FROM pg_class WHERE relname = 't'");
        assert!(age < 100_000, "block {block} of {index}: {age}, {error:#?}");
        assert_eq!((db.stubs("t"), db.entries("t_k") >= 6400), (3200, true));
        assert_eq!(last_job(&db).text("outcome"), "failed");
        assert!(!db.notices().iter().any(|said| said.message.contains("overdue")));
        let remedy = format!("REINDEX INDEX public.{index}");
        assert!(error.hint.contains(&remedy), "{error:#?}");
        db.run(&format!("{remedy}; {CALL})"));
        assert_eq!(db.stubs("t"), 0);
        db.assert_sound("t");
    }
}

#[test]
fn a_young_table_with_a_damaged_index_only_gets_the_advice() {
    let (_cluster, db) = with_damaged("t_pkey", 5, &[0x55; 100], false);
    let error = db.refuses(&format!("{CALL})"), "XX001");
    assert_all_advise(&db, error, &["REINDEX INDEX public.t_pkey"]);
    assert_eq!(db.class("t", "pg_stat_get_vacuum_count(oid)"), "0");
}

#[test]
fn a_row_from_before_relfrozenxid_points_to_amcheck_and_pg_surgery() {
    let (_cluster, db) = bloated(&[], &["t"]);
    db.run("UPDATE pg_class SET relfrozenxid = pg_current_xact_id()::xid WHERE relname = 't'");
    make_old(&db);
    let error = db.refuses(&format!("{CALL})"), "XX001");
    assert!(error.message.contains("from before relfrozenxid"), "{error:?}");
    assert_all_advise(&db, error, &["amcheck", "pg_surgery"]);
}
