//! What SQL calls: each entry point reads its arguments, calls down, and returns rows.

mod admin;
mod arguments;
mod identity;
mod inspect;
pub mod intercept;
mod launcher;
mod maintain;
mod space;
mod vacuum;

pgrx::extension_sql_file!("../../sql/vacuum.sql", name = "vacuum");
pgrx::extension_sql_file!("../../sql/inspect.sql", name = "inspect", requires = ["vacuum"]);
pgrx::extension_sql_file!("../../sql/history.sql", name = "history", requires = ["vacuum"]);
pgrx::extension_sql_file!("../../sql/progress.sql", name = "progress", requires = ["vacuum"]);
pgrx::extension_sql_file!("../../sql/maintain.sql", name = "maintain", requires = ["history"]);
pgrx::extension_sql_file!("../../sql/space.sql", name = "space", requires = ["vacuum"]);
pgrx::extension_sql_file!("../../sql/launcher.sql", name = "launcher", requires = ["maintain"]);
