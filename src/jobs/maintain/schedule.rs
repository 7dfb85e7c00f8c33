//! The order of a job: find the work, give each table its turn, and come back to some.

use super::OWN;
use super::crew::site::{Item, Site};
use super::crew::{self, Crew};
use super::databases::Databases;
use super::job::Job;
use super::selection::{Selected, Selection};
use super::tally::{Tally, Verdict};
use super::task::{Due, Orders, Reply, Task, Turn};
use crate::jobs::history::job_log::JobLog;
use crate::jobs::history::journal::Journal;
use crate::jobs::history::waits::Waits;
use crate::jobs::request::Request;
use crate::pg::Oid;
use crate::pg::runtime::error::Error;
use crate::pg::runtime::transaction::Permit;
use crate::pg::stats::progress::Numbered;
use crate::pg::stats::staleness;
use model::policy::queue::{self, Claim};
use std::time::{Duration, Instant};

/// Enough to make a task's message cheap, and few enough to share the survey out evenly.
const HEAPS_PER_SURVEY: usize = 32;
/// A table that stays locked is looked at again at intervals that double up to the longest.
const FIRST_PAUSE: Duration = Duration::from_millis(50);
const LONGEST_PAUSE: Duration = Duration::from_secs(2);

/// The arguments of `maintain`.
pub struct Assignment {
    pub request: Request,
    /// `None` means where it is due.
    pub analyzes: Option<bool>,
    pub selection: Selection,
    pub databases: Databases,
    pub jobs: u32,
}

/// A cancel, or an error that is about no one table, is raised once the job is recorded.
pub fn run(permit: &Permit, assignment: Assignment) -> Verdict {
    let Assignment { request, analyzes, selection, databases, jobs } = assignment;
    let first_xid = staleness::next_xid().0;
    let orders = Orders { request, analyzes, started: Instant::now(), first_xid };
    OWN.enter(permit, || {
        let mut journal = Journal::new(OWN);
        let log = JobLog::begin(&mut journal);
        let _numbered = Numbered::new(log.run_id());
        let tally = Tally::new(&databases, &selection);
        let crew = Crew::new(databases.list, Job::new(orders, journal), jobs, log.run_id());
        let mut schedule = Schedule { crew, tally, jobs, parents: Vec::new(), later: Vec::new() };
        let ended_by = OWN.recover(|| schedule.run(&selection)).err();
        if ended_by.is_some() {
            // A second cancel leaves the workers to notice by themselves.
            _ = OWN.recover(|| schedule.crew.recall());
        }
        let closed = OWN.recover(|| schedule.close(&log, ended_by.as_ref()));
        drop((schedule, log));
        ended_by.map_or(closed, Err).unwrap_or_else(|error| error.raise())
    })
}

struct Schedule {
    crew: Crew,
    tally: Tally,
    jobs: u32,
    parents: Vec<(usize, Oid)>,
    /// The tables that are to have another turn, or after the survey their first.
    later: Vec<(usize, Due)>,
}

impl Schedule {
    fn run(&mut self, selection: &Selection) {
        let select = |(at, site): (usize, &Site)| {
            Item::new(at, Task::Select(selection.in_database(&site.database.name)))
        };
        self.work_off(Vec::from_iter(self.crew.sites.iter().enumerate().map(select)));
        self.tally.end_survey();
        // Without a budget no table can lose its turn, so nothing need delay a rescue from wraparound.
        let has_budget = self.crew.job.orders.request.time_left().is_some();
        let is_rescued = |(_, due): &(usize, Due)| !has_budget && due.advice.age.share >= 1.0;
        let (old, rest) = std::mem::take(&mut self.later).into_iter().partition(is_rescued);
        let [old, rest] = [old, rest].map(|found| self.first_turns(found, has_budget));
        self.work_off(old);
        self.update_horizons(|_| false);
        self.work_off(rest);
        // Somebody else may have frozen an old database's tables, and not have got this far.
        self.update_horizons(|site| site.is_here || site.database.is_past_forced_age());
        self.tally.forget_unseen_parents();
        self.work_off(self.parent_tasks());
        self.come_back();
        self.crew.retire_idle(Duration::ZERO);
    }

    /// Where tables have had turns since the last time, and in the databases that `also` picks.
    /// Until then the freezing does nothing against wraparound, so it comes before any long wait.
    fn update_horizons(&mut self, also: fn(&Site) -> bool) {
        let sites = self.crew.sites.iter().enumerate();
        let due = sites.filter(|&(at, site)| self.tally.take_has_worked(at) || also(site));
        let items = Vec::from_iter(due.map(|(at, _)| Item::new(at, Task::Close)));
        self.work_off(items);
    }

    /// Returns when these, and the tasks that follow at once from them, have ended.
    fn work_off(&mut self, items: impl IntoIterator<Item = Item>) {
        self.crew.queue.extend(items);
        let mut was_late = false;
        while let Some((item, result)) = self.crew.next() {
            self.tally.take(&self.crew.sites[item.site], &item, &result);
            if let Ok(reply) = result {
                self.follow_up(item, reply);
            }
            // What is left is only to be recorded, so it should take few connections.
            if self.crew.job.is_late() && !std::mem::replace(&mut was_late, true) {
                self.crew.queue.make_contiguous().sort_by_key(|item| item.site);
            }
        }
    }

    fn follow_up(&mut self, Item { site, .. }: Item, reply: Reply) {
        if let Some(Selected { mut heaps, parents, temporary, .. }) = reply.selected {
            self.crew.sites[site].run_id = reply.run_id;
            self.parents.extend(parents.into_iter().map(|parent| (site, parent)));
            heaps.sort_by_key(|heap| temporary.contains(&heap.oid));
            if self.crew.sites[site].is_here {
                self.crew.temporary = temporary;
            }
            for heaps in heaps.chunks(HEAPS_PER_SURVEY).rev() {
                self.crew.queue.push_front(Item::new(site, Task::Survey(heaps.to_vec())));
            }
        }
        for due in reply.due {
            // The time that an old table has left over is not for bloat.
            if due.turn == Turn::AfterStop && due.advice.age.is_old && !self.has_promoted_queued() {
                self.crew.queue.push_front(turn((site, due)));
            } else {
                self.later.push((site, due));
            }
        }
    }

    fn has_promoted_queued(&self) -> bool {
        let is_promoted = |item: &Item| match &item.task {
            Task::Turn(due) => self.tally.is_promoted(item.site, due.target.oid),
            _ => false,
        };
        self.crew.queue.front().is_some_and(is_promoted)
    }

    fn first_turns(&mut self, found: Vec<(usize, Due)>, has_budget: bool) -> Vec<Item> {
        let waits = OWN.each(Waits::read);
        let claim = |(site, Due { target, advice, .. }): &(usize, Due)| Claim {
            database: *site,
            urgency: advice.urgency,
            xid_age: advice.xid_age,
            pages_to_scan: advice.work.as_ref().map_or(0, |work| work.pages_to_scan),
            waited: waits.of(self.crew.sites[*site].database.oid, target.oid),
            is_past_forced_age: advice.age.share >= 1.0,
        };
        let places = queue::order(&Vec::from_iter(found.iter().map(claim)), self.jobs);
        let mut found: Vec<_> = found.into_iter().map(Some).collect();
        let mut items = Vec::new();
        let mut parents = self.parent_tasks();
        for place in places {
            // One large table can take every window, and must not keep the parents waiting for ever.
            if has_budget && !place.is_pressing {
                items.append(&mut parents);
            }
            let (site, due) = found[place.claim].take().expect("each has one place");
            self.tally.expect(site, &due, place.is_promoted);
            items.push(turn((site, Due { parts: place.parts, ..due })));
        }
        items
    }

    fn parent_tasks(&self) -> Vec<Item> {
        let wanted = self.parents.iter().filter(|_| self.crew.job.orders.analyzes != Some(false));
        wanted.map(|&(site, parent)| Item::new(site, Task::Parent(parent))).collect()
    }

    fn come_back(&mut self) {
        let mut pause = FIRST_PAUSE;
        while !self.later.is_empty() {
            let mut again = std::mem::take(&mut self.later);
            // A table that has run out of time once will take all that there is.
            again.sort_by_key(|(site, due)| (due.turn == Turn::AfterStop, *site));
            self.work_off(again.into_iter().map(turn));
            self.update_horizons(|_| false);
            let only_waits = self.later.iter().all(|(_, due)| due.turn == Turn::AfterLock);
            if only_waits && !self.later.is_empty() {
                self.crew.job.record.journal.write();
                self.crew.retire_idle(Duration::ZERO);
                self.sleep(pause);
                pause = (pause * 2).min(LONGEST_PAUSE);
            }
        }
    }

    /// Leaves half of the time for the work that it waits for.
    fn sleep(&self, time: Duration) {
        let left = self.crew.job.orders.request.time_left().unwrap_or_default();
        let until = Instant::now() + time.min(left / 2).max(FIRST_PAUSE.min(left));
        while let Some(left) = until.checked_duration_since(Instant::now()) {
            crew::wait_at_most(left + Duration::from_millis(1));
        }
    }

    fn close(&mut self, log: &JobLog, ended_by: Option<&Error>) -> Verdict {
        let journal = &mut self.crew.job.record.journal;
        journal.write();
        let verdict = self.tally.verdict(&self.crew.sites, ended_by);
        let [served, unserved] = self.tally.turns(&self.crew.sites);
        log.end(journal, &verdict.summary, |store, run_id| {
            Waits::update(store, run_id, &served, &unserved);
        });
        if ended_by.is_none() {
            self.tally.tell(&self.crew.sites);
        }
        verdict
    }
}

fn turn((site, due): (usize, Due)) -> Item {
    Item::new(site, Task::Turn(Box::new(due)))
}
