//! Events go in, and actions come out.
//!
//! A job looks for work, and gives each table that it finds a turn, most urgent first. If looking
//! takes long, it does what it has found and then looks on. It comes back to a table for as long as
//! that needs something and the budget lasts.

use super::budget::Budget;
use super::order;
use super::outcome::{Hold, Need, Turned};
use super::state::{Access, Claim, Database, Outline, State, Table};
use super::waits::{Key, Service};
use crate::outcome::Outcome;
use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::time::Duration;

/// Any role can evict a worker, since `DROP DATABASE` locks before it checks the right. After so
/// many times a task makes room for the others, and without a budget it is given up.
const MOST_EVICTIONS: u32 = 3;
/// With no slot free, another is asked for when a task ends, or after this long.
const SLOT_RETRY: Duration = Duration::from_millis(100);

/// Databases and tables go by their index.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Action {
    /// List its tables.
    Select {
        database: usize,
    },
    Survey {
        database: usize,
        batch: u32,
    },
    Turn {
        table: usize,
    },
    /// Bring its `datfrozenxid` up to date.
    Close {
        database: usize,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Next {
    Start(Action),
    /// For an event, or until this time at the latest.
    Wait(Duration),
    End,
}

/// What came of an action. The tables that are found get the next indexes, in order.
#[derive(Clone, Debug)]
pub enum Event {
    Selected {
        batches: u32,
        parents: Vec<Claim>,
    },
    Surveyed {
        found: Vec<Claim>,
        is_whole: bool,
    },
    Turned(Turned),
    /// With nothing to tell.
    Ended,
    /// Its worker has died at it.
    Failed,
    /// It has not begun, and nothing keeps it from that now.
    Returned,
    /// It has not begun, for want of a worker slot.
    NoSlot,
    /// It has not begun, because its database is being copied, moved or dropped.
    Refused,
    /// Its worker has had to leave the database to somebody else.
    Evicted,
    /// No more work can be done in its database.
    Closed(Access),
}

/// What a table's turn is to go by.
#[derive(Clone, Copy, Debug, serde::Deserialize, serde::Serialize)]
pub struct Turn {
    pub need: Need,
    pub is_first: bool,
    /// The end of its share, if it has less than all the time that is left.
    pub until: Option<Duration>,
    /// If rows are held back, `history` is to say so.
    pub tells: bool,
}

/// Earlier stages go first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Stage {
    /// Until then, freezing does nothing against wraparound.
    Close,
    Survey,
    /// Without a budget no table can lose its turn, so nothing need delay one past its forced age.
    Rescue,
    Promoted,
    Old,
    /// One large table can take every window, and must not keep the parents waiting for ever.
    EarlyParent,
    First,
    Parent,
    Again,
    /// A table that has run out of time once will take all that there is.
    Rest,
    /// It can take the rest of any window and keep nothing, so it must cost no table its vacuum.
    Rebuild,
}

type Entry = (Stage, u64, Action);

pub struct Scheduler {
    pub budget: Budget,
    pub databases: Vec<Database>,
    pub tables: Vec<Table>,
    pub has_expired: bool,
    jobs: usize,
    agenda: BTreeSet<Entry>,
    /// The entries of each database that is delayed.
    parked: Vec<Vec<Entry>>,
    /// One that was sent ahead has the action that its worker is still at.
    running: Vec<(Entry, Option<Action>)>,
    /// When each waiting table is to be looked at.
    alarms: BTreeSet<(Duration, usize)>,
    delayed: BTreeSet<usize>,
    /// The tables from this one on are `Found`.
    placed: usize,
    places: u64,
    surveys_until: Duration,
    full_until: Duration,
}

impl Scheduler {
    /// `outlines` has the oldest first.
    pub fn new(budget: Budget, jobs: u32, outlines: &[Outline]) -> Self {
        let mut order = Vec::from_iter(0..outlines.len());
        order.sort_by_key(|&at| (!outlines[at].is_old, Reverse(outlines[at].waited)));
        let (mut databases, mut agenda) = (vec![Database::default(); order.len()], BTreeSet::new());
        for (database, place) in order.into_iter().zip(0..) {
            databases[database].place = place;
            databases[database].owes_close = outlines[database].owes_close;
            agenda.insert((Stage::Survey, place, Action::Select { database }));
        }
        Self {
            budget,
            parked: vec![Vec::new(); databases.len()],
            databases,
            tables: Vec::new(),
            has_expired: false,
            jobs: jobs as usize,
            agenda,
            running: Vec::new(),
            alarms: BTreeSet::new(),
            delayed: BTreeSet::new(),
            placed: 0,
            places: 0,
            surveys_until: Duration::ZERO,
            full_until: Duration::ZERO,
        }
    }

    /// Every action that it starts must be answered with an event.
    pub fn next(&mut self, now: Duration) -> Next {
        if self.budget.is_spent(now) {
            self.expire();
        }
        self.wake(now);
        let is_full = self.busy() >= self.jobs || now < self.full_until;
        if !is_full && let Some(entry) = self.pick(now) {
            return Next::Start(self.start(entry, None));
        }
        if self.running.is_empty() && !is_full {
            self.lose_patience(now);
        }
        let retries = self.delayed.iter().filter_map(|&at| match self.databases[at].access {
            Access::Delayed { retry_at, .. } if !self.parked[at].is_empty() => Some(retry_at),
            _ => None,
        });
        let others = [self.alarms.first().map(|alarm| alarm.0), Some(self.full_until)];
        match retries.chain(others.into_iter().flatten()).filter(|&at| at > now).min() {
            Some(at) => Next::Wait(at.min(self.budget.time.filter(|&end| end > now).unwrap_or(at))),
            None if self.running.is_empty() => Next::End,
            None => Next::Wait(Duration::MAX),
        }
    }

    /// A light turn for the worker that is at `behind`, so that it need not wait for us in between.
    /// The last few go to whoever is free.
    pub fn ahead(&mut self, behind: Action) -> Option<Action> {
        let light = |action| match action {
            Action::Turn { table } => Some(&self.tables[table])
                .filter(|table| table.claim.is_light && table.turns == 0)
                .map(|table| table.claim.database),
            _ => None,
        };
        let entry = *self.agenda.first().filter(|_| self.agenda.len() > 2 * self.jobs)?;
        let fits = light(entry.2) == Some(light(behind)?) && self.may_start(entry);
        fits.then(|| self.start(entry, Some(behind)))
    }

    /// The order in which these would have their first turns, if nothing were in the way.
    pub fn line_up(mut self, claims: Vec<Claim>) -> Vec<usize> {
        self.find(claims);
        self.place_found();
        let table =
            |(_, _, action)| if let Action::Turn { table } = action { Some(table) } else { None };
        self.agenda.into_iter().filter_map(table).collect()
    }

    pub fn turn(&self, table: usize, now: Duration) -> Turn {
        let Table { need, turns, parts, is_told, .. } = self.tables[table];
        let until = self.budget.end_of_share(now, parts).filter(|_| parts > 1);
        let may_pass = matches!(need, Need::Horizon(hold) if hold.is_feedback)
            && self.budget.awaits_feedback(now);
        Turn { need, is_first: turns == 0, until, tells: turns > 0 && !is_told && !may_pass }
    }

    pub fn database_of(&self, action: Action) -> usize {
        match action {
            Action::Turn { table } => self.tables[table].claim.database,
            Action::Select { database }
            | Action::Survey { database, .. }
            | Action::Close { database } => database,
        }
    }

    /// Whether every table has been looked at, and none is left.
    pub fn is_done(&self) -> bool {
        self.databases.iter().all(|database| database.is_seen() && !database.is_left)
            && !self.tables.iter().any(|table| table.need.is_left())
    }

    /// For `Waits`. `about` gives a database's OID, and its first heap that was not looked at.
    pub fn services<'a>(
        &'a self,
        about: impl Fn(usize) -> (u32, Option<u32>) + 'a,
    ) -> impl Iterator<Item = (Key, Service)> {
        let about = Vec::from_iter((0..self.databases.len()).map(about));
        let (mut lacks_time, mut had_turn) = (vec![false; about.len()], vec![false; about.len()]);
        for table in &self.tables {
            lacks_time[table.claim.database] |= matches!(table.need, Need::Turn | Need::Time);
            had_turn[table.claim.database] |= table.need != Need::Turn && table.turns > 0;
        }
        let databases = Vec::from_iter(self.databases.iter().enumerate().map(|(at, database)| {
            let service = match about[at].1 {
                _ if database.is_seen() && !lacks_time[at] => Service::Served,
                _ if database.is_seen() && had_turn[at] => Service::UpTo(0),
                Some(heap) if database.has_survey => Service::UpTo(heap),
                _ => Service::Unserved,
            };
            ((about[at].0, 0), service)
        }));
        let heaps = self.tables.iter().filter(|table| !table.claim.is_parent).map(move |table| {
            let could_not_begin = match table.need {
                Need::Turn | Need::Release | Need::Horizon(_) => table.need.is_left(),
                Need::Nothing | Need::Pass | Need::Time | Need::Rebuild | Need::NextJob => false,
            };
            let waits = could_not_begin && !table.was_vacuumed;
            let service = if waits { Service::Unserved } else { Service::Served };
            ((about[table.claim.database].0, table.claim.oid), service)
        });
        databases.into_iter().chain(heaps)
    }

    pub fn handle(&mut self, now: Duration, action: Action, event: Event) {
        let (entry, at) = (self.finish(action), self.database_of(action));
        let others_work = !self.running.is_empty();
        self.full_until = Duration::ZERO;
        match event {
            Event::Returned => return self.put_back(entry),
            Event::NoSlot if others_work => {
                self.full_until = now + SLOT_RETRY;
                return self.put_back(entry);
            }
            Event::NoSlot | Event::Refused => return self.delay(now, entry),
            Event::Evicted => return self.evict(now, entry),
            Event::Closed(access) => {
                self.put_back(entry);
                return self.give_up(at, access);
            }
            _ if self.delayed.remove(&at) => {
                self.databases[at].access = Access::Open;
                self.agenda.extend(std::mem::take(&mut self.parked[at]));
            }
            _ => {}
        }
        match (action, event) {
            (_, Event::Selected { batches, parents }) => {
                let place = self.databases[at].place;
                self.databases[at].unseen = Some(batches);
                for batch in 0..batches {
                    self.put_back((Stage::Survey, place, Action::Survey { database: at, batch }));
                }
                self.find(parents);
            }
            (_, Event::Surveyed { found, is_whole }) => {
                self.databases[at].unseen.iter_mut().for_each(|left| *left -= u32::from(is_whole));
                self.databases[at].has_survey = true;
                self.find(found);
            }
            (Action::Turn { table }, Event::Turned(turned)) => {
                self.follow_up(now, (entry.0, table), turned);
            }
            (Action::Turn { table }, _) => {
                let failed = Turned { outcome: Some(Outcome::Failed), need: Need::NextJob };
                self.follow_up(now, (entry.0, table), failed);
            }
            _ => {}
        }
        if self.databases[at].unseen == Some(0) && self.databases[at].open == [0; 3] {
            self.close(at);
        }
    }

    fn busy(&self) -> usize {
        self.running.iter().filter(|(_, behind)| behind.is_none()).count()
    }

    fn start(&mut self, entry: Entry, behind: Option<Action>) -> Action {
        self.agenda.remove(&entry);
        self.running.push((entry, behind));
        if let Action::Turn { table } = entry.2 {
            self.tables[table].state = State::Running;
        }
        entry.2
    }

    fn finish(&mut self, action: Action) -> Entry {
        self.running.iter_mut().for_each(|it| _ = it.1.take_if(|behind| *behind == action));
        let at = self.running.iter().position(|(entry, _)| entry.2 == action);
        self.running.swap_remove(at.expect("an event answers an action")).0
    }

    fn put_back(&mut self, entry: Entry) {
        let at = self.database_of(entry.2);
        if let Action::Turn { table } = entry.2 {
            self.tables[table].state = State::Queued;
        }
        match self.databases[at].access {
            Access::Gone | Access::Unreachable => self.abandon(entry.2),
            Access::Open | Access::Delayed { .. } => _ = self.agenda.insert(entry),
        }
    }

    fn pick(&mut self, now: Duration) -> Option<Entry> {
        if let Some(close) = self.first_in(now, Stage::Close, Stage::Close) {
            return Some(close);
        }
        let has_work = self.placed < self.tables.len()
            || self.first_in(now, Stage::Rescue, Stage::First).is_some();
        if (now < self.surveys_until || !has_work)
            && let Some(survey) = self.first_in(now, Stage::Survey, Stage::Survey)
        {
            if now >= self.surveys_until {
                self.surveys_until = self.budget.end_of_survey(now);
            }
            return Some(survey);
        }
        // The most urgent table may be in the batch that is being looked at.
        if self.running.iter().any(|(entry, _)| entry.0 == Stage::Survey) {
            return None;
        }
        self.place_found();
        // What was found may have gone with its database.
        let turn = self.first_in(now, Stage::Rescue, Stage::Rest);
        turn.or_else(|| self.first_in(now, Stage::Survey, Stage::Survey)).or_else(|| {
            self.first_in(now, Stage::Rebuild, Stage::Rebuild).filter(|_| self.may_rebuild(now))
        })
    }

    /// A table that waits has the first half of the budget for itself, and an old one all of it.
    fn may_rebuild(&self, now: Duration) -> bool {
        let is_early = self.budget.left(now).is_some_and(|left| left > now);
        !self.alarms.iter().any(|&(_, table)| is_early || self.tables[table].claim.class() < 2)
    }

    /// The first entry of these stages that can start. It parks those of delayed databases.
    fn first_in(&mut self, now: Duration, first: Stage, last: Stage) -> Option<Entry> {
        loop {
            let from = (first, 0, Action::Select { database: 0 });
            let mut entries = self.agenda.range(from..).take_while(|entry| entry.0 <= last);
            let entry = *entries.find(|&&entry| self.may_start(entry))?;
            let at = self.database_of(entry.2);
            match self.databases[at].access {
                Access::Delayed { retry_at, .. } if now < retry_at => {
                    self.agenda.remove(&entry);
                    self.parked[at].push(entry);
                }
                _ => return Some(entry),
            }
        }
    }

    /// Two of us on one table would take turns to yield. And a parent comes after its children.
    /// A rebuild needs room for a second copy of an index, so there is one at a time.
    fn may_start(&self, (stage, _, action): Entry) -> bool {
        let Action::Turn { table } = action else { return true };
        let ours = &self.tables[table].claim;
        !self.running.iter().any(|&((its_stage, _, other), _)| {
            let Action::Turn { table } = other else { return false };
            let theirs = &self.tables[table].claim;
            let is_neighbour = theirs.database == ours.database;
            (theirs.oid == ours.oid && (is_neighbour || ours.is_shared))
                || (stage == Stage::Parent && is_neighbour && !theirs.is_parent)
                || [stage, its_stage] == [Stage::Rebuild; 2]
        })
    }

    fn find(&mut self, found: Vec<Claim>) {
        for claim in found {
            self.databases[claim.database].open[claim.class()] += u32::from(!claim.is_parent);
            self.tables.push(Table::new(claim));
        }
    }

    fn place_found(&mut self) {
        let (first, has_budget) = (self.placed, self.budget.time.is_some());
        let claims = Vec::from_iter(self.tables[first..].iter().map(|table| table.claim));
        self.placed = self.tables.len();
        for place in order::order(&claims, self.jobs as u32) {
            let (claim, table) = (claims[place.claim], first + place.claim);
            let stage = match claim.class() {
                _ if claim.is_parent && has_budget => Stage::EarlyParent,
                _ if claim.is_parent => Stage::Parent,
                0 if !has_budget => Stage::Rescue,
                _ if place.is_promoted => Stage::Promoted,
                0 | 1 => Stage::Old,
                _ => Stage::First,
            };
            self.tables[table].parts = place.parts;
            self.places += 1;
            self.put_back((stage, self.places, Action::Turn { table }));
        }
    }

    /// Decides what follows a turn.
    fn follow_up(&mut self, now: Duration, (stage, at): (Stage, usize), turned: Turned) {
        let (Turned { outcome, need }, budget) = (turned, self.budget);
        let table = &mut self.tables[at];
        let (claim, before, has_budget) = (table.claim, table.need, budget.time.is_some());
        let was_left = table.turns > 0 && before.is_left() && !claim.is_parent;
        table.was_vacuumed |= outcome == Some(Outcome::Done) || (was_left && need == Need::Nothing);
        table.is_told = match need {
            Need::Horizon(_) => {
                outcome == Some(Outcome::Blocked) || (table.is_told && before == need)
            }
            _ => table.is_told || outcome.is_some(),
        };
        table.setbacks += u32::from(outcome.is_some() && need == Need::Release);
        (table.need, table.parts, table.turns) = (need, 1, table.turns + 1);
        let since = *table.obstructed.get_or_insert(now);
        let (look, turns) = (budget.next_look(now, since, table.setbacks), table.turns);
        // A busy table is due at every look, and would never get to say that it is held back.
        let is_repeat = outcome.is_some() && turns > 1 && matches!(before, Need::Horizon(_));
        let is_untold = need.is_left() && !table.is_told && !is_repeat;
        let database = &mut self.databases[claim.database];
        database.owes_close |= outcome.is_some_and(|outcome| outcome != Outcome::Blocked);
        let has_open_heaps = database.open != [0; 3];
        match need {
            Need::Nothing if stage == Stage::EarlyParent && has_open_heaps => {
                self.requeue(at, Stage::Parent)
            }
            Need::Pass => self.requeue(at, Stage::Again),
            Need::Rebuild => self.leave_for_last(at),
            Need::Time | Need::Turn if stage == Stage::Old => self.go_first(at),
            // The time that an old table has left over is not for bloat.
            Need::Time | Need::Turn if claim.class() < 2 => self.requeue(at, Stage::Old),
            Need::Time | Need::Turn => self.requeue(at, Stage::Rest),
            Need::Release | Need::Horizon(Hold { matters: true, .. }) if has_budget => {
                self.wait(at, look)
            }
            Need::Horizon(Hold { is_feedback: true, .. }) if budget.awaits_feedback(now) => {
                self.wait(at, look)
            }
            // The holder may end while the other tables have their turns.
            Need::Horizon(_) if outcome.is_none() && turns == 1 => self.requeue(at, Stage::Again),
            Need::Horizon(_) if is_untold => self.requeue(at, Stage::Again),
            _ => self.end(at),
        }
    }

    fn requeue(&mut self, table: usize, stage: Stage) {
        self.places += 1;
        // The young go one database after the other, which takes few connections.
        let database = self.tables[table].claim.database as u64;
        let place = if stage == Stage::Old { self.places } else { database };
        self.put_back((stage, place, Action::Turn { table }));
    }

    /// Whatever its age was, `datfrozenxid` need not wait for it any longer.
    fn leave_for_last(&mut self, table: usize) {
        self.end(table);
        let claim = &mut self.tables[table].claim;
        (claim.urgency, claim.is_past_forced_age) = (0.0, false);
        self.databases[claim.database].open[claim.class()] += 1;
        self.requeue(table, Stage::Rebuild);
    }

    /// For a table that has come before the other old ones, and still does.
    fn go_first(&mut self, table: usize) {
        self.put_back((Stage::Old, 0, Action::Turn { table }));
    }

    fn wait(&mut self, table: usize, until: Option<Duration>) {
        self.end(table);
        if let Some(until) = until {
            self.tables[table].state = State::Waiting;
            self.alarms.insert((until, table));
        }
    }

    fn end(&mut self, table: usize) {
        let Table { claim, state, .. } = &mut self.tables[table];
        let was_open = !matches!(*state, State::Waiting | State::Ended) && !claim.is_parent;
        let (at, class) = (claim.database, claim.class());
        *state = State::Ended;
        self.databases[at].open[class] -= u32::from(was_open);
        if was_open && self.databases[at].open[class] == 0 {
            self.close(at);
        }
    }

    fn close(&mut self, database: usize) {
        if std::mem::take(&mut self.databases[database].owes_close) {
            self.put_back((Stage::Close, 0, Action::Close { database }));
        }
    }

    fn wake(&mut self, now: Duration) {
        while let Some(&(_, table)) = self.alarms.first().filter(|alarm| alarm.0 <= now) {
            self.alarms.pop_first();
            let claim = self.tables[table].claim;
            self.databases[claim.database].open[claim.class()] += u32::from(!claim.is_parent);
            match claim.class() {
                0 => self.go_first(table),
                1 => self.requeue(table, Stage::Old),
                _ => self.requeue(table, Stage::Again),
            }
        }
        for &at in &self.delayed {
            if matches!(self.databases[at].access, Access::Delayed { retry_at, .. } if retry_at <= now)
            {
                self.agenda.extend(std::mem::take(&mut self.parked[at]));
            }
        }
    }

    fn delay(&mut self, now: Duration, entry: Entry) {
        let at = self.database_of(entry.2);
        self.put_back(entry);
        let since = match self.databases[at].access {
            Access::Gone | Access::Unreachable => return,
            Access::Delayed { since, .. } => since,
            Access::Open => now,
        };
        match self.budget.next_look(now, since, 0) {
            Some(retry_at) => {
                self.databases[at].access = Access::Delayed { since, retry_at };
                self.delayed.insert(at);
            }
            None => self.give_up(at, Access::Unreachable),
        }
    }

    fn evict(&mut self, now: Duration, (stage, place, action): Entry) {
        let at = self.database_of(action);
        if self.delayed.contains(&at) {
            self.databases[at].access = Access::Delayed { since: now, retry_at: now };
        }
        let (evictions, later) = match action {
            Action::Turn { table } => (&mut self.tables[table].evictions, Stage::Rest),
            _ => (&mut self.databases[at].evictions, stage),
        };
        *evictions += 1;
        if *evictions <= MOST_EVICTIONS {
            self.delay(now, (stage, place, action));
        } else if self.budget.time.is_some() {
            self.delay(now, (later, place, action));
        } else {
            self.abandon(action);
        }
    }

    /// While the job has other work, waiting costs nothing.
    fn lose_patience(&mut self, now: Duration) {
        for at in self.delayed.clone() {
            if let Access::Delayed { since, .. } = self.databases[at].access
                && !self.parked[at].is_empty()
                && now - since >= self.budget.patience()
            {
                self.give_up(at, Access::Unreachable);
            }
        }
    }

    fn give_up(&mut self, at: usize, access: Access) {
        self.databases[at].access = access;
        self.delayed.remove(&at);
        let mut entries = std::mem::take(&mut self.parked[at]);
        entries.extend(self.agenda.iter().filter(|entry| self.database_of(entry.2) == at));
        for entry in entries {
            self.agenda.remove(&entry);
            self.abandon(entry.2);
        }
    }

    /// A database that has gone needs nothing any more.
    fn abandon(&mut self, action: Action) {
        let at = self.database_of(action);
        let is_gone = self.databases[at].access == Access::Gone;
        self.databases[at].is_left = !is_gone;
        if let Action::Turn { table } = action {
            if is_gone {
                self.tables[table].need = Need::Nothing;
            }
            self.end(table);
        }
    }

    /// After the deadline, only a database in which the last turn has just ended is closed.
    fn expire(&mut self) {
        for at in self.delayed.clone() {
            if !self.parked[at].is_empty() {
                self.give_up(at, Access::Unreachable);
            }
        }
        self.agenda.retain(|entry| entry.0 == Stage::Close);
        self.alarms.clear();
        self.has_expired = true;
        self.placed = self.tables.len();
    }
}
