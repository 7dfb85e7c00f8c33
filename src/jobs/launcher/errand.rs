//! What the launcher asks of a worker, and the worker's side of it.

use super::charter::Charter;
use crate::inspect::selection::databases::Databases;
use crate::inspect::selection::tables::{Given, Selection};
use crate::jobs::heap;
use crate::jobs::history::bill::Bill;
use crate::jobs::history::job_log::{self, InDatabase, JobLog};
use crate::jobs::history::journal::{self, Records};
use crate::jobs::maintain::OWN;
use crate::jobs::maintain::task::{Context, Due, Orders, Reply, Task};
use crate::jobs::maintain::worker;
use crate::pg::Oid;
use crate::pg::catalog::{self, Class, Kind, Target};
use crate::pg::process::background::worker::{Link, job_main};
use crate::pg::process::throttle::commons;
use crate::pg::process::usage::Usage;
use crate::pg::runtime::error::{Code, Error};
use crate::pg::runtime::inject;
use crate::pg::runtime::memory::in_scratch_memory;
use crate::pg::runtime::transaction::attempt;
use crate::pg::sql::store::Store;
use crate::pg::stats::{aging, autovacuum, counts, staleness};
use model::policy::aging::Clock;
use model::policy::fresh::Visit;
use model::policy::memory::Memory;
use model::policy::throttle::Sharing;
use model::schedule::launcher::heap::{Counts, Limits};
use model::schedule::scheduler::Turn;
use serde::{Deserialize, Serialize};
use std::time::{Duration, Instant};

job_main!(vacuum_ext_errands, main);

#[derive(Deserialize, Serialize)]
pub enum Errand {
    /// Read the charter. It is the only one that runs with the server's own rights.
    Load,
    /// Check the role's rights, and list its databases.
    Roll(Box<Charter>),
    /// Put other databases' rows into history, and each database's work into the hour's row.
    Keep(Vec<(Oid, Records)>, Vec<(u32, Tally)>),
    Census(Selection),
    Turn(Box<Due>, Turn, Option<Box<Memory>>),
    Close,
}

#[derive(Default, Deserialize, Serialize)]
pub struct Tally {
    pub counts: job_log::Counts,
    pub has_failed: bool,
}

#[derive(Default, Deserialize, Serialize)]
pub enum Found {
    #[default]
    Nothing,
    /// The charter is being changed.
    Claimed,
    Charter(Box<Charter>),
    /// With what was asked for and is not among them.
    Databases(Vec<(Oid, Selection)>, Vec<String>),
    /// With whether each pattern has matched. After a turn, its table unless that has gone.
    Heaps(Vec<Listed>, Vec<bool>),
}

#[derive(Deserialize, Serialize)]
pub struct Listed {
    pub target: Target,
    pub is_parent: bool,
    pub limits: Limits,
    pub counts: Counts,
}

#[derive(Deserialize, Serialize)]
pub struct Answer {
    pub reply: Reply,
    pub found: Found,
    /// To the new rows, with how long it took.
    pub visit: Option<(Visit, Duration)>,
}

impl From<Reply> for Answer {
    fn from(reply: Reply) -> Self {
        Self { reply, found: Found::Nothing, visit: None }
    }
}

fn main(link: &Link, orders: Orders) {
    worker::serve(link, orders, perform);
}

fn perform(context: &mut Context, errand: Errand) -> Answer {
    // It may have been idle in its transaction while the catalogs changed.
    OWN.commit();
    let found = match errand {
        Errand::Load => safely(load),
        Errand::Roll(charter) => safely(|| roll(*charter)),
        Errand::Census(selection) => safely(|| census(&selection)),
        Errand::Keep(records, tallies) => keep(context, records, tallies),
        Errand::Turn(due, turn, memory) => return take_turn(context, due, turn, memory),
        Errand::Close => return worker::perform(context, Task::Close).into(),
    };
    Answer { found, ..Reply::default().into() }
}

fn safely(body: impl FnOnce() -> Found) -> Found {
    OWN.each(|| attempt(body)).unwrap_or_else(|error| error.raise())
}

fn load() -> Found {
    let found = Store::read_state(|state| match state.claim(false) {
        true => Charter::read(state).map(|charter| Found::Charter(charter.into())),
        false => Some(Found::Claimed),
    });
    found.unwrap_or_else(|error| error.raise()).flatten().unwrap_or_default()
}

fn roll(Charter { databases, tables, exclude, .. }: Charter) -> Found {
    let given = |patterns: Vec<String>| -> Given { Some(patterns.into_iter().map(Some).collect()) };
    let Databases { list, complaints } = Databases::matching(given(databases));
    let selection = Selection::new(given(tables), given(exclude));
    let list = list.into_iter().map(|it| (it.oid, selection.in_database(&it.name)));
    Found::Databases(list.collect(), complaints.into_iter().map(|it| it.message).collect())
}

fn keep(context: &mut Context, records: Vec<(Oid, Records)>, tallies: Vec<(u32, Tally)>) -> Found {
    let name = |database| in_scratch_memory(|| catalog::database_name(database));
    for (database, records) in records {
        if let Some(name) = name(database) {
            context.journal.import(Some((database, &name)), records);
        }
    }
    context.journal.write();
    let work = Vec::from_iter(tallies.into_iter().filter_map(|(database, tally)| {
        let reason = tally.has_failed.then(|| "A run has failed, as the server's log says.".into());
        Some(InDatabase { database: name(database.into())?, counts: tally.counts, reason })
    }));
    if !work.is_empty() {
        JobLog::add_to_hour(&mut context.journal, work);
    }
    Found::Nothing
}

fn census(selection: &Selection) -> Found {
    let selected = selection.select(0, &|| false).expect("it has no deadline");
    let clock = aging::clock(None, Default::default());
    let heaps = selected.heaps.into_iter().map(|heap| (heap, false));
    let parents = selected.parents.into_iter().map(|oid| (Target::table(oid, None), true));
    let listed = heaps.chain(parents).filter_map(|it| in_scratch_memory(|| list(it, &clock)));
    Found::Heaps(listed.collect(), selected.matched)
}

/// Temporary tables stay with their connections, and other access methods' with autovacuum.
fn list((target, is_parent): (Target, bool), clock: &Clock) -> Option<Listed> {
    Class::find(target.oid).filter(|it| !it.is_temp && (is_parent || it.kind == Kind::Heap))?;
    let limits = autovacuum::limits(target, clock, aging::own_ages(target))?;
    if is_parent {
        let (is_enabled, (limits, counts)) = (limits.dead.is_some(), Default::default());
        return is_enabled.then_some(Listed { target, is_parent, limits, counts });
    }
    let counts = counts::of_table(catalog::this_database().0, target.oid);
    Some(Listed { target, is_parent, limits, counts })
}

fn take_turn(
    context: &mut Context,
    mut due: Box<Due>,
    turn: Turn,
    memory: Option<Box<Memory>>,
) -> Answer {
    let (table, summons) = ((due.target, due.is_parent), due.summons.expect("the launcher's"));
    let (names, own_rate) = OWN.each(|| (journal::names(table.0), autovacuum::own_rate(table.0)));
    let Some(names) = names else { return Reply::default().into() };
    due.names = names;
    // Any transaction that is older than the turn may be what holds its rows.
    context.orders.first_xid = staleness::next_xid().0;
    let (options, rate) =
        (&mut context.orders.request.options, own_rate.unwrap_or(commons::get().rate.get()));
    (options.cost_delay_ms, options.cost_limit) = (Some(rate.delay_ms), Some(rate.limit));
    options.sharing = own_rate.map_or(Sharing::Launcher, |_| Sharing::Alone);
    options.truncate = (!summons.truncates).then_some(false);
    context.orders.analyzes = summons.analyzes.filter(|&analyzes| !analyzes && !table.1);
    let horizon = summons.freezes_new_rows.or(inject::is_on("fresh_always").then_some(0));
    let visit = horizon.and_then(|horizon| visit(context, &due, horizon));
    let reply = match summons.is_only_a_visit() {
        true => std::mem::take(&mut context.reply),
        false => worker::perform(context, Task::Turn(due, turn, memory)),
    };
    let after = OWN.each(|| list(table, &aging::clock(None, Default::default())));
    Answer { reply, found: Found::Heaps(Vec::from_iter(after), Vec::new()), visit }
}

/// `None` after an error, which the next vacuum of the heap will meet and record.
fn visit(context: &mut Context, due: &Due, horizon: u32) -> Option<(Visit, Duration)> {
    let (options, started, usage) = (context.orders.request.options, Instant::now(), Usage::now());
    let freeze = || attempt(|| heap::freeze_new_rows(due.target, &options, horizon));
    let (visit, slept_ms) = match OWN.each_vacuum(freeze) {
        Ok(visit) => visit.unwrap_or((Visit { is_unfinished: true, ..Visit::default() }, 0.0)),
        Err(error) if error.code == Code::ERRCODE_QUERY_CANCELED => error.raise(),
        Err(error) => {
            let message =
                format!("the new rows of {} are not frozen: {}", due.names.0, error.message);
            context.reply.failure.insert(Error { message, ..error }).clone().warn();
            return None;
        }
    };
    let (pages_read, delay_ms) = (visit.read.into(), slept_ms as u64);
    context.reply.bill += Bill { pages_read, delay_ms, ..Bill::of_usage(usage.elapsed()) };
    Some((visit, started.elapsed()))
}
