//! Takes down the BLOBs of chosen rows.

mod purge;
mod values;

use std::path::PathBuf;
use std::sync::Arc;

use arrow_array::{ArrayRef, StringArray};
use blobflow_columns::secrets::without_secrets;
use blobflow_table::{Eraser, Matches, Table};
use serde::Serialize;

pub use self::purge::Purge;
use crate::jobs::error::Error;
use crate::jobs::inspect::Inspector;

/// What `blobflow erase` does. Every BLOB of a matching row becomes NULL with the reason `erased`,
/// and so do the columns that describe it. The table records the takedown, and later jobs obey it.
///
/// Jobs record the columns that they fill in the table option `blobflow.derived.NAME`, and an erasure
/// clears those. In a table without it, only the details and image columns after the BLOB column are
/// cleared.
///
/// It is safe while jobs run, and its future may be dropped at any moment: the next run finishes
/// the work.
///
/// ```no_run
/// use blobflow::{table::Table, upkeep::Erase};
///
/// # async fn run() -> Result<(), Box<dyn std::error::Error>> {
/// let erase = Erase::new(Table::new("warehouse", "images")?, "id").values(["3", "7"]).purge(true);
/// let erasure = erase.run(|_done, _total| {}).await?;
/// assert!(erasure.purge.is_some_and(|purge| purge.held_by.is_empty()));
/// # Ok(()) }
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Erase {
    column: String,
    values: Vec<ArrayRef>,
    lists: Vec<PathBuf>,
    inspector: Inspector,
    purge: bool,
    lift: bool,
    dry_run: bool,
}

/// What an [`Erase`] did, or in a dry run would do.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct Erasure {
    /// The rows that match. In a primary-key table, each stored version of a row counts.
    pub rows: u64,
    /// Those of them that were not erased before.
    pub erased: u64,
    /// The size of their BLOBs, with those that a retry has replaced.
    pub bytes: u64,
    /// How many of the values match no row.
    pub unmatched: u64,
    /// Those values, sorted. A URL's password or signature is masked.
    pub unmatched_values: Vec<String>,
    /// In an erasure by hash, the rows that may hold the bytes and cannot be checked: they have no
    /// hash, and a transform may have changed what was served. It is complete only if this is 0.
    pub unchecked: u64,
    /// The rows that do not match and so stay, but have the URL or the bytes of an erased row.
    /// An upsert of one stores `erased`, unless three or more share those.
    pub copies: u64,
    /// The SHA-256 of each body that those rows share with an erased one.
    pub copied_hashes: Vec<String>,
    /// The values that [`Erase::lift`] has lifted.
    pub lifted: u64,
    /// What [`Erase::purge`] did. The bytes are gone only if its `held_by` is empty.
    pub purge: Option<Purge>,
}

impl Erase {
    /// Chooses rows by `column`, such as an id, a URL or a hash. An ARRAY or MAP matches if any of
    /// its elements does.
    pub fn new(table: Table, column: impl Into<String>) -> Self {
        let (inspector, column) = (Inspector::new(table), column.into());
        let (values, lists) = Default::default();
        Self { column, values, lists, inspector, purge: false, lift: false, dry_run: false }
    }

    /// Erases the rows that have one of these values, written as a CSV would have them.
    pub fn values(mut self, values: impl IntoIterator<Item = impl AsRef<str>>) -> Self {
        self.values.push(Arc::new(StringArray::from_iter_values(values)));
        self
    }

    /// Takes values from a list: a `.txt` file with one on each line, or any other format with a
    /// column of that name.
    pub fn values_in(mut self, list: impl Into<PathBuf>) -> Self {
        self.lists.push(list.into());
        self
    }

    /// Also expires every snapshot up to the last that holds the bytes, and removes the files that
    /// dead runs left. The bytes are then in no file of the table. If no value matches, no
    /// snapshot expires.
    pub fn purge(self, purge: bool) -> Self {
        Self { purge, ..self }
    }

    /// Erases nothing, and instead takes the values out of the table's record, with the URLs and
    /// bodies that were recorded for them. An ingest, or a retry of the reason `erased`, can then
    /// store them again. A value that the record lacks is unmatched.
    pub fn lift(self, lift: bool) -> Self {
        Self { lift, ..self }
    }

    /// Lets a purge see a job whose state is not in the table's folder. See [`Inspector::state_dir`].
    pub fn state_dir(mut self, folder: impl Into<PathBuf>) -> Self {
        self.inspector = self.inspector.state_dir(folder);
        self
    }

    /// Counts what would go, and changes nothing.
    pub fn dry_run(self, dry_run: bool) -> Self {
        Self { dry_run, ..self }
    }

    /// Erases the rows. `progress` gets the steps done and their total, for each phase in turn.
    pub async fn run(&self, progress: impl Fn(u64, u64) + Send + Sync) -> Result<Erasure, Error> {
        let (table, mut values) = (&self.inspector.table, self.values.clone());
        for list in &self.lists {
            let read = values::read(list, &self.column, table.storage()).await;
            values.extend(read.map_err(Error::Values)?);
        }
        let mut eraser = Eraser::open(table, &self.column, &values, self.dry_run).await?;
        let mut done = Erasure::default();
        if self.lift {
            done.lifted = eraser.lift(&progress).await?;
        } else {
            let Matches { rows, erased, bytes, unchecked, copies } = eraser.run(&progress).await?;
            let (copies, copied_hashes) = (copies.rows, copies.hashes.into_iter().collect());
            done = Erasure { rows, erased, bytes, unchecked, copies, copied_hashes, ..done };
            if self.purge {
                done.purge = Some(self.remove_remains(eraser.remains().await?, &progress).await?);
            }
        }
        let shown = |value: &String| without_secrets(value).into_owned();
        let unmatched_values: Vec<_> = eraser.unmatched().iter().map(shown).collect();
        Ok(Erasure { unmatched: unmatched_values.len() as u64, unmatched_values, ..done })
    }
}
