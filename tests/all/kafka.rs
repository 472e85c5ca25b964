//! The Kafka source and sink, on librdkafka's mock cluster.

mod avro;
mod command;
mod coordinator;
mod event_time;
mod proxy;
mod registry;
mod shards;
mod sink;

use std::ops::Range;
use std::sync::{Arc, Mutex};
use std::time::{Duration, UNIX_EPOCH};

use blobflow::kafka::testing::MockTopic;
use blobflow::kafka::testing::rdkafka::consumer::{BaseConsumer, CommitMode, Consumer};
use blobflow::kafka::testing::rdkafka::message::{Header, OwnedHeaders};
use blobflow::kafka::testing::rdkafka::producer::{BaseProducer, BaseRecord, Producer};
use blobflow::kafka::testing::rdkafka::types::{RDKafkaApiKey as Api, RDKafkaRespErr as Code};
use blobflow::kafka::testing::rdkafka::{Offset, TopicPartitionList};
use blobflow::kafka::{Kafka, KafkaError, KafkaRows, Record, Start};
use blobflow::prelude::*;
use blobflow::runtime::JobError;
use blobflow::testing::{Conformance, Trial};

use self::proxy::Proxy;
use crate::support::{PATIENCE, Scratch, eventually, in_time, until};

const TOPIC: &str = "uploads";
const GROUP: &str = "blobflow-uploads";
const OFTEN: Duration = Duration::from_millis(1);

fn topic(partitions: i32) -> MockTopic {
    MockTopic::start(TOPIC, partitions).unwrap()
}

fn append(topic: &MockTopic, partition: i32, numbers: Range<u32>) {
    topic.append(partition, numbers.map(|number| number.to_string())).unwrap();
}

/// Appends records with these keys and values. A value of `None` makes a tombstone.
fn append_keyed(topic: &MockTopic, records: &[(&str, Option<String>)]) {
    let producer: BaseProducer = topic.config().create().unwrap();
    for (key, value) in records {
        let record =
            BaseRecord { payload: value.as_ref(), ..BaseRecord::to(TOPIC).partition(0).key(*key) };
        producer.send(record).unwrap();
    }
    producer.flush(PATIENCE).unwrap();
}

/// Appends `count` records of 100 kB.
fn append_large(topic: &MockTopic, partition: i32, count: usize) {
    topic.append(partition, std::iter::repeat_n(&vec![b'0'; 100_000], count)).unwrap();
}

fn group(topic: &MockTopic, name: &str) -> BaseConsumer {
    topic.config().set("group.id", name).create().unwrap()
}

fn offsets_of(group: &BaseConsumer, partitions: i32) -> Vec<Option<i64>> {
    let mut list = TopicPartitionList::new();
    list.add_partition_range(TOPIC, 0, partitions - 1);
    let found = group.committed_offsets(list, PATIENCE).unwrap();
    found.elements().iter().map(|it| it.offset().to_raw().filter(|at| *at >= 0)).collect()
}

/// The runs of one job, and all that they have read. A run that stops or finishes repeats nothing.
struct Runs {
    scratch: Scratch,
    records: Arc<Mutex<Vec<Record>>>,
}

impl Runs {
    fn new() -> Self {
        Self { scratch: Scratch::new(), records: Arc::default() }
    }

    async fn start(&self, kafka: &Kafka, tasks: usize) -> JobHandle {
        let (job, records) = (self.scratch.job().build(), self.records.clone());
        job.parallel_source("kafka", tasks, || kafka.records())
            .for_each(move |record| records.lock().unwrap().push(record));
        job.start().await.unwrap()
    }

    async fn finish(&self, kafka: &Kafka, tasks: usize) {
        let job = self.start(&kafka.clone().until_end(true), tasks).await;
        assert_eq!(self.scratch.wait(job).await.unwrap(), Outcome::Finished);
    }

    async fn stop(&self, job: JobHandle) {
        job.stop();
        assert_eq!(self.scratch.wait(job).await.unwrap(), Outcome::Stopped);
    }

    async fn failure(&self, job: JobHandle) -> KafkaError {
        match self.scratch.wait(job).await {
            Err(JobError::Task { cause, .. }) => *cause.downcast().unwrap(),
            other => panic!("{other:?}"),
        }
    }

    async fn refusal(&self, kafka: &Kafka) -> KafkaError {
        self.failure(self.start(&kafka.clone().until_end(true), 1).await).await
    }

    #[track_caller]
    fn assert_read(&self, expected: impl IntoIterator<Item = u32>) {
        let number =
            |it: &Record| str::from_utf8(it.value.as_ref().unwrap()).unwrap().parse().unwrap();
        let mut numbers: Vec<u32> = self.records.lock().unwrap().iter().map(number).collect();
        numbers.sort();
        assert_eq!(numbers, Vec::from_iter(expected));
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn raw_records_keep_all_their_parts_under_each_compression() {
    let (topic, runs, value) = (topic(1), Runs::new(), [7; 1000]);
    let mut codecs = vec!["none", "gzip", "snappy", "lz4"];
    codecs.extend(cfg!(feature = "kafka-zstd").then_some("zstd"));
    for codec in &codecs {
        let producer: BaseProducer =
            topic.config().set("compression.type", *codec).create().unwrap();
        let headers = OwnedHeaders::new().insert(Header { key: "codec", value: Some(*codec) });
        let record = BaseRecord::to(TOPIC).key("key").payload(&value[..]).timestamp(5);
        producer.send(record.headers(headers)).unwrap();
        producer.send(BaseRecord::<_, ()>::to(TOPIC).key("gone").timestamp(6)).unwrap();
        producer.flush(PATIENCE).unwrap();
    }
    runs.finish(&topic.kafka(), 2).await;
    let records = runs.records.lock().unwrap();
    assert_eq!(records.len(), codecs.len() * 2);
    for ((pair, codec), offset) in records.chunks(2).zip(codecs).zip((0..).step_by(2)) {
        let (full, tombstone) = (&pair[0], &pair[1]);
        assert_eq!((full.partition, full.offset, full.timestamp), (0, offset, Some(5)));
        assert_eq!((&full.key, &full.value), (&Some(b"key".to_vec()), &Some(value.to_vec())));
        assert_eq!(full.headers, [("codec".to_owned(), Some(codec.into()))]);
        assert_eq!((&tombstone.key, &tombstone.value), (&Some(b"gone".to_vec()), &None));
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn the_group_follows_commits_and_is_never_believed() {
    let (topic, runs) = (topic(3), Runs::new());
    let (kafka, group) = (topic.kafka(), group(&topic, GROUP));
    append(&topic, 0, 0..10);
    append(&topic, 1, 10..30);
    let job = runs.start(&kafka, 2).await;
    until(&job, "kafka.records", 30).await;
    assert_eq!(offsets_of(&group, 3), [None; 3]);
    job.checkpoint().await.unwrap();
    eventually(|| offsets_of(&group, 3) == [10, 20, 0].map(Some)).await;
    runs.stop(job).await;

    append(&topic, 0, 30..40);
    append(&topic, 2, 40..45);
    let mut wrong = TopicPartitionList::new();
    for (partition, offset) in [(0, 18), (1, 0)] {
        wrong.add_partition_offset(TOPIC, partition, Offset::Offset(offset)).unwrap();
    }
    group.commit(&wrong, CommitMode::Sync).unwrap();
    runs.finish(&kafka, 4).await;
    assert_eq!(offsets_of(&group, 3), [20, 20, 5].map(Some));

    append(&topic, 1, 45..50);
    topic
        .cluster()
        .request_errors(Api::OffsetCommit, &[Code::RD_KAFKA_RESP_ERR_GROUP_AUTHORIZATION_FAILED]);
    runs.finish(&kafka, 1).await;
    assert_eq!(offsets_of(&group, 3), [20, 20, 5].map(Some));
    runs.assert_read(0..50);
}

#[tokio::test(flavor = "multi_thread")]
async fn added_partitions_are_read_from_their_start_though_the_job_began_at_the_end() {
    let (topic, runs) = (topic(4), Runs::new());
    let proxy = Proxy::editing(&topic);
    let kafka = proxy.kafka().start(Start::Latest).discover_every(OFTEN);
    append(&topic, 0, 900..910);
    proxy.list_partitions(1);
    runs.finish(&kafka, 3).await;
    runs.assert_read([]);

    (0..4).for_each(|nth| append(&topic, nth as i32, nth * 10..nth * 10 + 10));
    proxy.list_partitions(2);
    let job = runs.start(&kafka, 2).await;
    until(&job, "kafka.records", 20).await;
    runs.assert_read(0..20);
    proxy.list_partitions(4);
    until(&job, "kafka.records", 40).await;
    runs.stop(job).await;
    runs.assert_read(0..40);
}

#[tokio::test(flavor = "multi_thread")]
async fn an_unlisted_partition_or_topic_keeps_its_offsets() {
    let (topic, runs) = (topic(2), Runs::new());
    let proxy = Proxy::editing(&topic);
    append(&topic, 1, 0..10);
    runs.finish(&proxy.kafka(), 2).await;

    append(&topic, 0, 10..20);
    append(&topic, 1, 20..30);
    proxy.list_partitions(1);
    runs.finish(&proxy.kafka(), 1).await;
    runs.assert_read(0..20);

    topic.cluster().topic_error(TOPIC, Code::RD_KAFKA_RESP_ERR_UNKNOWN_TOPIC_OR_PART).unwrap();
    let job = runs.start(&topic.kafka(), 1).await;
    until(&job, "kafka.errors", 1).await;
    job.checkpoint().await.unwrap();
    topic.cluster().topic_error(TOPIC, Code::RD_KAFKA_RESP_ERR_NO_ERROR).unwrap();
    until(&job, "kafka.records", 10).await;
    runs.stop(job).await;
    runs.assert_read(0..30);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_new_job_starts_at_a_time_or_at_the_end_if_no_record_is_as_late() {
    let topic = topic(1);
    let proxy = Proxy::editing(&topic);
    let from = |seconds| proxy.kafka().start(Start::At(UNIX_EPOCH + Duration::from_secs(seconds)));
    append(&topic, 0, 0..10);
    proxy.index_time(5000, 6);
    let (within, beyond) = (Runs::new(), Runs::new());
    within.finish(&from(5), 1).await;
    beyond.finish(&from(9), 1).await;
    append(&topic, 0, 10..12);
    within.finish(&from(5), 1).await;
    beyond.finish(&from(9), 1).await;
    within.assert_read(6..12);
    beyond.assert_read(10..12);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_start_at_the_end_is_saved_at_once_or_refused() {
    let (topic, runs) = (topic(1), Runs::new());
    let kafka = topic.kafka().start(Start::Latest);
    let error = in_time(KafkaRows::new(kafka.clone()).schema()).await.unwrap_err().to_string();
    assert!(error.contains("uploads is empty") && error.contains("to earliest"), "{error}");

    let job = runs.start(&kafka, 2).await;
    until(&job, "job.checkpoints", 1).await;
    job.cancel();
    runs.scratch.wait(job).await.unwrap();
    append(&topic, 0, 0..3);
    runs.finish(&kafka, 1).await;
    runs.assert_read(0..3);
}

#[tokio::test(flavor = "multi_thread")]
async fn deleted_records_fail_the_job_until_it_is_told_to_skip_them() {
    let (topic, runs) = (topic(1), Runs::new());
    append(&topic, 0, 0..10);
    runs.finish(&topic.kafka(), 1).await;
    append_large(&topic, 0, 70);
    let error = runs.refusal(&topic.kafka()).await;
    let KafkaError::Deleted { next: 10, earliest, .. } = error else { panic!("{error}") };
    assert!(error.to_string().contains("`Kafka::skip_deleted`"), "{error}");

    runs.finish(&topic.kafka().skip_deleted(true), 1).await;
    let offsets: Vec<_> = runs.records.lock().unwrap().iter().map(|it| it.offset).collect();
    assert_eq!(offsets, Vec::from_iter((0..10).chain(earliest..80)));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_topic_that_was_made_again_fails_the_job_whatever_its_length() {
    let (first, runs) = (topic(1), Runs::new());
    let proxy = Proxy::to(&first);
    append(&first, 0, 0..10);
    let job = runs.start(&proxy.kafka(), 1).await;
    until(&job, "kafka.records", 10).await;
    job.checkpoint().await.unwrap();
    let again = [5, 10, 20].map(|length| {
        let again = topic(1);
        append(&again, 0, 0..length);
        again
    });
    proxy.switch_to(&again[2]);
    assert!(matches!(runs.failure(job).await, KafkaError::Replaced { .. }));
    for again in &again {
        let error = runs.refusal(&again.kafka().skip_deleted(true)).await.to_string();
        assert!(error.contains("made again") && error.contains("`JobBuilder::name`"), "{error}");
    }
    runs.assert_read(0..10);
}

#[tokio::test(flavor = "multi_thread")]
async fn aborted_transactions_are_left_out_and_markers_leave_no_lag() {
    let (topic, runs) = (topic(1), Runs::new());
    let proxy = Proxy::editing(&topic);
    let producer: BaseProducer = topic.config().set("transactional.id", "test").create().unwrap();
    producer.init_transactions(PATIENCE).unwrap();
    for (value, commits) in [("1", true), ("2", false), ("3", true)] {
        producer.begin_transaction().unwrap();
        producer.send(BaseRecord::<(), _>::to(TOPIC).payload(value)).unwrap();
        producer.flush(PATIENCE).unwrap();
        let end = if commits {
            BaseProducer::commit_transaction
        } else {
            BaseProducer::abort_transaction
        };
        end(&producer, PATIENCE).unwrap();
    }
    proxy.report_aborted(2);
    for _ in 0..2 {
        // The mock gives its markers no checksum.
        runs.finish(&proxy.kafka().option("check.crcs", "false"), 1).await;
        runs.assert_read([1, 3]);
    }
    assert_eq!(offsets_of(&group(&topic, GROUP), 1), [Some(6)]);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_slow_sink_pauses_fetching_and_later_records_stay_past_the_end() {
    const PARTITIONS: i32 = 12;
    let (topic, scratch) = (topic(PARTITIONS), Scratch::new());
    (0..PARTITIONS).for_each(|partition| append_large(&topic, partition, 45));
    let (proxy, job) = (Proxy::to(&topic), scratch.job().build());
    let (open, gate) = tokio::sync::watch::channel(false);
    job.source("kafka", proxy.kafka().until_end(true).records())
        .map(|record| record.offset)
        .map_async("slow", 1, move |_| {
            let mut gate = gate.clone();
            async move { Ok(gate.wait_for(|is_open| *is_open).await.map(drop)?) }
        })
        .for_each(drop);
    let job = job.start().await.unwrap();
    eventually(|| proxy.served() > 16_000_000).await;

    // Meanwhile another job has the time to read all 54 MB.
    Runs::new().finish(&topic.kafka(), 1).await;
    job.checkpoint().await.unwrap();
    assert!(proxy.served() < 40_000_000, "{}", proxy.served());

    (0..3).for_each(|partition| append(&topic, partition, 0..5));
    open.send_replace(true);
    let records = job.metrics().counter("kafka.records");
    scratch.wait(job).await.unwrap();
    assert_eq!(records.get(), 45 * PARTITIONS as u64);
}

#[tokio::test(flavor = "multi_thread")]
async fn an_outage_is_waited_out_and_holds_up_no_checkpoint() {
    let (topic, runs) = (topic(2), Runs::new());
    let kafka =
        topic.kafka().start_timeout(Duration::ZERO).option("reconnect.backoff.max.ms", "100");
    append(&topic, 0, 0..10);
    runs.finish(&topic.kafka(), 1).await;
    append(&topic, 1, 10..20);

    topic.cluster().broker_down(1).unwrap();
    let new = Runs::new().refusal(&kafka).await;
    assert!(matches!(new, KafkaError::Unreachable { .. }), "{new}");
    let job = runs.start(&kafka, 1).await;
    let errors = job.metrics().counter("kafka.errors");
    for round in 2..4 {
        let before = errors.get();
        topic.cluster().broker_down(1).unwrap();
        eventually(|| errors.get() > before).await;
        in_time(job.checkpoint()).await.unwrap();
        topic.cluster().broker_up(1).unwrap();
        append(&topic, 0, round * 10..round * 10 + 10);
        until(&job, "kafka.records", u64::from(round) * 10).await;
    }
    topic.cluster().broker_down(1).unwrap();
    runs.stop(job).await;
    runs.assert_read(0..40);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_refused_fetch_fails_the_job_and_a_passing_error_loses_nothing() {
    let (topic, runs) = (topic(1), Runs::new());
    append(&topic, 0, 0..10);
    let cluster = topic.cluster();
    cluster.request_errors(Api::Fetch, &[Code::RD_KAFKA_RESP_ERR_TOPIC_AUTHORIZATION_FAILED]);
    assert!(matches!(runs.refusal(&topic.kafka()).await, KafkaError::Denied { .. }));
    cluster.request_errors(Api::Fetch, &[Code::RD_KAFKA_RESP_ERR_OFFSET_OUT_OF_RANGE]);
    runs.finish(&topic.kafka(), 1).await;
    runs.assert_read(0..10);
    let shown = format!("{:?}", topic.kafka().option("sasl.password", "hunter2"));
    assert!(shown.contains("sasl.password") && !shown.contains("hunter2"), "{shown}");
}

#[tokio::test(flavor = "multi_thread")]
async fn the_source_conforms() {
    let topic = topic(2);
    append(&topic, 0, 0..4200);
    append(&topic, 1, 4200..5400);
    let kafka = topic.kafka().until_end(true);
    let number = |record: Record| str::from_utf8(&record.value.unwrap()).unwrap().parse().unwrap();
    let numbers = async |job: &Job, trial: &Trial| {
        job.parallel_source("kafka", trial.parallelism(), || kafka.records()).map(number)
    };
    Conformance::new().check_source(0..5400_u32, numbers).await.unwrap();
}
