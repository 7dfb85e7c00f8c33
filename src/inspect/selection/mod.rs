//! Which databases and tables some patterns stand for.

pub mod databases;
pub mod tables;
