//! `vacuum` and `run`: one table, with its partitions and TOAST tables.

use super::arguments::{replaces_autovacuum, table_request};
use crate::jobs::messages::name_of;
use crate::jobs::request::Request;
use crate::jobs::table::vacuum_table;
use crate::pg::runtime::error::{Code, Error};
use crate::pg::runtime::transaction::{Permit, Transactions};
use crate::pg::sql::call::{Call, sql_function};
use model::outcome::Outcome;

sql_function!("vacuum_ext_vacuum", vacuum);
sql_function!("vacuum_ext_run", run);

fn vacuum(call: &Call) {
    let permit = Permit::request("vacuum_ext.vacuum");
    let (request, mut rows) = (table_request(call), call.rows());
    for mut report in vacuum_table(call.relation(), &request, &permit, Transactions::Callers) {
        report.details = report.details.filter(|_| request.options.verbose);
        rows.push(&report);
    }
}

fn run(call: &Call) {
    let permit = permit_to_commit(call, "vacuum_ext.run");
    let request = Request { replaces_autovacuum: replaces_autovacuum(call), ..table_request(call) };
    let reports = vacuum_table(call.relation(), &request, &permit, Transactions::Procedure);
    // A procedure returns no rows, so say what a report would have shown.
    let mut undone = reports.iter().filter(|report| report.outcome != Outcome::Done);
    if let Some(first) = undone.next() {
        let name = name_of(first.relation.into());
        let others =
            Some(undone.count()).filter(|&n| n > 0).map(|n| format!(", nor {n} more heaps"));
        Error::new(
            Code::ERRCODE_WARNING,
            format!("vacuum_ext.run did not finish {name}{}", others.unwrap_or_default()),
            match first.next_block {
                Some(block @ 1..) if first.relation == call.relation().to_u32() => {
                    format!("Go on with first_block => {block}.")
                }
                _ => "Run it again, or use vacuum_ext.maintain, which goes on by itself.".into(),
            },
        )
        .detail(&first.reason)
        .notice();
    }
    if let Some(first) = reports.iter().find(|report| report.is_untruncated) {
        let message = format!("vacuum_ext.run did not truncate {}", name_of(first.relation.into()));
        let hint = "Run it again when the table is idle. vacuum_ext.maintain does so by itself.";
        Error::new(Code::ERRCODE_WARNING, message, hint).detail(&first.reason).notice();
    }
}

pub fn permit_to_commit(call: &Call, procedure: &str) -> Permit {
    let permit = Permit::request(procedure);
    if !call.may_commit() {
        Error::new(
            Code::ERRCODE_ACTIVE_SQL_TRANSACTION,
            format!("{procedure} cannot run where a procedure may not commit"),
            "CALL it as a statement of its own, or from a DO block. In a function, use vacuum_ext.vacuum.",
        )
        .raise();
    }
    permit
}
