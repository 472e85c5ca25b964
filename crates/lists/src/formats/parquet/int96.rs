//! Chooses the unit for INT96 timestamps, which Spark, Hive and Impala write.
//!
//! INT96 holds nanoseconds in any year. Arrow's nanoseconds reach only from 1677 to 2262, and the
//! `parquet` crate wraps other dates around without an error. So the values decide the unit.

use std::collections::HashMap;
use std::io;
use std::sync::Arc;

use arrow_schema::{DataType, Schema, TimeUnit};
use parquet::arrow::ARROW_SCHEMA_META_KEY;
use parquet::basic::Type;
use parquet::column::reader::ColumnReaderImpl;
use parquet::data_type::Int96Type;
use parquet::file::metadata::ColumnChunkMetaData;
use parquet::file::serialized_reader::SerializedPageReader;

use super::ParquetList;
use super::types::map_leaves;
use crate::error::{check_stop, invalid};

const STEP_ROWS: usize = 8192;

impl ParquetList {
    /// The file's types, with units that hold the first `rows` INT96 timestamps of a row group.
    pub(super) fn schema_of_group(&self, index: usize, rows: usize) -> io::Result<Schema> {
        let (metadata, mut units) = (self.metadata.metadata(), HashMap::new());
        // A file that records its Arrow schema needs none, since its values came from those types.
        let mut about = metadata.file_metadata().key_value_metadata().into_iter().flatten();
        let is_typed = about.any(|it| it.key == ARROW_SCHEMA_META_KEY);
        for (leaf, column) in self.metadata.parquet_schema().columns().iter().enumerate() {
            if !is_typed && column.physical_type() == Type::INT96 && self.reads_leaf(leaf) {
                let unit = metadata.row_groups().get(index).map(|group| {
                    self.unit_of(group.column(leaf), rows.min(group.num_rows().max(0) as usize))
                });
                units.insert(leaf, unit.transpose()?.unwrap_or(TimeUnit::Microsecond));
            }
        }
        Ok(map_leaves(self.metadata.schema(), |leaf, data_type| match units.get(&leaf) {
            Some(unit) => DataType::Timestamp(*unit, None),
            None => data_type.clone(),
        }))
    }

    fn unit_of(&self, chunk: &ColumnChunkMetaData, rows: usize) -> io::Result<TimeUnit> {
        let pages =
            SerializedPageReader::new(Arc::new(self.file.open_chunks()?), chunk, rows, None);
        let pages = Box::new(pages.map_err(invalid)?);
        let mut column = ColumnReaderImpl::<Int96Type>::new(chunk.column_descr_ptr(), pages);
        let (mut has_nanos, mut has_far_dates) = (false, false);
        for done in (0..rows).step_by(STEP_ROWS) {
            check_stop(&self.stop)?;
            let (mut definitions, mut repetitions, mut values) = Default::default();
            let step = STEP_ROWS.min(rows - done);
            let read = column.read_records(
                step,
                Some(&mut definitions),
                Some(&mut repetitions),
                &mut values,
            );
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
}
