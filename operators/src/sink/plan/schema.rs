//! The schema of a new table.

use std::collections::BTreeSet;
use std::sync::Arc;

use arrow_schema::{DataType, Field, Schema};
use blobflow_blob::{Layout, arrays};
use blobflow_columns::column::{self, ColumnError};
use blobflow_columns::convert::storable;
use blobflow_fetch::{FetchedColumns, Record, attachment};
use blobflow_runtime::TaskError;
use blobflow_table::{DERIVED_OPTION, Table, derived_columns};
use paimon::arrow::arrow_to_paimon_type;
use paimon::spec::{self, ArrayType, BlobType, MapType};

use super::row_kind_option;
use crate::setting::{FETCH, PARTITION_BY, PRIMARY_KEY, TABLE_OPTION};
use crate::sink::base::error::SinkError;
use crate::sink::base::settings::SinkSettings;

/// The Parquet writer takes about 30 KB of memory for each column.
const MOST_COLUMNS: usize = 4096;

/// The Parquet writer recurses on a stack of 2 MiB. Also, JSON readers stop at 128 levels, and a
/// stored schema has three for each struct.
const DEEPEST: usize = 32;

/// A column's name and type.
pub(crate) type Column = (String, spec::DataType);

/// The columns that a new table gets: the input's, and then each BLOB column with those beside it.
pub(crate) fn columns_of(
    settings: &SinkSettings,
    fetched: &mut FetchedColumns,
    input: &Schema,
) -> Result<Vec<Column>, TaskError> {
    if input.fields().len() > MOST_COLUMNS {
        let count = input.fields().len();
        let reason = format!(
            "the input has {count} columns, and a new table takes up to {MOST_COLUMNS}; keep fewer"
        );
        return Err(SinkError::new(reason).into());
    }
    let mut consumed = Vec::new();
    let mut added = Vec::new();
    let storable_field =
        |it: &Arc<Field>| Field::clone(it).with_data_type(storable(it.data_type()));
    let storable_input = Schema::new(input.fields().iter().map(storable_field).collect::<Vec<_>>());
    for column in &mut fetched.columns {
        column.fit(&storable_input, None)?;
        if column.is_inline || column.source == column.name() {
            consumed.push(column::find(input, &column.source)?.0);
        }
        added.push((column.name().to_owned(), blob_type(&column.field)?));
        for field in column.beside() {
            added.push((field.name().clone(), paimon_type(&field)?));
        }
    }
    consumed.extend(attachment::columns_in(input));
    if let Some(kinds) = &settings.row_kind {
        consumed.push(column::find(input, kinds)?.0);
    }
    consumed.extend(settings.recorded_row_kind.iter().filter_map(|it| column::position(input, it)));

    let mut columns = Vec::new();
    for (_, field) in input.fields().iter().enumerate().filter(|it| !consumed.contains(&it.0)) {
        columns.push((field.name().clone(), paimon_type(field)?));
    }
    for (name, data_type) in added {
        if columns.iter().any(|(taken, _)| *taken == name) {
            let problem = format!("the name is taken; give the BLOB column another in {FETCH}");
            return Err(ColumnError::new(&name, problem).into());
        }
        columns.push((name, data_type));
    }
    Ok(columns)
}

pub(crate) fn for_new_table(
    address: &Table,
    settings: &SinkSettings,
    fetched: &mut FetchedColumns,
    input: &Schema,
) -> Result<spec::Schema, TaskError> {
    let mut schema = spec::Schema::builder();
    for (name, data_type) in columns_of(settings, fetched, input)? {
        schema = schema.column(name, data_type);
    }
    let defaults = address.default_options();
    schema = schema.options(defaults.clone());

    let spelled = |names: &[String]| -> Result<Vec<String>, ColumnError> {
        names.iter().map(|name| Ok(column::find(input, name)?.1.name().clone())).collect()
    };
    let (partitions, mut key) = (spelled(&settings.partition_by)?, spelled(&settings.primary_key)?);
    for name in &partitions {
        let field = column::find(input, name)?.1;
        expect_partition_type(&field.clone().with_data_type(storable(field.data_type())))?;
    }
    if !key.is_empty() {
        let has_partitions = partitions.iter().all(|name| key.contains(name));
        key.retain(|name| !partitions.contains(name));
        let whole = [&partitions[..], &key].concat();
        if !has_partitions {
            return Err(SinkError::new(format!(
                "a key is unique only within its partition, so an upsert or a delete with another \
                 `{}` would miss its row; set {PRIMARY_KEY} to {} if that never changes, \
                 and otherwise drop {PARTITION_BY}",
                partitions.join(","),
                whole.join(",")
            ))
            .into());
        }
        let buckets = defaults.get("bucket").map_or("1", String::as_str);
        schema = schema.primary_key(whole).option("bucket", buckets);
    } else if !fetched.columns.is_empty() {
        // Readers need row ids to match BLOB files to their rows.
        schema =
            schema.option("row-tracking.enabled", "true").option("data-evolution.enabled", "true");
    }
    // Readers disagree on the folder of a DATE partition under the legacy names.
    if !partitions.is_empty() {
        schema = schema.partition_keys(partitions).option("partition.legacy-name", "false");
    }
    let mut record = fetched.to_record(&Record::default())?;
    record.extend(row_kind_option(settings));
    record.extend(derived_options(fetched, None));
    let schema = schema.options(record.into_iter().chain(settings.options.iter().cloned())).build();
    let schema = schema.map_err(|error| {
        SinkError::new(format!(
            "Paimon refuses this table: {error}; rename that column or change that option"
        ))
    })?;
    blobflow_table::options::check_new(&schema).map_err(|problem| match defaults.is_empty() {
        true => SinkError::new(problem),
        false => SinkError::new(format!(
            "{problem}, or override the catalog's default with {TABLE_OPTION}"
        )),
    })?;
    Ok(schema)
}

/// The options that tell an erasure which columns this job, and those of `earlier`, fill beside BLOBs.
pub(crate) fn derived_options(
    fetched: &FetchedColumns,
    earlier: Option<&spec::TableSchema>,
) -> impl Iterator<Item = (String, String)> {
    fetched.columns.iter().filter_map(move |column| {
        let earlier = earlier.into_iter().flat_map(|it| derived_columns(it, column.name()));
        let own = column.beside().into_iter().map(|field| field.name().clone());
        let names = Vec::from_iter(earlier.chain(own).collect::<BTreeSet<_>>()).join("\n");
        (!names.is_empty()).then(|| (format!("{DERIVED_OPTION}{}", column.name()), names))
    })
}

pub(crate) fn expect_partition_type(field: &Field) -> Result<(), ColumnError> {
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

/// How many structs, lists and maps lie inside each other. A map's entries are structs.
fn depth(stored: &DataType) -> usize {
    match stored {
        DataType::List(item) | DataType::Map(item, _) => 1 + depth(item.data_type()),
        DataType::Struct(all) => 1 + all.iter().map(|it| depth(it.data_type())).max().unwrap_or(0),
        _ => 0,
    }
}

fn paimon_type(field: &Field) -> Result<spec::DataType, ColumnError> {
    let stored = storable(field.data_type());
    if depth(&stored) > DEEPEST {
        let problem = format!(
            "it is nested {} deep, and a table takes up to {DEEPEST}; flatten or remove it in the list",
            depth(&stored)
        );
        return Err(ColumnError::new(field.name(), problem));
    }
    arrow_to_paimon_type(&stored, true).map_err(|_| {
        let problem = format!(
            "Paimon has no type for {}; convert or remove it in the list",
            field.data_type()
        );
        ColumnError::new(field.name(), problem)
    })
}
