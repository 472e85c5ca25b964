//! Adds a job's files to a table exactly once, and keeps out the writers that have lost that right.

pub mod committer;
pub mod job;
mod key_writer;
pub mod last_commit;
pub mod permit;
pub mod turn;
