//! The lock that has a local table's commits take turns.

use std::fs::{self, File, TryLockError};
use std::io;
use std::time::{Duration, Instant};

use crate::{Table, TableError};

/// A local table's commit lock. Commits are safe without it, but concurrent ones would conflict and
/// waste work.
pub struct Turn(File);

impl Turn {
    /// Waits for the lock. A bucket has none.
    pub async fn take(table: &Table) -> Result<Option<Self>, TableError> {
        match table.object() {
            Some(_) => Ok(None),
            None => Self::lock(table).await.map(Some).map_err(table.fault("lock")),
        }
    }

    async fn lock(table: &Table) -> io::Result<Self> {
        fs::create_dir_all(table.own_folder())?;
        let lock = File::create(table.own_folder().join(".commit-lock"))?;
        let mut warning = Some(Instant::now() + Duration::from_secs(10));
        loop {
            if warning.take_if(|due| *due <= Instant::now()).is_some() {
                tracing::warn!(
                    "waiting for another process's commit; resume or kill a stopped one"
                );
            }
            match lock.try_lock() {
                Ok(()) => return Ok(Self(lock)),
                Err(TryLockError::Error(error)) => return Err(error),
                // A blocking lock could not be cancelled.
                Err(TryLockError::WouldBlock) => tokio::time::sleep(Duration::from_millis(2)).await,
            }
        }
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        // Unlock explicitly: a child process that is being spawned may share the descriptor, and
        // closing would then keep the lock.
        let _ = self.0.unlock();
    }
}
