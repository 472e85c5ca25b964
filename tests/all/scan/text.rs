//! What `scan` and `tables` show to people.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use blobflow::testing::Behaviour::{NotFound, Ok as Good};
use blobflow::testing::Origin;
use serde_json::{Value, json};

use super::{mixed, run};
use crate::retry::ingest;
use crate::support::Scratch;

#[tokio::test]
async fn a_table_has_types_and_sizes_and_no_text_moves_the_cursor() {
    let scratch = Scratch::new();
    let line = |id, note, kind| {
        format!(
            "{}\n",
            json!({ "id": id, "note": note, "url": scratch.origin.url(kind, 2048, "a") })
        )
    };
    scratch.write("rows.jsonl", line(1, "a\n\u{1b}[2J", Good) + &line(2, "写真", NotFound));
    ingest(&scratch, &["rows.jsonl"]).await;
    let (text, _) = scratch.run(&["scan", "--select", "id,note,blob"], 0).await;
    let mut lines: Vec<_> = text.lines().collect();
    lines[3..5].sort_unstable();
    let wanted = [
        "id      note          blob",
        "STRING  STRING        BLOB",
        "------  ------------  -------",
        "1       a\\n\\u{1b}[2J  2.0 KiB",
        "2       写真          NULL",
        "2 rows",
    ];
    assert_eq!(lines, wanted);

    let (text, _) =
        scratch.run(&["scan", "--output-format", "jsonl", "--where", "id = 1"], 0).await;
    let row: Value = text.parse().unwrap();
    assert_eq!(
        BASE64_STANDARD.decode(row["blob"].as_str().unwrap()).unwrap(),
        Origin::body("a", 2048)
    );
    assert_eq!((&row["note"], &row["blob_error"]), (&json!("a\n\u{1b}[2J"), &Value::Null));
}

#[tokio::test]
async fn a_wide_or_long_table_is_cut_and_says_so() {
    let scratch = Scratch::new();
    let names = Vec::from_iter((0..30).map(|n| format!("column{n}"))).join(",");
    let row =
        format!("{}{}\n", "x".repeat(500) + &",".repeat(30), scratch.origin.url(Good, 1, "a"));
    scratch.write("wide.csv", format!("{names},url\n{}", row.repeat(300)));
    ingest(&scratch, &["wide.csv"]).await;
    let (text, _) = scratch.run(&["scan"], 0).await;
    let lines: Vec<_> = text.lines().collect();
    assert!(lines[..23].iter().all(|line| line.chars().count() <= 120), "{text}");
    assert!(lines[3].contains("x…") && lines[3].ends_with("1 B"), "{text}");
    assert!(lines[23].starts_with("the first 20 rows") && lines[24].contains("column29 (STRING)"));
    assert!(scratch.run(&["scan", "--limit", "250"], 0).await.0.contains("\n250 rows\n"));
}

#[tokio::test]
async fn tables_lists_a_warehouse_with_a_table_that_cannot_be_read() {
    let scratch = mixed(3, &[]).await;
    run(&scratch, "ingest urls.csv --warehouse warehouse --table a.keyed --primary-key id", 0)
        .await;
    scratch.write("warehouse/default.db/broken/schema/schema-0", "{");
    scratch.write("warehouse/default.db/notes/readme", "");
    let found: Value =
        run(&scratch, "tables --warehouse warehouse --json", 0).await.parse().unwrap();
    let [keyed, broken, plain] = &found["tables"].as_array().unwrap()[..] else {
        panic!("{found}")
    };
    assert_eq!((&keyed["table"], &keyed["primary_key"]), (&json!("a.keyed"), &json!(["id"])));
    assert!(broken["error"].is_string());
    let wanted = json!({ "table": "default.t", "rows": 3, "snapshot": 1, "primary_key": [], "blob_columns": ["blob"] });
    assert_eq!(*plain, wanted);
    assert!(run(&scratch, "tables --warehouse nowhere", 1).await.contains("no such folder"));
}
