//! The traits with which users add a URL scheme of their own.

use std::error::Error;
use std::io;

use async_trait::async_trait;
use blobflow_blob::Descriptor;
use bytes::Bytes;

use super::limits::is_out_of_descriptors;

/// Opens the URIs of one scheme. Register it with [`scheme`](crate::FetcherBuilder::scheme).
///
/// Rows hold only the URI, so after a restore the same URI may be opened again.
///
/// ```
/// use async_trait::async_trait;
/// use blobflow_fetch::{ByteRange, ByteStream, Fetcher, Opener, StreamError};
/// use bytes::Bytes;
///
/// struct Echo;
/// struct Once(Option<Bytes>);
///
/// #[async_trait]
/// impl Opener for Echo {
///     async fn open(
///         &self,
///         uri: &str,
///         range: Option<ByteRange>,
///     ) -> Result<Box<dyn ByteStream>, StreamError> {
///         match range {
///             None => Ok(Box::new(Once(Some(uri.to_owned().into())))),
///             Some(_) => Err(StreamError::Failed("echo has no ranges".into())),
///         }
///     }
/// }
///
/// #[async_trait]
/// impl ByteStream for Once {
///     async fn chunk(&mut self) -> Result<Option<Bytes>, StreamError> {
///         Ok(self.0.take())
///     }
/// }
///
/// let fetcher = Fetcher::builder().scheme("echo", Echo).build()?;
/// # Ok::<(), blobflow_fetch::SettingError>(())
/// ```
#[async_trait]
pub trait Opener: Send + Sync + 'static {
    /// Opens the object, or just `range` of it when the row holds a descriptor.
    async fn open(
        &self,
        uri: &str,
        range: Option<ByteRange>,
    ) -> Result<Box<dyn ByteStream>, StreamError>;
}

/// The bytes of one object. They are buffered whole before they are written, and a failure is not retried.
#[async_trait]
pub trait ByteStream: Send {
    /// The number of bytes that the stream must yield, if it is known.
    fn declared_length(&self) -> Option<u64> {
        None
    }

    /// The next bytes, or `None` at the end. A timeout or a cancellation drops the future.
    async fn chunk(&mut self) -> Result<Option<Bytes>, StreamError>;

    /// Called once after the end, a failure or a cancellation. An error fails the job, unless it
    /// is cancelled. A fetch that is abandoned, as in a stop, only drops its stream.
    async fn close(&mut self) -> Result<(), StreamError> {
        Ok(())
    }
}

/// How a user's stream failed. The variant decides whether the element may become NULL.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum StreamError {
    /// There is no such object.
    #[error("no such object")]
    Missing,
    /// A fetch failure. The message goes to the error column.
    #[error("{0}")]
    Failed(Box<dyn Error + Send + Sync>),
    /// The work was interrupted, which cancels the task.
    #[error("interrupted")]
    Interrupted,
    /// A fault of this machine, which fails the job.
    #[error("{0}")]
    Local(Box<dyn Error + Send + Sync>),
}

impl From<io::Error> for StreamError {
    fn from(error: io::Error) -> Self {
        match error.kind() {
            io::ErrorKind::NotFound => Self::Missing,
            io::ErrorKind::Interrupted => Self::Interrupted,
            _ if is_out_of_descriptors(&error) => Self::Local(error.into()),
            _ => Self::Failed(error.into()),
        }
    }
}

/// The part of an object that a descriptor names.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct ByteRange {
    /// The first byte's position.
    pub offset: u64,
    /// The number of bytes, or `None` for all that follow.
    pub length: Option<u64>,
}

impl ByteRange {
    pub(crate) fn of(descriptor: &Descriptor) -> Self {
        Self { offset: descriptor.offset(), length: descriptor.length() }
    }
}
