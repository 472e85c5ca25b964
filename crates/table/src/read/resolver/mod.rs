//! Turns descriptors into bytes.

mod cells;
mod operator;
mod records;

use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use blobflow_blob::{Descriptor, RecordCheck, has_records};
use blobflow_storage::{Merged, merge};
use bytes::Bytes;
use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};
use paimon::io::{FileIO, FileRead};

use self::records::{Recent, framed};
use crate::base::io::is_gone;
use crate::{ReadError, ResolveError, Table};

pub use self::cells::BATCH_BYTES;

/// Ranges at most this far apart are read as one.
const MERGE_GAP: u64 = 16 << 10;
/// Merging stops at this size.
const MERGE_SPAN: u64 = 8 << 20;
const READS_AT_ONCE: usize = 8;
pub(crate) const STREAM_CHUNK: u64 = 1 << 20;

/// Reads the bytes that descriptors point to. It needs no job, and clones are cheap.
///
/// A descriptor is data, so it is followed only into the table's warehouse and the folders given
/// to [`Resolver::allow`]. Bytes from a table's `.blob` file are checked against their record's CRC.
///
/// ```no_run
/// use blobflow_blob::Descriptor;
/// use blobflow_table::{Resolver, Table};
///
/// # async fn show(cell: &[u8]) -> Result<(), Box<dyn std::error::Error>> {
/// let resolver = Resolver::open(&Table::new("/data/warehouse", "images")?).await?;
/// let image = Descriptor::from_bytes(cell)?;
/// let header = resolver.read_range(&image, 0..16).await?;
/// let whole = resolver.read(&image).await?;
/// # Ok(()) }
/// ```
#[derive(Clone, Debug)]
pub struct Resolver {
    io: FileIO,
    /// Each ends in a slash.
    folders: Arc<[String]>,
    pub(crate) null_on_missing: bool,
    pub(crate) recent: Arc<Recent>,
}

impl Resolver {
    /// A resolver for the descriptors of `table`, and of any table in its warehouse.
    pub async fn open(table: &Table) -> Result<Self, ReadError> {
        Ok(Self::of(&table.open().await?))
    }

    /// A resolver for a table that is open already.
    #[doc(hidden)]
    pub fn of(table: &paimon::Table) -> Self {
        // A catalog may put a table anywhere. Unless it lies in `WAREHOUSE/NAME.db`, only its own
        // folder is trusted.
        let above = table.location().rsplit_once('/').and_then(|(it, _)| it.rsplit_once('/'));
        let warehouse = match above {
            Some((warehouse, database))
                if database.ends_with(".db") && !warehouse.ends_with(":/") =>
            {
                warehouse
            }
            _ => table.location(),
        };
        Self {
            io: table.file_io().clone(),
            folders: [prefix(warehouse)].into(),
            null_on_missing: false,
            recent: Arc::default(),
        }
    }

    /// Also follows descriptors into this folder.
    #[must_use]
    pub fn allow(mut self, folder: impl AsRef<Path>) -> Self {
        let folder = folder.as_ref();
        let is_url = folder.to_string_lossy().contains("://");
        let full = if is_url { Ok(folder.to_owned()) } else { std::path::absolute(folder) };
        let added = full.map(|folder| prefix(&folder.to_string_lossy()));
        self.folders = self.folders.iter().cloned().chain(added).collect();
        self
    }

    /// In batches of rows, gives NULL for a BLOB whose file is gone. By default that is an error.
    #[must_use]
    pub fn null_on_missing(mut self, enabled: bool) -> Self {
        self.null_on_missing = enabled;
        self
    }

    /// Reads one BLOB into memory.
    pub async fn read(&self, blob: &Descriptor) -> Result<Bytes, ResolveError> {
        let found = self.read_all(std::slice::from_ref(blob)).await?.pop().flatten();
        found.ok_or_else(|| ResolveError::Missing(shown(blob.uri())))
    }

    /// Reads a part of one BLOB. The range counts from the BLOB's start. A CRC covers a whole
    /// record, so this alone checks none.
    pub async fn read_range(
        &self,
        blob: &Descriptor,
        range: Range<u64>,
    ) -> Result<Bytes, ResolveError> {
        let Range { start, end } = self.extent(blob).await?;
        if range.start > range.end || range.end > end - start {
            return Err(ResolveError::OutOfRange { range, length: end - start });
        }
        let (file, _) = self.open_file(blob.uri(), start + range.end).await?;
        read_exactly(&*file, blob.uri(), start + range.start..start + range.end).await
    }

    /// Reads one BLOB of any size, 1 MiB at a time. If it is damaged, an error comes in place of the
    /// last chunk.
    pub async fn stream(
        &self,
        blob: &Descriptor,
    ) -> Result<BoxStream<'static, Result<Bytes, ResolveError>>, ResolveError> {
        let (uri, extent) = (blob.uri().to_owned(), self.extent(blob).await?);
        let (file, size) = self.open_file(&uri, extent.end).await?;
        let whole = framed(&uri, &extent);
        let check = has_records(&uri).then(|| RecordCheck::new(whole.end - whole.start));
        let reading =
            Streaming { resolver: self.clone(), file, uri, at: extent.start, extent, size, check };
        let chunks = stream::try_unfold(reading, async |mut reading| {
            Ok(reading.next().await?.map(|chunk| (chunk, reading)))
        });
        Ok(chunks.boxed())
    }

    /// Reads many BLOBs into memory, with one read for those that are neighbours in a file.
    ///
    /// The results are in the order given, with `None` where the file is gone.
    pub async fn read_all(&self, blobs: &[Descriptor]) -> Result<Vec<Option<Bytes>>, ResolveError> {
        let mut extents = Vec::with_capacity(blobs.len());
        for (position, blob) in blobs.iter().enumerate() {
            let extent = unless_missing(self.extent(blob).await)?;
            extents.extend(extent.map(|extent| (blob.uri(), extent, position)));
        }
        let reads = merge(extents, MERGE_GAP, MERGE_SPAN).into_iter().map(|read| async move {
            let found = unless_missing(self.fetch(&read).await)?;
            let Some((start, bytes)) = found else { return Ok::<_, ResolveError>(Vec::new()) };
            let at = |offset| (offset - start) as usize;
            // A slice would keep the gaps alive, and they can be far larger than small BLOBs.
            let cut = |range: &Range<u64>| match range.end - range.start < MERGE_GAP {
                true => Bytes::copy_from_slice(&bytes[at(range.start)..at(range.end)]),
                false => bytes.slice(at(range.start)..at(range.end)),
            };
            Ok(read.members.iter().map(|(position, range)| (*position, cut(range))).collect())
        });
        let mut reads = stream::iter(reads.collect::<Vec<_>>()).buffer_unordered(READS_AT_ONCE);
        let mut values = vec![None; blobs.len()];
        while let Some(found) = reads.try_next().await? {
            found.into_iter().for_each(|(position, bytes)| values[position] = Some(bytes));
        }
        Ok(values)
    }

    async fn extent(&self, blob: &Descriptor) -> Result<Range<u64>, ResolveError> {
        let end = match blob.length() {
            Some(length) => blob.offset().saturating_add(length),
            None => self.size(blob.uri()).await?.max(blob.offset()),
        };
        Ok(blob.offset()..end)
    }

    /// Gives checked bytes that cover `read`, and their offset.
    async fn fetch(&self, read: &Merged<&str>) -> Result<(u64, Bytes), ResolveError> {
        let (file, size) = self.open_file(read.file, read.span.end).await?;
        let Range { start, end } = framed(read.file, &read.span);
        let bytes = read_exactly(&*file, read.file, start..end.min(size)).await?;
        let extents: Vec<_> = read.members.iter().map(|(_, extent)| extent.clone()).collect();
        self.check_records(read.file, &extents, (start, &bytes)).await?;
        Ok((start, bytes))
    }

    /// Opens a file and checks that it reaches `end`, so that a wrong descriptor cannot cause a
    /// huge allocation. Also gives its size.
    pub(crate) async fn open_file(
        &self,
        uri: &str,
        end: u64,
    ) -> Result<(Box<dyn FileRead>, u64), ResolveError> {
        let size = self.size(uri).await?;
        if size < end {
            let cause = format!("it has {size} bytes, and a descriptor needs {end}").into();
            return Err(ResolveError::Unreadable { uri: shown(uri), cause });
        }
        let file = self.io.new_input(self.permitted(uri)?).map_err(classify(uri))?;
        Ok((Box::new(file.reader().await.map_err(classify(uri))?), size))
    }

    async fn size(&self, uri: &str) -> Result<u64, ResolveError> {
        let file = self.io.new_input(self.permitted(uri)?).map_err(classify(uri))?;
        Ok(file.metadata().await.map_err(classify(uri))?.size)
    }

    pub(crate) fn permitted<'a>(&self, uri: &'a str) -> Result<&'a str, ResolveError> {
        let path = without_file_scheme(uri);
        let inside = self.folders.iter().any(|folder| path.starts_with(folder));
        let permitted = inside && !path.split('/').any(|part| part == "..");
        permitted.then_some(path).ok_or_else(|| ResolveError::Refused(shown(uri)))
    }
}

/// A BLOB that is being streamed.
struct Streaming {
    resolver: Resolver,
    file: Box<dyn FileRead>,
    uri: String,
    size: u64,
    extent: Range<u64>,
    at: u64,
    check: Option<RecordCheck>,
}

impl Streaming {
    async fn next(&mut self) -> Result<Option<Bytes>, ResolveError> {
        let (uri, extent) = (&self.uri, &self.extent);
        let own = self.at..extent.end.min(self.at.saturating_add(STREAM_CHUNK));
        if own.is_empty() {
            return Ok(None);
        }
        // The first and the last read take the record's frame with them.
        let (whole, is_last) = (framed(uri, extent), own.end == extent.end);
        let start = if own.start == extent.start { whole.start } else { own.start };
        let end = if is_last { whole.end.min(self.size) } else { own.end };
        let bytes = read_exactly(&*self.file, uri, start..end).await?;
        if let Some(check) = &mut self.check {
            check.update(&bytes);
        }
        if self.check.take_if(|_| is_last).is_some_and(|check| check.finish().is_err()) {
            self.resolver.check_records(uri, std::slice::from_ref(extent), (0, &[])).await?;
        }
        self.at = own.end;
        Ok(Some(bytes.slice((own.start - start) as usize..(own.end - start) as usize)))
    }
}

pub(crate) async fn read_exactly(
    file: &dyn FileRead,
    uri: &str,
    range: Range<u64>,
) -> Result<Bytes, ResolveError> {
    if range.is_empty() {
        return Ok(Bytes::new());
    }
    let bytes = file.read(range.clone()).await.map_err(classify(uri))?;
    if bytes.len() as u64 != range.end - range.start {
        let cause = "the file shrank during the read".into();
        return Err(ResolveError::Unreadable { uri: shown(uri), cause });
    }
    Ok(bytes)
}

fn unless_missing<T>(result: Result<T, ResolveError>) -> Result<Option<T>, ResolveError> {
    match result {
        Err(ResolveError::Missing(_)) => Ok(None),
        other => other.map(Some),
    }
}

fn classify(uri: &str) -> impl Fn(paimon::Error) -> ResolveError {
    move |error| match is_gone(&error) {
        true => ResolveError::Missing(shown(uri)),
        false => ResolveError::Unreadable { uri: shown(uri), cause: error.into() },
    }
}

fn prefix(folder: &str) -> String {
    format!("{}/", without_file_scheme(folder).trim_end_matches('/'))
}

/// Paimon writes `file:` before a plain path, with no percent-encoding.
fn without_file_scheme(uri: &str) -> &str {
    let path = uri.strip_prefix("file://").or(uri.strip_prefix("file:"));
    path.filter(|path| path.starts_with('/')).unwrap_or(uri)
}

pub(crate) fn shown(uri: &str) -> String {
    match url::Url::parse(uri) {
        Ok(url) if url.has_host() => {
            format!(
                "{}://{}",
                url.scheme(),
                &url[url::Position::BeforeHost..url::Position::AfterPath]
            )
        }
        _ => uri.to_owned(),
    }
}
