use super::governor::{Governor, Pressure};
use super::heap::{AgeLimit, Counts, Ended, Limits, Moment, Vacuum};
use super::rota::{Action, Event, Key, Pulse, Rota};
use crate::schedule::outcome::{Hold, Need};
use proptest::prelude::*;
use std::time::Duration;

const FORCED_AGE: u32 = 2000;

#[derive(Clone, Debug, Default)]
struct Table {
    threshold: u64,
    deaths_per_second: u64,
    seconds_per_run: u64,
    is_held: bool,
    counts: Counts,
    frozen: u32,
    most_dead: u64,
    most_age: u32,
    turns: u32,
}

impl Table {
    fn new(threshold: u64, deaths_per_second: u64, seconds_per_run: u64) -> Self {
        let counts = Counts { visits: 1, ..Counts::default() };
        Self { threshold, deaths_per_second, seconds_per_run, counts, ..Self::default() }
    }

    fn limits(&self) -> Limits {
        let age = |frozen, forced_at| AgeLimit { frozen, aggressive_at: 1500, forced_at };
        Limits {
            dead: Some(self.threshold as f64),
            ages: Some([age(self.frozen, FORCED_AGE), age(0, FORCED_AGE)]),
            pages: if self.seconds_per_run > 0 { 1_000_000 } else { 10 },
            ..Limits::default()
        }
    }

    /// Each dead row has a page of its own.
    fn vacuum(&mut self, second: u64) -> Event {
        self.turns += 1;
        let ended = if self.is_held {
            let need = Need::Horizon(Hold { matters: true, is_feedback: false });
            Ended::idle(need)
        } else {
            let rows_removed = std::mem::take(&mut self.counts.dead);
            self.frozen = second as u32;
            Ended { rows_removed, pages_read: rows_removed + 1, ..Ended::idle(Need::Nothing) }
        };
        Event::Turned(ended, Some((self.limits(), self.counts)))
    }
}

fn moment(second: u64) -> Moment {
    let ids = [(second as u32, FORCED_AGE), (0, FORCED_AGE)];
    let (now, naptime) = (Duration::from_secs(second), Duration::from_secs(60));
    Moment { now, naptime, ids, ..Moment::default() }
}

/// One database, with a transaction a second. Returns how many actions there were.
fn run(tables: &mut [Table], jobs: usize, seconds: u64) -> u32 {
    let (mut rota, mut running, mut actions) = (Rota::default(), Vec::new(), 0);
    rota.jobs = jobs;
    rota.set_databases(&[1]);
    for second in 0..seconds {
        let moment = moment(second);
        for table in tables.iter_mut() {
            table.counts.dead += table.deaths_per_second;
            table.most_dead = table.most_dead.max(table.counts.dead);
            table.most_age = table.most_age.max(second as u32 - table.frozen);
        }
        let rows = tables.iter().map(|table| table.deaths_per_second * second).sum();
        rota.observe(
            &moment,
            |_| Pulse { rows, definitions: 0 },
            |key| tables[key.oid as usize].counts,
        );
        rota.plan(&moment);
        loop {
            while let Some(action) = rota.next(moment.now) {
                let Action::Turn(key, summons) = action else {
                    running.push((second, action));
                    continue;
                };
                assert_ne!(summons.vacuum, Vacuum::No);
                running.push((second + tables[key.oid as usize].seconds_per_run, action));
            }
            assert!(running.len() <= jobs + 1);
            let Some(at) = running.iter().position(|&(ends, _)| ends <= second) else { break };
            let (_, action) = running.swap_remove(at);
            let listed = tables.iter().zip(0..).map(|(table, oid)| {
                (Key { database: 1, oid, is_parent: false }, table.limits(), table.counts)
            });
            let event = match action {
                Action::Census(_) => Event::Listed(listed.collect()),
                Action::Close(_) => Event::Closed,
                Action::Turn(key, _) => tables[key.oid as usize].vacuum(second),
            };
            rota.handle(&moment, action, event);
            actions += 1;
        }
    }
    actions
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn small_tables_never_reach_autovacuums_limits_however_long_the_large_ones_take(
        small in prop::collection::vec((1000u64..20_000, 0u64..250), 1..6),
        large in prop::collection::vec(100u64..5000, 0..5),
        jobs in 1usize..4,
    ) {
        let small = small.iter().map(|&(threshold, rate)| Table::new(threshold, rate, 0));
        let large = large.iter().map(|&seconds| Table::new(1000, 500, seconds));
        let mut tables = Vec::from_iter(small.chain(large));
        run(&mut tables, jobs, 2500);
        for table in tables.iter().filter(|table| table.seconds_per_run == 0) {
            prop_assert!(table.most_dead < table.threshold && table.most_age < FORCED_AGE, "{table:?}");
            // And no sooner than that needs, since these runs are not cheap for what they remove.
            let least = (table.threshold * 95 / 100).min(table.threshold - table.deaths_per_second * 2);
            let needed = table.deaths_per_second * 2500 / least + 1;
            prop_assert!(u64::from(table.turns) <= needed, "{table:?}");
        }
    }

    #[test]
    fn the_limit_stays_in_its_range_rises_under_a_growing_backlog_and_falls_back(
        least in 1u32..2000, times in 1u32..6,
    ) {
        let (mut governor, range) = (Governor::default(), (least, least * times));
        let limits = Vec::from_iter((0..200).map(|second| {
            let backlog = if second < 100 { second * 1000 } else { 0 };
            governor.follow(Duration::from_secs(second), Pressure { backlog, has_old: false }, range)
        }));
        prop_assert!(limits.iter().all(|limit| (range.0..=range.1).contains(limit)));
        prop_assert_eq!((limits[0], limits[99], limits[199]), (range.0, range.1, range.0));
        prop_assert_eq!(governor.cause, None);
    }
}

#[test]
fn an_idle_database_gets_one_census_and_nothing_else() {
    assert_eq!(run(&mut vec![Table::new(50, 0, 0); 20], 3, 1500), 1);
}

#[test]
fn a_table_that_is_held_back_is_looked_at_every_few_seconds_only() {
    let mut tables = [Table { is_held: true, ..Table::new(50, 5000, 0) }];
    run(&mut tables, 3, 800);
    assert!((95..=105).contains(&tables[0].turns), "{tables:?}");
}
