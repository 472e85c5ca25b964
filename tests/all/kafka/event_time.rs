//! Event time over a topic's partitions.

use super::*;

/// The last task's watermark in milliseconds.
fn watermark(job: &JobHandle) -> i64 {
    job.metrics().tasks().last().unwrap().watermark.nanos / 1_000_000
}

#[tokio::test(flavor = "multi_thread")]
async fn time_waits_for_each_partition_of_a_shard_also_after_rescaling() {
    let (scratch, topic) = (Scratch::new(), topic(6));
    let start = async |tasks| {
        let (job, kafka) = (scratch.job().build(), topic.kafka().shard(0, 2));
        let time = |it: &Record| {
            str::from_utf8(it.value.as_ref().unwrap()).unwrap().parse::<u64>().unwrap()
        };
        job.parallel_source("topic", tasks, || kafka.records())
            .watermarks("time", Watermarks::new(time, Duration::ZERO).split_by(|it| it.partition))
            .key_by(1, |_| ())
            .event_time(time)
            .tumbling_window("count", Duration::from_millis(1), |_: &mut (), _| {})
            .for_each(drop);
        job.start().await.unwrap()
    };
    append(&topic, 0, 0..90);
    append(&topic, 4, 0..60);
    let job = start(1).await;
    until(&job, "count.records", 150).await;
    append(&topic, 2, 0..10);
    eventually(|| watermark(&job) == 9).await;
    job.stop();
    scratch.wait(job).await.unwrap();

    let job = start(3).await;
    append(&topic, 2, 10..70);
    eventually(|| watermark(&job) == 59).await;
    job.stop();
    scratch.wait(job).await.unwrap();
}
