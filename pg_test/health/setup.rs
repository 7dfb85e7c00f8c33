//! Autovacuum's switches, and the launcher.

use super::start;
use crate::support::signal;

#[test]
fn autovacuum_or_its_counts_being_off_shows() {
    let (_cluster, db, watcher) = start(&[]);
    for setting in ["autovacuum", "track_counts"] {
        db.run(&format!("ALTER SYSTEM SET {setting} = off; SELECT pg_reload_conf()"));
        watcher.wait_until(&format!("SELECT current_setting('{setting}') = 'off'"));
        db.paste(&watcher.trouble("autovacuum", &[&format!("{setting} is off")]));
        watcher.wait_until_ok("autovacuum");
    }
}

#[test]
fn a_launcher_that_is_missing_or_stuck_shows() {
    let (mut cluster, db, watcher) = start(&["autovacuum_naptime = 1"]);
    watcher.assert_well();
    db.run("SELECT vacuum_ext.start()");
    watcher.assert_well();
    drop((db, watcher));
    cluster.restart();
    let (db, watcher) = (cluster.connect(), cluster.connect_to("postgres", "watcher"));
    db.paste(&watcher.trouble("launcher", &["not running"]));
    watcher.assert_well();

    let pid = db.int("SELECT pid FROM vacuum_ext.launcher");
    signal(pid, "STOP");
    watcher.inject("week_later=on");
    let stuck = watcher.trouble("launcher", &["held up"]);
    watcher.run("RESET vacuum_ext.inject");
    db.paste(&stuck);
    signal(pid, "CONT");
    db.wait_until(&format!("SELECT pid <> {pid} FROM vacuum_ext.launcher"));
    watcher.assert_well();

    db.run("SELECT vacuum_ext.start('{nowhere}')");
    watcher.wait_until(
        "SELECT problem ~ 'nowhere' FROM vacuum_ext.health() WHERE check_name = 'launcher'",
    );
    db.run("CREATE DATABASE nowhere");
    watcher.wait_until_ok("launcher");
    db.run("SELECT vacuum_ext.stop()");
    watcher.assert_well();
}

#[test]
fn a_table_that_fails_holds_the_launcher_up_until_it_is_vacuumed_by_hand() {
    let (cluster, db, watcher) = start(&[]);
    db.run("CREATE TABLE t AS SELECT generate_series(1, 9000) id; CREATE INDEX t_id ON t (id)");
    let file = db.text("SELECT pg_relation_filepath('t_id')");
    db.run("DELETE FROM t WHERE id > 50; SELECT pg_stat_force_next_flush(); CHECKPOINT");
    std::fs::remove_file(cluster.data().join(file)).unwrap();
    db.run("SELECT vacuum_ext.start()");
    db.wait_until("SELECT reason ~ 'failed on 1 ' FROM vacuum_ext.launcher");
    db.run("REINDEX TABLE t; VACUUM ANALYZE t");
    db.wait_until("SELECT reason IS NULL FROM vacuum_ext.launcher");
    watcher.assert_well();
}

#[test]
fn health_answers_where_the_planner_wants_parallel_mode() {
    let (_cluster, db, watcher) = start(&[]);
    db.run("SELECT vacuum_ext.start()");
    watcher.run("SELECT set_config(name, 'on', false) FROM pg_settings WHERE name IN ('force_parallel_mode', 'debug_parallel_query')");
    assert_eq!(watcher.check("launcher").text("subject"), "running");
}
