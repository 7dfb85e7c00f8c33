//! Transaction and multixact IDs that pass 2^32.

use std::fs;

use crate::support::{BLOATED, Cluster, Comparison, Session};

const XIDS_LEFT: u32 = 300;

/// All that it holds is frozen, so its counters can be set to anything.
fn cluster_before_the_wrap() -> Cluster {
    let mut cluster = Cluster::start();
    cluster.stop();
    let (xid, mxid) = (XIDS_LEFT.wrapping_neg(), u32::MAX - 1);
    // The last segment of each log, which the server expects to find.
    for segment in ["pg_xact/0FFF", "pg_multixact/offsets/FFFF"] {
        let path = cluster.data().join(segment);
        let first = path.with_file_name("0000");
        fs::rename(first, &path).unwrap();
        fs::write(path, [0; 32 * 8192]).unwrap();
    }
    let mut reset = cluster.tool("pg_resetwal");
    reset.args([format!("-x{xid}"), format!("-u{xid}"), format!("-m{mxid},{mxid}"), "-O1".into()]);
    assert!(reset.arg(cluster.data()).output().unwrap().status.success());
    cluster.launch_with(&[]);
    // This replaces each relfrozenxid, which now seems to be in the future.
    cluster.connect().run("VACUUM FREEZE");
    cluster
}

/// Deletes, updates and aborts, and makes four multixacts, in rows whose `k` is near `k`.
fn churn(db: &Session, k: u32) {
    db.run(&format!(
        "DELETE FROM t WHERE k = {k}; UPDATE t SET pad = '' WHERE k = {k} + 1;
         BEGIN; UPDATE t SET k = -1 WHERE k = {k} + 2; ROLLBACK"
    ));
    for step in 3..7 {
        db.run(&format!(
            "BEGIN; SELECT FROM t WHERE k = {k} + {step} FOR KEY SHARE;
             SAVEPOINT s; UPDATE t SET pad = 'multi' WHERE k = {k} + {step}; COMMIT"
        ));
    }
}

fn wrap(db: &Session) {
    let epoch = "SELECT pg_current_xact_id()::text::bigint >> 32";
    assert_eq!(db.int(epoch), 0);
    db.burn_xids(XIDS_LEFT);
    assert_eq!(db.int(epoch), 1);
}

fn frozen_xid(db: &Session) -> u32 {
    db.class("t", "relfrozenxid").parse().unwrap()
}

#[test]
fn ids_from_both_sides_of_the_wrap_end_as_with_core() {
    let mut cluster = cluster_before_the_wrap();
    let db = cluster.connect();
    db.run(BLOATED);
    churn(&db, 10);
    db.run("BEGIN; DELETE FROM t WHERE id = 1; PREPARE TRANSACTION 'old'");
    wrap(&db);
    churn(&db, 20);
    cluster.stop();
    Comparison::FREEZE.of(&cluster, |db, _| assert!(frozen_xid(db) > 1 << 31));

    cluster.launch_with(&[]);
    cluster.connect().run("COMMIT PREPARED 'old'");
    cluster.stop();
    Comparison::COMPLETE.of(&cluster, |db, _| assert_eq!(db.stubs("t"), 0));
    Comparison::FREEZE.of(&cluster, |db, _| {
        assert!(frozen_xid(db) < 2 * XIDS_LEFT);
        assert!(db.class("t", "relminmxid").parse::<u32>().unwrap() < 10);
    });
}

#[test]
fn ids_may_wrap_during_the_scan() {
    let cluster = cluster_before_the_wrap();
    let [db, writer] = [(); 2].map(|()| cluster.connect());
    db.run(BLOATED);
    let held = db.hold_both_at("scan_page", "'t', workers => 2, \"freeze\" => true");
    churn(&writer, 10);
    wrap(&writer);
    churn(&writer, 20);
    held.release().rows();
    assert!(frozen_xid(&db) > 1 << 31);
    db.assert_intact("t");

    db.vacuum("'t', workers => 2, \"freeze\" => true");
    assert!(frozen_xid(&db) < 2 * XIDS_LEFT);
    assert_eq!((db.stored("t"), db.stubs("t")), (6400 - 2 * 64, 0));
    db.assert_sound("t");
}
