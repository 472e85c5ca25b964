//! The schema of a new table.

use arrow_schema::{DataType, Field, Schema};
use blobflow_blob::{HASH_OPTION, Layout, SOURCE_OPTION, TRANSFORM_OPTION, arrays};
use blobflow_columns::column::{self, ColumnError};
use blobflow_columns::convert::storable;
use blobflow_fetch::{ColumnReader, Fetcher};
use blobflow_runtime::TaskError;
use paimon::arrow::arrow_to_paimon_type;
use paimon::spec::{self, ArrayType, BlobType, MapType};

use super::SinkError;
use super::settings::Settings;

/// The Parquet writer takes about 30 KB of memory for each column.
const MOST_COLUMNS: usize = 4096;

pub(super) fn for_new_table(
    settings: &Settings,
    input: &Schema,
) -> Result<spec::Schema, TaskError> {
    if input.fields().len() > MOST_COLUMNS {
        let count = input.fields().len();
        let reason = format!(
            "the input has {count} columns, and a new table takes up to {MOST_COLUMNS}; keep fewer"
        );
        return Err(SinkError::refused(reason).into());
    }
    let mut consumed = Vec::new();
    let mut added = Vec::new();
    let mut schema = spec::Schema::builder();
    for setting in &settings.columns {
        let (index, source) = column::find(input, &setting.source)?;
        let source = source.clone().with_data_type(storable(source.data_type()));
        let target = source.clone().with_name(&setting.target);
        ColumnReader::new(&source, &target, setting.inline)
            .map_err(ColumnError::at(source.name()))?;
        if setting.inline || *source.name() == setting.target {
            consumed.push(index);
        } else {
            schema = schema.option(format!("{SOURCE_OPTION}{}", setting.target), source.name());
        }
        for (_, hashes) in settings.hashes.iter().filter(|it| it.0 == setting.target) {
            let hashes = column::find(input, hashes)?.1.name();
            schema = schema.option(format!("{HASH_OPTION}{}", setting.target), hashes);
        }
        added.push((setting.target.clone(), blob_type(&source)?));
        let transform = settings.transform_of(setting);
        if let Some(transform) = transform {
            schema =
                schema.option(format!("{TRANSFORM_OPTION}{}", setting.target), transform.recipe());
        }
        let sides = settings.side_columns(setting, arrays::shape(&source).0).into_iter();
        for field in sides
            .map(|side| side.field(&setting.target))
            .chain(transform.iter().flat_map(|it| it.fields(&target)))
        {
            added.push((field.name().clone(), paimon_type(&field)?));
        }
    }
    if let Some(kinds) = &settings.row_kind {
        consumed.push(column::find(input, kinds)?.0);
    }

    let mut columns = Vec::new();
    for (_, field) in input.fields().iter().enumerate().filter(|it| !consumed.contains(&it.0)) {
        columns.push((field.name().clone(), paimon_type(field)?));
    }
    for (name, data_type) in added {
        if columns.iter().any(|(taken, _)| *taken == name) {
            let problem = "the name is taken; give the BLOB column another in `BlobSink::fetch`";
            return Err(ColumnError::new(&name, problem).into());
        }
        columns.push((name, data_type));
    }
    schema = columns.into_iter().fold(schema, |schema, (name, kind)| schema.column(name, kind));

    let spelled = |names: &[String]| -> Result<Vec<String>, ColumnError> {
        names.iter().map(|name| Ok(column::find(input, name)?.1.name().clone())).collect()
    };
    let (partitions, mut key) = (spelled(&settings.partition_by)?, spelled(&settings.primary_key)?);
    for name in &partitions {
        let field = column::find(input, name)?.1;
        expect_partition_type(&field.clone().with_data_type(storable(field.data_type())))?;
    }
    if !key.is_empty() {
        key.retain(|name| !partitions.contains(name));
        schema = schema.primary_key(partitions.iter().chain(&key)).option("bucket", "1");
    } else if !settings.columns.is_empty() {
        // Readers need row ids to match BLOB files to their rows.
        schema =
            schema.option("row-tracking.enabled", "true").option("data-evolution.enabled", "true");
    }
    // Readers disagree on the folder of a DATE partition under the legacy names.
    if !partitions.is_empty() {
        schema = schema.partition_keys(partitions).option("partition.legacy-name", "false");
    }
    let rules = settings.fetcher.iter().flat_map(Fetcher::rules);
    let schema = schema.options(rules.chain(settings.options.iter().cloned())).build();
    let schema = schema.map_err(|error| {
        SinkError::refused(format!(
            "Paimon refuses this table: {error}; rename that column or change that option"
        ))
    })?;
    blobflow_table::options::check_new(&schema).map_err(SinkError::refused)?;
    Ok(schema)
}

pub(super) fn expect_partition_type(field: &Field) -> Result<(), ColumnError> {
    let kind = field.data_type();
    if kind.is_signed_integer()
        || matches!(kind, DataType::Utf8 | DataType::Date32 | DataType::Boolean)
    {
        return Ok(());
    }
    let problem = format!("it is {kind}; partition by text, an integer, a date or a boolean");
    Err(ColumnError::new(field.name(), problem))
}

fn blob_type(source: &Field) -> Result<spec::DataType, ColumnError> {
    let blob = spec::DataType::Blob(BlobType::new());
    Ok(match arrays::shape(source) {
        (Layout::Array, ..) => spec::DataType::Array(ArrayType::new(blob)),
        (_, Some(key), _) => {
            let key = arrow_to_paimon_type(key, false).map_err(ColumnError::at(source.name()))?;
            spec::DataType::Map(MapType::new(key, blob))
        }
        _ => blob,
    })
}

fn paimon_type(field: &Field) -> Result<spec::DataType, ColumnError> {
    arrow_to_paimon_type(&storable(field.data_type()), true).map_err(|_| {
        let problem = format!(
            "Paimon has no type for {}; convert or remove it in the list",
            field.data_type()
        );
        ColumnError::new(field.name(), problem)
    })
}

/// Says where this run's settings differ from those that the table was created with.
pub(super) fn warn_of_differences(settings: &Settings, table: &paimon::Table) {
    let options = table.schema().options();
    for (key, wanted) in settings.options.iter().filter(|(key, it)| options.get(key) != Some(it)) {
        tracing::warn!("the table exists, so its option {key} is not set to {wanted}");
    }
    let sources = settings.columns.iter().map(|it| (SOURCE_OPTION, &it.target, &it.source));
    let hashes = settings.hashes.iter().map(|(target, hashes)| (HASH_OPTION, target, hashes));
    let given: Vec<_> = sources.chain(hashes).collect();
    for (prefix, setting) in
        [(SOURCE_OPTION, "`BlobSink::fetch`"), (HASH_OPTION, "`BlobSink::verify_hash`")]
    {
        let recorded = options.iter().filter_map(|(key, it)| Some((key.strip_prefix(prefix)?, it)));
        for (blob, column) in recorded {
            let is_same = |it: &(_, &String, &String)| {
                it.0 == prefix && column::is_same(it.1, blob) && column::is_same(it.2, column)
            };
            if !given.iter().any(is_same) {
                tracing::warn!(
                    "the table was created with {setting} {column}:{blob}, but this run does not have that setting"
                );
            }
        }
    }
}
