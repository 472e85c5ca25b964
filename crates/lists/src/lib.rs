//! Reads lists of URLs in txt, CSV, TSV, JSON, JSON Lines or Parquet, and folders and tars of media.
//!
//! [`Files`] is the source that streams them as Arrow batches. A [`Format`] says how a file is read,
//! and a [`FilesPosition`] is how far a job has got. A [`RowFilter`] chooses rows with a SQL condition.
//!
//! ```
//! use blobflow_lists::Files;
//!
//! let folder = tempfile::tempdir()?;
//! std::fs::write(folder.path().join("shoes.csv"), "Autumn range\n\nid; URL\n007;http://a/1\n")?;
//!
//! let mut lists = Files::new(folder.path()).require("url");
//! let schema = lists.schema()?;
//! assert_eq!(schema.field(0).name(), "id");
//! assert_eq!(schema.field(1).name(), "url");
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! Each folder uses only those above it:
//!
//! | Folder | Job |
//! |---|---|
//! | `filter` | SQL conditions over batches |
//! | `finding` | Paths, folders, globs, buckets and URLs, as files that can be opened |
//! | `formats` | One file or pipe, as batches. A new format goes here |
//! | `choosing` | Which rows and columns a job wants |
//! | `taken` | What a job has read, and what a dataset has taken |
//! | `source` | [`Files`], and the decoder of a topic's messages |
//!
//! This is a part of `blobflow`. Only what that crate re-exports is stable.

mod choosing;
mod error;
mod filter;
mod finding;
mod formats;
mod names;
#[doc(hidden)]
pub mod setting;
mod source;
mod taken;
#[cfg(test)]
mod tests;

pub use choosing::{ExistingValues, ValueBatches, ValueHash, ValueSet};
#[doc(hidden)]
pub use choosing::{ValueIndex, ValueIndexBuilder, hash_values};
pub use error::ListError;
#[doc(hidden)]
pub use filter::blob_stand_in;
pub use filter::{FilterError, RowFilter};
pub use formats::Format;
pub use source::{Files, MessageError};
#[doc(hidden)]
pub use source::{Message, MessageDecoder, MessageFormat};
pub use taken::FilesPosition;
#[doc(hidden)]
pub use taken::{Dataset, StoredJob};

/// The most rows in one batch.
const BATCH_ROWS: usize = 1024;
/// A batch ends once it holds about this many bytes.
const BATCH_BYTES: usize = 1 << 20;
/// The longest record of a text format.
const RECORD_LIMIT: usize = 8 << 20;
/// The most columns in a list, or in all lists together.
const COLUMN_LIMIT: usize = 4096;
/// How many files decide the schema.
const SAMPLE_FILES: usize = 32;
