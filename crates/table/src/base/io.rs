//! Small operations on files, which every other part needs.

use std::fs::{self, File, TryLockError};
use std::io;
use std::path::Path;
use std::time::{Duration, SystemTime};

use bytes::Bytes;
use futures::future::BoxFuture;
use paimon::io::{FileIO, FileStatus};

/// How many small files are read or deleted at once.
pub const AT_ONCE: usize = 16;

/// Whether the file that was asked for does not exist.
pub(crate) fn is_gone(error: &paimon::Error) -> bool {
    let not_found = opendal::ErrorKind::NotFound;
    matches!(error, paimon::Error::IoUnexpected { source, .. } if source.kind() == not_found)
}

pub(crate) fn read_if_present<'a>(
    io: &'a FileIO,
    path: &'a str,
) -> BoxFuture<'a, paimon::Result<Option<Bytes>>> {
    Box::pin(async move {
        match io.new_input(path)?.read().await {
            Err(error) if is_gone(&error) => Ok(None),
            read => read.map(Some),
        }
    })
}

/// The time since a file was written, if the store tells.
pub(crate) fn age_of(file: &FileStatus) -> Option<Duration> {
    SystemTime::from(file.last_modified?).elapsed().ok()
}

/// Makes the names of new files in a local folder survive a power cut. Closing a file has synced
/// its bytes, and a bucket needs nothing more.
pub(crate) async fn sync_folder(folder: &str) -> io::Result<()> {
    if folder.starts_with('/') {
        tokio::fs::File::open(folder).await?.sync_all().await?;
    }
    Ok(())
}

/// An empty local file, whose lock is held until this is dropped or the process dies.
pub(crate) struct LockFile(pub File);

impl LockFile {
    /// Creates it and its `folder`, if they are missing.
    pub fn open(folder: &Path, name: &str) -> io::Result<Self> {
        fs::create_dir_all(folder)?;
        File::options().read(true).append(true).create(true).open(folder.join(name)).map(Self)
    }

    /// Tries `File::try_lock` or `File::try_lock_shared`. Returns false if another has the lock.
    pub fn take(&self, try_lock: fn(&File) -> Result<(), TryLockError>) -> io::Result<bool> {
        match try_lock(&self.0) {
            Ok(()) => Ok(true),
            Err(TryLockError::WouldBlock) => Ok(false),
            Err(TryLockError::Error(error)) => Err(error),
        }
    }
}

impl Drop for LockFile {
    fn drop(&mut self) {
        // Unlock explicitly: a child process that is being spawned may share the descriptor, and
        // closing would then keep the lock.
        let _ = self.0.unlock();
    }
}
