//! How watermarks are made for each split, and how they pass through a job.

use std::sync::Arc;
use std::time::{Duration, UNIX_EPOCH};

use blobflow_runtime::{Clock, JobHandle, Stream};
use blobflow_timers::{AddWatermarks, KeyedTimers, Watermarks};
use tokio::sync::{Semaphore, watch};

use crate::support::*;

/// A log whose offsets are times in milliseconds.
struct Splits {
    rig: Rig,
    clock: Clock,
    log: watch::Sender<Log>,
}

impl Splits {
    fn new(lengths: impl Into<Offsets>) -> Self {
        let log = watch::Sender::new(Log { lengths: lengths.into(), is_closed: false });
        Self { rig: Rig::new(), clock: Clock::manual(UNIX_EPOCH), log }
    }

    async fn start(&self, tasks: usize, idle_after: Duration) -> JobHandle {
        let job = self.rig.builder().clock(self.clock.clone()).build();
        let watermarks = Watermarks::new(|it: &(u32, u64)| it.1, Duration::from_millis(1));
        job.parallel_source("log", tasks, || Reader::new(self.log.subscribe()))
            .watermarks("time", watermarks.split_by(|it| it.0).idle_after(idle_after))
            .key_by(1, |_| ())
            .process("end", |_: &mut Option<()>, _| None::<()>)
            .for_each(drop);
        start(job).await
    }

    fn grow(&self, split: u32, length: u64) {
        self.log.send_modify(|log| log.lengths.extend([(split, length)]));
    }
}

/// The last task's watermark in milliseconds, once it has had so many records and all before a
/// barrier.
async fn watermark_after(job: &JobHandle, records: u64) -> Option<i64> {
    until_count(job, "end.records", records).await;
    checkpoint(job).await;
    watermark(job)
}

fn watermark(job: &JobHandle) -> Option<i64> {
    let nanos = job.metrics().tasks().last()?.watermark.nanos;
    (nanos >= 0).then_some(nanos / 1_000_000)
}

#[tokio::test]
async fn time_follows_the_slowest_split_also_after_a_restore() {
    let splits = Splits::new([(0, 100), (1, 0), (2, 50)]);
    let job = splits.start(1, NEVER).await;
    assert_eq!(watermark_after(&job, 150).await, None);
    splits.grow(1, 20);
    assert_eq!(watermark_after(&job, 170).await, Some(18));
    splits.rig.stop(job).await;

    let job = splits.start(2, NEVER).await;
    splits.grow(1, 80);
    until(|| watermark(&job) == Some(48)).await;
    assert_eq!(watermark_after(&job, 60).await, Some(48));
    splits.rig.stop(job).await;
}

#[tokio::test]
async fn idle_splits_and_tasks_are_passed_over_until_they_give_records_again() {
    for tasks in [1, 2, 3] {
        let splits = Splits::new([(0, 10), (1, 30)]);
        let job = splits.start(tasks, secs(60)).await;
        until_count(&job, "end.records", 40).await;
        splits.clock.advance(secs(40));
        splits.grow(1, 50);
        until(|| watermark(&job) == Some(8)).await;
        assert_eq!(watermark_after(&job, 60).await, Some(8));
        splits.clock.advance(secs(40));
        until(|| watermark(&job) == Some(48)).await;

        splits.grow(0, 11);
        watermark_after(&job, 61).await;
        splits.grow(1, 99);
        assert_eq!(watermark_after(&job, 110).await, Some(48));
        splits.grow(0, 70);
        assert_eq!(watermark_after(&job, 169).await, Some(68));
        splits.rig.stop(job).await;
    }
}

#[tokio::test]
async fn a_watermark_passes_slow_work_that_came_after_it_and_none_that_came_before() {
    let (rig, gate) = (Rig::new(), Arc::new(Semaphore::new(0)));
    let (job, table, waiting) = (rig.job(), rig.table(), gate.clone());
    job.source("numbers", rig.numbers(0..99))
        .watermarks("time", Watermarks::new(|n: &u64| *n, Duration::ZERO))
        .map_async_unordered("slow", 99, move |n| {
            let gate = waiting.clone();
            async move {
                if n == 25 {
                    drop(gate.acquire().await?);
                }
                Ok(n)
            }
        })
        .key_by(1, |_| ())
        .event_time(|n| *n)
        .tumbling_window("end", Duration::from_millis(10), |count: &mut u64, _| *count += 1)
        .map(|window| (window.start_millis(), window.value))
        .sink("rows", table.clone());
    rig.allow(50);
    let job = start(job).await;
    assert_eq!(watermark_after(&job, 49).await, Some(19));
    gate.add_permits(1);
    until_rows(&job, &table, 4).await;
    assert_eq!(table.sorted(), [(0, 10), (10, 10), (20, 10), (30, 10)]);
    rig.stop(job).await;
}

#[tokio::test]
async fn a_split_does_not_fall_idle_while_its_task_has_no_room() {
    const IDLE_AFTER: Duration = Duration::from_millis(500);
    let (splits, gate) = (Splits::new([(0, 9), (1, 9)]), Arc::new(Semaphore::new(0)));
    let (job, waiting) = (splits.rig.job(), gate.clone());
    let watermarks = Watermarks::new(|it: &(u32, u64)| it.1, Duration::ZERO);
    job.parallel_source("log", 1, || Reader::new(splits.log.subscribe()))
        .watermarks("time", watermarks.split_by(|it| it.0).idle_after(IDLE_AFTER))
        .map_async("slow", 1, move |it| {
            let gate = waiting.clone();
            async move { Ok(gate.acquire().await.map(|_| it)?) }
        })
        .key_by(1, |_| ())
        .event_time(|it| it.1)
        .tumbling_window("end", Duration::from_millis(1), |_: &mut (), _| {})
        .for_each(drop);
    splits.log.send_modify(|log| log.is_closed = true);
    let job = start(job).await;
    let is_overdue = |(step, time): &(String, Duration)| step == "slow" && *time > IDLE_AFTER;
    until(|| job.metrics().tasks()[0].busy.iter().any(is_overdue)).await;
    gate.add_permits(1);
    // Had split 1 fallen idle, its records would be late.
    splits.rig.end(job).await.unwrap();
}

#[tokio::test]
async fn an_ended_inputs_watermark_counts_once_the_others_are_idle() {
    let splits = Splits::new([]);
    let job = splits.rig.builder().clock(splits.clock.clone()).build();
    let in_time = |numbers: Stream<u64>, name| {
        numbers.watermarks(name, Watermarks::new(|n: &u64| *n, Duration::ZERO))
    };
    let silent = job.parallel_source("log", 1, || Reader::new(splits.log.subscribe()));
    in_time(job.source("numbers", splits.rig.numbers(0..30)), "time")
        .union(in_time(silent.map(|it| it.1), "no-time"))
        .key_by(1, |_| ())
        .process("end", |_: &mut Option<()>, _| None::<()>)
        .for_each(drop);
    let job = start(job).await;
    assert_eq!(watermark_after(&job, 30).await, None);
    checkpoint(&job).await;
    splits.clock.advance(secs(60));
    until(|| watermark(&job) == Some(29)).await;
    splits.rig.stop(job).await;
}
