//! Tables, state, lists and fetched objects in a bucket. The ignored tests need a real S3 server,
//! so run them under `.ci/with-s3`. The others use a mock.

mod credentials;
mod faults;
pub mod mock;
mod own_faults;
mod regions;
mod retries;
pub mod store;
mod upkeep;

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

use blobflow::blob::Descriptor;
use blobflow::lookup::Resolver;
use blobflow::prelude::*;
use blobflow::testing::Behaviour::Ok as Good;
use blobflow::testing::Origin;
use parquet::arrow::ArrowWriter;
use parquet::file::properties::WriterProperties;
use sha2::{Digest, Sha256};

use self::store::{Folder, Relay};
use crate::support::{Cell, Feed, Scratch, batch, finish, python, text};

const INGEST: [&str; 2] = ["ingest", "urls.csv"];

async fn run(
    folder: &Folder,
    scratch: &Scratch,
    arguments: &[&str],
    code: i32,
) -> (String, String) {
    run_through(&folder.endpoint, folder, scratch, arguments, code).await
}

async fn run_through(
    endpoint: &str,
    folder: &Folder,
    scratch: &Scratch,
    arguments: &[&str],
    code: i32,
) -> (String, String) {
    let child = folder.command(scratch, arguments).env("AWS_ENDPOINT_URL", endpoint).spawn();
    finish(child.unwrap(), code).await
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs an S3 server"]
async fn objects_around_the_part_size_arrive_once_and_the_state_is_in_the_bucket() {
    // With its 21 bytes of framing and 4 of index, the third fills one part exactly.
    let objects = [0, 5000, (8 << 20) - 25, 33 << 20, 7].map(|size| (Good, size));
    for extra in [
        ["--staging", "staged"],
        ["--staging", "direct"],
        ["--table-option", "blob.target-file-size=1b"],
    ] {
        let (scratch, folder) = (Scratch::new(), Folder::new());
        scratch.url_list(&objects);
        let arguments = [&INGEST[..], &extra].concat();
        run(&folder, &scratch, &arguments, 0).await;
        let (summary, log) = run(&folder, &scratch, &arguments, 0).await;
        assert!(summary.contains("rows      0") && log.contains("resuming"), "{summary}{log}");
        assert_eq!(scratch.origin.requests(), 5);
        assert_eq!(folder.keys("/checkpoint-").len(), 1);
        folder.download(&scratch);
        scratch.assert_whole(&objects).await;
        scratch.assert_no_spill();
    }
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs an S3 server and pypaimon"]
async fn pypaimon_reads_the_table_from_the_bucket() {
    let (scratch, folder, sizes) = (Scratch::new(), Folder::new(), [3, 9 << 20, 0]);
    scratch.url_list(&sizes.map(|size| (Good, size)));
    run(&folder, &scratch, &INGEST, 0).await;
    let line = |(id, size): (usize, &u64)| {
        format!("{id} {:x}\n", Sha256::digest(Origin::body(&id.to_string(), *size)))
    };
    let expected: String = sizes.iter().enumerate().map(line).collect();
    assert_eq!(python("read_s3.py", [folder.url("warehouse")]), expected);
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs an S3 server"]
async fn more_partitions_than_open_writers_or_growing_uploads_arrive_whole() {
    let (scratch, folder) = (Scratch::new(), Folder::new());
    let objects: Vec<_> = (0..200).map(|id| (Good, if id < 10 { 9 << 20 } else { 900 })).collect();
    let row = |(id, (_, size)): (usize, &(_, u64))| {
        format!("{id},a b/{},{}\n", id % 40, scratch.origin.url(Good, *size, &id.to_string()))
    };
    let rows: String = objects.iter().enumerate().map(row).collect();
    scratch.write("urls.csv", format!("id,part,url\n{rows}"));
    run(&folder, &scratch, &[&INGEST[..], &["--partition-by", "part"]].concat(), 0).await;
    folder.download(&scratch);
    scratch.assert_whole(&objects).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs an S3 server"]
async fn a_primary_key_tables_descriptors_lead_into_the_bucket() {
    let (scratch, folder) = (Scratch::new(), Folder::new());
    let table = Table::new(folder.url("warehouse"), "t").unwrap();
    let written = Arc::new(Mutex::new(Vec::<Descriptor>::new()));
    let noted = written.clone();
    let sink = BlobSink::new(table.clone()).fetcher(scratch.fetcher().build().unwrap());
    let sink = sink.fetch("url", "blob").primary_key(["id"]).on_written(move |_, descriptor| {
        noted.lock().unwrap().push(descriptor.clone());
        Ok(())
    });
    let job = Job::builder(table.state_dir("keys")).build();
    job.source("rows", Feed::of(&[scratch.urls(&[(Good, 700)])]).source())
        .route("spread", Router::spread_rows(), 2)
        .sink("sink", sink);
    scratch.wait(job.start().await.unwrap()).await.unwrap();
    let descriptor = written.lock().unwrap()[0].clone();
    assert!(descriptor.uri().starts_with(&folder.url("warehouse/default.db/t/")));
    let bytes = Resolver::open(&table).await.unwrap().read(&descriptor).await.unwrap();
    assert_eq!(bytes, Origin::body("0", 700));
    assert_eq!(folder.keys(".blobref").len(), 1);
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs an S3 server"]
async fn objects_come_from_allowed_buckets_through_an_endpoint_of_their_own() {
    let (scratch, folder) = (Scratch::new(), Folder::new());
    let stored = [("in/a b+%20?.jpg", 3 << 20), ("in/empty", 0), ("out/secret", 5)];
    for (key, size) in stored {
        folder.put(key, &scratch.write("object", Origin::body(key, size)));
    }
    let keys = stored.map(|it| it.0).into_iter().chain(["in/gone", "in/../out/secret"]);
    let rows: String =
        keys.enumerate().map(|(id, key)| format!("{id},{}\n", folder.url(key))).collect();
    scratch.write("urls.csv", format!("id,url\n{rows}"));
    let reads = Arc::new(AtomicUsize::new(0));
    let counted = reads.clone();
    let endpoint = folder.relay(move |head| {
        assert!(!head.contains("secret") && !head.contains("warehouse"), "{head}");
        match head.contains(".jpg").then(|| counted.fetch_add(1, Ordering::SeqCst)) {
            Some(0) => Relay::Answer(503),
            Some(1) => Relay::Cut(1 << 20),
            _ => Relay::Pass,
        }
    });
    let (allowed, endpoint) = (folder.url("in"), format!("endpoint={endpoint}"));
    let own = ["--allow-bucket", &allowed, "--fetch-storage-option", &endpoint];
    let nulls = ["--null-on-missing", "--null-on-fetch-failure"];
    run(&folder, &scratch, &[&INGEST[..], &own, &nulls].concat(), 0).await;
    assert_eq!(reads.load(Ordering::SeqCst), 3);
    folder.download(&scratch);
    let bodies = stored[..2].iter().map(|(key, size)| Cell::body(key, *size));
    let expected: Vec<_> = bodies.chain([Cell::Null, Cell::Null, Cell::Null]).collect();
    assert_eq!(scratch.column("blob").await, expected);
    let errors = scratch.column("blob_error").await;
    for (error, reason) in errors[2..].iter().zip(["refused", "not_found", "invalid_uri"]) {
        assert!(error.text().starts_with(reason), "{error:?}");
    }
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs an S3 server"]
async fn shards_read_lists_from_a_bucket_and_refuse_one_that_changed() {
    let (scratch, folder, objects) = (Scratch::new(), Folder::new(), [(Good, 20); 600]);
    let urls: Vec<_> = (0..600).map(|id| scratch.origin.url(Good, 20, &id.to_string())).collect();
    let csv = |ids: std::ops::Range<usize>| {
        let rows: String = ids.map(|id| format!("{id},{}\n", urls[id])).collect();
        scratch.write("list", format!("id,url\n{rows}"))
    };
    folder.put("lists/one/deep/a.csv", &csv(0..500));
    for ignored in ["lists/one/_tmp/a.csv", "lists/one/notes.md", "lists/other.csv"] {
        folder.put(ignored, &csv(0..1));
    }
    folder.put("lists/alone.csv", &csv(500..520));
    let rows = batch([("id", text(520..600)), ("url", text(&urls[520..]))]);
    let groups = WriterProperties::builder().set_max_row_group_row_count(Some(10)).build();
    let mut parquet = ArrowWriter::try_new(Vec::new(), rows.schema(), Some(groups)).unwrap();
    parquet.write(&rows).unwrap();
    folder.put("lists/b.parquet", &scratch.write("list", parquet.into_inner().unwrap()));

    let inputs = ["lists/one", "lists/*.parquet", "lists/alone.csv"].map(|key| folder.url(key));
    let state = folder.url("state");
    let start = |shard: &str| {
        let arguments = ["ingest", "--shard", shard, "--state-dir", &state];
        folder.command(&scratch, &arguments).args(&inputs).spawn().unwrap()
    };
    for child in ["0/4", "1/4", "2/4", "3/4"].map(start) {
        finish(child, 0).await;
    }
    finish(start("1/4"), 0).await;
    assert!(finish(start("5/8"), 1).await.1.contains("4 shard"));
    folder.put("lists/alone.csv", &csv(520..540));
    assert!(finish(start("1/4"), 1).await.1.contains("alone.csv"));
    assert!(!folder.keys("state/").is_empty());
    folder.download(&scratch);
    scratch.assert_whole(&objects).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs an S3 server"]
async fn wrong_settings_are_named_and_secrets_are_not() {
    let (scratch, folder) = (Scratch::new(), Folder::new());
    scratch.write("urls.csv", format!("url\n{}\n", folder.url("a")));
    let cases = [
        (
            &[
                "--storage-option",
                "secret_access_key=hunter2",
                "--storage-option",
                "access_key_id=me",
            ][..],
            1,
            "InvalidAccessKeyId",
        ),
        (&["--storage-option", "secret_access_key=hunter2"], 1, "SignatureDoesNotMatch"),
        (&["--storage-option", "secret=hunter2"], 2, "`secret`"),
        (&["--storage-option", "hunter2"], 2, "KEY=VALUE"),
        (&["--state-dir", "s3://no-such-bucket/state"], 1, "NoSuchBucket"),
        (&["--bad-records", "s3://a/b"], 2, "local file"),
        (&[], 1, "--allow-bucket"),
    ];
    for (flags, code, cause) in cases {
        let (_, errors) = run(&folder, &scratch, &[&INGEST[..], flags].concat(), code).await;
        assert!(errors.contains(cause) && !errors.contains("hunter2"), "{errors}");
    }
    let mut command = folder.command(&scratch, &INGEST);
    let (_, errors) = finish(command.env_remove("AWS_ACCESS_KEY_ID").spawn().unwrap(), 1).await;
    assert!(errors.contains("found no credentials"), "{errors}");
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs an S3 server"]
async fn a_table_in_a_bucket_is_mended_counted_verified_and_exported() {
    let (scratch, folder) = (Scratch::new(), Folder::new());
    let objects = [(Good, 5000), (blobflow::testing::Behaviour::DownOnce, 9 << 20)];
    scratch.url_list(&objects);
    let ingest = [&INGEST[..], &["--null-on-fetch-failure", "--retries", "0"]].concat();
    run(&folder, &scratch, &ingest, 0).await;
    assert!(run(&folder, &scratch, &["status"], 0).await.0.contains("1 http_5xx"));
    assert!(run(&folder, &scratch, &["retry"], 0).await.0.contains("filled    1"));
    assert!(run(&folder, &scratch, &["verify"], 0).await.0.contains("rows      2"));
    run(&folder, &scratch, &["export", "out", "--key", "id"], 0).await;
    assert!(std::fs::read(scratch.path("out/1.bin")).unwrap() == Origin::body("1", 9 << 20));
    assert!(run(&folder, &scratch, &["clean"], 0).await.0.contains("removed 0 files"));
    folder.download(&scratch);
    scratch.assert_whole(&objects).await;
    folder.put(&folder.keys(".blob")[0], &scratch.write("object", "damaged"));
    run(&folder, &scratch, &["verify"], 1).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs an S3 server"]
async fn a_real_server_accepts_the_request_for_a_role_and_then_its_session() {
    let (scratch, folder) = (Scratch::new(), Folder::new());
    scratch.url_list(&[(Good, 10)]);
    let endpoint = folder.relay(|head| {
        let is_allowed = head.starts_with("POST / ") || head.contains("x-amz-security-token");
        if is_allowed { Relay::Pass } else { Relay::Answer(403) }
    });
    let sts = format!("sts_endpoint={endpoint}");
    let role = ["--storage-option", "role_arn=arn:minio:iam:::role/a", "--storage-option", &sts];
    run_through(&endpoint, &folder, &scratch, &[&INGEST[..], &role].concat(), 0).await;
    folder.download(&scratch);
    scratch.assert_whole(&[(Good, 10)]).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs an S3 server"]
async fn a_folders_rules_are_read_whole_while_another_process_replaces_them() {
    let (scratch, folder) = (Scratch::new(), Arc::new(Folder::new()));
    scratch.url_list(&[(Good, 300)]);
    let (file, other, reads) = (scratch.path("rules"), folder.clone(), AtomicUsize::new(0));
    let endpoint = folder.relay(move |head| {
        // It ends, or the download could never replace the file itself.
        if head.starts_with("GET")
            && head.contains("/.blobflow-rules.json ")
            && reads.load(Ordering::SeqCst) < 4
        {
            let indent = " ".repeat(1000 * reads.fetch_add(1, Ordering::SeqCst));
            std::fs::write(&file, format!("{indent}{{}}")).unwrap();
            other.put("out/.blobflow-rules.json", &file);
        }
        Relay::Pass
    });
    folder.put("out/.blobflow-rules.json", &scratch.write("first", "{}"));
    let mut download = std::process::Command::new(env!("CARGO_BIN_EXE_blobflow"));
    download.args(["download", "urls.csv", "--output", &folder.url("out")]);
    download.current_dir(scratch.path("")).env("AWS_ENDPOINT_URL", endpoint);
    let output = tokio::task::block_in_place(|| download.output().unwrap());
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    assert_eq!(folder.keys(".tar").len(), 1);
}
