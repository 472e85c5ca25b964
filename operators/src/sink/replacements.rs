//! Counts the BLOBs of a primary-key table that a failed fetch replaced with NULL.
//!
//! A writer does not know what a key held before, so the committer reads that from the table. It
//! loads the keys that have a BLOB when a commit first holds a NULL, and later reads only the
//! changes. A job without dead links reads nothing.

use arrow_array::{Array, ArrayRef};
use blobflow_blob::{SideColumn, arrays};
use blobflow_columns::batch::row_keys;
use blobflow_columns::column;
use blobflow_lists::{ValueHash, ValueSet};
use blobflow_runtime::{BoxError, TaskContext};
use blobflow_table::{Change, Chunk, Scan, SnapshotMark};
use futures::TryStreamExt;
use paimon::DataSplit;

use super::plan::last_write_wins;
use super::settings::Settings;

/// The memory for the keys. More of them go to the spill directory.
const KEY_MEMORY: u64 = 16 << 20;

/// Whether a cell of a BLOB column holds bytes: in a collection, for at least one element.
pub(super) fn has_blob(column: &ArrayRef, row: usize) -> bool {
    column.is_valid(row)
        && arrays::positions(column, row).is_ok_and(|value| value.elements().next().is_some())
}

/// The keys that have a BLOB in one snapshot.
pub(super) struct HeldBlobs {
    keys: Keys,
    scan: Scan,
    mark: SnapshotMark,
}

struct Keys {
    /// Hashes of a key and the number of a BLOB column.
    held: ValueSet,
    /// The scan's first columns are the primary key.
    key_columns: Vec<usize>,
    /// Each BLOB column's index in the scan, and that of its error column.
    blobs: Vec<(usize, Option<usize>)>,
}

impl HeldBlobs {
    /// Counts the replacements in the snapshot `id`. `known` is kept from one call to the next.
    pub async fn count_replaced(
        known: &mut Option<Self>,
        id: i64,
        settings: &Settings,
        context: &TaskContext,
    ) -> Result<u64, BoxError> {
        let caught_up = match known.take() {
            Some(earlier) => earlier.advance_to(id - 1, context).await?,
            None => None,
        };
        let before = match caught_up {
            Some(before) => before,
            None => match Self::load(id - 1, settings, context).await? {
                Some(before) => before,
                None => return Ok(0),
            },
        };
        let (parts, mark) = (before.scan.plan_added(id).await?, before.scan.mark(id).await?);
        let (after, replaced) = before.apply(parts, mark, context).await?;
        *known = Some(after);
        Ok(replaced)
    }

    /// Reads a whole snapshot. Returns `None` for a table in which a later row need not replace an
    /// earlier one.
    async fn load(
        id: i64,
        settings: &Settings,
        context: &TaskContext,
    ) -> Result<Option<Self>, BoxError> {
        let all = Scan::open(&settings.table).await?;
        if !last_write_wins(all.table()) {
            return Ok(None);
        }
        let key = all.definition().primary_keys();
        let blobs = settings.columns.iter().map(|it| it.target.clone());
        let blobs: Vec<_> =
            blobs.map(|blob| [SideColumn::Error.field(&blob).name().clone(), blob]).collect();
        let exists = |name: &&String| column::position(all.schema(), name).is_some();
        let scan = all.project(key.iter().chain(blobs.iter().flatten().filter(exists)))?;
        let at = |name: &String| column::position(scan.schema(), name);
        let keys = Keys {
            held: ValueSet::new(KEY_MEMORY, context.spill_dir().into(), context.token().clone()),
            key_columns: (0..key.len()).collect(),
            blobs: blobs.iter().filter_map(|[error, blob]| Some((at(blob)?, at(error)))).collect(),
        };
        let mark = if id == 0 { SnapshotMark::default() } else { scan.mark(id).await? };
        let parts = scan.plan_whole(id).await?;
        let empty = Self { keys, scan, mark: SnapshotMark::default() };
        Ok(Some(empty.apply(parts, mark, context).await?.0))
    }

    /// Applies the snapshots up to `id`. Returns `None` if the table must be loaded again, because
    /// one of them has expired or did more than add rows.
    async fn advance_to(
        mut self,
        id: i64,
        context: &TaskContext,
    ) -> Result<Option<Self>, BoxError> {
        while self.mark.id < id {
            match self.scan.step(&self.mark).await {
                Ok((next, Change::Added)) => {
                    let parts = self.scan.plan_added(next.id).await?;
                    self = self.apply(parts, next, context).await?.0;
                }
                Ok((next, Change::Nothing | Change::Reorganised { .. })) => self.mark = next,
                Ok((_, Change::Rewritten(_))) | Err(_) => return Ok(None),
            }
        }
        Ok((self.mark.id == id).then_some(self))
    }

    /// Moves to the snapshot `mark` by applying the rows of `parts`, and counts their replacements.
    async fn apply(
        self,
        parts: Vec<DataSplit>,
        mark: SnapshotMark,
        context: &TaskContext,
    ) -> Result<(Self, u64), BoxError> {
        let (Self { mut keys, scan, .. }, mut replaced) = (self, 0);
        for part in parts {
            let mut chunks = scan.read(&part)?;
            while let Some(chunk) = chunks.try_next().await? {
                let count;
                (count, keys) = context.blocking(move || (keys.apply(&chunk), keys)).await?;
                replaced += count?;
            }
        }
        Ok((Self { keys, scan, mark }, replaced))
    }
}

impl Keys {
    fn apply(&mut self, (rows, kinds): &Chunk) -> Result<u64, BoxError> {
        let keys = row_keys(rows.project(&self.key_columns)?.columns())?;
        let mut replaced = 0;
        for (row, key) in keys.iter().enumerate() {
            let is_delete = kinds.as_ref().is_some_and(|kinds| kinds.value(row).starts_with('-'));
            for &(blob, error) in &self.blobs {
                let hash = ValueHash::of_key(key.data(), blob as u64);
                if !is_delete && has_blob(rows.column(blob), row) {
                    self.held.insert(hash)?;
                } else if self.held.contains(hash)? {
                    self.held.remove(hash)?;
                    // A row without a URL has no error, and clears the BLOB on purpose.
                    let has_failed = error.is_none_or(|error| rows.column(error).is_valid(row));
                    replaced += u64::from(has_failed && !is_delete);
                }
            }
        }
        Ok(replaced)
    }
}
