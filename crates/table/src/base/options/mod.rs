//! Which table options blobflow can honour.
//!
//! The `paimon` crate checks much of a new schema itself. These checks add what Paimon's Java 2.0
//! refuses besides, and the options under which readers would skip or misread what we write. A key
//! that is named nowhere here is allowed.

mod rules;
mod values;

use std::collections::BTreeMap;

use paimon::catalog::Identifier;
use paimon::io::FileIOBuilder;
use paimon::spec::{DataType, Schema, SchemaChange, TableSchema};

use self::rules::Rule;

pub(crate) use values::parse_time;

/// Says why a table must not be created with these options.
pub fn check_new(schema: &Schema) -> Result<(), String> {
    let schema = TableSchema::new(0, schema);
    let problem = values::problem(&schema)
        .or_else(|| first_broken(rules::NEW, &schema))
        .or_else(|| write_problem(&schema))
        .or_else(|| retention_problem(&schema))
        .or_else(|| unknown_column(&schema));
    let is_text = |name: &&str| {
        matches!(rules::column_type(&schema, name), Some(DataType::VarChar(_) | DataType::Char(_)))
    };
    if let Some(name) = schema.core_options().sequence_fields().into_iter().find(is_text) {
        return Err(format!(
            "cannot create a table with sequence.field={name}: that column is text, in which 9 comes \
             after 10; make it a number or a timestamp, in a Parquet list or in a table that you \
             create first, or drop that option so that a key's last row wins"
        ));
    }
    if let Some(problem) = problem {
        return Err(format!("cannot create a table with {problem}; fix or drop that option"));
    }
    open_writer(schema).map_err(|error| {
        format!("cannot write a table with these options: {error}; fix or drop that option")
    })
}

/// The changes that give an existing table these options, or why it cannot take them.
pub fn changes(
    schema: &TableSchema,
    options: &[(String, String)],
) -> Result<Vec<SchemaChange>, String> {
    let mut differing: BTreeMap<_, _> = options.iter().cloned().collect();
    differing.retain(|key, value| schema.options().get(key) != Some(value));
    if let Some((key, value)) = differing.iter().find(|(key, _)| !rules::may_change(key)) {
        let own = schema.options().get(key).map_or("not set", String::as_str);
        return Err(format!(
            "cannot set {key}={value} in an existing table, where it is {own}, because stored rows \
             may depend on it; drop that option, or use a new table"
        ));
    }
    let changed = schema.copy_with_options(differing.clone().into_iter().collect());
    let is_given = |problem: &String| differing.keys().any(|key| problem.contains(key));
    let problems = [
        values::problem(&changed),
        first_broken(rules::NEW, &changed),
        retention_problem(&changed),
    ];
    match problems.into_iter().flatten().find(is_given) {
        Some(problem) => Err(format!("cannot give the table {problem}; fix or drop that option")),
        None => {
            Ok(differing.into_iter().map(|(key, it)| SchemaChange::set_option(key, it)).collect())
        }
    }
}

/// Says why blobflow must not write to a table with these options.
pub fn check_writable(schema: &TableSchema) -> Result<(), String> {
    match write_problem(schema) {
        Some(problem) => Err(format!(
            "cannot write to a table with {problem}; change that option, or use another table"
        )),
        None => Ok(()),
    }
}

// Each problem reads `KEY=VALUE: REASON`.

fn write_problem(schema: &TableSchema) -> Option<String> {
    first_broken(rules::WRITABLE, schema).or_else(|| {
        let needs_row_ids = schema.primary_keys().is_empty() && rules::has_blob_files(schema);
        let needed = ["row-tracking.enabled", "data-evolution.enabled"];
        let off =
            needed.into_iter().find(|key| needs_row_ids && !rules::is(schema, key, "true"))?;
        Some(format!("{off}=false: readers could not match BLOB files to their rows"))
    })
}

fn first_broken(rules: &[Rule], schema: &TableSchema) -> Option<String> {
    rules.iter().find_map(|rule| {
        rule.keys.split_whitespace().find_map(|key| {
            let value = schema.options().get(key)?;
            (!rule.allows(value, schema)).then(|| format!("{key}={value}: {}", rule.reason))
        })
    })
}

/// The numbers of snapshots and changelogs to keep. Those of changelogs default to the others.
fn retention_problem(schema: &TableSchema) -> Option<String> {
    let bound = |kinds: &[&str], end: &str, default: i32| {
        let mut keys = kinds.iter().map(|kind| format!("{kind}.num-retained.{end}"));
        let given = keys.find_map(|key| Some((schema.options().get(&key)?.parse().ok()?, key)));
        given.unwrap_or_else(|| (default, format!("the default snapshot.num-retained.{end}")))
    };
    [&["snapshot"][..], &["changelog", "snapshot"]].into_iter().find_map(|kinds| {
        let ((min, min_key), (max, max_key)) =
            (bound(kinds, "min", 10), bound(kinds, "max", i32::MAX));
        (max < min).then(|| format!("{max_key}={max}: it is below {min_key}={min}"))
    })
}

/// A key such as `fields.COLUMN.stats-mode` that names no column.
fn unknown_column(schema: &TableSchema) -> Option<String> {
    let is_known = |name: &str| {
        name == "default-aggregate-function" || rules::column_type(schema, name).is_some()
    };
    let mut options = schema.options().iter().filter(|(key, _)| key.starts_with("fields"));
    let (key, value) = options
        .find(|(key, _)| !key.split('.').nth(1).is_some_and(|it| it.split(',').all(is_known)))?;
    Some(format!("{key}={value}: the table has no such column"))
}

/// The crate checks some options, such as those of file indexes, only when a writer opens. That
/// reads and writes nothing, so it can be tried before the table exists.
fn open_writer(schema: TableSchema) -> paimon::Result<()> {
    let (io, name) = (FileIOBuilder::new("file").build()?, Identifier::new("default", "new"));
    paimon::Table::new(io, name, "/new".into(), schema, None).new_write_builder().new_write()?;
    Ok(())
}
