//! Keeps a table small and quick to read, however long jobs write to it.

mod erase;
mod expire;
mod routine;

pub use blobflow_table::{Compact, Compaction, Expiry, Hold};
pub use erase::{Erase, EraseError, Erasure, Purge};
pub use expire::Expire;
pub use routine::tidy;
pub(crate) use routine::tidy_in_background;
