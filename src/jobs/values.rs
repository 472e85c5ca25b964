//! The values by which a user chooses rows to erase or to delete.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use arrow_array::{ArrayRef, RecordBatch, StringArray};
use blobflow_columns::column;
use blobflow_columns::secrets::without_secrets;
use blobflow_lists::{Files, Format, ListError};
use blobflow_runtime::{BoxError, JobError};
use blobflow_storage::Storage;

use crate::jobs::error::Error;
use crate::jobs::pass;

#[derive(Clone, Debug, Default)]
pub(crate) struct Values {
    pub column: String,
    given: Vec<ArrayRef>,
    pub lists: Vec<PathBuf>,
}

impl Values {
    pub fn of(column: String) -> Self {
        Self { column, ..Self::default() }
    }

    pub fn add(&mut self, values: impl IntoIterator<Item = impl AsRef<str>>) {
        self.given.push(Arc::new(StringArray::from_iter_values(values)));
    }

    /// Reads them all into memory.
    pub async fn read(&self, storage: &Storage) -> Result<Vec<ArrayRef>, Error> {
        let mut all = self.given.clone();
        for list in &self.lists {
            all.extend(read(list, &self.column, storage.clone()).await.map_err(Error::Values)?);
        }
        Ok(all)
    }
}

/// Values for a report, with each URL's password or signature masked.
pub(crate) fn shown(values: &[String]) -> Vec<String> {
    values.iter().map(|value| without_secrets(value).into_owned()).collect()
}

async fn read(list: &Path, name: &str, storage: Storage) -> Result<Vec<ArrayRef>, BoxError> {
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

/// Words a list's faults anew where their usual remedy is a setting that these jobs lack.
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
