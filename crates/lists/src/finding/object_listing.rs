//! Finds lists in a bucket.

use std::io;

use blobflow_storage::{Object, io_error, wait};
use opendal::{ErrorKind, Metadata};
use tokio_util::sync::CancellationToken;

use super::list_file::{ListFile, Stat};
use super::objects::InBucket;

pub(super) fn stat_of(metadata: &Metadata) -> Stat {
    let modified = metadata.last_modified().map(Into::into);
    Stat::of_object(metadata.content_length(), metadata.etag().unwrap_or_default(), modified)
}

fn list_file(object: Object, metadata: &Metadata, stop: &CancellationToken) -> ListFile {
    let (path, version) = (object.url().into(), metadata.etag().map(str::to_owned));
    ListFile::remote(path, stat_of(metadata), InBucket { object, version }, stop)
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
