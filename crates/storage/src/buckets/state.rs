//! A job's state in a bucket.

use std::io;

use blobflow_runtime::{StateDir, StateStore, async_trait};

use crate::{Object, io_error};

impl Object {
    /// Keeps a job's checkpoints in the folder that this object names.
    pub fn into_state_dir(self) -> StateDir {
        StateDir::shared(self.url(), self)
    }
}

#[async_trait]
impl StateStore for Object {
    async fn list(&self) -> io::Result<Vec<String>> {
        let entries = self.operator().list(&self.join("").key).await.map_err(io_error)?;
        let files = entries.iter().filter(|entry| entry.metadata().is_file());
        Ok(files.map(|entry| entry.name().to_owned()).collect())
    }

    async fn get(&self, name: &str) -> io::Result<Vec<u8>> {
        Ok(self.operator().read(&self.join(name).key).await.map_err(io_error)?.to_vec())
    }

    async fn put(&self, name: &str, bytes: Vec<u8>) -> io::Result<()> {
        self.operator().write(&self.join(name).key, bytes).await.map(drop).map_err(io_error)
    }

    async fn delete(&self, name: &str) -> io::Result<()> {
        self.operator().delete(&self.join(name).key).await.map_err(io_error)
    }
}
