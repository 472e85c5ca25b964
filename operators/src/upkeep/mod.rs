//! Keeps a table small and quick to read, however long jobs write to it.

pub use blobflow_table::{Compact, Compaction};
