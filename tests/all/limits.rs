//! Inputs whose cost must not grow faster than they do.

use std::process::Command;
use std::sync::{Arc, Mutex};

use blobflow::prelude::*;
use blobflow::source::TableSource;
use blobflow::testing::Behaviour::Ok as Good;

use crate::support::{Feed, Scratch, batch, checkpoint_until, finish, text};

#[tokio::test(flavor = "multi_thread")]
async fn shuffled_rows_give_one_set_of_files_for_each_partition() {
    let (scratch, days) = (Scratch::new(), 530);
    let round = batch([("day", text(0..days)), ("bytes", text(0..days))]);
    let sink = scratch.sink().inline("bytes", "bytes").partition_by(["day"]);
    let job = scratch.start(&Feed::of(&[round.clone(), round]), sink, 1).await;
    scratch.wait(job).await.unwrap();
    assert_eq!(scratch.files(".parquet").len(), days);
}

#[tokio::test]
async fn too_many_columns_are_refused_before_a_table_is_made() {
    let scratch = Scratch::new();
    let wide =
        RecordBatch::try_from_iter((0..4097).map(|n| (format!("c{n}"), text(["x"])))).unwrap();
    let error = scratch.ingest(&[wide], scratch.sink().inline("c0", "c0")).await.unwrap_err();
    assert!(error.to_string().contains("up to 4096"), "{error}");
    assert!(scratch.files("schema-0").is_empty());
}

#[tokio::test]
async fn large_rows_in_a_small_file_are_read_a_few_at_a_time() {
    let scratch = Scratch::new();
    let rows = batch([("note", text(vec!["x".repeat(900_000); 20])), ("bytes", text(0..20))]);
    let job = scratch.start(&Feed::of(&[rows]), scratch.sink().inline("bytes", "bytes"), 1).await;
    scratch.wait(job).await.unwrap();
    let (job, sizes) =
        (Job::builder(scratch.path("reader")).build(), Arc::new(Mutex::new(Vec::new())));
    let seen = sizes.clone();
    job.source("table", TableSource::new(scratch.table()))
        .for_each(move |rows| seen.lock().unwrap().push(rows.num_rows()));
    job.start().await.unwrap().wait().await.unwrap();
    assert_eq!(*sizes.lock().unwrap(), [9, 9, 2]);
}

#[tokio::test(flavor = "multi_thread")]
async fn verify_needs_few_descriptors_and_never_takes_their_lack_for_damage() {
    let (scratch, feed) = (Scratch::new(), Feed::default());
    let job =
        scratch.start(&feed, scratch.sink().fetch("url", "blob").primary_key(["id"]), 1).await;
    for commit in 1..=60 {
        feed.push(scratch.urls(&[(Good, 10); 2]));
        checkpoint_until(&job, "sink.committed.rows", 2 * commit).await;
    }
    let verify = |descriptors: u32| {
        let inner = scratch.command(&["verify"]);
        let mut shell = Command::new("sh");
        shell.args(["-c", &format!("ulimit -n {descriptors} && exec \"$@\""), "sh"]);
        shell.arg(inner.get_program()).args(inner.get_args()).current_dir(scratch.path(""));
        shell
            .stdout(std::process::Stdio::piped())
            .stderr(std::process::Stdio::piped())
            .spawn()
            .unwrap()
    };
    finish(verify(48), 0).await;
    for descriptors in 9..20 {
        let output = verify(descriptors).wait_with_output().unwrap();
        let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
        assert!(!text.contains("damaged"), "{text}");
    }
}
