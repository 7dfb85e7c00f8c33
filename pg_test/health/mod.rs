//! `health()`: each trouble shows, its remedy ends it, and nothing shows while all is well.

mod ages;
mod backlog;
mod jobs;
mod monitoring;
mod setup;

use crate::support::{Cluster, Row, Session};

/// Autovacuum is on, and does not come by itself.
const QUIET: [&str; 2] = ["autovacuum = on", "autovacuum_naptime = 3600"];

/// With a superuser's session, and one of a monitoring role.
fn start(settings: &[&str]) -> (Cluster, Session, Session) {
    let cluster = Cluster::with(&[&QUIET, settings].concat());
    let db = cluster.connect();
    db.run("CREATE ROLE watcher LOGIN IN ROLE pg_monitor");
    let watcher = cluster.connect_to("postgres", "watcher");
    (cluster, db, watcher)
}

impl Session {
    /// The worst row of a check.
    #[track_caller]
    pub fn check(&self, name: &str) -> Row {
        self.row(&format!("SELECT * FROM vacuum_ext.health() WHERE check_name = '{name}'"))
    }

    /// What the README's alert returns.
    pub fn alerts(&self) -> Vec<String> {
        self.column(
            "SELECT concat_ws(' ', check_name, subject, problem) FROM vacuum_ext.health() WHERE severity <> 'ok'",
        )
    }

    #[track_caller]
    fn assert_well(&self) {
        assert_eq!(self.alerts(), [""; 0]);
    }

    /// The worst row of a check, which must have all of these words in its problem.
    #[track_caller]
    fn trouble(&self, name: &str, words: &[&str]) -> Row {
        let row = self.check(name);
        let says = |word: &&str| row.get("problem").is_some_and(|problem| problem.contains(word));
        assert!(row.text("severity") != "ok" && words.iter().all(says), "{row:?}");
        row
    }

    /// As into psql.
    #[track_caller]
    pub fn paste(&self, finding: &Row) {
        self.run(finding.text("remedy").split(" -- ").next().unwrap());
    }

    #[track_caller]
    fn wait_until_ok(&self, name: &str) {
        self.wait_until(&format!(
            "SELECT bool_and(severity = 'ok') FROM vacuum_ext.health() WHERE check_name = '{name}'"
        ));
    }
}
