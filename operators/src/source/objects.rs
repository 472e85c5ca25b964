//! Lists in a bucket. Everything here blocks.

use std::io::{self, Read};
use std::ops::Range;

use bytes::{Buf, Bytes};
use opendal::{ErrorKind, Metadata};
use tokio_util::sync::CancellationToken;

use super::storage::{ListFile, Stat};
use crate::storage::{Object, io_error, wait};

/// Reads start small, for a header, and grow while the reader keeps going.
const WINDOWS: Range<u64> = 16 << 10..8 << 20;

/// One version of an object. A read fails once it has been replaced.
#[derive(Clone, Debug)]
pub(super) struct ListObject {
    object: Object,
    version: Option<String>,
    pub size: u64,
    stop: CancellationToken,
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

fn list_file(object: Object, metadata: &Metadata, stop: &CancellationToken) -> ListFile {
    let (size, version) = (metadata.content_length(), metadata.etag().map(str::to_owned));
    let modified = metadata.last_modified().map(Into::into);
    let stat = Stat::of_object(size, version.as_deref().unwrap_or_default(), modified);
    let path = object.url().into();
    let object = Some(ListObject { object, version, size, stop: stop.clone() });
    ListFile { path, stat, object, folders: Default::default() }
}

/// The object with exactly this key.
pub(super) fn find(object: &Object, stop: &CancellationToken) -> io::Result<Option<ListFile>> {
    if object.key.is_empty() || object.key.ends_with('/') {
        return Ok(None);
    }
    match wait(stop, object.operator().stat(&object.key))? {
        Ok(metadata) => Ok(Some(list_file(object.clone(), &metadata, stop))),
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        Err(error) => Err(io_error(error)),
    }
}

/// Every object below `folder`, by name, each with its key from there on.
pub(super) fn below(
    folder: &Object,
    stop: &CancellationToken,
) -> io::Result<Vec<(String, ListFile)>> {
    let folder = folder.join("");
    let entries = folder.operator().list_with(&folder.key).recursive(true).into_future();
    let mut entries = wait(stop, entries)?.map_err(io_error)?;
    entries.retain(|entry| entry.metadata().is_file());
    entries.sort_by(|one, other| one.path().split('/').cmp(other.path().split('/')));
    let found = entries.iter().filter_map(|entry| {
        let file = list_file(folder.bucket.object(entry.path()), entry.metadata(), stop);
        Some((entry.path().strip_prefix(&folder.key)?.to_owned(), file))
    });
    Ok(found.collect())
}
