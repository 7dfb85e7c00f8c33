//! The launcher's decisions. Unlike a job it has no end, and goes by the server's counts.

pub mod appends;
pub mod governor;
pub mod heap;
#[cfg(test)]
mod races;
pub mod rota;
#[cfg(test)]
mod tests;
