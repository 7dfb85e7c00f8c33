//! The random statements: a vacuum with its settings, and a writer's transaction.

use crate::api::intercept::INTERCEPT;
use crate::support::Dice;

/// A table of `schema.sql`, and the number of rows that the writers keep in it.
pub type Table = (&'static str, u32);

/// Some writers hold this advisory lock, and some vacuums wait for it at every page. So rows
/// change and leaves split in the middle of a step, however short the step is.
const TURN: u32 = 1;

const POINTS: &[&str] = &[
    "cutoffs",
    "planned",
    "worker_start",
    "scan_page@3",
    "scan_done",
    "index",
    "btree_page@5",
    "btree_finish",
    "search_page@3",
    "search_done",
    "gin_delete",
    "gin_census",
    "indexes_done",
    "reap_page@3",
    "index_cleanup",
    "truncate",
    "truncate_batch",
    "relstats",
];

const SHRINK_POINTS: &[&str] = &[
    "shrink_step",
    "shrink_row",
    "shrink_batch",
    "shrink_emptied",
    "shrink_truncate",
    "shrink_rebuild",
    "shrink_swap",
];

/// Each argument is given once in so many runs, with one of its values.
const ARGUMENTS: [(&str, u64, &[&str]); 15] = [
    ("workers", 1, &["NULL", "0", "0", "1", "1", "2", "3"]),
    ("strategy", 1, &["'auto'", "'complete'", "'complete'", "'selective'", "'heap_only'"]),
    ("\"freeze\"", 4, &["true"]),
    ("disable_page_skipping", 8, &["true"]),
    ("skip_locked", 8, &["true"]),
    ("and_analyze", 25, &["true"]),
    ("truncate", 4, &["false"]),
    ("process_toast", 8, &["false"]),
    ("maintenance_work_mem", 2, &["'64kB'"]),
    ("buffer_usage_limit", 4, &["'0'", "'128kB'", "'1MB'"]),
    ("time_budget", 6, &["'1ms'", "'5ms'", "'20ms'", "'80ms'", "'1min'"]),
    ("yield_to_locks", 3, &["true"]),
    ("cost_delay_ms", 8, &["0.1", "1"]),
    ("cost_mode", 2, &["'divided'"]),
    ("hint_bits", 3, &["'always'"]),
];

pub fn vacuum(dice: &mut Dice, tables: &[Table]) -> String {
    let table = match dice.below(16) {
        0 => "ledger",
        1 => dice.pick(&["pg_class", "pg_statistic"]),
        _ => dice.pick(tables).0,
    };
    if dice.one_in(8) && !table.starts_with("pg_") {
        return shrink(dice, table);
    }
    let mut arguments = format!("'{table}'");
    for (name, chances, values) in ARGUMENTS {
        let is_needed = match name {
            "maintenance_work_mem" => table == "large",
            // A locked catalog would stall the test's own queries on the standby.
            "truncate" => table.starts_with("pg_"),
            _ => false,
        };
        if dice.one_in(chances) || is_needed {
            arguments += &format!(", {name} => {}", dice.pick(values));
        }
    }
    if dice.one_in(6) {
        let first = dice.below(30);
        let last = first + dice.below(50);
        arguments += &format!(", first_block => {first}, last_block => {last}");
    }
    match dice.below(8) {
        0..3 => format!("SELECT * FROM vacuum_ext.vacuum({arguments}, \"verbose\" => true)"),
        3..6 => format!("CALL vacuum_ext.run({arguments})"),
        6 => intercepted(dice, table),
        _ => window(dice, table),
    }
}

/// Always with a budget: a rebuild waits for the readers, and they wait for the next vacuums.
fn shrink(dice: &mut Dice, table: &str) -> String {
    let (budget, workers) = (dice.pick(&["40ms", "150ms", "1s", "1s"]), dice.below(2));
    let (reindex, yields) = (dice.one_in(3), dice.one_in(3));
    format!(
        "CALL vacuum_ext.shrink('{table}', reindex => {reindex}, time_budget => '{budget}',
             workers => {workers}, yield_to_locks => {yields}, keep_order => false)"
    )
}

/// `settings` has turned the interception on.
fn intercepted(dice: &mut Dice, table: &str) -> String {
    let cleanup = dice.pick(&["auto", "on", "off"]);
    let (freeze, workers) = (dice.one_in(4), dice.below(3));
    let truncate = !table.starts_with("pg_");
    format!(
        "VACUUM (INDEX_CLEANUP {cleanup}, FREEZE {freeze}, PARALLEL {workers}, TRUNCATE {truncate}) {table}"
    )
}

/// Throttled, so that a pass often takes several, and `relfrozenxid` rests on their evidence.
fn window(dice: &mut Dice, table: &str) -> String {
    let (budget, workers) = (dice.pick(&["60ms", "150ms", "1min"]), dice.below(2));
    let delay = if budget == "1min" { 0 } else { 2 };
    format!(
        "CALL vacuum_ext.maintain('{budget}', '{{{table}}}', \"freeze\" => true, truncate => false,
             workers => {workers}, cost_delay_ms => {delay}, cost_limit => 1, and_analyze => false)"
    )
}

/// Ends a participant at some point of `vacuum`, if it gets there.
pub fn fault(dice: &mut Dice, vacuum: &str, action: &str) -> String {
    if vacuum.contains("shrink") && !dice.one_in(4) {
        return format!("{}={action}", dice.pick(SHRINK_POINTS));
    }
    let who = dice.pick(&["", "", "leader/", "worker/"]);
    format!("{who}{}={action}", dice.pick(POINTS))
}

pub fn settings(dice: &mut Dice, faults: &str) -> String {
    let waits = dice.pick(&[
        &[][..],
        &["btree_page", "btree_finish"],
        &["search_page", "search_done"],
        &["gin_listed", "gin_entry_leaf", "gin_posting_page", "gin_delete"],
        &["scan_page", "reap_page", "shrink_batch"],
        &[
            "cutoffs",
            "planned",
            "scan_done",
            "index",
            "indexes_done",
            "truncate",
            "shrink_truncate",
        ],
    ]);
    let waits: String = waits.iter().map(|point| format!("{point}=wait({TURN}), ")).collect();
    // A round of index work for each range of blocks.
    let rounds = dice.pick(&["", "", "tiny_dead_set=on, "]);
    // The tables are too small for either to be chosen.
    let searches = dice.pick(&["", "search_all=on, ", "search_all=on, "]);
    let postpones = dice.pick(&["", "postpone_all=on, ", "postpone_all=on, "]);
    let shortcuts = dice.pick(&["", "stalling=on, trust_any_map=on, "]);
    format!(
        "{INTERCEPT}; SET vacuum_ext.inject = 'shrink_impatient=on, {shortcuts}{waits}{rounds}{searches}{postpones}{faults}';
         SET min_parallel_index_scan_size = {}; SET min_parallel_table_scan_size = 0;
         SET vacuum_freeze_min_age = {}; SET vacuum_freeze_table_age = {};
         SET vacuum_multixact_freeze_min_age = {}",
        dice.pick(&[0, 0, 0, 64]),
        dice.pick(&[0, 20, 50_000_000]),
        dice.pick(&[100, 150_000_000, 150_000_000]),
        dice.pick(&[0, 5_000_000]),
    )
}

/// The statements of a transaction, less its end.
pub fn transaction(dice: &mut Dice, tables: &[Table], writer: usize) -> Vec<String> {
    let (table, size) = dice.pick(tables);
    let seed = dice.below(1_000_000) as f64 / 1e6;
    let mut statements = vec![format!(
        "BEGIN; SELECT setseed({seed});
         UPDATE ledger SET commits = commits + 1 WHERE name = '{table}' AND writer = {writer}"
    )];
    if dice.one_in(2) {
        statements.push(format!("SELECT pg_try_advisory_xact_lock({TURN})"));
    }
    if dice.one_in(5) {
        let query = dice.pick(&["* FROM {}", "id FROM {} ORDER BY id", "key FROM {} ORDER BY key"]);
        let (query, skip) = (query.replace("{}", table), dice.below(size.into()));
        statements.push(format!("DECLARE c CURSOR FOR SELECT {query}; MOVE {skip} c"));
    }
    for earlier in 0..=dice.below(2) {
        let action =
            dice.pick(&["resize", "resize", "resize", "update", "rekey", "share", "key share"]);
        let write = format!("CALL write('{table}', {writer}, '{action}', {size})");
        statements.push(match dice.below(8) {
            // After an earlier write, this could leave a live row with a combo command ID. Once
            // that is frozen and locked, `wal_consistency_checking` fails, with core's VACUUM too.
            0 if earlier == 0 => format!("SAVEPOINT s; {write}; ROLLBACK TO s"),
            // The row locks of a transaction and of its subtransaction make a multixact.
            1 | 2 => format!("SAVEPOINT s; {write}"),
            _ => write,
        });
    }
    statements
}
