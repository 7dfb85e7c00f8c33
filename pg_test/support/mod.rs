//! Throwaway servers, and the oracles that judge a vacuum.
//!
//! ```text
//! let cluster = Cluster::start();
//! let db = cluster.connect();
//! db.run(BLOATED);
//! let pause = db.pause_at("indexes_done");
//! let run = db.spawn_vacuum("'t', workers => 1");
//! pause.reached();
//! cluster.connect().run("DELETE FROM t WHERE id = 1");
//! pause.release();
//! assert_eq!(run.row().text("outcome"), "done");
//! db.assert_sound("t");
//! ```
//!
//! A running transaction anywhere in a cluster holds back a vacuum, so each test starts its own.

mod cluster;
mod dice;
mod inject;
mod oracle;
mod power;
mod session;
mod stage;
mod twin;

use std::io::{Write, stderr};
use std::time::{Duration, Instant};

pub use cluster::Cluster;
pub use dice::Dice;
pub use inject::{Held, Pause, signal};
pub use session::{Message, Pending, Row, Session};
pub use stage::MAJOR;
pub use twin::{Comparison, Likeness, Twins};

/// Table `t`: 9,600 rows on 240 pages of 40, every third one deleted, and two B-trees.
pub const BLOATED: &str = "
    CREATE TABLE t (id int PRIMARY KEY, k int, pad text);
    INSERT INTO t SELECT i, i % 100, rpad((i % 7)::text, 164) FROM generate_series(1, 9600) i;
    CREATE INDEX t_k ON t (k);
    DELETE FROM t WHERE id % 3 = 0";

/// Leaves [`BLOATED`] with 2,667 rows on the first 100 of its pages.
pub const EMPTY_TAIL: &str = "DELETE FROM t WHERE id > 4000";

/// Table `t`: 5,500 live rows among HOT chains of every shape.
pub const HOT_CHAINS: &str = "
    CREATE TABLE t (id int PRIMARY KEY, k int, n int, pad text) WITH (fillfactor = 40);
    CREATE INDEX t_k ON t (k);
    INSERT INTO t SELECT i, i, 0, repeat('x', 100) FROM generate_series(1, 6000) i;
    UPDATE t SET n = 1 WHERE id % 2 = 0;
    UPDATE t SET n = 2 WHERE id % 4 = 0;
    UPDATE t SET k = -k WHERE id % 10 = 0;
    UPDATE t SET n = 3 WHERE id % 20 = 0;
    DELETE FROM t WHERE id % 12 = 0";

/// Table `t` with more dead items than `maintenance_work_mem => '64kB'` holds: pages of two wide
/// rows, and now and then one of many narrow ones, which lengthens its neighbours' bitmaps too.
pub const MANY_ROUNDS: &str = "
    CREATE TABLE t (id int PRIMARY KEY, k int, pad text);
    ALTER TABLE t ALTER pad SET STORAGE plain;
    INSERT INTO t SELECT i, i % 100, CASE WHEN i % 510 < 60 THEN repeat('x', 4000) END
    FROM generate_series(1, 45000) i;
    CREATE INDEX t_k ON t (k);
    DELETE FROM t WHERE id % 2 = 1";

/// How long anything may take before it counts as a hang. Generous, for busy machines.
const PATIENCE: Duration = Duration::from_secs(90);

/// Polls until `probe` gives a value.
#[track_caller]
pub fn wait_for<T>(what: &str, mut probe: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        if let Some(value) = probe() {
            return value;
        }
        assert!(start.elapsed() < PATIENCE, "gave up waiting for {what}");
        std::thread::sleep((start.elapsed() / 10).max(Duration::from_millis(3)));
    }
}

/// Says that this machine cannot run the test. Unlike `eprintln!`, it shows when the test passes.
pub fn skip(why: &str) {
    let test = std::thread::current();
    let line = format!("SKIPPED {}: {why}\n", test.name().unwrap_or("a test"));
    stderr().write_all(line.as_bytes()).unwrap();
}
