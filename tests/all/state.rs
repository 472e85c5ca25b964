//! State and settings that must not be lost or misread in silence.

use std::collections::HashSet;
use std::fs;
use std::sync::{Arc, Mutex};

use blobflow::arrow::array::cast::AsArray;
use blobflow::prelude::*;
use blobflow::runtime::JobError;
use blobflow::testing::Behaviour::{DownOnce, Ok as Good};
use serde_json::json;

use crate::retry::{ingest, report};
use crate::support::{Cell, Feed, Scratch, batch, files_in, text, until};

#[derive(Default)]
struct Distinct(HashSet<String>);

fn id(rows: &RecordBatch, row: usize) -> String {
    rows.column(0).as_string::<i32>().value(row).to_owned()
}

#[async_trait]
impl Operator for Distinct {
    type In = RecordBatch;
    type Out = String;

    async fn open(&mut self, context: &TaskContext, saved: &Saved) -> Result<(), TaskError> {
        let seen = saved.all::<HashSet<String>>()?.into_iter().flatten();
        self.0 = seen.filter(|id| context.owns(id)).collect();
        Ok(())
    }

    async fn process(&mut self, batches: Vec<RecordBatch>) -> Result<Vec<String>, TaskError> {
        let ids = batches.iter().flat_map(|rows| (0..rows.num_rows()).map(|row| id(rows, row)));
        Ok(ids.filter(|id| self.0.insert(id.clone())).collect())
    }

    fn save(&mut self, snapshot: &mut Snapshot) -> Result<(), TaskError> {
        Ok(snapshot.put(&self.0)?)
    }
}

/// How many ids count as new when the same 100 come before and after a resume.
async fn distinct_across_a_resume(router: Router<RecordBatch>) -> Result<usize, JobError> {
    let (scratch, found) = (Scratch::new(), Arc::new(Mutex::new(0)));
    for batches in [1, 2] {
        let (job, found) = (scratch.job().build(), found.clone());
        job.source("rows", Feed::of(&vec![batch([("id", text(0..100))]); batches]).source())
            .route("by-id", router.clone(), 3)
            .apply("distinct", Distinct::default)
            .for_each(move |_| *found.lock().unwrap() += 1);
        scratch.wait(job.start().await?).await?;
    }
    Ok(*found.lock().unwrap())
}

#[tokio::test]
async fn keyed_state_behind_a_route_that_hashes_otherwise_is_an_error() {
    for wrong in [Router::hash_columns(["id"]), Router::spread_rows()] {
        let error = distinct_across_a_resume(wrong).await.unwrap_err().to_string();
        assert!(error.contains("Router::hash_rows"), "{error}");
    }
    assert_eq!(distinct_across_a_resume(Router::hash_rows(id)).await.unwrap(), 100);
}

#[tokio::test]
async fn a_job_keeps_its_source_column_once_it_has_committed_rows() {
    let scratch = Scratch::new();
    let url = scratch.origin.url(Good, 10, "a");
    scratch.write("in/a.csv", format!("id,url,thumb\n0,{url},{url}\n"));
    scratch.run(&["ingest", "in", "--fetch", "id"], 1).await;
    scratch.run(&["ingest", "in", "--fetch", "url"], 0).await;
    scratch.write("in/b.csv", format!("id,url,thumb\n1,{url},{url}\n"));
    let (_, error) = scratch.run(&["ingest", "in", "--fetch", "thumb"], 1).await;
    assert!(error.contains("--fetch url:blob"), "{error}");
    scratch.run(&["ingest", "in", "--fetch", "URL"], 0).await;
    assert_eq!(scratch.rows_by_id().await.len(), 2);
}

#[tokio::test]
async fn a_moved_primary_key_table_is_read_where_it_is_now() {
    let (old, new) = (Scratch::new(), Scratch::new());
    old.url_list(&[(Good, 900); 6]);
    ingest(&old, &["urls.csv", "--primary-key", "id", "--table-option", "bucket=2"]).await;
    for file in files_in(old.path("warehouse")) {
        new.write(
            file.strip_prefix(old.path("")).unwrap().to_str().unwrap(),
            fs::read(&file).unwrap(),
        );
    }
    let (pack, aside) = (new.files(".managed.blob").remove(0), new.path("aside"));
    fs::rename(&pack, &aside).unwrap();
    assert_eq!(report(&new, &["verify"], 1).await["problems"][0]["path"], json!(pack));

    fs::rename(&aside, &pack).unwrap();
    drop(old);
    report(&new, &["verify"], 0).await;
    report(&new, &["export", "out", "--key", "id"], 0).await;
    assert_eq!(Cell::Bytes(fs::read(new.path("out/5.bin")).unwrap()), Cell::body(5, 900));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_primary_key_table_refuses_a_second_job() {
    let (scratch, feed) = (Scratch::new(), Feed::default());
    feed.push(scratch.urls(&[(Good, 10)]));
    let job =
        scratch.start(&feed, scratch.sink().fetch("url", "blob").primary_key(["id"]), 1).await;
    until(&job, "sink.written.rows", 1).await;
    scratch.url_list(&[(Good, 10); 2]);
    let second = ["ingest", "urls.csv", "--primary-key", "id"];
    let (_, error) = scratch.run(&second, 1).await;
    assert!(error.contains("another job writes"), "{error}");
    feed.end();
    scratch.wait(job).await.unwrap();
    scratch.run(&second, 0).await;
}

#[tokio::test]
async fn a_retry_keeps_to_the_guards_of_any_earlier_ingest() {
    for is_first_ingest in [true, false] {
        let scratch = Scratch::new();
        if !is_first_ingest {
            ingest(&scratch, &[scratch.write("empty.csv", "id,url\n").to_str().unwrap()]).await;
        }
        scratch.url_list(&[(DownOnce, 10), (DownOnce, 5000)]);
        ingest(&scratch, &["urls.csv", "--max-size", "1KB"]).await;
        assert_eq!(report(&scratch, &["retry"], 0).await["nulls"], json!({"too_large": 1}));

        ingest(&scratch, &["urls.csv", "--public-only"]).await;
        let guarded = report(&scratch, &["retry", "--max-size", "1MB"], 0).await;
        assert_eq!(guarded["nulls"], json!({"refused": 1}));
        assert_eq!(guarded["failing_hosts"].as_object().unwrap().len(), 1);
        let lifted = ["retry", "--max-size", "1MB", "--public-only=false", "--reason", "refused"];
        assert_eq!(report(&scratch, &lifted, 0).await["filled"], 1);
    }
}

#[tokio::test]
async fn a_pasted_url_is_fetched() {
    let scratch = Scratch::new();
    let url = scratch.origin.url(Good, 10, "a");
    scratch.write("l.csv", format!("id,url\n0,\u{200b}\u{202a}{url}\u{202c}\u{feff}\n"));
    let (_, log) = scratch.run(&["ingest", "l.csv"], 0).await;
    assert_eq!(scratch.column("blob").await, [Cell::body("a", 10)]);
    assert!(!log.contains("--fetch"), "{log}");
}

#[tokio::test]
async fn a_url_cannot_choose_an_extension_that_loaders_would_run() {
    let scratch = Scratch::new();
    let urls = ["a.pkl", "a.pth", "a.WAV"].map(|name| scratch.origin.url(Good, 10, name));
    scratch.write("l.csv", format!("id,url\n0,{}\n1,{}\n2,{}\n", urls[0], urls[1], urls[2]));
    ingest(&scratch, &["l.csv"]).await;
    report(&scratch, &["export", "out", "--key", "id"], 0).await;
    assert!(["0.bin", "1.bin", "2.wav"].iter().all(|name| scratch.path("out").join(name).exists()));
}

#[tokio::test]
async fn the_fetch_operator_takes_batches_that_differ_in_nullability() {
    let (scratch, seen) = (Scratch::new(), Arc::new(Mutex::new(0)));
    let lax = scratch.urls(&[(Good, 10)]);
    let strict =
        RecordBatch::try_from_iter(["id", "url"].into_iter().zip(lax.columns().to_vec())).unwrap();
    let fetch = Fetch::new(scratch.fetcher().build().unwrap()).column("url", "blob");
    let (job, count) = (scratch.job().build(), seen.clone());
    job.source("rows", Iter::new([strict, lax]))
        .apply("fetch", move || fetch.operator())
        .for_each(move |rows| *count.lock().unwrap() += rows.num_rows());
    scratch.wait(job.start().await.unwrap()).await.unwrap();
    assert_eq!(*seen.lock().unwrap(), 2);
}
