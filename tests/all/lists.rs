//! Lists as other programs write them, from the file to the table.

mod taken;

use std::sync::Arc;

use blobflow::arrow::array::types::Float32Type;
use blobflow::arrow::array::{
    ArrayRef, DurationMicrosecondArray, DurationSecondArray, FixedSizeListArray, Int32Array,
    Int64Array, StructArray, Time32MillisecondArray, Time64MicrosecondArray,
};
use blobflow::arrow::schema::Field;
use blobflow::prelude::*;
use blobflow::testing::Behaviour::Ok as Good;
use parquet::arrow::ArrowWriter;
use serde_json::{Value, json};

use crate::support::{Cell, Scratch, batch, text};

fn url(scratch: &Scratch, id: usize) -> String {
    scratch.origin.url(Good, 9, &id.to_string())
}

fn write_parquet(scratch: &Scratch, name: &str, rows: &RecordBatch) {
    let mut writer = ArrowWriter::try_new(Vec::new(), rows.schema(), None).unwrap();
    writer.write(rows).unwrap();
    scratch.write(name, writer.into_inner().unwrap());
}

fn cells<const N: usize>(values: [&str; N]) -> [Cell; N] {
    values.map(|value| if value == "NULL" { Cell::Null } else { value.into() })
}

#[tokio::test(flavor = "multi_thread")]
async fn hive_folders_give_a_column_that_can_partition_the_table() {
    let scratch = Scratch::new();
    for (id, lang) in ["en", "a%2Fb", "__HIVE_DEFAULT_PARTITION__"].iter().enumerate() {
        let rows = batch([("id", text([id])), ("url", text([url(&scratch, id)]))]);
        write_parquet(&scratch, &format!("lists/lang={lang}/part-0.parquet"), &rows);
    }
    scratch.run(&["ingest", "./lists/*/*.parquet", "--partition-by", "lang"], 0).await;
    assert_eq!(scratch.column("lang").await, cells(["en", "a/b", "NULL"]));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_folder_column_that_the_table_lacks_is_refused_until_it_is_added() {
    let scratch = Scratch::new();
    let list = |id| format!("id,url\n{id},{}\n", url(&scratch, id));
    scratch.write("lists/a.csv", list(0));
    scratch.run(&["ingest", "lists"], 0).await;
    scratch.write("lists/lang=en/a.csv", list(1));
    scratch.write("lists/lang=de/a.csv", list(2));
    let (_, log) = scratch.run(&["ingest", "lists"], 1).await;
    assert!(log.contains("the column \"lang\"") && log.contains("--add-columns"), "{log}");
    scratch.write("other/lang=fr/a.csv", list(3));
    scratch.run(&["ingest", "other"], 1).await;
    scratch.run(&["ingest", "other", "--select", "id"], 0).await;
    scratch.run(&["ingest", "lists", "--add-columns"], 0).await;
    assert_eq!(scratch.column("lang").await, cells(["NULL", "en", "de", "NULL"]));
}

#[tokio::test(flavor = "multi_thread")]
async fn quoting_that_needs_a_flag_is_refused_with_its_name_and_read_with_it() {
    let spark: &[&str] = &["--escape", "\\"];
    let cases = [
        ("a.csv", r#""a 5\" nail, bent""#, spark, "a 5\" nail, bent"),
        ("a.csv", r#""\",\"C:\\""#, spark, "\",\"C:\\"),
        ("a.csv", r#""a\",b\c""#, spark, "a\",b\\c"),
    ];
    for (name, written, flag, caption) in cases {
        let scratch = Scratch::new();
        scratch.write(name, format!("id,url,caption\n0,{},{written}\n", url(&scratch, 0)));
        let (_, log) = scratch.run(&["ingest", name], 1).await;
        assert!(log.contains(flag[0]), "{log}");
        scratch.run(&[&["ingest", name], flag].concat(), 0).await;
        assert_eq!(scratch.column("caption").await, cells([caption]));
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_value_that_the_table_cannot_hold_is_a_bad_record() {
    let scratch = Scratch::new();
    let typed = |ids: ArrayRef, urls: &[usize]| {
        batch([("id", ids), ("url", text(urls.iter().map(|id| url(&scratch, *id))))])
    };
    write_parquet(&scratch, "first.parquet", &typed(Arc::new(Int32Array::from(vec![0])), &[0]));
    scratch.run(&["ingest", "first.parquet"], 0).await;

    let [one, two, three] = [1, 2, 3].map(|id| url(&scratch, id));
    scratch.write("more/a.csv", format!("ID,url\n\ntwo,u\n1,{one}\nshort\n2,{two}\n"));
    scratch.write("more/b.json", format!(r#"[{{"id":3,"url":"{three}"}},{{"id":1.5}}]"#));
    let wide = typed(Arc::new(Int64Array::from(vec![4, 1 << 40])), &[4, 5]);
    write_parquet(&scratch, "wide.parquet", &wide);
    for (input, place) in [("more", "a.csv, line 3"), ("wide.parquet", "wide.parquet, row 2")] {
        let (_, log) = scratch.run(&["ingest", input], 1).await;
        assert!([place, "`id`", "--bad-records"].iter().all(|it| log.contains(it)), "{log}");
        scratch.run(&["ingest", input, "--bad-records", "bad.jsonl"], 0).await;
    }
    scratch.assert_whole(&[(Good, 9); 5]).await;
    let entry = |line| {
        let entry: Value = serde_json::from_str(line).unwrap();
        json!([entry["line"], entry["number"], entry["record"]])
    };
    let bad = std::fs::read_to_string(scratch.path("bad.jsonl")).unwrap();
    let row = json!({"id": "1099511627776", "url": url(&scratch, 5)}).to_string();
    assert_eq!(
        bad.lines().map(entry).collect::<Value>(),
        json!([[3, 1, "two,u"], [5, 3, "short"], [1, 2, r#"{"id":1.5}"#], [2, 2, row]])
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn durations_and_microsecond_times_lose_nothing() {
    let scratch = Scratch::new();
    let list = |id: usize, took: ArrayRef, at: ArrayRef| {
        let field = Arc::new(Field::new("took", took.data_type().clone(), true));
        let nested = Arc::new(StructArray::from(vec![(field, took.clone())]));
        let (name, urls) = (format!("{id}.parquet"), text([url(&scratch, id)]));
        let columns =
            [("id", text([id])), ("url", urls), ("took", took), ("in", nested), ("at", at)];
        write_parquet(&scratch, &name, &batch(columns));
    };
    let micros = Arc::new(DurationMicrosecondArray::from(vec![-1_500_001]));
    list(0, micros, Arc::new(Time64MicrosecondArray::from(vec![45_296_789_012])));
    let seconds = Arc::new(DurationSecondArray::from(vec![90]));
    list(1, seconds, Arc::new(Time64MicrosecondArray::from(vec![None])));
    scratch.run(&["ingest", "0.parquet"], 0).await;
    scratch.run(&["ingest", "1.parquet"], 0).await;
    assert_eq!(scratch.column("took").await, cells(["-1.500001000", "90.000000000"]));
    assert_eq!(scratch.column("in").await[1], "{took: 90.000000000}".into());
    assert_eq!(scratch.column("at").await, cells(["12:34:56.789012", "NULL"]));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_time_column_takes_microsecond_times_only_if_they_are_whole_milliseconds() {
    let scratch = Scratch::new();
    let write = async |id: usize, at: ArrayRef| {
        let rows = batch([("id", text([id])), ("url", text([url(&scratch, id)])), ("at", at)]);
        let job = Job::builder(scratch.path(&format!("state-{id}"))).build();
        job.source("rows", Iter::new([rows])).sink("sink", scratch.sink().fetch("url", "blob"));
        job.start().await.unwrap().wait().await
    };
    write(0, Arc::new(Time32MillisecondArray::from(vec![1]))).await.unwrap();
    write(1, Arc::new(Time64MicrosecondArray::from(vec![2000]))).await.unwrap();
    let refusal = write(2, Arc::new(Time64MicrosecondArray::from(vec![2001]))).await.unwrap_err();
    assert!(refusal.to_string().contains("rounded"), "{refusal}");
    assert_eq!(scratch.column("at").await, cells(["00:00:00.001", "00:00:00.002"]));
}

#[tokio::test(flavor = "multi_thread")]
async fn the_sink_stores_a_fixed_size_list_at_any_depth() {
    let scratch = Scratch::new();
    let pair = |x| Some([Some(x), Some(0.5)]);
    let vectors = FixedSizeListArray::from_iter_primitive::<Float32Type, _, _>(
        [pair(9.0), None, pair(1.0)],
        2,
    );
    let vectors: ArrayRef = Arc::new(vectors);
    let field = Arc::new(Field::new("clip", vectors.data_type().clone(), true));
    let nested = Arc::new(StructArray::from(vec![(field, vectors.clone())]));
    let urls = text((0..3).map(|id| url(&scratch, id)));
    let rows = batch([("id", text(0..3)), ("url", urls), ("vector", vectors), ("all", nested)]);
    scratch.ingest(&[rows.slice(1, 2)], scratch.sink().fetch("url", "blob")).await.unwrap();
    let vector = Cell::List(cells(["1.0", "0.5"]).into());
    assert_eq!(scratch.column("vector").await, [Cell::Null, vector]);
    assert_eq!(scratch.column("all").await, cells(["{clip: }", "{clip: [1.0, 0.5]}"]));
}

#[tokio::test(flavor = "multi_thread")]
async fn lines_appended_to_a_finished_list_are_fetched_once() {
    let (scratch, objects) = (Scratch::new(), [(Good, 9); 5]);
    for count in [2, 5, 5] {
        scratch.url_list(&objects[..count]);
        scratch.run(&["ingest", "urls.csv"], 0).await;
    }
    scratch.assert_whole(&objects).await;
    assert_eq!(scratch.origin.requests(), 5);
}
