//! The one place where lists are opened.

use std::fs::{self, File, Metadata};
use std::io::{self, Read, Seek, SeekFrom};
use std::ops::Range;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use bytes::Bytes;
use parquet::file::reader::{ChunkReader, Length};
use serde::{Deserialize, Serialize};
use tokio_util::sync::CancellationToken;
use xxhash_rust::xxh3::{Xxh3, xxh3_64};

use super::folders::FolderColumns;
use super::objects::{ListObject, Ranges};
use super::tree::Root;
use crate::error::check_stop;

/// What can be learnt of a file without reading it.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Stat {
    pub size: u64,
    /// A hash of the metadata. It changes with any write, but also with a touch or a copy.
    pub stamp: u64,
    /// In nanoseconds. Survives a move.
    pub modified: i64,
    changed: SystemTime,
}

impl Stat {
    pub fn of(metadata: &Metadata) -> Self {
        let times =
            [metadata.mtime(), metadata.mtime_nsec(), metadata.ctime(), metadata.ctime_nsec()];
        let facts =
            times.map(i64::cast_unsigned).into_iter().chain([metadata.ino(), metadata.len()]);
        let since_epoch =
            Duration::new(metadata.ctime().max(0) as u64, metadata.ctime_nsec() as u32);
        Self {
            size: metadata.len(),
            stamp: xxh3_64(&facts.flat_map(u64::to_le_bytes).collect::<Vec<_>>()),
            modified: metadata
                .mtime()
                .wrapping_mul(1_000_000_000)
                .wrapping_add(metadata.mtime_nsec()),
            changed: UNIX_EPOCH + since_epoch,
        }
    }

    /// An object in a bucket is never half written, so [`Stat::has_rested`] is always true for it.
    pub fn of_object(size: u64, version: &str, modified: Option<SystemTime>) -> Self {
        // Some requests give the time only to the second.
        let seconds = modified
            .and_then(|time| time.duration_since(UNIX_EPOCH).ok())
            .unwrap_or_default()
            .as_secs();
        Self {
            size,
            stamp: xxh3_64(format!("{size} {seconds} {version}").as_bytes()),
            modified: seconds.cast_signed().wrapping_mul(1_000_000_000),
            changed: UNIX_EPOCH,
        }
    }

    pub fn unstamped(self) -> Self {
        Self { stamp: 0, ..self }
    }

    /// The stamp, once any further write is sure to change it. File times are coarse.
    pub fn settled_stamp(&self) -> Option<u64> {
        self.has_rested(Duration::from_secs(2)).then_some(self.stamp)
    }

    /// Whether the file has been left alone for `time`.
    pub fn has_rested(&self, time: Duration) -> bool {
        self.changed.elapsed().is_ok_and(|age| age >= time)
    }
}

/// A list that can be read more than once.
#[derive(Clone, Debug)]
pub(crate) struct ListFile {
    pub path: PathBuf,
    /// As of when it was listed.
    pub stat: Stat,
    /// For a list that is no local file. Its path may be a URL.
    pub object: Option<ListObject>,
    pub folders: FolderColumns,
    /// For a manifest, the folder whose files it lists.
    pub root: Option<Arc<Root>>,
}

impl ListFile {
    pub fn local(path: PathBuf, stat: Stat, folders: FolderColumns) -> Self {
        Self { path, stat, object: None, folders, root: None }
    }

    pub fn remote(
        path: PathBuf,
        stat: Stat,
        content: impl Ranges + 'static,
        stop: &CancellationToken,
    ) -> Self {
        let object = ListObject { content: Arc::new(content), size: stat.size, stop: stop.clone() };
        Self { object: Some(object), ..Self::local(path, stat, FolderColumns::default()) }
    }

    /// Where a fetcher finds it.
    pub fn uri(&self) -> String {
        self.object.as_ref().and_then(|it| it.content.url()).unwrap_or_else(|| uri_of(&self.path))
    }

    /// Names the file in messages and checkpoints.
    pub fn name(&self) -> String {
        self.path.to_string_lossy().into_owned()
    }

    pub fn open_at(&self, offset: u64) -> io::Result<Box<dyn Read + Send>> {
        if let Some(object) = &self.object {
            return Ok(Box::new(object.reader(offset)));
        }
        let mut file = File::open(&self.path)?;
        file.seek(SeekFrom::Start(offset))?;
        Ok(Box::new(file))
    }

    pub fn open_chunks(&self) -> io::Result<Chunks> {
        match &self.object {
            Some(object) => Ok(Chunks::Object(object.clone())),
            None => File::open(&self.path).map(Chunks::File),
        }
    }

    pub fn stat_now(&self) -> io::Result<Stat> {
        match self.object {
            // Each read checks the version.
            Some(_) => Ok(self.stat),
            None => Ok(Stat::of(&fs::metadata(&self.path)?)),
        }
    }

    /// Hashes the bytes in `ranges`.
    pub fn digest(
        &self,
        ranges: impl IntoIterator<Item = Range<u64>>,
        stop: &CancellationToken,
    ) -> io::Result<u64> {
        let (mut hasher, mut chunk) = (Xxh3::new(), vec![0; 1 << 16]);
        for range in ranges {
            let mut part = self.open_at(range.start)?.take(range.end.saturating_sub(range.start));
            while let length @ 1.. = part.read(&mut chunk)? {
                check_stop(stop)?;
                hasher.update(&chunk[..length]);
            }
        }
        Ok(hasher.digest())
    }
}

/// An absolute path as text. One that is not UTF-8 needs a URL's escapes.
pub(crate) fn uri_of(path: &Path) -> String {
    let escaped = || url::Url::from_file_path(path).map(String::from).unwrap_or_default();
    path.to_str().map_or_else(escaped, str::to_owned)
}

/// Identifies a file's content. Stored in checkpoints.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Fingerprint {
    pub size: u64,
    pub digest: u64,
    /// Tells a moved file from a new one with the same content.
    pub modified: i64,
    /// A hash of the file's size, times and inode. While it is unchanged, the content need not be
    /// hashed again.
    pub stamp: Option<u64>,
}

impl Fingerprint {
    /// `stamp` is the file's settled one from before it was hashed.
    pub fn of(file: &ListFile, digest: u64, stamp: Option<u64>) -> Self {
        Self { size: file.stat.size, digest, modified: file.stat.modified, stamp }
    }
}

/// A list as the Parquet reader wants it.
pub(crate) enum Chunks {
    File(File),
    Object(ListObject),
}

impl Length for Chunks {
    fn len(&self) -> u64 {
        match self {
            Self::File(file) => file.len(),
            Self::Object(object) => object.size,
        }
    }
}

impl ChunkReader for Chunks {
    type T = Box<dyn Read + Send>;

    fn get_read(&self, start: u64) -> parquet::errors::Result<Self::T> {
        Ok(match self {
            Self::File(file) => Box::new(file.get_read(start)?),
            Self::Object(object) => Box::new(object.reader(start)),
        })
    }

    fn get_bytes(&self, start: u64, length: usize) -> parquet::errors::Result<Bytes> {
        match self {
            Self::File(file) => file.get_bytes(start, length),
            Self::Object(object) => {
                match object.read(start..start.saturating_add(length as u64))? {
                    bytes if bytes.len() == length => Ok(bytes),
                    _ => Err(io::Error::from(io::ErrorKind::UnexpectedEof).into()),
                }
            }
        }
    }
}

/// Opens standard input or a named pipe. This can block for ever.
pub(crate) fn open_pipe(path: &Path) -> io::Result<Box<dyn Read + Send>> {
    Ok(if path == "-" { Box::new(io::stdin()) } else { Box::new(File::open(path)?) })
}

/// Whether `path` is something that can be read only once.
pub(crate) fn is_pipe(path: &Path) -> bool {
    path == "-" || fs::metadata(path).is_ok_and(|found| !found.is_file() && !found.is_dir())
}

pub(crate) fn pipe_name(path: &Path) -> String {
    if path == "-" { "standard input".to_owned() } else { format!("the pipe {}", path.display()) }
}
