//! Our own sources and sinks pass the suites that we give to users.

use std::path::Path;

use blobflow::export::{Export, FileSink, Sample, TarSink};
use blobflow::prelude::*;
use blobflow::source::TableSource;
use blobflow::testing::{Behaviour, Conformance, Origin, Trial};

use crate::support::{
    Cell, Feed, Row, Scratch, batch, checkpoint_until, files_in, rows_in, rows_of, text,
};

fn id_of(row: &Row) -> u64 {
    row["id"].text().parse().unwrap()
}

fn ids(batches: Stream<RecordBatch>) -> Stream<u64> {
    batches.flat_map(|batch| rows_of(&batch)).map(|row| id_of(&row))
}

#[tokio::test]
async fn iter_conforms() {
    let numbers = async |job: &Job, _: &Trial| job.source("numbers", Iter::new(0..17_000_u32));
    Conformance::new().check_source(0..17_000, numbers).await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn files_conform() {
    let scratch = Scratch::new();
    // Checkpoints fall within the first two lists, and between lists.
    for (list, ids) in [0..1030, 1030..2060, 2060..2061, 2061..2070].into_iter().enumerate() {
        let lines: String = ids.map(|id| format!("{id}\n")).collect();
        scratch.write(&format!("lists/{list}.csv"), format!("id\n{lines}"));
    }
    let files =
        async |job: &Job, _: &Trial| ids(job.source("input", Files::new(scratch.path("lists"))));
    Conformance::new().check_source(0..2070, files).await.unwrap();
}

/// A table of the ids below 12, in six commits.
async fn six_commits() -> Scratch {
    let (scratch, feed) = (Scratch::new(), Feed::default());
    let job = scratch.start(&feed, scratch.sink().inline("blob", "blob"), 1).await;
    for id in (0..12).step_by(2) {
        feed.push(batch([("id", text([id, id + 1])), ("blob", text(["a", "b"]))]));
        checkpoint_until(&job, "sink.committed.rows", id + 2).await;
    }
    feed.end();
    scratch.wait(job).await.unwrap();
    scratch
}

#[tokio::test(flavor = "multi_thread")]
async fn the_table_source_conforms() {
    let scratch = six_commits().await;
    let rows =
        async |job: &Job, _: &Trial| ids(job.source("input", TableSource::new(scratch.table())));
    Conformance::new().check_source(0..12, rows).await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn the_source_of_an_export_conforms() {
    let scratch = six_commits().await;
    let keys = async |job: &Job, _: &Trial| {
        let samples = Export::new(scratch.table()).key("id").source("input", job).await.unwrap();
        // A sample shows its key only there.
        samples.map(|sample| format!("{sample:?}").split('"').nth(1).unwrap().parse().unwrap())
    };
    Conformance::new().check_source(0..12_u64, keys).await.unwrap();
}

fn sink_of(trial: &Trial) -> BlobSink {
    BlobSink::new(Table::new(trial.dir(), "t").unwrap())
}

#[tokio::test(flavor = "multi_thread")]
async fn the_blob_sink_conforms_while_it_fetches() {
    let scratch = Scratch::new();
    let fetcher = scratch.fetcher().build().unwrap();
    let write = async |ids: Stream<u64>, trial: &Trial| {
        let origin = scratch.origin.clone();
        let row = move |id: u64| {
            let url = origin.url(Behaviour::Ok, 10, &id.to_string());
            batch([("id", text([id])), ("url", text([url]))])
        };
        ids.map(row).sink("sink", sink_of(trial).fetcher(fetcher.clone()).fetch("url", "blob"));
    };
    let read = async |trial: &Trial| {
        let is_whole = |row: &&Row| row["blob"] == Cell::Bytes(Origin::body(row["id"].text(), 10));
        rows_in(trial.dir()).await.iter().filter(is_whole).map(id_of).collect()
    };
    Conformance::new().fail_point("table.after_commit").check_sink(write, read).await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn the_blob_sink_conforms_behind_its_router_with_a_plain_table() {
    let fetcher = Fetcher::builder().no_proxy().build().unwrap();
    let write = async |ids: Stream<u64>, trial: &Trial| {
        ids.map_batches(|ids| Ok(vec![batch([("id", text(ids))])]))
            .route("spread", Router::spread_rows(), trial.parallelism())
            .sink("sink", sink_of(trial).fetcher(fetcher.clone()));
    };
    let read = async |trial: &Trial| rows_in(trial.dir()).await.iter().map(id_of).collect();
    Conformance::new().check_sink(write, read).await.unwrap();
}

fn samples(ids: Stream<u64>) -> Stream<Sample> {
    ids.map(|id| Sample::new(&id.to_string()).with("txt", "text"))
}

fn sample_id(name: &Path) -> Option<u64> {
    name.file_name()?.to_str()?.strip_suffix(".txt")?.parse().ok()
}

#[tokio::test(flavor = "multi_thread")]
async fn the_shard_sink_conforms() {
    let write = async |ids, trial: &Trial| {
        samples(ids).sink("sink", TarSink::new(trial.dir()).shard_samples(4));
    };
    let members = |shard: &Path| -> Vec<u64> {
        let mut archive = tar::Archive::new(std::fs::File::open(shard).unwrap());
        let entries = archive.entries().unwrap();
        entries.map(|entry| sample_id(&entry.unwrap().path().unwrap()).unwrap()).collect()
    };
    let read = async |trial: &Trial| {
        let is_shard = |path: &Path| {
            path.parent() == Some(trial.dir()) && path.extension().is_some_and(|it| it == "tar")
        };
        files_in(trial.dir()).iter().filter(|it| is_shard(it)).flat_map(|it| members(it)).collect()
    };
    Conformance::new().check_sink(write, read).await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn the_file_sink_conforms_as_one_that_overwrites() {
    let write = async |ids, trial: &Trial| samples(ids).sink("sink", FileSink::new(trial.dir()));
    let read =
        async |trial: &Trial| files_in(trial.dir()).iter().filter_map(|it| sample_id(it)).collect();
    Conformance::new().allow_early_output(true).check_sink(write, read).await.unwrap();
}
