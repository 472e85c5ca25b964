//! `blobflow export`, and its sinks

mod parts;
mod upkeep;

use std::collections::BTreeMap;
use std::io::Read;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};

use blobflow::export::{Export, Sample, TarSink};
use blobflow::prelude::*;
use blobflow::testing::Behaviour::{self, NotFound};
use blobflow::testing::Origin;
use serde_json::{Value, json};

use crate::download::{files_of, listed_in, names_in};
use crate::retry::{ingest, report};
use crate::s3::store::Folder;
use crate::support::{
    Feed, Scratch, batch, checkpoint_until, files_in, finish, python, rows_of, text,
};

/// The files of a folder by name, without its state and its list of skipped rows.
fn visible(folder: &Path) -> BTreeMap<String, Vec<u8>> {
    let name = |path: &Path| path.strip_prefix(folder).unwrap().to_str().unwrap().to_owned();
    let files = files_in(folder).into_iter().filter(|path| !name(path).starts_with(['.', '_']));
    files.map(|path| (name(&path), std::fs::read(path).unwrap())).collect()
}

/// Each shard's members. Shards are whole, and numbered without a gap.
fn shards(folder: &Path) -> Vec<Vec<(String, Vec<u8>)>> {
    let read = |(number, (name, bytes)): (usize, (String, Vec<u8>))| {
        assert_eq!(name, format!("shard-{number:06}.tar"));
        assert!(bytes.ends_with(&[0; 1024]));
        let mut archive = tar::Archive::new(bytes.as_slice());
        let members = archive.entries().unwrap().map(|entry| {
            let (mut entry, mut content) = (entry.unwrap(), Vec::new());
            entry.read_to_end(&mut content).unwrap();
            (entry.path().unwrap().to_str().unwrap().to_owned(), content)
        });
        members.collect()
    };
    visible(folder)
        .into_iter()
        .filter(|file| !["sizes.json", "README.md"].contains(&&*file.0))
        .enumerate()
        .map(read)
        .collect()
}

const JPEG: &[u8] = b"\xff\xd8\xff\xe0 and so on";

/// Six rows with hostile keys. One has no BLOB, and one is too large for a batch.
async fn fill(scratch: &Scratch) {
    let web = |kind, size, name| scratch.origin.url(kind, size, name);
    let rows = [
        ("../../out.side", format!("file://{}", scratch.write("in/photo.png", JPEG).display())),
        ("a.b", web(Behaviour::Ok, 100, "x.WEBP?size=1.5")),
        ("dead", web(NotFound, 1, "gone")),
        ("/abs", web(Behaviour::Ok, 0, "empty")),
        (&"long".repeat(30), web(Behaviour::Ok, 20, "data.json")),
        ("large", web(Behaviour::Ok, 9 << 20, "film.mp4")),
    ];
    let line =
        |(id, url): &(&str, String)| format!("{}\n", json!({"id": id, "url": url, "alt": "a\nb"}));
    scratch.write("rows.jsonl", rows.iter().map(line).collect::<String>());
    ingest(scratch, &["rows.jsonl", "--allow-files", "in"]).await;
}

fn expected_media() -> BTreeMap<String, Vec<u8>> {
    BTreeMap::from([
        ("%2e%2e%2f%2e%2e%2fout%2eside.jpg".into(), JPEG.into()),
        ("a%2eb.webp".into(), Origin::body("x.WEBP", 100)),
        ("%2fabs.bin".into(), Vec::new()),
        ("long".repeat(30) + ".blob.json", Origin::body("data.json", 20)),
        ("large.mp4".into(), Origin::body("film.mp4", 9 << 20)),
    ])
}

#[tokio::test]
async fn files_and_shards_hold_the_same_samples_under_safe_names() {
    let scratch = Scratch::new();
    fill(&scratch).await;
    let flags = ["--key", "id", "--caption", "alt"];
    let done = report(&scratch, &[&["export", "out/files"], &flags[..]].concat(), 0).await;
    assert_eq!((&done["samples"], &done["skipped"]), (&json!(5), &json!(1)));
    let mut files = visible(&scratch.path("out/files"));
    let lines = String::from_utf8(files.remove("metadata.jsonl").unwrap()).unwrap();
    let named = lines.lines().map(|line| line.parse::<Value>().unwrap()["file_name"].take());
    assert_eq!(named.filter(|name| files.contains_key(name.as_str().unwrap())).count(), 5);
    assert_eq!(files.len(), 15);
    for (name, bytes) in expected_media() {
        assert!(files.get(&name) == Some(&bytes), "{name} in {:?}", files.keys());
    }
    let record: Value = serde_json::from_slice(&files["a%2eb.json"]).unwrap();
    assert_eq!((&record["id"], &record["blob_error"]), (&json!("a.b"), &Value::Null));
    assert_eq!(files["a%2eb.txt"], b"a\nb");

    let tars = ["export", "out/tars", "--format", "webdataset", "--shard-samples", "2"];
    assert_eq!(report(&scratch, &[&tars[..], &flags].concat(), 0).await["shards"], 3);
    let members = shards(&scratch.path("out/tars"));
    assert_eq!(members.iter().map(Vec::len).collect::<Vec<_>>(), [6, 6, 3]);
    assert!(members.concat().into_iter().collect::<BTreeMap<_, _>>() == files);
    assert!(scratch.run(&[&tars[..], &flags].concat(), 0).await.0.contains("already"));
    assert!(scratch.run(&tars, 1).await.1.contains("other columns"));
    assert!(shards(&scratch.path("out/tars")) == members);
}

#[tokio::test]
#[ignore = "needs pypaimon"]
async fn the_webdataset_package_reads_the_shards() {
    let scratch = Scratch::new();
    fill(&scratch).await;
    let export = ["export", "tars", "--format", "webdataset", "--shard-samples", "2"];
    scratch.run(&[&export[..], &["--key", "id", "--columns", "blob"]].concat(), 0).await;
    let read: Value = python("shard_digests.py", [scratch.path("tars")]).parse().unwrap();
    let sample = |(name, bytes): (&String, &Vec<u8>)| {
        let (key, extension) = name.split_once('.').unwrap();
        (key.to_owned(), json!({ extension: crc32fast::hash(bytes) }))
    };
    assert_eq!(read, expected_media().iter().map(sample).collect::<Value>());
}

/// Checks an export of the rows of `fill`, by key and in shards of two.
fn assert_three_shards(out: &Path, ending: &str) {
    let names = (0..3).map(|number| format!("shard-{number:06}{ending}"));
    let mut files: BTreeMap<_, _> = names.flat_map(|name| files_of(&out.join(name))).collect();
    files.retain(|name, _| expected_media().contains_key(name));
    assert!(files == expected_media(), "{ending}: {:?}", files.keys());
    assert_eq!(names_in(out, "").len(), 5 + 2 * usize::from(ending == ".tar"));
    let skipped = listed_in(&out.join("__skipped__"));
    assert_eq!((skipped.len(), skipped[0]["__key__"].text()), (1, "dead"));
    assert!(skipped[0]["blob_error"].text().starts_with("not_found"));
}

const ENDINGS: [(&str, &str); 3] = [("webdataset", ".tar"), ("parquet", ".parquet"), ("files", "")];

#[tokio::test]
async fn each_format_has_bounded_shards_and_lists_the_skipped_rows() {
    let scratch = Scratch::new();
    fill(&scratch).await;
    for (format, ending) in ENDINGS {
        let arguments =
            ["export", format, "--format", format, "--key", "id", "--shard-samples", "2"];
        assert!(scratch.run(&arguments, 0).await.1.contains("mixed extensions"));
        assert_three_shards(&scratch.path(format), ending);
    }
    let log = scratch.run(&["export", "same", "--extension", "dat"], 0).await.1;
    assert!(!log.contains("mixed"), "{log}");
}

#[tokio::test]
#[ignore = "needs an S3 server"]
async fn it_writes_each_format_to_a_bucket() {
    let scratch = Scratch::new();
    fill(&scratch).await;
    for (format, ending) in ENDINGS {
        let (folder, copy) = (Folder::new(), Scratch::new());
        let url = folder.url("warehouse");
        let arguments = ["export", &url, "--format", format, "--key", "id", "--shard-samples", "2"];
        finish(scratch.command(&arguments).spawn().unwrap(), 0).await;
        assert!(scratch.run(&arguments, 0).await.0.contains("already"));
        folder.download(&copy);
        assert_three_shards(&copy.path("warehouse"), ending);
    }
}

#[tokio::test]
async fn it_says_when_the_table_has_moved_on_and_stops_at_a_limit() {
    let scratch = Scratch::new();
    scratch.url_list(&[(NotFound, 1), (Behaviour::Ok, 9), (Behaviour::Ok, 9), (Behaviour::Ok, 9)]);
    ingest(&scratch, &["urls.csv"]).await;
    let arguments = ["export", "out", "--limit", "2", "--select", "id"];
    assert_eq!(report(&scratch, &arguments, 0).await["samples"], 2);
    assert!(!scratch.run(&arguments, 0).await.1.contains("moved on"));
    ingest(&scratch, &["urls.csv", "--job", "again"]).await;
    assert!(scratch.run(&arguments, 0).await.1.contains("moved on to snapshot 2"));
    let done = report(&scratch, &arguments, 0).await;
    assert_eq!(
        json!([done["samples"], done["snapshot"], done["latest_snapshot"]]),
        json!([0, 1, 2])
    );
}

#[tokio::test]
async fn each_element_of_a_collection_is_a_file() {
    let scratch = Scratch::new();
    let url = |name| scratch.origin.url(Behaviour::Ok, 10, name);
    let named = json!({"../k": url("c.gif"), "K": url("d"), "k": url("e")});
    let rows =
        [json!({"urls": [url("a.png"), null, url("b")], "named": named}), json!({"urls": []})];
    scratch.write("rows.jsonl", format!("{}\n{}\n", rows[0], rows[1]));
    ingest(&scratch, &["rows.jsonl", "--fetch", "urls:list", "--fetch", "named:map"]).await;
    assert_eq!(report(&scratch, &["export", "out"], 0).await["skipped"], 1);
    let mut files = visible(&scratch.path("out"));
    files.remove("metadata.jsonl").unwrap();
    let endings: Vec<_> = files.keys().map(|name| &name[10..]).collect();
    let wanted =
        ["json", "list.0.png", "list.2.bin", "map.%2e%2e%2fk.gif", "map.%4b.bin", "map.k.bin"];
    assert_eq!(endings, wanted);
    assert_eq!(files.values().nth(2), Some(&Origin::body("b", 10)));
}

#[tokio::test]
async fn it_refuses_before_it_writes() {
    let scratch = Scratch::new();
    fill(&scratch).await;
    let refusals = [
        (&["export", "in"][..], 2, "not empty"),
        (&["export", "out", "--key", "name"], 2, "`id`"),
        (&["export", "out", "--extension", "a/../b"], 2, "no extension"),
        (&["export", "out", "--key", "alt"], 1, "twice"),
        (&["export", "out", "--key", "blob_error"], 1, "NULL"),
    ];
    for (arguments, code, message) in refusals {
        assert!(scratch.run(arguments, code).await.1.contains(message), "{arguments:?}");
        assert!(visible(&scratch.path("out")).is_empty());
    }
    assert_eq!(report(&scratch, &["export", "out"], 0).await["samples"], 5);
}

#[tokio::test]
async fn an_interrupted_export_keeps_its_snapshot_and_its_place() {
    let scratch = Scratch::new();
    scratch.url_list(&[(Behaviour::Ok, 4 << 20); 7]);
    ingest(&scratch, &["urls.csv", "--parallelism", "1"]).await;
    let run = async || {
        let job = scratch.job().checkpoint_every(std::time::Duration::ZERO).build();
        let samples = Export::new(scratch.table()).columns(["blob"]).source("rows", &job).await;
        samples.unwrap().sink("tar", TarSink::new(scratch.path("out")).shard_samples(3));
        scratch.wait(job.start().await.unwrap()).await
    };
    // An export that fails before it has saved a row would rightly start afresh.
    let (first, has_failed) = (scratch.path("out/shard-000000.tar"), AtomicBool::new(false));
    scratch.faults.on("commit.after", move || {
        let is_due = first.exists() && !has_failed.swap(true, Ordering::Relaxed);
        if is_due { Err(std::io::Error::other("injected")) } else { Ok(()) }
    });
    assert!(run().await.is_err());
    ingest(&scratch, &["urls.csv", "--job", "again"]).await;
    run().await.unwrap();
    let (names, mut bodies): (Vec<_>, Vec<_>) =
        shards(&scratch.path("out")).concat().into_iter().unzip();
    assert_eq!(names, (0..7).map(|n| format!("{n:09}.bin")).collect::<Vec<_>>());
    bodies.sort();
    bodies.dedup();
    assert_eq!(bodies.len(), 7);
}

async fn start_tars(scratch: &Scratch, feed: &Feed, tasks: usize) -> JobHandle {
    let job = scratch.job().build();
    let sample = |key: &str| Sample::new(key).with("txt", key.to_owned());
    job.source("rows", feed.source())
        .flat_map(move |rows| {
            rows_of(&rows).iter().map(|it| sample(it["id"].text())).collect::<Vec<_>>()
        })
        .route("spread", Router::round_robin(), tasks)
        .sink("tar", TarSink::new(scratch.path("out")).shard_samples(4));
    job.start().await.unwrap()
}

#[tokio::test]
async fn the_tar_sink_writes_each_sample_once_through_any_fault() {
    let faults = [
        ("export.write", 3),
        ("export.rename", 2),
        ("checkpoint.before_save", 1),
        ("commit.after", 1),
    ];
    for ((point, nth), tasks) in faults.into_iter().flat_map(|it| [(it, 1), (it, 3)]) {
        let (scratch, feed) = (Scratch::new(), Feed::default());
        feed.push(batch([("id", text(0..10))]));
        let job = start_tars(&scratch, &feed, 2).await;
        checkpoint_until(&job, "tar.written.rows", 10).await;
        job.checkpoint().await.unwrap();
        assert!(shards(&scratch.path("out")).iter().all(|members| members.len() == 4));
        scratch.faults.fail_nth(point, nth);
        feed.push(batch([("id", text(10..30))]));
        feed.end();
        assert!(scratch.wait(job).await.is_err(), "{point}");
        shards(&scratch.path("out"));

        scratch.wait(start_tars(&scratch, &feed, tasks).await).await.unwrap();
        let all = shards(&scratch.path("out"));
        assert_eq!(files_in(scratch.path("out")).len(), all.len(), "a draft is left");
        let number =
            |(_, bytes): &(String, Vec<u8>)| str::from_utf8(bytes).unwrap().parse().unwrap();
        let mut numbers: Vec<u32> = all.concat().iter().map(number).collect();
        numbers.sort();
        assert_eq!(numbers, (0..30).collect::<Vec<_>>(), "{point}");

        std::fs::remove_dir_all(scratch.path("state")).unwrap();
        let lost = scratch.wait(start_tars(&scratch, &feed, 1).await).await;
        assert!(lost.unwrap_err().to_string().contains("not from this job"));
    }
}
