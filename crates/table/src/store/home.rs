//! A table's folder, and the storage through which the `paimon` crate reaches it.

use std::io;
use std::sync::Arc;

use blobflow_runtime::StateStore;
use blobflow_storage::{Object, Storage};
use paimon::catalog::Identifier;
use paimon::io::{FileIO, FileIOBuilder};
use paimon::spec::TableSchema;

use super::exclusive::{self, Attempt, Publisher};
use super::routes::Routes;
use crate::TableError;
use crate::base::fault;

#[derive(Debug)]
pub(crate) struct Home {
    pub location: String,
    /// For a table in a bucket: its folder, and the settings for other buckets.
    pub remote: Option<(Object, Storage)>,
    /// The id that a catalog has given the table.
    pub id: Option<String>,
    /// Set if commits go through a catalog.
    pub publisher: Option<Arc<dyn Publisher>>,
}

impl Home {
    pub fn local(location: String) -> Self {
        Self { location, remote: None, id: None, publisher: None }
    }

    pub fn in_bucket(folder: Object, storage: Storage) -> Self {
        Self { location: folder.url(), remote: Some((folder, storage)), id: None, publisher: None }
    }

    /// Every snapshot that is published through it is exclusive, and goes through the catalog if
    /// there is one. So the `paimon` crate needs to know nothing of catalogs.
    pub fn file_io(&self, attempt: Option<Arc<Attempt>>) -> Result<FileIO, TableError> {
        let open = || {
            let bucket = self.remote.as_ref().map(|(folder, _)| folder.bucket.clone());
            let operator = exclusive::operator(bucket, attempt, self.publisher.clone())?;
            // These default to over 100 MiB together, and most files are read once.
            let caches = ["file-format.metadata-cache.max-size", "cache.blob-index.max-size"];
            let builder = FileIOBuilder::new("file").with_props(caches.map(|it| (it, "8mb")));
            match self.remote.clone() {
                Some((folder, storage)) => {
                    let routes = Arc::new(Routes { bucket: folder.bucket, operator, storage });
                    builder.build().map(|io| io.with_provider(routes))
                }
                None => builder.with_fs_operator(operator).build(),
            }
        };
        open()
            .map_err(|cause: paimon::Error| fault::of_table("reach", &self.location, cause.into()))
    }

    pub fn table(
        &self,
        identifier: &Identifier,
        schema: TableSchema,
        attempt: Option<Arc<Attempt>>,
    ) -> Result<paimon::Table, TableError> {
        let (io, location) = (self.file_io(attempt)?, self.location.clone());
        Ok(paimon::Table::new(io, identifier.clone(), location, schema, None))
    }
}

/// Stands in for the job state of a table that a catalog has yet to create. Every call fails.
#[derive(Debug)]
pub(crate) struct NoFolder;

impl NoFolder {
    fn error() -> io::Error {
        io::Error::other(
            "the table has no folder until the catalog creates it; call `create_table` first, or \
             keep the job's state elsewhere",
        )
    }
}

#[async_trait::async_trait]
impl StateStore for NoFolder {
    async fn list(&self) -> io::Result<Vec<String>> {
        Err(Self::error())
    }

    async fn get(&self, _: &str) -> io::Result<Vec<u8>> {
        Err(Self::error())
    }

    async fn put(&self, _: &str, _: Vec<u8>) -> io::Result<()> {
        Err(Self::error())
    }

    async fn delete(&self, _: &str) -> io::Result<()> {
        Err(Self::error())
    }
}
