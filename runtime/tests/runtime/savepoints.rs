//! Keeping a job's state under a name, and starting other jobs from it.

use blobflow_runtime::{Job, JobBuilder, JobError, StateDir};

use crate::support::*;

/// Emits how many records each key has had. Its state is large enough for files.
fn counting(
    rig: &Rig,
    job: JobBuilder,
    tasks: usize,
    sink: &str,
    table: &Table<(u64, u64)>,
) -> Job {
    let job = job.spill_root(rig.path("spill")).checkpoint_every(NEVER).build();
    job.source("numbers", rig.numbers(0..60))
        .key_by(tasks, |n| n % 20)
        .process("count", |state: &mut Option<(u64, String)>, n| {
            let (count, _) = state.get_or_insert_with(|| (0, "x".repeat(50_000)));
            *count += 1;
            Some((n, *count))
        })
        .sink(sink, table.clone());
    job
}

fn counts(numbers: std::ops::Range<u64>) -> Vec<(u64, u64)> {
    numbers.map(|n| (n, n / 20 + 1)).collect()
}

#[tokio::test]
async fn a_job_starts_from_a_savepoint_once_and_a_sink_that_is_ahead_names_the_way_on() {
    for is_shared in [false, true] {
        let rig = Rig::new();
        let old: StateDir =
            if is_shared { Bucket::default().dir() } else { rig.path("old").into() };
        let (first, second) = (rig.table(), rig.table());
        rig.allow(20);
        let handle = start(counting(&rig, Job::builder(old.clone()), 2, "rows", &first)).await;
        until_count(&handle, "rows.records", 20).await;
        assert_eq!(within(handle.savepoint("good")).await.unwrap(), 1);
        let taken = within(handle.savepoint("good")).await.unwrap_err().to_string();
        assert!(taken.contains("exists; choose another name"), "{taken}");
        assert!(matches!(within(handle.savepoint("../up")).await, Err(JobError::Invalid(_))));
        let beside = Job::builder(rig.path("beside")).start_from(old.clone(), "good");
        let beside = refusal(counting(&rig, beside, 2, "rows", &first)).await.to_string();
        assert!(beside.contains("still runs"), "{beside}");
        rig.allow_all();
        rig.end(handle).await.unwrap();
        assert_eq!(old.savepoints().await.unwrap(), ["good"]);

        let from = |name| Job::builder(rig.path("new")).start_from(old.clone(), name);
        let unknown = refusal(counting(&rig, from("god"), 2, "rows", &first)).await.to_string();
        assert!(unknown.contains(r#"does not exist; that folder has ["good"]"#), "{unknown}");
        let in_place = Job::builder(old.clone()).start_from(old.clone(), "good");
        let in_place = refusal(counting(&rig, in_place, 2, "rows", &first)).await.to_string();
        assert!(in_place.contains("a new state folder"), "{in_place}");
        let (_, ahead) =
            task_failure(rig.run(counting(&rig, from("good"), 2, "rows", &first)).await);
        assert!(
            ahead.contains("table is ahead") && ahead.contains(r#"drop_state("rows")"#),
            "{ahead}"
        );

        let job = || counting(&rig, from("good").drop_state("rows"), 2, "again", &second);
        rig.allow(30);
        let handle = start(job()).await;
        until_count(&handle, "again.records", 10).await;
        rig.stop(handle).await;
        old.remove_savepoint("good").await.unwrap();
        assert_eq!(old.savepoints().await.unwrap(), [""; 0]);
        rig.allow_all();
        rig.finish(job()).await;
        assert_eq!((first.sorted(), second.sorted()), (counts(0..60), counts(20..60)));
    }
}
