//! Merges small manifests, which the `paimon` crate never does.
//!
//! Each commit adds a manifest and rewrites the list of all of them. Unmerged, commits and reads
//! would slow down for as long as a job runs.

use paimon::spec::{
    BinaryRow, CommitKind, DataField, Datum, Manifest, ManifestEntry, ManifestFileMeta,
    ManifestList, Snapshot,
};

/// This many small manifests at the end of the list are merged.
const MERGE_AT: usize = 30;
const LOOK_EVERY: i64 = 16;
/// A manifest with this many entries is left alone.
const FULL: usize = 2048;
const COMMIT_USER: &str = "blobflow-manifests";

/// Publishes a COMPACT snapshot with the same files as snapshot `id`, if that is worth it and `id`
/// is still the latest.
pub(super) async fn merge_if_due(table: &paimon::Table, id: i64) -> paimon::Result<()> {
    // Looking reads the whole list again, so not every commit does.
    if id % LOOK_EVERY != 0 {
        return Ok(());
    }
    let (io, snapshots) = (table.file_io(), table.snapshot_manager());
    let latest = snapshots.get_snapshot(id).await?;
    let mut list = Vec::new();
    for name in [latest.base_manifest_list(), latest.delta_manifest_list()] {
        list.extend(ManifestList::read(io, &snapshots.manifest_path(name)).await?);
    }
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
    let mut new_file = |kind: &str| {
        let name = format!("{kind}-{}-0", uuid::Uuid::new_v4());
        written.push(snapshots.manifest_path(&name));
        (snapshots.manifest_path(&name), name)
    };
    for (nth, manifest) in small.iter().enumerate() {
        entries.extend(Manifest::read(io, &snapshots.manifest_path(manifest.file_name())).await?);
        if entries.len() >= FULL || nth + 1 == small.len() {
            let (path, name) = new_file("manifest");
            Manifest::write(io, &path, &entries).await?;
            let size = io.get_status(&path).await?.size.cast_signed();
            list.push(describe(table, name, size, &std::mem::take(&mut entries))?);
        }
    }
    let (base, delta) = (new_file("manifest-list"), new_file("manifest-list"));
    ManifestList::write(io, &base.0, &list).await?;
    ManifestList::write(io, &delta.0, &[]).await?;
    if !snapshots.commit_snapshot(&after(&latest, base.1, delta.1)).await? {
        for path in written {
            io.delete_file(&path).await?;
        }
    }
    Ok(())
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
