//! Reads many ranges of a table's files, or a `.blob` file's index, in few requests.

use std::io::{self, Cursor, Read, Seek, SeekFrom};
use std::ops::Range;
use std::sync::Arc;

use blobflow_blob::BlobFileReader;
use blobflow_runtime::BoxError;
use blobflow_storage::merge;
use bytes::Bytes;
use futures::{StreamExt, TryStreamExt, stream};
use paimon::io::{FileIO, FileRead};

use super::fault::concise;
use crate::is_local;

pub(crate) const LARGEST_READ: u64 = 2 << 20;
/// Ranges at most this far apart share a read.
const LARGEST_GAP: u64 = 64 << 10;
const READS_AT_ONCE: usize = 8;
/// The first read of a file's end, which holds the index of a few thousand records.
const TAIL: u64 = 16 << 10;

/// A range of bytes in the file with this path.
pub(crate) type Extent = (Arc<str>, Range<u64>);

/// The bytes of `extents`, one after the other. Neighbours in a file share a read, in whatever order
/// they are given.
pub(crate) async fn read_all(io: &FileIO, extents: &[Extent]) -> Result<Vec<u8>, BoxError> {
    let (mut placed, mut size) = (Vec::with_capacity(extents.len()), 0);
    for (path, range) in extents {
        placed.push((&**path, range.clone(), size));
        size += (range.end - range.start) as usize;
    }
    let reads = merge(placed, LARGEST_GAP, LARGEST_READ).into_iter().map(|it| async move {
        Ok::<_, BoxError>((it.span.start, read(io, it.file, it.span).await?, it.members))
    });
    let mut reads = stream::iter(reads.collect::<Vec<_>>()).buffer_unordered(READS_AT_ONCE);
    let mut all = vec![0; size];
    while let Some((first, bytes, members)) = reads.try_next().await? {
        for (at, range) in members {
            let own = &bytes[(range.start - first) as usize..(range.end - first) as usize];
            all[at..at + own.len()].copy_from_slice(own);
        }
    }
    Ok(all)
}

async fn read(io: &FileIO, path: &str, range: Range<u64>) -> Result<Bytes, BoxError> {
    match async { io.new_input(path)?.reader().await?.read(range.clone()).await }.await {
        Ok(bytes) if bytes.len() as u64 == range.end - range.start => Ok(bytes),
        Ok(_) => Err(format!("{path} is cut short").into()),
        Err(error) if is_local(&error) => Err(error.into()),
        Err(error) => Err(format!("{path}: {}", concise(error.into())).into()),
    }
}

/// A reader that can tell where the records of a `.blob` file or pack are, and nothing else.
pub(crate) async fn read_index(
    io: &FileIO,
    path: &str,
    size: u64,
) -> Result<BlobFileReader<Tail>, BoxError> {
    let mut bytes = read(io, path, size.saturating_sub(TAIL)..size).await?;
    // A file ends in its index, the index's size and a version byte.
    if let Some(&[a, b, c, d, _]) = bytes.last_chunk()
        && let needed = u64::from(u32::from_le_bytes([a, b, c, d])) + 5
        && (TAIL + 1..=size).contains(&needed)
    {
        bytes = read(io, path, size - needed..size).await?;
    }
    let tail = Tail { start: size - bytes.len() as u64, bytes: Cursor::new(bytes) };
    BlobFileReader::open(tail).map_err(|error| format!("{path}: {error}").into())
}

/// Stands for a file of which only the end is in memory.
pub(crate) struct Tail {
    start: u64,
    bytes: Cursor<Bytes>,
}

impl Read for Tail {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.bytes.read(buffer)
    }
}

impl Seek for Tail {
    fn seek(&mut self, mut to: SeekFrom) -> io::Result<u64> {
        if let SeekFrom::Start(at) = &mut to {
            *at = at.checked_sub(self.start).ok_or(io::ErrorKind::InvalidInput)?;
        }
        Ok(self.start + self.bytes.seek(to)?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_near_ranges_of_one_file_are_merged() {
        let far = 100 + LARGEST_GAP + 1;
        let extents = [
            ("a", 60..100),
            ("b", 100..120),
            ("a", far..far + 1),
            ("a", 4..44),
            ("a", 4..44),
            ("b", 120..100 + LARGEST_READ + 1),
        ];
        let extents = extents.into_iter().enumerate().map(|(at, (uri, range))| (uri, range, at));
        let reads = merge(extents.collect(), LARGEST_GAP, LARGEST_READ);
        let reads: Vec<_> =
            reads.iter().map(|it| (it.file, it.span.start, it.members.len())).collect();
        assert_eq!(reads, [("a", 4, 3), ("a", far, 1), ("b", 100, 1), ("b", 120, 1)]);
    }
}
