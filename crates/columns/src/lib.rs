//! Finds, converts and saves the Arrow columns that blobflow's operators pass around.
//!
//! [`ColumnError`](column::ColumnError) says which column does not fit and why.
//! [`PendingRows`](pending::PendingRows) keeps the rows that an operator has not finished, and
//! [`SavedRows`](batch::SavedRows) is how a checkpoint holds them.
//!
//! ```
//! use std::sync::Arc;
//! use arrow_array::{RecordBatch, StringArray};
//! use blobflow_columns::{column, pending::PendingRows};
//!
//! let urls = Arc::new(StringArray::from(vec!["http://a/1", "http://a/2"]));
//! let rows = RecordBatch::try_from_iter([("URL", urls as _)])?;
//! assert_eq!(column::find(rows.schema_ref(), "url")?.0, 0);
//!
//! let mut pending = PendingRows::default();
//! let ids = pending.add(rows);
//! pending.remove([ids.start]);
//! assert_eq!(pending.save()?.decode()?[0].num_rows(), 1);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! This is a part of `blobflow`. Only what that crate re-exports is stable.
pub mod backlog;
pub mod batch;
pub mod codec;
pub mod column;
pub mod convert;
pub mod groups;
pub mod order;
pub mod pending;
pub mod row_store;
pub mod secrets;
pub mod sorter;
pub mod url_source;
