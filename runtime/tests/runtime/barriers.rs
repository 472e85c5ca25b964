//! Barriers keep their place, and pass whatever holds records back.

use std::collections::BTreeSet;
use std::future::pending;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use blobflow_runtime::{
    CancellationToken, Job, Load, Saved, Sink, SinkWriter, Snapshot, TaskContext, TaskError,
    async_trait,
};

use crate::support::*;

/// Two exchanges lead to calls that end only if `stalled` is false.
fn behind_calls(rig: &Rig, tasks: usize, stalled: bool, table: &Table<u64>) -> Job {
    let job = rig.builder().channel_capacity(2).build();
    job.source("numbers", rig.numbers(0..2000))
        .route("first", Deal::default(), 1)
        .route("second", Deal::default(), tasks)
        .map_async("call", 1, move |n| async move { if stalled { pending().await } else { Ok(n) } })
        .sink("rows", table.clone());
    job
}

#[tokio::test(flavor = "multi_thread")]
async fn stalled_calls_hold_the_source_back_but_not_a_barrier() {
    let rig = Rig::new();
    let table = rig.table();
    let handle = start(behind_calls(&rig, 2, true, &table)).await;
    until_count(&handle, "call.records", 2 * BATCH).await;
    // Each checkpoint wakes every task, and none may take that as room for more.
    for epoch in 1..=10 {
        assert_eq!(checkpoint(&handle).await, epoch);
    }
    let read = handle.metrics().counter("numbers.records").get();
    assert!(read <= 4 * BATCH, "two channels of two batches took {read} records");
    rig.stop(handle).await;
    assert_eq!(table.sorted(), []);

    rig.finish(behind_calls(&rig, 3, false, &table)).await;
    assert_eq!(table.sorted(), all(0..2000));
}

#[tokio::test(flavor = "multi_thread")]
async fn records_behind_a_barrier_wait_until_it_has_come_on_every_input() {
    let rig = Rig::new();
    let (job, table, release) = (rig.job(), rig.table(), CancellationToken::new());
    let (fast_barrier_is_sent, held) = (CancellationToken::new(), release.clone());
    let (fast, marker) = job.source("fast", rig.numbers(0..100)).fork();
    let sent = fast_barrier_is_sent.clone();
    marker.sink("marker", OnSeal(sent));
    let slow = job.source("slow", rig.numbers(100..110)).apply(
        "hold",
        Probe::calling(move |_| {
            let held = held.clone();
            async move {
                held.cancelled().await;
                Ok(())
            }
        }),
    );
    fast.union(slow).sink("rows", table.clone());

    rig.allow(BATCH);
    let handle = start(job).await;
    until_count(&handle, "rows.records", BATCH).await;
    until_count(&handle, "hold.records", BATCH).await;
    tokio::join!(checkpoint(&handle), async {
        within(fast_barrier_is_sent.cancelled()).await;
        rig.allow(3 * BATCH);
        until_count(&handle, "marker.records", 3 * BATCH).await;
        release.cancel();
    });
    assert_eq!(table.sorted(), [all(0..10), all(100..110)].concat());
    rig.stop(handle).await;
    assert_eq!(table.sorted(), [all(0..30), all(100..110)].concat());
}

/// Drops its records, and fires a token at a barrier.
#[derive(Clone)]
struct OnSeal(CancellationToken);

#[async_trait]
impl Sink for OnSeal {
    type Writer = Self;

    async fn writer(&mut self, _: &TaskContext, _: &Saved) -> Result<Self, TaskError> {
        Ok(self.clone())
    }

    async fn commit(&mut self, _: u64, _: Vec<()>) -> Result<(), TaskError> {
        Ok(())
    }
}

#[async_trait]
impl SinkWriter for OnSeal {
    type In = u64;
    type Sealed = ();

    async fn write(&mut self, _: Vec<u64>) -> Result<(), TaskError> {
        Ok(())
    }

    async fn seal(&mut self, _: &mut Snapshot) -> Result<Vec<()>, TaskError> {
        self.0.cancel();
        Ok(Vec::new())
    }
}

/// Queues its records, and finishes them one by one once `working` has fired.
#[derive(Clone, Default)]
struct Queueing {
    working: CancellationToken,
    queued: Vec<u64>,
    finished: Vec<u64>,
    committed: Arc<Mutex<Vec<u64>>>,
}

#[async_trait]
impl Sink for Queueing {
    type Writer = Self;

    async fn writer(&mut self, _: &TaskContext, saved: &Saved) -> Result<Self, TaskError> {
        Ok(Self { queued: saved.share()?, ..self.clone() })
    }

    async fn commit(&mut self, _: u64, sealed: Vec<u64>) -> Result<(), TaskError> {
        self.committed.lock().unwrap().extend(sealed);
        Ok(())
    }
}

#[async_trait]
impl SinkWriter for Queueing {
    type In = u64;
    type Sealed = u64;

    async fn write(&mut self, records: Vec<u64>) -> Result<(), TaskError> {
        self.queued.extend(records);
        Ok(())
    }

    async fn seal(&mut self, unfinished: &mut Snapshot) -> Result<Vec<u64>, TaskError> {
        self.queued.iter().try_for_each(|n| unfinished.put(n))?;
        Ok(std::mem::take(&mut self.finished))
    }

    fn load(&self) -> Load {
        Load::of(self.queued.len(), 3)
    }

    async fn ready(&mut self) {
        if self.queued.is_empty() { pending().await } else { self.working.cancelled().await }
    }

    async fn advance(&mut self) -> Result<(), TaskError> {
        self.finished.extend(self.queued.pop());
        Ok(())
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_full_writer_saves_its_queue_and_other_tasks_finish_it() {
    let (rig, sink) = (Rig::new(), Queueing::default());
    let job = |tasks| {
        let job = rig.job();
        let numbers = job.source("numbers", rig.numbers(0..500));
        numbers.route("deal", Deal::default(), tasks).sink("rows", sink.clone());
        job
    };
    let handle = start(job(3)).await;
    until_count(&handle, "rows.records", 4 * BATCH).await;
    checkpoint(&handle).await;
    assert_eq!(handle.metrics().counter("numbers.records").get(), 4 * BATCH);
    rig.stop(handle).await;

    sink.working.cancel();
    rig.finish(job(2)).await;
    let mut rows = sink.committed.lock().unwrap().clone();
    rows.sort_unstable();
    assert_eq!(rows, all(0..500));
}

#[tokio::test(flavor = "multi_thread")]
async fn periodic_checkpoints_commit_a_prefix_of_the_source_in_every_sink() {
    let rig = Rig::new();
    let (left, right) = (rig.table(), rig.table());
    let job = rig.builder().checkpoint_every(Duration::from_millis(1)).build();
    let (one, other) = job.source("numbers", rig.numbers(0..u64::MAX)).fork();
    one.route("narrow", Deal::default(), 2).sink("left", left.clone());
    other
        .route("wide", Deal::default(), 3)
        .route("again", Deal::default(), 2)
        .sink("right", right.clone());
    let handle = start(job).await;
    until_count(&handle, "left.records", 1000).await;
    until_count(&handle, "job.checkpoints", 3).await;
    let read = handle.metrics().counter("numbers.records");
    rig.stop(handle).await;
    assert!(left.sorted() == all(0..read.get()) && right.sorted() == left.sorted());
    let commits = left.contents().calls.split_off(3);
    assert_eq!(commits.iter().collect::<BTreeSet<_>>().len(), commits.len(), "one per epoch");
}
