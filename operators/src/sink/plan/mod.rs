//! How input columns, fetched bytes and side columns map onto the table's columns.
//!
//! Rows are first brought into the *working schema*: the table's plain columns in the table's
//! types, then the input columns that the sink reads but does not store. Checkpoints hold rows in
//! that form.

pub(super) mod definition;
mod schema;

use std::collections::BTreeMap;
use std::sync::Arc;

use arrow_array::cast::AsArray;
use arrow_array::{Array, Int8Array, RecordBatch, new_null_array};
use arrow_schema::{DataType, Field, Schema, SchemaRef};
use blobflow_blob::arrays;
use blobflow_columns::batch::cast_strictly;
use blobflow_columns::column::{self, ColumnError};
use blobflow_columns::convert::{convert, fits, not_null};
use blobflow_fetch::{FetchedColumn, FetchedColumns, NullPolicy, Record};
use blobflow_runtime::TaskError;
use blobflow_table::holds_blobs;
use paimon::spec::RowKind;

use self::schema::expect_partition_type;
use crate::rows::reshape;
use crate::setting::{
    ADD_COLUMNS, FETCH, NULL_ON_FETCH_FAILURE, PARTITION_BY, PRIMARY_KEY, ROW_KIND, STAGING,
};
use crate::sink::base::error::SinkError;
use crate::sink::base::settings::{SinkSettings, Staging};

/// The table option that names the input's column of row kinds.
pub(crate) const ROW_KIND_OPTION: &str = "blobflow.row-kind";
/// Carries a source's own deletes to the sink. No table records it.
pub(crate) const PASSING_ROW_KIND: &str = "__row_kind__";

/// Where a column of the table gets its values.
#[derive(Clone, Copy)]
pub(crate) enum Fill {
    Working(usize),
    /// An index into the columns of [`WritePlan::fetched`].
    Blob(usize),
    /// That index, and one into the columns beside that BLOB column.
    Beside(usize, usize),
    /// An index into [`WritePlan::references`].
    Reference(usize),
    /// A BLOB column that nothing fills.
    Null,
}

pub(crate) struct WritePlan {
    pub table: paimon::Table,
    pub working: SchemaRef,
    /// The BLOB columns that the sink fills, which read the working schema.
    pub fetched: FetchedColumns,
    /// The columns in `blob-descriptor-field`, which store a descriptor and fetch nothing.
    pub references: Vec<FetchedColumn>,
    pub columns: Vec<(Field, Fill)>,
    pub partition_columns: Vec<usize>,
    pub key_columns: Vec<usize>,
    pub row_kind: Option<usize>,
}

impl WritePlan {
    pub(crate) fn new(
        settings: &SinkSettings,
        table: paimon::Table,
        fetched: FetchedColumns,
        input: &Schema,
    ) -> Result<Self, TaskError> {
        check_keys(settings, &table)?;
        check_fills_a_blob(&fetched, &table)?;
        check_staging(settings, &fetched)?;
        if settings.overlay.is_some() {
            check_overlay(settings.staging, &table)?;
        }
        let (references, columns, partition_columns, key_columns, row_kind) = Default::default();
        let working = Arc::new(Schema::empty());
        let mut plan = Self {
            table,
            working,
            fetched,
            references,
            columns,
            partition_columns,
            key_columns,
            row_kind,
        };
        let stored = paimon::arrow::build_target_arrow_schema(plan.table.schema().fields())?;
        let fills = plan.place_blobs(settings.staging, &stored, input)?;
        plan.place_plain_columns(settings, &stored, fills, input)?;
        plan.conform(&RecordBatch::new_empty(Arc::new(input.clone())))?;
        Ok(plan)
    }

    fn is_blob(&self, index: usize) -> bool {
        holds_blobs(self.table.schema().fields()[index].data_type())
    }

    /// Says which of the `stored` columns the BLOB columns and those beside them fill.
    fn place_blobs(
        &mut self,
        staging: Staging,
        stored: &Schema,
        input: &Schema,
    ) -> Result<Vec<Option<Fill>>, ColumnError> {
        let mut fills = vec![None; stored.fields().len()];
        let mut claim = |index: usize, fill| match fills[index].replace(fill) {
            None => Ok(()),
            Some(_) => {
                Err(ColumnError::new(stored.field(index).name(), "two inputs would fill it"))
            }
        };
        let descriptor_fields = self.table.schema().core_options().blob_descriptor_fields();
        for mut column in std::mem::take(&mut self.fetched.columns) {
            let name = column.name().to_owned();
            let refusal = |problem: &str| Err(ColumnError::new(&name, problem));
            let Some(index) = column::position(stored, &name) else {
                return refusal(&format!("the table lacks it, and has {}", column::names(stored)));
            };
            if !self.is_blob(index) {
                return refusal("it is no BLOB column in the table");
            }
            column.fit(input, Some(stored.field(index)))?;
            if descriptor_fields.contains(column.name()) {
                if column.is_inline || column.transform.is_some() {
                    return refusal("it holds only descriptors");
                }
                claim(index, Fill::Reference(self.references.len()))?;
                self.references.push(column);
                continue;
            }
            if self.fetched.policy != NullPolicy::default()
                && !arrays::shape(&column.field).2.is_nullable()
            {
                return refusal("it is NOT NULL; allow no NULLs");
            }
            let is_own = |it: &Field| {
                is_after(stored, it, index) && column::position(input, it.name()).is_none()
            };
            column.add_details(|detail| staging == Staging::Staged && is_own(detail));
            let blob = self.fetched.columns.len();
            claim(index, Fill::Blob(blob))?;
            for (nth, wanted) in column.beside().into_iter().enumerate() {
                let problem = match column::position(stored, wanted.name()) {
                    Some(at) if fits(wanted.data_type(), stored.field(at).data_type()) => {
                        claim(at, Fill::Beside(blob, nth))?;
                        continue;
                    }
                    None if wanted == column.error_field() => continue,
                    None => format!("the table lacks it; add it with {ADD_COLUMNS}"),
                    Some(at) => {
                        let found = stored.field(at).data_type();
                        format!("it is {found} in the table, and must be {}", wanted.data_type())
                    }
                };
                return Err(ColumnError::new(wanted.name(), problem));
            }
            self.fetched.columns.push(column);
        }
        Ok(fills)
    }

    /// Makes the working schema of the columns that `fills` leaves open, and those that the sink reads.
    fn place_plain_columns(
        &mut self,
        settings: &SinkSettings,
        stored: &Schema,
        fills: Vec<Option<Fill>>,
        input: &Schema,
    ) -> Result<(), TaskError> {
        let mut working: Vec<Field> = Vec::new();
        for (index, (field, fill)) in stored.fields().iter().zip(fills).enumerate() {
            let fill = fill.unwrap_or(if self.is_blob(index) {
                Fill::Null
            } else {
                Fill::Working(working.len())
            });
            match fill {
                Fill::Working(_) => working.push(field.as_ref().clone()),
                Fill::Null if !field.is_nullable() => return Err(not_null(field).into()),
                _ => {}
            }
            self.columns.push((field.as_ref().clone(), fill));
        }
        let mut place = |name: &str| -> Result<usize, ColumnError> {
            column::position(&Schema::new(working.clone()), name).map(Ok).unwrap_or_else(|| {
                working.push(column::find(input, name)?.1.clone().with_nullable(true));
                Ok(working.len() - 1)
            })
        };
        for column in self.fetched.columns.iter().chain(&self.references) {
            column.reads().iter().try_for_each(|name| place(name).map(drop))?;
        }
        let schema = self.table.schema();
        let mut places =
            |names: &[String]| names.iter().map(|name| place(name)).collect::<Result<Vec<_>, _>>();
        self.partition_columns = places(schema.partition_keys())?;
        self.key_columns = places(schema.primary_keys())?;
        let kinds = schema.options().get("rowkind.field").or(settings.row_kind.as_ref());
        let recorded = settings.recorded_row_kind.as_ref();
        let kinds = kinds.or(recorded.filter(|name| column::position(input, name).is_some()));
        self.row_kind = kinds.map(|name| place(name)).transpose()?;
        self.partition_columns.iter().try_for_each(|at| expect_partition_type(&working[*at]))?;
        self.working = Arc::new(Schema::new(working));
        for column in self.fetched.columns.iter_mut().chain(&mut self.references) {
            column.fit(&self.working, Some(&column.field.clone()))?;
        }
        Ok(())
    }

    /// The options that a table with `record` should have once this plan writes to it.
    pub(crate) fn to_record(
        &self,
        settings: &SinkSettings,
        record: &Record,
    ) -> Result<BTreeMap<String, String>, TaskError> {
        let mut all = self.fetched.clone();
        all.columns.extend(self.references.iter().cloned());
        let mut options = all.to_record(record)?;
        options.extend(row_kind_option(settings));
        Ok(options)
    }

    /// The plain columns that follow the BLOB column `blob` and are named after it.
    pub(crate) fn named_after(&self, blob: usize) -> Vec<String> {
        let prefix = format!("{}_", self.columns[blob].0.name());
        let plain =
            self.columns[blob..].iter().filter(|(_, fill)| matches!(fill, Fill::Working(_)));
        plain
            .map(|(field, _)| field.name().clone())
            .filter(|name| name.starts_with(&prefix))
            .collect()
    }

    fn is_in_table(&self, field: &Field) -> bool {
        self.columns.iter().any(|(column, _)| column.name() == field.name())
    }

    /// The BLOB columns that nothing fills. They get files of NULLs, because other engines cannot
    /// read rows that no file covers.
    pub(crate) fn unfilled_blobs(&self) -> impl Iterator<Item = &Field> {
        let references = self.table.schema().core_options().blob_descriptor_fields();
        let unfilled =
            self.columns.iter().filter(|(_, fill)| matches!(fill, Fill::Null) && !self.has_key());
        unfilled.map(|(field, _)| field).filter(move |field| !references.contains(field.name()))
    }

    /// Whether the table has no BLOB column.
    pub(crate) fn is_plain(&self) -> bool {
        self.columns.iter().all(|(_, fill)| matches!(fill, Fill::Working(_)))
    }

    pub(crate) fn has_key(&self) -> bool {
        !self.key_columns.is_empty()
    }

    /// Brings a batch into the working schema. Doing so twice changes nothing.
    pub(crate) fn conform(&self, batch: &RecordBatch) -> Result<RecordBatch, TaskError> {
        let mut given = vec![None; self.working.fields().len()];
        for (field, values) in batch.schema_ref().fields().iter().zip(batch.columns()) {
            let problem = match column::position(&self.working, field.name()) {
                Some(at) if given[at].replace(values).is_none() => continue,
                Some(_) => "the input has it twice",
                // Rows from a checkpoint can have an all-NULL column that the sink did not fill
                // then.
                None if self.is_in_table(field) && values.null_count() == values.len() => continue,
                None if self.is_in_table(field) => "the sink fills it, so drop it from the input",
                None if field.metadata().contains_key(column::OPTIONAL) => continue,
                None => &format!(
                    "the table lacks it; drop it, add it with {ADD_COLUMNS}, or name it in \
                     {ROW_KIND} if it holds row kinds"
                ),
            };
            return Err(ColumnError::new(field.name(), problem).into());
        }
        let blobs = || self.fetched.columns.iter().chain(&self.references);
        let is_source = |field: &Field| blobs().any(|blob| blob.source == *field.name());
        let mut columns = Vec::new();
        for (field, values) in self.working.fields().iter().zip(given) {
            let values = match values {
                Some(values) => {
                    // Tables from earlier releases hold a struct's bytes and times as serde shows them.
                    let values = reshape(values, field.data_type());
                    convert(&values.map_err(ColumnError::at(field.name()))?, field)?
                }
                None if is_source(field) => {
                    return Err(column::lacking(batch.schema_ref(), field.name()).into());
                }
                None if !field.is_nullable() => return Err(not_null(field).into()),
                None => new_null_array(field.data_type(), batch.num_rows()),
            };
            columns.push(values);
        }
        Ok(RecordBatch::try_new(self.working.clone(), columns)?)
    }

    /// Paimon's code for each working row's kind, if the rows have kinds.
    pub(crate) fn row_kinds(&self, rows: &RecordBatch) -> Result<Option<Int8Array>, ColumnError> {
        let Some(at) = self.row_kind else { return Ok(None) };
        let name = self.working.field(at).name();
        let kinds =
            cast_strictly(rows.column(at), &DataType::Utf8).map_err(ColumnError::at(name))?;
        let code = |text: Option<&str>| {
            let kind = match text.unwrap_or_default().trim().to_ascii_uppercase().as_str() {
                "" | "+I" => RowKind::Insert,
                "+U" => RowKind::UpdateAfter,
                "-U" | "-D" if !self.has_key() => {
                    return Err(
                        "it asks for a delete, which needs a table with a primary key".into()
                    );
                }
                "-U" => RowKind::UpdateBefore,
                "-D" => RowKind::Delete,
                other => return Err(format!("{other:?} is none of +I, +U, -U and -D")),
            };
            Ok(kind.to_value())
        };
        let codes: Result<Vec<_>, _> = kinds.as_string::<i32>().iter().map(code).collect();
        Ok(Some(codes.map_err(ColumnError::at(name))?.into()))
    }
}

pub(crate) fn is_retract(kind: i8) -> bool {
    RowKind::from_value(kind).is_ok_and(|kind| kind.is_retract())
}

pub(crate) fn row_kind_option(settings: &SinkSettings) -> Option<(String, String)> {
    let name = settings.row_kind.clone().filter(|name| name != PASSING_ROW_KIND);
    name.map(|name| (ROW_KIND_OPTION.to_owned(), name))
}

/// Whether the table has a column for `detail` after its BLOB column, where blobflow puts its own.
pub(crate) fn is_after(stored: &Schema, detail: &Field, blob: usize) -> bool {
    let at = column::position(stored, detail.name()).filter(|at| *at > blob);
    at.is_some_and(|at| detail.data_type() == stored.field(at).data_type())
}

fn check_staging(settings: &SinkSettings, fetched: &FetchedColumns) -> Result<(), SinkError> {
    Err(SinkError::new(match settings.staging {
        Staging::Direct if !settings.fetch.details.is_empty() => {
            "direct staging cannot fill detail columns; drop either".into()
        }
        Staging::Direct if fetched.columns.iter().any(|column| column.transform.is_some()) => {
            "a transform needs whole bodies; drop it or direct staging".into()
        }
        Staging::Direct if fetched.policy.covers_fetch_failures() => {
            format!(
                "direct staging cannot take back a body that fails half way; set \
             {NULL_ON_FETCH_FAILURE} to false, or leave {STAGING} staged"
            )
        }
        _ => return Ok(()),
    }))
}

/// A forgotten `fetch` would otherwise fill a table of BLOBs with NULLs.
fn check_fills_a_blob(fetched: &FetchedColumns, table: &paimon::Table) -> Result<(), SinkError> {
    match table.schema().fields().iter().find(|field| holds_blobs(field.data_type())) {
        Some(blob) if fetched.columns.is_empty() => Err(SinkError::new(format!(
            "the table has the BLOB column `{}`, and the sink fills none; name its source \
             in {FETCH}",
            blob.name()
        ))),
        _ => Ok(()),
    }
}

fn check_keys(settings: &SinkSettings, table: &paimon::Table) -> Result<(), SinkError> {
    let schema = table.schema();
    let set = |lists: &[&[String]]| -> std::collections::BTreeSet<_> {
        lists.concat().iter().map(|name| name.to_lowercase()).collect()
    };
    let (partitions, key) = (schema.partition_keys(), schema.primary_keys());
    let same_key = set(&[&settings.primary_key, partitions]) == set(&[key]);
    blobflow_table::options::check_writable(schema).map_err(SinkError::new)?;
    Err(SinkError::new(match (key.is_empty(), settings.primary_key.is_empty()) {
        _ if !settings.partition_by.is_empty()
            && set(&[&settings.partition_by]) != set(&[partitions]) =>
        {
            format!("the table is partitioned by {partitions:?}; drop {PARTITION_BY}, or match it")
        }
        _ if settings.retention.is_some() && partitions.is_empty() => {
            format!("a retention needs a partitioned table; add {PARTITION_BY}")
        }
        (true, false) => {
            format!("the table is append-only; drop {PRIMARY_KEY}, or use a new table")
        }
        (false, true) => format!(
            "the table has a primary key, so rows would replace others and not be appended; \
             set {PRIMARY_KEY} to {} to upsert",
            key.join(",")
        ),
        (false, false) if schema.core_options().bucket() < 1 => {
            "the table has dynamic or postponed buckets; use one with a fixed `bucket`".to_owned()
        }
        (false, false) if !same_key => format!("the table's primary key is {key:?}; match it"),
        _ => return Ok(()),
    }))
}

/// Whether each upsert or delete of a key replaces all that came before it.
pub(crate) fn last_write_wins(table: &paimon::Table) -> bool {
    let options = table.schema().options();
    options.get("merge-engine").is_none_or(|it| it.eq_ignore_ascii_case("deduplicate"))
        && !["sequence.field", "ignore-delete"].iter().any(|it| options.contains_key(*it))
}

/// The overlay has one value per key, so it can follow only a table in which the last write wins.
pub(crate) fn check_overlay(staging: Staging, table: &paimon::Table) -> Result<(), SinkError> {
    let last_wins = last_write_wins(table);
    if table.schema().primary_keys().is_empty() || !last_wins || staging == Staging::Direct {
        let reason =
            "an overlay needs staged writes to a primary-key table in which the last write wins";
        return Err(SinkError::new(reason));
    }
    Ok(())
}
