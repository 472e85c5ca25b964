//! Side outputs, and the errors that a user's function may return.

use blobflow_runtime::{BoxError, Cancelled, TaskError};

use crate::support::*;

#[tokio::test]
async fn each_record_takes_one_branch_exactly_once_through_a_restart() {
    let rig = Rig::new();
    let (small, large, failed) = (rig.table(), rig.table(), rig.table());
    let job = rig.builder().restart(restarts(1)).build();
    let (numbers, failures) = job
        .source("numbers", rig.numbers(0..40))
        .route("deal", Deal::default(), 2)
        .try_map(|n| if n % 10 == 0 { Err(format!("round {n}")) } else { Ok(n) });
    let (below, others) = numbers.split(|n| *n < 20);
    below.sink("small", small.clone());
    others.sink("large", large.clone());
    failures.sink("failed", failed.clone());

    rig.allow(15);
    let handle = start(job).await;
    until_count(&handle, "numbers.records", 15).await;
    checkpoint(&handle).await;
    assert_eq!(failed.sorted(), ["round 0", "round 10"]);
    rig.faults.fail_nth("checkpoint.before_publish", 1);
    rig.allow_all();
    rig.end(handle).await.unwrap();
    assert_eq!(small.sorted(), [all(1..10), all(11..20)].concat());
    assert_eq!(large.sorted(), [all(21..30), all(31..40)].concat());
    assert_eq!(failed.sorted(), ["round 0", "round 10", "round 20", "round 30"]);
}

#[tokio::test]
async fn a_side_output_needs_a_sink() {
    let rig = Rig::new();
    let job = rig.job();
    job.source("numbers", rig.numbers(0..1)).split(|_| true).0.for_each(drop);
    assert!(refusal(job).await.to_string().contains("needs a sink"));
}

#[tokio::test]
async fn question_mark_takes_anyhow_and_boxed_errors() {
    async fn cause_of(fail: fn() -> Result<(), TaskError>) -> String {
        let rig = Rig::new();
        let job = rig.job();
        let numbers = job.source("numbers", rig.numbers(0..1));
        numbers.map_batches(move |batch| fail().map(|()| batch)).for_each(drop);
        task_failure(rig.run(job).await).1
    }
    assert_eq!(cause_of(|| Err(anyhow::anyhow!("from anyhow"))?).await, "from anyhow");
    assert_eq!(cause_of(|| Err(BoxError::from("boxed"))?).await, "boxed");
    assert!(matches!(TaskError::from(BoxError::from(Cancelled)), TaskError::Cancelled));
}
