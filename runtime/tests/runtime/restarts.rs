//! The restart policy.

use std::time::UNIX_EPOCH;

use blobflow_runtime::{Clock, JobHandle, Outcome, RestartPolicy};

use crate::support::*;

#[tokio::test]
async fn the_failure_is_reported_once_the_restarts_are_spent() {
    let rig = Rig::new();
    rig.inject("writer.write", Fault::Panic);
    let handle = start(rig.copy(rig.builder().restart(restarts(2)), 10, &rig.table())).await;
    let restarts = handle.metrics().counter("job.restarts");
    assert_eq!(task_failure(rig.end(handle).await).1, "panic: broken writer.write");
    assert_eq!(restarts.get(), 2);
}

#[tokio::test]
async fn new_records_or_a_long_run_refill_the_restarts_and_idle_checkpoints_do_not() {
    let (rig, clock) = (Rig::new(), Clock::manual(UNIX_EPOCH));
    rig.allow(0);
    let (table, builder) = (rig.table(), rig.builder().restart(restarts(1)).clock(clock.clone()));
    let handle = start(rig.copy(builder, 100, &table)).await;
    for round in 1..=4 {
        rig.faults.fail_nth("checkpoint.before_save", 1);
        checkpoint(&handle).await;
        assert_eq!(handle.metrics().counter("job.restarts").get(), round);
        match round {
            1 | 3 => {
                rig.allow(round);
                until_count(&handle, "numbers.records", round).await;
            }
            2 => clock.advance(NEVER),
            _ => {}
        }
        checkpoint(&handle).await;
    }
    rig.faults.fail_nth("checkpoint.before_save", 1);
    within(handle.checkpoint()).await.unwrap_err();
    rig.end(handle).await.unwrap_err();
}

#[tokio::test]
async fn a_requested_checkpoint_outlasts_a_restart() {
    let rig = Rig::new();
    rig.allow(20);
    rig.faults.fail_nth("writer.seal", 1);
    let handle = start(rig.copy(rig.builder().restart(restarts(1)), 100, &rig.table())).await;
    assert_eq!(checkpoint(&handle).await, 1);
    assert_eq!(handle.metrics().counter("job.restarts").get(), 1);
    rig.stop(handle).await;
}

#[tokio::test]
async fn a_cancelled_job_is_not_restarted() {
    let rig = Rig::new();
    let table = rig.table();
    rig.allow(20);
    let handle = start(rig.copy(rig.builder().restart(restarts(5)), 100, &table)).await;
    until_count(&handle, "rows.records", 20).await;
    rig.cancel(handle).await;
    assert_eq!(table.contents().calls, ["open 0", "writer", "writer"]);
}

/// A job that has failed and will restart in an hour.
async fn backing_off(rig: &Rig) -> JobHandle {
    rig.inject("source.next", Fault::Error);
    let policy = RestartPolicy::up_to(1).backoff(NEVER, NEVER);
    let handle = start(rig.copy(rig.builder().restart(policy), 10, &rig.table())).await;
    until(|| names_in(&rig.path("spill")).is_empty()).await;
    assert_eq!(handle.metrics().counter("job.restarts").get(), 0);
    handle
}

#[tokio::test]
async fn cancel_ends_the_backoff() {
    let rig = Rig::new();
    let handle = backing_off(&rig).await;
    handle.cancel();
    assert_eq!(rig.end(handle).await.unwrap(), Outcome::Cancelled);
}

#[tokio::test]
async fn stop_ends_the_backoff_with_the_failure() {
    let rig = Rig::new();
    let handle = backing_off(&rig).await;
    handle.stop();
    assert_eq!(task_failure(rig.end(handle).await).1, "broken source.next");
}
