//! How far back the members of a multixact reach, if an `UPDATE` can still copy it to another page.
//!
//! Only a multixact that existed when a horizon was taken can hold an XID from before it. Once all
//! of those have ended the horizon is *settled*: no older XID comes to any page again.

use crate::layout::xid::Mxid;
use serde::{Deserialize, Serialize};

/// A horizon, with its epoch, and the first multixact that was made after it.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Mark {
    pub xid: u64,
    pub next_mxid: u32,
}

/// The multixacts that may still be running or be copied.
#[derive(Clone, Copy, Debug)]
pub struct Open {
    pub oldest: Mxid,
    pub next: Mxid,
}

impl Open {
    pub fn settles(self, mark: Mark) -> bool {
        let since_oldest = |mxid: u32| mxid.wrapping_sub(self.oldest.0);
        !(1..=since_oldest(self.next.0)).contains(&since_oldest(mark.next_mxid))
    }
}

/// What the runs on a heap know of that. Its fields are stored by name.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Settling {
    /// The newest horizon that has settled.
    pub settled: Option<u64>,
    /// It is kept until it settles. Were each run to replace it, none might ever do so.
    pending: Option<Mark>,
}

impl Settling {
    pub fn after(self, newest: Mark, open: Open) -> Self {
        if open.settles(newest) {
            return Self { settled: Some(newest.xid), pending: None };
        }
        match self.pending {
            Some(mark) if !open.settles(mark) => self,
            mark => {
                Self { settled: mark.map(|mark| mark.xid).or(self.settled), pending: Some(newest) }
            }
        }
    }

    pub fn is_unknown(&self) -> bool {
        *self == Self::default()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        /// At each tick a run takes the tick as its horizon, and then a multixact is made that
        /// holds that XID and lasts for some ticks.
        #[test]
        fn a_settled_horizon_is_before_every_open_member_and_never_far_behind(
            first in prop_oneof![Just(u32::MAX - 40), any::<u32>()],
            lives in prop::collection::vec(0u64..12, 30..90),
        ) {
            let mut settling = Settling::default();
            for now in 0..lives.len() as u64 {
                let oldest = (0..now).find(|&made| made + lives[made as usize] >= now).unwrap_or(now);
                let mxid = |made: u64| Mxid(first.wrapping_add(made as u32));
                let open = Open { oldest: mxid(oldest), next: mxid(now) };
                settling = settling.after(Mark { xid: now, next_mxid: open.next.0 }, open);
                let settled = settling.settled.expect("nothing was open at first");
                prop_assert!(settled <= oldest && now - settled <= 24, "{now} {settling:?}");
            }
        }
    }
}
