//! What a job has read of which files. Every type here is stored in checkpoints.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard};

use serde::{Deserialize, Serialize};

use super::ListError;
use super::choice::{SavedChoice, Tally};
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
        let Self(Stored::V1(progress) | Stored::V2(progress) | Stored::Chosen { progress, .. }) =
            self;
        progress
    }

    #[doc(hidden)]
    pub fn finished_files(&self) -> usize {
        let files = self.progress().files.values();
        files.filter(|entry| !matches!(entry.stage, Stage::Reading(_))).count()
    }

    /// The share of each file that the job has read.
    pub(super) fn file_shard(&self) -> Shard {
        match &self.0 {
            Stored::Chosen { choice, .. } if choice.distinct.is_some() => Shard::WHOLE,
            _ => self.progress().shard,
        }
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
    /// A job that chooses rows or columns, or is sharded by host.
    Chosen {
        progress: Progress,
        has_folder_columns: bool,
        choice: SavedChoice,
    },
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
    choice: Arc<Mutex<SavedChoice>>,
    pub has_folder_columns: bool,
}

impl ReadProgress {
    pub fn new(settings: &Settings) -> Self {
        let progress = Progress { shard: settings.shard, pipe: None, files: Arc::default() };
        Self::of(progress, true, SavedChoice::new(settings))
    }

    fn of(progress: Progress, has_folder_columns: bool, choice: SavedChoice) -> Self {
        let (progress, choice) = (Arc::new(Mutex::new(progress)), Arc::new(Mutex::new(choice)));
        Self { progress, choice, has_folder_columns }
    }

    pub fn resume(position: FilesPosition, settings: &Settings) -> Result<Self, ListError> {
        let (progress, has_folder_columns, choice) = match position.0 {
            Stored::V1(progress) => (progress, false, SavedChoice::default()),
            Stored::V2(progress) => (progress, true, SavedChoice::default()),
            Stored::Chosen { progress, has_folder_columns, choice } => {
                (progress, has_folder_columns, choice)
            }
        };
        let describe = |shard: Shard, by_host: &Option<HostShard>| match by_host {
            Some(HostShard { shard, column }) => {
                format!("{shard} by the host in {:?}", column.to_lowercase())
            }
            None => shard.to_string(),
        };
        let was = describe(progress.shard, &choice.host_shard);
        let now = describe(settings.shard, &settings.host_shard);
        if was != now {
            return Err(ListError::ShardChanged { was, now });
        }
        match progress.pipe {
            Some(file) => Err(ListError::CannotResume { file }),
            None if choice.is_replaceable_by(settings) => Ok(Self::new(settings)),
            None => Ok(Self::of(progress, has_folder_columns, choice.resume(settings)?)),
        }
    }

    fn lock(&self) -> MutexGuard<'_, Progress> {
        blobflow_runtime::lock(&self.progress)
    }

    pub fn position(&self) -> FilesPosition {
        let (progress, choice) = (self.lock().clone(), self.choice().clone());
        FilesPosition(match self.has_folder_columns {
            has_folder_columns if choice != SavedChoice::default() => {
                Stored::Chosen { progress, has_folder_columns, choice }
            }
            true => Stored::V2(progress),
            false => Stored::V1(progress),
        })
    }

    pub fn choice(&self) -> MutexGuard<'_, SavedChoice> {
        blobflow_runtime::lock(&self.choice)
    }

    pub fn tally(&self) -> Tally {
        self.choice().tally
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
