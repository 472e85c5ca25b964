//! A table read as a stream.

use arrow_array::RecordBatch;
use arrow_array::cast::AsArray;
use blobflow::lookup::ReadError;
use blobflow::runtime::{FailPoints, JobError, JobHandle, Outcome, Source, TaskContext};
use blobflow::source::TableSource;
use blobflow::upkeep::Compact;
use futures::FutureExt;
use tokio::sync::mpsc::UnboundedReceiver;

use crate::lookup_support::*;

fn source(warehouse: &Warehouse) -> TableSource {
    TableSource::new(warehouse.table.clone())
}

/// A run of the one job that follows the table.
struct Follower(JobHandle, UnboundedReceiver<RecordBatch>);

impl Follower {
    async fn start(warehouse: &Warehouse, source: TableSource) -> Self {
        let job = warehouse.job_in("follower");
        let output = collect(job.source("table", source.follow(OFTEN)));
        Self(job.start().await.unwrap(), output)
    }

    /// The batches not taken yet, up to the end of `snapshot`.
    async fn through(&mut self, snapshot: u64) -> Vec<RecordBatch> {
        reach(&self.0, "table.snapshot", snapshot).await;
        std::iter::from_fn(|| self.1.try_recv().ok()).collect()
    }

    async fn stop(self) {
        self.0.stop();
        self.end().await.unwrap();
    }

    async fn end(self) -> Result<Outcome, JobError> {
        patiently(self.0.wait()).await
    }
}

/// Snapshot 1 holds 0..6 tagged `a`, and snapshot 2 adds 4..8 tagged `b`.
async fn check_snapshots_in_both_modes(warehouse: &Warehouse) {
    for as_descriptor in [false, true] {
        let read = async |source: TableSource| {
            let batches = warehouse.read(source.blob_as_descriptor(as_descriptor)).await.unwrap();
            with_bytes(to_rows(&batches), as_descriptor)
        };
        assert_eq!(
            read(source(warehouse)).await,
            [expected(0..6, "a"), expected(4..8, "b")].concat()
        );
        assert_eq!(read(source(warehouse).snapshot(1)).await, expected(0..6, "a"));
    }
    let some =
        warehouse.read(source(warehouse).snapshot(1).columns(["frames", "id"])).await.unwrap();
    let names: Vec<_> = some[0].schema_ref().fields().iter().map(|it| it.name()).collect();
    assert_eq!(names, ["frames", "id"]);
    let only_frames = |row: Row| Row { frames: row.frames, ..unmatched(row.id) };
    assert_eq!(
        to_rows(&some),
        expected(0..6, "a").into_iter().map(only_frames).collect::<Vec<_>>()
    );
    let never = cause(warehouse.read(source(warehouse).snapshot(3)).await);
    assert!(matches!(never, ReadError::Expired { snapshot: 3, .. }));
}

#[tokio::test]
async fn a_snapshot_of_our_table_is_read_in_all_layouts() {
    let warehouse = Warehouse::new();
    warehouse.write(0..6, "a").await;
    warehouse.write(4..8, "b").await;
    check_snapshots_in_both_modes(&warehouse).await;
}

#[tokio::test]
#[ignore = "needs pypaimon"]
async fn a_snapshot_of_pypaimons_table_is_read_in_all_layouts() {
    let warehouse = Warehouse::new();
    warehouse.pypaimon(&["create-append", "write:0:6:a", "write:4:8:b"]);
    check_snapshots_in_both_modes(&warehouse).await;
}

#[tokio::test]
async fn the_tables_option_gives_descriptors() {
    let warehouse = Warehouse::new();
    let sink = inline_all(&warehouse.table).table_option("blob-as-descriptor", "true");
    warehouse.write_with(sink, to_batch(&expected(0..5, "a"))).await;
    let rows = to_rows(&warehouse.read(source(&warehouse)).await.unwrap());
    assert_eq!(with_bytes(rows, true), expected(0..5, "a"));
}

#[tokio::test]
async fn every_position_resumes_exactly_even_as_the_table_grows_and_reads_are_dropped() {
    let warehouse = Warehouse::new();
    let sink = inline_all(&warehouse.table).table_option("read.batch-size", "3");
    warehouse.write_with(sink, to_batch(&expected(0..8, "a"))).await;
    warehouse.write(8..12, "a").await;
    let context = TaskContext::for_test(warehouse.spill_root(), FailPoints::default());
    let (mut position, mut batches) = (None, Vec::new());
    loop {
        let mut source = source(&warehouse);
        source.open(&context, position.clone()).await.unwrap();
        if position.is_none() {
            warehouse.write(12..20, "later").await;
        }
        let next = loop {
            match source.next().now_or_never() {
                Some(next) => break next.unwrap(),
                None => tokio::task::yield_now().await,
            }
        };
        let Some(more) = next else { break };
        batches.extend(more);
        position = Some(source.position());
    }
    assert_eq!(to_rows(&batches), expected(0..12, "a"));
    assert!(batches.len() > 2, "some positions lie inside a file");
}

#[tokio::test]
async fn following_emits_each_new_row_once_across_a_restart() {
    let warehouse = Warehouse::new();
    warehouse.write(0..5, "a").await;
    let mut follower = Follower::start(&warehouse, source(&warehouse)).await;
    assert_eq!(to_rows(&follower.through(1).await), expected(0..5, "a"));
    warehouse.write(5..10, "a").await;
    assert_eq!(to_rows(&follower.through(2).await), expected(5..10, "a"));
    follower.stop().await;

    warehouse.write(10..15, "a").await;
    warehouse.write(15..20, "a").await;
    warehouse.expire_before(3);
    let mut follower = Follower::start(&warehouse, source(&warehouse)).await;
    assert_eq!(to_rows(&follower.through(4).await), expected(10..20, "a"));
}

#[tokio::test]
async fn changes_only_leaves_out_the_starting_snapshot() {
    let warehouse = Warehouse::new();
    warehouse.write(0..5, "a").await;
    warehouse.write(5..10, "a").await;
    let changes = source(&warehouse).snapshot(1).changes_only(true);
    let mut follower = Follower::start(&warehouse, changes).await;
    assert_eq!(to_rows(&follower.through(2).await), expected(5..10, "a"));
}

#[tokio::test]
async fn a_primary_key_table_is_merged_and_then_followed_with_row_kinds() {
    let warehouse = Warehouse::new();
    warehouse.change("+I", 0..6, "a").await;
    warehouse.change("+I", 4..8, "b").await;
    warehouse.change("-D", 0..1, "a").await;
    let merged = sorted([expected(1..4, "a"), expected(4..8, "b")]);
    assert_eq!(sorted([to_rows(&warehouse.read(source(&warehouse)).await.unwrap())]), merged);

    let kinds = |batches: &[RecordBatch]| -> Vec<String> {
        let columns = batches.iter().map(|batch| batch[TableSource::ROW_KIND].as_string::<i32>());
        columns.flatten().map(|kind| kind.unwrap().to_owned()).collect()
    };
    let mut follower = Follower::start(&warehouse, source(&warehouse)).await;
    assert_eq!(kinds(&follower.through(3).await), ["+I"; 7]);
    warehouse.change("+I", 2..3, "c").await;
    warehouse.change("-D", 2..3, "c").await;
    let changes = follower.through(5).await;
    assert_eq!(kinds(&changes), ["+I", "-D"]);
    assert_eq!(to_rows(&changes[..1]), expected(2..3, "c"));
}

#[tokio::test]
async fn an_expired_position_and_a_new_table_are_reported() {
    let warehouse = Warehouse::new();
    warehouse.write(0..1, "a").await;
    let mut follower = Follower::start(&warehouse, source(&warehouse)).await;
    follower.through(1).await;
    follower.stop().await;
    warehouse.write(2..3, "a").await;
    warehouse.write(3..4, "a").await;
    warehouse.expire_before(3);
    let resume = async || cause(Follower::start(&warehouse, source(&warehouse)).await.end().await);
    assert!(matches!(resume().await, ReadError::Expired { snapshot: 2, .. }));

    std::fs::remove_dir_all(warehouse.table.location()).unwrap();
    warehouse.write(0..1, "b").await;
    assert!(matches!(resume().await, ReadError::Replaced(_)));
}

#[tokio::test]
#[ignore = "needs pypaimon"]
async fn pypaimons_rewrites_are_reported_or_skipped_when_asked() {
    for (create, rewrite) in [
        ("create-append", "overwrite:0:1:b"),
        ("create-append", "retag:0:1:b"),
        ("create-append", "delete:0:1:"),
        ("create-plain", "overwrite:0:1:b"),
    ] {
        let warehouse = Warehouse::new();
        warehouse.pypaimon(&[create, "write:0:3:a", rewrite, "write:5:8:c"]);
        let follower = Follower::start(&warehouse, source(&warehouse).snapshot(1)).await;
        let failure = cause(follower.end().await);
        assert!(
            matches!(failure, ReadError::Rewritten { snapshot: 2, .. }),
            "{rewrite}: {failure}"
        );

        let skipping = source(&warehouse).snapshot(1).skip_rewrites(true);
        let mut follower = Follower::start(&warehouse, skipping).await;
        let wanted = sorted([expected(0..3, "a"), expected(5..8, "c")]);
        let wanted = if create == "create-plain" { without_blobs(wanted) } else { wanted };
        assert_eq!(to_rows(&follower.through(3).await), wanted);
        assert_eq!(follower.0.metrics().counter("table.skipped_rewrites").get(), 1);
    }
}

#[tokio::test]
async fn a_follower_goes_on_through_a_compaction_and_emits_nothing_for_it() {
    let warehouse = Warehouse::new();
    warehouse.write(0..3, "a").await;
    warehouse.write(3..6, "a").await;
    let mut follower = Follower::start(&warehouse, source(&warehouse)).await;
    assert_eq!(to_rows(&follower.through(2).await), expected(0..6, "a"));
    let done = Compact::new(warehouse.table.clone()).blobs(true).run(|_, _| {}).await.unwrap();
    assert!(done.files_merged > 0);
    warehouse.write(6..8, "b").await;
    let latest = done.snapshot.unwrap().cast_unsigned() + 1;
    assert_eq!(to_rows(&follower.through(latest).await), expected(6..8, "b"));
    follower.stop().await;
}
