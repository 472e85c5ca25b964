//! Opens, reads and commits to Apache Paimon tables. No other crate calls the `paimon` crate's async API.
//!
//! A [`Table`] is a place in a warehouse. A [`Scan`] reads its snapshots, with BLOBs as descriptors
//! that a [`Resolver`] turns into bytes, and a [`Committer`] adds each checkpoint's files exactly once.
//!
//! ```no_run
//! use blobflow_table::{Cursor, Scan, Table};
//!
//! # async fn run() -> Result<(), Box<dyn std::error::Error>> {
//! let scan = Scan::open(&Table::new("warehouse", "images")?).await?;
//! let parts = scan.plan_whole(scan.latest().await?.id).await?;
//! let mut cursor = Cursor::new(&scan, parts, (0, 0));
//! while let Some((rows, _)) = cursor.peek().await? {
//!     println!("{} rows", rows.num_rows());
//!     cursor.advance(rows.num_rows());
//! }
//! # Ok(()) }
//! ```
//!
//! This is a part of `blobflow`. Only what that crate re-exports is stable.

mod address;
mod batch_size;
mod blob_cells;
mod catalog;
mod cells;
mod check;
mod commit;
mod compact;
mod consumer;
mod cursor;
mod earliest;
mod erase;
mod error;
mod exclusive;
mod expire;
mod export_holds;
mod extents;
mod fault;
pub mod files;
mod holders;
mod home;
mod hosts;
mod key_file;
mod key_merge;
mod key_writer;
mod last_commit;
mod live_files;
mod local_reader;
mod manifests;
mod metadata_io;
mod needed;
mod old_changes;
pub mod options;
mod pack_folder;
mod parts;
mod permit;
mod read_error;
mod records;
mod resolve;
mod resolver;
mod rewrite;
mod routes;
mod scan;
mod schemas;
mod seal;
mod shards;
pub mod sidecar;
mod snapshots;
mod state_place;
mod stats;
mod takedowns;
mod walk;
mod widen;
mod write;

pub use address::Table;
pub use catalog::RestCatalog;
pub use error::TableError;
pub use read_error::{ReadError, ResolveError};
pub use resolver::Resolver;

pub use blob_cells::{descriptors, holds_blobs};
pub use cells::BATCH_BYTES;
pub use check::check_file;
pub use commit::{Committer, Turn};
pub use compact::{Compact, Compaction, mergeable_files};
pub use cursor::Cursor;
pub use erase::columns::{DERIVED_OPTION, derived_columns};
pub use erase::{Copies, Eraser, Matches, Remains};
pub use expire::{Expiry, SnapshotRetention};
pub use fault::is_local;
pub use holders::Hold;
pub use last_commit::MESSAGE_VERSION;
pub use parts::part_with_rows;
pub use permit::{Permit, Revocable};
pub use read_error::find_column;
pub use rewrite::{Replacement, Rewriter, UPKEEP_TAG};
pub use scan::{Change, Chunk, Scan, SnapshotMark};
pub use state_place::{StatePlace, place_of};
pub use takedowns::ErasedRows;
pub use walk::{Bookmark, Walk};
pub use widen::{Widened, widen_patches};
pub use write::RowWriter;
