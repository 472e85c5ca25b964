//! Pipelines as the README builds them.

use std::collections::HashSet;
use std::error::Error;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use blobflow::prelude::*;
use blobflow::runtime::{Keys, Route};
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

#[tokio::test(flavor = "multi_thread")]
async fn upserts_keep_their_order_through_the_nodes_behind_a_spread() {
    let scratch = Scratch::new();
    let job = scratch.job().build();
    let spread = job.source("rows", changes()).route("deal", Router::round_robin(), 3);
    let (pass, passed) = std::sync::mpsc::channel();
    let watch = move |rows: RecordBatch| {
        pass.send(rows.column(2).clone()).unwrap();
        rows
    };
    spread.map(watch).sink("notes", upserts(&scratch));
    scratch.wait(job.start().await.unwrap()).await.unwrap();
    assert!(passed.try_iter().eq((0..100).map(|n| text([n, n]))));
    assert_eq!(scratch.column("note").await, vec![Cell::Bytes(b"99".into()); 2]);
}

/// Deals with no key, all to the last task, and counts the batches.
#[derive(Clone, Default)]
struct ToLast(Arc<AtomicUsize>);

impl Route<RecordBatch> for ToLast {
    fn route(
        &mut self,
        _: usize,
        all: Vec<RecordBatch>,
        to: &mut [Vec<RecordBatch>],
    ) -> Result<(), TaskError> {
        self.0.fetch_add(all.len(), SeqCst);
        to[to.len() - 1] = all;
        Ok(())
    }

    fn keys(&self) -> Keys {
        Keys::None
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn the_users_router_runs_and_decides_which_task_writes() {
    let (scratch, router) = (Scratch::new(), ToLast::default());
    let (job, files) = (scratch.job().build(), Arc::new(Mutex::new(HashSet::new())));
    let seen = files.clone();
    let sink = scratch.sink().inline("note", "note").on_written(move |_, blob| {
        seen.lock().unwrap().insert(blob.uri().to_owned());
        Ok(())
    });
    let rows = (0..100).map(|n| batch([("id", text([2 * n, 2 * n + 1])), ("note", text([n, n]))]));
    job.source("rows", Iter::new(Vec::from_iter(rows)))
        .route("deal", router.clone(), 3)
        .sink("notes", sink);
    scratch.wait(job.start().await.unwrap()).await.unwrap();
    assert_eq!((router.0.load(SeqCst), files.lock().unwrap().len()), (100, 1));
    assert_eq!(scratch.column("note").await.len(), 200);
}

#[tokio::test]
async fn an_error_that_main_returns_prints_its_sentence() {
    let scratch = Scratch::new();
    let job = scratch.job().build();
    job.source("urls", Files::new(scratch.path("none/*.csv"))).for_each(drop);
    let error: Box<dyn Error> = scratch.wait(job.start().await.unwrap()).await.unwrap_err().into();
    assert_eq!(format!("{error:?}"), error.to_string());
    assert_eq!(TaskError::failed("the disk is full").to_string(), "the disk is full");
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
    assert!(error.contains("`null_on_missing`") && !error.contains("--"), "{error}");
    let summary = run(scratch.sink().fetch("url", "image").null_on_missing(true)).await.unwrap();
    assert_eq!((summary.rows, summary.bytes, summary.snapshot), (2, 10, Some(1)));
    assert_eq!(summary.nulls["not_found"], 1);
}
