use std::io;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use blobflow::arrow::array::cast::AsArray;
use blobflow::curate::{Compute, Computed};
use blobflow::prelude::*;
use blobflow::runtime::{BoxError, Cancelled};
use blobflow::scan::Scan;
use blobflow::testing::Behaviour::{DownOnce, NotFound, Ok as Good};
use serde_json::json;
use sha2::{Digest, Sha256};
use tokio::sync::mpsc::unbounded_channel;
use tokio::sync::watch;

use super::{digests, done, shown};
use crate::erase::{KINDS, SIZE, erase, hash_of, ingest_rows, url};
use crate::retry::ingest;
use crate::scan::mixed;
use crate::support::{Cell, Scratch, batch, files_in, in_time, rows_of, text};

fn job(scratch: &Scratch) -> Compute {
    Compute::new("digests", Scan::new(scratch.table())).batch_size(8)
}

fn ids_in(rows: &RecordBatch) -> Vec<usize> {
    rows_of(rows).iter().map(|row| row["id"].text().parse().unwrap()).collect()
}

/// Computes the digests, and also gives the ids that the function got.
async fn run(job: Compute) -> (Computed, Vec<usize>) {
    let seen = Arc::new(Mutex::new(Vec::new()));
    let function = {
        let seen = seen.clone();
        move |rows: &RecordBatch| {
            seen.lock().unwrap().extend(ids_in(rows));
            digests(rows)
        }
    };
    let done = in_time(job.run(function, |_, _| {})).await.unwrap();
    (done, crate::scan::sorted(std::mem::take(&mut *seen.lock().unwrap())))
}

/// Computes the digests, and holds the function's first call for as long as `meanwhile` takes.
async fn run_around(scratch: &Scratch, meanwhile: impl Future) -> Computed {
    let ((arrive, mut arrived), (go_on, gate)) =
        (unbounded_channel(), std::sync::mpsc::channel::<()>());
    let function = move |rows: &RecordBatch| {
        let _ = (arrive.send(()), gate.recv());
        digests(rows)
    };
    let meanwhile = async {
        arrived.recv().await;
        meanwhile.await;
        drop(go_on);
    };
    let compute = job(scratch);
    in_time(async { tokio::join!(compute.run(function, |_, _| {}), meanwhile) }).await.0.unwrap()
}

async fn assert_complete(scratch: &Scratch) {
    for row in scratch.rows().await {
        let digest = match &row["blob"] {
            Cell::Bytes(body) => Cell::Text(format!("{:x}", Sha256::digest(body))),
            _ => Cell::Null,
        };
        assert_eq!((&row["digest"], &row["digest_error"]), (&digest, &Cell::Null), "{row:?}");
    }
    assert!(files_in(scratch.in_table("blobflow/.pending")).is_empty());
}

#[tokio::test]
async fn a_later_run_takes_only_new_and_retried_rows_and_a_new_version_all() {
    for kind in KINDS {
        let scratch = Scratch::new();
        scratch.url_list(&[(Good, SIZE), (DownOnce, SIZE), (Good, SIZE)]);
        ingest(&scratch, &[&["urls.csv"], kind].concat()).await;
        assert_eq!(run(job(&scratch)).await.1, [0, 2]);
        let (idle, seen) = run(job(&scratch)).await;
        assert_eq!((idle.snapshot, idle.columns, seen), (None, vec!["digest".into()], vec![]));

        done(&scratch, "retry").await;
        ingest_rows(&scratch, &[(3, "new")], kind).await;
        done(&scratch, "compact --blobs").await;
        assert_eq!(run(job(&scratch)).await.1, [1, 3]);
        assert_eq!(run(job(&scratch).version("b")).await.1, [0, 1, 2, 3]);
        assert_eq!(run(job(&scratch)).await.1, [0; 0]);
        assert_complete(&scratch).await;
    }
}

#[tokio::test]
async fn shards_share_the_rows() {
    for kind in KINDS {
        let scratch = mixed(100, kind).await;
        let share = |nth| run(Compute::new("digests", Scan::new(scratch.table()).shard(nth, 3)));
        let shares = futures::future::join_all([0, 1, 2].map(share)).await;
        assert!(shares.iter().all(|it| it.0.rows > 10));
        assert_eq!(shares.iter().map(|it| it.0.rows).sum::<u64>(), 90);
        assert_complete(&scratch).await;
    }
}

#[tokio::test]
async fn a_failing_row_is_found_and_taken_again_only_on_request() {
    let scratch = mixed(30, &[]).await;
    let function = |rows: &RecordBatch| match ids_in(rows).iter().any(|id| id % 12 == 0) {
        true => Err("cannot open https://a:hunter2@host/b".into()),
        false => digests(rows),
    };
    let done = job(&scratch).run(function, |_, _| {}).await.unwrap();
    assert_eq!((done.rows, done.nulls["function"]), (27, 3));
    let (values, errors) = (shown(&scratch, "digest").await, shown(&scratch, "digest_error").await);
    for id in (0..30).filter(|id| id % 10 != 9) {
        assert_eq!([values[id] == "-", errors[id] != "-"], [id % 12 == 0; 2], "{id}");
    }
    assert!(errors[0].starts_with("function: cannot open") && !errors[0].contains("hunter2"));
    assert_eq!(run(job(&scratch)).await.1, [0; 0]);
    assert_eq!(run(job(&scratch).retry_failed(true)).await.1, [0, 12, 24]);
    assert_complete(&scratch).await;
}

#[tokio::test]
async fn neither_a_broken_function_nor_a_local_fault_is_a_rows_failure() {
    type MakeError = fn() -> BoxError;
    let errors: [(MakeError, &str); 4] = [
        (|| "the model is gone".into(), "the model is gone"),
        (|| io::Error::from(io::ErrorKind::OutOfMemory).into(), "out of memory"),
        (|| Cancelled.into(), "cancel"),
        (|| panic!("on purpose"), "panicked"),
    ];
    for (error, words) in errors {
        let scratch = mixed(330, &[]).await;
        let mut calls = 0..2;
        let function =
            move |rows: &RecordBatch| calls.next().map_or_else(|| Err(error()), |_| digests(rows));
        let said = job(&scratch).run(function, |_, _| {}).await.unwrap_err().to_string();
        assert!(said.contains(words), "{said}");
        assert!(shown(&scratch, "digest_error").await.iter().all(|it| it == "-"), "{words}");
        // What came before the fault is kept.
        assert_eq!(run(job(&scratch)).await.0.rows, 297 - 16, "{words}");
        assert_complete(&scratch).await;
    }
}

#[tokio::test]
async fn wrong_columns_are_refused() {
    let scratch = mixed(4, &[]).await;
    for (name, rows, words) in [("x", 3, "3 values for 4 rows"), ("blob", 4, "blobflow fills it")] {
        let function = move |_: &RecordBatch| Ok(batch([(name, text(0..rows))]));
        let said = job(&scratch).run(function, |_, _| {}).await.unwrap_err().to_string();
        assert!(said.contains(words), "{said}");
    }
    assert!(!scratch.rows().await[0].contains_key("x"));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_value_of_replaced_or_erased_bytes_is_not_stored_but_one_of_moved_bytes_is() {
    for (kind, has_key) in KINDS.into_iter().zip([false, true]) {
        let scratch = Scratch::new();
        ingest_rows(&scratch, &[(0, "a"), (1, "b")], kind).await;
        ingest_rows(&scratch, &[(2, "c"), (3, "d")], kind).await;
        let meanwhile = async {
            erase(&scratch, "id", "1", &[], 0).await;
            done(&scratch, "delete --where id='3'").await;
            if has_key {
                ingest_rows(&scratch, &[(2, "other")], kind).await;
            }
            done(&scratch, "compact --blobs").await;
            done(&scratch, "expire --retain 0s --keep 1").await;
        };
        let done = run_around(&scratch, meanwhile).await;
        assert_eq!(done.skipped, 2 + u64::from(has_key));
        let third = if has_key { "-".to_owned() } else { hash_of("c") };
        assert_eq!(shown(&scratch, "digest").await, [hash_of("a"), "-".into(), third]);
        run(job(&scratch)).await;
        assert_complete(&scratch).await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn an_upsert_with_the_same_bytes_does_not_get_the_value_of_the_row_before() {
    let scratch = Scratch::new();
    let list =
        |caption| format!("id,url,caption\n0,{0},same\n1,{0},{caption}\n", url(&scratch, "a"));
    scratch.write("a.csv", list("a cat"));
    scratch.write("b.csv", list("a dog"));
    ingest(&scratch, &["a.csv", "--primary-key", "id"]).await;
    run_around(&scratch, ingest(&scratch, &["b.csv"])).await;
    assert_eq!(shown(&scratch, "digest").await, [hash_of("a"), "-".into()]);
    assert_eq!(run(job(&scratch)).await.1, [1]);
}

#[tokio::test]
async fn a_row_is_due_again_once_a_retry_has_added_to_its_collection() {
    for kind in KINDS {
        let scratch = Scratch::new();
        let row = |(id, second): (usize, _)| {
            let urls = [url(&scratch, "a"), scratch.origin.url(second, SIZE, "b")];
            format!("{}\n", json!({ "id": id, "urls": urls }))
        };
        scratch.write("a.jsonl", (0..).zip([DownOnce, NotFound]).map(row).collect::<String>());
        ingest(&scratch, &[&["a.jsonl", "--fetch", "urls:blob"], kind].concat()).await;
        let count = |rows: &RecordBatch| {
            let lists = rows["blob"].as_list::<i32>().iter().flatten();
            Ok(batch([("count", text(lists.map(|it| it.len() - it.null_count())))]))
        };
        job(&scratch).run(count, |_, _| {}).await.unwrap();
        done(&scratch, "retry").await;
        assert_eq!(shown(&scratch, "count_version").await, ["outdated", "1"]);
        assert_eq!(job(&scratch).run(count, |_, _| {}).await.unwrap().rows, 1);
        assert_eq!(shown(&scratch, "count").await, ["2", "1"]);
    }
}

#[tokio::test]
async fn an_erasure_clears_what_a_function_wrote_and_what_an_update_was_first_to_fill() {
    let scratch = Scratch::new();
    let row = |id, digest| format!("{id},{},old,{digest},\n", url(&scratch, id));
    scratch.write(
        "a.csv",
        format!("id,url,label,digest,face\n{}{}", row("0", hash_of("0")), row("1", String::new())),
    );
    ingest(&scratch, &["a.csv"]).await;
    scratch.write("b.csv", "id,label,face\n0,new,Ann\n1,new,Bo\n");
    done(&scratch, "update b.csv --on id").await;
    run(job(&scratch)).await;
    erase(&scratch, "id", "1", &[], 0).await;
    assert_eq!(shown(&scratch, "digest").await, [hash_of("0"), "-".into()]);
    assert_eq!(shown(&scratch, "face").await, ["Ann", "-"]);
    assert_eq!(shown(&scratch, "label").await, ["new"; 2]);
}

/// With small data files, each commit counts as large, and later results wait in pending files.
#[tokio::test(flavor = "multi_thread")]
async fn a_kill_loses_no_checkpoint_whether_it_was_committed_or_is_pending() {
    for (is_pending, erases) in [(false, false), (true, false), (true, true)] {
        let scratch = Scratch::new();
        scratch.url_list(&[(Good, SIZE); 200]);
        let option = if is_pending { "target-file-size=8kb" } else { "target-file-size=1gb" };
        ingest(&scratch, &["urls.csv", "--table-option", option]).await;
        let ((allow, gate), (count, mut counted)) = (std::sync::mpsc::channel(), watch::channel(0));
        let seen = Arc::new(Mutex::new(Vec::new()));
        let shared = seen.clone();
        let function = move |rows: &RecordBatch| {
            gate.recv().map_err(|_| Cancelled)?;
            shared.lock().unwrap().extend(ids_in(rows));
            digests(rows)
        };
        let is_erased = |id: &usize| erases && id.is_multiple_of(2);
        let compute = job(&scratch).checkpoint_every(Duration::from_millis(1));
        let pending = || files_in(scratch.in_table("blobflow/.pending")).len();
        let stored = async || {
            scratch.rows().await.iter().filter(|it| it.get("digest") > Some(&Cell::Null)).count()
        };
        let mut batches = 0;
        let mut steps = async |least| {
            while batches < least || (is_pending && pending() == 0) {
                let before = (stored().await, pending());
                batches += 1;
                allow.send(()).unwrap();
                counted.wait_for(|rows| *rows >= batches * 8).await.unwrap();
                while stored().await == before.0 && !(is_pending && pending() > before.1) {}
            }
        };
        let steps = async {
            steps(3).await;
            if !erases {
                return;
            }
            // The rows that have been read ahead are among them.
            let ids: Vec<_> = (0..200).filter(is_erased).map(|id| id.to_string()).collect();
            erase(&scratch, "id", &ids.join("\n"), &[], 0).await;
            let kept = seen.lock().unwrap().iter().filter(|id| !is_erased(id)).count();
            while stored().await < kept {}
            steps(0).await;
            for file in files_in(scratch.in_table("blobflow/.pending")) {
                let text = String::from_utf8_lossy(&std::fs::read(file).unwrap()).into_owned();
                let held: Vec<_> =
                    (0..200).filter(|id| text.contains(&hash_of(&id.to_string()))).collect();
                assert!(!held.is_empty() && !held.iter().any(is_erased), "{held:?}");
            }
        };
        tokio::select! {
            ended = compute.run(function, |rows, _| _ = count.send(rows)) => panic!("{ended:?}"),
            () = in_time(steps) => {}
        }
        let left = (0..200).filter(|id| !is_erased(id) && !seen.lock().unwrap().contains(id));
        assert_eq!(run(job(&scratch)).await.1, left.collect::<Vec<_>>());
        assert_complete(&scratch).await;
    }
}
