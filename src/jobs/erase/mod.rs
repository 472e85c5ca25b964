//! Takes down the BLOBs of chosen rows.

#[cfg(feature = "shards")]
mod folder;
mod purge;

use std::path::PathBuf;

use blobflow_storage::Storage;
use blobflow_table::{Eraser, Matches, Table};
use serde::Serialize;

pub use self::purge::Purge;
use crate::jobs::error::Error;
use crate::jobs::inspect::Inspector;
#[cfg(feature = "shards")]
use crate::jobs::scan::Dataset;
use crate::jobs::values::{Values, shown};

/// What `blobflow erase` does. Every BLOB of a matching row becomes NULL with the reason `erased`,
/// and so do the columns that describe it. The table records the takedown, and later jobs obey it.
///
/// Jobs record the columns that they fill or compute in the table option `blobflow.derived.NAME`, and an erasure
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
    values: Values,
    target: Target,
    /// For reading the lists of values.
    storage: Storage,
    purge: bool,
    lift: bool,
    dry_run: bool,
}

#[derive(Clone, Debug)]
enum Target {
    Table(Inspector),
    #[cfg(feature = "shards")]
    Folder(Dataset),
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
    /// Where exports of the table were written. Each needs an erasure of its own, and may hold a row that
    /// the table has lost since.
    pub exports: Vec<String>,
    /// The shards of a folder that were rewritten.
    pub shards: u64,
    /// Whether an unfinished download or export has drafts in the folder, which may hold the bytes.
    pub has_drafts: bool,
}

impl Erase {
    /// Chooses rows by `column`, such as an id, a URL or a hash. An ARRAY or MAP matches if any of
    /// its elements does.
    pub fn new(table: Table, column: impl Into<String>) -> Self {
        Self::of(table.storage(), Target::Table(Inspector::new(table)), column.into())
    }

    /// The same for a table or a folder of shards. `storage` is for lists of values in a bucket.
    ///
    /// In a folder it rewrites each shard that holds a match, and corrects the index. A download goes on
    /// listing the row as `erased`, and obeys the takedown from then on. No history is left to purge.
    #[cfg(feature = "shards")]
    pub fn in_dataset(dataset: Dataset, column: impl Into<String>, storage: Storage) -> Self {
        let table = dataset.table().map(|table| Target::Table(Inspector::new(table.clone())));
        Self::of(storage, table.unwrap_or(Target::Folder(dataset)), column.into())
    }

    fn of(storage: Storage, target: Target, column: String) -> Self {
        Self {
            values: Values::of(column),
            target,
            storage,
            purge: false,
            lift: false,
            dry_run: false,
        }
    }

    /// Erases the rows that have one of these values, written as a CSV would have them.
    pub fn values(mut self, values: impl IntoIterator<Item = impl AsRef<str>>) -> Self {
        self.values.add(values);
        self
    }

    /// Takes values from a list: a `.txt` file with one on each line, or any other format with a
    /// column of that name.
    pub fn values_in(mut self, list: impl Into<PathBuf>) -> Self {
        self.values.lists.push(list.into());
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
        match &mut self.target {
            Target::Table(inspector) => *inspector = inspector.clone().state_dir(folder),
            #[cfg(feature = "shards")]
            Target::Folder(_) => {}
        }
        self
    }

    /// Counts what would go, and changes nothing.
    pub fn dry_run(self, dry_run: bool) -> Self {
        Self { dry_run, ..self }
    }

    /// Erases the rows. `progress` gets the steps done and their total, for each phase in turn.
    pub async fn run(&self, progress: impl Fn(u64, u64) + Send + Sync) -> Result<Erasure, Error> {
        match &self.target {
            Target::Table(inspector) => self.in_table(inspector, &progress).await,
            #[cfg(feature = "shards")]
            Target::Folder(dataset) => Box::pin(self.in_folder(dataset, &progress)).await,
        }
    }

    async fn in_table(
        &self,
        inspector: &Inspector,
        progress: &(dyn Fn(u64, u64) + Send + Sync),
    ) -> Result<Erasure, Error> {
        let (table, values) = (&inspector.table, self.values.read(&self.storage).await?);
        let mut eraser = Eraser::open(table, &self.values.column, &values, self.dry_run).await?;
        let mut done = Erasure::default();
        if self.lift {
            done.lifted = eraser.lift(progress).await?;
        } else {
            let Matches { rows, erased, bytes, unchecked, copies } = eraser.run(progress).await?;
            let (copies, copied_hashes) = (copies.rows, copies.hashes.into_iter().collect());
            done = Erasure { rows, erased, bytes, unchecked, copies, copied_hashes, ..done };
            done.exports = table.exports().await?;
            if self.purge {
                done.purge =
                    Some(self.remove_remains(inspector, eraser.remains().await?, progress).await?);
            }
        }
        let unmatched_values = shown(&eraser.unmatched());
        Ok(Erasure { unmatched: unmatched_values.len() as u64, unmatched_values, ..done })
    }
}
