//! blobflow's side of the Nexmark race. `benches/nexmark.py` runs it against `flink/`.
//!
//! [`files`] writes and reads the [`events`], the [`queries`] turn them into [`rows`], and a
//! [`Tally`](tally::Tally) counts those.

pub mod events;
pub mod files;
pub mod queries;
pub mod rows;
pub mod tally;

/// How many tasks run each stage, on both sides.
pub const TASKS: usize = 2;
