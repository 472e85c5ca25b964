//! A partitioned primary-key table with the overlay, ended while a partition was freezing.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, UNIX_EPOCH};

use blobflow::prelude::*;
use blobflow::sink::Overlay;

use super::origin::{Answer, bodies, url};
use super::site::{Site, column, id_of};
use crate::support::{Cell, Feed, batch, in_time, rows_of, text, until};

/// When 2024-01-30 ends in Tokyo, nine hours before it does in UTC.
const MIDNIGHT: u64 = 1_706_626_800;
const OLD: &str = "2024-01-01";
const FREEZING: &str = "2024-01-30";
const ACTIVE: &str = "2024-01-31";

/// A day, an id, a row kind and an object.
type Change = (&'static str, u32, &'static str, u32);

const BEFORE_MIDNIGHT: [Change; 4] =
    [(FREEZING, 1, "", 10), (FREEZING, 2, "", 20), (FREEZING, 3, "", 30), (FREEZING, 4, "", 40)];
const AFTER_MIDNIGHT: [Change; 6] = [
    (FREEZING, 1, "+U", 11),
    (FREEZING, 2, "-D", 21),
    (FREEZING, 3, "+U", 31),
    (ACTIVE, 5, "", 50),
    (OLD, 6, "", 60),
    (OLD, 7, "", 70),
];

fn changes(all: &[Change]) -> RecordBatch {
    batch([
        ("day", text(all.iter().map(|change| change.0))),
        ("id", text(all.iter().map(|change| change.1))),
        ("op", text(all.iter().map(|change| change.2))),
        ("url", text(all.iter().map(|change| url(change.3)))),
    ])
}

async fn start(
    site: &Site,
    feed: &Feed,
    retention: Retention,
    tasks: usize,
) -> (JobHandle, Overlay) {
    let sink = BlobSink::new(site.table()).fetch("url", "blob").fetcher(site.fetcher());
    let mut sink =
        sink.partition_by(["day"]).primary_key(["day", "id"]).row_kind("op").retention(retention);
    let (job, overlay) = (site.job(site.path("state")).name("upserts").build(), sink.overlay());
    job.source("changes", feed.source()).sink("sink", sink.parallelism(tasks));
    (job.start().await.unwrap(), overlay)
}

fn retention(now: Arc<AtomicU64>) -> Retention {
    let clock = move || UNIX_EPOCH + Duration::from_secs(now.load(Ordering::SeqCst));
    Retention::new(Duration::ZERO).clock(clock)
}

pub async fn write(site: &Site) {
    site.origin.answer([30, 40, 70], Answer::Never);
    let (feed, now) = (Feed::default(), Arc::new(AtomicU64::new(MIDNIGHT - 1)));
    let (job, _overlay) =
        start(site, &feed, retention(now.clone()).time_zone("Asia/Tokyo"), 2).await;
    feed.push(changes(&BEFORE_MIDNIGHT));
    until(&job, "sink.written.rows", 2).await;
    now.store(MIDNIGHT, Ordering::SeqCst);
    job.checkpoint().await.unwrap();
    feed.push(changes(&AFTER_MIDNIGHT));
    until(&job, "sink.written.rows", 4).await;
    site.crash(job, "checkpoint.after_save").await;
}

pub async fn resume(site: &Site) {
    let feed = Feed::default();
    feed.push(changes(&BEFORE_MIDNIGHT));
    feed.push(changes(&AFTER_MIDNIGHT));
    feed.push(changes(&[(ACTIVE, 8, "", 80)]));
    // The zone and the freeze come from the checkpoint: this clock has gone back, and has no zone.
    let (job, overlay) = start(site, &feed, retention(AtomicU64::new(0).into()), 3).await;
    let look_up = async |day, id| {
        let keys = batch([("day", text([day])), ("id", text([id]))]);
        let row = in_time(overlay.lookup(&keys)).await.unwrap().remove(0)?;
        Some(site.resolve(&rows_of(&row)[0]["blob"]))
    };
    assert_eq!(look_up(ACTIVE, 5).await, bodies([50]).pop(), "from the pending commit");
    until(&job, "sink.written.rows", 4).await;
    assert_eq!(look_up(FREEZING, 1).await, bodies([10]).pop(), "its update waits in the router");
    assert_eq!(look_up(FREEZING, 4).await, bodies([40]).pop(), "from an unfinished row");
    job.checkpoint().await.unwrap();
    until(&job, "sink.written.rows", 7).await;
    assert_eq!(look_up(FREEZING, 2).await, None::<Cell>);
    feed.end();
    assert_eq!(in_time(job.wait()).await.unwrap(), Outcome::Finished);

    assert_eq!(site.origin.sorted_requests(), [11, 30, 31, 40, 70, 80]);
    let rows = site.rows(true).await;
    assert_eq!(rows.iter().map(id_of).collect::<Vec<_>>(), [1, 3, 4, 5, 6, 7, 8]);
    let days = [FREEZING, FREEZING, FREEZING, ACTIVE, OLD, OLD, ACTIVE];
    assert_eq!(column(&rows, "day"), days.map(Cell::from));
    let blobs: Vec<_> = rows.iter().map(|row| site.resolve(&row["blob"])).collect();
    assert_eq!(blobs, bodies([11, 31, 40, 50, 60, 70, 80]));
}
