//! Reads parts of a Parquet file in a folder or a bucket. Everything here blocks.

use std::io::{self, BufReader, Read};
use std::sync::Arc;

use blobflow_runtime::BoxError;
use blobflow_storage::Folder;
use bytes::Bytes;
use parquet::arrow::arrow_reader::{ArrowReaderOptions, ParquetRecordBatchReaderBuilder};
use parquet::errors::ParquetError;
use parquet::file::metadata::PageIndexPolicy;
use parquet::file::reader::{ChunkReader, Length};

/// Parquet reads only a page's header through a stream, and then the page by its range.
const PAGE_HEADER_BUFFER: usize = 8 << 10;

#[derive(Clone)]
pub(crate) struct FileParts {
    file: Arc<(Folder, String)>,
    size: u64,
    /// Where `Read` goes on.
    position: u64,
    buffer: usize,
}

/// Reads the footer of the file `name`, and where its pages lie.
pub(crate) fn open(
    folder: &Folder,
    name: &str,
) -> Result<ParquetRecordBatchReaderBuilder<FileParts>, BoxError> {
    let file = FileParts::open(folder, name, PAGE_HEADER_BUFFER)?;
    let options = ArrowReaderOptions::new().with_offset_index_policy(PageIndexPolicy::Optional);
    Ok(ParquetRecordBatchReaderBuilder::try_new_with_options(file, options)?)
}

impl FileParts {
    /// Its streams read `buffer` bytes at a time.
    pub fn open(folder: &Folder, name: &str, buffer: usize) -> Result<Self, BoxError> {
        let size = folder.size_of(name).map_err(|it| it.cause)?.ok_or("it is gone")?;
        Ok(Self { file: (folder.clone(), name.to_owned()).into(), size, position: 0, buffer })
    }

    /// Reads `length` bytes from `start`, or as many as the file has.
    fn read_at(&self, start: u64, length: u64) -> io::Result<Bytes> {
        let range = start..start.saturating_add(length).min(self.size);
        if range.is_empty() {
            return Ok(Bytes::new());
        }
        self.file.0.read_range(&self.file.1, range).map_err(|error| error.cause)
    }
}

impl Read for FileParts {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        let bytes = self.read_at(self.position, into.len() as u64)?;
        let count = bytes.as_ref().read(into)?;
        self.position += count as u64;
        Ok(count)
    }
}

impl Length for FileParts {
    fn len(&self) -> u64 {
        self.size
    }
}

impl ChunkReader for FileParts {
    type T = BufReader<Self>;

    fn get_read(&self, position: u64) -> Result<Self::T, ParquetError> {
        Ok(BufReader::with_capacity(self.buffer, Self { position, ..self.clone() }))
    }

    fn get_bytes(&self, start: u64, length: usize) -> Result<Bytes, ParquetError> {
        match self.read_at(start, length as u64)? {
            bytes if bytes.len() == length => Ok(bytes),
            _ => Err(ParquetError::EOF("the file is cut short".into())),
        }
    }
}
