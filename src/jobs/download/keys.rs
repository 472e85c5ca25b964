//! Gives each row its key, before rows part ways and lose their order.

use std::sync::Arc;

use arrow_array::cast::AsArray;
use arrow_array::{RecordBatch, StringArray};
use arrow_cast::display::array_value_to_string;
use arrow_schema::ArrowError;
use blobflow_columns::column::{self, ColumnError};
use blobflow_columns::secrets::without_secrets;
use blobflow_columns::url_source::position_of;
use blobflow_lists::{ListError, ValueHash, ValueSet};
use blobflow_runtime::{BoxError, Operator, Saved, Snapshot, TaskContext, TaskError, async_trait};
use blobflow_shards::index;
use blobflow_shards::sample::key::{KeyColumn, numbered};
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64;

#[derive(Serialize, Deserialize)]
enum Stored {
    V1 { rows: u64 },
}

/// The keys of a folder's samples. A resumed job meets them again, but with the same URLs.
pub(super) struct TakenKeys {
    url_column: String,
    /// Each key alone, and with the hash of its URL as the seed.
    keys: ValueSet,
}

impl TakenKeys {
    pub(super) fn new(url_column: &str, keys: ValueSet) -> Self {
        Self { url_column: url_column.to_owned(), keys }
    }

    pub(super) fn add(&mut self, samples: &RecordBatch) -> Result<(), BoxError> {
        for (key, url) in self.keys_and_urls(samples)? {
            for seed in [0, url] {
                self.keys.insert(hash(key, seed)).map_err(ListError::Spill)?;
            }
        }
        Ok(())
    }

    /// The first key of `rows` that a sample of another URL has.
    fn clash<'a>(&self, rows: &'a RecordBatch) -> Result<Option<&'a str>, TaskError> {
        for (key, url) in self.keys_and_urls(rows)? {
            let has = |seed| self.keys.contains(hash(key, seed)).map_err(ListError::Spill);
            if has(0)? && !has(url)? {
                return Ok(Some(key));
            }
        }
        Ok(None)
    }

    /// Rows that lack a column give none: the download refuses them with a better message.
    fn keys_and_urls<'a>(&self, rows: &'a RecordBatch) -> Result<Vec<(&'a str, u64)>, ArrowError> {
        let named = |name| column::position(rows.schema_ref(), name).map(|at| rows.column(at));
        let keys = named(index::KEY).and_then(|keys| keys.as_string_opt::<i32>());
        // A file that was stored as it is has only its path.
        let urls = position_of(rows.schema_ref(), &self.url_column).map(|at| rows.column(at));
        let (Some(keys), Some(urls)) = (keys, urls.or(named("path"))) else { return Ok(vec![]) };
        let seed = |row| {
            array_value_to_string(urls, row).map(|url| xxh3_64(without_secrets(&url).as_bytes()))
        };
        (0..rows.num_rows()).map(|row| Ok((keys.value(row), seed(row)?))).collect()
    }
}

fn hash(key: &str, seed: u64) -> ValueHash {
    ValueHash::of_key(key.as_bytes(), seed)
}

/// Adds the column `__key__`. It runs as one task.
pub(super) struct AddKeys {
    column: Option<(String, KeyColumn)>,
    /// This process's index, and the number of processes. They take the row numbers in turn.
    share: (u64, u64),
    rows: u64,
    taken: Option<TakenKeys>,
}

impl AddKeys {
    pub(super) fn new(column: Option<&str>, share: Option<(usize, usize)>) -> Self {
        let (index, count) = share.unwrap_or((0, 1));
        let column = column.map(|name| (name.to_owned(), KeyColumn::new(name)));
        Self { column, share: (index as u64, count as u64), rows: 0, taken: None }
    }

    /// Also refuses a repeated or `taken` key. It cannot resume, because it does not save the keys.
    pub(super) fn checking(name: &str, seen: ValueSet, taken: TakenKeys) -> Self {
        let column = Some((name.to_owned(), KeyColumn::new(name).refusing_repeats(seen)));
        Self { column, taken: Some(taken), ..Self::new(None, None) }
    }

    pub(super) fn with_keys(&mut self, rows: RecordBatch) -> Result<RecordBatch, TaskError> {
        let (first, (index, count)) = (self.rows, self.share);
        self.rows += rows.num_rows() as u64;
        let keys: Vec<_> = match &mut self.column {
            Some((name, keys)) => {
                keys.keys(rows.column(column::find(rows.schema_ref(), name)?.0))?
            }
            None => (first..self.rows).map(|row| numbered(row * count + index)).collect(),
        };
        let keys = (index::key_field(), Arc::new(StringArray::from(keys)) as _);
        let rows = index::batch_of(index::columns_of(&rows).chain([keys]))?;
        if let (Some(taken), Some((name, _))) = (&self.taken, &self.column)
            && let Some(key) = taken.clash(&rows)?
        {
            let problem = format!(
                "the folder already has a sample `{key}` of another URL; give new rows new keys, \
                 or use a new folder"
            );
            return Err(ColumnError::new(name, problem).into());
        }
        Ok(rows)
    }
}

#[async_trait]
impl Operator for AddKeys {
    type In = RecordBatch;
    type Out = RecordBatch;

    async fn open(&mut self, _: &TaskContext, saved: &Saved) -> Result<(), TaskError> {
        self.rows = saved.all()?.pop().map_or(0, |Stored::V1 { rows }| rows);
        Ok(())
    }

    async fn process(&mut self, batches: Vec<RecordBatch>) -> Result<Vec<RecordBatch>, TaskError> {
        batches.into_iter().map(|rows| self.with_keys(rows)).collect()
    }

    fn save(&mut self, snapshot: &mut Snapshot) -> Result<(), TaskError> {
        Ok(snapshot.put(&Stored::V1 { rows: self.rows })?)
    }
}
