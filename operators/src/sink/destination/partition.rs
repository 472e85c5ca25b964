//! Works out a row's partition: its folder, and when its time span ends.

use std::fmt::Write;
use std::sync::Arc;

use arrow_array::cast::AsArray;
use arrow_array::types::Date32Type;
use arrow_array::{Array, RecordBatch};
use arrow_cast::display::array_value_to_string;
use arrow_schema::Schema;
use blobflow_columns::column::{self, ColumnError};
use blobflow_runtime::TaskError;
use jiff::tz::TimeZone;
use paimon::spec::is_java_whitespace_only;

use crate::setting::TIME_UNIT;
use crate::sink::base::retention::{Retention, TimeUnit, zone_named};
use crate::sink::plan::WritePlan;

/// The longest name that file systems take.
const LONGEST_FOLDER_NAME: usize = 255;

/// A partition of the table. An unpartitioned table has one, with no values.
#[derive(Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) struct Partition {
    /// `KEY=VALUE/` for each column, below the table's folder.
    pub path: String,
    /// NULL and blank text share a path, and are still different partitions.
    values: Vec<Option<String>>,
    /// The Unix time at which its time span ends, if it can expire.
    pub end: Option<i64>,
}

pub(crate) struct Namer {
    plan: Arc<WritePlan>,
    /// The time column's index among the partition columns, with its unit and zone.
    time: Option<(usize, TimeUnit, TimeZone)>,
    has_warned: bool,
}

impl Namer {
    pub(crate) fn new(
        plan: Arc<WritePlan>,
        retention: Option<&Retention>,
        zone: &str,
    ) -> Result<Self, TaskError> {
        let mut time = None;
        if let Some(retention) = retention {
            let columns: Schema = plan.working.project(&plan.partition_columns)?;
            let at = retention.column.as_ref().map_or(Ok(0), |name| {
                let absent = || ColumnError::new(name, "it is no partition column");
                column::position(&columns, name).ok_or_else(absent)
            })?;
            time = Some((at, retention.unit, zone_named(zone)?));
        }
        Ok(Self { plan, time, has_warned: false })
    }

    pub(crate) fn partition_of(
        &mut self,
        rows: &RecordBatch,
        row: usize,
    ) -> Result<Partition, TaskError> {
        let options = self.plan.table.schema().core_options();
        let mut partition = Partition::default();
        for &at in &self.plan.partition_columns {
            let (name, column) = (self.plan.working.field(at).name(), rows.column(at));
            let value =
                column.is_valid(row).then(|| array_value_to_string(column, row)).transpose()?;
            let shown = match (&value, column.as_primitive_opt::<Date32Type>()) {
                (Some(_), Some(days)) if options.legacy_partition_name() => {
                    &days.value(row).to_string()
                }
                (Some(text), _) if !is_java_whitespace_only(text) => text,
                _ => options.partition_default_name(),
            };
            let folder = format!("{}={}", escape(name), escape(shown));
            if folder.len() > LONGEST_FOLDER_NAME {
                let problem = format!("\"{shown:.40}…\" is too long for a partition's folder name");
                return Err(ColumnError::new(name, problem).into());
            }
            partition.path += &(folder + "/");
            partition.values.push(value);
        }
        if let Some((at, unit, zone)) = &self.time
            && let Some(value) = &partition.values[*at]
        {
            partition.end = unit.end(value, zone);
            if partition.end.is_none() && !std::mem::replace(&mut self.has_warned, true) {
                tracing::warn!(
                    value,
                    ?unit,
                    "a partition that is no time never retires; check {TIME_UNIT}"
                );
            }
        }
        Ok(partition)
    }
}

/// Escapes a name as Paimon does, so that no path separator is left.
fn escape(text: &str) -> String {
    text.chars().fold(String::new(), |mut escaped, letter| {
        if letter.is_ascii_control() || "\"#%'*/:=?\\{}[]^".contains(letter) {
            let _ = write!(escaped, "%{:02X}", u32::from(letter));
        } else {
            escaped.push(letter);
        }
        escaped
    })
}
