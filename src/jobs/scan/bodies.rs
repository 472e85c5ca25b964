//! Reads the bytes of BLOBs, and checks them.

use std::ops::Range;
use std::sync::Arc;

use arrow_array::ArrayRef;
use blobflow_blob::{
    Descriptor, Place, PlaceKind, RECORD_MAGIC, RECORD_TRAILER, RecordCheck, arrays,
};
use blobflow_runtime::BoxError;
use blobflow_storage::{Merged, RangeReader, merge};
use blobflow_table::{ReadError, ResolveError, Resolver};
use bytes::Bytes;
use futures::stream::{self, BoxStream, FuturesUnordered};
use futures::{StreamExt, TryFutureExt, TryStreamExt};

use super::stamps;
use super::view::View;
use crate::jobs::error::Error;

/// Ranges at most this far apart share a read. A tar has a few headers and texts between two BLOBs.
const LOCAL_GAP: u64 = 4 << 10;
const REMOTE_GAP: u64 = 16 << 10;
const LARGEST_READ: u64 = 2 << 20;
const STREAM_CHUNK: u64 = 1 << 20;
const MAGIC: u64 = RECORD_MAGIC.len() as u64;
const WRONG_CRC: &str = "a BLOB's CRC is wrong";

/// One element of a column of places.
#[derive(Clone, Debug)]
pub(crate) struct StoredBlob(ArrayRef, usize);

impl StoredBlob {
    /// A row's elements that are not NULL.
    pub fn all_in(column: &ArrayRef, row: usize) -> impl Iterator<Item = Self> {
        arrays::present(column, row).map(|at| Self::at(column, at))
    }

    pub fn at(column: &ArrayRef, element: usize) -> Self {
        Self(column.clone(), element)
    }

    pub fn size(&self) -> u64 {
        self.place().size
    }

    /// Whether it can be read.
    pub fn is_located(&self) -> bool {
        self.place().kind != PlaceKind::Unlocated
    }

    pub fn has_crc(&self) -> bool {
        self.place().kind != PlaceKind::Range(None)
    }

    /// A copy that does not keep the whole column in memory.
    pub fn detached(&self) -> Self {
        let mut column = Place::column(1);
        self.place().append_to(&mut column);
        Self(Arc::new(column.finish()), 0)
    }

    fn place(&self) -> Place<'_> {
        Place::at(&self.0, self.1)
    }
}

/// The range to read for a place, with its record's frame.
fn framed(place: &Place) -> Range<u64> {
    let (before, after) =
        if place.kind == PlaceKind::Record { (MAGIC, RECORD_TRAILER) } else { (0, 0) };
    place.offset.saturating_sub(before)
        ..place.offset.saturating_add(place.size).saturating_add(after)
}

/// `bytes` are the [`framed`] range.
fn checked_payload(kind: PlaceKind, bytes: Bytes) -> Option<Bytes> {
    match kind {
        PlaceKind::Range(Some(crc)) => (crc32fast::hash(&bytes) == crc).then_some(bytes),
        PlaceKind::Record => {
            RecordCheck::whole(&bytes).ok()?;
            Some(bytes.slice(MAGIC as usize..bytes.len() - RECORD_TRAILER as usize))
        }
        _ => Some(bytes),
    }
}

fn unreadable<E: Into<BoxError>>(file: &RangeReader) -> impl Fn(E) -> Error {
    |cause| Error::Unreadable { path: file.path().display().to_string(), cause: cause.into() }
}

impl View {
    fn gap(&self) -> u64 {
        if self.is_remote { REMOTE_GAP } else { LOCAL_GAP }
    }

    /// The most memory that reading a BLOB of this size takes.
    pub fn weight_of(&self, size: u64) -> u64 {
        size.saturating_add(self.gap())
    }

    fn file_at(&self, place: &Place) -> Arc<RangeReader> {
        match place.name {
            [] => self.file(place.file),
            name => self.file(place.file).join(&String::from_utf8_lossy(name)).into(),
        }
    }

    /// Adds a table's BLOB to a hash of [places](stamps::add_place).
    pub fn add_place(&self, sum: u64, place: &Place) -> u64 {
        match Descriptor::parts_of(place.name) {
            Ok((uri, offset, _)) => stamps::add_place(sum, uri, offset),
            Err(_) => stamps::add_place(
                sum,
                &self.file(place.file).path().to_string_lossy(),
                place.offset,
            ),
        }
    }

    /// The resolver and its descriptor for a table's BLOB.
    fn described(&self, place: &Place) -> Result<Option<(&Resolver, Descriptor)>, ReadError> {
        let Some(table) = self.table() else { return Ok(None) };
        let descriptor = match place.kind {
            PlaceKind::Described => {
                Descriptor::from_bytes(place.name).map_err(ResolveError::from)?
            }
            _ => Descriptor::new(
                self.file_at(place).path().to_string_lossy(),
                place.offset,
                Some(place.size),
            ),
        };
        Ok(Some((&table.resolver, descriptor)))
    }

    /// Reads BLOBs into memory, with one read for those that are neighbours.
    pub async fn read_all(&self, blobs: Vec<StoredBlob>) -> Result<Vec<Bytes>, Error> {
        let mut found = self.read_ranges(&blobs).await?;
        // What is left is of another kind, or has failed its check. The resolver tells which.
        let left: Vec<_> = (0..blobs.len()).filter(|at| found[*at].is_none()).collect();
        let described =
            left.iter().filter_map(|at| self.described(&blobs[*at].place()).transpose());
        let (resolvers, descriptors): (Vec<_>, Vec<_>) = described.collect::<Result<_, _>>()?;
        if let Some(resolver) = resolvers.first() {
            let all = resolver.read_all(&descriptors).await.map_err(ReadError::from)?;
            for ((at, bytes), descriptor) in left.into_iter().zip(all).zip(&descriptors) {
                found[at] = match bytes {
                    None => Some(resolver.read(descriptor).await.map_err(ReadError::from)?),
                    some => some,
                };
            }
        }
        let checked = |(bytes, blob): (Option<Bytes>, &StoredBlob)| {
            bytes.ok_or_else(|| unreadable(&self.file_at(&blob.place()))(WRONG_CRC))
        };
        found.into_iter().zip(&blobs).map(checked).collect()
    }

    /// Gives the bytes that pass their check.
    async fn read_ranges(&self, blobs: &[StoredBlob]) -> Result<Vec<Option<Bytes>>, Error> {
        let places: Vec<_> = blobs.iter().map(StoredBlob::place).collect();
        let ranges = places.iter().enumerate().filter(|it| it.1.kind != PlaceKind::Described);
        let ranges = ranges.map(|(at, place)| ((place.file, place.name), framed(place), at));
        let reads = merge(ranges.collect(), self.gap(), LARGEST_READ);
        let (mut found, mut waiting) = (vec![None; blobs.len()], FuturesUnordered::new());
        let mut keep = |read: &Merged<_>, all: Bytes| {
            for (at, range) in &read.members {
                let own = (range.start - read.span.start) as usize
                    ..(range.end - read.span.start) as usize;
                found[*at] = checked_payload(places[*at].kind, all.slice(own));
            }
        };
        for read in &reads {
            let file = self.file_at(&places[read.members[0].0]);
            match file.read_cached(&read.span) {
                Some(all) => keep(read, all),
                None => waiting
                    .push(self.read_apart(file, read.span.clone()).map_ok(move |all| (read, all))),
            }
        }
        while let Some((read, all)) = waiting.try_next().await? {
            keep(read, all);
        }
        Ok(found)
    }

    /// Reads the first `size` bytes of a BLOB that has more. It checks no CRC.
    pub async fn read_head(&self, blob: &StoredBlob, size: u64) -> Result<Bytes, Error> {
        let place = blob.place();
        match self.described(&place)? {
            Some((resolver, blob)) => {
                Ok(resolver.read_range(&blob, 0..size).await.map_err(ReadError::from)?)
            }
            None => self.read_apart(self.file_at(&place), place.offset..place.offset + size).await,
        }
    }

    async fn read_apart(&self, file: Arc<RangeReader>, range: Range<u64>) -> Result<Bytes, Error> {
        let _turn = self.reads.acquire().await;
        file.clone().read(range).await.map_err(unreadable(&file))
    }

    /// Reads a BLOB of any size in chunks. If it is damaged, an error comes in place of the last.
    pub fn stream(self: Arc<Self>, blob: StoredBlob) -> BoxStream<'static, Result<Bytes, Error>> {
        let open = async move {
            let place = blob.place();
            if let Some((resolver, blob)) = self.described(&place)? {
                let chunks = resolver.stream(&blob).await.map_err(ReadError::from)?;
                return Ok::<_, Error>(chunks.map_err(|it| ReadError::from(it).into()).boxed());
            }
            let (file, kind, Range { start, end }) =
                (self.file_at(&place), place.kind, framed(&place));
            let next = move |(at, mut sum): (u64, crc32fast::Hasher)| {
                let (view, file) = (self.clone(), file.clone());
                async move {
                    let until = end.min(at.saturating_add(STREAM_CHUNK));
                    if at == end {
                        return Ok(None);
                    }
                    let chunk = view.read_apart(file.clone(), at..until).await?;
                    sum.update(&chunk);
                    match kind {
                        PlaceKind::Range(Some(crc))
                            if until == end && sum.clone().finalize() != crc =>
                        {
                            Err(unreadable(&file)(WRONG_CRC))
                        }
                        _ => Ok(Some((chunk, (until, sum)))),
                    }
                }
            };
            Ok(stream::try_unfold((start, crc32fast::Hasher::new()), next).boxed())
        };
        open.try_flatten_stream().boxed()
    }
}
