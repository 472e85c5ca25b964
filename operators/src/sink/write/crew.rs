//! The few tokio tasks that run all of a lane's rows.
//!
//! Rows that share a task share its wake-ups and its watch on the cancellation token, which is
//! cheaper than a task for each.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::task::Poll;

use blobflow_runtime::{TaskContext, TaskError};
use futures::StreamExt;
use futures::stream::FuturesUnordered;
use tokio::runtime::Handle;
use tokio::sync::mpsc::{self, UnboundedReceiver, UnboundedSender};
use tokio::task::coop::has_budget_remaining;

use super::fetching::{RowFetcher, StartedRow};
use crate::blob::BlobValue;
use crate::fetch::loops::{self, Loops};

pub(super) struct Crew {
    on_loops: [Team; 2],
    /// Files and users' own streams stay on the job's runtime.
    at_home: Team,
}

/// A task for each thread of one runtime.
struct Team {
    members: Vec<UnboundedSender<StartedRow>>,
    next: usize,
}

impl Crew {
    pub(super) fn start(context: &TaskContext, fetcher: &Arc<RowFetcher>, loops: Loops) -> Self {
        let start_member = |_| {
            let (member, rows) = mpsc::unbounded_channel();
            context.spawn(run(fetcher.clone(), rows));
            member
        };
        let team_on = |runtime: &Handle| {
            let _there = runtime.enter();
            let members = (0..runtime.metrics().num_workers()).map(start_member);
            Team { members: members.collect(), next: 0 }
        };
        Self { on_loops: loops.map(team_on), at_home: team_on(&Handle::current()) }
    }

    pub(super) fn assign(&mut self, row: StartedRow) {
        let team = match row.values.iter().flat_map(BlobValue::elements).find_map(loops::of) {
            Some(index) => &mut self.on_loops[index],
            None => &mut self.at_home,
        };
        team.next = (team.next + 1) % team.members.len();
        // A member that is gone has ended the task.
        let _ = team.members[team.next].send(row);
    }
}

async fn run(
    fetcher: Arc<RowFetcher>,
    mut rows: UnboundedReceiver<StartedRow>,
) -> Result<(), TaskError> {
    let (mut arrived, mut running) = (Vec::new(), FuturesUnordered::new());
    loop {
        tokio::select! {
            biased;
            1.. = rows.recv_many(&mut arrived, 256) => {
                running.extend(arrived.drain(..).map(|row| stage_in_turn(&fetcher, row)));
            }
            Some(ended) = running.next() => ended?,
            else => return Ok(()),
        }
    }
}

/// Makes `FuturesUnordered` yield once tokio's budget for the task is spent. It would otherwise
/// poll every ready row in vain.
async fn stage_in_turn(fetcher: &RowFetcher, row: StartedRow) -> Result<(), TaskError> {
    let mut staging = pin!(fetcher.stage(row));
    poll_fn(|context| {
        if has_budget_remaining() {
            return staging.as_mut().poll(context);
        }
        context.waker().wake_by_ref();
        Poll::Pending
    })
    .await
}
