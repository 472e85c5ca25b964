//! An open bucket, and a key in it.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use opendal::{Buffer, ErrorKind, Operator};
use tokio::sync::OnceCell;

use super::condition::Condition;
use super::parts::PartSizes;
use crate::{StorageError, io_error};

/// A connection to one bucket. Clones share it.
#[derive(Clone, Debug)]
pub struct Bucket(pub(super) Arc<OpenBucket>);

#[derive(Debug)]
pub(super) struct OpenBucket {
    /// `SCHEME://NAME`
    pub root: String,
    pub operator: Operator,
    pub single_writer: bool,
    pub part_sizes: PartSizes,
    pub found_exclusive: OnceCell<()>,
    pub lacks_conditions: [AtomicBool; 2],
}

impl Bucket {
    /// Whether the store has been found to lack this kind of condition.
    pub(crate) fn lacks(&self, condition: &Condition) -> &AtomicBool {
        &self.0.lacks_conditions[usize::from(*condition == Condition::Absent)]
    }

    pub(crate) fn part_sizes(&self) -> PartSizes {
        self.0.part_sizes
    }

    /// The object `key` of this bucket, which need not exist.
    pub fn object(&self, key: impl Into<String>) -> Object {
        Object { bucket: self.clone(), key: key.into() }
    }

    /// Extracts the key from a URL made by [`Object::url`]. `None` if the URL is in another bucket.
    pub fn key_of<'a>(&self, url: &'a str) -> Option<&'a str> {
        url.strip_prefix(&self.0.root)?.strip_prefix('/')
    }
}

/// An object or a folder, which need not exist.
#[derive(Clone, Debug)]
pub struct Object {
    /// The bucket that holds it.
    pub bucket: Bucket,
    /// Its path in the bucket, with no leading slash.
    pub key: String,
}

impl Object {
    /// Its address, such as `s3://bucket/key`.
    pub fn url(&self) -> String {
        format!("{}/{}", self.bucket.0.root, self.key)
    }

    /// The client of its bucket.
    pub fn operator(&self) -> &Operator {
        &self.bucket.0.operator
    }

    /// The object `name` in the folder that this one names.
    pub fn join(&self, name: &str) -> Self {
        let key = format!("{}/{name}", self.key.trim_end_matches('/'));
        self.bucket.object(key.trim_start_matches('/'))
    }

    /// Creates the object, and fails if it already exists. If the request was retried, the existing
    /// object may be the one that an earlier attempt created.
    pub async fn create(&self, bytes: Buffer) -> opendal::Result<()> {
        let write = self.operator().write_with(&self.key, bytes);
        write.if_not_exists(!self.bucket.0.single_writer).await.map(drop)
    }

    /// Checks that [`Object::create`] really refuses to overwrite, by creating a probe object in
    /// this folder twice. Some stores silently ignore the if-absent condition.
    pub async fn check_exclusive(&self) -> Result<(), StorageError> {
        if self.bucket.0.single_writer {
            return Ok(());
        }
        let probe = self.join(&format!(".probe-{}", uuid::Uuid::new_v4().simple()));
        let check = async || {
            let outcomes = [probe.create("1".into()).await, probe.create("2".into()).await];
            let kinds = outcomes.each_ref().map(|it| it.as_ref().err().map(opendal::Error::kind));
            let _ = probe.operator().delete(&probe.key).await;
            let refusal = || StorageError::NotExclusive(self.bucket.0.root.clone());
            match (kinds, outcomes.into_iter().find_map(Result::err)) {
                (
                    [None | Some(ErrorKind::ConditionNotMatch), Some(ErrorKind::ConditionNotMatch)],
                    _,
                ) => Ok(()),
                (_, Some(error)) if !rejects_the_condition(&error) => Err(io_error(error).into()),
                _ => Err(refusal()),
            }
        };
        self.bucket.0.found_exclusive.get_or_try_init(check).await.copied()
    }
}

/// Whether a conditional write failed because the store lacks that condition.
pub fn rejects_the_condition(error: &opendal::Error) -> bool {
    error.kind() == ErrorKind::Unsupported || error.message().contains("NotImplemented")
}
