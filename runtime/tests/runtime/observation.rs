//! Metrics and spans.

use std::io;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use blobflow_runtime::TaskContext;

use crate::support::*;

#[tokio::test]
async fn metrics_can_be_read_during_the_run_and_after_it() {
    let rig = Rig::new();
    let job = rig.job();
    let measure = |context: TaskContext| async move {
        context.counter("batches").add(1);
        context.latency("wait").record(Duration::from_micros(100 + 100 * context.index() as u64));
        Ok(())
    };
    job.source("numbers", rig.numbers(0..100))
        .route("deal", Deal::default(), 2)
        .apply("work", Probe::calling(measure))
        .filter(|n| n % 3 == 0)
        .sink("rows", rig.table());
    rig.allow(30);
    let handle = start(job).await;
    until_count(&handle, "numbers.records", 30).await;
    checkpoint(&handle).await;

    let metrics = handle.metrics().clone();
    let (counters, latencies) = (metrics.counters(), metrics.latencies());
    let names =
        ["numbers.records", "work.records", "work.batches", "rows.records", "job.checkpoints"];
    assert_eq!(names.map(|name| counters[name]), [30, 30, 6, 10, 1]);
    assert_eq!(["job.checkpoint", "job.commit"].map(|name| latencies[name].count), [1, 1]);
    let wait = latencies["work.wait"];
    assert_eq!((wait.count, wait.p50.as_micros(), wait.max.as_micros()), (6, 100, 200));
    rig.stop(handle).await;
    assert_eq!(metrics.counter("job.checkpoints").get(), 2);
}

#[derive(Clone, Default)]
struct Log(Arc<Mutex<Vec<u8>>>);

impl io::Write for Log {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.lock().unwrap().write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[tokio::test]
async fn events_carry_the_name_of_their_task() {
    let log = Log::default();
    let writer = log.clone();
    // Only a global subscriber sees the runtime's blocking threads.
    let subscriber = tracing_subscriber::fmt().without_time().with_target(false).with_ansi(false);
    subscriber.with_writer(move || writer.clone()).init();

    let rig = Rig::new();
    let job = rig.job();
    let speak = |context: TaskContext| async move {
        tracing::info!("in process");
        let (done, finished) = tokio::sync::oneshot::channel();
        context.spawn(async move {
            tracing::info!("in spawn");
            done.send(()).unwrap();
            Ok(())
        });
        finished.await?;
        Ok(context.blocking(|| tracing::info!("in blocking")).await?)
    };
    job.source("numbers", rig.numbers(0..10))
        .route("deal", Deal::default(), 2)
        .apply("speak", Probe::calling(speak))
        .sink("heard", rig.table());
    rig.finish(job).await;

    let log = String::from_utf8(log.0.lock().unwrap().clone()).unwrap();
    for (task, event) in [
        ("speak > heard #0", "in process"),
        ("speak > heard #1", "in spawn"),
        ("speak > heard #1", "in blocking"),
        ("heard > commit", "committing"),
    ] {
        assert!(log.contains(&format!("task{{name={task:?}}}: {event}")), "{event} of {task}");
    }
}
