//! The tokio tasks that run a queue's rows.
//!
//! Staged rows of HTTP URLs share a few tasks and their wake-ups, which is cheaper than a task for
//! each.

use std::sync::Arc;

use blobflow_blob::BlobValue;
use blobflow_runtime::TaskError;
use futures::StreamExt;
use futures::stream::FuturesUnordered;
use tokio::sync::mpsc::{self, UnboundedReceiver, UnboundedSender};
use xxhash_rust::xxh3::xxh3_64;

use super::element::Element;
use super::fetcher::Location;
use super::row::{RowFetcher, StartedRow, in_turn};
use crate::base::{authority, event_loops};

pub(crate) struct Workers<T> {
    fetcher: Arc<RowFetcher<T>>,
    /// For each event loop, a task for each of its threads.
    tasks: [Vec<UnboundedSender<StartedRow<T>>>; 2],
    turns: [usize; 2],
}

impl<T: Send + 'static> Workers<T> {
    pub fn start(fetcher: RowFetcher<T>) -> Result<Self, TaskError> {
        let fetcher = Arc::new(fetcher);
        let start_task = |_| {
            let (task, rows) = mpsc::unbounded_channel();
            fetcher.session.context().spawn(run(fetcher.clone(), rows));
            task
        };
        let tasks = event_loops()?.map(|runtime| {
            let _there = runtime.enter();
            (0..runtime.metrics().num_workers()).map(start_task).collect()
        });
        Ok(Self { fetcher, tasks, turns: [0; 2] })
    }

    pub fn stream(&self, ticket: T, values: Vec<BlobValue<Element>>) {
        self.fetcher.session.context().spawn(self.fetcher.clone().stream(ticket, values));
    }

    pub fn stage(&mut self, mut row: StartedRow<T>) {
        row.values
            .iter_mut()
            .flat_map(BlobValue::elements_mut)
            .for_each(|it| it.location.parse_http());
        let locations = row.values.iter().flat_map(BlobValue::elements).map(|it| &it.location);
        let Some(index) = loop_of_row(locations) else {
            // A user's stream may block, and must be polled after a cancellation to be closed.
            let fetcher = self.fetcher.clone();
            return self.fetcher.session.context().spawn(async move { fetcher.stage(row).await });
        };
        self.turns[index] = (self.turns[index] + 1) % self.tasks[index].len();
        // Sending fails only if the worker has failed, and then the task is already ending.
        let _ = self.tasks[index][self.turns[index]].send(row);
    }
}

/// One worker. It returns when the queue is dropped, since the shared event loop outlives the job.
async fn run<T>(
    fetcher: Arc<RowFetcher<T>>,
    mut rows: UnboundedReceiver<StartedRow<T>>,
) -> Result<(), TaskError> {
    let (mut arrived, mut running) = (Vec::new(), FuturesUnordered::new());
    loop {
        tokio::select! {
            biased;
            count = rows.recv_many(&mut arrived, 256) => match count {
                0 => return Ok(()),
                _ => running.extend(arrived.drain(..).map(|row| in_turn(fetcher.stage(row)))),
            },
            Some(ended) = running.next() => ended?,
        }
    }
}

/// The index of the loop that fetches a row, chosen by its first host. `None` unless all its elements are parsed HTTP
/// URLs.
fn loop_of_row<'a>(row: impl Iterator<Item = &'a Location>) -> Option<usize> {
    row.map(loop_of_host).reduce(|first, other| other.and(first))?
}

fn loop_of_host(location: &Location) -> Option<usize> {
    let Location::Http(url, _) = location else { return None };
    Some(xxh3_64(authority(url).as_bytes()) as usize % 2)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn loop_of(urls: &[&str]) -> Option<usize> {
        let parsed = |url: &&str| {
            let mut location = Location::Url((*url).into());
            location.parse_http();
            location
        };
        loop_of_row(urls.iter().map(parsed).collect::<Vec<_>>().iter())
    }

    #[test]
    fn a_host_has_one_loop_and_the_hosts_share_both() {
        let on_second = (0..1000).filter(|n| {
            let first = loop_of(&[&format!("https://h{n}.example")]).unwrap();
            assert_eq!(
                loop_of(&[&format!("HTTPS://me@H{n}.example:443?a"), "http://b"]),
                Some(first)
            );
            first == 1
        });
        assert!((400..600).contains(&on_second.count()));
    }

    #[test]
    fn a_row_with_anything_but_http_has_no_loop() {
        for row in [&[][..], &["/a.jpg"], &["http://a", "mine://a"], &["s3://b/a", "http://a"]] {
            assert_eq!(loop_of(row), None, "{row:?}");
        }
    }
}
