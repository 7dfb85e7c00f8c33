//! Tests through real connections.
