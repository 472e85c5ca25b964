//! Partitioned and primary-key tables, the historical target, and the overlay.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, UNIX_EPOCH};

use blobflow::arrow::array::{Date32Array, StringArray};
use blobflow::blob::{Descriptor, Layout};
use blobflow::prelude::*;
use blobflow::sink::{Overlay, OverlayError};
use blobflow::testing::Behaviour::{self, Held, NotFound, Ok as Good, Slow};
use blobflow::testing::Origin;
use fastrand::Rng;
use futures::StreamExt;

use crate::faults::in_layout;
use crate::recovery::{STEPS, run_disturbed, seeds};
use crate::support::{Cell, Feed, Scratch, batch, checkpoint_until, in_time, rows_of, text, until};

const DAY: u64 = 24 * 3600;

/// Seconds since 1970, in whose January the partitions lie.
#[derive(Clone, Default)]
struct Clock(Arc<AtomicU64>);

impl Clock {
    fn set(&self, second: u64) {
        self.0.store(second, Ordering::SeqCst);
    }

    /// Day N ends at N days, and expires at once.
    fn retention(&self) -> Retention {
        let now = self.0.clone();
        Retention::new(Duration::ZERO)
            .clock(move || UNIX_EPOCH + Duration::from_secs(now.load(Ordering::SeqCst)))
    }
}

/// Day of January 1970, key, kind, how the origin answers, and the object's name.
type Change<'a> = (u64, u64, &'a str, Behaviour, &'a str);

fn changes(scratch: &Scratch, rows: &[Change]) -> RecordBatch {
    batch([
        ("day", text(rows.iter().map(|row| format!("197001{:02}", row.0)))),
        ("id", text(rows.iter().map(|row| row.1))),
        ("op", text(rows.iter().map(|row| row.2))),
        ("url", text(rows.iter().map(|row| scratch.origin.url(row.3, 5000, row.4)))),
    ])
}

fn body(name: &str) -> Cell {
    Cell::body(name, 5000)
}

fn upserts(scratch: &Scratch, clock: &Clock) -> BlobSink {
    let sink = scratch.sink().fetch("url", "blob").partition_by(["day"]).primary_key(["day", "id"]);
    sink.row_kind("op").retention(clock.retention()).table_option("bucket", "2")
}

fn count(job: &JobHandle, name: &str) -> u64 {
    job.metrics().counter(name).get()
}

#[tokio::test(flavor = "multi_thread")]
async fn a_partition_value_never_leaves_the_tables_folder() {
    let scratch = Scratch::new();
    let values = [Some("../../x"), Some("a=b/c"), Some("ünï %2F"), Some(".."), None, Some(" ")];
    let urls = scratch.urls(&[(Good, 10); 6]).column(1).clone();
    let dates = Arc::new(Date32Array::from(vec![1; 6]));
    let rows = batch([
        ("id", text(0..6)),
        ("url", urls),
        ("p", Arc::new(StringArray::from(values.to_vec()))),
        ("on", dates),
    ]);
    let sink = scratch.sink().fetch("url", "blob").partition_by(["p", "on"]).open_writers(1);
    scratch.ingest(&[rows], sink).await.unwrap();
    scratch.assert_whole(&[(Good, 10); 6]).await;
    assert_eq!(scratch.column("p").await, values.map(|it| it.map_or(Cell::Null, Cell::from)));
    assert_eq!(scratch.files(".blob").len(), 6);
    let default = format!("{}/p=__DEFAULT_PARTITION__/on=1970-01-02", scratch.table().location());
    assert_eq!(crate::support::files_in(default).len(), 4);
}

#[tokio::test(flavor = "multi_thread")]
async fn writes_that_do_not_suit_the_kind_of_table_are_refused() {
    let (keyed, plain, clock) = (Scratch::new(), Scratch::new(), Clock::default());
    let rows = [changes(&keyed, &[(1, 1, "-D", Good, "a")])];
    keyed.ingest(&rows, upserts(&keyed, &clock)).await.unwrap();
    let again = async |scratch: &Scratch, sink: BlobSink| {
        let job = Job::builder(scratch.path("again")).build();
        let sink = sink.fetch("url", "blob").row_kind("op");
        job.source("rows", Iter::new(rows.clone()))
            .route("spread", Router::spread_rows(), 1)
            .sink("sink", sink);
        scratch.wait(job.start().await.unwrap()).await.unwrap_err().to_string()
    };
    assert!(again(&keyed, keyed.sink()).await.contains("set `BlobSink::primary_key` to day,id"));
    assert!(again(&keyed, keyed.sink().primary_key(["url"])).await.contains("primary key is"));
    assert!(again(&keyed, keyed.sink().partition_by(["id"])).await.contains("is partitioned by"));
    assert!(
        again(&plain, plain.sink())
            .await
            .contains("a delete, which needs a table with a primary key")
    );
    assert!(again(&plain, plain.sink().primary_key(["id"])).await.contains("append-only"));
    assert_eq!(keyed.origin.requests(), 0);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_primary_key_table_holds_every_layout_with_the_null_policy() {
    let scratch = Scratch::new();
    let urls =
        [(Good, "a"), (NotFound, "b")].map(|(kind, name)| scratch.origin.url(kind, 5000, name));
    let (list, map) = (in_layout(Layout::Array, &urls), in_layout(Layout::Map, &urls));
    let rows = batch([("id", text([1])), ("one", text(&urls[..1])), ("list", list), ("map", map)]);
    let sink = scratch.sink().primary_key(["id"]).null_on_missing(true);
    scratch
        .ingest(&[rows], sink.fetch("one", "a").fetch("list", "b").fetch("map", "c"))
        .await
        .unwrap();
    let row = &scratch.rows().await[0];
    assert_eq!([&row["a"], &row["b"]], [&body("a"), &Cell::List(vec![body("a"), Cell::Null])]);
    assert_eq!(row["c"], Cell::Map(vec![("k0".into(), body("a")), ("k1".into(), Cell::Null)]));
    assert!(row["b_error"].text().starts_with("[1] not_found"));
    assert_eq!(scratch.files(".parquet.blobref").len(), 1);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_key_written_before_during_and_after_a_freeze_keeps_its_order() {
    let (scratch, clock, feed) = (Scratch::new(), Clock::default(), Feed::default());
    let job = scratch.start(&feed, upserts(&scratch, &clock), 2).await;
    feed.push(changes(&scratch, &[(1, 1, "+I", Held, "first"), (1, 1, "+U", Good, "before")]));
    in_time(scratch.origin.requested(2)).await;

    // The stalled fetch keeps day 1 freezing. Its rows wait, and other days' rows do not.
    clock.set(DAY);
    job.checkpoint().await.unwrap();
    feed.push(changes(&scratch, &[(1, 1, "+U", Good, "during"), (2, 2, "+I", Good, "today")]));
    checkpoint_until(&job, "sink.committed.rows", 1).await;
    assert_eq!((scratch.column("blob").await, scratch.origin.requests()), (vec![body("today")], 3));

    scratch.origin.release();
    checkpoint_until(&job, "sink.committed.rows", 4).await;
    assert_eq!(scratch.column("blob").await, [body("during"), body("today")]);
    assert_eq!(count(&job, "sink.historical.rows"), 1);

    // A clock that goes back revives nothing.
    clock.set(0);
    job.checkpoint().await.unwrap();
    feed.push(changes(&scratch, &[(1, 1, "+U", Slow, "late"), (1, 1, "+U", Good, "after")]));
    checkpoint_until(&job, "sink.committed.rows", 6).await;
    assert_eq!(scratch.column("blob").await, [body("after"), body("today")]);
    assert_eq!(count(&job, "sink.historical.rows"), 3);
    let table = std::fs::read_dir(scratch.table().location()).unwrap();
    assert!(
        table
            .map(|it| it.unwrap().file_name())
            .all(|it| !it.to_string_lossy().contains("historical"))
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn an_old_partition_keeps_its_own_target_until_it_is_confirmed_retired_in_its_zone() {
    let (scratch, clock, feed) = (Scratch::new(), Clock::default(), Feed::default());
    let sink = scratch.sink().fetch("url", "blob").partition_by(["day"]);
    let job =
        scratch.start(&feed, sink.retention(clock.retention().time_zone("Asia/Tokyo")), 2).await;
    let (end_in_tokyo, mut sent) = (DAY - 9 * 3600, 0);
    let mut historical_after_a_row = async || {
        sent += 1;
        feed.push(changes(&scratch, &[(1, sent, "", Good, "x")]));
        in_time(scratch.origin.requested(sent)).await;
        checkpoint_until(&job, "sink.committed.rows", sent).await;
        count(&job, "sink.historical.rows")
    };
    clock.set(end_in_tokyo - 1);
    job.checkpoint().await.unwrap();
    assert_eq!(historical_after_a_row().await, 0);
    clock.set(end_in_tokyo);
    assert_eq!(historical_after_a_row().await, 0);
    assert_eq!(historical_after_a_row().await, 1);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_crash_at_each_step_of_a_retirement_recovers() {
    for step in [&["lifecycle.frozen", "lifecycle.retired"], &STEPS[5..]].concat() {
        let (scratch, clock, feed) = (Scratch::new(), Clock::default(), Feed::default());
        let job = scratch.start(&feed, upserts(&scratch, &clock), 2).await;
        feed.push(changes(
            &scratch,
            &[(1, 1, "", Good, "a"), (1, 2, "", Good, "b"), (1, 3, "", Good, "c")],
        ));
        until(&job, "sink.written.rows", 3).await;
        clock.set(DAY);
        scratch.faults.fail_nth(step, 1);
        job.checkpoint().await.unwrap_err();
        assert!(scratch.wait(job).await.unwrap_err().to_string().contains(step));

        feed.push(changes(&scratch, &[(1, 1, "", Good, "new"), (1, 2, "-D", Good, "")]));
        feed.end();
        let job = scratch.start(&feed, upserts(&scratch, &clock), 3).await;
        in_time(async { while job.checkpoint().await.is_ok() {} }).await;
        scratch.wait(job).await.unwrap();
        assert_eq!(scratch.column("blob").await, [body("new"), body("c")], "{step}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_stalled_backfill_does_not_starve_todays_rows() {
    let (scratch, clock, feed) = (Scratch::new(), Clock::default(), Feed::default());
    clock.set(20 * DAY);
    let fetcher = scratch.fetcher().concurrency(8).build().unwrap();
    let sink = scratch.sink().fetcher(fetcher).fetch("url", "blob").partition_by(["day"]);
    let job = scratch.start(&feed, sink.retention(clock.retention()), 2).await;
    let old: Vec<_> = (0..400).map(|id| (1 + id % 20, id, "", Held, "old")).collect();
    feed.push(changes(&scratch, &old));
    (400..420).for_each(|id| feed.push(changes(&scratch, &[(21, id, "", Good, "today")])));
    checkpoint_until(&job, "sink.committed.rows", 20).await;
    assert!(scratch.origin.requests() <= 22, "the backfill took more than its share");
    feed.end();
    scratch.origin.release();
    scratch.wait(job).await.unwrap();
    assert_eq!(scratch.rows_by_id().await.len(), 420);
    assert_eq!(
        scratch
            .files(".blob")
            .iter()
            .filter(|it| !it.to_string_lossy().contains("=19700121"))
            .count(),
        20
    );
}

async fn look_up(overlay: &Overlay, day: u64, id: u64) -> Option<Cell> {
    let keys = batch([("day", text([format!("197001{day:02}")])), ("id", text([id]))]);
    let row = in_time(overlay.lookup(&keys)).await.unwrap().pop().unwrap()?;
    let Cell::Bytes(descriptor) = &rows_of(&row)[0]["blob"] else { return Some(Cell::Null) };
    let at = Descriptor::from_bytes(descriptor).unwrap();
    Some(Cell::Bytes(std::fs::read(at.uri()).unwrap()[at.offset() as usize..][..5000].to_vec()))
}

#[tokio::test(flavor = "multi_thread")]
async fn the_overlay_shows_uncommitted_writes_over_the_table_and_stays_small() {
    let (scratch, clock, feed) = (Scratch::new(), Clock::default(), Feed::default());
    clock.set(DAY);
    let start = async || {
        let mut sink = upserts(&scratch, &clock).table_option("bucket", "1");
        (sink.overlay(), scratch.start(&feed, sink, 2).await)
    };
    let (overlay, job) = start().await;
    assert_eq!(look_up(&overlay, 1, 1).await, None);
    feed.push(changes(&scratch, &[(1, 1, "", Good, "a"), (1, 2, "", Good, "b")]));
    until(&job, "sink.written.rows", 2).await;
    assert_eq!((look_up(&overlay, 1, 1).await, scratch.rows().await.len()), (Some(body("a")), 0));
    assert_eq!(look_up(&overlay, 2, 1).await, None);

    // Each commit empties the overlay, and the table's reader opens only that commit's file.
    for round in 1..=3 {
        until(&job, "sink.overlay.watermark", job.checkpoint().await.unwrap()).await;
        assert_eq!((overlay.entries(), count(&job, "sink.overlay.files_read")), (0, round));
        assert_eq!(look_up(&overlay, 1, 2).await, Some(body("b")));
        let change = if round < 3 { (1, 1, "", Good, "new") } else { (1, 2, "-D", Good, "") };
        feed.push(changes(&scratch, &[change]));
        until(&job, "sink.written.rows", 2 + round).await;
    }
    // Only the table holds key 2, and the tombstone hides it.
    assert_eq!((look_up(&overlay, 1, 2).await, scratch.rows().await.len()), (None, 2));

    job.cancel();
    scratch.wait(job).await.unwrap();
    let keys = changes(&scratch, &[(1, 1, "", Good, "")]);
    assert!(matches!(in_time(overlay.lookup(&keys)).await, Err(OverlayError::Ended)));
    let (overlay, job) = start().await;
    until(&job, "sink.written.rows", 1).await;
    assert_eq!(
        [look_up(&overlay, 1, 1).await, look_up(&overlay, 1, 2).await],
        [Some(body("new")), None]
    );
    feed.end();
    scratch.wait(job).await.unwrap();
    assert_eq!(scratch.column("blob").await, [body("new")]);
}

#[tokio::test(flavor = "multi_thread")]
async fn seeded_changes_match_a_model_through_freezes_faults_and_rescaling() {
    let origin = Arc::new(Origin::start().unwrap());
    let points = [&STEPS[..], &["lifecycle.frozen", "lifecycle.retired"]].concat();
    let one_seed = async |seed| {
        let (mut scratch, mut random) =
            (Scratch::with_origin(origin.clone()), Rng::with_seed(seed));
        let (has_key, clock, mut model) = (seed % 3 > 0, Clock::default(), BTreeMap::new());
        let mut batches = Vec::new();
        for number in 0..12 {
            let names: Vec<_> = (0..4).map(|row| format!("{number}-{row}")).collect();
            let rows = names.iter().zip(4 * number..).map(|(name, unique)| {
                let (day, id) = (random.u64(1..5), if has_key { random.u64(..3) } else { unique });
                let kind = if has_key && random.u8(..4) == 0 { "-D" } else { "+I" };
                model.insert(
                    (format!("197001{day:02}"), id.to_string()),
                    (kind == "+I").then(|| body(name)),
                );
                (day, id, kind, if random.u8(..6) == 0 { Slow } else { Good }, name.as_str())
            });
            batches.insert(0, changes(&scratch, &rows.collect::<Vec<_>>()));
        }
        let feed_more = |feed: &Feed, random: &mut Rng| {
            // Mostly forwards, and sometimes back.
            clock.set(((12 - batches.len() as u64) * DAY / 2).saturating_sub(random.u64(..DAY)));
            batches.pop().map(|rows| feed.push(rows)).is_some()
        };
        let sink = |scratch: &Scratch| {
            let appends = scratch
                .sink()
                .fetch("url", "blob")
                .partition_by(["day"])
                .retention(clock.retention());
            let sink = if has_key { upserts(scratch, &clock) } else { appends };
            sink.open_writers(1).table_option("target-file-row-num", "3")
        };
        run_disturbed(&mut scratch, &mut random, &points, sink, feed_more).await;
        let key =
            |row: &crate::support::Row| (row["day"].text().to_owned(), row["id"].text().to_owned());
        let mut found: Vec<_> =
            scratch.rows().await.iter().map(|row| (key(row), row["blob"].clone())).collect();
        found.sort();
        let expected: Vec<_> =
            model.into_iter().filter_map(|(key, value)| Some((key, value?))).collect();
        assert_eq!(found, expected, "seed {seed}");
    };
    futures::stream::iter(seeds()).for_each_concurrent(4, one_seed).await;
}
