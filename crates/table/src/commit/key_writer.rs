//! Keeps a primary-key table to one job at a time.
//!
//! A writer numbers its rows from the last snapshot. Two at once would give out the same numbers,
//! and a key's older row could win.

use std::fs::File;

use tokio::sync::OnceCell;

use crate::base::io::LockFile;
use crate::{Table, TableError};

/// A file in `blobflow/`. On a local disk it is locked. In a bucket it names the latest writer's
/// commit user.
const NAME: &str = ".key-writer";

/// A job's right to write. In a folder a second job is refused. A bucket has no locks, so there the
/// second takes over, and the first is refused at its next commit.
pub(crate) struct KeyWriter {
    table: Table,
    user: String,
    /// Set by the claim, with the lock if the table is local.
    lock: OnceCell<Option<LockFile>>,
}

impl KeyWriter {
    /// Makes the job `user` the one writer of `table`. If a catalog has yet to create the table,
    /// that happens at the first [`KeyWriter::confirm`].
    pub async fn claim(table: &Table, user: &str) -> Result<Self, TableError> {
        let this = Self { table: table.clone(), user: user.to_owned(), lock: OnceCell::new() };
        if table.has_folder() {
            this.lock.get_or_try_init(|| this.take()).await?;
        }
        Ok(this)
    }

    async fn take(&self) -> Result<Option<LockFile>, TableError> {
        let table = &self.table;
        if let Some(folder) = table.object() {
            if folder.join("blobflow").join(NAME).create(self.user.clone().into()).await.is_err() {
                // The last writer may have been confirmed already, and be about to commit.
                table.write_own(NAME, self.user.as_bytes().to_vec()).await?;
                table.fence().await?;
            }
            return Ok(None);
        }
        let lock = LockFile::open(&table.own_folder(), NAME).map_err(table.fault("lock"))?;
        let is_ours = lock.take(File::try_lock).map_err(table.fault("lock"))?;
        if is_ours { Ok(Some(lock)) } else { Err(self.refusal()) }
    }

    /// Fails if another job has taken the table over since the claim. Call it after reading the
    /// snapshot that the commit builds on.
    pub async fn confirm(&self) -> Result<(), TableError> {
        if self.lock.get_or_try_init(|| self.take()).await?.is_some() {
            return Ok(());
        }
        match self.table.read_own(NAME).await? {
            Some(last) if last != self.user.as_bytes() => Err(self.refusal()),
            _ => Ok(()),
        }
    }

    fn refusal(&self) -> TableError {
        TableError::SecondWriter(self.table.location().to_owned())
    }
}
