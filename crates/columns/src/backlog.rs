//! Rows that an operator has taken in and not yet emitted.

use std::collections::VecDeque;

use arrow_array::RecordBatch;
use blobflow_runtime::{Load, Snapshot, TaskError};
use serde::{Deserialize, Serialize};

use crate::batch::SavedRows;

/// With this many rows waiting, the operator stops taking input.
const LIMIT: usize = 4096;

/// A waiting batch in a checkpoint.
#[derive(Serialize, Deserialize)]
pub enum SavedBatch {
    /// Version 1 of the stored format.
    V1(SavedRows),
}

/// Batches that wait in their order of arrival.
#[derive(Default)]
pub struct Backlog {
    batches: VecDeque<RecordBatch>,
    rows: usize,
}

impl Backlog {
    /// Decodes saved batches.
    pub fn restore(saved: Vec<SavedBatch>) -> Result<Vec<RecordBatch>, TaskError> {
        let mut batches = Vec::new();
        for SavedBatch::V1(rows) in saved {
            batches.extend(rows.decode()?);
        }
        Ok(batches)
    }

    /// Puts the waiting rows into a checkpoint.
    pub fn save(&self, snapshot: &mut Snapshot) -> Result<(), TaskError> {
        for batch in &self.batches {
            snapshot.put(&SavedBatch::V1(SavedRows::encode([batch])?))?;
        }
        Ok(())
    }

    /// Adds batches at the end.
    pub fn extend(&mut self, batches: Vec<RecordBatch>) {
        for batch in batches.into_iter().filter(|batch| batch.num_rows() > 0) {
            self.rows += batch.num_rows();
            self.batches.push_back(batch);
        }
    }

    /// The batch to work on next.
    pub fn oldest(&self) -> Option<&RecordBatch> {
        self.batches.front()
    }

    /// Forgets the first `rows` of the oldest batch.
    pub fn consume(&mut self, rows: usize) {
        self.rows -= rows;
        if let Some(batch) = self.batches.pop_front().filter(|batch| rows < batch.num_rows()) {
            self.batches.push_front(batch.slice(rows, batch.num_rows() - rows));
        }
    }

    /// How full it is.
    pub fn load(&self) -> Load {
        Load::of(self.rows, LIMIT)
    }
}
