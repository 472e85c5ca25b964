//! Checkpoints in a store that has no locks, such as a bucket. The newest run fences the others.
//!
//! | Object | Meaning |
//! |---|---|
//! | `run-NUMBER-RANDOM` | The greatest is the live run |
//! | `checkpoint-NUMBER-RANDOM-EPOCH` | That run's checkpoint. The greatest counts |
//! | `committed-EPOCH` | Empty. Every sink has committed that epoch |
//!
//! A run first writes its `run-` object and then lists the checkpoints. After writing a checkpoint,
//! it lists again, and fails if a newer run exists. So a checkpoint is committed only if every
//! newer run is sure to see it.

mod liveness;

use std::fmt::{self, Debug};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use async_trait::async_trait;
use tokio::runtime::Handle;
use tokio_util::sync::CancellationToken;

use super::{CHECKPOINT, COMMITTED, Checkpoint, Restored, corrupt};
use crate::{Cancelled, StateError, lock};

const RUN: &str = "run-";

/// A flat folder of objects that holds one job's state. See [`StateDir::shared`].
///
/// It must be strongly consistent: once a call has returned, every later call from any process
/// sees its effect. The future of any call may be dropped.
///
/// [`StateDir::shared`]: crate::StateDir::shared
#[async_trait]
pub trait StateStore: Debug + Send + Sync + 'static {
    /// The names of all objects, in any order.
    async fn list(&self) -> io::Result<Vec<String>>;

    /// An object's bytes.
    async fn get(&self, name: &str) -> io::Result<Vec<u8>>;

    /// Stores an object durably, whole or not at all.
    async fn put(&self, name: &str, bytes: Vec<u8>) -> io::Result<()>;

    /// Removes an object. One that is not there is no error.
    async fn delete(&self, name: &str) -> io::Result<()>;
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
struct Run {
    number: u64,
    /// Orders runs that started at once.
    random: u64,
}

impl Run {
    fn parse(text: &str) -> Option<Self> {
        let (number, random) = text.split_once('-')?;
        Some(Self { number: number.parse().ok()?, random: u64::from_str_radix(random, 16).ok()? })
    }
}

impl fmt::Display for Run {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{}-{:016x}", self.number, self.random)
    }
}

#[derive(Debug, Default)]
struct Contents {
    runs: Vec<Run>,
    checkpoints: Vec<(Run, u64)>,
    committed: Vec<u64>,
    names: Vec<String>,
}

impl Contents {
    fn of(names: &[String]) -> Self {
        let after = |kind| names.iter().filter_map(move |name| name.strip_prefix(kind));
        let checkpoint = |text: &str| {
            let (run, epoch) = text.rsplit_once('-')?;
            Some((Run::parse(run)?, epoch.parse().ok()?))
        };
        Self {
            runs: after(RUN).filter_map(Run::parse).collect(),
            checkpoints: after(CHECKPOINT).filter_map(checkpoint).collect(),
            committed: after(COMMITTED).filter_map(|epoch| epoch.parse().ok()).collect(),
            names: names.to_vec(),
        }
    }
}

fn checkpoint_name((run, epoch): (Run, u64)) -> String {
    format!("{CHECKPOINT}{run}-{epoch}")
}

/// All methods block.
#[derive(Debug)]
pub(crate) struct SharedStore {
    pub(super) dir: PathBuf,
    objects: Arc<dyn StateStore>,
    runtime: Handle,
    token: CancellationToken,
    run: Mutex<Option<Run>>,
    /// The listing taken after the last checkpoint was written. Only objects in it are pruned.
    seen: Mutex<Contents>,
    heartbeat: Mutex<Option<liveness::Heartbeat>>,
}

impl SharedStore {
    pub(super) fn new(dir: &Path, objects: Arc<dyn StateStore>, token: CancellationToken) -> Self {
        let ((run, seen, heartbeat), runtime) = (Default::default(), Handle::current());
        Self { dir: dir.to_owned(), objects, runtime, token, run, seen, heartbeat }
    }

    /// Takes over the job and loads its last checkpoint. Each restart counts as a new run, because
    /// a write of the failed attempt may still be in flight.
    pub(super) fn load(&self) -> Result<Option<Restored>, StateError> {
        let last = self.look()?.runs.into_iter().max().unwrap_or_default();
        let random = uuid::Uuid::new_v4().as_u64_pair().1;
        self.take_over(Run { number: last.number.saturating_add(1), random }, Vec::new())
    }

    fn take_over(&self, run: Run, sign: Vec<u8>) -> Result<Option<Restored>, StateError> {
        self.wait(self.objects.put(&format!("{RUN}{run}"), sign))?;
        *lock(&self.run) = Some(run);

        let contents = self.look()?;
        let latest = contents.checkpoints.into_iter().max();
        let committed = contents.committed.into_iter().max();
        if let Some(lost) = committed.filter(|_| committed > latest.map(|(_, epoch)| epoch)) {
            let path = self.dir.join(format!("{CHECKPOINT}{lost}"));
            return Err(corrupt(&path, "it was committed and is gone"));
        }
        let Some((writer, epoch)) = latest else { return Ok(None) };
        let name = checkpoint_name((writer, epoch));
        // If it is gone, a later run has pruned it.
        let bytes =
            self.wait(self.objects.get(&name)).or_else(|error| self.look().and(Err(error)))?;
        let checkpoint = Checkpoint::decode(&bytes, &self.dir.join(&name))?;
        if checkpoint.epoch != epoch {
            return Err(corrupt(&self.dir.join(name), "it holds another epoch than its name"));
        }
        // Copy the checkpoint under this run's name, so that it sorts above anything that a
        // superseded run may still write.
        self.publish(epoch, bytes)?;
        Ok(Some(Restored { checkpoint, committed: committed == Some(epoch) }))
    }

    pub(super) fn publish(&self, epoch: u64, bytes: Vec<u8>) -> Result<(), StateError> {
        self.wait(self.objects.put(&checkpoint_name((self.run(), epoch)), bytes))?;
        *lock(&self.seen) = self.look()?;
        Ok(())
    }

    pub(super) fn record_committed(&self, checkpoint: &Checkpoint) -> Result<(), StateError> {
        let epoch = checkpoint.epoch;
        self.wait(self.objects.put(&format!("{COMMITTED}{epoch}"), Vec::new()))?;
        let (run, seen) = (self.run(), std::mem::take(&mut *lock(&self.seen)));
        let runs = seen.runs.into_iter().filter(|old| *old < run).map(|old| format!("{RUN}{old}"));
        let checkpoints = seen.checkpoints.into_iter().filter(|old| *old < (run, epoch));
        let records = seen.committed.into_iter().filter(|old| *old < epoch);
        let stale: Vec<_> = runs
            .chain(checkpoints.map(checkpoint_name))
            .chain(records.map(|old| format!("{COMMITTED}{old}")))
            .chain(checkpoint.unused_files(seen.names))
            .collect();
        stale.chunks(32).try_for_each(|names| {
            let deletions = names.iter().map(|name| self.objects.delete(name));
            self.wait(futures::future::try_join_all(deletions)).map(drop)
        })
    }

    fn run(&self) -> Run {
        lock(&self.run).unwrap_or_default()
    }

    /// Lists the store, and fails unless ours is still the last run.
    fn look(&self) -> Result<Contents, StateError> {
        let contents = Contents::of(&self.wait(self.objects.list())?);
        match *lock(&self.run) {
            Some(run) if contents.runs.iter().max() != Some(&run) => {
                Err(StateError::Superseded(self.dir.clone()))
            }
            _ => Ok(contents),
        }
    }

    fn wait<T>(&self, call: impl Future<Output = io::Result<T>>) -> Result<T, StateError> {
        let result = self.runtime.block_on(self.token.run_until_cancelled(call));
        result
            .unwrap_or_else(|| Err(io::Error::other(Cancelled)))
            .map_err(StateError::io(&self.dir))
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::*;

    #[derive(Debug, Default)]
    struct Memory(Mutex<BTreeMap<String, Vec<u8>>>);

    #[async_trait]
    impl StateStore for Memory {
        async fn list(&self) -> io::Result<Vec<String>> {
            Ok(lock(&self.0).keys().cloned().collect())
        }

        async fn get(&self, name: &str) -> io::Result<Vec<u8>> {
            lock(&self.0).get(name).cloned().ok_or(io::ErrorKind::NotFound.into())
        }

        async fn put(&self, name: &str, bytes: Vec<u8>) -> io::Result<()> {
            lock(&self.0).insert(name.to_owned(), bytes);
            Ok(())
        }

        async fn delete(&self, name: &str) -> io::Result<()> {
            lock(&self.0).remove(name);
            Ok(())
        }
    }

    fn with_runs(test: impl FnOnce(&Memory, [SharedStore; 4])) {
        let (runtime, memory) =
            (tokio::runtime::Runtime::new().unwrap(), Arc::new(Memory::default()));
        let entered = runtime.enter();
        let open = |()| SharedStore::new(Path::new("s"), memory.clone(), CancellationToken::new());
        let runs = [(); 4].map(open);
        drop(entered);
        test(&memory, runs);
    }

    fn save(store: &SharedStore, author: &str, epoch: u64) -> Result<(), StateError> {
        let checkpoint = Checkpoint { job_id: author.into(), epoch, ..Checkpoint::default() };
        store.publish(epoch, checkpoint.encode()?)
    }

    fn load(store: &SharedStore) -> (String, u64, bool) {
        let Restored { checkpoint, committed } = store.load().unwrap().unwrap();
        (checkpoint.job_id, checkpoint.epoch, committed)
    }

    #[test]
    fn a_fenced_run_neither_checkpoints_nor_takes_the_job_back() {
        with_runs(|memory, [first, second, third, _]| {
            assert!(first.load().unwrap().is_none());
            save(&first, "first", 1).unwrap();
            assert_eq!(load(&second), ("first".into(), 1, false));
            assert!(matches!(save(&first, "fenced", 2), Err(StateError::Superseded(_))));
            assert!(matches!(first.load(), Err(StateError::Superseded(_))));
            second.record_committed(&Checkpoint { epoch: 1, ..Checkpoint::default() }).unwrap();
            assert_eq!(load(&third), ("first".into(), 1, true));
            save(&third, "third", 2).unwrap();
            third.record_committed(&Checkpoint { epoch: 2, ..Checkpoint::default() }).unwrap();
            assert_eq!(lock(&memory.0).len(), 3, "{:?}", memory.0);
        });
    }

    #[test]
    fn a_checkpoint_that_was_taken_over_outranks_a_fenced_runs_late_one() {
        with_runs(|_, [first, second, third, fourth]| {
            assert!(first.load().unwrap().is_none() && second.load().unwrap().is_none());
            assert!(save(&first, "first", 1).is_err());
            assert_eq!(load(&third).0, "first");
            assert!(save(&second, "second", 1).is_err());
            assert_eq!(load(&fourth).0, "first");
        });
    }

    #[test]
    fn a_committed_checkpoint_that_is_gone_is_an_error() {
        with_runs(|memory, [first, second, ..]| {
            first.load().unwrap();
            save(&first, "first", 1).unwrap();
            first.record_committed(&Checkpoint { epoch: 1, ..Checkpoint::default() }).unwrap();
            lock(&memory.0).retain(|name, _| !name.starts_with(CHECKPOINT));
            assert!(matches!(second.load(), Err(StateError::Corrupt { .. })));
        });
    }
}
