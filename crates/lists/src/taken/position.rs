//! What a job has read of which files. Checkpoints store it.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard};

use serde::{Deserialize, Serialize};

use super::claim::{Reach, Reaches};
use crate::ListError;
use crate::choosing::{HostShard, ListSettings, SavedChoice, Tally};
use crate::finding::Fingerprint;
use crate::formats::{Cursor, Shard};

/// How many removed files are remembered, in case they come back.
pub(crate) const REMOVED_LIMIT: usize = 10_000;

/// How far a [`Files`](crate::Files) has read.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(from = "Stored", into = "Stored")]
pub struct FilesPosition {
    read: ListsRead,
    pub(crate) has_folder_columns: bool,
    pub(crate) choice: SavedChoice,
    /// `None` if the job has kept no log of its lists.
    pub(super) reaches: Option<Reaches>,
}

impl FilesPosition {
    pub(crate) fn new(settings: &ListSettings) -> Self {
        let read = ListsRead { shard: settings.shard, pipe: None, files: Arc::default() };
        Self { read, has_folder_columns: true, choice: SavedChoice::new(settings), reaches: None }
    }

    /// The position from which a job with `settings` goes on, or `None` if it starts again.
    pub(crate) fn resume(self, settings: &ListSettings) -> Result<Option<Self>, ListError> {
        let describe = |shard: Shard, by_host: &Option<HostShard>| match by_host {
            Some(HostShard { shard, column }) => {
                format!("{shard} by the host in {:?}", column.to_lowercase())
            }
            None => shard.to_string(),
        };
        let was = describe(self.read.shard, &self.choice.host_shard);
        let now = describe(settings.shard, &settings.host_shard);
        match self.read.pipe {
            _ if was != now => Err(ListError::ShardChanged { was, now }),
            // The log can tell which rows of a pipe were taken.
            Some(file) if !settings.skips_taken || self.reaches.is_none() => {
                Err(ListError::CannotResume { file })
            }
            _ if self.choice.is_replaceable_by(settings) => Ok(None),
            _ => Ok(Some(Self { choice: self.choice.resume(settings)?, ..self })),
        }
    }

    #[doc(hidden)]
    pub fn finished_files(&self) -> usize {
        self.files().values().filter(|entry| !matches!(entry.stage, Stage::Reading(_))).count()
    }

    pub(super) fn files(&self) -> &BTreeMap<String, Entry> {
        &self.read.files
    }

    /// The job's place among the shards, however they split the input.
    pub(super) fn own_shard(&self) -> Shard {
        self.choice.host_shard.as_ref().map_or(self.read.shard, |by_host| by_host.shard)
    }

    /// The share of each file that the job has read.
    pub(super) fn file_shard(&self) -> Shard {
        if self.choice.distinct.is_some() { Shard::WHOLE } else { self.read.shard }
    }
}

/// A checkpoint holds the first of these that can express the position. Its digest covers the names
/// of fields and variants, but not those of types.
#[derive(Serialize, Deserialize)]
enum Stored {
    /// A job that started before folder names gave columns. It resumes without those columns.
    V1(ListsRead),
    V2(ListsRead),
    /// A job that chooses rows or columns, or is sharded by host.
    Chosen {
        progress: ListsRead,
        has_folder_columns: bool,
        choice: SavedChoice,
    },
    /// A job whose dataset has a log of its lists.
    Claiming {
        progress: ListsRead,
        has_folder_columns: bool,
        choice: SavedChoice,
        reaches: Reaches,
    },
}

impl From<Stored> for FilesPosition {
    fn from(stored: Stored) -> Self {
        let (read, has_folder_columns, choice, reaches) = match stored {
            Stored::V1(read) => (read, false, SavedChoice::default(), None),
            Stored::V2(read) => (read, true, SavedChoice::default(), None),
            Stored::Chosen { progress, has_folder_columns, choice } => {
                (progress, has_folder_columns, choice, None)
            }
            Stored::Claiming { progress, has_folder_columns, choice, reaches } => {
                (progress, has_folder_columns, choice, Some(reaches))
            }
        };
        Self { read, has_folder_columns, choice, reaches }
    }
}

impl From<FilesPosition> for Stored {
    fn from(
        FilesPosition { read: progress, has_folder_columns, choice, reaches }: FilesPosition,
    ) -> Self {
        match reaches {
            Some(reaches) => Self::Claiming { progress, has_folder_columns, choice, reaches },
            None if choice != SavedChoice::default() => {
                Self::Chosen { progress, has_folder_columns, choice }
            }
            None if has_folder_columns => Self::V2(progress),
            None => Self::V1(progress),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
struct ListsRead {
    shard: Shard,
    /// The pipe that rows were taken from.
    pipe: Option<String>,
    /// Copied only when it changes while a checkpoint holds it.
    files: Arc<BTreeMap<String, Entry>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Stage {
    Reading(Cursor),
    Finished,
    /// Finished and then removed from the inputs. The number orders the removals.
    Removed(u64),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Entry {
    pub fingerprint: Fingerprint,
    pub stage: Stage,
}

/// What changes once a batch has been emitted.
pub(crate) struct Advance {
    /// The name of the file or the pipe.
    pub name: String,
    /// `None` for a pipe.
    pub entry: Option<Entry>,
    pub tally: Tally,
    pub reaches: Option<Reaches>,
}

/// The position, shared by the source and its reader.
///
/// The reader takes a step only after all its earlier rows were emitted, so it may record any
/// change that involves no new rows. Only the source advances a cursor, when it emits the rows.
#[derive(Clone)]
pub(crate) struct SharedPosition(Arc<Mutex<FilesPosition>>);

impl SharedPosition {
    pub fn new(position: FilesPosition) -> Self {
        Self(Arc::new(Mutex::new(position)))
    }

    pub fn lock(&self) -> MutexGuard<'_, FilesPosition> {
        blobflow_runtime::lock(&self.0)
    }

    pub fn advance(&self, Advance { name, entry, tally, reaches }: Advance) {
        let mut position = self.lock();
        position.choice.tally = tally;
        if let Some(to) = reaches {
            position.reaches.get_or_insert_default().advance(to);
        }
        match entry {
            Some(entry) => _ = Arc::make_mut(&mut position.read.files).insert(name, entry),
            None => position.read.pipe = Some(name),
        }
    }

    pub fn reach(&self, id: u64) -> Option<Reach> {
        self.lock().reaches.as_ref()?.claims.get(&id).copied()
    }

    /// Drops the reaches that the log has as done, unless they have gone further since.
    pub fn forget(&self, done: Vec<(u64, Reach)>) {
        let Some(reaches) = &mut self.lock().reaches else { return };
        for (id, reach) in done {
            if reaches.claims.get(&id) == Some(&reach) {
                reaches.claims.remove(&id);
                reaches.pipes.remove(&id);
            }
        }
    }

    pub fn tally(&self) -> Tally {
        self.lock().choice.tally
    }

    pub fn files(&self) -> Arc<BTreeMap<String, Entry>> {
        self.lock().read.files.clone()
    }

    pub fn get(&self, name: &str) -> Option<Entry> {
        self.lock().read.files.get(name).copied()
    }

    pub fn set(&self, name: String, entry: Entry) {
        Arc::make_mut(&mut self.lock().read.files).insert(name, entry);
    }

    pub fn rename(&self, from: &str, to: String, entry: Entry) {
        let mut position = self.lock();
        let files = Arc::make_mut(&mut position.read.files);
        files.remove(from);
        files.insert(to, entry);
    }

    pub fn remove(&self, name: &str) {
        Arc::make_mut(&mut self.lock().read.files).remove(name);
    }

    pub fn has_read_a_pipe(&self) -> bool {
        self.lock().read.pipe.is_some()
    }

    /// Marks finished files as removed, and forgets the oldest removals beyond [`REMOVED_LIMIT`].
    pub fn mark_removed(&self, names: impl IntoIterator<Item = String>) {
        let order = |entry: &Entry| match entry.stage {
            Stage::Removed(order) => Some(order),
            _ => None,
        };
        let mut position = self.lock();
        let files = Arc::make_mut(&mut position.read.files);
        let mut latest = files.values().filter_map(order).max().unwrap_or(0);
        for name in names {
            latest += 1;
            files.entry(name).and_modify(|entry| entry.stage = Stage::Removed(latest));
        }
        files.retain(|_, entry| order(entry).is_none_or(|at| latest - at < REMOVED_LIMIT as u64));
    }
}
