//! Nights of the simulator, staged on a real server: the same tables are cleaned, and the job ends
//! the same way.

use super::last_job;
use crate::support::{Cluster, Session};
use model::schedule::simulator::night::{self, has_work};
use model::schedule::simulator::world::{DAY, Trouble, World};
use model::schedule::waits::Waits;

const ROWS: i64 = 3000;

/// Whether the job was done, and for each table whether it is clean.
fn staged(world: &World) -> (bool, Vec<bool>) {
    let cluster = Cluster::start();
    let template = cluster.connect_to("template1", "postgres");
    let databases = Vec::from_iter((0..world.databases).map(|at| {
        template.run(&format!("CREATE DATABASE d{at} TEMPLATE postgres STRATEGY file_copy"));
        cluster.connect_to(&format!("d{at}"), "postgres")
    }));
    let tables = || world.tables.iter().map(|table| &databases[table.database]).enumerate();
    for (at, there) in tables() {
        there.run(&format!(
            "CREATE TABLE t{at} (id int PRIMARY KEY); INSERT INTO t{at} SELECT generate_series(1, {ROWS});
             SELECT pg_stat_force_next_flush(); VACUUM ANALYZE t{at}"
        ));
    }
    let stage = |are_snapshots: bool| {
        let troubles = world.troubles.iter().filter_map(|(lasts, trouble)| {
            let holder = match (*trouble, are_snapshots) {
                (Trouble::Snapshot { database }, true) => databases[database].old_snapshot(),
                (Trouble::Pin { table }, false) => databases[world.tables[table].database]
                    .open_cursor(&format!("SELECT id FROM t{table} WHERE id > 0")),
                (Trouble::Lock { table }, false) => {
                    let holder = databases[world.tables[table].database].another();
                    holder.run(&format!("BEGIN; LOCK t{table} IN SHARE MODE"));
                    holder
                }
                _ => return None,
            };
            Some((lasts.end, holder))
        });
        Vec::<(f64, Session)>::from_iter(troubles)
    };
    let mut holders = stage(true);
    for (at, there) in tables().filter(|(at, _)| world.tables[*at].threshold.is_some()) {
        there.run(&format!("DELETE FROM t{at} WHERE id % 2 = 0"));
    }
    holders.extend(stage(false));

    let db = cluster.connect();
    let job = db.spawn(&format!(
        "CALL vacuum_ext.maintain({}, '{{t?}}', databases => '{{d?}}', lock_timeout => '{} s', jobs => {})",
        world.window.map_or("NULL".into(), |seconds| format!("'{seconds} s'")),
        world.lock_timeout,
        world.jobs
    ));
    for (end, holder) in holders.iter().filter(|(end, _)| *end < DAY) {
        template.run(&format!(
            "SELECT pg_sleep_until(query_start + '{end} s') FROM pg_stat_activity WHERE pid = {}",
            db.pid
        ));
        holder.run("COMMIT");
    }
    job.rows();
    let is_clean = |(at, there): (usize, &Session)| {
        there.entries(&format!("t{at}_pkey")) == there.int(&format!("SELECT count(*) FROM t{at}"))
            && there.stubs(&format!("t{at}")) == 0
    };
    (last_job(&db).text("outcome") == "done", tables().map(is_clean).collect())
}

#[test]
fn a_real_job_does_what_the_simulated_one_does() {
    let mut outcomes = Vec::new();
    for seed in 0..6 {
        let (before, mut after) = (World::stageable(seed), World::stageable(seed));
        let night = night::run(&mut after, &mut Waits::default());
        let are_clean = (0..after.tables.len()).map(|table| !has_work(&after, table, 0.0));
        assert_eq!(
            staged(&before),
            (night.is_done, are_clean.collect()),
            "seed {seed}: {before:?}"
        );
        outcomes.push(night.is_done);
    }
    assert!(outcomes.contains(&true) && outcomes.contains(&false));
}
