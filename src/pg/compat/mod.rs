//! Every difference between server versions, as operations that mean the same on all of them.
//! They take the server's own pointers, and the folders above give those their types.

mod access;
mod brin;
mod freezing;
mod locks;
#[cfg(any(feature = "pg15", feature = "pg16"))]
mod prefetch;
pub mod prune;
#[cfg(any(feature = "pg17", feature = "pg18"))]
mod read_stream;
mod resources;
mod statement;
mod statistics;
mod update;
mod version;

pub use access::*;
pub use brin::*;
pub use freezing::*;
pub use locks::*;
#[cfg(any(feature = "pg15", feature = "pg16"))]
pub use prefetch::ReadAhead;
#[cfg(any(feature = "pg17", feature = "pg18"))]
pub use read_stream::ReadAhead;
pub use resources::*;
pub use statement::*;
pub use statistics::*;
pub use update::*;
pub use version::*;
