//! Block numbers that do not fit a signed 32-bit integer, in a 16 TB table of sparse files.

use std::fs::File;
use std::os::unix::fs::{MetadataExt, chown};
use std::path::Path;

use crate::support::Cluster;

const SEGMENT_PAGES: u64 = 1 << 17;
/// The rows start here, and go on for 240 pages.
const FIRST: u64 = (1 << 31) - 100;

fn lengthen(file: &Path, fork: &str, pages: u64) {
    let owner = file.metadata().unwrap();
    for segment in 0..pages.div_ceil(SEGMENT_PAGES) {
        let suffix = if segment == 0 { String::new() } else { format!(".{segment}") };
        let path = format!("{}{fork}{suffix}", file.display());
        let length = (pages - segment * SEGMENT_PAGES).min(SEGMENT_PAGES);
        File::create(&path).unwrap().set_len(length * 8192).unwrap();
        chown(&path, Some(owner.uid()), Some(owner.gid())).unwrap();
    }
}

#[test]
fn blocks_on_both_sides_of_2_to_the_31_are_vacuumed() {
    let mut cluster = Cluster::without_checksums(&["min_parallel_index_scan_size = 0"]);
    let db = cluster.connect();
    db.run("CREATE TABLE t (id int PRIMARY KEY, k int, pad text); CREATE INDEX t_k ON t (k)");
    let file = cluster.data().join(db.file("t"));
    cluster.stop();
    lengthen(&file, "", FIRST + 1);
    // The server would write out every page of a map that it had to extend.
    lengthen(&file, "_vm", FIRST / 32_672 + 2);
    lengthen(&file, "_fsm", FIRST / 4_069 + 200);
    cluster.launch_with(&["enable_seqscan = off"]);

    let db = cluster.connect();
    db.run(
        "INSERT INTO t SELECT i, i % 100, rpad('', 164) FROM generate_series(1, 9600) i;
         DELETE FROM t WHERE id > 0 AND id % 3 = 0",
    );
    let last = FIRST + 239;
    assert_eq!(db.pages("t") as u64, last + 1);
    let range = format!("'t', workers => 1, \"freeze\" => true, first_block => {FIRST}");
    let report = db.hold_both_at("scan_page", &range).release().row();
    assert_eq!(report.int("pages") as u64, last + 1);
    assert_eq!((report.int("pages_scanned"), report.int("tuples_removed")), (240, 3200));

    let blocks = format!("generate_series({FIRST}, {last}) block");
    let used = db.column(&format!(
        "SELECT format('(%s,%s)', block, lp)::tid FROM {blocks}, heap_page_items(get_raw_page('t', block))
         WHERE lp_flags <> 0 ORDER BY 1"
    ));
    assert_eq!(used.len(), 6400);
    for index in ["t_pkey", "t_k"] {
        let entries = format!("SELECT heap_tid FROM oracle.btree_entries('{index}') ORDER BY 1");
        assert!(db.column(&entries) == used, "{index} has other entries");
        db.run(&format!("SELECT bt_index_parent_check('{index}')"));
    }
    let settled = format!(
        "SELECT count(*) FROM {blocks}, pg_visibility('t', block)
         WHERE all_frozen AND pd_all_visible AND pg_freespace('t', block) > 2000"
    );
    assert_eq!(db.int(&settled), 240);
    assert_eq!(
        db.int(&format!("SELECT count(*) FROM verify_heapam('t', startblock => {FIRST})")),
        0
    );
}
