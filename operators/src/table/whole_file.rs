//! Reads a whole local file in one call.
//!
//! opendal zeroes two buffers of 2 MiB for each read of unknown length, and a commit makes many
//! such reads of a few hundred bytes.

use std::path::{Component, Path, PathBuf};

use opendal::raw::{RpRead, new_std_io_error, oio};
use opendal::{Buffer, BytesRange, Result};

pub(super) struct LocalReader {
    path: PathBuf,
    inner: oio::Reader,
}

impl LocalReader {
    /// `path` is relative to the root, as opendal has it.
    pub(super) fn new(path: &str, inner: oio::Reader) -> Self {
        Self { path: Path::new("/").join(path), inner }
    }
}

impl oio::Read for LocalReader {
    async fn open(&self, range: BytesRange) -> Result<(RpRead, Box<dyn oio::ReadStreamDyn>)> {
        // opendal refuses a path with `..`, and that must hold for whole files too.
        if !range.is_full() || self.path.components().any(|it| it == Component::ParentDir) {
            return self.inner.open(range).await;
        }
        let bytes = tokio::fs::read(&self.path).await.map_err(new_std_io_error)?;
        Ok((RpRead::default(), Box::new(Buffer::from(bytes))))
    }

    async fn read(&self, range: BytesRange) -> Result<(RpRead, Buffer)> {
        self.inner.read(range).await
    }
}

#[cfg(test)]
mod tests {
    use opendal::ErrorKind;

    use crate::table::exclusive::operator;

    #[tokio::test]
    async fn a_file_is_read_whole_or_in_part_and_a_missing_one_is_not_found() {
        let (folder, storage) = (tempfile::tempdir().unwrap(), operator(None, None).unwrap());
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
