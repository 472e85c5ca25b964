//! Random mixes of ingest, retry, compact, expire, erase, clean, update, compute, dedupe, delete,
//! kills, pauses and takeovers, checked against a model.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex, MutexGuard};
use std::task::Poll;
use std::time::Duration;

use blobflow::curate::{Compute, Dedupe, Delete, Update};
use blobflow::inspect::Inspector;
use blobflow::prelude::*;
use blobflow::scan::Scan;
use blobflow::testing::Behaviour::{DownOnce, Ok as Good};
use blobflow::testing::Origin;
use blobflow::upkeep::{Compact, Erase, Erasure, Expire};
use fastrand::Rng;
use futures::future::BoxFuture;
use futures::{FutureExt, StreamExt};
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use crate::curate::digests;
use crate::erase::is_stored;
use crate::pauses::{self, DEPTH, Lake, Pause, Remote};
use crate::recovery::{STEPS, seeds};
use crate::s3::mock::Request;
use crate::support::{Cell, Feed, Row, Scratch, batch, in_time, python, text};

const SIZE: u64 = 40;
const KEYS: usize = 5;
/// One seed in this many has its table in a bucket, which is slower.
const BUCKET_EVERY: u64 = 16;
/// What may end a job that overlaps with a paused process.
const REFUSALS: [&str; 5] = [
    "run of this job",
    "another job writes",
    "another command has discarded",
    "changed old rows",
    "has expired",
];

/// What an update, a computation and a search for duplicates fill.
const CURATED: [&str; 3] = ["note", "digest", "blob_duplicate"];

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
    was_seen_whole: bool,
    may_be_deleted: bool,
    is_deleted: bool,
    /// The curated columns that it has a value in, until it is erased.
    filled: BTreeSet<&'static str>,
}

impl Version {
    /// Each curated column has this row's value or none, and a job that has finished left it.
    fn check_curated(&self, row: &Row, found: Blob, digest: Option<&str>) {
        let (note, no) =
            (Some(&*self.name).filter(|_| found < Blob::Erased), digest.and(Some("false")));
        for (column, right) in CURATED.into_iter().zip([note, digest, no]) {
            let value = row.get(column).filter(|it| **it != Cell::Null).map(Cell::text);
            let may_lack = value.is_none() && !self.filled.contains(column);
            assert!(may_lack || value == right, "{column} of {} in {row:?}", self.name);
        }
    }
}

#[derive(Debug)]
enum Upkeep {
    Compact { blobs: bool },
    Expire { keep: u32 },
    Erase { versions: Vec<usize>, purge: bool },
    Clean,
    Update { versions: Vec<usize> },
    Compute,
    Dedupe,
    Delete { versions: Vec<usize> },
}

#[derive(Clone, Copy, Debug)]
enum Command {
    Ingest,
    Retry,
    Upkeep,
}

struct World {
    seed: u64,
    scratch: Scratch,
    feed: Feed,
    has_key: bool,
    is_partitioned: bool,
    model: Mutex<Model>,
}

struct Model {
    random: Rng,
    versions: Vec<Version>,
    /// For each id, the newest version that the table must have reached.
    reached: BTreeMap<usize, usize>,
}

/// Who runs a command.
struct Process {
    scratch: Scratch,
    pause: Option<Pause>,
    /// Whether any process may be paused meanwhile.
    overlaps: bool,
}

impl Process {
    fn expect_only_faults(&self, ending: Result<Outcome, String>) -> Option<Outcome> {
        // A primary-key writer numbers its rows from a snapshot, which may expire under it.
        let is_outdated = |error: &str| error.contains("write rows") && error.contains("is gone");
        let is_refusal = |error: &str| {
            self.overlaps && (REFUSALS.iter().any(|it| error.contains(it)) || is_outdated(error))
        };
        ending.inspect_err(|it| assert!(it.contains("injected") || is_refusal(it), "{it}")).ok()
    }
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
    fn new(seed: u64, origin: Arc<Origin>, lake: &Arc<Lake>) -> Self {
        let (mut scratch, mut random) = (Scratch::with_origin(origin), Rng::with_seed(seed));
        scratch.remote = lake.folder(true).filter(|_| seed % BUCKET_EVERY == 1);
        let (has_key, is_partitioned) = (random.u8(..3) == 0, random.u8(..3) == 0);
        let (feed, versions, reached) = Default::default();
        let model = Mutex::new(Model { random, versions, reached });
        Self { seed, scratch, feed, has_key, is_partitioned, model }
    }

    fn model(&self) -> MutexGuard<'_, Model> {
        self.model.lock().unwrap()
    }

    fn random(&self) -> Rng {
        self.model().random.fork()
    }

    fn feed_rows(&self) {
        let Model { random, versions, .. } = &mut *self.model();
        let first = versions.len();
        for number in first..first + random.usize(1..4) {
            let (name, fails) = (format!("{}-{number}", self.seed), random.u8(..3) == 0);
            versions.push(Version {
                id: if self.has_key { random.usize(..KEYS) } else { number },
                url: self.scratch.origin.url(if fails { DownOnce } else { Good }, SIZE, &name),
                name,
                least: if fails { Blob::Failed } else { Blob::Whole },
                may_be_erased: false,
                is_seen: false,
                was_seen_whole: false,
                may_be_deleted: false,
                is_deleted: false,
                filled: BTreeSet::new(),
            });
        }
        let new = versions[first..].iter();
        self.feed.push(batch([
            ("id", text(new.clone().map(|it| it.id))),
            ("day", text(new.clone().map(|it| it.id % 2))),
            ("url", text(new.map(|it| &it.url))),
        ]));
    }

    fn fetcher(&self) -> Fetcher {
        self.scratch.fetcher().retries(0).max_failure_ratio(1.0).build().unwrap()
    }

    async fn start_ingest(&self, scratch: &Scratch) -> Result<JobHandle, String> {
        let sink = BlobSink::new(scratch.table()).fetcher(self.fetcher()).fetch("url", "blob");
        let sink = sink.null_on_fetch_failure(true).table_option("compaction.min.file-num", "2");
        let sink = sink.partition_by(self.is_partitioned.then_some("day"));
        let sink = match self.has_key {
            true => sink
                .primary_key(self.is_partitioned.then_some("day").into_iter().chain(["id"]))
                .table_option("bucket", "2"),
            false => sink,
        };
        let job = Job::builder(scratch.table().state_dir("test")).name("test");
        let job = job.checkpoint_every(Duration::MAX).spill_root(scratch.path("spill"));
        let job = job.fail_points(scratch.faults.clone()).build();
        job.source("rows", self.feed.source()).sink("sink", sink);
        job.start().await.map_err(|error| error.to_string())
    }

    /// Runs the job for a few checkpoints with upkeep beside them, and then stops or kills it.
    async fn ingest(&self, process: &Process) -> Result<Outcome, String> {
        let (job, mut random) = (self.start_ingest(&process.scratch).await?, self.random());
        for _ in 0..random.usize(1..3) {
            let written = job.metrics().counter("sink.written.rows");
            let before = written.get();
            self.feed_rows();
            let commit = async {
                // Checkpoints are what notices a failure, so keep asking for them.
                while job.checkpoint().await.is_ok() && written.get() == before {
                    futures::future::join_all(process.pause.iter().map(Pause::pass)).await;
                }
            };
            let is_alone = process.overlaps || self.model().reached.is_empty() || random.bool();
            match is_alone {
                true => commit.await,
                false => drop(tokio::join!(commit, self.keep_up(process))),
            }
        }
        if random.bool() {
            job.stop()
        } else {
            job.cancel()
        }
        job.wait().await.map_err(|error| error.to_string())
    }

    async fn retry(&self, process: &Process) {
        let ending = pauses::retry(&process.scratch, self.fetcher()).await;
        if process.expect_only_faults(ending).is_some() {
            let Model { reached, versions, .. } = &mut *self.model();
            for number in reached.values() {
                let least = &mut versions[*number].least;
                *least = if *least < Blob::Whole { Blob::Whole } else { *least };
            }
        }
    }

    fn choose_upkeep(&self) -> Upkeep {
        let Model { random, versions, .. } = &mut *self.model();
        let seen = (0..versions.len()).filter(|number| versions[*number].is_seen);
        match random.u8(..12) {
            0 | 1 => Upkeep::Compact { blobs: random.bool() },
            2 | 3 => Upkeep::Expire { keep: random.u32(1..3) },
            4 => Upkeep::Clean,
            5 => Upkeep::Update { versions: random.choose_multiple(seen, 3) },
            6 | 7 => Upkeep::Compute,
            8 => Upkeep::Dedupe,
            9 => Upkeep::Delete { versions: random.choose_multiple(seen, 1) },
            _ => Upkeep::Erase { versions: random.choose_multiple(seen, 2), purge: random.bool() },
        }
    }

    /// A third of the time it is killed.
    async fn keep_up(&self, process: &Process) {
        let (upkeep, mut random) = (self.choose_upkeep(), self.random());
        let most = 1 << random.u8(4..10);
        let polls = if random.u8(..3) == 0 { random.usize(..most) } else { usize::MAX };
        println!("seed {}: {upkeep:?}, for {polls} polls", self.seed);
        let work = killed_after(polls, self.perform(process, upkeep));
        match process.pause.as_ref().filter(|_| self.scratch.remote.is_none()) {
            Some(pause) => pause.polling(&self.scratch, work).await,
            None => work.await,
        };
    }

    /// Runs a job that fills `column` in these rows, or else in all that are known to be whole.
    async fn fill<T>(
        &self,
        column: &'static str,
        versions: Option<Vec<usize>>,
        job: BoxFuture<'_, Result<T, blobflow::Error>>,
    ) {
        let whole: Vec<_> = self.model().versions.iter().map(|it| it.was_seen_whole).collect();
        job.await.unwrap();
        let all = &mut self.model().versions;
        // An erasure that is killed may have hidden a row's bytes by its record alone.
        let readable = (0..whole.len()).filter(|it| whole[*it] && !all[*it].may_be_erased);
        for number in versions.unwrap_or_else(|| readable.collect()) {
            all[number].filled.insert(column);
        }
    }

    /// Returns false if something holds back a purge.
    async fn perform(&self, process: &Process, upkeep: Upkeep) -> bool {
        let table = process.scratch.table();
        match upkeep {
            Upkeep::Compact { blobs } => {
                Compact::new(table).blobs(blobs).run(|_, _| {}).await.unwrap();
            }
            Upkeep::Expire { keep } => {
                Expire::new(table).retain(Duration::ZERO).keep(keep).run(|_, _| {}).await.unwrap();
            }
            Upkeep::Clean => drop(Inspector::new(table).clean().await.unwrap()),
            Upkeep::Update { versions } => {
                let line = |number: &usize| {
                    let version = &self.model().versions[*number];
                    format!(
                        "{}\n",
                        json!({ "url": version.url, "note": version.name, "vector": [0.5] })
                    )
                };
                let lines: String = versions.iter().map(line).collect();
                let name = format!("{}.jsonl", self.random().u64(..));
                let list = Files::new(self.scratch.write(&name, lines));
                let update = Update::new(table, list, ["url"]).add_columns(true);
                self.fill(CURATED[0], Some(versions), update.run(|_, _| {}).boxed()).await;
            }
            Upkeep::Compute => {
                let compute = Compute::new("digests", Scan::new(table)).batch_size(2);
                let compute = compute.checkpoint_every(Duration::from_millis(5));
                self.fill(CURATED[1], None, compute.run(digests, |_, _| {}).boxed()).await;
            }
            Upkeep::Dedupe => {
                self.fill(CURATED[2], None, Dedupe::new(table).run(|_, _| {}).boxed()).await
            }
            Upkeep::Delete { versions } => {
                let choose = |number: &usize| {
                    let version = &mut self.model().versions[*number];
                    version.may_be_deleted = true;
                    version.url.clone()
                };
                let delete = Delete::by_column(table, "url").values(versions.iter().map(choose));
                delete.run(|_, _| {}).boxed().await.unwrap();
                versions.into_iter().for_each(|it| self.model().versions[it].is_deleted = true);
            }
            Upkeep::Erase { versions, purge } => {
                let choose = |number: &usize| {
                    let version = &mut self.model().versions[*number];
                    version.may_be_erased = true;
                    version.url.clone()
                };
                let values: BTreeSet<_> = versions.iter().map(choose).collect();
                let erase = Erase::new(table.clone(), "url").values(&values).purge(purge);
                let is_purged =
                    |it: &Erasure| it.purge.as_ref().is_some_and(|it| it.held_by.is_empty());
                let mut done = erase.run(|_, _| {}).await.unwrap();
                // With no match it leaves the history to an expiry.
                if purge && !is_purged(&done) && done.unmatched == values.len() as u64 {
                    let expire = Expire::new(table).retain(Duration::ZERO).keep(1);
                    expire.run(|_, _| {}).await.unwrap();
                    done = erase.run(|_, _| {}).await.unwrap();
                }
                // A process that wakes may write what it had in memory, before it is refused.
                let is_gone = is_purged(&done) && !process.overlaps;
                self.scratch
                    .remote
                    .iter()
                    .filter(|_| is_gone)
                    .for_each(|it| it.download(&self.scratch));
                for number in versions {
                    let Version { least, name, .. } = &mut self.model().versions[number];
                    *least = Blob::Erased;
                    assert!(!(is_gone && is_stored(&self.scratch, &name)), "{name} is stored");
                }
                return is_purged(&done);
            }
        }
        true
    }

    async fn command(&self, command: Command, process: &Process) {
        match command {
            Command::Ingest => drop(process.expect_only_faults(self.ingest(process).await)),
            Command::Retry => self.retry(process).await,
            Command::Upkeep => self.keep_up(process).await,
        }
    }

    /// Runs a command that may fail, or pause while others run. `paused` are waiting already.
    fn step<'a>(&'a self, paused: &'a [Command]) -> BoxFuture<'a, ()> {
        let (mut random, remote) = (self.random(), self.scratch.remote.as_ref());
        let command = match (random.u8(..8), paused.last()) {
            _ if self.model().reached.is_empty() => Command::Ingest,
            (0 | 1, Some(taken_over)) => *taken_over,
            (0..3, _) => Command::Ingest,
            (3, _) | (4, None) => Command::Retry,
            _ => Command::Upkeep,
        };
        let point =
            random.choice([&STEPS[..], &["output.create", "output.write"]].concat()).unwrap();
        let odds = if remote.is_some() { 2 } else { 4 } * (1 + paused.len());
        if paused.len() == DEPTH || random.usize(..odds) > 0 {
            let (scratch, overlaps) = (self.scratch.process(), !paused.is_empty());
            random.bool().then(|| scratch.faults.fail_nth(point, random.u64(1..3)));
            println!("seed {}: {command:?} beside {paused:?}, {:?}", self.seed, scratch.faults);
            let process = Process { scratch, pause: None, overlaps };
            return async move { self.command(command, &process).await }.boxed();
        }
        let is_job = !matches!(command, Command::Upkeep);
        // Most requests are reads, and a late write does the most harm.
        let (most, is_step): (u32, fn(&_) -> _) = match random.u8(..3) {
            kind if is_job && (remote.is_none() || kind == 0) => (0, |_| false),
            1 if remote.is_some() => (24, |it: &Request| !["GET", "HEAD"].contains(&&*it.method)),
            _ => (1 << random.u8(4..9), |_| true),
        };
        let steps = random.u32(..most.max(2));
        let pause = Pause::after(steps);
        let scratch = self.scratch.paused(paused.len() + 1, &pause, is_step);
        (most == 0).then(|| pause.at(&scratch.faults, point));
        println!(
            "seed {}: {command:?} pauses at {steps} of {most}, {:?}",
            self.seed, scratch.faults
        );
        let process = Process { scratch, pause: Some(pause.clone()), overlaps: true };
        let meanwhile = async move {
            for _ in 0..random.usize(1..4) {
                remote.filter(|_| random.bool()).into_iter().for_each(Remote::silence);
                self.step(&[paused, &[command]].concat()).await;
            }
            println!("seed {}: {command:?} wakes", self.seed);
        };
        async move { pause.briefly(self.command(command, &process), meanwhile).await }.boxed()
    }

    /// Compares the table with the model, which then knows what the table has reached.
    async fn check(&self) -> Vec<Value> {
        let (mut rows, mut ids) = (Vec::new(), BTreeSet::new());
        let stored = self.scratch.rows_by_id().await;
        let takedowns = self.scratch.table().takedowns().await.unwrap();
        let Model { versions, reached, .. } = &mut *self.model();
        for row in stored {
            let number = versions.iter().position(|it| it.url == row["url"].text()).unwrap();
            let version = &mut versions[number];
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
                && (!version.was_seen_whole || takedowns.has_body(&body));
            assert!(found < Blob::Erased || is_recorded, "{} is not recorded", version.name);
            assert!(!version.is_deleted, "{} is back", version.name);
            version.check_curated(&row, found, digest.as_deref());
            (version.least, version.is_seen) = (found, true);
            version.was_seen_whole |= found == Blob::Whole;
            assert_eq!(row["id"].text(), version.id.to_string());
            assert!(reached.insert(version.id, number) <= Some(number), "an old row has won");
            ids.insert(version.id);
            let curated =
                CURATED.map(|it| row.get(it).filter(|it| **it != Cell::Null).map(Cell::text));
            rows.push(json!([version.url, digest, found == Blob::Erased, curated]));
        }
        for (_, number) in reached.iter().filter(|it| !ids.contains(it.0)) {
            let version = &mut versions[*number];
            assert!(version.may_be_deleted, "{} is lost", version.name);
            version.is_deleted = true;
        }
        rows
    }

    /// Returns the rows that the table ends with.
    async fn run(&self) -> Vec<Value> {
        for _ in 0..self.random().usize(4..8) {
            self.step(&[]).await;
            self.check().await;
        }
        self.feed.end();
        self.start_ingest(&self.scratch).await.unwrap().wait().await.unwrap();
        let versions: Vec<_> = {
            let Model { versions, reached, .. } = &mut *self.model();
            reached.extend(versions.iter().enumerate().map(|(number, it)| (it.id, number)));
            (0..versions.len()).filter(|it| versions[*it].may_be_erased).collect()
        };
        if !versions.is_empty() {
            let process = Process { scratch: self.scratch.process(), pause: None, overlaps: false };
            assert!(self.perform(&process, Upkeep::Erase { versions, purge: true }).await);
        }
        self.check().await
    }
}

/// Runs a few seeds at once, and gives each one's warehouse and rows.
fn worlds() -> impl futures::Stream<Item = (World, Vec<Value>)> {
    let (origin, lake) = (Arc::new(Origin::start().unwrap()), Lake::start());
    let run = move |seed| {
        let world = World::new(seed, origin.clone(), &lake);
        let run = async move {
            let rows = in_time(Box::pin(world.run())).await;
            (world, rows)
        };
        tokio::spawn(run).map(move |ended| ended.unwrap_or_else(|_| panic!("seed {seed} failed")))
    };
    futures::stream::iter(seeds()).map(run).buffer_unordered(4)
}

#[tokio::test(flavor = "multi_thread")]
async fn upkeep_kills_and_pauses_leave_the_rows_of_the_model() {
    assert_eq!(worlds().count().await, seeds().count());
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs pypaimon"]
async fn pypaimon_reads_the_rows_of_the_model() {
    let mut batches = Box::pin(
        worlds().filter(|it| std::future::ready(it.0.scratch.remote.is_none())).chunks(200),
    );
    while let Some(worlds) = batches.next().await {
        let read = python("read_tables.py", worlds.iter().map(|it| it.0.scratch.path("warehouse")));
        assert_eq!(read.lines().count(), worlds.len());
        for (line, (world, expected)) in read.lines().zip(worlds) {
            let shown = |row: Value| {
                let is_erased =
                    row["blob_error"].as_str().is_some_and(|it| it.starts_with("erased"));
                let as_text =
                    |it: &Value| it.as_bool().map_or(it.clone(), |it| it.to_string().into());
                json!([row["url"], row["blob"], is_erased, CURATED.map(|it| as_text(&row[it]))])
            };
            let rows = serde_json::from_str::<Vec<Value>>(line).unwrap().into_iter().map(shown);
            assert_eq!(rows.collect::<Vec<_>>(), expected, "seed {}", world.seed);
        }
    }
}
