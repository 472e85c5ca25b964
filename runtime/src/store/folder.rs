//! Whole objects beside the checkpoints, in a local folder or a shared store alike.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use blobflow_state::StateFile;
use futures::future::try_join_all;

use super::{corrupt, sync_dir};
use crate::{StateDir, StateError};

/// The objects of a [`StateDir`] whose names start with a prefix.
#[derive(Clone, Debug)]
pub(crate) struct Folder {
    pub dir: StateDir,
    pub prefix: String,
}

async fn unblock<T: Send + 'static>(
    work: impl FnOnce() -> io::Result<T> + Send + 'static,
) -> io::Result<T> {
    tokio::task::spawn_blocking(work).await?
}

/// Writes a file that only its owner may read, since state can hold secrets.
pub(super) fn write_private(path: &Path, bytes: &[u8]) -> io::Result<()> {
    // A file that is left over would keep its mode.
    let _ = fs::remove_file(path);
    let mut file = File::options().write(true).create_new(true).mode(0o600).open(path)?;
    file.write_all(bytes)?;
    file.sync_all()
}

pub(super) fn names_in(dir: &Path) -> io::Result<Vec<String>> {
    let name = |entry: fs::DirEntry| entry.file_name().to_string_lossy().into_owned();
    fs::read_dir(dir)?.map(|entry| entry.map(name)).collect()
}

impl Folder {
    pub(crate) fn of(dir: &StateDir) -> Self {
        Self { dir: dir.clone(), prefix: String::new() }
    }

    pub(crate) fn path(&self, name: &str) -> PathBuf {
        self.dir.path().join(format!("{}{name}", self.prefix))
    }

    pub(crate) async fn get(&self, name: &str) -> Result<Option<Vec<u8>>, StateError> {
        let path = self.path(name);
        let fault = StateError::io(&path);
        let read = match (&self.dir.shared, path.clone()) {
            (Some(store), _) => store.get(&format!("{}{name}", self.prefix)).await,
            (None, path) => unblock(|| fs::read(path)).await,
        };
        match read {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            read => read.map(Some).map_err(fault),
        }
    }

    pub(crate) async fn put(&self, name: &str, bytes: Vec<u8>) -> Result<(), StateError> {
        let (dir, path) = (self.dir.path().to_owned(), self.path(name));
        if let Some(store) = &self.dir.shared {
            let put = store.put(&format!("{}{name}", self.prefix), bytes).await;
            return put.map_err(StateError::io(&path));
        }
        let draft = self.path(&format!("{name}.draft"));
        let write = move || {
            write_private(&draft, &bytes).and_then(|()| fs::rename(draft, path))?;
            sync_dir(&dir)
        };
        unblock(write).await.map_err(StateError::io(&self.path(name)))
    }

    pub(crate) async fn read_file(&self, file: &StateFile) -> Result<Vec<u8>, StateError> {
        let path = self.path(&file.name());
        let bytes = match file.read_unstored() {
            Some(read) => unblock(read).await.map_err(StateError::io(&path))?,
            None => self.get(&file.name()).await?.ok_or_else(|| corrupt(&path, "it is gone"))?,
        };
        file.holds(&bytes).then_some(bytes).ok_or_else(|| corrupt(&path, "its CRC is wrong"))
    }

    /// Stores those of the files that no earlier checkpoint has.
    pub(crate) async fn store_files(&self, mut files: Vec<StateFile>) -> Result<(), StateError> {
        files.retain(|file| !file.is_stored());
        // Each is held in memory, and only a remote store needs many to be fast.
        for some in files.chunks(if self.dir.shared.is_some() { 8 } else { 2 }) {
            try_join_all(some.iter().map(|file| self.store_file(file))).await?;
        }
        Ok(())
    }

    async fn store_file(&self, file: &StateFile) -> Result<(), StateError> {
        self.put(&file.name(), self.read_file(file).await?).await.map(|()| file.set_stored())
    }

    pub(crate) async fn delete(&self, name: &str) -> Result<(), StateError> {
        let deleted = match (&self.dir.shared, self.path(name)) {
            (Some(store), _) => store.delete(&format!("{}{name}", self.prefix)).await,
            (None, path) => unblock(|| fs::remove_file(path)).await,
        };
        deleted.map_err(StateError::io(&self.path(name)))
    }

    pub(crate) async fn list(&self) -> Result<Vec<String>, StateError> {
        let names = match (&self.dir.shared, self.dir.path().to_owned()) {
            (Some(store), _) => store.list().await,
            (None, dir) => unblock(move || names_in(&dir)).await,
        };
        let names = names.map_err(StateError::io(self.dir.path()))?;
        Ok(names.iter().filter_map(|name| Some(name.strip_prefix(&self.prefix)?.into())).collect())
    }
}
