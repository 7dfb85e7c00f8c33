//! Shrinks on either side of a logical subscription, while changes flow through it.
//!
//! Publisher and subscriber are two databases of a cluster of their own, whose slot holds nothing
//! back on the primary.

use std::sync::atomic::Ordering::SeqCst;

use super::round::has_moved_rows;
use super::{Totals, staged};
use crate::support::{Cluster, Dice, Session};

const TABLES: [&str; 2] = ["by_key", "by_whole_row"];
const ROWS: u64 = 30;

const PUBLISH: &str = "
    ALTER TABLE by_whole_row ADD PRIMARY KEY (key), REPLICA IDENTITY FULL;
    CREATE PUBLICATION changes FOR TABLE by_key, by_whole_row, beat;
    SELECT pg_create_logical_replication_slot('changes', 'pgoutput');
    INSERT INTO beat VALUES (1, 0)";

pub struct Replication(Cluster);

struct Sides {
    publisher: Session,
    subscriber: Session,
}

impl Replication {
    pub fn start() -> Replication {
        let cluster =
            Cluster::with(&["wal_level = logical", "wal_keep_size = 0", "max_wal_size = 64MB"]);
        cluster.connect().try_run(include_str!("replication.sql")).unwrap();
        cluster.connect_to("template1", "postgres").run("CREATE DATABASE copy TEMPLATE postgres");
        let replication = Replication(cluster);
        let Sides { publisher, subscriber } = replication.connect();
        publisher.run(PUBLISH);
        // Within one cluster, a slot that the subscription made would wait for its own maker.
        subscriber.run(&format!(
            "CREATE SUBSCRIPTION changes CONNECTION 'host={} dbname=postgres user=postgres'
             PUBLICATION changes WITH (create_slot = false, copy_data = false)",
            replication.0.data().with_file_name("").display()
        ));
        replication
    }

    fn connect(&self) -> Sides {
        Sides { publisher: self.0.connect(), subscriber: self.0.connect_to("copy", "postgres") }
    }

    /// One shrink after the other, for as long as `goes_on`.
    pub fn play(&self, seed: (u64, u64), totals: &Totals, goes_on: impl Fn() -> bool) {
        let (sides, mut dice) = (self.connect(), Dice::new((seed, "replication")));
        loop {
            sides.shrink(&mut dice, totals, seed.1);
            if !goes_on() {
                break;
            }
        }
        sides.assert_intact();
    }

    pub fn finish(self) {
        let sides = self.connect();
        for db in [&sides.publisher, &sides.subscriber] {
            db.run(&format!("VACUUM FREEZE {}", TABLES.join(", ")));
        }
        sides.assert_intact();
    }
}

impl Sides {
    fn shrink(&self, dice: &mut Dice, totals: &Totals, round: u64) {
        let (side, db, count) = match dice.one_in(4) {
            true => ("publisher", &self.publisher, &totals.publisher_shrinks),
            false => ("subscriber", &self.subscriber, &totals.subscriber_shrinks),
        };
        let (table, reindex) = (dice.pick(&TABLES), dice.one_in(2));
        self.bloat(dice, table);
        let indexes =
            format!("SELECT indexrelid FROM pg_index WHERE indrelid = '{table}'::regclass");
        let old_indexes = db.column(&indexes);

        // Each of the publisher's moves is a search on the subscriber, and would take too long.
        if side == "subscriber" {
            self.subscriber.run("SELECT pg_advisory_lock(1)");
        }
        let caller = db.another();
        let sql = format!(
            "CALL vacuum_ext.shrink('{table}', reindex => {reindex}, workers => 0, time_budget => '2s')"
        );
        self.change(dice, table);
        let call = staged::start(&caller, &sql);
        while !call.is_finished() {
            // One change is being applied and one waits, so the worker is never idle or far behind.
            self.await_beat(self.change(dice, table) - 1);
        }
        self.subscriber.run("SELECT pg_advisory_unlock_all()");
        if let Err(error) = call.join().unwrap() {
            panic!("round {round}, on the {side}: {sql}\nfailed: {error:#?}");
        }

        let differences = self.differences(table);
        assert!(
            differences.is_empty(),
            "round {round}: shrink on the {side} has lost a replicated change: {sql}\n{differences:#?}"
        );
        count.fetch_add(has_moved_rows(&caller).into(), SeqCst);
        totals.replicated_rebuilds.fetch_add((db.column(&indexes) != old_indexes).into(), SeqCst);
    }

    /// Leaves `ROWS` rows, scattered over four times the pages that they need.
    fn bloat(&self, dice: &mut Dice, table: &str) {
        let (added, salt) = (3 * ROWS, dice.below(1000));
        self.await_beat(self.publish(&format!(
            "INSERT INTO {table} SELECT FROM generate_series(1, {added});
             DELETE FROM {table}
             WHERE id IN (SELECT id FROM {table} ORDER BY hashint4(id + {salt}) OFFSET {ROWS})"
        )));
    }

    /// Goes for the subscriber's last rows, which are the ones that a shrink there moves.
    fn change(&self, dice: &mut Dice, table: &str) -> i64 {
        // Many searches by key take less time than one without.
        let (skip, count) = (dice.below(ROWS / 2), if table == "by_key" { 8 } else { 1 });
        let ids = self.subscriber.text(&format!(
            "SELECT ARRAY(SELECT id FROM {table} ORDER BY ctid DESC OFFSET {skip} LIMIT {count})"
        ));
        self.publish(&match dice.below(4) {
            0 => format!(
                "WITH gone AS (DELETE FROM {table} WHERE id = ANY ('{ids}') RETURNING id)
                 INSERT INTO {table} SELECT FROM gone"
            ),
            _ => format!("UPDATE {table} SET version = version + 1 WHERE id = ANY ('{ids}')"),
        })
    }

    /// Commits `sql` on the publisher, and returns its beat.
    fn publish(&self, sql: &str) -> i64 {
        self.publisher.int(&format!("{sql}; UPDATE beat SET count = count + 1 RETURNING count"))
    }

    fn await_beat(&self, beat: i64) {
        self.subscriber.wait_until(&format!("SELECT count >= {beat} FROM beat"));
    }

    /// After the subscriber has caught up.
    fn differences(&self, table: &str) -> Vec<String> {
        self.await_beat(self.publish(""));
        let rows = format!("SELECT (id, version, md5(key))::text FROM {table} ORDER BY id");
        let [sent, kept] = [&self.publisher, &self.subscriber].map(|db| db.column(&rows));
        let copies = |rows: &[String], row| rows.iter().filter(|other| *other == row).count();
        let differs = |row| {
            let (sent, kept) = (copies(&sent, row), copies(&kept, row));
            (sent != kept)
                .then(|| format!("{row}: {sent} on the publisher, {kept} on the subscriber"))
        };
        sent.iter().chain(&kept).filter_map(differs).collect()
    }

    fn assert_intact(&self) {
        for table in TABLES {
            self.publisher.assert_intact(table);
            self.subscriber.assert_intact(table);
        }
    }
}
