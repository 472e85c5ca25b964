//! How input columns, fetched bytes and side columns map onto the table's columns.
//!
//! Rows are first brought into the *working schema*: the table's plain columns in the table's
//! types, then the input columns that the sink reads but does not store. Checkpoints hold rows in
//! that form.

use std::sync::Arc;

use arrow_array::cast::AsArray;
use arrow_array::{Array, Int8Array, RecordBatch, new_null_array};
use arrow_schema::{DataType, Field, Schema, SchemaRef};
use blobflow_blob::{Layout, SideColumn, TRANSFORM_OPTION, arrays};
use blobflow_columns::batch::cast_strictly;
use blobflow_columns::column::{self, ColumnError};
use blobflow_columns::convert::{convert, fits, not_null};
use blobflow_fetch::{ColumnReader, ColumnTransform, Fetcher, NullPolicy};
use blobflow_runtime::TaskError;
use blobflow_table::holds_blobs;
use paimon::spec::RowKind;

use super::schema::expect_partition_type;
use super::settings::Settings;
use super::{Detail, SinkError, Staging};

/// A BLOB column that the sink fills. The numbers are column indexes in the working schema.
pub(super) struct BlobColumn {
    pub field: Field,
    pub source: usize,
    pub hashes: Option<usize>,
    pub reader: ColumnReader,
    pub transform: Option<ColumnTransform>,
}

/// Where a column of the table gets its values.
#[derive(Clone, Copy)]
pub(super) enum Fill {
    Working(usize),
    /// An index into [`Plan::blobs`].
    Blob(usize),
    /// A side column of the BLOB column with this index.
    Side(usize, SideColumn),
    /// A BLOB column's index, and the index of a column of its transform.
    Transformed(usize, usize),
    /// An index into [`Plan::references`].
    Reference(usize),
    /// A BLOB column that nothing fills.
    Null,
}

pub(super) struct Plan {
    pub table: paimon::Table,
    pub fetcher: Fetcher,
    pub policy: NullPolicy,
    pub working: SchemaRef,
    pub blobs: Vec<BlobColumn>,
    /// The columns in `blob-descriptor-field`, which store a descriptor and fetch nothing.
    pub references: Vec<BlobColumn>,
    pub columns: Vec<(Field, Fill)>,
    pub partition_columns: Vec<usize>,
    pub key_columns: Vec<usize>,
    pub row_kind: Option<usize>,
    pub wants_sha256: bool,
}

impl Plan {
    pub(super) fn new(
        settings: &Settings,
        table: paimon::Table,
        input: &Schema,
    ) -> Result<Self, TaskError> {
        check_keys(settings, &table)?;
        check_fills_a_blob(settings, &table)?;
        if settings.overlay.is_some() {
            check_overlay(settings.staging, &table)?;
        }
        let fetcher = settings.fetcher.clone().map_or_else(|| Fetcher::builder().build(), Ok)?;
        let mut plan = Self {
            fetcher,
            policy: policy(settings, &table)?,
            working: Arc::new(Schema::empty()),
            blobs: Vec::new(),
            references: Vec::new(),
            columns: Vec::new(),
            partition_columns: Vec::new(),
            key_columns: Vec::new(),
            row_kind: None,
            wants_sha256: settings.details.contains(&Detail::Sha256),
            table,
        };
        plan.map_columns(settings, input)?;
        plan.conform(&RecordBatch::new_empty(Arc::new(input.clone())))?;
        Ok(plan)
    }

    fn map_columns(&mut self, settings: &Settings, input: &Schema) -> Result<(), TaskError> {
        let schema = self.table.schema();
        let stored = paimon::arrow::build_target_arrow_schema(schema.fields())?;
        let is_blob = |index: usize| holds_blobs(schema.fields()[index].data_type());
        let lacking = |name: &str| {
            ColumnError::new(
                name,
                format!("the table lacks it, and has {}", column::names(&stored)),
            )
        };
        let mut fills = vec![None; stored.fields().len()];
        let mut claim = |index: usize, fill| match fills[index].replace(fill) {
            None => Ok(()),
            Some(_) => {
                Err(ColumnError::new(stored.field(index).name(), "two inputs would fill it"))
            }
        };

        for setting in &settings.columns {
            let index = column::position(&stored, &setting.target)
                .ok_or_else(|| lacking(&setting.target))?;
            let field = stored.field(index).clone();
            if !is_blob(index) {
                return Err(
                    ColumnError::new(field.name(), "it is no BLOB column in the table").into()
                );
            }
            let source = column::find(input, &setting.source)?.1;
            let reader = ColumnReader::new(source, &field, setting.inline);
            let reader = reader.map_err(ColumnError::at(source.name()))?;
            let transform = settings.transform_of(setting).cloned();
            check_recipe(schema, field.name(), transform.as_ref())?;
            let column = BlobColumn { field, source: 0, hashes: None, reader, transform };
            if schema.core_options().blob_descriptor_fields().contains(column.field.name()) {
                if setting.inline || column.transform.is_some() {
                    return Err(
                        ColumnError::new(&setting.target, "it holds only descriptors").into()
                    );
                }
                claim(index, Fill::Reference(self.references.len()))?;
                self.references.push(column);
                continue;
            }
            if self.policy != NullPolicy::default() && !arrays::shape(&column.field).2.is_nullable()
            {
                return Err(
                    ColumnError::new(&setting.target, "it is NOT NULL; allow no NULLs").into()
                );
            }
            claim(index, Fill::Blob(self.blobs.len()))?;
            let sides = settings.side_columns(setting, column.reader.layout()).into_iter();
            let sides = sides
                .map(|side| (side.field(column.field.name()), Fill::Side(self.blobs.len(), side)));
            let transformed =
                column.transform.iter().flat_map(|it| it.fields(&column.field)).enumerate();
            let transformed =
                transformed.map(|(nth, field)| (field, Fill::Transformed(self.blobs.len(), nth)));
            for (wanted, fill) in sides.chain(transformed) {
                match column::position(&stored, wanted.name()) {
                    Some(at) if fits(wanted.data_type(), stored.field(at).data_type()) => {
                        claim(at, fill)?
                    }
                    None if matches!(fill, Fill::Side(_, SideColumn::Error)) => {}
                    None => {
                        let problem = "the table lacks it; add it with `BlobSink::add_columns`";
                        return Err(ColumnError::new(wanted.name(), problem).into());
                    }
                    Some(at) => {
                        let found = stored.field(at).data_type();
                        let problem = format!(
                            "it is {found} in the table, and must be {}",
                            wanted.data_type()
                        );
                        return Err(ColumnError::new(wanted.name(), problem).into());
                    }
                }
            }
            self.blobs.push(column);
        }

        let mut working: Vec<Field> = Vec::new();
        for (index, (field, fill)) in stored.fields().iter().zip(fills).enumerate() {
            let fill = fill.unwrap_or(if is_blob(index) {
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
        for column in self.blobs.iter_mut().chain(&mut self.references) {
            let is_it = |name: &str| {
                column::position(&stored, name) == stored.index_of(column.field.name()).ok()
            };
            for setting in settings.columns.iter().filter(|it| is_it(&it.target)) {
                column.source = place(&setting.source)?;
            }
            for name in column.transform.iter().flat_map(|it| it.reads()) {
                place(&name)?;
            }
            for (_, hashes) in settings.hashes.iter().filter(|it| is_it(&it.0)) {
                column.hashes = Some(place(column::find(input, hashes)?.1.name())?);
            }
        }
        let verified = self
            .blobs
            .iter()
            .filter(|it| it.hashes.is_some() && it.reader.layout() == Layout::Scalar);
        if verified.count() < settings.hashes.len() {
            let reason = "a hash can be verified only once, and only for a scalar BLOB column";
            return Err(SinkError::refused(reason).into());
        }
        let mut places =
            |names: &[String]| names.iter().map(|name| place(name)).collect::<Result<Vec<_>, _>>();
        self.partition_columns = places(schema.partition_keys())?;
        self.key_columns = places(schema.primary_keys())?;
        let kinds = schema.options().get("rowkind.field").or(settings.row_kind.as_ref());
        self.row_kind = kinds.map(|name| place(name)).transpose()?;
        self.partition_columns.iter().try_for_each(|at| expect_partition_type(&working[*at]))?;
        self.working = Arc::new(Schema::new(working));
        Ok(())
    }

    fn is_in_table(&self, field: &Field) -> bool {
        self.columns.iter().any(|(column, _)| column.name() == field.name())
    }

    /// The BLOB columns that nothing fills. They get files of NULLs, because other engines cannot
    /// read rows that no file covers.
    pub(super) fn unfilled_blobs(&self) -> impl Iterator<Item = &Field> {
        let references = self.table.schema().core_options().blob_descriptor_fields();
        let unfilled =
            self.columns.iter().filter(|(_, fill)| matches!(fill, Fill::Null) && !self.has_key());
        unfilled.map(|(field, _)| field).filter(move |field| !references.contains(field.name()))
    }

    /// Whether the table has no BLOB column.
    pub(super) fn is_plain(&self) -> bool {
        self.columns.iter().all(|(_, fill)| matches!(fill, Fill::Working(_)))
    }

    pub(super) fn has_key(&self) -> bool {
        !self.key_columns.is_empty()
    }

    /// Brings a batch into the working schema. Doing so twice changes nothing.
    pub(super) fn conform(&self, batch: &RecordBatch) -> Result<RecordBatch, TaskError> {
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
                None => {
                    "the table lacks it; drop it, add it with `BlobSink::add_columns`, or name it in `BlobSink::row_kind` if it holds row kinds"
                }
            };
            return Err(ColumnError::new(field.name(), problem).into());
        }
        let is_source = |at| self.blobs.iter().chain(&self.references).any(|it| it.source == at);
        let mut columns = Vec::new();
        for (at, (field, values)) in self.working.fields().iter().zip(given).enumerate() {
            let values = match values {
                Some(values) => convert(values, field)?,
                None if is_source(at) => {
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
    pub(super) fn row_kinds(&self, rows: &RecordBatch) -> Result<Option<Int8Array>, ColumnError> {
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

/// Refuses to mix bodies in one column that were transformed in different ways.
pub(crate) fn check_recipe(
    schema: &paimon::spec::TableSchema,
    blob: &str,
    transform: Option<&ColumnTransform>,
) -> Result<(), ColumnError> {
    let recorded = schema.options().get(&format!("{TRANSFORM_OPTION}{blob}")).cloned();
    let show = |recipe: &Option<String>| {
        recipe.as_ref().map_or("no transform".to_owned(), |it| format!("the transform `{it}`"))
    };
    let remedy = match transform.is_some_and(|it| it.extends(recorded.as_deref())) {
        true => "add its columns with `BlobSink::add_columns`",
        false => "use a new table",
    };
    match transform.map(|it| it.recipe()) {
        given if given == recorded => Ok(()),
        given => Err(ColumnError::new(
            blob,
            format!(
                "the table fills it with {}, and this job has {}; match that, or {remedy}",
                show(&recorded),
                show(&given)
            ),
        )),
    }
}

fn policy(settings: &Settings, table: &paimon::Table) -> Result<NullPolicy, SinkError> {
    let option =
        |key| table.schema().options().get(key).is_some_and(|it| it.eq_ignore_ascii_case("true"));
    let missing = settings.null_on_missing.unwrap_or(option("blob-write-null-on-missing-file"));
    let failure =
        settings.null_on_fetch_failure.unwrap_or(option("blob-write-null-on-fetch-failure"));
    if failure && settings.staging == Staging::Direct {
        return Err(SinkError::refused(
            "direct staging cannot take back a body that fails half way; turn off \
             `BlobSink::null_on_fetch_failure` (or the table's option), or leave `BlobSink::staging` staged",
        ));
    }
    Ok(NullPolicy::new(missing, failure))
}

/// A forgotten `fetch` would otherwise fill a table of BLOBs with NULLs.
fn check_fills_a_blob(settings: &Settings, table: &paimon::Table) -> Result<(), SinkError> {
    match table.schema().fields().iter().find(|field| holds_blobs(field.data_type())) {
        Some(blob) if settings.columns.is_empty() => Err(SinkError::refused(format!(
            "the table has the BLOB column `{}`, and the sink fills none; call `BlobSink::fetch` \
             or `BlobSink::inline`",
            blob.name()
        ))),
        _ => Ok(()),
    }
}

fn check_keys(settings: &Settings, table: &paimon::Table) -> Result<(), SinkError> {
    let schema = table.schema();
    let set = |lists: &[&[String]]| -> std::collections::BTreeSet<_> {
        lists.concat().iter().map(|name| name.to_lowercase()).collect()
    };
    let (partitions, key) = (schema.partition_keys(), schema.primary_keys());
    let same_key = set(&[&settings.primary_key, partitions]) == set(&[key]);
    blobflow_table::options::check_writable(schema).map_err(SinkError::refused)?;
    Err(SinkError::refused(match (key.is_empty(), settings.primary_key.is_empty()) {
        _ if !settings.partition_by.is_empty()
            && set(&[&settings.partition_by]) != set(&[partitions]) =>
        {
            format!(
                "the table is partitioned by {partitions:?}; drop `BlobSink::partition_by`, or match it"
            )
        }
        _ if settings.retention.is_some() && partitions.is_empty() => {
            "a retention needs a partitioned table; add `BlobSink::partition_by`".to_owned()
        }
        (true, false) => {
            "the table is append-only; drop `BlobSink::primary_key`, or use a new table".to_owned()
        }
        (false, true) => format!(
            "the table has a primary key, so rows would replace others and not be appended; \
             set `BlobSink::primary_key` to {} to upsert",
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
pub(super) fn last_write_wins(table: &paimon::Table) -> bool {
    let options = table.schema().options();
    options.get("merge-engine").is_none_or(|it| it.eq_ignore_ascii_case("deduplicate"))
        && !["sequence.field", "ignore-delete"].iter().any(|it| options.contains_key(*it))
}

/// The overlay has one value per key, so it can follow only a table in which the last write wins.
pub(super) fn check_overlay(staging: Staging, table: &paimon::Table) -> Result<(), SinkError> {
    let last_wins = last_write_wins(table);
    if table.schema().primary_keys().is_empty() || !last_wins || staging == Staging::Direct {
        let reason =
            "an overlay needs staged writes to a primary-key table in which the last write wins";
        return Err(SinkError::refused(reason));
    }
    Ok(())
}
