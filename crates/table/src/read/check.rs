//! Checks one data file against its own CRCs and its entry in the table.

use std::io::{self, Read, Seek, SeekFrom};
use std::panic::AssertUnwindSafe;
use std::sync::Arc;

use blobflow_blob::{BlobError, BlobFileReader, Layout};
use blobflow_runtime::BoxError;
use futures::stream::BoxStream;
use futures::{Stream, StreamExt};
use paimon::DataSplit;
use paimon::io::FileRead;
use paimon::spec::DataFileMeta;
use tokio::runtime::Handle;

use crate::base::names::is_blob_file;
use crate::{ReadError, TableError, TableScan, is_local};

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
    let file = Blocking::new(Box::new(input.reader().await?), size);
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

/// Has an error or a panic in reading `part` name the file, which the `paimon` crate's never does.
pub(crate) fn blaming<T: Send + 'static>(
    scan: &TableScan,
    part: &DataSplit,
    rows: impl Stream<Item = Result<T, ReadError>> + Send + 'static,
) -> BoxStream<'static, Result<T, ReadError>> {
    let source = Arc::new((scan.clone(), part.clone()));
    let explain = move |read| {
        let source = source.clone();
        async move {
            let cause: BoxError = match read {
                Ok(Ok(rows)) => return Ok(rows),
                Ok(Err(ReadError::Table(TableError::Storage { cause, .. }))) => cause,
                Ok(Err(other)) => other.into(),
                Err(_) => "it cannot be decoded".into(),
            };
            let ((scan, part), is_local) = (&*source, is_local(&*cause));
            if !is_local && scan.has_expired(part.snapshot_id()).await {
                return Err(scan.expired(part.snapshot_id()));
            }
            let cause = if is_local { cause } else { blame(scan, part, cause).await };
            Err(scan.address().fault("read")(cause).into())
        }
    };
    AssertUnwindSafe(rows).catch_unwind().then(explain).boxed()
}

async fn blame(scan: &TableScan, part: &DataSplit, cause: BoxError) -> BoxError {
    for file in part.data_files() {
        let layout = is_blob_file(file).then_some(Layout::Scalar);
        match check_file(scan.table(), &part.data_file_path(file), Some(file), layout).await {
            Err(fault) if is_local(&*fault) => return fault,
            Err(fault) => return format!("{}: {fault}", file.file_name).into(),
            Ok(_) => {}
        }
    }
    let names: Vec<_> = part.data_files().iter().map(|file| file.file_name.as_str()).collect();
    format!("{}: {cause}", names.join(" or ")).into()
}

/// A blocking reader over a local or remote file. Use it only on a thread that may block.
pub(crate) struct Blocking {
    file: Box<dyn FileRead>,
    size: u64,
    at: u64,
    runtime: Handle,
}

impl Blocking {
    pub(crate) fn new(file: Box<dyn FileRead>, size: u64) -> Self {
        Self { file, size, at: 0, runtime: Handle::current() }
    }
}

impl Read for Blocking {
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

impl Seek for Blocking {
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
