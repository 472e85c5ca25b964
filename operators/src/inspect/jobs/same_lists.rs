//! Finds the job that began the same lists under another name.

use std::collections::BTreeSet;
use std::io;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use blobflow_lists::{Comparison, Files, FilesPosition, ListError, Overlap};
use blobflow_runtime::{JobState, StateError, StateStore};
use blobflow_storage::{Object, Storage, as_url, io_error};
use futures::{StreamExt, TryStreamExt, stream};

use super::{JobStatus, Phase};
use crate::inspect::{AT_ONCE, InspectError, Inspector};
use crate::sink::BlobWriter;

/// The folder that holds a folder of state for each job.
enum StateRoot {
    Local(PathBuf),
    Bucket(Object),
}

impl Inspector {
    /// Finds the job whose rows a new job named `name` would write again if it read `files`.
    ///
    /// A job matches if each list that it has begun has the same content as one of `files`, at any
    /// path. An unfinished job is preferred. The result has only `name`, which all its shards
    /// share, and `phase`: `Finished` if every shard has finished, else `Interrupted`. It is `None`
    /// if the job `name` has begun already.
    ///
    /// The search covers the jobs that called
    /// [`one_of_shards`](crate::sink::BlobSink::one_of_shards) and keep their state as the command
    /// does: in the first [`state_dir`](Self::state_dir), or else in the table's folder. `storage`
    /// opens a `state_dir` that is a URL.
    pub async fn job_with_same_lists(
        &self,
        name: &str,
        files: &Files,
        storage: &Storage,
    ) -> Result<Option<JobStatus>, InspectError> {
        let jobs = self.table.declared_jobs().await?;
        if jobs.is_empty() || jobs.contains(name) {
            return Ok(None);
        }
        let root = match (self.state_dirs.first(), self.table.object()) {
            (Some(folder), _) => match as_url(folder).map(|url| storage.object(url)) {
                Some(object) => StateRoot::Bucket(object.map_err(self.table.fault("read"))?),
                None => StateRoot::Local(folder.clone()),
            },
            (None, Some(table)) => StateRoot::Bucket(table.join("blobflow")),
            (None, None) => StateRoot::Local(self.table.own_folder()),
        };
        let folders = root.folders().await.map_err(self.table.fault("list the jobs of"))?;
        let lists = Arc::new(Mutex::new(Comparison::new(files)));
        let compared = stream::iter(jobs).map(|job| self.compare(job, &root, &folders, &lists));
        let same: Vec<_> = compared.buffered(AT_ONCE).try_collect().await?;
        Ok(same.into_iter().flatten().min_by_key(|job| job.phase == Phase::Finished))
    }

    /// Returns the job `name` if one of its shards has begun these lists and none has begun others.
    async fn compare(
        &self,
        name: String,
        root: &StateRoot,
        folders: &BTreeSet<String>,
        lists: &Arc<Mutex<Comparison>>,
    ) -> Result<Option<JobStatus>, InspectError> {
        let shards = self.table.declared_shards(&name).await?;
        let is_own = |folder: &&String| match &folder[name.len()..] {
            "" => shards == 1,
            rest => {
                shards > 1
                    && rest.strip_prefix("-shard-").is_some_and(|it| it.parse::<usize>().is_ok())
            }
        };
        let alike = folders.range(name.clone()..).take_while(|folder| folder.starts_with(&name));
        let own: Vec<_> = alike.filter(is_own).collect();
        let (mut has_begun, mut has_finished) = (false, own.len() >= shards);
        for folder in own {
            let state = root.read(folder).await.map_err(self.table.fault("read the jobs of"))?;
            let position = |it: &JobState| it.saved("input").all::<FilesPosition>().ok()?.pop();
            let Some((position, state)) = state.as_ref().and_then(position).zip(state) else {
                has_finished = false;
                continue;
            };
            let lists = lists.clone();
            let compare = move || blobflow_runtime::lock(&lists).overlap(&position);
            let overlap = tokio::task::spawn_blocking(compare).await;
            let overlap = match overlap.map_err(self.table.fault("read the jobs of"))? {
                // The new job is about to refuse these inputs itself.
                Err(ListError::NoFiles { .. } | ListError::Setting { .. }) => return Ok(None),
                Ok(Overlap::OtherLists) => return Ok(None),
                overlap => overlap.map_err(self.table.fault("compare the lists with those of"))?,
            };
            has_begun |= overlap != Overlap::Empty;
            has_finished &= match root {
                StateRoot::Local(_) => Phase::of(&state) == Phase::Finished,
                // State in a bucket has no `finished` marker, so judge by the last checkpoint.
                StateRoot::Bucket(_) => {
                    overlap == Overlap::WhollyRead
                        && !state.has_pending_commit()
                        && BlobWriter::saved_rows(&state.saved("sink")) == Some(0)
                }
            };
        }
        let phase = if has_finished { Phase::Finished } else { Phase::Interrupted };
        Ok(has_begun.then_some(JobStatus { name, phase, ..JobStatus::default() }))
    }
}

impl StateRoot {
    async fn folders(&self) -> io::Result<BTreeSet<String>> {
        match self {
            Self::Local(root) => match std::fs::read_dir(root) {
                Err(cause) if cause.kind() == io::ErrorKind::NotFound => Ok(BTreeSet::new()),
                entries => {
                    entries?.map(|it| Ok(it?.file_name().to_string_lossy().into())).collect()
                }
            },
            Self::Bucket(root) => {
                let entries = root.operator().list(&root.join("").key).await.map_err(io_error)?;
                Ok(entries.iter().map(|it| it.name().trim_end_matches('/').to_owned()).collect())
            }
        }
    }

    /// Reads a job's state. Damaged state counts as none, so that it does not block every new job.
    async fn read(&self, name: &str) -> io::Result<Option<JobState>> {
        let (folder, _copy) = match self {
            Self::Local(root) => (root.join(name), None),
            Self::Bucket(root) => {
                let copy = local_copy(&root.join(name)).await?;
                (copy.path().to_owned(), Some(copy))
            }
        };
        let state = tokio::task::spawn_blocking(move || JobState::read(folder)).await?;
        Ok(state.unwrap_or_else(|error: StateError| {
            tracing::warn!("cannot tell whether job {name} read the same lists: {error}");
            None
        }))
    }
}

/// Copies a job's last checkpoint from a bucket into a temporary state folder. Opening the state in
/// the bucket would fence a live run.
async fn local_copy(state: &Object) -> io::Result<tempfile::TempDir> {
    let copy = tempfile::tempdir()?;
    // Names are `checkpoint-RUN-RANDOM-EPOCH`, and the greatest is the latest.
    let order = |name: &str| -> Option<[u64; 3]> {
        let mut parts = name.strip_prefix("checkpoint-")?.split('-');
        let mut next = |radix| u64::from_str_radix(parts.next()?, radix).ok();
        Some([next(10)?, next(16)?, next(10)?])
    };
    loop {
        let names = state.list().await?;
        let last = names.iter().filter_map(|name| Some((order(name)?, name))).max();
        let Some(([.., epoch], name)) = last else { return Ok(copy) };
        let checkpoint = match state.get(name).await {
            // A live run has pruned it, so there is a newer one.
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => continue,
            checkpoint => checkpoint?,
        };
        tokio::fs::write(copy.path().join(format!("checkpoint-{epoch}")), checkpoint).await?;
        tokio::fs::write(copy.path().join("lock"), []).await?;
        let committed = format!("committed-{epoch}");
        if names.contains(&committed) {
            tokio::fs::write(copy.path().join(committed), []).await?;
        }
        return Ok(copy);
    }
}
