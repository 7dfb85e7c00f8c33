//! The launcher's process: it watches the counts, and hands out what the rota says.

use super::charter::Charter;
use super::crew::{Crew, Loss};
use super::desk::{Desk, Paper};
use super::errand::{Answer, Found, Tally};
use super::floor::Floor;
use super::troubles::Troubles;
use crate::engine::fresh;
use crate::engine::options::Options;
use crate::inspect::selection::tables::Selection;
use crate::inspect::upkeep::LEAST_UNATTENDED_TRUNCATION;
use crate::jobs::request::Request;
use crate::pg::Oid;
use crate::pg::process::background::launcher::{self, Listed, in_transaction, launcher_main};
use crate::pg::process::background::leader::{self, Post};
use crate::pg::process::background::seat::{Seat, Status};
use crate::pg::process::background::worker::{gave_way, other_build};
use crate::pg::process::lock::Wait;
use crate::pg::process::throttle::commons;
use crate::pg::process::throttle::wal::WalLimits;
use crate::pg::runtime::error::{Code, Error};
use crate::pg::runtime::settings;
use crate::pg::sql::store;
use crate::pg::stats::autovacuum::Settings;
use crate::pg::stats::{aging, counts, lookout};
use model::policy::throttle::Rate;
use model::schedule::launcher::governor::Governor;
use model::schedule::launcher::heap::Moment;
use model::schedule::launcher::rota::{Action, Event};
use std::collections::BTreeMap;
use std::time::{Duration, Instant};

launcher_main!(main);

/// Connections report their counts about this often.
const TICK: Duration = Duration::from_secs(1);
const SOON: Duration = Duration::from_millis(50);
const AFTER_FAILURE: Duration = Duration::from_secs(10);
/// A recalled worker is terminated after two seconds.
const LONGEST_END: Duration = Duration::from_secs(4);

fn main(home: Option<Oid>) {
    let Some(home) = home.or_else(|| in_transaction(named_home)) else { return };
    let seat = Seat::get();
    while seat.take(home) {
        let mut leader = Leader::new(home, seat);
        while let Some(pause) = in_transaction(|| leader.step()) {
            leader::wait(pause);
        }
        seat.leave();
        // A `start` may have found us still in the seat, and so have registered no other.
        if seat.calls() == leader.calls {
            return;
        }
    }
}

fn named_home() -> Option<Oid> {
    let name = settings::launcher_database()?;
    let found = launcher::databases().into_iter().find(|database| database.name == name);
    if found.is_none() {
        let message = format!("the launcher does not start: database \"{name}\" does not exist");
        Error::new(Code::ERRCODE_INVALID_CATALOG_NAME, message, "Correct vacuum_ext.database.")
            .warn();
    }
    found.map(|database| database.oid)
}

#[derive(Clone, Copy)]
enum Duty {
    Desk(Paper),
    Floor(Action),
}

struct Leader {
    home: Oid,
    seat: &'static Seat,
    crew: Crew<Duty>,
    desk: Desk,
    floor: Floor,
    governor: Governor,
    /// Once its role's rights have been checked, and while they are being.
    charter: Option<Charter>,
    candidate: Option<Charter>,
    settings: Settings,
    databases: BTreeMap<u32, Listed>,
    troubles: Troubles,
    lacks_slot: bool,
    /// What it has last seen of the seat's count, and of the changes to its home's `pg_class`.
    calls: u32,
    definitions: u64,
    started: Instant,
    next_tick: Duration,
    ends_at: Option<Duration>,
}

impl Leader {
    /// Returns how long it may sleep, or `None` at its end.
    fn step(&mut self) -> Option<Duration> {
        self.heed();
        let moment = self.moment();
        for (duty, result) in self.crew.listen() {
            self.take(&moment, duty, result);
        }
        if moment.now >= self.next_tick {
            self.next_tick = moment.now + TICK;
            self.tick(&moment);
        }
        self.hand_out(&moment);
        self.crew.dismiss_idle(if self.ends_at.is_some() { 0 } else { self.floor.rota.jobs + 2 });
        commons::get().set_jobs(self.floor.rota.turns_running());
        self.seat.show(&self.status());
        let is_shut_out = self.lacks_slot && self.floor.rota.turns_running() == 0;
        if !is_shut_out && !self.troubles.hinder() {
            self.seat.note_no_hindrance();
        }
        let is_through = self.crew.is_empty() && !self.desk.has_unkept();
        match self.ends_at {
            Some(end) if is_through || moment.now >= end => None,
            Some(_) => Some(SOON),
            None if self.desk.wants_load(moment.now + TICK) => Some(SOON * 2),
            None => Some(self.next_tick.saturating_sub(moment.now) + Duration::from_millis(1)),
        }
    }

    /// What it has been told from outside.
    fn heed(&mut self) {
        if self.ends_at.is_some() {
            return;
        }
        if std::mem::replace(&mut self.calls, self.seat.calls()) != self.calls {
            self.desk.load_now();
        }
        if launcher::follow_reload() {
            self.settings = Settings::now();
            self.instruct();
        }
        if self.seat.is_asked_to_halt() {
            self.set_databases(Vec::new());
            if self.floor.rota.turns_running() == 0 {
                self.seat.has_halted();
                // The call of `stop` may have been cancelled since the last load.
                self.desk.load_now();
            }
        }
    }

    fn tick(&mut self, moment: &Moment) {
        let databases = launcher::databases().into_iter().map(|it| (it.oid.to_u32(), it)).collect();
        let definitions = counts::pulse(self.home).definitions;
        // The extension may have been dropped.
        if std::mem::replace(&mut self.definitions, definitions) != definitions {
            self.desk.load_within(TICK * 10);
        }
        if std::mem::replace(&mut self.databases, databases) != self.databases {
            self.desk.load_within(TICK * 2);
        }
        if !self.databases.contains_key(&self.home.to_u32()) {
            return self.end(moment.now);
        }
        self.floor.observe(moment);
        let pressure = self.floor.rota.plan(moment);
        let failures = self.floor.failures();
        (self.lacks_slot, self.troubles.of_tables) = (false, self.floor.troubles(failures));
        self.troubles.has_failures = failures > 0;
        lookout::take_reading(store::clock());
        self.troubles.lacks_counts = !self.settings.tracks_counts;
        if let Some((rate, most)) = self.charter.as_ref().map(|it| it.rates(&self.settings)) {
            let limit = self.governor.follow(moment.now, pressure, (rate.limit, most));
            commons::get().rate.set(Rate { limit, ..rate });
            self.troubles.rate = self.governor.cause;
        }
    }

    fn hand_out(&mut self, moment: &Moment) {
        let (now, is_ending) = (moment.now, self.ends_at.is_some());
        if let Some((paper, home)) = self.desk.next(now, is_ending).zip(self.post(self.home)) {
            let (post, errand) = self.desk.errand(paper, home, now, is_ending);
            if let Err(loss) = self.crew.give(post, Duty::Desk(paper), &errand) {
                self.desk.take_back(errand, post.task_encoding);
                self.take(moment, Duty::Desk(paper), Err(loss));
            }
        }
        while !is_ending
            && !self.lacks_slot
            && let Some(action) = self.floor.rota.next(now)
        {
            let (mut post, duty) = (self.post(action.database().into()), Duty::Floor(action));
            // A census has the patterns, which were typed in the launcher's home.
            if let (Action::Census(_), Some(post), Some(home)) =
                (action, &mut post, self.post(self.home))
            {
                post.task_encoding = home.task_encoding;
            }
            let given = post
                .ok_or(Loss::InTheWay)
                .and_then(|post| self.crew.give(post, duty, &self.floor.errand(action)));
            given.unwrap_or_else(|loss| self.take(moment, duty, Err(loss)));
        }
    }

    fn take(&mut self, moment: &Moment, duty: Duty, mut result: Result<Answer, Loss>) {
        if let (Duty::Floor(action), Ok(answer)) = (duty, &mut result)
            && let Some(database) = self.databases.get(&action.database())
        {
            self.desk.keep(database, &mut answer.reply);
        }
        let result = result.and_then(|mut answer| match answer.reply.ended_by.take() {
            Some(error) if error.code == gave_way().code => Err(Loss::InTheWay),
            Some(error) => Err(Loss::Failed(error)),
            None => Ok(answer),
        });
        match &result {
            Err(Loss::Unreachable(error)) if error.message == other_build().message => {
                let message = "the launcher starts afresh, because its library has been replaced";
                Error::new(error.code, message, "It is back in a few seconds.").raise()
            }
            Err(Loss::NoSlot) if self.crew.has_leavers() => self.next_tick = moment.now + SOON,
            _ => {}
        }
        self.lacks_slot |= matches!(result, Err(Loss::NoSlot));
        match duty {
            Duty::Desk(paper) => self.take_paper(moment.now, paper, result),
            Duty::Floor(action) => self.take_action(moment, action, result),
        }
    }

    fn take_paper(&mut self, now: Duration, paper: Paper, result: Result<Answer, Loss>) {
        self.desk.is_busy = false;
        match (paper, result.map(|answer| answer.found)) {
            (_, Err(Loss::NoSlot | Loss::InTheWay)) => self.desk.retry(paper, now + SOON),
            (_, Ok(Found::Claimed)) => self.desk.load_later(now),
            (_, Err(Loss::Failed(error) | Loss::Unreachable(error))) => {
                let refusals = [
                    Code::ERRCODE_INSUFFICIENT_PRIVILEGE,
                    Code::ERRCODE_INVALID_AUTHORIZATION_SPECIFICATION,
                ];
                let is_refused = refusals.contains(&error.code);
                if is_refused && paper == Paper::Roll {
                    self.set_databases(Vec::new());
                }
                self.troubles.store_fails(&error);
                let pause = if is_refused { self.settings.naptime } else { AFTER_FAILURE };
                self.desk.retry(Paper::Load, now + pause);
            }
            (Paper::Keep, Ok(_)) => {}
            (_, Ok(Found::Charter(charter))) if !charter.is_stopped => {
                (self.candidate, self.desk.unchecked) = (Some(*charter.clone()), Some(charter));
            }
            (_, Ok(Found::Databases(list, complaints))) => {
                self.troubles.charter_holds(&complaints);
                // No table that has just been left out may have a turn, or keep one.
                if self.charter.as_ref().map(Charter::scope)
                    != self.candidate.as_ref().map(Charter::scope)
                {
                    self.set_databases(Vec::new());
                }
                self.set_databases(list);
                if self.charter != self.candidate {
                    self.charter = self.candidate.take();
                    self.instruct();
                }
                self.next_tick = now;
            }
            // The charter has changed since it was read.
            (_, Ok(_)) if self.desk.wants_load(now) => {}
            (_, Ok(_)) => self.end(now),
        }
    }

    fn take_action(&mut self, moment: &Moment, action: Action, result: Result<Answer, Loss>) {
        let database = action.database();
        let name = self.databases.get(&database).map(|it| it.name.clone()).unwrap_or_default();
        let event = match result {
            _ if self.floor.rota.is_recalled(action) => Event::Closed,
            Ok(answer) => {
                self.troubles.forget(|it| it == database);
                self.floor.event(action, answer)
            }
            Err(Loss::NoSlot) => Event::Delayed(Duration::ZERO),
            Err(Loss::InTheWay) => Event::Delayed(TICK),
            Err(Loss::Unreachable(error)) => {
                self.troubles.is_unreachable((database, &name), &error);
                Event::Delayed(AFTER_FAILURE)
            }
            Err(Loss::Failed(error)) => {
                if self.ends_at.is_none() {
                    self.troubles.worker_fails((database, &name), error);
                    self.desk.add(database, Tally { has_failed: true, ..Tally::default() });
                }
                Event::Failed
            }
        };
        if matches!(event, Event::Listed(_)) {
            self.next_tick = self.next_tick.min(moment.now + SOON);
        }
        self.floor.rota.handle(moment, action, event);
    }

    fn set_databases(&mut self, list: Vec<(Oid, Selection)>) {
        self.floor.set_databases(list);
        let floor = &self.floor;
        self.troubles.forget(|database| !floor.has(database));
        self.crew.recall(|duty| matches!(duty, Duty::Floor(it) if !floor.has(it.database())));
    }

    /// The charter or the settings have changed.
    fn instruct(&mut self) {
        let Some(charter) = &self.charter else { return };
        commons::share();
        let options = Options {
            // Parallel workers would take the slots that the short runs and the application need.
            workers: Some(0),
            work_mem_kb: self.settings.work_mem_kb,
            least_truncation: LEAST_UNATTENDED_TRUNCATION,
            yield_to_locks: true,
            // To queue for a table would have its autovacuum cancelled.
            lock_wait: Wait::No,
            wal_limits: WalLimits::begin(charter.max_wal_rate, charter.max_standby_lag),
            ..Options::default()
        };
        let request =
            Request { options, is_job: true, reindex: charter.reindex, ..Request::default() };
        self.crew.instruct(request, charter.search_path.clone());
        self.floor.rota.jobs = charter.jobs(&self.settings) as usize;
        self.floor.rota.doubt_thresholds();
        commons::get().rate.set(charter.rates(&self.settings).0);
        self.next_tick = Duration::ZERO;
    }

    fn end(&mut self, now: Duration) {
        self.ends_at.get_or_insert(now + LONGEST_END);
        self.crew.recall(|duty| matches!(duty, Duty::Floor(_)));
    }

    fn status(&self) -> Status {
        Status {
            current_cost_limit: commons::get().rate.get().limit,
            tables_due: self.floor.rota.due,
            tables_running: self.floor.rota.turns_running(),
            reason: self.troubles.reason(self.lacks_slot && !self.crew.has_leavers()),
        }
    }

    /// `None` if the database has gone.
    fn post(&self, database: Oid) -> Option<Post> {
        let identity = self.charter.as_ref().map(|it| (it.login, it.role));
        Some(Post::for_launcher(
            database,
            identity,
            self.databases.get(&database.to_u32())?.encoding,
        ))
    }

    fn moment(&self) -> Moment {
        let clock = aging::clock(None, Default::default());
        let ids = [clock.xids, clock.mxids].map(|counter| (counter.next, counter.freeze_max_age));
        Moment {
            now: self.started.elapsed(),
            naptime: self.settings.naptime,
            ids,
            horizon: clock.xids.oldest,
            may_freeze_new_rows: fresh::is_allowed(),
            may_reindex: self.charter.as_ref().is_some_and(|charter| charter.reindex),
        }
    }

    fn new(home: Oid, seat: &'static Seat) -> Self {
        let (desk, floor, governor, charter, candidate, databases, troubles) = Default::default();
        let (lacks_slot, definitions, next_tick, ends_at) = Default::default();
        let (crew, settings, calls) = (Crew::new(home), Settings::now(), seat.calls());
        Self {
            home,
            seat,
            crew,
            desk,
            floor,
            governor,
            charter,
            candidate,
            settings,
            databases,
            troubles,
            lacks_slot,
            calls,
            definitions,
            started: Instant::now(),
            next_tick,
            ends_at,
        }
    }
}
