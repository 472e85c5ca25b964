//! Where a job keeps its state, and the store that this opens.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use tokio_util::sync::CancellationToken;

use super::shared::{SharedStore, StateStore};
use super::{Checkpoint, JobState, LocalStore, Restored};
use crate::StateError;

/// Where a job keeps its checkpoints. Any path converts into one.
///
/// ```
/// use blobflow_runtime::StateDir;
///
/// assert_eq!(StateDir::from("state/crawl").path(), "state/crawl");
/// ```
#[derive(Clone, Debug)]
pub struct StateDir {
    path: PathBuf,
    pub(super) shared: Option<Arc<dyn StateStore>>,
}

impl StateDir {
    /// Keeps the state in `store`, such as a bucket. Error messages refer to it as `url`.
    ///
    /// In a local folder, a second run of a job is refused. Here it takes over, and the first fails
    /// with [`StateError::Superseded`] at its next checkpoint. Both may then call
    /// [`Sink::commit`](crate::Sink::commit) for one epoch at once, with the same arguments.
    pub fn shared(url: impl Into<String>, store: impl StateStore) -> Self {
        Self { path: url.into().into(), shared: Some(Arc::new(store)) }
    }

    /// The folder, or the URL of shared state.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The name of a job that was given none. The same place always gives the same name.
    pub(crate) fn job_name(&self) -> String {
        let absolute = std::path::absolute(&self.path).ok().filter(|_| self.shared.is_none());
        let place: PathBuf = absolute.as_ref().unwrap_or(&self.path).components().collect();
        format!("job-{:016x}", xxhash_rust::xxh3::xxh3_64(place.as_os_str().as_encoded_bytes()))
    }

    /// Whether a job has been started here.
    pub async fn exists(&self) -> Result<bool, StateError> {
        let found = match &self.shared {
            Some(store) => store.list().await.map(|names| !names.is_empty()),
            None => self.path.try_exists(),
        };
        found.map_err(StateError::io(&self.path))
    }

    /// Like [`JobState::read`], for shared state too. There a silent run only seems dead, and
    /// `fence` makes sure that it never checkpoints again.
    #[doc(hidden)]
    pub async fn inspect(&self, fence: bool) -> Result<Option<JobState>, StateError> {
        let (path, shared) = (self.path.clone(), self.shared.clone());
        let read = tokio::task::spawn_blocking(move || {
            let Some(store) = shared else { return JobState::read(path) };
            let store = SharedStore::new(&path, store, CancellationToken::new());
            // A live run may prune an object between the listing and the reading.
            (0..4).fold(store.view(fence), |read, _| read.or_else(|_| store.view(fence)))
        });
        read.await.map_err(|cause| StateError::io(&self.path)(cause.into()))?
    }
}

impl<P: Into<PathBuf>> From<P> for StateDir {
    fn from(path: P) -> Self {
        Self { path: path.into(), shared: None }
    }
}

/// All methods block.
#[derive(Debug)]
pub(crate) enum Store {
    Local(LocalStore),
    Shared(SharedStore),
}

impl Store {
    /// Cancelling `token` aborts any call that is waiting for a shared store.
    pub(crate) fn open(dir: &StateDir, token: &CancellationToken) -> Result<Self, StateError> {
        match &dir.shared {
            Some(store) => {
                Ok(Self::Shared(SharedStore::new(&dir.path, store.clone(), token.clone())))
            }
            None if dir.path.to_string_lossy().contains("://") => {
                let cause = io::Error::other("a URL is no folder, and needs `StateDir::shared`");
                Err(StateError::io(&dir.path)(cause))
            }
            None => LocalStore::open(&dir.path).map(Self::Local),
        }
    }

    pub(crate) fn load(&self) -> Result<Option<Restored>, StateError> {
        match self {
            Self::Local(store) => store.load(),
            Self::Shared(store) => store.load(),
        }
    }

    pub(crate) fn save(
        &self,
        checkpoint: &Checkpoint,
        before_publish: impl FnOnce() -> io::Result<()>,
    ) -> Result<(), StateError> {
        match self {
            Self::Local(store) => store.save(checkpoint, before_publish),
            Self::Shared(store) => {
                before_publish().map_err(self.fault())?;
                store.publish(checkpoint.epoch, checkpoint.encode()?)
            }
        }
    }

    pub(crate) fn record_committed(&self, checkpoint: &Checkpoint) -> Result<(), StateError> {
        match self {
            Self::Local(store) => store.record_committed(checkpoint),
            Self::Shared(store) => store.record_committed(checkpoint),
        }
    }

    pub(crate) fn fault(&self) -> impl Fn(io::Error) -> StateError {
        StateError::io(match self {
            Self::Local(store) => &store.dir,
            Self::Shared(store) => &store.dir,
        })
    }
}
