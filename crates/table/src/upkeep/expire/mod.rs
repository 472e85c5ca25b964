//! Removes old snapshots, and then the files that only they need.
//!
//! The order makes a kill harmless, and keeps every snapshot whole for as long as it exists:
//!
//! 1. Record each job's last epoch among the snapshots, and the snapshots themselves in a journal.
//! 2. Move `EARLIEST` past them, and delete them.
//! 3. Delete the files that the journals lead to and that nothing else needs.
//! 4. Delete the journals.
//!
//! If a full disk refuses the first writes, the files go first, and the snapshots themselves serve
//! as the journal.

mod builder;
mod earliest;
mod garbage;
mod journal;
mod retention;

use std::collections::HashMap;

use blobflow_runtime::BoxError;
use futures::future::BoxFuture;
use futures::{StreamExt, TryStreamExt, stream};
use serde::Serialize;

use self::garbage::Garbage;
use super::{OnProgress, consumer};
use crate::base::fault;
use crate::base::io::AT_ONCE;
use crate::commit::last_commit::ExpiredCommit;
use crate::metadata::needed::Roots;
use crate::metadata::snapshots::{self, despite_expiry};
use crate::{Hold, Table, TableError};

pub use self::builder::Expire;
pub use self::retention::SnapshotRetention;

/// What an expiry removed, or in a dry run would remove.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct Expiry {
    /// The number of snapshots.
    pub snapshots: u64,
    /// The number of data files and manifests that only those needed.
    pub files: u64,
    /// Their size.
    pub bytes: u64,
    /// The oldest snapshot that remains, if the table has any.
    pub earliest: Option<i64>,
    /// The consumers and exports for which more snapshots remain than the retention asks for.
    pub held_by: Vec<Hold>,
}

impl Table {
    /// Expires the snapshots that `retention` lets go, and finishes any expiry that was cut short.
    #[doc(hidden)]
    pub fn expire<'a>(
        &'a self,
        retention: &'a SnapshotRetention,
        dry_run: bool,
        progress: OnProgress<'a>,
    ) -> BoxFuture<'a, Result<Expiry, TableError>> {
        Box::pin(async move {
            let table = self.open().await?;
            let expired = expire(self, &table, retention, dry_run, progress).await;
            expired.map_err(self.fault("expire snapshots of"))
        })
    }

    /// How many snapshots are older than the table's options keep, or 0 if an expiry would refuse
    /// those options. It reads only a few snapshots.
    #[doc(hidden)]
    pub async fn old_snapshots(&self) -> Result<u64, TableError> {
        count_old(&self.open().await?).await.map_err(self.fault("read"))
    }
}

async fn expire(
    address: &Table,
    table: &paimon::Table,
    retention: &SnapshotRetention,
    dry_run: bool,
    progress: OnProgress<'_>,
) -> Result<Expiry, BoxError> {
    let consumers = consumer::active(table).await?.into_iter();
    let mut readers: Vec<_> = consumers.map(|(id, next)| (Hold::Consumer(id), next)).collect();
    if !retention.is_purge {
        readers.extend(address.reader_holds(!dry_run).await?);
    }
    let Due { snapshots: due, commits, end, held_by } =
        Due::find(table, retention, &readers).await?;
    let mut expiry = Expiry { snapshots: due.len() as u64, held_by, ..Expiry::default() };
    expiry.earliest = Some(end).filter(|id| *id > 0);
    if !dry_run && !due.is_empty() {
        // The older snapshots may be all that is left of a damaged table.
        snapshots::check_latest(table, true).await?;
        match retire(address, table, (&due, &commits), end).await {
            Err(error) if fault::is_full(&error) => {
                let garbage = Garbage::find(address, table, end, &due).await?;
                (expiry.files, expiry.bytes) = garbage.amount();
                garbage.delete_files(table, progress).await?;
                retire(address, table, (&due, &commits), end).await?;
            }
            retired => retired?,
        }
    }
    if end == 0 || due.is_empty() && journal::names(address).await?.is_empty() {
        return Ok(expiry);
    }
    let unrecorded = if dry_run { &due[..] } else { &[] };
    let garbage = despite_expiry(table, || Garbage::find(address, table, end, unrecorded)).await?;
    let (files, bytes) = garbage.amount();
    (expiry.files, expiry.bytes) = (expiry.files + files, expiry.bytes + bytes);
    if !dry_run {
        // Only now, since another expiry may have moved `EARLIEST` further during the search.
        delete_snapshots(table).await?;
        garbage.delete(address, table, progress).await?;
    }
    Ok(expiry)
}

/// Records the snapshots and their jobs' last commits, and moves `EARLIEST` past them.
async fn retire(
    address: &Table,
    table: &paimon::Table,
    (snapshots, commits): (&[Roots], &[ExpiredCommit]),
    end: i64,
) -> Result<(), BoxError> {
    let records: Vec<_> = commits.iter().map(|commit| commit.write(address)).collect();
    stream::iter(records).buffer_unordered(AT_ONCE).try_collect::<()>().await?;
    journal::add_expired(address, snapshots).await?;
    address.raise_earliest(table, end).await
}

async fn count_old(table: &paimon::Table) -> paimon::Result<u64> {
    let (earliest, latest) = snapshots::span(table).await?;
    let limits = SnapshotRetention::default().limits(table.schema().options(), latest);
    let Ok(limits) = limits else { return Ok(0) };
    // A binary search for the first snapshot that stays.
    let (mut low, mut high) = (earliest, limits.first_kept);
    while low < high {
        let middle = low.midpoint(high);
        let pair =
            (snapshots::read(table, middle).await?, snapshots::read(table, middle + 1).await?);
        match pair {
            (Some(snapshot), Some(next)) if !limits.lets_go(&snapshot, &next) => high = middle,
            _ => low = middle + 1,
        }
    }
    Ok((low - earliest).cast_unsigned())
}

/// The snapshots to expire.
struct Due {
    snapshots: Vec<Roots>,
    /// Each job's last commit among them.
    commits: Vec<ExpiredCommit>,
    /// The first snapshot to keep, or 0 in an empty table.
    end: i64,
    held_by: Vec<Hold>,
}

impl Due {
    /// Each of `readers` keeps the snapshots from its position on.
    async fn find(
        table: &paimon::Table,
        retention: &SnapshotRetention,
        readers: &[(Hold, i64)],
    ) -> Result<Self, BoxError> {
        let (earliest, latest) = snapshots::span(table).await?;
        let limits = retention.limits(table.schema().options(), latest)?;
        let (mut due, mut commits, mut held_by) = (Vec::new(), HashMap::new(), Vec::new());
        let ids = earliest..=limits.first_kept.max(earliest);
        let mut found = stream::iter(ids).map(|id| snapshots::read(table, id)).buffered(AT_ONCE);
        let mut oldest: Option<paimon::spec::Snapshot> = None;
        while let Some(next) = found.try_next().await? {
            // A missing snapshot was taken by another expiry.
            let Some(next) = next else { continue };
            if let Some(snapshot) = &oldest {
                if !limits.lets_go(snapshot, &next) {
                    break;
                }
                let readers = readers.iter().filter(|(_, position)| *position <= snapshot.id());
                held_by.extend(readers.map(|(hold, _)| hold.clone()));
                if !held_by.is_empty() {
                    break;
                }
                due.push(Roots::from(snapshot));
                commits.extend(ExpiredCommit::of(snapshot).map(|it| (it.user.clone(), it)));
            }
            oldest = Some(next);
        }
        let end = oldest.map_or(earliest, |snapshot| snapshot.id());
        Ok(Self { snapshots: due, commits: commits.into_values().collect(), end, held_by })
    }
}

/// Deletes every snapshot before the one that `EARLIEST` names.
async fn delete_snapshots(table: &paimon::Table) -> paimon::Result<()> {
    let (manager, earliest) = (&table.snapshot_manager(), snapshots::earliest(table).await?);
    // Readers trust `LATEST` if the snapshot after the one that it names is missing.
    if snapshots::hint(table, "LATEST").await? < Some(earliest) {
        manager.write_latest_hint(earliest).await?;
    }
    let mut ids = manager.list_all_ids().await?;
    ids.retain(|id| *id < earliest);
    let deletions = stream::iter(ids).map(|id| manager.delete_snapshot(id));
    deletions.buffered(AT_ONCE).try_collect().await
}
