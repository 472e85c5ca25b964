//! How a lookup join's cache loads, follows the table and comes back after a kill.

use std::fs::{self, File};
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use blobflow::lookup::{LookupJoin, Resolver};
use blobflow::runtime::{FailPoints, Job, Outcome};
use blobflow::source::TableSource;
use blobflow::table::Table;
use blobflow::upkeep::Compact;
use rustix::process::{Signal, getpid, kill_process};

use crate::lookup_support::*;

async fn start(warehouse: &Warehouse, as_descriptor: bool) -> LiveJoin {
    let join = LookupJoin::left(warehouse.table.clone()).blob_as_descriptor(as_descriptor);
    LiveJoin::start(warehouse.job(), join).await
}

#[tokio::test]
async fn a_refresh_never_opens_an_old_file() {
    for as_descriptor in [false, true] {
        let warehouse = Warehouse::new();
        warehouse.write(0..3, "a").await;
        let mut live = start(&warehouse, as_descriptor).await;
        let first = sorted([expected(0..3, "a"), vec![unmatched(3)]]);
        assert_eq!(with_bytes(live.probe_at(1, 0..4).await, as_descriptor), first);

        warehouse.files("parquet").iter().for_each(|old| fs::write(old, "damaged").unwrap());
        warehouse.write(2..4, "b").await;
        let rows = with_bytes(live.probe_at(2, 0..4).await, as_descriptor);
        assert_eq!(sorted([rows]), sorted([expected(0..3, "a"), expected(2..4, "b")]));
        assert_eq!(live.counter("builds"), 1);
    }
}

#[tokio::test]
async fn a_primary_key_table_gives_the_last_row_of_each_key() {
    for as_descriptor in [false, true] {
        let warehouse = Warehouse::new();
        warehouse.change("+I", 0..6, "a").await;
        warehouse.change("+U", 4..7, "b").await;
        let mut live = start(&warehouse, as_descriptor).await;
        let first = sorted([expected(0..4, "a"), expected(4..7, "b")]);
        assert_eq!(with_bytes(live.probe_at(2, 0..7).await, as_descriptor), first);

        warehouse.change("-D", 0..1, "a").await;
        warehouse.change("+U", 1..6, "c").await;
        let then = sorted([vec![unmatched(0)], expected(1..6, "c"), expected(6..7, "b")]);
        assert_eq!(with_bytes(live.probe_at(4, 0..7).await, as_descriptor), then);
        assert_eq!(live.counter("builds"), 1);
    }
}

#[tokio::test]
#[ignore = "needs pypaimon"]
async fn pypaimons_upserts_need_no_rebuild() {
    let warehouse = Warehouse::new();
    warehouse.pypaimon(&["create-keyed", "write:0:6:a"]);
    let mut live = start(&warehouse, false).await;
    assert_eq!(live.probe_at(1, 0..6).await, without_blobs(expected(0..6, "a")));
    warehouse.pypaimon(&["write:2:8:b", "write:4:5:c"]);
    let parts = [(0..2, "a"), (2..4, "b"), (4..5, "c"), (5..8, "b")];
    let wanted = sorted(parts.map(|(ids, tag)| expected(ids, tag)));
    assert_eq!(live.probe_at(3, 0..8).await, without_blobs(wanted));
    assert_eq!(live.counter("builds"), 1);
}

#[tokio::test]
#[ignore = "needs pypaimon"]
async fn pypaimons_appends_refresh_and_its_updates_deletes_and_overwrites_rebuild() {
    let warehouse = Warehouse::new();
    warehouse.pypaimon(&["create-append"]);
    let mut joins =
        [(start(&warehouse, false).await, false), (start(&warehouse, true).await, true)];
    for (live, _) in &mut joins {
        assert_eq!(live.probe_at(0, 0..1).await, [unmatched(0)]);
    }
    let mut retagged = expected(0..3, "a");
    retagged[0].tag = Some("b".into());
    let steps = [
        ("write:0:3:a", expected(0..3, "a")),
        ("retag:0:1:b", retagged.clone()),
        ("delete:2:3:", sorted([retagged[..2].to_vec(), vec![unmatched(2)]])),
        ("overwrite:1:3:c", sorted([vec![unmatched(0)], expected(1..3, "c")])),
    ];
    for (snapshot, (step, wanted)) in (1..).zip(steps) {
        warehouse.pypaimon(&[step]);
        for (live, as_descriptor) in &mut joins {
            let rows = live.probe_at(snapshot, 0..3).await;
            assert_eq!(with_bytes(rows, *as_descriptor), wanted, "after {step}");
            assert_eq!(live.counter("builds"), snapshot, "after {step}");
        }
    }
}

#[tokio::test]
async fn a_stalled_load_reports_progress_and_lets_checkpoints_stops_and_cancels_through() {
    let warehouse = Warehouse::new();
    warehouse.write(0..10, "a").await;
    let old = warehouse.files("parquet");
    warehouse.write(10..20, "a").await;
    let last = warehouse.files("parquet").into_iter().find(|file| !old.contains(file)).unwrap();
    let join = |tasks| LookupJoin::left(warehouse.table.clone()).route_by_key(tasks);

    // Opening a named pipe waits for a writer, as a read from a hung disk would.
    let stall = Stall::new(&last);
    let live = LiveJoin::start(warehouse.job_in("state"), join(2)).await;
    live.input.send(ids(0..20)).unwrap();
    reach(&live.job, "join.records", 2).await;
    reach(&live.job, "join.rows_cached", 10).await;
    assert!(live.counter("files_read") < live.counter("files_planned"));
    patiently(live.job.checkpoint()).await.unwrap();
    live.job.cancel();
    assert_eq!(patiently(live.job.wait()).await.unwrap(), Outcome::Cancelled);

    let live = LiveJoin::start(warehouse.job_in("state"), join(1)).await;
    reach(&live.job, "join.rows_cached", 10).await;
    live.job.stop();
    assert_eq!(patiently(live.job.wait()).await.unwrap(), Outcome::Stopped);

    drop(stall);
    let mut live = LiveJoin::start(warehouse.job_in("state"), join(3)).await;
    assert_eq!(live.answers(0..20).await, expected(0..20, "a"));
}

/// Puts a named pipe in a file's place until it is dropped.
struct Stall<'a>(&'a Path);

impl<'a> Stall<'a> {
    fn new(file: &'a Path) -> Self {
        fs::rename(file, file.with_extension("aside")).unwrap();
        assert!(Command::new("mkfifo").arg(file).status().unwrap().success());
        Self(file)
    }
}

impl Drop for Stall<'_> {
    fn drop(&mut self) {
        let _wakes_the_readers = File::options().read(true).write(true).open(self.0);
        fs::rename(self.0.with_extension("aside"), self.0).unwrap();
    }
}

#[tokio::test]
#[cfg(target_os = "linux")]
async fn a_descriptor_load_reads_no_payload() {
    // The kernel counts for a whole process, so the test needs one of its own.
    if std::env::var_os("BLOBFLOW_TEST_ALONE").is_none() {
        let mut alone = std::process::Command::new(std::env::current_exe().unwrap());
        alone.args(["--exact", "lookup_refresh::a_descriptor_load_reads_no_payload"]);
        let said = alone.env("BLOBFLOW_TEST_ALONE", "1").output().unwrap();
        return assert!(String::from_utf8_lossy(&said.stdout).contains("ok. 1 passed"), "{said:?}");
    }
    const PAYLOAD: u64 = 3 * 8 * 500_000;
    let warehouse = Warehouse::new();
    let large = Some(vec![7; 500_000]);
    let row = |id| Row {
        image: large.clone(),
        frames: Some(vec![large.clone()]),
        sizes: Some(vec![("large".into(), large.clone())]),
        ..unmatched(id)
    };
    let rows = to_batch(&(0..8).map(row).collect::<Vec<_>>());
    warehouse.write_with(inline_all(&warehouse.table), rows).await;
    let load = async |as_descriptor| {
        reach(&start(&warehouse, as_descriptor).await.job, "join.builds", 1).await
    };
    let as_descriptors = bytes_read(load(true)).await;
    let as_bytes = bytes_read(load(false)).await;
    assert!(as_descriptors < PAYLOAD / 100, "{as_descriptors} bytes were read");
    assert!(as_bytes > PAYLOAD, "{as_bytes} bytes were read");
}

#[cfg(target_os = "linux")]
async fn bytes_read(work: impl Future<Output = ()>) -> u64 {
    let so_far = || {
        let counts = fs::read_to_string("/proc/self/io").unwrap();
        counts.lines().next().unwrap().strip_prefix("rchar: ").unwrap().parse::<u64>().unwrap()
    };
    let before = so_far();
    work.await;
    so_far() - before
}

const CHILD_WAREHOUSE: &str = "BLOBFLOW_TEST_LOOKUP_WAREHOUSE";
const CHILD_RUN: &str = "BLOBFLOW_TEST_LOOKUP_RUN";

/// Copies `t` to `copy` through a source, a join and `resolve`, and dies at the first checkpoint
/// that follows a row, unless it is the last run.
async fn copy_until_killed(warehouse: &Path, run: usize) {
    let (table, copy) =
        (Table::new(warehouse, "t").unwrap(), Table::new(warehouse, "copy").unwrap());
    let (faults, passed) = (FailPoints::default(), Arc::new(AtomicBool::new(false)));
    let doomed = passed.clone();
    faults.on("checkpoint.after_save", move || match doomed.load(Ordering::Relaxed) && run < 3 {
        true => Ok(kill_process(getpid(), Signal::KILL)?),
        false => Ok(()),
    });
    let job = Job::builder(warehouse.join("state")).spill_root(warehouse.join("spill"));
    let job = job.checkpoint_every(Duration::from_millis(1)).fail_points(faults).build();
    let note = move |batch| {
        passed.store(true, Ordering::Relaxed);
        batch
    };
    let mut keys = job.source("keys", TableSource::new(table.clone()).columns(["id"]));
    // The first run dies with rows in the join, and the later ones with rows past it.
    if run == 0 {
        keys = keys.map(note.clone());
    }
    let join = LookupJoin::inner(table.clone()).on("id", "id").blob_as_descriptor(true);
    let joined = join.route_by_key(run % 3 + 1).apply("join", keys).await.unwrap().map(note);
    let resolver = Resolver::open(&table).await.unwrap();
    let rows = joined.apply("resolve", move || resolver.operator(["image", "frames", "sizes"]));
    rows.sink("copy", inline_all(&copy));
    job.start().await.unwrap().wait().await.unwrap();
}

async fn check_kill_and_resume(warehouse: &Warehouse) {
    let folder = warehouse.dir.path().join("warehouse");
    for run in 0..4 {
        let mut child = Command::new(std::env::current_exe().unwrap());
        child.arg("a_killed_job_joins_each_row_of_our_table_once");
        let child = child.env(CHILD_WAREHOUSE, &folder).env(CHILD_RUN, run.to_string());
        let output = child.output().unwrap();
        let killed = output.status.signal() == Some(9);
        assert!(killed || run > 0 && output.status.success(), "{output:?}");
    }
    let copy = TableSource::new(Table::new(folder, "copy").unwrap());
    assert_eq!(sorted([to_rows(&warehouse.read(copy).await.unwrap())]), expected(0..60, "a"));
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_killed_job_joins_each_row_of_our_table_once() {
    if let (Some(folder), Ok(run)) = (std::env::var_os(CHILD_WAREHOUSE), std::env::var(CHILD_RUN)) {
        return copy_until_killed(folder.as_ref(), run.parse().unwrap()).await;
    }
    let warehouse = Warehouse::new();
    for start in (0..60).step_by(20) {
        let sink = inline_all(&warehouse.table).table_option("read.batch-size", "3");
        warehouse.write_with(sink, to_batch(&expected(start..start + 20, "a"))).await;
    }
    check_kill_and_resume(&warehouse).await;
}

#[tokio::test]
#[ignore = "needs pypaimon"]
async fn a_killed_job_joins_each_row_of_pypaimons_table_once() {
    let warehouse = Warehouse::new();
    warehouse.pypaimon(&["create-append", "write:0:20:a", "write:20:40:a", "write:40:60:a"]);
    check_kill_and_resume(&warehouse).await;
}

#[tokio::test]
async fn a_compaction_rebuilds_only_a_cache_of_descriptors_whose_blobs_have_moved() {
    for (is_keyed, as_descriptor) in [(false, false), (false, true), (true, false), (true, true)] {
        let warehouse = Warehouse::new();
        let write = async |ids| match is_keyed {
            true => warehouse.change("+I", ids, "a").await,
            false => warehouse.write(ids, "a").await,
        };
        write(0..3).await;
        write(3..6).await;
        let mut live = start(&warehouse, as_descriptor).await;
        live.probe_at(2, 0..6).await;
        for blobs in [false, true] {
            let compact = Compact::new(warehouse.table.clone()).blobs(blobs);
            let done = compact.run(|_, _| {}).await.unwrap();
            assert!(done.files_merged > 0);
            let rows = live.probe_at(done.snapshot.unwrap().cast_unsigned(), 0..6).await;
            assert_eq!(sorted([with_bytes(rows, as_descriptor)]), expected(0..6, "a"));
            assert_eq!(live.counter("builds"), 1 + u64::from(blobs && as_descriptor));
        }
    }
}
