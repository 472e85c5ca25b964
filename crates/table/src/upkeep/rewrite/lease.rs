//! Shows that a rewrite is under way, so that its uncommitted files are not taken for garbage.
//!
//! In a folder each rewriter holds a shared lock. A bucket has no locks, so there each keeps
//! renewing an object that holds the time. One that only seems dead is stopped by its
//! [`Permit`](crate::Permit).

use std::fs::{self, File, TryLockError};
use std::io;
use std::time::{Duration, UNIX_EPOCH};

use tokio::sync::oneshot;
use tokio::task::JoinHandle;

use crate::base::names::name_of;
use crate::{Table, TableError};

/// Both are in `blobflow/`.
const LOCK_FILE: &str = ".upkeep-lock";
const LEASES: &str = ".upkeep";

const RENEW_EVERY: Duration = Duration::from_secs(15);
const DEAD_AFTER: Duration = Duration::from_secs(60);

pub(super) enum Lease {
    Lock(SharedLock),
    Object {
        /// Dropping it makes the task delete the object and end.
        stop: oneshot::Sender<()>,
        task: JoinHandle<()>,
    },
}

pub(super) struct SharedLock(File);

impl Drop for SharedLock {
    fn drop(&mut self) {
        // Unlock explicitly: a child process that is being spawned may share the descriptor.
        let _ = self.0.unlock();
    }
}

/// The wall clock, which unlike `Instant` goes on while a machine is suspended.
fn now() -> Duration {
    UNIX_EPOCH.elapsed().unwrap_or_default()
}

impl Lease {
    pub async fn take(table: &Table) -> Result<Self, TableError> {
        if table.object().is_none() {
            return lock_shared(table).await.map(Self::Lock).map_err(table.fault("lock"));
        }
        let name = format!("{LEASES}/{}", uuid::Uuid::new_v4());
        renew(table, &name).await?;
        let ((stop, mut stopped), table) = (oneshot::channel(), table.clone());
        let task = tokio::spawn(async move {
            while tokio::time::timeout(RENEW_EVERY, &mut stopped).await.is_err() {
                let _ = renew(&table, &name).await;
            }
            remove(&table, &name).await;
        });
        Ok(Self::Object { stop, task })
    }

    pub async fn release(self) {
        match self {
            Self::Lock(lock) => drop(lock),
            Self::Object { stop, task } => {
                drop(stop);
                let _ = task.await;
            }
        }
    }
}

async fn lock_shared(table: &Table) -> io::Result<SharedLock> {
    fs::create_dir_all(table.own_folder())?;
    let file = File::options()
        .read(true)
        .append(true)
        .create(true)
        .open(table.own_folder().join(LOCK_FILE))?;
    loop {
        match file.try_lock_shared() {
            Ok(()) => return Ok(SharedLock(file)),
            Err(TryLockError::Error(error)) => return Err(error),
            // `is_being_rewritten` holds the lock for a moment.
            Err(TryLockError::WouldBlock) => tokio::time::sleep(Duration::from_millis(2)).await,
        }
    }
}

async fn renew(table: &Table, name: &str) -> Result<(), TableError> {
    table.write_own(name, now().as_secs().to_string().into_bytes()).await
}

/// A lease that cannot be deleted runs out by itself.
async fn remove(table: &Table, name: &str) {
    if let Ok(io) = table.file_io(None) {
        let _ = io.delete_file(&format!("{}/blobflow/{name}", table.location())).await;
    }
}

impl Table {
    /// Whether a compaction or an erasure seems to be running. If none is in a folder, the files with
    /// [`UPKEEP_TAG`](crate::UPKEEP_TAG) that were listed before this call and are not committed
    /// after it never will be.
    #[doc(hidden)]
    pub async fn is_being_rewritten(&self) -> Result<bool, TableError> {
        if self.object().is_none() {
            return self.is_locked().map_err(self.fault("read the locks of"));
        }
        let folder = format!("{}/blobflow/{LEASES}", self.location());
        for file in self.file_io(None)?.list_status(&folder).await.map_err(self.fault("read"))? {
            let name = format!("{LEASES}/{}", name_of(&file.path));
            let text = if file.is_dir { None } else { self.read_own(&name).await? };
            let seconds = text.and_then(|it| str::from_utf8(&it).ok()?.parse().ok());
            if seconds.is_some_and(|it| now().saturating_sub(Duration::from_secs(it)) < DEAD_AFTER)
            {
                return Ok(true);
            }
        }
        Ok(false)
    }

    fn is_locked(&self) -> io::Result<bool> {
        let file = match File::options().write(true).open(self.own_folder().join(LOCK_FILE)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(false),
            opened => opened?,
        };
        match file.try_lock() {
            Ok(()) => file.unlock().map(|()| false),
            Err(TryLockError::WouldBlock) => Ok(true),
            Err(TryLockError::Error(error)) => Err(error),
        }
    }
}
