//! Removes the data files that dead runs wrote and no commit will ever name.
//!
//! No lock is needed, because of the order of three steps: list the files, read the jobs' states,
//! then read the commits. If a listed file's run is dead with no commit pending, the file is either
//! committed by then or never will be. In a bucket a run only seems dead, so it is fenced first.
//! A retry or a rewrite can do its work again, so its right to commit is revoked instead.

use std::collections::{HashMap, HashSet};

use blobflow_runtime::JobState;
use blobflow_storage::OpenUpload;
use blobflow_table::files::{self, AT_ONCE, attempt_in, file_tag, name_of, tag_in};
use blobflow_table::{Revocable, UPKEEP_TAG};
use futures::{StreamExt, TryStreamExt, stream};
use serde::Serialize;

use super::states::job_name;
use super::{Inspector, Phase};
use crate::jobs::RETRY_STATE;
use crate::jobs::error::Error;

/// Stands for `compact` and `erase`. No job has this name, because job names have no dot.
const UPKEEP_JOB: &str = ".upkeep";

/// A data file that blobflow wrote, and that no snapshot, tag or branch names.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct Leftover {
    /// The file.
    pub path: String,
    /// Its size. That of an open upload is not known, and given as 0.
    pub bytes: u64,
    /// The job that wrote it, if its state was found.
    pub job: Option<String>,
    /// What the run that wrote it is doing. A job's earlier runs are `Interrupted`.
    pub phase: Phase,
    /// Whether the live attempt of a job wrote it.
    #[serde(skip)]
    pub(crate) is_being_written: bool,
    /// The writers that might commit it unless they are revoked.
    #[serde(skip)]
    to_revoke: Option<Revocable>,
    #[serde(skip)]
    upload: Option<OpenUpload>,
}

impl Leftover {
    /// Whether it is certain that no commit will ever name the file.
    pub fn is_garbage(&self) -> bool {
        matches!(self.phase, Phase::Finished | Phase::Interrupted)
    }
}

impl Inspector {
    /// Finds the uncommitted files and open uploads, and changes nothing.
    pub async fn leftovers(&self) -> Result<Vec<Leftover>, Error> {
        self.sweep(false, false).await
    }

    /// Deletes the [`Inspector::leftovers`] that are garbage. Returns them all, deleted or kept.
    pub async fn clean(&self) -> Result<Vec<Leftover>, Error> {
        self.sweep(true, false).await
    }

    /// With `preempts`, the files of a running retry, compaction or erasure are garbage too.
    pub(crate) async fn sweep(
        &self,
        deletes: bool,
        preempts: bool,
    ) -> Result<Vec<Leftover>, Error> {
        let table = &self.table.open().await?;
        let mut leftovers = self.list_own_files(table).await?;
        self.keep_uncommitted(&mut leftovers, table, &HashSet::new(), preempts).await?;
        if !deletes {
            return Ok(leftovers);
        }
        self.fence(&mut leftovers, table, preempts).await?;
        let garbage: Vec<_> = leftovers.iter().filter(|file| file.is_garbage()).cloned().collect();
        if !garbage.is_empty() {
            files::check_none_is_gone(table).await.map_err(self.table.fault("clean"))?;
        }
        let delete = |file: Leftover| async move {
            match file.upload {
                Some(upload) => upload.abort().await.map_err(self.table.fault("clean")),
                None => files::delete(table, &file.path).await.map_err(self.table.fault("clean")),
            }
        };
        stream::iter(garbage).map(delete).buffer_unordered(AT_ONCE).try_collect::<()>().await?;
        Ok(leftovers)
    }

    /// Makes sure that the writers of the garbage are dead, and judges the files again.
    async fn fence(
        &self,
        found: &mut Vec<Leftover>,
        table: &paimon::Table,
        preempts: bool,
    ) -> Result<(), Error> {
        let garbage = || found.iter().filter(|file| file.is_garbage());
        let jobs: HashSet<_> = garbage().filter_map(|file| file.job.clone()).collect();
        let revoked: HashSet<_> = garbage().filter_map(|file| file.to_revoke).collect();
        if jobs.is_empty() || revoked.is_empty() && !self.has_shared_states() {
            return Ok(());
        }
        for writers in &revoked {
            self.table.revoke(*writers).await?;
        }
        self.keep_uncommitted(found, table, &jobs, preempts).await?;
        // Any other writer has come to seem dead only now, and has no fence.
        let is_fenced = |file: &Leftover| {
            file.job.as_ref().is_some_and(|job| jobs.contains(job))
                && file.to_revoke.is_none_or(|writers| revoked.contains(&writers))
        };
        for file in found.iter_mut().filter(|file| file.is_garbage() && !is_fenced(file)) {
            file.phase = Phase::Running;
        }
        Ok(())
    }

    /// Gives each file its job and phase, and drops those that are committed.
    async fn keep_uncommitted(
        &self,
        found: &mut Vec<Leftover>,
        table: &paimon::Table,
        jobs_to_fence: &HashSet<String>,
        preempts: bool,
    ) -> Result<(), Error> {
        self.assign_owners(found, jobs_to_fence).await?;
        let phase = match self.table.is_being_rewritten().await? {
            true => Phase::Running,
            false => Phase::Interrupted,
        };
        for file in found.iter_mut() {
            let (writers, may_be_alive) = if tag_in(name_of(&file.path)) == Some(UPKEEP_TAG) {
                (file.job, file.phase) = (Some(UPKEEP_JOB.to_owned()), phase);
                (Revocable::Rewrites, self.table.object().is_some())
            } else if file.job.as_deref() == Some(RETRY_STATE) {
                // The next retry drops a pending commit.
                (Revocable::Retries, file.phase == Phase::CommitPending && self.has_shared_states())
            } else {
                continue;
            };
            let is_running = file.phase == Phase::Running;
            file.to_revoke = (is_running || may_be_alive).then_some(writers);
            if file.phase == Phase::CommitPending || is_running && preempts {
                file.phase = Phase::Interrupted;
            }
        }
        let needed = files::needed(table).await.map_err(self.table.fault("read"))?;
        found.retain(|file| file.upload.is_some() || !needed.contains(name_of(&file.path)));
        Ok(())
    }

    async fn list_own_files(&self, table: &paimon::Table) -> Result<Vec<Leftover>, Error> {
        let leftover = |path, bytes, upload| Leftover { path, bytes, upload, ..Default::default() };
        let files = files::written_by_blobflow(table).await.map_err(self.table.fault("read"))?;
        let mut all: Vec<_> =
            files.into_iter().map(|(path, size)| leftover(path, size, None)).collect();
        if let Some(folder) = self.table.object() {
            for upload in folder.open_uploads().await.map_err(self.table.fault("clean"))? {
                if tag_in(name_of(&upload.object.key)).is_some() {
                    all.push(leftover(upload.object.url(), 0, Some(upload)));
                }
            }
        }
        Ok(all)
    }

    async fn assign_owners(
        &self,
        files: &mut [Leftover],
        jobs_to_fence: &HashSet<String>,
    ) -> Result<(), Error> {
        let places = self.table.state_places().await?;
        let (states, mut owners) = (self.states(jobs_to_fence).await?, HashMap::<_, Vec<_>>::new());
        for (folder, state) in &states {
            let Ok(state) = state else { continue };
            for tag in state.ids().iter().map(|id| file_tag(id)) {
                // A copy that the job has left knows nothing of its later runs.
                if places.get(&tag).is_none_or(|it| it.is(folder, state)) {
                    owners.entry(tag).or_default().push((job_name(folder), state));
                }
            }
        }
        for file in files {
            let name = name_of(&file.path);
            let states = tag_in(name).and_then(|tag| owners.get(tag)).into_iter().flatten();
            let is_live_attempt = |state: &JobState| {
                state.is_live() && attempt_in(name).is_some_and(|its| state.attempt() == Some(its))
            };
            file.is_being_written = states.clone().any(|(_, state)| is_live_attempt(state));
            let phases = states.map(|(job, state)| (job.clone(), phase_of_writer(name, state)));
            // If a state was copied, believe the copy that may still commit.
            let may_commit = |phase| matches!(phase, Phase::Running | Phase::CommitPending);
            let (job, phase) = phases.max_by_key(|(_, phase)| may_commit(*phase)).unzip();
            (file.job, file.phase) = (job, phase.unwrap_or_default());
        }
        Ok(())
    }
}

/// Once a running job has no commit pending, it never commits a file of an earlier attempt.
fn phase_of_writer(file_name: &str, state: &JobState) -> Phase {
    let is_earlier =
        attempt_in(file_name).zip(state.attempt()).is_some_and(|(its, now)| its != now);
    match Phase::of(state) {
        Phase::Running if is_earlier && !state.has_pending_commit() => Phase::Interrupted,
        phase => phase,
    }
}
