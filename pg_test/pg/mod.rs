//! A run among the server's other parts: errors, owners, neighbours and limits.

mod errors;
mod expressions;
mod limits;
mod neighbours;
mod owner;
