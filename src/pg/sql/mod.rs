//! Statements, function calls and rows.

pub mod analyze;
pub mod call;
pub mod cron;
pub mod hook;
mod nested;
mod other_hooks;
pub mod other_method;
pub mod statement;
pub mod store;
pub mod views;
