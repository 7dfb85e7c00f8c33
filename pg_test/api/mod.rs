//! What SQL calls: arguments, rights, and the `VACUUM` statement.

mod bad_input;
mod citus;
pub mod intercept;
mod privileges;
