//! Empties the pages at a heap's end, a step at a time.

pub mod batch;
pub mod emptying;
mod rows;
pub mod step;
mod values;
