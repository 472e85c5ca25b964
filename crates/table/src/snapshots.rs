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
