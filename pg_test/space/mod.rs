//! `bloat` and `shrink`. The oracle for every size is `VACUUM FULL`.

mod bloat;

use std::collections::BTreeMap;

use crate::support::Session;

/// Text that does not compress, of 32 bytes for each part.
const NOISE: &str = "
    CREATE FUNCTION noise(seed int, parts int) RETURNS text IMMUTABLE
    RETURN (SELECT string_agg(md5(seed || '.' || i), '') FROM generate_series(1, parts) i)";

/// The pages of a table's heaps and indexes. TOAST relations go by their table's name.
fn sizes(db: &Session, table: &str) -> BTreeMap<String, i64> {
    let rows = db.rows(&format!(
        "SELECT {LABEL} AS label, oracle.pages(relation) AS pages
         FROM oracle.heaps_and_indexes('{table}') relation"
    ));
    rows.iter().map(|row| (row.text("label").into(), row.int("pages"))).collect()
}

const LABEL: &str = "coalesce(
    (SELECT relname || CASE reltoastrelid WHEN relation THEN ' toast' ELSE ' toast index' END
     FROM pg_class WHERE reltoastrelid IN (relation, (SELECT indrelid FROM pg_index WHERE indexrelid = relation))),
    relation::text)";
