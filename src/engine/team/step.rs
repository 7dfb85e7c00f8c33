//! The steps that participants take together.

use crate::pg::heap::reapable::Reapable;
use crate::pg::process::pointer_free::pointer_free;
use model::Block;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Step {
    #[default]
    Scan,
    Indexes,
    Reap {
        proof: Reapable,
        /// Scan has left pages unpruned.
        prunes: bool,
    },
    Cleanup {
        heap_rows: f64,
        is_estimate: bool,
    },
    Freeze {
        blocks: (Block, Block),
        failures_per_region: u32,
    },
}
pointer_free!(Step: Scan | Indexes | Reap { proof, prunes } | Cleanup { heap_rows, is_estimate }
    | Freeze { blocks, failures_per_region });

pub const STEP_NAMES: [&str; 5] = ["scan", "indexes", "reap", "cleanup", "freeze"];

impl Step {
    pub fn is_in_indexes(self) -> bool {
        matches!(self, Step::Indexes | Step::Cleanup { .. })
    }

    /// Its place in `STEP_NAMES` and `RunTotals::steps`.
    pub fn number(self) -> usize {
        match self {
            Step::Scan => 0,
            Step::Indexes => 1,
            Step::Reap { .. } => 2,
            Step::Cleanup { .. } => 3,
            Step::Freeze { .. } => 4,
        }
    }
}
