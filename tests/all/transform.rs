//! A transform between the fetch and the table.

use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, Mutex, mpsc};

use blobflow::arrow::array::builder::{ListBuilder, StringBuilder};
use blobflow::arrow::array::cast::AsArray;
use blobflow::arrow::schema::{DataType, Field};
use blobflow::fetch::{Rejection, Transform, TransformInput, Transformed};
use blobflow::prelude::*;
use blobflow::retry::Retry;
use blobflow::sink::Detail;
use blobflow::testing::Behaviour::{DownOnce, Ok as Good};
use blobflow::testing::Origin;
use sha2::{Digest, Sha256};

use crate::support::{Cell, Feed, Scratch, batch, eventually, text};

/// Keeps the first `self.0` bytes. The body's size chooses other outcomes.
struct Head(usize);

impl Transform for Head {
    fn recipe(&self) -> String {
        format!("head {}", self.0)
    }

    fn columns(&self) -> Vec<Field> {
        vec![Field::new("was", DataType::Int32, true), Field::new("of", DataType::Utf8, true)]
    }

    fn reads(&self) -> Vec<String> {
        vec!["ID".into()]
    }

    fn largest_input(&self) -> u64 {
        100_000
    }

    fn apply(&self, input: &TransformInput) -> Result<Transformed, Rejection> {
        let output = match input.bytes().len() {
            1 => return Err(Rejection::filtered("tiny")),
            2 => return Err(Rejection::failed("odd\nbytes")),
            3 => panic!("a decoder's bug"),
            4 => return Err(Rejection::local("no model")),
            size if size <= self.0 => Transformed::same(),
            _ => Transformed::new(input.bytes().slice(..self.0)),
        };
        let id = input.row().column(0).as_string::<i32>().value(0).to_owned();
        Ok(output.with("was", input.bytes().len()).with("of", format!("{id}.{}", input.position())))
    }
}

fn sink(scratch: &Scratch) -> BlobSink {
    let sink = scratch.sink().fetcher(scratch.fetcher().retries(0).build().unwrap());
    sink.fetch("url", "blob").transform("blob", Head(10))
}

#[tokio::test(flavor = "multi_thread")]
async fn each_outcome_of_a_transform_reaches_its_columns() {
    let scratch = Scratch::new();
    let rows = scratch.urls(&[50_000, 8, 1, 2, 3, 200_000].map(|size| (Good, size)));
    let sink =
        sink(&scratch).null_on_fetch_failure(true).detail(Detail::Size).detail(Detail::Sha256);
    scratch.ingest(&[rows], sink).await.unwrap();
    let rows = scratch.rows_by_id().await;
    let cells =
        |row: usize| ["blob", "blob_size", "blob_was", "blob_of"].map(|it| rows[row][it].clone());
    assert_eq!(cells(0), [Cell::body(0, 10), "10".into(), "50000".into(), "0.0".into()]);
    assert_eq!(cells(1), [Cell::body(1, 8), "8".into(), "8".into(), "1.0".into()]);
    assert_eq!(cells(2), [const { Cell::Null }; 4]);
    assert_eq!(
        rows[0]["blob_sha256"].text(),
        format!("{:x}", Sha256::digest(Origin::body("0", 50_000)))
    );
    let errors: Vec<_> = rows[2..5].iter().map(|row| row["blob_error"].text()).collect();
    assert_eq!(
        errors,
        ["filtered: tiny", "transform: odd bytes", "transform: the transform panicked"]
    );
    assert!(rows[5]["blob_error"].text().starts_with("too_large"));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_filter_needs_no_policy_and_is_no_outage_and_a_local_fault_is_never_null() {
    let scratch = Scratch::new();
    scratch.ingest(&[scratch.urls(&[(Good, 1); 1000])], sink(&scratch)).await.unwrap();
    assert_eq!(scratch.column("blob").await, vec![Cell::Null; 1000]);
    for (size, lenient, words) in [(2, false, "odd bytes"), (4, true, "no model")] {
        let scratch = Scratch::new();
        let sink = sink(&scratch).null_on_fetch_failure(lenient);
        let error = scratch.ingest(&[scratch.urls(&[(Good, size)])], sink).await.unwrap_err();
        assert!(error.to_string().contains(words), "{error}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_retry_needs_the_same_recipe_and_fills_a_collections_columns_in_place() {
    let (scratch, mut urls) = (Scratch::new(), ListBuilder::new(StringBuilder::new()));
    let elements = [(Good, 20, "a"), (Good, 1, "b"), (DownOnce, 30, "c")];
    urls.append_value(
        elements.map(|(kind, size, name)| Some(scratch.origin.url(kind, size, name))),
    );
    let rows = [batch([("id", text([7])), ("url", Arc::new(urls.finish()))])];
    scratch.ingest(&rows, sink(&scratch).null_on_fetch_failure(true)).await.unwrap();

    let retry = || Retry::new(scratch.table(), scratch.fetcher().build().unwrap());
    let start = async |retry: Retry| {
        let job = Job::builder(retry.state_dir()).build();
        retry.start(job).await
    };
    for wrong in [retry(), retry().transform("blob", Head(5))] {
        assert!(start(wrong).await.unwrap_err().to_string().contains("`head 10`"));
    }
    start(retry().transform("blob", Head(10))).await.unwrap().wait().await.unwrap();
    let row = scratch.rows().await.remove(0);
    assert_eq!(row["blob"], Cell::List(vec![Cell::body("a", 10), Cell::Null, Cell::body("c", 10)]));
    assert_eq!(row["blob_was"], Cell::List(vec!["20".into(), Cell::Null, "30".into()]));
    assert_eq!(row["blob_of"], Cell::List(vec!["7.0".into(), Cell::Null, "7.2".into()]));
    assert_eq!((row["blob_error"].text(), scratch.origin.requests()), ("[1] filtered: tiny", 4));

    let more = [rows[0].clone(), rows[0].clone()];
    let error = scratch.ingest(&more, scratch.sink().fetch("url", "blob")).await.unwrap_err();
    assert!(error.to_string().contains("no transform"), "{error}");
}

/// Reserves the whole budget, and then waits until the test lets it go on.
struct Gate(Mutex<mpsc::Receiver<()>>, Arc<AtomicU64>);

impl Transform for Gate {
    fn recipe(&self) -> String {
        "gate".into()
    }

    fn apply(&self, input: &TransformInput) -> Result<Transformed, Rejection> {
        input.reserve(u64::MAX);
        assert_eq!(self.1.fetch_add(1, SeqCst), 0, "two calls hold the whole budget");
        let _ = self.0.lock().unwrap().recv();
        self.1.fetch_sub(1, SeqCst);
        Ok(Transformed::same())
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn neither_a_checkpoint_nor_a_stop_waits_for_a_transform() {
    let (scratch, objects, inside) = (Scratch::new(), [(Good, 10); 8], Arc::<AtomicU64>::default());
    let (feed, (open, gate)) = (Feed::of(&[scratch.urls(&objects)]), mpsc::channel());
    let sink = |gate: mpsc::Receiver<()>, inside| {
        scratch.sink().fetch("url", "blob").transform("blob", Gate(gate.into(), inside))
    };
    let job = scratch.start(&feed, sink(gate, inside.clone()), 2).await;
    eventually(|| inside.load(SeqCst) == 1).await;
    job.checkpoint().await.unwrap();
    job.stop();
    assert_eq!(scratch.wait(job).await.unwrap(), Outcome::Stopped);
    drop(open);
    let (_, no_gate) = mpsc::channel();
    scratch.wait(scratch.start(&feed, sink(no_gate, Arc::default()), 3).await).await.unwrap();
    scratch.assert_whole(&objects).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn inline_bytes_are_transformed_in_a_primary_key_table() {
    let scratch = Scratch::new();
    let rows = batch([("id", text([0, 1])), ("note", text(["a long enough note", "x"]))]);
    let sink = scratch.sink().inline("note", "blob").primary_key(["id"]).transform("blob", Head(6));
    scratch.ingest(&[rows], sink).await.unwrap();
    assert_eq!(scratch.column("blob").await, [Cell::Bytes(b"a long".into()), Cell::Null]);
    assert_eq!(scratch.column("blob_error").await, [Cell::Null, "filtered: tiny".into()]);
}
