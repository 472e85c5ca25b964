//! `blobflow expire`

use std::fs;
use std::ops::Range;
use std::time::Duration;

use blobflow::inspect::Inspector;
use blobflow::prelude::*;
use blobflow::testing::Behaviour::{Held, Ok as Good};
use blobflow::upkeep::{Expire, Expiry};
use serde_json::json;

use crate::retry::report;
use crate::support::{Feed, Scratch, checkpoint_until, eventually, files_in, until};

pub async fn expire_all(table: Table) -> Expiry {
    Expire::new(table).retain(Duration::ZERO).keep(1).run(|_, _| {}).await.unwrap()
}

fn row(scratch: &Scratch, id: usize) -> RecordBatch {
    scratch.urls(&[(Good, 100); 20]).slice(id, 1)
}

/// Commits each row by itself, as a job of its own.
async fn commit_rows(scratch: &Scratch, ids: Range<usize>, sink: BlobSink) {
    let (feed, state) =
        (Feed::default(), scratch.table().state_dir(&format!("from-{}", ids.start)));
    let job = Job::builder(state).checkpoint_every(Duration::MAX).build();
    job.source("rows", feed.source()).sink("sink", sink.fetch("url", "blob"));
    let job = job.start().await.unwrap();
    for (nth, id) in (1..).zip(ids) {
        feed.push(row(scratch, id));
        checkpoint_until(&job, "sink.committed.rows", nth).await;
    }
    feed.end();
    job.wait().await.unwrap();
}

/// Deletes every row, as another engine would.
pub async fn truncate(scratch: &Scratch) {
    let table = scratch.table().open().await.unwrap();
    table.new_write_builder().new_commit().truncate_table().await.unwrap();
}

fn snapshots(scratch: &Scratch) -> Vec<u64> {
    let files = files_in(scratch.in_table("snapshot"));
    let names = files.iter().map(|path| path.file_name().unwrap().to_str().unwrap());
    let mut ids: Vec<_> =
        names.filter_map(|it| it.strip_prefix("snapshot-")?.parse().ok()).collect();
    ids.sort_unstable();
    ids
}

/// Copies a snapshot to `path` in the table's folder, which makes a tag or a branch.
pub fn copy_snapshot(scratch: &Scratch, id: u64, path: &str) {
    let snapshot = fs::read(scratch.in_table(&format!("snapshot/snapshot-{id}"))).unwrap();
    scratch.write(&format!("warehouse/default.db/t/{path}"), snapshot);
}

pub fn set_consumer(scratch: &Scratch, next: u64) {
    let json = format!(r#"{{"nextSnapshot":{next}}}"#);
    scratch.write("warehouse/default.db/t/consumer/consumer-reader", json);
}

#[tokio::test]
async fn flags_override_the_tables_retention_and_a_consumer_overrides_both() {
    let scratch = Scratch::new();
    let options =
        [("min", "2"), ("max", "6")].map(|(end, n)| (format!("snapshot.num-retained.{end}"), n));
    let sink = options.into_iter().fold(scratch.sink(), |sink, (key, n)| sink.table_option(key, n));
    let sink = sink.table_option("consumer.expiration-time", "1 d");
    commit_rows(&scratch, 0..8, sink.table_option("snapshot.time-retained", "90 min")).await;
    let all = scratch.files("");
    let mut planned = report(&scratch, &["expire", "--dry-run"], 0).await;
    assert_eq!(scratch.files(""), all);
    planned["dry_run"] = false.into();
    assert_eq!(report(&scratch, &["expire"], 0).await, planned);
    assert_eq!(
        json!([planned["snapshots"], planned["files"], planned["earliest"]]),
        json!([2, 4, 3])
    );

    set_consumer(&scratch, 5);
    let text = scratch.run(&["expire", "--retain", "0s"], 0).await.0;
    assert!(text.contains("removed 2 snapshots") && text.contains("consumer reader"), "{text}");
    let consumer = fs::File::open(scratch.in_table("consumer/consumer-reader")).unwrap();
    consumer.set_modified(std::time::UNIX_EPOCH).unwrap();
    assert_eq!(report(&scratch, &["expire", "--keep", "1"], 0).await["snapshots"], 0);
    scratch.run(&["expire", "--retain", "1ms"], 0).await;
    assert_eq!(snapshots(&scratch), [7, 8]);
    scratch.run(&["expire", "--keep", "0"], 2).await;
    scratch.assert_whole(&[(Good, 100); 8]).await;
}

#[tokio::test]
async fn deleted_files_and_packs_go_with_the_last_snapshot_tag_or_branch_that_needs_them() {
    for key in [&[][..], &["id"]] {
        let scratch = Scratch::new();
        let sink = || scratch.sink().primary_key(key.iter().copied());
        commit_rows(&scratch, 0..3, sink()).await;
        copy_snapshot(&scratch, 1, "tag/tag-v1");
        copy_snapshot(&scratch, 2, "branch/branch-trial/snapshot/snapshot-2");
        truncate(&scratch).await;
        commit_rows(&scratch, 3..4, sink()).await;
        let data = || [".parquet", ".blob"].map(|ending| scratch.files(ending).len());
        Expire::new(scratch.table()).retain(Duration::ZERO).keep(3).run(|_, _| {}).await.unwrap();
        assert_eq!((snapshots(&scratch), data()), (vec![3, 4, 5], [4, 4]));
        expire_all(scratch.table()).await;
        assert_eq!((snapshots(&scratch), data()), (vec![5], [3, 3]));
        // This fails if the tag or the branch has lost a manifest or a sidecar.
        assert!(Inspector::new(scratch.table()).leftovers().await.unwrap().is_empty());

        for (folder, left) in [("branch", 2), ("tag", 1)] {
            fs::remove_dir_all(scratch.in_table(folder)).unwrap();
            assert_eq!(expire_all(scratch.table()).await.snapshots, 0);
            assert_eq!(data(), [left; 2]);
        }
        assert_eq!(scratch.files(".blobref").len(), key.len());
        assert!(files_in(scratch.in_table("blobflow/.expiry")).is_empty());
        assert_eq!(scratch.column("id").await, ["3".into()]);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_commit_that_the_job_never_noted_is_not_repeated_after_its_files_have_expired() {
    for step in ["table.before_commit", "table.after_commit"] {
        let scratch = Scratch::new();
        let (rows, sink) = ([row(&scratch, 0)], || scratch.sink().fetch("url", "blob"));
        commit_rows(&scratch, 1..2, scratch.sink()).await;
        scratch.faults.fail_nth(step, 1);
        scratch.ingest(&rows, sink()).await.unwrap_err();
        // As if the job was killed before it recorded the commit.
        fs::remove_dir_all(scratch.in_table("blobflow/.commits")).unwrap();
        truncate(&scratch).await;
        expire_all(scratch.table()).await;
        scratch.ingest(&rows, sink()).await.unwrap();
        assert_eq!(scratch.rows().await.len(), usize::from(step == "table.before_commit"));
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_running_job_commits_after_the_snapshots_that_it_knows_have_expired() {
    let (scratch, feed) = (Scratch::new(), Feed::default());
    let job = scratch.start(&feed, scratch.sink().fetch("url", "blob"), 1).await;
    feed.push(row(&scratch, 0));
    checkpoint_until(&job, "sink.committed.rows", 1).await;
    commit_rows(&scratch, 1..4, scratch.sink()).await;
    expire_all(scratch.table()).await;
    feed.push(row(&scratch, 4));
    feed.end();
    scratch.wait(job).await.unwrap();
    assert_eq!(snapshots(&scratch), [4, 5]);
    scratch.assert_whole(&[(Good, 100); 5]).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn clean_takes_an_earlier_runs_files_beside_the_running_job() {
    let (scratch, objects) = (Scratch::new(), [(Good, 9000), (Held, 9000)]);
    let (feed, sink) = (Feed::default(), || scratch.sink().fetch("url", "blob"));
    feed.push(scratch.urls(&objects));
    scratch.faults.fail_nth("checkpoint.before_save", 1);
    let job = scratch.start(&feed, sink(), 1).await;
    until(&job, "sink.written.rows", 1).await;
    job.checkpoint().await.unwrap_err();
    scratch.wait(job).await.unwrap_err();
    let left = scratch.files(".blob");

    let job = scratch.start(&feed, sink(), 1).await;
    eventually(|| scratch.files(".blob").len() == 2).await;
    let found = Inspector::new(scratch.table()).state_dir(scratch.path("state")).clean().await;
    assert_eq!(found.unwrap().iter().filter(|file| !file.is_garbage()).count(), 1);
    assert!(!left[0].exists());
    scratch.origin.release();
    feed.end();
    scratch.wait(job).await.unwrap();
    scratch.assert_whole(&objects).await;
}
