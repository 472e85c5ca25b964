//! Reads many small ranges of a local file or an object.

use std::fs::File;
use std::io::{self, IoSliceMut};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, LazyLock, OnceLock};

use bytes::Bytes;
use rustix::buffer::spare_capacity;
use rustix::io::{ReadWriteFlags, preadv2};
use rustix::process::{Resource, getrlimit};

use crate::{Object, io_error};

/// Copying more would hold up the other tasks of an async thread.
const LARGEST_CACHED: u64 = 4 << 20;

/// How many more files may stay open. The others are opened for each read.
static SPARE_DESCRIPTORS: LazyLock<AtomicU64> =
    LazyLock::new(|| (getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX) / 4).into());

/// A file that is only read, and never changes.
#[derive(Debug)]
pub struct RangeReader {
    path: PathBuf,
    object: Option<Object>,
    open: OnceLock<KeptOpen>,
}

#[derive(Debug)]
struct KeptOpen(File);

impl Drop for KeptOpen {
    fn drop(&mut self) {
        SPARE_DESCRIPTORS.fetch_add(1, Ordering::Relaxed);
    }
}

impl RangeReader {
    pub(super) fn new(path: PathBuf, object: Option<Object>) -> Self {
        Self { path, object, open: OnceLock::new() }
    }

    /// Takes this for a folder, and gives the file `name` in it.
    #[must_use]
    pub fn join(&self, name: &str) -> Self {
        Self::new(self.path.join(name), self.object.as_ref().map(|it| it.join(name)))
    }

    /// Its path or URL.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Reads a range if that takes no wait, because the file is open and the system has it in memory.
    pub fn read_cached(&self, range: &Range<u64>) -> Option<Bytes> {
        let KeptOpen(file) =
            self.open.get().filter(|_| range.end - range.start <= LARGEST_CACHED)?;
        let mut bytes = vec![0; (range.end - range.start) as usize];
        let read =
            preadv2(file, &mut [IoSliceMut::new(&mut bytes)], range.start, ReadWriteFlags::NOWAIT);
        (read == Ok(bytes.len())).then(|| bytes.into())
    }

    /// Reads a range, or fails with `UnexpectedEof`.
    pub async fn read(self: Arc<Self>, range: Range<u64>) -> io::Result<Bytes> {
        let size = (range.end - range.start) as usize;
        let bytes = match &self.object {
            _ if size == 0 => Bytes::new(),
            Some(it) => {
                it.operator().read_with(&it.key).range(range).await.map_err(io_error)?.to_bytes()
            }
            None => {
                // It is allocated here, so that the allocator keeps no heap for each blocking thread.
                let room = Vec::with_capacity(size);
                tokio::task::spawn_blocking(move || self.read_local(range.start, size, room))
                    .await??
            }
        };
        match bytes.len() == size {
            true => Ok(bytes),
            false => Err(io::Error::new(io::ErrorKind::UnexpectedEof, "it is cut short")),
        }
    }

    fn read_local(&self, start: u64, size: usize, room: Vec<u8>) -> io::Result<Bytes> {
        if let Some(KeptOpen(file)) = self.open.get() {
            return read_at(file, start, size, room);
        }
        let file = File::open(&self.path)?;
        let bytes = read_at(&file, start, size, room);
        let take_one = |spare: u64| spare.checked_sub(1);
        if SPARE_DESCRIPTORS.fetch_update(Ordering::Relaxed, Ordering::Relaxed, take_one).is_ok() {
            let _ = self.open.set(KeptOpen(file));
        }
        bytes
    }
}

/// Reads up to `size` bytes, into memory that is not cleared first.
fn read_at(file: &File, start: u64, size: usize, mut bytes: Vec<u8>) -> io::Result<Bytes> {
    while bytes.len() < size {
        let at = start + bytes.len() as u64;
        if rustix::io::retry_on_intr(|| rustix::io::pread(file, spare_capacity(&mut bytes), at))?
            == 0
        {
            break;
        }
    }
    bytes.truncate(size);
    Ok(bytes.into())
}

/// One read that serves several ranges, each given with the caller's number for it.
pub struct Merged<File> {
    /// The file to read.
    pub file: File,
    /// The range to read.
    pub span: Range<u64>,
    /// The ranges within it.
    pub members: Vec<(usize, Range<u64>)>,
}

/// Joins the ranges of a file that are at most `gap` apart, into reads of up to `size` bytes.
pub fn merge<File: Ord + Copy>(
    mut extents: Vec<(File, Range<u64>, usize)>,
    gap: u64,
    size: u64,
) -> Vec<Merged<File>> {
    extents.sort_unstable_by_key(|(file, extent, _)| (*file, extent.start));
    let mut reads: Vec<Merged<File>> = Vec::new();
    for (file, extent, number) in extents {
        match reads.last_mut() {
            Some(last)
                if last.file == file
                    && extent.start.saturating_sub(last.span.end) <= gap
                    && extent.end <= last.span.end.max(last.span.start + size) =>
            {
                last.span.end = last.span.end.max(extent.end);
                last.members.push((number, extent));
            }
            _ => reads.push(Merged { file, span: extent.clone(), members: vec![(number, extent)] }),
        }
    }
    reads
}
