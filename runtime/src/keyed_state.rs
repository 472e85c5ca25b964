//! State for each key, as an operator uses it.

use std::hash::Hash;
use std::path::Path;
use std::sync::Arc;

use async_trait::async_trait;
use blobflow_state::{Error, Host, KeyedMap, StateFile};
use futures::future::BoxFuture;

use crate::store::Folder;
use crate::{
    Deadline, LoadedKey, Saved, Snapshot, State, StateBackend, StateError, TaskContext, TaskError,
};

/// A value for each key, for an operator behind [`key_by`](crate::Stream::key_by). A node can have
/// one. It follows its keys when the parallelism changes.
///
/// ```
/// use blobflow_runtime::*;
///
/// struct Count(KeyedState<u64, u32>);
///
/// #[async_trait]
/// impl Operator for Count {
///     type In = u64;
///     type Out = u32;
///
///     async fn open(&mut self, context: &TaskContext, saved: &Saved) -> Result<(), TaskError> {
///         self.0.open(context, saved).await.map(drop)
///     }
///
///     async fn process(&mut self, ids: Vec<u64>) -> Result<Vec<u32>, TaskError> {
///         let ids = self.0.load(ids.into_iter()).await?;
///         let add = |id| self.0.update(id, |_, n| *n.insert(n.unwrap_or(0) + 1));
///         let counts = ids.into_iter().map(add).collect();
///         self.0.trim().await.map(|()| counts)
///     }
///
///     async fn flush(&mut self) -> Result<(), TaskError> {
///         self.0.flush().await
///     }
///
///     fn save(&mut self, snapshot: &mut Snapshot) -> Result<(), TaskError> {
///         self.0.save(snapshot);
///         Ok(())
///     }
/// }
/// ```
pub struct KeyedState<K, V, D = ()>(Option<(KeyedMap<K, V, D>, TaskContext)>);

impl<K, V, D> Default for KeyedState<K, V, D> {
    fn default() -> Self {
        Self(None)
    }
}

/// # Panics
/// The methods that change it panic before [`KeyedState::open`].
impl<K: State + Hash + Eq, V: State, D: Deadline<V>> KeyedState<K, V, D> {
    #[inline]
    fn opened(&mut self) -> &mut (KeyedMap<K, V, D>, TaskContext) {
        self.0.as_mut().expect("the operator's `open` calls `KeyedState::open`")
    }

    fn explain(&mut self, error: Error) -> TaskError {
        match error {
            Error::Encoding(cause) => StateError::Encoding(cause).into(),
            Error::Unrestorable(type_name, cause) => {
                StateError::Unrestorable { type_name, cause }.into()
            }
            Error::Spill(cause) => StateError::io(self.opened().1.spill_dir())(cause).into(),
            Error::Host(cause) => TaskError::failed(cause),
        }
    }

    /// Restores this task's keys, and returns the node's other saved values.
    pub async fn open(&mut self, context: &TaskContext, saved: &Saved) -> Result<Saved, TaskError> {
        let (map, _) =
            self.0.insert((KeyedMap::new(Arc::new(Task(context.clone()))), context.clone()));
        let logs = saved.tasks.iter().filter_map(|task| task.log.as_ref()).collect();
        map.restore(logs, |key| context.owns(key)).await.map_err(|it| self.explain(it))?;
        Ok(saved.without_logs())
    }

    /// Sets those of the keys that this task owns, from state that was saved in another form.
    pub async fn adopt(&mut self, entries: Vec<(K, Option<V>)>) -> Result<(), TaskError> {
        let (map, context) = self.opened();
        map.adopt(entries, |key| context.owns(key)).await.map_err(|it| self.explain(it))
    }

    /// Whether no key has a value.
    pub fn is_empty(&self) -> bool {
        self.0.as_ref().is_none_or(|(map, _)| map.is_empty())
    }

    /// Brings a batch's keys into memory, for updates before the next [`KeyedState::trim`].
    pub fn load(
        &mut self,
        keys: impl Iterator<Item = K>,
    ) -> BoxFuture<'_, Result<Vec<LoadedKey<K>>, TaskError>> {
        let keys = self.opened().0.look_up(keys);
        Box::pin(async {
            self.opened().0.load().await.map(|()| keys).map_err(|it| self.explain(it))
        })
    }

    /// Lets `change` set a key's value. `None` frees the key.
    #[inline]
    pub fn update<R>(
        &mut self,
        key: LoadedKey<K>,
        change: impl FnOnce(&K, &mut Option<V>) -> R,
    ) -> R {
        self.opened().0.update(key, change)
    }

    /// Keeps memory in bounds, which must follow a batch's updates.
    pub async fn trim(&mut self) -> Result<(), TaskError> {
        self.opened().0.trim().await.map_err(|it| self.explain(it))
    }

    /// No value is [due](Deadline) before this time.
    pub fn next_deadline(&self) -> Option<i64> {
        self.0.as_ref()?.0.next_deadline()
    }

    /// Lets `change` update up to `limit` values that are due by `now`, in order of deadline.
    pub async fn update_due(
        &mut self,
        now: i64,
        limit: usize,
        change: impl FnMut(&K, &mut Option<V>) + Send,
    ) -> Result<(), TaskError> {
        self.opened().0.update_due(now, limit, change).await.map_err(|it| self.explain(it))
    }

    /// Removes and returns up to `limit` keys, and at least one if there is any.
    pub async fn take(&mut self, limit: usize) -> Result<Vec<(K, V)>, TaskError> {
        self.opened().0.take(limit).await.map_err(|it| self.explain(it))
    }

    /// Writes out what has changed. Call it in [`Operator::flush`](crate::Operator::flush).
    pub async fn flush(&mut self) -> Result<(), TaskError> {
        self.opened().0.flush().await.map_err(|it| self.explain(it))
    }

    /// Puts the state into a checkpoint, after [`KeyedState::flush`].
    pub fn save(&mut self, snapshot: &mut Snapshot) {
        snapshot.values.log = self.opened().0.snapshot();
    }
}

struct Task(TaskContext);

#[async_trait]
impl Host for Task {
    fn task(&self) -> (usize, usize) {
        (self.0.index(), self.0.parallelism())
    }

    fn spill_dir(&self) -> &Path {
        self.0.spill_dir()
    }

    fn backend(&self) -> Option<Arc<dyn StateBackend>> {
        self.0.scope().attempt.settings.backend.clone()
    }

    fn keeps_files(&self) -> bool {
        self.0.scope().attempt.settings.savepoint.is_none()
    }

    async fn read(&self, file: &StateFile) -> Result<Vec<u8>, Error> {
        let savepoint = self.0.scope().attempt.settings.savepoint.as_ref();
        let folder =
            savepoint.map_or_else(|| Folder::of(self.0.state_dir()), |it| it.folder.clone());
        folder.read_file(file).await.map_err(|error| Error::Host(error.into()))
    }

    async fn run(&self, work: Box<dyn FnOnce() + Send>) -> Result<(), Error> {
        self.0.blocking(work).await.map_err(|cancelled| Error::Host(cancelled.into()))
    }
}
