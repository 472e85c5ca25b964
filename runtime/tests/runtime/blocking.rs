//! `map_blocking`.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, RwLock};

use crate::support::*;

#[tokio::test]
#[expect(clippy::await_holding_lock, reason = "the lock holds back the calls")]
async fn a_checkpoint_does_not_wait_for_the_calls_and_a_restore_repeats_them_in_order() {
    let (rig, calls, door) = (Rig::new(), Arc::new(AtomicU64::new(0)), Arc::new(RwLock::new(())));
    let table = rig.table();
    let job = || {
        let (job, calls, door) = (rig.job(), calls.clone(), door.clone());
        let double = move |n: u64| {
            calls.fetch_add(1, Ordering::SeqCst);
            drop(door.read());
            Ok(2 * n)
        };
        let numbers = job.source("numbers", rig.numbers(0..100));
        numbers.map_blocking("double", 3, double).sink("rows", table.clone());
        job
    };
    let closed = door.write().unwrap();
    let handle = start(job()).await;
    until(|| calls.load(Ordering::SeqCst) == 3).await;
    checkpoint(&handle).await;
    handle.cancel();
    drop(closed);
    rig.end(handle).await.unwrap();
    assert_eq!((calls.load(Ordering::SeqCst), table.sorted()), (3, vec![]));

    rig.finish(job()).await;
    assert_eq!(table.contents().rows, Vec::from_iter((0..100).map(|n| 2 * n)));
}

#[tokio::test]
async fn a_panic_in_a_call_fails_the_job() {
    let rig = Rig::new();
    let job = rig.job();
    let numbers = job.source("numbers", rig.numbers(0..5));
    numbers.map_blocking::<(), _>("work", 2, |_| panic!("no good")).for_each(drop);
    assert_eq!(task_failure(rig.run(job).await).1, "panic: no good");
}
