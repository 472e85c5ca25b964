//! Names what there is to read.

use std::path::{Path, PathBuf};

use blobflow_storage::{Folder, Storage, StorageError};
use blobflow_table::Table;

/// A table, or a folder that a download or an export wrote.
///
/// ```
/// use blobflow::{scan::Dataset, table::Table};
///
/// let shards = Dataset::folder("shards");
/// let table = Dataset::from(Table::new("lake", "images")?);
/// assert_eq!(table.name(), "default.images");
/// # Ok::<(), blobflow::table::TableError>(())
/// ```
#[derive(Clone, Debug)]
pub struct Dataset(pub(crate) Location);

#[derive(Clone, Debug)]
pub(crate) enum Location {
    Table(Table),
    Folder(Folder),
}

impl Dataset {
    /// A local folder.
    pub fn folder(path: impl Into<PathBuf>) -> Self {
        Self(Location::Folder(Folder::local(path)))
    }

    /// A local folder, or one at a URL such as `s3://bucket/folder`.
    pub fn folder_with_storage(
        location: impl AsRef<Path>,
        storage: &Storage,
    ) -> Result<Self, StorageError> {
        Ok(Self(Location::Folder(storage.folder(location)?)))
    }

    /// A table's `DATABASE.NAME`, or a folder's path.
    pub fn name(&self) -> String {
        match &self.0 {
            Location::Table(table) => table.name(),
            Location::Folder(folder) => folder.root().display().to_string(),
        }
    }

    /// The table, if it is one.
    pub fn table(&self) -> Option<&Table> {
        match &self.0 {
            Location::Table(table) => Some(table),
            Location::Folder(_) => None,
        }
    }

    pub(crate) fn as_folder(&self) -> Option<&Folder> {
        match &self.0 {
            Location::Folder(folder) => Some(folder),
            Location::Table(_) => None,
        }
    }
}

impl From<Table> for Dataset {
    fn from(table: Table) -> Self {
        Self(Location::Table(table))
    }
}
