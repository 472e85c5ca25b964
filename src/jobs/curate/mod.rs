//! Changes a table in place: sets and computes columns, finds duplicates, and deletes rows.
//!
//! No BLOB is rewritten. Each of these jobs goes on beside ingests, retries and upkeep, and keeps no
//! state but the table. So its future may be dropped at any moment, and the same call finishes the work.
//!
//! ```no_run
//! use blobflow::curate::{Dedupe, Delete, Update};
//! use blobflow::{source::Files, table::Table};
//!
//! # async fn run() -> Result<(), Box<dyn std::error::Error>> {
//! let table = Table::new("lake", "images")?;
//! let scores = Update::new(table.clone(), Files::new("scores.parquet"), ["id"]);
//! scores.add_columns(true).run(|_done, _total| {}).await?;
//! Dedupe::new(table.clone()).run(|_, _| {}).await?;
//! Delete::matching(table, "blob_duplicate OR score < 0.2".parse()?).run(|_, _| {}).await?;
//! # Ok(()) }
//! ```
//!
//! Each module uses only those before it: `types`, `compute`, `describe`, `dedupe`, `delete`, `update`.

mod compute;
mod dedupe;
mod delete;
mod describe;
mod types;
mod update;

use blobflow_table::ReadError;

#[doc(hidden)]
pub use self::compute::{Answer, Call, Worker};
pub use self::compute::{Compute, Computed};
pub use self::dedupe::{Dedupe, Duplicates};
pub use self::delete::{Delete, Deletion};
pub use self::describe::{Describe, Fact};
pub use self::update::{Update, Updated};
use crate::jobs::error::Error;
use crate::jobs::scan::{Scan, ScanReader};

const DEFAULT_MEMORY: u64 = 512 << 20;

/// Takes out the error that an edit's own code gave.
fn edit_error(error: ReadError) -> Error {
    match error {
        ReadError::Edit(cause) => {
            cause.downcast().map_or_else(|other| ReadError::Edit(other).into(), |own| *own)
        }
        other => other.into(),
    }
}

/// Whether the first column of `rows` is anything but NULL in any row.
async fn has_value(rows: Scan) -> Result<bool, Error> {
    despite_expiry(|| async {
        let (mut scan, mut found) = (ScanReader::start(&rows.settings).await?, false);
        while !found && let Some(rows) = scan.next().await? {
            found = rows.column(0).null_count() < rows.num_rows();
        }
        scan.close().await;
        Ok(found)
    })
    .await
}

/// Reads the latest snapshot again for as long as it expires under `read`.
async fn despite_expiry<T, F: Future<Output = Result<T, Error>>>(
    read: impl Fn() -> F,
) -> Result<T, Error> {
    loop {
        match read().await {
            Err(Error::Read(ReadError::Expired { .. })) => {}
            read => return read,
        }
    }
}
