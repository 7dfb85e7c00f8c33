//! `shrink`: moves rows from a table's end into its free space, vacuums and truncates.
//! `README.md` beside this file argues why that is safe.

mod account;
mod batch;
mod horizon;
mod indexes;
mod rounds;
mod rows;
mod step;
pub mod table;
mod truncate;
mod values;
mod work;
