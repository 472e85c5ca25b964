//! `blobflow status`, `verify` and `clean`

use std::path::PathBuf;

use blobflow::prelude::*;
use blobflow::testing::Behaviour::{self, DownOnce, Forbidden, Held, NotFound};
use serde_json::{Value, json};

use crate::retry::{ingest, report};
use crate::support::{Feed, Scratch, eventually, files_in, in_time};

fn paths(files: &Value) -> Vec<PathBuf> {
    files.as_array().unwrap().iter().map(|it| it["path"].as_str().unwrap().into()).collect()
}

#[tokio::test]
async fn status_counts_rows_bytes_nulls_and_jobs_before_and_after_a_retry() {
    let scratch = Scratch::new();
    assert!(scratch.run(&["status"], 1).await.1.contains("there is no table"));
    scratch.url_list(&[(Behaviour::Ok, 100), (DownOnce, 20), (NotFound, 1), (Forbidden, 1)]);
    ingest(&scratch, &["urls.csv", "--job", "crawl"]).await;
    let status = report(&scratch, &["status"], 0).await;
    let nulls = json!({"http_4xx": 1, "http_5xx": 1, "not_found": 1});
    let column = json!({"name": "blob", "objects": 1, "bytes": 100, "nulls": nulls});
    assert_eq!((&status["rows"], &status["columns"]), (&json!(4), &json!([column])));
    let url = url::Url::parse(&scratch.origin.url(NotFound, 1, "x")).unwrap();
    assert_eq!(status["failing_hosts"], json!({ url.authority(): 3 }));

    scratch.run(&["retry"], 0).await;
    let status = report(&scratch, &["status"], 0).await;
    assert_eq!((&status["rows"], &status["columns"][0]["bytes"]), (&json!(4), &json!(120)));
    let jobs = status["jobs"].as_array().unwrap().iter();
    let jobs: Value = jobs.map(|it| json!([it["name"], it["phase"], it["rows"]])).collect();
    assert_eq!(jobs, json!([[".retry", "finished", 0], ["crawl", "finished", 4]]));
    let text = scratch.run(&["status"], 0).await.0;
    assert!(text.contains("1 not_found") && text.contains("crawl: finished"), "{text}");
    assert!(text.contains(&format!("failures  2 at {}", url.authority())), "{text}");
}

#[tokio::test]
async fn status_follows_a_job_whose_state_is_elsewhere() {
    let scratch = Scratch::new();
    scratch.url_list(&[(Behaviour::Ok, 100), (Held, 9000)]);
    let arguments = ["ingest", "urls.csv", "--state-dir", "jobs", "--checkpoint-interval", "5ms"];
    let mut child = scratch.command(&arguments).spawn().unwrap();
    in_time(scratch.origin.stalled()).await;
    in_time(async { while scratch.rows().await.is_empty() {} }).await;
    let job = async |more: &[&str]| {
        report(&scratch, &[&["status"], more].concat(), 0).await["jobs"][0].take()
    };
    assert_eq!(job(&[]).await["phase"], "unknown");
    let seen = job(&["--state-dir", "jobs"]).await;
    assert_eq!(
        json!([seen["phase"], seen["rows"], seen["rows_waiting"]]),
        json!(["running", 1, 1])
    );
    child.kill().unwrap();
    child.wait().unwrap();
    let phase = job(&["--state-dir", "jobs"]).await["phase"].take();
    assert!(phase == "interrupted" || phase == "commit_pending", "{phase}");
}

#[tokio::test]
async fn verify_names_each_damaged_file() {
    for (shape, ending) in [(&[][..], ".blob"), (&["--primary-key", "id"], ".managed.blob")] {
        let scratch = Scratch::new();
        scratch.url_list(&[(Behaviour::Ok, 3000), (NotFound, 1), (Behaviour::Ok, 3000)]);
        ingest(&scratch, &[&["urls.csv", "--parallelism", "1"], shape].concat()).await;
        let intact = report(&scratch, &["verify"], 0).await;
        assert_eq!((&intact["rows"], &intact["files"]), (&json!(3), &json!(2)));

        for file in [scratch.files(ending).remove(0), scratch.files(".parquet").remove(0)] {
            let whole = std::fs::read(&file).unwrap();
            let flipped = |at: usize| [&whole[..at], &[!whole[at]], &whole[at + 1..]].concat();
            let mut damages = vec![whole[..whole.len() - 1].to_vec(), flipped(whole.len() - 6)];
            damages.extend(file.to_string_lossy().ends_with(ending).then(|| flipped(4000)));
            for damaged in damages {
                std::fs::write(&file, damaged).unwrap();
                let found = report(&scratch, &["verify"], 1).await;
                assert_eq!(paths(&found["problems"]), std::slice::from_ref(&file));
            }
            std::fs::remove_file(&file).unwrap();
            assert!(scratch.run(&["verify"], 1).await.0.contains("the file is gone"));
            std::fs::write(&file, whole).unwrap();
        }
    }
}

#[tokio::test]
async fn clean_takes_a_killed_runs_files_and_none_of_a_live_one() {
    let scratch = Scratch::new();
    let objects = [(Behaviour::Ok, 9000), (Held, 9000)];
    scratch.url_list(&objects);
    let mut child =
        scratch.command(&["ingest", "urls.csv", "--checkpoint-interval", "1h"]).spawn().unwrap();
    in_time(scratch.origin.stalled()).await;
    eventually(|| !scratch.files(".blob").is_empty()).await;
    let left = scratch.files(".blob");
    let live = report(&scratch, &["clean"], 0).await;
    assert_eq!(
        (paths(&live["kept"]), &live["kept"][0]["phase"]),
        (left.clone(), &json!("running"))
    );
    child.kill().unwrap();
    child.wait().unwrap();

    scratch.origin.release();
    scratch.run(&["ingest", "urls.csv"], 0).await;
    let foreign = scratch.write("warehouse/default.db/t/bucket-0/data-of-another.blob", "x");
    let all = scratch.files("");
    assert_eq!(paths(&report(&scratch, &["clean", "--dry-run"], 0).await["removed"]), left);
    assert_eq!(scratch.files(""), all);
    assert!(scratch.run(&["clean"], 0).await.0.contains("removed 1 file ("));
    assert!(!left[0].exists() && foreign.exists());
    assert_eq!(scratch.files("").len(), all.len() - 1);
    scratch.assert_whole(&objects).await;
}

#[tokio::test]
async fn clean_does_not_believe_a_state_that_its_job_has_left() {
    let scratch = Scratch::new();
    let list = |name: &str, behaviour| {
        let url = scratch.origin.url(behaviour, 9000, name);
        scratch.write(&format!("in/{name}.csv"), format!("id,url\n{name},{url}\n"));
    };
    list("0", Behaviour::Ok);
    scratch.run(&["ingest", "in", "--job", "crawl"], 0).await;
    for file in files_in(scratch.in_table("blobflow/crawl")) {
        let name = file.file_name().unwrap().to_str().unwrap();
        scratch.write(&format!("jobs/crawl/{name}"), std::fs::read(&file).unwrap());
    }
    list("1", Behaviour::Ok);
    list("2", Held);
    let moved =
        ["ingest", "in", "--job", "crawl", "--state-dir", "jobs", "--checkpoint-interval", "1h"];
    let mut child = scratch.command(&moved).spawn().unwrap();
    eventually(|| scratch.files(".blob").len() == 2).await;
    let found = report(&scratch, &["clean"], 0).await;
    assert_eq!((&found["removed"], &found["kept"][0]["phase"]), (&json!([]), &json!("unknown")));
    child.kill().unwrap();
    child.wait().unwrap();
    assert_eq!(report(&scratch, &["clean"], 0).await["removed"], json!([]));
    assert_eq!(
        paths(&report(&scratch, &["clean", "--state-dir", "jobs"], 0).await["removed"]).len(),
        1
    );
}

#[tokio::test]
async fn clean_keeps_what_a_pending_commit_or_an_unseen_job_may_need() {
    let cases = [("checkpoint.after_save", "commit_pending"), ("checkpoint.before_save", "")];
    for ((point, phase), key) in cases.into_iter().flat_map(|it| [(it, &[][..]), (it, &["id"])]) {
        let (scratch, objects) = (Scratch::new(), [(Behaviour::Ok, 9000); 3]);
        let feed = Feed::of(&[scratch.urls(&objects)]);
        let sink = || scratch.sink().fetch("url", "blob").primary_key(key.iter().copied());
        scratch.faults.fail_nth(point, 1);
        assert!(scratch.wait(scratch.start(&feed, sink(), 1).await).await.is_err());
        let written = scratch.files(".blob");

        let unseen = report(&scratch, &["clean"], 0).await;
        assert_eq!(
            (&unseen["removed"], &unseen["kept"][0]["phase"]),
            (&json!([]), &json!("unknown"))
        );
        assert!(scratch.run(&["clean"], 0).await.0.contains("pass its --state-dir"));
        let seen = report(&scratch, &["clean", "--state-dir", "state"], 0).await;
        assert_eq!(seen["kept"][0]["phase"].as_str().unwrap_or_default(), phase);
        assert_eq!(written[0].exists(), !phase.is_empty());

        let ending = scratch.wait(scratch.start(&feed, sink(), 1).await).await;
        assert_eq!(ending.unwrap(), Outcome::Finished);
        let last = report(&scratch, &["clean", "--state-dir", "state"], 0).await;
        assert_eq!((&last["removed"], &last["kept"]), (&json!([]), &json!([])));
        assert_eq!(report(&scratch, &["verify"], 0).await["rows"], 3);
    }
}

#[tokio::test]
async fn clean_keeps_a_tags_files_and_stops_at_a_lost_manifest() {
    let scratch = Scratch::new();
    scratch.url_list(&[(Behaviour::Ok, 100)]);
    ingest(&scratch, &["urls.csv"]).await;
    let snapshot = scratch.files("snapshot-1").remove(0);
    scratch.write("warehouse/default.db/t/tag/tag-v1", std::fs::read(&snapshot).unwrap());
    std::fs::remove_dir_all(snapshot.parent().unwrap()).unwrap();
    assert_eq!(report(&scratch, &["clean"], 0).await["removed"], json!([]));
    std::fs::remove_dir_all(scratch.path("warehouse/default.db/t/manifest")).unwrap();
    assert!(scratch.run(&["clean"], 1).await.1.contains("is gone"));
    assert_eq!(scratch.files(".blob").len(), 1);
}
