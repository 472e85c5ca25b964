//! Finish, stop and cancel.

use std::future::pending;

use blobflow_runtime::{CancellationToken, JobError, JobHandle, Outcome, TaskError};
use futures::FutureExt;

use crate::support::*;

/// Copies 100 numbers, of which 30 are committed and 20 more are written.
async fn halfway(rig: &Rig, job: blobflow_runtime::Job) -> JobHandle {
    rig.allow(30);
    let handle = start(job).await;
    until_count(&handle, "rows.records", 30).await;
    assert_eq!(checkpoint(&handle).await, 1);
    rig.allow(50);
    until_count(&handle, "rows.records", 50).await;
    handle
}

#[tokio::test]
async fn empty_input_finishes_with_one_empty_commit() {
    let rig = Rig::new();
    let table = rig.table();
    rig.finish(rig.copy(rig.builder(), 0, &table)).await;
    assert_eq!(table.contents().calls, ["open 0", "writer", "writer", "commit 1"]);
    assert_eq!(table.sorted(), []);
}

#[tokio::test]
async fn running_a_finished_job_again_adds_nothing() {
    let rig = Rig::new();
    let table = rig.table();
    for _ in 0..2 {
        rig.finish(rig.copy(rig.builder(), 100, &table)).await;
        assert_eq!(table.sorted(), all(0..100));
    }
}

#[tokio::test]
async fn stop_commits_what_is_written_and_the_next_run_does_the_rest() {
    let rig = Rig::new();
    let table = rig.table();
    rig.stop(halfway(&rig, rig.copy(rig.builder(), 100, &table)).await).await;
    assert_eq!(table.sorted(), all(0..50));
    rig.allow_all();
    rig.finish(rig.copy(rig.builder(), 100, &table)).await;
    assert_eq!(table.sorted(), all(0..100));
}

#[tokio::test]
async fn every_task_hears_of_a_stop_before_its_checkpoint_and_keeps_its_token() {
    let rig = Rig::new();
    let table = rig.table();
    let handle = halfway(&rig, rig.copy(rig.builder(), 100, &table)).await;
    let writers = table.contents().writers.clone();
    let hearing = || writers.iter().filter(|it| it.stopping().now_or_never().is_some()).count();
    assert_eq!(hearing(), 0);
    handle.stop();
    assert_eq!(hearing(), 2);
    assert!(writers.iter().all(|writer| !writer.token().is_cancelled()));
    assert_eq!(rig.end(handle).await.unwrap(), Outcome::Stopped);
}

#[tokio::test]
async fn cancel_commits_nothing_more_even_after_a_request_to_stop() {
    let rig = Rig::new();
    let table = rig.table();
    let handle = halfway(&rig, rig.copy(rig.builder(), 100, &table)).await;
    handle.stop();
    rig.cancel(handle).await;
    assert_eq!(table.sorted(), all(0..30));
    rig.allow_all();
    rig.finish(rig.copy(rig.builder(), 100, &table)).await;
    assert_eq!(table.sorted(), all(0..100));
}

#[tokio::test]
async fn a_cancel_between_checkpoint_and_commit_leaves_the_commit_to_the_next_run() {
    let rig = Rig::new();
    let (table, parent) = (rig.table(), CancellationToken::new());
    let job = rig.copy(rig.builder().cancel_on(parent.clone()), 100, &table);
    rig.faults.on("checkpoint.after_save", move || {
        parent.cancel();
        Ok(())
    });
    assert_eq!(rig.run(job).await.unwrap(), Outcome::Cancelled);
    assert_eq!(table.sorted(), []);
    rig.finish(rig.copy(rig.builder(), 100, &table)).await;
    assert_eq!(table.sorted(), all(0..100));
}

#[tokio::test(flavor = "multi_thread")]
async fn cancel_ends_a_job_whose_channels_are_full_and_whose_barrier_is_stuck() {
    let rig = Rig::new();
    let (job, table) = (rig.builder().channel_capacity(2).build(), rig.table());
    job.source("numbers", rig.numbers(0..u64::MAX))
        .route("deal", Deal::default(), 2)
        .apply("stuck", Probe::calling(|_| pending::<Result<(), TaskError>>()))
        .sink("rows", table.clone());
    let handle = start(job).await;
    until_count(&handle, "numbers.records", 2 * BATCH).await;
    let (asked, ()) =
        within(async { tokio::join!(handle.checkpoint(), async { handle.cancel() }) }).await;
    assert!(matches!(asked, Err(JobError::Ended)));
    assert_eq!(rig.end(handle).await.unwrap(), Outcome::Cancelled);
    assert!(table.contents().epochs.is_empty());
}

#[tokio::test]
async fn cancel_reaches_a_chain_that_never_waits() {
    let rig = Rig::new();
    let job = rig.job();
    job.source("numbers", rig.numbers(0..u64::MAX)).for_each(drop);
    let handle = start(job).await;
    until_count(&handle, "numbers.records", 1000).await;
    rig.cancel(handle).await;
}

#[tokio::test]
async fn dropping_the_handle_cancels_and_frees_the_state() {
    let rig = Rig::new();
    let table = rig.table();
    drop(halfway(&rig, rig.copy(rig.builder(), 100, &table)).await);
    let lock = std::fs::File::open(rig.path("state/lock")).unwrap();
    until(|| lock.try_lock().is_ok()).await;
    assert_eq!(names_in(&rig.path("spill")), [""; 0]);
    assert_eq!(table.sorted(), all(0..30));
}

#[tokio::test]
async fn a_parent_token_cancels_the_job_but_the_job_never_fires_it() {
    let rig = Rig::new();
    let (table, parent) = (rig.table(), CancellationToken::new());
    let job = || rig.copy(rig.builder().cancel_on(parent.clone()), 100, &table);
    rig.cancel(halfway(&rig, job()).await).await;
    assert!(!parent.is_cancelled());

    let handle = start(job()).await;
    until_count(&handle, "rows.records", 20).await;
    parent.cancel();
    assert_eq!(rig.end(handle).await.unwrap(), Outcome::Cancelled);

    rig.allow_all();
    assert_eq!(rig.run(job()).await.unwrap(), Outcome::Cancelled);
    assert_eq!(table.sorted(), all(0..30));
}

#[tokio::test]
async fn firing_the_token_of_a_writer_or_a_committer_cancels_the_job() {
    for of_committer in [false, true] {
        let rig = Rig::new();
        let table = rig.table();
        let handle = halfway(&rig, rig.copy(rig.builder(), 100, &table)).await;
        match of_committer {
            true => table.contents().committer.as_ref().unwrap().token().cancel(),
            false => table.contents().writers[0].token().cancel(),
        }
        assert_eq!(rig.end(handle).await.unwrap(), Outcome::Cancelled);
    }
}

#[tokio::test]
async fn an_ended_job_is_unlocked_and_takes_no_checkpoint() {
    let rig = Rig::new();
    let table = rig.table();
    let handle = start(rig.copy(rig.builder(), 10, &table)).await;
    within(handle.ended()).await;
    assert!(matches!(within(handle.checkpoint()).await, Err(JobError::Ended)));
    rig.finish(rig.copy(rig.builder(), 10, &table)).await;
    handle.cancel();
    assert_eq!(rig.end(handle).await.unwrap(), Outcome::Finished);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_source_that_ends_early_keeps_answering_barriers() {
    let rig = Rig::new();
    let table = rig.table();
    let job = || {
        let job = rig.job();
        let (short, long) = (rig.numbers(0..5), rig.numbers(5..100));
        job.source("short", short).union(job.source("long", long)).sink("rows", table.clone());
        job
    };
    rig.allow(20);
    let handle = start(job()).await;
    until_count(&handle, "rows.records", 25).await;
    assert_eq!([checkpoint(&handle).await, checkpoint(&handle).await], [1, 2]);
    assert_eq!(table.sorted(), all(0..25));
    rig.stop(handle).await;
    rig.allow_all();
    rig.finish(job()).await;
    assert_eq!(table.sorted(), all(0..100));
}
