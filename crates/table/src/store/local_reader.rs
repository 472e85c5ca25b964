//! Reads local files without opendal's costs, and on few threads.
//!
//! opendal zeroes two buffers of 2 MiB for each read of unknown length, and a commit makes many
//! such reads of a few hundred bytes. It also keeps a reader's file open, and merging a primary-key
//! bucket has a reader for each of its files.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::path::{Component, Path};
use std::sync::{Arc, LazyLock};

use opendal::raw::{OpDelete, RpRead, new_std_io_error, new_task_join_error, oio};
use opendal::{Buffer, BytesRange, Result};
use tokio::runtime::{Builder, Runtime};
use tokio::sync::Semaphore;
use tokio::task::spawn_blocking;

const THREADS: usize = 8;
/// The room for a file of unknown length. Most snapshots and manifests fit.
const FIRST_GUESS: u64 = 8 << 10;
/// A larger range may come from a damaged file, so it is checked before anything is allocated.
const TRUSTED_SIZE: u64 = 16 << 20;

/// Runs the file operations of `work` in one small pool for the whole process.
///
/// They come in bursts, which would grow the caller's pool to dozens of threads. Its other work
/// then keeps those alive by visiting each in turn, and the allocator keeps a heap for each.
pub(crate) async fn on_disk<T>(work: impl Future<Output = T>) -> T {
    static POOL: LazyLock<Option<Runtime>> = LazyLock::new(|| {
        Builder::new_current_thread().max_blocking_threads(THREADS).thread_name("disk").build().ok()
    });
    let mut work = std::pin::pin!(work);
    std::future::poll_fn(|waker| {
        let _there = POOL.as_ref().map(Runtime::enter);
        work.as_mut().poll(waker)
    })
    .await
}

/// A local reader, lister or deleter that works [`on_disk`].
pub(crate) struct OnDisk<T>(pub T);

impl<R: oio::Read> oio::Read for OnDisk<R> {
    async fn open(&self, range: BytesRange) -> Result<(RpRead, Box<dyn oio::ReadStreamDyn>)> {
        on_disk(self.0.open(range)).await
    }

    async fn read(&self, range: BytesRange) -> Result<(RpRead, Buffer)> {
        on_disk(self.0.read(range)).await
    }
}

impl oio::List for OnDisk<oio::Lister> {
    async fn next(&mut self) -> Result<Option<oio::Entry>> {
        on_disk(self.0.next()).await
    }
}

impl oio::Delete for OnDisk<oio::Deleter> {
    async fn delete(&mut self, path: &str, op: OpDelete) -> Result<()> {
        // Deleting a large file is slow, and a commit's reads must not wait for that.
        static DELETES: Semaphore = Semaphore::const_new(THREADS / 2);
        let _turn = DELETES.acquire().await;
        on_disk(self.0.delete(path, op)).await
    }

    async fn close(&mut self) -> Result<()> {
        on_disk(self.0.close()).await
    }
}

pub(crate) struct LocalReader {
    path: Arc<Path>,
    inner: oio::Reader,
}

impl LocalReader {
    /// `path` is relative to the root, as opendal has it.
    pub(crate) fn new(path: &str, inner: oio::Reader) -> Self {
        Self { path: Path::new("/").join(path).into(), inner }
    }

    /// opendal refuses a path with `..`, and that must hold here too.
    fn is_refused(&self) -> bool {
        self.path.components().any(|it| it == Component::ParentDir)
    }

    /// Reads `size` bytes, or else all. They are allocated here, so that the pool's heaps stay empty.
    async fn bytes(&self, offset: u64, size: Option<u64>) -> Result<Buffer> {
        let mut room = size.filter(|size| *size <= TRUSTED_SIZE).unwrap_or(FIRST_GUESS);
        loop {
            let (path, mut bytes) = (self.path.clone(), Vec::with_capacity(room as usize));
            let read = move || {
                let mut file = File::open(path)?;
                let rest = file.metadata()?.len().saturating_sub(offset);
                let needed = size.unwrap_or(rest);
                if needed > room && needed <= rest {
                    return Ok(Err(needed));
                }
                file.seek(SeekFrom::Start(offset))?;
                let count = file.take(needed.min(room)).read_to_end(&mut bytes)?;
                match size.is_some_and(|size| size != count as u64) {
                    true => Err(io::ErrorKind::UnexpectedEof.into()),
                    false => Ok(Ok(bytes)),
                }
            };
            match spawn_blocking(read)
                .await
                .map_err(new_task_join_error)?
                .map_err(new_std_io_error)?
            {
                Ok(bytes) => return Ok(bytes.into()),
                Err(needed) => room = needed,
            }
        }
    }
}

impl oio::Read for LocalReader {
    async fn open(&self, range: BytesRange) -> Result<(RpRead, Box<dyn oio::ReadStreamDyn>)> {
        if range.size().is_some() {
            return self.read(range).await.map(|(reply, bytes)| (reply, Box::new(bytes) as _));
        }
        if !range.is_full() || self.is_refused() {
            return self.inner.open(range).await;
        }
        Ok((RpRead::default(), Box::new(self.bytes(0, None).await?)))
    }

    async fn read(&self, range: BytesRange) -> Result<(RpRead, Buffer)> {
        if range.size().is_none() || self.is_refused() {
            return self.inner.read(range).await;
        }
        Ok((RpRead::default(), self.bytes(range.offset(), range.size()).await?))
    }
}

#[cfg(test)]
mod tests {
    use opendal::ErrorKind;

    use crate::store::exclusive::operator;

    #[tokio::test]
    async fn a_file_is_read_whole_or_in_part_and_a_missing_one_is_not_found() {
        let (folder, storage) = (tempfile::tempdir().unwrap(), operator(None, None, None).unwrap());
        let path = |name: &str| format!("{}/{name}", folder.path().display());
        for size in [0, 5, 3 << 20] {
            let bytes: Vec<_> = (0..size).map(|n| (n % 251) as u8).collect();
            std::fs::write(path("a b%20é"), &bytes).unwrap();
            assert!(storage.read(&path("a b%20é")).await.unwrap().to_vec() == bytes);
        }
        let part = storage.read_with(&path("a b%20é")).range(2..5).await.unwrap();
        assert_eq!(part.to_vec(), [2, 3, 4]);
        let rest = storage.read_with(&path("a b%20é")).range(7..).await.unwrap();
        assert_eq!((rest.len(), rest.to_vec()[0]), ((3 << 20) - 7, 7));
        std::fs::create_dir(path("below")).unwrap();
        for name in ["absent", "below/../a b%20é"] {
            assert_eq!(storage.read(&path(name)).await.err().unwrap().kind(), ErrorKind::NotFound);
        }
    }
}
