//! A folder's [record of takedowns](blobflow_blob::takedown). Everything here blocks.

use std::collections::BTreeSet;
use std::sync::Arc;

use arrow_array::cast::AsArray;
use arrow_array::{ArrayRef, BooleanArray, RecordBatch, StringArray};
use arrow_schema::ArrowError;
use arrow_select::nullif::nullif;
use blobflow_blob::takedown::{ERASED, Takedown, TakedownFiles};
use blobflow_blob::{SideColumn, Takedowns, side_column};
use blobflow_storage::Folder;

use crate::error::ExportError;
use crate::index::{self, SHARD, holds_file_names};
use crate::ranges;

pub(crate) const FOLDER: &str = ".blobflow-takedowns";

fn names(folder: &Folder) -> Result<BTreeSet<String>, ExportError> {
    Ok(folder
        .list(FOLDER)?
        .into_iter()
        .filter(|it| it.ends_with(".json") && !it.starts_with('.'))
        .collect())
}

pub fn read(folder: &Folder) -> Result<TakedownFiles, ExportError> {
    let mut files = Vec::new();
    for name in names(folder)? {
        let json = folder.read_if_present(&format!("{FOLDER}/{name}"))?;
        files.push((name, json.unwrap_or_default()));
    }
    TakedownFiles::decode(files).map_err(ExportError::read)
}

/// The record, if it has changed since `known` was read. If not, this costs one listing.
pub fn newer(folder: &Folder, known: &Takedowns) -> Result<Option<Takedowns>, ExportError> {
    (names(folder)? != *known.files()).then(|| Ok(read(folder)?.into())).transpose()
}

pub fn save(folder: &Folder, takedown: &Takedown) -> Result<(), ExportError> {
    let (name, json) = takedown.encode();
    Ok(folder.subfolder(FOLDER).create_new(&name, json.into()).map(drop)?)
}

/// Turns the `chosen` listed rows into skipped ones that say `erased`, as a table's would.
pub(crate) fn marked(rows: &RecordBatch, chosen: &BooleanArray) -> Result<RecordBatch, ArrowError> {
    let blobs =
        rows.schema_ref().fields().iter().filter(|it| holds_file_names(it)).map(|it| it.name());
    let errors: Vec<_> =
        blobs.clone().map(|blob| SideColumn::Error.field(blob).name().clone()).collect();
    let facts: Vec<_> = blobs
        .flat_map(|blob| side_column::FACTS.map(|fact| side_column::name(blob, fact)))
        .collect();
    let mut columns = Vec::new();
    for (field, values) in index::columns_of(rows) {
        let name = field.name();
        let values: ArrayRef = match values.as_string_opt::<i32>().filter(|_| errors.contains(name))
        {
            Some(old) => {
                let pairs = old.iter().zip(chosen.values());
                Arc::new(
                    pairs
                        .map(|(old, is_chosen)| is_chosen.then_some(ERASED).or(old))
                        .collect::<StringArray>(),
                )
            }
            None if holds_file_names(&field)
                || ranges::holds_ranges(&field)
                || name == SHARD
                || facts.contains(name) =>
            {
                nullif(&values, chosen)?
            }
            None => values,
        };
        columns.push((field, values));
    }
    index::batch_of(columns)
}
