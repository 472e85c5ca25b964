//! Makes a computation's results durable at each checkpoint.
//!
//! Paimon replaces a column for a whole range of rows at once. While a slow function works through a
//! large range, each commit would write all its earlier values again. So if the last commit was large,
//! results wait in the table's pending files until they are worth another.

use std::sync::Arc;
use std::time::{Duration, Instant};

use arrow_array::{ArrayRef, RecordBatch, StringArray, new_null_array};
use arrow_schema::{DataType, Field, Schema, SchemaRef};
use arrow_select::concat::concat_batches;
use arrow_select::filter::filter_record_batch;
use blobflow_blob::Takedowns;
use blobflow_columns::batch::SavedRows;
use blobflow_columns::column;
use blobflow_table::{Addition, Edited, Table, TableScan};
use xxhash_rust::xxh3::xxh3_64;

use super::Computed;
use super::outputs::Outputs;
use super::results::Results;
use crate::jobs::curate::types::{TYPED, common_field, fitted};
use crate::jobs::error::Error;
use crate::jobs::scan::stamps::{self, Inputs, Stamps};

/// A commit that writes less than this part of the table's `target-file-size` is small.
const SMALL: u64 = 4;
/// After a large commit, the next waits for a quarter as many rows as that one wrote, or this long.
const GROWTH: u64 = 4;
const LONGEST_WAIT: Duration = Duration::from_secs(600);

/// What became of some rows.
pub(super) struct Outcome {
    pub stamps: RecordBatch,
    /// Their values, or the text for their error column.
    pub values: Result<RecordBatch, String>,
}

pub(super) struct Store {
    table: TableScan,
    outputs: Arc<Outputs>,
    inputs: Inputs,
    takedowns: Takedowns,
    memory: u64,
    /// Results that are not in the rows yet, and the files that hold them.
    waiting: Vec<RecordBatch>,
    files: Vec<String>,
    last_commit: (Edited, Instant),
    /// What it has stored.
    pub counts: Computed,
}

impl Store {
    /// First commits what earlier runs have left pending. It keeps to `memory` bytes.
    pub async fn open(
        table: &Table,
        outputs: Arc<Outputs>,
        inputs: Inputs,
        memory: u64,
    ) -> Result<Self, Error> {
        let (waiting, files, mut counts): (_, _, Computed) = Default::default();
        counts.columns.clone_from(&outputs.columns);
        let last_commit = (Edited::default(), Instant::now());
        let mut this = Self {
            table: TableScan::open(table).await?,
            outputs,
            inputs,
            takedowns: table.takedowns().await?,
            memory,
            waiting,
            files,
            last_commit,
            counts,
        };
        let (own, exact) = this.prefixes();
        for name in table.pending_names().await?.into_iter().filter(|it| it.starts_with(&own)) {
            // Those of another version are only removed.
            if name.starts_with(&exact)
                && let Some(bytes) = table.read_pending(&name).await?
            {
                this.waiting.extend(SavedRows::from(bytes.to_vec()).decode()?);
            }
            this.files.push(name);
            if this.is_full() {
                this.commit().await?;
            }
        }
        this.commit().await?;
        Ok(this)
    }

    /// How the names of the pending files start: of these columns, and of this version of them.
    fn prefixes(&self) -> (String, String) {
        let own = format!("{:016x}", xxh3_64(self.outputs.columns[0].as_bytes()));
        let exact = format!("{:?}", (&self.outputs.columns, self.outputs.version(), &self.inputs));
        let exact = format!("{own}{:016x}", xxh3_64(exact.as_bytes()));
        (own, exact)
    }

    /// Once it returns, a kill loses none of the `outcomes`. With `commits`, all are in their rows.
    pub async fn checkpoint(
        &mut self,
        outcomes: Vec<Outcome>,
        mut commits: bool,
    ) -> Result<(), Error> {
        let (last, at) = self.last_commit;
        let is_large = last.bytes_written
            > self.table.definition().core_options().target_file_size().cast_unsigned() / SMALL;
        if !outcomes.is_empty() {
            self.add_columns(&outcomes).await?;
            let schema = self.schema(&outcomes[0].stamps);
            let batches = outcomes.into_iter().map(|it| self.fit(it, &schema));
            let batch = concat_batches(&schema, &batches.collect::<Result<Vec<_>, _>>()?)?;
            if is_large {
                self.save(&batch).await?;
            }
            self.waiting.push(batch);
        }
        // An erasure removes all pending files, and may have missed the last.
        if !self.files.is_empty()
            && let Some(newer) = self.table.address().newer_takedowns(&self.takedowns).await?
        {
            (self.takedowns, commits) = (newer, true);
        }
        let rows: usize = self.waiting.iter().map(RecordBatch::num_rows).sum();
        let is_due = rows as u64 * GROWTH >= last.rows_written || at.elapsed() > LONGEST_WAIT;
        if commits || !is_large || is_due || self.is_full() { self.commit().await } else { Ok(()) }
    }

    /// Writes a pending file, without the rows that may have been erased since they were read.
    async fn save(&mut self, results: &RecordBatch) -> Result<(), Error> {
        let stays = Stamps(results).names().map(|name| Some(!self.takedowns.has_row(name, 0)));
        let bytes = SavedRows::encode([&filter_record_batch(results, &stays.collect())?])?.into();
        self.files.push(self.table.address().save_pending(&self.prefixes().1, bytes).await?);
        Ok(())
    }

    fn is_full(&self) -> bool {
        self.waiting.iter().map(RecordBatch::get_array_memory_size).sum::<usize>() as u64
            > self.memory / 2
    }

    async fn commit(&mut self) -> Result<(), Error> {
        if let Some(first) = self.waiting.first() {
            let schema = self.schema(first);
            // A column whose values were all NULL at first has been added since.
            let all = self.waiting.drain(..).map(|it| {
                with_columns(&schema, it.num_rows(), |name| it.column_by_name(name).cloned())
            });
            let batch = concat_batches(&schema, &all.collect::<Result<Vec<_>, _>>()?)?;
            let results = Results::new(self.outputs.clone(), self.inputs.clone(), batch);
            self.last_commit =
                (results.commit(&self.table, &mut self.counts).await?, Instant::now());
        }
        Ok(self.table.address().remove_pending(&std::mem::take(&mut self.files)).await?)
    }

    async fn add_columns(&mut self, outcomes: &[Outcome]) -> Result<(), Error> {
        let (address, mut fields) = (self.table.address(), Vec::new());
        for name in
            self.outputs.columns.iter().filter(|it| self.table.schema().index_of(it).is_err())
        {
            let values = outcomes.iter().filter_map(|it| named(it.values.as_ref().ok()?, name));
            fields.extend(common_field(name, &values.collect::<Vec<_>>())?);
        }
        fields.extend(self.outputs.marks().map(|name| Field::new(name, DataType::Utf8, true)));
        // Whatever a function makes of a BLOB goes with it, also in a list's own column.
        let erasable =
            Vec::from_iter(self.outputs.columns.iter().chain(self.outputs.marks()).cloned());
        let options = &|table: &_| self.outputs.options(table);
        self.table = address
            .add_to_schema(Addition { fields: &fields, erasable: &erasable, options })
            .await?;
        Ok(())
    }

    /// That of the results: `like`'s stamps, the outputs that the table has, and their error column.
    fn schema(&self, like: &RecordBatch) -> SchemaRef {
        let stamps =
            like.schema_ref().fields()[..stamps::COLUMNS.len()].iter().map(|it| it.as_ref());
        let names = self.outputs.columns.iter().chain(self.outputs.marks().next());
        let own = names.filter_map(|name| self.table.schema().field_with_name(name).ok());
        Schema::new(stamps.chain(own).cloned().collect::<Vec<_>>()).into()
    }

    fn fit(
        &self,
        Outcome { stamps, values }: Outcome,
        schema: &SchemaRef,
    ) -> Result<RecordBatch, Error> {
        let rows = stamps.num_rows();
        with_columns(schema, rows, |name| {
            stamps.column_by_name(name).cloned().or_else(|| match &values {
                Ok(values) => named(values, name),
                Err(reason) => (self.outputs.marks().next() == Some(name))
                    .then(|| Arc::new(StringArray::from_iter_values(vec![reason; rows])) as _),
            })
        })
    }
}

fn named(rows: &RecordBatch, name: &str) -> Option<ArrayRef> {
    column::position(rows.schema_ref(), name).map(|at| rows.column(at).clone())
}

/// A batch with the columns that `find` gives, and NULL in the others.
fn with_columns(
    schema: &SchemaRef,
    rows: usize,
    find: impl Fn(&String) -> Option<ArrayRef>,
) -> Result<RecordBatch, Error> {
    let mut columns = Vec::new();
    for field in schema.fields() {
        columns.push(match find(field.name()) {
            Some(values) if values.data_type() == field.data_type() => values,
            Some(values) => fitted(&values, field).map_err(|error| {
                let remedy = format!("a column keeps the type of its first values, so {TYPED}, under a new name if need be");
                Error::Invalid(format!("{error}; {remedy}"))
            })?,
            None => new_null_array(field.data_type(), rows),
        });
    }
    Ok(RecordBatch::try_new(schema.clone(), columns)?)
}
