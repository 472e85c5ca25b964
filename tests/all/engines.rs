//! Other engines that expire, clean, replace and read what a job has written.

use std::fs;
use std::ops::Range;

use blobflow::blob::{BlobFileReader, BlobValue, Layout};
use blobflow::prelude::*;
use blobflow::runtime::JobError;
use blobflow::source::TableSource;
use blobflow::testing::Behaviour::Ok as Good;
use serde_json::{Value, json};

use crate::retry::{ingest, report};
use crate::support::{Cell, Feed, Scratch, checkpoint_until, eventually, files_in, until};

fn rows(scratch: &Scratch, ids: Range<usize>) -> RecordBatch {
    scratch.urls(&[(Good, 10); 9]).slice(ids.start, ids.len())
}

fn sink(scratch: &Scratch) -> BlobSink {
    scratch.sink().fetch("url", "blob")
}

async fn run(scratch: &Scratch, feed: &Feed) -> Result<Outcome, JobError> {
    scratch.wait(scratch.start(feed, sink(scratch), 1).await).await
}

/// Commits a snapshot as another job.
async fn append_elsewhere(scratch: &Scratch, ids: Range<usize>) {
    let job = Job::builder(scratch.path(&format!("other-{}", ids.start))).build();
    let sink = sink(scratch);
    job.source("rows", Iter::new([rows(scratch, ids)]))
        .route("spread", Router::spread_rows(), 1)
        .sink("sink", sink);
    job.start().await.unwrap().wait().await.unwrap();
}

fn snapshot_path(scratch: &Scratch, id: u64) -> std::path::PathBuf {
    scratch.in_table(&format!("snapshot/snapshot-{id}"))
}

fn expire_before(scratch: &Scratch, earliest: u64) {
    (1..earliest).for_each(|id| fs::remove_file(snapshot_path(scratch, id)).unwrap());
    fs::write(scratch.in_table("snapshot/EARLIEST"), earliest.to_string()).unwrap();
}

/// Commits rows 0 to 2, and fails at `step` of the commit of rows 2 to 4. Gives that commit's files.
async fn die_in_second_commit(
    scratch: &Scratch,
    feed: &Feed,
    step: &str,
) -> Vec<std::path::PathBuf> {
    feed.push(rows(scratch, 0..2));
    let job = scratch.start(feed, sink(scratch), 1).await;
    until(&job, "sink.written.rows", 2).await;
    job.checkpoint().await.unwrap();
    let earlier = files_in(scratch.in_table("bucket-0"));
    scratch.faults.fail_nth(step, 1);
    feed.push(rows(scratch, 2..4));
    feed.end();
    scratch.wait(job).await.unwrap_err();
    files_in(scratch.in_table("bucket-0")).into_iter().filter(|it| !earlier.contains(it)).collect()
}

#[tokio::test(flavor = "multi_thread")]
async fn a_pending_commit_happens_once_after_the_jobs_snapshots_have_expired() {
    for (step, other_snapshot, keeps_record) in [
        ("table.before_commit", 2, true),
        ("table.after_commit", 3, true),
        ("table.after_commit", 3, false),
    ] {
        let (scratch, feed) = (Scratch::new(), Feed::default());
        die_in_second_commit(&scratch, &feed, step).await;
        append_elsewhere(&scratch, 4..5).await;
        expire_before(&scratch, other_snapshot);
        if !keeps_record {
            fs::remove_dir_all(scratch.in_table("blobflow/.commits")).unwrap();
        }
        run(&scratch, &feed).await.unwrap();
        scratch.assert_whole(&[(Good, 10); 5]).await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_pending_commit_whose_files_were_removed_says_how_to_go_on() {
    let (scratch, feed) = (Scratch::new(), Feed::default());
    let orphans = die_in_second_commit(&scratch, &feed, "table.before_commit").await;
    orphans.iter().for_each(|file| fs::remove_file(file).unwrap());
    let error = run(&scratch, &feed).await.unwrap_err().to_string();
    assert!(error.contains("whose names end in `-2`") && !error.contains("expired"), "{error}");
    fs::remove_file(scratch.path("state/checkpoint-2")).unwrap();
    run(&scratch, &feed).await.unwrap();
    scratch.assert_whole(&[(Good, 10); 4]).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn lost_state_is_refused_after_the_jobs_snapshots_have_expired() {
    let scratch = Scratch::new();
    let feed = Feed::of(&[rows(&scratch, 0..2)]);
    run(&scratch, &feed).await.unwrap();
    append_elsewhere(&scratch, 2..3).await;
    expire_before(&scratch, 2);
    run(&scratch, &feed).await.unwrap();
    fs::remove_dir_all(scratch.path("state")).unwrap();
    let error = run(&scratch, &feed).await.unwrap_err().to_string();
    assert!(error.contains("would repeat rows"), "{error}");
    scratch.assert_whole(&[(Good, 10); 3]).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_snapshot_that_another_writer_replaced_is_committed_again() {
    for is_running in [true, false] {
        let (scratch, feed) = (Scratch::new(), Feed::default());
        feed.push(rows(&scratch, 0..2));
        let mut job = scratch.start(&feed, sink(&scratch), 1).await;
        until(&job, "sink.written.rows", 2).await;
        job.checkpoint().await.unwrap();
        if !is_running {
            job.stop();
            job.ended().await;
        }
        // The other writer never saw our snapshot, and its own takes the same name.
        fs::remove_file(snapshot_path(&scratch, 1)).unwrap();
        fs::remove_file(scratch.in_table("snapshot/LATEST")).unwrap();
        append_elsewhere(&scratch, 2..3).await;
        feed.end();
        if !is_running {
            job = scratch.start(&feed, sink(&scratch), 1).await;
        }
        scratch.wait(job).await.unwrap();
        run(&scratch, &feed).await.unwrap();
        scratch.assert_whole(&[(Good, 10); 3]).await;
    }
}

/// The values in each BLOB file that `files` adds to `earlier`, as `Null`, `Placeholder` or a size.
fn markers(scratch: &Scratch, earlier: &[std::path::PathBuf]) -> Vec<Vec<BlobValue<usize>>> {
    let new = scratch.files(".blob").into_iter().filter(|file| !earlier.contains(file));
    let values = |file| {
        let mut reader = BlobFileReader::open(fs::File::open(file).unwrap()).unwrap();
        (0..reader.rows())
            .map(|row| reader.read(row, Layout::Scalar).unwrap().map(|it| it.len()))
            .collect()
    };
    new.map(values).collect()
}

#[tokio::test]
async fn a_blob_column_that_a_job_does_not_fill_gets_files_of_nulls() {
    let scratch = Scratch::new();
    let url = scratch.origin.url(Good, 10, "a");
    scratch.write("both.csv", format!("id,url,thumb\n0,{url},{url}\n"));
    ingest(&scratch, &["both.csv", "--fetch", "url:blob", "--fetch", "thumb:small"]).await;
    let earlier = scratch.files(".blob");
    scratch.write("one.csv", format!("id,url\n1,{url}\n2,{url}\n"));
    ingest(&scratch, &["one.csv", "--parallelism", "1"]).await;
    assert!(markers(&scratch, &earlier).contains(&vec![BlobValue::Null; 2]));
    assert_eq!(scratch.column("small").await, [Cell::body("a", 10), Cell::Null, Cell::Null]);
}

/// Gives the table a BLOB column that no file covers, as another engine's `ADD COLUMN` does.
fn add_blob_column(scratch: &Scratch, name: &str) {
    let mut schema: Value =
        serde_json::from_slice(&fs::read(scratch.in_table("schema/schema-0")).unwrap()).unwrap();
    let id = schema["highestFieldId"].as_i64().unwrap() + 1;
    schema["fields"].as_array_mut().unwrap().push(json!({"id": id, "name": name, "type": "BLOB"}));
    (schema["id"], schema["highestFieldId"]) = (1.into(), id.into());
    fs::write(scratch.in_table("schema/schema-1"), schema.to_string()).unwrap();
}

#[tokio::test]
async fn a_retry_writes_no_placeholder_over_nothing_and_status_counts_links_without_a_reason() {
    let scratch = Scratch::new();
    let url = scratch.origin.url(Good, 10, "a");
    scratch.write("l.csv", format!("id,url,thumb\n0,{url},\n1,{url},{url}\n"));
    ingest(&scratch, &["l.csv", "--parallelism", "1"]).await;
    add_blob_column(&scratch, "small");
    assert_eq!(
        report(&scratch, &["status"], 0).await["columns"][1]["nulls"],
        json!({"unknown": 2})
    );
    let earlier = scratch.files(".blob");
    report(&scratch, &["retry", "--fetch", "thumb:small"], 0).await;
    let [written] = &markers(&scratch, &earlier)[..] else { panic!("one new file") };
    assert!(
        written.contains(&BlobValue::Null) && written.contains(&BlobValue::Scalar(10)),
        "{written:?}"
    );
}

#[tokio::test]
async fn avro_data_files_are_refused_and_not_read_as_null() {
    use paimon::Catalog;
    use paimon::spec::{DataType, Schema, VarCharType};
    let scratch = Scratch::new();
    let mut options = paimon::Options::new();
    options.set("warehouse", scratch.path("warehouse").to_str().unwrap());
    let catalog = paimon::FileSystemCatalog::new(options).unwrap();
    let name = paimon::catalog::Identifier::new("default", "t");
    let schema = Schema::builder()
        .column("id", DataType::VarChar(VarCharType::string_type()))
        .option("file.format", "avro");
    catalog.create_database("default", true, Default::default()).await.unwrap();
    catalog.create_table(&name, schema.build().unwrap(), false).await.unwrap();
    let table = catalog.get_table(&name).await.unwrap();
    let builder = table.new_write_builder();
    let mut writer = builder.new_write().unwrap();
    writer.write_arrow_batch(&rows(&scratch, 0..1).project(&[0]).unwrap()).await.unwrap();
    builder.new_commit().commit(writer.prepare_commit().await.unwrap()).await.unwrap();
    for command in ["status", "verify"] {
        let (_, error) = scratch.run(&[command], 1).await;
        assert!(error.contains("Avro data file"), "{error}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_table_source_holds_back_expiry_as_far_as_it_has_committed() {
    let scratch = Scratch::new();
    append_elsewhere(&scratch, 0..1).await;
    let consumers = || -> Vec<String> {
        let files = files_in(scratch.in_table("consumer"))
            .into_iter()
            .filter(|it| it.to_string_lossy().contains("/consumer-"));
        files.map(|file| fs::read_to_string(file).unwrap()).collect()
    };
    let start = async |source: TableSource| {
        let job = scratch.job().build();
        job.source("table", source).for_each(drop);
        job.start().await.unwrap()
    };
    let job =
        start(TableSource::new(scratch.table()).follow(std::time::Duration::from_millis(2))).await;
    until(&job, "table.snapshot", 1).await;
    append_elsewhere(&scratch, 1..2).await;
    until(&job, "table.snapshot", 2).await;
    assert_eq!(consumers(), [r#"{"nextSnapshot":1}"#]);
    while consumers() != [r#"{"nextSnapshot":3}"#] {
        checkpoint_until(
            &job,
            "job.checkpoints",
            job.metrics().counter("job.checkpoints").get() + 1,
        )
        .await;
    }
    job.stop();
    scratch.wait(job).await.unwrap();
    assert_eq!(consumers(), [r#"{"nextSnapshot":3}"#]);

    // A read that has ended needs no snapshot.
    scratch.wait(start(TableSource::new(scratch.table())).await).await.unwrap();
    eventually(|| consumers().is_empty()).await;
}
