//! Writes that go through only while a file is as the writer last saw it. A process may pause for
//! any time after it has looked, and must not undo what others did meanwhile.

use std::fs::{self, File, Metadata};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::atomic::Ordering::Relaxed;

use opendal::ErrorKind;
use rustix::fs::{CWD, RenameFlags, renameat_with};
use rustix::io::Errno;

use crate::{Object, io_error, rejects_the_condition};

/// What must be under a name for a new file to get it.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Condition {
    Any,
    Absent,
    /// The object with this ETag, or the local file with this inode, size and time.
    Version(String),
}

fn unmet() -> io::Error {
    io::Error::new(io::ErrorKind::AlreadyExists, "another process has written it meanwhile")
}

impl Condition {
    pub(crate) fn of_file(path: &Path) -> io::Result<Self> {
        let version = |it: Metadata| (it.ino(), it.len(), it.mtime(), it.mtime_nsec());
        match path.metadata() {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Self::Absent),
            found => Ok(Self::Version(format!("{:?}", version(found?)))),
        }
    }

    pub(crate) async fn of_object(object: &Object) -> opendal::Result<Self> {
        match object.operator().stat(&object.key).await {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(Self::Absent),
            found => Ok(found?.etag().map_or(Self::Any, |tag| Self::Version(tag.to_owned()))),
        }
    }

    pub(crate) fn rename(&self, from: &Path, to: &Path) -> io::Result<()> {
        let _lock = match self {
            Self::Any => return fs::rename(from, to),
            Self::Absent => match renameat_with(CWD, from, CWD, to, RenameFlags::NOREPLACE) {
                Err(Errno::EXIST) => return Err(unmet()),
                // The file system lacks the flag, as NFS does.
                Err(Errno::INVAL | Errno::NOSYS) => None,
                renamed => return Ok(renamed?),
            },
            Self::Version(_) => {
                // NFS locks only a file that is open for writing.
                let old = File::options().write(true).open(to).or_else(|_| File::open(to))?;
                match old.lock() {
                    Err(error) if error.kind() != io::ErrorKind::Unsupported => return Err(error),
                    _ => Some(old),
                }
            }
        };
        if Self::of_file(to)? == *self { fs::rename(from, to) } else { Err(unmet()) }
    }

    /// Itself, or `Any` if the store is known to lack it.
    pub(crate) fn within_reach_of(&self, object: &Object) -> Self {
        let can = object.operator().info().capability();
        let is_offered = match self {
            Self::Absent => can.write_with_if_not_exists,
            _ => can.write_with_if_match,
        };
        let is_lacking = !is_offered || object.bucket.lacks(self).load(Relaxed);
        if is_lacking { Self::Any } else { self.clone() }
    }

    pub(crate) async fn writer(&self, object: &Object) -> opendal::Result<opendal::Writer> {
        let writer = object.operator().writer_with(&object.key);
        match self {
            Self::Any => writer.await,
            Self::Absent => writer.if_not_exists(true).await,
            Self::Version(tag) => writer.if_match(tag).await,
        }
    }

    /// The error for a write that failed. If the store lacks the condition, or refuses one that
    /// holds, the next try goes without it.
    pub(crate) async fn explain(&self, error: opendal::Error, object: &Object) -> io::Error {
        let is_unmet = error.kind() == ErrorKind::ConditionNotMatch;
        if *self == Self::Any || !(is_unmet || rejects_the_condition(&error)) {
            return io_error(error);
        }
        if !is_unmet || Self::of_object(object).await.is_ok_and(|now| now == *self) {
            object.bucket.lacks(self).store(true, Relaxed);
        }
        unmet()
    }
}
