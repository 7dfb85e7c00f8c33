//! A heap's tuples, taken apart into their columns.

use super::Heap;
use crate::pg::storage::buffer::Locked;
use model::layout::offsets::Offset;
use model::layout::page::{ItemState, Malformed, PAGE_SIZE, u32_at};
use pgrx::pg_sys::{self, Datum};
use std::mem::offset_of;

/// Made once and reused for every row.
pub struct Columns<'h> {
    heap: &'h Heap,
    pub(super) datums: Vec<Datum>,
    pub(super) nulls: Vec<bool>,
    dropped: Vec<usize>,
    varying: Vec<usize>,
    plain: Vec<usize>,
    has_added: bool,
}

/// A value that is stored in the TOAST table.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Toasted {
    pub(super) column: usize,
    /// The `chunk_id` of its chunks.
    pub id: u32,
    pub bytes: u32,
    pub is_dropped: bool,
    /// Its column has since been told to keep new values in the row.
    pub(super) is_plain: bool,
}

/// One tuple's columns. They point into its page, which stays locked meanwhile.
pub struct Row<'a, 'h>(&'a mut Columns<'h>);

impl<'h> Columns<'h> {
    pub fn of(heap: &'h Heap) -> Self {
        // SAFETY: an open relation has its descriptor, and our lock keeps the columns as they are.
        let shape =
            unsafe { pgrx::PgTupleDesc::from_pg_unchecked(heap.read(|entry| entry.rd_att)) };
        let those = |test: fn(&pg_sys::FormData_pg_attribute) -> bool| {
            Vec::from_iter((0..shape.len()).filter(|&at| shape.get(at).is_some_and(test)))
        };
        Self {
            heap,
            datums: vec![Datum::from(0); shape.len()],
            nulls: vec![true; shape.len()],
            dropped: those(|column| column.attisdropped),
            varying: those(|column| column.attlen == -1),
            plain: those(|column| {
                column.attlen == -1 && column.attstorage as u8 == pg_sys::TYPSTORAGE_PLAIN
            }),
            has_added: !those(|column| column.atthasmissing).is_empty(),
        }
    }

    /// Whether writing a row anew can change its size: by a dropped column or an added default.
    pub fn have_changed(&self) -> bool {
        self.has_added || !self.dropped.is_empty()
    }

    /// The page must be this heap's, with a tuple at `offset`.
    pub fn read<'a, Mode>(&'a mut self, page: &'a Locked<Mode>, offset: Offset) -> Row<'a, 'h> {
        let mut tuple = tuple_at(self.heap, page, offset);
        // SAFETY: the row borrows the lock.
        unsafe { self.take_apart(&mut tuple) }
    }

    /// # Safety
    /// The tuple is this heap's, and stays where it is while the row or its datums are used.
    pub(super) unsafe fn take_apart(&mut self, tuple: pg_sys::HeapTuple) -> Row<'_, 'h> {
        let (datums, nulls) = (self.datums.as_mut_ptr(), self.nulls.as_mut_ptr());
        // SAFETY: the caller's promise. The arrays have a place for each column.
        unsafe { pg_sys::heap_deform_tuple(tuple, self.shape(), datums, nulls) };
        Row(self)
    }

    pub(super) fn shape(&self) -> pg_sys::TupleDesc {
        self.heap.read(|entry| entry.rd_att)
    }

    pub(super) fn clear_dropped(&mut self) {
        self.dropped.iter().for_each(|&column| self.nulls[column] = true);
    }
}

impl Row<'_, '_> {
    pub fn toasted(&self) -> impl Iterator<Item = Toasted> {
        /// A pointer begins with a header of one byte that holds no length, and then its kind.
        const ON_DISK: [u8; 2] = [0x01, pg_sys::vartag_external::VARTAG_ONDISK as u8];
        const SIZE_MASK: u32 = (1 << 30) - 1;
        let Columns { datums, nulls, varying, dropped, plain, .. } = &*self.0;
        varying.iter().filter(|&&column| !nulls[column]).filter_map(|&column| {
            let start = datums[column].cast_mut_ptr::<u8>();
            // SAFETY: a value of varying length has its first byte, which tells what follows.
            let pointer = unsafe {
                let is_pointer = *start == ON_DISK[0] && *start.add(1) == ON_DISK[1];
                is_pointer.then(|| start.add(2).cast::<[u8; 16]>().read())?
            };
            // Its fields are the raw size, the stored size, the ID and the TOAST table.
            let (bytes, id) = (u32_at(&pointer, 4) & SIZE_MASK, u32_at(&pointer, 8));
            let (is_dropped, is_plain) = (dropped.contains(&column), plain.contains(&column));
            Some(Toasted { column, id, bytes, is_dropped, is_plain })
        })
    }

    /// For a row of a TOAST table, whose first column this is.
    pub fn chunk_id(&self) -> u32 {
        self.0.datums[0].value() as u32
    }

    /// The tuple's length after a rewrite.
    pub fn rewritten_length(self) -> usize {
        let columns = self.0;
        columns.clear_dropped();
        let bitmap =
            if columns.nulls.contains(&true) { columns.nulls.len().div_ceil(8) } else { 0 };
        let (datums, nulls) = (columns.datums.as_mut_ptr(), columns.nulls.as_mut_ptr());
        // SAFETY: the datums point into the tuple, which the row keeps in place.
        let data = unsafe { pg_sys::heap_compute_data_size(columns.shape(), datums, nulls) };
        (offset_of!(pg_sys::HeapTupleHeaderData, t_bits) + bitmap).next_multiple_of(8) + data
    }
}

/// Describes a tuple in place, for as long as its page is pinned.
pub(super) fn tuple_at<Mode>(
    heap: &Heap,
    page: &Locked<Mode>,
    offset: Offset,
) -> pg_sys::HeapTupleData {
    let item = page.page().item(offset).filter(|item| item.state() == ItemState::Normal);
    let Some(item) = item.filter(|item| item.position() + item.length() <= PAGE_SIZE) else {
        page.malformed(heap, Malformed("a line pointer leads to no tuple"))
    };
    let mut t_self = pg_sys::ItemPointerData::default();
    pgrx::itemptr::item_pointer_set_all(&mut t_self, page.block(), offset);
    let t_data = page.raw_page().wrapping_add(item.position()).cast();
    pg_sys::HeapTupleData { t_len: item.length() as u32, t_self, t_tableOid: heap.oid(), t_data }
}
