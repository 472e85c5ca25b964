//! A store that fails, and runs that overlap.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, mpsc};

use blobflow::prelude::*;
use blobflow::testing::Behaviour::{self, Ok as Good};
use rustix::process::{Pid, Signal, kill_process};

use super::store::{Folder, Relay, Server};
use super::{INGEST, run, run_through};
use crate::support::{Feed, PATIENCE, Scratch, checkpoint_until, finish};

/// Three parts, and some small objects.
const OBJECTS: [(Behaviour, u64); 3] = [(Good, 10), (Good, 20 << 20), (Good, 5000)];

type Moment = fn(&str) -> bool;

fn line(head: &str) -> &str {
    head.lines().next().unwrap_or_default()
}

pub fn sends_part_2(head: &str) -> bool {
    line(head).contains("partNumber=2")
}

fn completes_upload(head: &str) -> bool {
    head.starts_with("POST") && line(head).contains("uploadId=")
}

pub fn saves_checkpoint(head: &str) -> bool {
    head.starts_with("PUT") && line(head).contains("/checkpoint-")
}

fn writes_manifest(head: &str) -> bool {
    head.starts_with("PUT") && line(head).contains("/manifest/")
}

pub fn publishes_snapshot(head: &str) -> bool {
    head.starts_with("PUT") && line(head).contains("/snapshot/snapshot-")
}

/// A relay that holds the first request for which `moment` is true. It says so, and then waits.
pub fn hold_at(
    folder: &Folder,
    moment: impl Fn(&str) -> bool + Send + Sync + 'static,
) -> (String, impl Fn(), impl Fn()) {
    let ((arrive, arrived), (release, released)) = (mpsc::channel(), mpsc::channel());
    let released = Mutex::new(Some(released));
    let endpoint = folder.relay(move |head| {
        let released = moment(head).then(|| released.lock().unwrap().take()).flatten();
        if let Some(released) = released {
            arrive.send(()).unwrap();
            let _ = released.recv();
        }
        Relay::Pass
    });
    (endpoint, move || arrived.recv_timeout(PATIENCE).unwrap(), move || release.send(()).unwrap())
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs an S3 server"]
async fn a_killed_server_is_waited_for_and_then_fatal_and_never_null() {
    let (mut server, first) = Server::start();
    for moment in [sends_part_2 as Moment, publishes_snapshot] {
        for comes_back in [true, false] {
            let (scratch, folder) = (Scratch::new(), Folder::at(first.endpoint.clone()));
            scratch.url_list(&OBJECTS);
            let (endpoint, arrived, release) = hold_at(&folder, moment);
            let mut command = folder.command(&scratch, &INGEST);
            command.args(["--null-on-missing", "--null-on-fetch-failure", "--storage-option"]);
            command.arg(if comes_back { "retry_for=80s" } else { "retry_for=1s" });
            let child = command.env("AWS_ENDPOINT_URL", endpoint).spawn().unwrap();
            arrived();
            server.kill();
            release();
            if comes_back {
                server.revive();
                finish(child, 0).await;
            } else {
                let (_, errors) = finish(child, 1).await;
                assert!(errors.contains(&folder.url("warehouse")), "{errors}");
                server.revive();
                run(&folder, &scratch, &INGEST, 0).await;
            }
            folder.download(&scratch);
            scratch.assert_whole(&OBJECTS).await;
            scratch.assert_no_spill();
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs an S3 server"]
async fn a_request_whose_answer_is_lost_takes_effect_once() {
    let (scratch, folder) = (Scratch::new(), Folder::new());
    scratch.url_list(&OBJECTS);
    let creates: Moment = |head| head.contains("if-none-match");
    let seen = Arc::new(Mutex::new(Vec::new()));
    let cut = seen.clone();
    let endpoint = folder.relay(move |head| {
        let mut cut = cut.lock().unwrap();
        let matters =
            [creates, completes_upload, sends_part_2, saves_checkpoint].iter().any(|it| it(head));
        if !matters || cut.contains(&line(head).to_owned()) {
            return Relay::Pass;
        }
        cut.push(line(head).to_owned());
        Relay::Cut(0)
    });
    run_through(&endpoint, &folder, &scratch, &INGEST, 0).await;
    for moment in [completes_upload, publishes_snapshot] {
        assert!(seen.lock().unwrap().iter().any(|head| moment(head)));
    }
    folder.download(&scratch);
    scratch.assert_whole(&OBJECTS).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs an S3 server"]
async fn a_merge_of_manifests_whose_answer_is_lost_keeps_its_files() {
    let (scratch, folder, was_cut) = (Scratch::new(), Folder::new(), AtomicBool::new(false));
    let endpoint = folder.relay(move |head| {
        let merges = publishes_snapshot(head) && line(head).contains("snapshot-33");
        if merges && !was_cut.swap(true, Ordering::SeqCst) { Relay::Cut(0) } else { Relay::Pass }
    });
    let storage = Storage::default().option("endpoint", endpoint);
    let table = Table::with_storage(folder.url("warehouse"), "t", &storage).unwrap();
    let sink = BlobSink::new(table).fetcher(scratch.fetcher().build().unwrap());
    let (feed, objects) = (Feed::default(), [(Good, 10); 33]);
    let job = scratch.start(&feed, sink.fetch("url", "blob"), 1).await;
    for row in 0..objects.len() {
        feed.push(scratch.urls(&objects).slice(row, 1));
        checkpoint_until(&job, "sink.committed.rows", row as u64 + 1).await;
    }
    feed.end();
    scratch.wait(job).await.unwrap();
    folder.download(&scratch);
    assert!(std::fs::read_to_string(&scratch.files("snapshot-33")[0]).unwrap().contains("COMPACT"));
    scratch.assert_whole(&objects).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs an S3 server"]
async fn a_failure_and_a_cancellation_abort_the_upload_and_leave_no_file() {
    // A second task could seal its file, which must then stay.
    let arguments = [&INGEST[..], &["--parallelism", "1"]].concat();
    for cancels in [false, true] {
        let (scratch, folder) = (Scratch::new(), Folder::new());
        scratch.url_list(&OBJECTS);
        if cancels {
            let (endpoint, arrived, _never) = hold_at(&folder, sends_part_2);
            let child = folder
                .command(&scratch, &arguments)
                .env("AWS_ENDPOINT_URL", endpoint)
                .spawn()
                .unwrap();
            arrived();
            assert_eq!(folder.open_uploads().len(), 1);
            kill_process(Pid::from_child(&child), Signal::INT).unwrap();
            kill_process(Pid::from_child(&child), Signal::TERM).unwrap();
            let output = child.wait_with_output().unwrap();
            assert!(matches!(output.status.code(), Some(130 | 143)), "{output:?}");
        } else {
            let deny =
                |head: &str| if sends_part_2(head) { Relay::Answer(403) } else { Relay::Pass };
            let (_, errors) =
                run_through(&folder.relay(deny), &folder, &scratch, &arguments, 1).await;
            assert!(errors.contains("PermissionDenied"), "{errors}");
        }
        assert_eq!(folder.open_uploads(), [""; 0]);
        assert_eq!(folder.keys(".blob"), [""; 0]);
        scratch.assert_no_spill();
    }
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs an S3 server"]
async fn a_superseded_run_ends_and_no_row_arrives_twice() {
    let objects = [(Good, 100); 5];
    let has_checkpoint = Arc::new(AtomicBool::new(false));
    let begins_commit = move |head: &str| {
        has_checkpoint.fetch_or(saves_checkpoint(head), Ordering::SeqCst)
            && head.contains("/LATEST")
    };
    type AnyMoment = Box<dyn Fn(&str) -> bool + Send + Sync>;
    // In the last two, the old run finds its commit made, and has nothing more to do.
    let moments: [(AnyMoment, i32); 4] = [
        (Box::new(saves_checkpoint), 1),
        (Box::new(begins_commit), 1),
        (Box::new(writes_manifest), 0),
        (Box::new(publishes_snapshot), 0),
    ];
    for (moment, code) in moments {
        let (scratch, folder) = (Scratch::new(), Folder::new());
        scratch.url_list(&objects);
        let (endpoint, arrived, release) = hold_at(&folder, moment);
        let mut old = folder.command(&scratch, &INGEST);
        let old = old
            .args(["--checkpoint-interval", "1h"])
            .env("AWS_ENDPOINT_URL", endpoint)
            .spawn()
            .unwrap();
        arrived();
        run(&folder, &scratch, &INGEST, 0).await;
        release();
        let (_, errors) = finish(old, code).await;
        assert!(code == 0 || errors.contains("so this one ends"), "{errors}");
        run(&folder, &scratch, &INGEST, 0).await;
        folder.download(&scratch);
        scratch.assert_whole(&objects).await;
    }
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs an S3 server"]
async fn a_store_that_ignores_create_if_absent_needs_a_single_writer() {
    let (scratch, folder) = (Scratch::new(), Folder::new());
    scratch.url_list(&[(Good, 10)]);
    let endpoint = folder.relay(|head| match head.contains("if-none-match") {
        true => Relay::Answer(200),
        false => Relay::Pass,
    });
    let (_, errors) = run_through(&endpoint, &folder, &scratch, &INGEST, 1).await;
    assert!(errors.contains("--single-writer"), "{errors}");
    assert_eq!(folder.keys("/schema/"), [""; 0]);
    let alone = [&INGEST[..], &["--single-writer"]].concat();
    run_through(&endpoint, &folder, &scratch, &[&alone[..], &["--shard", "0/2"]].concat(), 2).await;
    run_through(&endpoint, &folder, &scratch, &alone, 0).await;
    folder.download(&scratch);
    scratch.assert_whole(&[(Good, 10)]).await;
}
