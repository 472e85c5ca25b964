//! The result of one read from a list, in any format.

use arrow_array::ArrayRef;

use super::bad_records::BadRecord;

/// Consecutive records of a file: the good ones as arrays in the file's column order, and the bad
/// ones.
pub(super) struct Columns {
    pub arrays: Vec<ArrayRef>,
    pub rows: usize,
    pub bad: Vec<BadRecord>,
}
