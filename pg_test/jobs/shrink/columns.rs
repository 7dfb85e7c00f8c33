//! Rows that are older than a change to their table's columns.

use super::{
    DIGEST, LARGE_VALUES, SHRINK, SPARSE, assert_finishes, sizes, start, unfinished, warnings,
};

const WIDE_DEFAULT: &str = "ALTER TABLE t ADD wide text DEFAULT repeat(noise(0, 20), 20)";

#[test]
fn values_of_a_column_that_has_become_plain_stay_and_the_rest_is_shrunk() {
    for parts in ["150", "600"] {
        let values = LARGE_VALUES.replace("150", parts);
        let (_cluster, db) =
            start(&[], &[SPARSE, &values, "ALTER TABLE t ALTER pad SET STORAGE plain"]);
        let rows = db.text(DIGEST);
        db.run(SHRINK);
        assert!(unfinished(&db).contains("STORAGE PLAIN"));
        assert!(db.pages("t") < 70 && db.text(DIGEST) == rows);
        db.run("ALTER TABLE t ALTER pad SET STORAGE extended");
        assert_finishes(&db);
    }
}

#[test]
fn a_wide_default_goes_on_taking_no_space() {
    let (_cluster, db) = start(&[], &[SPARSE, WIDE_DEFAULT, "CREATE INDEX ON t (length(wide))"]);
    let rows = db.text(DIGEST);
    db.run(SHRINK);
    assert!(warnings(&db).is_empty());
    assert!(db.pages("t") < 70 && sizes(&db, "t")["t toast"] == 0 && db.text(DIGEST) == rows);
    db.assert_intact("t");
}

#[test]
fn a_row_stays_if_its_wide_default_would_have_to_be_written_out() {
    let plain = "ALTER TABLE t ALTER wide SET STORAGE plain";
    for (level, values) in [("logical", "SELECT"), ("replica", LARGE_VALUES)] {
        let (_cluster, db) = start(&[&format!("wal_level = {level}")], &[]);
        for storage in ["SELECT", plain] {
            db.run(&format!("{SPARSE}; {values}; {WIDE_DEFAULT}; {storage}"));
            let (before, rows) = (sizes(&db, "t"), db.text(DIGEST));
            db.run(SHRINK);
            assert!(unfinished(&db).contains("wide default"));
            assert!(sizes(&db, "t").iter().all(|(label, &pages)| pages <= before[label]));
            assert_eq!(db.text(DIGEST), rows);
            db.assert_intact("t");
            db.run("DROP TABLE t");
        }
    }
}

#[test]
fn values_that_would_come_into_their_rows_do_not_make_the_heap_grow() {
    for (before, after) in [("external", "main"), ("extended", "main"), ("external", "extended")] {
        let value = if after == "main" { "noise(i, 150)" } else { "repeat(noise(i, 25), 6)" };
        let (_cluster, db) = start(
            &[],
            &[&format!(
                "CREATE TABLE t (id int PRIMARY KEY, body text); ALTER TABLE t ALTER body SET STORAGE {before};
                 INSERT INTO t SELECT i, {value} FROM generate_series(1, 3000) i;
                 DELETE FROM t WHERE id <= 1500; ALTER TABLE t ALTER body SET STORAGE {after}"
            )],
        );
        let (pages, rows) = (db.pages("t"), db.text(DIGEST));
        db.run(SHRINK);
        assert!(db.pages("t") <= pages + 64, "{} pages from {pages}", db.pages("t"));
        assert!(unfinished(&db).contains("come into their rows") && db.text(DIGEST) == rows);
    }
}
