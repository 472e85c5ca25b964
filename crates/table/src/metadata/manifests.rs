//! Merges small manifests, which the `paimon` crate never does.
//!
//! Each commit adds a manifest and rewrites the list of all of them. Unmerged, commits and reads
//! would slow down for as long as a job runs.

use futures::future::BoxFuture;
use paimon::spec::{
    BinaryRow, CommitKind, Manifest, ManifestEntry, ManifestFileMeta, ManifestList, Snapshot,
};

use super::snapshots::{self, entries_of, manifests_of};
use crate::base::names::MERGER;
use crate::base::stats::Bounds;

/// This many small manifests at the end of the list are merged.
pub(crate) const MERGE_AT: usize = 30;
const LOOK_EVERY: i64 = 16;
/// A manifest with this many entries is left alone.
pub(crate) const FULL: usize = 2048;
/// How often a merge is retried after a conflict before it is left to a later commit.
const TRIES: usize = 8;

/// Publishes a COMPACT snapshot that merges the manifests of snapshot `id`, if that is worth it.
pub(crate) fn merge_if_due(table: &paimon::Table, id: i64) -> BoxFuture<'_, paimon::Result<()>> {
    Box::pin(async move {
        // Checking reads the whole manifest list, so only some commits do it.
        if id % LOOK_EVERY != 0 {
            return Ok(());
        }
        let latest = table.snapshot_manager().get_snapshot(id).await?;
        let old = manifests_of(table, &latest).await?;
        let mut list = old.clone();
        let is_small = |it: &&ManifestFileMeta| {
            it.num_added_files() < FULL as i64
                && it.num_deleted_files() == 0
                && it.extra_files().is_none()
        };
        let small = list.split_off(list.len() - list.iter().rev().take_while(is_small).count());
        if small.len() < MERGE_AT {
            return Ok(());
        }

        let (mut written, mut entries) = (Vec::new(), Vec::new());
        for (nth, manifest) in small.iter().enumerate() {
            entries.extend(entries_of(table, manifest).await?);
            if entries.len() >= FULL || nth + 1 == small.len() {
                written.push(write(table, &std::mem::take(&mut entries), &[]).await?);
            }
        }
        list.extend(written.iter().cloned());
        if !replace(table, latest, &old, &list).await? {
            delete(table, &written).await?;
        }
        Ok(())
    })
}

/// Writes one manifest. The entries in `removed` must be of the kind `Delete`.
pub(crate) async fn write(
    table: &paimon::Table,
    added: &[ManifestEntry],
    removed: &[ManifestEntry],
) -> paimon::Result<ManifestFileMeta> {
    let (name, entries) =
        (format!("manifest-{}-0", uuid::Uuid::new_v4()), [removed, added].concat());
    let (io, path) = (table.file_io(), table.snapshot_manager().manifest_path(&name));
    Manifest::write(io, &path, &entries).await?;
    let size = io.get_status(&path).await?.size.cast_signed();
    describe(table, name, size, &entries, removed.len() as i64)
}

/// Deletes manifests that no snapshot refers to.
pub(crate) async fn delete(
    table: &paimon::Table,
    manifests: &[ManifestFileMeta],
) -> paimon::Result<()> {
    for manifest in manifests {
        let path = table.snapshot_manager().manifest_path(manifest.file_name());
        table.file_io().delete_file(&path).await?;
    }
    Ok(())
}

/// Publishes a snapshot with `merged` in place of `old`, keeping the manifests that other writers
/// have added since. Returns false only if no snapshot can refer to `merged`.
pub(crate) async fn replace(
    table: &paimon::Table,
    mut latest: Snapshot,
    old: &[ManifestFileMeta],
    merged: &[ManifestFileMeta],
) -> paimon::Result<bool> {
    for _ in 0..TRIES {
        while let Some(next) = snapshots::read(table, latest.id() + 1).await? {
            latest = next;
        }
        let now = manifests_of(table, &latest).await?;
        let Some(added) = now.strip_prefix(old) else { break };
        let change = Delta::nothing(MERGER);
        if publish(table, &latest, &[merged, added].concat(), &change).await? {
            return Ok(true);
        }
    }
    Ok(false)
}

/// What a snapshot that blobflow builds itself does to the one before.
pub(crate) struct Delta<'a> {
    pub user: &'a str,
    pub kind: CommitKind,
    pub manifests: &'a [ManifestFileMeta],
    /// The rows of the added files less those of the removed ones.
    pub rows: i64,
    /// Its index manifest, if it has a new one.
    pub index: Option<&'a str>,
}

impl<'a> Delta<'a> {
    /// One that changes no file.
    pub fn nothing(user: &'a str) -> Self {
        Self { user, kind: CommitKind::COMPACT, manifests: &[], rows: 0, index: None }
    }
}

/// Publishes the snapshot after `latest`. Returns false if another writer was first.
pub(crate) async fn publish(
    table: &paimon::Table,
    latest: &Snapshot,
    base: &[ManifestFileMeta],
    delta: &Delta<'_>,
) -> paimon::Result<bool> {
    let (io, snapshots) = (table.file_io(), table.snapshot_manager());
    let names = [(); 2].map(|()| format!("manifest-list-{}-0", uuid::Uuid::new_v4()));
    let paths = names.each_ref().map(|name| snapshots.manifest_path(name));
    ManifestList::write(io, &paths[0], base).await?;
    ManifestList::write(io, &paths[1], delta.manifests).await?;
    let ours = after(latest, table.schema().id(), names, delta);
    // The conflict may be with our own snapshot, if the response to its request was lost.
    if snapshots.commit_snapshot(&ours).await?
        || snapshots.get_snapshot(ours.id()).await?.uuid() == ours.uuid()
    {
        return Ok(true);
    }
    for path in paths {
        io.delete_file(&path).await?;
    }
    Ok(false)
}

fn after(latest: &Snapshot, schema: i64, lists: [String; 2], delta: &Delta) -> Snapshot {
    let now = std::time::UNIX_EPOCH.elapsed().unwrap_or_default().as_millis() as u64;
    let [base_list, delta_list] = lists;
    Snapshot::builder()
        .version(latest.version())
        .uuid(Some(uuid::Uuid::new_v4().to_string()))
        .id(latest.id() + 1)
        .schema_id(latest.schema_id().max(schema))
        .base_manifest_list(base_list)
        .delta_manifest_list(delta_list)
        .commit_user(delta.user.to_owned())
        .commit_identifier(i64::MAX)
        .commit_kind(delta.kind.clone())
        .time_millis(now.max(latest.time_millis()))
        .total_record_count(latest.total_record_count().map(|rows| rows + delta.rows))
        .delta_record_count(Some(delta.rows))
        .watermark(latest.watermark())
        .statistics(latest.statistics().filter(|_| schema <= latest.schema_id()).map(str::to_owned))
        .next_row_id(latest.next_row_id())
        .index_manifest(delta.index.or(latest.index_manifest()).map(str::to_owned))
        .build()
}

/// Readers skip a manifest by these ranges, so they must cover every entry.
fn describe(
    table: &paimon::Table,
    name: String,
    size: i64,
    entries: &[ManifestEntry],
    removed: i64,
) -> paimon::Result<ManifestFileMeta> {
    let mut partitions = Bounds::new(table.schema().partition_fields());
    for entry in entries {
        partitions.add(|at, field| {
            BinaryRow::from_serialized_bytes(entry.partition())?.get_datum(at, field.data_type())
        })?;
    }
    let schema = entries.iter().map(|entry| entry.file().schema_id).max().unwrap_or(0);
    let row_ids = entries
        .iter()
        .map(ManifestEntry::file)
        .map(|file| file.first_row_id.map(|first| [first, first + file.row_count - 1]));
    let row_ids = row_ids.collect::<Option<Vec<_>>>().unwrap_or_default().concat();
    let added = entries.len() as i64 - removed;
    Ok(ManifestFileMeta::new(name, size, added, removed, partitions.to_stats()?, schema)
        .with_row_id_stats(row_ids.iter().min().copied(), row_ids.iter().max().copied()))
}
