//! Reads `s3://` URLs and their like, from the buckets that the user allows.

use std::io;
use std::ops::Bound;
use std::time::Duration;

use async_trait::async_trait;
use blobflow_storage::{Object, Storage, io_error, split};
use bytes::Bytes;
use futures::TryStreamExt;
use opendal::{Buffer, BufferStream, ErrorKind};

use crate::base::{
    BUCKET_NOT_ALLOWED, ByteRange, ByteStream, Opener, Reason, SettingError, StreamError,
};
use crate::setting::ALLOW_BUCKET;

const RETRY_FOR: Duration = Duration::from_secs(10);
/// How many times a download that breaks off is resumed.
const RECOVERIES: u32 = 5;

/// A fetch failure with a more exact reason than a user's opener can give.
#[derive(Debug, thiserror::Error)]
#[error("{1}")]
pub(crate) struct Classed(pub Reason, pub String);

fn failed(reason: Reason, detail: impl ToString) -> StreamError {
    StreamError::Failed(Box::new(Classed(reason, detail.to_string())))
}

#[derive(Clone)]
pub(crate) struct Objects {
    /// Folders, whose keys are empty or end in a slash.
    allowed: Vec<Object>,
}

impl Objects {
    pub(crate) fn new(storage: &Storage, allowed: &[String]) -> Result<Self, SettingError> {
        let storage = storage.streaming(RETRY_FOR);
        let folder = |url: &String| match url.contains("://") {
            true => storage.object(url),
            false => storage.object(&format!("s3://{url}")),
        };
        let allowed = allowed.iter().map(|url| folder(url).map(|object| object.join("")));
        let allowed = allowed.collect::<Result<_, _>>();
        Ok(Self { allowed: allowed.map_err(|error| SettingError::new(ALLOW_BUCKET, error))? })
    }

    pub(super) fn find(&self, uri: &str) -> Result<Object, StreamError> {
        let (scheme, bucket, key) =
            split(uri).map_err(|error| failed(Reason::InvalidUri, error))?;
        let url = format!("{scheme}://{bucket}/{key}");
        let folder = self.allowed.iter().find(|folder| url.starts_with(&folder.url()));
        let refusal = || failed(Reason::Refused, BUCKET_NOT_ALLOWED);
        match folder.ok_or_else(refusal)? {
            _ if url.ends_with('/') => Err(failed(Reason::InvalidUri, "it names a folder")),
            folder => Ok(folder.bucket.object(key)),
        }
    }
}

#[async_trait]
impl Opener for Objects {
    async fn open(
        &self,
        uri: &str,
        range: Option<ByteRange>,
    ) -> Result<Box<dyn ByteStream>, StreamError> {
        let (object, range) = (self.find(uri)?, range.unwrap_or_default());
        let end = range.length.map(|length| range.offset.saturating_add(length));
        let mut body = ObjectStream {
            object,
            stream: None,
            unread: Buffer::new(),
            position: range.offset,
            end,
            version: None,
            length: None,
            recoveries: 0,
        };
        if range.length != Some(0) {
            body.request().await.map_err(classify)?;
        }
        Ok(Box::new(body))
    }
}

struct ObjectStream {
    object: Object,
    stream: Option<BufferStream>,
    unread: Buffer,
    position: u64,
    end: Option<u64>,
    version: Option<String>,
    /// The declared size, when the whole object is read and not a range.
    length: Option<u64>,
    recoveries: u32,
}

impl ObjectStream {
    async fn request(&mut self) -> opendal::Result<()> {
        let mut reader = self.object.operator().reader_with(&self.object.key);
        if let Some(version) = &self.version {
            reader = reader.if_match(version);
        }
        let range =
            (Bound::Included(self.position), self.end.map_or(Bound::Unbounded, Bound::Excluded));
        let mut stream = reader.await?.into_stream(range).await?;
        let metadata = stream.metadata().await?;
        self.version = metadata.etag().map(str::to_owned);
        if (self.position, self.end) == (0, None) {
            self.length = Some(metadata.content_length()).filter(|length| *length > 0);
        }
        self.stream = Some(stream);
        Ok(())
    }
}

#[async_trait]
impl ByteStream for ObjectStream {
    fn declared_length(&self) -> Option<u64> {
        self.length
    }

    async fn chunk(&mut self) -> Result<Option<Bytes>, StreamError> {
        loop {
            if let Some(bytes) = Iterator::next(&mut self.unread) {
                self.position += bytes.len() as u64;
                return Ok(Some(bytes));
            }
            let Some(stream) = &mut self.stream else { return Ok(None) };
            match stream.try_next().await {
                Ok(Some(buffer)) => self.unread = buffer,
                Ok(None) => return Ok(None),
                Err(_) if self.recoveries < RECOVERIES && self.version.is_some() => {
                    self.recoveries += 1;
                    self.request().await.map_err(classify)?;
                }
                Err(error) => return Err(failed(Reason::Body, io_error(error))),
            }
        }
    }
}

fn classify(error: opendal::Error) -> StreamError {
    let (kind, error) = (error.kind(), io_error(error));
    match error.kind() {
        io::ErrorKind::NotFound => StreamError::Missing,
        // Our credentials, region, clock or proxy, or no such bucket: every row would fail alike.
        io::ErrorKind::InvalidInput => StreamError::Local(error.into()),
        io::ErrorKind::PermissionDenied => failed(Reason::Http4xx, error),
        io::ErrorKind::TimedOut => failed(Reason::Timeout, error),
        _ if kind == ErrorKind::ConditionNotMatch => failed(Reason::Changed, error),
        _ => error.into(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_allowed_buckets_and_folders_are_found() {
        let allowed = ["open".into(), "s3://half/public".into()];
        let objects = Objects::new(&Storage::default(), &allowed).unwrap();
        for uri in ["s3://open/a", "S3A://open/a/b c", "s3://half/public/a"] {
            assert!(objects.find(uri).is_ok(), "{uri}");
        }
        let outside =
            ["s3://opened/a", "s3://half/a", "s3://half/publicity", "s3://open/../half/a"];
        for uri in outside.into_iter().chain(["s3://half/public/../a", "s3://open", "s3:open/a"]) {
            assert!(objects.find(uri).is_err(), "{uri}");
        }
    }
}
