//! `blobflow ingest`, ended between a checkpoint and its commit with fetches in flight.

use blobflow::prelude::*;
use serde_json::json;

use super::origin::{Answer, bodies};
use super::site::{Site, column, id_of};
use crate::support::{Cell, until};

pub async fn write(site: &Site) {
    site.append(0..3).await;
    site.write_list(3..10);
    site.origin.answer([4], Answer::NotFound);
    site.origin.answer(7..10, Answer::Never);
    // The command's own pipeline, here because only a library job has fail points.
    let sink = BlobSink::new(site.table()).fetch("url", "blob").fetcher(site.fetcher());
    let ingest = Ingest::new(Files::new(site.path("lists")), sink.null_on_missing(true));
    let job = site.job(site.table().state_dir("crawl")).name("crawl").build();
    let job = ingest.parallelism(2).start(job).await.unwrap();
    until(&job, "sink.written.rows", 4).await;
    site.crash(job, "checkpoint.after_save").await;
}

pub async fn resume(site: &Site) {
    let status = site.run("status").await;
    let job = &status["jobs"][0];
    assert_eq!((&status["rows"], &job["phase"]), (&json!(3), &json!("commit_pending")));
    assert_eq!((&job["name"], &job["rows_waiting"]), (&json!("crawl"), &json!(3)));
    assert_eq!(site.run("clean").await["removed"], json!([]));

    site.write_list(10..12);
    let report = site.run("ingest lists --job crawl --null-on-missing --parallelism 3").await;
    assert_eq!((&report["rows"], &report["nulls"]), (&json!(9), &json!({ "not_found": 1 })));
    assert_eq!(report["bytes"], 66);
    assert_eq!(site.origin.sorted_requests(), [7, 8, 9, 10, 11]);

    let (rows, mut expected) = (site.rows(false).await, bodies(0..12));
    expected[4] = Cell::Null;
    assert!(rows.iter().map(id_of).eq(0..12));
    assert_eq!(column(&rows, "blob"), expected);
    assert!(rows[4]["blob_error"].text().starts_with("not_found"));
    assert_eq!(site.run("verify").await["rows"], 12);
}
