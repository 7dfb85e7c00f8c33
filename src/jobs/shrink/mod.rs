//! `shrink`: moves rows from a table's end into its free space, vacuums and truncates.
//! `README.md` beside this file argues why that is safe.

mod account;
pub mod family;
mod horizon;
mod indexes;
mod moves;
mod queue;
mod rounds;
mod table;
mod truncate;
pub mod unattended;
pub mod work;
