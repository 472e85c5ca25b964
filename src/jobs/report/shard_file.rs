//! Reads parts of one file of a download, in a folder or a bucket. Everything here blocks.

use std::io::{self, BufReader, Read};

use blobflow_runtime::BoxError;
use blobflow_storage::Folder;
use bytes::Bytes;
use parquet::arrow::ProjectionMask;
use parquet::arrow::arrow_reader::ParquetRecordBatchReaderBuilder;
use parquet::errors::ParquetError;
use parquet::file::reader::{ChunkReader, Length};

use crate::jobs::error::Error;

/// Parquet reads only a page's header through a stream, and then the page by its range.
const PAGE_HEADER_BUFFER: usize = 8 << 10;

pub(super) type ParquetReader = ParquetRecordBatchReaderBuilder<ShardFile>;

#[derive(Clone)]
pub(super) struct ShardFile {
    folder: Folder,
    name: String,
    size: u64,
    /// Where `Read` goes on.
    position: u64,
}

/// Names the file `name` of `folder` in an error.
pub(super) fn unreadable<E: Into<BoxError>>(folder: &Folder, name: &str) -> impl Fn(E) -> Error {
    let path = folder.root().join(name).display().to_string();
    move |cause| Error::Unreadable { path: path.clone(), cause: cause.into() }
}

impl ShardFile {
    pub(super) fn open(folder: &Folder, name: &str) -> Result<Self, Error> {
        let size = folder.size_of(name).map_err(|it| unreadable(folder, name)(it.cause))?;
        let size = size.ok_or("the file is gone").map_err(unreadable(folder, name))?;
        Ok(Self { folder: folder.clone(), name: name.to_owned(), size, position: 0 })
    }

    pub(super) fn open_parquet(folder: &Folder, name: &str) -> Result<ParquetReader, Error> {
        ParquetReader::try_new(Self::open(folder, name)?).map_err(unreadable(folder, name))
    }

    /// Reads `length` bytes from `start`, or as many as the file has.
    pub(super) fn read_at(&self, start: u64, length: u64) -> io::Result<Bytes> {
        let range = start..start.saturating_add(length).min(self.size);
        if range.is_empty() {
            return Ok(Bytes::new());
        }
        self.folder.read_range(&self.name, range).map_err(|error| error.cause)
    }
}

/// Makes `reader` read only the columns that `is_wanted` accepts.
pub(super) fn with_columns(
    reader: ParquetReader,
    is_wanted: impl Fn(&str) -> bool,
) -> ParquetReader {
    let fields = reader.schema().fields().iter().enumerate();
    let wanted = fields.filter(|(_, field)| is_wanted(field.name())).map(|(at, _)| at);
    let mask = ProjectionMask::roots(reader.parquet_schema(), wanted);
    reader.with_projection(mask)
}

impl Read for ShardFile {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        let bytes = self.read_at(self.position, into.len() as u64)?;
        let count = bytes.as_ref().read(into)?;
        self.position += count as u64;
        Ok(count)
    }
}

impl Length for ShardFile {
    fn len(&self) -> u64 {
        self.size
    }
}

impl ChunkReader for ShardFile {
    type T = BufReader<Self>;

    fn get_read(&self, position: u64) -> Result<Self::T, ParquetError> {
        Ok(BufReader::with_capacity(PAGE_HEADER_BUFFER, Self { position, ..self.clone() }))
    }

    fn get_bytes(&self, start: u64, length: usize) -> Result<Bytes, ParquetError> {
        match self.read_at(start, length as u64)? {
            bytes if bytes.len() == length => Ok(bytes),
            _ => Err(ParquetError::EOF("the file is cut short".into())),
        }
    }
}
