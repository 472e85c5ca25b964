//! Whole jobs, put together from operators. Each is what one command does, without its flags.
//!
//! Each module uses only those on the lines above it:
//!
//! 1. `error`, `recipes`, `summary` and `samples`
//! 2. `pass`, `progress` and `values`
//! 3. `scan`
//! 4. `inspect`
//! 5. `curate`, `download`, `erase`, `export`, `ingest`, `report` and `retry`, none of which uses another

#[cfg(all(feature = "shards", feature = "table"))]
pub mod curate;
#[cfg(feature = "shards")]
pub mod download;
#[cfg(feature = "table")]
pub(crate) mod erase;
pub(crate) mod error;
#[cfg(all(feature = "shards", feature = "table"))]
pub(crate) mod export;
#[cfg(feature = "table")]
pub(crate) mod ingest;
#[cfg(feature = "table")]
pub mod inspect;
mod pass;
pub(crate) mod progress;
pub(crate) mod recipes;
#[cfg(all(feature = "shards", feature = "table"))]
pub mod report;
#[cfg(feature = "table")]
pub mod retry;
#[cfg(feature = "shards")]
mod samples;
#[cfg(all(feature = "shards", feature = "table"))]
pub mod scan;
pub(crate) mod summary;
#[cfg(feature = "table")]
mod values;

/// The folder of a retry's state. It cannot clash with a job's, because job names have no dot.
#[cfg(feature = "table")]
const RETRY_STATE: &str = ".retry";
