//! Pipelines as the README builds them.

use std::time::Duration;

use blobflow::prelude::*;
use blobflow::runtime::JobError;
use blobflow::testing::Behaviour::{NotFound, Ok as Good};

use crate::support::{Cell, Scratch, batch, text};

/// 100 changes to each of two keys, in a partition that retired long ago.
fn changes() -> Iter<Vec<RecordBatch>> {
    let change = |n: usize| {
        batch([("id", text([0, 1])), ("day", text(["20200101"; 2])), ("note", text([n, n]))])
    };
    Iter::new((0..100).map(change).collect())
}

fn upserts(scratch: &Scratch) -> BlobSink {
    let sink = scratch.sink().inline("note", "note").primary_key(["day", "id"]);
    sink.partition_by(["day"]).retention(Retention::new(Duration::from_secs(3600)))
}

#[tokio::test(flavor = "multi_thread")]
async fn sink_keeps_each_key_in_order_behind_a_spread_or_a_hash() {
    for router in [Router::spread_rows(), Router::round_robin(), Router::hash_columns(["id"])] {
        let scratch = Scratch::new();
        let job = scratch.job().build();
        job.source("rows", changes()).route("deal", router, 3).sink("notes", upserts(&scratch));
        scratch.wait(job.start().await.unwrap()).await.unwrap();
        assert_eq!(scratch.column("note").await, vec![Cell::Bytes(b"99".into()); 2]);
    }
}

#[tokio::test]
async fn upserts_whose_order_an_earlier_route_has_lost_are_refused() {
    let scratch = Scratch::new();
    let job = scratch.job().build();
    let spread = job.source("rows", changes()).route("deal", Router::spread_rows(), 3);
    spread.map(|rows| rows).sink("notes", upserts(&scratch));
    let Err(JobError::Invalid(reason)) = job.start().await else { panic!("it started") };
    assert!(reason.contains("hash_columns"), "{reason}");
}

#[tokio::test]
async fn a_summary_counts_a_sink_of_any_name_and_an_error_names_the_setting() {
    let scratch = Scratch::new();
    let run = async |sink: BlobSink| {
        let job = scratch.job().build();
        job.source("urls", Iter::new([scratch.urls(&[(Good, 10), (NotFound, 0)])]))
            .sink("images", sink);
        let job = job.start().await.unwrap();
        let metrics = job.metrics().clone();
        scratch.wait(job).await.map(|_| Summary::of(&metrics))
    };
    let error = run(scratch.sink().fetch("url", "image")).await.unwrap_err().to_string();
    assert!(error.contains("`BlobSink::null_on_missing`") && !error.contains("--"), "{error}");
    let summary = run(scratch.sink().fetch("url", "image").null_on_missing(true)).await.unwrap();
    assert_eq!((summary.rows, summary.bytes, summary.snapshot), (2, 10, Some(1)));
    assert_eq!(summary.nulls["not_found"], 1);
}
