//! A table's [record of takedowns](blobflow_blob::takedown), in `blobflow/.takedowns/`.

use std::collections::BTreeSet;

use arrow_array::RecordBatch;
use blobflow_blob::takedown::{Digest, Takedown, TakedownFiles};
use blobflow_blob::{ErrorLine, Takedowns};
use blobflow_columns::column;
use futures::{StreamExt, TryStreamExt, stream};
use paimon::DataSplit;

use super::erase::columns::{Columns, text_at};
use super::erase::rows;
use super::files::{AT_ONCE, name_of};
use super::holders::ExpiryWatch;
use super::write::sync_folder;
use super::{ReadError, Scan, Table, TableError, UPKEEP_TAG, parts};

const FOLDER: &str = ".takedowns";

/// A file's name and content.
type File = (String, Vec<u8>);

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
            names if names.is_empty() || names == *known.files() => Ok(None),
            names => Ok(Some(self.read_takedowns(names).await?.into())),
        }
    }

    /// The record. If the table has none, it may be inferred, and then also comes as a file to save.
    pub(super) async fn takedown_files(&self) -> Result<(TakedownFiles, Option<File>), ReadError> {
        let mut names = self.takedown_names().await?;
        if let Some(table) = if names.is_empty() { self.load().await? } else { None } {
            let mut watch = ExpiryWatch::start(&table).await;
            let inferred = loop {
                match Box::pin(self.infer_takedown()).await {
                    Err(_) if watch.should_retry().await => {}
                    inferred => break inferred?,
                }
            };
            let Some(inferred) = inferred else { return Ok(Default::default()) };
            // An erasure that began meanwhile has inferred the same.
            names = self.takedown_names().await?;
            if names.is_empty() {
                let file = inferred.encode();
                return Ok((TakedownFiles([(file.0.clone(), inferred)].into()), Some(file)));
            }
        }
        Ok((self.read_takedowns(names).await?, None))
    }

    /// The URLs and hashes of the rows that were erased before tables kept a record. `None` if
    /// nothing had to be read to tell.
    async fn infer_takedown(&self) -> Result<Option<Takedown>, ReadError> {
        let scan = Scan::open(self).await?;
        let columns = Columns::of(&scan);
        let urls = columns.blobs.iter().find_map(|blob| blob.urls.clone());
        let Some(urls) = urls.filter(|_| !columns.errors.is_empty()) else { return Ok(None) };
        let mut parts = scan.plan_whole(scan.latest().await?.id).await?;
        let is_rewritten =
            |part: &DataSplit| parts::plain_files(part).any(|it| it.file_name.contains(UPKEEP_TAG));
        parts.retain(is_rewritten);
        let mut takedown = Takedown { is_inferred: true, ..Takedown::new(urls) };
        let sources = columns.blobs.iter().flat_map(|blob| blob.sources());
        let names: Vec<_> = sources.chain(&columns.errors).collect();
        for part in &parts {
            let mut batches = rows::read(&scan, part, names.clone())?;
            while let Some((rows, _)) = batches.try_next().await? {
                for row in
                    (0..rows.num_rows()).filter(|row| says_erased(&columns.errors, &rows, *row))
                {
                    for blob in &columns.blobs {
                        let urls = blob.urls_in(&rows.slice(row, 1))?.concat();
                        let hash = blob.served_hash(&rows, row).map(Digest::of_hex);
                        let hash = hash.filter(|hash| *hash != Digest::EMPTY);
                        takedown.bodies.extend(urls.first().copied().zip(hash));
                        takedown.values.extend(urls);
                    }
                }
            }
        }
        Ok((!parts.is_empty()).then_some(takedown))
    }

    /// Adds a file to the record, durably.
    #[doc(hidden)]
    pub async fn record_takedown(&self, takedown: &Takedown) -> Result<(), TableError> {
        self.save_takedown(takedown.encode()).await
    }

    pub(super) async fn save_takedown(&self, (name, json): File) -> Result<(), TableError> {
        let folder = self.takedown_folder();
        self.write_whole(&format!("{folder}/{name}"), json).await?;
        for folder in [&folder, &format!("{}/blobflow", self.location()), self.location()] {
            sync_folder(folder).await.map_err(self.fault("record a takedown in"))?;
        }
        Ok(())
    }

    fn takedown_folder(&self) -> String {
        format!("{}/blobflow/{FOLDER}", self.location())
    }

    async fn takedown_names(&self) -> Result<BTreeSet<String>, TableError> {
        if !self.has_folder() {
            return Ok(BTreeSet::new());
        }
        let files = self.file_io(None)?.list_status(&self.takedown_folder()).await;
        let files = files.map_err(self.fault("list the takedowns of"))?;
        let names = files.iter().map(|file| name_of(&file.path).to_owned());
        Ok(names.filter(|name| name.ends_with(".json") && !name.starts_with('.')).collect())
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
fn says_erased(errors: &[String], rows: &RecordBatch, row: usize) -> bool {
    let texts = errors.iter().filter_map(|name| text_at(rows, name, row));
    texts.flat_map(ErrorLine::all_in).any(|line| line.code == "erased")
}

/// Tells the rows that no reader may publish: those that say `erased`, and those with a value that
/// is taken down.
#[derive(Debug)]
pub struct ErasedRows {
    errors: Vec<String>,
    /// The table's record.
    pub takedowns: Takedowns,
}

impl ErasedRows {
    /// `whole` must have all columns.
    pub async fn of(whole: &Scan) -> Result<Self, ReadError> {
        Ok(Self {
            errors: Columns::of(whole).errors,
            takedowns: whole.address().takedowns().await?,
        })
    }

    /// The columns of `whole` that [`ErasedRows::among`] looks at.
    pub fn columns<'a>(&'a self, whole: &'a Scan) -> impl Iterator<Item = &'a String> {
        let exists = |name: &&String| column::position(whole.schema(), name).is_some();
        self.errors.iter().chain(self.takedowns.columns().filter(exists))
    }

    /// For each row, whether it is erased.
    pub fn among(&self, rows: &RecordBatch) -> Result<Vec<bool>, ReadError> {
        let by_value = self.takedowns.erased_rows(rows)?.into_iter().enumerate();
        Ok(by_value.map(|(row, is_hit)| is_hit || says_erased(&self.errors, rows, row)).collect())
    }
}
