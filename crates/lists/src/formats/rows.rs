//! What every format does.

use std::io;
use std::ops::Range;

use arrow_array::{ArrayRef, RecordBatch};
use arrow_schema::Field;
use serde::{Deserialize, Serialize};

use super::text::TextList;
use super::text::buffer::Place;
use crate::finding::ListFile;

/// The records of one open list that belong to this shard.
pub(crate) trait Rows: Send {
    /// False if its format has only text.
    fn has_types(&self) -> bool {
        false
    }

    /// All of the file's columns, as it names them.
    fn fields(&self) -> io::Result<Vec<Field>>;

    /// Prepares for the first read. `deal` decides which records of a text belong to this shard.
    /// Those up to the offset `taken_to` were taken before, and `u64::MAX` is all in any format.
    fn begin(&mut self, deal: u64, taken_to: u64);

    /// Moves on to a cursor that an earlier run reached in the same file.
    fn seek(&mut self, file: &ListFile, cursor: Cursor) -> io::Result<()>;

    /// Returns up to `most` rows, which may be none, or `None` at the end.
    fn read(&mut self, most: usize) -> io::Result<Option<Stretch>>;

    fn cursor(&self) -> Cursor;

    /// The cursor just after a row of the last batch, and that row's [`BadRecord::number`].
    fn cursor_after(&self, row: usize) -> (Cursor, u64);

    /// A row of `batch`, which is the last one read, as a bad record.
    fn bad_record(&self, batch: &RecordBatch, row: usize, problem: String) -> BadRecord;

    /// Of the records read so far, those up to this [`BadRecord::number`] were taken before.
    fn taken_records(&self) -> u64;

    fn stored_bytes_read(&self) -> u64;

    /// The rows of each of `count` shards, or `None` if they are dealt in turn.
    fn runs_of_shards(&self, _count: u64) -> Option<Vec<Range<u64>>> {
        None
    }

    /// The number by which a row of the last batch is dealt to a shard, unless that is its place.
    fn deal_of(&self, _row: usize) -> Option<u64> {
        None
    }

    /// A format without fixed columns reads into `fields` from here on, and returns true.
    fn adopt(&mut self, _fields: &[Field]) -> bool {
        false
    }

    /// Its first records if they are JSON, and the key that they stand under in their file.
    fn examples(&self) -> (&[String], Option<&str>) {
        (&[], None)
    }

    /// Whether its batches lack the columns that its part does not read.
    fn leaves_out_unread(&self) -> bool {
        false
    }

    fn as_text(&mut self) -> Option<&mut TextList> {
        None
    }
}

/// A point between two records. Stored in checkpoints.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Cursor {
    pub records: u64,
    pub place: Place,
}

/// A record that gives no row.
pub(crate) struct BadRecord {
    /// Counts the file's records from 1.
    pub number: u64,
    /// Parquet has no lines.
    pub line: Option<u64>,
    pub bytes: Vec<u8>,
    pub problem: String,
}

/// Consecutive records of a file: the good ones as arrays in the file's column order, and the bad
/// ones.
pub(crate) struct Stretch {
    pub arrays: Vec<ArrayRef>,
    pub rows: usize,
    pub bad: Vec<BadRecord>,
}
