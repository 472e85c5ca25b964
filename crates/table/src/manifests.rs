//! Merges small manifests, which the `paimon` crate never does.
//!
//! Each commit adds a manifest and rewrites the list of all of them. Unmerged, commits and reads
//! would slow down for as long as a job runs.

use super::snapshots::manifests_of;
use paimon::spec::{
    BinaryRow, CommitKind, DataField, Datum, Manifest, ManifestEntry, ManifestFileMeta,
    ManifestList, Snapshot,
};

/// This many small manifests at the end of the list are merged.
const MERGE_AT: usize = 30;
const LOOK_EVERY: i64 = 16;
/// A manifest with this many entries is left alone.
const FULL: usize = 2048;
/// How often a merge is retried after a conflict before it is left to a later commit.
const TRIES: usize = 8;
const COMMIT_USER: &str = "blobflow-manifests";

/// Publishes a COMPACT snapshot that merges the manifests of snapshot `id`, if that is worth it.
pub(super) async fn merge_if_due(table: &paimon::Table, id: i64) -> paimon::Result<()> {
    // Checking reads the whole manifest list, so only some commits do it.
    if id % LOOK_EVERY != 0 {
        return Ok(());
    }
    let (io, snapshots) = (table.file_io(), table.snapshot_manager());
    let latest = snapshots.get_snapshot(id).await?;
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
        entries.extend(Manifest::read(io, &snapshots.manifest_path(manifest.file_name())).await?);
        if entries.len() >= FULL || nth + 1 == small.len() {
            let name = format!("manifest-{}-0", uuid::Uuid::new_v4());
            let path = snapshots.manifest_path(&name);
            Manifest::write(io, &path, &entries).await?;
            let size = io.get_status(&path).await?.size.cast_signed();
            list.push(describe(table, name, size, &std::mem::take(&mut entries))?);
            written.push(path);
        }
    }
    if !replace(table, latest, &old, &list).await? {
        for path in written {
            io.delete_file(&path).await?;
        }
    }
    Ok(())
}

/// Publishes a snapshot with `merged` in place of `old`, keeping the manifests that other writers
/// have added since. Returns false only if no snapshot can refer to `merged`.
async fn replace(
    table: &paimon::Table,
    mut latest: Snapshot,
    old: &[ManifestFileMeta],
    merged: &[ManifestFileMeta],
) -> paimon::Result<bool> {
    let (io, snapshots) = (table.file_io(), table.snapshot_manager());
    for _ in 0..TRIES {
        while let Some(next) = super::snapshots::read(table, latest.id() + 1).await? {
            latest = next;
        }
        let now = manifests_of(table, &latest).await?;
        let Some(added) = now.strip_prefix(old) else { break };
        let names = [(); 2].map(|()| format!("manifest-list-{}-0", uuid::Uuid::new_v4()));
        let paths = names.each_ref().map(|name| snapshots.manifest_path(name));
        ManifestList::write(io, &paths[0], &[merged, added].concat()).await?;
        ManifestList::write(io, &paths[1], &[]).await?;
        let [base, delta] = names;
        let ours = after(&latest, base, delta);
        // The conflict may be with our own snapshot, if the response to its request was lost.
        if snapshots.commit_snapshot(&ours).await?
            || snapshots.get_snapshot(ours.id()).await?.uuid() == ours.uuid()
        {
            return Ok(true);
        }
        for path in paths {
            io.delete_file(&path).await?;
        }
    }
    Ok(false)
}

fn after(latest: &Snapshot, base: String, delta: String) -> Snapshot {
    let now = std::time::UNIX_EPOCH.elapsed().unwrap_or_default().as_millis() as u64;
    Snapshot::builder()
        .version(latest.version())
        .uuid(Some(uuid::Uuid::new_v4().to_string()))
        .id(latest.id() + 1)
        .schema_id(latest.schema_id())
        .base_manifest_list(base)
        .delta_manifest_list(delta)
        .commit_user(COMMIT_USER.to_owned())
        .commit_identifier(i64::MAX)
        .commit_kind(CommitKind::COMPACT)
        .time_millis(now.max(latest.time_millis()))
        .total_record_count(latest.total_record_count())
        .delta_record_count(Some(0))
        .watermark(latest.watermark())
        .statistics(latest.statistics().map(str::to_owned))
        .next_row_id(latest.next_row_id())
        .index_manifest(latest.index_manifest().map(str::to_owned))
        .build()
}

/// Readers skip a manifest by these ranges, so they must cover every entry.
fn describe(
    table: &paimon::Table,
    name: String,
    size: i64,
    entries: &[ManifestEntry],
) -> paimon::Result<ManifestFileMeta> {
    let stats = partition_ranges(&table.schema().partition_fields(), entries)?;
    // The crate does not export the type, so it is made through its serialised form.
    let stats = serde_json::from_str(&stats.to_string()).map_err(|cause| {
        let message = "cannot describe a manifest's partitions".to_owned();
        paimon::Error::DataInvalid { message, source: Some(cause.into()) }
    })?;
    let schema = entries.iter().map(|entry| entry.file().schema_id).max().unwrap_or(0);
    let row_ids = entries
        .iter()
        .map(ManifestEntry::file)
        .map(|file| file.first_row_id.map(|first| [first, first + file.row_count - 1]));
    let row_ids = row_ids.collect::<Option<Vec<_>>>().unwrap_or_default().concat();
    Ok(ManifestFileMeta::new(name, size, entries.len() as i64, 0, stats, schema)
        .with_row_id_stats(row_ids.iter().min().copied(), row_ids.iter().max().copied()))
}

fn partition_ranges(
    fields: &[DataField],
    entries: &[ManifestEntry],
) -> paimon::Result<serde_json::Value> {
    let (mut least, mut most, mut nulls) = (Vec::new(), Vec::new(), Vec::new());
    for (at, field) in fields.iter().enumerate() {
        let mut values: Vec<Datum> = Vec::new();
        for entry in entries {
            let partition = BinaryRow::from_serialized_bytes(entry.partition())?;
            values.extend(partition.get_datum(at, field.data_type())?);
        }
        nulls.push(entries.len() - values.len());
        least.push(values.iter().reduce(|one, next| if next < one { next } else { one }).cloned());
        most.push(values.iter().reduce(|one, next| if next > one { next } else { one }).cloned());
    }
    let [least, most] = [least, most].map(|row| {
        let types = fields.iter().map(DataField::data_type);
        let row: Vec<_> = row.iter().map(Option::as_ref).zip(types).collect();
        BinaryRow::from_datums(&row).to_serialized_bytes()
    });
    Ok(serde_json::json!({"_MIN_VALUES": least, "_MAX_VALUES": most, "_NULL_COUNTS": nulls}))
}
