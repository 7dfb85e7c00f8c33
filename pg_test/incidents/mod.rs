//! What a user meets after several runs, some of them cut short: sizes, estimates, the cost of
//! queries, the neighbours' fate, and what was said. Plain `VACUUM` sets the standard.

mod locks;
mod names;
mod neighbours;
mod silence;
mod skipping;
mod statistics;
mod undone;

use crate::support::{Cluster, Message, Row, Session};

const MAINTAIN: &str = "CALL vacuum_ext.maintain(tables => '{t}')";

fn start(setup: &str) -> (Cluster, Session) {
    start_with(&[], setup)
}

fn start_with(settings: &[&str], setup: &str) -> (Cluster, Session) {
    let cluster = Cluster::with(settings);
    let db = cluster.connect();
    db.run(setup);
    db.flush_statistics();
    (cluster, db)
}

impl Session {
    #[track_caller]
    fn last_of(&self, table: &str) -> Row {
        self.row(&format!(
            "SELECT * FROM vacuum_ext.history WHERE relid = '{table}'::regclass
             ORDER BY run_id DESC, started_at DESC"
        ))
    }

    #[track_caller]
    fn advice(&self, table: &str) -> Row {
        self.row(&format!("SELECT * FROM vacuum_ext.advise() WHERE relation = '{table}'::regclass"))
    }

    /// Cancels `sql` when it comes to `point`.
    #[track_caller]
    pub fn cancel_at(&self, point: &str, sql: &str) {
        let pause = self.pause_at(point);
        let run = self.spawn(sql);
        pause.reached();
        self.another().cancel(self);
        assert_eq!(run.error().code, "57014");
        self.run("RESET vacuum_ext.inject");
    }

    /// The message since the last look that has all these words.
    #[track_caller]
    fn told(&self, severity: &str, words: &[&str]) -> Message {
        let mut said = self.notices();
        let has_words = |m: &Message| {
            let text = format!("{} {}", m.message, m.detail);
            m.severity == severity && words.iter().all(|word| text.contains(word))
        };
        let at = said.iter().position(has_words);
        said.remove(at.unwrap_or_else(|| panic!("no {severity} with {words:?} in {said:#?}")))
    }
}
