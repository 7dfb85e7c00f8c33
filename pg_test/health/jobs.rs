//! Each job is followed by itself, and by the schedule that it has declared.

use super::start;
use crate::support::Session;

const TABLES: &str = "CREATE TABLE t AS SELECT generate_series(1, 9000) id; DELETE FROM t WHERE id > 50; CREATE TABLE empty ()";

/// Moves every call so far into the past.
fn let_pass(db: &Session, time: &str) {
    db.tamper(&format!(
        "UPDATE vacuum_ext.job_rows SET started_at = started_at - interval '{time}'"
    ));
}

#[test]
fn a_failure_stays_until_that_job_succeeds() {
    for job in ["name => ' Nightly '", "tables => '{T, empty}'"] {
        let (_cluster, db, watcher) = start(&[]);
        db.run(TABLES);
        db.inject("planned=error");
        db.error(&format!("CALL vacuum_ext.maintain({job}, cost_limit => 777)"));
        db.run("RESET vacuum_ext.inject");
        db.run("DO $$ BEGIN FOR i IN 1..102 LOOP CALL vacuum_ext.maintain(tables => '{empty}'); END LOOP; END $$");
        let finding = watcher.trouble("last_job", &["failed"]);
        assert!(
            finding.text("severity") == "critical"
                && finding.text("remedy").contains("cost_limit => '777'")
        );
        db.paste(&finding);
        watcher.assert_well();
        assert_eq!(db.stored("t"), 50);
    }
}

#[test]
fn spelling_makes_no_other_job_and_a_job_for_all_tables_makes_good_for_a_call_by_hand() {
    let (_cluster, db, watcher) = start(&[]);
    db.run(TABLES);
    for (failing, succeeding) in [
        ("name => 'Nightly', tables => '{gone}'", "name => 'nightly ', tables => '{t}'"),
        ("tables => '{late, t}'", "tables => '{ T , LATE }'"),
        ("tables => '{typo}'", ""),
    ] {
        db.run(&format!("CALL vacuum_ext.maintain({failing}); CREATE TABLE IF NOT EXISTS late ()"));
        if !failing.contains("late") {
            watcher.trouble("last_job", &["matches no table"]);
        }
        db.run(&format!("CALL vacuum_ext.maintain({succeeding})"));
        watcher.assert_well();
    }
    db.run("CALL vacuum_ext.maintain(name => 'retired', tables => '{gone}'); CALL vacuum_ext.maintain()");
    assert_eq!(watcher.trouble("last_job", &[]).text("subject"), "retired");
    db.run("SELECT vacuum_ext.reset_history()");
    watcher.assert_well();
}

#[test]
fn a_named_call_that_is_refused_shows_after_its_first_try() {
    let (_cluster, db, watcher) = start(&[]);
    db.run(TABLES);
    for bad in
        ["name => ''", "name => 'Launcher'", "every => '0'", "every => '-1 day'", "jobs => 0"]
    {
        db.refuses(&format!("CALL vacuum_ext.maintain({bad})"), "22023");
    }
    watcher.assert_well();
    db.refuses("CALL vacuum_ext.maintain(name => 'nightly', max_wal_rate => 'fast')", "22023");
    watcher.trouble("last_job", &["refused", "max_wal_rate"]);
    db.run("CALL vacuum_ext.maintain(name => 'nightly', max_wal_rate => '32MB')");
    watcher.assert_well();
}

#[test]
fn a_job_is_overdue_by_its_every_and_by_nothing_else() {
    let (_cluster, db, watcher) = start(&[]);
    db.run(TABLES);
    let nightly = "CALL vacuum_ext.maintain(name => 'nightly', every => '24 hours')";
    for call in [nightly, "CALL vacuum_ext.maintain(tables => '{t}')"] {
        (0..3).for_each(|_| db.run(call));
    }
    let_pass(&db, "35 hours");
    watcher.assert_well();
    // An outage, good nights, and then none.
    for (gap, nights) in [("2 hours", 4), ("40 days", 2), ("30 days", 0)] {
        let_pass(&db, gap);
        db.run("CALL vacuum_ext.maintain(tables => '{empty}')");
        db.paste(&watcher.trouble("last_job", &["overdue"]));
        for _ in 0..nights {
            let_pass(&db, "1 day");
            watcher.assert_well();
            db.run("CALL vacuum_ext.maintain(name => 'nightly')");
        }
    }
    watcher.assert_well();
    assert_eq!(db.text("SELECT max(every) FROM vacuum_ext.job_history"), "1 day");
}

#[test]
fn each_job_leaves_one_line_with_its_bill_in_the_log() {
    let (cluster, db, _) = start(&[]);
    db.run(TABLES);
    let before = db.text("SELECT pg_current_wal_insert_lsn()");
    db.run("CALL vacuum_ext.maintain(name => 'nightly', tables => '{t}')");
    let (job, log) = (db.row("SELECT * FROM vacuum_ext.job_history"), cluster.log());
    let written = db.int(&format!("SELECT pg_current_wal_insert_lsn() - '{before}'"));
    assert!((written / 4..written).contains(&job.int("wal_bytes")), "{written} {job:?}");
    let lines = Vec::from_iter(
        log.lines().filter(|line| line.contains("LOG:  vacuum_ext.maintain \"nightly\": done")),
    );
    let bill = format!("1 of 1 tables vacuumed, 1 analyzed, {} pages read", job.int("pages_read"));
    assert!(lines.len() == 1 && lines[0].contains(&bill), "{log}");
}

#[test]
fn no_other_role_can_clear_a_jobs_alert_and_a_remedy_keeps_the_role_and_the_arguments() {
    let (cluster, db, watcher) = start(&[]);
    db.run(TABLES);
    db.run("CREATE ROLE ann LOGIN; ALTER TABLE t OWNER TO ann");
    let ann = cluster.connect_to("postgres", "ann");
    db.run("CALL vacuum_ext.maintain(name => 'nightly', tables => '{gone}')");
    ann.run(r#"CALL vacuum_ext.maintain(name => 'nightly', every => '1 day', truncate => false, "freeze" => true)"#);
    assert_eq!(watcher.trouble("last_job", &["matches no table"]).text("subject"), "nightly");
    db.run("CALL vacuum_ext.maintain(name => 'nightly', tables => '{t}')");
    let_pass(&db, "2 days");
    let finding = watcher.trouble("last_job", &["overdue"]);
    assert_eq!(finding.text("subject"), "nightly of ann");
    let call = r#"maintain("freeze" => 't', truncate => 'f', name => 'nightly', every => '1 day')"#;
    assert!(finding.text("remedy").contains(call), "{finding:?}");
    db.paste(&finding);
    watcher.assert_well();
}

#[test]
fn a_job_that_never_ends_is_overdue() {
    let (cluster, db, watcher) = start(&[]);
    db.run(TABLES);
    let other = cluster.connect();
    other.run("SELECT pg_advisory_lock(1)");
    db.inject("planned=hold(1)");
    let job =
        db.spawn("CALL vacuum_ext.maintain(name => 'often', every => '1 min', tables => '{t}')");
    watcher.wait_until("SELECT true FROM pg_locks WHERE locktype = 'advisory' AND NOT granted");
    let_pass(&other, "3 hours");
    watcher.assert_well();
    let_pass(&other, "2 days");
    other.paste(&watcher.trouble("last_job", &["has not ended"]));
    other.run("SELECT pg_advisory_unlock(1)");
    job.rows();
    watcher.assert_well();
}
