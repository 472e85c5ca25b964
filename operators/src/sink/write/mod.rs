//! One task's work: fetch, append to BLOB files, and write the rows that go with them.
//!
//! A *segment* is one Parquet file's rows with the BLOB files for the same rows in the same order.
//! Rows join it in the order in which their fetches finish.

mod appender;
mod crew;
mod early_sync;
mod fetching;
mod finish;
mod lane;
mod output;
mod packs;
pub(super) mod patch;
pub(super) mod routed;
mod rows;
mod running;
pub(super) mod sealed;
mod segment;
mod upload;
pub(super) mod writer;
