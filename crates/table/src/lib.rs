//! Opens, reads and commits to Apache Paimon tables. No other crate calls the `paimon` crate's async API.
//!
//! A [`Table`] is a place in a warehouse. A [`TableScan`] reads its snapshots, with BLOBs as descriptors
//! that a [`Resolver`] turns into bytes, and a [`Committer`] adds each checkpoint's files exactly once.
//!
//! Each folder uses only those before it: `base`, `metadata`, `store`, `catalog`, `write`, `read`,
//! `commit`, `upkeep`. Reading comes after writing because a merge of many files spills to new ones.
//!
//! Large operations return a `BoxFuture`. An `async fn` is compiled again wherever it is awaited, with
//! all that it calls, and the `paimon` crate's futures are very large.
//!
//! This is a part of `blobflow`. Only what that crate re-exports is stable.

mod base;
mod catalog;
mod commit;
mod metadata;
mod read;
#[doc(hidden)]
pub mod setting;
mod store;
mod upkeep;
mod write;

pub use base::blob_cells::{descriptors, holds_blobs};
pub use base::error::TableError;
pub use base::fault::is_local;
pub use base::names::UPKEEP_TAG;
pub use base::parts::{part_with_rows, rows_in};
pub use base::read_error::{ReadError, ResolveError, find_column};
pub use base::{options, sidecar};
pub use catalog::rest::RestCatalog;
pub use catalog::state_place::{StatePlace, place_of};
pub use catalog::table::Table;
pub use commit::committer::Committer;
pub use commit::job::CommittingJob;
pub use commit::last_commit::MESSAGE_VERSION;
pub use commit::permit::{Permit, Revocable};
pub use metadata::holders::Hold;
pub use read::check::check_file;
pub use read::cursor::Cursor;
pub use read::resolver::{BATCH_BYTES, Resolver};
pub use read::scan::{Change, Chunk, SnapshotMark, TableScan};
pub use read::stored::StoredRows;
pub use read::walk::{Bookmark, Walk};
pub use upkeep::compact::{Compact, Compaction, mergeable_files};
pub use upkeep::edit::{Addition, Chosen, Edit, Edited, Editor, NewOptions, Scope};
pub use upkeep::erase::{
    Copies, DERIVED_OPTION, ErasedRows, Eraser, Matches, Remains, derived_columns,
};
pub use upkeep::expire::{Expire, Expiry, SnapshotRetention};
pub use upkeep::reader_holds::Reader;
pub use upkeep::rewrite::{Replacement, Rewriter};
pub use upkeep::tidy::tidy;
pub use write::row_writer::RowWriter;

/// A table's data files: which job wrote each, and which of them a snapshot refers to.
pub mod files {
    pub use crate::base::io::AT_ONCE;
    pub use crate::base::names::{
        PACK, SIDECAR, attempt_in, attempt_tag, file_tag, is_blob_file, name_of, tag_in,
    };
    pub use crate::metadata::data_folders::{delete, written_by_blobflow};
    pub use crate::metadata::needed::{check_none_is_gone, needed};
}
