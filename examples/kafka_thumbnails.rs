//! Makes thumbnails of the images named in a Kafka topic, with dead letters and a count each minute.
//!
//! `cargo run --features kafka --example kafka_thumbnails` runs it on a mock cluster, offline.

use std::{error::Error, sync::Arc, time::Duration};

use blobflow::arrow::array::{ArrayRef, Int64Array, StringArray};
use blobflow::image::{Images, ResizeMode};
use blobflow::kafka::{Record, testing::MockTopic};
use blobflow::prelude::*;

#[derive(Clone, serde::Deserialize)]
struct Upload {
    user: String,
    url: String,
}

fn parse(record: Record) -> Result<Upload, (Record, String)> {
    let upload = serde_json::from_slice(record.value.as_deref().unwrap_or_default());
    upload.map_err(|error| (record, error.to_string()))
}

fn text<T>(rows: &[T], cell: impl Fn(&T) -> String) -> ArrayRef {
    Arc::new(StringArray::from_iter_values(rows.iter().map(cell)))
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn Error>> {
    let (lake, topic) = (tempfile::tempdir()?, MockTopic::start("uploads", 2)?);
    let url = lake.path().join("dot.gif");
    std::fs::write(
        &url,
        b"GIF89a\x01\0\x01\0\x80\0\0\xff\0\0\0\0\0,\0\0\0\0\x01\0\x01\0\0\x02\x02D\x01\0;",
    )?;
    let upload = |user| serde_json::json!({"user": user, "url": url}).to_string();
    topic.append(0, [upload("ada"), upload("ada"), "not JSON".to_owned()])?;
    topic.append(1, [upload("grace")])?;

    // Without `until_end`, the job follows the topic until it is stopped.
    let kafka = topic.kafka().until_end(true);
    let job = Job::builder(lake.path().join("state")).name("thumbnails").build();
    let (uploads, failures) = job.parallel_source("kafka", 2, || kafka.records()).try_map(parse);
    let (uploads, counted) = uploads.fork();

    let thumbnails = BlobSink::new(Table::new(lake.path(), "thumbnails")?)
        .fetcher(Fetcher::builder().allow_files(lake.path()).build()?)
        .fetch("url", "image")
        .transform("image", Images::builder().resize(64, ResizeMode::Crop).build()?);
    let rows = uploads.map_batches(|all| {
        let (user, url) = (text(&all, |it| it.user.clone()), text(&all, |it| it.url.clone()));
        Ok(vec![RecordBatch::try_from_iter([("user", user), ("url", url)])?])
    });
    rows.sink("thumbnails", thumbnails);

    let letters = failures.map_batches(|all| {
        let offset: ArrayRef =
            Arc::new(Int64Array::from_iter_values(all.iter().map(|it| it.0.offset)));
        let (partition, error) =
            (text(&all, |it| it.0.partition.to_string()), text(&all, |it| it.1.clone()));
        Ok(vec![RecordBatch::try_from_iter([
            ("partition", partition),
            ("offset", offset),
            ("error", error),
        ])?])
    });
    letters.sink("dead", BlobSink::new(Table::new(lake.path(), "dead_letters")?));

    counted
        .key_by(1, |upload| upload.user.clone())
        .tumbling_window("count", Duration::from_secs(60), |count: &mut u64, _| *count += 1)
        .for_each(|minute| println!("{} uploaded {} in this minute", minute.key, minute.value));

    let running = job.start().await?;
    let [good, dead] =
        ["thumbnails", "dead"].map(|it| running.metrics().counter(&format!("{it}.committed.rows")));
    println!("{:?}: {} thumbnails, {} dead letter", running.wait().await?, good.get(), dead.get());
    Ok(())
}
