//! Whole jobs, put together from operators. Each is what one command does, without its flags.
//!
//! A job may use `pass`, `summary` and `inspect`, and no other job.

#[cfg(feature = "shards")]
pub mod download;
#[cfg(feature = "table")]
pub(crate) mod erase;
#[cfg(all(feature = "shards", feature = "table"))]
pub(crate) mod export;
#[cfg(feature = "table")]
pub(crate) mod ingest;
#[cfg(feature = "table")]
pub mod inspect;
mod pass;
pub(crate) mod progress;
#[cfg(all(feature = "shards", feature = "table"))]
pub mod report;
#[cfg(feature = "table")]
pub mod retry;
pub(crate) mod summary;

/// The folder of a retry's state. It cannot clash with a job's, because job names have no dot.
#[cfg(feature = "table")]
const RETRY_STATE: &str = ".retry";
