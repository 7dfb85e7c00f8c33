//! Sequences of events that the simulator's worlds do not bring.

use super::budget::Budget;
use super::outcome::{Hold, Need, Turned};
use super::scheduler::{Action, Event, Next, Scheduler};
use super::state::{Access, Claim, Outline};
use super::waits::Waits;
use crate::outcome::Outcome;
use std::time::Duration;

const START: Duration = Duration::ZERO;

fn started(scheduler: &mut Scheduler, now: Duration) -> Action {
    match scheduler.next(now) {
        Next::Start(action) => action,
        other => panic!("{other:?}"),
    }
}

fn budget(seconds: Option<u64>) -> Budget {
    let second = Duration::from_secs(1);
    Budget { time: seconds.map(Duration::from_secs), lock_timeout: second, feedback: second }
}

/// One process, which has looked at the only database.
fn having_found(found: &[Claim], seconds: Option<u64>) -> Scheduler {
    let mut scheduler = Scheduler::new(budget(seconds), 1, &[Outline::default()]);
    let surveyed = Event::Surveyed { found: found.into(), is_whole: true };
    for event in [Event::Selected { batches: 1, parents: Vec::new() }, surveyed] {
        let action = started(&mut scheduler, START);
        scheduler.handle(START, action, event);
    }
    scheduler
}

#[test]
fn a_busy_table_that_stays_held_back_is_not_vacuumed_for_ever() {
    let mut scheduler = having_found(&[Claim::default()], None);
    let need = Need::Horizon(Hold { matters: true, is_feedback: false });
    let mut turns = 0;
    while let Next::Start(action) = scheduler.next(START) {
        let event = match action {
            Action::Turn { .. } => Event::Turned(Turned { outcome: Some(Outcome::Done), need }),
            _ => Event::Ended,
        };
        turns += u32::from(matches!(action, Action::Turn { .. }));
        assert!(turns <= 2);
        scheduler.handle(START, action, event);
    }
    assert!(!scheduler.is_done());
}

#[test]
fn a_table_past_its_forced_age_gets_the_time_after_a_promoted_tables_share() {
    let promoted = Claim { oid: 1, urgency: 1.8, waited: 2, ..Claim::default() };
    let in_danger = Claim { oid: 2, urgency: 2.1, is_past_forced_age: true, ..Claim::default() };
    let mut scheduler = having_found(&[promoted, in_danger], Some(100));
    let first = started(&mut scheduler, START);
    assert_eq!(first, Action::Turn { table: 0 });
    let now = scheduler.turn(0, START).until.unwrap();
    let turned = Turned { outcome: Some(Outcome::OutOfTime), need: Need::Time };
    scheduler.handle(now, first, Event::Turned(turned));
    assert_eq!(started(&mut scheduler, now), Action::Turn { table: 1 });
}

#[test]
fn the_survey_goes_on_if_all_that_it_has_found_is_lost() {
    let mut scheduler = Scheduler::new(budget(Some(100)), 1, &[Outline::default(); 2]);
    let late = Duration::from_secs(90);
    let surveyed = Event::Surveyed { found: vec![Claim::default()], is_whole: true };
    for (ends, event) in [
        (START, Event::Selected { batches: 2, parents: Vec::new() }),
        (START, surveyed),
        (late, Event::Closed(Access::Gone)),
    ] {
        let action = started(&mut scheduler, START);
        scheduler.handle(ends, action, event);
    }
    assert_eq!(started(&mut scheduler, late), Action::Select { database: 1 });
}

/// Each job lasts for `steps` actions, and each database has one table with work.
fn jobs_make_progress(databases: usize, steps: u64) {
    let (mut waits, mut is_due) = (Waits::default(), vec![true; databases]);
    while let before @ 1.. = is_due.iter().filter(|&&it| it).count() {
        let outline = |at| Outline { waited: waits.of((at as u32, 0)).jobs, ..Outline::default() };
        let outlines = Vec::from_iter((0..databases).map(outline));
        let (mut scheduler, mut now) = (Scheduler::new(budget(Some(steps)), 1, &outlines), START);
        while let Next::Start(action) = scheduler.next(now) {
            let database = scheduler.database_of(action);
            let found = is_due[database].then_some(Claim { database, oid: 1, ..Claim::default() });
            let event = match action {
                Action::Select { .. } => Event::Selected { batches: 1, parents: Vec::new() },
                Action::Survey { .. } => {
                    Event::Surveyed { found: Vec::from_iter(found), is_whole: true }
                }
                Action::Turn { .. } => {
                    is_due[database] = false;
                    Event::Turned(Turned { outcome: Some(Outcome::Done), need: Need::Nothing })
                }
                Action::Close { .. } => Event::Ended,
            };
            now += Duration::from_secs(1);
            scheduler.handle(now, action, event);
        }
        waits.update(0, scheduler.services(|at| (at as u32, None)));
        assert!(is_due.iter().filter(|&&it| it).count() < before, "{databases}, {steps}");
    }
}

#[test]
fn work_that_a_job_has_found_and_left_comes_before_databases_that_are_clean() {
    (2..40).for_each(|databases| (6..60).for_each(|steps| jobs_make_progress(databases, steps)));
}

#[test]
fn a_rebuild_waits_for_every_vacuum_and_for_datfrozenxid() {
    let old = Claim { oid: 1, urgency: 2.5, is_past_forced_age: true, ..Claim::default() };
    let mut scheduler = having_found(&[old, Claim { oid: 2, ..Claim::default() }], Some(100));
    let (turn, close) = (|table| Action::Turn { table }, Action::Close { database: 0 });
    let done = |need| Event::Turned(Turned { outcome: Some(Outcome::Done), need });
    for (expected, event) in [
        (turn(0), done(Need::Rebuild)),
        (close, Event::Ended),
        (turn(1), done(Need::Nothing)),
        (turn(0), done(Need::Nothing)),
        (close, Event::Ended),
    ] {
        assert_eq!(started(&mut scheduler, START), expected);
        scheduler.handle(START, expected, event);
    }
    assert!(scheduler.next(START) == Next::End && scheduler.is_done());
}

#[test]
fn no_rebuild_begins_while_an_old_table_waits_for_its_lock() {
    let old = Claim { oid: 1, urgency: 1.5, ..Claim::default() };
    let mut scheduler = having_found(&[old, Claim { oid: 2, ..Claim::default() }], Some(100));
    let late = Duration::from_secs(90);
    for need in [Need::Release, Need::Rebuild] {
        let action = started(&mut scheduler, late);
        scheduler.handle(late, action, Event::Turned(Turned { outcome: None, need }));
    }
    assert!(matches!(scheduler.next(late), Next::Wait(_)));
}
