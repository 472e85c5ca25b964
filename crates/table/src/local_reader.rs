//! Reads local files without opendal's costs.
//!
//! opendal zeroes two buffers of 2 MiB for each read of unknown length, and a commit makes many
//! such reads of a few hundred bytes. It also keeps a reader's file open, and merging a primary-key
//! bucket has a reader for each of its files.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::{Component, Path, PathBuf};

use opendal::raw::{RpRead, new_std_io_error, new_task_join_error, oio};
use opendal::{Buffer, BytesRange, Result};
use tokio::sync::Semaphore;

/// Limits concurrent reads, since each holds a file descriptor open.
static READS: Semaphore = Semaphore::const_new(16);

pub(super) struct LocalReader {
    path: PathBuf,
    inner: oio::Reader,
}

impl LocalReader {
    /// `path` is relative to the root, as opendal has it.
    pub(super) fn new(path: &str, inner: oio::Reader) -> Self {
        Self { path: Path::new("/").join(path), inner }
    }

    /// opendal refuses a path with `..`, and that must hold here too.
    fn is_refused(&self) -> bool {
        self.path.components().any(|it| it == Component::ParentDir)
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
        let bytes = tokio::fs::read(&self.path).await.map_err(new_std_io_error)?;
        Ok((RpRead::default(), Box::new(Buffer::from(bytes))))
    }

    async fn read(&self, range: BytesRange) -> Result<(RpRead, Buffer)> {
        let Some(size) = range.size().filter(|_| !self.is_refused()) else {
            return self.inner.read(range).await;
        };
        let (path, offset, _turn) = (self.path.clone(), range.offset(), READS.acquire().await);
        let read = move || {
            let file = File::open(path)?;
            // Check the range before allocating, since it may come from a damaged file.
            if offset.saturating_add(size) > file.metadata()?.len() {
                return Err(std::io::ErrorKind::UnexpectedEof.into());
            }
            let mut bytes = vec![0; size as usize];
            file.read_exact_at(&mut bytes, offset).map(|()| bytes)
        };
        let bytes = tokio::task::spawn_blocking(read).await.map_err(new_task_join_error)?;
        Ok((RpRead::default(), bytes.map_err(new_std_io_error)?.into()))
    }
}

#[cfg(test)]
mod tests {
    use opendal::ErrorKind;

    use crate::exclusive::operator;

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
