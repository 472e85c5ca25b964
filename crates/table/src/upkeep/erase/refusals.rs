//! The tables in which an erasure would leave bytes behind, or make readers go wrong.

use blobflow_columns::column;

use super::Columns;
use crate::metadata::snapshots;
use crate::read::key_merge;
use crate::upkeep::rewrite::check_rewritable;
use crate::{ReadError, TableScan};

fn refuse(problem: String) -> Result<(), ReadError> {
    Err(ReadError::Invalid(format!("cannot erase: {problem}")))
}

pub(super) fn check_table(scan: &TableScan) -> Result<(), ReadError> {
    check_rewritable(scan)?;
    let (columns, schema, options) =
        (Columns::of(scan), scan.schema(), scan.definition().options());
    if columns.blobs.is_empty() {
        return refuse("the table stores no BLOBs; check its name".into());
    }
    let is_required =
        |name: &&String| schema.field_with_name(name).is_ok_and(|it| !it.is_nullable());
    if let Some(blob) = columns.blobs.iter().map(|blob| &blob.name).find(is_required) {
        return refuse(format!("the column {blob:?} is NOT NULL; drop that"));
    }
    if let Some(error) = columns.missing.iter().find(|it| column::position(schema, it).is_some()) {
        return refuse(format!("the column {error:?} holds no text; rename it"));
    }
    if !scan.has_primary_key() {
        return Ok(());
    }
    // Under these, a version's retractions and NULLs would not survive a rewrite as they are.
    let merges_by_rule = |(key, value): &(&String, &String)| {
        key.starts_with("partial-update.remove-record")
            || key.ends_with("sequence-group")
            || key.ends_with("aggregate-function")
            || value.eq_ignore_ascii_case("aggregation")
    };
    let rule = options.iter().find(merges_by_rule).filter(|_| !key_merge::newest_wins(scan));
    let postponed = options.get_key_value("bucket").filter(|(_, count)| count.trim() == "-2");
    match rule.or(postponed) {
        Some((key, value)) => refuse(format!(
            "blobflow cannot reach every stored version of a row under {key}={value}; delete the \
             rows with Flink or Spark, and compact the table there"
        )),
        None => Ok(()),
    }
}

/// A global index on a changed column would go on answering with, and holding, the old values.
pub(super) async fn check_indexes(scan: &TableScan, snapshot: i64) -> Result<(), ReadError> {
    let snapshot = scan.snapshot(snapshot).await?;
    let entries = snapshots::indexes_of(scan.table(), &snapshot).await.map_err(scan.fault())?;
    let indexes = entries.into_iter().filter_map(|entry| entry.index_file.global_index_meta);
    let mut ids =
        indexes.flat_map(|it| it.extra_field_ids.into_iter().flatten().chain([it.index_field_id]));
    let columns = Columns::of(scan);
    let changed = |id| {
        let field = scan.definition().fields().iter().find(|field| field.id() == id)?;
        columns.changed().find(|name| *name == field.name())
    };
    match ids.find_map(changed) {
        Some(name) => refuse(format!(
            "it would leave the global index on {name:?} stale; drop that index with Paimon's \
             `drop_global_index`, erase, and build it again"
        )),
        None => Ok(()),
    }
}
