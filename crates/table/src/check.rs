//! Checks one data file against its own CRCs and its entry in the table.

use std::io::{self, Read, Seek, SeekFrom};

use blobflow_runtime::BoxError;
use paimon::io::FileRead;
use paimon::spec::DataFileMeta;
use tokio::runtime::Handle;

use blobflow_blob::{BlobError, BlobFileReader, Layout};

/// Gives the file's size. Only a BLOB file has a `layout`.
pub async fn check_file(
    table: &paimon::Table,
    path: &str,
    listed: Option<&DataFileMeta>,
    layout: Option<Layout>,
) -> Result<u64, BoxError> {
    let input = table.file_io().new_input(path)?;
    if !input.exists().await? {
        return Err("the file is gone".into());
    }
    let size = input.metadata().await?.size;
    if let Some(listed) = listed.filter(|listed| listed.file_size.cast_unsigned() != size) {
        return Err(format!("it has {size} bytes, and should have {}", listed.file_size).into());
    }
    let Some(layout) = layout else { return Ok(size) };
    let file = Blocking::new(input.reader().await?, size);
    let rows = tokio::task::spawn_blocking(move || {
        let mut reader = BlobFileReader::open(file)?;
        reader.verify(layout).map(|()| reader.rows() as i64)
    });
    let rows = rows.await?.map_err(|error| match error {
        BlobError::Io(cause) => BoxError::from(cause),
        damage => damage.into(),
    });
    match (rows?, listed) {
        (rows, Some(listed)) if rows != listed.row_count => {
            Err(format!("it has {rows} rows, and should have {}", listed.row_count).into())
        }
        _ => Ok(size),
    }
}

/// A blocking reader over a local or remote file. Use it only on a thread that may block.
pub(super) struct Blocking<F> {
    file: F,
    size: u64,
    at: u64,
    runtime: Handle,
}

impl<F> Blocking<F> {
    pub(super) fn new(file: F, size: u64) -> Self {
        Self { file, size, at: 0, runtime: Handle::current() }
    }
}

impl<F: FileRead> Read for Blocking<F> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let range = self.at..self.size.min(self.at + buffer.len() as u64);
        if range.is_empty() {
            return Ok(0);
        }
        let bytes = self.runtime.block_on(self.file.read(range)).map_err(io::Error::other)?;
        let count = bytes.as_ref().read(buffer)?;
        self.at += count as u64;
        Ok(count)
    }
}

impl<F> Seek for Blocking<F> {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        let at = match to {
            SeekFrom::Start(at) => Some(at),
            SeekFrom::End(offset) => self.size.checked_add_signed(offset),
            SeekFrom::Current(offset) => self.at.checked_add_signed(offset),
        };
        self.at = at.ok_or(io::ErrorKind::InvalidInput)?;
        Ok(self.at)
    }
}
