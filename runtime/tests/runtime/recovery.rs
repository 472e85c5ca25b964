//! Whatever disturbs a job, its output is that of an undisturbed run.

use std::time::Duration;

use blobflow_runtime::{Job, JobBuilder, JobHandle, Outcome};

use crate::support::*;

/// The steps of a checkpoint in their order. `sink.applied` fails a commit that took effect.
const STEPS: [&str; 9] = [
    "sink.save",
    "writer.seal",
    "checkpoint.before_save",
    "checkpoint.before_publish",
    "checkpoint.after_save",
    "sink.commit",
    "sink.applied",
    "commit.after",
    "commit.after_record",
];
const SHORT: u64 = 60;
const RECORDS: u64 = 600;
const KEYS: u64 = 17;

/// Two sources, async calls, keyed state and two sinks.
struct Pipeline {
    rig: Rig,
    rows: Table<u64>,
    sums: Table<(u64, u64)>,
}

impl Pipeline {
    fn new() -> Self {
        let rig = Rig::new();
        Self { rows: rig.table(), sums: rig.table(), rig }
    }

    fn job(&self, builder: JobBuilder, tasks: usize) -> Job {
        let (job, points) = (builder.name("mix").build(), self.rig.points.clone());
        let call = move |n| {
            let points = points.clone();
            async move {
                for _ in 0..n % 5 {
                    tokio::task::yield_now().await;
                }
                points.reach("call").map(|()| n)
            }
        };
        let (rows, summed) = job
            .source("short", self.rig.numbers(0..SHORT))
            .union(job.source("long", self.rig.numbers(SHORT..RECORDS)))
            .route("deal", Deal::default(), tasks)
            .map_async_unordered("call", 3, call)
            .fork();
        rows.sink("rows", self.rows.clone());
        summed
            .key_by(tasks % 3 + 1, |n| n % KEYS)
            .fold("sum", |sum: &mut u64, n| *sum += n)
            .map_async("pass", 2, |sum| async move { Ok(sum) })
            .sink("sums", self.sums.clone());
        job
    }

    #[track_caller]
    fn assert_complete(&self, case: &str) {
        let sum = |key| (key, (0..RECORDS).filter(|n| n % KEYS == key).sum());
        assert_eq!(self.rows.sorted(), all(0..RECORDS), "{case}");
        assert_eq!(self.sums.sorted(), (0..KEYS).map(sum).collect::<Vec<_>>(), "{case}");
    }

    /// Starts, and waits until rows are written and the long source is held at `allowed`.
    async fn start_until(&self, builder: JobBuilder, allowed: u64) -> JobHandle {
        self.rig.allow(allowed);
        let handle = start(self.job(builder, 2)).await;
        until_count(&handle, "rows.records", allowed).await;
        handle
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn an_undisturbed_run_is_complete_at_any_parallelism() {
    for tasks in 1..=4 {
        let pipeline = Pipeline::new();
        pipeline.rig.finish(pipeline.job(pipeline.rig.builder(), tasks)).await;
        pipeline.assert_complete(&format!("{tasks} tasks"));
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_fault_at_any_step_of_the_first_a_later_or_the_last_checkpoint_is_recovered() {
    for (step, which) in
        STEPS.iter().flat_map(|step| ["first", "later", "last"].map(|it| (step, it)))
    {
        let pipeline = Pipeline::new();
        let (rig, case) = (&pipeline.rig, format!("{step} in the {which} checkpoint"));
        let handle = pipeline.start_until(rig.builder(), 100).await;
        if which != "first" {
            checkpoint(&handle).await;
            rig.allow(300);
            until_count(&handle, "rows.records", 200).await;
        }
        rig.faults.fail_nth(step, 1);
        match which {
            "last" => rig.allow_all(),
            _ => assert!(within(handle.checkpoint()).await.is_err(), "{case}"),
        }
        let error = rig.end(handle).await.expect_err(&case).to_string();
        assert!(error.contains(&format!("injected fault at {step}")), "{case}: {error}");

        rig.allow_all();
        rig.finish(pipeline.job(rig.builder(), 3)).await;
        pipeline.assert_complete(&case);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_restart_recovers_from_a_fault_at_any_step_also_during_recovery() {
    for step in STEPS {
        let pipeline = Pipeline::new();
        let rig = &pipeline.rig;
        let handle = pipeline.start_until(rig.builder().restart(restarts(2)), 100).await;
        let restarts = handle.metrics().counter("job.restarts");
        rig.faults.fail_nth(step, 1);
        rig.faults.fail_nth("sink.open", 2);
        rig.allow_all();
        assert_eq!(rig.end(handle).await.unwrap(), Outcome::Finished, "{step}");
        assert_eq!(restarts.get(), 2, "{step}");
        pipeline.assert_complete(step);
    }
}

#[tokio::test]
async fn a_checkpoint_is_stored_before_its_commit_which_recovery_repeats_before_writers_open() {
    let rig = Rig::new();
    let table = rig.table();
    rig.faults.fail_nth("sink.commit", 1);
    task_failure(rig.run(rig.copy(rig.builder(), 40, &table)).await);
    assert_eq!(names_in(&rig.path("state"))[..3], ["attempt", "checkpoint-1", "lock"]);

    table.contents().calls.clear();
    rig.finish(rig.copy(rig.builder(), 40, &table)).await;
    assert_eq!(table.sorted(), all(0..40));
    let contents = table.contents();
    assert_eq!(contents.calls, ["open 1", "commit 1", "writer", "writer", "commit 2"]);
    assert_eq!(contents.restored, [1]);
    assert_eq!(contents.epochs.len(), 1, "one commit user");
}

#[tokio::test(flavor = "multi_thread")]
async fn any_mix_of_checkpoints_stops_faults_and_rescaling_gives_the_same_output() {
    let points = [&STEPS[..], &["source.next", "call", "writer.write", "sink.open"]].concat();
    for seed in 0..16 {
        let (pipeline, mut random) = (Pipeline::new(), fastrand::Rng::with_seed(seed));
        let rig = &pipeline.rig;
        for allowed in (1..=6).map(|run| run * RECORDS / 6) {
            let point = *random.choice(&points).unwrap();
            rig.faults.fail_nth(point, random.u64(1..6));
            rig.allow(allowed);
            let builder = rig
                .builder()
                .checkpoint_every(*random.choice(&[Duration::from_millis(1), NEVER]).unwrap())
                .channel_capacity(random.usize(1..4))
                .restart(restarts(random.u32(..2)));
            let handle = start(pipeline.job(builder, random.usize(1..5))).await;
            let (written, enough) = (handle.metrics().counter("rows.records"), random.u64(..60));
            tokio::select! {
                () = handle.ended() => {}
                () = until(|| written.get() >= enough) => {}
            }
            for _ in 0..random.u8(..3) {
                let _ = within(handle.checkpoint()).await;
            }
            if random.bool() {
                handle.stop()
            } else {
                handle.cancel()
            }
            if let Err(error) = rig.end(handle).await {
                assert!(error.to_string().contains("injected fault"), "seed {seed}: {error}");
            }
            rig.repair(point);
        }
        rig.allow_all();
        rig.finish(pipeline.job(rig.builder(), random.usize(1..5))).await;
        pipeline.assert_complete(&format!("seed {seed}"));
    }
}

#[tokio::test]
async fn a_job_with_no_name_notices_lost_state_and_another_folder_is_another_job() {
    let rig = Rig::new();
    let table = rig.table();
    rig.finish(rig.copy(rig.builder(), 10, &table)).await;
    std::fs::remove_dir_all(rig.path("state")).unwrap();
    let ending = rig.run(rig.copy(rig.builder(), 10, &table)).await;
    assert_eq!(task_failure(ending).1, "the state was lost");
    rig.finish(rig.copy(blobflow_runtime::Job::builder(rig.path("other")), 10, &table)).await;
    assert_eq!(table.sorted().len(), 20);
}
