//! One task's work: fetch, append to BLOB files, and write the rows that go with them.
//!
//! Rows join a segment in the order in which their fetches finish.

mod active;
mod appender;
mod finish;
mod overlay_refresh;
mod queue;
mod rows;
pub(super) mod writer;
