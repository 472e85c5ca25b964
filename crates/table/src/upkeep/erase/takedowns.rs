//! A table's [record of takedowns](blobflow_blob::takedown), in `blobflow/.takedowns/`.

use std::collections::BTreeSet;

use arrow_array::RecordBatch;
use blobflow_blob::takedown::TakedownFiles;
use blobflow_blob::{ErrorLine, Takedowns};
use blobflow_columns::column;
use futures::{StreamExt, TryStreamExt, stream};

use super::columns::{Columns, text_at};
use super::inferred::infer;
use crate::base::io::{AT_ONCE, sync_folder};
use crate::metadata::snapshots::despite_expiry;
use crate::{ReadError, Table, TableError, TableScan};

const FOLDER: &str = ".takedowns";
/// It has a file for each export, with its location.
const EXPORTS: &str = ".exported";
/// An empty file, which says that no row was erased before the record began.
const BEGUN: &str = "begun";

/// A file's name and content.
type NamedFile = (String, Vec<u8>);

impl Table {
    /// What has been taken down. A table that does not exist has nothing.
    #[doc(hidden)]
    pub async fn takedowns(&self) -> Result<Takedowns, ReadError> {
        let (files, unsaved) = self.takedown_files().await?;
        if let Some(inferred) = unsaved {
            // A reader may lack the right to write, and then infers it each time.
            let _ = self.save_takedown(inferred).await;
        }
        Ok(files.into())
    }

    /// The record, if it has changed since `known` was read. If not, this costs one listing.
    #[doc(hidden)]
    pub async fn newer_takedowns(&self, known: &Takedowns) -> Result<Option<Takedowns>, ReadError> {
        match self.takedown_names().await? {
            Some(names) if !names.is_empty() && names != *known.files() => {
                Ok(Some(self.read_takedowns(names).await?.into()))
            }
            _ => Ok(None),
        }
    }

    /// Where the exports of the table were written, sorted.
    #[doc(hidden)]
    pub async fn exports(&self) -> Result<Vec<String>, TableError> {
        let mut all = Vec::new();
        for name in self.list_own(EXPORTS).await? {
            let location = self.read_own(&format!("{EXPORTS}/{name}")).await?;
            all.extend(location.map(|it| String::from_utf8_lossy(&it).into_owned()));
        }
        all.sort_unstable();
        Ok(all)
    }

    /// The record. If the table has none, it is inferred, and then also comes as a file to save.
    pub(crate) async fn takedown_files(
        &self,
    ) -> Result<(TakedownFiles, Option<NamedFile>), ReadError> {
        let mut names = self.takedown_names().await?;
        if let Some(table) = if names.is_none() { self.load().await? } else { None } {
            let scan = TableScan::of(self, table)?;
            let Columns { blobs, errors, .. } = Columns::of(&scan);
            let urls = blobs.into_iter().find_map(|blob| blob.urls).filter(|_| !errors.is_empty());
            let Some(urls) = urls else { return Ok(Default::default()) };
            let inferred = despite_expiry(scan.table(), || infer(&scan, urls.clone())).await?;
            // An erasure that began meanwhile has inferred the same.
            names = self.takedown_names().await?;
            if names.is_none() && inferred.values.is_empty() {
                return Ok((TakedownFiles::default(), Some((BEGUN.into(), Vec::new()))));
            } else if names.is_none() {
                let file = inferred.encode();
                return Ok((TakedownFiles([(file.0.clone(), inferred)].into()), Some(file)));
            }
        }
        Ok((self.read_takedowns(names.unwrap_or_default()).await?, None))
    }

    /// Adds a file to the record, durably.
    pub(crate) async fn save_takedown(&self, (name, json): NamedFile) -> Result<(), TableError> {
        self.write_own(&format!("{FOLDER}/{name}"), json).await?;
        for folder in [&self.own_path(FOLDER), &self.own_path(""), self.location()] {
            sync_folder(folder).await.map_err(self.fault("record a takedown in"))?;
        }
        Ok(())
    }

    /// `None` if the table has no record.
    async fn takedown_names(&self) -> Result<Option<BTreeSet<String>>, TableError> {
        if !self.has_folder() {
            return Ok(None);
        }
        let names = self.list_own(FOLDER).await?.into_iter();
        let is_own =
            |name: &String| name == BEGUN || (name.ends_with(".json") && !name.starts_with('.'));
        let mut names: BTreeSet<_> = names.filter(is_own).collect();
        Ok((names.remove(BEGUN) || !names.is_empty()).then_some(names))
    }

    async fn read_takedowns(&self, names: BTreeSet<String>) -> Result<TakedownFiles, TableError> {
        let read = |name: String| async move {
            let json = self.read_own(&format!("{FOLDER}/{name}")).await?;
            Ok::<_, TableError>((name, json.unwrap_or_default()))
        };
        let files: Vec<_> = stream::iter(names).map(read).buffered(AT_ONCE).try_collect().await?;
        TakedownFiles::decode(files).map_err(self.fault("read"))
    }
}

/// Whether one of a row's error columns gives the reason `erased`, if only for one element.
pub(crate) fn has_erased_element(errors: &[String], rows: &RecordBatch, row: usize) -> bool {
    let texts = errors.iter().filter_map(|name| text_at(rows, name, row));
    texts.flat_map(ErrorLine::all_in).any(|line| line.code == "erased")
}

/// Tells the rows that no reader may publish: those that say `erased`, and those with a value that
/// is taken down.
#[derive(Debug)]
pub struct ErasedRows {
    /// The error columns of the BLOBs.
    pub errors: Vec<String>,
    /// The other plain columns that an erasure clears.
    pub cleared: Vec<String>,
    /// The table's record.
    pub takedowns: Takedowns,
}

impl ErasedRows {
    /// `whole` must have all columns.
    pub async fn of(whole: &TableScan) -> Result<Self, ReadError> {
        let Columns { errors, details: cleared, .. } = Columns::of(whole);
        Ok(Self { errors, cleared, takedowns: whole.address().takedowns().await? })
    }

    /// The columns of `whole` that [`ErasedRows::among`] looks at.
    pub fn columns<'a>(&'a self, whole: &'a TableScan) -> impl Iterator<Item = &'a String> {
        let exists = |name: &&String| column::position(whole.schema(), name).is_some();
        self.errors.iter().chain(self.takedowns.columns().filter(exists))
    }

    /// For each row, whether it is erased.
    pub fn among(&self, rows: &RecordBatch) -> Result<Vec<bool>, ReadError> {
        let by_value = self.takedowns.erased_rows(rows)?.into_iter();
        Ok(by_value.zip(self.marked(rows)).map(|(is_hit, is_marked)| is_hit || is_marked).collect())
    }

    /// For each row, whether its own error columns say that it is erased.
    pub fn marked(&self, rows: &RecordBatch) -> Vec<bool> {
        let errors = self.errors.iter().filter_map(|name| rows.column_by_name(name));
        let has_errors = errors.into_iter().any(|it| it.null_count() < it.len());
        (0..rows.num_rows())
            .map(|row| has_errors && has_erased_element(&self.errors, rows, row))
            .collect()
    }
}

#[async_trait::async_trait]
impl blobflow_blob::takedown::TakedownRecord for Table {
    async fn newer_than(
        &self,
        known: &Takedowns,
    ) -> Result<Option<Takedowns>, blobflow_runtime::BoxError> {
        Ok(self.newer_takedowns(known).await?)
    }

    async fn note_export(&self, location: &str) {
        let name = format!("{EXPORTS}/{:016x}", xxhash_rust::xxh3::xxh3_64(location.as_bytes()));
        // A reader may lack the right to write.
        if let Err(error) = self.write_own(&name, location.into()).await {
            tracing::debug!(%error, "an erasure will not list this export");
        }
    }
}
