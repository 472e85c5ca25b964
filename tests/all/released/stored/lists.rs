//! Lists that are finished, removed, or read up to their row 1,024.

use std::fs::{self, File};
use std::ops::Range;
use std::time::{Duration, UNIX_EPOCH};

use blobflow::prelude::*;
use parquet::arrow::ArrowWriter;

use super::pause::{Output, Pause};
use super::site::{Site, ids, run_to_end, stop};
use crate::support::{batch, text};

/// Ids repeat, so that the lists compress well. The period divides no batch.
fn id(row: u32) -> u32 {
    row % 37
}

fn write_csv(site: &Site, name: &str, rows: Range<u32>) {
    let lines: String = rows.map(|row| format!("{},\"two\r\nlines\"\r\n", id(row))).collect();
    site.write(name, format!("id,url\r\n{lines}"));
    // A removed list that comes back is known by its content and this time.
    let file = File::options().write(true).open(site.path(name)).unwrap();
    file.set_modified(UNIX_EPOCH + Duration::from_secs(1_700_000_000)).unwrap();
}

fn sources(site: &Site) -> [(&'static str, Files); 5] {
    [
        ("csv", Files::new(site.path("csv"))),
        ("json", Files::new(site.path("list.json"))),
        ("parquet", Files::new(site.path("list.parquet"))),
        ("csv-shard", Files::new(site.path("shared.csv")).shard(1, 2)),
        ("parquet-shard", Files::new(site.path("shared.parquet")).shard(1, 2)),
    ]
}

fn write_parquet(site: &Site, name: &str, rows: u32) {
    let rows = batch([("id", text((0..rows).map(id))), ("url", text((0..rows).map(|_| "u")))]);
    let file = File::create(site.path(name)).unwrap();
    let mut writer = ArrowWriter::try_new(file, rows.schema(), None).unwrap();
    writer.write(&rows).unwrap();
    writer.close().unwrap();
}

pub async fn write(site: &Site) {
    write_csv(site, "csv/a.csv", 0..3);
    write_csv(site, "csv/b.csv", 3..7);
    let job = site.job(site.path("state")).build();
    job.source("csv", Files::new(site.path("csv"))).for_each(drop);
    run_to_end(job).await;
    fs::remove_file(site.path("csv/a.csv")).unwrap();

    write_csv(site, "csv/c.csv", 0..1030);
    write_csv(site, "shared.csv", 0..2060);
    let records = (0..1030).map(|row| format!(r#"{{"id": "{}", "url": "u"}}"#, id(row)));
    site.write("list.json", format!("[{}]", records.collect::<Vec<_>>().join(",\n")));
    write_parquet(site, "list.parquet", 1030);
    write_parquet(site, "shared.parquet", 2060);
    if site.is_kept() {
        // Only a list that is two seconds old gets a stamp, as nearly all real ones do.
        tokio::time::sleep(Duration::from_millis(2100)).await;
    }

    let job = site.job(site.path("state")).build();
    let outputs = sources(site)
        .map(|(name, files)| Output::of(ids(job.source(name, Pause::default().after(1, files)))));
    let job = job.start().await.unwrap();
    for output in &outputs {
        output.reaches(1024).await;
    }
    stop(job).await;
    // The share of a list depends on a hash of its content, so the test is told which one it was.
    let [.., csv, parquet] = outputs.map(|output| output.records()[1023]);
    site.write("last-of-shards.json", format!("[{csv}, {parquet}]"));
}

pub async fn resume(site: &Site) {
    write_csv(site, "csv/a.csv", 0..3);
    write_csv(site, "csv/d.csv", 10..12);
    let job = site.job(site.path("state")).build();
    let outputs = sources(site).map(|(name, files)| Output::of(ids(job.source(name, files))));
    run_to_end(job).await;

    let [csv, json, parquet, csv_shard, parquet_shard] = outputs.map(|output| output.records());
    let rest: Vec<_> = (1024..1030).map(id).collect();
    assert_eq!(csv, [&rest[..], &[10, 11]].concat());
    assert_eq!((json, parquet), (rest.clone(), rest));
    let last = fs::read(site.path("last-of-shards.json")).unwrap();
    let [csv_last, parquet_last]: [u32; 2] = serde_json::from_slice(&last).unwrap();
    assert_eq!(csv_shard, [2, 4, 6, 8, 10, 12].map(|step| id(csv_last + step)));
    assert_eq!(parquet_shard, [1, 2, 3, 4, 5, 6].map(|step| id(parquet_last + step)));
}
