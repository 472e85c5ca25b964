//! A list's rows by their keys, within a memory limit.

use std::io;
use std::path::Path;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use arrow_array::{ArrayRef, RecordBatch};
use arrow_cast::display::array_value_to_string;
use arrow_schema::{ArrowError, Field, FieldRef, Schema, SchemaRef};
use blobflow_columns::batch::row_keys;
use blobflow_columns::codec::Codec;
use blobflow_columns::column;
use blobflow_columns::row_store::RowStore;
use blobflow_columns::secrets::without_secrets;
use blobflow_lists::{ValueHash, ValueIndex, ValueIndexBuilder};
use blobflow_runtime::{CancellationToken, lock};

use super::new_column::NewColumn;
use crate::jobs::curate::types::fitted;
use crate::jobs::error::Error;

/// Rows are taken from the store up to this size and this number at a time.
const TAKEN: (u64, u64) = (4 << 20, 8192);

/// Gathers a [`KeyedList`]. Every method may block.
pub(super) struct ListBuilder {
    schema: SchemaRef,
    keys: usize,
    rows: RowStore,
    index: ValueIndexBuilder,
    /// For each column, unless the table has it.
    new_columns: Vec<Option<NewColumn>>,
}

pub(super) struct KeyedList {
    keys: usize,
    pub count: u64,
    rows: Mutex<RowStore>,
    index: ValueIndex,
    /// A bit for each row whose key the table has, or that repeats an earlier one.
    is_accounted_for: Vec<AtomicU64>,
    repeats: u64,
}

/// The hash of each row's key, unless a part of that is NULL.
fn hashes(key: &[ArrayRef]) -> Result<Vec<Option<ValueHash>>, ArrowError> {
    let hash = |(row, bytes): (usize, &[u8])| {
        key.iter().all(|it| it.is_valid(row)).then(|| ValueHash::of_key(bytes, 0))
    };
    Ok(row_keys(key)?.iter().map(|it| it.data()).enumerate().map(hash).collect())
}

fn on_disk(error: ArrowError) -> Error {
    match error {
        ArrowError::IoError(_, cause) => Error::Spill(cause),
        other => other.into(),
    }
}

impl ListBuilder {
    /// The first `keys` of the `fields` are the key.
    pub fn new(
        fields: Vec<Field>,
        new_columns: Vec<Option<NewColumn>>,
        keys: usize,
        memory: u64,
        folder: &Path,
        stop: CancellationToken,
    ) -> Self {
        let schema = SchemaRef::new(Schema::new(fields));
        let rows = RowStore::new(schema.clone(), memory / 8 * 3, folder.into());
        Self {
            schema,
            keys,
            rows,
            index: ValueIndexBuilder::new(memory / 8 * 3, folder.into(), stop),
            new_columns,
        }
    }

    pub fn push(&mut self, rows: &RecordBatch) -> Result<(), Error> {
        let mut columns = Vec::new();
        for (field, new) in self.schema.fields().iter().zip(&mut self.new_columns) {
            let values = rows.column(column::find(rows.schema_ref(), field.name())?.0);
            new.iter_mut().for_each(|new| new.see(values));
            columns.push(fitted(values, field)?);
        }
        for (number, hash) in (self.rows.rows()..).zip(hashes(&columns[..self.keys])?) {
            hash.map_or(Ok(()), |hash| self.index.insert(hash, number)).map_err(Error::Spill)?;
        }
        self.rows.push(RecordBatch::try_new(self.schema.clone(), columns)?).map_err(on_disk)
    }

    /// The columns that the table lacks, in the types that it should get.
    pub fn new_fields(&self) -> Vec<Field> {
        let typed = |(field, new): (&FieldRef, &Option<NewColumn>)| {
            Some(new.as_ref()?.field(field.name()).unwrap_or(field.as_ref().clone()))
        };
        self.schema.fields().iter().zip(&self.new_columns).filter_map(typed).collect()
    }

    /// Fails if a key is repeated with different values.
    pub fn finish(self) -> Result<KeyedList, Error> {
        let (count, index) = (self.rows.rows(), self.index.finish().map_err(Error::Spill)?);
        let is_accounted_for = (0..count.div_ceil(64)).map(|_| AtomicU64::new(0)).collect();
        let mut list = KeyedList {
            keys: self.keys,
            count,
            rows: self.rows.into(),
            index,
            is_accounted_for,
            repeats: 0,
        };
        list.repeats = list.check_repeats(&self.schema)?;
        Ok(list)
    }
}

impl KeyedList {
    fn at_once(&self) -> usize {
        (TAKEN.0 / lock(&self.rows).row_weight().max(1)).clamp(1, TAKEN.1) as usize
    }

    fn check_repeats(&self, schema: &Schema) -> Result<u64, Error> {
        let codec = Codec::new(schema, (0..schema.fields().len()).collect())?;
        let (mut all, mut count) = (self.index.repeats().map_err(Error::Spill)?, 0);
        loop {
            let some: io::Result<(Vec<_>, Vec<_>)> = all.by_ref().take(self.at_once()).collect();
            let (firsts, repeats) = some.map_err(Error::Spill)?;
            if repeats.is_empty() {
                return Ok(count);
            }
            let (first, repeat) = (self.take(&firsts)?, self.take(&repeats)?);
            let (one, other) = (codec.encode(first.columns())?, codec.encode(repeat.columns())?);
            if let Some(row) = one.iter().zip(&other).position(|(one, other)| one != other) {
                let names: Vec<_> =
                    schema.fields()[..self.keys].iter().map(|it| &**it.name()).collect();
                return Err(Error::RepeatedKey(format!(
                    "{} {:?}",
                    names.join(","),
                    self.key_at(&first, row)?
                )));
            }
            repeats.iter().for_each(|number| self.account_for(*number));
            count += repeats.len() as u64;
        }
    }

    /// For each of a table's rows with this `key`, the number of the list's row that has it too.
    pub fn find(&self, key: &[ArrayRef]) -> Result<Vec<Option<u64>>, Error> {
        let find = |hash: Option<ValueHash>| hash.map_or(Ok(None), |hash| self.index.get(hash));
        hashes(key)?.into_iter().map(find).collect::<Result<_, _>>().map_err(Error::Spill)
    }

    pub fn take(&self, numbers: &[u64]) -> Result<RecordBatch, Error> {
        lock(&self.rows).take(numbers).map_err(on_disk)
    }

    /// Notes that the table has the key of this row.
    pub fn account_for(&self, number: u64) {
        self.is_accounted_for[number as usize / 64].fetch_or(1 << (number % 64), Relaxed);
    }

    /// How many keys have matched, how many have not, and the first `most` of those.
    pub fn tally(&self, most: usize) -> Result<(u64, u64, Vec<String>), Error> {
        let words = || self.is_accounted_for.iter().map(|word| word.load(Relaxed));
        let accounted_for: u64 = words().map(|word| u64::from(word.count_ones())).sum();
        let open = (0..).step_by(64).zip(words()).filter(|it| it.1 != u64::MAX);
        let open = open.flat_map(|(first, word): (u64, _)| {
            (0..64).filter(move |bit| word >> bit & 1 == 0).map(move |bit| first + bit)
        });
        let (open, mut keys): (Vec<_>, _) =
            (open.take_while(|it| *it < self.count).take(most).collect(), Vec::new());
        for some in open.chunks(self.at_once()) {
            let rows = self.take(some)?;
            for row in 0..rows.num_rows() {
                keys.push(self.key_at(&rows, row)?);
            }
        }
        Ok((accounted_for - self.repeats, self.count - accounted_for, keys))
    }

    fn key_at(&self, rows: &RecordBatch, row: usize) -> Result<String, ArrowError> {
        let parts = rows.columns()[..self.keys].iter().map(|it| array_value_to_string(it, row));
        Ok(without_secrets(&parts.collect::<Result<Vec<_>, _>>()?.join(",")).into_owned())
    }
}
