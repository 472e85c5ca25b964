//! A Parquet page that is too large for memory, which is where the `parquet` crate builds its own.

use std::fs::File;
use std::io::{self, BufWriter, Read, Seek, SeekFrom, Write};
use std::os::unix::fs::FileExt;
use std::path::Path;

use parquet::basic::{Compression, Encoding};
use parquet::column::writer::ColumnCloseResult;
use parquet::errors::ParquetError;
use parquet::file::metadata::{ColumnChunkMetaData, OffsetIndexBuilder};
use parquet::file::writer::SerializedRowGroupWriter;
use parquet::schema::types::ColumnDescPtr;

/// The room before the values, for the page's header and levels.
const HEAD: u64 = 128;

/// The values that one row has in a binary column, in an unnamed file. None is NULL.
pub(crate) struct LargePage {
    file: BufWriter<File>,
    values: u64,
    bytes: u64,
}

impl LargePage {
    pub(crate) fn new(folder: &Path) -> io::Result<Self> {
        let mut file = tempfile::tempfile_in(folder)?;
        file.seek(SeekFrom::Start(HEAD))?;
        Ok(Self { file: BufWriter::with_capacity(256 << 10, file), values: 0, bytes: 0 })
    }

    pub(crate) fn push(&mut self, length: u64, mut value: impl Read) -> io::Result<()> {
        (self.values, self.bytes) = (self.values + 1, self.bytes + 4 + length);
        self.file.write_all(&(length as u32).to_le_bytes())?;
        let is_whole = io::copy(&mut value, &mut self.file)? == length;
        if is_whole { Ok(()) } else { Err(io::ErrorKind::UnexpectedEof.into()) }
    }

    /// Writes it as the whole chunk of `column`, which must be the group's next.
    pub(crate) fn append_to(
        self,
        group: &mut SerializedRowGroupWriter<impl Write + Send>,
        column: ColumnDescPtr,
    ) -> Result<(), ParquetError> {
        let Self { file, values, bytes } = self;
        let mut levels = Vec::new();
        if column.max_rep_level() > 0 {
            levels = runs(&[(1, 0), (values - 1, 1)]);
        }
        levels.extend(runs(&[(values, column.max_def_level() as u8)]));
        let size = i32::try_from(levels.len() as u64 + bytes)? as u64;
        // `PageHeader` in Thrift's compact protocol: the type DATA_PAGE and both sizes, and then in
        // field 5 the count of values, PLAIN for them, and RLE for both kinds of levels.
        let fields = |numbers: &[u64]| -> Vec<u8> {
            numbers.iter().flat_map(|it| [vec![0x15], varint(2 * it)].concat()).collect()
        };
        let header = [fields(&[0, size, size]), vec![0x2c], fields(&[values, 0, 3, 3]), vec![0, 0]];
        let head = [header.concat(), levels].concat();
        let (start, length) = (HEAD - head.len() as u64, head.len() as u64 + bytes);
        let file = file.into_inner().map_err(io::Error::from)?;
        file.write_all_at(&head, start)?;

        let mut offsets = OffsetIndexBuilder::new();
        offsets.append_row_count(1);
        offsets.append_offset_and_size(start as i64, length.try_into()?);
        let metadata = ColumnChunkMetaData::builder(column)
            .set_compression(Compression::UNCOMPRESSED)
            .set_encodings(vec![Encoding::PLAIN, Encoding::RLE])
            .set_num_values(values as i64)
            .set_data_page_offset(start as i64)
            .set_total_compressed_size(length as i64)
            .set_total_uncompressed_size(length as i64);
        let close = ColumnCloseResult {
            bytes_written: length,
            rows_written: 1,
            metadata: metadata.build()?,
            bloom_filter: None,
            column_index: None,
            offset_index: Some(offsets.build()),
        };
        group.append_column(&file, close)
    }
}

/// Levels in the RLE encoding, from pairs of a count and a level.
fn runs(runs: &[(u64, u8)]) -> Vec<u8> {
    let runs = runs.iter().filter(|it| it.0 > 0);
    let runs: Vec<_> =
        runs.flat_map(|(count, level)| [varint(2 * count), vec![*level]].concat()).collect();
    [&(runs.len() as u32).to_le_bytes(), &runs[..]].concat()
}

fn varint(number: u64) -> Vec<u8> {
    match number >> 7 {
        0 => vec![number as u8],
        rest => [vec![number as u8 | 0x80], varint(rest)].concat(),
    }
}
