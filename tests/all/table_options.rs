//! Table options: each is honoured, left to other engines, or refused before anything is written.

use std::sync::Arc;

use blobflow::arrow::array::Int64Array;
use blobflow::prelude::*;
use blobflow::testing::Behaviour;
use serde_json::Value;

use crate::support::{Cell, Feed, Scratch, batch, in_time, text};

#[derive(Clone, Copy, Debug, PartialEq)]
enum Kind {
    Append,
    Key,
}
use Kind::{Append, Key};

const BOTH: &[Kind] = &[Append, Key];

/// Options under which readers would skip or misread our rows. The first of each is to blame.
const UNWRITABLE: &[(&[Kind], &str)] = &[
    (&[Key], "deletion-vectors.enabled=true"),
    (&[Key], "deletion-vectors.enabled=TRUE deletion-vectors.merge-on-read=false"),
    (&[Key], "merge-engine=first-row"),
    (&[Key], "sequence.snapshot-ordering=true write-only=true"),
    (&[Append], "upsert-key=id"),
    (BOTH, "branch=staging"),
    (BOTH, "type=object-table"),
    (BOTH, "manifest.format=orc"),
    (BOTH, "manifest.compression=xz"),
    (BOTH, "file.format=csv"),
    (&[Key], "file.format=mosaic"),
    (BOTH, "data-file.prefix=folder/data-"),
    (BOTH, "data-file.path-directory=data"),
    (&[Append], "data-file.external-paths=file:///elsewhere"),
];

/// The same, where the `paimon` crate would not create the table.
const UNWRITABLE_IF_MADE: &[(&[Kind], &str)] = &[
    (&[Key], "pk-clustering-override=true"),
    (&[Key], "row-tracking.enabled=true"),
    (&[Append], "row-tracking.enabled=false"),
    (&[Append], "data-evolution.enabled=false"),
    (&[Append], "bucket=2 bucket-key=id"),
];

/// Options that Java refuses, or whose layout we do not write. Rows are right in spite of them.
const NOT_FOR_NEW: &[(&[Kind], &str)] = &[
    (BOTH, "snapshot.num-retained.max=3"),
    (&[Append], "snapshot.num-retained.max=19 snapshot.num-retained.min=20"),
    (&[Append], "snapshot.num-retained.min=0"),
    (&[Append], "changelog.num-retained.max=9"),
    (&[Append], "snapshot.num-retained.max=10 changelog.num-retained.min=11"),
    (&[Append], "snapshot.time-retained=1w"),
    (&[Append], "blob.target-file-size=1GiB"),
    (&[Append], "target-file-size=1.5gb"),
    (&[Append], "blob-write-null-on-missing-file=yes"),
    (&[Append], "tag.automatic-creation=daily"),
    (&[Append], "bucket-key=id"),
    (&[Append], "full-compaction.delta-commits=5"),
    (&[Append], "streaming-read-overwrite=true"),
    (&[Append], "fields.absent.stats-mode=none"),
    (&[Append], "record-level.time-field=url"),
    (&[Append], "manifest-sort.partition-field=id manifest-sort.enabled=true"),
    (&[Append], "scan.fallback-branch=old"),
    (&[Append], "scan.mode=from-snapshot"),
    (&[Append], "file.format.per.level=0:avro"),
    (&[Append], "manifest.compression=none"),
    (&[Append], "metadata.iceberg.storage=table-location"),
    (&[Key], "merge-engine=partial-update"),
    (&[Key], "clustering.incremental=true"),
    (&[Key], "manifest-sort.enabled=true"),
    (&[Key], "data-file.thin-mode=true"),
    (&[Key], "pk-btree.index.columns=url"),
];

const ALLOWED: &[(&[Kind], &str)] = &[
    (BOTH, "blobflow.anything=1GiB owner=team a.later.option=1w"),
    (BOTH, "snapshot.num-retained.max=3 snapshot.num-retained.min=3 snapshot.time-retained=36H"),
    (BOTH, "file.format=PARQUET manifest.format=avro manifest.compression=snappy branch=main"),
    (BOTH, "target-file-size=1024 blob.target-file-size=1GB file.compression.per.level=5:zstd"),
    (BOTH, "fields.url.stats-mode=truncate(8) file-index.bloom-filter.columns=url"),
    (&[Append], "deletion-vectors.enabled=true manifest-sort.enabled=true"),
    (&[Key], "deletion-vectors.enabled=true deletion-vectors.merge-on-read=true"),
    (&[Key], "bucket=2 bucket-key=id full-compaction.delta-commits=5 record-level.time-field=id"),
    (&[Key], "merge-engine=deduplicate streaming-read-overwrite=true"),
];

fn each(cases: &[(&[Kind], &'static str)]) -> Vec<(Kind, &'static str)> {
    cases.iter().flat_map(|(kinds, options)| kinds.iter().map(|kind| (*kind, *options))).collect()
}

fn pairs(options: &str) -> impl Iterator<Item = (&str, &str)> {
    options.split_whitespace().map(|option| option.split_once('=').unwrap())
}

/// Writes row `id` in a job of its own, with `options` in case the table is new.
async fn write(scratch: &Scratch, kind: Kind, id: i64, options: &str) -> Result<(), String> {
    let url = scratch.origin.url(Behaviour::Ok, 10, &id.to_string());
    let rows = batch([("id", Arc::new(Int64Array::from(vec![id]))), ("url", text([url]))]);
    let sink = scratch.sink().fetch("url", "blob").primary_key((kind == Key).then_some("id"));
    let sink = pairs(options).fold(sink, |sink, (key, value)| sink.table_option(key, value));
    let job = Job::builder(scratch.path(&format!("state-{id}"))).build();
    job.source("rows", Feed::of(&[rows]).source()).sink("sink", sink);
    in_time(job.start().await.unwrap().wait()).await.map(drop).map_err(|error| error.to_string())
}

/// A table with row 0, whose options another engine has then changed.
async fn altered(kind: Kind, options: &str) -> Scratch {
    let scratch = Scratch::new();
    write(&scratch, kind, 0, "").await.unwrap();
    let first = std::fs::read(&scratch.files("schema-0")[0]).unwrap();
    let mut schema: Value = serde_json::from_slice(&first).unwrap();
    schema["id"] = 1.into();
    pairs(options).for_each(|(key, value)| schema["options"][key] = value.into());
    scratch.write("warehouse/default.db/t/schema/schema-1", schema.to_string());
    scratch
}

#[track_caller]
fn assert_blames(result: Result<(), String>, kind: Kind, options: &str) {
    let blamed = format!("a table with {}: ", options.split(' ').next().unwrap());
    assert!(
        result.as_ref().is_err_and(|it| it.contains(&blamed)),
        "{kind:?} {options}: {result:?}"
    );
}

#[tokio::test]
async fn a_new_table_is_refused_by_its_option_and_not_created() {
    let others = ["metadata.stats-mode=some", "scan.snapshot-id=1", "file.format=avro"];
    let others = others.map(|options| (Append, options));
    for (kind, options) in [each(UNWRITABLE), each(NOT_FOR_NEW), others.into()].concat() {
        let scratch = Scratch::new();
        assert_blames(write(&scratch, kind, 0, options).await, kind, options);
        assert!(scratch.files("schema-0").is_empty(), "{options}");
    }
}

#[tokio::test]
async fn an_option_that_only_a_writer_checks_leaves_no_table_either() {
    let scratch = Scratch::new();
    let refusal = write(&scratch, Append, 0, "file-index.bloom-filter.columns=absent").await;
    assert!(refusal.unwrap_err().contains("absent"));
    assert!(scratch.files("schema-0").is_empty());
}

#[tokio::test]
async fn a_table_whose_readers_would_not_see_our_rows_takes_none() {
    for (kind, options) in [each(UNWRITABLE), each(UNWRITABLE_IF_MADE)].concat() {
        let scratch = altered(kind, options).await;
        let before = scratch.files("").len();
        assert_blames(write(&scratch, kind, 1, "").await, kind, options);
        assert_eq!((scratch.files("").len(), scratch.origin.requests()), (before, 1), "{options}");
    }
}

/// Earlier releases created such tables, and their jobs must go on.
#[tokio::test]
async fn a_table_that_would_not_be_created_today_still_takes_rows() {
    for (kind, options) in each(NOT_FOR_NEW) {
        let scratch = altered(kind, options).await;
        assert_eq!(write(&scratch, kind, 1, "").await, Ok(()), "{kind:?} {options}");
        let verified = blobflow::inspect::Inspector::new(scratch.table()).verify(|_, _| ()).await;
        assert_eq!(verified.map(|it| it.rows).map_err(|it| it.to_string()), Ok(2), "{options}");
    }
}

#[tokio::test]
async fn allowed_options_are_stored_and_rows_read_back() {
    for (kind, options) in each(ALLOWED) {
        let scratch = Scratch::new();
        for id in [0, 1] {
            assert_eq!(write(&scratch, kind, id, options).await, Ok(()), "{kind:?} {options}");
        }
        assert_eq!(scratch.column("blob").await, [0, 1].map(|id| Cell::body(id, 10)), "{options}");
        let schema = std::fs::read(&scratch.files("schema-0")[0]).unwrap();
        let schema: Value = serde_json::from_slice(&schema).unwrap();
        pairs(options).for_each(|(key, value)| assert_eq!(schema["options"][key], value));
    }
}
