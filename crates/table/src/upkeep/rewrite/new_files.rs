//! Names a replacement's files, and deletes them unless they are committed.

use paimon::io::FileIO;

use crate::UPKEEP_TAG;

pub(super) struct NewFiles {
    io: FileIO,
    /// The bucket's folder.
    pub folder: String,
    /// How the name of each file starts.
    pub prefix: String,
    pub paths: Vec<String>,
    /// Set while a snapshot may refer to the files.
    pub is_kept: bool,
}

impl NewFiles {
    pub fn new(table: &paimon::Table, folder: &str) -> Self {
        Self {
            io: table.file_io().clone(),
            folder: folder.to_owned(),
            prefix: format!("{}{UPKEEP_TAG}", table.schema().core_options().data_file_prefix()),
            paths: Vec::new(),
            is_kept: false,
        }
    }

    /// The path for a new file whose name ends in `suffix`.
    pub fn add(&mut self, suffix: &str) -> String {
        let path = format!("{}/{}{}{suffix}", self.folder, self.prefix, uuid::Uuid::new_v4());
        self.paths.push(path.clone());
        path
    }

    /// Deletes the files now. In a bucket, dropping only starts that.
    pub async fn discard(&mut self) {
        delete(self.io.clone(), std::mem::take(&mut self.paths)).await;
    }
}

/// A file that cannot be deleted is only wasted space, which `blobflow clean` frees later.
async fn delete(io: FileIO, paths: Vec<String>) {
    for path in paths {
        let _ = io.delete_file(&path).await;
    }
}

impl Drop for NewFiles {
    fn drop(&mut self) {
        if self.is_kept {
            return;
        }
        if self.folder.starts_with('/') {
            self.paths.iter().for_each(|path| drop(std::fs::remove_file(path)));
        } else if let Ok(runtime) = tokio::runtime::Handle::try_current() {
            runtime.spawn(delete(self.io.clone(), std::mem::take(&mut self.paths)));
        }
    }
}
