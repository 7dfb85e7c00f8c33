//! A heap tuple's header. `pg::layout` checks these numbers against the server's.

use super::offsets::Offset;
use super::page::{Item, Malformed, Page, u16_at, u32_at};
use super::xid::Xid;

pub const TUPLE_HEADER_SIZE: usize = 24;
pub const XMAX_AT: usize = 4;
pub const XVAC_AT: usize = 8;
pub const CTID_OFFSET_AT: usize = 16;
pub const INFOMASK2_AT: usize = 18;
pub const INFOMASK_AT: usize = 20;

pub const XMAX_KEYSHR_LOCK: u16 = 0x0010;
pub const XMAX_EXCL_LOCK: u16 = 0x0040;
pub const XMAX_LOCK_ONLY: u16 = 0x0080;
pub const XMIN_COMMITTED: u16 = 0x0100;
pub const XMIN_INVALID: u16 = 0x0200;
pub const XMIN_FROZEN: u16 = XMIN_COMMITTED | XMIN_INVALID;
pub const XMAX_COMMITTED: u16 = 0x0400;
pub const XMAX_INVALID: u16 = 0x0800;
pub const XMAX_IS_MULTI: u16 = 0x1000;
/// Left by `VACUUM FULL` before 9.0, and carried along by `pg_upgrade`.
pub const MOVED: u16 = 0xc000;

pub const HOT_UPDATED: u16 = 0x4000;
pub const HEAP_ONLY: u16 = 0x8000;

#[derive(Clone, Copy)]
pub struct Tuple<'a>(pub &'a [u8; TUPLE_HEADER_SIZE]);

impl<'a> Tuple<'a> {
    #[inline(always)]
    pub fn at(page: Page<'a>, item: Item) -> Result<Self, Malformed> {
        if !item.position().is_multiple_of(4) {
            return Err(Malformed("a tuple is not aligned"));
        }
        page.head(item).map(Tuple)
    }

    #[inline(always)]
    pub fn xact_fields(self) -> XactFields {
        XactFields {
            xmin: Xid(u32_at(self.0, 0)),
            xmax: u32_at(self.0, XMAX_AT),
            infomask: u16_at(self.0, INFOMASK_AT),
        }
    }

    /// xmin and xmax as one word, for comparing.
    #[inline(always)]
    pub fn ids(self) -> u64 {
        u64::from_ne_bytes(*self.0.first_chunk().expect("a header is longer than that"))
    }

    /// Both infomasks as one word, for comparing.
    #[inline(always)]
    pub fn flags(self) -> u32 {
        u32_at(self.0, INFOMASK2_AT)
    }

    #[inline(always)]
    pub fn infomask2(self) -> u16 {
        u16_at(self.0, INFOMASK2_AT)
    }

    /// The old-style `VACUUM FULL` that moved the tuple, unless that has been frozen.
    pub fn mover(self) -> Option<Xid> {
        Some(Xid(u32_at(self.0, XVAC_AT)))
            .filter(|xid| self.xact_fields().has(MOVED) && xid.is_normal())
    }

    /// Where the next version is, if the tuple was HOT-updated.
    pub fn successor(self) -> Offset {
        u16_at(self.0, CTID_OFFSET_AT)
    }
}

/// All that a tuple's visibility depends on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct XactFields {
    pub xmin: Xid,
    /// A transaction or a multixact.
    pub xmax: u32,
    pub infomask: u16,
}

impl XactFields {
    pub fn has(self, bits: u16) -> bool {
        self.infomask & bits != 0
    }

    /// The inserter, unless the tuple is frozen.
    pub fn unfrozen_xmin(self) -> Option<Xid> {
        (self.infomask & XMIN_FROZEN != XMIN_FROZEN && self.xmin.is_normal()).then_some(self.xmin)
    }

    /// Before 9.3 an exclusive row lock was marked by its lock bit alone.
    pub fn xmax_only_locks(self) -> bool {
        self.has(XMAX_LOCK_ONLY)
            || self.infomask & (XMAX_IS_MULTI | XMAX_EXCL_LOCK | XMAX_KEYSHR_LOCK) == XMAX_EXCL_LOCK
    }
}
