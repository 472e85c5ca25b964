//! Shows that a rewrite is under way, so that its uncommitted files are not taken for garbage.
//!
//! In a folder each rewriter holds a shared lock. A bucket has no locks, so there each keeps
//! renewing an object that holds the time. One that only seems dead is stopped by its
//! [`Permit`](crate::Permit).

use std::fs::File;
use std::io;
use std::time::{Duration, UNIX_EPOCH};

use tokio::sync::oneshot;
use tokio::task::JoinHandle;

use crate::base::io::LockFile;
use crate::{Table, TableError};

/// Both are in `blobflow/`.
const LOCK_FILE: &str = ".upkeep-lock";
const LEASES: &str = ".upkeep";

const RENEW_EVERY: Duration = Duration::from_secs(15);
const DEAD_AFTER: Duration = Duration::from_secs(60);

pub(super) enum Lease {
    Lock(LockFile),
    Object {
        /// Dropping it makes the task delete the object and end.
        stop: oneshot::Sender<()>,
        task: JoinHandle<()>,
    },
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
            // A lease that cannot be deleted runs out by itself.
            let _ = table.remove_own(&name).await;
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

async fn lock_shared(table: &Table) -> io::Result<LockFile> {
    let lock = LockFile::open(&table.own_folder(), LOCK_FILE)?;
    // `is_being_rewritten` holds the lock for a moment.
    while !lock.take(File::try_lock_shared)? {
        tokio::time::sleep(Duration::from_millis(2)).await;
    }
    Ok(lock)
}

async fn renew(table: &Table, name: &str) -> Result<(), TableError> {
    table.write_own(name, now().as_secs().to_string().into_bytes()).await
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
        for name in self.list_own(LEASES).await? {
            let text = self.read_own(&format!("{LEASES}/{name}")).await?;
            let seconds = text.and_then(|it| str::from_utf8(&it).ok()?.parse().ok());
            if seconds.is_some_and(|it| now().saturating_sub(Duration::from_secs(it)) < DEAD_AFTER)
            {
                return Ok(true);
            }
        }
        Ok(false)
    }

    fn is_locked(&self) -> io::Result<bool> {
        match File::options().write(true).open(self.own_folder().join(LOCK_FILE)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(false),
            opened => Ok(!LockFile(opened?).take(File::try_lock)?),
        }
    }
}
