//! Something changes while a worker is at an action, and nothing does afterwards.

use super::appends::Written;
use super::heap::{Counts, Ended, Limits, Moment};
use super::rota::{Action, Event, Key, Pulse, Rota};
use crate::policy::fresh::Visit;
use crate::schedule::outcome::{Hold, Need};
use std::time::Duration;

const KEY: Key = Key { database: 1, oid: 1, is_parent: false };

/// One table, with what the server would say of it.
#[derive(Default)]
struct Scene {
    rota: Rota,
    moment: Moment,
    limits: Limits,
    counts: Counts,
}

impl Scene {
    fn new(counts: Counts) -> Self {
        let (dead, inserted) = (Some(100.0), Some(1e9));
        let limits = Limits { dead, inserted, is_ordinary: true, ..Limits::default() };
        let naptime = Duration::from_secs(60);
        let moment = Moment { naptime, may_freeze_new_rows: true, ..Moment::default() };
        let mut scene = Self { limits, counts, moment, ..Self::default() };
        scene.rota.set_databases(&[1]);
        scene
    }

    /// After the first census.
    fn listed(visits: u64) -> Self {
        let mut scene = Self::new(Counts { visits, ..Counts::default() });
        let census = scene.next_within(1).unwrap();
        scene.answer(census, scene.listing());
        scene
    }

    fn next_within(&mut self, seconds: u32) -> Option<Action> {
        (0..seconds).find_map(|_| {
            self.moment.now += Duration::from_secs(1);
            let rows = self.counts.written.inserted + self.counts.written.altered;
            self.rota.observe(&self.moment, |_| Pulse { rows, definitions: 0 }, |_| self.counts);
            self.rota.plan(&self.moment);
            self.rota.next(self.moment.now)
        })
    }

    fn has_turn_within(&mut self, seconds: u32) -> bool {
        matches!(self.next_within(seconds), Some(Action::Turn(KEY, _)))
    }

    fn answer(&mut self, action: Action, event: Event) {
        self.rota.handle(&self.moment, action, event);
    }

    fn listing(&self) -> Event {
        Event::Listed(vec![(KEY, self.limits, self.counts)])
    }

    fn ending(&self, ended: Ended) -> Event {
        Event::Turned(ended, Some((self.limits, self.counts)))
    }

    fn delete(&mut self) {
        self.counts.dead += 500;
        self.counts.written.altered += 500;
    }

    /// Returns a turn, and the answer of its worker, which has removed the rows.
    fn vacuum(&mut self) -> (Action, Event) {
        self.delete();
        let turn = self.next_within(1).unwrap();
        self.counts.dead = 0;
        (turn, self.ending(Ended::idle(Need::Nothing)))
    }
}

#[test]
fn rows_that_die_during_a_census_are_seen() {
    let mut scene = Scene::new(Counts { visits: 1, ..Counts::default() });
    let (census, listing) = (scene.next_within(1).unwrap(), scene.listing());
    scene.delete();
    assert_eq!(scene.next_within(1), None);
    scene.answer(census, listing);
    assert!(scene.has_turn_within(1));
}

#[test]
fn rows_that_die_at_the_end_of_a_turn_are_seen() {
    let mut scene = Scene::listed(1);
    let (turn, ending) = scene.vacuum();
    scene.delete();
    assert_eq!(scene.next_within(1), None);
    scene.answer(turn, ending);
    assert!(scene.has_turn_within(2));
}

#[test]
fn rows_that_come_during_a_visit_get_another() {
    let mut scene = Scene::listed(1);
    let visited = Ended { visit: Some(<(Visit, _)>::default()), ..Ended::idle(Need::Nothing) };
    scene.counts.written = Written { inserted: 5000, altered: 0 };
    let first = scene.next_within(1).unwrap();
    scene.counts.written.inserted += 5000;
    assert_eq!(scene.next_within(1), None);
    scene.answer(first, scene.ending(visited));
    let second = scene.next_within(3).expect("a second visit");
    scene.answer(second, scene.ending(visited));
    assert_eq!(scene.next_within(100), None);
}

#[test]
fn a_reload_during_a_turn_reaches_its_table() {
    let mut scene = Scene::listed(1);
    scene.rota.jobs = 2;
    let (turn, ending) = scene.vacuum();
    scene.limits.dead = Some(7.0);
    scene.rota.doubt_thresholds();
    let census = scene.next_within(3).unwrap();
    scene.answer(census, scene.listing());
    scene.answer(turn, ending);
    let census = scene.next_within(3).expect("another census");
    scene.answer(census, scene.listing());
    assert_eq!(scene.rota.heap(KEY).unwrap().limits.dead, Some(7.0));
}

#[test]
fn what_a_recalled_worker_says_does_not_count() {
    for is_late in [true, false] {
        let mut scene = Scene::new(Counts { dead: 500, visits: 1, ..Counts::default() });
        let census = scene.next_within(1).unwrap();
        scene.rota.set_databases(&[]);
        scene.rota.set_databases(&[1]);
        assert!(scene.rota.is_recalled(census));
        scene.answer(census, if is_late { scene.listing() } else { Event::Failed });
        assert!(scene.rota.heap(KEY).is_none());
        assert_eq!(scene.next_within(1), Some(census));
        assert!(!scene.rota.is_recalled(census));
    }
}

#[test]
fn uncounted_rows_that_are_held_at_the_first_look_get_another() {
    let mut scene = Scene::listed(0);
    for need in [Need::Horizon(Hold { matters: true, is_feedback: false }), Need::Nothing] {
        assert_eq!(scene.next_within(59), None);
        let look = scene.next_within(2).expect("a look");
        scene.answer(look, scene.ending(Ended::idle(need)));
    }
    assert_eq!(scene.next_within(600), None);
}
