//! Arrow batches in a pipeline: slow work on them, and structs for their rows.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use blobflow::arrow::array::{ArrayRef, StringArray};
use blobflow::arrow::compute::{cmp, filter_record_batch};
use blobflow::arrow::schema::DataType;
use blobflow::prelude::*;
use blobflow::rows::Chunk;
use blobflow::runtime::JobState;
use blobflow::source::TableSource;
use blobflow::testing::Behaviour;

use crate::support::{Feed, Scratch, batch, eventually, rows_of, text, until};

#[tokio::test(flavor = "multi_thread")]
async fn a_stop_saves_the_rows_that_wait_for_slow_work_behind_fetch() {
    const ROWS: usize = 1500;
    let (scratch, objects) = (Scratch::new(), [(Behaviour::Ok, 100); ROWS]);
    let (worked, feed) = (Arc::new(AtomicUsize::new(0)), Feed::of(&[scratch.urls(&objects)]));
    let start = async |time_per_row: Duration| {
        let fetch = Fetch::new(scratch.fetcher().build().unwrap()).column("url", "blob");
        let (job, worked) = (scratch.job().build(), worked.clone());
        job.source("rows", feed.source())
            .apply("fetch", move || fetch.operator())
            .chunks(4)
            .map_blocking("work", 2, move |rows| {
                assert!(rows.num_rows() <= 4);
                worked.fetch_add(rows.num_rows(), Ordering::Relaxed);
                std::thread::sleep(time_per_row * rows.num_rows() as u32);
                Ok(RecordBatch::from(rows))
            })
            .sink("sink", scratch.sink().inline("blob", "blob"));
        job.start().await.unwrap()
    };
    let job = start(Duration::from_millis(20)).await;
    eventually(|| worked.load(Ordering::Relaxed) >= 40).await;
    let (asked, before) = (Instant::now(), worked.load(Ordering::Relaxed));
    job.stop();
    assert_eq!(scratch.wait(job).await.unwrap(), Outcome::Stopped);
    let after = worked.load(Ordering::Relaxed) - before;
    println!("the stop took {:?}, and {after} rows were begun in it", asked.elapsed());
    assert!(after < ROWS / 3, "{after}");

    scratch.wait(start(Duration::ZERO).await).await.unwrap();
    scratch.assert_whole(&objects).await;
}

#[tokio::test]
async fn an_idle_fetch_can_be_removed() {
    let scratch = Scratch::new();
    let feed = Feed::of(&[scratch.urls(&[(Behaviour::Ok, 1)])]);
    let fetch = Fetch::new(scratch.fetcher().build().unwrap()).column("url", "blob");
    let job = scratch.job().build();
    job.source("rows", feed.source()).apply("fetch", move || fetch.operator()).for_each(drop);
    scratch.wait(job.start().await.unwrap()).await.unwrap();
    let job = scratch.job().build();
    job.source("rows", feed.source()).for_each(drop);
    scratch.wait(job.start().await.unwrap()).await.unwrap();
}

#[tokio::test]
async fn map_async_saves_chunks_and_each_holds_only_its_own_values() {
    let long = text((0..200).map(|n| format!("{n:0>500}")));
    let cast = |to: DataType| -> ArrayRef { arrow_cast::cast(&long, &to).unwrap() };
    let dictionary = cast(DataType::Dictionary(DataType::Int32.into(), DataType::Utf8.into()));
    let rows = batch([("a", long.clone()), ("b", cast(DataType::Utf8View)), ("c", dictionary)]);

    let scratch = Scratch::new();
    let job = scratch.job().build();
    job.source("rows", Iter::new([rows.clone()]))
        .chunks(3)
        .map_async("wait", 1, |_| std::future::pending::<Result<(), _>>())
        .for_each(drop);
    let job = job.start().await.unwrap();
    until(&job, "wait.records", 67).await;
    let epoch = job.checkpoint().await.unwrap();

    let state = JobState::read(scratch.path("state")).unwrap().unwrap();
    let chunks = state.saved("wait").all::<Vec<Chunk>>().unwrap().concat();
    assert_eq!(chunks.iter().flat_map(|it| rows_of(it)).collect::<Vec<_>>(), rows_of(&rows));
    let size = scratch.path(&format!("state/checkpoint-{epoch}")).metadata().unwrap().len();
    assert!(size < 2 * 3 * 200 * 500, "{size}");
}

#[test]
fn a_batch_can_be_filtered_with_what_is_re_exported() {
    let rows = batch([("id", text(["a", "b"]))]);
    let keep = cmp::eq(&rows["id"], &StringArray::new_scalar("b")).unwrap();
    assert_eq!(filter_record_batch(&rows, &keep).unwrap(), rows.slice(1, 1));
}

#[derive(Clone, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
enum Licence {
    Free,
    Paid,
}

#[derive(Clone, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
struct Photo {
    id: i64,
    caption: Option<String>,
    tags: Vec<String>,
    licence: Licence,
}

#[tokio::test]
async fn structs_go_into_a_table_and_come_back() {
    let photos = [
        Photo { id: 1, caption: None, tags: vec![], licence: Licence::Free },
        Photo { id: 2, caption: Some("é".into()), tags: vec!["a".into()], licence: Licence::Paid },
    ];
    let scratch = Scratch::new();
    let job = scratch.job().build();
    let rows = job.source("photos", Iter::new(photos.clone())).into_batches().unwrap();
    rows.sink("sink", BlobSink::new(scratch.table()));
    job.start().await.unwrap().wait().await.unwrap();

    let (job, (send, found)) = (Job::builder(scratch.path("reader")).build(), mpsc::channel());
    job.source("table", TableSource::new(scratch.table()))
        .into_structs::<Photo>()
        .for_each(move |photo| send.send(photo).unwrap());
    job.start().await.unwrap().wait().await.unwrap();
    assert_eq!(Vec::from_iter(found.try_iter()), photos);
}

#[tokio::test]
async fn a_struct_that_does_not_fit_is_named_with_its_field() {
    let error = blobflow::rows::schema_of::<serde_json::Value>().unwrap_err();
    assert!(error.to_string().contains("Value` gives no columns"), "{error}");

    let scratch = Scratch::new();
    let job = scratch.job().build();
    let rows = Iter::new([batch([("caption", text(["a"]))])]);
    job.source("rows", rows).into_structs::<Photo>().for_each(drop);
    let error = async { job.start().await?.wait().await }.await.unwrap_err().to_string();
    assert!(error.contains("Photo` and a row") && error.contains("`id`"), "{error}");
}
