//! Probes an index as of one snapshot.

use std::path::PathBuf;
use std::sync::Arc;

use arrow_array::{ArrayRef, RecordBatch, UInt32Array};
use arrow_row::Rows;
use arrow_select::take::take;
use blobflow_runtime::BoxError;
use blobflow_table::ReadError;
use redb::ReadableTable;

use super::layout::{Identity, Layout};
use super::store::{Entries, ROW, Store};

/// An index as of one snapshot. Later refreshes neither change it nor wait for it.
pub(crate) struct View {
    pub(super) entries: Entries,
    pub(super) store: Arc<Store>,
    pub(super) layout: Arc<Layout>,
    pub(super) dir: PathBuf,
}

/// The rows that match a batch of keys, in the order of the keys.
#[derive(Debug)]
pub(crate) struct Matches {
    /// The matching rows, in the index's schema.
    pub rows: RecordBatch,
    /// For each row, the position of its key.
    pub keys: UInt32Array,
    /// How many of the leading keys were probed.
    pub probed: usize,
}

/// Matching rows, still encoded.
#[derive(Default)]
struct Found {
    bytes: Vec<u8>,
    ends: Vec<usize>,
    keys: Vec<u32>,
    probed: usize,
}

impl View {
    /// Finds the rows for `keys`: one array for each key column, in the table's own types. NULL
    /// equals NULL. It may wait for the disk.
    ///
    /// It takes no further key once the matches hold `byte_limit` bytes.
    pub(crate) fn probe(&self, keys: &[ArrayRef], byte_limit: usize) -> Result<Matches, ReadError> {
        let Layout { schema, keys: key_codec, values, .. } = &*self.layout;
        let found = self.find(&key_codec.encode(keys)?, byte_limit);
        let found = found.map_err(|cause| ReadError::cache(&self.dir, cause))?;
        let mut start = 0;
        let rows =
            found.ends.iter().map(|&end| &found.bytes[std::mem::replace(&mut start, end)..end]);
        let mut columns: Vec<_> = values.columns.iter().zip(values.decode(rows)?).collect();
        let positions = UInt32Array::from(found.keys);
        for (column, key) in key_codec.columns.iter().zip(keys) {
            columns.push((column, take(key, &positions, None)?));
        }
        columns.sort_by_key(|(column, _)| **column);
        columns.dedup_by_key(|(column, _)| **column);
        let columns = columns.into_iter().map(|(_, array)| array).collect();
        let rows = RecordBatch::try_new(schema.clone(), columns)?;
        Ok(Matches { rows, keys: positions, probed: found.probed })
    }

    fn find(&self, keys: &Rows, byte_limit: usize) -> Result<Found, BoxError> {
        let (mut found, mut prefix) = (Found::default(), ROW.to_vec());
        for key in keys {
            prefix.truncate(ROW.len());
            prefix.extend_from_slice(key.data());
            if let Identity::Key = self.layout.identity {
                self.entries.get(prefix.as_slice())?.inspect(|row| found.push(row.value()));
            } else {
                for entry in self.entries.range(prefix.as_slice()..)? {
                    let (key, row) = entry?;
                    if !key.value().starts_with(&prefix) {
                        break;
                    }
                    found.push(row.value());
                }
            }
            found.probed += 1;
            if found.bytes.len() + size_of_val(found.ends.as_slice()) >= byte_limit {
                break;
            }
        }
        Ok(found)
    }
}

impl Found {
    fn push(&mut self, row: &[u8]) {
        self.bytes.extend_from_slice(row);
        self.ends.push(self.bytes.len());
        self.keys.push(self.probed as u32);
    }
}
