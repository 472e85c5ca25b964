//! Gives each host's rows to one shard.
//!
//! Every shard reads every row, and keeps those whose host hashes to it. Checkpoints rely on this
//! rule: changing it needs a new version of the position.

use arrow_array::cast::AsArray;
use arrow_array::{Array, RecordBatch};
use arrow_schema::DataType;
use blobflow_columns::url_source::position_of;
use serde::{Deserialize, Serialize};
use url::Url;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::ListError;
use crate::formats::Shard;
use crate::setting::SHARD_BY_HOST;

/// Keeps the choice of a shard independent of other hashes of the host.
const SEED: u64 = 0x5348_4152_4400_0000;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct HostShard {
    pub shard: Shard,
    /// The column of URLs.
    pub column: String,
}

impl HostShard {
    /// For each row, the number by which it is dealt to a shard.
    pub fn hashes(&self, batch: &RecordBatch) -> Result<Vec<u64>, ListError> {
        if batch.num_rows() == 0 {
            return Ok(Vec::new());
        }
        let urls = position_of(batch.schema_ref(), &self.column).map(|at| batch.column(at));
        let hashes = urls.and_then(|urls| host_hashes(urls)).ok_or_else(|| ListError::Setting {
            problem: format!("{SHARD_BY_HOST} needs URLs as text in the column {:?}", self.column),
        })?;
        Ok(hashes.into_iter().map(Option::unwrap_or_default).collect())
    }
}

/// For each row, the hash of its first URL's host, if it has a URL. `None` for any other type.
fn host_hashes(values: &dyn Array) -> Option<Vec<Option<u64>>> {
    let cast = |to: &DataType| host_hashes(&arrow_cast::cast(values, to).ok()?);
    let (items, offsets) = match values.data_type() {
        DataType::Utf8 => {
            return Some(values.as_string::<i32>().iter().map(|url| url.map(host_hash)).collect());
        }
        DataType::List(_) => (values.as_list::<i32>().values(), values.as_list().value_offsets()),
        DataType::Map(..) => (values.as_map().values(), values.as_map().value_offsets()),
        DataType::LargeList(item) | DataType::FixedSizeList(item, _) => {
            return cast(&DataType::List(item.clone()));
        }
        DataType::Dictionary(_, plain) => return cast(plain),
        DataType::LargeUtf8 | DataType::Utf8View | DataType::Null => return cast(&DataType::Utf8),
        _ => return None,
    };
    let hashes = host_hashes(items)?;
    let first = |(row, ends): (usize, &[i32])| {
        let items = &hashes[ends[0] as usize..ends[1] as usize];
        items.iter().find_map(|hash| *hash).filter(|_| values.is_valid(row))
    };
    Some(offsets.windows(2).enumerate().map(first).collect())
}

/// HTTP and HTTPS on their usual ports count as one host. Any other value, such as a path or an
/// object in a bucket, is hashed whole, which spreads those evenly.
fn host_hash(text: &str) -> u64 {
    let url = Url::parse(text.trim_start_matches(|it: char| !it.is_ascii_alphabetic()).trim_end());
    let url = url.ok().filter(|url| matches!(url.scheme(), "http" | "https"));
    let name = url.as_ref().and_then(Url::host_str).map_or(text, |name| name.trim_end_matches('.'));
    let port = url.as_ref().and_then(Url::port).unwrap_or(0);
    xxh3_64_with_seed(name.as_bytes(), SEED + u64::from(port))
}
