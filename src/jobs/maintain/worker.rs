//! Does tasks in one database: as a background worker until it is dismissed, or in the leader.

use super::task::{Context, Greeting, Orders, Reply, Task};
use super::{OWN, dry_turn, survey, turn};
use crate::jobs::history::journal::Journal;
use crate::pg::process::background::worker::{self, Link, job_main};
use crate::pg::runtime::error::Error;
use crate::pg::runtime::settings;
use crate::pg::runtime::transaction::{Permit, attempt};
use crate::pg::stats::progress::Numbered;
use crate::pg::stats::relstats;
use serde::Serialize;
use serde::de::DeserializeOwned;

job_main!(vacuum_ext_job, main);

fn main(link: &Link, orders: Orders) {
    serve(link, orders, perform);
}

/// Answers each task with what `perform` makes of it.
pub fn serve<Task: DeserializeOwned, Answer: Serialize + From<Reply>>(
    link: &Link,
    orders: Orders,
    perform: fn(&mut Context, Task) -> Answer,
) {
    let Some(greeting) = link.next::<Greeting>() else { return };
    link.show_query(&greeting.query);
    greeting.settings.iter().for_each(|(name, value)| settings::adopt(name, value));
    let _numbered = Numbered::new(greeting.job_id);
    OWN.enter(&Permit::request("vacuum_ext.maintain"), || {
        let journal = Journal::joining(OWN, greeting.run_id);
        let mut context = Context { orders, journal, reply: Reply::default() };
        context.journal.is_dry = orders.is_dry;
        context.journal.exports = greeting.is_elsewhere.then(Default::default);
        let served = OWN.recover(|| {
            while let Some(task) = link.next() {
                link.reply(&perform(&mut context, task));
            }
            context.journal.write();
        });
        if let Err(error) = served {
            context.journal.write();
            let ended_by = Some(if worker::is_in_the_way() { worker::gave_way() } else { error });
            link.reply(&Answer::from(Reply { ended_by, ..take_reply(&mut context) }));
        }
    });
}

pub fn perform(context: &mut Context, task: Task) -> Reply {
    match task {
        Task::Select { selection, job_id, next_heap, known } => {
            survey::select(context, &selection, job_id, next_heap, &known)
        }
        Task::Survey(heaps) => survey::survey(context, heaps),
        Task::Turn(due, _, memory) if context.orders.is_dry => {
            dry_turn::take(context, &due, memory)
        }
        Task::Turn(due, turn, memory) => turn::take(context, *due, turn, memory),
        Task::Close => update_database_horizon(&context.orders),
    }
    take_reply(context)
}

fn take_reply(context: &mut Context) -> Reply {
    let records = context.journal.exports.as_mut().map(std::mem::take);
    Reply { records, ..std::mem::take(&mut context.reply) }
}

fn update_database_horizon(orders: &Orders) {
    let wait = orders.request.options.lock_wait;
    match OWN.each(|| attempt(|| relstats::update_database_horizon(wait))) {
        Err(error) if error.is_about_a_lock() => {
            let message = format!("datfrozenxid is not brought up to date: {}", error.message);
            Error::new(error.code, message, "The next vacuum of any table does it.").warn();
        }
        Err(error) => error.raise(),
        Ok(()) => {}
    }
}
