//! What a scan reads, and how it makes its output of that.

use std::sync::Arc;

use arrow_array::{ArrayRef, RecordBatch, RecordBatchOptions};
use arrow_cast::display::array_value_to_string;
use arrow_schema::{DataType, Field, Schema, SchemaRef};
use arrow_select::filter::filter_record_batch;
use blobflow_blob::takedown::Digest;
use blobflow_blob::{BlobValue, Place, arrays};
use blobflow_columns::column::{self, ColumnError};
use blobflow_columns::order::derive_seed;
use blobflow_columns::secrets::without_secrets;
use blobflow_fetch::{ColumnTransform, Failure, FetchedColumn, WorkingMemory, parse_column};
use blobflow_shards::index::columns_of;
use bytes::Bytes;

use super::ScanSettings;
use super::bodies::StoredBlob;
use super::choice::Chooser;
use super::stamps;
use super::view::View;
use crate::jobs::error::Error;

pub(super) struct ScanPlan {
    pub view: Arc<View>,
    /// The columns of the chosen rows.
    pub kept: Vec<String>,
    /// Those of them whose bytes are read.
    blobs: Vec<ReadColumn>,
    /// The names of the output's columns, and its schema with each BLOB's bytes.
    output: Vec<String>,
    pub with_bytes: SchemaRef,
    /// What the transforms make of a BLOB, beyond its own size.
    usual_output: u64,
    /// The seed of the transforms' random choices.
    seed: u64,
    /// Whether a row goes if a transform leaves it without one of its BLOBs.
    drops_failed: bool,
    pub gives_stamps: bool,
    stamped: Vec<String>,
    memory: WorkingMemory,
}

struct ReadColumn {
    at: usize,
    transform: Option<FetchedColumn>,
}

/// Rows of the output. Its BLOB columns still hold places.
#[derive(Clone)]
pub(crate) struct Made {
    pub rows: RecordBatch,
    /// For each BLOB column, its index and, if they were read, its values.
    pub blobs: Vec<(usize, Option<Vec<BlobValue>>)>,
    /// Each names a row, and why a transform rejected a BLOB of it.
    pub failures: Vec<String>,
    /// The rows that have gone for that, by the positions that they had, each with its failures.
    pub dropped: Vec<(usize, Vec<Failure>)>,
}

impl ScanPlan {
    pub fn new(view: Arc<View>, settings: &ScanSettings) -> Result<Self, Error> {
        let ScanSettings { choice, transforms, .. } = settings;
        if choice.shard.is_some_and(|(index, count)| index >= count)
            || choice.epoch.as_ref().is_some_and(|it| !it.is_valid())
        {
            return Err(Error::Invalid(
                "a shard or a rank counts from 0, and must be below their number".into(),
            ));
        }
        let transformed =
            transforms.iter().map(|(name, transform)| transformed(&view, name, transform));
        let transformed = transformed.collect::<Result<Vec<_>, _>>()?;
        let output = output_of(&view, settings, &transformed)?;
        let mut kept: Vec<_> = output.iter().filter_map(|name| view.column(name).ok()).collect();
        for column in &transformed {
            for name in column.reads().iter().chain(&view.identity) {
                kept.push(view.column(name)?);
            }
        }
        kept.extend(view.leading_key().filter(|_| choice.to_compute.is_some()));
        let stamped: Vec<_> = choice.to_compute.iter().flat_map(|it| it.stamped.clone()).collect();
        let kept = each_once([kept, stamped.clone()].concat());
        let read = |(at, name): (usize, &String)| {
            let transform = transformed.iter().find(|it| it.name() == name).cloned();
            let is_read = transform.is_some()
                || (view.is_blob(name) && output.contains(name) && !settings.gives_sizes);
            is_read.then_some(ReadColumn { at, transform })
        };
        let epoch = choice.epoch.as_ref();
        let mut plan = Self {
            blobs: kept.iter().enumerate().filter_map(read).collect(),
            usual_output: transforms.iter().map(|it| it.1.usual_output()).max().unwrap_or(0),
            seed: derive_seed(
                choice.shuffle.or(epoch.map(|it| it.seed)).unwrap_or(0),
                epoch.map_or(0, |it| it.number),
            ),
            drops_failed: choice.needs_blobs(),
            gives_stamps: choice.to_compute.is_some(),
            memory: WorkingMemory::within(settings.memory / 2),
            with_bytes: Schema::empty().into(),
            view,
            stamped,
            kept,
            output,
        };
        let schema = Chooser::new(&plan.view, &plan.kept, choice)?.schema;
        let none = RecordBatch::new_empty(
            schema.project(&(0..plan.kept.len()).collect::<Vec<_>>())?.into(),
        );
        plan.with_bytes = plan.make(&none, &[], Vec::new())?.rows.schema();
        Ok(plan)
    }

    /// The indexes of the output's BLOB columns.
    pub fn output_blobs(&self) -> impl Iterator<Item = usize> {
        (0..self.output.len()).filter(|at| self.view.is_blob(&self.output[*at]))
    }

    pub fn transformed(&self) -> impl Iterator<Item = &String> {
        self.blobs.iter().filter(|it| it.transform.is_some()).map(|it| &self.kept[it.at])
    }

    /// The size of a row's BLOBs, and the most memory that it takes to read and transform them.
    pub fn weigh(&self, rows: &RecordBatch, row: usize) -> (u64, u64) {
        let places =
            self.blobs.iter().flat_map(|column| Place::all_in(rows.column(column.at), row));
        places.fold((0, 0), |(size, weight): (u64, u64), place| {
            let own = self.view.weight_of(place.size).saturating_add(self.usual_output);
            (size.saturating_add(place.size), weight.saturating_add(own))
        })
    }

    /// The BLOBs to read for `rows`, column by column.
    pub fn blobs_of(&self, rows: &RecordBatch) -> Vec<StoredBlob> {
        let of_column = |column: &ReadColumn| {
            let places = rows.column(column.at);
            (0..rows.num_rows()).flat_map(|row| StoredBlob::all_in(places, row))
        };
        self.blobs.iter().flat_map(of_column).collect()
    }

    /// The names of the columns whose bytes are read.
    pub fn read_blobs(&self) -> Vec<String> {
        self.blobs.iter().map(|it| self.kept[it.at].clone()).collect()
    }

    /// `bodies` are those of [`Self::blobs_of`].
    pub fn stamp(
        &self,
        rows: &RecordBatch,
        names: &[Digest],
        bodies: &[Bytes],
    ) -> Result<RecordBatch, Error> {
        let (mut places, mut contents) = (vec![0; names.len()], vec![0; names.len()]);
        let mut bodies = bodies.iter();
        for column in &self.blobs {
            for row in 0..names.len() {
                for (place, body) in Place::all_in(rows.column(column.at), row).zip(&mut bodies) {
                    places[row] = self.view.add_place(places[row], &place);
                    contents[row] = stamps::add_content(
                        contents[row],
                        body.len() as u64,
                        crc32fast::hash(body),
                    );
                }
            }
        }
        let keys = self.view.leading_key().and_then(|name| rows.column_by_name(&name)).cloned();
        Ok(stamps::batch(names, [places, contents, stamps::cells(rows, &self.stamped)?], keys)?)
    }

    /// `bodies` are those of [`Self::blobs_of`]. It blocks if there are transforms.
    pub fn make(
        &self,
        rows: &RecordBatch,
        numbers: &[u64],
        bodies: Vec<Bytes>,
    ) -> Result<Made, Error> {
        let (mut bodies, mut record): (_, Vec<_>) =
            (bodies.into_iter(), columns_of(rows).collect());
        let (mut read, mut failures, mut dropped) = (Vec::new(), Vec::new(), Vec::new());
        for ReadColumn { at, transform } in &self.blobs {
            let value = |row| {
                Ok(arrays::positions(rows.column(*at), row)?.filter_map(|_, _| bodies.next()))
            };
            let mut values = (0..rows.num_rows()).map(value).collect::<Result<Vec<_>, Error>>()?;
            if let Some(column) = transform {
                let seeds = numbers.iter().map(|number| derive_seed(self.seed, *number));
                let facts = column
                    .transform_in_place(rows, &mut values, seeds, &self.memory)
                    .map_err(Error::Transform)?;
                column.describe_in(&mut record, &facts)?;
                for (row, facts) in facts.iter().enumerate() {
                    if let Some(reasons) = Failure::describe(&facts.failures) {
                        dropped.push((row, facts.failures.clone()));
                        failures.push(format!(
                            "{}: {}",
                            self.name_of(rows, row)?,
                            reasons.replace('\n', "; ")
                        ));
                    }
                }
            }
            read.push((&self.kept[*at], values));
        }
        let pick = |name: &String| {
            let exact = record.iter().find(|it| it.0.name() == name);
            exact.or_else(|| record.iter().find(|it| column::is_same(it.0.name(), name))).cloned()
        };
        let (fields, columns): (Vec<_>, Vec<_>) = self.output.iter().filter_map(pick).unzip();
        let count = RecordBatchOptions::new().with_row_count(Some(rows.num_rows()));
        let mut rows =
            RecordBatch::try_new_with_options(Schema::new(fields).into(), columns, &count)?;
        if self.drops_failed && !failures.is_empty() {
            let stays: Vec<_> = (0..rows.num_rows())
                .map(|row| read.iter().all(|it| it.1[row].elements().next().is_some()))
                .collect();
            for (_, values) in &mut read {
                let mut stays = stays.iter();
                values.retain(|_| stays.next() == Some(&true));
            }
            dropped.retain(|it| !stays[it.0]);
            dropped.sort_by_key(|it| it.0);
            dropped.dedup_by_key(|it| it.0);
            rows = filter_record_batch(&rows, &stays.into())?;
        }
        let values_of = |at: usize| {
            (
                at,
                read.iter_mut()
                    .find(|it| *it.0 == self.output[at])
                    .map(|it| std::mem::take(&mut it.1)),
            )
        };
        Ok(Made { blobs: self.output_blobs().map(values_of).collect(), rows, failures, dropped })
    }

    fn name_of(&self, rows: &RecordBatch, row: usize) -> Result<String, Error> {
        let mut parts = Vec::new();
        for (name, values) in
            self.view.identity.iter().filter_map(|it| Some((it, rows.column_by_name(it)?)))
        {
            parts.push(format!(
                "{name}={}",
                without_secrets(&array_value_to_string(values, row)?).escape_debug()
            ));
        }
        Ok(parts.join(" "))
    }
}

fn transformed(
    view: &View,
    name: &str,
    transform: &ColumnTransform,
) -> Result<FetchedColumn, Error> {
    let name = view.column(name)?;
    if !view.is_blob(&name) {
        return Err(ColumnError::new(&name, "it is no BLOB column").into());
    }
    Ok(FetchedColumn::stored(view.schema.field_with_name(&name)?, transform.clone()))
}

/// The names of the output's columns, which the transforms may add to.
fn output_of(
    view: &View,
    settings: &ScanSettings,
    transformed: &[FetchedColumn],
) -> Result<Vec<String>, Error> {
    let mut added = Vec::new();
    transformed.iter().try_for_each(|column| column.describe_in(&mut added, &[]))?;
    let added: Vec<_> = added.into_iter().map(|(field, _)| field.name().clone()).collect();
    let spelled = |name: &String| {
        let new = || added.iter().find(|it| column::is_same(it, name.trim())).cloned();
        view.column(name).or_else(|error| new().ok_or(error))
    };
    let names =
        settings.columns.clone().unwrap_or_else(|| [view.own_columns(), added.clone()].concat());
    let mut output = names.iter().map(spelled).collect::<Result<Vec<_>, _>>()?;
    if settings.choice.needs_blobs() {
        output.extend(view.blobs_among(settings.columns.as_deref()));
    }
    if output.is_empty() {
        return Err(Error::Invalid("select at least one column".into()));
    }
    Ok(each_once(output))
}

fn each_once(names: Vec<String>) -> Vec<String> {
    let mut seen = std::collections::HashSet::new();
    names.into_iter().filter(|name| seen.insert(name.clone())).collect()
}

impl Made {
    /// Some of the rows, without the failures.
    pub fn slice(&self, start: usize, count: usize) -> Self {
        let some = |(at, values): &(usize, Option<Vec<BlobValue>>)| {
            (*at, values.as_ref().map(|all| all[start..start + count].to_vec()))
        };
        let (rows, blobs) = (self.rows.slice(start, count), self.blobs.iter().map(some).collect());
        Self { rows, blobs, failures: Vec::new(), dropped: Vec::new() }
    }

    /// The bytes of its BLOBs, column by column.
    pub fn bodies(&self) -> impl Iterator<Item = &Bytes> {
        self.blobs.iter().flat_map(|it| it.1.iter().flatten()).flat_map(|it| it.elements())
    }

    /// The rows with each BLOB's bytes.
    pub fn with_bytes(self) -> Result<RecordBatch, Error> {
        let (schema, mut columns, _) = self.rows.into_parts();
        for (at, values) in self.blobs {
            columns[at] = arrays::build(&values.unwrap_or_default(), schema.field(at).data_type())?;
        }
        Ok(RecordBatch::try_new(schema, columns)?)
    }

    /// The rows with each BLOB's size.
    pub fn with_sizes(&self) -> Result<RecordBatch, Error> {
        let (schema, mut columns) = (self.rows.schema_ref(), self.rows.columns().to_vec());
        let mut fields = schema.fields().to_vec();
        for (at, values) in &self.blobs {
            let of_places = Place::sizes(&columns[*at])?;
            let field = Field::new(fields[*at].name(), of_places.data_type().clone(), true);
            columns[*at] =
                values.as_ref().map_or(Ok(of_places), |values| sizes_of(values, &field))?;
            fields[*at] = field.into();
        }
        Ok(RecordBatch::try_new(Schema::new(fields).into(), columns)?)
    }
}

fn sizes_of(values: &[BlobValue], field: &Field) -> Result<ArrayRef, ColumnError> {
    if *field.data_type() == DataType::Int64 {
        let size = |value: &BlobValue| value.elements().next().map(|bytes| bytes.len() as i64);
        return Ok(Arc::new(values.iter().map(size).collect::<arrow_array::Int64Array>()));
    }
    let texts = values.iter().map(|value| value.as_ref().map(|bytes| bytes.len().to_string()));
    parse_column(&texts.collect::<Vec<_>>(), field)
}
