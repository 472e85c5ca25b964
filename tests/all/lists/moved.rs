//! The same lists at another path, as after a move or `ray job submit --working-dir`.

use std::process::Command;

use blobflow::testing::Behaviour::{self, Held, Ok as Good};
use rustix::process::{Pid, Signal, kill_process};

use super::write_parquet;
use crate::s3::store::Folder;
use crate::support::{Scratch, finish, in_time};

const OBJECTS: [(Behaviour, u64); 4] = [(Good, 9), (Good, 9), (Good, 9), (Held, 3 << 20)];

/// A warehouse in the scratch folder or in a bucket, and flags for every run.
struct Site {
    scratch: Scratch,
    bucket: Option<Folder>,
    flags: Vec<String>,
}

impl Site {
    /// The folders `a`, `b` and `c` hold the same two lists, and the last row waits for a release.
    fn new(bucket: Option<Folder>, flags: &[&str]) -> Self {
        let scratch = Scratch::new();
        for folder in ["a", "b", "c"] {
            let list = std::fs::read(scratch.url_list(&OBJECTS[..2])).unwrap();
            scratch.write(&format!("{folder}/0.csv"), list);
            let rows = scratch.urls(&OBJECTS).slice(2, 2);
            write_parquet(&scratch, &format!("{folder}/1.parquet"), &rows);
        }
        Self { scratch, bucket, flags: flags.iter().map(|flag| flag.to_string()).collect() }
    }

    fn command(&self, arguments: &[&str]) -> Command {
        let mut command = match &self.bucket {
            Some(bucket) => bucket.command(&self.scratch, &["ingest"]),
            None => self.scratch.command(&["ingest"]),
        };
        command.args(arguments).args(&self.flags);
        command
    }

    /// Returns the log.
    async fn ingest(&self, arguments: &[&str], code: i32) -> String {
        finish(self.command(arguments).spawn().unwrap(), code).await.1
    }

    /// Stops the run once it waits for the last row.
    async fn interrupt(&self, arguments: &[&str]) {
        let child = self.command(arguments).spawn().unwrap();
        in_time(self.scratch.origin.stalled()).await;
        kill_process(Pid::from_child(&child), Signal::TERM).unwrap();
        finish(child, 143).await;
    }

    async fn rows(&self) -> usize {
        self.bucket.iter().for_each(|bucket| bucket.download(&self.scratch));
        self.scratch.rows().await.len()
    }
}

async fn an_unfinished_job_goes_on_and_a_finished_one_is_named(site: Site) {
    site.interrupt(&["a"]).await;
    site.scratch.origin.release();
    assert!(site.ingest(&["b"], 0).await.contains("goes on with it"));
    site.ingest(&["b"], 0).await;
    assert_eq!(site.rows().await, 4);
    site.scratch.assert_whole(&OBJECTS).await;

    let log = site.ingest(&["c"], 0).await;
    let warning = log.lines().next().unwrap();
    assert!(warning.contains("WARN") && warning.contains("--job a-"), "{log}");
    assert_eq!(site.rows().await, 8);
    site.ingest(&["c", "--job", warning.rsplit(' ').next().unwrap()], 0).await;
    assert_eq!(site.rows().await, 8);
}

#[tokio::test(flavor = "multi_thread")]
async fn moved_lists_are_the_same_job() {
    for flags in [&[][..], &["--state-dir", "elsewhere"]] {
        an_unfinished_job_goes_on_and_a_finished_one_is_named(Site::new(None, flags)).await;
    }
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs an S3 server"]
async fn moved_lists_are_the_same_job_in_a_bucket() {
    let site = Site::new(Some(Folder::new()), &[]);
    an_unfinished_job_goes_on_and_a_finished_one_is_named(site).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn every_shard_joins_the_job_even_if_it_has_finished_by_then() {
    let site = Site::new(None, &[]);
    site.scratch.origin.release();
    site.ingest(&["a", "--shard", "0/2"], 0).await;
    assert!(site.ingest(&["c", "--shard", "2/3"], 1).await.contains("started with 2 shard"));
    for shard in ["1/2", "0/2"] {
        site.ingest(&["b", "--shard", shard], 0).await;
    }
    site.scratch.assert_whole(&OBJECTS).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_resubmitted_job_that_had_finished_adds_nothing() {
    let site = Site::new(None, &["--resubmit"]);
    site.scratch.origin.release();
    for folder in ["a", "b", "c"] {
        for shard in ["0/2", "1/2"] {
            site.ingest(&[folder, "--shard", shard], 0).await;
        }
    }
    site.scratch.assert_whole(&OBJECTS).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn other_lists_or_a_named_job_are_another_job() {
    let site = Site::new(None, &[]);
    site.interrupt(&["a"]).await;
    site.scratch.origin.release();
    let before = site.rows().await;
    let same_size = std::fs::read_to_string(site.scratch.path("b/0.csv")).unwrap();
    site.scratch.write("b/0.csv", same_size.replace("\n0,", "\n7,"));
    assert!(!site.ingest(&["b"], 0).await.contains("--job"));
    site.ingest(&["c", "--job", "mine"], 0).await;
    assert_eq!(site.rows().await, before + 8);
}
