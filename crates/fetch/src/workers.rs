//! The tokio tasks that run a queue's rows.
//!
//! Staged rows of HTTP URLs share a few tasks and their wake-ups, which is cheaper than a task for
//! each.

use std::sync::Arc;

use blobflow_runtime::TaskError;
use futures::StreamExt;
use futures::stream::FuturesUnordered;
use tokio::sync::mpsc::{self, UnboundedReceiver, UnboundedSender};

use super::element::Element;
use super::loops;
use super::row::{RowFetcher, StartedRow, in_turn};
use blobflow_blob::BlobValue;

pub(super) struct Workers<T> {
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
        let tasks = loops::shared()?.map(|runtime| {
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
        let Some(index) = loops::of(locations) else {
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
