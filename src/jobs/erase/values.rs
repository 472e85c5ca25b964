//! Reads one column of a list into memory.

use std::path::Path;

use arrow_array::{ArrayRef, RecordBatch};
use blobflow_columns::column;
use blobflow_lists::{Files, Format, ListError};
use blobflow_runtime::{BoxError, JobError};
use blobflow_storage::Storage;

use crate::jobs::pass;

pub(super) async fn read(
    list: &Path,
    name: &str,
    storage: Storage,
) -> Result<Vec<ArrayRef>, BoxError> {
    let files = Files::new(list).storage(storage).require(name);
    // `gone.csv.1` is a CSV file too. Read as lines, it would match nothing.
    let format = Format::of_path(list).or_else(|| Format::of_path(&list.with_extension("")));
    let has_columns = list.is_dir() || format.is_some_and(|it| it != Format::Txt);
    let files = match has_columns {
        true => files.select([name]),
        false => files.format(Format::Txt).columns([name]),
    };
    let batches = pass::all_rows(files, &pass::scratch()?).await.map_err(explain)?;
    let values =
        |batch: RecordBatch| Ok(batch.column(column::find(batch.schema_ref(), name)?.0).clone());
    batches.into_iter().map(values).collect()
}

/// Words a list's faults anew where their usual remedy is a setting that an erasure lacks.
fn explain(error: JobError) -> BoxError {
    let JobError::Task { cause, .. } = error else { return error.into() };
    match cause.downcast_ref() {
        Some(ListError::NoFiles { input, .. }) => {
            format!("found no list at {input}; check the path").into()
        }
        Some(ListError::MissingColumn { file, column, found, .. }) => format!(
            "{file} has no column {column:?}; its columns are {found:?}. Rename one, or put the \
             values in a .txt file, one on each line"
        )
        .into(),
        Some(ListError::BadRecord { file, line, problem, .. }) => {
            format!("{file}, line {line}: {problem}; correct it").into()
        }
        _ => cause,
    }
}
