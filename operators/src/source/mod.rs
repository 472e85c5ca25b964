//! Where a job's records come from.
//!
//! [`Files`] streams lists in txt, CSV, TSV, JSON, JSON Lines or Parquet as Arrow batches.
//! [`Iter`] streams anything iterable. Both resume from a checkpoint.
//!
//! ```
//! use blobflow_operators::source::Files;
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

mod bad_records;
mod columns;
mod delimited;
mod error;
mod files;
mod fit;
mod folders;
mod format;
mod iter;
mod json;
mod json_frames;
mod json_values;
mod ledger;
mod list;
mod listing;
mod objects;
mod parquet_list;
mod reader;
mod same_lists;
mod shard;
mod storage;
mod survey;
mod table;
#[cfg(test)]
mod tests;
mod text;
mod text_list;

pub use error::ListError;
pub use files::Files;
pub use format::Format;
pub use iter::{Iter, IterPosition};
pub use ledger::FilesPosition;
pub(crate) use same_lists::{Comparison, Overlap};
pub use table::{TablePosition, TableSource};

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
