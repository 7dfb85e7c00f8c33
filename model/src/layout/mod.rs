//! The bytes of pages, maps and IDs, and of the set of dead items.

pub mod btree_entries;
pub mod btree_page;
pub mod dead_set;
pub mod heap_page;
pub mod offsets;
pub mod page;
pub mod visibility_map;
pub mod xid;
