//! `start`, `stop`, `resume`, and the function behind the view `launcher`.

use super::arguments::{cost_delay_ms, cost_limit, jobs, wal_bytes};
use crate::inspect::selection::databases::{self, Databases};
use crate::inspect::selection::tables::Selection;
use crate::jobs::launcher::charter::Charter;
use crate::jobs::launcher::control;
use crate::pg::catalog::security;
use crate::pg::runtime::error::Error;
use crate::pg::runtime::settings;
use crate::pg::runtime::transaction::Transactions;
use crate::pg::sql::call::{Call, sql_function};

sql_function!("vacuum_ext_start", start);
sql_function!("vacuum_ext_stop", stop);
sql_function!("vacuum_ext_resume", resume);
sql_function!("vacuum_ext_launcher", launcher);

fn start(call: &Call) {
    let Selection { tables, exclude, .. } =
        Selection::new(call.texts("tables"), call.texts("exclude"));
    let databases = call.texts("databases");
    let matching = Transactions::Callers.each(|| Databases::matching(databases.clone()));
    let [max_wal_rate, max_standby_lag] = wal_bytes(call);
    let charter = Charter {
        is_stopped: false,
        login: security::login_role(),
        role: security::current_role().0,
        databases: databases.into_iter().flatten().flatten().collect(),
        tables: tables.0,
        exclude: exclude.0,
        search_path: settings::chosen_search_path(),
        jobs: jobs(call),
        cost_delay_ms: cost_delay_ms(call),
        cost_limit: cost_limit(call, "cost_limit"),
        max_cost_limit: cost_limit(call, "max_cost_limit"),
        max_wal_rate,
        max_standby_lag,
        reindex: call.bool("reindex").unwrap_or(false),
    };
    if let Some((least, most)) =
        charter.cost_limit.zip(charter.max_cost_limit).filter(|it| it.1 < it.0)
    {
        let message = format!("max_cost_limit {most} is below cost_limit {least}");
        Error::bad_argument(message, "Give both the same value for a rate that never rises.")
            .raise();
    }
    control::start(&charter);
    matching.complaints.into_iter().for_each(Error::warn);
}

fn stop(_: &Call) {
    control::stop();
}

fn resume(_: &Call) {
    Transactions::Callers.each(databases::check_right);
    control::resume();
}

fn launcher(call: &Call) {
    call.rows().push(&control::row());
}
