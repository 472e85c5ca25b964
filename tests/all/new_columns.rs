//! `--add-columns`

use blobflow::testing::Behaviour::{DownOnce, Ok as Good};
use serde_json::{Value, json};

use crate::retry::{ingest, report};
use crate::support::{Cell, Scratch, finish, python};

const KINDS: [&[&str]; 2] = [&[], &["--primary-key", "id"]];

/// Rows 0 and 1 come first, and the link of row 1 is down. Row 2 brings a caption and a size.
async fn grow(scratch: &Scratch, kind: &[&str]) {
    scratch.url_list(&[(Good, 10), (DownOnce, 20)]);
    ingest(scratch, &[&["urls.csv"], kind].concat()).await;
    let url = scratch.origin.url(Good, 30, "2");
    scratch.write("wide.csv", format!("Caption,ID,url\nA cat,2,{url}\n"));
    let wide = [&["wide.csv", "--details", "size"], kind].concat();
    let log = scratch.run(&[&["ingest"], &wide[..]].concat(), 1).await.1;
    assert!(log.contains("add it with --add-columns"), "{log}");
    ingest(scratch, &[&wide[..], &["--add-columns"]].concat()).await;
}

fn schemas(scratch: &Scratch) -> usize {
    std::fs::read_dir(scratch.in_table("schema")).unwrap().count()
}

#[tokio::test]
async fn old_rows_read_null_in_every_reader_and_a_retry_fills_their_details() {
    for kind in KINDS {
        let scratch = Scratch::new();
        grow(&scratch, kind).await;
        assert_eq!(scratch.column("Caption").await, [Cell::Null, Cell::Null, "A cat".into()]);
        assert_eq!(scratch.column("blob_size").await, [Cell::Null, Cell::Null, "30".into()]);
        assert_eq!(report(&scratch, &["status"], 0).await["rows"], 3);
        scratch.run(&["report", "--caption", "Caption"], 0).await;
        scratch.run(&["export", "out", "--key", "id", "--where", "Caption IS NULL"], 0).await;
        let lines = std::fs::read_to_string(scratch.path("out/metadata.jsonl")).unwrap();
        let row: Value = serde_json::from_str(&lines).unwrap();
        assert_eq!([&row["id"], &row["Caption"]], [&json!("0"), &Value::Null]);

        scratch.run(&["retry"], 0).await;
        scratch.run(&["verify"], 0).await;
        scratch.assert_whole(&[(Good, 10), (Good, 20), (Good, 30)]).await;
        assert_eq!(scratch.column("blob_size").await, [Cell::Null, "20".into(), "30".into()]);
        // The narrower job still resumes, and adds nothing.
        ingest(&scratch, &[&["urls.csv", "--add-columns"], kind].concat()).await;
        assert_eq!(schemas(&scratch), 2);
    }
}

#[tokio::test]
async fn the_table_source_reads_old_rows_with_the_new_columns() {
    let scratch = Scratch::new();
    grow(&scratch, &[]).await;
    let job = scratch.job().build();
    let rows = job.source("table", blobflow::source::TableSource::new(scratch.table()));
    let batches = crate::lookup_support::run(job, rows).await.unwrap();
    let rows = batches.iter().flat_map(crate::support::rows_of);
    let captions: Vec<_> = rows.map(|row| row["Caption"].clone()).collect();
    assert_eq!(captions, [Cell::Null, Cell::Null, "A cat".into()]);
}

#[tokio::test]
async fn jobs_that_start_together_each_add_their_column() {
    let scratch = Scratch::new();
    scratch.url_list(&[(Good, 10)]);
    ingest(&scratch, &["urls.csv"]).await;
    let jobs = ["1", "2", "3"].map(|id| {
        let (url, list) = (scratch.origin.url(Good, 10, id), format!("{id}.csv"));
        scratch.write(&list, format!("id,url,shared,own_{id}\n{id},{url},x,y\n"));
        scratch.command(&["ingest", &list, "--add-columns"]).spawn().unwrap()
    });
    for job in jobs {
        finish(job, 0).await;
    }
    assert_eq!(scratch.column("shared").await, [Cell::Null, "x".into(), "x".into(), "x".into()]);
    assert_eq!(scratch.column("own_2").await, [Cell::Null, Cell::Null, "y".into(), Cell::Null]);
}

#[tokio::test]
async fn a_blob_column_needs_a_primary_key_and_a_refused_job_adds_nothing() {
    for kind in KINDS {
        let scratch = Scratch::new();
        scratch.url_list(&[(Good, 10)]);
        ingest(&scratch, &[&["urls.csv"], kind].concat()).await;
        let url = scratch.origin.url(Good, 5, "icon");
        scratch.write("more.csv", format!("id,url,icon_url\n1,,{url}\n"));
        let more = [&["ingest", "more.csv", "--add-columns"], kind].concat();
        scratch.run(&[&more[..], &["--partition-by", "id"]].concat(), 1).await;
        let fetch = [&more[..], &["--fetch", "url:blob", "--fetch", "icon_url:icon"]].concat();
        if kind.is_empty() {
            assert!(scratch.run(&fetch, 1).await.1.contains("a new BLOB column"));
            assert_eq!(schemas(&scratch), 1);
        } else {
            scratch.run(&fetch, 0).await;
            assert_eq!(scratch.column("icon").await, [Cell::Null, Cell::body("icon", 5)]);
            scratch.run(&["verify"], 0).await;
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs pypaimon"]
async fn pypaimon_reads_null_in_old_rows() {
    for kind in KINDS {
        let scratch = Scratch::new();
        grow(&scratch, kind).await;
        scratch.run(&["retry"], 0).await;
        let rows = python("read_table.py", [scratch.path("warehouse")]);
        let rows: Vec<Value> = serde_json::from_str(&rows).unwrap();
        let shown =
            |row: &Value| json!([row["Caption"], row["blob_size"], row["blob"].is_string()]);
        let expected = json!([[null, null, true], [null, 20, true], ["A cat", 30, true]]);
        assert_eq!(rows.iter().map(shown).collect::<Value>(), expected, "{kind:?}");
    }
}
