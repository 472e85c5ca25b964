//! Reads this shard's rows of a Parquet file, a page at a time.

use std::io;
use std::ops::Range;

use arrow_array::ArrayRef;
use arrow_schema::Field;
use parquet::arrow::arrow_reader::{
    ArrowReaderMetadata, ArrowReaderOptions, ParquetRecordBatchReader,
    ParquetRecordBatchReaderBuilder,
};
use parquet::file::metadata::RowGroupMetaData;
use tokio_util::sync::CancellationToken;

use super::error::invalid;
use super::shard::Shard;
use super::storage::ListFile;
use super::{BATCH_BYTES, BATCH_ROWS};

pub(super) struct ParquetList {
    /// How many rows of the share lie behind.
    pub records: u64,
    file: ListFile,
    metadata: ArrowReaderMetadata,
    footer: Range<u64>,
    /// The first row of each row group, and the number of rows.
    edges: Vec<u64>,
    share: Range<u64>,
    group: Option<ParquetRecordBatchReader>,
}

impl ParquetList {
    pub fn open(file: &ListFile, shard: Shard, stop: &CancellationToken) -> io::Result<Self> {
        let metadata = ArrowReaderMetadata::load(&file.open_chunks()?, ArrowReaderOptions::new())
            .map_err(invalid)?;
        let mut edges = vec![0_u64];
        for group in metadata.metadata().row_groups() {
            edges.push(edges[edges.len() - 1].saturating_add(group.num_rows().max(0) as u64));
        }
        // A file ends with its footer, the footer's length and four magic bytes.
        let (size, mut length) = (file.stat.size, [0; 4]);
        io::Read::read_exact(&mut file.open_at(size.saturating_sub(8))?, &mut length)?;
        let footer = size.saturating_sub(8 + u64::from(u32::from_le_bytes(length)))..size;
        let share = shard.rotated(file.digest([footer.clone()], stop)?).rows(&edges);
        Ok(Self { records: 0, file: file.clone(), metadata, footer, edges, share, group: None })
    }

    pub fn fields(&self) -> Vec<Field> {
        self.metadata.schema().fields().iter().map(|field| Field::clone(field)).collect()
    }

    /// The bytes that decide this shard's rows: the footer and its own row groups.
    pub fn own_bytes(&self) -> Vec<Range<u64>> {
        let groups = self.metadata.metadata().row_groups().iter().zip(self.edges.windows(2));
        let own = groups.filter(|(_, rows)| rows[0] < self.share.end && self.share.start < rows[1]);
        let chunks = own.flat_map(|(group, _)| group.columns()).map(|chunk| {
            let start = chunk.dictionary_page_offset().unwrap_or(chunk.data_page_offset());
            start.max(0) as u64..start.saturating_add(chunk.compressed_size()).max(0) as u64
        });
        chunks.chain([self.footer.clone()]).collect()
    }

    /// The file's size in proportion to the rows read.
    pub fn stored_bytes_read(&self) -> u64 {
        let rows = u128::from((self.share.end - self.share.start).max(1));
        (u128::from(self.file.stat.size) * u128::from(self.records) / rows) as u64
    }

    /// Returns columns and their number of rows, or `None` at the end.
    pub fn read(&mut self) -> io::Result<Option<(Vec<ArrayRef>, usize)>> {
        let row = self.share.start + self.records;
        if row >= self.share.end {
            return Ok(None);
        }
        let batch = match self.group.as_mut().and_then(Iterator::next) {
            Some(batch) => batch,
            None => {
                let group = self.open_group(row)?;
                let first = self.group.insert(group).next();
                first.ok_or_else(|| invalid("it has fewer rows than its footer says"))?
            }
        };
        let (_, columns, rows) = batch.map_err(invalid)?.into_parts();
        self.records += rows as u64;
        Ok(Some((columns, rows)))
    }

    /// Reads from `row` to the end of its row group or of the share.
    fn open_group(&self, row: u64) -> io::Result<ParquetRecordBatchReader> {
        let index = self.edges.partition_point(|&edge| edge <= row) - 1;
        let end = self.edges[index + 1].min(self.share.end);
        let file = self.file.open_chunks()?;
        ParquetRecordBatchReaderBuilder::new_with_metadata(file, self.metadata.clone())
            .with_row_groups(vec![index])
            .with_offset((row - self.edges[index]) as usize)
            .with_limit((end - row) as usize)
            .with_batch_size(batch_rows(self.metadata.metadata().row_group(index)))
            .build()
            .map_err(invalid)
    }
}

/// How many rows of average size fill a batch.
fn batch_rows(group: &RowGroupMetaData) -> usize {
    let sizes = group.columns().iter().map(|chunk| {
        chunk.uncompressed_size().max(chunk.unencoded_byte_array_data_bytes().unwrap_or(0))
    });
    let row_bytes = sizes.fold(0, i64::saturating_add) / group.num_rows().max(1);
    (BATCH_BYTES / row_bytes.max(1) as usize).clamp(1, BATCH_ROWS)
}
