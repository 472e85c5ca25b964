//! Reads snapshots, their manifest lists and their manifests, and notices one that is cut short.
//!
//! An Avro file that is cut between two blocks is a valid, shorter one. Those that we write have a
//! [`seal`]. Any other is checked against what the file above it says.

use futures::future::BoxFuture;
use futures::{Stream, StreamExt, TryStreamExt, stream};
use paimon::spec::{FileKind, Manifest, ManifestEntry, ManifestFileMeta, ManifestList, Snapshot};

use crate::base::fault::damaged;
use crate::base::io::{AT_ONCE, read_if_present};
use crate::base::names::MERGER;
use crate::base::seal;

/// A full block of a manifest list, of 16,000 bytes or more, has at least this many manifests.
const FULL_BLOCK: usize = 8;
/// How often a read starts again because an expiry took its files away.
const EXPIRY_TRIES: usize = 20;

/// `None` if it has expired, or does not exist yet.
pub(crate) async fn read(table: &paimon::Table, id: i64) -> paimon::Result<Option<Snapshot>> {
    let path = format!("{}/snapshot/snapshot-{id}", table.location());
    let Some(json) = read_if_present(table.file_io(), &path).await? else { return Ok(None) };
    serde_json::from_slice(&json).map_err(|cause| paimon::Error::DataInvalid {
        message: format!("{path} is not a snapshot"),
        source: Some(cause.into()),
    })
}

/// A snapshot that must exist.
pub(crate) async fn expect(table: &paimon::Table, id: i64) -> paimon::Result<Snapshot> {
    read(table, id).await?.ok_or(paimon::Error::SnapshotNotExist { snapshot_id: id })
}

/// The id in the file `EARLIEST` or `LATEST`, which may be out of date.
pub(crate) async fn hint(table: &paimon::Table, name: &str) -> paimon::Result<Option<i64>> {
    let path = format!("{}/snapshot/{name}", table.location());
    Ok(read_if_present(table.file_io(), &path).await?.and_then(|bytes| parse_hint(&bytes)))
}

pub(crate) fn parse_hint(bytes: &[u8]) -> Option<i64> {
    str::from_utf8(bytes).ok()?.trim().parse().ok()
}

/// The ids of the earliest and the latest snapshot, or zeros.
pub(crate) async fn span(table: &paimon::Table) -> paimon::Result<(i64, i64)> {
    let mut latest = latest_id(table).await?;
    let earliest = earliest(table).await?;
    if latest < earliest {
        // That snapshot has expired since, or the hint was out of date.
        latest = table.snapshot_manager().list_all_ids().await?.pop().unwrap_or(0).max(earliest);
    }
    Ok((earliest, latest))
}

pub(crate) fn earliest(table: &paimon::Table) -> BoxFuture<'_, paimon::Result<i64>> {
    Box::pin(async move { Ok(table.snapshot_manager().earliest_snapshot_id().await?.unwrap_or(0)) })
}

/// `None` if the table has no snapshot.
pub(crate) fn latest(table: &paimon::Table) -> BoxFuture<'_, paimon::Result<Option<Snapshot>>> {
    Box::pin(async move { table.snapshot_manager().get_latest_snapshot().await })
}

/// Its id, or 0.
pub(crate) fn latest_id(table: &paimon::Table) -> BoxFuture<'_, paimon::Result<i64>> {
    let snapshots = table.snapshot_manager();
    Box::pin(async move { Ok(snapshots.get_latest_snapshot_id().await?.unwrap_or(0)) })
}

/// All manifests of a snapshot.
pub(crate) async fn manifests_of(
    table: &paimon::Table,
    snapshot: &Snapshot,
) -> paimon::Result<Vec<ManifestFileMeta>> {
    if snapshot.schema_id() > table.schema().id() {
        // Either the table was altered since it was opened, or its latest schema is lost.
        table.schema_manager().schema(snapshot.schema_id()).await?;
    }
    let base = list_of(table, snapshot, false).await?;
    Ok([base, delta_of(table, snapshot).await?].concat())
}

/// The manifests that a snapshot added.
pub(crate) async fn delta_of(
    table: &paimon::Table,
    snapshot: &Snapshot,
) -> paimon::Result<Vec<ManifestFileMeta>> {
    list_of(table, snapshot, true).await
}

fn list_of<'a>(
    table: &'a paimon::Table,
    snapshot: &'a Snapshot,
    is_delta: bool,
) -> BoxFuture<'a, paimon::Result<Vec<ManifestFileMeta>>> {
    Box::pin(async move {
        let (total, delta) = (snapshot.total_record_count(), snapshot.delta_record_count());
        let (name, size_key, rows) = match is_delta {
            true => (snapshot.delta_manifest_list(), "deltaManifestListSize", delta),
            false => {
                let rows = total.zip(delta).map(|(total, delta)| total.saturating_sub(delta));
                (snapshot.base_manifest_list(), "baseManifestListSize", rows)
            }
        };
        let (io, snapshots) = (table.file_io(), table.snapshot_manager());
        let path = snapshots.manifest_path(name);
        let list = ManifestList::read(io, &path).await.map_err(naming(name))?;
        if (1..FULL_BLOCK).contains(&list.len()) {
            return Ok(list);
        }
        let bytes = io.new_input(&path)?.read().await?;
        if seal::is_sealed(&bytes) {
            return Ok(list);
        }
        // Other engines record the list's size, which the crate drops.
        let json = read_if_present(io, &snapshots.snapshot_path(snapshot.id())).await?;
        let json: serde_json::Value =
            serde_json::from_slice(&json.unwrap_or_default()).unwrap_or_default();
        let is_same = json["deltaManifestList"] == snapshot.delta_manifest_list();
        let is_whole = match json[size_key].as_u64().filter(|_| is_same) {
            Some(size) => size <= bytes.len() as u64,
            // A rewrite changes files, and may leave the number of rows as it was.
            None if is_delta && list.is_empty() && is_rewrite(snapshot) => false,
            None => {
                let signed = |it: &ManifestEntry| it.file().row_count * sign(it);
                let add = |sum: i64, some: Vec<_>| {
                    std::future::ready(Ok(sum + some.iter().map(signed).sum::<i64>()))
                };
                let found = entries_in(table, list.clone()).try_fold(0, add).await?;
                rows.is_none_or(|rows| rows == found)
            }
        };
        is_whole.then_some(list).ok_or_else(|| damage(name))
    })
}

fn is_rewrite(snapshot: &Snapshot) -> bool {
    snapshot.commit_user().starts_with("blobflow-") && snapshot.commit_user() != MERGER
}

/// The entries of a manifest.
pub(crate) fn entries_of<'a>(
    table: &'a paimon::Table,
    manifest: &'a ManifestFileMeta,
) -> BoxFuture<'a, paimon::Result<Vec<ManifestEntry>>> {
    Box::pin(async move {
        let name = manifest.file_name();
        let entries =
            Manifest::read(table.file_io(), &table.snapshot_manager().manifest_path(name)).await;
        let entries = entries.map_err(naming(name))?;
        let listed = manifest.num_added_files().saturating_add(manifest.num_deleted_files());
        if (entries.len() as i64) < listed { Err(damage(name)) } else { Ok(entries) }
    })
}

/// A snapshot's deletion vectors and other indexes.
pub(crate) async fn indexes_of(
    table: &paimon::Table,
    snapshot: &Snapshot,
) -> paimon::Result<Vec<paimon::spec::IndexManifestEntry>> {
    let Some(name) = snapshot.index_manifest() else { return Ok(Vec::new()) };
    let path = table.snapshot_manager().manifest_path(name);
    let read = paimon::spec::IndexManifest::read(table.file_io(), &path).await;
    let mut entries = read.map_err(naming(name))?;
    entries.retain(|entry| entry.kind == paimon::spec::FileKind::Add);
    Ok(entries)
}

pub(crate) fn is_addition(entry: &ManifestEntry) -> bool {
    // The crate does not export an entry's kind.
    entry.clone().with_kind(FileKind::Add) == *entry
}

/// 1 for an added file, and -1 for a removed one.
pub(crate) fn sign(entry: &ManifestEntry) -> i64 {
    if is_addition(entry) { 1 } else { -1 }
}

/// The entries of each manifest, in order.
pub(crate) fn entries_in(
    table: &paimon::Table,
    manifests: Vec<ManifestFileMeta>,
) -> impl Stream<Item = paimon::Result<Vec<ManifestEntry>>> + Send + Unpin {
    let read = move |manifest| async move { entries_of(table, &manifest).await };
    // Fewer than usual, because each can hold thousands of entries.
    stream::iter(manifests).map(read).buffered(AT_ONCE / 2).boxed()
}

/// Fails unless the `paimon` crate, which checks nothing, will find this snapshot's manifests whole.
pub(crate) async fn check(table: &paimon::Table, snapshot: &Snapshot) -> paimon::Result<()> {
    let manifests = manifests_of(table, snapshot).await?;
    entries_in(table, manifests).map_ok(drop).try_collect().await
}

/// Checks the latest snapshot's lists, and with `manifests` those too, before something builds on it.
pub(crate) async fn check_latest(table: &paimon::Table, manifests: bool) -> paimon::Result<()> {
    let check = || async move {
        match latest(table).await? {
            Some(latest) if manifests => check(table, &latest).await,
            Some(latest) => manifests_of(table, &latest).await.map(drop),
            None => Ok(()),
        }
    };
    despite_expiry(table, check).await
}

fn damage(name: &str) -> paimon::Error {
    paimon::Error::DataInvalid {
        message: damaged(&format!("manifest/{name}")).to_string(),
        source: None,
    }
}

/// Takes any failure but the storage's for damage to the file `name` in `manifest/`.
pub(crate) fn naming(name: &str) -> impl Fn(paimon::Error) -> paimon::Error {
    move |error| match error {
        paimon::Error::IoUnexpected { .. } | paimon::Error::ConfigInvalid { .. } => error,
        _ => damage(name),
    }
}

/// Tells whether a read that failed is worth another try, because snapshots expired while it ran.
pub(crate) struct ExpiryWatch<'a> {
    table: &'a paimon::Table,
    earliest: Option<i64>,
    tries: usize,
}

impl<'a> ExpiryWatch<'a> {
    /// Call it before the read starts.
    pub async fn start(table: &'a paimon::Table) -> Self {
        Self { table, earliest: earliest(table).await.ok(), tries: 0 }
    }

    /// Call it after each failure.
    pub async fn should_retry(&mut self) -> bool {
        let now = earliest(self.table).await.ok();
        self.tries += 1;
        std::mem::replace(&mut self.earliest, now) < now && self.tries < EXPIRY_TRIES
    }
}

/// Runs `read` again for as long as it fails while snapshots expire.
pub(crate) async fn despite_expiry<T, E, F: Future<Output = Result<T, E>>>(
    table: &paimon::Table,
    read: impl Fn() -> F,
) -> Result<T, E> {
    let mut watch = ExpiryWatch::start(table).await;
    loop {
        match Box::pin(read()).await {
            Err(_) if watch.should_retry().await => {}
            read => return read,
        }
    }
}
