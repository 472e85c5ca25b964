//! One task's work: fetch, append to BLOB files, and write the rows that go with them.
//!
//! A *segment* is one Parquet file's rows with the BLOB files for the same rows in the same order.
//! Rows join it in the order in which their fetches finish.

mod active;
mod appender;
pub(super) mod copy;
mod finish;
mod keep;
mod managed_blobs;
pub(super) mod patch;
mod queue;
mod rows;
pub(super) mod sealed;
pub(super) mod segment;
pub(super) mod writer;
