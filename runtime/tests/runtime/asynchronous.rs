//! The bounded async operator.

use blobflow_runtime::{CancellationToken, Job, Outcome, TaskContext};

use crate::support::*;

/// Calls on `0..records`, 4 at once. The call on 0 waits for `release`.
fn first_is_slow(
    rig: &Rig,
    ordered: bool,
    release: &CancellationToken,
    table: &Table<u64>,
) -> (Job, blobflow_runtime::Counter) {
    let (job, release) = (rig.job(), release.clone());
    let calls = blobflow_runtime::Counter::default();
    let started = calls.clone();
    let call = move |n| {
        started.add(1);
        let release = release.clone();
        async move {
            if n == 0 {
                release.cancelled().await;
            }
            Ok(n)
        }
    };
    let numbers = job.source("numbers", rig.numbers(0..30));
    let results = match ordered {
        true => numbers.map_async("call", 4, call),
        false => numbers.map_async_unordered("call", 4, call),
    };
    results.sink("rows", table.clone());
    (job, calls)
}

#[tokio::test(flavor = "multi_thread")]
async fn ordered_results_wait_for_the_first_and_keep_their_order_across_a_stop() {
    let rig = Rig::new();
    let (table, release) = (rig.table(), CancellationToken::new());
    let (job, calls) = first_is_slow(&rig, true, &release, &table);
    let handle = start(job).await;
    until(|| calls.get() >= 4).await;
    checkpoint(&handle).await;
    rig.stop(handle).await;
    assert_eq!((calls.get(), table.sorted()), (4, vec![]));

    release.cancel();
    rig.finish(first_is_slow(&rig, true, &release, &table).0).await;
    assert_eq!(table.contents().rows, all(0..30));
}

#[tokio::test(flavor = "multi_thread")]
async fn unordered_results_overtake_and_the_end_of_input_waits_for_the_last_call() {
    let rig = Rig::new();
    let (table, release) = (rig.table(), CancellationToken::new());
    let handle = start(first_is_slow(&rig, false, &release, &table).0).await;
    until_count(&handle, "rows.records", 29).await;
    assert_eq!([checkpoint(&handle).await, checkpoint(&handle).await], [1, 2]);
    assert_eq!(table.sorted(), all(1..30));
    release.cancel();
    assert_eq!(rig.end(handle).await.unwrap(), Outcome::Finished);
    assert_eq!(table.sorted(), all(0..30));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_restore_repeats_only_the_unfinished_call() {
    let rig = Rig::new();
    let (table, release) = (rig.table(), CancellationToken::new());
    let handle = start(first_is_slow(&rig, false, &release, &table).0).await;
    until_count(&handle, "rows.records", 29).await;
    rig.stop(handle).await;

    release.cancel();
    let (job, calls) = first_is_slow(&rig, false, &release, &table);
    rig.finish(job).await;
    assert_eq!((calls.get(), table.sorted()), (1, all(0..30)));
}

#[tokio::test(flavor = "multi_thread")]
async fn chained_calls_that_fill_each_other_still_drain() {
    let rig = Rig::new();
    let (job, table) = (rig.builder().channel_capacity(1).build(), rig.table());
    let slow = |_: TaskContext| async {
        tokio::task::yield_now().await;
        Ok(())
    };
    job.source("numbers", rig.numbers(0..500))
        .map_async("wide", 16, |n| async move { Ok(n) })
        .map_async("narrow", 1, |n| async move { Ok(n) })
        .route("deal", Deal::default(), 1)
        .apply("slow", Probe::calling(slow))
        .sink("rows", table.clone());
    rig.finish(job).await;
    assert_eq!(table.contents().rows, all(0..500));
}
