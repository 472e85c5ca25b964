//! The lock that has a local table's commits take turns.

use std::fs::File;
use std::io;
use std::time::{Duration, Instant};

use crate::base::io::LockFile;
use crate::{Table, TableError};

/// A local table's commit lock. Commits are safe without it, but concurrent ones would conflict and
/// waste work.
pub(crate) struct Turn {
    _lock: LockFile,
}

impl Turn {
    /// Waits for the lock. A bucket has none.
    pub async fn take(table: &Table) -> Result<Option<Self>, TableError> {
        match table.object() {
            Some(_) => Ok(None),
            None => Self::lock(table).await.map(Some).map_err(table.fault("lock")),
        }
    }

    async fn lock(table: &Table) -> io::Result<Self> {
        let lock = LockFile::open(&table.own_folder(), ".commit-lock")?;
        let mut warning = Some(Instant::now() + Duration::from_secs(10));
        // A blocking lock could not be cancelled.
        while !lock.take(File::try_lock)? {
            if warning.take_if(|due| *due <= Instant::now()).is_some() {
                tracing::warn!(
                    "waiting for another process's commit; resume or kill a stopped one"
                );
            }
            tokio::time::sleep(Duration::from_millis(2)).await;
        }
        Ok(Self { _lock: lock })
    }
}
