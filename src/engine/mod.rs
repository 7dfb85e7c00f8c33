//! Vacuums one heap. `README.md` beside this file argues why that is safe.

pub mod fresh;
pub mod leader;
pub mod options;
pub mod plan;
pub mod report;
pub mod settling;
pub mod steps;
pub mod team;
pub mod verbose;
mod worker;
