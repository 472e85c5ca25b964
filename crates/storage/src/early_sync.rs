//! Syncs files in the background while they grow.
//!
//! Writeback only reaches the disk's own cache, which on a virtual machine can hold gigabytes. Left
//! alone, all of that would be flushed at the next checkpoint, with nothing else to do meanwhile.

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use blobflow_runtime::TaskContext;
use tokio::sync::Mutex;

/// A file is worth an early sync once it has grown by this much.
pub(super) const STEP: u64 = 32 << 20;

/// It is kept, since each later confirmation must fail too.
pub(super) type Fault = (PathBuf, Arc<io::Error>);

/// One task's early syncs, of which one runs at a time.
#[derive(Default)]
pub(super) struct EarlySync {
    /// A running sync holds the lock.
    fault: Arc<Mutex<Option<Fault>>>,
}

impl EarlySync {
    /// It never waits. False if another sync is running or has failed, or descriptors are short.
    pub(super) fn try_start(&self, file: &File, path: &Path, context: &TaskContext) -> bool {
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

    /// Call it after the files' own syncs. Linux does not repeat a write error to a descriptor that
    /// is opened later, so those syncs prove nothing unless the early ones passed too.
    pub(super) async fn confirm(&self) -> Result<(), Fault> {
        self.fault.lock().await.clone().map_or(Ok(()), Err)
    }
}
