//! The BLOB sink on good days: what it stores, in which files, and which tables it refuses.

use std::sync::{Arc, Mutex};

use blobflow::arrow::array::{BinaryArray, Float64Array, StringArray, UInt32Array};
use blobflow::blob::Descriptor;
use blobflow::prelude::*;
use blobflow::sink::{Detail, Staging};
use blobflow::testing::Behaviour::{Held, NotFound, Ok as Good, Ranged};
use blobflow::testing::Origin;
use sha2::{Digest, Sha256};

use crate::support::{Cell, Feed, Scratch, batch, checkpoint_until, in_time, text};

#[tokio::test(flavor = "multi_thread")]
async fn sizes_around_the_spill_threshold_arrive_whole_with_one_request_each() {
    let objects = [0, 1, 4095, 4096, 4097, 300_000, 33 << 20, 7].map(|size| (Good, size));
    for staging in [Staging::Staged, Staging::Direct] {
        let scratch = Scratch::new();
        for _rerun in 0..2 {
            let job = scratch.job().build();
            job.source("rows", Iter::new([scratch.urls(&objects)]))
                .route("spread", Router::spread_rows(), 3)
                .sink("sink", scratch.sink().fetch("url", "blob").staging(staging));
            let job = job.start().await.unwrap();
            let metrics = job.metrics().clone();
            assert_eq!(scratch.wait(job).await.unwrap(), Outcome::Finished);
            assert_eq!(metrics.counter("sink.snapshot").get(), 1);
            assert!(staging == Staging::Staged || metrics.counter("sink.fetch.spills").get() == 0);
        }
        scratch.assert_whole(&objects).await;
        assert_eq!(scratch.origin.requests(), objects.len() as u64);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn empty_input_creates_the_table_and_no_snapshot() {
    let scratch = Scratch::new();
    let sink = scratch.sink().fetch("url", "blob").input_schema(scratch.urls(&[]).schema());
    assert_eq!(scratch.ingest(&[], sink).await.unwrap(), Outcome::Finished);
    assert_eq!((scratch.files("schema-0").len(), scratch.files("snapshot-1").len()), (1, 0));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_null_or_blank_url_is_null_and_no_failure() {
    let scratch = Scratch::new();
    let padded = format!(" {} ", scratch.origin.url(Good, 5, "a"));
    let urls = StringArray::from(vec![None, Some(""), Some(" \t"), Some(&padded)]);
    let rows = batch([("id", text(0..4)), ("url", Arc::new(urls))]);
    scratch.ingest(&[rows], scratch.sink().fetch("url", "blob")).await.unwrap();
    assert_eq!(
        scratch.column("blob").await,
        [Cell::Null, Cell::Null, Cell::Null, Cell::body("a", 5)]
    );
    assert_eq!(scratch.column("blob_error").await, vec![Cell::Null; 4]);
}

#[tokio::test(flavor = "multi_thread")]
async fn files_roll_at_the_tables_target_sizes() {
    let (scratch, objects) = (Scratch::new(), [(Good, 1000); 60]);
    let sink = scratch.sink().fetch("url", "blob").table_option("blob.target-file-size", "4kb");
    let sink = sink.table_option("target-file-row-num", "15");
    scratch.ingest(&[scratch.urls(&objects)], sink).await.unwrap();
    scratch.assert_whole(&objects).await;
    // Five records pass 4 KiB, and each of the two tasks has 30 rows.
    assert_eq!((scratch.files(".parquet").len(), scratch.files(".blob").len()), (4, 12));
}

#[tokio::test(flavor = "multi_thread")]
async fn stalled_fetches_hold_back_neither_checkpoints_nor_the_end_of_other_rows() {
    let scratch = Scratch::new();
    let objects: Vec<_> = (0..40).map(|n| (if n < 4 { Held } else { Good }, 9000)).collect();
    let job = scratch
        .start(&Feed::of(&[scratch.urls(&objects)]), scratch.sink().fetch("url", "blob"), 2)
        .await;
    checkpoint_until(&job, "sink.committed.rows", 36).await;
    assert_eq!(scratch.rows().await.len(), 36);
    scratch.origin.release();
    assert_eq!(scratch.wait(job).await.unwrap(), Outcome::Finished);
    scratch.assert_whole(&objects).await;
    assert_eq!(scratch.origin.requests(), 40);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_barrier_passes_a_full_sink_and_its_rows_resume_at_another_parallelism() {
    let (scratch, objects) = (Scratch::new(), [(Held, 30); 400]);
    let rows = scratch.urls(&objects);
    let feed = Feed::of(&(0..100).map(|n| rows.slice(n * 4, 4)).collect::<Vec<_>>());
    let narrow = scratch.fetcher().concurrency(2).build().unwrap();
    let job = scratch.start(&feed, scratch.sink().fetcher(narrow).fetch("url", "blob"), 2).await;
    in_time(scratch.origin.stalled()).await;
    checkpoint_until(&job, "rows.records", 8).await;
    job.stop();
    let read = job.metrics().counter("rows.records");
    assert_eq!(scratch.wait(job).await.unwrap(), Outcome::Stopped);
    assert!(read.get() < 20, "no backpressure: {} batches were read", read.get());
    scratch.origin.release();
    scratch.wait(scratch.start(&feed, scratch.sink().fetch("url", "blob"), 3).await).await.unwrap();
    scratch.assert_whole(&objects).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn inline_bytes_are_stored_verbatim_and_never_staged() {
    let scratch = Scratch::new();
    scratch.faults.fail_nth("stage.create", 1);
    let lookalike = Descriptor::new(scratch.origin.url(Good, 9, "x"), 0, None).to_bytes();
    let values = [lookalike, Origin::body("large", 3 << 20), Vec::new()];
    let rows =
        batch([("id", text(0..3)), ("blob", Arc::new(BinaryArray::from_iter_values(&values)))]);
    scratch.ingest(&[rows], scratch.sink().inline("blob", "blob")).await.unwrap();
    assert_eq!(scratch.column("blob").await, values.map(Cell::Bytes));
    assert_eq!(scratch.origin.requests(), 0);
}

#[tokio::test(flavor = "multi_thread")]
async fn descriptors_are_copied_or_kept_as_the_table_says() {
    let scratch = Scratch::new();
    let file = scratch.write("files/pack", "0123456789");
    let local = Descriptor::new(file.to_str().unwrap(), 2, Some(3)).to_bytes();
    let version_1 = [&[1], &local[9..]].concat();
    let remote = Descriptor::new(scratch.origin.url(Ranged, 100, "r"), 90, None).to_bytes();
    let too_long = Descriptor::new(file.to_str().unwrap(), 8, Some(3)).to_bytes();
    let sources = BinaryArray::from_iter_values([&local, &version_1, &remote, &too_long, &vec![9]]);
    let kept = BinaryArray::from_iter_values([&local; 5]);
    let rows = batch([("id", text(0..5)), ("from", Arc::new(sources)), ("kept", Arc::new(kept))]);
    let fetcher = scratch.fetcher().allow_files(scratch.path("files")).build().unwrap();
    let sink = scratch.sink().fetcher(fetcher).null_on_fetch_failure(true);
    let sink = sink
        .fetch("from", "blob")
        .fetch("kept", "kept")
        .table_option("blob-descriptor-field", "kept");
    scratch.ingest(&[rows], sink).await.unwrap();

    let (digits, tail) =
        (Cell::Bytes(b"234".into()), Cell::Bytes(Origin::body_range("r", 90..100)));
    assert_eq!(
        scratch.column("blob").await,
        [digits.clone(), digits, tail, Cell::Null, Cell::Null]
    );
    let errors = scratch.column("blob_error").await;
    assert!(errors[3].text().starts_with("body") && errors[4].text().starts_with("invalid_uri"));
    std::fs::write(file, "__new_____").unwrap();
    assert_eq!(scratch.column("kept").await, vec![Cell::Bytes(b"new".into()); 5]);
}

#[tokio::test(flavor = "multi_thread")]
async fn the_consumer_gets_a_readable_descriptor_for_each_element() {
    let (scratch, seen) = (Scratch::new(), Arc::new(Mutex::new(Vec::new())));
    let bodies = seen.clone();
    let sink =
        scratch.sink().fetch("url", "blob").null_on_missing(true).on_written(move |column, at| {
            let bytes = std::fs::read(at.uri())?[at.offset() as usize..]
                [..at.length().unwrap() as usize]
                .to_vec();
            bodies.lock().unwrap().push((column.to_owned(), Cell::Bytes(bytes)));
            Ok(())
        });
    scratch
        .ingest(&[scratch.urls(&[(Good, 10), (NotFound, 1), (Good, 9000)])], sink)
        .await
        .unwrap();
    let mut expected =
        [Cell::body(0, 10), Cell::body(2, 9000)].map(|body| ("blob".to_owned(), body));
    expected.sort();
    seen.lock().unwrap().sort();
    assert_eq!(*seen.lock().unwrap(), expected);
}

#[tokio::test(flavor = "multi_thread")]
async fn details_are_recorded_and_hashes_verified() {
    let scratch = Scratch::new();
    let digest = |name| format!("{:x}", Sha256::digest(Origin::body(name, 5000)));
    let urls = scratch.urls(&[(Good, 5000); 3]).column(1).clone();
    let hashes = text([digest("0").to_uppercase(), digest("other"), String::new()]);
    let rows = batch([("id", text(0..3)), ("url", urls), ("hash", hashes)]);
    let sink =
        scratch.sink().fetch("url", "blob").verify_hash("blob", "hash").null_on_fetch_failure(true);
    scratch.ingest(&[rows], sink.detail(Detail::Size).detail(Detail::Sha256)).await.unwrap();
    assert_eq!(scratch.column("blob_size").await, ["5000".into(), Cell::Null, "5000".into()]);
    assert_eq!(
        scratch.column("blob_sha256").await,
        [Cell::Text(digest("0")), Cell::Null, Cell::Text(digest("2"))]
    );
    assert!(scratch.column("blob_error").await[1].text().starts_with("hash_mismatch"));
}

#[tokio::test(flavor = "multi_thread")]
async fn input_is_matched_by_name_and_a_misfit_is_refused_before_any_fetch() {
    let scratch = Scratch::new();
    let url = || text([scratch.origin.url(Good, 5, "a")]);
    let write = async |job: &str, rows: RecordBatch, target: &str| {
        let job = Job::builder(scratch.path(job)).build();
        job.source("rows", Iter::new([rows])).sink("sink", scratch.sink().fetch("url", target));
        scratch.wait(job.start().await.unwrap()).await
    };
    let unsigned = Arc::new(UInt32Array::from(vec![u32::MAX]));
    write("a", batch([("id", unsigned), ("url", url()), ("note", text(["n"]))]), "blob")
        .await
        .unwrap();
    write("b", batch([("URL", url()), ("Id", text(["007"]))]), "blob").await.unwrap();
    assert_eq!(scratch.column("id").await, ["7".into(), "4294967295".into()]);
    assert_eq!(scratch.column("note").await, [Cell::Null, "n".into()]);

    let misfits = [
        (batch([("url", url()), ("extra", text([1]))]), "blob", "`extra`"),
        (batch([("url", url()), ("id", text(["seven"]))]), "blob", "`id`"),
        (batch([("url", url()), ("id", Arc::new(Float64Array::from(vec![1.5])))]), "blob", "`id`"),
        (batch([("url", url()), ("blob_error", text(["x"]))]), "blob", "`blob_error`"),
        (batch([("link", url())]), "blob", "`url`"),
        (batch([("url", url())]), "image", "`image`"),
        (batch([("url", url())]), "note", "`note`"),
    ];
    for (rows, target, column) in misfits {
        let error = write("c", rows, target).await.unwrap_err().to_string();
        assert!(error.contains(&format!("column {column} does not fit")), "{error}");
    }
    assert_eq!(scratch.origin.requests(), 2);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_refused_job_leaves_no_table_behind() {
    let scratch = Scratch::new();
    let sink =
        scratch.sink().fetch("url", "blob").staging(Staging::Direct).null_on_fetch_failure(true);
    let error = scratch.ingest(&[scratch.urls(&[(Good, 1)])], sink).await.unwrap_err();
    assert!(error.to_string().contains("direct staging"), "{error}");
    assert!(scratch.files("").is_empty());
}

#[tokio::test(flavor = "multi_thread")]
async fn the_fetch_operator_feeds_a_transform_and_survives_a_stop() {
    let scratch = Scratch::new();
    let objects = [(Good, 10), (Held, 9000), (NotFound, 1), (Good, 9000)];
    let (feed, order) = (Feed::of(&[scratch.urls(&objects)]), Arc::new(Mutex::new(Vec::new())));
    let start = async || {
        let fetch = Fetch::new(scratch.fetcher().build().unwrap()).column("url", "blob");
        let (fetch, order) =
            (fetch.nulls(NullPolicy::new(true, false)).keep_order(true), order.clone());
        let job = scratch.job().build();
        let rows = job.source("rows", feed.source()).apply("fetch", move || fetch.operator()).map(
            move |rows| {
                order
                    .lock()
                    .unwrap()
                    .extend((0..rows.num_rows()).map(|row| Cell::of(rows.column(0), row)));
                rows
            },
        );
        rows.sink("sink", scratch.sink().inline("blob", "blob"));
        job.start().await.unwrap()
    };
    let job = start().await;
    in_time(scratch.origin.stalled()).await;
    checkpoint_until(&job, "sink.committed.rows", 1).await;
    job.stop();
    assert_eq!(scratch.wait(job).await.unwrap(), Outcome::Stopped);
    scratch.origin.release();
    scratch.wait(start().await).await.unwrap();
    assert_eq!(*order.lock().unwrap(), ["0", "1", "2", "3"].map(Cell::from));
    let bodies = [Cell::body(0, 10), Cell::body(1, 9000), Cell::Null, Cell::body(3, 9000)];
    assert_eq!(scratch.column("blob").await, bodies);
    assert!(scratch.column("blob_error").await[2].text().starts_with("not_found"));
}

/// 110 commits of one row each, into seven partitions.
pub async fn after_many_commits() -> Scratch {
    let (scratch, feed) = (Scratch::new(), Feed::default());
    let job =
        scratch.start(&feed, scratch.sink().fetch("url", "blob").partition_by(["day"]), 1).await;
    for id in 0..110 {
        let url = scratch.origin.url(Good, 9, &id.to_string());
        feed.push(batch([("id", text([id])), ("day", text([id % 7])), ("url", text([url]))]));
        checkpoint_until(&job, "sink.committed.rows", id + 1).await;
    }
    feed.end();
    scratch.wait(job).await.unwrap();
    scratch
}

#[tokio::test(flavor = "multi_thread")]
async fn merged_manifests_hold_every_row_without_the_small_ones() {
    let scratch = after_many_commits().await;
    let mut manifests =
        crate::support::files_in(format!("{}/manifest", scratch.table().location()));
    manifests.retain(|path| !path.to_string_lossy().contains("manifest-list"));
    manifests.sort_by_key(|path| path.metadata().unwrap().modified().unwrap());
    // What expiring the snapshots before the merges would do.
    manifests[..90].iter().for_each(|path| std::fs::remove_file(path).unwrap());
    scratch.assert_whole(&[(Good, 9); 110]).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_value_that_would_be_rounded_is_refused() {
    use blobflow::arrow::array::{ArrayRef, Int64Array, new_null_array};
    use blobflow::arrow::schema::{DataType, TimeUnit};
    let integer = |value: i64| Arc::new(Int64Array::from(vec![value])) as ArrayRef;
    let millis = DataType::Timestamp(TimeUnit::Millisecond, None);
    let cases = [
        (DataType::Decimal128(9, 2), text(["1.230"]), text(["1.239"])),
        (millis, text(["2024-01-01 00:00:00.123"]), text(["2024-01-01 00:00:00.123456"])),
        (DataType::Float64, integer(1 << 53), integer((1 << 53) + 1)),
    ];
    for (stored, exact, rounded) in cases {
        let scratch = Scratch::new();
        let mut batches = vec![];
        for value in [new_null_array(&stored, 1), exact, rounded] {
            batches.push(batch([("url", text([""])), ("value", value)]));
            let ending = scratch.ingest(&batches, scratch.sink().fetch("url", "blob")).await;
            let refusal = ending.err().map(|error| error.to_string().contains("would be rounded"));
            assert_eq!(refusal, (batches.len() == 3).then_some(true), "{stored}");
        }
    }
}
