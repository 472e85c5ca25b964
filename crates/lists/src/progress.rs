//! What a job has read of which files. Every type here is stored in checkpoints.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard};

use serde::{Deserialize, Serialize};

use super::ListError;
use super::choice::{SavedChoice, Tally};
use super::host_shard::HostShard;
use super::list_file::ListFile;
use super::settings::Settings;
use super::shard::Shard;
use super::taken::{Outline, Reach, Reaches};
use super::text::Place;

/// How many removed files are remembered, in case they come back.
pub(super) const REMOVED_LIMIT: usize = 10_000;

/// How far a [`Files`](super::Files) has read.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct FilesPosition(Stored);

impl FilesPosition {
    fn progress(&self) -> &Progress {
        let (Stored::V1(progress)
        | Stored::V2(progress)
        | Stored::Chosen { progress, .. }
        | Stored::Claiming { progress, .. }) = &self.0;
        progress
    }

    #[doc(hidden)]
    pub fn finished_files(&self) -> usize {
        self.files().values().filter(|entry| !matches!(entry.stage, Stage::Reading(_))).count()
    }

    pub(super) fn files(&self) -> &BTreeMap<String, Entry> {
        &self.progress().files
    }

    pub(super) fn choice(&self) -> SavedChoice {
        match &self.0 {
            Stored::Chosen { choice, .. } | Stored::Claiming { choice, .. } => choice.clone(),
            _ => SavedChoice::default(),
        }
    }

    /// `None` if the job has kept no log of its lists.
    pub(super) fn reaches(&self) -> Option<&Reaches> {
        if let Stored::Claiming { reaches, .. } = &self.0 { Some(reaches) } else { None }
    }

    /// The job's place among the shards, however they split the input.
    pub(super) fn own_shard(&self) -> Shard {
        self.choice().host_shard.map_or(self.progress().shard, |by_host| by_host.shard)
    }

    /// The share of each file that the job has read.
    pub(super) fn file_shard(&self) -> Shard {
        if self.choice().distinct.is_some() { Shard::WHOLE } else { self.progress().shard }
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
    /// A job whose dataset has a log of its lists.
    Claiming {
        progress: Progress,
        has_folder_columns: bool,
        choice: SavedChoice,
        reaches: Reaches,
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

impl Fingerprint {
    /// `stamp` is the file's settled one from before it was hashed.
    pub fn of(file: &ListFile, digest: u64, stamp: Option<u64>) -> Self {
        Self { size: file.stat.size, digest, modified: file.stat.modified, stamp }
    }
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
    /// `None` until the job has opened a log.
    reaches: Arc<Mutex<Option<Reaches>>>,
    pub has_folder_columns: bool,
}

impl ReadProgress {
    pub fn new(settings: &Settings) -> Self {
        let progress = Progress { shard: settings.shard, pipe: None, files: Arc::default() };
        Self::of(progress, true, SavedChoice::new(settings), None)
    }

    fn of(
        progress: Progress,
        has_folder_columns: bool,
        choice: SavedChoice,
        reaches: Option<Reaches>,
    ) -> Self {
        let (progress, choice) = (Arc::new(Mutex::new(progress)), Arc::new(Mutex::new(choice)));
        Self { progress, choice, reaches: Arc::new(Mutex::new(reaches)), has_folder_columns }
    }

    /// `None` if the job starts again.
    pub fn resume(
        position: &FilesPosition,
        settings: &Settings,
    ) -> Result<Option<Self>, ListError> {
        let (progress, choice) = (position.progress().clone(), position.choice());
        let has_folder_columns = match position.0 {
            Stored::V1(_) => false,
            Stored::V2(_) => true,
            Stored::Chosen { has_folder_columns, .. }
            | Stored::Claiming { has_folder_columns, .. } => has_folder_columns,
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
        let reaches = position.reaches().cloned();
        match progress.pipe {
            // The log can tell which rows of a pipe were taken.
            Some(file) if !settings.skips_taken || reaches.is_none() => {
                Err(ListError::CannotResume { file })
            }
            _ if choice.is_replaceable_by(settings) => Ok(None),
            _ => {
                Ok(Some(Self::of(progress, has_folder_columns, choice.resume(settings)?, reaches)))
            }
        }
    }

    fn lock(&self) -> MutexGuard<'_, Progress> {
        blobflow_runtime::lock(&self.progress)
    }

    pub fn position(&self) -> FilesPosition {
        let (progress, choice) = (self.lock().clone(), self.choice().clone());
        let has_folder_columns = self.has_folder_columns;
        FilesPosition(match blobflow_runtime::lock(&self.reaches).clone() {
            Some(reaches) => Stored::Claiming { progress, has_folder_columns, choice, reaches },
            None if choice != SavedChoice::default() => {
                Stored::Chosen { progress, has_folder_columns, choice }
            }
            None if has_folder_columns => Stored::V2(progress),
            None => Stored::V1(progress),
        })
    }

    pub fn reach(&self, id: u64) -> Option<Reach> {
        blobflow_runtime::lock(&self.reaches).as_ref()?.claims.get(&id).copied()
    }

    pub fn pipes(&self) -> BTreeMap<u64, Outline> {
        blobflow_runtime::lock(&self.reaches)
            .as_ref()
            .map(|it| it.pipes.clone())
            .unwrap_or_default()
    }

    pub fn advance(&self, to: Reaches) {
        blobflow_runtime::lock(&self.reaches).get_or_insert_default().advance(to);
    }

    /// Drops the reaches that the log has as done, unless they have gone further since.
    pub fn forget(&self, done: Vec<(u64, Reach)>) {
        let Some(reaches) = &mut *blobflow_runtime::lock(&self.reaches) else { return };
        for (id, reach) in done {
            if reaches.claims.get(&id) == Some(&reach) {
                reaches.claims.remove(&id);
                reaches.pipes.remove(&id);
            }
        }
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

    pub fn remove(&self, name: &str) {
        Arc::make_mut(&mut self.lock().files).remove(name);
    }

    pub fn has_read_a_pipe(&self) -> bool {
        self.lock().pipe.is_some()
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
