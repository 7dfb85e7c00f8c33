//! Statements, function calls and rows.

pub mod analyze;
pub mod call;
pub mod hook;
mod nested;
pub mod statement;
mod other_hooks;
pub mod store;
pub mod views;
