//! Reads rows together with the names that tell them apart in every snapshot.

use arrow_array::RecordBatch;
use blobflow_blob::takedown::Digest;
use futures::stream::BoxStream;
use futures::{StreamExt, TryFutureExt, TryStreamExt};
use paimon::DataSplit;
use roaring::RoaringBitmap;

use crate::base::read_error::named;
use crate::base::{deletions, parts};
use crate::{ReadError, TableScan};

/// Rows as a table stores them, with BLOBs as descriptors.
#[derive(Clone, Debug)]
pub struct StoredRows {
    /// Their columns.
    pub rows: RecordBatch,
    /// Each row's id, or the digest of its primary key.
    pub names: Vec<Digest>,
    /// False for a deleted row, and for a version of a key that may have a newer one.
    pub are_current: Vec<bool>,
}

impl TableScan {
    /// Streams one part, with the deleted rows of an append table. The scan must have the columns of
    /// the primary key.
    pub fn read_stored(
        &self,
        part: &DataSplit,
    ) -> BoxStream<'static, Result<StoredRows, ReadError>> {
        let (scan, part) = (self.clone(), part.clone());
        let open = async move {
            let deleted = scan.deleted_in(&part).await?;
            let start = parts::row_ids_of_part(&part).map_or(0, |ids| ids.start);
            let first = part.row_ranges().and_then(<[_]>::first).map(|range| range.from());
            let mut next = first.unwrap_or(start);
            let chunks = scan.read(&parts::with_deleted(&part).map_err(scan.fault())?)?;
            Ok::<_, ReadError>(chunks.and_then(move |(rows, _)| {
                let ids = next..next + rows.num_rows() as i64;
                next = ids.end;
                let are_current = ids.clone().map(|id| !deleted.contains((id - start) as u32));
                let names = identify(&scan, &rows, ids.start);
                let are_current = are_current.collect();
                std::future::ready(names.map(|names| StoredRows { rows, names, are_current }))
            }))
        };
        open.try_flatten_stream().boxed()
    }

    /// The positions of the rows that a deletion vector hides in a part of an append table.
    pub async fn deleted_in(&self, part: &DataSplit) -> Result<RoaringBitmap, ReadError> {
        match deletions::of_part(self.table().file_io(), part).await {
            Err(_) if self.has_expired(part.snapshot_id()).await => {
                Err(self.expired(part.snapshot_id()))
            }
            read => read.map_err(|error| self.explain("read", error)),
        }
    }
}

/// The digests of rows' primary keys, or else of their ids, which start at `first_id`.
pub(crate) fn identify(
    scan: &TableScan,
    rows: &RecordBatch,
    first_id: i64,
) -> Result<Vec<Digest>, ReadError> {
    if !scan.has_primary_key() {
        return Ok((first_id as u128..).take(rows.num_rows()).map(Digest).collect());
    }
    let key = scan.definition().primary_keys().iter().map(|name| named(rows, name).cloned());
    Ok(Digest::of_keys(&key.collect::<Result<Vec<_>, _>>()?)?)
}
