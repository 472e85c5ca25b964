//! The values that Java can parse, for the options that it reads to open, scan, commit to or expire
//! a table, and for those that blobflow reads.
//!
//! The `paimon` crate takes most values that it cannot parse for the default, where Java throws.

use std::time::Duration;

use paimon::spec::TableSchema;

use super::rules::is_among;

enum Kind {
    Flag,
    Positive,
    Size,
    Time,
    Statistics,
    OneOf(&'static str),
}

#[rustfmt::skip]
const KINDS: &[(Kind, &str)] = &[
    (Kind::Flag, "
        blob-as-descriptor blob-compaction.enabled blob-write-null-on-fetch-failure
        blob-write-null-on-missing-file blob.split-by-file-size commit.force-compact
        data-evolution.enabled deletion-vectors.bitmap64 deletion-vectors.enabled
        deletion-vectors.merge-on-read file-index.read.enabled force-lookup ignore-delete
        ignore-update-before lookup.blob-as-descriptor manifest-sort.enabled
        metadata.stats-dense-store partition.legacy-name query-auth.enabled row-tracking.enabled
        snapshot.clean-empty-directories streaming-read-overwrite table-read.sequence-number.enabled
        write-only"),
    (Kind::Positive, "
        changelog.num-retained.max changelog.num-retained.min compaction.min.file-num
        full-compaction.delta-commits manifest.merge-min-count num-levels
        num-sorted-run.compaction-trigger num-sorted-run.stop-trigger snapshot.expire.limit
        snapshot.num-retained.max snapshot.num-retained.min tag.num-retained-max
        variant.shredding.maxInferBufferRow write.batch-size"),
    (Kind::Size, "
        blob.copy-buffer-size blob.target-file-size file-index.in-manifest-threshold file.block-size
        manifest.full-compaction-threshold-size manifest.target-file-size page-size
        source.split.open-file-cost source.split.target-size target-file-size write-buffer-size"),
    (Kind::Time, "
        changelog.time-retained commit.max-retry-wait commit.min-retry-wait commit.timeout
        consumer.expiration-time continuous.discovery-interval partition.expiration-check-interval
        partition.expiration-time record-level.expire-time snapshot.time-retained
        tag.default-time-retained"),
    (Kind::Statistics, "metadata.stats-mode"),
    (Kind::OneOf("default mod hive"), "bucket-function.type"),
    (Kind::OneOf("deduplicate partial-update aggregation first-row"), "merge-engine"),
    (Kind::OneOf("ascending descending"), "sequence.field.sort-order"),
    (Kind::OneOf("sync async"), "snapshot.expire.execution-mode"),
    (Kind::OneOf("none process-time watermark batch"), "tag.automatic-creation"),
    (Kind::OneOf("daily hourly two-hours"), "tag.creation-period"),
];

const SIZE_UNITS: &str = "b bytes k kb kibibytes m mb mebibytes g gb gibibytes t tb tebibytes";
/// Each unit's names, and its length in nanoseconds. A bare number is milliseconds.
const TIME_UNITS: [(&str, u64); 7] = [
    ("d day days", 86_400_000_000_000),
    ("h hour hours", 3_600_000_000_000),
    ("m min minute minutes", 60_000_000_000),
    ("s sec secs second seconds", 1_000_000_000),
    ("ms milli millis millisecond milliseconds", 1_000_000),
    ("µs micro micros microsecond microseconds", 1000),
    ("ns nano nanos nanosecond nanoseconds", 1),
];

/// An option whose value is not of its kind.
pub(super) fn problem(table: &TableSchema) -> Option<String> {
    table.options().iter().find_map(|(key, value)| {
        let is_of_column = key.starts_with("fields.") && key.ends_with(".stats-mode");
        let name = if is_of_column { "metadata.stats-mode" } else { key };
        let (kind, _) =
            KINDS.iter().find(|(_, all)| all.split_whitespace().any(|it| it == name))?;
        (!kind.holds(value)).then(|| format!("{key}={value}: use {}", kind.describe()))
    })
}

impl Kind {
    fn holds(&self, value: &str) -> bool {
        match self {
            Self::Flag => is_among(value, "true false"),
            Self::Positive => value.trim().parse::<i32>().is_ok_and(|number| number > 0),
            Self::Size => is_amount(value, SIZE_UNITS),
            Self::Time => parse_time(value).is_some(),
            Self::Statistics => {
                let mode = value.to_ascii_lowercase();
                let length = mode.strip_prefix("truncate(").and_then(|it| it.strip_suffix(')'));
                is_among(value, "none counts full")
                    || length.is_some_and(|it| Self::Positive.holds(it))
            }
            Self::OneOf(values) => is_among(value, values),
        }
    }

    fn describe(&self) -> String {
        match self {
            Self::Flag => "true or false".into(),
            Self::Positive => "a whole number above 0".into(),
            Self::Size => "a whole number of b, kb, mb, gb or tb, as in 256mb".into(),
            Self::Time => "a whole number of ms, s, min, h or d, as in 36h".into(),
            Self::Statistics => "none, counts, full or truncate(LENGTH)".into(),
            Self::OneOf(values) => format!("one of {}", values.replace(' ', ", ")),
        }
    }
}

/// A whole number, alone or with one of `units`.
fn is_amount(value: &str, units: &str) -> bool {
    split_amount(value).is_some_and(|(_, unit)| unit.is_empty() || is_among(unit, units))
}

/// A time as Paimon writes it, such as `90 min`.
pub(crate) fn parse_time(value: &str) -> Option<Duration> {
    let (number, unit) = split_amount(value)?;
    let unit = if unit.is_empty() { "ms" } else { unit };
    let (_, nanos) = TIME_UNITS.iter().find(|(names, _)| is_among(unit, names))?;
    Some(Duration::from_nanos(number.cast_unsigned().saturating_mul(*nanos)))
}

fn split_amount(value: &str) -> Option<(i64, &str)> {
    let value = value.trim();
    let unit = value.trim_start_matches(|letter: char| letter.is_ascii_digit());
    Some((value[..value.len() - unit.len()].parse().ok()?, unit.trim()))
}
