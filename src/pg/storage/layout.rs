//! Fails the build unless the layouts in `model` are the server's.

use crate::pg::runtime::ffi;
use model::gin::{lists, page as gin};
use model::layout::{
    btree_entries as entries, btree_page as btree, heap_page as heap, offsets, page,
};
use pgrx::pg_sys::{self, HeapTupleHeaderData, PageHeaderData};
use std::mem::offset_of;

macro_rules! same {
    ($($ours:expr => $servers:expr,)*) => {
        $(const _: () = assert!($ours as usize == $servers as usize);)*
    };
}

const _: () = assert!(cfg!(target_endian = "little"), "line pointers are decoded little-endian");

same! {
    page::PAGE_SIZE => pg_sys::BLCKSZ,
    8 => pg_sys::MAXIMUM_ALIGNOF,
    page::HEADER_SIZE => offset_of!(PageHeaderData, pd_linp),
    page::ITEM_SIZE => size_of::<pg_sys::ItemIdData>(),
    page::FLAGS_AT => offset_of!(PageHeaderData, pd_flags),
    page::LOWER_AT => offset_of!(PageHeaderData, pd_lower),
    page::UPPER_AT => offset_of!(PageHeaderData, pd_upper),
    page::PRUNE_XID_AT => offset_of!(PageHeaderData, pd_prune_xid),
    page::PAGE_FULL => pg_sys::PD_PAGE_FULL,
    page::PAGE_ALL_VISIBLE => pg_sys::PD_ALL_VISIBLE,
    page::ItemState::Unused => pg_sys::LP_UNUSED,
    page::ItemState::Normal => pg_sys::LP_NORMAL,
    page::ItemState::Redirect => pg_sys::LP_REDIRECT,
    page::ItemState::Dead => pg_sys::LP_DEAD,
    1 => pg_sys::VISIBILITYMAP_ALL_VISIBLE,
    2 => pg_sys::VISIBILITYMAP_ALL_FROZEN,

    heap::TUPLE_HEADER_SIZE => size_of::<HeapTupleHeaderData>(),
    offsets::MAX_HEAP_ITEMS =>
        (page::PAGE_SIZE - page::HEADER_SIZE) / (heap::TUPLE_HEADER_SIZE + page::ITEM_SIZE),
    heap::XMAX_AT => offset_of!(pg_sys::HeapTupleFields, t_xmax),
    heap::XVAC_AT => offset_of!(pg_sys::HeapTupleFields, t_field3),
    heap::CTID_OFFSET_AT => offset_of!(HeapTupleHeaderData, t_ctid.ip_posid),
    heap::INFOMASK2_AT => offset_of!(HeapTupleHeaderData, t_infomask2),
    heap::INFOMASK_AT => offset_of!(HeapTupleHeaderData, t_infomask),
    heap::XMAX_KEYSHR_LOCK => pg_sys::HEAP_XMAX_KEYSHR_LOCK,
    heap::XMAX_EXCL_LOCK => pg_sys::HEAP_XMAX_EXCL_LOCK,
    heap::XMAX_LOCK_ONLY => pg_sys::HEAP_XMAX_LOCK_ONLY,
    heap::XMIN_COMMITTED => pg_sys::HEAP_XMIN_COMMITTED,
    heap::XMIN_INVALID => pg_sys::HEAP_XMIN_INVALID,
    heap::XMAX_COMMITTED => pg_sys::HEAP_XMAX_COMMITTED,
    heap::XMAX_INVALID => pg_sys::HEAP_XMAX_INVALID,
    heap::XMAX_IS_MULTI => pg_sys::HEAP_XMAX_IS_MULTI,
    heap::MOVED => pg_sys::HEAP_MOVED,
    heap::HOT_UPDATED => pg_sys::HEAP_HOT_UPDATED,
    heap::HEAP_ONLY => pg_sys::HEAP_ONLY_TUPLE,

    btree::SPECIAL_SIZE => size_of::<ffi::BTPageOpaqueData>(),
    btree::NEXT_AT => offset_of!(ffi::BTPageOpaqueData, btpo_next),
    btree::FLAGS_AT => offset_of!(ffi::BTPageOpaqueData, btpo_flags),
    btree::CYCLE_AT => offset_of!(ffi::BTPageOpaqueData, btpo_cycleid),
    btree::LEAF => ffi::BTP_LEAF,
    btree::DELETED => ffi::BTP_DELETED,
    btree::HALF_DEAD => ffi::BTP_HALF_DEAD,
    btree::SPLIT_END => ffi::BTP_SPLIT_END,
    btree::HAS_FULL_XID => ffi::BTP_HAS_FULLXID,
    btree::ALT_TID => ffi::INDEX_ALT_TID_MASK,
    btree::IS_POSTING => ffi::BT_IS_POSTING,
    btree::POSTING_COUNT => ffi::BT_OFFSET_MASK,
    entries::SIZE_MASK => pg_sys::INDEX_SIZE_MASK,
    entries::HAS_NULLS => pg_sys::INDEX_NULL_MASK,
    entries::PIVOT_HAS_TID => ffi::BT_PIVOT_HEAP_TID_ATTR,
    btree::MAX_ENTRIES => (page::PAGE_SIZE - page::HEADER_SIZE) / (16 + page::ITEM_SIZE),

    gin::ROOT => ffi::GIN_ROOT_BLKNO,
    gin::SPECIAL_SIZE => size_of::<ffi::GinPageOpaqueData>(),
    gin::RIGHT_AT => offset_of!(ffi::GinPageOpaqueData, rightlink),
    gin::COUNT_AT => offset_of!(ffi::GinPageOpaqueData, maxoff),
    gin::FLAGS_AT => offset_of!(ffi::GinPageOpaqueData, flags),
    gin::DOWNLINK_SIZE => size_of::<ffi::PostingItem>(),
    gin::DATA => ffi::GIN_DATA,
    gin::LEAF => ffi::GIN_LEAF,
    gin::DELETED => ffi::GIN_DELETED,
    gin::META => ffi::GIN_META,
    gin::LIST => ffi::GIN_LIST,
    gin::INCOMPLETE_SPLIT => ffi::GIN_INCOMPLETE_SPLIT,
    gin::COMPRESSED => ffi::GIN_COMPRESSED,
    lists::LIST_HEADER => offset_of!(ffi::GinPostingList, bytes),
    lists::DROP_LIST => ffi::GIN_SEGMENT_DELETE,
    lists::REPLACE_LIST => ffi::GIN_SEGMENT_REPLACE,
    2 => ffi::GIN_CURRENT_VERSION,
}
