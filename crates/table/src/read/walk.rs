//! Reads each row of a snapshot once, and goes on in the latest if that one expires.
//!
//! It reads in an order that no compaction or erasure changes: by row id, or by bucket and key.

use std::sync::Arc;

use arrow_array::{ArrayRef, RecordBatch};
use blobflow_blob::takedown::Digest;
use blobflow_columns::batch::{SavedRows, row_keys};
use paimon::DataSplit;
use roaring::RoaringBitmap;
use serde::{Deserialize, Serialize};

use super::stored::identify;
use crate::base::parts;
use crate::{Cursor, ReadError, SnapshotMark, TableScan};

/// Where a [`Walk`] goes on. It is stored in checkpoints.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub enum Bookmark {
    /// At the first row.
    #[default]
    Start,
    /// At a [`Cursor`]'s place, which means nothing in another snapshot.
    Place(usize, usize),
    /// At this row id.
    RowId(i64),
    /// After a key.
    Key {
        /// Its partition and bucket.
        bucket: (Vec<u8>, i32),
        /// How many buckets that partition has.
        buckets: i32,
        /// Its columns.
        key: Arc<SavedRows>,
    },
}

/// A pass over a table's rows.
pub struct Walk {
    scan: TableScan,
    /// The snapshot that is being read.
    pub snapshot: i64,
    /// About how many rows it has.
    pub total_rows: u64,
    parts: Vec<DataSplit>,
    cursor: Cursor,
    /// Whether the rows come in the lasting order.
    is_ordered: bool,
    /// The first row id that the walk's first snapshot did not have.
    end: i64,
    /// The key up to which the first bucket's rows are still to be passed over.
    skips: Option<Vec<ArrayRef>>,
    /// The number of the last part that had deleted rows, and the positions of its other rows.
    shown: Option<(usize, RoaringBitmap)>,
    bookmark: Bookmark,
}

/// The positions of the rows that an append table's part shows.
async fn shown_in(scan: &TableScan, part: &DataSplit) -> Result<RoaringBitmap, ReadError> {
    let mut all = RoaringBitmap::new();
    all.insert_range(0..parts::row_ids_of_part(part).map_or(0, |ids| (ids.end - ids.start) as u32));
    Ok(all - scan.deleted_in(part).await?)
}

fn bucket_of(part: &DataSplit) -> (Vec<u8>, i32) {
    (part.partition().to_serialized_bytes(), part.bucket())
}

impl Walk {
    /// Opens the snapshot `first`, or the latest if that has expired. `scan` must have the primary
    /// key's columns.
    pub async fn open(
        scan: &TableScan,
        first: &SnapshotMark,
        bookmark: Bookmark,
    ) -> Result<Self, ReadError> {
        let mut snapshot = first.id;
        let planned = loop {
            match scan.plan_whole(snapshot).await {
                Err(_) if scan.has_expired(snapshot).await => snapshot = scan.latest().await?.id,
                planned => break planned?,
            }
        };
        let total_rows = parts::rows_in(&planned);
        let has_order = |part: &DataSplit| match scan.has_primary_key() {
            true => !parts::has_deletions(part),
            false => parts::row_ids_of_part(part).is_some(),
        };
        let is_ordered = planned.iter().all(has_order)
            && !(scan.has_primary_key() && matches!(bookmark, Bookmark::Place(..)));
        let end = if snapshot == first.id { i64::MAX } else { first.next_row_id };
        let (mut parts, mut skips) = (planned, None);
        if is_ordered && scan.has_primary_key() {
            parts = parts::whole_buckets(&parts).map_err(scan.fault())?;
            parts.sort_by_cached_key(bucket_of);
        }
        let expired = Err(scan.expired(first.id));
        let place = match &bookmark {
            Bookmark::Start => (0, 0),
            Bookmark::Place(part, rows) if snapshot == first.id => (*part, *rows),
            Bookmark::RowId(id) if is_ordered => {
                parts.retain(|part| parts::row_ids_of_part(part).is_some_and(|it| it.end > *id));
                let first = parts.first().and_then(parts::row_ids_of_part);
                let passed = first.map_or(0, |ids| (id - ids.start).max(0) as u32);
                match parts.first().filter(|part| parts::has_deletions(part)) {
                    Some(part) => (0, shown_in(scan, part).await?.range_cardinality(..passed) as _),
                    None => (0, passed as usize),
                }
            }
            Bookmark::Key { bucket, buckets, key } if is_ordered => {
                let is_rescaled =
                    |it: &DataSplit| bucket_of(it).0 == bucket.0 && it.total_buckets() != *buckets;
                if parts.iter().any(is_rescaled) {
                    return expired;
                }
                parts.retain(|part| bucket_of(part) >= *bucket);
                if parts.first().is_some_and(|part| bucket_of(part) == *bucket) {
                    skips = key.decode()?.pop().map(|key| key.columns().to_vec());
                }
                (0, 0)
            }
            _ => return expired,
        };
        let (cursor, scan) = (Cursor::new(scan, parts.clone(), place).read_ahead(), scan.clone());
        let shown = None;
        Ok(Self {
            scan,
            snapshot,
            total_rows,
            parts,
            cursor,
            is_ordered,
            end,
            skips,
            shown,
            bookmark,
        })
    }

    /// Where it is now.
    pub fn bookmark(&self) -> &Bookmark {
        &self.bookmark
    }

    /// The next rows, or `None` at the end. They are the same until [`Walk::advance`] is called.
    pub async fn peek(&mut self) -> Result<Option<RecordBatch>, ReadError> {
        while let Some((rows, _)) = self.cursor.peek().await? {
            if let Some(last) = self.skips.as_ref().filter(|_| self.cursor.place().0 == 0) {
                let (keys, last) = (row_keys(self.key_of(&rows)?.columns())?, row_keys(last)?);
                let passed = keys.iter().take_while(|key| key.data() <= last.row(0).data()).count();
                if passed > 0 {
                    self.cursor.advance(passed);
                    continue;
                }
            }
            self.skips = None;
            let (at, _) = self.cursor.place();
            if self.is_ordered
                && parts::has_deletions(&self.parts[at])
                && self.shown.as_ref().is_none_or(|it| it.0 != at)
            {
                self.shown = Some((at, shown_in(&self.scan, &self.parts[at]).await?));
            }
            let left = match self.next_ids().filter(|_| self.end < i64::MAX) {
                Some(ids) => ids.take(rows.num_rows()).take_while(|id| *id < self.end).count(),
                None => rows.num_rows(),
            };
            return Ok((left > 0).then(|| rows.slice(0, left)));
        }
        Ok(None)
    }

    /// What a record of takedowns calls the `rows` that [`Walk::peek`] gave, if they have a name.
    pub fn identify(&self, rows: &RecordBatch) -> Result<Option<Vec<Digest>>, ReadError> {
        if let Some(ids) = self.next_ids() {
            return Ok(Some(ids.take(rows.num_rows()).map(|id| Digest(id as u128)).collect()));
        }
        self.scan.has_primary_key().then(|| identify(&self.scan, rows, 0)).transpose()
    }

    /// Moves past `rows`, which are the first of those that [`Walk::peek`] gave.
    pub fn advance(&mut self, rows: &RecordBatch) -> Result<(), ReadError> {
        let Some(last) = rows.num_rows().checked_sub(1) else { return Ok(()) };
        let last_id = self.next_ids().and_then(|mut ids| ids.nth(last));
        self.cursor.advance(rows.num_rows());
        let (part, rows_in_part) = self.cursor.place();
        self.bookmark = match last_id {
            Some(id) => Bookmark::RowId(id + 1),
            None if self.is_ordered => Bookmark::Key {
                bucket: bucket_of(&self.parts[part]),
                buckets: self.parts[part].total_buckets(),
                key: SavedRows::encode([&self.key_of(&rows.slice(last, 1))?])?.into(),
            },
            None => Bookmark::Place(part, rows_in_part),
        };
        Ok(())
    }

    /// The ids of the rows that are left of the current part, if it has ids.
    fn next_ids(&self) -> Option<Box<dyn Iterator<Item = i64> + '_>> {
        let (at, rows) = self.cursor.place();
        let part = self.parts.get(at).filter(|_| self.is_ordered && !self.scan.has_primary_key());
        let ids = parts::row_ids_of_part(part?)?;
        Some(match self.shown.as_ref().filter(|it| it.0 == at) {
            Some((_, shown)) => {
                let positions = shown.range(shown.select(rows as u32)?..);
                Box::new(positions.map(move |position| ids.start + i64::from(position)))
            }
            None => Box::new(ids.start + rows as i64..ids.end),
        })
    }

    fn key_of(&self, rows: &RecordBatch) -> Result<RecordBatch, ReadError> {
        let names = self.scan.definition().trimmed_primary_keys();
        let key = names.iter().map(|name| rows.schema_ref().index_of(name));
        Ok(rows.project(&key.collect::<Result<Vec<_>, _>>()?)?)
    }
}
