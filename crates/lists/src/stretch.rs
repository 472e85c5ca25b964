//! What a reader of one format gives.

use arrow_array::ArrayRef;

use super::bad_records::BadRecord;

/// A stretch of a file: its rows in the file's own columns, and the records that gave none.
pub(super) struct Columns {
    pub arrays: Vec<ArrayRef>,
    pub rows: usize,
    pub bad: Vec<BadRecord>,
}
