//! Reads lists of URLs in txt, CSV, TSV, JSON, JSON Lines or Parquet.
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
//! This is a part of `blobflow`. Only what that crate re-exports is stable.

mod bad_records;
mod choice;
mod columns;
mod delimited;
mod error;
mod files;
mod filter;
mod fit;
mod folders;
mod format;
mod host_shard;
mod json;
mod json_frames;
mod json_values;
mod list;
mod list_file;
mod listing;
mod messages;
mod names;
mod object_listing;
mod objects;
mod parquet_list;
mod pipe;
mod progress;
mod reader;
#[doc(hidden)]
pub mod setting;
mod settings;
mod shard;
mod sniffer;
mod stretch;
mod survey;
mod taken;
#[cfg(test)]
mod tests;
mod text;
mod text_list;
mod value_set;
mod writers;

pub use choice::{ExistingValues, ValueBatches};
pub use error::ListError;
pub use files::Files;
pub use filter::{FilterError, RowFilter};
pub use format::Format;
pub use messages::{Change, Message, MessageDecoder, MessageError, MessageFormat};
pub use progress::FilesPosition;
pub use taken::{Dataset, StoredJob};
pub use value_set::{ValueHash, ValueSet};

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
