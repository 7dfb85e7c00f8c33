//! Lets any number of processes join a step, and tells its owner when all have left.
//!
//! Unlike a barrier it expects nobody, so a worker that starts late or never is no special case.

use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

const INSIDE: u64 = (1 << 31) - 1;
const OPEN: u64 = 1 << 31;
const OPENING: u64 = 1 << 32;

/// What the owner wrote before `open` is seen by those who enter, and what they wrote before
/// `leave` is seen by the owner once `inside` is 0.
#[derive(Default)]
pub struct Gate(AtomicU64);

impl Gate {
    pub fn open(&self) {
        let before = self.0.fetch_add(OPENING | OPEN, SeqCst);
        assert_eq!(before & (OPEN | INSIDE), 0, "the gate's last step has not ended");
    }

    /// Enters unless the gate is closed or is still on opening `seen`. Returns this opening.
    pub fn enter(&self, seen: u32) -> Option<u32> {
        let opening = |state: u64| (state / OPENING) as u32;
        let admit = |state| (state & OPEN != 0 && opening(state) != seen).then_some(state + 1);
        self.0.fetch_update(SeqCst, SeqCst, admit).ok().map(opening)
    }

    pub fn leave(&self) {
        self.0.fetch_sub(1, SeqCst);
    }

    pub fn close(&self) {
        self.0.fetch_and(!OPEN, SeqCst);
    }

    pub fn inside(&self) -> u32 {
        (self.0.load(SeqCst) & INSIDE) as u32
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_admits_once_for_each_opening_and_never_when_closed() {
        let gate = Gate::default();
        assert_eq!(gate.enter(0), None);
        gate.open();
        let first = gate.enter(0).unwrap();
        assert_eq!(gate.enter(first), None);
        gate.close();
        assert_eq!((gate.enter(0), gate.inside()), (None, 1));
        gate.leave();
        gate.open();
        assert!(gate.enter(first).is_some());
    }
}
