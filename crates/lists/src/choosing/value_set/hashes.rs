//! Hashes the cells of Arrow columns.

use arrow_array::cast::AsArray;
use arrow_array::{Array, ArrayRef};
use arrow_cast::cast;
use arrow_schema::{ArrowError, DataType};
use blobflow_columns::batch::row_keys;
use xxhash_rust::xxh3::{xxh3_128, xxh3_128_with_seed};

/// Stands for a value. Among a billion values, two share one with a chance below 1 in 10^20.
#[doc(hidden)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ValueHash(pub(super) u128);

impl ValueHash {
    /// The hash of a row of several columns, from its [`row_keys`] and a `seed` that tells sets of
    /// such rows apart.
    pub fn of_key(key: &[u8], seed: u64) -> Self {
        Self(xxh3_128_with_seed(key, seed))
    }

    /// 64 of the bits, for dealing values to shards or parts. The set's own tables depend mostly on
    /// others.
    pub fn short(self) -> u64 {
        (self.0 >> 32) as u64
    }
}

/// The hash of each cell, or `None` for NULL.
///
/// Shards deal rows by these hashes, so they must not change between releases. An integer hashes
/// as its digits, and so keeps its hash when a new list widens the column or makes it text.
pub fn hash_values(column: &ArrayRef) -> Result<Vec<Option<ValueHash>>, ArrowError> {
    let hash = |bytes: &[u8]| ValueHash(xxh3_128(bytes));
    Ok(match column.data_type() {
        DataType::Dictionary(_, values) => hash_values(&cast(column, values)?)?,
        plain if plain.is_string() || plain.is_integer() => {
            let texts = cast(column, &DataType::Utf8)?;
            texts.as_string::<i32>().iter().map(|text| Some(hash(text?.as_bytes()))).collect()
        }
        _ => {
            let keys = row_keys(std::slice::from_ref(column))?;
            let cell = |row| column.is_valid(row).then(|| hash(keys.row(row).data()));
            (0..column.len()).map(cell).collect()
        }
    })
}
