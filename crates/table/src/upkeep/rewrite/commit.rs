//! Commits replacements, in a snapshot that blobflow builds because the `paimon` crate cannot.

use std::time::Instant;

use blobflow_runtime::BoxError;
use paimon::DataSplit;
use paimon::spec::{CommitKind, FileKind, ManifestEntry};

use super::{Replacement, Rewriter};
use crate::base::io::sync_folder;
use crate::base::names::{PACK_MOVER, UPKEEP_USER, is_rival};
use crate::base::parts::row_ids_of_part;
use crate::commit::committer::RENAME_GRACE;
use crate::commit::turn::Turn;
use crate::metadata::manifests::{self, Delta, FULL};
use crate::metadata::snapshots;
use crate::{Permit, ReadError, Revocable};

/// That of a manifest entry.
const VERSION: i32 = 2;
/// How often a merge of manifests is tried, since other writers may merge or expire them meanwhile.
const MERGE_TRIES: usize = 3;

/// How a try at publishing a snapshot ended.
enum Published {
    Yes,
    /// A replacement no longer fits, or may not go in.
    No,
    /// Other writers have changed its rows since, and perhaps after it went in.
    Unknown,
}

impl Rewriter {
    /// Commits replacements of different files in one snapshot, and tells for each whether it went
    /// in. One stays out if another writer has changed the files that it was made from, and all do
    /// after a [revocation](crate::Table::revoke). So pass every one that has been begun.
    ///
    /// `kind` must be `OVERWRITE` if a value changes, because readers of changes skip `COMPACT`.
    pub async fn commit(
        &mut self,
        mut all: Vec<Replacement>,
        kind: CommitKind,
    ) -> Result<Vec<bool>, ReadError> {
        let went_in = self.commit_all(&mut all, kind).await.map_err(|error| self.failed(error))?;
        for replacement in all.iter_mut().filter(|it| !it.files.is_kept) {
            replacement.files.discard().await;
        }
        Ok(went_in)
    }

    async fn commit_all(
        &mut self,
        all: &mut [Replacement],
        kind: CommitKind,
    ) -> Result<Vec<bool>, BoxError> {
        let table = self.scan.table().clone();
        for replacement in all.iter() {
            sync_folder(&replacement.files.folder).await?;
        }
        // Slow work happens before the commit lock is taken, so that checkpoints do not wait.
        self.live.catch_up(&table).await?;
        loop {
            if self.permit.is_revoked(self.scan.address()).await? {
                self.permit = Permit::take(self.scan.address(), Revocable::Rewrites).await?;
                return Ok(vec![false; all.len()]);
            }
            let fits: Vec<_> = all.iter().map(|it| self.is_current(&it.parts)).collect();
            if !fits.contains(&true) || (self.job.is_some() && fits.contains(&false)) {
                return Ok(vec![false; all.len()]);
            }
            let chosen = all.iter_mut().zip(&fits).filter(|it| *it.1);
            let mut chosen: Vec<_> = chosen.map(|it| it.0).collect();
            let (added, removed) =
                self.entries(&chosen).ok_or("a replaced file is not in its part")?;
            let mut written = Vec::new();
            for some in removed.chunks(FULL) {
                written.push(manifests::write(&table, &[], some).await?);
            }
            for some in added.chunks(FULL) {
                written.push(manifests::write(&table, some, &[]).await?);
            }
            let rows =
                |all: &[ManifestEntry]| all.iter().map(|it| it.file().row_count).sum::<i64>();
            let moves_packs = chosen.iter().any(|it| !it.packs.is_empty());
            let own = if moves_packs { PACK_MOVER } else { UPKEEP_USER };
            let user = self.job.as_ref().map_or(own, |job| &job.commit_user).to_owned();
            let delta = Delta {
                kind: kind.clone(),
                manifests: &written,
                rows: rows(&added) - rows(&removed),
                ..Delta::nothing(&user)
            };
            if written.is_empty() && chosen.iter().all(|it| it.deleted.is_empty()) {
                return Ok(fits);
            }
            match self.publish(&mut chosen, delta).await? {
                Published::Yes => return Ok(fits),
                Published::Unknown => return Ok(vec![false; fits.len()]),
                Published::No => {}
            }
            manifests::delete(&table, &written).await?;
        }
    }

    /// The entries that add files, and those that remove them.
    fn entries(
        &self,
        all: &[&mut Replacement],
    ) -> Option<(Vec<ManifestEntry>, Vec<ManifestEntry>)> {
        let (mut added, mut removed) = (Vec::new(), Vec::new());
        for replacement in all {
            let part = &replacement.parts[0];
            let neighbour = self.live.entry(part.data_files().first()?)?;
            let (partition, buckets) = (neighbour.partition(), neighbour.total_buckets());
            for file in replacement.added.iter().cloned() {
                let (kind, partition, bucket) = (FileKind::Add, partition.to_vec(), part.bucket());
                added.push(ManifestEntry::new(kind, partition, bucket, buckets, file, VERSION));
            }
            for file in &replacement.removed {
                removed.push(self.live.entry(file)?.clone().with_kind(FileKind::Delete));
            }
        }
        Some((added, removed))
    }

    /// Publishes `delta`. Lost races are retried without limit, since each means that another
    /// commit succeeded.
    async fn publish(
        &mut self,
        all: &mut [&mut Replacement],
        delta: Delta<'_>,
    ) -> Result<Published, BoxError> {
        let (table, mut is_unknown) = (self.scan.table().clone(), false);
        loop {
            let (turn, started) = (Turn::take(self.scan.address()).await?, Instant::now());
            let latest = self.live.catch_up(&table).await?;
            // The last try may have succeeded unnoticed, if its snapshot has expired already. Even
            // once its files are replaced in turn, a later snapshot may need them or their packs.
            if is_unknown && !all.iter().any(|it| self.is_current(&it.parts)) {
                return Ok(Published::Unknown);
            }
            all.iter_mut().for_each(|it| it.files.is_kept = false);
            let fits = all.iter().all(|it| self.is_current(&it.parts));
            let Some(latest) = latest.filter(|_| fits) else { return Ok(Published::No) };
            if let Some(job) = &self.job {
                job.permit.confirm(self.scan.address()).await.map_err(ReadError::from)?;
            }
            if self.permit.is_revoked(self.scan.address()).await? {
                return Ok(Published::No);
            }
            let index = match self.carry_vectors(&latest, all).await {
                Err(_) if self.scan.has_expired(latest.id()).await => continue,
                index => index?,
            };
            let delta = Delta {
                index: index.as_ref().map(|it| &*it.manifest),
                kind: delta.kind.clone(),
                ..delta
            };
            // After an error or a cancellation the outcome is unknown, so nothing may be deleted.
            all.iter_mut().for_each(|it| it.files.is_kept = true);
            match manifests::publish(&table, &latest, self.live.manifests(), &delta).await {
                Ok(true) => {
                    self.published.push(latest.id() + 1);
                    self.has_rivals |= is_rival(latest.commit_user());
                    drop(turn);
                    self.merge_if_due().await;
                    return Ok(Published::Yes);
                }
                Ok(false) => {
                    is_unknown = false;
                    for path in index.iter().flat_map(|it| &it.paths) {
                        table.file_io().delete_file(path).await?;
                    }
                }
                // It is only a lost race if the snapshot that this try built on has expired.
                Err(error) if !self.scan.has_expired(latest.id()).await => {
                    return Err(error.into());
                }
                Err(_) => is_unknown = true,
            }
            drop(turn);
            tokio::time::sleep(started.elapsed().mul_f64(fastrand::f64())).await;
        }
    }

    /// Keeps the list of manifests short through a long series of edits.
    async fn merge_if_due(&mut self) {
        let with_removals = self.live.manifests().iter().filter(|it| it.num_deleted_files() > 0);
        let merged = match (with_removals.count(), self.published.last()) {
            (manifests::MERGE_AT.., _) => self.try_merging_manifests().await.map(drop),
            (_, Some(id)) => {
                manifests::merge_if_due(self.scan.table(), *id).await.map_err(Into::into)
            }
            _ => Ok(()),
        };
        // The rows are committed, and a later commit tries it again.
        if let Err(error) = merged {
            tracing::debug!(%error, "cannot merge the table's manifests");
        }
    }

    /// Whether another engine has put its own snapshot in the place of one of this rewriter's.
    pub(crate) async fn has_lost_a_commit(&self) -> Result<bool, ReadError> {
        if self.has_rivals {
            tokio::time::sleep(RENAME_GRACE).await;
        }
        for id in &self.published {
            let found = snapshots::read(self.scan.table(), *id).await.map_err(self.scan.fault())?;
            if found.is_some_and(|snapshot| is_rival(snapshot.commit_user())) {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Whether the files of `parts` are all live, and no other file has been laid over their rows.
    /// New files in a primary-key bucket are harmless, because their rows are newer.
    fn is_current(&self, parts: &[DataSplit]) -> bool {
        parts.iter().all(|part| {
            let files = part.data_files();
            files.iter().all(|file| self.live.entry(file).is_some())
                && row_ids_of_part(part).is_none_or(|ids| self.live.count_in(ids) == files.len())
        })
    }

    /// Whether another writer has changed the files that `replacement` is made from, or may have
    /// removed its new ones.
    pub(crate) async fn is_outdated(&mut self, replacement: &Replacement) -> bool {
        self.is_revoked().await
            || self.live.catch_up(self.scan.table()).await.is_ok()
                && !self.is_current(&replacement.parts)
    }

    /// Whether another command may have removed the uncommitted files, which explains a failure.
    pub(crate) async fn is_revoked(&self) -> bool {
        self.permit.is_revoked(self.scan.address()).await.unwrap_or(false)
    }

    /// Publishes a snapshot whose manifests no longer mention removed files, which every read
    /// would otherwise have to go through.
    pub(crate) async fn merge_manifests(&mut self) -> Result<(), ReadError> {
        let mut merged = Ok(false);
        for _ in 0..MERGE_TRIES {
            merged = self.try_merging_manifests().await;
            if matches!(merged, Ok(true)) {
                break;
            }
        }
        merged.map(drop).map_err(|error| self.failed(error))
    }

    async fn try_merging_manifests(&mut self) -> Result<bool, BoxError> {
        let table = self.scan.table().clone();
        let latest = self.live.catch_up(&table).await?;
        let mentions_removed = self.live.manifests().iter().any(|it| it.num_deleted_files() > 0);
        if latest.is_none() || !mentions_removed {
            return Ok(true);
        }
        let ((kept, loose), mut written) = (self.live.without_removed(), Vec::new());
        for some in loose.chunks(FULL) {
            written.push(manifests::write(&table, some, &[]).await?);
        }
        let merged = [kept, written.clone()].concat();
        let _turn = Turn::take(self.scan.address()).await?;
        if let Some(latest) = snapshots::latest(&table).await?
            && manifests::replace(&table, latest, self.live.manifests(), &merged).await?
        {
            return Ok(true);
        }
        manifests::delete(&table, &written).await?;
        Ok(false)
    }
}
