//! What all code in a backend needs: errors, memory, settings, text and transactions.

pub mod error;
pub mod inject;
pub mod memory;
pub mod origin;
pub mod settings;
pub mod termination;
pub mod text;
pub mod transaction;

pub(super) mod ffi;
