//! The rows that an operator has received and not yet finished. Each checkpoint saves them.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::ops::Range;

use arrow_array::{BooleanArray, RecordBatch, new_null_array};
use arrow_schema::ArrowError;
use arrow_select::filter::filter_record_batch;
use arrow_select::interleave::interleave_record_batch;

use crate::batch::{SavedRows, row_weight};

/// Identifies a row in a [`PendingRows`]. Ids count up in order of arrival.
pub type RowId = u64;

/// Holds batches of one schema, whose rows leave in any order.
#[derive(Default)]
pub struct PendingRows {
    /// Keyed by the id of the chunk's first row, even after that row has been removed.
    chunks: BTreeMap<RowId, Chunk>,
    next_id: RowId,
    weight: u64,
}

struct Chunk {
    batch: RecordBatch,
    ids: Vec<RowId>,
    needs: Vec<Need>,
    held_count: usize,
    row_weight: u64,
}

/// How much of a row is still needed.
#[derive(Clone, Copy, PartialEq)]
enum Need {
    All,
    /// All but the columns that [`PendingRows::shed`] was given.
    Some,
    None,
}

impl PendingRows {
    /// Keeps the rows of `batch`, and returns the ids that they get.
    pub fn add(&mut self, batch: RecordBatch) -> Range<RowId> {
        let (rows, first) = (batch.num_rows(), self.next_id);
        self.next_id += rows as u64;
        let (ids, needs) = ((first..self.next_id).collect(), vec![Need::All; rows]);
        if rows > 0 {
            let row_weight = row_weight(&batch);
            self.weight += row_weight * rows as u64;
            self.chunks.insert(first, Chunk { batch, ids, needs, held_count: rows, row_weight });
        }
        first..self.next_id
    }

    /// The ids from the oldest batch that has a held row to the next that will be given.
    pub fn span(&self) -> Range<RowId> {
        self.chunks.keys().next().copied().unwrap_or(self.next_id)..self.next_id
    }

    /// About how much memory the held rows took when they were added.
    pub fn weight(&self) -> u64 {
        self.weight
    }

    /// Says that these rows need `columns` no more. Those become NULL once that holds for a whole batch.
    pub fn shed(
        &mut self,
        ids: impl IntoIterator<Item = RowId>,
        columns: &[usize],
    ) -> Result<(), ArrowError> {
        let firsts: BTreeSet<_> = ids.into_iter().map(|id| self.set(id, Need::Some).0).collect();
        for first in firsts {
            let Some(chunk) = self.chunks.get_mut(&first) else { continue };
            if !chunk.needs.contains(&Need::All) {
                let (schema, mut all, rows) = chunk.batch.clone().into_parts();
                columns.iter().for_each(|&at| all[at] = new_null_array(all[at].data_type(), rows));
                chunk.batch = RecordBatch::try_new(schema, all)?;
            }
        }
        Ok(())
    }

    /// Gives the row's chunk, with its key.
    fn set(&mut self, id: RowId, need: Need) -> (RowId, &mut Chunk) {
        let (&first, chunk) = self.chunks.range_mut(..=id).next_back().expect("the row is held");
        let position = chunk.position(id);
        chunk.needs[position] = need;
        (first, chunk)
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
            let (first, chunk) = self.set(id, Need::None);
            chunk.held_count -= 1;
            let (is_empty, weight) = (chunk.held_count == 0, chunk.row_weight);
            self.weight -= weight;
            if is_empty {
                self.chunks.remove(&first);
            }
        }
    }

    /// Frees removed rows, so that one slow row does not keep its whole batch.
    pub fn compact(&mut self) -> Result<(), ArrowError> {
        for chunk in self.chunks.values_mut().filter(|it| it.held_count < it.ids.len()) {
            let held: Vec<_> = chunk.needs.iter().map(|need| *need != Need::None).collect();
            chunk.needs.retain(|need| *need != Need::None);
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
