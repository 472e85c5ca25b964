//! The rows that a task has finished since its last barrier, which the table does not show yet.
//!
//! They lie in a spill file, since only an upsert that brings no bytes ever asks for them.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, Write};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;

use arrow_array::RecordBatch;
use arrow_ipc::reader::StreamReader;
use arrow_ipc::writer::StreamWriter;
use arrow_schema::ArrowError;

use crate::sink::destination::partition::Partition;

/// All methods block.
#[derive(Default)]
pub(super) struct UncommittedRows {
    file: Option<File>,
    size: u64,
    /// Where each partition's batches are, in order.
    batches: HashMap<Arc<Partition>, Vec<Range<u64>>>,
}

impl UncommittedRows {
    pub(super) fn add(
        &mut self,
        partition: Arc<Partition>,
        rows: &RecordBatch,
        dir: &Path,
    ) -> Result<(), ArrowError> {
        let mut encoder = StreamWriter::try_new(Vec::new(), rows.schema_ref())?;
        encoder.write(rows)?;
        let bytes = encoder.into_inner()?;
        let file = match &mut self.file {
            Some(file) => file,
            none => none.insert(tempfile::tempfile_in(dir)?),
        };
        file.write_all(&bytes)?;
        let start = self.size;
        self.size += bytes.len() as u64;
        self.batches.entry(partition).or_default().push(start..self.size);
        Ok(())
    }

    /// What `pick` leaves of each of the partition's batches, oldest first.
    pub(super) fn read(
        &self,
        partition: &Partition,
        pick: impl Fn(&RecordBatch) -> Result<RecordBatch, ArrowError>,
    ) -> Result<Vec<RecordBatch>, ArrowError> {
        let Some(file) = &self.file else { return Ok(Vec::new()) };
        let mut picked = Vec::new();
        for range in self.batches.get(partition).into_iter().flatten() {
            let mut bytes = vec![0; (range.end - range.start) as usize];
            file.read_exact_at(&mut bytes, range.start)?;
            for rows in StreamReader::try_new(io::Cursor::new(bytes), None)? {
                picked.push(pick(&rows?)?);
            }
        }
        Ok(picked)
    }
}
