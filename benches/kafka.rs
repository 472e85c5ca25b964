//! The Kafka source against a bare `rdkafka` consumer, and the time from a record's arrival to its
//! snapshot. The broker is librdkafka's mock, in this process.
//!
//! `cargo bench --features kafka --bench kafka [-- RECORDS [SECONDS]]`

use std::error::Error;
use std::hint::black_box;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use blobflow::kafka::KafkaRows;
use blobflow::kafka::testing::MockTopic;
use blobflow::kafka::testing::rdkafka::consumer::{BaseConsumer, Consumer};
use blobflow::kafka::testing::rdkafka::producer::{BaseProducer, BaseRecord};
use blobflow::kafka::testing::rdkafka::{Message, Offset, TopicPartitionList};
use blobflow::prelude::*;
use blobflow::runtime::Latency;
use blobflow::testing::{Behaviour, Origin};

const TOPIC: &str = "bench";
/// The mock keeps 5 MiB of each partition.
const PARTITION_RECORDS: u64 = 32_000;
const ROUNDS: usize = 5;
const ARRIVALS_PER_SECOND: u32 = 200;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

type Fallible<T> = Result<T, Box<dyn Error>>;

#[tokio::main]
async fn main() -> Fallible<()> {
    let mut numbers = std::env::args().filter_map(|it| it.parse::<u64>().ok());
    rates(numbers.next().unwrap_or(2_000_000)).await?;
    latency(numbers.next().unwrap_or(20)).await
}

/// Each rate runs from the first record to the last, so that connecting does not count.
async fn rates(records: u64) -> Fallible<()> {
    let partitions = records.div_ceil(PARTITION_RECORDS) as i32;
    let (topic, records) =
        (MockTopic::start(TOPIC, partitions)?, partitions as u64 * PARTITION_RECORDS);
    let record =
        |id| format!(r#"{{"id":{id:<8},"url":"https://images.example.com/photos/{id:040}.jpg"}}"#);
    for partition in 0..partitions {
        topic.append(partition, (0..PARTITION_RECORDS).map(record))?;
    }
    let kafka = topic.kafka().until_end(true);
    let rows = KafkaRows::new(kafka.clone()).columns(["id", "url"]);
    let mut times = [const { Vec::new() }; 3];
    for _ in 0..ROUNDS {
        times[0].push(bare(&topic, partitions, records)?);
        times[1].push(through_job(kafka.records(), records, |_| 1).await?);
        times[2].push(through_job(rows.batches(), records, RecordBatch::num_rows).await?);
    }
    let rates = times.map(|mut times| {
        times.sort();
        records as f64 / times[ROUNDS / 2].as_secs_f64()
    });
    println!(
        "{records} records of {} bytes in {partitions} partitions, median of {ROUNDS}",
        record(0).len()
    );
    for (name, rate) in ["bare consumer", "raw records", "JSON rows"].into_iter().zip(rates) {
        println!("{name:14}{rate:10.0} records/s {:4.0}%", rate / rates[0] * 100.0);
    }
    Ok(())
}

/// Polls and looks at each value, without a copy. It has the source's settings for fetching, as
/// librdkafka's defaults would leave it idle for most of the time.
fn bare(topic: &MockTopic, partitions: i32, records: u64) -> Fallible<Duration> {
    let mut config = topic.config();
    config.set("group.id", "bare").set("enable.auto.commit", "false");
    config.set("fetch.queue.backoff.ms", "10").set("fetch.wait.max.ms", "100");
    let (consumer, mut all): (BaseConsumer, _) = (config.create()?, TopicPartitionList::new());
    all.add_partition_range(TOPIC, 0, partitions - 1);
    all.set_all_offsets(Offset::Beginning)?;
    consumer.assign(&all)?;
    let mut first = None;
    for message in consumer.iter().take(records as usize) {
        black_box(message?.payload());
        first.get_or_insert_with(Instant::now);
    }
    Ok(first.ok_or("no record came")?.elapsed())
}

async fn through_job<S: Source>(
    source: S,
    records: u64,
    count: fn(&S::Item) -> usize,
) -> Fallible<Duration> {
    let (state, seen) = (tempfile::tempdir()?, Arc::new(Mutex::new((0, Vec::new()))));
    let (job, tally) =
        (Job::builder(state.path()).checkpoint_every(Duration::from_secs(1)).build(), seen.clone());
    let stream = job.source("kafka", source).map_batches(move |items| {
        let mut tally = tally.lock().unwrap();
        tally.0 += black_box(items).iter().map(count).sum::<usize>() as u64;
        tally.1.push(Instant::now());
        Ok(Vec::<()>::new())
    });
    stream.for_each(drop);
    job.start().await?.wait().await?;
    let (total, times) = &*seen.lock().unwrap();
    assert_eq!(*total, records);
    Ok(times[times.len() - 1] - times[0])
}

/// Ingests URLs of 10 kB from loopback into a table. The n-th row to be committed is taken for the
/// n-th record sent, which holds unless fetches overtake each other across a checkpoint.
async fn latency(seconds: u64) -> Fallible<()> {
    let (topic, origin, lake) =
        (MockTopic::start(TOPIC, 1)?, Origin::start()?, tempfile::tempdir()?);
    let table = Table::new(lake.path(), "images")?;
    let job = Job::builder(table.state_dir("bench")).checkpoint_every(Duration::from_secs(1));
    let sink =
        BlobSink::new(table).fetcher(Fetcher::builder().no_proxy().build()?).fetch("url", "image");
    let rows = KafkaRows::new(topic.kafka()).columns(["url"]);
    let running = Ingest::from_kafka(rows, sink).start(job.build()).await?;
    let committed = running.metrics().counter("sink.committed.rows");
    let producer: BaseProducer = topic.config().set("linger.ms", "0").create()?;

    let (total, waits) = (seconds as usize * ARRIVALS_PER_SECOND as usize, Latency::default());
    let (mut sent, mut measured) = (Vec::new(), 0);
    let mut ticks = tokio::time::interval(Duration::from_secs(1) / ARRIVALS_PER_SECOND);
    while measured < total {
        tokio::select! {
            _ = ticks.tick() => {}
            () = running.ended() => break,
        }
        if sent.len() < total {
            let url = origin.url(Behaviour::Ok, 10_000, &sent.len().to_string());
            producer.send(BaseRecord::<(), _>::to(TOPIC).payload(&url)).map_err(|it| it.0)?;
            producer.poll(Duration::ZERO);
            sent.push(Instant::now());
        }
        let rows = committed.get() as usize;
        sent[measured..rows].iter().for_each(|sent| waits.record(sent.elapsed()));
        measured = rows;
    }
    running.stop();
    running.wait().await?;
    let waits = waits.summary();
    println!(
        "arrival to snapshot, {} records at {ARRIVALS_PER_SECOND}/s: p50 {:.2?}, p99 {:.2?}, max {:.2?}",
        waits.count, waits.p50, waits.p99, waits.max
    );
    Ok(())
}
