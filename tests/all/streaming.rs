//! Event time, keyed state and savepoints together with fetches, tables and buckets.

use std::sync::mpsc;
use std::time::Duration;

use blobflow::arrow::array::cast::AsArray;
use blobflow::prelude::*;
use blobflow::runtime::JobBuilder;
use blobflow::testing::Behaviour::{Held, Ok as Good};

use crate::s3::store::Folder;
use crate::support::{Feed, Scratch, checkpoint_until, eventually, rows_in, until};

fn ids(rows: &RecordBatch) -> Vec<u64> {
    rows.column(0).as_string::<i32>().iter().map(|id| id.unwrap().parse().unwrap()).collect()
}

#[tokio::test(flavor = "multi_thread")]
async fn a_watermark_passes_a_busy_fetch_only_behind_its_rows() {
    let (scratch, (report, windows)) = (Scratch::new(), mpsc::channel());
    let rows = scratch.urls(&[Good, Good, Good, Held, Good, Good].map(|it| (it, 3000)));
    let feed = Feed::of(&Vec::from_iter((0..6).map(|row| rows.slice(row, 1))));
    let fetch = Fetch::new(scratch.fetcher().build().unwrap()).column("url", "blob");
    let job = scratch.job().build();
    job.source("rows", feed.source())
        .watermarks("time", Watermarks::new(|rows: &RecordBatch| ids(rows)[0], Duration::ZERO))
        .apply("fetch", move || fetch.operator())
        .flat_map(|rows| ids(&rows))
        .key_by(1, |_| ())
        .event_time(|id| *id)
        .tumbling_window("count", Duration::from_millis(2), |count: &mut u64, _| *count += 1)
        .for_each(move |window| report.send((window.start_millis(), window.value)).unwrap());
    let job = job.start().await.unwrap();
    scratch.origin.stalled().await;
    eventually(|| job.metrics().tasks()[1].watermark.nanos == 2_000_000).await;
    scratch.origin.release();
    assert_eq!(scratch.wait(job).await.unwrap(), Outcome::Finished);
    assert!(windows.try_iter().eq([(0, 2), (2, 2), (4, 2)]));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_job_from_a_savepoint_fills_a_new_table_and_not_one_that_is_ahead() {
    let scratch = Scratch::new();
    let (rows, feed) = (scratch.urls(&[(Good, 9); 3]), Feed::default());
    feed.push(rows.slice(0, 1));
    let job = scratch.start(&feed, scratch.sink().fetch("url", "blob"), 2).await;
    checkpoint_until(&job, "sink.committed.rows", 1).await;
    job.savepoint("first").await.unwrap();
    feed.push(rows.slice(1, 2));
    feed.end();
    scratch.wait(job).await.unwrap();

    let from_savepoint = || {
        let job = Job::builder(scratch.path("state-2")).spill_root(scratch.path("spill"));
        job.start_from(scratch.path("state"), "first")
    };
    let run = async |job: JobBuilder, name, table| {
        let (job, fetcher) = (job.build(), scratch.fetcher().build().unwrap());
        let sink = BlobSink::new(table).fetcher(fetcher).fetch("url", "blob");
        job.source("rows", feed.source()).sink(name, sink);
        scratch.wait(job.start().await.unwrap()).await
    };
    let new_table = || Table::new(scratch.path("other"), "t").unwrap();
    for table in [scratch.table(), new_table()] {
        let refusal = run(from_savepoint(), "sink", table).await.unwrap_err().to_string();
        assert!(refusal.contains(r#"a new name and call `drop_state("sink")`"#), "{refusal}");
    }
    run(from_savepoint().drop_state("sink"), "again", new_table()).await.unwrap();
    let mut ids = Vec::from_iter(
        rows_in(&scratch.path("other")).await.iter().map(|it| it["id"].text().to_owned()),
    );
    ids.sort();
    assert_eq!((ids, scratch.rows().await.len()), (vec!["1".to_owned(), "2".to_owned()], 3));
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs an S3 server"]
async fn keyed_state_and_savepoints_live_in_a_bucket() {
    let (scratch, folder, (report, firsts)) = (Scratch::new(), Folder::new(), mpsc::channel());
    let dir = |name| Storage::default().state_dir(folder.url(name)).unwrap();
    let start = async |job: JobBuilder, tasks, end: u64| {
        let (job, report) = (job.spill_root(scratch.path("spill")).build(), report.clone());
        let feed = Feed::default();
        // It keeps the job running.
        job.source("open", feed.source()).for_each(drop);
        job.source("ids", Iter::new(0..end))
            .key_by(tasks, |id| id % 2000)
            .process("seen", |seen, id| seen.replace("x".repeat(1000)).is_none().then_some(id))
            .for_each(move |id| report.send(id).unwrap());
        (job.start().await.unwrap(), feed)
    };
    let (job, _feed) = start(Job::builder(dir("one")), 2, 1500).await;
    until(&job, "seen.records", 1500).await;
    job.savepoint("half").await.unwrap();
    job.cancel();
    scratch.wait(job).await.unwrap();
    assert_eq!((firsts.try_iter().count(), folder.keys("one/keys-").len()), (1500, 2));

    for job in [Job::builder(dir("one")), Job::builder(dir("two")).start_from(dir("one"), "half")] {
        let (job, feed) = start(job, 3, 4000).await;
        feed.end();
        scratch.wait(job).await.unwrap();
        assert_eq!(firsts.try_iter().count(), 500);
    }
    assert_eq!(folder.keys("one/keys-").len(), 3);
}
