//! `blobflow download`

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Read;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Duration;

use blobflow::arrow::array::cast::AsArray;
use blobflow::download::Download;
use blobflow::export::{OutputFormat, ShardSink};
use blobflow::prelude::*;
use blobflow::runtime::JobError;
use blobflow::testing::Behaviour::{self, Down, DownOnce, Held, NotFound, Ok as Good, Slow};
use blobflow::testing::Origin;
use parquet::arrow::arrow_reader::ParquetRecordBatchReaderBuilder;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use crate::s3::store::Folder;
use crate::support::{Cell, Row, Scratch, eventually, files_in, finish, rows_of, until};

pub const FORMATS: [OutputFormat; 4] =
    [OutputFormat::WebDataset, OutputFormat::Parquet, OutputFormat::Files, OutputFormat::Folders];

pub fn command(scratch: &Scratch, arguments: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_blobflow"));
    command.arg("download").args(arguments.split_whitespace()).args(["--retries", "0"]);
    std::fs::create_dir_all(scratch.path("spill")).unwrap();
    command.current_dir(scratch.path("")).env("TMPDIR", scratch.path("spill")).env("NO_PROXY", "*");
    command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
    command
}

pub async fn run(scratch: &Scratch, arguments: &str, code: i32) -> (String, String) {
    finish(command(scratch, arguments).spawn().unwrap(), code).await
}

pub async fn summary(scratch: &Scratch, arguments: &str) -> Value {
    serde_json::from_str(&run(scratch, &format!("{arguments} --json"), 0).await.0).unwrap()
}

/// The sorted names in a folder that end in `ending` and are not hidden.
pub fn names_in(folder: &Path, ending: &str) -> Vec<String> {
    let entries = std::fs::read_dir(folder).into_iter().flatten();
    let mut names: Vec<_> =
        entries.map(|it| it.unwrap().file_name().into_string().unwrap()).collect();
    names.retain(|name| name.ends_with(ending) && !name.starts_with('.'));
    names.sort();
    names
}

fn batches(path: &Path) -> impl Iterator<Item = RecordBatch> + use<> {
    let reader = ParquetRecordBatchReaderBuilder::try_new(File::open(path).unwrap()).unwrap();
    reader.build().unwrap().map(Result::unwrap)
}

/// The rows of a folder's Parquet files.
pub fn listed_in(folder: &Path) -> Vec<Row> {
    let all = names_in(folder, ".parquet").into_iter().flat_map(|it| batches(&folder.join(it)));
    all.flat_map(|batch| rows_of(&batch)).collect()
}

/// The rows of a download's index, in the order of their `id`.
fn index(out: &Path) -> Vec<Row> {
    let own = out.join("__index__");
    let mut rows = listed_in(if own.exists() { &own } else { out });
    rows.sort_by_key(|row| row["id"].text().parse::<u32>().unwrap());
    rows
}

/// The files in a tar, a Parquet shard or a folder, by name.
pub fn files_of(shard: &Path) -> BTreeMap<String, Vec<u8>> {
    let mut files = Vec::new();
    if shard.is_dir() {
        let names = names_in(shard, "").into_iter().filter(|it| shard.join(it).is_file());
        files.extend(names.map(|name| (name.clone(), std::fs::read(shard.join(name)).unwrap())));
    } else if shard.extension().unwrap() == "tar" {
        assert!(std::fs::read(shard).unwrap().ends_with(&[0; 1024]));
        for member in tar::Archive::new(File::open(shard).unwrap()).entries().unwrap() {
            let (mut member, mut bytes) = (member.unwrap(), Vec::new());
            member.read_to_end(&mut bytes).unwrap();
            files.push((member.path().unwrap().display().to_string(), bytes));
        }
    } else {
        for column in batches(shard).flat_map(|batch| batch.columns().to_vec()) {
            let elements = column.as_list_opt::<i32>().map_or(&column, |list| list.values());
            let Some(blobs) = elements.as_struct_opt() else { continue };
            let (bytes, paths) =
                (blobs["bytes"].as_binary::<i32>(), blobs["path"].as_string::<i32>());
            let pairs = paths.iter().flatten().zip(bytes.iter().flatten());
            files.extend(pairs.map(|(path, bytes)| (path.to_owned(), bytes.to_vec())));
        }
    }
    let count = files.len();
    let files = BTreeMap::from_iter(files);
    assert_eq!(files.len(), count, "a name is there twice");
    files
}

/// Checks that each row is listed once, that each but the `dead` ones has its body in one shard,
/// and that nothing else is left. Returns the number of samples in each shard.
pub fn assert_complete(out: &Path, objects: &[(Behaviour, u64)], dead: &[Behaviour]) -> Vec<usize> {
    let rows = index(out);
    let ids: Vec<usize> = rows.iter().map(|row| row["id"].text().parse().unwrap()).collect();
    assert_eq!(ids, Vec::from_iter(0..objects.len()));
    let mut wanted = BTreeMap::<String, BTreeMap<String, Vec<u8>>>::new();
    for (id, (row, (behaviour, size))) in rows.iter().zip(objects).enumerate() {
        let is_dead = dead.contains(behaviour);
        assert_eq!(
            (row["blob_error"] != Cell::Null, row["__shard__"] == Cell::Null),
            (is_dead, is_dead)
        );
        if !is_dead {
            assert_eq!(row["blob"].text(), format!("{}.bin", row["__key__"].text()));
            let shard = wanted.entry(row["__shard__"].text().into()).or_default();
            shard.insert(row["blob"].text().into(), Origin::body(&id.to_string(), *size));
        }
    }
    for (shard, bodies) in &wanted {
        let mut files = files_of(&out.join(shard));
        if let Some(lines) = files.remove("metadata.jsonl") {
            let lines = serde_json::Deserializer::from_slice(&lines).into_iter::<Value>();
            let mut names: Vec<_> = lines.map(|it| it.unwrap()["file_name"].take()).collect();
            names.sort_by_key(Value::to_string);
            assert_eq!(names, Vec::from_iter(bodies.keys().map(|name| json!(name))));
        } else {
            assert!(out.join(shard).is_file(), "{shard} has no metadata.jsonl");
        }
        files.retain(|name, _| !name.ends_with(".json") && !name.ends_with(".txt"));
        assert!(files == *bodies, "{shard} holds {:?}", files.keys());
    }
    let is_index = |name: &String| name.ends_with(".parquet") && !out.join("__index__").exists();
    let shards =
        names_in(out, "").into_iter().filter(|it| it.starts_with("shard-") && !is_index(it));
    assert!(shards.eq(wanted.keys().filter(|name| *name != ".").cloned()));
    assert!(!files_in(out).iter().any(|path| path.to_string_lossy().contains("draft-")));
    wanted.values().map(BTreeMap::len).collect()
}

/// Every fifth link is dead. One body is large enough to spill.
fn mixed(count: usize) -> Vec<(Behaviour, u64)> {
    let object = |n| (if n % 5 == 0 { NotFound } else { Good }, if n == 7 { 70_000 } else { 900 });
    (0..count).map(object).collect()
}

async fn start(scratch: &Scratch, sink: ShardSink, every: Duration, retry: bool) -> JobHandle {
    let fetcher = scratch.fetcher().retries(0).concurrency(4).build().unwrap();
    let download = Download::new(Files::new(scratch.path("urls.csv")), fetcher, sink);
    let job = scratch.job().checkpoint_every(every).build();
    download.retry_failed(retry).start(job).await.unwrap()
}

async fn complete(scratch: &Scratch, sink: ShardSink, retry: bool) -> Result<Outcome, JobError> {
    scratch.wait(start(scratch, sink, Duration::ZERO, retry).await).await
}

#[tokio::test]
async fn a_stop_at_the_very_start_keeps_the_count_of_shards() {
    let scratch = Scratch::new();
    let sink = || ShardSink::new(scratch.path("out"));
    scratch.url_list(&mixed(5));
    scratch.wait(start(&scratch, sink(), Duration::MAX, false).await).await.unwrap();
    scratch.url_list(&mixed(10));
    let job = start(&scratch, sink(), Duration::MAX, false).await;
    job.stop();
    scratch.wait(job).await.unwrap();
    complete(&scratch, sink(), false).await.unwrap();
    assert_eq!(assert_complete(&scratch.path("out"), &mixed(10), &[NotFound]), [4, 4]);
}

#[tokio::test]
async fn dead_links_are_skipped_and_the_index_lists_every_row() {
    let (scratch, objects) = (Scratch::new(), mixed(25));
    scratch.url_list(&objects);
    let arguments = "urls.csv --output out --shard-samples 8 --caption id --details sha256";
    let done = summary(&scratch, arguments).await;
    let counts =
        json!([done["rows"], done["samples"], done["skipped"], done["shards"], done["nulls"]]);
    assert_eq!(counts, json!([25, 20, 5, 3, { "not_found": 5 }]));
    let out = scratch.path("out");
    assert_eq!(assert_complete(&out, &objects, &[NotFound]), [8, 8, 4]);

    let (rows, digest) = (index(&out), format!("{:x}", Sha256::digest(Origin::body("7", 70_000))));
    assert!(rows[5]["blob_error"].text().starts_with("not_found: "));
    let cells = ["__key__", "blob_size", "blob_sha256"].map(|name| rows[7][name].text());
    assert_eq!(cells, ["000000007", "70000", &digest]);
    let files = files_of(&out.join(rows[7]["__shard__"].text()));
    let record: Value = serde_json::from_slice(&files["000000007.json"]).unwrap();
    assert_eq!((&record["id"], &record["blob_size"]), (&json!("7"), &json!(70_000)));
    assert_eq!(files["000000007.txt"], b"7");

    assert_eq!(summary(&scratch, arguments).await["rows"], 0);
    for other in ["--output-format parquet", "--extension jpg"] {
        let log = run(&scratch, &format!("{arguments} {other}"), 2).await.1;
        assert!(log.contains("began with other settings"), "{log}");
    }
    // The list grows, and only its new rows are fetched.
    scratch.url_list(&mixed(30));
    assert_eq!(summary(&scratch, arguments).await["rows"], 5);
    assert_eq!(assert_complete(&out, &mixed(30), &[NotFound]), [8, 8, 4, 4]);
    assert_eq!(scratch.origin.requests(), 30);
}

/// Runs into each fault in turn, and then to the end. `copy_out` brings the output to `warehouse/`.
async fn through_faults(format: OutputFormat, place: &str, copy_out: impl Fn(&Scratch)) {
    let faults = [
        ("export.write", 23),
        ("output.write", 3),
        ("checkpoint.before_save", 2),
        ("export.index", 1),
        ("checkpoint.after_save", 2),
        ("export.rename", 2),
        ("export.remove_draft", 2),
        ("commit.after", 1),
    ];
    let (scratch, mut objects) = (Scratch::new(), Vec::new());
    let place = if place.contains("://") { place.into() } else { scratch.path(place) };
    let sink = || ShardSink::with_storage(&place, &Storage::default()).unwrap();
    let sink = || sink().format(format).shard_samples(4);
    for (point, nth) in faults {
        // Each run has new rows, which take long enough for several checkpoints.
        let slow = |(behaviour, size)| (if behaviour == Good { Slow } else { behaviour }, size);
        objects = mixed(objects.len() + 20).into_iter().map(slow).collect();
        scratch.url_list(&objects);
        scratch.faults.fail_nth(point, nth);
        let error = complete(&scratch, sink(), false).await.unwrap_err().to_string();
        assert!(error.contains("injected"), "{point}: {error}");
    }
    complete(&scratch, sink(), false).await.unwrap();
    copy_out(&scratch);
    let sizes = assert_complete(&scratch.path("warehouse"), &objects, &[NotFound]);
    assert_eq!(sizes, if format == OutputFormat::Files { vec![128] } else { vec![4; 32] });

    std::fs::remove_dir_all(scratch.path("state")).unwrap();
    let lost = complete(&scratch, sink(), false).await.unwrap_err();
    assert!(lost.to_string().contains("not from this job"), "{lost}");
}

#[tokio::test(flavor = "multi_thread")]
async fn each_row_is_written_once_through_any_fault_and_shards_are_even() {
    futures::future::join_all(FORMATS.map(|format| through_faults(format, "warehouse", |_| ())))
        .await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs an S3 server"]
async fn a_bucket_gets_each_row_once_through_any_fault() {
    let one = async |format| {
        let folder = Folder::new();
        through_faults(format, &folder.url("warehouse"), |scratch| folder.download(scratch)).await;
    };
    futures::future::join_all(FORMATS.map(one)).await;
}

/// Kills the command a few times in mid-run, and then lets it finish.
async fn through_kills(scratch: &Scratch, output: &str) -> Vec<(Behaviour, u64)> {
    let object =
        |n| (if n % 10 == 0 { NotFound } else { Slow }, if n == 33 { 20 << 20 } else { 900 });
    let objects: Vec<_> = (0..200).map(object).collect();
    scratch.url_list(&objects);
    let arguments = format!(
        "urls.csv --output {output} --shard-samples 50 --checkpoint-interval 20ms --concurrency 8"
    );
    for _ in 0..4 {
        let target = scratch.origin.requests() + 35;
        let mut child = command(scratch, &arguments).spawn().unwrap();
        eventually(|| scratch.origin.requests() >= target).await;
        child.kill().unwrap();
        child.wait().unwrap();
    }
    run(scratch, &arguments, 0).await;
    objects
}

#[tokio::test(flavor = "multi_thread")]
async fn kills_lose_and_repeat_nothing() {
    let scratch = Scratch::new();
    let objects = through_kills(&scratch, "out").await;
    assert_eq!(assert_complete(&scratch.path("out"), &objects, &[NotFound]), [50, 50, 50, 30]);
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs an S3 server"]
async fn kills_lose_and_repeat_nothing_with_the_state_in_the_bucket() {
    let (scratch, folder) = (Scratch::new(), Folder::new());
    let objects = through_kills(&scratch, &folder.url("warehouse")).await;
    let arguments = format!("urls.csv --output {} --retry-failed", folder.url("warehouse"));
    assert_eq!(summary(&scratch, &arguments).await["skipped"], 20);
    folder.download(&scratch);
    assert_eq!(
        assert_complete(&scratch.path("warehouse"), &objects, &[NotFound]),
        [50, 50, 50, 30]
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn a_stop_keeps_the_open_shard_hidden_and_fetches_none_of_it_again() {
    let (scratch, mut objects) = (Scratch::new(), mixed(9));
    objects.push((Held, 3000));
    scratch.url_list(&objects);
    let sink = || ShardSink::new(scratch.path("out"));
    let job = start(&scratch, sink(), Duration::MAX, false).await;
    until(&job, "sink.written.rows", 9).await;
    scratch.origin.stalled().await;
    job.stop();
    assert!(matches!(scratch.wait(job).await, Ok(Outcome::Stopped)));
    assert!(names_in(&scratch.path("out"), "").is_empty());
    scratch.origin.release();
    complete(&scratch, sink(), false).await.unwrap();
    assert_eq!(assert_complete(&scratch.path("out"), &objects, &[NotFound]), [8]);
    assert_eq!(scratch.origin.requests(), 11);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_retry_adds_new_shards_and_each_row_stays_listed_once() {
    let faults =
        ["download.rewrite_index", "export.index", "checkpoint.before_save", "commit.after"];
    for (format, point) in FORMATS.into_iter().zip(faults) {
        let scratch = Scratch::new();
        let objects: Vec<_> = (0..24).map(|n| ([Good, DownOnce, NotFound][n % 3], 900)).collect();
        scratch.url_list(&objects);
        let sink = || ShardSink::new(scratch.path("out")).format(format).shard_samples(4);
        complete(&scratch, sink(), false).await.unwrap();
        complete(&scratch, sink(), false).await.unwrap();
        assert_complete(&scratch.path("out"), &objects, &[DownOnce, NotFound]);
        // The first answer is lost with the run, and the second is as good.
        scratch.faults.fail_nth(point, 1);
        assert!(complete(&scratch, sink(), true).await.is_err(), "{point}");
        complete(&scratch, sink(), true).await.unwrap();
        let sizes = assert_complete(&scratch.path("out"), &objects, &[NotFound]);
        assert_eq!(sizes, if format == OutputFormat::Files { vec![16] } else { vec![4; 4] });
        assert_eq!(scratch.origin.requests_for(&scratch.origin.url(Good, 900, "0")), 1);
    }
}

#[tokio::test]
async fn an_outage_fails_the_job_but_not_a_retry_of_dead_links() {
    let (scratch, objects) = (Scratch::new(), [(Down, 1); 1100]);
    scratch.url_list(&objects);
    let log = run(&scratch, "urls.csv --output out", 1).await.1;
    assert!(log.contains("--max-failure-ratio"), "{log}");
    assert!(names_in(&scratch.path("out"), "").is_empty());
    run(&scratch, "urls.csv --output out --max-failure-ratio 1", 0).await;
    assert_eq!(summary(&scratch, "urls.csv --output out --retry-failed").await["skipped"], 1100);
    assert!(assert_complete(&scratch.path("out"), &objects, &[Down]).is_empty());
}

#[tokio::test]
async fn processes_share_a_folder_without_colliding() {
    let (scratch, objects) = (Scratch::new(), mixed(30));
    scratch.url_list(&objects);
    for format in ["webdataset", "files"] {
        let arguments =
            |share| format!("urls.csv --output {format} --output-format {format} --shard {share}");
        let children =
            ["0/3", "1/3", "2/3"].map(|it| command(&scratch, &arguments(it)).spawn().unwrap());
        for child in children {
            finish(child, 0).await;
        }
        run(&scratch, &(arguments("1/3") + " --retry-failed"), 0).await;
        assert_eq!(assert_complete(&scratch.path(format), &objects, &[NotFound]), [8, 8, 8]);
        let keys = index(&scratch.path(format)).into_iter().map(|row| row["__key__"].clone());
        assert_eq!(std::collections::BTreeSet::from_iter(keys).len(), 30);
        assert!(run(&scratch, &arguments("0/2"), 2).await.1.contains("not empty"));
    }
}

#[tokio::test]
async fn processes_can_split_the_list_by_host() {
    let (scratch, objects) = (Scratch::new(), mixed(10));
    scratch.url_list(&objects);
    let mut rows = Vec::new();
    for share in ["0/2", "1/2"] {
        let arguments = format!("urls.csv --output out --shard {share} --shard-by-host");
        rows.push(summary(&scratch, &arguments).await["rows"].as_u64().unwrap());
    }
    rows.sort_unstable();
    assert_eq!(rows, [0, 10]);
    let refusal = run(&scratch, "urls.csv --output out --shard 1/2", 2).await.1;
    assert!(refusal.contains("--shard-by-host"), "{refusal}");
    assert_eq!(assert_complete(&scratch.path("out"), &objects, &[NotFound]), [8]);
}

#[tokio::test]
async fn a_selection_keeps_the_columns_of_the_key_and_the_caption() {
    let scratch = Scratch::new();
    let url = scratch.origin.url(Good, 900, "a");
    scratch.write("urls.csv", format!("id,url,text,other\nseven,{url},a cat,x\n"));
    let flags = "--select url --key id --caption text --output-format files";
    run(&scratch, &format!("urls.csv --output out {flags}"), 0).await;
    assert_eq!(std::fs::read_to_string(scratch.path("out/seven.txt")).unwrap(), "a cat");
}

#[tokio::test]
async fn a_later_list_adds_only_the_urls_that_the_index_lacks() {
    let scratch = Scratch::new();
    scratch.url_list(&mixed(10));
    std::fs::rename(scratch.path("urls.csv"), scratch.path("first.csv")).unwrap();
    run(&scratch, "first.csv --output out --key id --skip-existing url", 0).await;
    // Without a title it would start with the first list, and so be read only from row 10.
    let later = std::fs::read_to_string(scratch.url_list(&mixed(14))).unwrap();
    scratch.write("urls.csv", format!("Week 2\n{later}"));
    let done = summary(&scratch, "urls.csv --output out --key id --skip-existing url").await;
    let counts = json!([done["samples"], done["skipped"], done["left_out"]]);
    assert_eq!(counts, json!([3, 1, { "existing": 10 }]));
}

#[tokio::test]
async fn a_key_has_one_sample_however_many_lists_and_retries_name_it() {
    let scratch = Scratch::new();
    let objects = [(Good, 90), (DownOnce, 90), (NotFound, 90)];
    scratch.url_list(&objects);
    let list = std::fs::read_to_string(scratch.path("urls.csv")).unwrap();
    scratch.write("again.csv", format!("Another list\n{list}"));
    for list in ["urls.csv", "again.csv", "again.csv --retry-failed"] {
        run(&scratch, &format!("{list} --output out --key id --skip-existing url"), 0).await;
    }
    assert_complete(&scratch.path("out"), &objects, &[NotFound]);

    scratch.write("other.csv", format!("id,url\n1,{}\n", scratch.origin.url(Good, 90, "other")));
    let log = run(&scratch, "other.csv --output out --key id --skip-existing url", 1).await.1;
    assert!(log.contains("sample `1` of another URL"), "{log}");
}

#[tokio::test]
async fn several_tasks_write_each_row_once() {
    let (scratch, objects) = (Scratch::new(), mixed(60));
    scratch.url_list(&objects);
    run(&scratch, "urls.csv --output out --parallelism 3 --shard-samples 10", 0).await;
    assert_eq!(
        assert_complete(&scratch.path("out"), &objects, &[NotFound]).iter().sum::<usize>(),
        48
    );
}

#[tokio::test]
async fn collections_and_several_columns_give_the_same_files_in_each_format() {
    let scratch = Scratch::new();
    let (url, gone) =
        (|name| scratch.origin.url(Good, 10, name), scratch.origin.url(NotFound, 1, "x"));
    let rows = [
        json!({"id": 1581282014563.0, "one": url("a.png"), "many": [url("b.gif"), gone, url("c")], "named": {"k": url("d")}}),
        json!({"id": 2, "one": gone, "many": [], "named": {}}),
        json!({"id": 3, "one": null, "many": [url("e")], "named": null}),
    ];
    scratch.write("rows.jsonl", rows.map(|row| format!("{row}\n")).concat());
    let file = |name: &str, body| (name.to_owned(), Origin::body(body, 10));
    let wanted = BTreeMap::from([
        file("1581282014563.x.png", "a.png"),
        file("1581282014563.y.0.gif", "b.gif"),
        file("1581282014563.y.2.bin", "c"),
        file("1581282014563.z.k.bin", "d"),
        file("3.y.0.bin", "e"),
    ]);
    for (format, shard) in
        [("webdataset", "shard-000000.tar"), ("parquet", "shard-000000.parquet"), ("files", "")]
    {
        let columns = "--key id --fetch one:x --fetch many:y --fetch named:z";
        let arguments = format!("rows.jsonl --output {format} --output-format {format} {columns}");
        let log = run(&scratch, &arguments, 0).await.1;
        assert!(log.contains("mixed extensions") && log.contains("--extension"), "{log}");
        let mut files = files_of(&scratch.path(format).join(shard));
        files.retain(|name, _| !name.contains(".json"));
        assert_eq!(files, wanted, "{format}");
    }
}

#[tokio::test]
async fn a_wrong_hash_is_a_dead_link() {
    let scratch = Scratch::new();
    let (url, right) = (scratch.origin.url(Good, 10, "a"), Sha256::digest(Origin::body("a", 10)));
    scratch.write(
        "urls.csv",
        format!("id,url,sum\n0,{url},{right:x}\n1,{url},{:x}\n", Sha256::digest("")),
    );
    let done = summary(&scratch, "urls.csv --output out --verify-hash sum").await;
    assert_eq!(json!([done["samples"], done["nulls"]]), json!([1, { "hash_mismatch": 1 }]));
}

#[tokio::test]
async fn a_row_that_a_retry_spared_stays_listed_when_the_next_run_has_other_guards() {
    let scratch = Scratch::new();
    let (url, gone) = (scratch.origin.url(Good, 10, "a"), scratch.origin.url(NotFound, 1, "b"));
    let sum = format!("{:x}", Sha256::digest(""));
    scratch.write("urls.csv", format!("id,url,sum\n0,{url},{sum}\n1,{gone},{sum}\n"));
    for flags in ["--verify-hash sum", "--retry-failed --verify-hash=", ""] {
        run(&scratch, &format!("urls.csv --output out {flags}"), 0).await;
        assert_eq!(index(&scratch.path("out")).len(), 2, "{flags}");
    }
}

#[tokio::test]
async fn it_refuses_before_it_fetches() {
    let (scratch, url) = (Scratch::new(), "http://127.0.0.1:1/a");
    scratch.write(
        "urls.csv",
        format!("id,same,blank,x_error,url\n1,a,,,{url}\n2,b,,,{url}\n3,a,,,{url}\n"),
    );
    for (arguments, code, message) in [
        ("--output .", 2, "not empty"),
        ("--output out --key same", 1, "twice"),
        ("--output out --key blank", 1, "NULL"),
        ("--output out --caption text", 2, "`same`"),
        ("--output out --fetch url:x", 2, "`x_error`"),
        ("--output out --extension a/b", 2, "no extension"),
    ] {
        let log = run(&scratch, &format!("urls.csv {arguments}"), code).await.1;
        assert!(log.contains(message), "{arguments}: {log}");
        assert!(!scratch.path("out").exists());
    }
}
