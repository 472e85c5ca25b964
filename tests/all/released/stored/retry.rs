//! `blobflow retry`, ended in its second group of rows, before the first one's patch was committed.

use blobflow::retry::Retry;
use serde_json::json;

use super::origin::{Answer, bodies};
use super::site::{Site, column};
use crate::support::{Cell, eventually, until};

pub async fn write(site: &Site) {
    site.origin.answer([1, 2, 4, 5], Answer::NotFound);
    site.append(0..3).await;
    site.append(3..6).await;
    site.origin.answer([1], Answer::Body);
    site.origin.answer([4, 5], Answer::Never);
    let retry = Retry::new(site.table(), site.fetcher());
    let job = site.job(retry.state_dir()).build();
    let job = retry.start(job).await.unwrap();
    until(&job, "sink.written.rows", 2).await;
    eventually(|| site.origin.requests().len() == 10).await;
    site.crash(job, "checkpoint.after_save").await;
}

pub async fn resume(site: &Site) {
    site.origin.answer([2], Answer::NotFound);
    let report = site.run("retry --concurrency 1").await;
    assert_eq!((&report["filled"], &report["nulls"]), (&json!(3), &json!({ "not_found": 1 })));
    assert!(site.origin.requests()[0] >= 4, "it goes on with the second group");

    let mut expected = bodies(0..6);
    expected[2] = Cell::Null;
    assert_eq!(column(&site.rows(false).await, "blob"), expected);
    assert_eq!(site.run("verify").await["rows"], 6);
}
