//! `blobflow retry` on a primary-key table

use super::*;
use crate::support::{Feed, batch, text};

const KEY: [&str; 2] = ["--primary-key", "id"];

#[tokio::test]
async fn collections_partitions_and_buckets_are_mended_round_by_round() {
    check_every_layout(&["--primary-key", "day,id", "--table-option", "bucket=3"]).await;
}

#[tokio::test]
async fn only_the_current_row_of_a_key_is_retried() {
    let scratch = Scratch::new();
    scratch.url_list(&[(DownOnce, 10), (DownOnce, 20), (DownOnce, 30), (NotFound, 1)]);
    ingest(&scratch, &[&["urls.csv"], &KEY[..]].concat()).await;
    let url = scratch.origin.url(Behaviour::Ok, 5, "newer");
    scratch.write("changes.csv", format!("op,id,url\n+U,0,{url}\n-D,1,\n"));
    ingest(&scratch, &[&["changes.csv", "--row-kind", "op"], &KEY[..]].concat()).await;

    let done = report(&scratch, &["retry"], 0).await;
    assert_eq!((&done["filled"], &done["nulls"]), (&json!(1), &json!({"not_found": 1})));
    let blobs = [Cell::body("newer", 5), Cell::body(2, 30), Cell::Null];
    assert_eq!(scratch.column("blob").await, blobs);
    assert_eq!(scratch.column("blob_error").await[1], Cell::Null);
    assert_eq!(report(&scratch, &["retry"], 0).await["snapshot"], done["snapshot"]);
    // The sidecar names the new pack, or `clean` would take it.
    assert_eq!(report(&scratch, &["clean"], 0).await["removed"], json!([]));
    scratch.run(&["verify"], 0).await;
}

#[tokio::test]
async fn a_row_that_is_patched_in_two_commits_keeps_both_values() {
    let scratch = Scratch::new();
    let rows = |id: &str, late| {
        let urls = [scratch.origin.url(DownOnce, 10, id), scratch.origin.url(late, 9000, "late")];
        batch([("id", text([id])), ("one", text([&urls[0]])), ("two", text([&urls[1]]))])
    };
    let fetcher = scratch.fetcher().retries(0).max_size(5000).build().unwrap();
    let sink = scratch.sink().fetcher(fetcher).fetch("one", "a").fetch("two", "b");
    let sink = sink.primary_key(["id"]).null_on_fetch_failure(true);
    scratch.ingest(&[rows("0", Held)], sink).await.unwrap();

    let retry = Retry::new(scratch.table(), scratch.fetcher().max_size(9000).build().unwrap());
    let job = scratch.job().name("retry").build();
    std::fs::remove_dir_all(scratch.path("state")).unwrap();
    let job = retry.start(job).await.unwrap();
    checkpoint_until(&job, "sink.committed.filled", 1).await;
    assert_eq!(scratch.column("b").await, [Cell::Null]);
    scratch.origin.release();
    scratch.wait(job).await.unwrap();
    let row = scratch.rows().await.remove(0);
    assert_eq!([&row["a"], &row["b"]], [&Cell::body(0, 10), &Cell::body("late", 9000)]);
    assert_eq!([&row["a_error"], &row["b_error"]], [&Cell::Null; 2]);
}

#[tokio::test]
async fn it_goes_on_beside_a_job_and_never_hides_that_jobs_newer_row() {
    let (scratch, feed) = (Scratch::new(), Feed::default());
    let start = async || {
        let fetcher = scratch.fetcher().retries(0).build().unwrap();
        let sink = scratch.sink().fetcher(fetcher).fetch("url", "blob").primary_key(["id"]);
        let job = Job::builder(scratch.table().state_dir("crawl"));
        let job = job.checkpoint_every(std::time::Duration::MAX).spill_root(scratch.path("spill"));
        let job = job.fail_points(scratch.faults.clone()).build();
        job.source("rows", feed.source()).sink("sink", sink.null_on_fetch_failure(true));
        job.start().await.unwrap()
    };
    let job = start().await;
    feed.push(scratch.urls(&[(DownOnce, 10)]));
    checkpoint_until(&job, "sink.committed.rows", 1).await;

    scratch.faults.fail_nth("table.before_commit", 1);
    feed.push(scratch.urls(&[(Behaviour::Ok, 20)]));
    feed.end();
    scratch.wait(job).await.unwrap_err();
    // That commit was numbered before this retry, and is made after it.
    assert_eq!(report(&scratch, &["retry"], 0).await["filled"], 1);
    assert_eq!(scratch.column("blob").await, [Cell::body(0, 10)]);
    scratch.wait(start().await).await.unwrap();
    assert_eq!(report(&scratch, &["retry"], 0).await["filled"], 0);
    assert_eq!(scratch.column("blob").await, [Cell::body(0, 20)]);
}

#[tokio::test]
async fn a_bucket_with_more_nulls_than_one_group_is_tried_to_its_end() {
    let scratch = Scratch::new();
    let mut list: String = (0..9500).map(|id| format!("{id},no url\n")).collect();
    list += &format!("9999,{}\n", scratch.origin.url(DownOnce, 10, "last"));
    scratch.write("urls.csv", format!("id,url\n{list}"));
    ingest(&scratch, &[&["urls.csv", "--max-failure-ratio", "1"], &KEY[..]].concat()).await;
    let done = report(&scratch, &["retry"], 0).await;
    assert_eq!((&done["filled"], &done["nulls"]), (&json!(1), &json!({"invalid_uri": 9500})));
    assert_eq!(scratch.column("blob").await[9500], Cell::body("last", 10));
}
