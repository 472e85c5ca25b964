//! Structs and batches as JSON Lines or Parquet files.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::{Duration, SystemTime, UNIX_EPOCH};
use std::{fs, io};

use blobflow::arrow::array::{BooleanArray, TimestampMillisecondArray};
use blobflow::prelude::*;
use blobflow::runtime::{Clock, IntoSink, JobBuilder};
use blobflow::testing::{Conformance, Trial};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::download::{listed_in, names_in};
use crate::s3::store::{Folder, Relay};
use crate::support::{Feed, Scratch, batch, files_in, python, text, until};

#[derive(Clone, Serialize, Deserialize)]
struct Id {
    id: u64,
}

fn lines_in(folder: &Path) -> Vec<Value> {
    let read = |name| fs::read_to_string(folder.join(name)).unwrap();
    let all: String = names_in(folder, ".jsonl").into_iter().map(read).collect();
    all.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

/// The ids that a reader sees in either format, sorted.
fn ids_in(folder: &Path) -> Vec<u64> {
    let lines = lines_in(folder).into_iter().map(|it| it["id"].to_string().replace('"', ""));
    let rows = listed_in(folder).into_iter().map(|it| it["id"].text().to_owned());
    let mut ids: Vec<u64> = lines.chain(rows).map(|it| it.parse().unwrap()).collect();
    ids.sort_unstable();
    ids
}

fn is_draft(name: &str) -> bool {
    name.contains(".blobflow-rows-")
}

fn drafts_in(folder: &Path) -> Vec<PathBuf> {
    files_in(folder).into_iter().filter(|it| is_draft(&it.to_string_lossy())).collect()
}

fn suite() -> Conformance {
    let points = ["folder.publish", "folder.published", "output.write"];
    points.into_iter().fold(Conformance::new(), Conformance::fail_point)
}

async fn read_trial(trial: &Trial) -> Vec<u64> {
    ids_in(trial.dir())
}

#[tokio::test(flavor = "multi_thread")]
async fn json_lines_conform_with_files_that_outlast_checkpoints() {
    let write = async |ids: Stream<u64>, trial: &Trial| {
        ids.map(|id| Id { id }).sink("out", FolderSink::json_lines(trial.dir()).roll_at(45));
    };
    suite().fail_point("output.sync").check_sink(write, read_trial).await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn parquet_conforms_with_files_that_outlast_checkpoints() {
    let write = async |ids: Stream<u64>, trial: &Trial| {
        ids.map(|id| Id { id }).sink("out", FolderSink::parquet(trial.dir()).roll_at(40));
    };
    suite().check_sink(write, read_trial).await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs an S3 server"]
async fn both_formats_conform_in_a_bucket() {
    for is_parquet in [false, true] {
        let bucket = Folder::new();
        let place = |trial: &Trial| format!("warehouse/{}/", trial.number());
        let write = async |ids: Stream<u64>, trial: &Trial| {
            let (rows, url) = (ids.map(|id| Id { id }), bucket.url(&place(trial)));
            match is_parquet {
                true => rows.sink("out", FolderSink::parquet(url).roll_at(40)),
                false => rows.sink("out", FolderSink::json_lines(url).roll_at(45)),
            }
        };
        let read = async |trial: &Trial| {
            let copy = Scratch::new();
            bucket.copy(&format!("{}part-", place(trial)), &copy);
            ids_in(&copy.path(&place(trial)))
        };
        suite().check_sink(write, read).await.unwrap();
        assert_eq!(bucket.keys(".blobflow-rows-"), [""; 0]);
    }
}

/// A job whose input the test extends, and that takes checkpoints only when asked.
struct Rig {
    scratch: Scratch,
    feed: Feed,
    out: PathBuf,
}

impl Rig {
    fn new() -> Self {
        let scratch = Scratch::new();
        Self { out: scratch.path("out"), scratch, feed: Feed::default() }
    }

    async fn start_as(&self, job: JobBuilder, sink: impl IntoSink<RecordBatch>) -> JobHandle {
        let job = job.build();
        job.source("rows", self.feed.source()).sink("out", sink);
        job.start().await.unwrap()
    }

    async fn start(&self) -> JobHandle {
        self.start_as(self.scratch.job(), FolderSink::json_lines(&self.out)).await
    }

    async fn write(&self, job: &JobHandle, id: u64) {
        let before = job.metrics().counter("out.written.rows").get();
        self.feed.push(batch([("id", text([id]))]));
        until(job, "out.written.rows", before + 1).await;
    }

    /// One run that writes `id`, and stops.
    async fn run(&self, id: u64) {
        let job = self.start().await;
        self.write(&job, id).await;
        job.stop();
        self.scratch.wait(job).await.unwrap();
    }

    async fn cancel(&self, job: JobHandle) {
        job.cancel();
        self.scratch.wait(job).await.unwrap();
    }

    async fn finish(&self) {
        self.feed.end();
        self.scratch.wait(self.start().await).await.unwrap();
    }

    async fn refusal(&self) -> String {
        let job = self.start().await;
        job.stop();
        self.scratch.wait(job).await.unwrap_err().to_string()
    }

    fn copy_state(&self, from: &str, to: &str) {
        let _ = fs::remove_dir_all(self.scratch.path(to));
        for file in files_in(self.scratch.path(from)) {
            let name = file.file_name().unwrap().to_str().unwrap();
            self.scratch.write(&format!("{to}/{name}"), fs::read(&file).unwrap());
        }
    }

    fn move_parts_away(&self) {
        names_in(&self.out, "").iter().for_each(|it| fs::remove_file(self.out.join(it)).unwrap());
    }
}

#[tokio::test]
async fn a_file_stays_hidden_through_checkpoints_until_it_is_old_enough() {
    let (rig, clock) = (Rig::new(), Clock::manual(UNIX_EPOCH));
    let sink = FolderSink::parquet(&rig.out).roll_after(Duration::from_secs(30));
    let job = rig.start_as(rig.scratch.job().clock(clock.clone()), sink).await;
    for (id, visible) in [(0, &[][..]), (1, &[0, 1]), (2, &[0, 1]), (3, &[0, 1, 2, 3])] {
        rig.write(&job, id).await;
        clock.advance(Duration::from_secs(15));
        job.checkpoint().await.unwrap();
        assert_eq!(ids_in(&rig.out), visible);
    }
    let counted = ["rows", "files"].map(|it| job.metrics().counter(&format!("out.committed.{it}")));
    assert_eq!(counted.map(|it| it.get()), [4, 2]);
    // The two files and one mark.
    assert_eq!(files_in(&rig.out).len(), 3);
}

#[tokio::test]
async fn a_file_ends_with_the_row_that_fills_it_and_names_keep_the_order() {
    let scratch = Scratch::new();
    let (job, lines, parquet) = (scratch.job().build(), scratch.path("a"), scratch.path("b"));
    let ids = |name| job.source(name, Iter::new(10..20)).map(|id| Id { id });
    // A line has 10 bytes, and a row 8.
    ids("x").sink("lines", FolderSink::json_lines(&lines).roll_at(31));
    ids("y").sink("parquet", FolderSink::parquet(&parquet).roll_at(24));
    scratch.wait(job.start().await.unwrap()).await.unwrap();
    let size = |name: &String| lines.join(name).metadata().unwrap().len();
    assert_eq!(Vec::from_iter(names_in(&lines, "").iter().map(size)), [40, 40, 20]);
    assert_eq!(lines_in(&lines), Vec::from_iter((10..20).map(|id| json!({ "id": id }))));
    assert_eq!((names_in(&parquet, "").len(), ids_in(&parquet)), (4, Vec::from_iter(10..20)));
}

#[tokio::test]
async fn a_folder_that_is_ahead_is_refused_by_its_mark_or_by_its_parts() {
    for keeps_parts in [false, true] {
        let rig = Rig::new();
        rig.run(0).await;
        rig.copy_state("state", "backup");
        rig.run(1).await;
        rig.copy_state("backup", "state");
        if keeps_parts {
            let is_mark = |it: &PathBuf| it.to_string_lossy().contains(".blobflow-commit-");
            fs::remove_file(files_in(&rig.out).into_iter().find(is_mark).unwrap()).unwrap();
        } else {
            rig.move_parts_away();
        }
        let error = rig.refusal().await;
        assert!(error.contains("is ahead of the job's state") && error.contains("new folder"));
    }
}

#[tokio::test]
async fn lost_state_is_refused_and_another_job_may_share_the_folder() {
    let rig = Rig::new();
    rig.run(0).await;
    fs::remove_dir_all(rig.scratch.path("state")).unwrap();
    let error = rig.refusal().await;
    assert!(error.contains("its state was lost") && error.contains("another name"), "{error}");

    rig.feed.end();
    let job = rig.start_as(rig.scratch.job().name("other"), FolderSink::json_lines(&rig.out)).await;
    rig.scratch.wait(job).await.unwrap();
    assert_eq!(ids_in(&rig.out), [0, 0]);
}

#[tokio::test]
async fn a_job_goes_on_in_a_new_folder_unless_it_has_an_unfinished_file() {
    let mut rig = Rig::new();
    rig.run(0).await;
    assert_eq!(ids_in(&rig.out), [0]);
    rig.out = rig.scratch.path("second");
    let job = rig.start().await;
    rig.write(&job, 1).await;
    job.checkpoint().await.unwrap();
    rig.cancel(job).await;

    rig.out = rig.scratch.path("third");
    let error = rig.refusal().await;
    assert!(error.contains("unfinished file") && error.contains("was stopped"), "{error}");
    rig.out = rig.scratch.path("second");
    rig.finish().await;
    assert_eq!(ids_in(&rig.out), [1]);
}

#[tokio::test]
async fn a_savepoint_ends_the_open_file_so_that_a_job_from_it_can_fill_a_new_folder() {
    let mut rig = Rig::new();
    let job = rig.start().await;
    rig.write(&job, 0).await;
    job.savepoint("one").await.unwrap();
    assert_eq!(ids_in(&rig.out), [0]);
    rig.write(&job, 1).await;
    rig.cancel(job).await;

    rig.out = rig.scratch.path("second");
    rig.feed.end();
    let job =
        Job::builder(rig.scratch.path("state-2")).start_from(rig.scratch.path("state"), "one");
    let job = rig.start_as(job, FolderSink::json_lines(&rig.out)).await;
    rig.scratch.wait(job).await.unwrap();
    assert_eq!(ids_in(&rig.out), [1]);
}

#[tokio::test]
async fn drafts_that_no_checkpoint_names_are_removed_and_other_jobs_keep_theirs() {
    let rig = Rig::new();
    let other = Rig { out: rig.out.clone(), ..Rig::new() };
    let sink = FolderSink::json_lines(&rig.out);
    let live = other.start_as(other.scratch.job().name("test-2"), sink).await;
    other.write(&live, 9).await;
    live.checkpoint().await.unwrap();
    let others = drafts_in(&rig.out);

    // Once before the job's first checkpoint, when it has no lasting id, and once after.
    for id in [0, 1] {
        rig.feed.push(batch([("id", text([id]))]));
        let is_armed = AtomicBool::new(true);
        rig.scratch.faults.on("checkpoint.before_save", move || {
            let strikes = is_armed.swap(false, SeqCst);
            if strikes { Err(io::Error::other("a fault")) } else { Ok(()) }
        });
        for is_stored in [false, true] {
            let job = rig.start().await;
            until(&job, "out.written.rows", 1).await;
            job.stop();
            assert_eq!(rig.scratch.wait(job).await.is_ok(), is_stored);
            assert_eq!(drafts_in(&rig.out) == others, is_stored);
        }
    }
    live.stop();
    other.scratch.wait(live).await.unwrap();
    assert_eq!(ids_in(&rig.out), [0, 1, 9]);
}

#[tokio::test]
async fn a_damaged_draft_is_never_published() {
    let rig = Rig::new();
    let job = rig.start().await;
    rig.write(&job, 1).await;
    job.checkpoint().await.unwrap();
    rig.cancel(job).await;
    let draft = &drafts_in(&rig.out)[0];
    fs::write(draft, "{\"id\":\"7\"}\n").unwrap();
    let error = rig.refusal().await;
    assert!(error.contains("its checksum is wrong") && ids_in(&rig.out).is_empty(), "{error}");
    fs::remove_file(draft).unwrap();
    assert!(rig.refusal().await.contains("put it back"));
    fs::write(draft, "{\"id\":\"1\"}\n").unwrap();
    rig.finish().await;
    assert_eq!(ids_in(&rig.out), [1]);
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs an S3 server"]
async fn an_upload_that_a_run_could_not_abort_is_aborted_by_the_next() {
    let (rig, bucket) = (Rig::new(), Folder::new());
    rig.feed.push(batch([("id", text(["7".repeat(17 << 20)]))]));
    rig.feed.end();
    let broken = bucket.relay(|head| match head.lines().next() {
        Some(line) if line.contains("uploadId") && !line.starts_with("PUT") => Relay::Answer(403),
        _ => Relay::Pass,
    });
    for (endpoint, is_whole) in [(&broken, false), (&bucket.endpoint, true)] {
        let storage = Storage::default().option("endpoint", endpoint);
        let sink = FolderSink::json_lines(bucket.url("out")).storage(storage);
        let ending = rig.scratch.wait(rig.start_as(rig.scratch.job(), sink).await).await;
        assert_eq!((ending.is_ok(), bucket.open_uploads().is_empty()), (is_whole, is_whole));
    }
    assert_eq!((bucket.keys("out/part-").len(), bucket.keys("out/").len()), (1, 2));
}

#[tokio::test]
async fn batches_with_other_columns_start_another_parquet_file() {
    let rig = Rig::new();
    // These rows have fewer bytes than their number.
    let flags = batch([("flag", Arc::new(BooleanArray::from(vec![true; 5000])))]);
    [batch([("id", text([1]))]), flags.clone(), flags].into_iter().for_each(|it| rig.feed.push(it));
    rig.feed.end();
    let job = rig.start_as(rig.scratch.job(), FolderSink::parquet(&rig.out)).await;
    rig.scratch.wait(job).await.unwrap();
    assert_eq!((names_in(&rig.out, "").len(), listed_in(&rig.out).len()), (2, 10_001));
}

async fn write_all<T: Clone + Send + Sync + 'static>(
    records: Vec<T>,
    sink: impl IntoSink<T>,
) -> Result<Outcome, String> {
    let scratch = Scratch::new();
    let job = scratch.job().build();
    job.source("records", Iter::new(records)).sink("out", sink);
    scratch.wait(job.start().await.unwrap()).await.map_err(|it| it.to_string())
}

#[derive(Clone, Serialize, Deserialize)]
enum Shape {
    Circle { radius: u8 },
    Line(u8),
}

#[derive(Clone, Serialize, Deserialize)]
struct Drawing {
    shape: Shape,
}

#[tokio::test]
async fn what_a_format_cannot_hold_fails_before_a_checkpoint_names_it() {
    let scratch = Scratch::new();
    let (out, drawings) = (scratch.path("out"), vec![Drawing { shape: Shape::Line(1) }]);
    let errors = [
        (write_all(drawings.clone(), FolderSink::parquet(&out)).await, "write JSON Lines"),
        (write_all(vec![json!({})], FolderSink::parquet(&out)).await, "gives no columns"),
        (write_all(vec![at(1 << 40, 0)], FolderSink::json_lines(&out)).await, "year 9999"),
        (write_all(vec![1], FolderSink::json_lines("ftp://host/out")).await, "ftp"),
    ];
    for (ending, remedy) in errors {
        assert!(ending.as_ref().unwrap_err().contains(remedy), "{ending:?}");
    }
    assert_eq!(files_in(&out), [""; 0].map(PathBuf::from));
    write_all(drawings, FolderSink::json_lines(&out)).await.unwrap();
    assert_eq!(lines_in(&out), [json!({ "shape": { "Line": 1 } })]);
}

fn at(seconds: u64, nanos: u32) -> SystemTime {
    UNIX_EPOCH + Duration::new(seconds, nanos)
}

#[tokio::test]
async fn times_are_rfc_3339_in_json_lines_and_text_that_looks_like_one_stays() {
    let scratch = Scratch::new();
    let lookalike = serde_json::to_string(&at(5, 0)).unwrap();
    let raw = serde_json::value::RawValue::from_string("[1,\n2]".into()).unwrap();
    let record = (at(86_400, 0), [Some(at(1, 5)), None], lookalike.clone(), raw);
    write_all(vec![record], FolderSink::json_lines(scratch.path("a"))).await.unwrap();
    let times = json!(["1970-01-01T00:00:01.000000005Z", null]);
    let expected = json!(["1970-01-02T00:00:00Z", times, lookalike, [1, 2]]);
    assert_eq!(lines_in(&scratch.path("a")), [expected]);

    let times = TimestampMillisecondArray::from(vec![Some(1500), None]).with_timezone("UTC");
    let rows = vec![batch([("at", Arc::new(times))])];
    write_all(rows, FolderSink::json_lines(scratch.path("b"))).await.unwrap();
    let expected = [json!({ "at": "1970-01-01T00:00:01.500Z" }), json!({ "at": null })];
    assert_eq!(lines_in(&scratch.path("b")), expected);
}

#[derive(Clone, Serialize, Deserialize)]
struct Event {
    id: i64,
    start: SystemTime,
    body: Vec<u8>,
    note: Option<String>,
}

#[tokio::test]
#[ignore = "needs pyarrow"]
async fn pyarrow_reads_the_folder_in_both_formats() {
    let scratch = Scratch::new();
    let event = |id| Event { id, start: at(1_700_000_000, 0), body: b"ab".into(), note: None };
    let events = vec![event(1), Event { note: Some("é\n".into()), ..event(2) }];
    let (parquet, lines) = (scratch.path("parquet"), scratch.path("json"));
    write_all(events.clone(), FolderSink::parquet(&parquet).roll_at(1)).await.unwrap();
    write_all(events, FolderSink::json_lines(&lines)).await.unwrap();
    for (folder, kind, start, body) in [
        (parquet, "timestamp[us, tz=UTC]", "2023-11-14 22:13:20+00:00", json!("b'ab'")),
        (lines, "timestamp[s]", "2023-11-14 22:13:20", json!([97, 98])),
    ] {
        let read = python("read_parts.py", [folder.as_os_str(), folder.file_name().unwrap()]);
        let read: Value = serde_json::from_str(&read).unwrap();
        let row = |id, note| json!({ "id": id, "start": start, "body": body, "note": note });
        assert_eq!(read["rows"], json!([row(1, None), row(2, Some("é\n"))]));
        assert_eq!(read["types"]["start"], kind);
    }
}
