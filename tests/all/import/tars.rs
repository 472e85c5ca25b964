//! Tars and Parquet files that hold the bytes.

use std::io::Write;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use blobflow::arrow::array::{ArrayRef, BinaryArray, StringArray, StructArray};

use super::*;
use crate::defaults::site::Site;
use crate::support::{batch, text};

fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut packed = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    packed.write_all(bytes).unwrap();
    packed.finish().unwrap()
}

#[tokio::test]
async fn img2datasets_shards_move_in_with_no_request_and_a_retry_tries_their_failures() {
    let (scratch, site) = (Scratch::new(), Site::start());
    let json =
        format!(r#"{{"url": "{}", "key": "000", "status": "success", "width": 9}}"#, site.url("a"));
    scratch
        .write("old/00000.tar", tar([("000.jpg", "A"), ("000.json", &json), ("000.txt", "a cat")]));
    scratch.write("old/00000_stats.json", r#"{"count": 3}"#);
    let messages =
        StringArray::from(vec![None, Some("HTTP Error 503: Busy"), Some("image too small")]);
    let listed = batch([
        ("url", text(["a", "b", "c"].map(|it| site.url(it)))),
        ("caption", text(["a cat", "a dog", "a fox"])),
        ("key", text(["000", "001", "002"])),
        ("status", text(["success", "failed_to_download", "failed_to_resize"])),
        ("error_message", Arc::new(messages)),
    ]);
    scratch.write("old/00000.parquet", parquet(&listed));

    for added in [3, 0] {
        assert_eq!(ingest(&scratch, "old --format webdataset").await, added);
    }
    let columns = "key blob blob_error txt width";
    assert_eq!(
        table(&scratch, columns).await,
        ["000|A|-|a cat|9", "001|-|http_5xx|a dog|-", "002|-|too_small|a fox|-"]
    );
    let download = "download old --format webdataset --output out";
    assert_eq!((&summary(&scratch, download).await["samples"], site.saw("")), (&1.into(), 0));

    run(&scratch, "retry --warehouse warehouse --table t", 0).await;
    assert_eq!(table(&scratch, "key blob").await, ["000|A", "001|body of b", "002|-"]);
    summary(&scratch, &format!("{download} --retry-failed")).await;
    assert_eq!(folder(&scratch, "out", "key blob").await, ["000|A", "001|body of b"]);
    assert_eq!(site.saw(""), 2);
}

#[tokio::test]
async fn a_downloads_own_shards_become_the_same_rows() {
    let (scratch, site) = (Scratch::new(), Site::start());
    site.kill("b.jpg");
    scratch
        .write("urls.csv", format!("id,url\n007,{}\n8,{}\n", site.url("a.jpg"), site.url("b.jpg")));
    summary(&scratch, "download urls.csv --output out").await;
    ingest(&scratch, "out --format webdataset").await;
    assert_eq!(
        table(&scratch, "id blob blob_error").await,
        ["007|body of a.jpg|-", "8|-|http_4xx"]
    );
    summary(&scratch, "download out --format webdataset --output again").await;
    assert_eq!(folder(&scratch, "again", "id blob").await, ["007|body of a.jpg"]);
    assert_eq!(site.saw(""), 2);
}

#[tokio::test]
async fn each_sample_arrives_once_through_shards_and_kills_in_a_plain_or_a_packed_tar() {
    let body = |n: usize| format!("{n:04}").repeat(if n == 77 { 300_000 } else { 1 });
    let sample = |n| [(format!("d/{n}.jpg"), body(n)), (format!("d/{n}.cls"), n.to_string())];
    let plain = tar((0..3000).flat_map(sample));
    let rows: Vec<_> = (0..3000).map(|n| format!("{}|{n}", body(n))).collect();
    for (name, bytes) in [("a.tar.gz", gzip(&plain)), ("a.tar", plain)] {
        let scratch = Scratch::new();
        scratch.write(name, bytes);
        for shard in 0..2 {
            through_kills(
                &scratch,
                &format!("{INGEST} {name} --shard {shard}/2"),
                &scratch.in_table("snapshot"),
            )
            .await;
        }
        assert!(table(&scratch, "blob cls").await == rows, "{name}");
        through_kills(
            &scratch,
            &format!("download {name} --output out --shard-samples 100"),
            &scratch.path("out"),
        )
        .await;
        assert!(folder(&scratch, "out", "blob cls").await == rows, "{name}");
    }
}

#[tokio::test]
async fn several_media_files_of_a_sample_are_rows_or_the_columns_that_name_them() {
    let scratch = Scratch::new();
    scratch.write("a.tar", tar([("0.jpg", "photo"), ("0.seg.png", "mask"), ("0.txt", "a cat")]));
    ingest(&scratch, "a.tar").await;
    assert_eq!(
        table(&scratch, "path blob txt").await,
        ["0.jpg|photo|a cat", "0.seg.png|mask|a cat"]
    );
    drop_table(&scratch);
    ingest(&scratch, "a.tar --fetch jpg:image --fetch seg.png:mask").await;
    assert_eq!(table(&scratch, "image mask txt").await, ["photo|mask|a cat"]);
    summary(&scratch, "download a.tar --output out --fetch jpg:image --fetch seg.png:mask").await;
    scratch.write("b.tar", tar([("1.jpg", "later"), ("1.seg.png", "mask"), ("1.txt", "a dog")]));
    summary(&scratch, "download b.tar --output out --retry-failed").await;
    assert_eq!(
        folder(&scratch, "out", "image mask txt").await,
        ["later|mask|a dog", "photo|mask|a cat"]
    );
}

#[tokio::test]
async fn a_cut_tar_stops_the_job() {
    let (scratch, whole) = (Scratch::new(), tar([("0.jpg", "A"), ("1.jpg", &"B".repeat(5000))]));
    let packed = gzip(&whole);
    for (name, bytes) in [
        ("a.tar", &whole[..1024]),
        ("b.tar", &whole[..2000]),
        ("d.tgz", &gzip(&whole[..1024])),
        ("c.tar.gz", &packed[..packed.len() - 20]),
    ] {
        scratch.write(name, bytes);
        assert_says(
            &scratch,
            &format!("{name} {NULLS}"),
            1,
            &[name, if name.ends_with(".gz") { "incomplete" } else { "cut short" }],
        )
        .await;
    }
    assert!(scratch.rows().await.is_empty());
}

#[tokio::test]
async fn a_large_file_of_a_tar_on_the_web_is_never_a_dead_link() {
    let (scratch, large) = (Scratch::new(), "L".repeat(2 << 20));
    let (bytes, is_down) = (tar([("0.jpg", &large)]), Arc::new(AtomicBool::new(true)));
    let down = is_down.clone();
    let site = Site::with_rule(move |head| {
        match head.contains("bytes=512-") && down.load(Ordering::Relaxed) {
            true => Some((403, String::new(), Vec::new())),
            false => range_of(&bytes, head),
        }
    });
    let job = format!("{} {NULLS} --public-only", site.url("a.tar"));
    assert_says(&scratch, &job, 1, &["403", "again"]).await;
    is_down.store(false, Ordering::Relaxed);
    ingest(&scratch, &job).await;
    assert!(table(&scratch, "blob").await == [large]);
}

#[tokio::test]
async fn parquet_that_holds_the_bytes_needs_no_request() {
    let scratch = Scratch::new();
    let bytes: ArrayRef = Arc::new(BinaryArray::from(vec![&b"A\0"[..], b"B\0"]));
    let image =
        StructArray::try_from(vec![("bytes", bytes.clone()), ("path", text(["a.jpg", "b.jpg"]))]);
    for (name, image, flags) in
        [("hub", Arc::new(image.unwrap()) as ArrayRef, ""), ("plain", bytes, " --fetch image:blob")]
    {
        scratch.write(
            &format!("{name}.parquet"),
            parquet(&batch([("image", image), ("label", text(0..2))])),
        );
        ingest(&scratch, &format!("{name}.parquet{flags}")).await;
        assert_eq!(table(&scratch, "blob label").await, ["A\0|0", "B\0|1"]);
        summary(&scratch, &format!("download {name}.parquet --output {name}{flags}")).await;
        assert_eq!(folder(&scratch, name, "blob label").await, ["A\0|0", "B\0|1"]);
        drop_table(&scratch);
    }
}
