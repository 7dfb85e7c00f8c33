//! Hard limits: of disk and shared memory, of transaction IDs, of block numbers, of versions.

mod blocks;
mod leaks;
mod space;
mod stop_limit;
mod wraparound;

use crate::support::{Cluster, MAJOR};

#[test]
fn an_old_minor_release_is_refused_at_load_and_every_time() {
    let (refused, oldest) = match MAJOR {
        15 => (vec![150_007, 150_008], 150_009),
        16 => (vec![160_004], 160_005),
        17 => (vec![170_000], 170_001),
        _ => (vec![], 180_000),
    };
    let cluster = Cluster::start();
    cluster.connect().run("CREATE TABLE t ()");
    let pretending = |version: u32| {
        let db = cluster.connect();
        db.run(&format!("SET vacuum_ext.inject = 'server_version={version}'"));
        db
    };
    for version in refused {
        let db = pretending(version);
        for sql in
            ["LOAD 'vacuum_ext'", "SELECT vacuum_ext.vacuum('t')", "CALL vacuum_ext.run('t')"]
        {
            let error = db.refuses(sql, "0A000");
            assert!(error.message.ends_with(&format!(" {MAJOR}.{}", version % 100)), "{error:?}");
            assert!(error.hint.contains(&format!(" {MAJOR}.{} ", oldest % 100)), "{error:?}");
        }
        db.run("VACUUM t");
    }
    assert_eq!(pretending(oldest).vacuum("'t'").text("outcome"), "done");
}
