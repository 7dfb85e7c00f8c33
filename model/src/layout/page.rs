//! The layout that all pages share. Every read is bounds-checked, since pages come from disk.
//!
//! `pg::layout` checks these numbers against the server's headers at compile time.

use super::offsets::Offset;

pub const PAGE_SIZE: usize = 8192;
pub const HEADER_SIZE: usize = 24;
pub const ITEM_SIZE: usize = 4;

pub const FLAGS_AT: usize = 10;
pub const LOWER_AT: usize = 12;
pub const UPPER_AT: usize = 14;
pub const PRUNE_XID_AT: usize = 20;

pub const PAGE_FULL: u16 = 0x2;
pub const PAGE_ALL_VISIBLE: u16 = 0x4;

pub type Bytes = [u8; PAGE_SIZE];

/// What is wrong with a page that cannot be read safely.
#[derive(Debug, PartialEq, Eq)]
pub struct Malformed(pub &'static str);

#[inline(always)]
pub fn u16_at(bytes: &[u8], at: usize) -> u16 {
    u16::from_ne_bytes(bytes[at..at + 2].try_into().expect("two bytes"))
}

#[inline(always)]
pub fn u32_at(bytes: &[u8], at: usize) -> u32 {
    u32::from_ne_bytes(bytes[at..at + 4].try_into().expect("four bytes"))
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ItemState {
    Unused,
    Normal,
    Redirect,
    Dead,
}

/// A line pointer.
#[derive(Clone, Copy)]
pub struct Item(u32);

impl Item {
    /// The bytes of one that leads to a tuple.
    pub fn normal(position: usize, length: usize) -> [u8; ITEM_SIZE] {
        ((position | (ItemState::Normal as usize) << 15 | length << 17) as u32).to_ne_bytes()
    }

    #[inline(always)]
    pub fn state(self) -> ItemState {
        match (self.0 >> 15) & 3 {
            0 => ItemState::Unused,
            1 => ItemState::Normal,
            2 => ItemState::Redirect,
            _ => ItemState::Dead,
        }
    }

    /// Where the tuple starts or, for a redirect, the offset that it leads to.
    #[inline(always)]
    pub fn position(self) -> usize {
        (self.0 & 0x7fff) as usize
    }

    /// Of the tuple, without its padding.
    pub fn length(self) -> usize {
        (self.0 >> 17) as usize
    }
}

#[derive(Clone, Copy)]
pub struct Page<'a>(pub &'a Bytes);

impl<'a> Page<'a> {
    /// All zeroes: the relation was extended, and nobody has used the page yet.
    pub fn is_new(self) -> bool {
        u16_at(self.0, UPPER_AT) == 0
    }

    pub fn has_flag(self, flag: u16) -> bool {
        u16_at(self.0, FLAGS_AT) & flag != 0
    }

    pub fn item_count(self) -> usize {
        let lower = usize::from(u16_at(self.0, LOWER_AT)).min(PAGE_SIZE);
        lower.saturating_sub(HEADER_SIZE) / ITEM_SIZE
    }

    #[inline(always)]
    pub fn item(self, offset: Offset) -> Option<Item> {
        let index = usize::from(offset).checked_sub(1)?;
        (index < self.item_count()).then(|| Item(u32_at(self.0, HEADER_SIZE + index * ITEM_SIZE)))
    }

    #[inline(always)]
    pub fn items(self) -> impl Iterator<Item = (Offset, Item)> + 'a {
        let array = &self.0[HEADER_SIZE..HEADER_SIZE + self.item_count() * ITEM_SIZE];
        let (items, _) = array.as_chunks::<ITEM_SIZE>();
        (items.iter().enumerate())
            .map(|(index, raw)| (index as Offset + 1, Item(u32::from_ne_bytes(*raw))))
    }

    /// The first `N` bytes of an item's tuple.
    #[inline(always)]
    pub fn head<const N: usize>(self, item: Item) -> Result<&'a [u8; N], Malformed> {
        (self.0.get(item.position()..item.position() + N))
            .and_then(|bytes| bytes.try_into().ok())
            .ok_or(Malformed("a line pointer leads outside the page"))
    }

    /// The space that a heap page's tuples take.
    pub fn tuple_bytes(self) -> usize {
        if self.is_new() { 0 } else { PAGE_SIZE.saturating_sub(u16_at(self.0, UPPER_AT).into()) }
    }

    /// Whether cutting the page off the table would lose anything, an LP_DEAD stub included.
    pub fn is_occupied(self) -> bool {
        self.items().any(|(_, item)| item.state() != ItemState::Unused)
    }
}

/// Builds pages for tests.
#[cfg(test)]
pub struct Builder {
    pub bytes: Box<Bytes>,
    count: usize,
    upper: usize,
}

#[cfg(test)]
impl Builder {
    pub fn new(special: &[u8]) -> Self {
        let upper = PAGE_SIZE - special.len();
        let mut bytes = Box::new([0; PAGE_SIZE]);
        bytes[upper..].copy_from_slice(special);
        Self { bytes, count: 0, upper }
    }

    pub fn pointer(&mut self, state: ItemState, position: usize) {
        let at = HEADER_SIZE + self.count * ITEM_SIZE;
        let raw = position as u32 | (state as u32) << 15;
        self.bytes[at..at + 4].copy_from_slice(&raw.to_ne_bytes());
        self.count += 1;
        self.bytes[LOWER_AT..][..2].copy_from_slice(&(at as u16 + 4).to_ne_bytes());
        self.bytes[UPPER_AT..][..2].copy_from_slice(&(self.upper as u16).to_ne_bytes());
    }

    pub fn tuple(&mut self, tuple: &[u8]) {
        self.upper -= tuple.len().next_multiple_of(8);
        self.bytes[self.upper..][..tuple.len()].copy_from_slice(tuple);
        self.pointer(ItemState::Normal, self.upper | tuple.len() << 17);
    }
}
