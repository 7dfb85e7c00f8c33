//! Whose turn it is, in all of the launcher's databases.
//!
//! Finding work takes no connection. A census lists a database's heaps with their thresholds, and
//! from then on the counts in shared memory say when each is due.

use super::appends::Appends;
use super::governor::Pressure;
use super::heap::{Counts, Ended, Heap, Limits, Moment, Reindex, SHORT_RUN, Summons, Vacuum};
use crate::schedule::outcome::Need;
use std::cmp::Reverse;
use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

/// For whatever changes a threshold and moves no count that we watch.
const LONGEST_BETWEEN_CENSUSES: Duration = Duration::from_secs(3600);
const SHORTEST_BETWEEN_CENSUSES: Duration = Duration::from_secs(2);
/// All repeated censuses take at most one part in this many of the time. So do one parent's looks.
const PARTS_PER_LOOK: u32 = 20;
/// A run that was taken for short and has lasted so long makes room for another.
const MISJUDGED: Duration = SHORT_RUN.saturating_mul(3);

/// Of a heap, or of the statistics that a table has together with its descendants.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Key {
    pub database: u32,
    pub oid: u32,
    pub is_parent: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    Census(u32),
    /// Bring its `datfrozenxid` up to date.
    Close(u32),
    Turn(Key, Summons),
}

impl Action {
    pub fn database(self) -> u32 {
        match self {
            Action::Census(database) | Action::Close(database) => database,
            Action::Turn(key, _) => key.database,
        }
    }

    /// Each needs room for a second copy of an index, so there is one at a time.
    fn rebuilds(self) -> bool {
        matches!(self, Action::Turn(_, summons) if summons.reindex == Reindex::Now)
    }
}

pub enum Event {
    Listed(Vec<(Key, Limits, Counts)>),
    /// With `None` if the heap has gone.
    Turned(Ended, Option<(Limits, Counts)>),
    Closed,
    /// Its worker has died at it.
    Failed,
    /// Nothing can be done in its database for so long.
    Delayed(Duration),
}

/// Sums of the rows that have been written. Only whether they move matters.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Pulse {
    pub rows: u64,
    /// Those of `pg_class`.
    pub definitions: u64,
}

#[derive(Default)]
struct Database {
    heaps: BTreeMap<Key, Heap>,
    pulse: Pulse,
    /// When its last census ended.
    census: Option<Duration>,
    wants_census: bool,
    /// The counts that a worker brings may be older than the pulse.
    wants_counts: bool,
    owes_close: bool,
    delayed_until: Duration,
}

struct Running {
    action: Action,
    is_short: bool,
    since: Duration,
    /// Its worker has the settings from before a reload.
    is_outdated: bool,
    is_recalled: bool,
}

#[derive(Default)]
pub struct Rota {
    /// How many long runs there may be. Beside them there is room for a short one.
    pub jobs: usize,
    /// The heaps that are due and not at work, as of the last `plan`.
    pub due: u32,
    databases: BTreeMap<u32, Database>,
    short: VecDeque<Action>,
    long: VecDeque<Action>,
    running: Vec<Running>,
    next_census: Duration,
}

impl Rota {
    pub fn set_databases(&mut self, oids: &[u32]) {
        self.databases.retain(|oid, _| oids.contains(oid));
        oids.iter().for_each(|&oid| _ = self.databases.entry(oid).or_default());
        (self.short, self.long) = Default::default();
        for running in &mut self.running {
            running.is_recalled |= !oids.contains(&running.action.database());
        }
    }

    /// Whether its database has been taken out since it began, even if that is back by now.
    pub fn is_recalled(&self, action: Action) -> bool {
        self.running.iter().any(|it| it.action == action && it.is_recalled)
    }

    pub fn doubt_thresholds(&mut self) {
        self.databases.values_mut().for_each(|database| database.wants_census = true);
        self.running.iter_mut().for_each(|running| running.is_outdated = true);
    }

    pub fn heap(&self, key: Key) -> Option<&Heap> {
        self.databases.get(&key.database)?.heaps.get(&key)
    }

    pub fn turns_running(&self) -> u32 {
        self.running.iter().filter(|it| matches!(it.action, Action::Turn(..))).count() as u32
    }

    /// Reads the counts of the heaps that can have changed.
    pub fn observe(
        &mut self,
        moment: &Moment,
        pulse: impl Fn(u32) -> Pulse,
        counts: impl Fn(Key) -> Counts,
    ) {
        for (&oid, database) in &mut self.databases {
            let (before, now) = (database.pulse, pulse(oid));
            database.pulse = now;
            database.wants_census |= now.definitions != before.definitions;
            let has_moved = std::mem::take(&mut database.wants_counts) || now != before;
            for (&key, heap) in &mut database.heaps {
                if key.is_parent {
                    heap.look_at = heap.look_at.or((now != before).then_some(moment.now));
                } else if has_moved || heap.is_due(moment) {
                    // Somebody else has changed `reltuples`, in place.
                    database.wants_census |=
                        heap.observe(moment, counts(key)) && !is_at(&self.running, key);
                }
            }
        }
    }

    /// Puts what is due in order: the old first, and then by how far past its threshold each is.
    pub fn plan(&mut self, moment: &Moment) -> Pressure {
        let (mut turns, mut pressure, now) = (Vec::new(), Pressure::default(), moment.now);
        let mut outdated = Vec::new();
        (self.due, self.short, self.long) = Default::default();
        for (&oid, database) in &self.databases {
            let (is_open, mut has_old) = (now >= database.delayed_until, false);
            for (&key, heap) in &database.heaps {
                let (age, is_running) = (heap.age(moment), is_at(&self.running, key));
                let is_short = heap.is_short(moment) && !key.is_parent;
                self.due += u32::from(heap.is_due(moment) && !is_running);
                has_old |= age.is_some() && !heap.is_obstructed();
                let summons = heap.summons(moment).filter(|_| is_open && !is_running);
                let is_wanted = summons.is_some_and(|it| !it.is_only_a_visit());
                if !is_short && !heap.is_obstructed() && (is_running || is_wanted) {
                    pressure.add(heap, age);
                }
                if let Some(summons) = summons {
                    // Among equals, one database after the other, which takes few connections.
                    let rank = (age.map(f64::to_bits), (heap.fullness() as u64).checked_ilog2());
                    let is_look = summons.reindex != Reindex::No
                        || (!heap.is_due(moment) && summons.vacuum == Vacuum::IfDue);
                    let is_short = (is_short || !is_wanted) && summons.reindex != Reindex::Now;
                    turns.push(((is_look, Reverse(rank)), is_short, Action::Turn(key, summons)));
                }
            }
            let pause = match database.wants_census {
                true => SHORTEST_BETWEEN_CENSUSES,
                false => LONGEST_BETWEEN_CENSUSES,
            };
            outdated
                .extend(database.census.filter(|&at| is_open && now >= at + pause).zip(Some(oid)));
            let chores = [
                database.census.is_none().then_some(Action::Census(oid)),
                (database.owes_close && !has_old).then_some(Action::Close(oid)),
            ];
            let is_new =
                |chore: &Action| is_open && self.running.iter().all(|it| it.action != *chore);
            self.short.extend(chores.into_iter().flatten().filter(is_new));
        }
        let is_counting = self.running.iter().any(|it| matches!(it.action, Action::Census(_)));
        let oldest = outdated.into_iter().min().filter(|_| now >= self.next_census && !is_counting);
        self.short.extend(oldest.map(|(_, oid)| Action::Census(oid)));
        turns.sort_by_key(|turn| turn.0);
        for (_, is_short, action) in turns {
            if is_short { &mut self.short } else { &mut self.long }.push_back(action);
        }
        pressure
    }

    /// Every action must be answered with an event.
    pub fn next(&mut self, now: Duration) -> Option<Action> {
        let is_misjudged = |it: &Running| it.is_short && now >= it.since + MISJUDGED;
        while self.running.len() <= self.jobs + usize::from(self.running.iter().any(is_misjudged)) {
            let long = self.running.iter().filter(|it| !it.is_short || is_misjudged(it)).count();
            let takes_long = long < self.jobs
                && !self.long.is_empty()
                && (self.short.is_empty() || self.running.len() > long);
            let action = if takes_long { &mut self.long } else { &mut self.short }.pop_front()?;
            let is_taken = matches!(action, Action::Turn(key, _) if is_at(&self.running, key))
                || (action.rebuilds() && self.running.iter().any(|it| it.action.rebuilds()));
            let database = self.databases.get_mut(&action.database());
            if let Some(database) = database.filter(|it| now >= it.delayed_until && !is_taken) {
                database.wants_census &= !matches!(action, Action::Census(_));
                database.owes_close &= !matches!(action, Action::Close(_));
                if let Action::Turn(key, _) = action
                    && let Some(heap) = database.heaps.get_mut(&key)
                {
                    heap.appends.begin_turn(heap.counts.written);
                }
                let (is_short, (is_outdated, is_recalled)) = (!takes_long, Default::default());
                self.running.push(Running {
                    action,
                    is_short,
                    since: now,
                    is_outdated,
                    is_recalled,
                });
                return Some(action);
            }
        }
        None
    }

    pub fn handle(&mut self, moment: &Moment, action: Action, event: Event) {
        let at = self.running.iter().position(|it| it.action == action);
        let running = self.running.swap_remove(at.expect("an event answers an action"));
        let (now, took) = (moment.now, moment.now - running.since);
        let database = self.databases.get_mut(&action.database());
        let Some(database) = database.filter(|_| !running.is_recalled) else { return };
        database.wants_census |= running.is_outdated;
        match (action, event) {
            (_, Event::Listed(heaps)) => {
                self.next_census = now + took * PARTS_PER_LOOK;
                database.list(heaps, moment, &self.running);
            }
            (_, Event::Closed) => {}
            (Action::Turn(key, summons), Event::Turned(ended, after)) => {
                database.note(moment, (key, summons, took), ended, after);
            }
            (Action::Turn(key, summons), Event::Failed) => {
                let ended = Ended::idle(Need::NextJob);
                let after = database.heaps.get(&key).map(|heap| (heap.limits, heap.counts));
                database.note(moment, (key, summons, took), ended, after);
            }
            (_, event) => {
                let delay = if let Event::Delayed(time) = event { time } else { moment.naptime };
                database.delayed_until = now + delay;
                database.wants_census |= matches!(action, Action::Census(_));
                database.owes_close |= matches!(action, Action::Close(_));
            }
        }
    }
}

/// A parent and its own heap take the same lock.
fn is_at(running: &[Running], key: Key) -> bool {
    running.iter().any(|it| {
        matches!(it.action, Action::Turn(at, _) if (at.database, at.oid) == (key.database, key.oid))
    })
}

impl Database {
    fn list(&mut self, heaps: Vec<(Key, Limits, Counts)>, moment: &Moment, running: &[Running]) {
        let mut known = std::mem::take(&mut self.heaps);
        for (key, limits, counts) in heaps {
            let mut heap = known.remove(&key).unwrap_or_else(|| {
                // A crash or a failover has lost the counts, or it has never been vacuumed.
                let is_uncounted = self.census.is_none() && counts.visits == 0;
                let looks = key.is_parent || (is_uncounted && limits.dead.is_some());
                let mut heap = Heap::new(limits, counts);
                // If that heap has crashed the server, there is time to call `stop`.
                heap.look_at = looks.then_some(moment.now + moment.naptime);
                heap.indexes_at = moment.now + moment.naptime;
                if self.census.is_none() {
                    heap.appends = Appends::after(counts.written);
                }
                heap
            });
            if !is_at(running, key) {
                (heap.limits, heap.counts) = (limits, counts);
            }
            self.heaps.insert(key, heap);
        }
        (self.census, self.wants_counts) = (Some(moment.now), true);
    }

    fn note(
        &mut self,
        moment: &Moment,
        (key, summons, took): (Key, Summons, Duration),
        ended: Ended,
        after: Option<(Limits, Counts)>,
    ) {
        let Some((heap, after)) = self.heaps.get_mut(&key).zip(after) else {
            self.heaps.remove(&key);
            return;
        };
        heap.note(moment, (summons, took), (ended, after));
        self.wants_counts = true;
        self.owes_close |= summons.freezes && heap.age(moment).is_none();
        if key.is_parent && ended.need != Need::Release {
            heap.look_at = None;
            heap.rests_until = moment.now + moment.naptime.max(took * PARTS_PER_LOOK);
        }
    }
}
