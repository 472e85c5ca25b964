//! Keeps a primary-key table to one job at a time.
//!
//! A writer numbers its rows from the last snapshot. Two at once would give out the same numbers,
//! and a key's older row could win.

use std::fs::{self, File, TryLockError};

use super::{Table, TableError};

/// A file in `blobflow/`. On a local disk it is locked. In a bucket it names the latest writer's
/// commit user.
const NAME: &str = ".key-writer";

/// A job's right to write. In a folder a second job is refused. A bucket has no locks, so there the
/// second takes over, and the first is refused at its next commit.
pub struct KeyWriter {
    table: Table,
    user: String,
    lock: Option<File>,
}

impl KeyWriter {
    /// Makes the job `user` the one writer of `table`.
    pub async fn claim(table: &Table, user: &str) -> Result<Self, TableError> {
        let mut this = Self { table: table.clone(), user: user.to_owned(), lock: None };
        if table.object().is_some() {
            table.write_own(NAME, user.as_bytes().to_vec()).await?;
            return Ok(this);
        }
        let open = fs::create_dir_all(table.own_folder())
            .and_then(|()| File::create(table.own_folder().join(NAME)));
        match this.lock.insert(open.map_err(table.fault("lock"))?).try_lock() {
            Ok(()) => Ok(this),
            Err(TryLockError::WouldBlock) => Err(this.refusal()),
            Err(TryLockError::Error(error)) => Err(table.fault("lock")(error)),
        }
    }

    /// Fails if another job has taken the table over since the claim.
    pub async fn confirm(&self) -> Result<(), TableError> {
        if self.lock.is_some() {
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

impl Drop for KeyWriter {
    fn drop(&mut self) {
        // Unlock explicitly: a child process that is being spawned may share the descriptor, and
        // closing would then keep the lock.
        self.lock.iter().for_each(|lock| drop(lock.unlock()));
    }
}
