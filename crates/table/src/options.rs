//! Which table options blobflow can honour.
//!
//! The `paimon` crate checks much of a new schema itself. These checks add what Paimon's Java 2.0
//! refuses besides, and the options under which readers would skip or misread what we write. A key
//! that is named nowhere here is allowed.

mod rules;
mod values;

use paimon::catalog::Identifier;
use paimon::io::FileIOBuilder;
use paimon::spec::{Schema, TableSchema};

use rules::Rule;
pub(crate) use values::parse_time;

/// Says why a table must not be created with these options.
pub fn check_new(schema: &Schema) -> Result<(), String> {
    let schema = TableSchema::new(0, schema);
    let problem = values::problem(&schema)
        .or_else(|| first_broken(rules::NEW, &schema))
        .or_else(|| write_problem(&schema))
        .or_else(|| retention_problem(&schema))
        .or_else(|| unknown_column(&schema));
    if let Some(problem) = problem {
        return Err(format!("cannot create a table with {problem}; fix or drop that option"));
    }
    open_writer(schema).map_err(|error| {
        format!("cannot write a table with these options: {error}; fix or drop that option")
    })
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
