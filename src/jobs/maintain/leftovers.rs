//! Tells the caller what a job has left undone. A procedure returns no rows.

use crate::inspect::advice::{Advice, Holder, age_clause};
use crate::jobs::messages::name_of;
use crate::pg::runtime::error::{Code, Error};
use crate::pg::{Oid, catalog};
use model::policy::aging::Age;
use std::collections::BTreeMap;

/// One old transaction makes every table overdue, and the oldest few tell that story.
const MOST_WARNINGS: usize = 10;
const SEE_HISTORY: &str = "See outcome and reason in vacuum_ext.history.";

struct Left {
    /// Its turn among the job's tables.
    order: usize,
    reason: String,
    /// If it is old enough for an aggressive run, and stays so.
    age: Option<Age>,
    holder: Option<String>,
}

/// By the table's OID.
#[derive(Default)]
pub struct Leftovers(BTreeMap<u32, Left>);

impl Leftovers {
    pub fn note(&mut self, table: Oid, is_done: bool, reason: &str, advice: Option<&Advice>) {
        // An `ANALYZE` that is left must not hide that the table is overdue.
        if advice.is_none() && self.0.contains_key(&table.to_u32()) {
            return;
        }
        let age = advice.map(|advice| advice.age);
        let age = age.filter(|age| age.is_held || (age.can_advance && !is_done));
        // Rows that were written a moment ago are no news.
        let horizon = advice.and_then(|advice| advice.horizon_holder.as_ref());
        let is_passing = advice.is_some_and(|advice| advice.strategy.is_none())
            && matches!(horizon, Some(Holder(None)));
        if age.is_none() && (is_done || is_passing) {
            self.0.remove(&table.to_u32());
            return;
        }
        let holder = advice.and_then(|advice| advice.blocked_by.clone());
        let left = Left { order: self.0.len(), reason: reason.into(), age, holder };
        self.0.insert(table.to_u32(), left);
    }

    pub fn tell(self) {
        let (mut overdue, mut others): (Vec<_>, Vec<_>) =
            self.0.into_iter().partition(|(_, left)| left.age.is_some());
        // A share is never negative, so its bits sort as it does.
        overdue.sort_by_key(|(_, left)| std::cmp::Reverse(left.age.map(|age| age.share.to_bits())));
        let (users, catalogs): (Vec<_>, Vec<_>) =
            overdue.iter().partition(|(table, _)| !catalog::is_built_in((*table).into()));
        let told = users.iter().take(MOST_WARNINGS).chain(catalogs.iter().take(1));
        let untold = overdue.len() - told.map(|(table, left)| left.warn((*table).into())).count();
        if untold > 0 {
            let message = format!("{untold} more tables stay overdue for freezing");
            Error::new(Code::ERRCODE_WARNING, message, SEE_HISTORY).warn();
        }
        others.sort_by_key(|(_, left)| left.order);
        if let Some((table, first)) = others.first() {
            let more = Some(others.len() - 1).filter(|&n| n > 0).map(|n| format!(", nor {n} more"));
            let name = name_of((*table).into());
            let message =
                format!("vacuum_ext.maintain did not finish {name}{}", more.unwrap_or_default());
            Error::new(Code::ERRCODE_WARNING, message, SEE_HISTORY).detail(&first.reason).notice();
        }
    }
}

impl Left {
    fn warn(&self, table: Oid) {
        let Some(age) = &self.age else { return };
        let (ids, kind) =
            if age.is_by_multixacts { (age.mxids, "multixact ") } else { (age.xids, "") };
        let holder = self.holder.as_ref().map(|holder| format!("; in the way: {holder}"));
        let message = format!(
            "{} stays overdue for freezing: its {kind}age of {ids} is {}{}",
            name_of(table),
            age_clause(age),
            holder.unwrap_or_default()
        );
        let hint = "End what is in the way, or give the job more time. vacuum_ext.blockers() has remedies.";
        Error::new(Code::ERRCODE_WARNING, message, hint).detail(&self.reason).warn();
    }
}
