//! Why a table cannot be joined against or streamed, and why a descriptor gives no bytes.

use std::ops::Range;
use std::path::PathBuf;

use arrow_array::{ArrayRef, RecordBatch};
use arrow_schema::{ArrowError, DataType, Schema};
use blobflow_blob::BlobError;
use blobflow_runtime::BoxError;
use blobflow_runtime::job_setting::SPILL_ROOT;

use crate::TableError;

/// Why a lookup join, a table source or a `resolve` operator cannot go on.
#[derive(thiserror::Error)]
#[non_exhaustive]
pub enum ReadError {
    /// The table cannot be opened or read.
    #[error(transparent)]
    Table(#[from] TableError),
    /// A descriptor gave no bytes.
    #[error(transparent)]
    Resolve(#[from] ResolveError),
    /// An erasure found more to do each time that it looked.
    #[error("other writers keep adding or moving rows that match; stop them, and erase again")]
    Overtaken,
    /// The code that chooses rows or gives their new values has failed.
    #[error("{0}")]
    Edit(BoxError),

    /// The settings make no sense for this table or stream.
    #[error("{0}")]
    Invalid(String),
    /// A named column is not there.
    #[error("the {side} has no column {column:?}; choose among {found:?}")]
    #[non_exhaustive]
    MissingColumn {
        /// `table` or `stream`.
        side: &'static str,
        /// The column asked for.
        column: String,
        /// The columns that there are.
        found: Vec<String>,
    },
    /// The stream's key cannot be compared with the table's.
    #[error("cannot join the stream's {column:?}, of type {found}, with {wanted}; cast it first")]
    #[non_exhaustive]
    KeyType {
        /// The stream's column.
        column: String,
        /// Its type.
        found: DataType,
        /// The type of the table's column.
        wanted: DataType,
    },
    /// A followed table changed rows that were already emitted.
    #[error(
        "snapshot {snapshot} of the table at {table} is {change}, which a stream of new rows \
         cannot express; start a new job to read the table again, or set `skip_rewrites`"
    )]
    #[non_exhaustive]
    Rewritten {
        /// The table's folder.
        table: String,
        /// The snapshot that made the change.
        snapshot: i64,
        /// What it did, such as `an overwrite`.
        change: &'static str,
    },
    /// A snapshot that must be read is not there.
    #[error(
        "snapshot {snapshot} of the table at {table} has expired or never existed; run the job \
         again, or start a new one if it needs that snapshot, and keep snapshots for longer"
    )]
    #[non_exhaustive]
    Expired {
        /// The table's folder.
        table: String,
        /// The missing snapshot.
        snapshot: i64,
    },
    /// The saved position belongs to another history than the table has now.
    #[error(
        "the table at {0} was rolled back or replaced since the job read it; \
         start a new job to read it again"
    )]
    Replaced(String),
    /// The cache's files cannot be written or read.
    #[error(
        "cannot use the lookup cache in {dir}: {cause}; check that disk, or change {SPILL_ROOT}"
    )]
    #[non_exhaustive]
    Cache {
        /// The task's directory.
        dir: PathBuf,
        /// What went wrong.
        cause: BoxError,
    },
    /// Arrow could not convert or assemble rows.
    #[error("cannot assemble rows: {0}")]
    Arrow(#[from] ArrowError),
}

blobflow_runtime::debug_as_display!(ReadError);

/// Constructors for other crates, which cannot build `#[non_exhaustive]` variants themselves.
#[doc(hidden)]
impl ReadError {
    pub fn key_type(column: &str, found: &DataType, wanted: &DataType) -> Self {
        Self::KeyType { column: column.to_owned(), found: found.clone(), wanted: wanted.clone() }
    }

    pub fn rewritten(table: String, snapshot: i64, change: &'static str) -> Self {
        Self::Rewritten { table, snapshot, change }
    }

    pub fn cache(dir: &std::path::Path, cause: BoxError) -> Self {
        Self::Cache { dir: dir.to_owned(), cause }
    }
}

/// The position of the column `name` on one `side` of a join.
pub fn find_column(side: &'static str, schema: &Schema, name: &str) -> Result<usize, ReadError> {
    blobflow_columns::column::position(schema, name).ok_or_else(|| ReadError::MissingColumn {
        side,
        column: name.to_owned(),
        found: schema.fields().iter().map(|field| field.name().clone()).collect(),
    })
}

/// Why a descriptor gave no bytes. No `uri` here has a query string or credentials.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum ResolveError {
    /// The file is gone.
    #[error(
        "the file {0} is missing, perhaps with an expired snapshot; \
         keep snapshots for longer, or set `null_on_missing`"
    )]
    Missing(String),
    /// The descriptor points outside the places that the resolver may read.
    #[error(
        "a descriptor points to {0}, which is outside the warehouse; \
         name its folder with `Resolver::allow`, or fetch a web address with the BLOB sink"
    )]
    Refused(String),
    /// The range is not inside the BLOB.
    #[error("cannot read bytes {range:?} of a BLOB of {length} bytes")]
    #[non_exhaustive]
    OutOfRange {
        /// What was asked for.
        range: Range<u64>,
        /// The BLOB's size.
        length: u64,
    },
    /// A value is not a descriptor.
    #[error("{0}; read the column with `blob_as_descriptor(true)`")]
    Malformed(#[from] BlobError),
    /// The bytes are not those that were written.
    #[error("cannot read {uri}: {cause}")]
    #[non_exhaustive]
    Damaged {
        /// The file.
        uri: String,
        /// What is wrong with it.
        cause: BlobError,
    },
    /// The file is there, and cannot be read or is shorter than the descriptor says.
    #[error("cannot read {uri}: {cause}; fix that, and run the job again")]
    #[non_exhaustive]
    Unreadable {
        /// The file.
        uri: String,
        /// What went wrong.
        cause: BoxError,
    },
}

pub(crate) fn named<'a>(rows: &'a RecordBatch, name: &str) -> Result<&'a ArrayRef, ReadError> {
    Ok(rows.column(rows.schema_ref().index_of(name)?))
}
