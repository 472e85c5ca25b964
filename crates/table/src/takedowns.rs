//! A table's [record of takedowns](blobflow_blob::takedown), in `blobflow/.takedowns/`.

use std::collections::BTreeSet;

use blobflow_blob::takedown::{Takedown, TakedownFiles, Takedowns};
use futures::{StreamExt, TryStreamExt, stream};

use super::files::{AT_ONCE, name_of};
use super::write::sync_folder;
use super::{ReadError, Table, TableError};

const FOLDER: &str = ".takedowns";

impl Table {
    /// What has been taken down. A table that does not exist has nothing.
    #[doc(hidden)]
    pub async fn takedowns(&self) -> Result<Takedowns, ReadError> {
        Ok(self.takedown_files().await?.into())
    }

    /// The record, if it has changed since `known` was read. If not, this costs one listing.
    #[doc(hidden)]
    pub async fn newer_takedowns(&self, known: &Takedowns) -> Result<Option<Takedowns>, ReadError> {
        match self.takedown_names().await? {
            names if names == *known.files() => Ok(None),
            names => Ok(Some(self.read_takedowns(names).await?.into())),
        }
    }

    pub(super) async fn takedown_files(&self) -> Result<TakedownFiles, ReadError> {
        Ok(self.read_takedowns(self.takedown_names().await?).await?)
    }

    /// Adds a file to the record, durably.
    #[doc(hidden)]
    pub async fn record_takedown(&self, takedown: &Takedown) -> Result<(), TableError> {
        let ((name, json), folder) = (takedown.encode(), self.takedown_folder());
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
