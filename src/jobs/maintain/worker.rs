//! A background worker of a job: it does tasks in one database until it is dismissed.

use super::OWN;
use super::job::Job;
use super::task::{Greeting, Orders, Reply};
use crate::jobs::history::journal::Journal;
use crate::pg::process::background::worker::{self, Link, job_main};
use crate::pg::runtime::settings;
use crate::pg::runtime::transaction::Permit;
use crate::pg::stats::progress::Numbered;

job_main!(main);

fn main(link: &Link, orders: Orders) {
    let Some(greeting) = link.next::<Greeting>() else { return };
    link.show_query(&greeting.query);
    greeting.settings.iter().for_each(|(name, value)| settings::adopt(name, value));
    let _numbered = Numbered::new(greeting.job_id);
    OWN.enter(&Permit::request("vacuum_ext.maintain"), || {
        let mut job = Job::new(orders, Journal::joining(OWN, greeting.run_id));
        let served = OWN.recover(|| {
            while let Some(task) = link.next() {
                link.reply(&job.perform(&task));
            }
            job.record.journal.write();
        });
        if let Err(error) = served {
            job.record.journal.write();
            let ended_by = Some(if worker::is_in_the_way() { worker::gave_way() } else { error });
            link.reply(&Reply { ended_by, ..job.record.reply });
        }
    });
}
