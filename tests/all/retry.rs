//! `blobflow retry`

mod keyed;

use blobflow::fetch::Reason;
use blobflow::prelude::*;
use blobflow::retry::Retry;
use blobflow::runtime::JobError;
use blobflow::testing::Behaviour::{self, DownOnce, Forbidden, Held, NotFound};
use blobflow::testing::Origin;
use serde_json::{Value, json};

use crate::support::{Cell, Scratch, checkpoint_until, in_time, python};

const NULLS: [&str; 4] = ["--null-on-missing", "--null-on-fetch-failure", "--retries", "0"];

pub async fn ingest(scratch: &Scratch, arguments: &[&str]) {
    scratch.run(&[&["ingest"], arguments, &NULLS].concat(), 0).await;
}

pub async fn report(scratch: &Scratch, arguments: &[&str], code: i32) -> Value {
    serde_json::from_str(&scratch.run(&[arguments, &["--json"]].concat(), code).await.0).unwrap()
}

async fn start(scratch: &Scratch) -> JobHandle {
    let retry = Retry::new(scratch.table(), scratch.fetcher().retries(0).build().unwrap());
    let job = Job::builder(retry.state_dir())
        .checkpoint_every(std::time::Duration::MAX)
        .spill_root(scratch.path("spill"))
        .fail_points(scratch.faults.clone());
    retry.start(job.build()).await.unwrap()
}

fn blob_bytes(scratch: &Scratch) -> u64 {
    scratch.files(".blob").iter().map(|file| file.metadata().unwrap().len()).sum()
}

#[tokio::test]
async fn it_fills_only_the_nulls_and_their_details() {
    let scratch = Scratch::new();
    let kind = |n| [DownOnce, NotFound].get(n % 10).copied().unwrap_or(Behaviour::Ok);
    let objects: Vec<_> = (0..50).map(|n| (kind(n), 10_000)).collect();
    scratch.url_list(&objects);
    ingest(&scratch, &["urls.csv", "--details", "size,sha256,content-type"]).await;
    let (before, size) = (scratch.rows_by_id().await, blob_bytes(&scratch));

    let done = report(&scratch, &["retry", "--spill-threshold", "1KB"], 0).await;
    assert_eq!((&done["filled"], &done["bytes"]), (&json!(5), &json!(50_000)));
    assert_eq!(done["nulls"], json!({"not_found": 5}));
    assert_eq!(scratch.origin.requests(), 60);
    assert!(blob_bytes(&scratch) - size < 51_000, "good bytes were written again");
    let after = scratch.rows_by_id().await;
    for (n, (old, new)) in before.iter().zip(&after).enumerate() {
        if kind(n) != DownOnce {
            assert_eq!(old, new);
            continue;
        }
        assert_eq!((&new["blob"], &new["blob_error"]), (&Cell::body(n, 10_000), &Cell::Null));
        assert_eq!((new["blob_size"].text(), new["blob_sha256"].text().len()), ("10000", 64));
        assert_eq!(new["blob_content_type"], before[2]["blob_content_type"]);
    }

    // With nothing new to say, it commits nothing.
    let snapshots = scratch.files("").len();
    assert_eq!(report(&scratch, &["retry"], 0).await["filled"], 0);
    assert_eq!((scratch.origin.requests(), scratch.files("").len()), (65, snapshots));
    assert_eq!(scratch.rows_by_id().await, after);
}

/// Three layouts in two partitions, mended in two rounds: first `http_5xx`, then `not_found`.
async fn mend_every_layout(scratch: &Scratch, key: &[&str]) {
    let row = |n: usize| {
        let web = |kind, name: &str| scratch.origin.url(kind, 5000, &format!("{name}{n}"));
        let late = format!("file://{}", scratch.path(&format!("files/{n}")).display());
        json!({
            "id": n, "day": format!("d{}", n % 2),
            "url": ([web(Behaviour::Ok, "s"), web(DownOnce, "s"), late.clone()][n % 3]),
            "urls": [web(Behaviour::Ok, "a"), web(DownOnce, "b"), null, late, web(Forbidden, "c")],
            "named": {"x\"] dns: ": web(DownOnce, "x"), "y": web(Behaviour::Ok, "y")},
        })
    };
    scratch.write("files/none", "");
    scratch.write("rows.jsonl", (0..12).map(|n| format!("{}\n", row(n))).collect::<String>());
    let columns = ["--fetch", "url:blob", "--fetch", "urls:list", "--fetch", "named:map"];
    let shape = ["--partition-by", "day", "--details", "size", "--allow-files", "files"];
    let roll = ["rows.jsonl", "--table-option", "blob.target-file-size=12kb"];
    ingest(scratch, &[&columns[..], &shape, &roll, key].concat()).await;
    (0..12).for_each(|n| drop(scratch.write(&format!("files/{n}"), Origin::body("late", 70))));

    let retry = ["retry", "--allow-files", "files", "--reason"];
    let first = report(scratch, &[&retry[..], &["http_5xx"]].concat(), 0).await;
    assert_eq!(first["filled"], 4 + 12 + 12);
    assert_eq!(first["skipped"], json!({"not_found": 4 + 12, "http_4xx": 12}));
    let errors = scratch.column("list_error").await;
    let starts: Vec<_> = errors[0].text().lines().map(|line| line.split(':').next()).collect();
    assert_eq!(starts, [Some("[3] not_found"), Some("[4] http_4xx")]);
    let second = report(scratch, &[&retry[..], &["not_found"]].concat(), 0).await;
    assert_eq!(second["filled"], 4 + 12);
}

#[tokio::test]
async fn collections_and_partitions_are_mended_round_by_round() {
    check_every_layout(&[]).await;
}

async fn check_every_layout(key: &[&str]) {
    let scratch = Scratch::new();
    mend_every_layout(&scratch, key).await;
    let rows = scratch.rows_by_id().await;
    assert_eq!(rows.len(), 12);
    for (n, row) in rows.iter().enumerate() {
        let (web, late) = (|name| Cell::body(format!("{name}{n}"), 5000), Cell::body("late", 70));
        assert_eq!(row["blob"], if n % 3 == 2 { late.clone() } else { web("s") });
        assert_eq!(row["list"], Cell::List(vec![web("a"), web("b"), Cell::Null, late, Cell::Null]));
        let entries = vec![("x\"] dns: ".into(), web("x")), ("y".into(), web("y"))];
        assert_eq!(row["map"], Cell::Map(entries));
        assert_eq!((&row["blob_error"], &row["map_error"]), (&Cell::Null, &Cell::Null));
        assert!(row["list_error"].text().starts_with("[4] http_4xx"));
        assert_eq!((row["list_size"].text(), row["map_size"].text()), ("10070", "10000"));
        assert_eq!(row["day"].text(), format!("d{}", n % 2));
    }
}

#[tokio::test]
#[ignore = "needs pypaimon"]
async fn pypaimon_reads_a_mended_table() {
    fn shown(cell: &Cell) -> Value {
        match cell {
            Cell::Null => Value::Null,
            Cell::Text(text) => json!(text),
            Cell::Bytes(bytes) => json!(crc32fast::hash(bytes)),
            Cell::List(all) => all.iter().map(shown).collect(),
            Cell::Map(all) => all.iter().map(|(key, it)| json!([shown(key), shown(it)])).collect(),
        }
    }
    let scratch = Scratch::new();
    mend_every_layout(&scratch, &[]).await;
    let rows = scratch.rows_by_id().await.into_iter();
    let ours: Value =
        rows.map(|row| row.iter().map(|(name, it)| (name, shown(it))).collect::<Value>()).collect();
    let theirs = python("table_digests.py", [scratch.path("warehouse")]);
    assert_eq!(serde_json::from_str::<Value>(&theirs).unwrap(), ours);
}

/// Ingests `objects` as one group of rows. The `Held` ones time out.
async fn ingest_with_stalls(scratch: &Scratch, objects: &[(Behaviour, u64)]) {
    scratch.url_list(objects);
    ingest(scratch, &["urls.csv", "--parallelism", "1", "--idle-timeout", "1s"]).await;
    scratch.origin.hold();
}

#[tokio::test]
async fn a_checkpoint_commits_part_of_a_group_and_later_the_rest() {
    let (scratch, objects) = (Scratch::new(), [(DownOnce, 9000), (Held, 9000), (DownOnce, 9000)]);
    ingest_with_stalls(&scratch, &objects).await;
    let job = start(&scratch).await;
    checkpoint_until(&job, "sink.committed.filled", 2).await;
    let blobs = scratch.column("blob").await;
    assert_eq!(blobs, [Cell::body(0, 9000), Cell::Null, Cell::body(2, 9000)]);
    assert!(scratch.run(&["retry"], 1).await.1.contains("another retry"));
    scratch.origin.release();
    assert_eq!(scratch.wait(job).await.unwrap(), Outcome::Finished);
    scratch.assert_whole(&objects).await;
    assert_eq!(scratch.column("blob_error").await, vec![Cell::Null; 3]);
}

#[tokio::test]
async fn a_killed_retry_is_finished_by_the_next() {
    let (scratch, objects) = (Scratch::new(), [(DownOnce, 9000), (Held, 9000), (DownOnce, 9000)]);
    ingest_with_stalls(&scratch, &objects).await;
    let mut child = scratch.command(&["retry", "--checkpoint-interval", "1ms"]).spawn().unwrap();
    in_time(scratch.origin.stalled()).await;
    in_time(async { while scratch.column("blob").await[0] == Cell::Null {} }).await;
    child.kill().unwrap();
    child.wait().unwrap();
    scratch.origin.release();
    scratch.run(&["retry"], 0).await;
    scratch.assert_whole(&objects).await;
    assert_eq!(scratch.column("blob_error").await, vec![Cell::Null; 3]);
}

#[tokio::test]
async fn a_fault_at_any_step_leaves_blobs_and_errors_in_step() {
    let points = ["output.write", "checkpoint.after_save", "table.before_commit", "commit.after"];
    for point in points {
        let (scratch, objects) = (Scratch::new(), [(DownOnce, 9000), (Behaviour::Ok, 10)]);
        scratch.url_list(&objects);
        ingest(&scratch, &["urls.csv"]).await;
        scratch.faults.fail_nth(point, 1);
        assert!(scratch.wait(start(&scratch).await).await.is_err(), "{point}");
        let row = &scratch.rows_by_id().await[0];
        assert_eq!(row["blob"] == Cell::Null, row["blob_error"] != Cell::Null, "{point}");
        assert_eq!(scratch.wait(start(&scratch).await).await.unwrap(), Outcome::Finished);
        scratch.assert_whole(&objects).await;
    }
}

#[tokio::test]
async fn a_fault_in_an_early_sync_fills_nothing() {
    let (scratch, objects) = (Scratch::new(), [(DownOnce, 33 << 20)]);
    scratch.url_list(&objects);
    ingest(&scratch, &["urls.csv"]).await;
    scratch.faults.fail_nth("output.early_sync", 1);
    let error = scratch.wait(start(&scratch).await).await.unwrap_err().to_string();
    assert!(error.contains("output.early_sync"), "{error}");
    assert_eq!(scratch.column("blob").await, [Cell::Null]);
}

#[tokio::test]
async fn another_update_of_old_rows_stops_it_and_an_append_does_not() {
    for is_update in [false, true] {
        let (scratch, objects) = (Scratch::new(), [(DownOnce, 9000), (Held, 9000)]);
        ingest_with_stalls(&scratch, &objects).await;
        let job = start(&scratch).await;
        in_time(scratch.origin.stalled()).await;
        if is_update {
            let fetcher = scratch.fetcher().build().unwrap();
            let rival = Retry::new(scratch.table(), fetcher).reason(Reason::Http5xx);
            let rival = rival.start(Job::builder(scratch.path("rival")).build()).await.unwrap();
            in_time(rival.wait()).await.unwrap();
        } else {
            let url = scratch.origin.url(Behaviour::Ok, 10, "2");
            scratch.write("more.csv", format!("id,url\n2,{url}\n"));
            ingest(&scratch, &["more.csv"]).await;
        }
        scratch.origin.release();
        match scratch.wait(job).await {
            Err(JobError::Task { cause, .. }) if is_update => {
                assert!(cause.to_string().contains("changed old rows"), "{cause}");
                scratch.run(&["retry"], 0).await;
            }
            ending => assert!(ending.is_ok() && !is_update, "{ending:?}"),
        }
        assert_eq!(scratch.column("blob").await[..2], [Cell::body(0, 9000), Cell::body(1, 9000)]);
    }
}

#[tokio::test]
async fn rules_of_the_ingest_do_not_lapse() {
    let scratch = Scratch::new();
    let secret = scratch.write("secret", "text");
    let (url, wrong) = (scratch.origin.url(DownOnce, 10, "0"), "0".repeat(32));
    scratch
        .write("a.csv", format!("id,url,md5\n0,{url},{wrong}\n1,file://{},\n", secret.display()));
    ingest(&scratch, &["a.csv", "--verify-hash", "md5"]).await;
    let done = report(&scratch, &["retry", "--allow-files", "."], 0).await;
    assert_eq!(done["nulls"], json!({"hash_mismatch": 1}));
    assert_eq!(done["skipped"], json!({"refused": 1}));
    assert!(scratch.column("blob_error").await[0].text().starts_with("hash_mismatch"));
    scratch.run(&["retry", "--allow-files", ".", "--reason", "refused"], 0).await;
    assert_eq!(scratch.column("blob").await, [Cell::Null, Cell::Bytes(b"text".into())]);
}

#[tokio::test]
async fn a_table_of_dead_links_is_no_outage() {
    let scratch = Scratch::new();
    scratch.write("urls.txt", "no url\n".repeat(1200));
    ingest(&scratch, &["urls.txt", "--max-failure-ratio", "1"]).await;
    assert_eq!(report(&scratch, &["retry"], 0).await["nulls"], json!({"invalid_uri": 1200}));
}

#[tokio::test]
async fn it_says_what_it_cannot_do() {
    let scratch = Scratch::new();
    assert!(scratch.run(&["retry"], 1).await.1.contains("there is no table"));
    assert!(!scratch.path("warehouse").exists());
    assert!(scratch.run(&["retry", "--reason", "slow"], 2).await.1.contains("timeout"));
    scratch.url_list(&[(NotFound, 1)]);
    ingest(&scratch, &["urls.csv", "--primary-key", "id"]).await;
    let schema = scratch.in_table("schema/schema-0");
    let mut json: Value = serde_json::from_slice(&std::fs::read(&schema).unwrap()).unwrap();
    json["options"]["merge-engine"] = "aggregation".into();
    std::fs::write(schema, json.to_string()).unwrap();
    assert!(scratch.run(&["retry"], 1).await.1.contains("merge-engine"));
}

#[tokio::test]
async fn it_does_without_the_state_of_earlier_retries() {
    let scratch = Scratch::new();
    let [a, b] = ["a", "b"].map(|name| scratch.path(name).display().to_string());
    scratch.write("urls.csv", format!("id,url\n0,{a}\n1,{b}\n"));
    ingest(&scratch, &["urls.csv", "--allow-files", "."]).await;
    for name in ["a", "b"] {
        scratch.write(name, name);
        scratch.run(&["retry", "--reason", "not_found", "--allow-files", "."], 0).await;
        std::fs::remove_dir_all(scratch.in_table("blobflow/.retry")).unwrap();
    }
    let blobs = scratch.column("blob").await;
    assert!(["a", "b"].iter().all(|it| blobs.contains(&Cell::Bytes(it.as_bytes().into()))));
}
