//! `KafkaSink`

use std::cell::RefCell;
use std::collections::HashMap;
use std::time::Duration;

use blobflow::kafka::testing::rdkafka::message::{Headers, Message};
use blobflow::kafka::testing::rdkafka::types::{RDKafkaApiKey as Api, RDKafkaRespErr as Code};
use blobflow::kafka::{Kafka, KafkaError, KafkaSink, NewRecord};
use blobflow::prelude::*;
use blobflow::runtime::{JobError, Source, TaskContext, TaskError, async_trait};
use blobflow::testing::{Conformance, Trial};

use super::coordinator::Broker;
use super::{Runs, topic};
use crate::support::{Scratch, eventually, in_time, until};

/// Counts up to its end in tens, and there ends or waits.
struct Numbers {
    next: u64,
    end: u64,
    waits: bool,
}

#[async_trait]
impl Source for Numbers {
    type Item = u64;
    type Position = u64;

    async fn open(&mut self, _: &TaskContext, saved: Option<u64>) -> Result<(), TaskError> {
        self.next = saved.unwrap_or(0);
        Ok(())
    }

    async fn next(&mut self) -> Result<Option<Vec<u64>>, TaskError> {
        let batch = self.next..self.end.min(self.next + 10);
        if batch.is_empty() {
            return if self.waits { std::future::pending().await } else { Ok(None) };
        }
        self.next = batch.end;
        Ok(Some(batch.collect()))
    }

    fn position(&self) -> u64 {
        self.next
    }
}

async fn start(scratch: &Scratch, end: u64, waits: bool, sink: KafkaSink<u64>) -> JobHandle {
    let job = scratch.job().build();
    job.source("numbers", Numbers { next: 0, end, waits }).sink("out", sink);
    job.start().await.unwrap()
}

/// A job whose sink holds the numbers below `end`, and has had no checkpoint.
async fn holding(scratch: &Scratch, end: u64, sink: KafkaSink<u64>) -> JobHandle {
    let job = start(scratch, end, true, sink).await;
    until(&job, "out.records", end).await;
    job
}

async fn run(scratch: &Scratch, end: u64, sink: KafkaSink<u64>) -> Result<Outcome, JobError> {
    scratch.wait(start(scratch, end, false, sink).await).await
}

#[track_caller]
fn cause(result: Result<Outcome, JobError>) -> KafkaError {
    match result {
        Err(JobError::Task { cause, .. }) => *cause.downcast().unwrap(),
        other => panic!("{other:?}"),
    }
}

fn json(broker: &Broker) -> KafkaSink<u64> {
    KafkaSink::json(broker.kafka())
}

fn numbers(broker: &Broker) -> Vec<u64> {
    let all = broker.committed().into_iter();
    all.map(|it| serde_json::from_slice(it.payload().unwrap()).unwrap()).collect()
}

#[tokio::test(flavor = "multi_thread")]
async fn it_passes_the_conformance_suite() {
    let brokers = RefCell::new(HashMap::new());
    let write = async |ids: Stream<u64>, trial: &Trial| {
        let mut brokers = brokers.borrow_mut();
        brokers.retain(|number, _| *number == trial.number());
        let broker = brokers.entry(trial.number()).or_insert_with(|| Broker::start(2));
        ids.sink("out", json(broker).key(u64::to_string));
    };
    let read = async |trial: &Trial| numbers(&brokers.borrow()[&trial.number()]);
    Conformance::new().fail_point("kafka.before_commit").check_sink(write, read).await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn keys_values_and_headers_arrive_on_the_plain_mock() {
    #[derive(serde::Serialize)]
    struct Count {
        count: u64,
    }
    let (topic, scratch, runs) = (topic(1), Scratch::new(), Runs::new());
    let job = scratch.job().build();
    let one = |name| job.source(name, Numbers { next: 0, end: 1, waits: false });
    let counts = KafkaSink::json(topic.kafka()).key(|it: &Count| it.count.to_string());
    one("a").map(|count| Count { count }).sink("json", counts.header("from", |_| "test"));
    one("b").map(|_| NewRecord::tombstone("gone")).sink("raw", KafkaSink::new(topic.kafka()));
    one("c").map(|_| String::new()).sink("text", KafkaSink::new(topic.kafka()));
    scratch.wait(job.start().await.unwrap()).await.unwrap();
    runs.finish(&topic.kafka(), 1).await;
    let found = runs.records.lock().unwrap().drain(..).map(NewRecord::from).collect::<Vec<_>>();
    let count = NewRecord::new(r#"{"count":0}"#).key("0").header("from", "test");
    assert_eq!(found, [count, NewRecord::tombstone("gone"), NewRecord::new("")]);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_key_goes_to_the_partition_that_javas_producer_picks() {
    let (broker, scratch) = (Broker::start(7), Scratch::new());
    run(&scratch, 30, json(&broker).key(|_| "foobar").header("n", u64::to_string)).await.unwrap();
    // Kafka's own tests give this as the key's murmur2.
    let partition = (-790_332_482 & i32::MAX) % 7;
    let records = broker.committed();
    assert!(records.iter().all(|it| it.partition() == partition));
    assert_eq!(records[29].headers().unwrap().get(0).value, Some(&b"29"[..]));
    assert_eq!(numbers(&broker), Vec::from_iter(0..30));
}

#[tokio::test(flavor = "multi_thread")]
async fn older_state_and_lost_state_are_refused_and_fence_nobody() {
    let (broker, scratch, older) = (Broker::start(1), Scratch::new(), Scratch::new());
    run(&scratch, 10, json(&broker)).await.unwrap();
    std::fs::create_dir(older.path("state")).unwrap();
    for file in std::fs::read_dir(scratch.path("state")).unwrap().flatten() {
        std::fs::copy(file.path(), older.path("state").join(file.file_name())).unwrap();
    }
    run(&scratch, 20, json(&broker)).await.unwrap();

    let rightful = start(&scratch, 30, true, json(&broker)).await;
    until(&rightful, "out.records", 10).await;
    let error = cause(run(&older, 30, json(&broker)).await);
    assert!(matches!(error, KafkaError::Ahead { epoch: 2, state: 1, .. }), "{error}");
    let error = cause(run(&Scratch::new(), 30, json(&broker)).await);
    assert!(matches!(error, KafkaError::LostState { .. }), "{error}");
    in_time(rightful.checkpoint()).await.unwrap();
    assert_eq!(numbers(&broker), Vec::from_iter(0..30));
}

#[tokio::test(flavor = "multi_thread")]
async fn of_two_runs_that_start_alike_only_the_later_commits() {
    let (broker, first, second) = (Broker::start(1), Scratch::new(), Scratch::new());
    let earlier = holding(&first, 10, json(&broker)).await;
    run(&second, 10, json(&broker)).await.unwrap();
    earlier.stop();
    let error = cause(first.wait(earlier).await);
    assert!(matches!(error, KafkaError::Fenced { .. }), "{error}");
    assert_eq!(numbers(&broker), Vec::from_iter(0..10));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_commit_that_only_seems_to_fail_is_not_repeated() {
    let (broker, scratch) = (Broker::start(1), Scratch::new());
    let job = holding(&scratch, 10, json(&broker)).await;
    broker.ledger().false_answer = Some(Code::RD_KAFKA_RESP_ERR_INVALID_PRODUCER_ID_MAPPING);
    in_time(job.checkpoint()).await.unwrap();
    assert_eq!(job.metrics().counter("out.errors").get(), 1);
    assert_eq!(job.metrics().counter("out.committed.records").get(), 10);
    assert_eq!(numbers(&broker), Vec::from_iter(0..10));
}

#[tokio::test(flavor = "multi_thread")]
async fn an_outage_is_waited_out_and_a_cancel_ends_the_wait() {
    let (broker, scratch) = (Broker::start(1), Scratch::new());
    let sink = || KafkaSink::json(broker.kafka().option("message.timeout.ms", "300"));
    for (end, is_cancelled) in [(10, false), (20, true)] {
        let job = start(&scratch, end, true, sink()).await;
        until(&job, "out.records", 10).await;
        broker.topic.cluster().broker_down(1).unwrap();
        job.stop();
        until(&job, "out.errors", 1).await;
        if is_cancelled {
            job.cancel();
        } else {
            broker.topic.cluster().broker_up(1).unwrap();
        }
        let outcome = if is_cancelled { Outcome::Cancelled } else { Outcome::Stopped };
        assert_eq!(scratch.wait(job).await.unwrap(), outcome);
    }
    broker.topic.cluster().broker_up(1).unwrap();
    run(&scratch, 20, sink()).await.unwrap();
    assert_eq!(numbers(&broker), Vec::from_iter(0..20));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_refused_transaction_names_the_remedy_and_loses_nothing() {
    let (broker, scratch) = (Broker::start(1), Scratch::new());
    let denied = [Code::RD_KAFKA_RESP_ERR_TOPIC_AUTHORIZATION_FAILED];
    for api in [Api::AddPartitionsToTxn, Api::Produce] {
        broker.topic.cluster().request_errors(api, &denied);
        let error = cause(run(&scratch, 10, json(&broker)).await).to_string();
        assert!(error.contains("authorization failed"), "{error}");
        assert!(error.contains("blobflow.out.test.uploads"), "{error}");
    }
    run(&scratch, 10, json(&broker)).await.unwrap();
    assert_eq!(numbers(&broker), Vec::from_iter(0..10));

    let absent = Kafka::new(broker.topic.cluster().bootstrap_servers(), "absent");
    let error = cause(run(&Scratch::new(), 10, KafkaSink::json(absent)).await);
    assert!(matches!(error, KafkaError::NoTopic { .. }), "{error}");
    broker.topic.cluster().broker_down(1).unwrap();
    let down = KafkaSink::json(broker.topic.kafka().start_timeout(Duration::ZERO));
    // The sink is new, though its job is not.
    let older = Scratch::new();
    let job = older.job().build();
    job.source("numbers", Numbers { next: 0, end: 0, waits: false }).for_each(drop);
    older.wait(job.start().await.unwrap()).await.unwrap();
    let error = cause(run(&older, 10, down).await);
    assert!(matches!(error, KafkaError::Unreachable { .. }), "{error}");
}

#[tokio::test(flavor = "multi_thread")]
async fn an_expired_offset_matters_only_to_a_commit_in_doubt() {
    let (broker, scratch) = (Broker::start(1), Scratch::new());
    run(&scratch, 10, json(&broker)).await.unwrap();
    broker.ledger().groups.clear();
    scratch.faults.fail_nth("kafka.before_commit", 1);
    assert!(run(&scratch, 20, json(&broker)).await.is_err());
    assert_eq!(broker.ledger().sent, 20);

    broker.ledger().groups.clear();
    let error = cause(run(&scratch, 20, json(&broker)).await);
    assert!(matches!(error, KafkaError::InDoubt { epoch: 2, .. }), "{error}");
    run(&scratch, 20, json(&broker).resend_in_doubt(true)).await.unwrap();
    assert_eq!(numbers(&broker), Vec::from_iter(0..20));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_record_that_the_topic_cannot_take_reaches_no_checkpoint() {
    let keyed = |broker: &Broker, size| json(broker).key(move |_| vec![b'k'; size]);
    for (settings, limit) in [
        (vec![], 1_000_000),
        (vec![("max.message.bytes", "2000")], 2000),
        (vec![("max.message.bytes", "2000000")], 2_000_000),
    ] {
        let (broker, scratch) = (Broker::start(1), Scratch::new());
        broker.ledger().settings = settings;
        let error = cause(run(&scratch, 1, keyed(&broker, limit - 97)).await);
        assert!(
            matches!(error, KafkaError::TooLarge { largest, .. } if largest == limit),
            "{error}"
        );
        run(&scratch, 1, keyed(&broker, limit - 98)).await.unwrap();
        assert_eq!(broker.committed()[0].key().unwrap().len(), limit - 98);
    }
    let (broker, scratch) = (Broker::start(1), Scratch::new());
    broker.ledger().settings = vec![("cleanup.policy", "compact,delete")];
    let error = cause(run(&scratch, 1, json(&broker)).await);
    assert!(matches!(error, KafkaError::NoKey { .. }), "{error}");
    run(&scratch, 1, keyed(&broker, 1)).await.unwrap();
    assert_eq!(numbers(&broker), [0]);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_full_sink_asks_for_checkpoints_and_holds_its_input_back() {
    let (broker, scratch) = (Broker::start(1), Scratch::new());
    // Ten records count as about 1,000 bytes. Only the sink asks for checkpoints.
    let job = start(&scratch, 1000, true, json(&broker).memory(10_000)).await;
    let count = |name| job.metrics().counter(name).get();
    eventually(|| {
        let (taken, committed) = (count("out.records"), count("out.committed.records"));
        assert!(taken <= committed + 2 * 110, "{taken} taken and {committed} committed");
        taken == 1000
    })
    .await;
    job.stop();
    scratch.wait(job).await.unwrap();
    assert_eq!(numbers(&broker), Vec::from_iter(0..1000));
}
