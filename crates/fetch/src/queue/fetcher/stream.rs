//! Downloads an object through an `Opener`, the handler of a custom URL scheme.

use std::time::Duration;

use super::objects::Classed;
use super::state::TaskState;
use crate::base::{
    ByteRange, ByteStream, Fault, LocalFault, Opener, Reason, StreamError, Watch, redact_message,
};
use crate::staging::Destination;

/// How long a cancelled task waits for a stream to close.
const CLOSE_GRACE: Duration = Duration::from_millis(500);

impl StreamError {
    fn into_fault(self, task: &TaskState) -> Fault {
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
    LocalFault::new(action, cause, "Fix the cause and run again").into()
}

/// Listens for cancellation itself, so that the stream is closed even then.
pub(crate) async fn read(
    task: &TaskState,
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
            // Yield now and then, or a stream that is always ready could never be cancelled.
            tokio::task::coop::consume_budget().await;
        }
    };
    let copied = task.cancellable(copy).await;
    match (copied, close(task, &mut *stream).await) {
        (Ok(()) | Err(Fault::Link(_)), Err(fault)) => Err(fault),
        (copied, _) => copied,
    }
}

async fn close(task: &TaskState, stream: &mut dyn ByteStream) -> Result<(), Fault> {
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
