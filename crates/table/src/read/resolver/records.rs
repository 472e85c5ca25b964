//! Checks the bytes that a descriptor names in a `.blob` file against the CRC of their record.
//!
//! Most BLOBs are a record's whole payload, so reading 16 bytes more is enough. An element of an
//! ARRAY or MAP shares its record, which only the file's index can find.

use std::collections::{BTreeSet, VecDeque};
use std::ops::Range;
use std::sync::{Arc, Mutex};

use blobflow_blob::{
    BlobError, BlobFileReader, BlobValue, RECORD_MAGIC, RECORD_TRAILER, RecordCheck, has_records,
};
use blobflow_runtime::lock;

use super::{STREAM_CHUNK, read_exactly, shown};
use crate::read::check::Blocking;
use crate::{ResolveError, Resolver};

/// How many indexes a resolver remembers, and how many records that it has read only to check them.
const REMEMBERED: usize = 16;

/// The place of each record in a file.
type Index = Arc<[Range<u64>]>;

/// Keeps the elements of one record from each costing a read of the index and of all the others.
#[derive(Debug, Default)]
pub(crate) struct Recent {
    indexes: Mutex<VecDeque<(String, Index)>>,
    checked: Mutex<VecDeque<(String, u64)>>,
}

fn remember<T>(recent: &Mutex<VecDeque<T>>, value: T) {
    let mut recent = lock(recent);
    recent.truncate(REMEMBERED - 1);
    recent.push_front(value);
}

/// Where the record is if `extent` is all of its payload, or `extent` in another kind of file.
pub(crate) fn framed(uri: &str, extent: &Range<u64>) -> Range<u64> {
    if !has_records(uri) {
        return extent.clone();
    }
    extent.start.saturating_sub(RECORD_MAGIC.len() as u64)
        ..extent.end.saturating_add(RECORD_TRAILER)
}

fn blame(uri: &str) -> impl Fn(BlobError) -> ResolveError {
    move |error| match error {
        BlobError::Io(cause) => ResolveError::Unreadable { uri: shown(uri), cause: cause.into() },
        cause => ResolveError::Damaged { uri: shown(uri), cause },
    }
}

impl Resolver {
    /// Checks each record that one of `extents` lies in. `held` are the file's bytes from `start`,
    /// and whatever else it takes is read.
    pub(crate) async fn check_records(
        &self,
        uri: &str,
        extents: &[Range<u64>],
        (start, held): (u64, &[u8]),
    ) -> Result<(), ResolveError> {
        let in_hand = |range: &Range<u64>| {
            held.get(range.start.checked_sub(start)? as usize..(range.end - start) as usize)
        };
        let mut shared = BTreeSet::new();
        for extent in extents.iter().filter(|_| has_records(uri)) {
            if in_hand(&framed(uri, extent)).is_none_or(|it| RecordCheck::whole(it).is_err()) {
                let index = self.index_of(uri).await?;
                let later = &index[index.partition_point(|it| it.end <= extent.start)..];
                let touched = later.iter().take_while(|it| it.start < extent.end);
                shared.extend(touched.map(|it| (it.start, it.end)));
            }
        }
        for (start, end) in shared {
            match in_hand(&(start..end)) {
                Some(record) => RecordCheck::whole(record).map_err(blame(uri))?,
                None => self.read_and_check(uri, start..end).await?,
            }
        }
        Ok(())
    }

    async fn read_and_check(&self, uri: &str, record: Range<u64>) -> Result<(), ResolveError> {
        let key = (uri.to_owned(), record.start);
        if lock(&self.recent.checked).contains(&key) {
            return Ok(());
        }
        let (file, _) = self.open_file(uri, record.end).await?;
        let mut check = RecordCheck::new(record.end - record.start);
        for start in record.clone().step_by(STREAM_CHUNK as usize) {
            let piece = start..record.end.min(start + STREAM_CHUNK);
            check.update(&read_exactly(&*file, uri, piece).await?);
        }
        check.finish().map_err(blame(uri))?;
        remember(&self.recent.checked, key);
        Ok(())
    }

    async fn index_of(&self, uri: &str) -> Result<Index, ResolveError> {
        if let Some((_, index)) = lock(&self.recent.indexes).iter().find(|it| it.0 == uri) {
            return Ok(index.clone());
        }
        let (file, size) = self.open_file(uri, 0).await?;
        let file = Blocking::new(file, size);
        let read = tokio::task::spawn_blocking(|| {
            let reader = BlobFileReader::open(file)?;
            let place = |row| match reader.record(row) {
                Ok(BlobValue::Scalar(place)) => Some(place),
                _ => None,
            };
            Ok((0..reader.rows()).filter_map(place).collect::<Index>())
        });
        let index = read.await.unwrap_or_else(|it| Err(BlobError::Io(it.into())));
        let index = index.map_err(blame(uri))?;
        remember(&self.recent.indexes, (uri.to_owned(), index.clone()));
        Ok(index)
    }
}
