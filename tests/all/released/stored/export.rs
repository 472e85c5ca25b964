//! `blobflow export` in both formats, ended after 10 of 15 rows.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::io::read_to_string;
use std::ops::Range;

use blobflow::export::{Export, FileSink, Sample, TarSink};
use blobflow::prelude::*;
use serde_json::{Value, json};

use super::origin::{body, url};
use super::pause::Pause;
use super::site::{Site, stop};

/// Runs until five more samples are written.
async fn five_more(site: &Site, state: &str, sink: impl Fn(Stream<Sample>)) -> JobHandle {
    let (job, pause) = (site.job(site.path(state)).build(), Pause::default());
    let samples = Export::new(site.table()).caption("id").source("input", &job).await.unwrap();
    sink(pause.gate("gate", samples, Some(5)));
    let job = job.start().await.unwrap();
    pause.reached().await;
    job
}

pub async fn write(site: &Site) {
    for start in [0, 5, 10] {
        site.append(start..start + 5).await;
    }
    let files = |all: Stream<Sample>| all.sink("sink", FileSink::new(site.path("files")));
    stop(five_more(site, "files/.blobflow-files", files).await).await;
    site.crash(five_more(site, "files/.blobflow-files", files).await, "checkpoint.after_save")
        .await;

    let tars =
        |all: Stream<Sample>| all.sink("sink", TarSink::new(site.path("tars")).shard_samples(4));
    stop(five_more(site, "tars/.blobflow-webdataset", tars).await).await;
    site.crash(five_more(site, "tars/.blobflow-webdataset", tars).await, "export.rename").await;
}

pub async fn resume(site: &Site) {
    // An export keeps to the snapshot that it began with.
    site.append(15..17).await;

    let report = site.run("export files --caption id").await;
    assert_eq!((&report["samples"], &report["snapshot"]), (&json!(10), &json!(3)));
    let read = |name: String| (name.clone(), fs::read_to_string(site.path("files").join(name)));
    let files = names_in(site, "files").into_iter().map(read);
    let ids = ids_of(files.map(|(name, text)| (name, text.unwrap())).collect(), 0..15);
    assert_eq!(BTreeSet::from_iter(ids.clone()), BTreeSet::from_iter(0..15));

    let report = site.run("export tars --caption id --format webdataset --shard-samples 4").await;
    assert_eq!((&report["samples"], &report["shards"]), (&json!(11), &json!(3)));
    for folder in ["files", "tars"] {
        assert_eq!(site.scanned(folder).await, Vec::from_iter(0..15), "{folder}");
    }
    let mut shards = names_in(site, "tars");
    assert_eq!([shards.remove(0), shards.pop().unwrap()], ["README.md", "sizes.json"]);
    assert_eq!(shards, [0, 1, 2, 3].map(|number| format!("shard-00000{number}.tar")));
    for (name, numbers) in shards.iter().zip([0..4, 4..8, 8..12, 12..15]) {
        let mut shard = tar::Archive::new(fs::File::open(site.path("tars").join(name)).unwrap());
        let members = shard.entries().unwrap().map(Result::unwrap).map(|member| {
            (member.path().unwrap().display().to_string(), read_to_string(member).unwrap())
        });
        assert_eq!(ids_of(members.collect(), numbers.clone()), ids[numbers]);
    }
}

/// The files of a folder, hidden drafts included.
fn names_in(site: &Site, folder: &str) -> Vec<String> {
    let entries = fs::read_dir(site.path(folder)).unwrap().map(Result::unwrap);
    let files = entries.filter(|entry| entry.path().is_file());
    let mut names: Vec<_> = files.map(|entry| entry.file_name().into_string().unwrap()).collect();
    names.sort();
    names
}

/// Checks the samples with these row numbers, and gives their ids.
fn ids_of(members: Vec<(String, String)>, numbers: Range<usize>) -> Vec<u32> {
    assert_eq!(members.len(), 3 * numbers.len());
    let members = BTreeMap::from_iter(members);
    let id_of = |number| {
        let member = |extension| members[&format!("{number:09}.{extension}")].as_str();
        let id = member("txt").parse().unwrap();
        assert_eq!(member("jpg"), body(id));
        assert_eq!(serde_json::from_str::<Value>(member("json")).unwrap()["url"], url(id));
        id
    };
    numbers.map(id_of).collect()
}
