//! What a value was computed from: the row, where its BLOBs lay, what they held, and its other cells.
//!
//! BLOBs that still lie in the same place are the same. A compaction moves them, and then only their
//! content tells.

use std::sync::Arc;

use arrow_array::cast::AsArray;
use arrow_array::types::{Decimal128Type, UInt64Type};
use arrow_array::{ArrayRef, Decimal128Array, NullArray, RecordBatch, UInt64Array};
use arrow_schema::ArrowError;
use blobflow_blob::takedown::Digest;
use blobflow_columns::codec::Codec;
use blobflow_columns::order::derive_seed;
use blobflow_table::files::name_of;
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

/// The first columns of a batch of computed values.
pub(crate) const COLUMNS: [&str; 5] =
    ["__name__", "__place__", "__content__", "__key__", "__cells__"];

/// The columns whose change makes a computed value outdated.
#[derive(Clone, Debug, Default)]
pub(crate) struct Inputs {
    pub blobs: Vec<String>,
    pub plain: Vec<String>,
}

/// For each row, a hash of its cells in the `plain` columns.
pub(crate) fn cells(rows: &RecordBatch, plain: &[String]) -> Result<Vec<u64>, ArrowError> {
    if plain.is_empty() {
        return Ok(vec![0; rows.num_rows()]);
    }
    let columns = plain.iter().map(|name| rows.schema_ref().index_of(name));
    let codec = Codec::new(rows.schema_ref(), columns.collect::<Result<_, _>>()?)?;
    Ok(codec.pick(rows.columns())?.iter().map(|row| xxh3_64(row.data())).collect())
}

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
    [places, contents, cells]: [Vec<u64>; 3],
    keys: Option<ArrayRef>,
) -> Result<RecordBatch, ArrowError> {
    let columns: [ArrayRef; 5] = [
        Arc::new(Decimal128Array::from_iter_values(names.iter().map(|it| it.0.cast_signed()))),
        Arc::new(UInt64Array::from(places)),
        Arc::new(UInt64Array::from(contents)),
        keys.unwrap_or_else(|| Arc::new(NullArray::new(names.len()))),
        Arc::new(UInt64Array::from(cells)),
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

    pub fn cells(&self) -> &'a [u64] {
        self.0.column(4).as_primitive::<UInt64Type>().values()
    }
}
