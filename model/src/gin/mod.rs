//! GIN's pages, and which of them a vacuum reads and changes. `src/engine/README.md` has the rules.

pub mod lists;
pub mod outline;
pub mod page;
pub mod tid;
pub mod trail;

#[cfg(test)]
mod tests;
