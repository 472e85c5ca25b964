//! `blobflow ingest kafka://HOST:PORT/TOPIC`

use std::io::{BufRead, BufReader};
use std::ops::Range;

use blobflow::kafka::testing::MockTopic;
use blobflow::testing::Behaviour;
use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};

use super::{TOPIC, group, offsets_of, topic};
use crate::support::{Cell, Scratch, eventually, files_in, finish};

const SIZE: u64 = 100;

fn address(topic: &MockTopic) -> String {
    format!("kafka://{}/{TOPIC}", topic.cluster().bootstrap_servers())
}

fn url(scratch: &Scratch, id: usize) -> String {
    scratch.origin.url(Behaviour::Ok, SIZE, &id.to_string())
}

fn append(scratch: &Scratch, topic: &MockTopic, partition: i32, ids: Range<usize>) {
    let record = |id| json!({"id": id, "url": url(scratch, id)}).to_string();
    topic.append(partition, ids.map(record)).unwrap();
}

/// Reads to the topic's end, and gives standard output and standard error.
async fn ingest(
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

#[tokio::test(flavor = "multi_thread")]
async fn a_job_that_waits_for_a_first_record_does_not_start_after_it() {
    let (scratch, topic) = (Scratch::new(), topic(1));
    let arguments =
        ["ingest", &address(&topic), "--kafka-start=latest", "--checkpoint-interval=20ms"];
    let mut child = scratch.command(&arguments).spawn().unwrap();
    let mut lines = BufReader::with_capacity(1, child.stderr.as_mut().unwrap()).lines();
    assert!(lines.any(|line| line.unwrap().contains("uploads is empty")));
    append(&scratch, &topic, 0, 0..3);
    eventually(|| scratch.origin.requests() == 3).await;
    kill_process(Pid::from_child(&child), Signal::TERM).unwrap();
    finish(child, 143).await;
    ingest(&scratch, &topic, &[], 0).await;
    scratch.assert_whole(&[(Behaviour::Ok, SIZE); 3]).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn mistakes_name_their_remedy_and_no_secret_is_shown() {
    let (scratch, topic) = (Scratch::new(), topic(1));
    let good = address(&topic);
    let (with_password, absent) = (good.replace("//", "//me:hunter2@"), format!("{good}-2"));
    let cases: [(&[&str], i32, &str); 11] = [
        (&[&with_password], 2, "--kafka-option"),
        (&[good.trim_end_matches(TOPIC)], 2, "kafka://HOST:PORT/TOPIC"),
        (&[&absent], 1, "has no topic uploads-2"),
        (&[&good, "--limit=5"], 2, "--limit"),
        (&[&good, "--kafka-start=soon"], 2, "earliest, latest"),
        (&[&good, "--kafka-option=hunter2"], 2, "KEY=VALUE"),
        (&[&good, "--kafka-option=sasl.password:hunter2=="], 2, "joined to its value"),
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
    let sasl = ["security.protocol=SASL_PLAINTEXT", "sasl.mechanism=PLAIN", "debug=all"];
    let options =
        sasl.into_iter().chain(["client.id=hunter2", "sasl.username=me", "sasl.password=hunter2"]);
    let flags: Vec<_> =
        options.flat_map(|it| ["--kafka-option", it]).chain(["--verbose"]).collect();
    let (_, log) = ingest(&scratch, &topic, &flags, 1).await;
    assert!(log.contains("check the credentials in --kafka-option"), "{log}");
    assert!(log.contains("[hidden]") && !log.contains("hunter2"), "{log}");
}
