//! Tables and BLOB files go both ways between blobflow and pypaimon.

use std::fs::File;

use blobflow::blob::{BlobFileReader, BlobValue, Layout};
use blobflow::testing::Behaviour::{NotFound, Ok as Good};
use blobflow::testing::Origin;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use crate::support::{Scratch, python};

const COLUMNS: [&str; 6] =
    ["--fetch", "one:image", "--fetch", "many:gallery", "--fetch", "named:views"];

fn digest(bytes: impl AsRef<[u8]>) -> Value {
    format!("{:x}", Sha256::digest(bytes)).into()
}

/// Writes two rows with every layout, and gives their BLOB columns as `read_table.py` shows them.
fn write_list(scratch: &Scratch, days: [Value; 2]) -> [Value; 2] {
    let (good, gone) = (scratch.origin.url(Good, 700, "a"), scratch.origin.url(NotFound, 1, "b"));
    let (empty, [first, second]) = (scratch.origin.url(Good, 0, "c"), days);
    let lines = [
        json!({"id": 10, "day": first, "one": good, "many": [good, gone, empty], "named": {"1": gone, "2": good}}),
        json!({"id": 11, "day": second, "one": gone, "many": [], "named": null}),
    ];
    scratch.write("rows.jsonl", lines.map(|line| format!("{line}\n")).concat());
    let body = digest(Origin::body("a", 700));
    [json!([body, [body, null, digest("")], {"1": null, "2": body}]), json!([null, [], null])]
}

fn read_back(scratch: &Scratch) -> Vec<Value> {
    serde_json::from_str(&python("read_table.py", [scratch.path("warehouse")])).unwrap()
}

fn blobs(row: &Value) -> Value {
    json!([row["image"], row["gallery"], row["views"]])
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs pypaimon"]
async fn pypaimon_reads_every_layout_in_every_kind_of_table() {
    let kinds: [&[&str]; 3] = [
        &[],
        &["--partition-by", "day", "--partition-retention", "1d"],
        &["--partition-by", "day", "--primary-key", "day,id", "--table-option", "bucket=2"],
    ];
    for (kind, other_day) in kinds.into_iter().zip([json!(null), json!(null), json!("20200102")]) {
        let scratch = Scratch::new();
        let expected = write_list(&scratch, [json!("2020-01-01"), other_day.clone()]);
        scratch
            .run(&[&["ingest", "rows.jsonl", "--null-on-missing"], &COLUMNS[..], kind].concat(), 0)
            .await;
        let rows = read_back(&scratch);
        assert_eq!(rows.iter().map(blobs).collect::<Vec<_>>(), expected, "{kind:?}");
        assert_eq!([&rows[0]["day"], &rows[1]["day"]], [&json!("2020-01-01"), &other_day]);
    }
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs pypaimon"]
async fn we_read_pypaimons_files_and_append_to_its_table() {
    let scratch = Scratch::new();
    python("write_layouts.py", [scratch.path("warehouse")]);
    let bytes = |text: &'static str| Some(text.into());
    let seven = Some(7_i32.to_le_bytes().to_vec().into());
    let written = [
        (Layout::Scalar, BlobValue::Scalar("one".into())),
        (Layout::Array, BlobValue::Array(vec![bytes("x"), None, bytes("")])),
        (Layout::Map, BlobValue::Map(vec![(seven, bytes("y"))])),
    ];
    for (layout, value) in written {
        let holds_it = |path: &std::path::PathBuf| {
            let mut file = BlobFileReader::open(File::open(path).unwrap()).unwrap();
            let rows = [0, 1].map(|row| file.read(row, layout).ok());
            rows == [Some(value.clone()), Some(BlobValue::Null)] && file.verify(layout).is_ok()
        };
        assert!(scratch.files(".blob").iter().any(holds_it), "{layout:?}");
    }

    // The table has other types, no URL or error columns, and a BLOB column that we do not fill.
    let expected = write_list(&scratch, [json!("2020-01-01"), json!("2020-01-02")]);
    scratch.run(&[&["ingest", "rows.jsonl", "--null-on-missing"], &COLUMNS[..]].concat(), 0).await;
    let rows = read_back(&scratch);
    assert_eq!(rows.iter().map(|row| row["id"].clone()).collect::<Vec<_>>(), [1, 2, 10, 11]);
    assert_eq!(rows[2..].iter().map(blobs).collect::<Vec<_>>(), expected);
    assert_eq!([&rows[0]["spare"], &rows[2]["spare"]], [&digest("z"), &Value::Null]);
    assert_eq!(rows[2]["day"], "2020-01-01");
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs pypaimon"]
async fn pypaimon_reads_merged_manifests_whole_and_by_partition() {
    let scratch = crate::sink::after_many_commits().await;
    assert_eq!(read_back(&scratch).len(), 110);
    for day in ["0", "6"] {
        let rows = python("read_table.py", [scratch.path("warehouse"), day.into()]);
        assert_eq!(
            serde_json::from_str::<Vec<Value>>(&rows).unwrap().len(),
            110 / 7 + usize::from(day == "0")
        );
    }
}
