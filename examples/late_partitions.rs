//! Upserts a list in which most rows are late: their day's partition has already retired.

use std::error::Error;
use std::time::{Duration, UNIX_EPOCH};

use blobflow::prelude::*;
use blobflow::testing::{Behaviour, Origin};

const DAY: Duration = Duration::from_secs(24 * 3600);

#[tokio::main]
async fn main() -> Result<(), Box<dyn Error>> {
    let (origin, scratch) = (Origin::start()?, tempfile::tempdir()?);
    // Ten photos for each day of January, in mixed order. Then a correction and a delete.
    let url = |name: &str| origin.url(Behaviour::Ok, 20_000, name);
    let mut list = "day,id,op,url\n".to_owned();
    for id in 0..310 {
        list += &format!("2024-01-{:02},{id},+I,{}\n", 1 + id % 31, url(&id.to_string()));
    }
    list += &format!("2024-01-01,0,+U,{}\n2024-01-02,1,-D,\n", url("corrected"));
    std::fs::write(scratch.path().join("photos.csv"), list)?;

    // On 1 February, with a week's retention, the days up to 24 January are retired.
    let retention = Retention::new(7 * DAY).clock(|| UNIX_EPOCH + 19_754 * DAY);
    let table = Table::new(scratch.path().join("warehouse"), "photos")?;
    let job = Job::builder(table.state_dir("photos")).build();
    let sink = BlobSink::new(table.clone())
        .fetcher(Fetcher::builder().no_proxy().build()?)
        .fetch("url", "photo")
        .partition_by(["day"])
        .primary_key(["day", "id"])
        .row_kind("op")
        .retention(retention);
    job.source("list", Files::new(scratch.path().join("photos.csv")))
        .route("spread", Router::spread_rows(), 2)
        .sink("sink", sink);
    let running = job.start().await?;
    let metrics = running.metrics().clone();
    running.wait().await?;

    let (mut partitions, mut blob_files) = (0, 0);
    for folder in std::fs::read_dir(table.location())? {
        let Ok(files) = std::fs::read_dir(folder?.path().join("bucket-0")) else { continue };
        partitions += 1;
        blob_files +=
            files.flatten().filter(|it| it.path().extension() == Some("blob".as_ref())).count();
    }
    let (all, late) =
        (metrics.counter("sink.committed.rows"), metrics.counter("sink.historical.rows"));
    println!("{} changes, {} of them through the historical target", all.get(), late.get());
    println!("{partitions} partitions, {blob_files} BLOB files");
    Ok(())
}
