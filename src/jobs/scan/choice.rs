//! Which of a dataset's rows are wanted.

use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use arrow_array::types::{Decimal128Type, DecimalType};
use arrow_array::{ArrayRef, BooleanArray, Decimal128Array, RecordBatch, UInt64Array};
use arrow_schema::{DataType, Field, Schema, SchemaRef};
use arrow_select::filter::filter_record_batch;
use blobflow_blob::{Place, arrays};
use blobflow_columns::column::ColumnError;
use blobflow_columns::order::derive_seed;
use blobflow_lists::{RowFilter, ValueSet, blob_stand_in, hash_values};
use blobflow_runtime::CancellationToken;

use super::schedule::Epoch;
use super::view::{Run, View};
use crate::jobs::error::Error;

/// The fields apply in this order.
#[derive(Clone, Debug, Default)]
pub(crate) struct Choice {
    /// Whether to leave out the rows that say that they are erased.
    pub hides_erased: bool,
    pub filter: Option<RowFilter>,
    /// Of the rows that have a BLOB, only the first with each value in this column stays.
    pub distinct: Option<String>,
    pub part: Option<Part>,
    pub shuffle: Option<u64>,
    pub block: u64,
    pub limit: Option<u64>,
    pub shard: Option<(u64, u64)>,
    /// It also leaves out the rows that lack one of their BLOBs.
    pub epoch: Option<Epoch>,
    /// So does this, and the other rows get their [stamps](super::stamps).
    pub to_compute: Option<RowTest>,
}

type Test = dyn Fn(&Run) -> Vec<bool> + Send + Sync;

/// Tells for each row whether it is wanted. It gets those of the columns `reads` that exist.
#[derive(Clone)]
pub(crate) struct RowTest {
    pub reads: Vec<String>,
    /// The plain columns that a wanted row's stamp covers.
    pub stamped: Vec<String>,
    pub test: Arc<Test>,
}

impl std::fmt::Debug for RowTest {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        self.reads.fmt(out)
    }
}

/// The rows whose hash lies in a range. Exports are split by it, so the hash must never change.
#[derive(Clone, Debug)]
pub(crate) struct Part {
    /// The default is the primary key, or else the URL. For a NULL the row's identity is hashed.
    pub by: Option<String>,
    /// In fractions of all hashes.
    pub range: Range<f64>,
}

impl Choice {
    /// Whether the rows go to a function or a model, which needs all their BLOBs.
    pub fn needs_blobs(&self) -> bool {
        self.epoch.is_some() || self.to_compute.is_some()
    }

    /// Whether all rows must be listed before the first can be given.
    pub fn needs_list(&self) -> bool {
        self.shuffle.is_some()
            || self.shard.is_some()
            || self.epoch.is_some()
            || self.distinct.is_some()
    }
}

/// How many columns a chosen row has after those that were asked for: its number in the dataset,
/// what takedowns call it, and whether it has been taken down since the snapshot.
pub(super) const HIDDEN: usize = 3;

/// Applies a [`Choice`], up to the order of the rows.
pub(crate) struct Chooser {
    view: Arc<View>,
    choice: Choice,
    /// The columns to read, of which the first are kept.
    pub reads: Vec<String>,
    /// The kept columns and the hidden ones.
    pub schema: SchemaRef,
    seen: Option<ValueSet>,
}

impl Chooser {
    /// `kept` are spelled as the dataset has them.
    pub fn new(view: &Arc<View>, kept: &[String], choice: &Choice) -> Result<Self, Error> {
        let mut choice = choice.clone();
        // A URL also keeps its part in a dataset that is built again. An upsert may change one.
        let is_keyed = view.table().is_some_and(|table| table.scan.has_primary_key());
        let is_text = |name: &&String| {
            view.schema.field_with_name(name).is_ok_and(|it| it.data_type().is_string())
        };
        let urls = view
            .blobs
            .first()
            .and_then(|blob| blob.urls.as_ref())
            .filter(is_text)
            .filter(|_| !is_keyed);
        choice.part.iter_mut().for_each(|part| part.by = part.by.take().or(urls.cloned()));
        let mut others = Vec::new();
        for name in
            choice.distinct.iter_mut().chain(choice.part.iter_mut().flat_map(|it| &mut it.by))
        {
            *name = view.column(name)?;
            if view.is_blob(name) {
                let remedy = format!(
                    "it holds BLOBs; name a column of their hashes, such as the `{name}_sha256` that the detail sha256 adds"
                );
                return Err(ColumnError::new(name, remedy).into());
            }
            others.push(name.clone());
        }
        if choice.part.is_some() && view.identity.is_empty() {
            return Err(Error::Invalid(
                "the table has neither row ids nor a primary key, so it cannot be split".into(),
            ));
        }
        others.extend(choice.part.iter().flat_map(|_| view.identity.clone()));
        // The filter tells of a column that is missing.
        let tested = choice.to_compute.iter().flat_map(|it| &it.reads);
        let tested = choice.filter.iter().flat_map(RowFilter::columns).chain(tested);
        others.extend(tested.filter_map(|it| view.column(it).ok()));
        let mut reads = kept.to_vec();
        for name in others {
            reads.extend((!reads.contains(&name)).then_some(name));
        }
        let fields = kept.iter().map(|name| view.schema.field_with_name(name).cloned());
        let mut fields = fields.collect::<Result<Vec<_>, _>>()?;
        let hidden: [_; HIDDEN] =
            [DataType::UInt64, Decimal128Type::DEFAULT_TYPE, DataType::Boolean];
        fields.extend(hidden.map(|kind| Field::new("", kind, true)));
        let this = Self {
            view: view.clone(),
            choice,
            reads,
            schema: Schema::new(fields).into(),
            seen: None,
        };
        this.matches(&RecordBatch::new_empty(view.schema.clone()))?;
        Ok(this)
    }

    /// Makes room for the values that have been seen.
    pub fn remember_in(&mut self, memory: u64, folder: &Path, stop: CancellationToken) {
        self.seen =
            self.choice.distinct.as_ref().map(|_| ValueSet::new(memory, folder.into(), stop));
    }

    pub fn may_block(&self) -> bool {
        self.seen.is_some()
    }

    /// The wanted rows of a run whose first row has this number.
    pub fn choose(&mut self, run: &Run, first: u64) -> Result<RecordBatch, Error> {
        let Run { rows, names } = run;
        let (count, kept) = (rows.num_rows(), self.schema.fields().len() - HIDDEN);
        let (mut wanted, mut withdrawn) = (self.matches(rows)?, vec![false; count]);
        if let Some(table) = self.view.table() {
            let (takedowns, is_marked) = (&table.erased.takedowns, table.erased.marked(rows));
            if !takedowns.is_empty() {
                withdrawn = takedowns.erased_rows(rows)?;
                for (withdrawn, name) in withdrawn.iter_mut().zip(names.iter().flatten()) {
                    *withdrawn |= takedowns.has_row(*name, table.mark.id);
                }
            }
            for row in (0..count).filter(|row| is_marked[*row]) {
                (wanted[row], withdrawn[row]) = (wanted[row] && !self.choice.hides_erased, false);
            }
        }
        let blobs = (0..kept).filter(|at| self.view.is_blob(&self.reads[*at]));
        let blobs: Vec<_> = blobs.map(|at| rows.column(at)).collect();
        let has = |column: &ArrayRef, row| arrays::present(column, row).next().is_some();
        for (wanted, is_due) in
            wanted.iter_mut().zip(self.choice.to_compute.iter().flat_map(|it| (it.test)(run)))
        {
            *wanted &= is_due;
        }
        if self.choice.needs_blobs() {
            (0..count).for_each(|row| wanted[row] &= blobs.iter().all(|column| has(column, row)));
        }
        if let Some((seen, name)) = self.seen.as_mut().zip(self.choice.distinct.as_ref()) {
            for (row, hash) in hash_values(named(rows, name)?)?.into_iter().enumerate() {
                if let Some(hash) =
                    hash.filter(|_| wanted[row] && blobs.iter().any(|it| has(it, row)))
                {
                    wanted[row] = seen.add(hash).map_err(Error::Spill)?;
                }
            }
        }
        if let Some(part) = &self.choice.part {
            let fractions = self.fractions(rows, part)?;
            (0..count).for_each(|row| wanted[row] &= part.range.contains(&fractions[row]));
        }
        let names = match names {
            Some(names) => {
                Decimal128Array::from_iter_values(names.iter().map(|it| it.0.cast_signed()))
            }
            None => Decimal128Array::new_null(count),
        };
        let numbers = UInt64Array::from_iter_values(first..first + count as u64);
        let hidden: [ArrayRef; HIDDEN] =
            [Arc::new(numbers), Arc::new(names), Arc::new(BooleanArray::from(withdrawn))];
        let all =
            RecordBatch::try_new(self.schema.clone(), [&rows.columns()[..kept], &hidden].concat())?;
        Ok(filter_record_batch(&all, &wanted.into())?)
    }

    fn matches(&self, rows: &RecordBatch) -> Result<Vec<bool>, Error> {
        let Some(filter) = &self.choice.filter else { return Ok(vec![true; rows.num_rows()]) };
        let mut columns = Vec::new();
        for (field, values) in rows.schema_ref().fields().iter().zip(rows.columns()) {
            let is_scalar_blob = self.view.is_blob(field.name()) && !values.data_type().is_nested();
            let values =
                if is_scalar_blob { blob_stand_in(Place::sizes(values)?)? } else { values.clone() };
            columns.push((field.name(), values, true));
        }
        Ok(filter
            .matches(&RecordBatch::try_from_iter_with_nullable(columns)?)?
            .values()
            .iter()
            .collect())
    }

    /// Each row's hash, from 0 to below 1.
    fn fractions(&self, rows: &RecordBatch, part: &Part) -> Result<Vec<f64>, Error> {
        let mut all = vec![0; rows.num_rows()];
        for name in &self.view.identity {
            for (sum, hash) in all.iter_mut().zip(hash_values(named(rows, name)?)?) {
                *sum = derive_seed(*sum, hash.unwrap_or_default().short());
            }
        }
        if let Some(name) = &part.by {
            for (sum, hash) in all.iter_mut().zip(hash_values(named(rows, name)?)?) {
                *sum = hash.map_or(*sum, |hash| derive_seed(0, hash.short()));
            }
        }
        Ok(all.into_iter().map(|hash| (hash >> 11) as f64 / (1_u64 << 53) as f64).collect())
    }
}

fn named<'a>(rows: &'a RecordBatch, name: &str) -> Result<&'a ArrayRef, Error> {
    Ok(rows.column(rows.schema_ref().index_of(name)?))
}
