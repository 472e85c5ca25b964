//! Reading a job's state from another process, and the marker files that a run writes for such
//! readers.
//!
//! | File | Meaning |
//! |---|---|
//! | `run-ID` | Empty. A run had this id, which a checkpoint may never have recorded |
//! | `attempt` | The id of the latest attempt |
//! | `finished` | Empty. The last run reached the end of its input |
//!
//! Recovery uses none of them, so losing one only makes a status report less complete.

use std::fs::{self, File, TryLockError};
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::time::Duration;

use super::{CHECKPOINT, COMMITTED, Checkpoint, LocalStore, Restored, Store};
use crate::{Saved, StateError};

const RUN: &str = "run-";
const FINISHED: &str = "finished";
const ATTEMPT: &str = "attempt";

/// Takes the job's lock, with a few retries. [`JobState::read`] holds the lock for an instant, and
/// must not be mistaken for a live run.
pub(super) fn lock_past_viewers(lock: &File) -> Result<(), TryLockError> {
    for _ in 0..10 {
        match lock.try_lock() {
            Err(TryLockError::WouldBlock) => std::thread::sleep(Duration::from_millis(10)),
            locked => return locked,
        }
    }
    lock.try_lock()
}

impl Store {
    /// Returns the new attempt's id.
    pub(crate) fn note_start(&self, job_id: &str) -> Result<u32, StateError> {
        let store = match self {
            Self::Local(store) => store,
            Self::Shared(store) => return Ok(store.note_start(job_id)),
        };
        let _ = fs::remove_file(store.dir.join(FINISHED));
        let _ = File::create(store.dir.join(format!("{RUN}{job_id}")));
        let attempt = uuid::Uuid::new_v4().as_fields().0;
        fs::write(store.dir.join(ATTEMPT), attempt.to_le_bytes()).map_err(store.fault())?;
        Ok(attempt)
    }

    pub(crate) async fn note_end(&self, is_finished: bool) {
        match self {
            Self::Local(store) if is_finished => drop(File::create(store.dir.join(FINISHED))),
            Self::Local(_) => {}
            Self::Shared(store) => store.note_end(is_finished).await,
        }
    }
}

/// What a job's state folder says at one moment. Reading it changes nothing.
///
/// ```no_run
/// use blobflow_runtime::JobState;
///
/// if let Some(job) = JobState::read("state")? {
///     println!("running: {}, checkpoint: {}", job.is_live(), job.epoch());
/// }
/// # Ok::<(), blobflow_runtime::StateError>(())
/// ```
#[derive(Debug)]
pub struct JobState {
    is_live: bool,
    is_finished: bool,
    ids: Vec<String>,
    attempt: Option<u32>,
    restored: Option<Restored>,
    /// The last checkpoint, if it is another user's. Only its epoch is then known.
    withheld: Option<PathBuf>,
}

impl JobState {
    /// Reads a local folder, or gives `None` if no job has run there. It blocks.
    pub fn read(dir: impl AsRef<Path>) -> Result<Option<Self>, StateError> {
        let (dir, fault) = (dir.as_ref(), StateError::io(dir.as_ref()));
        let lock = match File::open(dir.join("lock")) {
            Err(e) if matches!(e.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => {
                return Ok(None);
            }
            lock => lock.map_err(&fault)?,
        };
        // Read the ids before testing the lock. Otherwise a run that starts in between would be
        // listed and reported as dead.
        let mut ids = Vec::new();
        for entry in fs::read_dir(dir).map_err(&fault)? {
            let name = entry.map_err(&fault)?.file_name();
            ids.extend(name.to_str().and_then(|it| it.strip_prefix(RUN)).map(str::to_owned));
        }
        let attempt = fs::read(dir.join(ATTEMPT)).ok().and_then(|bytes| bytes.try_into().ok());
        let is_live = match lock.try_lock_shared() {
            Ok(()) => lock.unlock().map(|()| false).map_err(&fault)?,
            Err(TryLockError::WouldBlock) => true,
            Err(TryLockError::Error(cause)) => return Err(fault(cause)),
        };
        let store = LocalStore { dir: dir.to_owned(), lock };
        // A live run may prune a checkpoint between the listing and the reading.
        let loaded = (0..8).fold(store.load(), |read, _| read.or_else(|_| store.load()));
        let (is_finished, attempt) = (dir.join(FINISHED).exists(), attempt.map(u32::from_le_bytes));
        let state = |restored| Self::new(is_live, is_finished, ids, attempt, restored);
        match loaded {
            // The files' names still tell whether the job runs or has a commit pending.
            Err(StateError::Io { path, cause }) if cause.kind() == ErrorKind::PermissionDenied => {
                let (committed, latest) =
                    (store.epochs(COMMITTED)?.pop(), store.epochs(CHECKPOINT)?.pop());
                let checkpoint = Checkpoint { epoch: latest.unwrap_or(0), ..Checkpoint::default() };
                let restored = Some(Restored { checkpoint, committed: committed == latest });
                Ok(Some(Self { restored, withheld: Some(path), ..state(None) }))
            }
            loaded => Ok(Some(state(loaded?))),
        }
    }

    pub(super) fn new(
        is_live: bool,
        is_finished: bool,
        mut ids: Vec<String>,
        attempt: Option<u32>,
        restored: Option<Restored>,
    ) -> Self {
        ids.extend(restored.as_ref().map(|it| it.checkpoint.job_id.clone()));
        ids.sort();
        ids.dedup();
        Self { is_live, is_finished, ids, attempt, restored, withheld: None }
    }

    /// The id of the latest [attempt](crate::Recovery::attempt), if it is known.
    #[doc(hidden)]
    pub fn attempt(&self) -> Option<u32> {
        self.attempt
    }

    /// Whether a run holds the state now.
    pub fn is_live(&self) -> bool {
        self.is_live
    }

    /// Whether the last run reached the end of its input.
    pub fn is_finished(&self) -> bool {
        self.is_finished
    }

    /// The last checkpoint's epoch, or 0 if there is none.
    pub fn epoch(&self) -> u64 {
        self.restored.as_ref().map_or(0, |it| it.checkpoint.epoch)
    }

    /// Whether the next run would start by committing the last checkpoint.
    pub fn has_pending_commit(&self) -> bool {
        self.restored.as_ref().is_some_and(|it| !it.committed)
    }

    /// The ids of the job's runs, which are the suffixes of their [commit
    /// users](crate::Recovery::commit_user). There can be several, since a run that died before the
    /// job's first checkpoint had its own id.
    pub fn ids(&self) -> &[String] {
        &self.ids
    }

    /// What the tasks of the node with this name saved in the last checkpoint. Only the job's own
    /// user can decode it, and any other gets an error.
    pub fn saved(&self, node: &str) -> Saved {
        let node = self.restored.as_ref().and_then(|it| it.checkpoint.nodes.get(node));
        let mut saved = Saved::new(node.map(|node| node.tasks.clone()).unwrap_or_default(), 0, 1);
        saved.withheld = self.withheld.clone();
        saved
    }
}
