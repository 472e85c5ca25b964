//! Turns records into what a draft holds.

use std::any::type_name;
use std::io::Write;
use std::sync::{Arc, LazyLock};
use std::time::{Duration, UNIX_EPOCH};

use arrow_array::RecordBatch;
use blobflow_runtime::TaskError;
use blobflow_shards::{ExportError, index};
use memchr::memmem::Finder;
use serde::Serialize;

use crate::rows::{NANOS, SECONDS};

/// The first second of the year 10000, which RFC 3339 cannot write.
const END_OF_TIME: u64 = 253_402_300_800;

pub(super) enum Encoded {
    /// JSON Lines, each with its line feed.
    Lines(Vec<u8>),
    /// Rows for Parquet.
    Batches(Vec<RecordBatch>),
}

pub(super) type Encode<T> = Arc<dyn Fn(Vec<T>) -> Result<Encoded, TaskError> + Send + Sync>;

pub(super) fn lines_of_values<T: Serialize>(values: &[T]) -> Result<Encoded, TaskError> {
    let mut lines = Vec::new();
    for value in values {
        let start = lines.len();
        serde_json::to_writer(&mut lines, value).map_err(|why| {
            let name = type_name::<T>();
            ExportError::Refused(format!(
                "cannot write a `{name}` as JSON: {why}; convert it first"
            ))
        })?;
        // A `RawValue` keeps its line breaks, which JSON allows only where a space does as well.
        if memchr::memchr2(b'\n', b'\r', &lines[start..]).is_some() {
            lines[start..].iter_mut().filter(|it| b"\n\r".contains(it)).for_each(|it| *it = b' ');
        }
        lines.push(b'\n');
    }
    Ok(Encoded::Lines(with_times_as_text(lines)?))
}

pub(super) fn lines_of_batches(batches: &[RecordBatch]) -> Result<Encoded, TaskError> {
    let mut lines = Vec::new();
    for rows in batches.iter().filter(|it| it.num_rows() > 0) {
        expect_columns(rows)?;
        lines.extend_from_slice(&index::json_lines(&Vec::from_iter(index::columns_of(rows)))?);
    }
    Ok(Encoded::Lines(lines))
}

/// Rows without a column would vanish from either format.
pub(super) fn expect_columns(rows: &RecordBatch) -> Result<(), ExportError> {
    match rows.num_columns() {
        0 => Err(ExportError::Refused("the rows have no column; give them at least one".into())),
        _ => Ok(()),
    }
}

/// Replaces each object that serde makes of a `SystemTime`. No string can look like one, because
/// the quotes in a string are escaped.
fn with_times_as_text(json: Vec<u8>) -> Result<Vec<u8>, TaskError> {
    static START: LazyLock<Finder> =
        LazyLock::new(|| Finder::new(&format!("{{\"{SECONDS}\":")).into_owned());
    let (mut text, mut copied) = (Vec::new(), 0);
    for start in START.find_iter(&json) {
        let Some((time, rest)) = time_at(&json[start + START.needle().len()..]) else { continue };
        if time.as_secs() >= END_OF_TIME {
            return Err(ExportError::Refused(format!(
                "a time is {} s after 1970, and RFC 3339 ends with the year 9999; write it as a number",
                time.as_secs()
            ))
            .into());
        }
        text.extend_from_slice(&json[copied..start]);
        write!(text, "\"{}\"", humantime::format_rfc3339(UNIX_EPOCH + time))?;
        copied = json.len() - rest.len();
    }
    if copied == 0 {
        return Ok(json);
    }
    text.extend_from_slice(&json[copied..]);
    Ok(text)
}

/// Reads a `SystemTime` from its seconds on, and also gives what follows it.
fn time_at(json: &[u8]) -> Option<(Duration, &[u8])> {
    let (seconds, rest) = number_at(json)?;
    let rest = rest.strip_prefix(b",\"")?.strip_prefix(NANOS.as_bytes())?.strip_prefix(b"\":")?;
    let (nanos, rest) = number_at(rest).filter(|it| it.0 < 1_000_000_000)?;
    Some((Duration::new(seconds, nanos as u32), rest.strip_prefix(b"}")?))
}

fn number_at(json: &[u8]) -> Option<(u64, &[u8])> {
    let (digits, rest) = json.split_at(json.iter().position(|it| !it.is_ascii_digit())?);
    Some((str::from_utf8(digits).ok()?.parse().ok()?, rest))
}
