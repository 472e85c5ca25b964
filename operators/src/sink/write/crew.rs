//! The tokio tasks that run a lane's rows.
//!
//! Staged rows of HTTP URLs share a few tasks and their wake-ups, which is cheaper than a task for
//! each.

use std::sync::Arc;

use blobflow_runtime::{TaskContext, TaskError};
use futures::StreamExt;
use futures::stream::FuturesUnordered;
use tokio::sync::mpsc::{self, UnboundedReceiver, UnboundedSender};

use super::appender::Ticket;
use super::fetching::{RowFetcher, StartedRow};
use crate::blob::BlobValue;
use crate::fetch::loops;
use crate::fetch::rows::{Element, in_turn};

pub(super) struct Crew {
    context: TaskContext,
    fetcher: Arc<RowFetcher>,
    teams: [Team; 2],
}

/// A task for each thread of one loop.
struct Team {
    members: Vec<UnboundedSender<StartedRow>>,
    next: usize,
}

impl Crew {
    pub(super) fn start(
        context: &TaskContext,
        fetcher: &Arc<RowFetcher>,
    ) -> Result<Self, TaskError> {
        let start_member = |_| {
            let (member, rows) = mpsc::unbounded_channel();
            context.spawn(run(fetcher.clone(), rows));
            member
        };
        let teams = loops::shared()?.map(|runtime| {
            let _there = runtime.enter();
            let members = (0..runtime.metrics().num_workers()).map(start_member);
            Team { members: members.collect(), next: 0 }
        });
        Ok(Self { context: context.clone(), fetcher: fetcher.clone(), teams })
    }

    pub(super) fn stream(&self, ticket: Ticket, values: Vec<BlobValue<Element>>) {
        self.context.spawn(self.fetcher.clone().stream(ticket, values));
    }

    pub(super) fn stage(&mut self, mut row: StartedRow) {
        row.values = row.values.into_iter().map(|it| it.map(Element::with_http_parsed)).collect();
        let Some(index) = loops::of(row.values.iter().flat_map(BlobValue::elements)) else {
            // A user's stream may block, and must be polled after a cancellation to be closed.
            let fetcher = self.fetcher.clone();
            return self.context.spawn(async move { fetcher.stage(row).await });
        };
        let team = &mut self.teams[index];
        team.next = (team.next + 1) % team.members.len();
        // A member that is gone has ended the task.
        let _ = team.members[team.next].send(row);
    }
}

/// Ends with the lane, since the loop would otherwise go on after the job's own runtime is gone.
async fn run(
    fetcher: Arc<RowFetcher>,
    mut rows: UnboundedReceiver<StartedRow>,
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
