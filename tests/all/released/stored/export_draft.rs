//! `blobflow export` in each format, stopped with a draft that holds a skipped row.

use std::collections::BTreeMap;

use blobflow::export::{Export, OutputFormat, ShardSink};
use serde_json::json;

use super::origin::{Answer, body};
use super::pause::Pause;
use super::site::{Site, id_of, stop};
use crate::download::{files_of, listed_in, names_in};

/// The format, its flag, and the name of its state.
const FORMATS: [(OutputFormat, &str, &str); 3] = [
    (OutputFormat::WebDataset, "webdataset", "webdataset"),
    (OutputFormat::Parquet, "parquet", "parquet"),
    (OutputFormat::Folders, "files", "folder"),
];
const DEAD: u32 = 7;

pub async fn write(site: &Site) {
    site.origin.answer([DEAD], Answer::NotFound);
    for ids in [0..4, 4..8, 8..12] {
        site.append(ids).await;
    }
    for (format, folder, state) in FORMATS {
        let job = site.job(site.path(&format!("{folder}/.blobflow-{state}"))).build();
        let (export, pause) =
            (Export::new(site.table()).key("id").keep_skipped(true), Pause::default());
        let samples = pause.gate("gate", export.source("input", &job).await.unwrap(), Some(8));
        samples.sink("sink", ShardSink::new(site.path(folder)).format(format).shard_samples(4));
        let job = job.start().await.unwrap();
        pause.reached().await;
        stop(job).await;
    }
}

pub async fn resume(site: &Site) {
    site.append(12..14).await;
    for (_, format, _) in FORMATS {
        assert_eq!(site.scanned(format).await, [0, 1, 2, 3], "{format}");
        let report = site
            .run(&format!("export {format} --format {format} --key id --shard-samples 4"))
            .await;
        assert_eq!((&report["samples"], &report["snapshot"]), (&json!(7), &json!(3)), "{format}");

        let (out, mut found, mut sizes) = (site.path(format), BTreeMap::new(), Vec::new());
        for shard in names_in(&out, "").iter().filter(|name| name.starts_with("shard-")) {
            let mut files = files_of(&out.join(shard));
            files.retain(|name, _| name.ends_with(".jpg"));
            sizes.push(files.len());
            found.extend(files);
        }
        assert_eq!(sizes, [4, 4, 3], "{format}");
        let alive = (0..12).filter(|id| *id != DEAD);
        assert_eq!(site.scanned(format).await, Vec::from_iter(alive.clone()), "{format}");
        assert_eq!(found, alive.map(|id| (format!("{id}.jpg"), body(id).into())).collect());
        assert!(listed_in(&out.join("__skipped__")).iter().map(id_of).eq([DEAD]), "{format}");
    }
}
