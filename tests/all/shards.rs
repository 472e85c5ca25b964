//! Many processes that create one table and commit to it, while they are killed at random.
//!
//! `BLOBFLOW_TEST_COMMITS` sets the commits of each process. The full size is 200.

use std::io::{BufRead, BufReader};
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::time::{Duration, Instant};

use blobflow::arrow::array::BinaryArray;
use blobflow::prelude::*;
use blobflow::testing::Behaviour::Ok as Good;
use blobflow::testing::FailPoints;
use tokio::sync::Notify;

use crate::s3::store::Folder;
use crate::support::{Cell, Scratch, batch, text};

const PROCESSES: usize = 8;
/// `SHARD WAREHOUSE`, which makes a test play one of its processes.
const ROLE: &str = "BLOBFLOW_TEST_SHARD";
const COMMITTED: &str = "committed";

fn commits() -> usize {
    std::env::var("BLOBFLOW_TEST_COMMITS").map_or(10, |count| count.parse().unwrap())
}

/// Sends a shard's next row once the last is committed.
struct Trickle {
    shard: usize,
    sent: usize,
    turn: Arc<Notify>,
}

#[async_trait]
impl Source for Trickle {
    type Item = RecordBatch;
    type Position = usize;

    async fn open(&mut self, _: &TaskContext, position: Option<usize>) -> Result<(), TaskError> {
        self.sent = position.unwrap_or(0);
        self.turn.notify_one();
        Ok(())
    }

    async fn next(&mut self) -> Result<Option<Vec<RecordBatch>>, TaskError> {
        if self.sent == commits() {
            return Ok(None);
        }
        self.turn.notified().await;
        let id = (self.sent * PROCESSES + self.shard).to_string();
        self.sent += 1;
        let bytes = Arc::new(BinaryArray::from_iter_values([&id]));
        Ok(Some(vec![batch([("id", text([id])), ("bytes", bytes)])]))
    }

    fn position(&self) -> usize {
        self.sent
    }
}

/// False if this process is the test itself.
async fn play_shard() -> bool {
    let Ok(role) = std::env::var(ROLE) else { return false };
    let (shard, warehouse) = role.split_once(' ').unwrap();
    let (table, name) = (Table::new(warehouse, "t").unwrap(), format!("all-shard-{shard}"));
    let (faults, turn) = (FailPoints::default(), Arc::new(Notify::new()));
    let source = Trickle { shard: shard.parse().unwrap(), sent: 0, turn: turn.clone() };
    faults.on("table.after_commit", move || {
        println!("{COMMITTED}");
        turn.notify_one();
        Ok(())
    });
    let job = Job::builder(table.state_dir(&name)).name(name).fail_points(faults);
    let job = job.checkpoint_every(Duration::from_millis(10)).build();
    let sink = BlobSink::new(table).inline("bytes", "blob").one_of_shards("all", PROCESSES);
    job.source("rows", source).route("spread", Router::spread_rows(), 1).sink("sink", sink);
    assert_eq!(job.start().await.unwrap().wait().await.unwrap(), Outcome::Finished);
    true
}

/// Runs one shard to its end, and returns how often it was killed.
fn harass(test: &str, shard: usize, warehouse: &str, scratch: &Scratch) -> usize {
    let mut random = fastrand::Rng::with_seed(shard as u64);
    for kills in 0.. {
        let mut command = Command::new(std::env::current_exe().unwrap());
        command.args([test, "--exact", "--include-ignored", "--nocapture"]);
        command.env(ROLE, format!("{shard} {warehouse}")).env("TMPDIR", scratch.path(""));
        let mut child = command.stdout(Stdio::piped()).spawn().unwrap();
        let lines = BufReader::new(child.stdout.take().unwrap()).lines();
        let mut commits_seen = lines.map_while(Result::ok).filter(|line| line.ends_with(COMMITTED));
        let mut last = Instant::now();
        let mut cycle = Duration::ZERO;
        for _ in commits_seen.by_ref().take(random.usize(1..(commits() / 2).clamp(2, 40))) {
            cycle = std::mem::replace(&mut last, Instant::now()).elapsed();
        }
        // Anywhere in the next checkpoint or its commit.
        std::thread::sleep(cycle.mul_f64(random.f64()));
        child.kill().unwrap();
        if let Some(code) = child.wait().unwrap().code() {
            assert_eq!(code, 0, "shard {shard} failed");
            return kills;
        }
    }
    unreachable!()
}

async fn race(test: &str, warehouse: &str, scratch: &Scratch, fetch_table: impl Fn()) {
    let started = Instant::now();
    let kills: usize = std::thread::scope(|scope| {
        let start = |shard| scope.spawn(move || harass(test, shard, warehouse, scratch));
        let shards: Vec<_> = (0..PROCESSES).map(start).collect();
        shards.into_iter().map(|shard| shard.join().unwrap()).sum()
    });
    let (seconds, rows) = (started.elapsed().as_secs_f64(), PROCESSES * commits());
    fetch_table();
    let expected: Vec<_> = (0..rows).map(|id| Cell::Bytes(id.to_string().into())).collect();
    assert_eq!(scratch.column("blob").await, expected);
    let is_snapshot = |path: &PathBuf| {
        path.extension().is_none() && path.to_string_lossy().contains("/snapshot-")
    };
    let all = scratch.files("").into_iter().filter(is_snapshot);
    let all: Vec<_> = all.map(|path| std::fs::read_to_string(path).unwrap()).collect();
    let snapshots = all.iter().filter(|json| json.contains("APPEND")).count();
    println!(
        "{snapshots} commits, {} merges and {kills} kills in {seconds:.1} s",
        all.len() - snapshots
    );
    // A restart can put a restored row and new ones into one commit.
    assert!(kills >= PROCESSES && snapshots + 2 * kills >= rows);
}

#[tokio::test(flavor = "multi_thread")]
async fn killed_processes_share_a_local_table() {
    if !play_shard().await {
        let scratch = Scratch::new();
        let warehouse = scratch.path("warehouse").display().to_string();
        race("shards::killed_processes_share_a_local_table", &warehouse, &scratch, || ()).await;
    }
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs an S3 server"]
async fn killed_processes_share_a_table_in_a_bucket() {
    if !play_shard().await {
        let (scratch, folder) = (Scratch::new(), Folder::new());
        let (test, warehouse) =
            ("shards::killed_processes_share_a_table_in_a_bucket", folder.url("warehouse"));
        race(test, &warehouse, &scratch, || folder.download(&scratch)).await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn another_number_of_shards_is_refused_even_where_it_has_no_state() {
    let objects = [(Good, 10); 12];
    let unsharded = ["0/1"].as_slice();
    for (first, others) in [
        (["0/2", "1/2"].as_slice(), ["5/8", "0/3", "0/1"].as_slice()),
        (unsharded, &["0/2", "1/2"]),
    ] {
        let scratch = Scratch::new();
        scratch.url_list(&objects);
        for shard in first {
            scratch.run(&["ingest", "urls.csv", "--shard", shard], 0).await;
        }
        for shard in others {
            let (_, errors) = scratch.run(&["ingest", "urls.csv", "--shard", shard], 1).await;
            let began = [format!("with {} shard", first.len()), format!("shard 0/{}", first.len())];
            assert!(began.iter().any(|began| errors.contains(began)), "{errors}");
        }
        scratch.run(&["ingest", "urls.csv"], i32::from(first != unsharded)).await;
        scratch.assert_whole(&objects).await;
        let named = |shard| ["ingest", "urls.csv", "--job", "named", "--shard", shard];
        scratch.run(&named(first[0]), 0).await;
        assert!(scratch.run(&named("5/8"), 1).await.1.contains("started with"));
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn shards_by_host_give_one_host_to_one_shard_and_refuse_another_split() {
    let (objects, scratch) = ([(Good, 10); 12], Scratch::new());
    scratch.url_list(&objects);
    let mut rows = Vec::new();
    for shard in ["0/3", "1/3", "2/3"] {
        let by_host = ["ingest", "urls.csv", "--json", "--shard", shard, "--shard-by-host"];
        if !rows.is_empty() {
            let (_, errors) = scratch.run(&by_host[..5], 1).await;
            assert!(errors.contains("started with 3 shards by host"), "{errors}");
        }
        let report: serde_json::Value =
            serde_json::from_str(&scratch.run(&by_host, 0).await.0).unwrap();
        rows.push(report["rows"].as_u64().unwrap());
    }
    rows.sort_unstable();
    assert_eq!(rows, [0, 0, 12]);
    scratch.assert_whole(&objects).await;
}
