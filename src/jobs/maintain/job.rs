//! What one call of `maintain` carries from table to table.

use super::OWN;
use super::record::Record;
use crate::inspect::advice::{Advice, Advisor};
use crate::jobs::history::state::States;
use crate::jobs::request::Request;
use crate::pg::catalog::Target;
use crate::pg::heap::Heap;
use model::inspect::sample::Sampling;
use std::time::{Duration, Instant};

pub struct Job {
    pub request: Request,
    /// `None` means where it is due.
    pub analyzes: Option<bool>,
    pub started: Instant,
    pub record: Record,
}

impl Job {
    pub fn is_late(&self) -> bool {
        self.request.time_left() == Some(Duration::ZERO)
    }

    /// A transaction for each heap, so that no snapshot is held for long.
    pub fn advise(&self, target: Target, states: &States, pages: u32) -> Option<Advice> {
        let past = |heap: &Heap| states.past(heap);
        let sampling = Sampling { pages: Some(pages), seed: None };
        let advisor = Advisor::new(&self.request.options, sampling, &past);
        OWN.each(|| advisor.advise(target))
    }
}
