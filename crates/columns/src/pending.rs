//! The rows that an operator has received and not yet finished. Each checkpoint saves them.

use std::collections::{BTreeMap, HashSet};
use std::ops::Range;

use arrow_array::{BooleanArray, RecordBatch};
use arrow_schema::ArrowError;
use arrow_select::filter::filter_record_batch;
use arrow_select::interleave::interleave_record_batch;

use crate::batch::SavedRows;

/// Identifies a row in a [`PendingRows`]. Ids count up in order of arrival.
pub type RowId = u64;

/// Holds batches of one schema, whose rows leave in any order.
#[derive(Default)]
pub struct PendingRows {
    /// Keyed by the id of the chunk's first row, even after that row has been removed.
    chunks: BTreeMap<RowId, Chunk>,
    next_id: RowId,
}

struct Chunk {
    batch: RecordBatch,
    ids: Vec<RowId>,
    held: Vec<bool>,
    held_count: usize,
}

impl PendingRows {
    /// Keeps the rows of `batch`, and returns the ids that they get.
    pub fn add(&mut self, batch: RecordBatch) -> Range<RowId> {
        let (rows, first) = (batch.num_rows(), self.next_id);
        self.next_id += rows as u64;
        let (ids, held) = ((first..self.next_id).collect(), vec![true; rows]);
        if rows > 0 {
            self.chunks.insert(first, Chunk { batch, ids, held, held_count: rows });
        }
        first..self.next_id
    }

    /// Copies held rows, at least one, into a batch in the order given.
    pub fn gather(&self, ids: &[RowId]) -> Result<RecordBatch, ArrowError> {
        let (mut batches, mut numbers) = (Vec::new(), BTreeMap::new());
        let mut picks = Vec::with_capacity(ids.len());
        for &id in ids {
            let (first, chunk) = self.chunks.range(..=id).next_back().expect("the row is held");
            let number = *numbers.entry(first).or_insert_with(|| {
                batches.push(&chunk.batch);
                batches.len() - 1
            });
            picks.push((number, chunk.position(id)));
        }
        interleave_record_batch(&batches, &picks)
    }

    /// The ids of the rows for which `test`, given their batch, says true.
    pub fn matching(
        &self,
        test: impl Fn(&RecordBatch) -> Result<Vec<bool>, ArrowError>,
    ) -> Result<HashSet<RowId>, ArrowError> {
        let mut ids = HashSet::new();
        for chunk in self.chunks.values() {
            ids.extend(chunk.ids.iter().zip(test(&chunk.batch)?).filter(|it| it.1).map(|it| it.0));
        }
        Ok(ids)
    }

    /// Forgets the rows with these ids.
    pub fn remove(&mut self, ids: impl IntoIterator<Item = RowId>) {
        for id in ids {
            let (&first, chunk) =
                self.chunks.range_mut(..=id).next_back().expect("the row is held");
            let position = chunk.position(id);
            chunk.held[position] = false;
            chunk.held_count -= 1;
            if chunk.held_count == 0 {
                self.chunks.remove(&first);
            }
        }
    }

    /// Frees removed rows, so that one slow row does not keep its whole batch.
    pub fn compact(&mut self) -> Result<(), ArrowError> {
        for chunk in self.chunks.values_mut().filter(|it| it.held_count < it.ids.len()) {
            let held = std::mem::replace(&mut chunk.held, vec![true; chunk.held_count]);
            chunk.ids = chunk.ids.iter().zip(&held).filter(|it| *it.1).map(|it| *it.0).collect();
            chunk.batch = filter_record_batch(&chunk.batch, &BooleanArray::from(held))?;
        }
        Ok(())
    }

    /// The held rows, in order of arrival.
    pub fn save(&mut self) -> Result<SavedRows, ArrowError> {
        self.compact()?;
        SavedRows::encode(self.chunks.values().map(|chunk| &chunk.batch))
    }
}

impl Chunk {
    fn position(&self, id: RowId) -> usize {
        self.ids.partition_point(|other| *other < id)
    }
}
