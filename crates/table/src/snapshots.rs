//! Reads snapshot files.

use paimon::spec::{ManifestFileMeta, ManifestList, Snapshot};

use super::address::read_if_present;

/// `None` if it has expired, or does not exist yet.
pub(super) async fn read(table: &paimon::Table, id: i64) -> paimon::Result<Option<Snapshot>> {
    let path = format!("{}/snapshot/snapshot-{id}", table.location());
    let Some(json) = read_if_present(table.file_io(), &path).await? else { return Ok(None) };
    serde_json::from_slice(&json).map_err(|cause| paimon::Error::DataInvalid {
        message: format!("{path} is not a snapshot"),
        source: Some(cause.into()),
    })
}

/// A snapshot that must exist.
pub(super) async fn expect(table: &paimon::Table, id: i64) -> paimon::Result<Snapshot> {
    read(table, id).await?.ok_or(paimon::Error::SnapshotNotExist { snapshot_id: id })
}

/// The id in the file `EARLIEST` or `LATEST`, which may be out of date.
pub(super) async fn hint(table: &paimon::Table, name: &str) -> paimon::Result<Option<i64>> {
    let path = format!("{}/snapshot/{name}", table.location());
    Ok(read_if_present(table.file_io(), &path).await?.and_then(|bytes| parse_hint(&bytes)))
}

pub(super) fn parse_hint(bytes: &[u8]) -> Option<i64> {
    str::from_utf8(bytes).ok()?.trim().parse().ok()
}

/// The ids of the earliest and the latest snapshot, or zeros.
pub(super) async fn span(table: &paimon::Table) -> paimon::Result<(i64, i64)> {
    let manager = table.snapshot_manager();
    let mut latest = manager.get_latest_snapshot_id().await?.unwrap_or(0);
    let earliest = earliest(table).await?;
    if latest < earliest {
        // That snapshot has expired since, or the hint was out of date.
        latest = manager.list_all_ids().await?.pop().unwrap_or(0).max(earliest);
    }
    Ok((earliest, latest))
}

pub(super) async fn earliest(table: &paimon::Table) -> paimon::Result<i64> {
    Ok(table.snapshot_manager().earliest_snapshot_id().await?.unwrap_or(0))
}

pub(super) async fn manifests_of(
    table: &paimon::Table,
    snapshot: &Snapshot,
) -> paimon::Result<Vec<ManifestFileMeta>> {
    let (snapshots, mut list) = (table.snapshot_manager(), Vec::new());
    for name in [snapshot.base_manifest_list(), snapshot.delta_manifest_list()] {
        list.extend(ManifestList::read(table.file_io(), &snapshots.manifest_path(name)).await?);
    }
    Ok(list)
}
