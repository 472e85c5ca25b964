//! Avro records, with a schema registry.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use apache_avro::Schema;
use apache_avro::types::Value as Avro;
use arrow_schema::DataType;
use blobflow::kafka::testing::MockTopic;
use blobflow::kafka::testing::rdkafka::producer::{BaseProducer, BaseRecord, Producer};
use blobflow::kafka::{KafkaError, KafkaRows, SchemaRegistry};
use blobflow::testing::Behaviour;
use serde_json::{Value, json};

use super::command::{SIZE, ingest, url};
use super::registry::Registry;
use super::{Runs, TOPIC, topic};
use crate::support::{Cell, PATIENCE, Scratch, until};

const SUBJECT: &str = "uploads-value";

/// Version 2 widens `id`, swaps the fields and adds `note`.
fn upload(version: u32) -> Value {
    let field = |name, kind: Value| json!({"name": name, "type": kind});
    let (link, note) = (field("url", json!("string")), field("note", json!(["null", "string"])));
    let fields = match version {
        1 => vec![field("id", json!("int")), link],
        _ => vec![link, note, field("id", json!("long"))],
    };
    json!({"type": "record", "name": "Upload", "fields": fields})
}

fn entry(schema: &Value) -> Value {
    json!({"schema": schema.to_string()})
}

fn registry_of(versions: u32) -> Registry {
    let registry = Registry::start();
    (1..=versions).for_each(|id| registry.add(SUBJECT, id, entry(&upload(id))));
    registry
}

fn framed(id: u32, datum: &[u8]) -> Vec<u8> {
    [&[0], &id.to_be_bytes()[..], datum].concat()
}

fn encoded(id: u32, schema: &Value, value: Value) -> Vec<u8> {
    let schema = Schema::parse(schema).unwrap();
    let value = Avro::from(value).resolve(&schema).unwrap();
    framed(id, &apache_avro::to_avro_datum(&schema, value).unwrap())
}

fn record(scratch: &Scratch, version: u32, id: usize) -> Vec<u8> {
    encoded(version, &upload(version), json!({"id": id, "url": url(scratch, id), "note": "new"}))
}

fn append(scratch: &Scratch, topic: &MockTopic, version: u32, id: usize) {
    topic.append(0, [record(scratch, version, id)]).unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn each_version_fills_a_users_type_and_its_schema_is_asked_for_once() {
    #[derive(serde::Deserialize)]
    struct Upload {
        id: u8,
        note: Option<String>,
    }
    let (runs, topic, registry) = (Runs::new(), topic(1), registry_of(2));
    registry.add(SUBJECT, 3, json!({"schemaType": "JSON", "schema": "{}"}));
    registry.state().authorization = Some("Bearer hunter2");
    (0..4).for_each(|id| append(&runs.scratch, &topic, id as u32 % 2 + 1, id));
    topic.append(0, [framed(3, br#"{"id": 4}"#)]).unwrap();
    let (login, found) =
        (SchemaRegistry::new(&registry.url).token("hunter2"), Arc::new(Mutex::new(vec![])));
    let start = async || {
        let (job, found) = (runs.scratch.job().build(), found.clone());
        job.source("kafka", topic.kafka().until_end(true).avro::<Upload>(&login))
            .for_each(move |it| found.lock().unwrap().push((it.value.id, it.value.note.is_some())));
        job.start().await.unwrap()
    };
    runs.scratch.wait(start().await).await.unwrap();
    assert_eq!(*found.lock().unwrap(), [(0, false), (1, true), (2, false), (3, true), (4, false)]);
    assert_eq!(registry.state().requests, 3);

    append(&runs.scratch, &topic, 1, 300);
    let error = runs.failure(start().await).await;
    assert!(matches!(error, KafkaError::Undecodable { offset: 5, .. }), "{error}");
}

#[tokio::test(flavor = "multi_thread")]
async fn an_empty_topic_takes_typed_columns_from_its_newest_schema_and_what_that_refers_to() {
    let (topic, registry) = (topic(1), Registry::start());
    let kind = json!({"type": "enum", "name": "a.Kind", "symbols": ["PHOTO"]});
    let size =
        json!({"type": "record", "name": "a.Size", "fields": [{"name": "of", "type": "Kind"}]});
    let refers = |schema: &Value, subject, version| {
        let reference = json!({"name": subject, "subject": subject, "version": version});
        json!({"schema": schema.to_string(), "references": [reference]})
    };
    let kinds = json!({"id": "long", "ok": "boolean", "score": ["null", "float"], "size": "a.Size",
        "tags": {"type": "array", "items": "string"}, "url": "string"});
    let fields = kinds.as_object().unwrap().iter().map(|it| json!({"name": it.0, "type": it.1}));
    let root = json!({"type": "record", "name": "Upload", "fields": Value::from_iter(fields)});
    registry.add("a%2Fkind", 1, entry(&kind));
    registry.add("size", 2, refers(&size, "a/kind", 1));
    registry.add(SUBJECT, 3, refers(&root, "size", 2));
    let mut rows = KafkaRows::new(topic.kafka()).registry(SchemaRegistry::new(&registry.url));
    let schema = rows.schema().await.unwrap();
    let types: Vec<_> = schema.fields().iter().map(|it| it.data_type()).collect();
    use DataType::{Boolean, Float64, Int64, List, Map, Utf8};
    assert!(matches!(types[..], [Int64, Boolean, Float64, Map(..), List(_), Utf8]), "{types:?}");
}

#[tokio::test(flavor = "multi_thread")]
async fn no_fault_of_the_registry_makes_a_bad_record() {
    let (runs, topic, registry) = (Runs::new(), topic(1), registry_of(1));
    let (scratch, kafka) =
        (&runs.scratch, topic.kafka().until_end(true).start_timeout(Duration::ZERO));
    append(scratch, &topic, 1, 0);
    let rows = KafkaRows::new(kafka).registry(SchemaRegistry::new(&registry.url));
    let (rows, read) =
        (rows.columns(["id"]).bad_records(scratch.path("bad")), Arc::new(Mutex::new(0)));
    let start = async || {
        let (job, read) = (scratch.job().build(), read.clone());
        job.source("kafka", rows.batches())
            .for_each(move |it| *read.lock().unwrap() += it.num_rows());
        job.start().await.unwrap()
    };
    // A wrong path, a page in front of the registry, a redirect, and a registry that was emptied.
    let pages = std::mem::take(&mut registry.state().pages);
    for status in [Some(404), Some(200), Some(302), None] {
        registry.state().broken = status;
        let error = runs.failure(start().await).await;
        assert!(matches!(error, KafkaError::Registry { .. }), "{error}");
    }
    registry.state().pages = pages;

    registry.state().broken = Some(503);
    assert!(matches!(rows.clone().schema().await, Err(KafkaError::Registry { .. })));
    let job = start().await;
    until(&job, "kafka.errors", 1).await;
    runs.stop(job).await;

    registry.state().broken = Some(0);
    let job = start().await;
    until(&job, "kafka.errors", 2).await;
    registry.state().broken = None;
    scratch.wait(job).await.unwrap();
    assert_eq!(*read.lock().unwrap(), 1);
    assert_eq!(std::fs::read_to_string(scratch.path("bad")).unwrap_or_default(), "");
}

#[tokio::test(flavor = "multi_thread")]
async fn the_command_follows_a_schema_as_it_evolves() {
    let (scratch, topic, registry) = (Scratch::new(), topic(1), registry_of(1));
    let flag = format!("--kafka-registry={}", registry.url);
    append(&scratch, &topic, 1, 0);
    let (_, log) = ingest(&Scratch::new(), &topic, &[], 1).await;
    assert!(log.contains("for Avro, set --kafka-registry"), "{log}");
    ingest(&scratch, &topic, &[&flag], 0).await;

    registry.add(SUBJECT, 2, entry(&upload(2)));
    append(&scratch, &topic, 2, 1);
    append(&scratch, &topic, 1, 2);
    let (_, log) = ingest(&scratch, &topic, &[&flag], 1).await;
    assert!(log.contains("\"note\"") && log.contains("--add-columns"), "{log}");
    ingest(&scratch, &topic, &[&flag, "--columns=note", "--add-columns"], 0).await;
    let fresh = Scratch::new();
    ingest(&fresh, &topic, &[&flag], 0).await;
    for table in [&scratch, &fresh] {
        table.assert_whole(&[(Behaviour::Ok, SIZE); 3]).await;
        assert_eq!(table.column("note").await, [Cell::Null, "new".into(), Cell::Null]);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn wrong_records_are_set_aside_with_their_own_bytes() {
    let (scratch, topic, registry) = (Scratch::new(), topic(1), registry_of(1));
    registry.add("other", 2, json!({"schemaType": "PROTOBUF", "schema": "message A {}"}));
    let good = record(&scratch, 1, 0);
    topic.append(0, [&good[..7], &framed(2, b"\0"), &framed(9, b"\0"), &good]).unwrap();
    ingest(&scratch, &topic, &["--kafka-registry", &registry.url, "--bad-records=bad"], 0).await;
    scratch.assert_whole(&[(Behaviour::Ok, SIZE)]).await;
    let entries = std::fs::read_to_string(scratch.path("bad")).unwrap();
    let entries: Vec<Value> = entries.lines().map(|it| it.parse().unwrap()).collect();
    assert_eq!(entries.len(), 3);
    for (entry, problem) in entries.iter().zip(["ends too early", "PROTOBUF", "no schema 9"]) {
        assert!(entry["problem"].as_str().unwrap().contains(problem), "{entry}");
    }
    assert_eq!(entries[2]["record"], "\0\0\0\0\t\0");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_tombstone_deletes_the_row_of_its_avro_key() {
    let (scratch, topic, registry) = (Scratch::new(), topic(1), registry_of(1));
    let key = json!({"type": "record", "name": "Key", "fields": [{"name": "id", "type": "int"}]});
    registry.add("uploads-key", 5, entry(&key));
    let producer: BaseProducer = topic.config().create().unwrap();
    let send = |id: usize, row: Option<usize>| {
        let (key, value) =
            (encoded(5, &key, json!({"id": id})), row.map(|it| record(&scratch, 1, it)));
        let record = BaseRecord { payload: value.as_ref(), ..BaseRecord::to(TOPIC).key(&key) };
        producer.send(record).unwrap();
        producer.flush(PATIENCE).unwrap();
    };
    let flags = ["--kafka-registry", &registry.url, "--primary-key=id"];
    [(0, Some(0)), (1, Some(1)), (1, None)].into_iter().for_each(|(id, row)| send(id, row));
    ingest(&scratch, &topic, &flags, 0).await;
    assert_eq!(scratch.rows().await.len(), 1);

    // Here the topic's keys turn out not to be the rows' ids.
    [(0, Some(2)), (0, None)].into_iter().for_each(|(id, row)| send(id, row));
    let (_, log) = ingest(&scratch, &topic, &flags, 1).await;
    assert!(log.contains("the topic's keys are not"), "{log}");
}

#[tokio::test(flavor = "multi_thread")]
async fn the_registrys_login_is_a_secret() {
    let (scratch, topic, registry) = (Scratch::new(), topic(1), registry_of(1));
    registry.state().authorization = Some("Basic bWU6aHVudGVyMg==");
    append(&scratch, &topic, 1, 0);
    scratch.write("login", "user=me\npassword=hunter2\n");
    let with_password = registry.url.replace("//", "//me:hunter2@");
    for (url, login, code, remedy) in [
        (&registry.url, "token=hunter2", 1, "401; check the credentials in --kafka-registry-auth"),
        (&registry.url, "password=hunter2", 2, "user=NAME and password=SECRET"),
        (&registry.url, "me:hunter2", 2, "KEY=VALUE"),
        (&registry.url, "token=hunter2\u{1}", 2, "control character"),
        (&with_password, "@login", 2, "credentials go in --kafka-registry-auth"),
        (&registry.url, "@login", 0, ""),
    ] {
        let flags = ["--verbose", "--kafka-registry", url, "--kafka-registry-auth", login];
        let (_, log) = ingest(&scratch, &topic, &flags, code).await;
        assert!(log.contains(remedy) && !log.contains("hunter2") && !log.contains("bWU6"), "{log}");
    }
    scratch.assert_whole(&[(Behaviour::Ok, SIZE)]).await;
}
