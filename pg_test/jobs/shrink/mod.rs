//! `shrink`, and the remedies of `bloat`. The oracle for every size is `VACUUM FULL`.

mod busy;
mod columns;
mod indexes;
mod leftovers;
mod others;
mod refusals;
mod remedies;
mod replicas;
mod sizes;
mod stopping;
mod subscribers;

use std::collections::BTreeMap;

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use crate::support::{Cluster, Message, Session};

/// Text that does not compress, of 32 bytes for each part.
pub const NOISE: &str = "
    CREATE FUNCTION noise(seed int, parts int) RETURNS text IMMUTABLE
    RETURN (SELECT string_agg(md5(seed || '.' || i), '') FROM generate_series(1, parts) i)";

/// Table `t`: 2,400 rows on 240 pages, of which they need 60. The last row has `id` 9600.
const SPARSE: &str = "
    CREATE TABLE t (id int PRIMARY KEY, n int, pad text);
    INSERT INTO t SELECT i, 0, rpad(i::text, 164) FROM generate_series(1, 9600) i;
    DELETE FROM t WHERE id % 4 <> 0";

/// Gives some rows of [`SPARSE`] a large value, and leaves most of the TOAST table empty.
const LARGE_VALUES: &str = "
    UPDATE t SET pad = noise(id, 150) WHERE id % 32 = 0;
    UPDATE t SET pad = '' WHERE id % 32 = 0 AND id % 96 <> 0";

const SHRINK: &str = "CALL vacuum_ext.shrink('t')";
/// Changes with any value in `t`, and if a row is missing or there twice.
const DIGEST: &str = "SELECT (count(*), sum(hashtext(t::text))) FROM t";

fn start(settings: &[&str], scripts: &[&str]) -> (Cluster, Session) {
    let cluster = Cluster::with(settings);
    let db = cluster.connect();
    [NOISE].iter().chain(scripts).for_each(|script| db.run(script));
    (cluster, db)
}

/// Runs `body` while each of `others` is called again and again, in a session of its own.
fn beside<R>(db: &Session, others: &[&(dyn Fn(&Session) + Sync)], body: impl FnOnce() -> R) -> R {
    struct Curtain<'a>(&'a AtomicBool);
    impl Drop for Curtain<'_> {
        fn drop(&mut self) {
            self.0.store(true, SeqCst);
        }
    }
    let is_over = &AtomicBool::new(false);
    std::thread::scope(|scope| {
        let _curtain = Curtain(is_over);
        for other in others {
            let session = db.another();
            scope.spawn(move || {
                while !is_over.load(SeqCst) {
                    other(&session);
                }
            });
        }
        body()
    })
}

/// The `remedy` of a relation in all of `bloat()`.
fn remedy(db: &Session, relation: &str) -> String {
    db.text(&format!(
        "SELECT remedy FROM vacuum_ext.bloat() WHERE relation = '{relation}'::regclass"
    ))
}

fn warnings(db: &Session) -> Vec<Message> {
    db.notices().into_iter().filter(|notice| notice.severity == "WARNING").collect()
}

/// The one warning says that the shrink has not finished. Returns why.
#[track_caller]
fn unfinished(db: &Session) -> String {
    let warnings = warnings(db);
    let [warning] = &warnings[..] else { panic!("{warnings:#?}") };
    assert!(warning.message.contains("did not finish"), "{warning:#?}");
    warning.detail.clone()
}

/// What is more than a tenth, and more than a page, larger than in `rewritten`.
fn excess(sizes: &BTreeMap<String, i64>, rewritten: &BTreeMap<String, i64>) -> Vec<String> {
    // A rewrite drops a TOAST table that no column needs.
    let pairs = sizes.iter().map(|size| (size, rewritten.get(size.0).unwrap_or(&0)));
    pairs
        .filter(|&((_, &pages), &least)| pages > least + (least / 10).max(1))
        .map(|((label, pages), least)| format!("{label}: {pages} pages for {least}"))
        .collect()
}

/// Shrinks `t`, which must then be sound and as small as `VACUUM FULL` makes it.
#[track_caller]
fn assert_finishes(db: &Session) {
    let rows = db.text(DIGEST);
    db.notices();
    db.run(&format!("RESET vacuum_ext.inject; {SHRINK}"));
    let (warnings, shrunk) = (warnings(db), sizes(db, "t"));
    assert!(warnings.is_empty(), "{warnings:#?}");
    assert_eq!(db.text(DIGEST), rows);
    db.assert_sound("t");
    db.run("VACUUM FULL t");
    assert_eq!(excess(&shrunk, &sizes(db, "t")), [""; 0]);
}

/// The pages of a table's heaps and indexes. TOAST relations go by their table's name.
pub fn sizes(db: &Session, table: &str) -> BTreeMap<String, i64> {
    let rows = db.rows(&format!(
        "SELECT {LABEL} AS label, oracle.pages(relation) AS pages
         FROM oracle.heaps_and_indexes('{table}') relation"
    ));
    rows.iter().map(|row| (row.text("label").into(), row.int("pages"))).collect()
}

pub const LABEL: &str = "coalesce(
    (SELECT relname || CASE reltoastrelid WHEN relation THEN ' toast' ELSE ' toast index' END
     FROM pg_class WHERE reltoastrelid IN (relation, (SELECT indrelid FROM pg_index WHERE indexrelid = relation))),
    relation::text)";
