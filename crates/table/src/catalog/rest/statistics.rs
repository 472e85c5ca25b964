//! What a snapshot changes in each partition. The catalog adds these figures up, and lists a table's
//! partitions from them.

use std::collections::{BTreeMap, HashMap};

use arrow_array::temporal_conversions::date32_to_datetime;
use paimon::spec::{
    BinaryRow, Datum, ManifestEntry, ManifestList, PartitionStatistics, Snapshot, TableSchema,
    is_java_whitespace_only,
};

use crate::metadata::snapshots::{entries_of, sign};

pub(super) async fn of_changes(
    table: &paimon::Table,
    snapshot: &Snapshot,
) -> paimon::Result<Vec<PartitionStatistics>> {
    let (io, snapshots) = (table.file_io(), table.snapshot_manager());
    let mut by_partition = BTreeMap::<Vec<u8>, Vec<ManifestEntry>>::new();
    let list = snapshots.manifest_path(snapshot.delta_manifest_list());
    for manifest in ManifestList::read(io, &list).await? {
        for entry in entries_of(table, &manifest).await? {
            by_partition.entry(entry.partition().to_vec()).or_default().push(entry);
        }
    }
    let add_up = |(partition, entries): (&Vec<u8>, &Vec<ManifestEntry>)| {
        let times = entries.iter().filter_map(|entry| entry.file().creation_time);
        Ok(PartitionStatistics {
            spec: spec(table.schema(), partition)?,
            record_count: entries.iter().map(|it| sign(it) * it.file().row_count).sum(),
            file_size_in_bytes: entries.iter().map(|it| sign(it) * it.file().file_size).sum(),
            file_count: entries.iter().map(sign).sum(),
            last_file_creation_time: times.max().map_or(0, |time| time.timestamp_millis()),
            total_buckets: entries.last().map_or(-1, ManifestEntry::total_buckets),
        })
    };
    by_partition.iter().map(add_up).collect()
}

/// Each partition column's value, as it appears in the name of the partition's folder before
/// escaping.
fn spec(schema: &TableSchema, partition: &[u8]) -> paimon::Result<HashMap<String, String>> {
    let (options, mut spec) = (schema.core_options(), HashMap::new());
    for (at, field) in schema.partition_fields().iter().enumerate() {
        let value =
            BinaryRow::from_serialized_bytes(partition)?.get_datum(at, field.data_type())?;
        let text = value.and_then(|value| match value {
            Datum::String(text) => Some(text).filter(|text| !is_java_whitespace_only(text)),
            Datum::Date(days) if options.legacy_partition_name() => Some(days.to_string()),
            Datum::Date(days) => date32_to_datetime(days).map(|time| time.date().to_string()),
            other => Some(other.to_string()),
        });
        let text = text.unwrap_or_else(|| options.partition_default_name().to_owned());
        spec.insert(field.name().to_owned(), text);
    }
    Ok(spec)
}
