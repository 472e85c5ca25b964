//! Makes thumbnails of the images named in a Kafka topic, with dead letters and a count each minute.
//!
//! `cargo run --features kafka --example kafka_thumbnails` runs it on a mock cluster, offline.

use std::{error::Error, time::Duration};

use blobflow::image::{Images, ResizeMode};
use blobflow::kafka::{Record, testing::MockTopic};
use blobflow::prelude::*;
use serde::{Deserialize, Serialize};

#[derive(Clone, Serialize, Deserialize)]
struct Upload {
    user: String,
    url: String,
}

#[derive(Serialize, Deserialize)]
struct DeadLetter {
    partition: i32,
    offset: i64,
    error: String,
}

fn parse(Record { partition, offset, value, .. }: Record) -> Result<Upload, DeadLetter> {
    let upload = serde_json::from_slice(value.as_deref().unwrap_or_default());
    upload.map_err(|error| DeadLetter { partition, offset, error: error.to_string() })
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
    uploads.into_batches()?.sink("thumbnails", thumbnails);
    failures.into_batches()?.sink("dead", BlobSink::new(Table::new(lake.path(), "dead_letters")?));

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
