//! Read-your-writes lookups in a primary-key table that a job is writing.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use arrow_array::{ArrayRef, RecordBatch};
use arrow_schema::{ArrowError, Schema, SchemaRef};
use blobflow_columns::batch::row_keys;
use blobflow_columns::column::{self, ColumnError};
use blobflow_columns::convert::convert;
use blobflow_runtime::TaskError;
use blobflow_table::ReadError;
use tokio::sync::watch;

use crate::lookup::index::View;

/// How many entries are evicted before the lock is released for lookups.
const EVICTION_STEP: usize = 256;

type Key = Box<[u8]>;

struct Entry {
    /// The epoch whose commit puts this entry into the table.
    epoch: u64,
    /// `None` is a tombstone.
    row: Option<(Arc<RecordBatch>, usize)>,
}

#[derive(Default)]
pub(crate) struct Layers {
    /// Whether `table` covers all that the job committed before this attempt.
    pub is_ready: bool,
    pub key_schema: Option<SchemaRef>,
    entries: HashMap<Key, Entry>,
    keys_by_epoch: BTreeMap<u64, Vec<Key>>,
    pub table: Option<Arc<View>>,
}

/// Finds a key's current row while a job writes the table: first among the uncommitted values and
/// tombstones, then in the last snapshot.
/// [`BlobSink::overlay`](crate::sink::BlobSink::overlay) makes one.
///
/// A write is visible once its BLOBs are in their files, before its commit. After a crash the
/// overlay starts from the recovered snapshot, and fills again as rows are replayed.
#[derive(Clone)]
pub struct Overlay(pub(crate) watch::Receiver<Layers>);

/// Why a lookup in an [`Overlay`] failed.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum OverlayError {
    /// The job has ended.
    #[error("the job behind this overlay has ended; read the table instead")]
    Ended,
    /// A key column is absent or has a wrong type.
    #[error(transparent)]
    Column(#[from] ColumnError),
    /// The table's cache cannot be read.
    #[error(transparent)]
    Read(#[from] ReadError),
}

impl Overlay {
    /// Finds the current row of each key, in the table's columns and with BLOBs as descriptors.
    /// `keys` holds the partition and primary-key columns. The call waits while the job starts or
    /// restarts.
    ///
    /// ```
    /// # use arrow_array::RecordBatch;
    /// # use blobflow::sink::{Overlay, OverlayError};
    /// async fn count_known(overlay: &Overlay, keys: &RecordBatch) -> Result<usize, OverlayError> {
    ///     Ok(overlay.lookup(keys).await?.iter().flatten().count())
    /// }
    /// ```
    pub async fn lookup(
        &self,
        keys: &RecordBatch,
    ) -> Result<Vec<Option<RecordBatch>>, OverlayError> {
        let (mut layers, mut found) = (self.0.clone(), vec![None; keys.num_rows()]);
        let (columns, hits, table) = {
            let layers =
                layers.wait_for(|it| it.is_ready).await.map_err(|_| OverlayError::Ended)?;
            let Some(schema) = &layers.key_schema else { return Ok(found) };
            let columns = key_columns(keys, schema)?;
            let encoded = row_keys(&columns).map_err(ReadError::from)?;
            let hit = |key: arrow_row::Row| layers.entries.get(key.data()).map(|it| it.row.clone());
            let hits: Vec<_> = encoded.iter().map(hit).collect();
            (columns, hits, layers.table.clone())
        };
        if let Some(table) = table.filter(|_| hits.iter().any(Option::is_none)) {
            let probe = tokio::task::spawn_blocking(move || table.probe(&columns, usize::MAX));
            let matches = probe.await.map_err(|_| OverlayError::Ended)??;
            for (row, key) in matches.keys.values().iter().enumerate() {
                found[*key as usize] = Some(matches.rows.slice(row, 1));
            }
        }
        for (found, hit) in found.iter_mut().zip(hits) {
            if let Some(hit) = hit {
                *found = hit.map(|(rows, row)| rows.slice(row, 1));
            }
        }
        Ok(found)
    }

    /// How many values and tombstones are in memory. About two checkpoints' worth stay there.
    pub fn entries(&self) -> usize {
        self.0.borrow().entries.len()
    }
}

fn key_columns(keys: &RecordBatch, schema: &Schema) -> Result<Vec<ArrayRef>, ColumnError> {
    let column = |field: &Arc<_>| {
        let field: &arrow_schema::Field = field;
        convert(keys.column(column::find(keys.schema_ref(), field.name())?.0), field)
    };
    schema.fields().iter().map(column).collect()
}

pub(crate) fn key_schema(table: &Schema, key: &[String]) -> Result<SchemaRef, ArrowError> {
    let places: Result<Vec<_>, _> = key.iter().map(|name| table.index_of(name)).collect();
    table.project(&places?).map(Arc::new)
}

/// Adds rows, in the table's columns, that `epoch` will commit.
pub(crate) fn record(
    layers: &watch::Sender<Layers>,
    key: &[String],
    epoch: u64,
    rows: RecordBatch,
    deletes: &[bool],
) -> Result<(), TaskError> {
    let (schema, rows) = (key_schema(rows.schema_ref(), key)?, Arc::new(rows));
    let keys = row_keys(&key_columns(&rows, &schema)?)?;
    layers.send_modify(|layers| {
        layers.key_schema.get_or_insert(schema);
        for (row, key) in keys.iter().enumerate() {
            let row = (!deletes[row]).then(|| (rows.clone(), row));
            let earlier = layers.entries.insert(key.data().into(), Entry { epoch, row });
            if earlier.is_none_or(|earlier| earlier.epoch != epoch) {
                layers.keys_by_epoch.entry(epoch).or_default().push(key.data().into());
            }
        }
    });
    Ok(())
}

impl Layers {
    /// Evicts some entries of epochs up to `watermark`. Returns false if none were left.
    pub fn evict_some(&mut self, watermark: u64) -> bool {
        let Some(mut oldest) = self.keys_by_epoch.first_entry().filter(|it| *it.key() <= watermark)
        else {
            return false;
        };
        let keys = oldest.get_mut();
        for key in keys.drain(keys.len().saturating_sub(EVICTION_STEP)..) {
            if self.entries.get(&key).is_some_and(|entry| entry.epoch <= watermark) {
                self.entries.remove(&key);
            }
        }
        if keys.is_empty() {
            oldest.remove();
        }
        true
    }
}
