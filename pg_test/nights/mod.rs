//! Many nights against a twin. Two clusters get the same days of work, with autovacuum on, in a
//! database that lacks the extension. Each night one gets `VACUUM (ANALYZE)`, and the other the job
//! of the README.
//!
//! `VACUUM_EXT_NIGHTS` and `VACUUM_EXT_NIGHTS_SEEDS` make it longer: see `scripts/test-nights`.

mod budgets;
mod trouble;

use crate::support::{Cluster, Dice, Row, Session};
use trouble::Trouble;

const CORE: &str = "VACUUM (ANALYZE)";
/// By how many pages a small relation may exceed its twin, besides a tenth.
const FEW_PAGES: i64 = 8;

fn readme_job() -> &'static str {
    include_str!("../../README.md").split("$$").nth(1).unwrap()
}

/// A cluster, and the statement that looks after it.
struct Side {
    /// The application's.
    db: Session,
    /// Where that statement is run.
    caller: Session,
    cluster: Cluster,
    job: &'static str,
}

impl Side {
    fn new(cluster: Cluster, job: &'static str) -> Side {
        let [db, caller] = Self::connect(&cluster, job);
        Side { db, caller, cluster, job }
    }

    fn connect(cluster: &Cluster, job: &str) -> [Session; 2] {
        ["app", if job == CORE { "app" } else { "postgres" }]
            .map(|name| cluster.connect_to(name, "postgres"))
    }

    /// Left to chance, autovacuum would come between a day and its night in one twin and not in the
    /// other. An index that gets two vacuums instead of one is then smaller for good.
    fn set_naptime(&self, seconds: u32) {
        self.db.run(&format!(
            "ALTER SYSTEM SET autovacuum_naptime = {seconds}; SELECT pg_reload_conf()"
        ));
    }

    /// A real day is long enough for autovacuum to come wherever it is due.
    fn await_autovacuum(&self) {
        self.set_naptime(1);
        self.db.wait_until("TABLE autovacuum_is_idle");
    }

    fn work(&self, day: u32) {
        self.set_naptime(3600);
        self.db.run(&format!("UPDATE calendar SET day = {day}; CALL work()"));
        self.db.flush_statistics();
    }

    fn costs(&self) -> Vec<Row> {
        let costs = self.db.rows("SELECT * FROM queries, oracle.cost(query)");
        self.db.flush_statistics();
        costs
    }
}

/// The largest ratios to the twin's that were met, for those who read the output.
#[derive(Debug, Default)]
struct Worst {
    size: f64,
    buffers: f64,
}

/// The ways in which `ours` is worse off than `core`.
fn harms(core: &Side, ours: &Side, worst: &mut Worst) -> Vec<String> {
    let mut harms = Vec::new();
    let [theirs, own] = [core, ours].map(|side| side.db.rows("SELECT * FROM sizes ORDER BY name"));
    assert!(theirs.len() == own.len() && own.len() > 20);
    for (theirs, own) in theirs.iter().zip(&own) {
        let (name, twins, pages) = (own.text("name"), theirs.int("pages"), own.int("pages"));
        worst.size = worst.size.max((pages - FEW_PAGES) as f64 / twins.max(1) as f64);
        if (pages - FEW_PAGES) * 10 > twins * 11 {
            harms.push(format!("{name} has {pages} pages, and its twin {twins}"));
        }
    }
    let is_close =
        |cost: &Row| (cost.int("estimate") - cost.int("rows")).abs() * 4 <= cost.int("rows");
    for (theirs, own) in core.costs().iter().zip(&ours.costs()) {
        let (query, rows) = (own.text("query"), own.int("rows"));
        assert_eq!((theirs.text("query"), theirs.int("rows")), (query, rows));
        if is_close(theirs) && !is_close(own) {
            harms.push(format!("{query}: {rows} rows are estimated at {}", own.int("estimate")));
        }
        let (twins, buffers) = (theirs.int("buffers"), own.int("buffers"));
        worst.buffers = worst.buffers.max((buffers - 2) as f64 / twins.max(1) as f64);
        if (buffers - 2) * 2 > twins * 3 {
            harms.push(format!("{query}: {buffers} buffers, and its twin {twins}"));
        }
    }
    let overdue = ours.db.column("TABLE overdue");
    harms.extend(overdue.iter().map(|table| format!("{table} is past its own freeze age")));
    harms
}

fn nights(seed: u64, count: u32) -> Vec<String> {
    let mut original = Cluster::start();
    original.connect_to("template1", "postgres").run("CREATE DATABASE app TEMPLATE postgres");
    let app = original.connect_to("app", "postgres");
    app.try_run(include_str!("schema.sql")).unwrap();
    app.run(&format!(
        "DROP EXTENSION vacuum_ext; UPDATE calendar SET seed = {seed}; {CORE};
         ALTER SYSTEM SET autovacuum = on; ALTER SYSTEM SET autovacuum_naptime = 1"
    ));
    drop(app);
    original.stop();
    let [mut core, mut ours] = [CORE, readme_job()].map(|job| Side::new(original.twin(), job));
    let (mut dice, mut worst, mut found, mut judged) =
        (Dice::new(seed), Worst::default(), Vec::new(), 0);
    let mut troubles = Trouble::in_turn(&mut dice);
    for night in 1..=count {
        // Every other night at most, so that each trouble's consequences are judged.
        let trouble =
            (night % 2 == 0 && (count < 20 || !dice.one_in(4))).then(|| troubles.next()).flatten();
        match trouble {
            Some(trouble) => trouble.strike(night, [&mut core, &mut ours], &mut dice),
            None => [&core, &ours].iter().for_each(|side| side.work(night)),
        }
        // Whatever has kept the job from its work shows, and goes with the next job that does it.
        let last = "SELECT outcome FROM vacuum_ext.job_history ORDER BY run_id DESC LIMIT 1";
        let is_undone = ours.caller.column(last).iter().any(|outcome| outcome != "done");
        assert_eq!(
            ours.caller.alerts().len(),
            usize::from(is_undone),
            "night {night} ({trouble:?})"
        );
        // On some nights autovacuum has been there first, and on the others it comes afterwards.
        if night % 3 == 0 {
            [&core, &ours].iter().for_each(|side| side.await_autovacuum());
        }
        // After half of the troubles, somebody runs the job again before the day begins.
        if trouble.is_none() || dice.one_in(2) {
            [&core, &ours].iter().for_each(|side| side.caller.run(side.job));
            [&core, &ours].iter().for_each(|side| side.await_autovacuum());
            let harms = harms(&core, &ours, &mut worst).into_iter().chain(ours.caller.alerts());
            found.extend(
                harms.map(|harm| format!("seed {seed}, night {night} ({trouble:?}): {harm}")),
            );
            judged += 1;
        }
        [&core, &ours].iter().for_each(|side| side.await_autovacuum());
    }
    let skipped = ours.caller.int(
        "SELECT count(*) FROM vacuum_ext.history WHERE relation = 'public.accounts' AND strategy <> 'complete'",
    );
    let runs =
        ours.caller.int("SELECT count(*) FROM vacuum_ext.history WHERE relation ~ '^public'");
    let automatic = ours.db.int("SELECT sum(autovacuum_count) FROM pg_stat_user_tables");
    println!(
        "seed {seed}: {judged} of {count} nights judged, {runs} runs of which {skipped} skipped Reap, \
         {automatic} autovacuums since the last crash or failover, {worst:.2?}"
    );
    assert!(runs > i64::from(count) && !ours.cluster.log().contains("canceling autovacuum task"));
    let tables = "SELECT oid::regclass FROM pg_class WHERE relnamespace = 'public'::regnamespace AND relkind = 'r'";
    ours.db.column(tables).iter().for_each(|table| ours.db.assert_intact(table));
    found
}

#[test]
fn no_night_leaves_a_user_worse_off_than_vacuum_analyze() {
    let setting =
        |name, default| std::env::var(name).map_or(default, |value| value.parse().unwrap());
    let (count, seeds) = (setting("VACUUM_EXT_NIGHTS", 13), setting("VACUUM_EXT_NIGHTS_SEEDS", 1));
    let harms: Vec<_> = (1..=seeds).flat_map(|seed| nights(seed.into(), count)).collect();
    assert!(harms.is_empty(), "{}", harms.join("\n"));
}
