//! What `shrink` does to a table's indexes.

use super::{SPARSE, start};

#[test]
fn index_expressions_mean_what_they_mean_in_a_reindex() {
    // Off the path, `upper` is the server's own, which takes `text`.
    let (_cluster, db) = start(
        &[],
        &[
            SPARSE,
            "CREATE FUNCTION upper(varchar) RETURNS text IMMUTABLE RETURN 'mine ' || $1;
             CREATE FUNCTION label(int) RETURNS text IMMUTABLE LANGUAGE plpgsql
                 AS $$ BEGIN RETURN upper($1::varchar); END $$;
             CREATE INDEX labels ON t (label(id));
             CREATE INDEX ranges ON t USING brin (label(id)) WITH (pages_per_range = 1);
             SELECT brin_desummarize_range('ranges', generate_series(0, 239))",
        ],
    );
    db.run("CALL vacuum_ext.shrink('t', reindex => false)");
    assert!(db.pages("t") < 70);
    // This looks for each row's entry, with the path that a build has.
    db.run("SELECT bt_index_check('labels', heapallindexed => true)");
    let summaries =
        "SELECT DISTINCT value ~ 'mine' FROM brin_page_items(get_raw_page('ranges', 2), 'ranges')
                     WHERE NOT allnulls";
    let shrunk = db.column(summaries);
    db.run("REINDEX INDEX ranges");
    assert_eq!(shrunk, db.column(summaries));
}
