//! A process that pauses between a check and the act that rests on it, while others go on.

mod harness;

use std::fs;
use std::time::Duration;

use blobflow::inspect::Inspector;
use blobflow::prelude::*;
use blobflow::retry::Retry;
use blobflow::runtime::JobError;
use blobflow::testing::Behaviour::{self, DownOnce, Ok as Good};
use blobflow::upkeep::{Compact, Erase, Expire};
use blobflow_table::UPKEEP_TAG;

pub use self::harness::{DEPTH, Lake, Pause, Remote};
use crate::erase::is_stored;
use crate::expire::expire_all;
use crate::s3::mock::Request;
use crate::support::{Cell, Feed, Scratch, batch, checkpoint_until, files_in, text};

const SIZE: u64 = 300;

fn publishes(request: &Request) -> bool {
    request.method == "PUT" && request.path.contains("/snapshot/snapshot-")
}

fn in_bucket() -> Scratch {
    let mut scratch = Scratch::new();
    scratch.remote = Lake::start().folder(true);
    scratch
}

/// Each kind of table, in a folder and in a bucket.
fn tables() -> impl Iterator<Item = (Scratch, bool)> {
    [false, true]
        .into_iter()
        .flat_map(|has_key| [(Scratch::new(), has_key), (in_bucket(), has_key)])
}

/// A job of its own writes the object `name` under `id`.
async fn write(
    scratch: &Scratch,
    has_key: bool,
    job: &str,
    (id, kind, name): (usize, Behaviour, &str),
) -> Result<Outcome, JobError> {
    let sink = scratch.sink().fetcher(scratch.fetcher().retries(0).build().unwrap());
    let sink = sink.fetch("url", "blob").null_on_fetch_failure(true);
    let sink = sink.primary_key(has_key.then_some("id"));
    let job = Job::builder(scratch.table().state_dir(job)).fail_points(scratch.faults.clone());
    let job = job.checkpoint_every(Duration::MAX).build();
    let row = batch([("id", text([id])), ("url", text([scratch.origin.url(kind, SIZE, name)]))]);
    job.source("rows", Iter::new([row]))
        .sink("sink", sink.table_option("compaction.min.file-num", "2"));
    job.start().await?.wait().await
}

async fn write_rows(scratch: &Scratch, has_key: bool, ids: std::ops::Range<usize>) {
    for id in ids {
        let name = id.to_string();
        write(scratch, has_key, &name, (id, Good, &name)).await.unwrap();
    }
}

pub async fn retry(scratch: &Scratch, fetcher: Fetcher) -> Result<Outcome, String> {
    let retry = Retry::new(scratch.table(), fetcher);
    let job = Job::builder(retry.state_dir()).fail_points(scratch.faults.clone()).build();
    let job = retry.start(job).await.map_err(|error| error.to_string())?;
    job.wait().await.map_err(|error| error.to_string())
}

async fn retry_all(scratch: &Scratch) -> Result<Outcome, String> {
    retry(scratch, scratch.fetcher().build().unwrap()).await
}

async fn erase(scratch: &Scratch, id: &str, purge: bool) {
    let erasure = Erase::new(scratch.table(), "id").values([id]).purge(purge);
    let erasure = erasure.run(|_, _| {}).await.unwrap();
    assert_eq!(erasure.purge.map(|it| it.held_by), purge.then(Vec::new));
}

async fn blobs_and_whether_stored(scratch: &Scratch, name: &str) -> (Vec<Cell>, bool) {
    (scratch.column("blob").await, is_stored(scratch, name))
}

/// A process that pauses just before its commit. In a bucket, one that `claims_keys` publishes an
/// empty snapshot first.
fn at_commit(scratch: &Scratch, claims_keys: bool) -> (Scratch, Pause) {
    let pause = Pause::after((claims_keys && scratch.remote.is_some()).into());
    let process = scratch.paused(1, &pause, publishes);
    if scratch.remote.is_none() {
        pause.at(&process.faults, "table.before_commit");
    }
    (process, pause)
}

#[tokio::test(flavor = "multi_thread")]
async fn a_paused_retry_neither_undoes_an_erasure_nor_keeps_its_bytes() {
    for ((scratch, has_key), purge) in
        [false, true].into_iter().flat_map(|it| tables().zip([it; 4]))
    {
        write(&scratch, has_key, "first", (0, DownOnce, "late")).await.unwrap();
        let (process, pause) = at_commit(&scratch, false);
        let meanwhile = async {
            erase(&scratch, "0", purge).await;
            assert_eq!(blobs_and_whether_stored(&scratch, "late").await.1, !purge);
        };
        pause.around(retry_all(&process), meanwhile).await.unwrap_err();
        assert_eq!(blobs_and_whether_stored(&scratch, "late").await, (vec![Cell::Null], false));
        retry_all(&scratch).await.unwrap();
        assert_eq!(scratch.column("blob_error").await, ["erased: taken down".into()]);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_job_that_commits_after_an_erasure_erases_its_own_rows() {
    for ((scratch, has_key), dies) in [true, false].into_iter().flat_map(|it| tables().zip([it; 4]))
    {
        write_rows(&scratch, has_key, 0..2).await;
        // In a primary-key table it is an upsert of the erased row.
        let (id, (process, pause)) = (if has_key { 1 } else { 2 }, at_commit(&scratch, has_key));
        process.faults.fail_nth("table.after_commit", if dies { 1 } else { 9 });
        let (row, value) = ((id, Good, "again"), id.to_string());
        let ending =
            pause.around(write(&process, has_key, "late", row), erase(&scratch, &value, true));
        assert_eq!(ending.await.is_err(), dies);
        write(&scratch, has_key, "late", row).await.unwrap();
        let kept = (0..id).map(|id| Cell::body(id, SIZE));
        assert_eq!(scratch.column("blob").await, kept.chain([Cell::Null]).collect::<Vec<_>>());
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_job_that_learns_of_a_takedown_searches_only_its_new_files() {
    let scratch = Scratch::new();
    write_rows(&scratch, true, 0..2).await;
    let (old, (process, pause)) = (scratch.files(".parquet"), at_commit(&scratch, true));
    let meanwhile = async {
        erase(&scratch, "0", false).await;
        old.iter().for_each(|file| fs::write(file, "damaged").unwrap());
    };
    pause.around(write(&process, true, "late", (2, Good, "2")), meanwhile).await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn a_retry_that_was_taken_over_never_commits_the_files_that_clean_took() {
    let scratch = in_bucket();
    write(&scratch, false, "first", (0, DownOnce, "late")).await.unwrap();
    let (process, pause) = at_commit(&scratch, false);
    let meanwhile = async {
        let idle = Retry::new(scratch.table(), scratch.fetcher().build().unwrap());
        let (job, idle) =
            (Job::builder(idle.state_dir()), idle.reason(blobflow::fetch::Reason::Dns));
        idle.start(job.build()).await.unwrap().wait().await.unwrap();
        assert!(!Inspector::new(scratch.table()).clean().await.unwrap().is_empty());
    };
    pause.around(retry_all(&process), meanwhile).await.unwrap_err();
    assert_eq!(scratch.column("blob").await, [Cell::Null]);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_key_writer_that_was_taken_over_does_not_commit() {
    for has_snapshot in [false, true] {
        let scratch = in_bucket();
        write_rows(&scratch, true, 0..usize::from(has_snapshot)).await;
        let pause = Pause::after(has_snapshot.into());
        let process = scratch.paused(1, &pause, publishes);
        let meanwhile = async {
            // It has claimed the table, and has no row yet.
            let sink = scratch.sink().fetch("url", "blob").primary_key(["id"]);
            let job = scratch.start(&Feed::default(), sink, 1).await;
            checkpoint_until(&job, "job.checkpoints", 1).await;
            job.stop();
            job.wait().await.unwrap();
        };
        let ending = pause.around(write(&process, true, "old", (7, Good, "old")), meanwhile).await;
        assert!(ending.unwrap_err().to_string().contains("another job writes"));
        assert_eq!(scratch.rows().await.len(), usize::from(has_snapshot));
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_silent_compaction_holds_no_purge_back_and_never_commits_what_was_removed() {
    for (has_key, purge) in [(false, false), (false, true), (true, false), (true, true)] {
        let scratch = in_bucket();
        write_rows(&scratch, has_key, 0..3).await;
        let (process, pause) = at_commit(&scratch, false);
        let meanwhile = async {
            if purge {
                erase(&scratch, "1", true).await;
                assert!(!blobs_and_whether_stored(&scratch, "1").await.1);
            } else {
                scratch.remote.as_ref().unwrap().silence();
                let removed = Inspector::new(scratch.table()).clean().await.unwrap();
                assert!(removed.iter().any(|it| it.is_garbage() && it.path.contains(UPKEEP_TAG)));
            }
        };
        let compact = Compact::new(process.table()).blobs(true);
        let done = pause.around(compact.run(|_, _| {}), meanwhile).await.unwrap();
        assert!(done.files_merged > 0 && done.files_busy == 0, "{done:?}");
        let middle = if purge { Cell::Null } else { Cell::body(1, SIZE) };
        assert_eq!(
            scratch.column("blob").await,
            [Cell::body(0, SIZE), middle, Cell::body(2, SIZE)]
        );
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_late_expiry_does_not_free_the_id_of_a_paused_commit() {
    for has_hint in [false, true] {
        let scratch = in_bucket();
        write_rows(&scratch, false, 0..2).await;
        if has_hint {
            expire_all(scratch.table()).await;
        }
        write_rows(&scratch, false, 2..3).await;
        let ((writer, commit), hint) = (at_commit(&scratch, false), Pause::after(0));
        let expirer =
            scratch.paused(2, &hint, |it| it.method == "PUT" && it.path.ends_with("EARLIEST"));
        let overtake = async {
            write_rows(&scratch, false, 4..7).await;
            expire_all(scratch.table()).await;
        };
        let meanwhile = async { drop(hint.around(expire_all(expirer.table()), overtake).await) };
        commit.around(write(&writer, false, "3", (3, Good, "3")), meanwhile).await.unwrap();
        scratch.assert_whole(&[(Good, SIZE); 7]).await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_compaction_that_expired_before_it_saw_its_commit_deletes_none_of_its_packs() {
    let scratch = in_bucket();
    write_rows(&scratch, true, 0..3).await;
    // The first look at the hint after the commit.
    static HAS_PUBLISHED: std::sync::atomic::AtomicBool = std::sync::atomic::AtomicBool::new(false);
    let pause = Pause::after(0);
    let process = scratch.paused(1, &pause, |request| {
        HAS_PUBLISHED.fetch_or(publishes(request), std::sync::atomic::Ordering::SeqCst)
    });
    let meanwhile = async {
        write_rows(&scratch, true, 3..4).await;
        Compact::new(scratch.table()).run(|_, _| {}).await.unwrap();
        expire_all(scratch.table()).await;
    };
    let compact = Compact::new(process.table()).blobs(true);
    pause.around(compact.run(|_, _| {}), meanwhile).await.unwrap();
    scratch.assert_whole(&[(Good, SIZE); 4]).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn two_processes_may_delete_the_same_files() {
    let scratch = Scratch::new();
    write_rows(&scratch, false, 0..1).await;
    let table = scratch.table().open().await.unwrap();
    for n in 0..500 {
        let path = scratch.write(&format!("file-{n}"), "").display().to_string();
        let delete = |_| blobflow_table::files::delete(&table, &path);
        futures::future::try_join_all((0..4).map(delete)).await.unwrap();
    }
    write_rows(&scratch, false, 1..8).await;
    Compact::new(scratch.table()).blobs(true).run(|_, _| {}).await.unwrap();
    futures::future::join_all((0..4).map(|_| expire_all(scratch.table()))).await;
    scratch.assert_whole(&[(Good, SIZE); 8]).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn what_a_killed_merge_or_commit_left_goes_with_the_next() {
    let scratch = Scratch::new();
    let (feed, sink) = (Feed::default(), scratch.sink().fetch("url", "blob").primary_key(["id"]));
    let (job, objects) = (scratch.start(&feed, sink, 1).await, [(Good, SIZE); 36]);
    for id in 0..objects.len() {
        feed.push(scratch.urls(&objects).slice(id, 1));
        checkpoint_until(&job, "sink.committed.rows", id as u64 + 1).await;
    }
    feed.end();
    scratch.wait(job).await.unwrap();
    let is_empty = |folder| fs::read_dir(folder).unwrap().next().is_none();
    let mut child = scratch.command(&["compact"]).spawn().unwrap();
    while is_empty(scratch.path("spill")) && child.try_wait().unwrap().is_none() {
        std::thread::yield_now();
    }
    child.kill().unwrap();
    child.wait().unwrap();
    let drafts = "warehouse/default.db/t/blobflow/.drafts";
    scratch.write(&format!("{drafts}/dead"), "{");
    let live = scratch.write(&format!("{drafts}/live"), "{");
    let owner = fs::File::open(&live).unwrap();
    owner.lock().unwrap();
    scratch.run(&["compact"], 0).await;
    Expire::new(scratch.table()).retain(Duration::ZERO).keep(1).run(|_, _| {}).await.unwrap();
    assert!(is_empty(scratch.path("spill")) && files_in(scratch.path(drafts)) == [live]);
    scratch.assert_whole(&objects).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs the right to mount a tmpfs, in a user namespace"]
async fn expire_frees_a_full_disk() {
    for has_key in [false, true] {
        let scratch = Scratch::new();
        write_rows(&scratch, has_key, 0..3).await;
        Compact::new(scratch.table()).blobs(true).run(|_, _| {}).await.unwrap();
        let script = r#"mkdir full && mount -t tmpfs -o size=2m none full && cp -r warehouse full &&
            ! cat /dev/zero > full/filler && "$0" expire --warehouse full/warehouse --table t \
            --retain 0s --keep 1 && rm -r warehouse && cp -r full/warehouse ."#;
        let mut shell = std::process::Command::new("unshare");
        shell.args(["-rm", "sh", "-c", script, env!("CARGO_BIN_EXE_blobflow")]);
        let output = shell.current_dir(scratch.path("")).output().unwrap();
        assert!(output.status.success(), "{output:?}");
        assert_eq!(
            (scratch.files(".blob").len(), files_in(scratch.in_table("snapshot")).len()),
            (1, 3)
        );
        scratch.assert_whole(&[(Good, SIZE); 3]).await;
    }
}
