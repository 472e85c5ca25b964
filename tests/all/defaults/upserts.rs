//! An upsert that brings no bytes for an unchanged URL keeps those that its key has.

use std::sync::Arc;

use blobflow::arrow::array::Int64Array;
use serde_json::json;

use super::*;
use crate::support::{Feed, batch, checkpoint_until, text};

const KEYED: &str = "--primary-key id --null-on-missing --null-on-fetch-failure";

async fn drop_history(scratch: &Scratch) {
    for command in ["compact --blobs", "expire --retain 0s --keep 1", "clean", "verify"] {
        run(scratch, command, 0).await;
    }
}

#[tokio::test]
async fn a_dead_link_keeps_its_bytes_unless_the_url_or_the_hash_has_changed() {
    let (scratch, site) = (Scratch::new(), Site::start());
    let flags = format!("{KEYED} --details size,sha256 --verify-hash sha --table-option bucket=2");
    list(&scratch, &site, "1.csv", "id,url,sha,note 0,@a,,old 1,@b,,old 2,@c,,old 3,@d,,old");
    run(&scratch, &format!("ingest 1.csv {flags}"), 0).await;
    ["a", "other", "c", "new"].into_iter().for_each(|path| site.kill(path));
    let rows =
        format!("0,@a,,new 0,@a,,newer 1,@other,,new 2,@c,{},new 3,,,new 4,@new,,new", sha256("x"));
    list(&scratch, &site, "2.csv", &format!("id,url,sha,note {rows}"));
    let done = summary(&scratch, &format!("ingest 2.csv {flags}")).await;
    assert_eq!((&done["kept"], &done["replaced_by_null"]), (&json!(2), &json!(2)));
    assert_eq!(done["nulls"], json!({"http_4xx": 3}));

    drop_history(&scratch).await;
    let rows = scratch.rows_by_id().await;
    let kept =
        ["blob", "blob_error", "blob_size", "blob_sha256", "note"].map(|it| rows[0][it].clone());
    assert_eq!(kept, [body("a"), Cell::Null, "9".into(), (*sha256("a")).into(), "newer".into()]);
    assert!(rows[1..].iter().all(|row| row["blob"] == Cell::Null));
}

#[tokio::test]
async fn a_column_that_the_job_leaves_out_stays_as_it_was() {
    let (scratch, site) = (Scratch::new(), Site::start());
    site.kill("dead");
    list(&scratch, &site, "1.csv", "id,one,two 0,@a,@b 1,@a,@c 2,@a,@d 3,@a,@dead 4,@a,@e");
    run(&scratch, &format!("ingest 1.csv {KEYED} --fetch one:x --fetch two:y --details size"), 0)
        .await;
    list(
        &scratch,
        &site,
        "2.csv",
        "id,op,one,two 0,,@z,@b 1,,@z, 2,,@z,@moved 3,,@z, 4,-D,, 4,,@z,",
    );
    run(&scratch, &format!("ingest 2.csv {KEYED} --fetch one:x --row-kind op"), 0).await;
    drop_history(&scratch).await;
    assert_eq!(scratch.column("x").await, ["z"; 5].map(body));
    assert_eq!(
        scratch.column("y").await,
        [body("b"), body("c"), Cell::Null, Cell::Null, Cell::Null]
    );
    assert_eq!(scratch.column("two").await[1].text(), site.url("c"));
    assert_eq!(scratch.column("y_size").await[..3], ["9".into(), "9".into(), Cell::Null]);
    assert_eq!(codes(scratch.column("y_error").await), ["", "", "", "http_4xx", ""]);
    assert_eq!(site.saw("/b"), 1);
}

#[tokio::test]
async fn each_element_of_a_collection_is_kept_by_its_url() {
    let (scratch, site) = (Scratch::new(), Site::start());
    list(&scratch, &site, "1.jsonl", r#"{"id":0,"url":["@a","@bb","@c"]}"#);
    list(&scratch, &site, "2.jsonl", r#"{"id":0,"url":["@dead","","@bb",null,"@new","@a"]}"#);
    run(&scratch, &format!("ingest 1.jsonl {KEYED} --details size"), 0).await;
    ["dead", "a", "bb"].into_iter().for_each(|path| site.kill(path));
    run(&scratch, &format!("ingest 2.jsonl {KEYED} --details size"), 0).await;
    drop_history(&scratch).await;
    let row = scratch.rows().await.remove(0);
    let blobs = vec![Cell::Null, Cell::Null, body("bb"), Cell::Null, body("new"), body("a")];
    assert_eq!((&row["blob"], row["blob_size"].text()), (&Cell::List(blobs), "30"));
    assert_eq!(
        row["blob_error"].text().lines().map(|it| &it[..12]).collect::<Vec<_>>(),
        ["[0] http_4xx"]
    );
}

#[tokio::test]
async fn changes_in_earlier_files_of_the_same_commit_count() {
    let (scratch, site) = (Scratch::new(), Site::start());
    let flags = format!("{KEYED} --table-option target-file-row-num=1");
    list(&scratch, &site, "1.csv", "id,url,other 1,@b,@x 2,@c,@y");
    run(&scratch, &format!("ingest 1.csv {flags} --fetch url:blob --fetch other:more"), 0).await;
    ["b", "c"].into_iter().for_each(|path| site.kill(path));
    site.serve_once("a");
    list(&scratch, &site, "2.csv", "id,op,url 0,,@a 1,-D, 2,-U, 0,,@a 1,,@b 2,+U,@c");
    run(&scratch, &format!("ingest 2.csv {flags} --fetch url --row-kind op --concurrency 1"), 0)
        .await;
    drop_history(&scratch).await;
    assert_eq!(scratch.column("blob").await, [body("a"), Cell::Null, body("c")]);
    assert_eq!(scratch.column("more").await, [Cell::Null, Cell::Null, body("y")]);
}

#[tokio::test]
async fn changes_are_read_across_a_new_schema() {
    let (scratch, site, feed) = (Scratch::new(), Site::start(), Feed::default());
    let sink = scratch.sink().fetch("url", "blob").primary_key(["id"]).null_on_fetch_failure(true);
    let job = scratch.start(&feed, sink, 1).await;
    for rows in 1..4 {
        feed.push(batch([("id", text([0])), ("url", text([site.url("a")]))]));
        checkpoint_until(&job, "sink.committed.rows", rows).await;
        site.kill("a");
        let schema = std::fs::read_to_string(scratch.in_table("schema/schema-0")).unwrap();
        let mut schema: Value = serde_json::from_str(&schema).unwrap();
        schema["id"] = 1.into();
        std::fs::write(scratch.in_table("schema/schema-1"), schema.to_string()).unwrap();
    }
    feed.end();
    scratch.wait(job).await.unwrap();
    assert_eq!(scratch.column("blob").await, [body("a")]);
}

#[tokio::test]
async fn a_long_job_keeps_bytes_through_upkeep_and_late_rows() {
    let (scratch, site, feed) = (Scratch::new(), Site::start(), Feed::default());
    let sink = scratch.sink().fetch("url", "blob").primary_key(["id"]).null_on_fetch_failure(true);
    let job = scratch.start(&feed, sink.table_option("sequence.field", "version"), 2).await;
    let mut rows = 0;
    let mut upsert = async |id: u8, version: i64, path: &str| {
        let version = Arc::new(Int64Array::from(vec![version]));
        feed.push(batch([
            ("id", text([id])),
            ("version", version),
            ("url", text([site.url(path)])),
        ]));
        rows += 1;
        checkpoint_until(&job, "sink.committed.rows", rows).await;
    };
    upsert(0, 5, "a").await;
    upsert(1, 5, "b").await;
    ["a", "b"].into_iter().for_each(|path| site.kill(path));
    upsert(0, 6, "a").await;
    drop_history(&scratch).await;
    upsert(1, 6, "b").await;
    upsert(0, 1, "late").await;
    upsert(0, 7, "a").await;
    feed.end();
    scratch.wait(job).await.unwrap();
    assert_eq!(scratch.column("blob").await, [body("a"), body("b")]);
    assert_eq!(scratch.column("version").await, ["7".into(), "6".into()]);
}
