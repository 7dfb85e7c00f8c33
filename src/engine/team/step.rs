//! The steps that participants take together.

use crate::pg::heap::reapable::Reapable;
use crate::pg::process::pointer_free::pointer_free;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Step {
    #[default]
    Scan,
    Indexes,
    Reap {
        proof: Reapable,
    },
    Cleanup {
        heap_rows: f64,
        is_estimate: bool,
    },
}
pointer_free!(Step: Scan | Indexes | Reap { proof } | Cleanup { heap_rows, is_estimate });

pub const STEP_NAMES: [&str; 4] = ["scan", "indexes", "reap", "cleanup"];

impl Step {
    /// Its place in `STEP_NAMES` and `RunTotals::steps`.
    pub fn number(self) -> usize {
        match self {
            Step::Scan => 0,
            Step::Indexes => 1,
            Step::Reap { .. } => 2,
            Step::Cleanup { .. } => 3,
        }
    }
}
