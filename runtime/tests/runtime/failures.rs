//! The first failure ends the job and is the one that is reported.

use std::future::{pending, ready};
use std::sync::{Arc, Mutex, mpsc};

use blobflow_runtime::{Job, Operator, Outcome, Saved, TaskContext, TaskError, async_trait};

use crate::support::*;

const WORKER: &str = "call > work > rows";

/// Each fail point of `every_role`, and the task that it runs in.
const ROLES: [(&str, &str); 14] = [
    ("source.open", "numbers > deal"),
    ("source.next", "numbers > deal"),
    ("router", "numbers > deal"),
    ("call", WORKER),
    ("operator", WORKER),
    ("spawned", WORKER),
    ("blocking", WORKER),
    ("writer.open", WORKER),
    ("writer.write", WORKER),
    ("writer.seal", WORKER),
    ("sink.open", "rows > commit"),
    ("sink.save", "rows > commit"),
    ("sink.commit", "rows > commit"),
    ("sink.applied", "rows > commit"),
];

fn every_role(rig: &Rig, job: Job, table: &Table<u64>) -> Job {
    async fn work(context: TaskContext, points: Points) -> Result<(), TaskError> {
        points.reach("operator")?;
        let (spawned, (done, finished)) = (points.clone(), tokio::sync::oneshot::channel());
        context.spawn(async move {
            spawned.reach("spawned")?;
            let _ = done.send(());
            Ok(())
        });
        if finished.await.is_err() {
            pending::<()>().await;
        }
        context.blocking(move || points.reach("blocking")).await?
    }
    let (in_call, in_work) = (rig.points.clone(), rig.points.clone());
    job.source("numbers", rig.numbers(0..50))
        .route("deal", Deal(Some(rig.points.clone())), 1)
        .map_async("call", 4, move |n| {
            let points = in_call.clone();
            async move { points.reach("call").map(|()| n) }
        })
        .apply("work", Probe::calling(move |context| work(context, in_work.clone())))
        .sink("rows", table.clone());
    job
}

async fn fails_in_each_role(fault: Fault, prefix: &str) {
    for (point, task) in ROLES {
        let rig = Rig::new();
        let table = rig.table();
        rig.inject(point, fault);
        let failure = task_failure(rig.run(every_role(&rig, rig.job(), &table)).await);
        assert_eq!(failure, (task.to_owned(), format!("{prefix}broken {point}")));
        assert_eq!(table.sorted().is_empty(), point != "sink.applied", "{point}");

        rig.repair(point);
        rig.finish(every_role(&rig, rig.job(), &table)).await;
        assert_eq!(table.sorted(), all(0..50), "{point}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn an_error_in_any_role_names_its_task() {
    fails_in_each_role(Fault::Error, "").await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_panic_in_any_role_names_its_task() {
    fails_in_each_role(Fault::Panic, "panic: ").await;
}

#[tokio::test(flavor = "multi_thread")]
async fn an_interrupt_in_any_role_cancels_and_is_never_restarted() {
    for (point, _) in ROLES {
        let rig = Rig::new();
        rig.inject(point, Fault::Interrupt);
        let job = every_role(&rig, rig.builder().restart(restarts(3)).build(), &rig.table());
        let handle = start(job).await;
        let restarts = handle.metrics().counter("job.restarts");
        assert_eq!(rig.end(handle).await.unwrap(), Outcome::Cancelled, "{point}");
        assert_eq!(restarts.get(), 0, "{point}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn the_first_failure_wins_over_those_that_follow_from_it() {
    let rig = Rig::new();
    let job = rig.job();
    let all_are_working = Arc::new(tokio::sync::Barrier::new(3));
    let work = move |context: TaskContext| {
        let all_are_working = all_are_working.clone();
        async move {
            all_are_working.wait().await;
            if context.index() == 1 {
                return Err(TaskError::failed("the cause"));
            }
            context.token().cancelled().await;
            Err(TaskError::failed("a consequence"))
        }
    };
    job.source("numbers", rig.numbers(0..u64::MAX))
        .route("deal", Deal::default(), 3)
        .apply("work", Probe::calling(work))
        .for_each(drop);
    assert_eq!(task_failure(rig.run(job).await), ("work #1".into(), "the cause".into()));
}

/// Ends its background work by firing the token when it is dropped.
struct Guarded(Option<TaskContext>, Points);

impl Drop for Guarded {
    fn drop(&mut self) {
        self.0.iter().for_each(|context| context.token().cancel());
        self.1.reach("drop").unwrap();
    }
}

#[async_trait]
impl Operator for Guarded {
    type In = u64;
    type Out = u64;

    async fn open(&mut self, context: &TaskContext, _: &Saved) -> Result<(), TaskError> {
        self.0 = Some(context.clone());
        Ok(())
    }

    async fn process(&mut self, records: Vec<u64>) -> Result<Vec<u64>, TaskError> {
        self.1.reach("operator").map(|()| records)
    }
}

fn guarded(rig: &Rig, table: &Table<u64>) -> Job {
    let (job, points) = (rig.job(), rig.points.clone());
    job.source("numbers", rig.numbers(0..20))
        .apply("guarded", move || Guarded(None, points.clone()))
        .sink("rows", table.clone());
    job
}

#[tokio::test]
async fn what_dropping_a_node_sets_off_does_not_change_the_ending() {
    let rig = Rig::new();
    let table = rig.table();
    for fault in [Fault::Error, Fault::Panic] {
        rig.inject("operator", fault);
        let (_, cause) = task_failure(rig.run(guarded(&rig, &table)).await);
        assert!(cause.ends_with("broken operator"), "{cause}");
    }
    rig.repair("operator");
    rig.finish(guarded(&rig, &table)).await;
    assert_eq!(table.sorted(), all(0..20));
}

#[tokio::test]
async fn a_panic_in_drop_prevents_the_last_commit() {
    let rig = Rig::new();
    let table = rig.table();
    rig.inject("drop", Fault::Panic);
    assert_eq!(task_failure(rig.run(guarded(&rig, &table)).await).1, "panic: broken drop");
    assert_eq!(table.sorted(), []);
}

#[tokio::test]
async fn a_cancelled_task_cleans_up_even_if_dropping_a_node_panics() {
    let rig = Rig::new();
    let table = rig.table();
    rig.inject("drop", Fault::Panic);
    rig.allow(BATCH);
    let handle = start(guarded(&rig, &table)).await;
    until_count(&handle, "rows.records", BATCH).await;
    rig.cancel(handle).await;
}

#[tokio::test]
async fn a_panic_in_blocking_work_counts_when_nobody_waits_for_it() {
    let rig = Rig::new();
    rig.allow(BATCH);
    let job = rig.job();
    let abandon = |context: TaskContext| async move {
        let (abandoned, wait) = mpsc::channel::<()>();
        let work = context.blocking(move || {
            let _ = wait.recv();
            panic!("unseen");
        });
        assert!(futures::FutureExt::now_or_never(work).is_none());
        drop(abandoned);
        Ok(())
    };
    job.source("numbers", rig.numbers(0..100))
        .apply("work", Probe::calling(abandon))
        .for_each(drop);
    assert_eq!(task_failure(rig.run(job).await).1, "panic: unseen");
}

#[tokio::test]
async fn a_panic_in_a_function_or_a_factory_is_a_failure() {
    let rig = Rig::new();
    let job = rig.job();
    job.source("numbers", rig.numbers(0..5)).map(|n| assert!(n < 3, "too big")).for_each(drop);
    assert_eq!(task_failure(rig.run(job).await), ("numbers".into(), "panic: too big".into()));

    let job = rig.job();
    let factory = || -> Guarded { panic!("no operator") };
    job.source("numbers", rig.numbers(0..5)).apply("work", factory).for_each(drop);
    assert!(refusal(job).await.to_string().contains("no operator"));
    assert_eq!(names_in(&rig.path("spill")), [""; 0]);
}

#[tokio::test]
async fn background_work_is_dropped_before_the_job_ends() {
    let rig = Rig::new();
    let (job, held) = (rig.job(), Arc::new(Mutex::new(())));
    let watched = Arc::downgrade(&held);
    let spawn = move |context: TaskContext| {
        let held = held.clone();
        context.spawn(async move {
            let _held = held;
            pending().await
        });
        ready(Ok(()))
    };
    job.source("numbers", rig.numbers(0..30)).apply("work", Probe::calling(spawn)).for_each(drop);
    rig.finish(job).await;
    assert_eq!(watched.strong_count(), 0);
}
