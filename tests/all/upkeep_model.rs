//! Random mixes of ingest, retry, compact, expire, erase, clean and kills, checked against a model.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use blobflow::inspect::Inspector;
use blobflow::prelude::*;
use blobflow::retry::Retry;
use blobflow::testing::Behaviour::{DownOnce, Ok as Good};
use blobflow::testing::{FailPoints, Origin};
use blobflow::upkeep::{Compact, Erase, Erasure, Expire};
use fastrand::Rng;
use futures::{FutureExt, StreamExt};
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use crate::erase::is_stored;
use crate::recovery::{STEPS, seeds};
use crate::support::{Cell, Feed, Scratch, batch, in_time, python, text};

const SIZE: u64 = 40;
const KEYS: usize = 5;

/// What a row's BLOB may be. It only ever moves down this list.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
enum Blob {
    Failed,
    Whole,
    Erased,
}

/// A row that was fed to the job. Its object is named `SEED-NUMBER`.
struct Version {
    id: usize,
    name: String,
    url: String,
    least: Blob,
    may_be_erased: bool,
    is_seen: bool,
}

#[derive(Debug)]
enum Upkeep {
    Compact { blobs: bool },
    Expire { keep: u32 },
    Erase { versions: Vec<usize>, purge: bool },
    Clean,
}

struct World {
    seed: u64,
    scratch: Scratch,
    random: Rng,
    feed: Feed,
    has_key: bool,
    is_partitioned: bool,
    versions: Vec<Version>,
    /// For each id, the newest version that the table must have reached.
    reached: BTreeMap<usize, usize>,
}

/// Polls `work` at most this many times, and then drops it.
async fn killed_after<T>(polls: usize, work: impl Future<Output = T>) -> Option<T> {
    let (mut work, mut left) = (Box::pin(work), polls);
    std::future::poll_fn(|context| {
        let Some(fewer) = left.checked_sub(1) else { return Poll::Ready(None) };
        left = fewer;
        work.poll_unpin(context).map(Some)
    })
    .await
}

impl World {
    fn new(seed: u64, origin: Arc<Origin>) -> Self {
        let (scratch, mut random) = (Scratch::with_origin(origin), Rng::with_seed(seed));
        let (has_key, is_partitioned) = (random.u8(..3) == 0, random.u8(..3) == 0);
        let (feed, versions, reached) = Default::default();
        Self { seed, scratch, random, feed, has_key, is_partitioned, versions, reached }
    }

    fn feed_rows(&mut self) {
        let first = self.versions.len();
        for number in first..first + self.random.usize(1..4) {
            let (name, fails) = (format!("{}-{number}", self.seed), self.random.u8(..4) == 0);
            self.versions.push(Version {
                id: if self.has_key { self.random.usize(..KEYS) } else { number },
                url: self.scratch.origin.url(if fails { DownOnce } else { Good }, SIZE, &name),
                name,
                least: if fails { Blob::Failed } else { Blob::Whole },
                may_be_erased: false,
                is_seen: false,
            });
        }
        let new = self.versions[first..].iter();
        self.feed.push(batch([
            ("id", text(new.clone().map(|it| it.id))),
            ("day", text(new.clone().map(|it| it.id % 2))),
            ("url", text(new.map(|it| &it.url))),
        ]));
    }

    fn fetcher(&self) -> Fetcher {
        self.scratch.fetcher().retries(0).max_failure_ratio(1.0).build().unwrap()
    }

    async fn start_ingest(&self) -> JobHandle {
        let sink = BlobSink::new(self.scratch.table()).fetcher(self.fetcher()).fetch("url", "blob");
        let sink = sink.null_on_fetch_failure(true).table_option("compaction.min.file-num", "2");
        let sink = sink.partition_by(self.is_partitioned.then_some("day"));
        let sink = match self.has_key {
            true => sink
                .primary_key(self.is_partitioned.then_some("day").into_iter().chain(["id"]))
                .table_option("bucket", "2"),
            false => sink,
        };
        let job = self.scratch.job().build();
        job.source("rows", self.feed.source()).sink("sink", sink);
        job.start().await.unwrap()
    }

    /// Arms a fault half of the time.
    fn maybe_fail(&mut self) {
        self.scratch.faults = FailPoints::default();
        if self.random.bool() {
            let step = self.random.choice(STEPS).unwrap();
            self.scratch.faults.fail_nth(step, self.random.u64(1..3));
        }
    }

    fn expect_only_faults(ending: Result<Outcome, blobflow::runtime::JobError>) -> Option<Outcome> {
        ending.inspect_err(|error| assert!(error.to_string().contains("injected"), "{error}")).ok()
    }

    /// Runs the job for a few checkpoints with upkeep beside them, and then stops or kills it.
    async fn ingest(&mut self) {
        self.maybe_fail();
        let job = self.start_ingest().await;
        for _ in 0..self.random.usize(1..3) {
            self.feed_rows();
            let written = job.metrics().counter("sink.written.rows");
            let (before, upkeep) = (written.get(), self.choose_upkeep());
            let commit = async {
                // Checkpoints are what notices a failure, so keep asking for them.
                while job.checkpoint().await.is_ok() && written.get() == before {}
            };
            match self.reached.is_empty() || self.random.bool() {
                true => commit.await,
                false => drop(tokio::join!(commit, self.keep_up(upkeep))),
            }
        }
        if self.random.bool() {
            job.stop()
        } else {
            job.cancel()
        }
        Self::expect_only_faults(job.wait().await);
    }

    async fn retry(&mut self) {
        self.maybe_fail();
        let retry = Retry::new(self.scratch.table(), self.fetcher());
        let job = Job::builder(retry.state_dir()).fail_points(self.scratch.faults.clone());
        if Self::expect_only_faults(retry.start(job.build()).await.unwrap().wait().await).is_some()
        {
            for version in self.reached.values() {
                let version = &mut self.versions[*version];
                version.least =
                    if version.least < Blob::Whole { Blob::Whole } else { version.least };
            }
        }
    }

    fn choose_upkeep(&mut self) -> Upkeep {
        let seen = (0..self.versions.len()).filter(|number| self.versions[*number].is_seen);
        match self.random.u8(..7) {
            0 | 1 => Upkeep::Compact { blobs: self.random.bool() },
            2 | 3 => Upkeep::Expire { keep: self.random.u32(1..3) },
            4 => Upkeep::Clean,
            _ => Upkeep::Erase {
                versions: self.random.choose_multiple(seen, 2),
                purge: self.random.bool(),
            },
        }
    }

    /// A third of the time it is killed.
    async fn keep_up(&mut self, upkeep: Upkeep) {
        let most = 1 << self.random.u8(4..10);
        let polls = if self.random.u8(..3) == 0 { self.random.usize(..most) } else { usize::MAX };
        println!("seed {}: {upkeep:?}, for {polls} polls", self.seed);
        killed_after(polls, self.perform(upkeep)).await;
    }

    /// Returns false if something holds back a purge.
    async fn perform(&mut self, upkeep: Upkeep) -> bool {
        let (table, state) = (self.scratch.table(), self.scratch.path("state"));
        match upkeep {
            Upkeep::Compact { blobs } => {
                Compact::new(table).blobs(blobs).run(|_, _| {}).await.unwrap();
            }
            Upkeep::Expire { keep } => {
                Expire::new(table).retain(Duration::ZERO).keep(keep).run(|_, _| {}).await.unwrap();
            }
            Upkeep::Clean => drop(Inspector::new(table).state_dir(state).clean().await.unwrap()),
            Upkeep::Erase { versions, purge } => {
                versions.iter().for_each(|number| self.versions[*number].may_be_erased = true);
                let values: BTreeSet<_> =
                    versions.iter().map(|it| self.versions[*it].url.clone()).collect();
                let erase = Erase::new(table, "url").values(&values).state_dir(state).purge(purge);
                let is_purged =
                    |it: &Erasure| it.purge.as_ref().is_some_and(|it| it.held_by.is_empty());
                let mut done = erase.run(|_, _| {}).await.unwrap();
                // With no match it leaves the history to an expiry.
                if purge && !is_purged(&done) && done.unmatched == values.len() as u64 {
                    let expire = Expire::new(self.scratch.table()).retain(Duration::ZERO).keep(1);
                    expire.run(|_, _| {}).await.unwrap();
                    done = erase.run(|_, _| {}).await.unwrap();
                }
                let is_purged = is_purged(&done);
                for number in versions {
                    let Version { least, name, .. } = &mut self.versions[number];
                    *least = Blob::Erased;
                    assert!(!(is_purged && is_stored(&self.scratch, &name)), "{name} is stored");
                }
                return is_purged;
            }
        }
        true
    }

    /// Compares the table with the model, which then knows what the table has reached.
    async fn check(&mut self) -> Vec<Value> {
        let (mut rows, mut ids) = (Vec::new(), BTreeSet::new());
        let stored = self.scratch.rows_by_id().await;
        let takedowns = self.scratch.table().takedowns().await.unwrap();
        for row in stored {
            let number = self.versions.iter().position(|it| it.url == row["url"].text()).unwrap();
            let version = &mut self.versions[number];
            let (found, digest) = match (&row["blob"], &row["blob_error"]) {
                (Cell::Bytes(bytes), Cell::Null) if *bytes == Origin::body(&version.name, SIZE) => {
                    (Blob::Whole, Some(format!("{:x}", Sha256::digest(bytes))))
                }
                (Cell::Null, error) if error.text().starts_with("http_5xx") => (Blob::Failed, None),
                (Cell::Null, error) if error.text().starts_with("erased") => (Blob::Erased, None),
                _ => panic!("{} is {row:?}", version.name),
            };
            let is_allowed =
                found >= version.least && (found < Blob::Erased || version.may_be_erased);
            assert!(is_allowed, "{} is {found:?} after {:?}", version.name, version.least);
            let body = Sha256::digest(Origin::body(&version.name, SIZE)).into();
            let is_recorded = takedowns.has_url(&version.url)
                && (version.least != Blob::Whole || takedowns.has_body(&body));
            assert!(found < Blob::Erased || is_recorded, "{} is not recorded", version.name);
            (version.least, version.is_seen) = (found, true);
            assert_eq!(row["id"].text(), version.id.to_string());
            assert!(self.reached.insert(version.id, number) <= Some(number), "an old row has won");
            ids.insert(version.id);
            rows.push(json!([version.url, digest, found == Blob::Erased]));
        }
        assert_eq!(ids.len(), self.reached.len(), "a row is lost");
        rows
    }

    /// Returns the rows that the table ends with.
    async fn run(&mut self) -> Vec<Value> {
        for _ in 0..self.random.usize(3..7) {
            match self.random.u8(..8) {
                _ if self.reached.is_empty() => self.ingest().await,
                0..3 => self.ingest().await,
                3 => self.retry().await,
                _ => {
                    let upkeep = self.choose_upkeep();
                    self.keep_up(upkeep).await;
                }
            }
            self.check().await;
        }
        self.scratch.faults = FailPoints::default();
        self.feed.end();
        self.start_ingest().await.wait().await.unwrap();
        self.reached.extend(self.versions.iter().enumerate().map(|(number, it)| (it.id, number)));
        let versions = (0..self.versions.len()).filter(|it| self.versions[*it].may_be_erased);
        let versions: Vec<_> = versions.collect();
        if !versions.is_empty() {
            // A retry's pending commit would hold back the purge until the next retry.
            if fs::exists(self.scratch.table().state_dir(".retry").path()).unwrap() {
                let retry = Retry::new(self.scratch.table(), self.fetcher());
                let job = Job::builder(retry.state_dir()).build();
                retry.start(job).await.unwrap().wait().await.unwrap();
            }
            assert!(self.perform(Upkeep::Erase { versions, purge: true }).await);
        }
        self.check().await
    }
}

/// Runs a few seeds at once, and gives each one's warehouse and rows.
fn worlds() -> impl futures::Stream<Item = (World, Vec<Value>)> {
    let origin = Arc::new(Origin::start().unwrap());
    let run = move |seed| {
        let mut world = World::new(seed, origin.clone());
        let run = async move {
            let rows = in_time(Box::pin(world.run())).await;
            (world, rows)
        };
        tokio::spawn(run).map(move |ended| ended.unwrap_or_else(|_| panic!("seed {seed} failed")))
    };
    futures::stream::iter(seeds()).map(run).buffer_unordered(4)
}

#[tokio::test(flavor = "multi_thread")]
async fn upkeep_and_kills_leave_the_rows_of_the_model() {
    assert_eq!(worlds().count().await, seeds().count());
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs pypaimon"]
async fn pypaimon_reads_the_rows_of_the_model() {
    let mut batches = Box::pin(worlds().chunks(200));
    while let Some(worlds) = batches.next().await {
        let read = python("read_tables.py", worlds.iter().map(|it| it.0.scratch.path("warehouse")));
        assert_eq!(read.lines().count(), worlds.len());
        for (line, (world, expected)) in read.lines().zip(worlds) {
            let shown = |row: Value| {
                let is_erased =
                    row["blob_error"].as_str().is_some_and(|it| it.starts_with("erased"));
                json!([row["url"], row["blob"], is_erased])
            };
            let rows = serde_json::from_str::<Vec<Value>>(line).unwrap().into_iter().map(shown);
            assert_eq!(rows.collect::<Vec<_>>(), expected, "seed {}", world.seed);
        }
    }
}
