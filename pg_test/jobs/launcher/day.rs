//! The benchmark's day, in 24 seconds. How much is saved is the benchmark's to measure.

use super::*;

macro_rules! workload {
    ($file:literal) => {
        include_str!(concat!("../../../bench/workloads/day/", $file))
    };
}

fn play(cluster: &Cluster, name: &str, script: &str, options: &str) {
    let file = cluster.data().with_file_name(name);
    std::fs::write(&file, script).unwrap();
    let mut pgbench = cluster.tool("pgbench");
    pgbench
        .args("-n --random-seed 1 -D percent=1 -D hour_ms=1000 -D first=1 -D last=68".split(' '));
    let output = pgbench.args(options.split(' ')).arg("-f").arg(file).output().unwrap();
    assert!(output.status.success(), "{output:?}");
}

#[test]
fn over_a_day_it_does_most_of_the_vacuums_disturbs_no_autovacuum_and_damages_nothing() {
    let cluster = Cluster::with(&[workload!("tuning.conf"), "log_autovacuum_min_duration = 0"]);
    let db = cluster.connect();
    db.run(concat!("SET day.percent = 1;", workload!("schema.sql")));
    db.run(START);
    std::thread::scope(|scope| {
        scope.spawn(|| play(&cluster, "purge", workload!("purge.pgbench"), "-t 23"));
        scope.spawn(|| play(&cluster, "report", workload!("report.pgbench"), "-t 3"));
        let application = scope.spawn(|| {
            play(&cluster, "application", workload!("application.pgbench"), "-c 4 -R 400 -t 2400")
        });
        while !application.is_finished() {
            assert_eq!(db.alerts(), [""; 0]);
            db.run("SELECT pg_sleep(0.5)");
        }
    });
    let tables = ["queue", "accounts", "events", "log", "documents"];
    wait_for_count(&db, "queue", "n_dead_tup <= 1000");
    db.run("SELECT vacuum_ext.stop(); ALTER SYSTEM SET autovacuum = off; SELECT pg_reload_conf()");
    db.wait_until(
        "SELECT count(*) = 0 FROM pg_stat_activity WHERE backend_type ~ 'autovacuum|vacuum_ext'",
    );

    let sum = |column| tables.iter().map(|table| counted(&db, table, column)).sum::<i64>();
    let (ours, theirs) = (sum("vacuum_count - 1"), sum("autovacuum_count"));
    assert!(ours > theirs, "{ours} vacuums, and {theirs} autovacuums");
    assert!(!cluster.log().contains("canceling autovacuum") && !cluster.log().contains("WARNING"));
    assert_eq!(db.int("SELECT count(*) FROM queue"), 500);
    tables.iter().for_each(|table| db.assert_intact(table));
}
