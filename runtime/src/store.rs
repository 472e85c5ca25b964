//! Durable checkpoints in a directory.
//!
//! | File | Meaning |
//! |---|---|
//! | `lock` | Locked by the live run |
//! | `checkpoint-EPOCH` | `BLOBFLOW`, u32 version, postcard body, u32 CRC-32 of all before it. Only its owner may read it |
//! | `keys-ID` | Changes of keyed state, which the last checkpoint names |
//! | `committed-EPOCH` | Empty. Every sink has committed that epoch |

mod dir;
mod folder;
mod savepoint;
mod shared;
mod view;

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File, TryLockError};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use blobflow_state::{Log, StateFile};
use serde::{Deserialize, Serialize};

pub use self::dir::StateDir;
pub(crate) use self::dir::Store;
pub(crate) use self::folder::Folder;
pub(crate) use self::savepoint::Savepoint;
pub use self::shared::StateStore;
pub use self::view::JobState;
use crate::StateError;
use crate::state::Values;

const MAGIC: &[u8; 8] = b"BLOBFLOW";
/// Version 2 puts each value's shape in front of it, and in version 3 that covers names too.
/// Version 4 appends the origin and each task's log of keyed state.
const VERSION: u32 = 4;
const CHECKPOINT: &str = "checkpoint-";
const COMMITTED: &str = "committed-";

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Checkpoint {
    /// The name with which the job first ran, plus a random part. It never changes, because sinks'
    /// commit users contain it.
    pub job_id: String,
    pub epoch: u64,
    pub nodes: BTreeMap<String, NodeState>,
    /// The savepoint from which the job started.
    #[serde(skip)]
    pub origin: Option<String>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct NodeState {
    pub tasks: Arc<Vec<Values>>,
    /// A sink's own state.
    pub committer: Values,
    /// A sink's output for this epoch.
    pub sealed: Values,
}

impl NodeState {
    /// Whether nothing is lost without it. Sealed output no longer counts once it is committed.
    pub(crate) fn is_empty(&self, committed: bool) -> bool {
        let sealed = (!committed).then_some(&self.sealed);
        self.tasks.iter().chain([&self.committer]).chain(sealed).all(Values::is_empty)
    }
}

impl Checkpoint {
    fn logs(&self) -> impl Iterator<Item = &Option<Log>> {
        self.nodes.values().flat_map(|node| node.tasks.iter()).map(|task| &task.log)
    }

    pub(crate) fn files(&self) -> Vec<StateFile> {
        self.logs().flatten().flat_map(|log| log.files.clone()).collect()
    }

    /// Those of `names` that are files of keyed state which it does not need.
    fn unused_files(&self, mut names: Vec<String>) -> Vec<String> {
        let used: BTreeSet<_> = self.files().iter().map(StateFile::name).collect();
        names.retain(|name| name.starts_with(StateFile::PREFIX) && !used.contains(name));
        names
    }

    fn encode(&self) -> Result<Vec<u8>, StateError> {
        let header = [MAGIC.as_slice(), &VERSION.to_le_bytes()].concat();
        let mut bytes =
            postcard::to_extend(&(self, &self.origin, Vec::from_iter(self.logs())), header)
                .map_err(|error| StateError::Encoding(error.to_string()))?;
        bytes.extend(crc32fast::hash(&bytes).to_le_bytes());
        Ok(bytes)
    }

    fn decode(bytes: &[u8], path: &Path) -> Result<Self, StateError> {
        let corrupt = |reason: &str| corrupt(path, reason);
        let (covered, crc) = bytes.split_last_chunk().ok_or_else(|| corrupt("it is cut short"))?;
        if crc32fast::hash(covered) != u32::from_le_bytes(*crc) {
            return Err(corrupt("its CRC is wrong"));
        }
        let rest = covered.strip_prefix(MAGIC).and_then(<[u8]>::split_first_chunk);
        let (version, body) = rest.ok_or_else(|| corrupt("it is not a checkpoint"))?;
        let version = u32::from_le_bytes(*version);
        if !(1..=VERSION).contains(&version) {
            return Err(StateError::TooNew { path: path.to_owned(), version });
        }
        let fault = |error: postcard::Error| corrupt(&error.to_string());
        let (mut checkpoint, rest): (Self, _) = postcard::take_from_bytes(body).map_err(fault)?;
        let mut logs: Vec<Option<Log>> = Vec::new();
        if version >= 4 {
            (checkpoint.origin, logs) = postcard::from_bytes(rest).map_err(fault)?;
        }
        let mut logs = logs.into_iter();
        for NodeState { tasks, committer, sealed } in checkpoint.nodes.values_mut() {
            Arc::make_mut(tasks).iter_mut().for_each(|task| task.log = logs.next().flatten());
            let all = Arc::make_mut(tasks).iter_mut().chain([committer, sealed]);
            all.for_each(|values| values.lack_shapes = version == 1);
        }
        Ok(checkpoint)
    }
}

fn corrupt(path: &Path, reason: &str) -> StateError {
    StateError::Corrupt { path: path.to_owned(), reason: reason.to_owned() }
}

#[derive(Debug)]
pub(crate) struct Restored {
    pub checkpoint: Checkpoint,
    pub committed: bool,
}

/// All methods block.
#[derive(Debug)]
pub(crate) struct LocalStore {
    dir: PathBuf,
    lock: File,
}

impl LocalStore {
    pub(crate) fn open(dir: &Path) -> Result<Self, StateError> {
        let fault = StateError::io(dir);
        create_dir_durably(&std::path::absolute(dir).map_err(&fault)?).map_err(&fault)?;
        let lock = File::create(dir.join("lock")).map_err(&fault)?;
        match view::lock_past_viewers(&lock) {
            Ok(()) => Ok(Self { dir: dir.to_owned(), lock }),
            Err(TryLockError::WouldBlock) => Err(StateError::Busy(dir.to_owned())),
            Err(TryLockError::Error(cause)) => Err(fault(cause)),
        }
    }

    pub(crate) fn load(&self) -> Result<Option<Restored>, StateError> {
        let (latest, committed) = (self.epochs(CHECKPOINT)?.pop(), self.epochs(COMMITTED)?.pop());
        if let Some(lost) = committed.filter(|_| committed > latest) {
            return Err(corrupt(&self.path(CHECKPOINT, lost), "it was committed and is gone"));
        }
        let Some(epoch) = latest else { return Ok(None) };
        let path = self.path(CHECKPOINT, epoch);
        let bytes = fs::read(&path).map_err(StateError::io(&path))?;
        let checkpoint = Checkpoint::decode(&bytes, &path)?;
        if checkpoint.epoch != epoch {
            return Err(corrupt(&path, "it holds another epoch than its name"));
        }
        // The last run may have died between publishing the file and syncing its name.
        sync_dir(&self.dir).map_err(self.fault())?;
        Ok(Some(Restored { checkpoint, committed: committed == latest }))
    }

    pub(crate) fn save(
        &self,
        checkpoint: &Checkpoint,
        before_publish: impl FnOnce() -> io::Result<()>,
    ) -> Result<(), StateError> {
        let (draft, path) = (self.dir.join("draft"), self.path(CHECKPOINT, checkpoint.epoch));
        let bytes = checkpoint.encode()?;
        let write = || {
            folder::write_private(&draft, &bytes)?;
            before_publish()?;
            fs::rename(&draft, &path)?;
            sync_dir(&self.dir)
        };
        write().map_err(StateError::io(&path))
    }

    /// Records that every sink has committed `epoch`, and deletes older epochs, to which recovery
    /// must never go back. Nothing here needs an fsync: losing the record only repeats an
    /// idempotent commit.
    pub(crate) fn record_committed(&self, checkpoint: &Checkpoint) -> Result<(), StateError> {
        let epoch = checkpoint.epoch;
        let record = self.path(COMMITTED, epoch);
        File::create(&record).map_err(StateError::io(&record))?;
        for kind in [CHECKPOINT, COMMITTED] {
            for old in self.epochs(kind)?.into_iter().filter(|old| *old < epoch) {
                let path = self.path(kind, old);
                fs::remove_file(&path).map_err(StateError::io(&path))?;
            }
        }
        for name in checkpoint.unused_files(folder::names_in(&self.dir).map_err(self.fault())?) {
            // A write of a failed attempt may still be renaming it.
            let _ = fs::remove_file(self.dir.join(name));
        }
        Ok(())
    }

    pub(crate) fn fault(&self) -> impl Fn(io::Error) -> StateError {
        StateError::io(&self.dir)
    }

    fn path(&self, kind: &str, epoch: u64) -> PathBuf {
        self.dir.join(format!("{kind}{epoch}"))
    }

    /// The epochs of the files whose names start with `kind`, in ascending order.
    fn epochs(&self, kind: &str) -> Result<Vec<u64>, StateError> {
        let names = folder::names_in(&self.dir).map_err(self.fault())?;
        let mut epochs: Vec<u64> =
            names.iter().filter_map(|name| name.strip_prefix(kind)?.parse().ok()).collect();
        epochs.sort_unstable();
        Ok(epochs)
    }
}

impl Drop for LocalStore {
    fn drop(&mut self) {
        // Unlock explicitly. Closing the file would not release the lock while a child process,
        // between fork and exec, still shares the descriptor.
        let _ = self.lock.unlock();
    }
}

fn sync_dir(dir: &Path) -> io::Result<()> {
    File::open(dir)?.sync_all()
}

fn create_dir_durably(dir: &Path) -> io::Result<()> {
    let missing = dir.ancestors().take_while(|dir| !dir.exists()).count();
    fs::create_dir_all(dir)?;
    dir.ancestors().skip(1).take(missing).try_for_each(sync_dir)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sample(random: &mut fastrand::Rng) -> Checkpoint {
        let mut values = || {
            let mut values = Values::default();
            (0..random.u8(..4)).for_each(|_| values.push(&random.u64(..)).unwrap());
            values
        };
        let node = NodeState {
            tasks: Arc::new(vec![values(), values()]),
            committer: values(),
            sealed: values(),
        };
        Checkpoint {
            job_id: "id".into(),
            epoch: random.u64(..),
            nodes: [("n".into(), node)].into(),
            origin: random.bool().then(|| "before".to_owned()),
        }
    }

    #[test]
    fn checkpoints_round_trip_and_any_cut_or_flipped_bit_is_an_error() {
        for seed in 0..20 {
            let checkpoint = sample(&mut fastrand::Rng::with_seed(seed));
            let bytes = checkpoint.encode().unwrap();
            let decode = |bytes: &[u8]| Checkpoint::decode(bytes, Path::new("c"));
            assert_eq!(format!("{:?}", decode(&bytes).unwrap()), format!("{checkpoint:?}"));
            for at in 0..bytes.len() {
                let mut flipped = bytes.clone();
                flipped[at] ^= 1 << (seed % 8);
                assert!(matches!(decode(&flipped), Err(StateError::Corrupt { .. })));
                assert!(matches!(decode(&bytes[..at]), Err(StateError::Corrupt { .. })));
            }
        }
    }

    fn with_crc(version: u32, body: &[u8]) -> Vec<u8> {
        let bytes = [MAGIC.as_slice(), &version.to_le_bytes(), body].concat();
        [bytes.as_slice(), &crc32fast::hash(&bytes).to_le_bytes()].concat()
    }

    #[test]
    fn version_1_keeps_its_layout() {
        let body = [2, b'i', b'd', 7, 1, 1, b'n', 1, 1, 1, 42, 0, 1, 1, 9];
        let checkpoint = Checkpoint::decode(&with_crc(1, &body), Path::new("c")).unwrap();
        let first = |values: &Values| values.decode::<u8>().next().unwrap().unwrap();
        let node = &checkpoint.nodes["n"];
        assert_eq!((checkpoint.job_id.as_str(), checkpoint.epoch), ("id", 7));
        assert_eq!((first(&node.tasks[0]), first(&node.sealed)), (42, 9));
    }

    #[test]
    fn a_later_version_and_a_huge_count_are_refused() {
        let later = Checkpoint::decode(&with_crc(5, &[]), Path::new("c"));
        assert!(matches!(later, Err(StateError::TooNew { version: 5, .. })));
        let huge = [0, 7, 1, 1, b'n', 0xff, 0xff, 0xff, 0xff, 0xff, 0x7f];
        let huge = Checkpoint::decode(&with_crc(1, &huge), Path::new("c"));
        assert!(matches!(huge, Err(StateError::Corrupt { .. })));
    }
}
