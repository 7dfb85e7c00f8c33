//! Whether a job takes a table from an autovacuum. Queueing for its lock has it cancelled, and it
//! then loses its index pass and the dead rows that it had collected for that.

/// Ours must be this many times as fast at its worst as theirs at its best.
const MARGIN: f64 = 2.0;

/// An autovacuum that has a table.
#[derive(Clone, Copy, Debug)]
pub struct Rival {
    /// It runs against wraparound, so the server does not cancel it.
    pub is_forced: bool,
    /// The least time that it still needs.
    pub least_ms: f64,
}

impl Rival {
    /// `most_ms` is the most that we would need, if that is known, and `left_ms` what we have.
    pub fn is_outrun(self, most_ms: Option<f64>, left_ms: Option<f64>) -> bool {
        let limit = left_ms.map_or(self.least_ms, |left| left.min(self.least_ms));
        !self.is_forced && most_ms.is_some_and(|most| most * MARGIN < limit)
    }
}
