//! Dead links, local faults and interrupts, in every layout, in memory and spilled.

use std::io;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use blobflow::arrow::array::ArrayRef;
use blobflow::arrow::array::builder::{ListBuilder, MapBuilder, StringBuilder};
use blobflow::blob::Layout;
use blobflow::fetch::{ByteRange, ByteStream, FetchError, Opener, StreamError};
use blobflow::prelude::*;
use blobflow::runtime::{CancellationToken, JobError};
use blobflow::sink::Staging;
use blobflow::testing::Behaviour::{
    CutAlways, CutOnce, CutStrongEtag, Forbidden, Held, NotFound, Ok as Good,
};
use blobflow::testing::{Behaviour, Expected};
use bytes::Bytes;
use tokio::sync::watch;

use crate::support::{
    Cell, Feed, Scratch, batch, checkpoint_until, eventually, files_in, in_time, text, until,
};

const LAYOUTS: [Layout; 3] = [Layout::Scalar, Layout::Array, Layout::Map];
/// Below and above the test fetcher's spill threshold.
const SIZES: [u64; 2] = [2000, 90_000];

/// Three rows of a scalar column, or one row of a collection.
pub fn in_layout(layout: Layout, urls: &[String]) -> ArrayRef {
    let mut list = ListBuilder::new(StringBuilder::new());
    let mut map = MapBuilder::new(None, StringBuilder::new(), StringBuilder::new());
    for (n, url) in urls.iter().enumerate() {
        list.values().append_value(url);
        map.keys().append_value(format!("k{n}"));
        map.values().append_value(url);
    }
    list.append(true);
    map.append(true).unwrap();
    match layout {
        Layout::Scalar => text(urls),
        Layout::Array => Arc::new(list.finish()),
        _ => Arc::new(map.finish()),
    }
}

fn between_good(scratch: &Scratch, layout: Layout, middle: String, size: u64) -> RecordBatch {
    let good = |name| scratch.origin.url(Good, size, name);
    let urls = in_layout(layout, &[good("first"), middle, good("last")]);
    batch([("id", text(0..urls.len())), ("url", urls)])
}

/// The table's elements in order, and its error texts.
async fn elements(scratch: &Scratch) -> (Vec<Cell>, Vec<String>) {
    let flat = |cell| match cell {
        Cell::List(elements) => elements,
        Cell::Map(entries) => entries.into_iter().map(|(_, value)| value).collect(),
        scalar => vec![scalar],
    };
    let errors = scratch.column("blob_error").await.into_iter().filter(|it| *it != Cell::Null);
    let elements = scratch.column("blob").await.into_iter().flat_map(flat).collect();
    (elements, errors.map(|error| error.text().to_owned()).collect())
}

fn lenient(scratch: &Scratch) -> BlobSink {
    scratch.sink().fetch("url", "blob").null_on_missing(true).null_on_fetch_failure(true)
}

fn cases() -> impl Iterator<Item = (Layout, u64)> {
    LAYOUTS.into_iter().flat_map(|layout| SIZES.map(|size| (layout, size)))
}

#[tokio::test(flavor = "multi_thread")]
async fn every_behaviour_gives_the_whole_object_or_null_and_spares_its_neighbours() {
    let check = async |(layout, size)| {
        let scratch = Scratch::new();
        let kinds: Vec<_> = Behaviour::ALL.iter().filter(|it| **it != Held).collect();
        let rows = kinds.iter().enumerate().map(|(n, kind)| {
            let good = |name| scratch.origin.url(Good, size, name);
            let urls = [good("first"), scratch.origin.url(**kind, size, "middle"), good("last")];
            let urls = in_layout(layout, &urls);
            batch([("id", text(n * 3..n * 3 + urls.len())), ("url", urls)])
        });
        let fetcher = scratch.fetcher().timeout(Duration::from_secs(10)).build().unwrap();
        scratch
            .ingest(&rows.collect::<Vec<_>>(), lenient(&scratch).fetcher(fetcher))
            .await
            .unwrap();

        let (found, errors) = elements(&scratch).await;
        assert_eq!(found.len(), 3 * kinds.len());
        for (kind, found) in kinds.iter().zip(found.chunks(3)) {
            let whole = Cell::body("middle", size);
            let allowed = match kind.expected() {
                Expected::Whole => vec![whole],
                Expected::WholeOrFailed => vec![whole, Cell::Null],
                _ => vec![Cell::Null],
            };
            assert!(allowed.contains(&found[1]), "{kind:?} in {layout:?}/{size}: {found:?}");
            assert_eq!(
                [&found[0], &found[2]],
                [&Cell::body("first", size), &Cell::body("last", size)]
            );
        }
        assert_eq!(errors.len(), found.iter().filter(|it| **it == Cell::Null).count());
    };
    futures::future::join_all(cases().map(check)).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn each_policy_covers_its_own_class_and_the_error_names_the_element() {
    for (layout, size) in cases() {
        for (kind, code) in [(NotFound, "not_found"), (Forbidden, "http_4xx"), (CutAlways, "body")]
        {
            let scratch = Scratch::new();
            let url = scratch.origin.url(kind, size, "middle") + "?token=secret";
            let rows = [between_good(&scratch, layout, url, size)];
            let sink = |covered: bool| {
                let missing = (kind == NotFound) == covered;
                scratch
                    .sink()
                    .fetch("url", "blob")
                    .null_on_missing(missing)
                    .null_on_fetch_failure(!missing)
            };
            let Err(JobError::Task { cause, .. }) = scratch.ingest(&rows, sink(false)).await else {
                panic!("{kind:?} was covered by the other policy")
            };
            assert!(matches!(cause.downcast_ref(), Some(FetchError::Link { .. })), "{cause}");
            assert!(!cause.to_string().contains("secret") && scratch.files(".blob").is_empty());

            scratch.ingest(&rows, sink(true)).await.unwrap();
            let (found, errors) = elements(&scratch).await;
            assert_eq!(found, [Cell::body("first", size), Cell::Null, Cell::body("last", size)]);
            let label =
                ["", "[1] ", "[\"k1\"] "][LAYOUTS.iter().position(|it| *it == layout).unwrap()];
            assert!(errors[0].starts_with(&format!("{label}{code}: ")), "{errors:?}");
            assert!(errors.len() == 1 && !errors[0].contains("secret"));
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn the_tables_options_are_the_default_policies() {
    let scratch = Scratch::new();
    let rows = [scratch.urls(&[(NotFound, 1), (Forbidden, 1)])];
    let sink = || {
        let sink = scratch.sink().fetch("url", "blob");
        let options = ["blob-write-null-on-missing-file", "blob-write-null-on-fetch-failure"];
        options.into_iter().fold(sink, |sink, option| sink.table_option(option, "true"))
    };
    scratch.ingest(&rows, sink().null_on_missing(false)).await.unwrap_err();
    scratch.ingest(&rows, sink()).await.unwrap();
    assert_eq!(scratch.column("blob").await, [Cell::Null, Cell::Null]);
}

#[tokio::test(flavor = "multi_thread")]
async fn several_columns_keep_empty_null_and_failed_apart_and_count_each_element_once() {
    let scratch = Scratch::new();
    let url = |kind, name| scratch.origin.url(kind, 9000, name);
    let lines = [
        serde_json::json!({"id": 0, "one": url(CutOnce, "a"), "many": [url(Good, "b"), null, url(NotFound, "c"), url(Forbidden, "d")], "named": {"x": url(Good, "e")}}),
        serde_json::json!({"id": 1, "one": null, "many": [], "named": {}}),
        serde_json::json!({"id": 2, "one": "nonsense", "many": null, "named": null}),
    ];
    let list = scratch.write("rows.jsonl", lines.map(|line| format!("{line}\n")).concat());
    let sink = scratch.sink().null_on_missing(true).null_on_fetch_failure(true);
    let sink = sink.fetch("one", "blob").fetch("many", "gallery").fetch("named", "views");
    let job = Ingest::new(Files::new(list).require("one"), sink)
        .start(scratch.job().build())
        .await
        .unwrap();
    let metrics = job.metrics().clone();
    scratch.wait(job).await.unwrap();

    let body = |name| Cell::body(name, 9000);
    assert_eq!(scratch.column("blob").await, [body("a"), Cell::Null, Cell::Null]);
    let gallery = Cell::List(vec![body("b"), Cell::Null, Cell::Null, Cell::Null]);
    assert_eq!(scratch.column("gallery").await, [gallery, Cell::List(vec![]), Cell::Null]);
    let views = Cell::Map(vec![("x".into(), body("e"))]);
    assert_eq!(scratch.column("views").await, [views, Cell::Map(vec![]), Cell::Null]);
    let errors = scratch.column("gallery_error").await;
    let starts: Vec<_> =
        errors[0].text().lines().map(|line| line.split(':').next().unwrap()).collect();
    assert_eq!(starts, ["[2] not_found", "[3] http_4xx"]);

    let counts =
        ["total", "success", "bytes", "null_missing", "null_failure", "fatal", "resumes", "spills"];
    let counts = counts.map(|name| metrics.counter(&format!("sink.fetch.{name}")).get());
    assert_eq!(counts, [6, 3, 27_000, 1, 2, 0, 1, 3]);
    let summary = Summary::of(&metrics);
    assert_eq!((summary.rows, summary.bytes, summary.snapshot), (3, 27_000, Some(1)));
    assert_eq!(Vec::from_iter(summary.nulls.keys()), ["http_4xx", "invalid_uri", "not_found"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_local_fault_fails_the_job_and_is_never_null() {
    let stage = ["stage.create", "stage.write", "stage.read", "stage.close", "stage.delete"];
    let output = ["output.create", "output.write", "output.footer", "output.sync"];
    for (layout, size) in cases() {
        for point in stage.iter().filter(|_| size == SIZES[1]).chain(&output) {
            let scratch = Scratch::new();
            let rows =
                [between_good(&scratch, layout, scratch.origin.url(Good, size, "middle"), size)];
            scratch.faults.fail_nth(point, 1);
            let error = scratch.ingest(&rows, lenient(&scratch)).await.unwrap_err().to_string();
            assert!(error.contains(&format!("injected fault at {point}")), "{error}");
            assert_eq!(scratch.rows().await, []);

            scratch.ingest(&rows, lenient(&scratch)).await.unwrap();
            let whole = ["first", "middle", "last"].map(|name| Cell::body(name, size));
            assert_eq!(elements(&scratch).await, (whole.into(), vec![]), "{point}");
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_fault_that_only_an_early_sync_sees_commits_nothing() {
    let (scratch, objects) = (Scratch::new(), [(Good, 33 << 20)]);
    let (last_sync, has_begun) = std::sync::mpsc::channel();
    let has_begun = Mutex::new(has_begun);
    scratch.faults.on("output.sync", move || last_sync.send(()).map_err(io::Error::other));
    // It is still running when the checkpoint's own sync starts.
    scratch.faults.on("output.early_sync", move || {
        has_begun.lock().unwrap().recv().unwrap();
        Err(io::Error::other("lost write"))
    });
    let error = scratch.ingest(&[scratch.urls(&objects)], lenient(&scratch)).await.unwrap_err();
    assert!(error.to_string().contains(".blob: lost write"), "{error}");
    assert_eq!(scratch.rows().await, []);
    assert!(scratch.files(".blob").is_empty());
}

#[tokio::test(flavor = "multi_thread")]
async fn the_consumers_error_and_its_panic_are_fatal() {
    for (layout, panics) in LAYOUTS.into_iter().zip([false, true, false]) {
        let scratch = Scratch::new();
        let rows = [between_good(&scratch, layout, String::new(), 10)];
        let sink = lenient(&scratch).on_written(move |_, _| match panics {
            true => panic!("index is full"),
            false => Err("index is full".into()),
        });
        let error = scratch.ingest(&rows, sink).await.unwrap_err().to_string();
        assert!(error.contains("index is full"), "{error}");
        assert!(scratch.files(".blob").is_empty());
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_cancel_or_a_stop_in_mid_body_stores_no_null_and_the_next_run_completes() {
    for ((layout, size), ending) in
        cases().flat_map(|it| [(it, Outcome::Cancelled), (it, Outcome::Stopped)])
    {
        let scratch = Scratch::new();
        let rows = [between_good(&scratch, layout, scratch.origin.url(Held, size, "middle"), size)];
        let job = scratch.start(&Feed::of(&rows), lenient(&scratch), 2).await;
        in_time(scratch.origin.stalled()).await;
        if ending == Outcome::Stopped {
            job.stop()
        } else {
            job.cancel()
        }
        let metrics = job.metrics().clone();
        assert_eq!(scratch.wait(job).await.unwrap(), ending);
        assert!(!elements(&scratch).await.0.contains(&Cell::Null));
        assert!(ending == Outcome::Stopped || scratch.files(".blob").is_empty());
        assert_eq!(
            metrics.counter("sink.fetch.total").get(),
            metrics.counter("sink.fetch.success").get()
        );

        scratch.origin.release();
        scratch.ingest(&rows, lenient(&scratch)).await.unwrap();
        let whole = ["first", "middle", "last"].map(|name| Cell::body(name, size));
        assert_eq!(elements(&scratch).await.0, whole);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_stop_gives_up_its_fetches_and_their_slots_before_its_checkpoint() {
    let (scratch, feed) = (Scratch::new(), Feed::default());
    let objects = [(Good, 10), (Held, SIZES[1]), (Good, 10)];
    let rows = scratch.urls(&objects);
    let one_slot = scratch.fetcher().concurrency(1).build().unwrap();
    let job = scratch.start(&feed, lenient(&scratch).fetcher(one_slot.clone()), 1).await;
    feed.push(rows.slice(0, 1));
    until(&job, "sink.written.rows", 1).await;
    feed.push(rows.slice(1, 1));
    let spills = || files_in(scratch.path("spill")).len();
    eventually(|| spills() == 1).await;

    // The stop's checkpoint has to wait behind this one.
    let (reached, mut is_reached) = watch::channel(false);
    let (held, go_on) = std::sync::mpsc::channel::<()>();
    let go_on = Mutex::new(go_on);
    scratch.faults.on("checkpoint.before_save", move || {
        reached.send_replace(true);
        let _ = go_on.lock().unwrap().recv();
        Ok(())
    });
    let stop = async {
        in_time(is_reached.wait_for(|reached| *reached)).await.unwrap();
        job.stop();
        feed.push(rows.slice(2, 1));
        eventually(|| spills() == 0).await;
        until(&job, "sink.records", 3).await;
        let neighbour = Scratch::new();
        let sink = lenient(&neighbour).fetcher(one_slot);
        neighbour.ingest(&[neighbour.urls(&objects[..1])], sink).await.unwrap();
        neighbour.assert_whole(&objects[..1]).await;
        drop(held);
    };
    tokio::join!(job.checkpoint(), stop).0.unwrap();
    assert_eq!(scratch.wait(job).await.unwrap(), Outcome::Stopped);
    assert_eq!(scratch.origin.requests(), 2);
    scratch.assert_whole(&objects[..1]).await;

    scratch.origin.release();
    feed.end();
    scratch.wait(scratch.start(&feed, lenient(&scratch), 1).await).await.unwrap();
    scratch.assert_whole(&objects).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_token_that_fires_in_a_failing_spill_ends_the_job_as_cancelled() {
    for layout in LAYOUTS {
        let (scratch, token) = (Scratch::new(), CancellationToken::new());
        let job = scratch.job().cancel_on(token.clone()).build();
        scratch.faults.on("stage.write", move || {
            token.cancel();
            Err(io::ErrorKind::Interrupted.into())
        });
        let rows = between_good(&scratch, layout, String::new(), SIZES[1]);
        job.source("rows", Iter::new([rows])).sink("sink", lenient(&scratch));
        assert_eq!(scratch.wait(job.start().await.unwrap()).await.unwrap(), Outcome::Cancelled);
        assert_eq!(scratch.rows().await, []);
    }
}

/// Serves `own:SIZE/ENDING`: that many bytes, and then the ending.
struct Own;

struct OwnStream(Option<Bytes>, String);

#[async_trait]
impl Opener for Own {
    async fn open(
        &self,
        uri: &str,
        _: Option<ByteRange>,
    ) -> Result<Box<dyn ByteStream>, StreamError> {
        let (size, ending) = uri["own:".len()..].split_once('/').unwrap();
        let Cell::Bytes(bytes) = Cell::body("middle", size.parse().unwrap()) else {
            unreachable!()
        };
        Ok(Box::new(OwnStream(Some(bytes.into()), ending.to_owned())))
    }
}

#[async_trait]
impl ByteStream for OwnStream {
    async fn chunk(&mut self) -> Result<Option<Bytes>, StreamError> {
        match (self.0.take(), self.1.as_str()) {
            (None, "breaks") => Err(StreamError::Failed("the camera is gone".into())),
            (None, "interrupts") => Err(StreamError::Interrupted),
            (bytes, _) => Ok(bytes),
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_users_stream_keeps_failure_interrupt_and_close_apart() {
    for (layout, size) in cases() {
        let run = async |ending: &str, close_fails: bool| {
            let scratch = Scratch::new();
            if close_fails {
                scratch.faults.fail_nth("source.close", 1);
            }
            let rows = [between_good(&scratch, layout, format!("own:{size}/{ending}"), size)];
            let fetcher = scratch.fetcher().scheme("own", Own).build().unwrap();
            let ending = scratch.ingest(&rows, lenient(&scratch).fetcher(fetcher)).await;
            (ending.ok(), elements(&scratch).await.0.get(1).cloned())
        };
        assert_eq!(
            run("ends", false).await,
            (Some(Outcome::Finished), Some(Cell::body("middle", size)))
        );
        assert_eq!(run("breaks", false).await, (Some(Outcome::Finished), Some(Cell::Null)));
        assert_eq!(run("ends", true).await, (None, None));
        assert_eq!(run("interrupts", true).await, (Some(Outcome::Cancelled), None));
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn direct_staging_recovers_cuts_and_fails_on_a_body_that_stays_cut() {
    for (layout, size) in cases() {
        for kind in [CutOnce, CutStrongEtag, NotFound, CutAlways] {
            let scratch = Scratch::new();
            scratch.faults.fail_nth("stage.create", 1);
            let rows =
                [between_good(&scratch, layout, scratch.origin.url(kind, size, "middle"), size)];
            let sink =
                scratch.sink().fetch("url", "blob").null_on_missing(true).staging(Staging::Direct);
            let ending = scratch.ingest(&rows, sink).await;
            if kind == CutAlways {
                let Err(JobError::Task { cause, .. }) = ending else { panic!("{ending:?}") };
                assert!(
                    matches!(cause.downcast_ref(), Some(FetchError::Partial { .. })),
                    "{cause}"
                );
                assert!(scratch.files(".blob").is_empty() && scratch.rows().await.is_empty());
                continue;
            }
            assert_eq!(ending.unwrap(), Outcome::Finished);
            let middle = if kind == NotFound { Cell::Null } else { Cell::body("middle", size) };
            let expected = [Cell::body("first", size), middle, Cell::body("last", size)];
            assert_eq!(elements(&scratch).await.0, expected);
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_direct_body_in_flight_delays_no_checkpoint_and_an_output_fault_is_no_cancel() {
    let (scratch, objects) = (Scratch::new(), [(Good, 10), (Held, 6 << 20), (Good, 10)]);
    let feed = Feed::of(&[scratch.urls(&objects)]);
    let sink = || scratch.sink().fetch("url", "blob").staging(Staging::Direct);
    let job = scratch.start(&feed, sink(), 1).await;
    in_time(scratch.origin.stalled()).await;
    in_time(job.checkpoint()).await.unwrap();
    scratch.faults.fail_nth("output.write", 1);
    scratch.origin.release();
    assert!(scratch.wait(job).await.unwrap_err().to_string().contains("output.write"));
    scratch.wait(scratch.start(&feed, sink(), 1).await).await.unwrap();
    scratch.assert_whole(&objects).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn an_outage_stops_the_job_before_its_nulls_are_committed() {
    let (scratch, feed) = (Scratch::new(), Feed::default());
    let objects: Vec<_> = (0..1500).map(|n| (if n == 0 { Held } else { Forbidden }, 10)).collect();
    let rows = scratch.urls(&objects);
    feed.push(rows.slice(0, 500));
    // So few slots that the failed rows alone would fill the look-ahead.
    let narrow = scratch.fetcher().concurrency(4).build().unwrap();
    let job = scratch.start(&feed, lenient(&scratch).fetcher(narrow), 1).await;
    checkpoint_until(&job, "sink.fetch.held", 450).await;
    job.checkpoint().await.unwrap();
    feed.push(rows.slice(500, 1000));
    let error = scratch.wait(job).await.unwrap_err().to_string();
    assert!(error.contains("`FetcherBuilder::max_failure_ratio`"), "{error}");
    assert!(scratch.rows().await.len() <= 50);

    feed.end();
    scratch.origin.release();
    let patient = scratch.fetcher().max_failure_ratio(1.0).build().unwrap();
    scratch.wait(scratch.start(&feed, lenient(&scratch).fetcher(patient), 1).await).await.unwrap();
    assert_eq!(scratch.rows_by_id().await.len(), 1500);
}

#[tokio::test(flavor = "multi_thread")]
async fn the_fetch_operator_fails_on_a_stage_that_it_cannot_read() {
    let (scratch, seen) = (Scratch::new(), Arc::new(Mutex::new(0)));
    scratch.faults.fail_nth("stage.read", 1);
    let fetch = Fetch::new(scratch.fetcher().build().unwrap()).column("url", "blob");
    let (fetch, job, count) =
        (fetch.nulls(NullPolicy::new(true, true)), scratch.job().build(), seen.clone());
    job.source("rows", Iter::new([scratch.urls(&[(Good, SIZES[1])])]))
        .apply("fetch", move || fetch.operator())
        .for_each(move |_| *count.lock().unwrap() += 1);
    let error = scratch.wait(job.start().await.unwrap()).await.unwrap_err().to_string();
    assert!(error.contains("stage.read") && *seen.lock().unwrap() == 0, "{error}");
}
