//! Tables with no BLOB column.

use blobflow::prelude::*;
use serde_json::{Value, json};

use crate::support::{Cell, Scratch, batch, python, text};

type Kind = fn(BlobSink) -> BlobSink;

/// Each kind of table, and whether it keeps only a key's last row.
const KINDS: [(Kind, bool); 3] = [
    (|sink| sink, false),
    (|sink| sink.partition_by(["day"]), false),
    (|sink| sink.primary_key(["id"]), true),
];

/// Writes the ids below 20, and in a second run 19 again. Gives each row's id and note.
async fn fill(scratch: &Scratch, (kind, has_key): (Kind, bool)) -> Vec<(String, String)> {
    let rows = |ids: std::ops::Range<u64>, note| {
        let (days, notes) = (text(ids.clone().map(|id| id % 2)), text(ids.clone().map(|_| note)));
        batch([("id", text(ids)), ("day", days), ("note", notes)])
    };
    let batches = [rows(0..20, "first"), rows(19..20, "second")];
    scratch.ingest(&batches[..1], kind(scratch.sink())).await.unwrap();
    scratch.ingest(&batches, kind(scratch.sink())).await.unwrap();
    let first = (0..if has_key { 19 } else { 20 }).map(|id| (id.to_string(), "first".into()));
    sorted(first.chain([("19".into(), "second".into())]))
}

fn sorted(rows: impl Iterator<Item = (String, String)>) -> Vec<(String, String)> {
    let mut rows = Vec::from_iter(rows);
    rows.sort();
    rows
}

#[tokio::test(flavor = "multi_thread")]
async fn a_sink_with_no_blob_column_writes_only_parquet() {
    for kind in KINDS {
        let scratch = Scratch::new();
        let expected = fill(&scratch, kind).await;
        let rows = scratch.rows().await;
        let found = rows.iter().map(|row| (row["id"].text().into(), row["note"].text().into()));
        assert_eq!(sorted(found), expected);
        let in_buckets = |it: &std::path::PathBuf| it.to_string_lossy().contains("/bucket-");
        let data_files = scratch.files("").into_iter().filter(in_buckets).count();
        assert_eq!(data_files, scratch.files(".parquet").len());
        scratch.run(&["verify"], 0).await;
        scratch.run(&["status"], 0).await;
    }
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs pypaimon"]
async fn pypaimon_reads_plain_tables() {
    for kind in KINDS {
        let scratch = Scratch::new();
        let expected = fill(&scratch, kind).await;
        let rows: Value = python("read_table.py", [scratch.path("warehouse")]).parse().unwrap();
        let rows = rows.as_array().unwrap();
        assert_eq!(rows[0], json!({"id": "0", "day": "0", "note": "first"}));
        let text = |value: &Value| value.as_str().unwrap().to_owned();
        assert_eq!(sorted(rows.iter().map(|row| (text(&row["id"]), text(&row["note"])))), expected);
    }
}

#[tokio::test]
async fn a_sink_that_fills_no_blob_is_refused_for_a_table_of_blobs() {
    let scratch = Scratch::new();
    let first = batch([("id", text([0])), ("blob", text(["bytes"]))]);
    scratch
        .ingest(std::slice::from_ref(&first), scratch.sink().inline("blob", "blob"))
        .await
        .unwrap();
    let batches = [first, batch([("id", text([1]))])];
    let error = scratch.ingest(&batches, scratch.sink()).await.unwrap_err().to_string();
    assert!(error.contains("BLOB column `blob`") && error.contains("`BlobSink::fetch`"), "{error}");
    assert_eq!(scratch.column("blob").await, [Cell::Bytes(b"bytes".into())]);
}
