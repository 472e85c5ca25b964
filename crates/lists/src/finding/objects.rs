//! Lists in a bucket. Everything here blocks.

use std::io::{self, Read};
use std::ops::Range;

use blobflow_storage::{Object, io_error, wait};
use bytes::{Buf, Bytes};
use opendal::ErrorKind;
use tokio_util::sync::CancellationToken;

/// Reads start small, for a header, and grow while the reader keeps going.
const WINDOWS: Range<u64> = 16 << 10..8 << 20;

/// One version of an object. A read fails once it has been replaced.
#[derive(Clone, Debug)]
pub(crate) struct ListObject {
    pub object: Object,
    pub version: Option<String>,
    pub size: u64,
    pub stop: CancellationToken,
}

impl ListObject {
    pub fn read(&self, range: Range<u64>) -> io::Result<Bytes> {
        let range = range.start..range.end.min(self.size);
        if range.is_empty() {
            return Ok(Bytes::new());
        }
        let mut read = self.object.operator().read_with(&self.object.key).range(range);
        if let Some(version) = &self.version {
            read = read.if_match(version);
        }
        match wait(&self.stop, read.into_future())? {
            Ok(buffer) => Ok(buffer.to_bytes()),
            Err(error) if error.kind() == ErrorKind::ConditionNotMatch => {
                Err(io::Error::other("it was replaced while the job ran"))
            }
            Err(error) => Err(io_error(error)),
        }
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
