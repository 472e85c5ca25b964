//! Lets a stream work ahead of its reader.

use futures::stream::{self, BoxStream};
use futures::{Stream, StreamExt};
use tokio::sync::mpsc;
use tokio_util::task::AbortOnDropHandle;

/// Runs `items` as a task of its own from now on, up to `room` items ahead. Dropping the result ends
/// the task, and a panic in the task is the reader's.
pub fn ahead<T: Send + 'static>(
    items: impl Stream<Item = T> + Send + 'static,
    room: usize,
) -> BoxStream<'static, T> {
    let (sender, receiver) = mpsc::channel(room);
    let task = AbortOnDropHandle::new(tokio::spawn(async move {
        let mut items = std::pin::pin!(items);
        while let Ok(place) = sender.reserve().await
            && let Some(item) = items.next().await
        {
            place.send(item);
        }
    }));
    let next = |(mut receiver, task): (mpsc::Receiver<T>, AbortOnDropHandle<()>)| async move {
        if let Some(item) = receiver.recv().await {
            return Some((item, (receiver, task)));
        }
        match task.await.map_err(|error| error.try_into_panic()) {
            Ok(()) => None,
            Err(Ok(panic)) => std::panic::resume_unwind(panic),
            // The runtime is shutting down, and an end would pass for the end of the items.
            Err(Err(_)) => std::future::pending().await,
        }
    };
    stream::unfold((receiver, task), next).fuse().boxed()
}
