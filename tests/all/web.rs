//! Wrong answers and faults of the set-up, from the command to its output.

use std::net::UdpSocket;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex, mpsc};
use std::time::Duration;

use blobflow::fetch::{Rejection, Transform, TransformInput, Transformed};
use blobflow::testing::Behaviour::{Ok as Good, Slow};
use serde_json::json;

use crate::download;
use crate::support::{Feed, Scratch, batch, eventually, text};

/// Fails every query until the flag is set, and then answers 127.0.0.1. Each query takes it
/// `effort`.
fn name_server(effort: Duration) -> (String, Arc<AtomicBool>) {
    let (socket, is_up) = (UdpSocket::bind("127.0.0.1:0").unwrap(), Arc::<AtomicBool>::default());
    let found = (socket.local_addr().unwrap().to_string(), is_up.clone());
    std::thread::spawn(move || {
        let mut query = [0; 1500];
        while let Ok((_, peer)) = socket.recv_from(&mut query) {
            std::thread::sleep(effort);
            let question = &query[12..][..query[12..].iter().position(|it| *it == 0).unwrap() + 5];
            let (code, record): (_, &[u8]) = match is_up.load(SeqCst) {
                true => (0x80, &[0xc0, 12, 0, 1, 0, 1, 0, 0, 1, 0, 0, 4, 127, 0, 0, 1]),
                false => (0x82, &[]),
            };
            let head =
                [query[0], query[1], 0x81, code, 0, 1, 0, record.len() as u8 / 16, 0, 0, 0, 0];
            let _ = socket.send_to(&[&head, question, record].concat(), peer);
        }
    });
    found
}

#[tokio::test]
async fn a_small_download_fails_while_the_name_server_is_down_and_the_same_command_repairs_it() {
    let (scratch, (server, is_up)) = (Scratch::new(), name_server(Duration::ZERO));
    let line = |n| scratch.origin.url(Good, 9, "a\n").replace("127.0.0.1", &format!("h{n}.test"));
    scratch.write("urls.txt", String::from_iter((0..40).map(line)));
    let command = format!("urls.txt --output out --dns-server {server}");
    let log = download::run(&scratch, &command, 1).await.1;
    assert!(log.contains("the name server is down") && log.contains("--dns-server"), "{log}");
    is_up.store(true, SeqCst);
    assert_eq!(download::summary(&scratch, &command).await["nulls"], json!({}));
    assert_eq!(scratch.origin.requests(), 40);
}

#[tokio::test]
async fn the_summary_names_a_slow_name_server_as_the_limit() {
    let (scratch, (server, is_up)) = (Scratch::new(), name_server(Duration::from_millis(30)));
    is_up.store(true, SeqCst);
    let line = |n| scratch.origin.url(Good, 9, "a\n").replace("127.0.0.1", &format!("h{n}.test"));
    scratch.write("urls.txt", String::from_iter((0..300).map(line)));
    let command = format!("urls.txt --output out --concurrency 32 --dns-server {server}");
    let done = download::summary(&scratch, &command).await;
    assert_eq!([&done["limited_by"], &done["samples"]], [&json!("dns"), &json!(300)], "{done}");
}

#[tokio::test]
async fn the_summary_names_a_slow_host_as_the_limit_unless_the_run_is_short() {
    let scratch = Scratch::new();
    scratch.url_list(&[(Slow, 9); 130]);
    let (text, _) = scratch.run(&["ingest", "urls.csv", "--host-concurrency", "1"], 0).await;
    assert!(text.lines().next().unwrap().ends_with(" s, limited by hosts"), "{text}");

    let done = download::summary(&scratch, "urls.csv --output out --limit 1").await;
    let is_short = done["seconds"].as_f64().unwrap() < 5.0;
    assert!(!is_short || done.get("limited_by") == Some(&json!(null)), "{done}");
}

#[tokio::test(flavor = "multi_thread")]
async fn fetches_count_as_backed_up_while_the_disk_stalls_and_no_gauge_stays_up() {
    let (scratch, (stall, stalled)) = (Scratch::new(), mpsc::channel::<()>());
    let stalled = Mutex::new(stalled);
    scratch.faults.on("output.write", move || stalled.lock().unwrap().recv().or(Ok(())));
    let fetcher = scratch.fetcher().memory(16 << 20).host_concurrency(2).build().unwrap();
    let feed = Feed::of(&[scratch.urls(&[(Good, 256 << 10); 200])]);
    let job = scratch.start(&feed, scratch.sink().fetcher(fetcher).fetch("url", "blob"), 1).await;
    let gauges = ["queued", "active", "resolving", "backed_up"];
    let gauges = gauges.map(|name| job.metrics().counter(&format!("sink.fetch.{name}")));
    eventually(|| matches!(gauges.each_ref().map(|it| it.get()), [1..=200, 0, 0, 2])).await;
    drop(stall);
    scratch.wait(job).await.unwrap();
    assert_eq!(gauges.map(|it| it.get()), [0; 4]);
}

#[tokio::test]
async fn a_column_without_a_url_fails_and_leaves_no_row() {
    let scratch = Scratch::new();
    let line = |n| format!("a cat,{}\n", scratch.origin.url(Good, 9, &format!("{n}")));
    scratch.write("urls.csv", format!("caption,link\n{}", String::from_iter((0..30).map(line))));
    let command = ["ingest", "urls.csv", "--null-on-fetch-failure", "--fetch", "caption:blob"];
    let log = scratch.run(&command, 1).await.1;
    assert!(log.contains("no value was a URL") && log.contains("--fetch names"), "{log}");
    assert_eq!(scratch.rows().await.len(), 0);
}

struct Lenient;

impl Transform for Lenient {
    fn recipe(&self) -> String {
        "lenient".into()
    }

    fn apply(&self, _: &TransformInput) -> Result<Transformed, Rejection> {
        Ok(Transformed::same())
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn an_empty_answer_for_a_photo_fails_even_if_a_transform_takes_it() {
    let scratch = Scratch::new();
    let rows = batch([("url", text([scratch.origin.url(Good, 0, "a.jpg")]))]);
    let sink = scratch
        .sink()
        .fetch("url", "photo")
        .null_on_fetch_failure(true)
        .transform("photo", Lenient);
    scratch.ingest(&[rows], sink).await.unwrap();
    assert!(scratch.column("photo_error").await[0].text().starts_with("not_media"));
}

#[tokio::test]
async fn an_empty_answer_for_a_photo_is_no_sample() {
    let scratch = Scratch::new();
    scratch.write("urls.txt", scratch.origin.url(Good, 0, "a.jpg"));
    let done = download::summary(&scratch, "urls.txt --output plain").await;
    assert_eq!(done["nulls"], json!({ "not_media": 1 }));
    if cfg!(feature = "image") {
        let done = download::summary(&scratch, "urls.txt --output checked --images").await;
        assert_eq!(done["nulls"], json!({ "not_image": 1 }));
    }
}
