//! Keeps rows so that any of them can be taken by its number, in memory or else on disk.

use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use arrow_array::RecordBatch;
use arrow_schema::{ArrowError, SchemaRef};
use arrow_select::interleave::interleave_record_batch;

use crate::codec::Codec;

const BUFFER: usize = 256 << 10;

/// Every method may block. A fault of the disk is an [`ArrowError::IoError`].
pub struct RowStore {
    schema: SchemaRef,
    memory: u64,
    folder: PathBuf,
    /// Each batch in memory, after the number of its first row.
    batches: Vec<(u64, RecordBatch)>,
    rows: u64,
    bytes: u64,
    spill: Option<Spill>,
}

/// Two unnamed files: the encoded rows, and where each of them starts.
struct Spill {
    codec: Codec,
    values: BufWriter<File>,
    offsets: BufWriter<File>,
    end: u64,
}

impl RowStore {
    /// Once its rows take more than `memory` bytes, they all move to `folder`.
    pub fn new(schema: SchemaRef, memory: u64, folder: PathBuf) -> Self {
        Self { schema, memory, folder, batches: Vec::new(), rows: 0, bytes: 0, spill: None }
    }

    /// How many rows it has.
    pub fn rows(&self) -> u64 {
        self.rows
    }

    /// About how many bytes a row takes.
    pub fn row_weight(&self) -> u64 {
        self.spill.as_ref().map_or(self.bytes, |spill| spill.end) / self.rows.max(1)
    }

    /// Whether its rows are on disk.
    pub fn is_spilled(&self) -> bool {
        self.spill.is_some()
    }

    /// Adds rows at the end.
    pub fn push(&mut self, rows: RecordBatch) -> Result<(), ArrowError> {
        if rows.num_rows() == 0 {
            return Ok(());
        }
        let first = self.rows;
        self.rows += rows.num_rows() as u64;
        self.bytes += rows.get_array_memory_size() as u64;
        self.batches.push((first, rows));
        if self.bytes <= self.memory {
            return Ok(());
        }
        let spill = match &mut self.spill {
            Some(spill) => spill,
            none => none.insert(Spill::new(&self.schema, &self.folder)?),
        };
        self.batches.drain(..).try_for_each(|(_, rows)| spill.push(&rows))
    }

    /// The rows with these numbers, in this order.
    pub fn take(&mut self, numbers: &[u64]) -> Result<RecordBatch, ArrowError> {
        if numbers.is_empty() {
            return Ok(RecordBatch::new_empty(self.schema.clone()));
        }
        if let Some(spill) = &mut self.spill {
            return RecordBatch::try_new(self.schema.clone(), spill.take(numbers)?);
        }
        // Only the batches in use are passed on, since each costs the kernel time.
        let mut used: Vec<&RecordBatch> = Vec::new();
        let locate = |number: &u64| {
            let (first, batch) =
                &self.batches[self.batches.partition_point(|it| it.0 <= *number) - 1];
            if used.last().is_none_or(|last| !std::ptr::eq(*last, batch)) {
                used.push(batch);
            }
            (used.len() - 1, (number - first) as usize)
        };
        let places: Vec<_> = numbers.iter().map(locate).collect();
        interleave_record_batch(&used, &places)
    }
}

impl Spill {
    fn new(schema: &SchemaRef, folder: &PathBuf) -> Result<Self, ArrowError> {
        let file =
            || io::Result::Ok(BufWriter::with_capacity(BUFFER, tempfile::tempfile_in(folder)?));
        let codec = Codec::new(schema, (0..schema.fields().len()).collect())?;
        let mut spill = Self { codec, values: file()?, offsets: file()?, end: 0 };
        spill.offsets.write_all(&spill.end.to_le_bytes())?;
        Ok(spill)
    }

    fn push(&mut self, rows: &RecordBatch) -> Result<(), ArrowError> {
        for row in &self.codec.encode(rows.columns())? {
            self.end += row.data().len() as u64;
            self.values.write_all(row.data())?;
            self.offsets.write_all(&self.end.to_le_bytes())?;
        }
        Ok(())
    }

    fn take(&mut self, numbers: &[u64]) -> Result<Vec<arrow_array::ArrayRef>, ArrowError> {
        self.values.flush()?;
        self.offsets.flush()?;
        let (mut bytes, mut ranges, mut offsets) = (Vec::new(), Vec::new(), Vec::new());
        for run in numbers.chunk_by(|one, next| one + 1 == *next) {
            offsets.resize(run.len() + 1, [0; 8]);
            self.offsets.get_ref().read_exact_at(offsets.as_flattened_mut(), 8 * run[0])?;
            let (first, start) = (u64::from_le_bytes(offsets[0]), bytes.len());
            let at = |nth: usize| start + (u64::from_le_bytes(offsets[nth]) - first) as usize;
            ranges.extend((0..run.len()).map(|nth| at(nth)..at(nth + 1)));
            bytes.resize(at(run.len()), 0);
            self.values.get_ref().read_exact_at(&mut bytes[start..], first)?;
        }
        self.codec.decode(ranges.into_iter().map(|range| &bytes[range]))
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use arrow_array::builder::{Int64Builder, MapBuilder, StringBuilder};
    use arrow_array::{ArrayRef, StringArray, UInt64Array};
    use arrow_select::take::take_record_batch;

    use super::*;

    #[test]
    fn it_gives_the_same_rows_from_memory_and_from_disk() {
        let mut maps = MapBuilder::new(None, StringBuilder::new(), Int64Builder::new());
        for n in 0..100 {
            maps.keys().append_value("n");
            maps.values().append_value(n);
            maps.append(true).unwrap();
        }
        let texts: StringArray = (0..100).map(|n| (n % 7 > 0).then(|| "x".repeat(n))).collect();
        let columns = [("text", Arc::new(texts) as ArrayRef), ("map", Arc::new(maps.finish()))];
        let (all, folder) =
            (RecordBatch::try_from_iter(columns).unwrap(), tempfile::tempdir().unwrap());
        let wanted = [99, 0, 49, 50, 51, 7, 7, 24];
        let half = 2 * all.get_array_memory_size() as u64;
        for (memory, is_spilled) in [(u64::MAX, false), (half, true), (0, true)] {
            let mut store = RowStore::new(all.schema(), memory, folder.path().into());
            (0..4).for_each(|nth| store.push(all.slice(25 * nth, 25)).unwrap());
            let expected = take_record_batch(&all, &UInt64Array::from(wanted.to_vec())).unwrap();
            assert_eq!((store.take(&wanted).unwrap(), store.is_spilled()), (expected, is_spilled));
        }
    }
}
