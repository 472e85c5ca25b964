//! What a job has read of which files. Every type here is stored in checkpoints.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard};

use serde::{Deserialize, Serialize};

use super::ListError;
use super::host_shard::HostShard;
use super::settings::Settings;
use super::shard::Shard;
use super::text::Place;

/// How many removed files are remembered, in case they come back.
pub(super) const REMOVED_LIMIT: usize = 10_000;

/// How far a [`Files`](super::Files) has read.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct FilesPosition(Stored);

impl FilesPosition {
    fn progress(&self) -> &Progress {
        let Self(Stored::V1(progress) | Stored::V2(progress) | Stored::ByHost(progress, _)) = self;
        progress
    }

    #[doc(hidden)]
    pub fn finished_files(&self) -> usize {
        let files = self.progress().files.values();
        files.filter(|entry| !matches!(entry.stage, Stage::Reading(_))).count()
    }

    pub(super) fn shard(&self) -> Shard {
        self.progress().shard
    }

    /// The begun and finished files that were still among the inputs.
    pub(super) fn present_files(&self) -> impl Iterator<Item = (&String, &Entry)> {
        self.progress().files.iter().filter(|(_, entry)| !matches!(entry.stage, Stage::Removed(_)))
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
enum Stored {
    /// A job that started before folder names gave columns. It resumes without those columns.
    V1(Progress),
    V2(Progress),
    ByHost(Progress, HostShard),
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
struct Progress {
    shard: Shard,
    /// The pipe that rows were taken from.
    pipe: Option<String>,
    /// Copied only when it changes while a checkpoint holds it.
    files: Arc<BTreeMap<String, Entry>>,
}

/// Identifies a file's content.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Fingerprint {
    pub size: u64,
    pub digest: u64,
    /// Tells a moved file from a new one with the same content.
    pub modified: i64,
    /// A hash of the file's size, times and inode. While it is unchanged, the content need not be
    /// hashed again.
    pub stamp: Option<u64>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Cursor {
    pub records: u64,
    pub place: Place,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) enum Stage {
    Reading(Cursor),
    Finished,
    /// Finished and then removed from the inputs. The number orders the removals.
    Removed(u64),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Entry {
    pub fingerprint: Fingerprint,
    pub stage: Stage,
}

/// The position, shared by the source and its reader.
///
/// The reader takes a step only after all its earlier rows were emitted, so it may record any
/// change that involves no new rows. Only the source advances a cursor, when it emits the rows.
#[derive(Clone)]
pub(super) struct ReadProgress {
    progress: Arc<Mutex<Progress>>,
    pub has_folder_columns: bool,
    host_shard: Option<HostShard>,
}

impl ReadProgress {
    pub fn new(settings: &Settings) -> Self {
        let progress = Progress { shard: settings.shard, pipe: None, files: Arc::default() };
        let (progress, host_shard) = (Arc::new(Mutex::new(progress)), settings.host_shard.clone());
        Self { progress, has_folder_columns: true, host_shard }
    }

    pub fn resume(position: FilesPosition, settings: &Settings) -> Result<Self, ListError> {
        let has_folder_columns = !matches!(position, FilesPosition(Stored::V1(_)));
        let (progress, host_shard) = match position.0 {
            Stored::V1(progress) | Stored::V2(progress) => (progress, None),
            Stored::ByHost(progress, host_shard) => (progress, Some(host_shard)),
        };
        let describe = |shard: Shard, host_shard: &Option<HostShard>| match host_shard {
            Some(HostShard { shard, column }) => {
                format!("{shard} by the host in {:?}", column.to_lowercase())
            }
            None => shard.to_string(),
        };
        let was = describe(progress.shard, &host_shard);
        let now = describe(settings.shard, &settings.host_shard);
        if was != now {
            return Err(ListError::ShardChanged { was, now });
        }
        match progress.pipe {
            Some(file) => Err(ListError::CannotResume { file }),
            None => Ok(Self {
                progress: Arc::new(Mutex::new(progress)),
                has_folder_columns,
                host_shard,
            }),
        }
    }

    fn lock(&self) -> MutexGuard<'_, Progress> {
        blobflow_runtime::lock(&self.progress)
    }

    pub fn position(&self) -> FilesPosition {
        let progress = self.lock().clone();
        FilesPosition(match &self.host_shard {
            Some(host_shard) => Stored::ByHost(progress, host_shard.clone()),
            None if self.has_folder_columns => Stored::V2(progress),
            None => Stored::V1(progress),
        })
    }

    pub fn files(&self) -> Arc<BTreeMap<String, Entry>> {
        self.lock().files.clone()
    }

    pub fn get(&self, name: &str) -> Option<Entry> {
        self.lock().files.get(name).copied()
    }

    pub fn set(&self, name: String, entry: Entry) {
        Arc::make_mut(&mut self.lock().files).insert(name, entry);
    }

    pub fn rename(&self, from: &str, to: String, entry: Entry) {
        let mut progress = self.lock();
        let files = Arc::make_mut(&mut progress.files);
        files.remove(from);
        files.insert(to, entry);
    }

    pub fn set_pipe(&self, name: String) {
        self.lock().pipe = Some(name);
    }

    /// Marks finished files as removed, and forgets the oldest removals beyond [`REMOVED_LIMIT`].
    pub fn mark_removed(&self, names: impl IntoIterator<Item = String>) {
        let order = |entry: &Entry| match entry.stage {
            Stage::Removed(order) => Some(order),
            _ => None,
        };
        let mut progress = self.lock();
        let files = Arc::make_mut(&mut progress.files);
        let mut latest = files.values().filter_map(order).max().unwrap_or(0);
        for name in names {
            latest += 1;
            files.entry(name).and_modify(|entry| entry.stage = Stage::Removed(latest));
        }
        files.retain(|_, entry| order(entry).is_none_or(|at| latest - at < REMOVED_LIMIT as u64));
    }
}
