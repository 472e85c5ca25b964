//! Reads this shard's rows of a Parquet file, a page at a time.

mod bodies;
mod footer;
mod group;
mod int96;
mod thrift;
mod types;

pub(crate) use self::bodies::of_files;

use std::io;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};

use arrow_array::cast::AsArray;
use arrow_array::{ArrayRef, RecordBatch};
use arrow_cast::display::array_value_to_string;
use arrow_schema::{DataType, Field};
use blobflow_blob::{Descriptor, arrays};
use blobflow_fetch::attachment;
use parquet::arrow::arrow_reader::ArrowReaderMetadata;
use tokio_util::sync::CancellationToken;

use self::bodies::BodyColumn;
use self::group::{GroupReader, ROW_LIMIT};
use super::columns::tidy_name;
use super::rows::{BadRecord, Cursor, Rows, Stretch};
use super::shard::{Part, Shard};
use crate::error::invalid;
use crate::finding::ListFile;

/// How many INT96 values of the first row group decide the unit of their column.
const INT96_SAMPLE: usize = 10_000;

/// The `parquet` crate panics on some damaged files. A list is not read again after an error.
fn decoding<T>(decode: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
    catch_unwind(AssertUnwindSafe(decode)).unwrap_or_else(|_| Err(invalid("it is damaged")))
}

pub(crate) struct ParquetList {
    /// How many of this shard's rows have been read.
    records: u64,
    /// `u64::MAX` if the file was taken before.
    taken_to: u64,
    file: ListFile,
    stop: CancellationToken,
    metadata: ArrowReaderMetadata,
    footer: Range<u64>,
    footer_digest: u64,
    /// The indexes of the top-level columns that are read.
    roots: Vec<usize>,
    bodies: Vec<BodyColumn>,
    /// The first row of each row group, and the number of rows.
    edges: Vec<u64>,
    share: Range<u64>,
    group: Option<GroupReader>,
    /// How many of the file's rows lie before the last batch.
    batch_start: u64,
}

impl ParquetList {
    /// `sources` name the columns of URLs, for which a column of bodies may stand in.
    pub fn open(
        file: &ListFile,
        sources: &[String],
        part: &Part,
        stop: &CancellationToken,
    ) -> io::Result<Self> {
        let (metadata, footer) = decoding(|| footer::read(file))?;
        let mut edges = vec![0_u64];
        for group in metadata.metadata().row_groups() {
            edges.push(edges[edges.len() - 1].saturating_add(group.num_rows().max(0) as u64));
        }
        let footer_digest = file.digest([footer.clone()], stop)?;
        let share = part.shard.rotated(footer_digest).rows(&edges);
        let fields: Vec<_> = metadata.schema().fields().iter().map(|it| Field::clone(it)).collect();
        if let Some(field) =
            fields.iter().find(|field| attachment::is_column(crate::names::trim(field.name())))
        {
            return Err(invalid(format!("the name of its column {:?} is reserved", field.name())));
        }
        let (file, stop, all) = (file.clone(), stop.clone(), 0..edges[edges.len() - 1]);
        let mut list = Self {
            records: 0,
            taken_to: 0,
            file,
            stop,
            metadata,
            footer,
            footer_digest,
            roots: Vec::new(),
            bodies: Vec::new(),
            edges,
            share: all,
            group: None,
            batch_start: 0,
        };
        let mut bodies = bodies::among(&fields, sources, |at| list.holds_bodies(at))?;
        let is_read = |at: &usize| {
            part.reads(&tidy_name(*at, fields[*at].name())) || bodies.iter().any(|it| it.at == *at)
        };
        let roots = (0..fields.len()).filter(is_read).collect();
        bodies.iter_mut().for_each(|it| drop(it.paths.take_if(|paths| !part.reads(paths.name()))));
        Ok(Self { roots, bodies, share, records: 0, group: None, ..list })
    }

    /// Whether the first value in a column of bytes is neither a descriptor nor a line of text, as a URL is.
    fn holds_bodies(&mut self, column: usize) -> io::Result<bool> {
        (self.roots, self.records, self.group) = (vec![column], 0, None);
        while let Some(Stretch { arrays, .. }) = self.read(crate::BATCH_ROWS)? {
            let values = arrow_cast::cast(arrays::elements(&arrays[0]), &DataType::LargeBinary);
            let Ok(values) = values else { break };
            if let Some(first) = values.as_binary::<i64>().iter().flatten().next() {
                // A damaged descriptor still starts like one.
                let is_descriptor =
                    Descriptor::parts_of(first).is_ok() || first.starts_with(b"\x02CSED");
                let is_line =
                    str::from_utf8(first).is_ok_and(|it| !it.trim().contains(char::is_control));
                return Ok(!is_descriptor && !is_line);
            }
        }
        Ok(false)
    }

    /// Turns the columns of bodies into attachments, and adds those of their paths.
    fn with_attachments(&self, mut arrays: Vec<ArrayRef>) -> io::Result<Vec<ArrayRef>> {
        for column in &self.bodies {
            let at = self.roots.partition_point(|root| *root < column.at);
            let paths;
            (arrays[at], paths) = bodies::split(&arrays[at]).map_err(invalid)?;
            arrays.extend(column.paths.is_some().then_some(paths));
        }
        Ok(arrays)
    }

    fn reads_leaf(&self, leaf: usize) -> bool {
        self.roots.binary_search(&self.metadata.parquet_schema().get_column_root_idx(leaf)).is_ok()
    }

    /// The bytes that decide this shard's rows: the footer, and the columns that are read in its
    /// own row groups.
    pub fn own_bytes(&self) -> Vec<Range<u64>> {
        let groups = self.metadata.metadata().row_groups().iter().zip(self.edges.windows(2));
        let own = groups.filter(|(_, rows)| rows[0] < self.share.end && self.share.start < rows[1]);
        let chunks = own.flat_map(|(group, _)| group.columns().iter().enumerate());
        let chunks = chunks.filter(|(leaf, _)| self.reads_leaf(*leaf)).map(|(_, chunk)| {
            let (start, length) = chunk.byte_range();
            start..start.saturating_add(length)
        });
        chunks.chain([self.footer.clone()]).collect()
    }
}

impl Rows for ParquetList {
    fn has_types(&self) -> bool {
        true
    }

    fn fields(&self) -> io::Result<Vec<Field>> {
        let schema = decoding(|| self.schema_of_group(0, INT96_SAMPLE))?;
        let mut fields: Vec<_> = schema.fields().iter().map(|field| Field::clone(field)).collect();
        for column in &self.bodies {
            fields[column.at] = column.attachments.clone();
            fields.extend(column.paths.clone());
        }
        Ok(fields)
    }

    fn leaves_out_unread(&self) -> bool {
        true
    }

    fn begin(&mut self, _deal: u64, taken_to: u64) {
        self.taken_to = taken_to;
    }

    fn seek(&mut self, _: &ListFile, cursor: Cursor) -> io::Result<()> {
        self.records = cursor.records;
        Ok(())
    }

    fn read(&mut self, most: usize) -> io::Result<Option<Stretch>> {
        let row = self.share.start + self.records;
        if row >= self.share.end {
            return Ok(None);
        }
        let (batch, skipped_last) = decoding(|| {
            let found = self.group.as_mut().map(|group| group.read(most)).transpose();
            if let Some(found) = found.map_err(invalid)?.flatten() {
                return Ok(found);
            }
            let group = GroupReader::open(self, row)?;
            let first = self.group.insert(group).read(most).map_err(invalid)?;
            first.ok_or_else(|| invalid("it has fewer rows than its footer says"))
        })?;
        let (_, arrays, rows) = batch.into_parts();
        let arrays = self.with_attachments(arrays)?;
        self.batch_start = row;
        self.records += rows as u64 + u64::from(skipped_last);
        let too_large = || {
            let problem = format!("repeated values expand the row to over {} MiB", ROW_LIMIT >> 20);
            BadRecord { number: row + rows as u64 + 1, line: None, bytes: Vec::new(), problem }
        };
        Ok(Some(Stretch { arrays, rows, bad: skipped_last.then(too_large).into_iter().collect() }))
    }

    fn cursor(&self) -> Cursor {
        Cursor { records: self.records, ..Cursor::default() }
    }

    fn cursor_after(&self, row: usize) -> (Cursor, u64) {
        let number = self.batch_start + row as u64 + 1;
        (Cursor { records: number - self.share.start, ..Cursor::default() }, number)
    }

    /// The record is a JSON object of the row's values as text.
    fn bad_record(&self, batch: &RecordBatch, row: usize, problem: String) -> BadRecord {
        let cells = batch.schema_ref().fields().iter().zip(batch.columns());
        let cells = cells
            .filter(|it| it.1.is_valid(row) && !attachment::is_column(it.0.name()))
            .map(|(field, values)| {
                let text = array_value_to_string(values, row);
                (field.name().clone(), text.unwrap_or_else(|error| error.to_string()))
            });
        let bytes = cells.collect::<serde_json::Value>().to_string().into();
        BadRecord { number: self.cursor_after(row).1, line: None, bytes, problem }
    }

    fn taken_records(&self) -> u64 {
        self.taken_to
    }

    /// The file's size in proportion to the rows read.
    fn stored_bytes_read(&self) -> u64 {
        let rows = u128::from((self.share.end - self.share.start).max(1));
        (u128::from(self.file.stat.size) * u128::from(self.records) / rows) as u64
    }

    fn runs_of_shards(&self, count: u64) -> Option<Vec<Range<u64>>> {
        let run = |index| Shard { index, count }.rotated(self.footer_digest).rows(&self.edges);
        Some((0..count).map(run).collect())
    }
}
