//! `blobflow compact`

use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use blobflow::fetch::FetcherBuilder;
use blobflow::inspect::Inspector;
use blobflow::prelude::*;
use blobflow::source::TableSource;
use blobflow::testing::Behaviour::{self, DownOnce, NotFound};
use blobflow::upkeep::{Compact, Compaction};
use blobflow_table::{Rewriter, TableScan, UPKEEP_TAG};
use futures::FutureExt;
use paimon::spec::{CommitKind, DataFileMeta};
use serde_json::json;

use crate::retry::{ingest, report};
use crate::support::{Cell, Feed, Scratch, batch, checkpoint_until, in_time, python, text};

/// A job that commits each batch by itself.
pub struct Writer {
    feed: Feed,
    pub job: JobHandle,
    rows: u64,
}

impl Writer {
    pub async fn start(scratch: &Scratch, sink: BlobSink) -> Self {
        Self::with_fetcher(scratch, sink, scratch.fetcher().retries(0)).await
    }

    pub async fn with_fetcher(scratch: &Scratch, sink: BlobSink, fetcher: FetcherBuilder) -> Self {
        let sink = sink.fetcher(fetcher.build().unwrap());
        let sink = sink.null_on_missing(true).null_on_fetch_failure(true);
        let feed = Feed::default();
        Self { job: scratch.start(&feed, sink.fetch("url", "blob"), 1).await, feed, rows: 0 }
    }

    pub async fn commit(&mut self, rows: RecordBatch) {
        self.rows += rows.num_rows() as u64;
        self.feed.push(rows);
        crate::support::until(&self.job, "sink.written.rows", self.rows).await;
        checkpoint_until(&self.job, "sink.committed.rows", self.rows).await;
    }

    pub async fn finish(self, scratch: &Scratch) {
        self.feed.end();
        assert_eq!(scratch.wait(self.job).await.unwrap(), Outcome::Finished);
    }
}

/// Among them are empty objects, dead links, and links that a retry can fetch.
pub fn urls(scratch: &Scratch, ids: Range<usize>) -> RecordBatch {
    let url = |id: usize| {
        let kind = [DownOnce, NotFound].get(id % 5).copied().unwrap_or(Behaviour::Ok);
        scratch.origin.url(kind, id as u64 % 3 * 500, &id.to_string())
    };
    batch([("id", text(ids.clone())), ("url", text(ids.map(url)))])
}

/// A table of `commits` commits of four rows.
async fn fill(scratch: &Scratch, sink: BlobSink, commits: usize) {
    let mut writer = Writer::start(scratch, sink).await;
    for nth in 0..commits {
        writer.commit(urls(scratch, nth * 4..nth * 4 + 4)).await;
    }
    writer.finish(scratch).await;
}

async fn compact(scratch: &Scratch, blobs: bool) -> Compaction {
    in_time(Compact::new(scratch.table()).blobs(blobs).run(|_, _| {})).await.unwrap()
}

/// The latest snapshot's data files with this ending.
pub async fn live(scratch: &Scratch, ending: &str) -> Vec<DataFileMeta> {
    let scan = TableScan::open(&scratch.table()).await.unwrap();
    let parts = scan.plan_whole(scan.latest().await.unwrap().id).await.unwrap();
    let files = parts.iter().flat_map(|part| part.data_files());
    files.filter(|file| file.file_name.ends_with(ending)).cloned().collect()
}

async fn assert_intact(scratch: &Scratch) {
    let found = Inspector::new(scratch.table()).verify(|_, _| {}).await.unwrap();
    assert_eq!(found.problems, []);
}

fn upkeep_files(scratch: &Scratch) -> usize {
    scratch.files("").iter().filter(|it| it.to_string_lossy().contains(UPKEEP_TAG)).count()
}

#[tokio::test(flavor = "multi_thread")]
async fn small_files_and_a_retrys_layers_become_one_of_each_with_the_same_rows() {
    let scratch = Scratch::new();
    fill(&scratch, scratch.sink(), 8).await;
    assert_eq!(report(&scratch, &["retry"], 0).await["filled"], 7);
    let (rows, plain) = (scratch.rows().await, live(&scratch, ".parquet").await.len());
    let blobs = live(&scratch, ".blob").await.len();
    assert!(plain > 8 && blobs > 8);

    let files = scratch.files("").len();
    let counted = report(&scratch, &["compact", "--blobs", "--dry-run"], 0).await;
    assert_eq!((&counted["files_merged"], scratch.files("").len()), (&json!(plain + blobs), files));

    let (summary, _) = scratch.run(&["compact"], 0).await;
    assert!(summary.contains(&format!("merged {plain} files")), "{summary}");
    assert_eq!((scratch.rows().await, live(&scratch, ".blob").await.len()), (rows.clone(), blobs));

    let done = report(&scratch, &["compact", "--blobs"], 0).await;
    assert_eq!((&done["files_merged"], &done["files_written"]), (&json!(blobs), &json!(1)));
    let ranges: Vec<_> = live(&scratch, "").await.iter().map(|it| it.row_id_range()).collect();
    assert_eq!((scratch.rows().await, ranges), (rows, vec![Some((0, 31)); 2]));
    assert_intact(&scratch).await;

    let again = report(&scratch, &["compact", "--blobs"], 0).await;
    assert_eq!((&again["files_merged"], &again["snapshot"]), (&json!(0), &done["snapshot"]));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_large_blob_file_is_copied_only_if_a_layer_changes_its_rows() {
    let scratch = Scratch::new();
    let mut writer =
        Writer::start(&scratch, scratch.sink().table_option("blob.target-file-size", "8kb")).await;
    for (id, kind) in [(0, Behaviour::Ok), (2, DownOnce), (4, Behaviour::Ok)] {
        let url = |kind, id: usize| scratch.origin.url(kind, 2500, &id.to_string());
        let urls = [url(Behaviour::Ok, id), url(kind, id + 1)];
        writer.commit(batch([("id", text(id..id + 2)), ("url", text(urls))])).await;
    }
    writer.finish(&scratch).await;
    compact(&scratch, false).await;
    // The layer now spans all three files.
    scratch.run(&["retry"], 0).await;
    let done = compact(&scratch, true).await;
    assert!(done.bytes_written < 9000, "{done:?}");
    assert_eq!(live(&scratch, ".blob").await.len(), 3);
    scratch.assert_whole(&[(Behaviour::Ok, 2500); 6]).await;
}

/// Three commits with every layout of BLOB, two partitions, and a retry.
async fn write_every_layout(scratch: &Scratch, flags: &[&str]) {
    for commit in 0..3 {
        let row = |id: usize| {
            let url = |kind, size| scratch.origin.url(kind, size, &format!("{commit}-{id}-{size}"));
            let (good, late) = (url(Behaviour::Ok, 300), url(DownOnce, 200));
            let (one, day) = ([&good, &late][id % 2], ["a", "b"][commit / 2]);
            let many = [&good, &url(NotFound, 1), &url(Behaviour::Ok, 0), &url(DownOnce, 100)];
            let row = json!({"id": id, "day": day, "one": one, "many": many, "named": {"k": good}});
            format!("{row}\n")
        };
        let list = format!("{commit}.jsonl");
        scratch.write(&list, (commit * 3..commit * 3 + 3).map(row).collect::<String>());
        let columns = ["--fetch", "one:a", "--fetch", "many:b", "--fetch", "named:c"];
        ingest(scratch, &[&[&*list], &columns[..], flags].concat()).await;
    }
    if !flags.contains(&"--primary-key") {
        scratch.run(&["retry"], 0).await;
    }
}

const KINDS: [&[&str]; 3] = [
    &[],
    &["--partition-by", "day"],
    &["--partition-by", "day", "--primary-key", "day,id", "--table-option", "bucket=2"],
];

#[tokio::test(flavor = "multi_thread")]
async fn every_layout_survives_in_every_kind_of_table() {
    for flags in KINDS {
        let scratch = Scratch::new();
        write_every_layout(&scratch, flags).await;
        let rows = scratch.rows_by_id().await;
        for blobs in [false, true] {
            assert!(compact(&scratch, blobs).await.files_merged > 0, "{flags:?}");
            assert_eq!(scratch.rows_by_id().await, rows, "{flags:?}");
        }
        assert_intact(&scratch).await;
    }
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs pypaimon"]
async fn pypaimon_reads_the_same_rows_after_each_compaction() {
    for flags in KINDS {
        let scratch = Scratch::new();
        write_every_layout(&scratch, flags).await;
        let read = || python("read_table.py", [scratch.path("warehouse")]);
        let rows = read();
        for blobs in [false, true] {
            compact(&scratch, blobs).await;
            assert_eq!(read(), rows, "{flags:?}");
        }
    }
}

/// Upserts and deletes whose keys span nearly the whole bucket, so that all files overlap.
fn changes(scratch: &Scratch, commit: usize) -> RecordBatch {
    let ids = [commit % 7, 20 + commit % 11, 90 + commit % 3];
    let kinds = ["+I", if commit % 4 == 3 { "-D" } else { "+U" }, "+I"];
    let url = |id| scratch.origin.url(Behaviour::Ok, 40, &format!("{commit}-{id}"));
    batch([("id", text(ids)), ("url", text(ids.map(url))), ("kind", text(kinds))])
}

fn keyed(scratch: &Scratch) -> BlobSink {
    scratch.sink().primary_key(["id"]).row_kind("kind").table_option("bucket", "1")
}

/// The rows as blobflow's own reader gives them.
async fn own_rows(scratch: &Scratch) -> Vec<crate::support::Row> {
    let context = TaskContext::for_test(scratch.path("reader"), Default::default());
    let (mut source, mut rows) = (TableSource::new(scratch.table()), Vec::new());
    source.open(&context, None).await.unwrap();
    while let Some(batches) = source.next().await.unwrap() {
        rows.extend(batches.iter().flat_map(crate::support::rows_of));
    }
    rows.sort_by_key(|row| row["id"].text().parse::<i64>().unwrap());
    rows
}

#[tokio::test(flavor = "multi_thread")]
async fn a_bucket_of_many_files_reads_the_same_before_and_after_and_later_rows_still_win() {
    let scratch = Scratch::new();
    let mut writer = Writer::start(&scratch, keyed(&scratch)).await;
    for commit in 0..70 {
        writer.commit(changes(&scratch, commit)).await;
    }
    let rows = scratch.rows_by_id().await;
    assert_eq!(own_rows(&scratch).await, rows);
    assert_eq!(report(&scratch, &["status"], 0).await["rows"], rows.len());

    let done = compact(&scratch, true).await;
    assert_eq!((done.files_merged, done.files_written), (140, 2));
    let [file] = &live(&scratch, "").await[..] else { panic!("not one file") };
    assert_eq!(
        (file.level, file.row_count, file.delete_row_count),
        (5, rows.len() as i64, Some(0))
    );
    // The old packs are no longer needed.
    for pack in
        scratch.files(".blob").iter().filter(|it| !it.to_string_lossy().contains(UPKEEP_TAG))
    {
        std::fs::remove_file(pack).unwrap();
    }
    assert_eq!(scratch.rows_by_id().await, rows);
    assert_intact(&scratch).await;

    writer.commit(changes(&scratch, 70)).await;
    writer.finish(&scratch).await;
    assert_eq!(scratch.column("blob").await[0], Cell::body("70-0", 40));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_merge_of_the_newest_runs_keeps_their_deletes() {
    let scratch = Scratch::new();
    let mut writer = Writer::start(&scratch, keyed(&scratch)).await;
    let url = scratch.origin.url(Behaviour::Ok, 1, "old");
    writer
        .commit(batch([
            ("id", text(0..100)),
            ("url", text([&url; 100])),
            ("kind", text(["+I"; 100])),
        ]))
        .await;
    writer.commit(changes(&scratch, 0)).await;
    compact(&scratch, false).await;
    for commit in 1..9 {
        writer.commit(changes(&scratch, commit)).await;
    }
    let rows = scratch.rows_by_id().await;
    let done = Compact::new(scratch.table()).tiered(true).run(|_, _| {}).await.unwrap();
    assert_eq!((done.files_merged, rows.len()), (8, 98));
    let mut levels: Vec<_> = live(&scratch, "").await.iter().map(|it| it.level).collect();
    levels.sort();
    assert_eq!((scratch.rows_by_id().await, levels), (rows, vec![4, 5]));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_replacement_stays_out_if_its_rows_were_patched_or_merged_but_not_after_an_append() {
    for rival in ["retry", "compact", "ingest"] {
        let scratch = Scratch::new();
        fill(&scratch, scratch.sink(), 2).await;
        let mut rewriter = Rewriter::open(&scratch.table()).await.unwrap();
        let mut replacement = rewriter.start(&rewriter.plan().await.unwrap()[0]).unwrap();
        rewriter.rewrite_rows(&mut replacement, Ok).await.unwrap();
        assert!(scratch.table().is_being_rewritten().await.unwrap());
        scratch.write("more.csv", "id,url\n99,\n");
        let list = if rival == "ingest" { &["more.csv"][..] } else { &[] };
        scratch.run(&[&[rival], list].concat(), 0).await;

        let (rows, files) = (scratch.rows().await, upkeep_files(&scratch));
        let went_in = rewriter.commit(vec![replacement], CommitKind::COMPACT).await.unwrap();
        assert_eq!(went_in, [rival == "ingest"]);
        assert_eq!(upkeep_files(&scratch), files - usize::from(!went_in[0]));
        assert_eq!(scratch.rows().await, rows, "{rival}");
        rewriter.close().await;
        assert!(!scratch.table().is_being_rewritten().await.unwrap());
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn compactions_beside_a_job_and_each_other_lose_and_repeat_nothing() {
    let (scratch, has_ended) = (Scratch::new(), AtomicBool::new(false));
    let write = async {
        let mut writer = Writer::start(&scratch, scratch.sink()).await;
        for id in 0..40 {
            let url = scratch.origin.url(Behaviour::Ok, 30, &id.to_string());
            writer.commit(batch([("id", text([id])), ("url", text([url]))])).await;
        }
        has_ended.store(true, SeqCst);
    };
    let keep_compacting = async |blobs| {
        crate::support::eventually(|| scratch.in_table("snapshot/snapshot-1").exists()).await;
        let mut merged = 0;
        while !has_ended.load(SeqCst) {
            merged += compact(&scratch, blobs).await.files_merged;
        }
        merged
    };
    let ((), one, other) = tokio::join!(write, keep_compacting(false), keep_compacting(true));
    assert!(one + other > 20);
    scratch.assert_whole(&[(Behaviour::Ok, 30); 40]).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_compaction_that_is_dropped_at_any_point_loses_nothing_and_the_next_finishes() {
    let scratch = Scratch::new();
    fill(&scratch, scratch.sink(), 3).await;
    let (rows, compact) = (scratch.rows().await, Compact::new(scratch.table()).blobs(true));
    let mut drops = 0;
    loop {
        let (mut run, mut polls) = (compact.run(|_, _| {}).boxed(), 0);
        let step = std::future::poll_fn(|context| {
            polls += 1;
            match run.poll_unpin(context) {
                std::task::Poll::Pending if polls > drops * 2 => std::task::Poll::Ready(None),
                polled => polled.map(Some),
            }
        });
        if let Some(ended) = in_time(step).await {
            ended.unwrap();
            break;
        }
        drop(run);
        assert_eq!(scratch.rows().await, rows, "after {polls} polls");
        drops += 1;
    }
    assert!(drops > 5);
    assert_eq!((scratch.rows().await, live(&scratch, "").await.len()), (rows, 2));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_damaged_file_or_a_table_of_another_kind_is_refused_and_nothing_changes() {
    let scratch = Scratch::new();
    fill(&scratch, scratch.sink(), 2).await;
    let (damaged, files) = (&scratch.files(".blob")[0], live(&scratch, "").await);
    std::fs::write(damaged, vec![7; damaged.metadata().unwrap().len() as usize]).unwrap();
    let (_, error) = scratch.run(&["compact", "--blobs"], 1).await;
    assert!(error.contains(&*damaged.to_string_lossy()), "{error}");
    assert_eq!((live(&scratch, "").await, upkeep_files(&scratch)), (files, 0));

    let scratch = Scratch::new();
    let sink = scratch.sink().primary_key(["id"]);
    scratch.ingest(&[batch([("id", text([1]))])], sink).await.unwrap();
    let (table, lookup) = (scratch.table(), [("changelog-producer".into(), "lookup".into())]);
    let missing = |schema: &paimon::spec::TableSchema| {
        let missing = lookup.iter().filter(|(key, _)| !schema.options().contains_key(key)).cloned();
        Ok::<_, blobflow::table::TableError>(
            missing.map(|(key, it)| paimon::spec::SchemaChange::set_option(key, it)).collect(),
        )
    };
    table.alter(table.open().await.unwrap(), missing).await.unwrap();
    let (_, error) = scratch.run(&["compact"], 1).await;
    assert!(error.contains("changelog-producer=lookup"), "{error}");
}
