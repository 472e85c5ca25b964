//! Lists that are no local files. Everything here blocks.

use std::fmt::Debug;
use std::io::{self, Read};
use std::ops::Range;
use std::sync::Arc;

use blobflow_storage::{Folder, Object, io_error, wait};
use bytes::{Buf, Bytes};
use opendal::ErrorKind;
use tokio_util::sync::CancellationToken;

/// Reads start small, for a header, and grow while the reader keeps going.
const WINDOWS: Range<u64> = 16 << 10..8 << 20;

/// One version of a list. A read fails once it has been replaced.
pub(crate) trait Ranges: Debug + Send + Sync {
    /// The range is within the list, and not empty.
    fn read(&self, range: Range<u64>, stop: &CancellationToken) -> io::Result<Bytes>;

    /// The URL at which a fetcher finds it.
    fn url(&self) -> Option<String> {
        None
    }
}

pub(super) fn replaced() -> io::Error {
    io::Error::other("it was replaced while the job ran")
}

#[derive(Debug)]
pub(super) struct InBucket {
    pub object: Object,
    pub version: Option<String>,
}

impl Ranges for InBucket {
    fn read(&self, range: Range<u64>, stop: &CancellationToken) -> io::Result<Bytes> {
        let mut read = self.object.operator().read_with(&self.object.key).range(range);
        if let Some(version) = &self.version {
            read = read.if_match(version);
        }
        match wait(stop, read.into_future())? {
            Ok(buffer) => Ok(buffer.to_bytes()),
            Err(error) if error.kind() == ErrorKind::ConditionNotMatch => Err(replaced()),
            Err(error) => Err(io_error(error)),
        }
    }

    fn url(&self) -> Option<String> {
        Some(self.object.url())
    }
}

/// A file that is never replaced, by its name in the folder.
impl Ranges for (Folder, String) {
    fn read(&self, range: Range<u64>, stop: &CancellationToken) -> io::Result<Bytes> {
        self.0.until(stop).read_range(&self.1, range).map_err(|error| error.cause)
    }
}

impl Ranges for Bytes {
    fn read(&self, range: Range<u64>, _: &CancellationToken) -> io::Result<Bytes> {
        Ok(self.slice(range.start as usize..range.end as usize))
    }
}

#[derive(Clone, Debug)]
pub(crate) struct ListObject {
    pub content: Arc<dyn Ranges>,
    pub size: u64,
    pub stop: CancellationToken,
}

impl ListObject {
    pub fn read(&self, range: Range<u64>) -> io::Result<Bytes> {
        let range = range.start..range.end.min(self.size);
        if range.is_empty() { Ok(Bytes::new()) } else { self.content.read(range, &self.stop) }
    }

    pub fn reader(&self, position: u64) -> impl Read + Send + use<> {
        Reader { object: self.clone(), position, window: WINDOWS.start, unread: Bytes::new() }
    }
}

struct Reader {
    object: ListObject,
    position: u64,
    window: u64,
    unread: Bytes,
}

impl Read for Reader {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        if self.unread.is_empty() {
            self.unread =
                self.object.read(self.position..self.position.saturating_add(self.window))?;
            self.position += self.unread.len() as u64;
            self.window = WINDOWS.end.min(self.window * 4);
        }
        (&mut self.unread).reader().read(into)
    }
}
