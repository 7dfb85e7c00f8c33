use super::night::{self, Night, has_work};
use super::world::{DAY, FORCED_AGE, NAP, OLD_AGE, Trouble, World};
use crate::schedule::budget::{LONGEST_BACKOFF, LONGEST_PAUSE};
use crate::schedule::waits::Waits;

const SEEDS: u64 = 1000;
const DAYS: u32 = 20;

/// Calls `judge` after each night with the time at which it began. Returns the world at the end.
fn nights(seed: u64, mut judge: impl FnMut(&World, f64, &Night)) -> World {
    let (mut world, mut waits) = (World::random(seed, DAYS), Waits::default());
    for day in 0..DAYS {
        let start = (f64::from(day) * DAY).max(world.now);
        world.advance(start);
        let night = night::run(&mut world, &mut waits);
        judge(&world, start, &night);
    }
    world
}

/// Garbage goes up and down, and the job shifts when. So this compares each table at its worst, and
/// allows for the time for which the job has its lock, and for one trouble that then comes unluckily.
#[test]
fn no_table_is_older_or_dirtier_than_under_autovacuum_alone() {
    let mut cancelled = 0;
    for seed in 0..SEEDS {
        let mut longest_job: f64 = 0.0;
        let mut ours = nights(seed, |_, _, night| {
            longest_job = longest_job.max(night.took);
            cancelled += night.autovacuums_cancelled;
        });
        let (mut alone, end) = (World::random(seed, DAYS), ours.now + DAY / 2.0);
        ours.advance(end);
        alone.advance(end);
        for (at, (own, twin)) in ours.tables.iter_mut().zip(&mut alone.tables).enumerate() {
            own.note_worst(end);
            twin.note_worst(end);
            let rerun = (own.scan + own.indexes) * ours.slowness.unwrap();
            let unlucky = ours.troubles.iter().map(|(lasts, trouble)| match *trouble {
                Trouble::Crash => rerun + NAP,
                Trouble::Snapshot { database } if database == own.database => {
                    lasts.end - lasts.start + rerun
                }
                Trouble::Lock { table } | Trouble::Pin { table } if table == at => {
                    lasts.end - lasts.start
                }
                _ => 0.0,
            });
            let slack = longest_job + unlucky.fold(0.0, f64::max) + 2.0 * NAP;
            // An old table is frozen by its next vacuum, whenever that happens to come.
            let phase = own.threshold.unwrap_or(0.0).min(FORCED_AGE - OLD_AGE);
            assert!(
                own.worst_garbage <= twin.worst_garbage + slack
                    && own.worst_age <= twin.worst_age + slack + phase,
                "seed {seed}, slack {slack}: {own:?}, and the twin {twin:?}"
            );
        }
    }
    assert!(cancelled > 100, "no job has been sure to be faster");
}

#[test]
fn no_table_starves() {
    for seed in 0..SEEDS {
        let mut waited = Vec::new();
        nights(seed, |world, start, night| {
            waited.resize(world.tables.len(), 0);
            let end = world.now;
            let is_quiet = world.troubles.iter().all(|(it, _)| it.end < start || it.start > end);
            // A job that cannot look at every table gets round to each in several.
            let window = world.window.unwrap_or(f64::MAX);
            let survey = (world.databases * 2 + world.tables.len()) as f64 * world.look;
            let most = 3 * (1 + (survey * 3.0 / window) as u32);
            for (at, table) in world.tables.iter().enumerate() {
                let waits = has_work(world, at, start) && !night.served.contains(&at);
                let is_ours = is_quiet && table.autovacuum.is_none();
                waited[at] = if waits { waited[at] + u32::from(is_ours) } else { 0 };
                assert!(waited[at] <= most, "seed {seed}, day {}, table {at}", start / DAY);
            }
        });
    }
}

#[test]
fn no_job_idles_or_quits_while_it_has_budget_and_work() {
    for seed in 0..SEEDS {
        nights(seed, |world, start, night| {
            let Some(window) = world.window.filter(|_| !night.has_crashed) else { return };
            let has_yielded = (0..world.tables.len())
                .any(|table| world.meets(Trouble::Waiters { table }, start..world.now).is_some());
            let pause = if has_yielded { LONGEST_BACKOFF } else { LONGEST_PAUSE }.as_secs_f64();
            let place = format!("seed {seed}, day {}: {night:?}", start / DAY);
            assert!(night.longest_idle <= pause + 1.0, "{place}");
            let is_left = |at| has_work(world, at, start) && !night.handed_over.contains(&at);
            let has_quit = !night.is_done && night.took < window - pause / 4.0;
            assert!(!has_quit || !(0..world.tables.len()).any(is_left), "{place}");
            assert!(night.took <= window + world.connect + world.look + 60.0, "{place}");
        });
    }
}

#[test]
fn done_is_always_true() {
    let (mut done, mut all) = (0, 0);
    for seed in 0..SEEDS {
        nights(seed, |world, start, night| {
            let left = (0..world.tables.len()).find(|&table| has_work(world, table, start));
            assert!(!night.is_done || left.is_none(), "seed {seed}, day {}: {left:?}", start / DAY);
            (done, all) = (done + u32::from(night.is_done), all + 1);
        });
    }
    assert!(done * 4 > all && done * 10 < all * 9, "{done} of {all} were done");
}
