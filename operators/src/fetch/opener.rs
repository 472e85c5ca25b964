//! Users' own sources of bytes.

use std::error::Error;
use std::io;
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;

use super::destination::Destination;
use super::error::{Fault, LocalFault, Reason};
use super::limits::is_out_of_descriptors;
use super::objects::Classed;
use super::session::Task;
use super::target::{ByteRange, redact_message};
use super::watch::Watch;

/// How long a cancelled task waits for a stream to close.
const CLOSE_GRACE: Duration = Duration::from_millis(500);

/// Opens the URIs of one scheme. Register it with [`scheme`](super::FetcherBuilder::scheme).
///
/// Rows hold only the URI, so after a restore the same URI may be opened again.
///
/// ```
/// use async_trait::async_trait;
/// use blobflow_operators::fetch::{ByteRange, ByteStream, Fetcher, Opener, StreamError};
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
/// # Ok::<(), blobflow_operators::fetch::SettingError>(())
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

/// The bytes of one object. They are always staged, and a failure is not retried.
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

impl StreamError {
    fn into_fault(self, task: &Task) -> Fault {
        match self {
            Self::Missing => Fault::link(Reason::NotFound, "no such object"),
            Self::Failed(error) => {
                let reason = error.downcast_ref().map_or(Reason::Unreadable, |Classed(it, _)| *it);
                Fault::link(reason, redact_message(&error.to_string()))
            }
            Self::Local(error) => local("read the source", &error),
            Self::Interrupted => {
                task.context.token().cancel();
                Fault::Cancelled
            }
        }
    }
}

fn local(action: &str, cause: &dyn ToString) -> Fault {
    let cause = redact_message(&cause.to_string());
    LocalFault::new(action, cause, "Mend the cause and run again").into()
}

/// Listens for cancellation itself, so that the stream is closed even then.
pub(super) async fn read(
    task: &Task,
    opener: &dyn Opener,
    uri: &str,
    range: Option<ByteRange>,
    destination: &mut Destination<'_, '_>,
) -> Result<(), Fault> {
    let settings = &task.shared.settings;
    let mut watch = Watch::start(settings.timeout);
    let open = async {
        let patience = settings.connect_timeout + settings.idle_timeout;
        watch.limit(patience, opener.open(uri, range)).await?.map_err(|e| e.into_fault(task))
    };
    let mut stream = task.cancellable(open).await?;
    let copy = async {
        if let Some(length) = range.and_then(|range| range.length).or(stream.declared_length()) {
            destination.declare(length)?;
        }
        loop {
            let next = watch.limit(settings.idle_timeout, stream.chunk()).await?;
            let Some(chunk) = next.map_err(|error| error.into_fault(task))? else { return Ok(()) };
            destination.push(chunk).await?;
            // A stream that is always ready must not keep the token unheard.
            tokio::task::coop::consume_budget().await;
        }
    };
    let copied = task.cancellable(copy).await;
    match (copied, close(task, &mut *stream).await) {
        (Ok(()) | Err(Fault::Link(_)), Err(fault)) => Err(fault),
        (copied, _) => copied,
    }
}

async fn close(task: &Task, stream: &mut dyn ByteStream) -> Result<(), Fault> {
    let grace = async {
        task.context.token().cancelled().await;
        tokio::time::sleep(CLOSE_GRACE).await;
    };
    let close = tokio::time::timeout(task.shared.settings.idle_timeout, stream.close());
    let closed = tokio::select! {
        biased;
        closed = close => closed.map_err(|late| local("close the source", &late))?,
        () = grace => return Err(Fault::Cancelled),
    };
    match closed {
        Ok(()) => {
            task.context.fail_point("source.close").map_err(|e| local("close the source", &e))
        }
        Err(error @ StreamError::Interrupted) => Err(error.into_fault(task)),
        Err(error) => Err(local("close the source", &error)),
    }
}
