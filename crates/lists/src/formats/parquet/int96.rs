//! Chooses the unit for INT96 timestamps, which Spark, Hive and Impala write.
//!
//! INT96 holds nanoseconds in any year. Arrow's nanoseconds reach only from 1677 to 2262, and the
//! `parquet` crate wraps other dates around without an error. So the values decide the unit.

use std::collections::HashMap;
use std::io;
use std::sync::Arc;

use arrow_schema::TimeUnit;
use parquet::arrow::ARROW_SCHEMA_META_KEY;
use parquet::basic::Type;
use parquet::column::reader::ColumnReaderImpl;
use parquet::data_type::Int96Type;
use parquet::file::metadata::{ColumnChunkMetaData, ParquetMetaData};
use parquet::file::serialized_reader::SerializedPageReader;
use tokio_util::sync::CancellationToken;

use crate::error::{check_stop, invalid};
use crate::finding::ListFile;

const STEP_ROWS: usize = 8192;

/// For each INT96 leaf of the columns `roots`, a unit that holds the first `rows` rows of a row group.
///
/// A file that records its Arrow schema needs none, since its values came from those types.
pub(super) fn units(
    file: &ListFile,
    metadata: &ParquetMetaData,
    roots: &[usize],
    group: usize,
    rows: usize,
    stop: &CancellationToken,
) -> io::Result<HashMap<usize, TimeUnit>> {
    let about = metadata.file_metadata();
    if about.key_value_metadata().into_iter().flatten().any(|it| it.key == ARROW_SCHEMA_META_KEY) {
        return Ok(HashMap::new());
    }
    let leaves = about.schema_descr().columns().iter().enumerate();
    let unit = |leaf| match metadata.row_groups().get(group) {
        Some(group) => {
            let rows = rows.min(group.num_rows().max(0) as usize);
            unit_of(file, group.column(leaf), rows, stop)
        }
        None => Ok(TimeUnit::Microsecond),
    };
    let is_read = |leaf| roots.contains(&about.schema_descr().get_column_root_idx(leaf));
    let int96 = leaves.filter(|(leaf, it)| it.physical_type() == Type::INT96 && is_read(*leaf));
    int96.map(|(leaf, _)| Ok((leaf, unit(leaf)?))).collect()
}

fn unit_of(
    file: &ListFile,
    chunk: &ColumnChunkMetaData,
    rows: usize,
    stop: &CancellationToken,
) -> io::Result<TimeUnit> {
    let pages = SerializedPageReader::new(Arc::new(file.open_chunks()?), chunk, rows, None);
    let pages = Box::new(pages.map_err(invalid)?);
    let mut column = ColumnReaderImpl::<Int96Type>::new(chunk.column_descr_ptr(), pages);
    let (mut has_nanos, mut has_far_dates) = (false, false);
    for done in (0..rows).step_by(STEP_ROWS) {
        check_stop(stop)?;
        let (mut definitions, mut repetitions, mut values) = Default::default();
        let step = STEP_ROWS.min(rows - done);
        let read =
            column.read_records(step, Some(&mut definitions), Some(&mut repetitions), &mut values);
        if read.map_err(invalid)?.0 == 0 {
            break;
        }
        for value in values {
            // Drop the nanoseconds of a date outside Arrow's range. Such dates are placeholders,
            // like 9999-12-31 23:59:59.999999999 for "never".
            match value.to_micros().checked_mul(1000) {
                Some(nanos) => has_nanos |= nanos != value.to_nanos(),
                None => has_far_dates = true,
            }
        }
    }
    if has_nanos && has_far_dates {
        return Err(invalid(format!(
            "the column {} has both nanoseconds and dates outside 1677 to 2262, which no one \
             timestamp type holds; write it in microseconds",
            chunk.column_path()
        )));
    }
    Ok(if has_nanos { TimeUnit::Nanosecond } else { TimeUnit::Microsecond })
}
