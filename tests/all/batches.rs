//! Arrow batches in a pipeline: slow work on them, and structs for their rows.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use blobflow::arrow::array::{ArrayRef, StringArray, TimestampMillisecondArray};
use blobflow::arrow::compute::{cmp, filter_record_batch};
use blobflow::arrow::schema::{DataType, FieldRef, TimeUnit};
use blobflow::prelude::*;
use blobflow::rows::Chunk;
use blobflow::runtime::JobState;
use blobflow::source::TableSource;
use blobflow::testing::Behaviour;

use crate::support::{Cell, Feed, Scratch, batch, eventually, rows_of, text, until};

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

#[derive(Clone, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
struct Frame {
    id: i64,
    body: Vec<u8>,
    start: SystemTime,
    end: Option<SystemTime>,
    marks: Vec<Mark>,
    seen: BTreeMap<String, SystemTime>,
}

#[derive(Clone, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
struct Mark {
    at: SystemTime,
    hash: Option<Vec<u8>>,
}

fn frame(id: i64, at: SystemTime) -> Frame {
    let bytes = || vec![0, 255];
    let marks = vec![Mark { at, hash: None }, Mark { at, hash: Some(bytes()) }];
    let (end, seen) = ((id % 2 == 0).then_some(at), [("a".into(), at)].into());
    Frame { id, body: bytes(), start: at, end, marks, seen }
}

async fn append<T>(scratch: &Scratch, name: &str, structs: Vec<T>, sink: BlobSink)
where
    T: Clone + Send + Sync + serde::Serialize + serde::de::DeserializeOwned + 'static,
{
    let job = Job::builder(scratch.path(name)).build();
    job.source("structs", Iter::new(structs)).into_batches().unwrap().sink("sink", sink);
    job.start().await.unwrap().wait().await.unwrap();
}

async fn structs_of<T: serde::de::DeserializeOwned + Send + 'static>(
    source: impl Source<Item = RecordBatch>,
) -> Result<Vec<T>, String> {
    let (scratch, (send, found)) = (Scratch::new(), mpsc::channel());
    let job = scratch.job().build();
    job.source("rows", source).into_structs::<T>().for_each(move |it| send.send(it).unwrap());
    scratch.wait(job.start().await.unwrap()).await.map_err(|it| it.to_string())?;
    Ok(found.try_iter().collect())
}

#[tokio::test]
async fn bytes_and_times_get_their_own_types_at_any_depth_and_come_back() {
    let schema = blobflow::rows::schema_of::<Frame>().unwrap();
    let time = DataType::Timestamp(TimeUnit::Microsecond, Some("UTC".into()));
    let fields = schema.flattened_fields();
    let count = |kind: &DataType| fields.iter().filter(|it| it.data_type() == kind).count();
    assert_eq!((count(&DataType::Binary), count(&time)), (2, 4));

    let (scratch, at) = (Scratch::new(), UNIX_EPOCH + Duration::new(1_700_000_000, 123_456_000));
    let written: Vec<Frame> = vec![frame(1, at), frame(2, at + Duration::from_nanos(999))];
    append(&scratch, "job", written, scratch.sink().inline("body", "body")).await;
    let row = &scratch.rows_by_id().await[0];
    assert_eq!(row["body"], Cell::Bytes(vec![0, 255]));
    assert_eq!(row["start"], "2023-11-14T22:13:20.123456Z".into());

    let scratch = Scratch::new();
    let written: Vec<Frame> = vec![frame(1, at), frame(2, at + Duration::from_nanos(999))];
    append(&scratch, "job", written, scratch.sink()).await;
    let read = structs_of::<Frame>(TableSource::new(scratch.table())).await;
    assert_eq!(read.unwrap(), [frame(1, at), frame(2, at)]);
}

#[tokio::test]
async fn a_table_with_the_earlier_types_for_bytes_and_times_is_appended_to_and_read() {
    let (scratch, at) = (Scratch::new(), UNIX_EPOCH + Duration::new(7, 8000));
    // This is how earlier releases made a batch.
    let options = serde_arrow::schema::TracingOptions::new()
        .map_as_struct(false)
        .strings_as_large_utf8(false)
        .sequence_as_large_list(false);
    let fields = <Vec<FieldRef> as serde_arrow::schema::SchemaLike>::from_type::<Frame>(options);
    let old = serde_arrow::to_record_batch(&fields.unwrap(), &[frame(1, at)]).unwrap();
    scratch.ingest(&[old], scratch.sink()).await.unwrap();

    append(&scratch, "upgraded", vec![frame(2, at), frame(3, at)], scratch.sink()).await;
    assert_eq!(scratch.column("body").await[2], Cell::List(vec!["0".into(), "255".into()]));
    let mut read = structs_of::<Frame>(TableSource::new(scratch.table())).await.unwrap();
    read.sort_by_key(|it| it.id);
    assert_eq!(read, [1, 2, 3].map(|id| frame(id, at)));
}

#[tokio::test]
async fn a_timestamp_is_read_as_the_field_asks() {
    #[derive(Debug, PartialEq, serde::Deserialize)]
    struct Times {
        time: SystemTime,
        number: i64,
    }
    let column = |millis| Arc::new(TimestampMillisecondArray::from(vec![millis])) as ArrayRef;
    let rows = |time| {
        Iter::new([batch([("unread", column(-1)), ("time", column(time)), ("number", column(-2))])])
    };
    let expected = Times { time: UNIX_EPOCH + Duration::from_millis(1500), number: -2 };
    assert_eq!(structs_of::<Times>(rows(1500)).await.unwrap(), [expected]);
    assert!(structs_of::<Times>(rows(-1)).await.unwrap_err().contains("before 1970"));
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
