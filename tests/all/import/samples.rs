//! Shards as others' tools need them.

use std::sync::Arc;

use blobflow::arrow::array::{ArrayRef, Float64Array, Int64Array};
use parquet::arrow::arrow_reader::ParquetRecordBatchReaderBuilder;
use serde_json::json;

use super::*;
use crate::defaults::site::Site;
use crate::download::{files_of, names_in};
use crate::support::{batch, text};

#[tokio::test]
async fn sizes_json_counts_the_samples_of_each_tar_and_no_dead_link() {
    let scratch = crate::scan::mixed(30, &[]).await;
    for shard in 0..2 {
        summary(
            &scratch,
            &format!("download urls.csv --output out --shard-samples 7 --shard {shard}/2"),
        )
        .await;
    }
    let out = scratch.path("out");
    let count = |name: String| {
        let samples = files_of(&out.join(&name)).keys().filter(|it| it.ends_with(".json")).count();
        (name, samples)
    };
    let sizes: Value = serde_json::from_slice(&fs::read(out.join("sizes.json")).unwrap()).unwrap();
    assert_eq!(sizes, names_in(&out, ".tar").into_iter().map(count).collect::<Value>());
}

#[tokio::test]
async fn a_samples_json_keeps_the_lists_names_and_plain_numbers() {
    let (scratch, site) = (Scratch::new(), Site::start());
    let list = batch([
        ("URL", text([site.url("a.jpg")])),
        ("id", Arc::new(Float64Array::from(vec![1581282014565.0]))),
    ]);
    scratch.write("a.parquet", parquet(&list));
    summary(&scratch, "download a.parquet --output out").await;
    let json = String::from_utf8(
        files_of(&scratch.path("out/shard-000000.tar"))["000000000.json"].clone(),
    )
    .unwrap();
    assert!(json.contains("\"URL\":") && json.contains("\"id\":1581282014565.0"), "{json}");
}

#[tokio::test]
async fn samples_with_uneven_files_get_a_warning_that_names_parquet() {
    let (scratch, site) = (Scratch::new(), Site::start());
    let url = site.url("a.jpg");
    for (out, second, is_uneven) in [("even", 1, false), ("uneven", 3, true)] {
        scratch.write(
            "a.jsonl",
            format!("{}\n{}\n", json!({"url": [url]}), json!({"url": vec![&url; second]})),
        );
        let said = run(&scratch, &format!("download a.jsonl --output {out}"), 0).await;
        assert_eq!(said.contains("datasets") && said.contains("Parquet"), is_uneven, "{said}");
    }
}

#[tokio::test]
async fn an_extension_and_a_feature_agree_with_the_served_type() {
    let mp4 = "\0\0\0\x18ftypisom\0\0\0\0isomiso2";
    for (served, content, extension, feature) in [
        ("image/svg+xml", "<?xml version=\"1.0\"?>\n<svg/>", "svg", None),
        ("audio/mp4", mp4, "m4a", Some("Audio")),
        ("video/mp4", mp4, "mp4", Some("Video")),
        ("image/jpeg", "%PDF-1.4", "pdf", Some("Pdf")),
    ] {
        let scratch = Scratch::new();
        let site = Site::with_rule(move |_| {
            Some((200, format!("Content-Type: {served}\r\n"), content.into()))
        });
        scratch.write("a.txt", site.url("a"));
        summary(&scratch, "download a.txt --output out --output-format parquet").await;
        let shard = scratch.path("out/shard-000000.parquet");
        assert_eq!(
            Vec::from_iter(files_of(&shard).into_keys()),
            [format!("000000000.{extension}")]
        );
        let file =
            ParquetRecordBatchReaderBuilder::try_new(fs::File::open(shard).unwrap()).unwrap();
        let declared: Value = file
            .schema()
            .metadata()
            .get("huggingface")
            .map_or(Value::Null, |it| it.parse().unwrap());
        assert_eq!(declared["info"]["features"]["blob"]["_type"].as_str(), feature, "{declared}");
    }
}

#[tokio::test]
async fn a_later_list_cannot_bring_a_value_that_the_folders_type_would_change() {
    let scratch = Scratch::new();
    let scores: [ArrayRef; 2] =
        [Arc::new(Int64Array::from(vec![1])), Arc::new(Float64Array::from(vec![0.9]))];
    for (nth, score) in scores.into_iter().enumerate() {
        scratch.write(
            &format!("{nth}.parquet"),
            parquet(&batch([("url", text(["data:,a"])), ("score", score)])),
        );
        let said =
            run(&scratch, &format!("download {nth}.parquet --output out"), 2 * nth as i32).await;
        assert_eq!(said.contains("score"), nth == 1, "{said}");
    }
    assert_eq!(folder(&scratch, "out", "score").await, ["1"]);
}
