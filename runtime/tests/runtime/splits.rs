//! A parallel source reads each split once, at any parallelism.

use std::sync::Mutex;

use blobflow_runtime::{Job, JobError, Operator, Saved, TaskContext, TaskError, async_trait};
use tokio::sync::watch;

use crate::support::*;

struct Case {
    rig: Rig,
    log: watch::Sender<Log>,
    reader: Reader,
    table: Table<(u32, u64)>,
}

impl Case {
    fn new(partitions: u32) -> Self {
        let (rig, (sender, log)) = (Rig::new(), watch::channel(Log::default()));
        let case = Self { table: rig.table(), rig, log: sender, reader: Reader::new(log) };
        case.append(0..partitions);
        case
    }

    /// Adds ten records to each of `partitions`.
    fn append(&self, partitions: std::ops::Range<u32>) {
        self.log
            .send_modify(|log| partitions.for_each(|it| *log.lengths.entry(it).or_default() += 10));
    }

    fn close(&self) {
        self.log.send_modify(|log| log.is_closed = true);
    }

    fn job(&self, tasks: usize) -> Job {
        self.reader.opened.lock().unwrap().clear();
        let job = self.rig.builder().restart(restarts(1)).build();
        job.parallel_source("log", tasks, || self.reader.clone()).sink("rows", self.table.clone());
        job
    }

    async fn read_and_stop(&self, tasks: usize, records: u64) {
        let handle = start(self.job(tasks)).await;
        until_count(&handle, "log.records", records).await;
        self.rig.stop(handle).await;
    }

    fn opened(&self) -> Vec<Option<Vec<u32>>> {
        self.reader.opened.lock().unwrap().values().cloned().collect()
    }

    #[track_caller]
    fn assert_complete(&self) {
        assert_eq!(self.table.sorted(), self.log.borrow().records());
        assert_eq!(*self.reader.acknowledged.lock().unwrap(), self.log.borrow().lengths);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn splits_are_dealt_again_at_any_parallelism() {
    let case = Case::new(3);
    case.read_and_stop(2, 30).await;
    assert_eq!(case.opened(), [None, None]);

    case.append(0..4);
    case.read_and_stop(5, 40).await;
    assert_eq!(case.opened(), [vec![0], vec![1], vec![2], vec![], vec![]].map(Some));

    case.append(2..6);
    case.close();
    case.rig.finish(case.job(1)).await;
    assert_eq!(case.opened(), [Some(vec![0, 1, 2, 3])]);
    case.assert_complete();
}

#[tokio::test(flavor = "multi_thread")]
async fn splits_that_appear_in_a_run_survive_a_fault_at_each_step() {
    for step in ["writer.seal", "checkpoint.before_publish", "sink.commit", "commit.after"] {
        let case = Case::new(2);
        let handle = start(case.job(3)).await;
        until_count(&handle, "log.records", 20).await;
        checkpoint(&handle).await;
        case.append(1..5);
        until_count(&handle, "log.records", 60).await;
        let once = Mutex::new(Some(std::io::Error::other("broken")));
        case.rig.faults.on(step, move || once.lock().unwrap().take().map_or(Ok(()), Err));
        checkpoint(&handle).await;
        assert_eq!(handle.metrics().counter("job.restarts").get(), 1, "{step}");
        case.close();
        case.rig.end(handle).await.unwrap();
        case.assert_complete();
    }
}

#[tokio::test]
async fn a_split_that_is_unlisted_for_a_run_keeps_its_position() {
    let case = Case::new(3);
    case.read_and_stop(3, 30).await;
    case.log.send_modify(|log| log.lengths.retain(|split, _| *split != 1));
    case.read_and_stop(2, 0).await;
    case.log.send_modify(|log| log.lengths.extend([(1, 15)]));
    case.close();
    case.rig.finish(case.job(4)).await;
    case.assert_complete();
}

#[tokio::test]
async fn reading_another_tasks_split_commits_nothing() {
    let mut case = Case::new(2);
    case.reader.takes_all = true;
    case.close();
    let (_, cause) = task_failure(case.rig.run(case.job(2)).await);
    assert!(cause.contains("dealt to another task"), "{cause}");
    assert_eq!(case.table.sorted(), []);
}

#[tokio::test]
async fn a_plain_source_can_become_parallel_and_refuses_to_lose_splits_on_the_way_back() {
    let case = Case::new(3);
    let plain = || {
        let job = case.rig.job();
        job.source("log", case.reader.clone()).sink("rows", case.table.clone());
        job
    };
    case.close();
    case.rig.finish(plain()).await;
    case.append(0..4);
    case.rig.finish(case.job(2)).await;
    case.assert_complete();
    let (_, cause) = task_failure(case.rig.run(plain()).await);
    assert!(cause.contains("`Job::parallel_source`"), "{cause}");
    assert!(matches!(refusal(case.job(0)).await, JobError::Invalid(_)));
}

#[tokio::test]
async fn keyed_state_directly_behind_a_parallel_source_is_refused() {
    struct Keyed;

    #[async_trait]
    impl Operator for Keyed {
        type In = (u32, u64);
        type Out = ();

        async fn open(&mut self, context: &TaskContext, _: &Saved) -> Result<(), TaskError> {
            context.owns(&0_u32);
            Ok(())
        }

        async fn process(&mut self, _: Vec<Self::In>) -> Result<Vec<()>, TaskError> {
            Ok(Vec::new())
        }
    }

    let case = Case::new(2);
    case.close();
    let job = case.rig.job();
    job.parallel_source("log", 2, || case.reader.clone()).apply("keyed", || Keyed).for_each(drop);
    let (_, cause) = task_failure(case.rig.run(job).await);
    assert!(cause.contains("does not route by key"), "{cause}");
}
