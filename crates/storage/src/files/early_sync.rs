//! Syncs files in the background while they grow.
//!
//! Kernel writeback only moves data into the disk's own cache, which on a virtual machine can hold
//! gigabytes. Without these early syncs, the job would stall at each checkpoint to flush it all.

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use blobflow_runtime::TaskContext;
use tokio::sync::Mutex;

/// A file is worth an early sync once it has grown by this much.
pub(crate) const STEP: u64 = 32 << 20;

/// A failed sync and its file. It is remembered so that every later `confirm` fails too.
pub(crate) type Fault = (PathBuf, Arc<io::Error>);

/// One task's early syncs, of which one runs at a time.
#[derive(Default)]
pub(crate) struct EarlySync {
    /// A running sync holds the lock.
    fault: Arc<Mutex<Option<Fault>>>,
}

impl EarlySync {
    /// Starts a background sync of `file`, without waiting. Returns false if another sync is
    /// running or has failed, or if no file descriptor is free.
    pub(crate) fn try_start(&self, file: &File, path: &Path, context: &TaskContext) -> bool {
        let Ok(mut fault) = self.fault.clone().try_lock_owned() else { return false };
        let (None, Ok(file)) = (&*fault, file.try_clone()) else { return false };
        let (path, waiter, worker) = (path.to_owned(), context.clone(), context.clone());
        let sync = move || {
            let synced = worker.fail_point("output.early_sync").and_then(|()| file.sync_data());
            *fault = synced.err().map(|error| (path, error.into()));
        };
        context.spawn(async move { Ok(waiter.blocking(sync).await?) });
        true
    }

    /// Waits for the running sync, and fails if any early sync has failed. Call it after the final
    /// syncs. Linux does not report a write error again on a descriptor that is opened later, so a
    /// final sync can succeed even though data was lost.
    pub(crate) async fn confirm(&self) -> Result<(), Fault> {
        self.fault.lock().await.clone().map_or(Ok(()), Err)
    }
}
