//! What a report counts over rows, without reading a body.

use std::collections::{BTreeMap, HashMap};

use arrow_array::RecordBatch;
use arrow_array::cast::AsArray;
use arrow_schema::ArrowError;
use blobflow_blob::{BlobValue, ErrorLine};

use super::columns::Columns;
use super::histogram::Histogram;
use crate::jobs::inspect::failing_hosts::{FailingHosts, host_of, links_in, url_of};

#[derive(Default)]
pub(super) struct Counts {
    pub rows: u64,
    pub objects: u64,
    pub bytes: u64,
    pub sizes: Histogram,
    pub reasons: BTreeMap<String, u64>,
    pub links_by_host: HashMap<String, u64>,
    pub failing_hosts: FailingHosts,
}

impl Counts {
    /// Counts the rows, their links and their errors.
    pub(super) fn add_rows(
        &mut self,
        rows: &RecordBatch,
        columns: &Columns,
    ) -> Result<(), ArrowError> {
        self.rows += rows.num_rows() as u64;
        let errors = rows.column_by_name(&columns.error).and_then(|it| it.as_string_opt::<i32>());
        for line in errors.into_iter().flatten().flatten().flat_map(ErrorLine::all_in) {
            *self.reasons.entry(line.code.to_owned()).or_default() += 1;
        }
        let Some(urls) = rows.column_by_name(&columns.urls) else { return Ok(()) };
        for url in links_in(urls)?.iter().flat_map(BlobValue::elements).filter_map(url_of) {
            *self.links_by_host.entry(host_of(&url).to_owned()).or_default() += 1;
        }
        errors.map_or(Ok(()), |errors| self.failing_hosts.add(urls, errors))
    }

    pub(super) fn add_object(&mut self, size: u64) {
        self.objects += 1;
        self.bytes = self.bytes.saturating_add(size);
        self.sizes.add(size);
    }
}
