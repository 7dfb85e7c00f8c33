//! What heaps and indexes have in common: open relations and their buffers.

mod adviser;
pub mod buffer;
mod layout;
pub mod reader;
pub mod relation;
pub(super) mod space_map;
