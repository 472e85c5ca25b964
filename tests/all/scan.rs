//! `blobflow scan`, `get` and `tables`, and the scan as a source.

pub mod folders;
#[cfg(feature = "image")]
mod pixels;
mod text;

use std::collections::BTreeSet;
use std::fs;
use std::io::Read;
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::{Arc, Mutex};

use arrow_ipc::reader::StreamReader;
use blobflow::scan::{Dataset, Scan};
use blobflow::testing::Behaviour::{self, DownOnce, NotFound, Ok as Good};
use rustix::process::{Pid, Signal, kill_process};

use crate::erase::{KINDS, SIZE, erase, ingest_rows};
use crate::expire::copy_snapshot;
use crate::retry::{ingest, report};
use crate::s3::store::Folder;
use crate::support::{Cell, Row, Scratch, files_in, finish, in_time, rows_of};

const EXPIRE: [&str; 5] = ["expire", "--retain", "0s", "--keep", "1"];

pub async fn all_rows(scan: Scan) -> Result<Vec<Row>, blobflow::Error> {
    let (mut reader, mut rows) = (scan.open().await?, Vec::new());
    while let Some(batch) = in_time(reader.next()).await? {
        assert_eq!(batch.schema_ref(), reader.schema());
        rows.extend(rows_of(&batch));
    }
    Ok(rows)
}

pub async fn rows_of_folder(folder: &Path) -> Vec<Row> {
    all_rows(Scan::new(Dataset::folder(folder))).await.unwrap()
}

fn id_of(row: &Row) -> usize {
    row["id"].text().parse().unwrap()
}

/// The rows' ids in their order. Each BLOB is that of its row.
pub async fn ids(scan: Scan) -> Vec<usize> {
    let rows = all_rows(scan).await.unwrap();
    for row in rows.iter().filter(|row| row.get("blob").is_some_and(|it| *it != Cell::Null)) {
        assert_eq!(row["blob"], Cell::body(id_of(row), SIZE));
    }
    rows.iter().map(id_of).collect()
}

pub fn sorted(mut ids: Vec<usize>) -> Vec<usize> {
    ids.sort_unstable();
    ids
}

/// `blobflow ARGUMENTS` in the scratch folder, with no table.
pub fn bare(scratch: &Scratch, arguments: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_blobflow"));
    command.args(arguments.split(' ')).current_dir(scratch.path("")).env("NO_PROXY", "*");
    command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
    command
}

pub async fn run(scratch: &Scratch, arguments: &str, code: i32) -> String {
    let (out, log) = finish(bare(scratch, arguments).spawn().unwrap(), code).await;
    out + &log
}

/// The standard output of a command that succeeds.
async fn bytes_of(mut command: Command) -> Vec<u8> {
    let output =
        in_time(tokio::task::spawn_blocking(move || command.output())).await.unwrap().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    output.stdout
}

fn arrow_rows(stream: &[u8]) -> Vec<Row> {
    StreamReader::try_new(stream, None)
        .unwrap()
        .flat_map(|batch| rows_of(&batch.unwrap()))
        .collect()
}

/// A table of this many rows in small files, of which every tenth is dead.
pub async fn mixed(rows: usize, flags: &[&str]) -> Scratch {
    let (scratch, kind) = (Scratch::new(), |n: usize| if n % 10 == 9 { NotFound } else { Good });
    scratch.url_list(&(0..rows).map(|n| (kind(n), SIZE)).collect::<Vec<(Behaviour, _)>>());
    ingest(&scratch, &[&["urls.csv", "--table-option", "target-file-row-num=25"], flags].concat())
        .await;
    scratch
}

fn holds(scratch: &Scratch) -> usize {
    [".scans", ".loaders"]
        .map(|it| files_in(scratch.in_table(&format!("blobflow/{it}"))).len())
        .iter()
        .sum()
}

#[tokio::test]
async fn it_gives_what_paimon_reads_with_bytes_also_after_a_retry() {
    for kind in KINDS {
        let scratch = Scratch::new();
        scratch.url_list(&[
            (Good, SIZE),
            (NotFound, 1),
            (DownOnce, SIZE),
            (Good, 0),
            (Good, 3 << 20),
        ]);
        ingest(&scratch, &[&["urls.csv"], kind].concat()).await;
        assert_eq!(report(&scratch, &["retry"], 0).await["filled"], 1);
        let mut rows =
            arrow_rows(&bytes_of(scratch.command(&["scan", "--output-format", "arrow"])).await);
        rows.sort_by_key(id_of);
        assert_eq!((&rows[1]["blob"], &rows[2]["blob"]), (&Cell::Null, &Cell::body(2, SIZE)));
        assert_eq!(rows, scratch.rows_by_id().await);
        assert_eq!(holds(&scratch), 0);
    }
}

#[tokio::test]
async fn a_shuffle_is_one_order_in_memory_and_on_disk_and_after_a_compaction() {
    for kind in KINDS {
        let scratch = mixed(200, kind).await;
        let scan = || Scan::new(scratch.table());
        let (plain, order) = (ids(scan()).await, ids(scan().shuffle(1)).await);
        assert_eq!(sorted(order.clone()), Vec::from_iter(0..200));
        assert!(order != plain && order != ids(scan().shuffle(2)).await);
        let eighth = |id: &usize| plain.iter().position(|it| it == id).unwrap() / 25;
        assert!(order[..30].iter().map(eighth).collect::<BTreeSet<_>>().len() > 5);

        assert_eq!(ids(scan().shuffle(1).memory(1).spill_dir(scratch.path("spill"))).await, order);
        let no_room = all_rows(scan().shuffle(1).memory(1).spill_dir(scratch.path("none"))).await;
        assert!(no_room.unwrap_err().to_string().contains("Scan::spill_dir"));
        scratch.run(&["compact", "--blobs"], 0).await;
        let mut shares = Vec::new();
        for index in 0..3 {
            shares.push(ids(scan().shuffle(1).limit(100).shard(index, 3)).await);
        }
        assert_eq!((shares.concat(), shares[2].len()), (order[..100].to_vec(), 33));

        let blocks = ids(scan().shuffle(1).shuffle_block(8)).await;
        let at = |id: &usize| plain.iter().position(|it| it == id).unwrap();
        assert!(blocks.chunks(8).all(|run| (at(&run[0]) + 7) % 200 == at(&run[7])));
        assert!(blocks != plain && sorted(blocks) == sorted(plain));
    }
}

#[tokio::test]
async fn a_condition_takes_row_ids_and_the_lengths_of_blobs() {
    let scratch = Scratch::new();
    scratch.url_list(&[(Good, 10), (Good, 20), (NotFound, 1), (Good, 40)]);
    ingest(&scratch, &["urls.csv"]).await;
    let chosen = async |condition: &str| {
        let scan = Scan::new(scratch.table()).select(["_row_id", "ID"]);
        all_rows(scan.filter(condition.parse().unwrap())).await
    };
    let even = chosen("_ROW_ID % 2 = 0").await.unwrap();
    assert_eq!(Vec::from_iter(even.iter().map(|row| row["_ROW_ID"].text())), ["0", "2"]);
    // No byte is read for it.
    for file in scratch.files(".blob") {
        let mut bytes = fs::read(&file).unwrap();
        let at = 6.min(bytes.len() - 1);
        bytes[at] ^= u8::from(bytes.len() > 20);
        fs::write(file, bytes).unwrap();
    }
    let large = chosen("length(blob) * 2 > 30 OR blob IS NULL").await.unwrap();
    assert_eq!(sorted(large.iter().map(id_of).collect()), [1, 2, 3]);
    assert!(chosen("blob > 5").await.unwrap_err().to_string().contains("cannot compare"));
    assert!(scratch.run(&["scan", "--where", "nope = 1"], 2).await.1.contains("_ROW_ID"));
    assert_eq!(holds(&scratch), 0);
}

#[tokio::test]
async fn damage_is_an_error_that_also_fails_the_reader_of_the_stream() {
    for kind in KINDS {
        let scratch = mixed(5, kind).await;
        let file = scratch
            .files(".blob")
            .into_iter()
            .max_by_key(|it| it.metadata().unwrap().len())
            .unwrap();
        let mut bytes = fs::read(&file).unwrap();
        bytes[50] ^= 1;
        fs::write(&file, bytes).unwrap();
        let output = scratch.command(&["scan", "--output-format", "arrow"]).output().unwrap();
        let log = String::from_utf8_lossy(&output.stderr);
        assert!(
            log.contains("CRC") && log.contains(file.file_name().unwrap().to_str().unwrap()),
            "{log}"
        );
        assert!(
            StreamReader::try_new(&output.stdout[..], None).unwrap().any(|batch| batch.is_err())
        );
        assert_eq!((output.status.code(), holds(&scratch)), (Some(1), 0));
    }
}

#[tokio::test]
async fn an_old_snapshot_or_tag_is_read_without_what_was_erased_since() {
    for kind in KINDS {
        let scratch = mixed(20, kind).await;
        let scan = || Scan::new(scratch.table());
        let order = ids(scan().shuffle(3)).await;
        copy_snapshot(&scratch, 1, "tag/tag-v1");
        ingest_rows(&scratch, &[(20, "20")], kind).await;
        erase(&scratch, "id", "4\n", &[], 0).await;
        let left: Vec<_> = order.into_iter().filter(|id| *id != 4).collect();
        assert_eq!(ids(scan().snapshot(1).shuffle(3)).await, left);
        assert_eq!(sorted(ids(scan().snapshot(1)).await), sorted(left.clone()));
        let now = all_rows(scan().filter("id = 4".parse().unwrap())).await.unwrap();
        assert!(now[0]["blob"] == Cell::Null && now[0]["blob_error"].text().starts_with("erased"));

        scratch.run(&EXPIRE, 0).await;
        assert_eq!(ids(scan().tag("v1").shuffle(3)).await, left);
        assert!(scratch.run(&["scan", "--snapshot", "1"], 1).await.1.contains("expired"));
        assert!(scratch.run(&["scan", "--tag", "v2"], 1).await.1.contains("v1"));
    }
}

#[tokio::test]
async fn expiry_waits_for_a_stalled_scan_until_a_signal_or_its_reader_ends_it() {
    let scratch = Scratch::new();
    scratch.url_list(&[(Good, 1 << 20); 3]);
    ingest(&scratch, &["urls.csv"]).await;
    for (signal, code) in [(Some(Signal::TERM), 143), (None, 0)] {
        let mut scan = scratch.command(&["scan", "--output-format", "jsonl"]).spawn().unwrap();
        let mut out = scan.stdout.take().unwrap();
        out.read_exact(&mut [0]).unwrap();
        ingest_rows(&scratch, &[(code as usize, "new")], &[]).await;
        assert_eq!(report(&scratch, &EXPIRE, 0).await["held_by"][0]["kind"], "reader");
        match signal {
            Some(signal) => kill_process(Pid::from_child(&scan), signal).unwrap(),
            None => drop(out),
        }
        assert_eq!((finish(scan, code).await.1.as_str(), holds(&scratch)), ("", 0));
    }
}

#[tokio::test]
async fn a_row_past_the_memory_is_refused_and_get_streams_it() {
    let scratch = Scratch::new();
    scratch.url_list(&[(Good, 5 << 20), (NotFound, 1)]);
    ingest(&scratch, &["urls.csv"]).await;
    scratch.run(&["export", "out", "--format", "webdataset"], 0).await;
    let (_, log) = scratch.run(&["scan", "--output-format", "jsonl", "--memory", "16MiB"], 1).await;
    assert!(log.contains("5.0 MiB") && log.contains("--memory"), "{log}");
    for place in ["--warehouse warehouse --table t", "out"] {
        let get = |value| format!("get {place} --column id --value {value}");
        assert_eq!(Cell::Bytes(bytes_of(bare(&scratch, &get("0"))).await), Cell::body(0, 5 << 20));
        assert!(run(&scratch, &get("0'--"), 1).await.contains("no row matches"));
    }
    assert!(
        scratch.run(&["get", "--column", "id", "--value", "1"], 1).await.1.contains("not_found")
    );
    assert_eq!(holds(&scratch), 0);
}

#[tokio::test(flavor = "multi_thread")]
async fn as_a_source_it_resumes_at_the_same_row_of_the_same_version() {
    let cases = [
        (KINDS[0], false, None),
        (KINDS[1], false, None),
        (KINDS[0], false, Some(5)),
        (KINDS[0], true, None),
    ];
    for (kind, is_folder, seed) in cases {
        let scratch = mixed(60, kind).await;
        let export = ["export", "out", "--format", "parquet", "--shard-samples", "9", "--limit"];
        scratch.run(&[&export[..], &["45"]].concat(), 0).await;
        let scan = |seed: Option<u64>| {
            let dataset = if is_folder {
                Dataset::folder(scratch.path("out"))
            } else {
                scratch.table().into()
            };
            seed.into_iter()
                .fold(Scan::new(dataset).filter("id % 7 > 0".parse().unwrap()), Scan::shuffle)
        };
        let (whole, seen) = (ids(scan(seed)).await, Arc::new(Mutex::new(Vec::new())));
        let job_of = async |scan: Scan| {
            let (job, seen) = (scratch.job().build(), seen.clone());
            job.source("rows", scan).for_each(move |rows| {
                seen.lock().unwrap().extend(rows_of(&rows).iter().map(id_of))
            });
            scratch.wait(job.start().await?).await
        };
        job_of(scan(seed).limit(13)).await.unwrap();
        assert_eq!(*seen.lock().unwrap(), whole[..13]);
        ingest_rows(&scratch, &[(60, "60")], kind).await;
        scratch.run(&[&export[..], &["99"]].concat(), 0).await;
        scratch.run(&["compact", "--blobs"], 0).await;
        scratch.run(&EXPIRE, 0).await;
        assert!(job_of(scan(Some(6))).await.unwrap_err().to_string().contains("other rows"));
        job_of(scan(seed).limit(30)).await.unwrap();
        job_of(scan(seed)).await.unwrap();
        assert_eq!((&*seen.lock().unwrap(), holds(&scratch)), (&whole, 0));
    }
}

#[tokio::test]
#[ignore = "needs an S3 server"]
async fn a_bucket_gives_the_same_rows_and_a_block_takes_one_request() {
    let (scratch, folder) = (mixed(0, &[]).await, Folder::new());
    scratch.url_list(&[(Good, 40_000); 64]);
    let words = |text: &'static str| text.split(' ').collect::<Vec<_>>();
    bytes_of(folder.command(&scratch, &words("ingest urls.csv"))).await;
    let scan = "scan --output-format arrow --shuffle 1 --shuffle-block 16";
    let rows = arrow_rows(&bytes_of(folder.command(&scratch, &words(scan))).await);
    assert!(
        rows.len() == 64 && rows.iter().all(|row| row["blob"] == Cell::body(id_of(row), 40_000))
    );
    assert!(
        run(&scratch, &format!("tables --warehouse {}", folder.url("warehouse")), 0)
            .await
            .contains("default.t  64")
    );
    for format in ["webdataset", "parquet", "files"] {
        let (url, requests) = (folder.url(format), Arc::new(Mutex::new(0)));
        bytes_of(folder.command(&scratch, &["export", &url, "--format", format])).await;
        let counted = requests.clone();
        let relay = folder.relay(move |head| {
            *counted.lock().unwrap() += u32::from(head.starts_with("GET") && head.contains(".tar"));
            crate::s3::store::Relay::Pass
        });
        let mut command = bare(&scratch, &format!("{scan} {url}"));
        command.env("AWS_ENDPOINT_URL", relay);
        assert!(arrow_rows(&bytes_of(command).await) == rows, "{format}");
        assert!(*requests.lock().unwrap() <= 8);
        assert!(run(&scratch, &format!("verify {url}"), 0).await.contains("intact"));
    }
}
