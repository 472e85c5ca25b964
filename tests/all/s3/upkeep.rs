//! `status`, `clean`, `expire` and `erase` in a bucket.

use std::sync::atomic::{AtomicIsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};

use blobflow::prelude::*;
use blobflow::testing::Behaviour::{Held, Ok as Good};
use blobflow::upkeep::{Erase, Hold};
use serde_json::{Value, json};
use tokio::sync::mpsc::unbounded_channel;

use super::faults::{hold_at, publishes_snapshot, saves_checkpoint, sends_part_2};
use super::store::{Folder, Relay};
use super::{INGEST, run};
use crate::download::names_in;
use crate::erase::folders::holds;
use crate::erase::is_stored;
use crate::expire::expire_all;
use crate::scan::{bare, mixed};
use crate::support::{Cell, Scratch, eventually, finish, in_time};

async fn report(folder: &Folder, scratch: &Scratch, arguments: &[&str]) -> Value {
    let (json, _) = run(folder, scratch, &[arguments, &["--json"]].concat(), 0).await;
    serde_json::from_str(&json).unwrap()
}

async fn phase(folder: &Folder, scratch: &Scratch, more: &[&str]) -> Value {
    report(folder, scratch, &[&["status"], more].concat()).await["jobs"][0]["phase"].take()
}

/// Sets what the last run has said of itself. A time long ago makes it seem dead.
fn set_heartbeat(folder: &Folder, scratch: &Scratch, text: &str) {
    folder.put(&folder.keys("/run-").pop().unwrap(), &scratch.write("object", text));
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs an S3 server"]
async fn clean_aborts_a_killed_runs_upload_once_the_run_is_silent() {
    let (scratch, folder, objects) = (Scratch::new(), Folder::new(), [(Good, 20 << 20)]);
    scratch.url_list(&objects);
    let (endpoint, arrived, _release) = hold_at(&folder, sends_part_2);
    let mut ingest = folder.command(&scratch, &INGEST);
    let mut child = ingest.env("AWS_ENDPOINT_URL", endpoint).spawn().unwrap();
    arrived();
    child.kill().unwrap();
    child.wait().unwrap();
    let kept = report(&folder, &scratch, &["clean"]).await;
    assert_eq!((&kept["removed"], &kept["kept"][0]["phase"]), (&json!([]), &json!("running")));

    // An earlier release leaves the object empty.
    set_heartbeat(&folder, &scratch, "");
    assert_eq!(report(&folder, &scratch, &["clean"]).await["kept"][0]["phase"], "unknown");
    set_heartbeat(&folder, &scratch, "1700000000");
    assert_eq!(phase(&folder, &scratch, &[]).await, "interrupted");
    let (all, uploads) = (folder.keys(""), folder.open_uploads());
    let planned = report(&folder, &scratch, &["clean", "--dry-run"]).await;
    // The run may also have written the rows' Parquet file while the upload was held.
    let is_upload = |file: &Value| file["path"] == folder.url(&uploads[0]);
    assert!(planned["removed"].as_array().unwrap().iter().any(is_upload), "{planned}");
    assert_eq!((folder.keys(""), folder.open_uploads()), (all, uploads));
    assert_eq!(report(&folder, &scratch, &["clean"]).await["removed"], planned["removed"]);
    assert!(folder.open_uploads().is_empty());

    run(&folder, &scratch, &INGEST, 0).await;
    assert_eq!(phase(&folder, &scratch, &[]).await, "finished");
    folder.download(&scratch);
    scratch.assert_whole(&objects).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs an S3 server"]
async fn a_run_that_only_seemed_dead_never_commits_the_files_that_clean_took() {
    let (scratch, folder, objects) = (Scratch::new(), Folder::new(), [(Good, 5000); 3]);
    scratch.url_list(&objects);
    let state = ["--state-dir", &folder.url("jobs")];
    let (endpoint, arrived, release) = hold_at(&folder, saves_checkpoint);
    let mut ingest = folder.command(&scratch, &INGEST);
    let child = ingest.args(state).env("AWS_ENDPOINT_URL", endpoint).spawn().unwrap();
    arrived();
    assert_eq!(phase(&folder, &scratch, &state).await, "running");
    set_heartbeat(&folder, &scratch, "1700000000");
    run(&folder, &scratch, &[&["clean"], &state[..]].concat(), 0).await;
    assert!(folder.keys("/bucket-").is_empty());
    release();
    finish(child, 1).await;
    run(&folder, &scratch, &[&INGEST[..], &state].concat(), 0).await;
    folder.download(&scratch);
    scratch.assert_whole(&objects).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs an S3 server"]
async fn a_stalled_commit_does_not_take_the_id_of_an_expired_snapshot() {
    let (scratch, folder) = (Scratch::new(), Folder::new());
    let list = |id: usize| {
        let url = scratch.origin.url(Good, 10, &id.to_string());
        scratch.write(&format!("{id}.csv"), format!("id,url\n{id},{url}\n"));
        folder.command(&scratch, &["ingest", &format!("{id}.csv")])
    };
    finish(list(0).spawn().unwrap(), 0).await;
    let (endpoint, arrived, release) = hold_at(&folder, publishes_snapshot);
    let stalled = list(1).env("AWS_ENDPOINT_URL", endpoint).spawn().unwrap();
    arrived();
    for id in [2, 3] {
        finish(list(id).spawn().unwrap(), 0).await;
    }
    let table = Table::new(folder.url("warehouse"), "t").unwrap();
    assert_eq!(expire_all(table).await.earliest, Some(3));
    release();
    finish(stalled, 0).await;
    assert_eq!(folder.keys("/snapshot-").len(), 2);
    folder.download(&scratch);
    scratch.assert_whole(&[(Good, 10); 4]).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs an S3 server"]
async fn a_stopped_run_says_so_at_once() {
    let (scratch, folder) = (Scratch::new(), Folder::new());
    scratch.url_list(&[(Held, 9000)]);
    let child = folder.command(&scratch, &INGEST).spawn().unwrap();
    in_time(scratch.origin.stalled()).await;
    let pid = rustix::process::Pid::from_child(&child);
    rustix::process::kill_process(pid, rustix::process::Signal::TERM).unwrap();
    finish(child, 143).await;
    assert_eq!(phase(&folder, &scratch, &[]).await, "interrupted");
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs an S3 server"]
async fn a_purge_that_is_cut_off_at_one_write_after_another_gets_done() {
    for kind in [&[][..], &["--primary-key", "id"]] {
        let (scratch, folder) = (Scratch::new(), Folder::new());
        scratch.url_list(&[(Good, 300); 3]);
        run(&folder, &scratch, &[&INGEST, kind].concat(), 0).await;
        let allowed = Arc::new(AtomicIsize::new(0));
        let left = allowed.clone();
        let endpoint = folder.relay(move |head| {
            // A lease that stayed would make the next run wait.
            let reads = ["GET", "HEAD"].iter().any(|it| head.starts_with(it));
            let is_free = reads || head.contains("/.upkeep/") || head.contains("/.probe-");
            if is_free || left.fetch_sub(1, SeqCst) > 0 { Relay::Pass } else { Relay::Answer(403) }
        });
        let storage = Storage::default().option("endpoint", endpoint);
        let table = Table::with_storage(folder.url("warehouse"), "t", &storage).unwrap();
        let erase = Erase::new(table, "id").values(["1"]).purge(true);
        for writes in 0.. {
            allowed.store(writes, SeqCst);
            match erase.run(|_, _| {}).await {
                Ok(done) => {
                    assert!(done.purge.unwrap().held_by.is_empty() && writes > 5);
                    break;
                }
                Err(error) => assert!(allowed.load(SeqCst) < 0, "{error}"),
            }
        }
        run(&folder, &scratch, &["verify"], 0).await;
        folder.download(&scratch);
        assert_eq!([0, 1, 2].map(|id| is_stored(&scratch, id)), [true, false, true]);
        if kind.is_empty() {
            assert_eq!(
                scratch.column("blob").await,
                [Cell::body(0, 300), Cell::Null, Cell::body(2, 300)]
            );
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs an S3 server"]
async fn an_export_holds_its_snapshot_and_finishes_after_a_purge_without_the_right_to_write() {
    let (scratch, folder) = (Scratch::new(), Folder::new());
    scratch.url_list(&[(Good, 300); 3]);
    run(&folder, &scratch, &[&INGEST[..], &["--primary-key", "id"]].concat(), 0).await;
    run(&folder, &scratch, &["export", "out", "--key", "id", "--limit", "1"], 0).await;
    scratch.write("takedown.txt", "1");
    let erase = ["erase", "--column", "id", "--values", "takedown.txt"];
    run(&folder, &scratch, &erase, 0).await;
    let table = Table::new(folder.url("warehouse"), "t").unwrap();
    assert!(matches!(expire_all(table).await.held_by[..], [Hold::Export(_)]));
    run(&folder, &scratch, &[&erase[..], &["--purge"]].concat(), 0).await;

    let is_read = |head: &str| ["GET", "HEAD"].iter().any(|it| head.starts_with(it));
    let endpoint =
        folder.relay(move |head| if is_read(head) { Relay::Pass } else { Relay::Answer(403) });
    let mut export = folder.command(&scratch, &["export", "out", "--key", "id"]);
    finish(export.env("AWS_ENDPOINT_URL", endpoint).spawn().unwrap(), 0).await;
    assert_eq!(names_in(&scratch.path("out"), ".bin"), ["0.bin", "2.bin"]);
}

/// Each kill comes one write later, until an erasure gets to its end.
#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs an S3 server"]
async fn a_kill_at_each_write_of_a_folders_erasure_leaves_it_whole_and_the_same_call_finishes() {
    let (scratch, folder) = (mixed(12, &[]).await, Folder::new());
    let command = |arguments: String, endpoint: &str| {
        bare(&scratch, &arguments).env("AWS_ENDPOINT_URL", endpoint).spawn().unwrap()
    };
    let run = async |arguments| finish(command(arguments, &folder.endpoint), 0).await.0;
    scratch.write("ids.txt", "1\n10\n");
    for writes in 0.. {
        let out = folder.url(&format!("warehouse/{writes}"));
        run(format!("download urls.csv --output {out} --shard-samples 4 --concurrency 1")).await;
        let (left, (arrive, mut arrived)) = (AtomicIsize::new(writes), unbounded_channel());
        let endpoint = folder.relay(move |head| {
            let is_write = !head.starts_with("GET") && !head.starts_with("HEAD");
            match left.fetch_sub(is_write.into(), SeqCst) - isize::from(is_write) {
                0.. => Relay::Pass,
                _ => {
                    let _ = arrive.send(());
                    Relay::Answer(503)
                }
            }
        });
        let erase = format!("erase {out} --column id --values ids.txt");
        let mut child = command(erase.clone(), &endpoint);
        let child = Mutex::new(&mut child);
        let is_killed = tokio::select! {
            _ = arrived.recv() => true,
            () = eventually(|| child.lock().unwrap().try_wait().unwrap().is_some()) => false,
        };
        let _ = child.lock().map(|mut it| (it.kill(), it.wait()));
        let samples =
            async || run(format!("scan {out} --output-format jsonl")).await.lines().count();
        assert!((9..=11).contains(&samples().await), "after {writes} writes");
        run(erase).await;
        run(format!("verify {out}")).await;
        assert_eq!(samples().await, 9, "after {writes} writes");
        if !is_killed {
            assert!(writes > 5);
            break;
        }
    }
    folder.download(&scratch);
    assert_eq!([0, 1, 10].map(|id| holds(&scratch.path("warehouse"), id)), [true, false, false]);
}
