//! A source that waits for longer than the pause between checkpoints.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use blobflow_runtime::{Outcome, Source, TaskContext, TaskError, async_trait};
use tokio::sync::watch;

use crate::support::*;

/// Takes a page, and then sleeps for three ticks. A new call starts a new sleep.
struct Poller {
    page: u64,
    ticks: watch::Receiver<u64>,
}

impl Poller {
    async fn sleep(&mut self) -> Result<(), TaskError> {
        let end = *self.ticks.borrow() + 3;
        Ok(self.ticks.wait_for(|now| *now >= end).await.map(drop)?)
    }
}

#[async_trait]
impl Source for Poller {
    type Item = u64;
    type Position = u64;

    async fn open(&mut self, _: &TaskContext, page: Option<u64>) -> Result<(), TaskError> {
        self.page = page.unwrap_or(0);
        Ok(())
    }

    async fn next(&mut self) -> Result<Option<Vec<u64>>, TaskError> {
        self.page += 1;
        self.sleep().await?;
        Ok(Some(vec![self.page - 1]))
    }

    fn position(&self) -> u64 {
        self.page
    }
}

/// Sleeps first, and gives no page until the last one is acknowledged.
struct Acknowledging(Poller, Arc<AtomicU64>);

#[async_trait]
impl Source for Acknowledging {
    type Item = u64;
    type Position = u64;

    async fn open(&mut self, context: &TaskContext, page: Option<u64>) -> Result<(), TaskError> {
        self.0.open(context, page).await
    }

    async fn next(&mut self) -> Result<Option<Vec<u64>>, TaskError> {
        if self.1.load(SeqCst) < self.0.page {
            return std::future::pending().await;
        }
        self.0.sleep().await?;
        self.0.page += 1;
        Ok(Some(vec![self.0.page - 1]))
    }

    fn position(&self) -> u64 {
        self.0.page
    }

    async fn committed(&mut self, page: u64) -> Result<(), TaskError> {
        self.1.store(page, SeqCst);
        Ok(())
    }
}

/// Checkpoints at each tick, and stops the job twice in mid-sleep.
async fn gives_each_page_once<S: Source<Item = u64>>(source: impl Fn(Poller) -> S) {
    let (rig, ticks) = (Rig::new(), watch::Sender::new(0));
    let table = rig.table();
    for pages in [2, 5] {
        let job = rig.job();
        let poller = Poller { page: 0, ticks: ticks.subscribe() };
        job.source("api", source(poller)).sink("rows", table.clone());
        let handle = start(job).await;
        within(async {
            while table.sorted().len() < pages {
                ticks.send_modify(|now| *now += 1);
                handle.checkpoint().await.unwrap();
            }
        })
        .await;
        handle.stop();
        assert_eq!(rig.end(handle).await.unwrap(), Outcome::Stopped);
    }
    assert_eq!(table.sorted(), all(0..5));
}

#[tokio::test]
async fn a_sleep_goes_on_across_checkpoints_which_hold_the_position_from_before_it() {
    gives_each_page_once(|poller| poller).await;
}

#[tokio::test]
async fn a_sleeping_source_hears_of_each_commit_and_still_gives_records() {
    let acknowledged = Arc::new(AtomicU64::new(0));
    gives_each_page_once(|poller| Acknowledging(poller, acknowledged.clone())).await;
}
