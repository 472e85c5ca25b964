//! The threads, memory and requests that upkeep takes.

use std::fs;
use std::process::{Command, Stdio};
use std::time::Duration;

use blobflow::prelude::*;
use blobflow::testing::Behaviour::Ok as Good;
use blobflow::testing::Origin;
use blobflow::upkeep::{Compact, Expire};
use parquet::file::reader::{FileReader, SerializedFileReader};

use super::forgetful;
use crate::compact::{Writer, live, urls};
use crate::retry::ingest;
use crate::s3::mock::{Act, Mock, log_of};
use crate::support::{Cell, Scratch, batch, files_in, finish, in_time, text};

const ERASE: [&str; 5] = ["erase", "--column", "id", "--values", "ids.txt"];

async fn commit_each(scratch: &Scratch, sink: BlobSink, all: impl Iterator<Item = RecordBatch>) {
    let mut writer = Writer::start(scratch, sink).await;
    for rows in all {
        writer.commit(rows).await;
    }
    writer.finish(scratch).await;
}

/// Each thread that a burst of reads adds to a job's pool stays, and keeps a heap.
#[test]
fn upkeep_reads_without_the_callers_blocking_threads() {
    let (scratch, mut builder) = (Scratch::new(), tokio::runtime::Builder::new_multi_thread());
    let commits = (0..12).map(|nth| urls(&scratch, nth * 4..nth * 4 + 4));
    let fill = commit_each(&scratch, forgetful(scratch.sink()), commits);
    builder.enable_all().build().unwrap().block_on(fill);

    builder.max_blocking_threads(1).build().unwrap().block_on(in_time(async {
        let (release, wait) = std::sync::mpsc::channel::<()>();
        tokio::task::spawn_blocking(move || wait.recv());
        let compact = Compact::new(scratch.table()).blobs(true);
        assert_eq!(compact.clone().dry_run(true).run(|_, _| {}).await.unwrap().files_merged, 24);
        let expire = Expire::new(scratch.table()).dry_run(true);
        assert_eq!(expire.run(|_, _| {}).await.unwrap().snapshots, 10);
        drop(release);
        assert_eq!(compact.run(|_, _| {}).await.unwrap().files_written, 2);
    }));
}

/// The most MiB of its own, without its code, that the command is seen to hold.
async fn peak(scratch: &Scratch, arguments: &[&str]) -> u64 {
    let mut command = scratch.command(arguments);
    // Neither the cores nor the speed of the machine must count.
    command.envs([("TOKIO_WORKER_THREADS", "2"), ("MIMALLOC_PURGE_DELAY", "0")]);
    let child = command.spawn().unwrap();
    let (status, mut kib) = (format!("/proc/{}/status", child.id()), 0);
    let watch = async {
        loop {
            let status = fs::read_to_string(&status).unwrap_or_default();
            // Until its `exec` is done, the child shows this process's memory, under another name.
            let own = status.strip_prefix("Name:\tblobflow\n").unwrap_or_default();
            let line = own.lines().find_map(|line| line.strip_prefix("RssAnon:"));
            kib = kib.max(line.map_or(0, |it| it.trim_end_matches("kB").trim().parse().unwrap()));
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
    };
    tokio::select! { _ = finish(child, 0) => {}, () = watch => {} }
    assert!(kib > 0);
    kib >> 10
}

#[tokio::test(flavor = "multi_thread")]
async fn memory_does_not_follow_the_columns() {
    let (scratch, columns) = (Scratch::new(), 1000);
    let line = |id: usize| {
        let url = scratch.origin.url(Good, 9, &id.to_string());
        format!("{id},{},{url}{}\n", id % 8, format!(",v{id}").repeat(columns))
    };
    let names: String = (0..columns).map(|n| format!(",c{n}")).collect();
    scratch
        .write("a.csv", format!("id,day,url{names}\n{}", (0..160).map(line).collect::<String>()));
    scratch.write("ids.txt", "0\n1\n2\n3\n4\n5\n6\n7\n");
    let ingest = ["ingest", "a.csv", "--partition-by", "day", "--parallelism", "8"];
    let peaks = [peak(&scratch, &ingest).await, peak(&scratch, &ERASE).await];
    assert!(peaks.iter().all(|mib| *mib < 100), "{peaks:?}");
    let rows = scratch.rows_by_id().await;
    assert_eq!((rows.len(), rows[7]["c999"].text(), &rows[7]["blob"]), (160, "v7", &Cell::Null));
    // Every plan holds each file's statistics.
    let files = live(&scratch, ".parquet").await;
    assert!(files.iter().all(|file| file.value_stats.null_counts().len() == 128));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_compaction_opens_few_wide_files_at_once() {
    for key in [None, Some("id")] {
        let scratch = Scratch::new();
        let wide = |id: usize| {
            let cells = (0..600).map(|n| (format!("c{n}"), text([id])));
            let own = [("id".to_owned(), text([id])), ("url".to_owned(), text([""]))];
            let all = own.into_iter().chain(cells).map(|(name, it)| (name, it, true));
            RecordBatch::try_from_iter_with_nullable(all).unwrap()
        };
        let sink = scratch.sink().primary_key(key).table_option("file.compression", "zstd");
        commit_each(&scratch, sink, (0..8).map(wide)).await;
        let before = scratch.rows_by_id().await;
        let mib = peak(&scratch, &["compact"]).await;
        assert!(mib < 100, "{key:?}: {mib}");
        assert_eq!(live(&scratch, ".parquet").await.len(), 1);
        assert!(scratch.rows_by_id().await == before);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn memory_does_not_follow_the_rows_of_the_files_that_are_rewritten() {
    let (scratch, rows) = (Scratch::new(), 800);
    let part = |nth: usize| {
        let ids = nth * rows..(nth + 1) * rows;
        let notes = text(ids.clone().map(|id| format!("{id:020000}")));
        batch([("id", text(ids)), ("url", text(vec![""; rows])), ("note", notes)])
    };
    let sink = scratch.sink().table_option("file.compression", "none");
    commit_each(&scratch, sink, (0..6).map(part)).await;
    scratch.write("ids.txt", (0..6).map(|nth| format!("{}\n", nth * rows)).collect::<String>());
    let peaks = [peak(&scratch, &ERASE).await, peak(&scratch, &["compact"]).await];
    assert!(peaks.iter().all(|mib| *mib < 160), "{peaks:?}");

    let [file] = &live(&scratch, ".parquet").await[..] else { panic!("not one file") };
    let opened = fs::File::open(scratch.in_table("bucket-0").join(&file.file_name)).unwrap();
    let reader = SerializedFileReader::new(opened).unwrap();
    assert!(reader.metadata().row_groups().iter().all(|it| it.total_byte_size() < 16 << 20));
    assert_eq!(file.row_count as usize, 6 * rows);
}

#[tokio::test(flavor = "multi_thread")]
async fn records_are_read_in_few_requests_however_they_interleave() {
    let (scratch, mock) = (Scratch::new(), Mock::start(|_| Act::Serve));
    commit_each(&scratch, scratch.sink(), [urls(&scratch, 0..600)].into_iter()).await;
    scratch.run(&["retry"], 0).await;
    let mut expected = scratch.column("blob").await;
    for file in files_in(scratch.path("warehouse")) {
        let key = file.strip_prefix(scratch.path("")).unwrap().display();
        mock.put(&format!("lake/{key}"), &fs::read(&file).unwrap());
    }
    let reads_of = async |arguments: &[&str]| {
        let reads = || mock.requests(|it| it.method != "PUT" && it.path.ends_with(".blob")).len();
        let (before, like) = (reads(), mock.ingest(&scratch, &[]));
        let mut command = Command::new(like.get_program());
        command.args(arguments).args(like.get_args().skip(2)).current_dir(scratch.path(""));
        command.env_clear().envs(like.get_envs().filter_map(|(name, it)| Some((name, it?))));
        log_of(command.stdout(Stdio::null()).stderr(Stdio::piped()), 0).await;
        reads() - before
    };
    let compacting = reads_of(&["compact", "--blobs"]).await;
    // A third of the other rows have a body of the same size, which might be a copy.
    scratch.write("ids.txt", "2\n");
    let erasing = reads_of(&ERASE).await;
    assert!(compacting <= 4 && erasing <= 30, "{compacting}, {erasing}");
    mock.download(&scratch);
    expected[2] = Cell::Null;
    assert_eq!(scratch.column("blob").await, expected);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_record_with_a_wrong_crc_is_named_and_never_copied() {
    for (flags, size) in [(&[][..], 300), (&[], 7 << 20), (&["--primary-key", "id"], 300)] {
        let scratch = Scratch::new();
        let row = |id| format!("{id},{}\n", scratch.origin.url(Good, size, id));
        let add = async |name, rows: String| {
            scratch.write(name, format!("id,url\n{rows}"));
            ingest(&scratch, &[&[name, "--parallelism", "1"], flags].concat()).await;
        };
        add("a.csv", row("0") + &row("1")).await;
        let damaged = scratch.files(".blob").remove(0);
        add("b.csv", row("2")).await;
        let (whole, files) = (fs::read(&damaged).unwrap(), live(&scratch, "").await);
        let start = Origin::body("1", 32);
        let mut bytes = whole.clone();
        bytes[whole.windows(32).position(|it| it == start).unwrap() + size as usize - 1] ^= 1;
        fs::write(&damaged, bytes).unwrap();

        scratch.write("ids.txt", "0\n");
        for arguments in [&["compact", "--blobs"][..], &ERASE] {
            let (_, error) = scratch.run(arguments, 1).await;
            let name = damaged.file_name().unwrap().to_str().unwrap();
            assert!(error.contains(name) && error.contains("CRC is wrong"), "{error}");
            assert_eq!(live(&scratch, "").await, files);
        }
        fs::write(&damaged, whole).unwrap();
        scratch.run(&["compact", "--blobs"], 0).await;
        assert_eq!(scratch.column("blob").await, [0, 1, 2].map(|id| Cell::body(id, size)));
    }
}
