//! Every row exactly once, through faults at each step, stops, cancels and lost state.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use blobflow::prelude::*;
use blobflow::runtime::RestartPolicy;
use blobflow::testing::Behaviour::{self, CutAlways, CutOnce, CutStrongEtag, NotFound, Ok as Good};
use blobflow::testing::{Expected, Origin};
use fastrand::Rng;
use futures::StreamExt;

use crate::pauses::{Lake, Pause};
use crate::support::{Cell, Feed, Scratch, checkpoint_until, in_time, until};

/// From sealing files to after the commit. `table.after_commit` is applied but reported as failed.
pub const STEPS: [&str; 12] = [
    "output.footer",
    "seal.blobs_closed",
    "seal.rows_written",
    "output.sync",
    "seal.synced",
    "checkpoint.before_save",
    "checkpoint.before_publish",
    "checkpoint.after_save",
    "table.before_commit",
    "table.after_commit",
    "commit.after",
    "commit.after_record",
];

/// `BLOBFLOW_SEEDS` asks for more than a quick run's, as a number or as `FIRST..END`.
pub fn seeds() -> std::ops::Range<u64> {
    let text = std::env::var("BLOBFLOW_SEEDS").unwrap_or_else(|_| "24".into());
    let (first, end) = text.split_once("..").unwrap_or(("0", &text));
    first.parse().unwrap()..end.parse().unwrap()
}

#[tokio::test(flavor = "multi_thread")]
async fn a_fault_at_any_step_recovers_to_the_rows_of_an_undisturbed_run() {
    let objects: Vec<_> = (0..12).map(|n| (Good, 700 * n)).collect();
    for (step, is_last) in STEPS.iter().flat_map(|step| [(step, false), (step, true)]) {
        let (scratch, feed) = (Scratch::new(), Feed::default());
        let (rows, sink) = (scratch.urls(&objects), || scratch.sink().fetch("url", "blob"));
        feed.push(rows.slice(0, 4));
        let job = scratch.start(&feed, sink(), 2).await;
        checkpoint_until(&job, "sink.committed.rows", 4).await;
        feed.push(rows.slice(4, 4));
        until(&job, "sink.written.rows", 8).await;
        scratch.faults.fail_nth(step, 1);
        if !is_last {
            job.checkpoint().await.unwrap_err();
        }
        feed.push(rows.slice(8, 4));
        feed.end();
        let error = scratch.wait(job).await.unwrap_err().to_string();
        assert!(error.contains(step), "{error}");

        scratch.wait(scratch.start(&feed, sink(), 3).await).await.unwrap();
        scratch.assert_whole(&objects).await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_restart_policy_carries_the_sink_over_an_uncertain_commit() {
    let (scratch, objects) = (Scratch::new(), [(Good, 100); 10]);
    scratch.faults.fail_nth("table.after_commit", 1);
    let job = scratch
        .job()
        .restart(RestartPolicy::up_to(1).backoff(Duration::ZERO, Duration::ZERO))
        .build();
    let sink = scratch.sink().fetch("url", "blob");
    job.source("rows", Iter::new([scratch.urls(&objects)]))
        .route("spread", Router::spread_rows(), 2)
        .sink("sink", sink);
    assert_eq!(scratch.wait(job.start().await.unwrap()).await.unwrap(), Outcome::Finished);
    scratch.assert_whole(&objects).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn state_that_is_lost_or_old_or_of_a_dropped_table_is_refused() {
    let (scratch, feed) = (Scratch::new(), Feed::default());
    let (rows, sink) = (scratch.urls(&[(Good, 5); 2]), || scratch.sink().fetch("url", "blob"));
    let (state, old) = (scratch.path("state"), scratch.path("old"));
    feed.push(rows.slice(0, 1));
    let job = scratch.start(&feed, sink(), 1).await;
    checkpoint_until(&job, "sink.committed.rows", 1).await;
    std::fs::create_dir(&old).unwrap();
    for file in crate::support::files_in(&state) {
        std::fs::copy(&file, old.join(file.file_name().unwrap())).unwrap();
    }
    feed.push(rows.slice(1, 1));
    feed.end();
    scratch.wait(job).await.unwrap();

    let refusal =
        async || scratch.wait(scratch.start(&feed, sink(), 1).await).await.unwrap_err().to_string();
    std::fs::rename(&state, scratch.path("current")).unwrap();
    assert!(refusal().await.contains("would repeat rows"));
    std::fs::remove_dir_all(&state).unwrap();
    std::fs::rename(&old, &state).unwrap();
    assert!(refusal().await.contains("would repeat rows"));
    assert_eq!(scratch.rows_by_id().await.len(), 2);

    std::fs::remove_dir_all(&state).unwrap();
    std::fs::rename(scratch.path("current"), &state).unwrap();
    std::fs::remove_dir_all(scratch.table().location()).unwrap();
    assert!(refusal().await.contains("would skip rows"));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_finished_job_commits_nothing_again_after_its_snapshots_expired() {
    let (scratch, objects) = (Scratch::new(), [(Good, 5); 2]);
    let (rows, sink) = (scratch.urls(&objects), || scratch.sink().fetch("url", "blob"));
    scratch.ingest(&[rows.slice(0, 1)], sink()).await.unwrap();
    let other = Job::builder(scratch.path("other")).build();
    other.source("rows", Iter::new([rows.slice(1, 1)])).sink("sink", sink());
    scratch.wait(other.start().await.unwrap()).await.unwrap();
    std::fs::remove_file(&scratch.files("snapshot-1")[0]).unwrap();
    scratch.ingest(&[rows.slice(0, 1)], sink()).await.unwrap();
    scratch.assert_whole(&objects).await;
}

/// Makes up to a few runs that each end by a fault, a stop or a cancel, and then one that finishes.
/// Some pause, and another run starts meanwhile. `feed_more` gives false once it has nothing left.
pub async fn run_disturbed(
    scratch: &mut Scratch,
    random: &mut Rng,
    points: &[&str],
    sink: impl Fn(&Scratch) -> BlobSink,
    feed_more: impl FnMut(&Feed, &mut Rng) -> bool,
) {
    let (feed, feed_more) = (Feed::default(), Mutex::new(feed_more));
    let run = async |process: &Scratch, mut random: Rng, overlaps: bool| {
        let job = process.job().build();
        job.source("rows", feed.source())
            .route("spread", Router::spread_rows(), random.usize(1..4))
            .sink("sink", sink(process));
        let ending = async {
            let job = job.start().await?;
            for _ in 0..random.usize(1..5) {
                feed_more.lock().unwrap()(&feed, &mut random);
                for _ in 0..random.usize(..3) {
                    // It fails once the injected fault has ended the job.
                    let _ = job.checkpoint().await;
                }
            }
            if random.bool() {
                job.stop()
            } else {
                job.cancel()
            }
            job.wait().await
        };
        if let Err(error) = in_time(ending).await.map_err(|error| error.to_string()) {
            let is_refusal = overlaps && error.contains("run of this job");
            assert!(is_refusal || error.contains("injected fault"), "{error}");
        }
    };
    for _ in 0..random.usize(1..5) {
        let (point, at_request) = (random.choice(points).unwrap(), random.bool());
        if random.u8(..3) < if scratch.remote.is_some() { 2 } else { 1 } {
            let at_request = at_request && scratch.remote.is_some();
            let most = if at_request { 1 << random.u8(3..8) } else { 3 };
            let pause = Pause::after(random.u32(..most));
            let process = scratch.paused(1, &pause, if at_request { |_| true } else { |_| false });
            (!at_request).then(|| pause.at(&process.faults, point));
            let rival = scratch.process();
            let rival = run(&rival, random.fork(), true);
            pause.around(run(&process, random.fork(), true), rival).await;
        } else {
            let process = scratch.process();
            random.bool().then(|| process.faults.fail_nth(point, random.u64(1..4)));
            run(&process, random.fork(), false).await;
        }
        scratch.assert_no_spill();
    }
    while feed_more.lock().unwrap()(&feed, random) {}
    feed.end();
    let job = scratch.start(&feed, sink(scratch), random.usize(1..4)).await;
    in_time(async { while job.checkpoint().await.is_ok() {} }).await;
    assert_eq!(scratch.wait(job).await.unwrap(), Outcome::Finished);
}

#[tokio::test(flavor = "multi_thread")]
async fn seeded_faults_pauses_stops_and_crashes_lose_and_repeat_nothing() {
    let (origin, lake) = (Arc::new(Origin::start().unwrap()), Lake::start());
    let more = ["stage.create", "stage.write", "stage.read", "stage.close", "stage.delete"];
    let points = [&STEPS[..], &more, &["source.close", "output.create", "output.write"]].concat();
    let kinds = [Good, Good, Good, CutOnce, CutStrongEtag, CutAlways, NotFound, Behaviour::Gzipped];
    let one_seed = async |seed| {
        let (mut scratch, mut random) =
            (Scratch::with_origin(origin.clone()), Rng::with_seed(seed));
        // With its state in a bucket, a second run takes the job over.
        scratch.remote = lake.folder(seed.is_multiple_of(16)).filter(|_| seed.is_multiple_of(4));
        let objects: Vec<_> =
            (0..40).map(|_| (random.choice(kinds).unwrap(), random.u64(1000..9000))).collect();
        let (rows, mut fed) = (scratch.urls(&objects), 0);
        let feed_more = |feed: &Feed, random: &mut Rng| {
            let count = random.usize(1..8).min(objects.len() - fed);
            feed.push(rows.slice(fed, count));
            fed += count;
            count > 0
        };
        let sink = |scratch: &Scratch| {
            let sink =
                scratch.sink().fetch("url", "blob").table_option("blob.target-file-size", "12kb");
            sink.null_on_missing(true).null_on_fetch_failure(true)
        };
        run_disturbed(&mut scratch, &mut random, &points, sink, feed_more).await;
        let expected = objects.iter().enumerate().map(|(n, (kind, size))| match kind.expected() {
            Expected::Whole => Cell::body(n, *size),
            _ => Cell::Null,
        });
        assert_eq!(scratch.column("blob").await, expected.collect::<Vec<_>>(), "seed {seed}");
    };
    futures::stream::iter(seeds()).for_each_concurrent(4, one_seed).await;
}
