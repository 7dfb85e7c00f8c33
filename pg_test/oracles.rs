//! The oracles themselves: they accept core's work, and notice damage done without our code.

use std::fs;

use crate::support::{BLOATED, Cluster, Likeness, Twins};

#[test]
fn twins_are_alike_only_when_both_are_vacuumed() {
    let twins = Twins::new(BLOATED);
    assert_eq!(twins.core.pages("t"), 240);
    twins.core.run("VACUUM t");
    let differences = twins.ours.differences(&twins.core, "t", Likeness::SkippedPages);
    for aspect in ["line pointers", "all_visible", "free", "relfrozenxid", "n_dead_tup"] {
        assert!(differences.iter().any(|d| d.starts_with(aspect)), "{aspect}");
    }
    twins.ours.run("VACUUM t");
    twins.assert_alike("t", Likeness::Exact);
    twins.ours.assert_sound("t");
}

#[test]
fn stale_indexes_and_a_stale_map_are_noticed() {
    let mut cluster = Cluster::start();
    let db = cluster.connect();
    db.run(BLOATED);
    db.run("CREATE INDEX t_spgist ON t USING spgist (pad); CHECKPOINT");
    db.run("DELETE FROM t WHERE id % 3 = 2");
    let save = |relation: &str, fork: &str| {
        let path = cluster.data().join(db.file(relation) + fork);
        (fs::read(&path).unwrap(), path)
    };
    let mut files = vec![save("t_k", ""), save("t_spgist", "")];
    db.run("VACUUM t; CHECKPOINT");
    files.push(save("t", "_vm"));
    db.run("DELETE FROM t WHERE id = 1");
    cluster.stop();
    for (bytes, path) in files {
        fs::write(path, bytes).unwrap();
    }
    cluster.launch_with(&[]);

    let db = cluster.connect();
    let damage = db.damage("t");
    for finding in ["t_k: (0,3) dangles", "t: (0,1) is not all-visible"] {
        assert!(damage.iter().any(|d| d == finding), "{finding}");
    }
    db.run("DROP INDEX t_k; CALL oracle.refill('t')");
    let wrong = db.text("SELECT oracle.wrong_answers('t')");
    assert!(wrong.starts_with("t_spgist finds"), "{wrong}");
}

#[test]
fn a_stock_standby_follows_a_crashed_primary_and_lacks_our_library() {
    let mut primary = Cluster::without_checksums(&[]);
    let standby = primary.stock_standby(&[]);
    let db = primary.connect();
    db.run(BLOATED);
    db.run("VACUUM t");
    db.flush_wal();
    primary.crash();
    standby.catch_up(&primary);
    for db in [primary.connect(), standby.connect()] {
        assert_eq!(db.stored("t"), 6400);
        db.assert_intact("t");
    }
    primary.connect().run("LOAD 'vacuum_ext'");
    assert_eq!(standby.connect().error("LOAD 'vacuum_ext'").code, "58P01");
}
