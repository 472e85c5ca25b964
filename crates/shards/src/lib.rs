//! Writes samples exactly once, as WebDataset shards, Parquet files or plain files, and reads them back.
//!
//! A [`ShardSink`] writes [`Sample`]s in any of these formats. [`TarSink`] and [`FileSink`] end any
//! stream of samples in a local folder.
//!
//! ```
//! use blobflow::export::{Sample, TarSink};
//! use blobflow::source::Iter;
//! use blobflow::runtime::Job;
//!
//! # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
//! # let folder = tempfile::tempdir()?;
//! # let (state, shards) = (folder.path().join("state"), folder.path().join("shards"));
//! let job = Job::builder(state).build();
//! job.source("numbers", Iter::new(0..25))
//!     .map(|n| Sample::new(&format!("{n:04}")).with("txt", format!("number {n}")))
//!     .sink("shards", TarSink::new(&shards).shard_samples(10));
//! job.start().await?.wait().await?;
//! assert!(shards.join("shard-000002.tar").exists());
//! # Ok(()) }
//! ```
//!
//! Each module uses only those before it: `setting`, `error`, `index`, `ranges`, `sample`,
//! `takedowns`, `format`, `read`, `erase`, `sink`.
//!
//! This is a part of `blobflow`. Only what that crate re-exports is stable.

#[doc(hidden)]
pub mod erase;
#[doc(hidden)]
pub mod error;
#[doc(hidden)]
pub mod format;
#[doc(hidden)]
pub mod index;
mod ranges;
#[doc(hidden)]
pub mod read;
#[doc(hidden)]
pub mod sample;
#[doc(hidden)]
pub mod setting;
mod sink;
#[doc(hidden)]
pub mod takedowns;

pub use error::ExportError;
pub use format::layout::OutputFormat;
pub use sample::Sample;
pub use sink::files::FileSink;
#[doc(hidden)]
pub use sink::leftovers::Leftovers;
pub use sink::settings::ShardSettings;
pub use sink::{ShardSink, TarSink};
