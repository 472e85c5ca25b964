//! Downloads, exports and reports keep to their memory, whatever the bodies, keys or pixels.

use std::collections::BTreeMap;
use std::fs::File;
use std::process::Command;
use std::sync::Arc;
use std::time::Duration;

use blobflow::arrow::array::builder::{ListBuilder, StringBuilder};
use blobflow::download::Download;
use blobflow::export::{Export, OutputFormat, ShardSink, TarSink};
use blobflow::fetch::{Rejection, Transform, TransformInput, Transformed};
use blobflow::prelude::*;
use blobflow::testing::Behaviour::Ok as Good;
use blobflow::testing::Origin;
use serde_json::{Value, json};

use crate::download::{self, files_of, listed_in};
use crate::support::{Cell, Feed, Scratch, batch, finish, python, text};

/// Runs a command that must succeed. Gives its peak memory in MiB, and its most threads.
async fn watch(mut command: Command) -> [u64; 2] {
    let (mut child, mut most) = (command.spawn().unwrap(), [0; 2]);
    while child.try_wait().unwrap().is_none() {
        let status = std::fs::read_to_string(format!("/proc/{}/status", child.id())).unwrap();
        for (most, name) in most.iter_mut().zip(["VmHWM:", "Threads:"]) {
            let number = status.split(name).nth(1).and_then(|it| it.split_whitespace().next());
            *most = number.map_or(0, |it| it.parse().unwrap()).max(*most);
        }
        tokio::time::sleep(Duration::from_millis(5)).await;
    }
    finish(child, 0).await;
    [most[0] >> 10, most[1]]
}

fn zeros(scratch: &Scratch, name: &str, bytes: u64) -> String {
    File::create(scratch.path(name)).unwrap().set_len(bytes).unwrap();
    scratch.path(name).display().to_string()
}

#[cfg(feature = "image")]
mod pixels {
    use std::io::Write;

    use super::*;

    /// A list of black PNGs of these sizes.
    fn write_list(scratch: &Scratch, sizes: &[(u32, u32)]) {
        let chunk = |named: &[u8]| {
            let [length, crc] = [named.len() as u32 - 4, crc32fast::hash(named)];
            [&length.to_be_bytes(), named, &crc.to_be_bytes()].concat()
        };
        let line = |(id, (width, height)): (usize, &(u32, u32))| {
            let header =
                [b"IHDR", &width.to_be_bytes(), &height.to_be_bytes(), &[8, 0, 0, 0, 0][..]];
            let mut pixels =
                flate2::write::ZlibEncoder::new(b"IDAT".to_vec(), flate2::Compression::fast());
            pixels.write_all(&vec![0; ((width + 1) * height) as usize]).unwrap();
            let chunks =
                [chunk(&header.concat()), chunk(&pixels.finish().unwrap()), chunk(b"IEND")];
            let png = [&b"\x89PNG\r\n\x1a\n"[..], &chunks.concat()].concat();
            format!("{id},{}\n", scratch.write(&format!("{id}.png"), png).display())
        };
        let lines: String = sizes.iter().enumerate().map(line).collect();
        scratch.write("urls.csv", format!("id,url\n{lines}"));
    }

    #[tokio::test]
    async fn an_image_that_cannot_fit_fails_its_row_until_there_is_more_memory() {
        let scratch = Scratch::new();
        write_list(&scratch, &[(8, 8), (1_500_000, 1), (1, 1_500_000)]);
        let list = "urls.csv --allow-files .";
        let thin = format!("{list} --output thin --resize 256 --resize-mode longest");
        for (arguments, samples, nulls) in [
            (format!("{thin} --memory 8MiB"), 1, json!({ "too_large": 2 })),
            (format!("{thin} --retry-failed"), 2, json!({})),
            (
                format!("{list} --output hash --details phash --memory 8MiB"),
                1,
                json!({ "too_large": 2 }),
            ),
            (
                format!("{list} --output huge --resize 12000 --resize-mode pad"),
                0,
                json!({ "too_large": 3 }),
            ),
        ] {
            let done = download::summary(&scratch, &arguments).await;
            assert_eq!(
                (&done["samples"], &done["nulls"]),
                (&samples.into(), &nulls),
                "{arguments}"
            );
        }
        let ingest = format!("ingest {list} --resize 9 --resize-mode pad --memory 8MiB");
        let log = scratch.run(&Vec::from_iter(ingest.split(' ')), 1).await.1;
        assert!(log.contains("raise --memory"), "{log}");
    }

    #[tokio::test]
    async fn an_export_waits_for_more_memory_and_a_report_does_without_the_image() {
        let scratch = Scratch::new();
        write_list(&scratch, &[(8, 8), (1_500_000, 1), (12_000_000, 1)]);
        scratch.run(&["ingest", "urls.csv", "--allow-files", "."], 0).await;
        let export = "export out --resize 9 --resize-mode pad --max-pixels 2000000";
        let export = Vec::from_iter(export.split(' '));
        let log = scratch.run(&[&export[..], &["--memory=8MiB"]].concat(), 1).await.1;
        assert!(log.contains("Raise --memory"), "{log}");
        let enough = log.split_once("budget of ").unwrap().1.split_once('.').unwrap().0;
        let export = [&export[..], &["--memory", enough]].concat();
        let [peak, _] = watch(scratch.command(&export)).await;
        assert!(peak <= 256 + 128, "{peak} MiB");
        let rows = listed_in(&scratch.path("out/__skipped__"));
        assert!(rows.len() == 1 && rows[0]["blob_error"].text().starts_with("too_many_pixels"));
        let [peak, _] = watch(scratch.command(&["report"])).await;
        assert!(peak <= 256 + 128, "{peak} MiB");
    }

    #[tokio::test]
    async fn a_body_that_cannot_fit_is_not_read_back_for_a_transform() {
        let scratch = Scratch::new();
        scratch.write("urls.csv", format!("url\n{}\n", zeros(&scratch, "film", 80 << 20)));
        let arguments = "urls.csv --allow-files . --output out --images --memory 8MiB";
        assert_eq!(
            download::summary(&scratch, arguments).await["nulls"],
            json!({ "too_large": 1 })
        );
    }
}

/// Each thread would keep a heap.
#[tokio::test]
async fn local_files_are_read_and_spilled_on_few_threads() {
    let scratch = Scratch::new();
    let line = zeros(&scratch, "file", 20_000) + "\n";
    scratch.write("urls.csv", format!("url\n{}", line.repeat(3000)));
    let arguments =
        "urls.csv --allow-files . --output out --host-concurrency 2048 --spill-threshold 1";
    let [_, threads] = watch(download::command(&scratch, arguments)).await;
    let cores = std::thread::available_parallelism().unwrap().get() as u64;
    assert!(threads <= 150 + 2 * cores, "{threads} threads");
}

/// Repeats a body this many times.
struct Repeat(usize);

impl Transform for Repeat {
    fn recipe(&self) -> String {
        "repeat".into()
    }

    fn apply(&self, input: &TransformInput) -> Result<Transformed, Rejection> {
        Ok(Transformed::new(input.bytes().repeat(self.0)))
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn outputs_that_outgrow_the_budget_spill() {
    let (scratch, mut urls) = (Scratch::new(), ListBuilder::new(StringBuilder::new()));
    urls.append_value((0..40).map(|name| Some(scratch.origin.url(Good, 100, &name.to_string()))));
    let feed = Feed::of(&[batch([("id", text([7])), ("url", Arc::new(urls.finish()))])]);
    let bodies =
        |times| (0..40).map(move |name| Origin::body(&name.to_string(), 100).repeat(times));
    // Half of the budget is the transform's, and the other half holds 10 outputs.
    let sink = scratch.sink().fetcher(scratch.fetcher().memory(2 << 20).build().unwrap());
    let job =
        scratch.start(&feed, sink.fetch("url", "blob").transform("blob", Repeat(1000)), 1).await;
    let spills = job.metrics().counter("sink.fetch.spills");
    scratch.wait(job).await.unwrap();
    assert!(spills.get() >= 30, "{} spills", spills.get());
    assert!(scratch.column("blob").await == [Cell::List(bodies(1000).map(Cell::Bytes).collect())]);

    let job = Job::builder(scratch.path("exporter")).spill_root(scratch.path("spill")).build();
    let export = Export::new(scratch.table()).transform("blob", Repeat(2)).memory(4 << 20);
    export.source("input", &job).await.unwrap().sink("sink", TarSink::new(scratch.path("out")));
    let job = job.start().await.unwrap();
    let spills = job.metrics().counter("input.fetch.spills");
    scratch.wait(job).await.unwrap();
    assert!(spills.get() >= 30, "{} spills", spills.get());
    let files = files_of(&scratch.path("out/shard-000000.tar"));
    assert!(
        bodies(2000).enumerate().all(|(n, it)| files[&format!("000000000.blob.{n}.bin")] == it)
    );
}

#[tokio::test]
async fn large_bodies_pass_through_parquet_outside_memory() {
    let scratch = Scratch::new();
    scratch.write("urls.csv", format!("url\n{}\n", zeros(&scratch, "film", 100 << 20)));
    scratch.run(&["ingest", "urls.csv", "--allow-files", "."], 0).await;
    let arguments = "urls.csv --allow-files . --output d --output-format parquet --memory 32MiB";
    let export = scratch.command(&["export", "e", "--format", "parquet"]);
    let commands = [("d", download::command(&scratch, arguments)), ("e", export)];
    for (out, command) in commands {
        let [peak, _] = watch(command).await;
        assert!(peak <= 32 + 128, "{peak} MiB");
        let files = files_of(&scratch.path(out).join("shard-000000.parquet"));
        assert!(files["000000000.bin"] == vec![0; 100 << 20]);
    }
}

/// Downloads rows of small and large bodies, in a scalar and an ARRAY column. Gives the bodies by name.
async fn download_mixed_rows(scratch: &Scratch) -> BTreeMap<String, Vec<u8>> {
    let (small, large, mut files) = (1000, 5 << 20, BTreeMap::new());
    let rows: [(Option<usize>, &[usize]); 7] = [
        (Some(large), &[]),
        (Some(small), &[small, 1]),
        (Some(small), &[small, 0, large, small]),
        (None, &[large]),
        (Some(large), &[small; 130]),
        (Some(small), &[]),
        (Some(3 << 20), &[3 << 20]),
    ];
    let mut file = |name: String, size: usize| {
        let bytes = Vec::from_iter(name.bytes().cycle().take(20)).repeat(size / 20 + 1);
        files.insert(name.clone(), bytes[..size].to_vec());
        scratch.write(&name, &bytes[..size])
    };
    let line = |(id, (one, many)): (usize, (Option<usize>, &[usize]))| {
        let one = one.map(|size| file(format!("{id}.one.bin"), size));
        let many =
            many.iter().enumerate().map(|(n, size)| file(format!("{id}.many.{n}.bin"), *size));
        json!({ "id": id, "a": one, "b": Vec::from_iter(many) }).to_string() + "\n"
    };
    scratch.write("urls.jsonl", rows.into_iter().enumerate().map(line).collect::<String>());
    let arguments = "urls.jsonl --allow-files . --fetch a:one --fetch b:many --key id";
    download::run(scratch, &format!("{arguments} --output out --output-format parquet"), 0).await;
    files
}

#[tokio::test]
async fn large_and_small_rows_share_a_parquet_shard() {
    let scratch = Scratch::new();
    let wanted = download_mixed_rows(&scratch).await;
    assert!(files_of(&scratch.path("out/shard-000000.parquet")) == wanted);
    scratch.assert_no_spill();
}

#[tokio::test]
#[ignore = "needs pypaimon"]
async fn pyarrow_reads_large_and_small_rows() {
    let scratch = Scratch::new();
    let wanted = download_mixed_rows(&scratch).await;
    let wanted = wanted.iter().map(|(name, bytes)| (name.clone(), crc32fast::hash(bytes).into()));
    let found = python("parquet_checksums.py", [scratch.path("out/shard-000000.parquet")]);
    assert_eq!(serde_json::from_str::<Value>(&found).unwrap(), Value::Object(wanted.collect()));
}

/// Turns each body of one byte into the same large bytes.
struct Inflate(Transformed);

impl Transform for Inflate {
    fn recipe(&self) -> String {
        "inflate".into()
    }

    fn apply(&self, input: &TransformInput) -> Result<Transformed, Rejection> {
        Ok(if input.bytes().len() == 1 { self.0.clone() } else { Transformed::same() })
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_row_that_parquet_cannot_hold_is_skipped_with_a_reason() {
    let scratch = Scratch::new();
    let [film, note] = [1, 9].map(|size| scratch.origin.url(Good, size, "a"));
    let rows = [json!({ "id": "a", "url": vec![film; 65] }), json!({ "id": "b", "url": [note] })];
    let list = Files::new(scratch.write("urls.jsonl", format!("{}\n{}\n", rows[0], rows[1])));
    let fetcher = scratch.fetcher().memory(8 << 30).build().unwrap();
    let sink = ShardSink::new(scratch.path("out")).format(OutputFormat::Parquet);
    let inflate = Inflate(Transformed::new(vec![0; 32 << 20]));
    let download = Download::new(list, fetcher, sink).key("id").transform("blob", inflate);
    scratch.wait(download.start(scratch.job().build()).await.unwrap()).await.unwrap();
    let files = files_of(&scratch.path("out/shard-000000.parquet"));
    assert_eq!(Vec::from_iter(files.keys()), ["b.blob.0.bin"]);
    let rows = listed_in(&scratch.path("out/__index__"));
    let film = rows.iter().find(|row| row["id"].text() == "a").unwrap();
    assert!(film["blob_error"].text().starts_with("too_large: a Parquet row"), "{film:?}");
}

#[tokio::test]
async fn keys_beyond_the_memory_are_checked_in_the_spill_directory() {
    let (scratch, ids) = (Scratch::new(), || (0..6000).chain([17]));
    let lines: String = ids().map(|id| format!("{id},\n")).collect();
    scratch.write("urls.csv", format!("id,url\n{lines}"));
    let rows = batch([("id", text(ids())), ("blob", text(ids()))]);
    let job = scratch.start(&Feed::of(&[rows]), scratch.sink().inline("blob", "blob"), 1).await;
    scratch.wait(job).await.unwrap();
    let flags = ["--key", "id", "--memory", "64KiB"];
    let download = download::command(&scratch, &format!("urls.csv --output d {}", flags.join(" ")));
    for inner in [download, scratch.command(&[&["export", "e"], &flags[..]].concat())] {
        for (blocks, words) in
            [("32", "cannot keep values in the spill"), ("unlimited", "\"17\" twice")]
        {
            let mut shell = Command::new("sh");
            shell.args(["-c", &format!("trap '' XFSZ; ulimit -f {blocks}; exec \"$@\""), "sh"]);
            shell.arg(inner.get_program()).args(inner.get_args()).args(["--spill-dir", "spill"]);
            let output = shell.current_dir(scratch.path("")).output().unwrap();
            let log = String::from_utf8_lossy(&output.stderr);
            assert!(!output.status.success() && log.contains(words), "{log}");
            scratch.assert_no_spill();
        }
    }
}
