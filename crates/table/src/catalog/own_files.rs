//! The small files that blobflow writes into a table's folder itself, most of them in `blobflow/`.

use std::path::{Path, PathBuf};

use bytes::Bytes;
use futures::future::BoxFuture;

use crate::base::io::read_if_present;
use crate::base::names::name_of;
use crate::store::exclusive::DRAFT;
use crate::{Table, TableError};

impl Table {
    /// The folder for what blobflow adds to a table. Paimon's readers ignore it.
    #[doc(hidden)]
    pub fn own_folder(&self) -> PathBuf {
        Path::new(self.location()).join("blobflow")
    }

    /// The path or URL of `name` in that folder.
    pub(crate) fn own_path(&self, name: &str) -> String {
        format!("{}/blobflow/{name}", self.location())
    }

    /// The names of the files in one of its subfolders, which may be missing.
    pub(crate) async fn list_own(&self, folder: &str) -> Result<Vec<String>, TableError> {
        let listed = self.file_io(None)?.list_status(&self.own_path(folder)).await;
        let files = listed.map_err(self.fault("read"))?.into_iter().filter(|it| !it.is_dir);
        Ok(files.map(|file| name_of(&file.path).to_owned()).collect())
    }

    /// Reads a file in that folder, if it exists.
    pub(crate) async fn read_own(&self, name: &str) -> Result<Option<Bytes>, TableError> {
        if !self.has_folder() {
            return Ok(None);
        }
        read_if_present(&self.file_io(None)?, &self.own_path(name))
            .await
            .map_err(self.fault("read"))
    }

    /// Writes or replaces a file in that folder.
    pub(crate) async fn write_own(&self, name: &str, bytes: Vec<u8>) -> Result<(), TableError> {
        self.write_whole(&self.own_path(name), bytes).await
    }

    /// Removes a file from that folder, if it exists.
    pub(crate) async fn remove_own(&self, name: &str) -> Result<(), TableError> {
        self.file_io(None)?.delete_file(&self.own_path(name)).await.map_err(self.fault("write to"))
    }

    /// Writes or replaces a file, so that no reader and no kill sees half of it.
    pub(crate) fn write_whole<'a>(
        &'a self,
        path: &'a str,
        bytes: Vec<u8>,
    ) -> BoxFuture<'a, Result<(), TableError>> {
        Box::pin(async move {
            let io = self.file_io(None)?;
            let write = async {
                if self.object().is_some() {
                    return io.new_output(path)?.write(bytes.into()).await;
                }
                let draft = self.own_path(&format!("{DRAFT}{}", uuid::Uuid::new_v4()));
                io.new_output(&draft)?.write(bytes.into()).await?;
                io.rename(&draft, path).await
            };
            write.await.map_err(self.fault("write to"))
        })
    }

    /// Creates a file atomically, unless it exists.
    pub(crate) fn publish<'a>(
        &'a self,
        folder: &'a str,
        name: &'a str,
        bytes: Vec<u8>,
    ) -> BoxFuture<'a, Result<(), TableError>> {
        Box::pin(async move {
            self.check_exclusive().await?;
            let io = self.file_io(None)?;
            let draft = format!("{}/{folder}/{DRAFT}{}", self.location(), uuid::Uuid::new_v4());
            let target = format!("{}/{folder}/{name}", self.location());
            let publish = async {
                if io.exists(&target).await? {
                    return Ok(());
                }
                io.new_output(&draft)?.write(bytes.into()).await?;
                match io.rename(&draft, &target).await {
                    Err(_) if io.exists(&target).await? => io.delete_file(&draft).await,
                    published => published,
                }
            };
            publish.await.map_err(self.fault("create"))
        })
    }
}
