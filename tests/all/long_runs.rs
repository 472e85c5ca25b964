//! Jobs that commit many times, fall idle or restart.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::time::Duration;

use blobflow::fetch::{ByteRange, ByteStream, FetcherBuilder, Opener, StreamError};
use blobflow::prelude::*;
use blobflow::retry::Retry;
use blobflow::runtime::RestartPolicy;
use blobflow::upkeep::Compact;
use bytes::Bytes;
use tokio::sync::Semaphore;

use crate::compact::{Writer, live};
use crate::support::{Cell, Feed, Scratch, batch, checkpoint_until, eventually, text, until};

/// The scheme `net:`, which a test can take down, and whose fetches it can let through one by one.
#[derive(Clone)]
struct Network {
    is_down: Arc<AtomicBool>,
    requests: Arc<AtomicU64>,
    passes: Arc<Semaphore>,
}

struct Once(Option<Bytes>);

#[async_trait]
impl Opener for Network {
    async fn open(
        &self,
        _: &str,
        _: Option<ByteRange>,
    ) -> Result<Box<dyn ByteStream>, StreamError> {
        self.passes.acquire().await.unwrap().forget();
        self.requests.fetch_add(1, SeqCst);
        match self.is_down.load(SeqCst) {
            true => Err(StreamError::Failed("the network is down".into())),
            false => Ok(Box::new(Once(Some("ok".into())))),
        }
    }
}

#[async_trait]
impl ByteStream for Once {
    async fn chunk(&mut self) -> Result<Option<Bytes>, StreamError> {
        Ok(self.0.take())
    }
}

impl Network {
    fn down() -> Self {
        let passes = Arc::new(Semaphore::new(1 << 30));
        Self { is_down: Arc::new(true.into()), requests: Arc::default(), passes }
    }

    fn fetcher(&self, scratch: &Scratch) -> FetcherBuilder {
        scratch.fetcher().scheme("net", self.clone())
    }

    fn sink(&self, scratch: &Scratch) -> BlobSink {
        let sink = scratch.sink().fetch("url", "blob").null_on_fetch_failure(true);
        sink.fetcher(self.fetcher(scratch).build().unwrap())
    }
}

fn rows(count: usize) -> RecordBatch {
    batch([("id", text(0..count)), ("url", text((0..count).map(|n| format!("net://a/{n}"))))])
}

async fn nulls(scratch: &Scratch) -> usize {
    scratch.column("blob").await.iter().filter(|it| **it == Cell::Null).count()
}

#[tokio::test(flavor = "multi_thread")]
async fn an_idle_job_holds_an_outages_rows_back_and_fetches_them_when_it_is_over() {
    let (scratch, feed, network) = (Scratch::new(), Feed::default(), Network::down());
    feed.push(rows(400));
    let job = scratch.start(&feed, network.sink(&scratch), 2).await;
    // The pauses between these probes add up to over a second of quiet.
    eventually(|| network.requests.load(SeqCst) >= 400 + 7).await;
    job.checkpoint().await.unwrap();
    assert!(scratch.rows().await.len() <= 45);

    network.is_down.store(false, SeqCst);
    checkpoint_until(&job, "sink.committed.rows", 400).await;
    assert!(nulls(&scratch).await <= 45);
    assert_eq!(job.metrics().counter("sink.fetch.total").get(), 400);
}

#[tokio::test(flavor = "multi_thread")]
async fn held_rows_that_fill_the_sink_do_not_hang_a_finite_job() {
    let (scratch, network) = (Scratch::new(), Network::down());
    let wide = |n: usize| {
        batch([
            ("id", text([n])),
            ("url", text(["net://a/b"])),
            ("note", text(["x".repeat(1 << 20)])),
        ])
    };
    let feed = Feed::of(&(0..120).map(wide).collect::<Vec<_>>());
    let job = scratch
        .start(&feed, network.sink(&scratch).table_option("file.compression", "none"), 1)
        .await;
    let committed = job.metrics().counter("sink.committed.rows");
    assert_eq!((scratch.wait(job).await.unwrap(), committed.get()), (Outcome::Finished, 120));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_restart_forgets_the_failures_that_ended_the_last_attempt() {
    let (scratch, feed, network) = (Scratch::new(), Feed::default(), Network::down());
    let policy = RestartPolicy::up_to(1).backoff(Duration::ZERO, Duration::ZERO);
    let job = scratch.job().restart(policy).build();
    // After the outage, the list's first links are dead in their own right.
    network.passes.forget_permits((1 << 30) - 901);
    let fetcher = network.fetcher(&scratch).concurrency(1).backoff(Duration::from_secs(600));
    let sink = network.sink(&scratch).fetcher(fetcher.build().unwrap());
    job.source("rows", feed.source()).route("spread", Router::spread_rows(), 1).sink("sink", sink);
    feed.push(rows(1000));
    feed.end();
    let job = job.start().await.unwrap();
    until(&job, "job.restarts", 1).await;
    network.passes.add_permits(10);
    eventually(|| network.requests.load(SeqCst) >= 911).await;
    network.is_down.store(false, SeqCst);
    network.passes.add_permits(1000);
    scratch.wait(job).await.unwrap();
    assert!((9..=10).contains(&nulls(&scratch).await));
}

/// A table of dead links, and a retry of it whose fetches wait for passes.
async fn start_retry(scratch: &Scratch, network: &Network, count: usize) -> JobHandle {
    scratch.ingest(&[rows(count)], network.sink(scratch)).await.unwrap();
    network.passes.forget_permits(usize::MAX);
    network.is_down.store(false, SeqCst);
    let retry = Retry::new(scratch.table(), network.fetcher(scratch).build().unwrap());
    let job = Job::builder(retry.state_dir())
        .checkpoint_every(Duration::MAX)
        .restart(RestartPolicy::up_to(1).backoff(Duration::ZERO, Duration::ZERO))
        .fail_points(scratch.faults.clone());
    retry.start(job.build()).await.unwrap()
}

#[tokio::test(flavor = "multi_thread")]
async fn a_retry_goes_on_through_a_merge_of_manifests() {
    let (scratch, network) = (Scratch::new(), Network::down());
    let job = start_retry(&scratch, &network, 40).await;
    for filled in 1..40 {
        network.passes.add_permits(1);
        checkpoint_until(&job, "sink.committed.filled", filled).await;
    }
    network.passes.add_permits(1);
    let metrics = job.metrics().clone();
    scratch.wait(job).await.unwrap();
    assert!(metrics.counter("sink.snapshot").get() > 41, "no merge came between");
    assert_eq!((metrics.counter("job.restarts").get(), nulls(&scratch).await), (0, 0));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_retry_restarts_after_a_commit() {
    let (scratch, network) = (Scratch::new(), Network::down());
    let job = start_retry(&scratch, &network, 4).await;
    network.passes.add_permits(2);
    checkpoint_until(&job, "sink.committed.filled", 2).await;
    scratch.faults.fail_nth("checkpoint.before_save", 1);
    job.checkpoint().await.unwrap();
    network.passes.add_permits(2);
    scratch.wait(job).await.unwrap();
    assert_eq!(nulls(&scratch).await, 0);
    assert_eq!(scratch.column("blob_error").await, vec![Cell::Null; 4]);
}

/// Twelve commits of 50 dead links, and a retry of them that reads only a few groups ahead.
async fn start_retry_of_many_groups(
    scratch: &Scratch,
    network: &Network,
    sink: BlobSink,
) -> JobHandle {
    let fetcher = || network.fetcher(scratch).retries(0).max_failure_ratio(1.0);
    let mut writer = Writer::with_fetcher(scratch, sink, fetcher()).await;
    for nth in 0..12 {
        writer.commit(rows(600).slice(nth * 50, 50)).await;
    }
    writer.finish(scratch).await;
    network.passes.forget_permits(usize::MAX);
    network.is_down.store(false, SeqCst);
    let retry = Retry::new(scratch.table(), fetcher().concurrency(1).build().unwrap());
    let job = Job::builder(retry.state_dir()).checkpoint_every(Duration::MAX);
    retry.start(job.fail_points(scratch.faults.clone()).build()).await.unwrap()
}

async fn fill_until(job: &JobHandle, network: &Network, filled: u64) {
    let before = job.metrics().counter("sink.committed.filled").get();
    network.passes.add_permits((filled - before) as usize);
    until(job, "sink.written.rows", filled).await;
    checkpoint_until(job, "sink.committed.filled", filled).await;
}

/// Each row has its BLOB exactly if it has no error.
async fn assert_filled(scratch: &Scratch, count: usize) {
    let rows = scratch.rows_by_id().await;
    assert!(
        rows.iter().all(|row| (row["blob"] == Cell::Null) != (row["blob_error"] == Cell::Null))
    );
    assert_eq!((rows.len(), nulls(scratch).await), (600, 600 - count));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_retry_goes_on_through_compactions_and_the_loss_of_the_old_files() {
    let (scratch, network) = (Scratch::new(), Network::down());
    let job = start_retry_of_many_groups(&scratch, &network, scratch.sink()).await;
    fill_until(&job, &network, 20).await;

    // This compaction comes after the retry's own check, so the retry's first commit is refused.
    let compact = std::sync::Mutex::new(Some(scratch.command(&["compact", "--blobs"])));
    scratch.faults.on("table.before_commit", move || {
        let command = compact.lock().unwrap().take();
        command.into_iter().try_for_each(|mut it| it.output().map(drop))
    });
    fill_until(&job, &network, 70).await;
    assert_eq!(live(&scratch, ".parquet").await.len(), 2);
    assert_filled(&scratch, 70).await;

    Compact::new(scratch.table()).blobs(true).run(|_, _| {}).await.unwrap();
    let needed: Vec<_> = live(&scratch, "").await.into_iter().map(|it| it.file_name).collect();
    for file in [scratch.files(".parquet"), scratch.files(".blob")].concat() {
        if !needed.iter().any(|name| file.ends_with(name)) {
            std::fs::remove_file(file).unwrap();
        }
    }
    assert!(job.metrics().counter("input.rows").get() < 600, "every group is read already");
    network.passes.add_permits(530);
    scratch.wait(job).await.unwrap();
    assert_filled(&scratch, 600).await;
    assert_eq!(scratch.files(".parquet").len(), 2, "narrow patches are left");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_retry_of_a_primary_key_table_goes_on_through_a_compaction() {
    let (scratch, network) = (Scratch::new(), Network::down());
    let sink = scratch.sink().primary_key(["id"]);
    let job = start_retry_of_many_groups(&scratch, &network, sink).await;
    fill_until(&job, &network, 20).await;
    fill_until(&job, &network, 40).await;
    let done = Compact::new(scratch.table()).blobs(true).run(|_, _| {}).await.unwrap();
    assert!(done.files_merged > 12);
    network.passes.add_permits(560);
    scratch.wait(job).await.unwrap();
    assert_filled(&scratch, 600).await;
}
