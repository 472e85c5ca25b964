//! What a value was computed from: the row, where its BLOBs lay, and what they held.
//!
//! BLOBs that still lie in the same place are the same. A compaction moves them, and then only their
//! content tells.

use std::sync::Arc;

use arrow_array::cast::AsArray;
use arrow_array::types::{Decimal128Type, UInt64Type};
use arrow_array::{ArrayRef, Decimal128Array, NullArray, RecordBatch, UInt64Array};
use arrow_schema::ArrowError;
use blobflow_blob::takedown::Digest;
use blobflow_columns::order::derive_seed;
use blobflow_table::files::name_of;
use xxhash_rust::xxh3::xxh3_64_with_seed;

/// The first columns of a batch of computed values.
pub(crate) const COLUMNS: [&str; 4] = ["__name__", "__place__", "__content__", "__key__"];

/// Adds a BLOB's place to the hash of those before it in its row.
pub(crate) fn add_place(sum: u64, path: &str, offset: u64) -> u64 {
    xxh3_64_with_seed(name_of(path).as_bytes(), derive_seed(sum, offset))
}

/// Adds a BLOB's size and CRC-32 to the hash of those before it in its row.
pub(crate) fn add_content(sum: u64, size: u64, crc: u32) -> u64 {
    derive_seed(sum, size << 32 | u64::from(crc))
}

/// A batch with the [`COLUMNS`]. `keys` are a primary-key table's leading ones.
pub(super) fn batch(
    names: &[Digest],
    (places, contents): (Vec<u64>, Vec<u64>),
    keys: Option<ArrayRef>,
) -> Result<RecordBatch, ArrowError> {
    let columns: [ArrayRef; 4] = [
        Arc::new(Decimal128Array::from_iter_values(names.iter().map(|it| it.0.cast_signed()))),
        Arc::new(UInt64Array::from(places)),
        Arc::new(UInt64Array::from(contents)),
        keys.unwrap_or_else(|| Arc::new(NullArray::new(names.len()))),
    ];
    RecordBatch::try_from_iter_with_nullable(
        COLUMNS.into_iter().zip(columns).map(|it| (it.0, it.1, true)),
    )
}

/// A view of such a batch.
pub(crate) struct Stamps<'a>(pub &'a RecordBatch);

impl<'a> Stamps<'a> {
    pub fn names(&self) -> impl Iterator<Item = Digest> + use<'a> {
        let names = self.0.column(0).as_primitive::<Decimal128Type>().values().iter();
        names.map(|name| Digest(name.cast_unsigned()))
    }

    pub fn places(&self) -> &'a [u64] {
        self.0.column(1).as_primitive::<UInt64Type>().values()
    }

    pub fn content(&self, row: usize) -> u64 {
        self.0.column(2).as_primitive::<UInt64Type>().value(row)
    }

    pub fn keys(&self) -> &'a ArrayRef {
        self.0.column(3)
    }
}
