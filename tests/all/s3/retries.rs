//! What is tried again, how fast, and for how long.

use std::io::{BufRead, BufReader};
use std::sync::OnceLock;
use std::time::{Duration, Instant};

use blobflow::testing::Behaviour::Ok as Good;
use futures::future::join_all;
use rustix::process::{Pid, Signal, kill_process};

use super::mock::{Act, Mock, Once, Request, Response, log_of};
use crate::support::{Cell, Scratch, finish, in_time};

type Moment = fn(&Request) -> bool;

fn writes_blob(request: &Request) -> bool {
    request.method == "PUT" && request.path.ends_with(".blob")
}

/// Ingests one object of this size, and checks the table.
async fn ingest_whole(mock: &Mock, size: u64, options: &[&str]) -> String {
    let scratch = Scratch::new();
    scratch.url_list(&[(Good, size)]);
    let log = log_of(&mut mock.ingest(&scratch, options), 0).await;
    mock.download(&scratch);
    scratch.assert_whole(&[(Good, size)]).await;
    log
}

fn once_at(moment: Moment, act: Act) -> Mock {
    let once = Once::default();
    Mock::start(move |it| if moment(it) && once.now() { act.clone() } else { Act::Serve })
}

#[tokio::test(flavor = "multi_thread")]
async fn passing_errors_are_retried_whatever_their_status() {
    let passing = [(400, "RequestTimeout"), (400, "ClientDisconnect"), (499, "")];
    for (status, code) in passing {
        let mock = once_at(writes_blob, Act::Answer(Response::error(status, code, "")));
        ingest_whole(&mock, 10, &[]).await;
        assert_eq!(mock.requests(writes_blob).len(), 2);
    }
    let mock = once_at(writes_blob, Act::Answer(Response::error(400, "InvalidArgument", "no")));
    let scratch = Scratch::new();
    scratch.url_list(&[(Good, 10)]);
    assert!(log_of(&mut mock.ingest(&scratch, &[]), 1).await.contains("InvalidArgument: no"));
}

#[tokio::test(flavor = "multi_thread")]
async fn an_error_inside_the_200_that_completes_an_upload_is_retried() {
    let error = "<?xml version=\"1.0\"?>\n  \n<Error><Code>InternalError</Code></Error>";
    for act in [
        Act::Answer(Response::new(200, error)),
        // The spaces that keep the connection alive, and then nothing.
        Act::Answer(Response::new(200, "   ")),
        Act::ServeBut(Response::new(200, error)),
    ] {
        let mock = once_at(Request::completes_upload, act);
        ingest_whole(&mock, 9 << 20, &[]).await;
        assert_eq!(mock.requests(Request::completes_upload).len(), 2);
    }
    let lasting = Act::Answer(Response::error(200, "InvalidPart", "no"));
    let (mock, scratch) = (once_at(Request::completes_upload, lasting), Scratch::new());
    scratch.url_list(&[(Good, 9 << 20)]);
    assert!(log_of(&mut mock.ingest(&scratch, &[]), 1).await.contains("InvalidPart"));
}

#[tokio::test(flavor = "multi_thread")]
async fn an_object_that_looks_like_an_error_is_stored() {
    let (mock, scratch) = (Mock::start(|_| Act::Serve), Scratch::new());
    let text = b"<Error><Code>SlowDown</Code></Error>";
    mock.put("in/a", text);
    log_of(&mut mock.fetch(&scratch, &["in/a"], &[]), 0).await;
    assert_eq!(scratch.column("blob").await, [Cell::Bytes(text.into())]);
}

#[tokio::test(flavor = "multi_thread")]
async fn each_try_is_signed_afresh() {
    let first_date = OnceLock::new();
    let mock = Mock::start(move |request| {
        let date = request.header("x-amz-date");
        match writes_blob(request) && date == first_date.get_or_init(|| date.to_owned()) {
            true => Act::Answer(Response::new(500, "")),
            false => Act::Serve,
        }
    });
    ingest_whole(&mock, 10, &["retry_for=10s"]).await;
    let tries = mock.requests(writes_blob);
    assert_ne!(tries[0].header("authorization"), tries.last().unwrap().header("authorization"));
}

#[tokio::test(flavor = "multi_thread")]
async fn part_size_gives_every_part_but_the_last_that_size() {
    let mock = Mock::start(|_| Act::Serve);
    ingest_whole(&mock, 11 << 20, &["part_size=5MiB"]).await;
    let parts = mock.requests(writes_blob);
    let sizes: Vec<u64> =
        parts.iter().map(|it| it.header("content-length").parse().unwrap()).collect();
    assert_eq!((sizes.len(), &sizes[..2]), (3, &[5 << 20; 2][..]));
}

#[tokio::test(flavor = "multi_thread")]
async fn slow_down_paces_its_own_bucket_and_loses_no_object() {
    let began = OnceLock::new();
    let mock = Mock::start(move |request| {
        let is_busy = began.get_or_init(Instant::now).elapsed() < Duration::from_millis(1500);
        match is_busy && request.path.starts_with("busy/") {
            true => Act::Answer(Response::error(503, "SlowDown", "")),
            false => Act::Serve,
        }
    });
    let paths = (0..40).map(|n| format!("{}/{n}", ["busy", "calm"][n % 2])).collect::<Vec<_>>();
    paths.iter().for_each(|path| mock.put(path, b"x"));
    let (paths, scratch) = (paths.iter().map(String::as_str).collect::<Vec<_>>(), Scratch::new());
    log_of(&mut mock.fetch(&scratch, &paths, &[]), 0).await;
    assert_eq!(scratch.column("blob").await, vec![Cell::Bytes(b"x".into()); 40]);
    // With only its own backoff, each of the 20 would be sent about six times.
    let sent = mock.requests(|it| it.path.starts_with("busy/")).len();
    assert!((21..75).contains(&sent), "{sent}");
}

/// Without the bound, each case outlasts the tests' patience.
#[tokio::test(flavor = "multi_thread")]
async fn a_frozen_store_is_reported_and_given_up_after_retry_for() {
    let moments: [Moment; 5] = [
        |_| true,
        |it| it.path.contains(".probe-"),
        |it| it.parameter("partNumber") == "1",
        |it| it.method == "PUT" && it.path.contains("/checkpoint-"),
        |it| it.method == "PUT" && it.path.contains("/snapshot/snapshot-"),
    ];
    let case = async |moment: Moment| {
        let frozen = OnceLock::new();
        let mock = Mock::start(move |request| {
            moment(request).then(|| frozen.set(()));
            frozen.get().map_or(Act::Serve, |()| Act::Freeze)
        });
        let scratch = Scratch::new();
        scratch.url_list(&[(Good, 9 << 20)]);
        let log = log_of(&mut mock.ingest(&scratch, &["retry_for=2s"]), 1).await;
        assert!(log.contains("does not answer; waiting") && log.contains("retry_for"), "{log}");

        scratch.assert_no_spill();
    };
    join_all(moments.map(case)).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_stop_during_a_freeze_ends_after_retry_for() {
    let mock = Mock::start(|it| if writes_blob(it) { Act::Freeze } else { Act::Serve });
    let scratch = Scratch::new();
    scratch.url_list(&[(Good, 10)]);
    let mut child = mock.ingest(&scratch, &["retry_for=2s"]).spawn().unwrap();
    let mut lines = BufReader::new(child.stderr.take().unwrap()).lines();
    let warning = move || (lines.any(|line| line.unwrap().contains("does not answer")), lines);
    let (warned, _open) = in_time(tokio::task::spawn_blocking(warning)).await.unwrap();
    assert!(warned);
    kill_process(Pid::from_child(&child), Signal::TERM).unwrap();
    finish(child, 1).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_frozen_object_is_a_timeout_after_retry_for() {
    let mock = Mock::start(|it| if it.path == "in/a" { Act::Freeze } else { Act::Serve });
    let scratch = Scratch::new();
    mock.put("in/b", b"x");
    let log = log_of(&mut mock.fetch(&scratch, &["in/a", "in/b"], &["retry_for=1s"]), 0).await;
    assert!(log.contains("does not answer; waiting"), "{log}");
    let error = scratch.column("blob_error").await.remove(0);
    assert!(error.text().starts_with("timeout") && error.text().contains("retry_for"), "{error:?}");
}

/// Each transfer takes 7 s, which is more than any silence that `retry_for=1s` allows. The upload
/// is small enough for the kernel to take whole, if it were let.
#[tokio::test(flavor = "multi_thread")]
async fn a_slow_transfer_that_moves_is_not_cut() {
    let upload = async {
        let mock = once_at(writes_blob, Act::Sip);
        ingest_whole(&mock, 2_100_000, &["retry_for=1s"]).await;
        assert_eq!(mock.requests(writes_blob).len(), 1);
    };
    let completion = async {
        let mock = once_at(Request::completes_upload, Act::Drip);
        ingest_whole(&mock, 9 << 20, &["retry_for=1s"]).await;
        assert_eq!(mock.requests(Request::completes_upload).len(), 1);
    };
    tokio::join!(upload, completion);
}

#[tokio::test(flavor = "multi_thread")]
async fn requests_that_follow_a_failed_one_do_not_each_wait_again() {
    let down = OnceLock::new();
    let mock = Mock::start(move |request| {
        request.path.contains(".probe-").then(|| down.set(()));
        down.get().map_or(Act::Serve, |()| Act::Answer(Response::new(500, "")))
    });
    let scratch = Scratch::new();
    scratch.url_list(&[(Good, 10)]);
    log_of(&mut mock.ingest(&scratch, &["retry_for=1s"]), 1).await;
    assert_eq!(mock.requests(|it| it.method == "DELETE" && it.path.contains(".probe-")).len(), 1);
}
