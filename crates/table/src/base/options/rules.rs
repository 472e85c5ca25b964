//! The options that are refused, and why.

use paimon::spec::{DataType, TableSchema};

use crate::base::blob_cells;

/// Applies to each of its keys that a table sets.
pub(super) struct Rule {
    pub keys: &'static str,
    /// The values that are always allowed, in any letter case.
    values: &'static str,
    /// Whether another value is allowed in this table.
    unless: fn(&str, &TableSchema) -> bool,
    pub reason: &'static str,
}

impl Rule {
    const fn unless(self, unless: fn(&str, &TableSchema) -> bool) -> Self {
        Self { unless, ..self }
    }

    pub(super) fn allows(&self, value: &str, table: &TableSchema) -> bool {
        is_among(value, self.values) || (self.unless)(value, table)
    }
}

const fn only(keys: &'static str, values: &'static str, reason: &'static str) -> Rule {
    Rule { keys, values, unless: |_, _| false, reason }
}

const fn never(keys: &'static str, reason: &'static str) -> Rule {
    only(keys, "", reason)
}

const LEVEL_0: &str = "readers skip rows until they are compacted, and blobflow does not compact";
const NOT_WRITTEN: &str = "blobflow does not write that layout";
const NEEDS_KEY: &str = "it needs a primary key";

/// Checked for every table. Under these options, readers would skip, misread or fail to open what
/// blobflow writes.
#[rustfmt::skip]
pub(super) const WRITABLE: &[Rule] = &[
    only("deletion-vectors.enabled", "false", LEVEL_0)
        .unless(|_, table| !has_key(table) || is(table, "deletion-vectors.merge-on-read", "true")),
    only("merge-engine", "deduplicate partial-update aggregation", LEVEL_0)
        .unless(|_, table| !has_key(table)),
    only("sequence.snapshot-ordering", "false", "blobflow does not order rows by their snapshot"),
    only("pk-clustering-override", "false", "blobflow sorts rows by their primary key"),
    only("row-tracking.enabled", "false", "it cannot be combined with a primary key")
        .unless(|_, table| !has_key(table)),
    only("bucket", "-1", NEEDS_KEY).unless(|_, table| has_key(table) || !has_blob_files(table)),
    never("upsert-key", "blobflow would append rows with the same key"),
    only("type", "table materialized-table", "it has no snapshots to commit to"),
    only("branch", "main", "blobflow commits to the main branch"),
    only("manifest.format", "avro", "blobflow writes manifests as Avro"),
    only("manifest.compression", "zstd zstandard snappy deflate null none uncompressed",
        NOT_WRITTEN),
    only("file.format", "parquet orc", NOT_WRITTEN)
        .unless(|format, table| is_among(format, "mosaic") && !has_key(table)),
    never("data-file.prefix", "it would put files into another folder")
        .unless(|prefix, _| !prefix.contains('/')),
    never("data-file.external-paths data-file.path-directory blob-view-field video-frame-field",
        NOT_WRITTEN),
];

/// For new tables only. Java would refuse to open the table, or we would ignore what was asked for.
#[rustfmt::skip]
pub(super) const NEW: &[Rule] = &[
    only("file.format", "parquet", "a new table's rows are Parquet"),
    only("file.compression", "zstd snappy lz4 gzip none", "use zstd, snappy, lz4, gzip or none"),
    only("manifest.compression", "zstd snappy deflate null", "use zstd, snappy, deflate or null"),
    never("file.format.per.level file.compression.per.level",
        "blobflow writes level 0, and has no settings by level")
        .unless(|levels, _| levels.split(',').all(|level| !level.trim().starts_with("0:"))),
    only("data-file.thin-mode file.suffix.include.compression data-evolution.row-sidecar.enabled
        chain-table.enabled variant.inferShreddingSchema", "false", NOT_WRITTEN),
    never("vector.file.format vector-field variant.shreddingSchema pk-btree.index.columns
        pk-bitmap.index.columns", NOT_WRITTEN),
    only("metadata.iceberg.storage", "disabled", "blobflow writes no Iceberg metadata"),

    only("merge-engine", "deduplicate", "with a primary key and BLOBs, Java takes only deduplicate")
        .unless(|_, table| !has_key(table) || !has_blob_files(table)),
    never("bucket-key full-compaction.delta-commits", NEEDS_KEY).unless(|_, table| has_key(table)),
    never("full-compaction.delta-commits", "it cannot be combined with changelog-producer=lookup")
        .unless(|_, table| !is(table, "changelog-producer", "lookup")),
    only("streaming-read-overwrite", "false", "it needs a primary key, and no computed changelog")
        .unless(|_, table| has_key(table) && !computes_changelog(table)),
    only("clustering.incremental", "false", "it cannot be combined with BLOBs"),
    only("manifest-sort.enabled", "false", "with a primary key, it needs partitions")
        .unless(|_, table| !has_key(table) || !table.partition_keys().is_empty()),
    never("manifest-sort.partition-field", "it is no partition column")
        .unless(|name, table| table.partition_keys().iter().any(|key| key == name)),
    never("record-level.time-field", "it is no INT, BIGINT or TIMESTAMP column").unless(is_time),

    never("scan.fallback-branch scan.primary-branch", "a new table has no branches"),
    only("scan.mode log.scan", "default full latest-full latest compacted-full", FOR_ONE_READ),
    never("scan.snapshot-id scan.tag-name scan.version scan.watermark scan.timestamp
        scan.timestamp-millis log.scan.timestamp-millis scan.creation-time-millis
        scan.file-creation-time-millis incremental-between incremental-between-timestamp
        incremental-to-auto-tag", FOR_ONE_READ),
];

const FOR_ONE_READ: &str = "it is a setting for one read, and would hide rows from every reader";

/// Whether an existing table can take a new value for `key`: it governs only history, new files or
/// new fetches.
pub(super) fn may_change(key: &str) -> bool {
    const PREFIXES: &str = "snapshot.time-retained snapshot.num-retained. snapshot.expire. consumer. \
        tag. compaction. commit. manifest.target-file-size manifest.compression file.compression \
        target-file- blob.target-file-size blob-write-null-on- blob-as-descriptor lookup. \
        blobflow.fetch. blobflow.hash.";
    PREFIXES.split_whitespace().any(|prefix| key.starts_with(prefix))
}

pub(super) fn is_among(value: &str, values: &str) -> bool {
    values.split_whitespace().any(|known| known.eq_ignore_ascii_case(value))
}

/// Whether the table sets `key` to one of `values`.
pub(super) fn is(table: &TableSchema, key: &str, values: &str) -> bool {
    table.options().get(key).is_some_and(|value| is_among(value, values))
}

fn has_key(table: &TableSchema) -> bool {
    !table.primary_keys().is_empty()
}

fn computes_changelog(table: &TableSchema) -> bool {
    is(table, "changelog-producer", "lookup full-compaction")
}

/// False if every BLOB column holds only descriptors.
pub(super) fn has_blob_files(table: &TableSchema) -> bool {
    table.fields().iter().any(|field| blob_cells::has_blob_files(table, field))
}

pub(super) fn column_type<'a>(table: &'a TableSchema, name: &str) -> Option<&'a DataType> {
    table.fields().iter().find(|field| field.name() == name).map(|field| field.data_type())
}

fn is_time(name: &str, table: &TableSchema) -> bool {
    use DataType::{BigInt, Int, LocalZonedTimestamp, Timestamp};
    matches!(
        column_type(table, name),
        Some(Int(_) | BigInt(_) | Timestamp(_) | LocalZonedTimestamp(_))
    )
}
