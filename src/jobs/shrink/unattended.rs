//! The argument `reindex` of a job: a shrink's rebuilds, with none of its moves.

use super::account::{Account, Halt};
use super::indexes;
use super::rounds::SAMPLING;
use super::work::{self, Order, TRANSACTIONS, Work};
use crate::engine::report::Report;
use crate::inspect::bloat::heap;
use crate::inspect::heaps;
use crate::jobs::messages::name_of;
use crate::jobs::request::Request;
use crate::pg::catalog::{self, Class, Target, security};
use crate::pg::heap::Heap;
use crate::pg::heap::moving::refusals;
use crate::pg::process::background::worker;
use crate::pg::process::lock::{Kept, Wait};
use crate::pg::process::server::Server;
use crate::pg::runtime::error::{Code, Error};
use crate::pg::runtime::transaction::attempt;
use crate::pg::sql::views;
use crate::pg::stats::progress::{Backdrop, Phase};
use model::inspect::bloat::waste::{self, Bar};
use model::inspect::sample::Sampling;
use model::outcome::Outcome;
use serde::Deserialize;
use std::cell::LazyCell;
use std::time::Duration;

/// Enough to tell half from a third. The rebuild measures again.
const GLANCE: Sampling = Sampling { pages: Some(100), seed: None };
/// As the default of `shrink`.
const LOCK_TIMEOUT: Duration = Duration::from_secs(1);
/// A rebuild that waits for a dump would keep every vacuum from the table meanwhile.
const PATIENCE: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, PartialEq)]
pub enum Choice {
    Wasteful,
    /// HNSW indexes, instead of a vacuum's pass over them.
    Graphs,
}

impl Choice {
    fn among(self, heap: &Heap, sampling: Sampling) -> Vec<(u32, Class)> {
        if self == Choice::Wasteful {
            return indexes::wasteful(heap, (Bar::UNATTENDED, sampling), false);
        }
        let (size, memory_kb) =
            (LazyCell::new(|| heap::measure(heap, sampling)), Server::now().work_mem_kb);
        let share = || size.dead / (size.dead + size.rows).max(1.0);
        indexes::rebuildable(heap)
            .filter(|index| index.is_hnsw() && index.is_valid())
            .filter(|index| waste::is_graph_cheaper_to_build(share(), index.pages(), memory_kb))
            .map(|index| (index.pages(), index.class.clone()))
            .collect()
    }

    /// It waits for no lock, and warns of what would be due but cannot be done.
    pub fn is_due(self, target: Target) -> bool {
        let look = || {
            let table =
                Class::find(target.right_on).filter(|_| !catalog::is_for_the_system(target))?;
            let heap = heaps::open(target, Wait::No).ok()??;
            let (due, has_leftovers) =
                (self.among(&heap, GLANCE), !indexes::leftovers::of(&heap).is_empty());
            (has_leftovers || !due.is_empty()).then_some(())?;
            work::check(&table)
                .and_then(|()| refusals::check_server())
                .unwrap_or_else(|it| it.raise());
            let refusals = Vec::from_iter(due.iter().filter_map(|(_, index)| path_refusal(index)));
            let is_due = refusals.len() < due.len() || (has_leftovers && self == Choice::Wasteful);
            refusals.into_iter().for_each(Error::warn);
            Some(is_due)
        };
        match TRANSACTIONS.each(|| attempt(look)) {
            Ok(is_due) => is_due == Some(true),
            Err(error) if error.code == Code::ERRCODE_QUERY_CANCELED => error.raise(),
            Err(error) => {
                let message =
                    format!("no index of {} is rebuilt: {}", name_of(target.oid), error.message);
                Error { message, ..error }.warn();
                false
            }
        }
    }

    /// An error comes back in the report, whose reason is a clause. `None` if there was nothing to do.
    pub fn rebuild(self, target: Target, mut request: Request) -> Option<Report> {
        // To queue for the table would have its autovacuum cancelled, or another run yield.
        request.options.lock_wait = Wait::No;
        let (order, mut account) =
            (Order::new(request, true, true, LOCK_TIMEOUT), Account::new(target));
        let choose = |heap: &Heap| {
            let due = self.among(heap, SAMPLING).into_iter();
            due.filter(|(_, index)| path_refusal(index).is_none()).collect()
        };
        let heap = TRANSACTIONS.each(|| Class::find(target.oid))?;
        let result = match Kept::rebuild().zip(Kept::claim(&heap)) {
            None => {
                Ok(Err(Halt::Locked("another job is at work on it, or rebuilds an index".into())))
            }
            Some(_kept) => Work::on(&order, &mut account, |work| {
                TRANSACTIONS.recover(|| {
                    indexes::leftovers::drop_all(work, Wait::No)?;
                    indexes::rebuild(work, choose, Some(PATIENCE))
                })
            }),
        };
        Backdrop::hide();
        worker::lock_database();
        let Account { report, rebuilt, phase, .. } = account;
        let done = (!rebuilt.is_empty()).then(|| format!("it rebuilt {}", rebuilt.join(", ")));
        let (outcome, left) = match result {
            Err(error) | Ok(Err(Halt::Refused(error))) => return Some(report.failed(error)),
            Ok(Ok(()) | Err(Halt::Unable(_))) => (Outcome::Done, None),
            // Only one that has lost no work is worth another try soon.
            Ok(Err(Halt::Locked(why))) if phase == Phase::Rebuild => (Outcome::HeldBack, Some(why)),
            Ok(Err(halt)) => (halt.outcome(), Some(halt.clause())),
        };
        let left = left.map(|why| format!("a rebuild is left undone: {why}"));
        let reason = Vec::from_iter(done.into_iter().chain(left)).join("; ");
        (!reason.is_empty()).then_some(Report { outcome, reason, ..report })
    }
}

/// Before 17 the application makes entries under its own search path, which a job cannot know.
fn path_refusal(index: &Class) -> Option<Error> {
    #[derive(Deserialize)]
    struct Called {
        function: String,
    }
    let select = || views::select(include_str!("path_bound.sql"), &[index.oid.to_u32()]).pop();
    let Called { function } = (!security::HAS_ONE_SEARCH_PATH).then(select)??;
    Some(Error::new(
        Code::ERRCODE_FEATURE_NOT_SUPPORTED,
        format!("{} is not rebuilt, because {function} may depend on the search path", index.name),
        "Give the function a SET search_path, or call vacuum_ext.shrink with the application's path.",
    ))
}
