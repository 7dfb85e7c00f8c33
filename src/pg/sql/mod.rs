//! Statements, function calls and rows.

pub mod analyze;
pub mod call;
pub mod hook;
mod insert;
mod nested;
mod other_hooks;
pub mod statement;
pub mod store;
pub mod views;
