//! Verdicts on one table, from contrib's modules. The queries are in `oracle.sql`.

use super::{Row, Session};

impl Session {
    /// The damage in a table, its partitions, TOAST tables and indexes. Works on a standby.
    #[track_caller]
    pub fn damage(&self, table: &str) -> Vec<String> {
        self.column(&format!("SELECT oracle.damage('{table}')"))
    }

    /// Asserts that there is no [`damage`](Self::damage). Adds and removes no row.
    #[track_caller]
    pub fn assert_intact(&self, table: &str) {
        assert_none(table, &self.damage(table));
    }

    /// As `assert_intact`; then reuses the free line pointers, which is when a stale index entry
    /// gives a wrong answer. That leaves aborted rows behind, so call it last.
    #[track_caller]
    pub fn assert_sound(&self, table: &str) {
        self.assert_intact(table);
        self.run(&format!("BEGIN; CALL oracle.refill('{table}')"));
        let wrong = self.column(&format!("SELECT oracle.wrong_answers('{table}')"));
        self.run("ROLLBACK");
        assert_none(table, &wrong);
    }

    /// The number of LP_DEAD line pointers.
    #[track_caller]
    pub fn stubs(&self, table: &str) -> i64 {
        self.int(&format!("SELECT count(*) FROM oracle.items('{table}') WHERE lp_flags = 3"))
    }

    /// The number of tuples on the pages, live or dead.
    #[track_caller]
    pub fn stored(&self, table: &str) -> i64 {
        self.int(&format!("SELECT count(*) FROM oracle.items('{table}') WHERE lp_flags = 1"))
    }

    #[track_caller]
    pub fn pages(&self, relation: &str) -> i64 {
        self.int(&format!("SELECT oracle.pages('{relation}')"))
    }

    /// A column of the relation's `pg_class` row.
    #[track_caller]
    pub fn class(&self, relation: &str, column: &str) -> String {
        self.text(&format!("SELECT {column} FROM pg_class WHERE oid = '{relation}'::regclass"))
    }

    /// The numbers of all-visible and of all-frozen pages in the map.
    #[track_caller]
    pub fn map_bits(&self, table: &str) -> (i64, i64) {
        let row = self.row(&format!("SELECT * FROM pg_visibility_map_summary('{table}')"));
        (row.int("all_visible"), row.int("all_frozen"))
    }

    /// The number of heap TIDs in a B-tree.
    #[track_caller]
    pub fn entries(&self, index: &str) -> i64 {
        self.int(&format!("SELECT count(*) FROM oracle.btree_entries('{index}')"))
    }

    /// Where the relation's first segment is, from the data directory.
    #[track_caller]
    pub fn file(&self, relation: &str) -> String {
        self.text(&format!("SELECT pg_relation_filepath('{relation}')"))
    }

    /// The `estimate`, the `rows` and the `buffers` of a query.
    #[track_caller]
    pub fn cost(&self, query: &str) -> Row {
        self.row(&format!("SELECT * FROM oracle.cost($query${query}$query$)"))
    }

    /// Asserts that the planner's estimate for a query is within a quarter of the truth.
    #[track_caller]
    pub fn assert_estimated(&self, query: &str) {
        let cost = self.cost(query);
        let (estimate, rows) = (cost.int("estimate"), cost.int("rows"));
        assert!((estimate - rows).abs() * 4 <= rows, "{estimate} for {rows} rows of {query}");
    }

    /// Changes whenever a byte of the table, its indexes or its map does.
    #[track_caller]
    pub fn fingerprint(&self, table: &str) -> String {
        self.text(&format!("SELECT oracle.fingerprint('{table}')"))
    }

    /// Waits until no worker, vacuum lock or progress entry is left.
    #[track_caller]
    pub fn assert_nothing_left(&self) {
        self.wait_until(
            "SELECT NOT EXISTS (
                 SELECT FROM pg_stat_activity WHERE backend_type = 'parallel worker' UNION ALL
                 SELECT FROM pg_stat_progress_vacuum UNION ALL
                 SELECT FROM pg_locks WHERE mode = 'ShareUpdateExclusiveLock')",
        );
    }
}

#[track_caller]
pub(super) fn assert_none(subject: &str, findings: &[String]) {
    let some = findings[..findings.len().min(12)].join("\n");
    assert!(findings.is_empty(), "{} findings in {subject}:\n{some}", findings.len());
}
