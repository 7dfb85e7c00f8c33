//! How large a heap or an index would be after a rebuild, from a sample of its pages.

pub mod entries;
pub mod heap;
pub mod index;
pub mod method;
pub mod wal;
pub mod waste;
