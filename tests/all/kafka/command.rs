//! `blobflow ingest kafka://HOST:PORT/TOPIC`

use std::io::{BufRead, BufReader};
use std::ops::Range;

use blobflow::kafka::testing::MockTopic;
use blobflow::kafka::testing::rdkafka::message::{Header, OwnedHeaders};
use blobflow::kafka::testing::rdkafka::producer::{BaseProducer, BaseRecord, Producer};
use blobflow::testing::Behaviour;
use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};

use super::proxy::Proxy;
use super::{TOPIC, append_keyed, group, offsets_of, topic};
use crate::support::{Cell, PATIENCE, Scratch, eventually, files_in, finish};

pub const SIZE: u64 = 100;

pub fn address(topic: &MockTopic) -> String {
    format!("kafka://{}/{TOPIC}", topic.cluster().bootstrap_servers())
}

pub fn url(scratch: &Scratch, id: usize) -> String {
    scratch.origin.url(Behaviour::Ok, SIZE, &id.to_string())
}

pub fn append(scratch: &Scratch, topic: &MockTopic, partition: i32, ids: Range<usize>) {
    let record = |id| json!({"id": id, "url": url(scratch, id)}).to_string();
    topic.append(partition, ids.map(record)).unwrap();
}

/// Reads to the topic's end, and gives standard output and standard error.
pub async fn ingest(
    scratch: &Scratch,
    topic: &MockTopic,
    flags: &[&str],
    code: i32,
) -> (String, String) {
    scratch.run(&[&["ingest", &address(topic), "--kafka-until-end"], flags].concat(), code).await
}

#[tokio::test(flavor = "multi_thread")]
async fn each_row_arrives_once_through_kills_and_rescaling() {
    let (scratch, topic, mut count) = (Scratch::new(), topic(3), 0);
    let mut append = |partition| {
        append(&scratch, &topic, partition, count..count + 40);
        count += 40;
        count as u64
    };
    for (round, tasks) in ["4", "1", "6"].into_iter().enumerate() {
        append(round as i32);
        let snapshots = || files_in(scratch.in_table("snapshot")).len();
        let (before, address) = (snapshots(), address(&topic));
        let arguments = ["ingest", &address, "--checkpoint-interval=20ms", "--parallelism", tasks];
        let mut child = scratch.command(&arguments).spawn().unwrap();
        eventually(|| snapshots() > before).await;
        let last = url(&scratch, append((round as i32 + 1) % 3) as usize - 30);
        eventually(|| scratch.origin.requests_for(&last) > 0).await;
        child.kill().unwrap();
        child.wait().unwrap();
    }
    ingest(&scratch, &topic, &["--parallelism=3"], 0).await;
    scratch.assert_whole(&[(Behaviour::Ok, SIZE); 240]).await;
    assert_eq!(offsets_of(&group(&topic, "blobflow-default.t-uploads"), 3), [Some(80); 3]);
}

#[tokio::test(flavor = "multi_thread")]
async fn json_behind_confluents_schema_id_is_read_and_avro_is_named() {
    let (scratch, topic) = (Scratch::new(), topic(1));
    let framed = |record: &[u8]| [b"\0\0\0\0{", record].concat();
    let json = json!({"id": 0, "url": url(&scratch, 0)}).to_string();
    topic.append(0, [framed(json.as_bytes()), framed(b"\x02\x06abc")]).unwrap();
    ingest(&scratch, &topic, &["--bad-records=bad"], 0).await;
    scratch.assert_whole(&[(Behaviour::Ok, SIZE)]).await;
    assert!(std::fs::read_to_string(scratch.path("bad")).unwrap().contains("Avro"));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_bad_record_names_its_place_and_is_set_aside_once() {
    let (scratch, topic) = (Scratch::new(), topic(2));
    append(&scratch, &topic, 0, 0..2);
    let (bare, quoted) =
        (format!("\u{feff}{}\r\n", url(&scratch, 2)), json!(url(&scratch, 3)).to_string());
    let values: [&[u8]; 6] =
        [bare.as_bytes(), b"{\"id\": 1", b"", b"\x00\xff", quoted.as_bytes(), b"words"];
    topic.append(1, values).unwrap();
    let (_, log) = ingest(&scratch, &topic, &[], 1).await;
    assert!(
        log.contains("uploads, partition 1, offset 1:") && log.contains("--bad-records"),
        "{log}"
    );

    // A second job reads the same records again, as a run after a kill does.
    for flags in [&["--json"][..], &["--json", "--job=again", "--where=id = 9"]] {
        let (summary, _) =
            ingest(&scratch, &topic, &[flags, &["--bad-records=bad"]].concat(), 0).await;
        assert_eq!(serde_json::from_str::<Value>(&summary).unwrap()["bad_records"], 3);
    }
    let entries = std::fs::read_to_string(scratch.path("bad")).unwrap();
    let place = |line| {
        let entry: Value = serde_json::from_str(line).unwrap();
        json!([entry["file"], entry["partition"], entry["offset"], entry["hex"]])
    };
    let expected =
        [json!([TOPIC, 1, 1, null]), json!([TOPIC, 1, 3, "00ff"]), json!([TOPIC, 1, 5, null])];
    assert_eq!(entries.lines().map(place).collect::<Vec<_>>(), expected);
    let mut rows = scratch.rows().await;
    rows.sort_by_key(|row| row["url"].clone());
    let blobs: Vec<_> = rows.iter().map(|row| row["blob"].clone()).collect();
    assert_eq!(blobs, [0, 1, 2, 3].map(|id| Cell::body(id, SIZE)));
}

#[tokio::test(flavor = "multi_thread")]
async fn columns_come_from_a_sample_and_later_from_the_table() {
    let (scratch, topic) = (Scratch::new(), topic(1));
    let record = |id, more: Value| {
        let mut record = json!({"id": id, "links": [url(&scratch, id)], "width": id * 100});
        record.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
        topic.append(0, [record.to_string()]).unwrap();
    };
    record(0, json!({}));
    record(1, json!({"secret": "x"}));
    let (_, log) = ingest(&scratch, &topic, &[], 1).await;
    assert!(log.contains("no key \"url\"") && log.contains("--fetch"), "{log}");
    let flags = ["--fetch=links:links", "--select=id,note", "--columns=note", "--where=width > 0"];
    ingest(&scratch, &topic, &flags, 0).await;
    record(2, json!({"note": "later", "secret": "y"}));
    ingest(&scratch, &topic, &flags, 0).await;
    let rows = scratch.rows_by_id().await;
    assert_eq!(Vec::from_iter(rows[0].keys()), ["id", "links", "links_error", "note"]);
    let seen: Vec<_> = rows.iter().map(|row| [row["links"].clone(), row["note"].clone()]).collect();
    let links = |id| Cell::List(vec![Cell::body(id, SIZE)]);
    assert_eq!(seen, [[links(1), Cell::Null], [links(2), "later".into()]]);

    let forged = json!({"id": 3, "links": [], "links_error": "the sink fills this"});
    topic.append(0, [forged.to_string()]).unwrap();
    let (_, log) = ingest(&scratch, &topic, &flags[..1], 1).await;
    assert!(log.contains("offset 3: the key \"links_error\""), "{log}");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_keys_last_record_wins_in_a_primary_key_table() {
    let (scratch, topic) = (Scratch::new(), topic(2));
    for id in 0..2 {
        let record = |version: usize| {
            json!({"id": id, "url": url(&scratch, version + id * 100)}).to_string()
        };
        topic.append(id as i32, (0..20).map(record)).unwrap();
    }
    ingest(&scratch, &topic, &["--primary-key=id", "--parallelism=4"], 0).await;
    assert_eq!(scratch.column("blob").await, [19, 119].map(|name| Cell::body(name, SIZE)));
}

/// A record whose object is named `version`.
fn put(scratch: &Scratch, mut columns: Value, version: usize) -> Option<String> {
    columns["url"] = url(scratch, version).into();
    Some(columns.to_string())
}

#[tokio::test(flavor = "multi_thread")]
async fn a_tombstone_deletes_its_key_and_an_append_table_counts_it() {
    let (keyed, appended, topic) = (Scratch::new(), Scratch::new(), topic(1));
    let row = |id, version| put(&keyed, json!({"id": id, "lang": "en"}), version);
    let flags = ["--primary-key=id", "--select=id", "--where=lang = 'en'"];
    let first =
        [("1", row(1, 1)), ("2", row(2, 2)), ("3", row(3, 3)), ("4", row(4, 4)), ("1", None)];
    append_keyed(&topic, &first);
    ingest(&keyed, &topic, &flags, 0).await;
    assert_eq!(keyed.column("blob").await, [2, 3, 4].map(|name| Cell::body(name, SIZE)));

    let later =
        [("\"2\"", None), ("{\"id\": 3}", None), ("4", None), ("4", row(4, 5)), ("9", None)];
    append_keyed(&topic, &later);
    ingest(&keyed, &topic, &flags, 0).await;
    assert_eq!(keyed.column("blob").await, [Cell::body(5, SIZE)]);
    assert_eq!(Vec::from_iter(keyed.rows().await[0].keys()), ["blob", "blob_error", "id", "url"]);

    let summary: Value =
        serde_json::from_str(&ingest(&appended, &topic, &["--json"], 0).await.0).unwrap();
    assert_eq!((&summary["rows"], &summary["left_out"]), (&json!(5), &json!({"tombstone": 5})));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_tombstone_that_names_no_row_for_sure_is_a_bad_record() {
    let whole = r#"{"id": 1, "day": "a"}"#;
    let cases = [
        (&["--primary-key=day,id", "--partition-by=day"][..], whole, "1", "no JSON object with"),
        (&["--primary-key=id,day", "--row-kind=op"], whole, r#"{"id": 1}"#, "no JSON object with"),
        (&["--primary-key=id"], whole, "\0\0\0\x01", "nor plain text"),
    ];
    for (flags, key, tombstone, problem) in cases {
        let (scratch, topic) = (Scratch::new(), topic(1));
        let row = |id| put(&scratch, json!({"id": id, "day": "a"}), id);
        append_keyed(&topic, &[("2", row(2)), (key, row(1)), (tombstone, None)]);
        let (_, log) = ingest(&scratch, &topic, flags, 1).await;
        assert!(log.contains("offset 2: it is a tombstone") && log.contains(problem), "{log}");
        ingest(&scratch, &topic, &[flags, &["--bad-records=bad"]].concat(), 0).await;
        assert_eq!(scratch.rows().await.len(), 2);

        append_keyed(&topic, &[(whole, None)]);
        ingest(&scratch, &topic, flags, 0).await;
        assert_eq!(scratch.column("id").await, ["2".into()]);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_topic_that_is_keyed_by_something_else_deletes_nothing_in_any_run() {
    for is_one_run in [true, false] {
        let (scratch, topic, key) = (Scratch::new(), topic(1), "--primary-key=id");
        let row = |id| put(&scratch, json!({"id": id}), id);
        append_keyed(&topic, &[("9", row(2)), ("2", row(1))]);
        if !is_one_run {
            ingest(&scratch, &topic, &[key], 0).await;
        }
        // Its key happens to equal another row's id.
        append_keyed(&topic, &[("2", None)]);
        let (_, log) = ingest(&scratch, &topic, &[key, "--parallelism=4"], 1).await;
        assert!(log.contains("offset 2: it is a tombstone, but the topic's keys are not"), "{log}");
        ingest(&scratch, &topic, &[key, "--bad-records=bad"], 0).await;
        assert_eq!(scratch.rows().await.len(), 2);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_job_that_waits_for_a_first_record_misses_none_though_it_is_killed() {
    for is_killed in [false, true] {
        let (scratch, topic) = (Scratch::new(), topic(2));
        let arguments = ["ingest", &address(&topic), "--kafka-start=latest"];
        let mut child = scratch.command(&arguments).spawn().unwrap();
        let mut lines = BufReader::with_capacity(1, child.stderr.as_mut().unwrap()).lines();
        assert!(lines.any(|line| line.unwrap().contains("uploads is empty")));
        if is_killed {
            child.kill().unwrap();
            child.wait().unwrap();
            append(&scratch, &topic, 0, 0..3);
        } else {
            append(&scratch, &topic, 0, 0..3);
            eventually(|| scratch.origin.requests() == 3).await;
            kill_process(Pid::from_child(&child), Signal::TERM).unwrap();
            finish(child, 143).await;
        }
        append(&scratch, &topic, 1, 3..5);
        ingest(&scratch, &topic, &["--kafka-start=latest"], 0).await;
        scratch.assert_whole(&[(Behaviour::Ok, SIZE); 5]).await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_new_table_from_the_latest_offset_takes_only_its_columns_from_older_records() {
    let (scratch, topic) = (Scratch::new(), topic(1));
    append(&scratch, &topic, 0, 7..9);
    ingest(&scratch, &topic, &["--kafka-start=latest"], 0).await;
    append(&scratch, &topic, 0, 0..2);
    ingest(&scratch, &topic, &["--kafka-start=latest"], 0).await;
    scratch.assert_whole(&[(Behaviour::Ok, SIZE); 2]).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_batch_with_a_wrong_checksum_is_an_error_and_gives_no_row() {
    let (scratch, topic) = (Scratch::new(), topic(1));
    let proxy = Proxy::to(&topic);
    let address = format!("kafka://{}/{TOPIC}", proxy.address());
    let arguments = ["ingest", &address, "--kafka-until-end", "--columns=note"];
    append(&scratch, &topic, 0, 0..1);
    scratch.run(&arguments, 0).await;

    // If librdkafka lost its place in the batch, these zeros would fail one of its assertions.
    let headers = OwnedHeaders::new().insert(Header { key: "zeros", value: Some(&[0; 500]) });
    let value = put(&scratch, json!({"id": 1, "note": "intact"}), 1).unwrap();
    let producer: BaseProducer = topic.config().create().unwrap();
    producer.send(BaseRecord::<(), _>::to(TOPIC).payload(&value).headers(headers)).unwrap();
    producer.flush(PATIENCE).unwrap();
    append(&scratch, &topic, 0, 2..3);
    proxy.damage(b"intact");
    let (_, log) = scratch.run(&arguments, 1).await;
    assert!(log.contains("damaged batch of uploads") && log.contains("at offset 1 "), "{log}");
    assert_eq!(scratch.rows().await.len(), 1);

    proxy.damage(b"in no record");
    scratch.run(&arguments, 0).await;
    assert_eq!(scratch.column("note").await, [Cell::Null, "intact".into(), Cell::Null]);
}

#[tokio::test(flavor = "multi_thread")]
async fn mistakes_name_their_remedy_and_no_secret_is_shown() {
    let (scratch, topic) = (Scratch::new(), topic(1));
    let good = address(&topic);
    let (with_password, absent) = (good.replace("//", "//me:hunter2@"), format!("{good}-2"));
    let cases: [(&[&str], i32, &str); 12] = [
        (&[&with_password], 2, "--kafka-option"),
        (&[good.trim_end_matches(TOPIC)], 2, "kafka://HOST:PORT/TOPIC"),
        (&[&absent], 1, "has no topic uploads-2"),
        (&[&good, "--limit=5"], 2, "--limit"),
        (&[&good, "--kafka-start=soon"], 2, "earliest, latest"),
        (&[&good, "--kafka-option=hunter2"], 2, "KEY=VALUE"),
        (&[&good, "--kafka-option=sasl.password:hunter2=="], 2, "joined to its value"),
        (&[&good, "--kafka-option=hunter2=="], 2, "No such configuration property"),
        (&[&good, "--kafka-option=sasl.pasword=hunter2"], 2, "sasl.pasword"),
        (&[&good, "--kafka-option=isolation.level=read_uncommitted"], 2, "only committed"),
        (&[&good, "--kafka-option=auto.offset.reset=latest"], 2, "--kafka-start"),
        (&["urls.csv", "--kafka-until-end"], 2, "need an input kafka://"),
    ];
    for (arguments, code, remedy) in cases {
        let (_, log) = scratch.run(&[&["ingest"], arguments].concat(), code).await;
        assert!(log.contains(remedy) && !log.contains("hunter2"), "{arguments:?}: {log}");
    }

    // The mock has no SASL. librdkafka logs the client's id, which here is also the password.
    scratch.write("login", "client.id=hunter2\nsasl.username = me\nsasl.password=hunter2\n");
    let flags = ["--kafka-option=@login", "--kafka-option=debug=conf", "--verbose"];
    let mut command = scratch.command(&[&["ingest", &good][..], &flags].concat());
    command.env("BLOBFLOW_KAFKA_OPTION", "security.protocol=SASL_PLAINTEXT\nsasl.mechanism=PLAIN");
    let (_, log) = finish(command.spawn().unwrap(), 1).await;
    assert!(log.contains("check the credentials in --kafka-option"), "{log}");
    assert!(log.contains("[hidden]") && !log.contains("hunter2"), "{log}");
}
