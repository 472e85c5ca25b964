//! Keeps a table small and quick to read, however long jobs write to it.

mod expire;

pub use blobflow_table::{Compact, Compaction, Expiry, Hold};
pub use expire::Expire;
