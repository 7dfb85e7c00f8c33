//! Predicts what pruning would leave, HOT chains included.

use super::Survey;
use super::findings::Fate;
use crate::layout::heap_page::{HEAP_ONLY, HOT_UPDATED, Tuple};
use crate::layout::offsets::{Offset, SLOTS};
use crate::layout::page::{ItemState, Page};
use crate::layout::xid::Xid;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Forecast {
    /// Tuples that pruning would remove.
    pub removable: u32,
    /// Deleted tuples that it would have to keep.
    pub recently_dead: u32,
    /// LP_DEAD stubs afterwards, old and new. Only a chain that dies whole leaves one.
    pub stubs: u32,
}

impl Survey {
    /// `page` is the one that was read last.
    pub fn forecast(&self, page: Page) -> Forecast {
        let mut forecast = Forecast {
            removable: self.dead.len() as u32,
            recently_dead: self.found.recently_dead,
            stubs: self.stubs.len() as u32,
        };
        if !self.found.mends_chains {
            forecast.stubs += forecast.removable;
            return forecast;
        }
        let mut visited = [false; SLOTS];
        for (offset, item) in page.items() {
            let first = match item.state() {
                ItemState::Redirect => item.position() as Offset,
                _ if tuple(page, offset).is_some_and(|t| t.infomask2() & HEAP_ONLY == 0) => offset,
                _ => continue,
            };
            // A version older than a dead one is dead too, whatever its own deleter says.
            let (mut kept, mut ends_alive) = (0, false);
            for fate in self.chain(page, first, &mut visited) {
                match fate {
                    Fate::Dead => {
                        forecast.removable += kept;
                        forecast.recently_dead -= kept;
                        kept = 0;
                    }
                    Fate::RecentlyDead => kept += 1,
                    _ => ends_alive = true,
                }
            }
            forecast.stubs += u32::from(kept == 0 && !ends_alive);
        }
        forecast
    }

    /// The fates of a chain's versions, oldest first, up to the first that is not deleted.
    fn chain(
        &self,
        page: Page,
        first: Offset,
        visited: &mut [bool; SLOTS],
    ) -> impl Iterator<Item = Fate> {
        let mut next: Option<(Offset, Option<Xid>)> = Some((first, None));
        std::iter::from_fn(move || {
            let (offset, made_by) = next.take()?;
            let version = tuple(page, offset)?;
            let xmin = version.xact_fields().unfrozen_xmin();
            if (made_by.is_some() && xmin != made_by)
                || std::mem::replace(&mut visited[usize::from(offset)], true)
            {
                return None;
            }
            let verdict = self.verdicts[usize::from(offset)];
            if matches!(verdict.fate, Fate::Dead | Fate::RecentlyDead)
                && verdict.deleter.is_normal()
                && version.infomask2() & HOT_UPDATED != 0
            {
                next = Some((version.successor(), Some(verdict.deleter)));
            }
            Some(verdict.fate)
        })
    }
}

fn tuple(page: Page, offset: Offset) -> Option<Tuple> {
    let item = page.item(offset).filter(|item| item.state() == ItemState::Normal)?;
    Tuple::at(page, item).ok()
}
